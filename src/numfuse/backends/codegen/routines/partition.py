"""Partitions in one pass, after Floyd and Rivest. NumPy's own routine would need the GIL.

A sorted sample gives two bounds that almost surely enclose the wanted positions. Elements below
them go to the front and those above to the back, so that only the few in between need sorting.
If the bounds miss, the whole row is sorted.
"""

from __future__ import annotations

from numfuse.backends.codegen.llvm import maths
from numfuse.backends.codegen.llvm.builder import F64, I1, I64, Index, Value
from numfuse.backends.codegen.routines.function import BufferView, Function
from numfuse.backends.codegen.routines.sorting import Sorter
from numfuse.ir.types import INDEX
from numfuse.ops.reductions import Partition

_SHORTEST_SAMPLED = 512
_SPACING = 17  # Of the sample. It is prime, so that periodic data rarely fall into step with it.


class _Row:
    """Emits the work on one row, with scratch for the elements between the bounds."""

    def __init__(
        self, function: Function, op: Partition, source: BufferView, sorter: Sorter
    ) -> None:
        self._sorter = sorter
        self._function, self._builder = function, function.builder
        self._length = function.builder.index(source.size)
        self._values = function.allocate(source.dtype, *source.shape)
        self._indexes = function.allocate(INDEX, *source.shape) if op.gives_order else None

    def _compare(self, name: str, *operands: Value) -> Value:
        target, dtype = self._function.target, self._values.dtype
        return maths.apply(self._builder, target, name, dtype, operands)

    def _bounds(self, source: BufferView, first: Index, last: Index) -> list[tuple[Value, Value]]:
        """Each bound, and whether it is beyond the sample's end and so bounds nothing."""
        builder, count = self._builder, self._length // _SPACING
        with builder.loop(0, count) as loop:
            self._values[loop.index] = source[loop.index * _SPACING]
        self._sorter.sort_in_place(self._values.part(0, count))
        # Three standard deviations of a rank in the sample.
        root = builder.call_named("llvm.sqrt.f64", F64, builder.sitofp(count, F64))
        margin = builder.index(builder.fptosi(root, I64)) * 3 // 2
        ranks = first // _SPACING - margin, last // _SPACING + margin
        inside = (builder.minimum(builder.maximum(rank, 0), count - 1) for rank in ranks)
        return [
            (self._values[at], at.differs(rank)) for at, rank in zip(inside, ranks, strict=True)
        ]

    def _distribute(
        self, source: BufferView, result: BufferView, first: Index, last: Index
    ) -> list[Index]:
        """Returns how many elements are below the bounds, and how many between them."""
        builder = self._builder
        (low, has_no_low), (high, has_no_high) = self._bounds(source, first, last)
        with builder.loop(0, self._length, carried=[0, 0]) as loop:
            (below, between), element = loop.values, source[loop.index]
            # Writing to all three places spares a branch. Only one of them then moves on.
            for free in (below, self._length - 1 - (loop.index - below - between)):
                result[free] = loop.index if self._indexes else element
            self._values[between] = element
            if self._indexes:
                self._indexes[between] = loop.index
            # NaN fails both comparisons, and so counts as the largest.
            is_below = builder.and_(self._compare("less", element, low), builder.not_(has_no_low))
            is_not_above = builder.or_(self._compare("less_equal", element, high), has_no_high)
            is_between = builder.and_(is_not_above, builder.not_(is_below))
            loop.carry(below + builder.zext(is_below, I64), between + builder.zext(is_between, I64))
        return loop.values

    def _sort(self, source: BufferView, result: BufferView) -> None:
        if self._indexes:
            self._sorter.find_order(source, result)
        else:
            result.copy_from(source)
            self._sorter.sort_in_place(result)

    def partition(self, source: BufferView, result: BufferView, first: Index, last: Index) -> None:
        builder = self._builder
        is_done = builder.variable(I1(0))
        # NumPy sorts complex numbers with NaN in an order that its comparisons do not give.
        if source.dtype.kind != "c":
            with builder.if_then(self._length >= _SHORTEST_SAMPLED):
                below, between = self._distribute(source, result, first, last)
                is_done.set(builder.and_(below <= first, last < below + between))
                with builder.if_then(is_done.get()):
                    self._finish(self._values.part(0, between), result.part(below, between))
        with builder.if_then(builder.not_(is_done.get())):
            self._sort(source, result)

    def _finish(self, values: BufferView, gap: BufferView) -> None:
        self._sort(values, gap)
        if self._indexes:
            with self._builder.loop(0, gap.size) as loop:
                gap[loop.index] = self._indexes[gap[loop.index]]


def partition(
    function: Function,
    op: Partition,
    source: BufferView,
    first: BufferView,
    last: BufferView,
    result: BufferView,
    method: type[Sorter] = Sorter,
) -> None:
    row, builder = _Row(function, op, source, method(function, source)), function.builder
    with function.items() as index:
        # Ahead of the check of its positions, a node may see any.
        ends = (builder.maximum(end[index], 0) for end in (first, last))
        row.partition(source.item(index), result.item(index), *ends)
