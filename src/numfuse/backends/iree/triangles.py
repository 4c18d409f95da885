"""StableHLO's `cholesky` and `triangular_solve`, which IREE lacks, as loops over columns."""

from __future__ import annotations

import functools
from collections.abc import Callable

from numfuse.stablehlo.exporting import arrays
from numfuse.stablehlo.exporting.arrays import iota, slice_axis
from numfuse.stablehlo.exporting.builder import Tensor, aligned, parts, where
from numfuse.stablehlo.exporting.elementwise import cast, function
from numfuse.stablehlo.exporting.lowering import Consumer

_function = functools.partial(function, Consumer())


def _swapped(a: Tensor) -> Tensor:
    return arrays.transpose(a, [*range(a.ndim - 2), a.ndim - 1, a.ndim - 2])


def _cholesky(a: Tensor) -> list[Tensor]:
    """Only the lower triangle means anything. A pivot that is not positive leaves 0 or NaN."""
    rows, columns = iota([a.shape[-1], 1]), iota([1, a.shape[-1]], 1)

    def eliminate(step: Tensor, a: Tensor) -> list[Tensor]:
        column = slice_axis(a, a.ndim - 1, step, 1)
        pivot = slice_axis(column, a.ndim - 2, step, 1)
        root = cast(_function("sqrt", parts(pivot)[0] if a.kind == "c" else pivot), a.dtype)
        column = where(rows.equals(step), root, _function("divide", *aligned(column, root)))
        rest = a - column * _swapped(_function("conjugate", column))
        return [where(columns > step, rest, where(columns.equals(step), column, a))]

    return arrays.repeat(a.shape[-1], eliminate, a)


def _solve(a: Tensor, b: Tensor, lower: bool, unit: bool, transposed: bool) -> list[Tensor]:
    a, is_forward = _swapped(a) if transposed else a, lower != transposed
    rows = iota([a.shape[-1], 1])

    def substitute(done: Tensor, b: Tensor) -> list[Tensor]:
        step = done if is_forward else -done + (a.shape[-1] - 1)
        column, known = slice_axis(a, a.ndim - 1, step, 1), slice_axis(b, b.ndim - 2, step, 1)
        if not unit:
            known = _function("divide", *aligned(known, slice_axis(column, a.ndim - 2, step, 1)))
        is_open = rows > step if is_forward else rows < step
        return [where(is_open, b - column * known, where(rows.equals(step), known, b))]

    return arrays.repeat(a.shape[-1], substitute, b)


KERNELS: dict[str, Callable[..., list[Tensor]]] = {
    "cholesky": _cholesky,
    "triangular_solve": _solve,
}
