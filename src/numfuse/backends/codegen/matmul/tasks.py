"""Divides C into a grid of blocks for each batch entry, and runs one task for each block."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

from numfuse.backends.codegen.llvm.builder import I64, POINTER, VOID, Builder, Index, Value
from numfuse.backends.codegen.matmul.descriptor import Gemm, Matrix, read_descriptor
from numfuse.backends.codegen.matmul.machine import Machine, thread_scratch_bytes
from numfuse.backends.codegen.runtime import pool


@dataclass(frozen=True)
class TaskBlock:
    """One task's part of C. The pointers are to its corner, its rows of A and its columns of B."""

    batch: Index
    row: Index
    column: Index
    rows: Index
    columns: Index
    a: Value
    b: Value
    c: Value


class Method(ABC):
    """A way to multiply. Blocks start on multiples of `row_unit` and `column_unit`."""

    row_unit: int
    column_unit: int
    thread_work: int  # The multiplications that make another thread worthwhile.

    def __init__(self, machine: Machine) -> None:
        self.machine = machine

    @abstractmethod
    def grid(
        self, builder: Builder, product: Gemm, batches: Index, threads: Index
    ) -> tuple[Index, Index]:
        """Into how many parts the rows and the columns are cut."""

    @abstractmethod
    def compute(
        self,
        builder: Builder,
        product: Gemm,
        block: TaskBlock,
        following: TaskBlock,
        scratch: Value,
    ) -> None:
        """Compute and finish a block. The same thread will probably take `following` next."""

    def emit(self) -> None:
        self.emit_body(self.machine.entry())

    def emit_body(self, builder: Builder) -> None:
        """Fill in a function that takes a descriptor."""
        machine = self.machine
        task = self._emit_task()
        product = read_descriptor(builder, builder.arguments[0], machine.dtype)
        batches = builder.index(product.batch[0]) * product.batch[1] * product.batch[2]
        outputs = batches * product.rows * product.columns
        with builder.if_then(outputs.equals(0)):
            builder.ret_void()
        # Storing an output costs about as much as a few multiplications.
        work = outputs * (product.depth + 8)
        most = builder.choose(builder.index(product.alone).differs(0), 1, machine.threads)
        threads = builder.maximum(builder.minimum(work // self.thread_work, most), 1)
        # A triangle's blocks differ in their work, so threads need several each to end together.
        is_uneven = builder.and_(builder.index(product.triangle).differs(0), threads > 1)
        shares = builder.choose(is_uneven, 3 * threads, threads)
        row_parts, column_parts = self.grid(builder, product, batches, shares)
        job = builder.words([builder.arguments[0], row_parts, column_parts])
        count = batches * row_parts * column_parts
        with builder.if_then(threads > 1):
            pool.call_parallel(builder, task, job, count)
            builder.ret_void()
        with builder.loop(0, count) as tasks:
            builder.call(task, [job, tasks.index, I64(0)])
        builder.ret_void()

    def _emit_task(self) -> Value:
        builder = self.machine.function("task", [POINTER, I64, I64])
        job, index, thread = builder.arguments
        product = read_descriptor(builder, builder.read(POINTER, job), self.machine.dtype)
        grid = builder.read(I64, job, 1), builder.read(I64, job, 2)
        block, following = (self._locate(builder, product, grid, at) for at in (index, index + 1))
        start = thread * thread_scratch_bytes(self.machine.target)
        self.compute(builder, product, block, following, builder.offset(product.scratch, start))
        return builder.finish()

    def _locate(
        self, builder: Builder, product: Gemm, grid: tuple[Index, Index], index: Index
    ) -> TaskBlock:
        row_parts, column_parts = grid
        strip = index // column_parts
        batch = strip // row_parts
        row, rows = _part(builder, product.rows, self.row_unit, strip % row_parts, row_parts)
        column, columns = _part(
            builder, product.columns, self.column_unit, index % column_parts, column_parts
        )
        outer = batch // product.batch[2]
        position = outer // product.batch[1], outer % product.batch[1], batch % product.batch[2]

        def corner(matrix: Matrix, offset: Index) -> Value:
            for coordinate, stride in zip(position, matrix.batch_strides, strict=True):
                offset += coordinate * stride
            return self.machine.at(builder, matrix.data, offset)

        a = corner(product.a, row * product.a.row_stride)
        b = corner(product.b, column * product.b.column_stride)
        c = corner(product.c, row * product.c.row_stride + column * product.c.column_stride)
        return TaskBlock(batch, row, column, rows, columns, a, b, c)


def _part(
    builder: Builder, size: Value, unit: int, part: Index, parts: Index
) -> tuple[Index, Index]:
    """The start and length of one of several nearly equal parts, in whole units."""
    units = builder.ceil_divide(size, unit)
    start = part * units // parts * unit
    return start, builder.minimum((part + 1) * units // parts * unit, size) - start


def finish(builder: Builder, product: Gemm, block: TaskBlock, row: Index, rows: Index) -> None:
    """Call the epilogue, if there is one, on these rows of the block."""
    with builder.if_then(builder.is_not_null(product.epilogue)):
        down = [block.row + row, block.row + row + rows]
        across = [block.column, block.column + block.columns]
        transposed = builder.index(product.transposed).differs(0)
        bounds = [
            builder.choose(transposed, swapped, plain)
            for swapped, plain in zip(across + down, down + across, strict=True)
        ]
        builder.call_pointer(product.epilogue, VOID, product.context, block.batch, *bounds)
