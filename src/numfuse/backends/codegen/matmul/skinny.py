"""Products with a few rows of A, which read B once, where it lies, at the speed of memory.

The lines of B that are read together lie far apart, and each is followed by its neighbour. That
makes a few long streams, which the hardware prefetches far better than many short ones.
"""

from __future__ import annotations

import functools
from abc import abstractmethod
from dataclasses import replace
from typing import Any

from numfuse.backends.codegen.llvm.builder import I32, I64, NULL, POINTER, Builder, Index, Value
from numfuse.backends.codegen.matmul.compensation import Compensation
from numfuse.backends.codegen.matmul.descriptor import (
    Gemm,
    Matrix,
    read_descriptor,
    write_descriptor,
)
from numfuse.backends.codegen.matmul.machine import SPARE_BYTES, Machine, prefetch, shuffle
from numfuse.backends.codegen.matmul.packing import emit_copy
from numfuse.backends.codegen.matmul.tasks import Method, TaskBlock, finish

_TOTALS_BYTES = 16 << 10  # The running totals stay in the level 1 cache.
_STREAMS = 4
_DOT_DEPTH = 4096
_DEPTH_PARTS = 8
_SHORTEST_PART = 32


class _Skinny(Method):
    """Sums a block in scratch memory, then copies it to C, which may be transposed."""

    column_unit = 16

    def __init__(self, machine: Machine, height: int) -> None:
        super().__init__(machine)
        self.height = self.row_unit = height
        self.thread_work = height * (128 << 10) // machine.itemsize
        self.most_units = _TOTALS_BYTES // (height * machine.itemsize * self.column_unit)
        self.totals_stride = self.most_units * self.column_unit + machine.line
        self.copy = emit_copy(machine)
        self.compensation = Compensation(machine)

    @abstractmethod
    def accumulate(
        self, builder: Builder, product: Gemm, block: TaskBlock, totals: list[Value], spare: Value
    ) -> None:
        """Add the block's product to the rows `totals`, which have room for whole vectors."""

    def grid(
        self, builder: Builder, product: Gemm, batches: Index, threads: Index
    ) -> tuple[Index, Index]:
        units = builder.ceil_divide(product.columns, self.column_unit)
        fewest = builder.ceil_divide(units, self.most_units)
        parts = builder.round_up(fewest, builder.ceil_divide(threads, batches))
        return builder.index(1), builder.minimum(parts, units)

    def compute(
        self,
        builder: Builder,
        product: Gemm,
        block: TaskBlock,
        following: TaskBlock,
        scratch: Value,
    ) -> None:
        machine, c = self.machine, product.c
        *totals, spare = (
            machine.at(builder, scratch, row * self.totals_stride) for row in range(self.height + 1)
        )
        size = builder.round_up(block.columns, self.column_unit) * machine.itemsize
        for total in totals:
            builder.call_named("memset", POINTER, total, I32(0), size)
        self.accumulate(builder, product, block, totals, spare)
        source = [scratch, I64(self.totals_stride), I64(1)]
        shape = [block.rows, block.columns]
        builder.call(self.copy, [block.c, c.row_stride, c.column_stride, *source, *shape])
        finish(builder, product, block, builder.index(0), block.rows)

    def compensate(
        self, builder: Builder, block: TaskBlock, totals: list[Value], step: Index, steps: Index
    ) -> None:
        """The saved totals lie beyond the spare bytes, where the blocked method would pack B."""
        recent = Matrix(totals[0], self.totals_stride, 1)
        saved = replace(recent, data=builder.offset(totals[0], SPARE_BYTES))
        shape = block.rows, block.columns
        self.compensation.after_step(builder, step, steps, recent, saved, shape)

    def read_ahead(self, builder: Builder, lines: list[Value], index: Value) -> None:
        """Prefetch, if there is enough arithmetic to slow the loads and hide the instructions."""
        if self.height > 1:
            for line in lines:
                prefetch(builder, self.machine.at(builder, line, index), level=2)

    def rows_of(
        self, builder: Builder, block: TaskBlock, start: Value, stride: Value
    ) -> list[Value]:
        """Pointers to `height` rows of A. Those past the end repeat the last."""
        rows = [builder.minimum(row, block.rows - 1) for row in range(self.height)]
        return [self.machine.at(builder, start, row * stride) for row in rows]


class Rows(_Skinny):
    """For contiguous rows of B: adds multiples of several of them at a time to the totals."""

    def emit(self) -> None:
        """Cut a long vector's product along its depth, so that each thread reads whole rows.

        The parts are a batch of products, and their sum is a product with a vector of ones.
        """
        if self.height > 1:
            super().emit()
            return
        machine = self.machine
        whole = machine.function("whole", [POINTER])
        self.emit_body(whole)
        builder = machine.entry()
        product = read_descriptor(builder, builder.arguments[0], machine.dtype)
        depth, columns = builder.index(product.depth), builder.index(product.columns)
        length, rest = depth // _DEPTH_PARTS, depth % _DEPTH_PARTS
        stride = builder.round_up(columns, machine.line)
        room = (SPARE_BYTES - 2 * _TOTALS_BYTES) // machine.itemsize // (_DEPTH_PARTS + 1)
        count = builder.index(product.rows) * product.batch[0] * product.batch[1] * product.batch[2]
        conditions = [
            count.differs(1),
            length < _SHORTEST_PART,
            stride > room,
            depth * columns < 2 * self.thread_work,
        ]
        with builder.if_then(functools.reduce(builder.or_, conditions)):
            builder.call(whole.function, builder.arguments)
            builder.ret_void()

        def multiply(a: Matrix, b: Matrix, c: Matrix, depth: Value, **changes: Any) -> None:
            part = replace(product, a=a, b=b, c=c, depth=depth, **changes)
            builder.call(whole.function, [write_descriptor(builder, part)])

        # Thread 0 uses only the start of its scratch for totals.
        partials = Matrix(builder.offset(product.scratch, 2 * _TOTALS_BYTES), stride, 1, [stride])
        a = replace(product.a, batch_strides=[length * product.a.column_stride])
        b = replace(product.b, batch_strides=[length * product.b.row_stride])
        multiply(a, b, partials, length, batch=[_DEPTH_PARTS], epilogue=NULL)
        a, b, last = (
            replace(each, data=machine.at(builder, each.data, each.batch_strides[0] * _DEPTH_PARTS))
            for each in (a, b, partials)
        )
        multiply(a, b, last, rest, batch=[1], epilogue=NULL)
        one = builder.stack(machine.element)
        builder.write(machine.element(1), one)
        c = replace(product.c, batch_strides=[0])
        multiply(Matrix(one, 0, 0, [0]), partials, c, _DEPTH_PARTS + 1, batch=[1])
        builder.ret_void()

    def accumulate(
        self, builder: Builder, product: Gemm, block: TaskBlock, totals: list[Value], spare: Value
    ) -> None:
        apart = builder.index(product.depth) // _STREAMS
        with builder.loop(0, apart) as groups:
            steps = [groups.index + apart * stream for stream in range(_STREAMS)]
            self._add_rows(builder, product, block, totals, steps)
            self.compensate(builder, block, totals, groups.index, apart)
        with builder.loop(apart * _STREAMS, product.depth) as rest:
            self._add_rows(builder, product, block, totals, [rest.index])

    def _add_rows(
        self,
        builder: Builder,
        product: Gemm,
        block: TaskBlock,
        totals: list[Value],
        steps: list[Index],
    ) -> None:
        machine, a, b_stride = self.machine, product.a, product.b.row_stride
        scales = [
            [machine.broadcast(builder, a_row, step * a.column_stride) for step in steps]
            for a_row in self.rows_of(builder, block, block.a, a.row_stride)
        ]
        b_rows = [machine.at(builder, block.b, step * b_stride) for step in steps]

        def add(column: Index, mask: Value) -> None:
            vectors = [machine.load(builder, b_row, column, mask) for b_row in b_rows]
            for total, row_scales in zip(totals, scales, strict=True):
                # Summing the group first keeps the rounding error of long sums down.
                partial = builder.fmul(row_scales[0], vectors[0])
                for scale, vector in zip(row_scales[1:], vectors[1:], strict=True):
                    partial = machine.multiply_add(builder, scale, vector, partial)
                updated = builder.fadd(machine.load(builder, total, column), partial)
                machine.store(builder, updated, total, column)

        whole = block.columns & -machine.lanes
        with builder.loop(0, whole, machine.lanes) as across:
            self.read_ahead(builder, b_rows, across.index + 2 * b_stride)
            add(across.index, None)
        with builder.if_then(whole < block.columns):
            add(whole, machine.first_lanes(builder, block.columns - whole))


class Dots(_Skinny):
    """For contiguous columns of B: takes dot products with several of them at a time."""

    def accumulate(
        self, builder: Builder, product: Gemm, block: TaskBlock, totals: list[Value], spare: Value
    ) -> None:
        machine, a = self.machine, product.a
        registers = machine.target.vector_registers
        together = _STREAMS if (_STREAMS + 1) * self.height < registers else _STREAMS // 2
        apart = builder.ceil_divide(block.columns, together)
        in_place = builder.index(a.column_stride).equals(1)
        a_stride = builder.choose(in_place, a.row_stride, _DOT_DEPTH)
        with builder.loop(0, product.depth, _DOT_DEPTH) as steps:
            depth = builder.minimum(product.depth - steps.index, _DOT_DEPTH)
            source = machine.at(builder, block.a, steps.index * a.column_stride)
            with builder.if_then(builder.not_(in_place)):
                strided = [source, a.row_stride, a.column_stride]
                builder.call(self.copy, [spare, a_stride, I64(1), *strided, block.rows, depth])
            a_rows = self.rows_of(builder, block, builder.choose(in_place, source, spare), a_stride)
            b = machine.at(builder, block.b, steps.index)
            b_stride = builder.index(product.b.column_stride)
            with builder.loop(0, apart) as across:
                columns = [across.index + apart * stream for stream in range(together)]
                b_columns = [
                    machine.at(builder, b, builder.minimum(column, block.columns - 1) * b_stride)
                    for column in columns
                ]
                sums = self._dots(builder, a_rows, b_columns, depth, b_stride)
                for row, total in enumerate(totals):
                    partial = _sum_each(builder, sums[row * together : (row + 1) * together])
                    for lane, column in enumerate(columns):
                        before = builder.read(machine.element, total, column)
                        addend = builder.extract_element(partial, I32(lane))
                        builder.write(builder.fadd(before, addend), total, column)
            count = builder.ceil_divide(product.depth, _DOT_DEPTH)
            self.compensate(builder, block, totals, steps.index // _DOT_DEPTH, count)

    def _dots(
        self,
        builder: Builder,
        a_rows: list[Value],
        b_columns: list[Value],
        depth: Index,
        b_stride: Index,
    ) -> list[Value]:
        """For each row and column, a vector whose lanes add up to their dot product."""
        machine = self.machine

        def add(step: Index, mask: Value, sums: list[Value]) -> list[Value]:
            lefts = [machine.load(builder, a_row, step, mask) for a_row in a_rows]
            rights = [machine.load(builder, b_column, step, mask) for b_column in b_columns]
            pairs = [(left, right) for left in lefts for right in rights]
            return [
                machine.multiply_add(builder, left, right, total)
                for (left, right), total in zip(pairs, sums, strict=True)
            ]

        whole = depth & -machine.lanes
        zeros = [machine.vector(None)] * (len(a_rows) * len(b_columns))
        with builder.loop(0, whole, machine.lanes, zeros) as main:
            self.read_ahead(builder, b_columns, main.index + b_stride)
            main.carry(*add(main.index, None, main.values))
        with builder.loop(whole, depth, machine.lanes, main.values) as tail:
            tail.carry(*add(whole, machine.first_lanes(builder, depth - whole), tail.values))
        return tail.values


def _sum_each(builder: Builder, vectors: list[Value]) -> Value:
    """One vector that holds the sum of each of these, all added in the same order."""
    count = len(vectors)
    while len(vectors) > 1:
        both = range(2 * vectors[0].type.count)
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [shuffle(builder, left, right, both) for left, right in pairs]
    (joined,) = vectors
    while (lanes := joined.type.count // count) > 1:
        low = [group * lanes + lane for group in range(count) for lane in range(lanes // 2)]
        high = [lane + lanes // 2 for lane in low]
        joined = builder.fadd(*(shuffle(builder, joined, joined, half) for half in (low, high)))
    return joined
