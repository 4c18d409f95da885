"""Sorts by NumPy's own routines, which use the widest vectors that the processor has."""

from __future__ import annotations

from functools import partial

from numfuse.backends.codegen.llvm.builder import I32, NULL, Value
from numfuse.backends.codegen.routines import addresses
from numfuse.backends.codegen.routines.function import BufferView, Function
from numfuse.ops.reductions import ArgSort, Sort


class Sorter:
    """Sorts rows that are no longer than a model. Make it outside loops and branches."""

    def __init__(self, function: Function, model: BufferView, stable: bool = False) -> None:
        self.function = function
        self.stable = stable

    def _call(self, name: str, row: BufferView, *order: Value) -> None:
        function, builder = self.function, self.function.builder
        symbol = f"numpy_{'stable_' if self.stable else ''}{name}_{row.dtype.name}"
        function.link(symbol, partial(addresses.of_sort, name, row.dtype, self.stable))
        with builder.if_then(builder.index(row.size) > 1):
            # The last argument is an array object, which only the sorts of strings look at.
            status = builder.call_named(symbol, I32, row.data, *order, row.size, NULL)
            function.require(builder.icmp_signed(">=", status, I32(0)))

    def sort_in_place(self, row: BufferView) -> None:
        self._call("sort", row)

    def find_order(self, row: BufferView, order: BufferView) -> None:
        with self.function.builder.loop(0, order.size) as loop:
            order[loop.index] = loop.index
        self._call("argsort", row, order.data)


def sort(
    function: Function,
    op: Sort,
    source: BufferView,
    result: BufferView,
    method: type[Sorter] = Sorter,
) -> None:
    sorter = method(function, source, op.stable)
    with function.items() as index:
        row = result.item(index)
        row.copy_from(source.item(index))
        sorter.sort_in_place(row)


def argsort(
    function: Function,
    op: ArgSort,
    source: BufferView,
    result: BufferView,
    method: type[Sorter] = Sorter,
) -> None:
    sorter = method(function, source, op.stable)
    with function.items() as index:
        sorter.find_order(source.item(index), result.item(index))
