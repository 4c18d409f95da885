"""Sorts by NumPy's own routines, which use the widest vectors that the processor has."""

from __future__ import annotations

from functools import partial

from numfuse.backends.cpu.libraries import addresses
from numfuse.backends.cpu.libraries.function import Buffer, Function
from numfuse.backends.llvm.builder import I32, NULL, Value
from numfuse.ops.reductions import ArgSort, Sort


def _call(function: Function, name: str, stable: bool, row: Buffer, *order: Value) -> None:
    symbol = f"numpy_{'stable_' * stable}{name}_{row.dtype.name}"
    function.link(symbol, partial(addresses.of_sort, name, row.dtype, stable))
    builder = function.builder
    with builder.if_then(builder.index(row.size) > 1):
        # The last argument is an array object, which only the sorts of strings look at.
        status = builder.call_named(symbol, I32, row.data, *order, row.size, NULL)
        function.require(builder.icmp_signed(">=", status, I32(0)))


def sort_in_place(function: Function, row: Buffer, stable: bool = False) -> None:
    _call(function, "sort", stable, row)


def find_order(function: Function, row: Buffer, order: Buffer, stable: bool = False) -> None:
    with function.builder.loop(0, order.size) as loop:
        order[loop.index] = loop.index
    _call(function, "argsort", stable, row, order.data)


def sort(function: Function, op: Sort, source: Buffer, result: Buffer) -> None:
    with function.items() as index:
        row = result.item(index)
        row.copy_from(source.item(index))
        sort_in_place(function, row, op.stable)


def argsort(function: Function, op: ArgSort, source: Buffer, result: Buffer) -> None:
    with function.items() as index:
        find_order(function, source.item(index), result.item(index), op.stable)
