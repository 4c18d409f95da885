"""`LinearOperator`, `cg` and `gmres`.

A solve is differentiated at its solution, by more solves of the same kind. Those start from zero,
and have the first one's relative accuracy and its limit on iterations. They have no `info` to
return, so one that fails raises `LinAlgError`.
"""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numfuse.frontend.control.solves import Map, solved, transposing
from numfuse.frontend.python import library_source, models
from numfuse.frontend.python.models import Model
from numfuse.frontend.python.objects import BoundMethod
from numfuse.frontend.trace import current, tracing
from numfuse.frontend.values.convert import as_index, asarray, is_number, require, truth, value_of
from numfuse.frontend.values.lowerings import Unlowered
from numfuse.frontend.values.reconstruction import Applied
from numfuse.frontend.values.tracers import Opaque, TracedArray, TracedScalar, fresh
from numfuse.ir.graph import Value
from numfuse.ir.types import INDEX
from numfuse.libraries.numpy.matrix_operands import forbid
from numfuse.libraries.scipy.polyfills import krylov
from numfuse.libraries.scipy.sparse.entries import require_equal
from numfuse.libraries.scipy.sparse.matrices import Matrix, assume, sizes
from numfuse.ops import build
from numfuse.ops.factorisations.matrices import conjugate


def _scipy() -> Any:
    return sys.modules["scipy.sparse.linalg"]


class Operator(Model):
    attributes, methods = ("shape", "ndim", "dtype"), ("matvec", "dot", "__call__")
    ndim = 2

    def __init__(self, shape: Any, *functions: Any) -> None:
        self.shape, self.functions, self.dtype = shape, functions, None

    @property
    def python_type(self) -> Any:
        return type(_scipy().LinearOperator((1, 1), abs, dtype=float))

    def deconstruct(self, deconstructor: Any) -> Any:
        if current().decisions.may_break:  # Python can give SciPy a compiled callback.
            raise self.refusal("the making")
        parts = (self.shape, *self.functions[:3], self.dtype, self.functions[3])
        return Applied(_scipy().LinearOperator, list(map(deconstructor.of, parts)))

    def matvec(self, x: Any) -> Any:
        if (x := asarray(x)).ndim != 1:
            raise Unlowered
        require_equal(x.shape, self.shape[1:], "dimension mismatch")
        return asarray(current().call(self.functions[0], x)).reshape(self.shape[0])

    dot = __call__ = matvec

    def operate(self, function: Any, operands: Sequence[Any]) -> Any:
        if function not in (operator.matmul, operator.mul) or operands[0] is not self:
            raise Unlowered
        return self.matvec(operands[1])


def LinearOperator(
    shape: Any, matvec: Any, rmatvec: Any = None, matmat: Any = None, dtype: Any = None,
    rmatmat: Any = None,
) -> Operator:  # fmt: skip
    made = Operator(sizes(shape), matvec, rmatvec, matmat, rmatmat)
    if dtype is None:
        dtype = made.matvec(current().call(np.zeros, made.shape[1], np.int8)).dtype
    made.dtype = np.dtype(dtype)
    return made


class _OfMatrix(Operator):
    @property
    def python_type(self) -> Any:
        return type(_scipy().aslinearoperator(np.eye(1)))

    def deconstruct(self, deconstructor: Any) -> Any:
        raise self.refusal("the making")


def aslinearoperator(A: Any) -> Any:
    if isinstance(A, Operator):
        return A
    shape, dtype, _ = _operator(A)
    if isinstance(A, Opaque) and isinstance(A.example, _scipy().LinearOperator):
        return A
    if not isinstance(A, Opaque | Matrix | TracedArray):
        raise Unlowered
    made = _OfMatrix(shape, BoundMethod(A, "dot"))
    made.dtype = dtype
    return made


def _operator(item: Any) -> tuple[Any, Any, Callable[[Any], Any]]:
    """The shape, the dtype and the product of what a solver takes for a matrix."""
    call, item = current().call, models.adopted(item)
    if isinstance(item, Matrix):
        return item.shape, item.data.dtype, lambda x: item.entries.times(x)
    if isinstance(item, Operator):
        return item.shape, item.dtype, item.matvec
    if library_source.is_readable(item) and isinstance(item.example, _scipy().LinearOperator):
        if hasattr(item.example, "psolve"):
            raise Unlowered
        shape, dtype, matvec = (call(getattr, item, name) for name in ("shape", "dtype", "matvec"))
        return sizes(shape), dtype, lambda x: asarray(call(matvec, x))
    if not isinstance(array := item, TracedArray) or array.ndim != 2:
        raise Unlowered
    return array.shape, array.dtype, lambda x: array @ x


@functools.cache
def _is_scipys(name: str) -> bool:
    """Whether this release of SciPy takes our steps, on a system that needs many."""
    side = np.arange(30.0)
    a, b, m = (
        np.diag(1 + side) + np.cos(side[:, None] - side) / 4,
        np.sin(side),
        np.diag(2 + np.cos(side)),
    )
    with tracing(None):
        x, info = getattr(_scipy(), name)(a, b, rtol=1e-3, M=m)
        own = getattr(krylov, name)(a.dot, m.dot, b, 0 * b, 1e-3 * np.linalg.norm(b), 300, None)
    return bool(info == own[1] and np.allclose(x, own[0], rtol=1e-7, atol=1e-9))


def _solve(
    name: str, A: Any, b: Any, x0: Any, tolerances: Any, maxiter: Any, M: Any, callback: Any,
    **options: Any,
) -> Any:  # fmt: skip
    call, b, (shape, of_matrix, matvec) = current().call, asarray(b), _operator(A)
    is_plain = all(map(is_number, tolerances)) and not isinstance(x0, str) and _is_scipys(name)
    if (
        not is_plain
        or b.dims[1:] not in ((), (1,))
        or not b.ndim
        or not isinstance(of_matrix, np.dtype)
    ):
        raise Unlowered
    require_equal(shape[:1], shape[1:], "expected square matrix")
    require_equal(shape[:1], b.shape[:1], "shapes of A and b are incompatible")
    dtype = np.result_type(*(one if one.char in "fdFD" else float for one in (of_matrix, b.dtype)))
    b = b.astype(dtype).ravel()
    psolve: Callable[[Any], Any] = asarray
    if M is not None:
        other, _, psolve = _operator(M)
        require_equal(shape, other, "matrix and preconditioner have different shapes")
    if x0 is not None:
        if not (x0 := asarray(x0)).ndim or x0.dims[1:] not in ((), (1,)):
            raise Unlowered
        require_equal(shape[:1], x0.shape[:1], "shapes of A and x0 are incompatible")
    rtol, atol = (call(float, one) for one in tolerances)
    require(build.apply("invert", truth(atol < 0)), ValueError, "`atol` must not be negative")
    most = 10 * b.shape[0] if maxiter is None else call(operator.index, maxiter)
    assume(build.at_most(1, as_index(most)), "a solve with no iterations")
    size, solver = call(float, np.linalg.norm(b)), getattr(krylov, name)
    enough = call(max, atol, rtol * size)

    def product(x: Value) -> list[Value]:
        return [value_of(matvec(fresh(x)), dtype)]

    def first(_: Map, side: Value) -> list[Value]:
        start = np.zeros_like(b) if x0 is None else x0.astype(dtype).ravel()
        x, info = call(
            solver, matvec, psolve, fresh(side), start, enough, most, callback, **options
        )
        return [_like(x, side), value_of(info, INDEX)]

    def wanted(side: Value) -> Any:
        ratio = np.where(size > atol, np.divide(enough, size), np.maximum(rtol, 1e-10))
        return ratio * np.linalg.norm(fresh(side))

    def misfit(apply: Map, x: Value, side: Value) -> Any:
        return np.linalg.norm(fresh(apply(x)[0]) - fresh(side))

    def forbid_misfit(is_suspect: Any, found: Any, side: Value, message: str) -> None:
        """One that is near rounding is no failure, whatever the tolerance."""
        least = np.finfo(dtype).eps ** 0.5 * np.linalg.norm(fresh(side))
        forbid(truth(is_suspect & (found > np.maximum(wanted(side), least))), message)

    def again(apply: Map, side: Value, psolve: Any = psolve) -> list[Value]:
        def multiply(x: Any) -> Any:
            return fresh(apply(_like(x, side))[0])

        given = (multiply, psolve, fresh(side), np.zeros_like(b), wanted(side), most, None)
        x, info = call(solver, *given, **({"restart": options["restart"]} if options else {}))
        message = f"`{name}` did not converge for a derivative, which starts from zero"
        x = _like(x, side)
        forbid_misfit(info != 0, misfit(apply, x, side), side, f"{message}: raise `maxiter`")
        return [x]

    def transposed(vecmat: Map, side: Value) -> list[Value]:
        if name == "gmres":
            backward = transposing(lambda x: [_like(psolve(fresh(x)), x)])
            return again(vecmat, side, lambda x: fresh(backward(_like(x, side))[0]))
        (x,) = again(product, conjugate(side))
        own, true = misfit(product, x, conjugate(side)), misfit(vecmat, conjugate(x), side)
        message = "the gradient of `cg` needs a Hermitian matrix: use `gmres`"
        forbid_misfit(true > 10 * own, true, side, message)
        return [conjugate(x)]

    x, info = solved(product, [b.value], first, again, transposed)
    return fresh(x), TracedScalar(info, is_python=True)


def _like(x: Any, model: Value) -> Value:
    return build.reshape(value_of(x, model.dtype), model.shape)


def cg(
    A: Any, b: Any, x0: Any = None, *, rtol: Any = 1e-5, atol: Any = 0.0, maxiter: Any = None,
    M: Any = None, callback: Any = None,
) -> Any:  # fmt: skip
    return _solve("cg", A, b, x0, (rtol, atol), maxiter, M, callback)


def gmres(
    A: Any, b: Any, x0: Any = None, *, rtol: Any = 1e-5, atol: Any = 0.0, restart: Any = None,
    maxiter: Any = None, M: Any = None, callback: Any = None, callback_type: Any = None,
) -> Any:  # fmt: skip
    if callback_type not in (("x", "pr_norm") if callback is not None else (None, "x", "pr_norm")):
        raise Unlowered
    restart = 20 if restart is None else current().call(operator.index, restart)
    assume(build.at_most(1, as_index(restart)), "a cycle with no iterations")
    options = {"restart": restart, "shows_residuals": callback is not None and callback_type != "x"}
    return _solve("gmres", A, b, x0, (rtol, atol), maxiter, M, callback, **options)
