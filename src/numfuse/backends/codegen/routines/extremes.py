"""Finds the few smallest or largest elements of a row, with vectors and hardly a branch.

To find the 5 smallest, deal the row out to 16 lanes and take each lane's minimum. Five of those are
at most the fifth smallest of them, so that is a *threshold* which the answer cannot exceed. A
second pass collects the *candidates* within it, about six, and only those are sorted. A long row
gets its threshold from a sample, so that it is read little more than once.
"""

from __future__ import annotations

from llvmlite import ir

from numfuse.backends.codegen.llvm import maths, types
from numfuse.backends.codegen.llvm.builder import I1, I32, I64, Index, Value
from numfuse.backends.codegen.llvm.vectors import Access, Lanes, integers
from numfuse.backends.codegen.routines.function import BufferView, Function
from numfuse.backends.codegen.routines.sorting import Sorter
from numfuse.ir.types import INDEX
from numfuse.ops.reductions import Extremes, identity

_LANES = 16
_WORD = 32  # The elements that are tested for candidates at once.
_MOST_COUNTED = 64  # So many are sorted by comparing each with all the others.
_SAMPLE = 512  # Elements for each lane.
_SPARSEST_SAMPLE = 16


class _Row:
    """Emits the work on one row."""

    def __init__(self, function: Function, op: Extremes, model: BufferView, sorter: Sorter) -> None:
        self._builder, self._target = function.builder, function.target
        self._op, self._sorter = op, sorter
        self._length, self._dtype = function.builder.index(model.size), model.dtype
        self._values = function.allocate(model.dtype, *model.shape)
        self._positions = function.allocate(INDEX, *model.shape) if op.gives_order else None
        # What `_sort` leaves: the values, or their order.
        self._sorted = function.allocate(INDEX if op.gives_order else model.dtype, *model.shape)
        self._worst = identity("maximum" if op.is_largest else "minimum", model.dtype)[()]

    def _test(self, name: str, *operands: Value) -> Value:
        return maths.apply(self._builder, self._target, name, self._dtype, operands)

    def _beats(self, a: Value, b: Value) -> Value:
        """False for NaN, which therefore sets no threshold and is always a candidate."""
        return self._test("less", *((b, a) if self._op.is_largest else (a, b)))

    def _precedes(self, a: Value, b: Value) -> Value:
        builder = self._builder
        if self._dtype.kind != "f":
            return self._test("less", a, b)
        return builder.and_(builder.fcmp_unordered("<", a, b), builder.fcmp_ordered("ord", a, a))

    def _access(self, width: int, active: Value | None = None) -> Access:
        return Access(self._builder, self._dtype, Lanes(width, width if active is None else active))

    def _sort(self, count: Index) -> None:
        builder, values, result = self._builder, self._values.part(0, count), self._sorted
        with builder.if_else(count <= _MOST_COUNTED) as (few, many):
            with few:
                self._sort_by_counting(values)
            with many:
                if self._op.gives_order:
                    self._sorter.find_order(values, result.part(0, count))
                else:
                    result.part(0, count).copy_from(values)
                    self._sorter.sort_in_place(result.part(0, count))

    def _sort_by_counting(self, values: BufferView) -> None:
        """An element's rank is the number of those that come before it."""
        builder, count = self._builder, self._builder.index(values.size)
        kind = ir.VectorType(I32, _LANES)
        ranks = builder.stack(kind)
        with builder.loop(0, count, _LANES) as vectors:
            first, active = vectors.index, builder.minimum(count - vectors.index, _LANES)
            own = self._access(_LANES, active).load(values.pointer(first), 1)
            with builder.loop(0, count, carried=[kind(None)]) as others:
                other = types.splat(builder, values[others.index], _LANES)
                lane = types.splat(builder, builder.trunc(others.index - first, I32), _LANES)
                is_earlier = builder.icmp_signed("<", lane, integers(range(_LANES), I32))
                stays = builder.and_(is_earlier, builder.not_(self._precedes(own, other)))
                is_before = builder.or_(self._precedes(other, own), stays)
                others.carry(builder.add(others.values[0], builder.zext(is_before, kind)))
            builder.store(others.values[0], ranks)
            with builder.loop(0, active) as lanes:
                rank = builder.zext(builder.read(I32, ranks, lanes.index), I64)
                at = first + lanes.index
                self._sorted[rank] = at if self._op.gives_order else values[at]

    def _threshold(self, source: BufferView, wanted: Index) -> Value:
        builder, access = self._builder, self._access(_LANES)
        lanes = builder.round_up(wanted * 2, _LANES)
        threshold = builder.variable(types.constant(self._worst, self._dtype, 1))
        with builder.if_then(lanes * 2 <= self._length):
            spacing = builder.minimum(self._length // (lanes * _SAMPLE), _SPARSEST_SAMPLE)
            step, worst = lanes * (spacing | 1), types.constant(self._worst, self._dtype, _LANES)
            with builder.loop(0, lanes, _LANES) as vectors:
                with builder.loop(vectors.index, self._length - _LANES + 1, step, [worst]) as loop:
                    (best,), new = loop.values, access.load(source.pointer(loop.index), 1)
                    loop.carry(builder.select(self._beats(new, best), new, best))
                access.store(best, self._values.pointer(vectors.index), 1)
            self._sort(lanes)
            found = self._sorted[lanes - wanted if self._op.is_largest else wanted - 1]
            threshold.set(self._values[found] if self._op.gives_order else found)
        return threshold.get()

    def _collect(self, source: BufferView, threshold: Value) -> Index:
        """Copy the candidates in their order, and count them."""
        builder, whole = self._builder, self._length & -_WORD
        count, word = builder.variable(0), ir.IntType(_WORD)

        def note(position: Index, step: Value | int) -> None:
            self._values[count.get()] = source[position]
            if self._positions:
                self._positions[count.get()] = position
            count.set(count.get() + step)

        with builder.loop(0, whole, _WORD) as words:
            elements = self._access(_WORD).load(source.pointer(words.index), 1)
            is_beaten = self._beats(types.splat(builder, threshold, _WORD), elements)
            bits = builder.zext(builder.bitcast(builder.not_(is_beaten), word), I64)
            with builder.while_loop([bits]) as loop:
                (rest,) = loop.values
                loop.require(rest.differs(0))
                note(words.index + builder.cttz(rest, I1(1)), 1)
                loop.carry(rest & (rest - 1))
        with builder.loop(whole, self._length) as loop:
            is_beaten = self._beats(threshold, source[loop.index])
            note(loop.index, builder.zext(builder.not_(is_beaten), I64))
        return builder.index(count.get())

    def select(self, source: BufferView, result: BufferView) -> None:
        builder, wanted = self._builder, self._builder.index(result.size)
        count = self._collect(source, self._threshold(source, wanted))
        self._sort(count)
        first = count - wanted if self._op.is_largest else 0
        with builder.loop(0, wanted) as loop:
            found = self._sorted[loop.index + first]
            result[loop.index] = self._positions[found] if self._positions else found


def extremes(
    function: Function,
    op: Extremes,
    source: BufferView,
    result: BufferView,
    method: type[Sorter] = Sorter,
) -> None:
    row, builder = _Row(function, op, source, method(function, source, op.stable)), function.builder
    with builder.if_then(builder.index(result.size) > 0), function.items() as index:
        row.select(source.item(index), result.item(index))
