"""`custom_root`."""

import numpy as np
import pytest

import numfuse as nf


def interpreted(function):
    return nf.jit(function, backend="reference", strict=True)


def bisect(f, high):
    low = 0.0
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (low, middle) if f(middle) > 0 else (middle, high)
    return high


def cube_root(a):
    return nf.custom_root(lambda x: x**3 - a, 9.0, bisect, lambda g, y: y / g(1.0))


def test_a_solver_with_no_slope_of_its_own():
    assert cube_root(8.0) == interpreted(cube_root)(8.0) == pytest.approx(2)
    assert interpreted(nf.grad(nf.grad(cube_root)))(8.0) == pytest.approx(-2 / 9 / 32)
    slopes = interpreted(nf.grad(lambda a: nf.vmap(cube_root)(a).sum()))(np.array([1.0, 8.0]))
    np.testing.assert_allclose(slopes, [1 / 3, 1 / 12])


def test_a_tree_with_aux_and_a_tangent_solve_that_uses_the_closure():
    def solution(p):
        def f(x):
            return {"u": p * x["u"] - 1, "v": x["v"] - x["u"].sum()}

        def solve(f, guess):
            return {"u": 1 / p, "v": (1 / p).sum()}, 7

        def tangent_solve(g, y):
            return {"u": y["u"] / p, "v": y["v"] + (y["u"] / p).sum()}

        root, aux = nf.custom_root(f, None, solve, tangent_solve, has_aux=True)
        return root["v"] * aux

    p = np.array([1.0, 2.0])
    np.testing.assert_allclose(interpreted(nf.hessian(solution))(p), np.diag(14 / p**3))


def test_a_residual_of_another_shape_is_an_error():
    def f(a):
        return nf.custom_root(lambda x: np.ones(2) * x - a, 1.0, lambda f, x: a, lambda g, y: y)

    with pytest.raises(ValueError, match=r"`f\(x\)` is float64 of shape \(2,\)"):
        nf.grad(f)(1.0)
