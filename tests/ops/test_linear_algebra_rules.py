"""Derivatives and batching of factorisations and Fourier transforms."""

import numpy as np
import pytest
import scipy.linalg
from harness import assert_same
from numpy import linalg
from transforms.kit import check_batches, check_derivatives, normal

import numfuse as nf
from numfuse.ops import build
from numfuse.ops.factorisations import (
    LU,
    QR,
    SVD,
    Cholesky,
    Eig,
    Eigh,
    LeastSquares,
    TriangularSolve,
    matrices,
)
from numfuse.ops.factorisations.matrices import results_of
from numfuse.ops.fourier import Fourier
from numfuse.ops.reductions import Partition


def values(kind, *shape):
    return normal(*shape) + 1j * normal(*shape, seed=1) if kind is complex else normal(*shape)


def all_of(op):
    return lambda *operands: results_of(op, *operands)


def projector(columns):
    return matrices.product(columns, matrices.adjoint(columns))


def last_columns(basis, count):
    return build.slice_axis(basis, 1, basis.shape[1] - count, count)


def svd_without_choices(mode):
    """What does not depend on the phases, or on how a basis is completed."""

    def invariants(a):
        singular, left, right, _ = results_of(SVD(mode), a)
        first = matrices.product(build.slice_axis(left, 1, 0, 1), build.slice_axis(right, 0, 0, 1))
        bases = left, matrices.adjoint(right)
        return [singular, first, *(projector(last_columns(basis, 2)) for basis in bases)]

    return invariants


def complete_qr(a):
    r, q = results_of(QR("complete"), a)
    return [r, build.slice_axis(q, 1, 0, 2), projector(last_columns(q, 2))]


def least_squares(a, b):
    return results_of(LeastSquares(), a, b, build.constant(1e-9))


def pseudo_inverse(a):
    return matrices.pseudo_inverse(a, build.constant(1e-9))


def of_rank_two(function):
    return lambda left, right, *others: function(matrices.product(left, right), *others)


def shifted(function):
    """Keeps the matrix positive definite, and so far from singular."""
    return lambda a, *others: function(
        build.add(a, build.multiply(matrices.identity_like(a), 6)), *others
    )


SQUARE, TALL, WIDE = (3, 3), (4, 2), (2, 4)
CASES = {
    "lu": (all_of(LU()), (2, 3, 3)),
    "solve": (matrices.solve, SQUARE, (3, 2)),
    "lower": (shifted(all_of(TriangularSolve(True))), SQUARE, (3, 2)),
    "upper": (all_of(TriangularSolve(False, unit=True, transposed=True)), (2, 3, 3), (2, 3, 1)),
    "cholesky": (shifted(all_of(Cholesky())), (2, 3, 3)),
    "qr tall": (all_of(QR("reduced")), TALL),
    "qr wide": (all_of(QR("complete")), WIDE),
    "qr complete": (complete_qr, TALL),
    "r": (all_of(QR("r")), (2, 3, 3)),
    "eigh": (all_of(Eigh(lower=True, vectors=True)), SQUARE),
    "eigh upper": (all_of(Eigh(lower=False, vectors=True)), SQUARE),
    "eigvalsh": (all_of(Eigh(lower=True, vectors=False)), (2, 3, 3)),
    "eig": (all_of(Eig(vectors=True)), (4, 4)),
    "eigvals": (all_of(Eig(vectors=False)), SQUARE),
    "svd tall": (svd_without_choices("full"), TALL),
    "svd wide": (svd_without_choices("full"), WIDE),
    "svd reduced": (svd_without_choices("reduced"), (4, 3)),
    "svdvals": (all_of(SVD("values")), (2, 2, 3)),
    "lstsq tall": (least_squares, TALL, (4, 3)),
    "lstsq wide": (least_squares, WIDE, (2, 1)),
    "lstsq deficient": (of_rank_two(lambda a, b: least_squares(a, b)[0]), TALL, (2, 3), (4, 1)),
    "pinv deficient": (of_rank_two(pseudo_inverse), TALL, (2, 3)),
    "fft": (lambda x: Fourier("fft", 5, 0.5)(build.cast(x, np.dtype(complex))), (2, 5)),
    "ifft": (lambda x: Fourier("ifft", 4, 1)(build.cast(x, np.dtype(complex))), (4,)),
    "rfft even": (lambda x: Fourier("rfft", 6, 0)(matrices.real(x)), (6,)),
    "rfft odd": (lambda x: Fourier("rfft", 5, 1)(matrices.real(x)), (2, 5)),
    "irfft even": (lambda x: Fourier("irfft", 6, 1)(build.cast(x, np.dtype(complex))), (4,)),
    "irfft odd": (lambda x: Fourier("irfft", 7, 0.5)(build.cast(x, np.dtype(complex))), (4,)),
}


@pytest.mark.parametrize("name", CASES)
def test_rules(name):
    function, *shapes = CASES[name]
    check_derivatives(function, *(values(float, *shape) for shape in shapes), order=1)
    arrays = [values(complex, *shape) for shape in shapes]
    check_derivatives(function, *arrays, order=2)
    check_batches(function, *arrays)


def test_real_singular_vectors_have_their_own_derivative():
    check_derivatives(all_of(SVD("reduced")), normal(4, 3), order=1)


def compiled(function, backend="reference"):
    return nf.jit(function, backend=backend, strict=True)


def test_a_singular_matrix_has_the_derivative_of_its_determinant():
    found = compiled(nf.grad(lambda a: linalg.det(a)))(np.array([[1.0, 2], [2, 4]]))
    assert_same(found, np.array([[4.0, -2], [-2, 1]]))


def test_equal_singular_values_do_no_harm_where_the_vectors_do_not_matter():
    def total(a):
        singular = linalg.svd(a).S.sum() + linalg.eigh(a).eigenvalues.sum()
        return singular + np.trace(linalg.pinv(a)) + linalg.lstsq(a, np.ones(2))[0][0]

    assert_same(compiled(nf.grad(total))(np.eye(2)), np.array([[0.0, -1], [0, 1]]))


@pytest.mark.parametrize("side", [3, 9])
def test_the_gradient_of_a_gaussian_likelihood(side):
    def by_solving(spread, y):
        return y @ linalg.solve(spread, y) + linalg.slogdet(spread).logabsdet

    def by_cholesky(spread, y):
        factor = linalg.cholesky((spread + spread.T) / 2)
        whitened = scipy.linalg.solve_triangular(factor, y, lower=True)
        return whitened @ whitened + 2 * np.log(np.diagonal(factor)).sum()

    spread, y = normal(side, side) @ normal(side, side).T + np.eye(side), normal(side)
    weights = linalg.solve(spread, y)
    wanted = linalg.inv(spread) - np.outer(weights, weights), 2 * weights
    for function in (by_solving, by_cholesky):
        fast = compiled(nf.grad(function, (0, 1)), "cpu")
        assert_same(fast(spread, y), wanted)
        assert fast.lower(spread, y).as_text("optimized").count("= lu(") <= 1


def test_gradients_pass_through_loops_and_run_time_sizes():
    def steps(a, u):
        for _ in range(3):
            u = np.fft.irfft(np.fft.rfft(linalg.solve(a, u)) ** 2, len(u))
        return u.sum() + linalg.eigvals(a).real.max()

    axes = {"a": {0: "n", 1: "n"}, "u": {0: "n"}}
    fast = nf.jit(lambda a, u: nf.grad(steps)(a, u), strict=True, dynamic_axes=axes)
    for side in (4, 5):
        a, u, way = normal(side, side) + 3 * np.eye(side), normal(side), normal(side, side, seed=2)
        slope = (steps(a + 1e-6 * way, u) - steps(a - 1e-6 * way, u)) / 2e-6
        np.testing.assert_allclose(np.sum(fast(a, u) * way), slope, rtol=1e-6)


def test_batches_share_a_factorisation_and_report_any_failure():
    a, sides = normal(8, 8), normal(5, 8)
    shared = compiled(nf.vmap(lambda a, b: linalg.solve(a, b), (None, 0)), "cpu")
    assert_same(shared(a, sides), linalg.solve(a, sides.T).T)
    assert "[5, 8, 8]" not in shared.lower(a, sides).as_text("optimized")
    with pytest.raises(linalg.LinAlgError):
        compiled(nf.vmap(lambda a: linalg.cholesky(a)))(np.stack([np.eye(2), -np.eye(2)]))


def test_partitions_carry_their_derivative():
    def middle(rows):
        position = build.full(rows.shape[:1], 2, np.dtype(np.int64))
        return Partition()(rows, position, position)

    check_derivatives(middle, normal(2, 5))
    check_batches(middle, normal(2, 5))
