"""Turns a walk that matched a program into steps that accept only calls that would match too.

`frontend.boundary.signature` is the definition. Each step here asks for as much as its token does,
or more, and whatever has no step of its own is put to `describe`, in Python.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from numfuse.dispatch.native import steps
from numfuse.dispatch.native.table import Register, Table
from numfuse.frontend.boundary.signature import (
    F_ORDER,
    FLAGS,
    PLAIN_KEYS,
    Closed,
    Kind,
    Packed,
    Resident,
    Spelled,
    Walk,
    describe,
)
from numfuse.frontend.program import Program
from numfuse.frontend.values import structures

_BINDERS = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
}
_SCALAR_WORDS = 2


class Unsuitable(Exception):
    """This is left to Python."""


class Guards:
    def __init__(self, table: Table, walk: Walk) -> None:
        self.table, self.walk = table, walk
        self.registers: list[Register] = []  # By position.
        self.scalars: dict[int, int] = {}  # By position, the words that hold the value.
        self.sizes: dict[tuple[int, int], int] = {}  # Those of dynamic axes, by position and axis.
        self._labels: dict[str, int] = {}

    def check(self, program: Program, arguments: Iterable[Register]) -> None:
        """Check the function and its arguments, then all else that `Program.matches` does."""
        table, walk = self.table, self.walk
        for register in arguments:
            self._visit(register)
        for getter in program.roots:
            self._visit(table.call(getter))
        if program.groups or len(self.registers) != len(walk.items):
            raise Unsuitable
        for position, bits, _ in program.pins:
            if isinstance(bits, tuple):  # Its identity counts too.
                table.add(
                    steps.same, self.registers[position], table.constant(walk.items[position])
                )
                continue
            data = bits if isinstance(bits, bytes) else np.array(bits, np.int64).tobytes()
            for offset, word in enumerate(np.frombuffer(data.ljust(16, b"\0"), np.int64).tolist()):
                table.add(steps.holds, self.scalars[position] + offset, word)
        unique = [self.registers[position] for position in walk.first.values()]
        room = 2 << len(unique).bit_length()
        table.add(steps.distinct, table.words(room), room - 1, len(unique), *unique)
        if program.written:
            arrays = sorted(program.arrays, key=lambda position: position not in program.written)
            pairs = [n for at in arrays for n in (self.registers[at], walk.items[at].itemsize)]
            counts = (len(program.written), len(arrays))
            table.add(steps.apart, table.words(2 * len(arrays)), *counts, *pairs)

    def _visit(self, register: Register) -> None:
        self.registers.append(register)
        for part in self._parts(register, len(self.registers) - 1):
            self._visit(part)

    def _parts(self, register: Register, position: int) -> Sequence[Register]:
        """Check the thing at one position, and take out what is inside it."""
        table, item = self.table, self.walk.items[position]
        token: Any = self.walk.tokens[position]
        cls = type(item)
        if isinstance(token, Packed | Resident):
            raise Unsuitable
        if type(token) is int:
            table.add(steps.same, register, self.registers[token])
        elif item is None or cls is str or cls is types.ModuleType:
            table.add(steps.equal, register, table.keep(item))
        elif isinstance(item, np.ndarray) and token is not cls:
            self._array(register, position, *token)
        elif cls is dict and token == (dict,):
            self._mapping(register, dict, ())
        else:
            table.add(steps.typed, register, table.keep(cls))
            if cls is tuple:
                return table.unpack(steps.of_tuple, len(item), register, len(item))
            if not isinstance(token, Closed):
                return self._other(register, position, item, token)
        return ()

    def _other(
        self, register: Register, position: int, item: Any, token: Any
    ) -> Sequence[Register]:
        table, cls = self.table, type(item)
        kind, now, parts = describe(item, True)
        if now != token:  # Another thread has changed it since the walk.
            raise Unsuitable
        if kind is Kind.SCALAR:
            words = self.scalars[position] = table.words(_SCALAR_WORDS)
            dtype = table.keep(np.asarray(item).dtype)
            table.add(steps.scalar, register, dtype, id(OverflowError), words)
            return ()
        if cls is frozenset:  # Spelling a large one at each call would be slow.
            table.add(steps.same, register, table.constant(item))
            return ()
        if kind is Kind.STATIC and not isinstance(token, Spelled) and token[-1] is item:
            table.add(steps.equal, register, table.keep(item))
            return ()
        if kind in (Kind.OPAQUE, Kind.ARRAY) and not structures.is_container(item):
            return ()
        if kind is Kind.FUNCTION:
            identity = map(table.keep, (token[0], item.__globals__, None))
            return table.unpack(steps.of_function, len(parts), register, *identity, len(parts) - 3)
        if kind is Kind.WRAPPER:
            return [table.attribute(register, "_function")]
        if kind is Kind.BINDER and cls in _BINDERS:
            return [table.attribute(register, name) for name in _BINDERS[cls]]
        if isinstance(token, structures.Layout) and _is_plain(token):
            return self._container(register, token)
        found = table.call(functools.partial(_parts_if_alike, kind, token), register)
        table.add(steps.typed, found, id(tuple))
        return table.unpack(steps.of_tuple, len(parts), found, len(parts))

    def _array(
        self, register: Register, position: int, shape: Any, dtype: Any, flags: int, *strides: Any
    ) -> None:
        table, mask = self.table, FLAGS | (F_ORDER if strides else 0)
        flags |= F_ORDER if strides == (None,) else 0
        sizes = [steps.ANY_SIZE if isinstance(size, str) else size for size in shape]
        compared = strides[0] or () if strides else ()
        kind = (table.keep(type(self.walk.items[position])), table.keep(dtype), mask, flags)
        table.add(steps.array, register, *kind, len(sizes), *sizes, len(compared), *compared)
        for axis, label in enumerate(shape):
            if isinstance(label, str):
                word = self.sizes[position, axis] = table.words(1)
                table.add(steps.size, register, axis, word)
                table.add(steps.same, word, self._labels.setdefault(label, word))

    def _mapping(self, register: Register, cls: type, keys: Sequence[object]) -> range:
        table, out = self.table, self.table.registers(len(keys))
        kept = map(table.keep, keys)
        table.add(steps.of_dict, register, table.keep(cls), len(keys), out.start, *kept)
        return out

    def _container(self, register: Register, layout: structures.Layout) -> list[Register]:
        table, cls, slots = self.table, layout.cls, structures.slots(layout.cls) or ()
        parts: list[Register] = []
        if issubclass(cls, dict):
            parts += self._mapping(register, cls, layout.items)
        elif issubclass(cls, tuple | list):
            step = steps.of_tuple if issubclass(cls, tuple) else steps.of_list
            parts += table.unpack(step, layout.items, register, layout.items)
        elif cls is types.CellType:
            parts += table.unpack(steps.of_cell, 1, register)
        if cls.__dictoffset__:
            names = layout.attributes[: len(layout.attributes) - len(slots)]
            parts += self._mapping(table.attribute(register, "__dict__"), dict, names)
        return parts + [table.attribute(register, name) for name in slots]


def _is_plain(layout: structures.Layout) -> bool:
    """Whether the steps can take it apart, which they cannot if a slot or a cell is empty."""
    base, slots = structures.standard_base(layout.cls), structures.slots(layout.cls) or ()
    if layout.attributes[len(layout.attributes) - len(slots) :] != slots:
        return False
    keys = (*layout.attributes, *(layout.items if base is dict else ()))
    has_contents = base is types.CellType and layout.items == 1
    is_known = has_contents or base in (object, types.SimpleNamespace, tuple, list, dict)
    return is_known and all(type(key) in PLAIN_KEYS for key in keys)


def _parts_if_alike(kind: Kind, token: Hashable, item: object) -> tuple[Any, ...] | None:
    *found, parts = describe(item, True)
    return tuple(parts) if found == [kind, token] else None
