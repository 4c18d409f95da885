"""Lets a report run a function without changing what belongs to the user."""

from __future__ import annotations

import contextlib
import copy
import functools
import operator
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from numfuse.capture.memory import view_at
from numfuse.capture.program import Program
from numfuse.capture.signature import Kind, Walk, dissect
from numfuse.ir.devices import DeviceArray
from numfuse.ir.types import Array
from numfuse.passes.buffers import ALIGNMENT
from numfuse.tracing import containers


def on_host(array: Any) -> Array:
    return np.asarray(array.to_numpy() if isinstance(array, DeviceArray) else array)


def reachable(thing: Any) -> list[Any]:
    walk = Walk()
    walk.visit(thing)
    return walk.items


def duplicate(thing: Any) -> Any:
    """A deep copy whose arrays keep their strides, flags and overlaps, and are on the host.

    What cannot be copied, such as an open file, is shared.
    """
    items = list({id(item): item for item in reachable(thing)}.values())
    memo: dict[int, Any] = {}
    arrays = [x for x in items if type(x) in (np.ndarray, np.memmap) and not x.dtype.hasobject]
    for group in _overlapping(array for array in arrays if array.size):
        low, high = byte_bounds(group[0])[0], max(byte_bounds(array)[1] for array in group)
        block = np.empty(high - low + ALIGNMENT, np.uint8)
        shift = (low - block.ctypes.data) % ALIGNMENT - low
        for array in group:
            made = view_at(
                block, array.ctypes.data + shift, array.shape, array.strides, array.dtype, True
            )
            made[...] = array
            if not array.flags.writeable:
                made.flags.writeable = False
            memo[id(array)] = made
    for item in items:
        kind = dissect(item, True)[0]
        if isinstance(item, DeviceArray):
            memo[id(item)] = np.array(item.to_numpy())
        elif kind is Kind.STATIC:
            memo[id(item)] = item
        elif kind is Kind.OPAQUE:
            attempt = dict(memo)  # A copy that fails leaves half-made objects in its memo.
            memo[id(item)] = item
            with contextlib.suppress(Exception):
                copy.deepcopy(item, attempt)
                memo = attempt
    return copy.deepcopy(thing, memo)


def _overlapping(arrays: Iterator[Array]) -> list[list[Array]]:
    groups: list[list[Array]] = []
    reach = 0
    for array in sorted(arrays, key=byte_bounds):
        low, high = byte_bounds(array)
        if low >= reach:
            groups.append([])
        groups[-1].append(array)
        reach = max(reach, high)
    return groups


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
                self._keep_attribute(name, item, item.bit_generator, "state")
            elif containers.is_container(item) and containers.is_mutable(type(item)):
                self._keep_container(name, item)
        names = set(program.names.values())
        for owner in program.namespaces:
            for name in names.intersection(owner if isinstance(owner, dict) else vars(owner)):
                if isinstance(owner, dict):
                    self._keep_global(name, owner)
                else:
                    self._keep_attribute(name, owner, owner, name)
        if program.host_calls:
            self._undo.append(functools.partial(np.random.set_state, np.random.get_state()))
            self._undo.append(functools.partial(random.setstate, random.getstate()))

    def _keep(
        self, name: str, owner: object, read: Callable[[], Any], write: Callable[..., object]
    ) -> None:
        old = read()
        self._undo.append(lambda: read() is old or write(old))
        self._parts.append((name, owner, read))

    def _keep_attribute(self, name: str, owner: object, holder: Any, attribute: str) -> None:
        def read() -> object:
            return vars(holder)[attribute] if holder is owner else getattr(holder, attribute)

        self._keep(name, owner, read, lambda old: setattr(holder, attribute, old))

    def _keep_global(self, name: str, owner: dict[str, Any]) -> None:
        self._keep(name, owner, lambda: owner.get(name), lambda old: owner.update({name: old}))

    def _keep_container(self, name: str, item: Any) -> None:
        layout, values = containers.split(item)

        def undo() -> None:
            now, contents = containers.split(item)
            if now != layout or any(map(operator.is_not, contents, values)):
                containers.fill(item, layout, values)

        self._undo.append(undo)
        self._parts.append((name, item, lambda: containers.split(item)[1]))

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def state(self, without: Sequence[Any]) -> list[tuple[str, object]]:
        """By name, what the things other than these hold now."""
        excluded = set(map(id, without))
        return [(name, read()) for name, owner, read in self._parts if id(owner) not in excluded]
