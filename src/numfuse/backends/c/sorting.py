"""A stable merge sort, in NumPy's order: NaN comes last."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from numfuse.backends.codegen.llvm import maths, types
from numfuse.backends.codegen.llvm.builder import I64, POINTER, VOID, Builder, Index, Value, define
from numfuse.backends.codegen.llvm.target import Target
from numfuse.backends.codegen.routines.function import BufferView, Function
from numfuse.backends.codegen.routines.sorting import Sorter
from numfuse.ir.types import INDEX, DType, kind_of

_RUN = 8  # Runs of this length are sorted by insertion.


class MergeSorter(Sorter):
    def __init__(self, function: Function, model: BufferView, stable: bool = False) -> None:
        super().__init__(function, model, stable)
        self._spare = function.allocate(max(model.dtype, INDEX, key=_size), *model.shape)

    def _call(self, name: str, row: BufferView, *order: Value) -> None:
        builder, symbol = self.function.builder, f"{name}_{row.dtype.name}"
        if symbol not in builder.module.globals:
            parameters = [POINTER, POINTER, POINTER, I64]
            inner = define(builder.module, symbol, VOID, parameters, attributes=["noinline"])
            _emit_sort(inner, self.function.target, row.dtype, bool(order))
        items = order[0] if order else row.data
        builder.call_named(symbol, VOID, row.data, items, self._spare.data, row.size)


def _size(dtype: DType) -> int:
    return dtype.itemsize


def _precedes(builder: Builder, target: Target, dtype: DType, a: Value, b: Value) -> Value:
    part = types.component_dtype(dtype)

    def less(x: Value, y: Value) -> Value:
        return maths.apply(builder, target, "less", part, [x, y])

    def nan_rank(*parts: Value) -> Index:
        """Complex numbers with NaN come in the order R + nanj, nan + Rj, nan + nanj."""
        rank = builder.index(0)
        for x in parts:
            rank = rank * 2 + builder.zext(
                maths.apply(builder, target, "not_equal", part, [x, x]), I64
            )
        return rank

    if kind_of(dtype) not in "fc":
        return less(a, b)
    if dtype.kind != "c":
        return builder.or_(less(a, b), nan_rank(a) < nan_rank(b))
    left, right = ([builder.extract_value(z, at) for at in (0, 1)] for z in (a, b))
    by_imaginary = builder.and_(builder.not_(less(right[0], left[0])), less(left[1], right[1]))
    by_value = builder.or_(less(left[0], right[0]), by_imaginary)
    first, second = nan_rank(*left), nan_rank(*right)
    return builder.select(first.equals(second), by_value, first < second)


def _emit_sort(builder: Builder, target: Target, dtype: DType, is_indirect: bool) -> None:
    """`sort(keys, items, spare, count)`. The items are the keys themselves, or their positions."""
    *pointers, count = builder.arguments
    keys = BufferView(builder, pointers[0], (count,), dtype)
    items = BufferView(builder, pointers[1], (count,), INDEX if is_indirect else dtype)

    def precedes(*pair: Value) -> Value:
        return _precedes(builder, target, dtype, *(keys[at] if is_indirect else at for at in pair))

    _sort_runs(items, precedes)
    with builder.while_loop([_RUN, items.data, pointers[2]]) as passes:
        width, source, spare = passes.values
        passes.require(width < count)
        with builder.loop(0, count, width * 2) as pairs:
            ends = [builder.minimum(pairs.index + width * at, count) for at in range(3)]
            _merge(replace(items, data=source), replace(items, data=spare), ends, precedes)
        passes.carry(width * 2, spare, source)
    with builder.if_then(builder.icmp_unsigned("!=", source, items.data)):
        items.copy_from(replace(items, data=source))
    builder.ret_void()


def _sort_runs(items: BufferView, precedes: Callable[[Value, Value], Value]) -> None:
    builder = items.builder
    with builder.loop(1, items.size) as loop:
        item = items[loop.index]
        with builder.while_loop([loop.index]) as search:
            (gap,) = search.values
            search.require((gap % _RUN).differs(0))
            search.require(precedes(item, before := items[gap - 1]))
            items[gap] = before
            search.carry(gap - 1)
        items[gap] = item


def _merge(
    source: BufferView,
    result: BufferView,
    ends: list[Index],
    precedes: Callable[[Value, Value], Value],
) -> None:
    builder, (start, middle, stop) = source.builder, ends
    with builder.while_loop([start, middle]) as loop:
        left, right = loop.values
        loop.require(builder.and_(left < middle, right < stop))
        first, second = source[left], source[right]
        overtakes = precedes(second, first)
        result[left + right - middle] = maths.select(builder, overtakes, second, first)
        step = builder.index(builder.zext(overtakes, I64))
        loop.carry(left + 1 - step, right + step)
    rest = builder.choose(left < middle, left, right)
    with builder.loop(0, middle - left + stop - right) as loop:
        result[left + right - middle + loop.index] = source[rest + loop.index]
