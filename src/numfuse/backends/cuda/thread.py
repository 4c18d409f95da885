"""What one thread of a kernel can do besides arithmetic: find itself, wait, shuffle and share."""

from __future__ import annotations

import dataclasses
from collections import ChainMap
from collections.abc import Mapping, Sequence

from llvmlite import ir

from numfuse.backends.codegen.llvm import types
from numfuse.backends.codegen.llvm.builder import I8, I32, I64, POINTER, VOID, Builder, Index, Value
from numfuse.backends.codegen.llvm.evaluator import CodeOptions, Environment
from numfuse.backends.codegen.llvm.vectors import ONE_LANE, Access, element_pointer
from numfuse.ir import dims
from numfuse.ir.dims import Dim, Symbol
from numfuse.ir.shapes import at_most
from numfuse.ir.types import DType
from numfuse.loops.ir.expressions import Slot

WARP = 32
THREADS = 256  # In a block.
WIDEST = 16  # The bytes of one load. Every slot starts at a multiple of this.
_SHARED = 3  # The address space.
_ALL_LANES = I32(-1)


@dataclasses.dataclass(frozen=True)
class Row:
    """Elements of one dtype, in any memory."""

    builder: Builder
    pointer: Value
    dtype: DType

    def address(self, position: Value | int) -> Value:
        return element_pointer(self.builder, self.pointer, self.builder.index(position), self.dtype)

    def after(self, count: Value | int) -> Row:
        return Row(self.builder, self.address(count), self.dtype)

    def __getitem__(self, position: Value | int) -> Value:
        loaded = Access(self.builder, self.dtype, ONE_LANE).load(self.address(position), 1)
        return self.builder.wrap(loaded)

    def __setitem__(self, position: Value | int, value: Value) -> None:
        Access(self.builder, self.dtype, ONE_LANE).store(value, self.address(position), 1)

    def _run(self, count: int) -> tuple[ir.VectorType, int]:
        """The type and the alignment of so many neighbours."""
        parts = count * (2 if self.dtype.kind == "c" else 1)
        vector = ir.VectorType(types.memory_type(self.dtype), parts)
        return vector, min(count * self.dtype.itemsize, WIDEST)

    def load_run(self, first: Value, count: int) -> list[Value]:
        """Neighbours, in as few loads as can be. `first` is a multiple of their count."""
        builder, kind, (vector, align) = self.builder, self.dtype.kind, self._run(count)
        run = builder.load(self.address(first), typ=vector, align=align)
        parts = [builder.wrap(builder.extract_element(run, I32(at))) for at in range(vector.count)]
        if kind == "c":
            return [types.pair(builder, *parts[at : at + 2]) for at in range(0, len(parts), 2)]
        return [builder.icmp_unsigned("!=", at, I8(0)) for at in parts] if kind == "b" else parts

    def store_run(self, first: Value, values: Sequence[Value]) -> None:
        builder, kind, (vector, align) = self.builder, self.dtype.kind, self._run(len(values))
        if kind == "c":
            values = [builder.extract_value(value, part) for value in values for part in (0, 1)]
        run = vector(ir.Undefined)
        for at, value in enumerate(values):
            part = builder.zext(value, I8) if kind == "b" else value
            run = builder.insert_element(run, part, I32(at))
        builder.store(run, self.address(first), align=align)


class Thread:
    """The kernel that is being emitted. All threads of a block must reach `wait` and `shuffle`."""

    def __init__(self, builder: Builder, options: CodeOptions) -> None:
        self.builder = builder
        self.pointers: dict[Slot, Value] = {}
        self.frame = Environment(builder, options, {}, self.pointers.__getitem__, {})
        self.rank = self._register("tid") & (THREADS - 1)  # The mask tells LLVM its range.
        self.block, self.blocks = self._register("ctaid"), self._register("nctaid")
        self.grid_rank, self.grid_size = self.block * THREADS + self.rank, self.blocks * THREADS

    def _register(self, name: str) -> Index:
        value = self.builder.call_named(f"llvm.nvvm.read.ptx.sreg.{name}.x", I32)
        return self.builder.index(self.builder.zext(value, I64))

    def row(self, slot: Slot) -> Row:
        return Row(self.builder, self.pointers[slot], slot.dtype)

    def shared(self, dtype: DType, count: int) -> Row:
        """Uninitialised memory that the threads of a block have in common."""
        module = self.builder.module
        kind = ir.ArrayType(I8, max(count, 1) * dtype.itemsize)
        memory = ir.GlobalVariable(module, kind, f"shared{len(module.globals)}", _SHARED)
        memory.linkage, memory.align = "internal", WIDEST
        memory.type = ir.PointerType(addrspace=_SHARED)
        return Row(self.builder, self.builder.addrspacecast(memory, POINTER), dtype)

    def wait(self, team: int = THREADS) -> None:
        """Wait until each team of so many neighbours has got here, and sees what it has stored."""
        if team > WARP:
            self.builder.call_named("llvm.nvvm.barrier.cta.sync.aligned.all", VOID, I32(0))
        elif team > 1:
            self.builder.call_named("llvm.nvvm.bar.warp.sync", VOID, _ALL_LANES)

    def shuffle(self, value: Value, mode: str, amount: Value | int) -> Value:
        """The value in another lane of the warp: at `lane ^ amount` for "bfly", at `lane - amount`
        for "up" (or its own, if there is none), and at `amount` for "idx"."""
        builder, kind = self.builder, value.type
        if isinstance(kind, ir.LiteralStructType):
            parts = (self.shuffle(builder.extract_value(value, at), mode, amount) for at in (0, 1))
            return types.pair(builder, *parts)
        if not isinstance(kind, ir.IntType):
            bits = builder.bitcast(value, I32 if isinstance(kind, ir.FloatType) else I64)
            return builder.bitcast(self.shuffle(bits, mode, amount), kind)
        if kind.width < 32:
            return builder.trunc(self.shuffle(builder.zext(value, I32), mode, amount), kind)
        if kind.width == 64:
            low, high = (
                builder.zext(self.shuffle(builder.trunc(half, I32), mode, amount), I64)
                for half in (value, builder.lshr(value, I64(32)))
            )
            return builder.or_(low, builder.shl(high, I64(32)))
        bound = I32(0 if mode == "up" else WARP - 1)
        name = f"llvm.nvvm.shfl.sync.{mode}.i32"
        lane = I32(amount) if isinstance(amount, int) else builder.trunc(amount, I32)
        return builder.call_named(name, I32, _ALL_LANES, value, lane, bound)


def with_symbols(frame: Environment, symbols: Mapping[Symbol, Value]) -> Environment:
    return dataclasses.replace(frame, symbols=ChainMap(dict(symbols), frame.symbols))


def coordinates(frame: Environment, number: Index, sizes: Sequence[Dim]) -> list[Index]:
    """Where a position in C order lies in a box. A GPU divides 32 bits much faster than 64."""
    builder, found = frame.builder, []
    is_narrow = at_most(dims.product(sizes), 2**31)
    for size in reversed(sizes[1:]):
        divisor = frame.dim(size)
        if is_narrow:
            narrow = builder.udiv(builder.trunc(number, I32), builder.trunc(divisor, I32))
            quotient = builder.index(builder.zext(narrow, I64))
        else:
            quotient = number // divisor
        found.append(number - quotient * divisor)
        number = quotient
    return [number, *reversed(found)][: len(sizes)]
