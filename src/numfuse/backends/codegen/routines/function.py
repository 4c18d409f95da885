"""The function that does a `Routine` for a run of items, as its emitter sees it.

    int64 routine(int64 count, void *scratch, void *operands..., void *results..., int64 sizes...)

The sizes are those that are known only at run time. It returns nonzero if it is out of memory.
It writes no operand, and no arrays that it writes overlap. What it needs of a library it imports
by name, so the code holds no address.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

from llvmlite import ir

from numfuse.backends.codegen.llvm.builder import (
    I1,
    I8,
    I64,
    NULL,
    POINTER,
    VOID,
    Builder,
    Index,
    Value,
)
from numfuse.backends.codegen.llvm.target import Target
from numfuse.backends.codegen.llvm.vectors import ONE_LANE, Access
from numfuse.backends.codegen.storage import TOO_LARGE, copy_bytes
from numfuse.ir.dims import Dim, Expr, Shape
from numfuse.ir.types import DType
from numfuse.loops.passes.buffers import ALIGNMENT

Size: TypeAlias = Value | int
Imports: TypeAlias = MutableMapping[str, Callable[[], int]]


@dataclass(frozen=True)
class BufferView:
    """One item of an array, in C order. The following items come directly after it."""

    builder: Builder
    data: Value
    shape: tuple[Size, ...]
    dtype: DType

    @property
    def size(self) -> Size:
        return math.prod(self.shape)

    @property
    def bytes(self) -> Size:
        return self.size * self.dtype.itemsize

    def pointer(self, position: Size) -> Value:
        return self.builder.offset(self.data, self.builder.index(position) * self.dtype.itemsize)

    def item(self, index: Size) -> BufferView:
        return BufferView(self.builder, self.pointer(index * self.size), self.shape, self.dtype)

    def part(self, start: Size, count: Size) -> BufferView:
        return BufferView(self.builder, self.pointer(start), (count,), self.dtype)

    def __getitem__(self, position: Size) -> Value:
        return Access(self.builder, self.dtype, ONE_LANE).load(self.pointer(position), 1)

    def __setitem__(self, position: Size, element: Value) -> None:
        Access(self.builder, self.dtype, ONE_LANE).store(element, self.pointer(position), 1)

    def copy_from(self, source: BufferView) -> None:
        copy_bytes(self.builder, self.data, source.data, self.bytes)

    def clear(self) -> None:
        self.builder.call_named("llvm.memset.p0.i64", VOID, self.data, I8(0), self.bytes, I1(0))


class Function:
    avoids_heap = False  # Whether memory is to come from the caller, wherever it can know how much.
    lapack_integer: DType | None = None  # By default, that of SciPy's build.
    most_stack_bytes = 4096  # For one array.

    def __init__(
        self, builder: Builder, target: Target, imports: Imports, sizes: Mapping[Value, Dim]
    ) -> None:
        """`sizes` has what the caller passes for each of the last arguments."""
        self.builder = builder
        self.target = target
        self.count: Index = builder.arguments[0]
        # The fewest items that another thread should take. None keeps all on the calling thread.
        self.grain: int | None = 1
        self.scratch: list[tuple[Shape, int]] = []  # What each thread needs, as `Storage` takes it.
        self._scratch_bytes: Size = 0
        self._sizes = sizes
        self._imports = imports
        self._allocations: list[Value] = []

    @property
    def has_scipy(self) -> bool:
        return self.lapack_integer is None

    def link(self, name: str, find: Callable[[], int]) -> str:
        """Import a symbol. `find` gives its address when the program is loaded."""
        self._imports[name] = find
        return name

    def link_data(self, name: str, find: Callable[[], int]) -> Value:
        module = self.builder.module
        if name not in module.globals:
            ir.GlobalVariable(module, I8, self.link(name, find)).type = POINTER
        return module.globals[name]

    @contextmanager
    def items(self) -> Iterator[Index]:
        with self.builder.loop(0, self.count) as loop:
            yield loop.index

    def allocate(self, dtype: DType, *shape: Size) -> BufferView:
        """Memory that lasts until the function returns. Ask for it outside loops and branches."""
        builder = self.builder
        size = BufferView(builder, NULL, shape, dtype).bytes + 16
        if isinstance(size, int) and size <= self.most_stack_bytes:
            return BufferView(builder, builder.stack(I8, size, align=16), shape, dtype)
        outside = tuple(self._sizes.get(length, length) for length in shape)
        if self.avoids_heap and all(isinstance(length, int | Expr) for length in outside):
            self.scratch.append((outside, dtype.itemsize))
            start = builder.offset(builder.arguments[1], self._scratch_bytes)
            buffer = BufferView(builder, start, shape, dtype)
            self._scratch_bytes += (buffer.bytes + ALIGNMENT - 1) & -ALIGNMENT
            return buffer
        data = builder.call_named("malloc", POINTER, builder.minimum(size, TOO_LARGE))
        self.require(builder.is_not_null(data))
        self._allocations.append(data)
        return BufferView(builder, data, shape, dtype)

    def require(self, has_room: Value) -> None:
        with self.builder.if_then(self.builder.not_(has_room), likely=False):
            self.leave(1)

    def leave(self, status: int = 0) -> None:
        for data in self._allocations:
            self.builder.call_named("free", VOID, data)
        self.builder.ret(I64(status))
