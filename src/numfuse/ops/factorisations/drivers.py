"""The LAPACK drivers that SciPy offers and NumPy does not."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any, ClassVar

from numfuse.ir.dims import Dim
from numfuse.ir.graph import primitive
from numfuse.ir.types import BOOL, Array, ArrayType, require
from numfuse.ops.factorisations import REAL, MatrixRoutine, _part, _side


def _scipy() -> Any:
    return importlib.import_module("scipy.linalg")


@primitive
class BandedSolve(MatrixRoutine):
    """The `x` with `A @ x = b`, where `bands[upper + i - j, j]` is `A[i, j]`.

    If A `is_definite`, it is Hermitian, and only its upper half is given.
    """

    lower: int
    upper: int
    is_definite: bool = False

    def infer(self, bands: ArrayType, b: ArrayType) -> tuple[ArrayType, ...]:
        require(bands.shape[-2] == self.lower + self.upper + 1, "the number of bands")
        require(b == _part(bands, bands.shape[-1], b.shape[-1]), "a system's shapes or dtypes")
        return b, _part(b, dtype=BOOL)

    def on_one(self, bands: Array, b: Array) -> Sequence[Any]:
        if self.is_definite:
            return [_scipy().solveh_banded(bands, b, check_finite=False)]
        return [_scipy().solve_banded((self.lower, self.upper), bands, b, check_finite=False)]


@primitive
class PartialEigh(MatrixRoutine):
    """As `Eigh`, for `count` values from the `first` on, by the driver that gives SciPy's signs.

    It can be differentiated only if that is all of them.
    """

    iterates: ClassVar[bool] = True

    lower: bool
    vectors: bool
    first: int
    count: Dim

    def infer(self, a: ArrayType) -> tuple[ArrayType, ...]:
        vectors = [_part(a, _side(a), self.count)] * self.vectors
        return _part(a, self.count, dtype=REAL), *vectors, _part(a, dtype=BOOL)

    def on_one(self, a: Array) -> Sequence[Any]:
        subset = (self.first, self.first + self.count - 1) if a.size else None
        options = {"lower": self.lower, "check_finite": False, "subset_by_index": subset}
        found = _scipy().eigh(a, eigvals_only=not self.vectors, **options)
        return found if self.vectors else [found]


@primitive
class Schur(MatrixRoutine):
    """T and Z, where `a = Z @ T @ Z.conj().T`. A real T has a 2 by 2 block for a complex pair."""

    iterates: ClassVar[bool] = True

    def infer(self, a: ArrayType) -> tuple[ArrayType, ...]:
        return a, _part(a, _side(a), _side(a)), _part(a, dtype=BOOL)

    def on_one(self, a: Array) -> Sequence[Any]:
        found: Sequence[Any] = _scipy().schur(a, check_finite=False)
        return found
