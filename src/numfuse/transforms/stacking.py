"""Runs a computation for each element of a batch in turn, and stacks what it gives."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Region, Value, building, emit
from numfuse.ir.types import INDEX_SCALAR, ArrayType, DType
from numfuse.ops import build
from numfuse.ops.control import Loop, index_parameter
from numfuse.ops.sources import Undefined
from numfuse.ops.tools import fit, row_window

_RAGGED = "`vmap` cannot stack results whose shape differs between the elements: {} against {}"


class Row(NamedTuple):
    """One element's result. A size of None is whatever the first element has."""

    shape: tuple[Dim | None, ...]
    dtype: DType


def stack_rows(
    count: Dim, rows: Sequence[Row], element: Callable[[Dim], Sequence[Value]]
) -> list[Value]:
    """Rows of unknown size are appended to a flat array, beside which their sizes are carried."""
    initial = [value for row in rows for value in _empty(count, row)]
    with building(Region()) as body:
        index = index_parameter(body, count)
        carried = [_parameters(body, count, row) for row in rows]
        body.results = [build.constant(True)]
        for row, state, value in zip(rows, carried, element(index.dim), strict=True):
            body.results += _with_row(row, state, index.dim, value)
    operands = [build.dim_value(count), build.constant(True), *initial]
    results = iter(emit(Loop(), operands, [body]).results)
    return [_finished(count, row, results) for row in rows]


def _known(shape: Sequence[Dim | None]) -> tuple[Dim, ...]:
    return tuple(size for size in shape if size is not None)


def _empty(count: Dim, row: Row) -> list[Value]:
    if None not in row.shape:
        return [Undefined(ArrayType((count, *_known(row.shape)), row.dtype))()]
    sizes = [build.dim_value(0) for _ in range(row.shape.count(None) + 1)]
    return [*sizes, Undefined(ArrayType((0,), row.dtype))()]


def _parameters(body: Region, count: Dim, row: Row) -> list[Value]:
    if None not in row.shape:
        return [body.parameter(ArrayType((count, *_known(row.shape)), row.dtype))]
    sizes = [body.parameter(INDEX_SCALAR) for _ in range(row.shape.count(None) + 1)]
    sizes[-1].low = 0
    return [*sizes, body.parameter(ArrayType((sizes[-1].dim,), row.dtype))]


def _with_row(row: Row, state: Sequence[Value], index: Dim, value: Value) -> list[Value]:
    stack = state[-1]
    if None not in row.shape:
        return [build.update(stack, row_window(stack.shape, [index]), value)]
    pairs = zip(value.shape, row.shape, strict=True)
    sizes = [build.dim_value(size) for size, known in pairs if known is None]
    for earlier, size in zip(state, sizes, strict=False):
        agrees = build.any_of(build.at_most(index, 0), build.apply("equal", earlier, size))
        build.check(agrees, ValueError, _RAGGED, earlier, size)
    stack = build.concatenate([stack, build.reshape(value, (value.type.size,))], 0)
    return [*sizes, build.dim_value(stack.shape[0]), stack]


def _finished(count: Dim, row: Row, results: Iterator[Value]) -> Value:
    def next_size() -> Dim:
        size = next(results)
        size.low = 0
        return size.dim

    if None not in row.shape:
        return next(results)
    shape = (count, *(next_size() if size is None else size for size in row.shape))
    next_size()
    return build.reshape(fit(next(results), (dims.product(shape),)), shape)
