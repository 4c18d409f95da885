"""Loads and stores of several elements at once. None touches memory beyond its first and last."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from llvmlite import ir

from numfuse.backends.codegen.llvm import types
from numfuse.backends.codegen.llvm.builder import (
    I1,
    I8,
    I32,
    I64,
    POINTER,
    VOID,
    Builder,
    Type,
    Value,
)
from numfuse.backends.codegen.llvm.lines import vector_type
from numfuse.ir.types import DType

LONGEST_SHUFFLED_STRIDE = 4


@dataclass(frozen=True)
class Lanes:
    """A vector's width, and how many of its leading lanes are in use: at least one."""

    width: int
    active: Value | int

    @property
    def is_full(self) -> bool:
        return isinstance(self.active, int) and self.active == self.width

    def mask(self, builder: Builder, repeat: int = 1) -> Value:
        numbers = [lane // repeat for lane in range(self.width * repeat)]
        if isinstance(self.active, int):
            return integers([int(number < self.active) for number in numbers], ir.IntType(1))
        active = types.splat(builder, builder.trunc(self.active, I32), len(numbers))
        return builder.icmp_signed("<", integers(numbers, I32), active)


ONE_LANE = Lanes(1, 1)


def integers(numbers: Iterable[int], element: Type = I64) -> Value:
    return types.integer_vector(numbers, element)


def shuffle(builder: Builder, vector: Value, picks: Iterable[int]) -> Value:
    """These lanes of a vector, which may be complex. One lane comes back as a scalar."""
    picks = list(picks)
    if isinstance(vector.type, ir.LiteralStructType):
        real, imag = (shuffle(builder, builder.extract_value(vector, at), picks) for at in (0, 1))
        return types.pair(builder, real, imag)
    if len(picks) == 1:
        return builder.extract_element(vector, I32(picks[0]))
    mask = integers(picks, I32)
    return builder.shuffle_vector(vector, vector.type(ir.Undefined), mask)


def interleaved(builder: Builder, vectors: Sequence[Value]) -> Value:
    """The first lane of each vector, then the second of each, and so on."""
    width, count = vectors[0].type.count, len(vectors)
    spread = [at // count for at in range(width * count)]
    run = shuffle(builder, vectors[0], spread)
    for turn, vector in enumerate(vectors[1:], 1):
        picks = (at + len(spread) * (at % count == turn) for at in range(len(spread)))
        run = builder.shuffle_vector(run, shuffle(builder, vector, spread), integers(picks, I32))
    return run


def transposed(builder: Builder, square: Sequence[Value]) -> list[Value]:
    """The columns of a square whose rows are these vectors."""
    rows, width = list(square), len(square)
    half = width // 2
    while half:
        # Exchange the blocks on either side of the diagonal, for ever smaller blocks.
        upper = [width + lane - half if lane & half else lane for lane in range(width)]
        for first in (row for row in range(width) if not row & half):
            pair = rows[first], rows[first + half]
            rows[first] = builder.shuffle_vector(*pair, integers(upper, I32))
            lower = integers((pick + half for pick in upper), I32)
            rows[first + half] = builder.shuffle_vector(*pair, lower)
        half //= 2
    return rows


def element_pointer(
    builder: Builder, base: Value, offset: Value, dtype: DType, is_inside: bool = True
) -> Value:
    element = types.memory_type(dtype)
    if dtype.kind == "c":
        element = ir.ArrayType(element, 2)
    pointer = builder.gep(base, [offset], inbounds=is_inside, source_etype=element)
    is_vector = isinstance(offset.type, ir.VectorType)
    pointer.type = ir.VectorType(POINTER, offset.type.count) if is_vector else POINTER
    return pointer


class Access:
    """Moves elements of one dtype between memory and registers."""

    def __init__(self, builder: Builder, dtype: DType, lanes: Lanes, tag: Value = None) -> None:
        self.builder = builder
        self.dtype = dtype
        self.lanes = lanes
        self.tag = tag  # Alias metadata for scalars.
        self.element = types.memory_type(dtype)
        self.vector = types.with_lanes(self.element, lanes.width)
        self.parts = 2 if dtype.kind == "c" else 1
        self.align = dtype.itemsize // self.parts

    def load(self, pointer: Value, stride: Value | int) -> Value:
        """Elements that lie `stride` apart."""
        builder, width = self.builder, self.lanes.width
        if width > 1 and not isinstance(stride, int):
            loaded = builder.variable(types.constant(0, self.dtype, width))
            with builder.if_else(builder.index(stride).equals(1)) as (contiguous, strided):
                with contiguous:
                    loaded.set(self.load(pointer, 1))
                with strided:
                    loaded.set(self.load_apart(pointer, stride))
            return loaded.get()
        if width > 1 and stride == 1:
            run = self._load_run(pointer, width * self.parts, self.parts)
            if self.parts == 1:
                return self._from_memory([run])
            return self._from_memory(
                [shuffle(builder, run, range(at, 2 * width, 2)) for at in (0, 1)]
            )
        is_near = width > 1 and abs(stride) <= LONGEST_SHUFFLED_STRIDE
        # With a run-time count, finding each lane's address would take several times the code.
        can_mask = not isinstance(self.lanes.active, int) and min(self.align, width) >= 4
        if not (is_near and self.parts == 1 and (self.lanes.is_full or (can_mask and stride > 0))):
            return self.load_apart(pointer, stride)
        lowest = min(0, stride * (width - 1))
        start = builder.offset(pointer, lowest, self.element)
        picks = [lane * stride - lowest for lane in range(width)]
        # Whole registers, of which the last overlaps the one before. LLVM would split a longer run.
        last = max(0, max(picks) + 1 - width)
        vector = self.vector(None)
        for first in (*range(0, last, width), last):
            part = self
            if not self.lanes.is_full:
                wanted = builder.index(self.lanes.active) * stride + (1 - stride - first)
                part = Access(builder, self.dtype, Lanes(width, wanted))
            run = part._load_run(builder.offset(start, first, self.element), width, 1)
            merged = [
                width + pick - first if first <= pick < first + width else lane
                for lane, pick in enumerate(picks)
            ]
            vector = builder.shuffle_vector(vector, run, integers(merged, I32))
        return self._from_memory([vector])

    def load_stretched(self, pointer: Value, stride: Value) -> Value:
        """As `load`, in little code, for a stride that is usually 1."""
        builder, width = self.builder, self.lanes.width
        loaded = builder.variable(types.constant(0, self.dtype, width))
        with builder.if_else(builder.index(stride).equals(1), likely=True) as (contiguous, other):
            with contiguous:
                loaded.set(self.load(pointer, 1))
            with other:
                loaded.set(self.gather(self._spaced(pointer, stride)))
        return loaded.get()

    def load_square(self, pointer: Value, stride: Value | int) -> list[Value]:
        """What `load` gives at `pointer` and at each of the next `width - 1` elements."""
        builder, width = self.builder, self.lanes.width
        rows = [self._load_run(start, width, 1) for start in self._lane_pointers(pointer, stride)]
        return [self._from_memory([row]) for row in transposed(builder, rows)]

    def _load_run(self, pointer: Value, count: int, repeat: int) -> Value:
        vector = vector_type(self.element, count)
        if self.lanes.is_full:
            return self.builder.load(pointer, typ=vector, align=self.align)
        operands = [pointer, I32(self.align), self.lanes.mask(self.builder, repeat), vector(None)]
        name = f"llvm.masked.load.{types.mangle(vector)}.p0"
        return self.builder.call_named(name, vector, *operands)

    def _lane_pointers(self, pointer: Value, stride: Value | int) -> list[Value]:
        """The address of each lane. Idle ones repeat the last active one, or are left out."""
        builder, active = self.builder, self.lanes.active
        if isinstance(active, int):
            steps: list[Value | int] = list(range(active))
        else:
            last = builder.index(active) - 1
            steps = [0, *(builder.minimum(last, lane) for lane in range(1, self.lanes.width))]
        offsets = [builder.index(stride) * step for step in steps[1:]]
        return [pointer, *(element_pointer(builder, pointer, at, self.dtype) for at in offsets)]

    def load_apart(self, pointer: Value, stride: Value | int) -> Value:
        builder, pointers = self.builder, self._lane_pointers(pointer, stride)
        parts = []
        for part in range(self.parts):
            vector = self.vector(None)
            for lane, address in enumerate(pointers):
                address = builder.offset(address, part, self.element)
                item = self._tagged(builder.load(address, typ=self.element, align=self.align))
                is_scalar = self.lanes.width == 1
                vector = item if is_scalar else builder.insert_element(vector, item, I32(lane))
            parts.append(vector)
        return self._from_memory(parts)

    def gather(self, pointers: Value) -> Value:
        name = f"llvm.masked.gather.{types.mangle(self.vector)}.{types.mangle(pointers.type)}"
        rest = [I32(self.align), self.lanes.mask(self.builder), self.vector(None)]
        parts = [
            self.builder.call_named(name, self.vector, addresses, *rest)
            for addresses in self._part_pointers(pointers)
        ]
        return self._from_memory(parts)

    def store(self, value: Value, pointer: Value, stride: Value | int) -> None:
        builder, width = self.builder, self.lanes.width
        parts = self._to_memory(value)
        if width == 1 or (isinstance(stride, int) and stride not in (1, -1)):
            self._store_apart(parts, pointer, stride)
        elif not isinstance(stride, int):
            with builder.if_else(builder.index(stride).equals(1)) as (contiguous, strided):
                with contiguous:
                    self._store_run(parts, pointer)
                with strided:
                    self._store_apart(parts, pointer, stride)
        elif stride == 1:
            self._store_run(parts, pointer)
        elif self.lanes.is_full:
            reverse = [shuffle(builder, part, reversed(range(width))) for part in parts]
            self._store_run(reverse, element_pointer(builder, pointer, I64(1 - width), self.dtype))
        else:
            self._store_apart(parts, pointer, stride)

    def _store_run(self, parts: list[Value], pointer: Value) -> None:
        builder, width, active = self.builder, self.lanes.width, self.lanes.active
        run = parts[0]
        if self.parts == 2:
            picks = [lane + part * width for lane in range(width) for part in (0, 1)]
            run = builder.shuffle_vector(parts[0], parts[1], integers(picks, I32))
        if not isinstance(active, int):
            name = f"llvm.masked.store.{types.mangle(run.type)}.p0"
            mask = self.lanes.mask(builder, self.parts)
            builder.call_named(name, VOID, run, pointer, I32(self.align), mask)
            return
        if active < width:
            # LLVM writes an odd length in pieces, which beats a masked store on AMD processors.
            run = shuffle(builder, run, range(active * self.parts))
        builder.store(run, pointer, align=self.align)

    def _store_apart(self, parts: list[Value], pointer: Value, stride: Value | int) -> None:
        builder = self.builder
        # From the top down, so that what idle lanes write is replaced by the last active one.
        for lane, address in reversed(list(enumerate(self._lane_pointers(pointer, stride)))):
            for part, vector in enumerate(parts):
                item = vector if self.lanes.width == 1 else shuffle(builder, vector, [lane])
                destination = builder.offset(address, part, self.element)
                self._tagged(builder.store(item, destination, align=self.align))

    def store_where(
        self,
        value: Value,
        pointer: Value,
        stride: Value | int | None,
        masks: Sequence[Value | None],
    ) -> None:
        """Store each part of each element where its mask holds. With None, that is nowhere.

        With no stride, `pointer` has an address for each lane.
        """
        builder, width = self.builder, self.lanes.width
        parts = self._to_memory(value)
        if width == 1:
            # Storing to a spare word, rather than branching, costs no mispredictions.
            for at, (part, mask) in enumerate(zip(parts, masks, strict=True)):
                if mask is not None:
                    address = builder.offset(pointer, at, self.element)
                    address = builder.select(mask, address, builder.stack(self.element))
                    self._tagged(builder.store(part, address, align=self.align))
        elif stride is not None and not isinstance(stride, int):
            with builder.if_else(builder.index(stride).equals(1)) as (contiguous, strided):
                with contiguous:
                    self._store_run_where(parts, pointer, masks)
                with strided:
                    self._scatter_where(parts, self._spaced(pointer, stride), masks)
        elif stride == 1:
            self._store_run_where(parts, pointer, masks)
        else:
            pointers = pointer if stride is None else self._spaced(pointer, I64(stride))
            self._scatter_where(parts, pointers, masks)

    def _spaced(self, pointer: Value, stride: Value) -> Value:
        builder, width = self.builder, self.lanes.width
        offsets = builder.mul(types.splat(builder, stride, width), integers(range(width)))
        return element_pointer(builder, pointer, offsets, self.dtype)

    def _in_use(self, mask: Value | None) -> Value:
        if mask is None:
            return types.with_lanes(I1, self.lanes.width)(None)
        builder = self.builder
        return mask if self.lanes.is_full else builder.and_(mask, self.lanes.mask(builder))

    def _store_run_where(
        self, parts: list[Value], pointer: Value, masks: Sequence[Value | None]
    ) -> None:
        run, mask = (interleaved(self.builder, x) for x in (parts, list(map(self._in_use, masks))))
        name = f"llvm.masked.store.{types.mangle(run.type)}.p0"
        self.builder.call_named(name, VOID, run, pointer, I32(self.align), mask)

    def _scatter_where(
        self, parts: list[Value], pointers: Value, masks: Sequence[Value | None]
    ) -> None:
        name = f"llvm.masked.scatter.{types.mangle(self.vector)}.{types.mangle(pointers.type)}"
        for part, at, mask in zip(parts, self._part_pointers(pointers), masks, strict=True):
            if mask is not None:
                self.builder.call_named(name, VOID, part, at, I32(self.align), self._in_use(mask))

    def scatter(self, value: Value, pointers: Value) -> None:
        everywhere = integers([1] * self.lanes.width, I1)
        self._scatter_where(self._to_memory(value), pointers, [everywhere] * self.parts)

    def _part_pointers(self, pointers: Value) -> list[Value]:
        if self.parts == 1:
            return [pointers]
        imaginary = self.builder.gep(pointers, [I64(1)], source_etype=self.element)
        imaginary.type = pointers.type
        return [pointers, imaginary]

    def _tagged(self, instruction: Value) -> Value:
        if self.tag is not None:
            instruction.set_metadata("tbaa", self.tag)
        return instruction

    def _from_memory(self, parts: list[Value]) -> Value:
        if self.dtype.kind == "b":
            return self.builder.icmp_unsigned("!=", parts[0], self.vector(None))
        return types.pair(self.builder, *parts) if self.parts == 2 else parts[0]

    def _to_memory(self, value: Value) -> list[Value]:
        if self.dtype.kind == "b":
            return [self.builder.zext(value, types.with_lanes(I8, self.lanes.width))]
        if self.parts == 2:
            return [self.builder.extract_value(value, part) for part in (0, 1)]
        return [value]
