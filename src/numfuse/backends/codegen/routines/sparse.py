"""Sparse products. Threads share out the rows where each makes its own row of the result."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from numfuse.backends.codegen import tiling
from numfuse.backends.codegen.closures import pack_context, unpack_context
from numfuse.backends.codegen.llvm import maths, types
from numfuse.backends.codegen.llvm.builder import (
    I1,
    I64,
    POINTER,
    VOID,
    Builder,
    Index,
    Value,
    define,
)
from numfuse.backends.codegen.llvm.target import Target
from numfuse.backends.codegen.llvm.vectors import Access, Lanes
from numfuse.backends.codegen.routines.function import BufferView, Function, Size
from numfuse.backends.codegen.runtime import pool
from numfuse.ops.sparse import SparseProduct

_MOST_TASKS = 64
_ENTRY_WORK = 4
_BLOCK_BYTES = 128  # Of a row of the result, which is held in registers.


class _Rows:
    """Emits the product for a range of the matrix's rows."""

    def __init__(self, builder: Builder, target: Target, buffers: Sequence[BufferView]) -> None:
        self.builder, self.target = builder, target
        self.indptr, self.indices, self.data, self.x, self.y = buffers
        self.columns = self.x.shape[1]

    def _index(self, array: BufferView, position: Size, most: Size) -> Index:
        """As an unsigned number, a negative one is too large as well."""
        builder = self.builder
        value, limit = builder.sext(array[position], I64), builder.index(most)
        return builder.index(builder.choose(builder.icmp_unsigned("<", value, limit), value, limit))

    def _add_product(self, total: Value, position: Index, factor: Value, lanes: Lanes) -> Value:
        builder, dtype = self.builder, self.data.dtype
        entry = types.splat(builder, self.data[position], lanes.width)
        term = maths.apply(builder, self.target, "multiply", dtype, [entry, factor])
        return maths.apply(builder, self.target, "add", dtype, [total, term])

    def _blocks(self) -> Iterator[tuple[Size, Lanes]]:
        """The first column and the lanes of whole blocks of columns, and then of what is left."""
        builder, columns = self.builder, self.columns
        width = min(_BLOCK_BYTES // self.x.dtype.itemsize, 32)
        left = columns % width
        if not isinstance(columns, int) or columns >= width:
            with builder.loop(0, columns - left, width) as blocks:
                yield blocks.index, Lanes(width, width)
        if not isinstance(left, int):
            with builder.if_then(left > 0):
                yield columns - left, Lanes(width, left)
        elif left:
            yield columns - left, Lanes(1 << (left - 1).bit_length(), left)

    @contextlib.contextmanager
    def _rows(self, first: Size, last: Size) -> Iterator[tuple[Index, Index, Index]]:
        count = self.data.size
        with self.builder.loop(first, last, carried=[self._index(self.indptr, first, count)]) as at:
            stop = self._index(self.indptr, at.index + 1, count)
            yield at.index, at.values[0], stop
            at.carry(stop)

    def gather(self, first: Size, last: Size) -> None:
        builder, x, y = self.builder, self.x, self.y
        with self._rows(first, last) as (row, start, stop):
            for column, lanes in self._blocks():
                access = Access(builder, x.dtype, lanes)
                zeros = types.constant(0, x.dtype, lanes.width)
                with builder.loop(start, stop, carried=[zeros]) as entries:
                    read = self._index(self.indices, entries.index, x.shape[0] - 1)
                    factor = access.load(x.pointer(read * self.columns + column), 1)
                    entries.carry(
                        self._add_product(entries.values[0], entries.index, factor, lanes)
                    )
                access.store(entries.values[0], y.pointer(row * self.columns + column), 1)

    def scatter(self) -> None:
        builder, x, y = self.builder, self.x, self.y
        with self._rows(0, x.shape[0]) as (row, start, stop):
            for column, lanes in self._blocks():
                access = Access(builder, x.dtype, lanes)
                factor = access.load(x.pointer(row * self.columns + column), 1)
                with builder.loop(start, stop) as entries:
                    written = self._index(self.indices, entries.index, y.shape[0] - 1)
                    place = y.pointer(written * self.columns + column)
                    total = self._add_product(access.load(place, 1), entries.index, factor, lanes)
                    access.store(total, place, 1)


def _define_task(function: Function, buffers: Sequence[BufferView]) -> tuple[Value, list[Value]]:
    """A function that does one of a number of runs of rows, and the rest of its context."""
    sizes = [size for one in buffers for size in one.shape if not isinstance(size, int)]
    module = function.builder.module
    builder = define(module, f"rows{len(module.globals)}", VOID, [POINTER, I64, I64], internal=True)
    context, run, _ = builder.arguments
    runs, *fields = unpack_context(builder, context, [I64, *[POINTER] * 5, *[I64] * len(sizes)])
    own = iter(fields[len(buffers) :])
    shapes = [tuple(n if isinstance(n, int) else next(own) for n in one.shape) for one in buffers]
    views = [
        BufferView(builder, fields[at], shapes[at], one.dtype) for at, one in enumerate(buffers)
    ]
    rows = views[-1].shape[0]
    _Rows(builder, function.target, views).gather(run * rows // runs, (run + 1) * rows // runs)
    return builder.finish(), [*(one.data for one in buffers), *sizes]


def product(function: Function, op: SparseProduct, *buffers: BufferView) -> None:
    builder, (_, _, data, x, y) = function.builder, buffers
    is_empty = builder.or_(builder.index(x.size).equals(0), builder.index(y.size).equals(0))
    with builder.if_then(builder.or_(is_empty, I1(op.transposed))):
        y.clear()
    work = (data.size + y.shape[0]) * y.shape[1] * _ENTRY_WORK
    with builder.if_then(builder.not_(is_empty)):
        if op.transposed:
            return _Rows(builder, function.target, buffers).scatter()
        if isinstance(work, int) and work < tiling.PARALLEL_WORK:
            return _Rows(builder, function.target, buffers).gather(0, y.shape[0])
        runs = builder.minimum(builder.index(work) // tiling.TASK_WORK, _MOST_TASKS)
        task, fields = _define_task(function, buffers)
        context = pack_context(builder, [builder.maximum(runs, 1), *fields])
        with builder.if_else(runs > 1) as (several, one):
            with several:
                pool.call_parallel(builder, task, context, runs)
            with one:
                builder.call(task, [context, I64(0), I64(0)])
    return None
