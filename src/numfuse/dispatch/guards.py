"""Compiles the guard keys of one call into instructions that accept only calls like it.

For a float64 vector of 100 elements and a Python float, the arguments' guards are:

    array     r0 is an ndarray of that dtype, shape and flags
    typed     r1 is a float
    scalar    unbox r1 into the frame, where the program reads it
    distinct  the things that were different objects still are

`frontend.boundary.signature` is the definition. Each instruction asks for as much as its guard key
does, or more, and whatever has no opcode of its own is put to `describe`, in Python.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from numfuse.dispatch.native import opcodes
from numfuse.dispatch.native.guard_program import GuardProgram, Register
from numfuse.frontend.boundary.signature import (
    F_ORDER,
    FLAGS,
    PLAIN_KEYS,
    Closed,
    FlatInputs,
    Kind,
    Packed,
    Resident,
    Spelled,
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
    def __init__(self, code: GuardProgram, flat: FlatInputs) -> None:
        self.code, self.flat = code, flat
        self.registers: list[Register] = []  # By position.
        self.scalars: dict[int, int] = {}  # By position, the words that hold the value.
        self.sizes: dict[tuple[int, int], int] = {}  # Those of dynamic axes, by position and axis.
        self._labels: dict[str, int] = {}

    def check(self, program: Program, arguments: Iterable[Register]) -> None:
        """Check the function and its arguments, then all else that `Program.matches` does."""
        code, flat = self.code, self.flat
        for register in arguments:
            self._visit(register)
        for getter in program.roots:
            self._visit(code.call(getter))
        if program.groups or len(self.registers) != len(flat.items):
            raise Unsuitable
        for position, bits, _ in program.specialised:
            if isinstance(bits, tuple):  # Its identity counts too.
                code.add(
                    opcodes.same, self.registers[position], code.constant(flat.items[position])
                )
                continue
            data = bits if isinstance(bits, bytes) else np.array(bits, np.int64).tobytes()
            for offset, word in enumerate(np.frombuffer(data.ljust(16, b"\0"), np.int64).tolist()):
                code.add(opcodes.holds, self.scalars[position] + offset, word)
        unique = [self.registers[position] for position in flat.first.values()]
        room = 2 << len(unique).bit_length()
        code.add(opcodes.distinct, code.words(room), room - 1, len(unique), *unique)
        if program.written:
            arrays = sorted(program.arrays, key=lambda position: position not in program.written)
            pairs = [n for at in arrays for n in (self.registers[at], flat.items[at].itemsize)]
            counts = (len(program.written), len(arrays))
            code.add(opcodes.apart, code.words(2 * len(arrays)), *counts, *pairs)

    def _visit(self, register: Register) -> None:
        self.registers.append(register)
        for part in self._parts(register, len(self.registers) - 1):
            self._visit(part)

    def _parts(self, register: Register, position: int) -> Sequence[Register]:
        """Check the thing at one position, and take out what is inside it."""
        code, item = self.code, self.flat.items[position]
        key: Any = self.flat.guard_keys[position]
        cls = type(item)
        if isinstance(key, Packed | Resident):
            raise Unsuitable
        if type(key) is int:
            code.add(opcodes.same, register, self.registers[key])
        elif item is None or cls is str or cls is types.ModuleType:
            code.add(opcodes.equal, register, code.keep(item))
        elif isinstance(item, np.ndarray) and key is not cls:
            self._array(register, position, *key)
        elif cls is dict and key == (dict,):
            self._mapping(register, dict, ())
        else:
            code.add(opcodes.typed, register, code.keep(cls))
            if cls is tuple:
                return code.unpack(opcodes.of_tuple, len(item), register, len(item))
            if not isinstance(key, Closed):
                return self._other(register, position, item, key)
        return ()

    def _other(self, register: Register, position: int, item: Any, key: Any) -> Sequence[Register]:
        code, cls = self.code, type(item)
        kind, now, parts = describe(item, True)
        if now != key:  # Another thread has changed it since it was flattened.
            raise Unsuitable
        if kind is Kind.SCALAR:
            words = self.scalars[position] = code.words(_SCALAR_WORDS)
            dtype = code.keep(np.asarray(item).dtype)
            code.add(opcodes.scalar, register, dtype, id(OverflowError), words)
            return ()
        if cls is frozenset:  # Spelling a large one at each call would be slow.
            code.add(opcodes.same, register, code.constant(item))
            return ()
        if kind is Kind.STATIC and not isinstance(key, Spelled) and key[-1] is item:
            code.add(opcodes.equal, register, code.keep(item))
            return ()
        if kind in (Kind.OPAQUE, Kind.ARRAY) and not structures.is_container(item):
            return ()
        if kind is Kind.FUNCTION:
            identity = map(code.keep, (key[0], item.__globals__, None))
            return code.unpack(opcodes.of_function, len(parts), register, *identity, len(parts) - 3)
        if kind is Kind.WRAPPER:
            return [code.attribute(register, "_function")]
        if kind is Kind.BINDER and cls in _BINDERS:
            return [code.attribute(register, name) for name in _BINDERS[cls]]
        if isinstance(key, structures.Layout) and _is_plain(key):
            return self._container(register, key)
        found = code.call(functools.partial(_parts_if_alike, kind, key), register)
        code.add(opcodes.typed, found, id(tuple))
        return code.unpack(opcodes.of_tuple, len(parts), found, len(parts))

    def _array(
        self, register: Register, position: int, shape: Any, dtype: Any, flags: int, *strides: Any
    ) -> None:
        code, mask = self.code, FLAGS | (F_ORDER if strides else 0)
        flags |= F_ORDER if strides == (None,) else 0
        sizes = [opcodes.ANY_SIZE if isinstance(size, str) else size for size in shape]
        compared = strides[0] or () if strides else ()
        kind = (code.keep(type(self.flat.items[position])), code.keep(dtype), mask, flags)
        code.add(opcodes.array, register, *kind, len(sizes), *sizes, len(compared), *compared)
        for axis, label in enumerate(shape):
            if isinstance(label, str):
                word = self.sizes[position, axis] = code.words(1)
                code.add(opcodes.size, register, axis, word)
                code.add(opcodes.same, word, self._labels.setdefault(label, word))

    def _mapping(self, register: Register, cls: type, keys: Sequence[object]) -> range:
        code, out = self.code, self.code.registers(len(keys))
        kept = map(code.keep, keys)
        code.add(opcodes.of_dict, register, code.keep(cls), len(keys), out.start, *kept)
        return out

    def _container(self, register: Register, layout: structures.Layout) -> list[Register]:
        code, cls, slots = self.code, layout.cls, structures.slots(layout.cls) or ()
        parts: list[Register] = []
        if issubclass(cls, dict):
            parts += self._mapping(register, cls, layout.items)
        elif issubclass(cls, tuple | list):
            opcode = opcodes.of_tuple if issubclass(cls, tuple) else opcodes.of_list
            parts += code.unpack(opcode, layout.items, register, layout.items)
        elif cls is types.CellType:
            parts += code.unpack(opcodes.of_cell, 1, register)
        if cls.__dictoffset__:
            names = layout.attributes[: len(layout.attributes) - len(slots)]
            parts += self._mapping(code.attribute(register, "__dict__"), dict, names)
        return parts + [code.attribute(register, name) for name in slots]


def _is_plain(layout: structures.Layout) -> bool:
    """Whether the opcodes can take it apart, which they cannot if a slot or a cell is empty."""
    base, slots = structures.standard_base(layout.cls), structures.slots(layout.cls) or ()
    if layout.attributes[len(layout.attributes) - len(slots) :] != slots:
        return False
    keys = (*layout.attributes, *(layout.items if base is dict else ()))
    has_contents = base is types.CellType and layout.items == 1
    is_known = has_contents or base in (object, types.SimpleNamespace, tuple, list, dict)
    return is_known and all(type(key) in PLAIN_KEYS for key in keys)


def _parts_if_alike(kind: Kind, key: Hashable, item: object) -> tuple[Any, ...] | None:
    *found, parts = describe(item, True)
    return tuple(parts) if found == [kind, key] else None
