"""Undoes a call, so that a report can run it again and leave no trace."""

from __future__ import annotations

import functools
import operator
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numfuse.frontend.boundary.outputs import rebind
from numfuse.frontend.program import Program
from numfuse.frontend.values import structures
from numfuse.frontend.values.tracers import UNBOUND


def _names(owner: Any) -> Any:
    """Of a module's globals or a class."""
    return owner if isinstance(owner, dict) else vars(owner)


class Snapshot:
    """What a call may change among the things that it reaches: closures and globals too."""

    def __init__(self, program: Program, items: Sequence[Any]) -> None:
        self._undo: list[Callable[[], object]] = []
        self._parts: list[tuple[str, object, Callable[[], object]]] = []  # Name, owner and reader.
        for at, item in enumerate(items):
            name = program.names.get(at, "")
            if at in program.written and isinstance(item, np.ndarray):
                self._keep(name, item, item.copy, functools.partial(np.copyto, item))
            elif isinstance(item, np.random.Generator):
                self._keep_bits(name, item, item.bit_generator)
            elif isinstance(item, np.random.BitGenerator):
                self._keep_bits(name, item, item)
            elif isinstance(item, np.random.RandomState):
                self._keep(name, item, functools.partial(item.get_state, False), item.set_state)
            elif isinstance(item, random.Random) and not isinstance(item, random.SystemRandom):
                self._keep(name, item, item.getstate, item.setstate)
            elif structures.is_container(item) and structures.is_mutable(type(item)):
                self._keep_container(name, item)
        read = set(program.names.values())
        bindings = [(at, name) for at in program.namespaces for name in _names(at) if name in read]
        bindings += program.end.rebound
        for owner, name in {(id(at), name): (at, name) for at, name in bindings}.values():
            getter = functools.partial(_names(owner).get, name, UNBOUND)
            self._keep(name, owner, getter, functools.partial(rebind, owner, name))
        if program.host_calls:
            self._undo.append(functools.partial(np.random.set_state, np.random.get_state()))
            self._undo.append(functools.partial(random.setstate, random.getstate()))

    def _keep(
        self, name: str, owner: object, read: Callable[[], Any], write: Callable[..., object]
    ) -> None:
        old = read()
        self._undo.append(lambda: read() is old or write(old))
        self._parts.append((name, owner, read))

    def _keep_bits(self, name: str, owner: object, bits: np.random.BitGenerator) -> None:
        self._keep(name, owner, lambda: bits.state, functools.partial(setattr, bits, "state"))

    def _keep_container(self, name: str, item: Any) -> None:
        layout, values = structures.split(item)

        def undo() -> None:
            now, contents = structures.split(item)
            if now != layout or any(map(operator.is_not, contents, values)):
                structures.fill(item, layout, values)

        self._undo.append(undo)
        self._parts.append((name, item, lambda: structures.split(item)[1]))

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def state(self, without: Sequence[Any]) -> list[tuple[str, object]]:
        """By name, what the things other than these hold now."""
        excluded = set(map(id, without))
        return [(name, read()) for name, owner, read in self._parts if id(owner) not in excluded]
