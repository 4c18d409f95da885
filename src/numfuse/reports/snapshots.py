"""Undoes a call, so that a report can run it again and leave no trace."""

from __future__ import annotations

import functools
import operator
import os
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from numfuse.frontend.boundary.outputs import rebind
from numfuse.frontend.boundary.signature import Wrapper, parts_of
from numfuse.frontend.origins import is_users
from numfuse.frontend.program import Program
from numfuse.frontend.rewrite import source
from numfuse.frontend.values import structures
from numfuse.frontend.values.tracers import UNBOUND
from numfuse.ir.types import Array

_INSTALLED = frozenset(["site-packages", "dist-packages"])
_ATOMS = frozenset([type(None), bool, int, float, complex, str, bytes])


def _names(owner: Any) -> Any:
    """Of a module's globals or a class."""
    return owner if isinstance(owner, dict) else vars(owner)


class Undo:
    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []
        self._parts: list[tuple[str, object, Callable[[], object]]] = []  # Name, owner and reader.

    def _keep(
        self, name: str, owner: object, read: Callable[[], Any], write: Callable[..., object]
    ) -> None:
        old = read()
        self._undo.append(lambda: read() is old or write(old))
        self._parts.append((name, owner, read))

    def _keep_object(self, name: str, item: Any) -> None:
        if isinstance(item, np.random.Generator):
            self._keep_bits(name, item, item.bit_generator)
        elif isinstance(item, np.random.BitGenerator):
            self._keep_bits(name, item, item)
        elif isinstance(item, np.random.RandomState):
            self._keep(name, item, functools.partial(item.get_state, False), item.set_state)
        elif isinstance(item, random.Random) and not isinstance(item, random.SystemRandom):
            self._keep(name, item, item.getstate, item.setstate)
        elif structures.is_container(item) and structures.is_mutable(type(item)):
            self._keep_container(name, item)

    def _keep_binding(self, owner: Any, name: str) -> None:
        getter = functools.partial(_names(owner).get, name, UNBOUND)

        def write(old: Any) -> None:
            if not isinstance(getter(), ModuleType):  # An import is not made twice.
                rebind(owner, name, old)

        self._keep(name, owner, getter, write)

    def _keep_global_streams(self) -> None:
        self._undo.append(functools.partial(np.random.set_state, np.random.get_state()))
        self._undo.append(functools.partial(random.setstate, random.getstate()))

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


class Snapshot(Undo):
    """What a call may change among the things that it reaches: closures and globals too."""

    def __init__(self, program: Program, items: Sequence[Any]) -> None:
        super().__init__()
        for at, item in enumerate(items):
            name = program.names.get(at, "")
            if at in program.written and isinstance(item, np.ndarray):
                self._keep(name, item, item.copy, functools.partial(np.copyto, item))
            else:
                self._keep_object(name, item)
        read = set(program.names.values())
        bindings = [(at, name) for at in program.namespaces for name in _names(at) if name in read]
        bindings += program.end.rebound
        for owner, name in {(id(at), name): (at, name) for at, name in bindings}.values():
            self._keep_binding(owner, name)
        if program.host_calls:
            self._keep_global_streams()


class ReachSnapshot(Undo):
    """For a function with graph breaks, of which no program says what it may change.

    It keeps all that the function can reach by way of its closure and of the globals that its code
    names, and so on through the user's functions, classes, modules and objects.
    """

    def __init__(self, *roots: Any) -> None:
        super().__init__()
        self._bound: set[tuple[int, str]] = set()
        seen: dict[int, Any] = {}
        pending = [("", root) for root in roots]
        for name, item in pending:
            if id(item) not in seen:
                seen[id(item)] = item
                pending += (part for part in self._visit(name, item) if type(part[1]) not in _ATOMS)
        self._keep_global_streams()

    def _visit(self, name: str, item: Any) -> Iterator[tuple[str, Any]]:
        """Keep the item, and yield its parts."""
        cls = type(item)
        if issubclass(cls, np.ndarray):
            if item.flags.writeable and not issubclass(cls, np.memmap):
                array = np.asarray(item)
                self._keep(name, item, array.copy, functools.partial(_put_back, array))
        elif cls is FunctionType:
            if _is_own(item):
                yield from self._around(item)
        elif issubclass(cls, type):
            for base in filter(_is_own, item.__mro__):
                yield from self._bindings(base, [*vars(base)])
        elif not issubclass(cls, ModuleType):
            self._keep_object(name, item)
            yield cls.__name__, cls
            if structures.is_container(item) and not isinstance(item, Wrapper):
                layout, values = structures.split(item)
                yield from zip(
                    (name + step for step in structures.steps(layout)), values, strict=True
                )
            else:
                yield from ((name, part) for part in parts_of(item))

    def _around(self, function: FunctionType) -> Iterator[tuple[str, Any]]:
        code, name = function.__code__, function.__name__
        yield from zip(code.co_freevars, function.__closure__ or (), strict=True)
        yield from ((name, part) for part in (function.__defaults__, function.__kwdefaults__))
        yield name, vars(function)
        names = sorted({name for inner in (code, *source.within(code)) for name in inner.co_names})
        namespaces = [function.__globals__]
        for namespace in namespaces:
            yield from self._bindings(namespace, names)
            for module in map(namespace.get, names):
                is_followed = type(module) is ModuleType and _is_own(module)
                if is_followed and not any(vars(module) is other for other in namespaces):
                    namespaces.append(vars(module))

    def _bindings(self, owner: Any, names: Sequence[str]) -> Iterator[tuple[str, Any]]:
        for name in names:
            if (id(owner), name) not in self._bound:
                self._bound.add((id(owner), name))
                value = _names(owner).get(name)
                if not name.startswith("__"):
                    self._keep_binding(owner, name)
                if not name.startswith("__") or type(value) is FunctionType:
                    yield name, value


def _is_own(item: FunctionType | type | ModuleType) -> bool:
    """An installed package's own state is left alone: to undo part of it could break it."""
    if isinstance(item, FunctionType):
        names = item.__globals__
    else:
        module = sys.modules.get(item.__module__) if isinstance(item, type) else item
        names = getattr(module, "__dict__", {})
    return is_users(item) and _INSTALLED.isdisjoint(str(names.get("__file__")).split(os.sep))


def _put_back(array: Array, old: Array) -> None:
    """An array that has not changed is not written, since another thread may be using it."""
    if array.tobytes() != old.tobytes():
        np.copyto(array, old)
