"""Translates a guard program into native steps: one for each source, and one for each key.

`frontend.boundary.guards` has the program. A step asks for as much as its key does, or more. What
has no step of its own is put to the same functions that Python's interpreter calls.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from numfuse.dispatch.native import conversion, list_conversion, opcodes
from numfuse.dispatch.native.guard_program import GuardProgram, Register
from numfuse.frontend.boundary import columns, sources
from numfuse.frontend.boundary.extents import NUMBER, Extents, Label, Place
from numfuse.frontend.boundary.signature import (
    C_ORDER,
    F_ORDER,
    FLAGS,
    PLAIN_KEYS,
    WRITEABLE,
    ArrayKey,
    FlatInputs,
    Kind,
    Resident,
    contents_of,
    key_of,
    kind_of,
)
from numfuse.frontend.program import Program
from numfuse.frontend.values import lowerings, structures
from numfuse.frontend.values.planes import DATE_TYPES
from numfuse.frontend.values.tracers import UNBOUND

_BINDERS = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
}
_SCALAR_WORDS = 2


class Unsuitable(Exception):
    """This is left to Python."""


class NativeGuards:
    def __init__(self, code: GuardProgram, flat: FlatInputs) -> None:
        self.code, self.flat = code, flat
        self.registers: list[Register] = []  # By position.
        self.scalars: dict[int, int] = {}  # By position, the words that hold the value.
        self.sizes: dict[Place, int] = {}  # The words that hold the extents which are not fixed.
        self._extents = Extents()
        self._contents: dict[int, Sequence[Register]] = {}  # By the position of each `Contents`.
        self._dicts: dict[int, Register] = {}  # By an object's position, its `__dict__`.

    def check(self, program: Program, arguments: Iterable[Register]) -> None:
        """Check the function and its arguments, then all else that `Program.matches` does."""
        code, flat = self.code, self.flat
        if program.groups:
            raise Unsuitable
        self._extents = program.guards.extents
        for register in arguments:
            self._check(register)
        bindings: list[tuple[object, ...]] = [(vars(lowerings), "revision", flat.revision)]
        bindings += [binding[:3] for binding in program.guards.bindings]
        words = [0 if part is UNBOUND else code.keep(part) for one in bindings for part in one]
        code.add(opcodes.binds, len(bindings), *words)
        for source, key in program.guards.reads:
            if isinstance(source, sources.Contents):
                self._contents[len(self.registers)] = self._unpack(source.parent, key)
                self.registers.append(self.registers[source.parent])  # Nothing reads it.
            elif isinstance(source, sources.Fact):
                answer = code.call(source.function, self.registers[source.parent])
                code.add(opcodes.equal, answer, code.keep(flat.items[len(self.registers)]))
                self.registers.append(answer)
            else:
                self._check(self._fetch(source))
        for position, bits, _ in program.guards.specialised:
            if type(text := flat.items[position]) in (str, bytes):
                code.add(opcodes.equal, self.registers[position], code.keep(text))
                continue
            if isinstance(bits, tuple):  # Its identity counts too.
                code.add(
                    opcodes.same, self.registers[position], code.constant(flat.items[position])
                )
                continue
            data = bits if isinstance(bits, bytes) else np.array(bits, np.int64).tobytes()
            for offset, word in enumerate(np.frombuffer(data.ljust(16, b"\0"), np.int64).tolist()):
                code.add(opcodes.holds, self.scalars[position] + offset, word)
        for first, low, high, second, a, b, mask in self._extents.bounds:
            terms = (self._word(first), a, self._word(second or first), b)
            code.add(opcodes.bounded, *terms, low, high, mask)
        unique = [self.registers[position] for position in flat.first.values()]
        room = 2 << len(unique).bit_length()
        code.add(opcodes.distinct, code.words(room), room - 1, len(unique), *unique)
        if program.written:
            arrays = sorted(program.arrays, key=lambda position: position not in program.written)
            pairs = [n for at in arrays for n in (self.registers[at], flat.items[at].itemsize)]
            counts = (len(program.written), len(arrays))
            spans = code.words(opcodes.SPAN_WORDS * len(arrays))
            code.add(opcodes.apart, spans, *counts, *pairs)

    def _fetch(self, source: sources.Source) -> Register:
        code, registers, absent = self.code, self.registers, id(UNBOUND)
        keep = code.keep
        match source:
            case sources.Item(parent, index) if parent in self._contents:
                return self._contents[parent][index]
            case sources.Item(parent, index):
                return code.unpack(opcodes.list_item, 1, registers[parent], index, absent)[0]
            case sources.Entry(parent, key):
                return code.unpack(opcodes.entry, 1, registers[parent], keep(key), absent)[0]
            case sources.Attribute(parent, name):
                if parent not in self._dicts:
                    self._dicts[parent] = code.attribute(registers[parent], "__dict__")
                return code.unpack(opcodes.entry, 1, self._dicts[parent], keep(name), absent)[0]
            case sources.Member(parent, name):
                operands = (registers[parent], keep(name), id(AttributeError), absent)
                return code.unpack(opcodes.member, 1, *operands)[0]
            case sources.Global(names, name):
                return code.unpack(opcodes.named, 1, keep(names), keep(name), absent)[0]
            case sources.Lookup(owner, name):
                return code.call(functools.partial(getattr, owner, name, UNBOUND))
            case sources.Plane(parent, dtype, offset):
                return self._plane(parent, dtype, offset)
            case sources.Converted(parent):
                return code.call(conversion.reader_for(source), registers[parent])
            case sources.Fixed(item):
                return code.constant(item)
            case sources.Derived(parent, columns.converted):
                schema = self.flat.items[len(registers)].schema
                return code.call(list_conversion.converter_for(schema), registers[parent])
            case sources.Derived(parent, function, others):
                return code.call(function, *(registers[at] for at in (parent, *others)))
        raise Unsuitable

    def _plane(self, parent: int, dtype: object, offset: int) -> Register:
        """As `planes.plane_of`."""
        code, whole, cls = self.code, self.registers[parent], type(self.flat.items[parent])
        if cls in DATE_TYPES:
            return code.make(opcodes.date_count, whole)
        array = whole if issubclass(cls, np.ndarray) else code.call(np.asarray, whole)
        return code.make(opcodes.plane, array, id(np.ndarray), code.keep(dtype), offset, WRITEABLE)

    def _check(self, register: Register) -> None:
        """Check that the input at the next position has its key."""
        code, position = self.code, len(self.registers)
        item, key = self.flat.items[position], self.flat.guard_keys[position]
        self.registers.append(register)
        cls, kind = type(item), kind_of(item)
        if isinstance(key, Resident):
            raise Unsuitable
        if type(key) is int:
            code.add(opcodes.same, register, self.registers[key])
        elif isinstance(key, ArrayKey):
            self._array(register, position, key)
        elif cls is frozenset and type(key) is not type:  # Spelling it each time is slow.
            code.add(opcodes.same, register, code.constant(item))
        elif kind is Kind.STATIC and type(key) is tuple and key[-1] is item:
            code.add(opcodes.equal, register, code.keep(item))
        else:
            code.add(opcodes.typed, register, code.keep(cls))
            if kind is Kind.SCALAR:
                self.scalars[position] = self._scalar(register, item)
            elif kind in (Kind.STATIC, Kind.METHOD) and not isinstance(key, type):
                is_alike = code.call(functools.partial(_has_key, kind, key), register)
                code.add(opcodes.equal, is_alike, id(True))

    def _scalar(self, register: Register, item: Any) -> int:
        """The words that hold its value. NumPy converts any number, but takes longer."""
        code, words, too_large = self.code, self.code.words(_SCALAR_WORDS), id(OverflowError)
        if type(item) is float:
            code.add(opcodes.python_float, register, words)
        elif type(item) is int:
            code.add(opcodes.python_int, register, too_large, words)
        else:
            code.add(opcodes.scalar, register, code.keep(np.asarray(item).dtype), too_large, words)
        return words

    def _unpack(self, position: int, key: Any) -> Sequence[Register]:
        """Check the layout of the input at this position, and take out what is inside it."""
        code, register, item = self.code, self.registers[position], self.flat.items[position]
        cls, kind, count = type(item), kind_of(item), len(self.flat.items[len(self.registers)])
        if cls is tuple:
            return code.unpack(opcodes.of_tuple, count, register, count)
        if kind is Kind.FUNCTION:  # Its contents are always read, so this step checks its key too.
            body = self.flat.guard_keys[position][0]  # type: ignore[index]
            identity = map(code.keep, (body, item.__globals__, None))
            return code.unpack(opcodes.of_function, count, register, *identity, count - 3)
        if kind is Kind.WRAPPER:
            return [code.attribute(register, "_function")]
        if kind is Kind.BINDER and cls in _BINDERS:
            return [code.attribute(register, name) for name in _BINDERS[cls]]
        if isinstance(key, structures.Layout) and _is_plain(key):
            return self._container(register, key)
        found = code.call(functools.partial(_contents_if_alike, key), register)
        code.add(opcodes.typed, found, id(tuple))
        return code.unpack(opcodes.of_tuple, count, found, count)

    def _array(self, register: Register, position: int, key: ArrayKey) -> None:
        code, (rank, dtype, flags), extents = self.code, key, self._extents.arrays[position]
        mask = FLAGS if flags & C_ORDER else FLAGS | F_ORDER
        sizes = [opcodes.ANY_SIZE if isinstance(size, Label) else size for size in extents[:rank]]
        strides = [step for step in extents[rank:] if not isinstance(step, Label)]
        compared = strides if len(strides) == rank else []
        kind = (code.keep(type(self.flat.items[position])), code.keep(dtype), mask, flags)
        code.add(opcodes.array, register, *kind, rank, *sizes, len(compared), *compared)
        for index, extent in enumerate(extents):
            if isinstance(extent, Label) or (index >= rank and not compared):
                word = self.sizes[position, index] = code.words(1)
                reader = opcodes.size if index < rank else opcodes.stride
                code.add(reader, register, index % rank, word)
                if not isinstance(extent, Label):
                    code.add(opcodes.holds, word, extent)

    def _word(self, place: Place) -> int:
        return self.scalars[place[0]] if place[1] == NUMBER else self.sizes[place]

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


def _has_key(kind: Kind, key: Hashable, item: object) -> bool:
    return kind_of(item) is kind and bool(key_of(item, kind) == key)


def _contents_if_alike(key: Hashable, item: object) -> tuple[Any, ...] | None:
    found, contents = contents_of(item)
    return contents if found == key else None
