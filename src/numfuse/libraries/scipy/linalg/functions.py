"""The exponential and the square root of a matrix."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from numfuse.frontend.control.regions import branch
from numfuse.frontend.control.solves import Map, solved
from numfuse.frontend.trace import current
from numfuse.frontend.values.convert import asarray, truth
from numfuse.frontend.values.lowerings import Unlowered
from numfuse.frontend.values.storage import refuse_if
from numfuse.frontend.values.tracers import fresh
from numfuse.ir.graph import Value
from numfuse.libraries.numpy.matrix_operands import forbid
from numfuse.libraries.scipy.linalg.operands import asked, held, like, operands, squares
from numfuse.libraries.scipy.polyfills import matrices
from numfuse.ops.factorisations.drivers import Schur
from numfuse.ops.factorisations.matrices import results_of
from numfuse.ops.slopes import differentiated_as, order


def expm(A: Any) -> Any:
    model, a = asked("expm", asarray(A)), squares(operands(False, A)[1][0], LinAlgError)
    return like(current().call(matrices.each_expm, a, held, order.get() is not None), model)


def _moving_root(a: Any, root: Any, triangle: Any, basis: Any) -> Any:
    """Each of Newton's steps, with the Jacobian held at `root`, gets one more derivative right."""

    def product(y: Value) -> list[Value]:
        return [(root @ fresh(y) + fresh(y) @ root).value]

    def solve(_: Map, side: Value) -> list[Value]:
        y = current().call(matrices.sylvester, triangle, basis.conj().T @ fresh(side) @ basis)
        return [(basis @ y @ basis.conj().T).value]

    def transposed(_: Map, side: Value) -> list[Value]:
        return [fresh(solve(product, fresh(side).T.value)[0]).T.value]

    x = root
    for _ in range(order.get() or 0):
        misfit = (a - x @ x).astype(root.dtype)
        x = x + fresh(solved(product, [misfit.value], solve, solve, transposed)[0])
    return x


def sqrtm(A: Any) -> Any:
    """By the Schur form. A real matrix has a real root, unless an eigenvalue is negative."""
    dtype, (a,) = operands(False, A)
    a, call = squares(a, LinAlgError), current().call
    if a.ndim != 2 or 0 in a.dims:
        raise Unlowered
    # Before SciPy 1.16, complex eigenvalues made the root complex too.
    turn, flip = (
        asked("sqrtm", np.array(one, dtype)) for one in ([[1, -1], [1, 1]], [[-1, 1], [0, 1]])
    )
    plain = asked("sqrtm", asarray(A))
    refuse_if(truth(np.any(~np.isfinite(a))), "only SciPy can handle this root", "call it outside")
    *form, failed = results_of(Schur(), held(a).value)
    forbid(failed, "Schur form not found")
    t, z = map(fresh, form)
    has_pairs = np.any(np.diagonal(t, -1) != 0)
    t, z = (t, z) if dtype.kind == "c" else call(matrices.triangular, t, z)
    values = np.diagonal(t)
    if current().may_break_here():  # SciPy may warn.
        refuse_if(truth(np.any(values == 0)), "this matrix is singular", "call `sqrtm` outside")
    triangle = call(matrices.triangular_root, t)
    root = z @ triangle @ z.conj().T
    root = fresh(differentiated_as(root.value, lambda: _moving_root(a, root, triangle, z).value))
    if plain.dtype.kind == "c":
        return like(root, plain)
    is_complex = np.any((values.real < 0) & (values.imag == 0))
    if order.get() is not None:  # A derivative has one dtype.
        refuse_if(truth(is_complex), "this root is complex", "pass a complex matrix")
        return like(root.real, plain)
    is_complex = is_complex | has_pairs if turn.dtype.kind == "c" else is_complex
    return branch(truth(is_complex), lambda: like(root, flip), lambda: like(root.real, plain))
