"""`custom_linear_solve` has the derivatives of `np.linalg.solve`, whatever its solver does."""

import numpy as np
import pytest

import numfuse as nf

A = np.array([[4.0, 1.0, 0.5], [-1.0, 5.0, 1.0], [0.3, -0.7, 3.0]])
B = np.array([1.0, -2.0, 0.5])


def relax(matvec, b):
    x, steps = np.zeros_like(b), 0
    while np.abs(b - matvec(x)).max() > 1e-13 * np.abs(b).max():
        x, steps = x + (b - matvec(x)) / 4, steps + 1
    return x, steps


def iterated(a, b):
    return nf.custom_linear_solve(lambda x: a @ x, b, relax, relax, has_aux=True)[0]


def in_python(a, b):
    def solver(matrix):
        return lambda _, b: nf.host_call(np.linalg.solve, b, matrix, b)

    return nf.custom_linear_solve(lambda x: a @ x, b, solver(a), solver(a.T))


def in_parts(a, b):
    def matvec(x):
        y = a @ np.append(x["head"], x["tail"])
        return {"head": y[0], "tail": y[1:]}

    def solver(matrix):
        def solve(_, b):
            x = np.linalg.solve(matrix, np.append(b["head"], b["tail"]))
            return {"head": x[0], "tail": x[1:]}

        return solve

    x = nf.custom_linear_solve(matvec, {"head": b[0], "tail": b[1:]}, solver(a), solver(a.T))
    return np.append(x["head"], x["tail"])


def reference(f, **options):
    return nf.jit(f, backend="reference", **options)


def scalar(solve):
    return lambda p: np.sum(solve(A * p[0] + np.diag(p), B * p) ** 3)


def gradient(f):
    return nf.grad(f)


def forward_over_reverse(f):
    return lambda p: nf.jvp(nf.grad(f), (p,), (B,))[1]


def reverse_over_reverse(f):
    return nf.grad(lambda p: nf.grad(f)(p) @ B)


def reverse_over_forward(f):
    return nf.grad(lambda p: nf.jvp(f, (p,), (B,))[1])


def batched(f):
    return lambda p: nf.grad(lambda q: nf.vmap(f)(q).sum())(np.stack([p, 1.1 * p]))


def recomputed(f):
    return nf.grad(nf.checkpoint(f))


def looped(f):
    return nf.grad(lambda p: sum(f(p + step / 100) for step in range(int(p[0] * 3))))


P = np.array([0.9, 0.2, 0.4])
SLOW = [reverse_over_forward, nf.hessian, batched, recomputed, looped]


@pytest.mark.parametrize(
    "transform",
    [gradient, forward_over_reverse, reverse_over_reverse]
    + [pytest.param(one, marks=pytest.mark.thorough) for one in SLOW],
)
@pytest.mark.parametrize(
    "solve",
    [iterated, *(pytest.param(f, marks=pytest.mark.thorough) for f in (in_python, in_parts))],
)
def test_derivatives_are_those_of_the_solution(solve, transform):
    want = reference(transform(scalar(np.linalg.solve)))(P)
    np.testing.assert_allclose(reference(transform(scalar(solve)))(P), want, rtol=1e-9)


def test_it_is_its_solver_where_nothing_is_differentiated():
    np.testing.assert_allclose(iterated(A, B), np.linalg.solve(A, B))
    np.testing.assert_allclose(reference(iterated, strict=True)(A, B), np.linalg.solve(A, B))


def test_sizes_may_be_known_only_at_run_time():
    def loss(b, solve):
        kept = b[b != 0]
        return np.sum(solve(np.diag(4 + kept) + 0.1 * np.tri(len(kept)), kept) ** 2)

    b = np.array([0.5, 0.0, -0.5, 1.0])
    got = nf.jit(nf.grad(loss), strict=True)(b, iterated)
    np.testing.assert_allclose(got, reference(nf.grad(loss))(b, np.linalg.solve), rtol=1e-9)


def test_a_custom_rule_may_solve_for_its_tangent():
    @nf.custom_jvp
    def solution(b):
        return np.linalg.solve(A, b)

    solution.defjvp(lambda primals, tangents: (solution(*primals), iterated(A, *tangents)))
    got = reference(nf.grad(lambda b: solution(b) @ B))(B)
    np.testing.assert_allclose(got, np.linalg.solve(A.T, B))


def test_reverse_mode_needs_a_transpose():
    def total(b, a, symmetric):
        x, _ = nf.custom_linear_solve(lambda x: a @ x, b, relax, None, symmetric, has_aux=True)
        return x.sum()

    even = (A + A.T) / 2
    got = reference(nf.grad(total))(B, even, True)
    np.testing.assert_allclose(got, np.linalg.solve(even, np.ones(3)))
    with pytest.raises(nf.CaptureError, match="transpose_solve"):
        reference(nf.grad(total))(B, A, False)
