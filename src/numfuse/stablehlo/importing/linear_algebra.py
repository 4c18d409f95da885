"""Rules for Fourier transforms and factorisations, and for the LAPACK calls that JAX emits."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from numfuse.ir import dims
from numfuse.ir.dims import Shape
from numfuse.ir.graph import Value
from numfuse.ops import build
from numfuse.ops.factorisations import COMPLEX, LU, REAL, SVD, Cholesky, Eig, Eigh, TriangularSolve
from numfuse.ops.factorisations.matrices import adjoint, conjugate, results_of, swapped
from numfuse.ops.fourier import Fourier
from numfuse.ops.views import Window
from numfuse.stablehlo.importing.movement import padded
from numfuse.stablehlo.importing.sizes import fit
from numfuse.stablehlo.importing.translation import OpContext, rule

_Routine = Callable[..., Sequence[Value | None]]


@rule("fft")
def _fourier(site: OpContext, x: Value) -> Value:
    kind, lengths, last = site["fft_type"].lower(), site["fft_length"], x.ndim - 1
    if 0 in lengths:
        return build.full(site.shape, 0, site.dtype)
    inner: Any = "ifft" if kind.startswith("i") else "fft"
    steps = [(last - back, inner if back else kind, n) for back, n in enumerate(lengths[::-1])]
    for axis, name, length in steps[::-1] if kind == "irfft" else steps:
        transform = Fourier(name, length, 1 if inner == "ifft" else 0)
        x = build.move_axis(transform(build.move_axis(x, axis, last)), last, axis)
    return x


def _wide(value: Value) -> Value:
    return build.cast(value, COMPLEX if value.dtype.kind == "c" else REAL)


def lapack(*routines: str) -> Callable[[_Routine], _Routine]:
    """Register a rule that works in double precision. A result of None is scratch space."""

    def register(function: _Routine) -> _Routine:
        @rule(*(f"@lapack_{letter}{name}_ffi" for name in routines for letter in "sdcz"))
        def emit(site: OpContext, *operands: Value) -> list[Value]:
            results = zip(function(site, *map(_wide, operands)), site.operation.types, strict=True)
            stack = operands[0].shape
            return [
                build.cast(value, type.dtype)
                if value
                else build.full(_filled(type.shape, stack), 0, type.dtype)
                for value, type in results
            ]

        return function

    return register


def _filled(shape: Sequence[int | None], like: Shape) -> Shape:
    return tuple(like[at] if size is None else size for at, size in enumerate(shape))


def _square(a: Value) -> Value:
    return fit(a, (*a.shape[:-1], a.shape[-2]))


def _cholesky(a: Value, lower: bool) -> tuple[Value, Value]:
    factor, failed = results_of(Cholesky(), _square(a if lower else adjoint(a)))
    return factor if lower else adjoint(factor), failed


@rule("cholesky")
def _cholesky_or_nan(site: OpContext, a: Value) -> Value:
    factor, failed = _cholesky(_wide(a), site.get("lower", False))
    spread = build.broadcast(failed, factor.shape, range(failed.ndim))
    return build.cast(build.select(spread, math.nan, factor), site.dtype)


@lapack("potrf")
def _potrf(site: OpContext, a: Value) -> Sequence[Value]:
    return _cholesky(a, chr(site["uplo"]) == "L")


def _solved(a: Value, b: Value, on_left: bool, lower: bool, unit: bool, form: str) -> Value:
    """`form` is "N", "T" or "C", for `a` itself, its transpose or its adjoint."""
    a, b = _square(conjugate(a) if form == "C" else a), b if on_left else swapped(b)
    solver = TriangularSolve(lower, unit, transposed=(form != "N") == on_left)
    solution = solver(a, fit(b, (*a.shape[:-1], b.shape[-1])))
    return solution if on_left else swapped(solution)


@rule("triangular_solve")
def _triangular_solve(site: OpContext, a: Value, b: Value) -> Value:
    form = {"NO_TRANSPOSE": "N", "TRANSPOSE": "T", "ADJOINT": "C"}[site["transpose_a"]]
    flags = site["left_side"], site["lower"], site["unit_diagonal"]
    return build.cast(_solved(_wide(a), _wide(b), *flags, form), site.dtype)


@lapack("trsm")
def _trsm(site: OpContext, a: Value, b: Value, *scale: Value) -> list[Value]:
    side, triangle, diagonal, form = (chr(site[key]) for key in ("side", "uplo", "diag", "trans_x"))
    b = build.multiply(b, *scale) if scale else b
    return [_solved(a, b, side == "L", triangle == "L", diagonal == "U", form)]


@lapack("getrf")
def _getrf(site: OpContext, a: Value) -> list[Value | None]:
    """Zeros that make a matrix square are never pivots, and change none of its factors."""
    side, none = dims.maximum(*a.shape[-2:]), [0] * a.ndim
    highs = [*none[2:], *(side - size for size in a.shape[-2:])]
    factors, pivots, _ = results_of(LU(), padded(a, build.constant(0, a.dtype), none, highs, none))
    pivots = build.slice_axis(pivots, a.ndim - 2, 0, dims.minimum(*a.shape[-2:]))
    return [build.view(factors, Window.box(a.shape, none)), build.add(pivots, 1), None]


@lapack("syevd", "heevd")
def _eigh(site: OpContext, a: Value) -> list[Value | None]:
    routine = Eigh(chr(site["uplo"]) == "L", vectors=chr(site["mode"]) == "V")
    values, *vectors, failed = results_of(routine, _square(a))
    return [vectors[0] if vectors else None, values, failed]


@lapack("geev")
def _geev(site: OpContext, a: Value) -> list[Value | None]:
    if chr(site["compute_left"]) == "V":
        raise site.unsupported("with left eigenvectors")
    values, *vectors, failed = results_of(Eig(chr(site["compute_right"]) == "V"), _square(a))
    parts = [values] if a.dtype == COMPLEX else [build.apply(n, values) for n in ("real", "imag")]
    return [*parts, None, vectors[0] if vectors else None, failed]


@lapack("gesdd", "gesvd")
def _svd(site: OpContext, a: Value) -> list[Value | None]:
    modes: dict[str, Any] = {"A": "full", "S": "reduced", "N": "values"}
    if (letter := chr(site["mode"])) not in modes:
        raise site.unsupported(f"in mode {letter}")
    values, *vectors, failed = results_of(SVD(modes[letter]), a)
    return [None, values, *vectors, failed] if vectors else [None, values, None, None, failed]
