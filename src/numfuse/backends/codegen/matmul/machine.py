"""What every routine knows of its processor and element type, and the vector operations on them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from llvmlite import ir

from numfuse.backends.codegen.llvm.builder import I32, POINTER, VOID, Builder, Type, Value, define
from numfuse.backends.codegen.llvm.target import Target
from numfuse.backends.codegen.llvm.types import memory_type
from numfuse.backends.codegen.llvm.vectors import integers

CACHE_LINE = 64
SPARE_BYTES = 160 << 10  # Scratch beside the packed block of B.


def block_bytes(target: Target) -> int:
    """The size of a packed block of B: it and the next block's source share the level 2 cache."""
    return (384 if target.vector_registers == 32 else 192) << 10


def thread_scratch_bytes(target: Target) -> int:
    return block_bytes(target) + SPARE_BYTES


class Machine:
    """The setting in which one routine is emitted."""

    def __init__(
        self, module: ir.Module, symbol: str, target: Target, dtype: np.dtype[Any], threads: int
    ) -> None:
        self.module = module
        self.symbol = symbol
        self.target = target
        self.dtype = dtype
        self.threads = threads
        self.itemsize: int = dtype.itemsize
        self.element = memory_type(dtype)
        self.lanes = target.lanes(self.itemsize)
        self.vector = ir.VectorType(self.element, self.lanes)
        self.line = CACHE_LINE // self.itemsize
        # LLVM spills registers when it schedules a longer loop for ARM.
        self.unroll = 2 if target.is_arm else 4
        self._suffix = f"v{self.lanes}f{8 * self.itemsize}"

    def entry(self) -> Builder:
        """Start the routine itself, which takes a descriptor."""
        return define(self.module, self.symbol, VOID, [POINTER])

    def function(self, name: str, parameters: Iterable[Type]) -> Builder:
        """Start a helper. Keeping it out of line saves compile time and registers."""
        name = f"{self.symbol}.{name}"
        return define(self.module, name, VOID, parameters, internal=True, attributes=["noinline"])

    def at(self, builder: Builder, pointer: Value, index: Value | int) -> Value:
        return builder.offset(pointer, index, self.element)

    def load(
        self, builder: Builder, pointer: Value, index: Value | int = 0, mask: Value = None
    ) -> Value:
        """A vector from any element's address. Lanes outside the mask are zero, and not read."""
        pointer = self.at(builder, pointer, index)
        if mask is None:
            return builder.load(pointer, typ=self.vector, align=self.itemsize)
        name = f"llvm.masked.load.{self._suffix}.p0"
        zero = self.vector(None)
        return builder.call_named(name, self.vector, pointer, I32(self.itemsize), mask, zero)

    def store(self, builder: Builder, value: Value, pointer: Value, index: Value | int = 0) -> None:
        builder.store(value, self.at(builder, pointer, index), align=self.itemsize)

    def broadcast(self, builder: Builder, pointer: Value, index: Value | int = 0) -> Value:
        return builder.splat(builder.read(self.element, pointer, index), self.lanes)

    def first_lanes(self, builder: Builder, count: Value) -> Value:
        """The mask of the lanes below `count`."""
        numbers = integers(range(self.lanes), I32)
        limit = builder.splat(builder.trunc(count, I32), self.lanes)
        return builder.icmp_signed("<", numbers, limit)

    def multiply_add(self, builder: Builder, left: Value, right: Value, total: Value) -> Value:
        if self.target.has_fma:
            return builder.call_named(f"llvm.fma.{self._suffix}", self.vector, left, right, total)
        return builder.fadd(builder.fmul(left, right), total)


def shuffle(builder: Builder, left: Value, right: Value, lanes: Iterable[int]) -> Value:
    return builder.shuffle_vector(left, right, integers(lanes, I32))


def prefetch(builder: Builder, pointer: Value, level: int = 1) -> None:
    """Ask for a line in this level of the cache. Any address will do: a prefetch never faults."""
    builder.call_named("llvm.prefetch.p0", VOID, pointer, I32(0), I32(4 - level), I32(1))
