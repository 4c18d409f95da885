"""Factorisations and triangular systems, with LAPACK's conventions. Its iterations are left out."""

from __future__ import annotations

import functools
from collections.abc import Callable

from numfuse.ir import dims
from numfuse.ir.graph import Node, Value
from numfuse.ops.factorisations import LU, QR, Cholesky, TriangularSolve
from numfuse.stablehlo.exporting import arrays
from numfuse.stablehlo.exporting.arrays import iota, reshape, slice_axis
from numfuse.stablehlo.exporting.builder import (
    Tensor,
    apply,
    broadcast,
    full,
    isnan,
    operation,
    parts,
    where,
)
from numfuse.stablehlo.exporting.elementwise import cast, function
from numfuse.stablehlo.exporting.lowering import Consumer, Exporter, lowers
from numfuse.stablehlo.exporting.reductions import first_true

_conjugate = functools.partial(function, Consumer(), "conjugate")
_divide = functools.partial(function, Consumer(), "divide")
_hypot = functools.partial(function, Consumer(), "hypot")
_copysign = functools.partial(function, Consumer(), "copysign")


def _parts(x: Tensor) -> tuple[Tensor, Tensor]:
    return parts(x) if x.kind == "c" else (x, full(x.type))


def _coordinates(a: Tensor) -> tuple[Tensor, Tensor]:
    """The row and the column of each element, to be broadcast."""
    return iota([a.shape[-2], 1]), iota([1, a.shape[-1]], 1)


def _identity(like: Tensor) -> Tensor:
    rows, columns = _coordinates(like)
    return where(rows.equals(columns), full(like.type, 1), 0)


def _row(a: Tensor, index: Tensor) -> Tensor:
    return slice_axis(a, a.ndim - 2, index, 1)


def _column(a: Tensor, index: Tensor) -> Tensor:
    return slice_axis(a, a.ndim - 1, index, 1)


def _down(x: Tensor, name: str = "add") -> Tensor:
    """Reduce each column to one element. Zero is neutral."""
    total = arrays.reduce(x, [x.ndim - 2], functools.partial(apply, name), 0)
    return reshape(total, [*x.shape[:-2], 1, x.shape[-1]])


def _square(lowering: Exporter, value: Value) -> Tensor:
    """Padded with the identity, which factorises apart from the rest."""
    a = lowering.operand(value)
    mask = lowering.within(a, value.shape, [a.ndim - 2, a.ndim - 1])
    return where(mask, a, _identity(a)) if mask else a


def _lu(a: Tensor) -> list[Tensor]:
    rows, columns = _coordinates(a)
    tall = [*a.shape[:-1], 1]

    def eliminate(step: Tensor, a: Tensor, pivots: Tensor, order: Tensor) -> list[Tensor]:
        real, imaginary = _parts(_column(a, step))
        sizes = abs(real) + abs(imaginary)
        sizes = where((rows < step) | isnan(sizes), 0, sizes)
        best = first_true(sizes.equals(_down(sizes, "maximum")) & (rows >= step), a.ndim - 2)
        best = reshape(best, [*a.shape[:-2], 1, 1])

        def swapped(x: Tensor) -> Tensor:
            is_best = rows.equals(best)
            return where(
                rows.equals(step), _down(where(is_best, x, 0)), where(is_best, _row(x, step), x)
            )

        a = swapped(a)
        column = _column(a, step)
        pivot = _row(column, step)
        factors = _divide(column, broadcast(where(pivot.equals(0), 1, pivot), tall))
        below = where(columns.equals(step), factors, a - factors * _row(a, step))
        a = where((rows > step) & (columns >= step), below, a)
        return [a, where(rows.equals(step), best, pivots), swapped(order)]

    a, *lists = arrays.repeat(a.shape[-1], eliminate, a, *[broadcast(rows, tall)] * 2)
    return [a, *(reshape(item, tall[:-1]) for item in lists)]


def _qr(a: Tensor, is_complete: bool) -> list[Tensor]:
    """R and Q, by Householder's reflections. One that has nothing to clear is the identity."""
    rows, columns = _coordinates(a)
    count = dims.minimum(*a.shape[-2:])

    def reflect(step: Tensor, a: Tensor, adjoint: Tensor) -> list[Tensor]:
        column = _column(a, step)
        head, tail = _row(column, step), where(rows > step, column, 0)
        sizes, (real, imaginary) = _hypot(*_parts(tail)), _parts(head)
        largest = _down(sizes, "maximum")
        scaled = sizes / where(largest.equals(0), 1, largest)
        length = _hypot(_hypot(real, imaginary), largest * apply("sqrt", _down(scaled * scaled)))
        is_clear = largest.equals(0) & imaginary.equals(0)
        diagonal = cast(-_copysign(length, real), a.dtype)
        weight = where(is_clear, 0, _conjugate(_divide(diagonal - head, diagonal)))
        divisor = broadcast(where(is_clear, 1, head - diagonal), tail.shape)
        normal = where(rows.equals(step), 1, _divide(tail, divisor))
        new, adjoint = (x - weight * normal * _down(_conjugate(normal) * x) for x in (a, adjoint))
        new = where(columns.equals(step) & rows.equals(step), where(is_clear, head, diagonal), new)
        return [where((rows >= step) & (columns >= step), new, a), adjoint]

    identity = _identity(full(a.type.with_shape((*a.shape[:-1], a.shape[-2]))))
    a, adjoint = arrays.repeat(count, reflect, a, identity)
    q = arrays.transpose(_conjugate(adjoint), [*range(a.ndim - 2), a.ndim - 1, a.ndim - 2])
    return [where(rows <= columns, a, 0), q]


def _cholesky(a: Tensor) -> list[Tensor]:
    return operation("cholesky", [a], [a.type], "lower = true")


def _solve(a: Tensor, b: Tensor, lower: bool, unit: bool, transposed: bool) -> list[Tensor]:
    flags = f"left_side = true, lower = {lower}, unit_diagonal = {unit}".lower()
    flip = f"#stablehlo<transpose {'TRANSPOSE' if transposed else 'NO_TRANSPOSE'}>"
    return operation("triangular_solve", [a, b], [b.type], f"{flags}, transpose_a = {flip}")


_STANDARD: dict[str, Callable[..., list[Tensor]]] = {
    "lu": _lu,
    "qr": _qr,
    "cholesky": _cholesky,
    "triangular_solve": _solve,
}


def _run(lowering: Exporter, name: str, *operands: Tensor, **options: bool) -> list[Tensor]:
    if any(0 in operand.shape for operand in operands):
        return [full(lowering.type(value)) for value in lowering.node.results]
    return lowering.target.kernels.get(name, _STANDARD[name])(*operands, **options)


@lowers(LU)
def _lower_lu(lowering: Exporter, op: LU, node: Node) -> list[Tensor]:
    return _run(lowering, "lu", _square(lowering, node.operands[0]))


@lowers(QR)
def _lower_qr(lowering: Exporter, op: QR, node: Node) -> list[Tensor]:
    (value,) = node.operands
    a = lowering.masked(value, [value.ndim - 2, value.ndim - 1], 0)
    results = _run(lowering, "qr", a, is_complete=op.mode == "complete")
    if 0 in a.shape:
        results[1:] = map(_identity, results[1:])
    return results[: len(node.results)]


@lowers(Cholesky)
def _lower_cholesky(lowering: Exporter, op: Cholesky, node: Node) -> list[Tensor]:
    a = _square(lowering, node.operands[0])
    (rows, columns), axes = _coordinates(a), [a.ndim - 2, a.ndim - 1]
    a = where(rows.equals(columns), cast(_parts(a)[0], a.dtype), where(rows > columns, a, 0))
    factor = where(rows >= columns, _run(lowering, "cholesky", a)[0], 0)
    failed = arrays.any_true(rows.equals(columns) & ~(_parts(factor)[0] > 0), axes)
    # NumPy lets a NaN through.
    return [factor, failed & ~arrays.any_true(a.differs(a), axes)]


@lowers(TriangularSolve)
def _lower_solve(lowering: Exporter, op: TriangularSolve, node: Node) -> list[Tensor]:
    a, b = node.operands
    operands = _square(lowering, a), lowering.masked(b, [b.ndim - 2], 0)
    return _run(lowering, "triangular_solve", *operands, **op.attributes())
