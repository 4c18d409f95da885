"""`spsolve`, `splu` and `factorized`: host calls of SuperLU, differentiated at their solutions.

Where the graph may break they are mostly left to Python, since SciPy sorts its argument in place
and gives a real factorisation.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from numfuse.frontend.control.solves import Map, solved
from numfuse.frontend.host.callbacks import call_host
from numfuse.frontend.host.effects import Effect
from numfuse.frontend.host.expectations import ExpectedArray
from numfuse.frontend.python import models
from numfuse.frontend.python.models import Model
from numfuse.frontend.python.objects import BoundMethod
from numfuse.frontend.trace import current
from numfuse.frontend.values.convert import asarray
from numfuse.frontend.values.lowerings import Unlowered
from numfuse.frontend.values.tracers import NOTHING, Opaque, fresh
from numfuse.ir.graph import Value
from numfuse.libraries.scipy.sparse.entries import Entries, require_equal
from numfuse.libraries.scipy.sparse.matrices import Matrix
from numfuse.ops.elementwise.markers import StopGradient


def _scipy() -> Any:
    return sys.modules["scipy.sparse.linalg"]


def _described(entries: Entries, data: Value, format: str) -> tuple[Any, ...]:
    """What `_real` needs to make a matrix with these data, in this format."""
    structure = (entries.structure,) if entries.format == "coo" else entries.structure[::-1]
    return entries.format, (fresh(data), *structure), entries.shape, entries.is_exact, format


def _real(held: str, parts: Any, shape: Any, is_exact: bool, format: str) -> Any:
    made = getattr(sys.modules["scipy.sparse"], f"{held}_array")(parts, shape=shape, copy=True)
    if not is_exact and held != "dia":
        made.eliminate_zeros()
    return made.asformat(format)


def _run_spsolve(matrix: Any, b: Any, is_transposed: bool, *options: Any) -> Any:
    real = _real(*matrix)
    return _scipy().spsolve(real.T if is_transposed else real, b.copy(), *options).reshape(b.shape)


def _run_splu(matrix: Any, *options: Any) -> Any:
    return _scipy().splu(_real(*matrix), *options)


def _run_spilu(matrix: Any, args: Any, kwargs: Any) -> Any:
    return _scipy().spilu(_real(*matrix), *args, **kwargs)


def _run_solve(factors: Any, b: Any, trans: str) -> Any:
    return factors.solve(b, trans)


def _in_scipy(name: str, function: Any, args: Any, expected: Any = NOTHING) -> Any:
    """A host call that needs no warning, since SuperLU has no native form."""
    result, uses = (
        call_host(name, function, args, {}, expected, effect=Effect.PURE),
        current().host_calls,
    )
    uses[-1] = uses[-1]._replace(is_unavoidable=True)
    return result


def _host(name: str, function: Any, args: Any, like: Value) -> list[Value]:
    return [_in_scipy(name, function, args, ExpectedArray(like.shape, like.dtype)).value]


def _square(item: Any, message: str) -> Matrix:
    if not isinstance(matrix := models.adopted(item), Matrix):
        raise Unlowered
    require_equal(matrix.shape[:1], matrix.shape[1:], message)
    return matrix


def _floating(*arrays: Any) -> Any:
    return np.result_type(np.float32, *(array.dtype for array in arrays))


def spsolve(A: Any, b: Any, permc_spec: Any = None, use_umfpack: Any = True) -> Any:
    matrix, b = _square(A, "matrix must be square"), asarray(b)
    if b.ndim not in (1, 2) or (matrix.source is not None and current().may_break_here()):
        raise Unlowered
    require_equal(matrix.shape[:1], b.shape[:1], "matrix - rhs dimension mismatch")
    entries, b = matrix.entries, b.astype(_floating(matrix.data, b))

    def solver(format: str, is_transposed: bool) -> Any:
        def solve(_: Map, side: Value) -> list[Value]:
            described = _described(entries, entries.data.value, format)
            args = (described, fresh(side), is_transposed, permc_spec, use_umfpack)
            return _host("scipy.sparse.linalg.spsolve", _run_spsolve, args, side)

        return solve

    # SciPy warns of a format that it has to convert, but only of the user's own call.
    solvers = solver(matrix.python_type._format, False), solver("csc", False), solver("csc", True)
    (x,) = solved(lambda x: [entries.times(fresh(x)).value], [b.value], *solvers)
    return fresh(x).ravel() if b.dims[1:] == (1,) else fresh(x, layout_known=False)


class Factors(Model):
    """SuperLU's object, and the matrix that it came from, unless that is outside the function."""

    methods = ("solve",)

    def __init__(self, real: Opaque, dtype: Any, entries: Entries | None = None) -> None:
        self.real, self.dtype, self.entries = real, dtype, entries

    @property
    def python_type(self) -> Any:
        return _scipy().SuperLU

    def deconstruct(self, deconstructor: Any) -> Any:
        raise self.refusal("this use")  # Its derivative would be lost.

    def solve(self, rhs: Any, trans: Any = "N") -> Any:
        b = asarray(rhs)
        if b.ndim not in (1, 2) or not np.can_cast(b.dtype, self.dtype) or trans not in "NTH":
            raise Unlowered
        if trans == "H":
            return np.conjugate(self.solve(np.conjugate(b), "T"))

        def product(x: Value) -> list[Value]:
            if not self.entries:  # It is a constant, and so only solves are needed.
                return [x]
            entries = self.entries.transposed() if trans == "T" else self.entries
            return [entries.times(fresh(x)).value]

        def solver(form: str) -> Any:
            def solve(_: Map, side: Value) -> list[Value]:
                return _host("SuperLU.solve", _run_solve, (self.real, fresh(side), form), side)

            return solve

        forward, backward = solver(trans), solver("N" if trans == "T" else "T")
        (x,) = solved(product, [b.astype(self.dtype).value], forward, forward, backward)
        return fresh(x, layout_known=False)


def adopt(item: Opaque) -> Factors:
    if current().may_break_here() or not isinstance(item.example, _scipy().SuperLU):
        raise Unlowered
    # Another call may bring factors of another dtype, whose result the host call then refuses.
    return Factors(item, item.example.solve(np.zeros(item.example.shape[0], np.float32)).dtype)


def splu(
    A: Any, permc_spec: Any = None, diag_pivot_thresh: Any = None, relax: Any = None,
    panel_size: Any = None, options: Any = None,
) -> Factors:  # fmt: skip
    if current().may_break_here():
        raise Unlowered
    matrix = _square(A, "can only factor square matrices")
    entries = matrix.entries._replace(data=matrix.data.copy())
    entries = entries._replace(structure=tuple(array.copy() for array in entries.structure))
    described = _described(entries, StopGradient()(entries.data.value), matrix.python_type._format)
    args = (described, permc_spec, diag_pivot_thresh, relax, panel_size, options)
    real = _in_scipy("scipy.sparse.linalg.splu", _run_splu, args)
    return Factors(real, _floating(entries.data), entries)


def spilu(A: Any, *args: Any, **kwargs: Any) -> Factors:
    """Its solves are not those of `A`, so a derivative for `A` is refused."""
    if current().may_break_here():
        raise Unlowered
    matrix = _square(A, "can only factor square matrices")
    described = _described(matrix.entries, matrix.data.value, matrix.python_type._format)
    given = (described, args, kwargs)
    real = _in_scipy("scipy.sparse.linalg.spilu", _run_spilu, given)
    return Factors(real, _floating(matrix.data))


def factorized(A: Any) -> Any:
    if "scikits.umfpack" in sys.modules:  # SciPy would use that.
        raise Unlowered
    return BoundMethod(splu(A), "solve")
