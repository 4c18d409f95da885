"""`scipy.linalg`, against SciPy: values, types, errors and slopes."""

import warnings

import numpy as np
import pytest
from scipy import linalg

import numfuse as nf

RANDOM = np.random.default_rng(1)
A, B = RANDOM.normal(size=(2, 7, 7))
TALL, SIDES, V = RANDOM.normal(size=(7, 4)), RANDOM.normal(size=(7, 3)), RANDOM.normal(size=7)
thorough = pytest.mark.thorough


def same(got, want, tolerance=1e-10):
    assert type(got) is type(want)
    if isinstance(want, tuple):
        for pair in zip(got, want, strict=True):
            same(*pair, tolerance)
    else:
        np.testing.assert_allclose(got, want, tolerance, tolerance, strict=True)


def definite(a):
    return a @ a.conj().T + np.eye(len(a), dtype=a.dtype)


def like_numpy(a, b):
    tall, lower = a[:, :4], np.tril(definite(a))
    return (
        *(
            linalg.inv(a),
            linalg.det(a),
            linalg.pinv(tall),
            linalg.pinv(a, atol=1, return_rank=True),
        ),
        *(linalg.norm(a), linalg.norm(a[0]), linalg.norm(a, 1), linalg.norm(a, np.inf, axis=1)),
        *(linalg.solve(a, b, assume_a=kind) for kind in ("sym", "diagonal", "lower triangular")),
        *(linalg.solve(lower, b, True, assume_a="her"), linalg.svdvals(tall)),
        *(
            linalg.lstsq(tall, b[0]),
            linalg.lstsq(tall, b),
            linalg.lstsq(tall * (np.arange(4) > 0), b[0]),
            linalg.lstsq(tall.T, b[0, :4]),
        ),
        *(abs(linalg.qr(tall, mode="r")[0]), abs(linalg.qr(tall, mode="economic")[0])),
        *(abs(linalg.svd(tall, False)[0]), np.sort(abs(linalg.eigvals(a)))),
    )


def spectra(a, b):
    metric = definite(b)
    a = a + a.conj().T
    return (
        *(linalg.eigvalsh(a), linalg.eigh(a, lower=False)[0], abs(linalg.eigh(a)[1])),
        *(abs(linalg.eigh(a, metric, type=kind)[1]) for kind in (1, 2, 3)),
        abs(linalg.eigh(a, subset_by_index=[1, 3])[1]),
        linalg.eigvalsh(a, metric, lower=False, subset_by_index=(0, 1)),
        abs(linalg.eigh(a, subset_by_value=(-1, np.inf))[1]),
    )


def structured(a, b):
    bands = a[:4] + np.array([[0], [9], [0], [9]], a.dtype)
    return (
        *(linalg.solve_banded((1, 1), bands[:3], b[0]), linalg.solve_banded((2, 1), bands, b)),
        *(linalg.solveh_banded(bands[:2], b), linalg.solveh_banded(bands[1:3], b[0], lower=True)),
        *(
            linalg.solveh_banded(a[:3] + np.array([[0], [0], [9]], a.dtype), b),
            linalg.toeplitz(a[0]),
        ),
        linalg.solve_toeplitz((a[0], a[1]), b[:, :2]),
        linalg.block_diag(a[:2], b[0], 3),
    )


def functions(a, b):
    return linalg.expm(np.stack([a / 20, 2 * b, np.triu(a) * 3])), linalg.sqrtm(definite(a) + b / 9)


FAMILIES = [like_numpy, spectra, structured, functions]


@pytest.mark.parametrize("f", FAMILIES)
@pytest.mark.parametrize(
    ("dtype", "backend"),
    [
        (float, "reference"),
        *(pytest.param(dtype, "cpu", marks=thorough) for dtype in (float, complex)),
        pytest.param(np.float32, "reference", marks=thorough),
    ],
)
def test_values(f, dtype, backend):
    a, b = (A + 1j * B.T, B - 0.5j * A) if dtype is complex else (A.astype(dtype), B.astype(dtype))
    same(
        nf.jit(f, strict=True, backend=backend)(a, b),
        f(a, b),
        2e-4 if dtype is np.float32 else 1e-10,
    )


def flattened(result):
    if isinstance(result, tuple):
        return [leaf for part in result for leaf in flattened(part)]
    return [result]


@thorough
@pytest.mark.parametrize("f", FAMILIES)
def test_slopes(f):
    def total(a):
        return sum(np.sum(np.sin(np.real(leaf) / 9)) for leaf in flattened(f(a, B + a / 9)))

    def both(a):
        return nf.jvp(total, (a,), (B,))[1], np.sum(nf.grad(total)(a) * B)

    want = (total(A + 1e-7 * B) - total(A - 1e-7 * B)) / 2e-7
    np.testing.assert_allclose(nf.jit(both, strict=True, backend="reference")(A), [want] * 2, 1e-5)


@pytest.mark.parametrize(
    "f",
    [
        lambda a: linalg.solve_banded((1, 1), a + np.array([[0], [5], [0]]), a[0]),
        pytest.param(lambda a: linalg.sqrtm(definite(a)), marks=thorough),
        pytest.param(linalg.expm, marks=thorough),
    ],
)
def test_second_derivatives_in_a_batch(f):
    slope, a, step = nf.grad(lambda a: np.sum(f(a) ** 3)), A[:3, :3], B[:3, :3]
    with_slope = nf.jit(nf.vmap(lambda a: nf.jvp(slope, (a,), (step,))), backend="reference")
    slopes, curvatures = with_slope(np.stack([a, a + 1e-6 * step, a - 1e-6 * step]))
    np.testing.assert_allclose(curvatures[0], (slopes[1] - slopes[2]) / 2e-6, 1e-6, 1e-7)


def test_eigenvectors_have_scipys_signs():
    def f(a, b):
        return linalg.eigh(a), linalg.eigh(a, b), linalg.eigh(a, subset_by_index=[0, 1])

    same(nf.jit(f, strict=True)(A, definite(B)), f(A, definite(B)))


def test_results_whose_dtype_depends_on_the_data():
    def f(a):
        return linalg.sqrtm(a), linalg.eig(a)

    fast = nf.jit(f, strict=True, backend="reference")
    for a in ([[2.0, 1], [0.5, 3]], [[2.0, 1], [0.5, -3]], [[1.0, -2], [2, 1]]):
        same(fast(np.array(a)), f(np.array(a)))


def test_extreme_scales():
    stiff = np.array([[-1e18, 1.0], [0.0, 1.0]])
    fast = nf.jit(lambda a: linalg.expm(a), strict=True, backend="reference")
    for a in (stiff, np.diag([-np.inf, 1.0]), np.array([[1 - 1e3, 1e3], [-1e3, 1 + 1e3]])):
        np.testing.assert_allclose(fast(a), linalg.expm(a), 1e-7)
    length = nf.jit(lambda x: linalg.norm(x), strict=True, backend="reference")
    for scale in (1e200, 1e-200, 0.0):
        np.testing.assert_allclose(length(scale * V), linalg.norm(scale * V), 1e-14)


@pytest.mark.parametrize(
    ("f", "error"),
    [
        (lambda a: linalg.inv(0 * a), linalg.LinAlgError),
        (lambda a: linalg.inv(a[:3]), ValueError),
        (lambda a: linalg.det(a * np.nan), ValueError),
        (lambda a: linalg.eigh(a, -definite(a)), linalg.LinAlgError),
        (lambda a: linalg.eigh(a, subset_by_index=[2, 7]), ValueError),
        (lambda a: linalg.solve_banded((1, 1), a, a[0]), ValueError),
        (lambda a: linalg.solve_banded((1, 1), 0 * a[:3], a[0]), linalg.LinAlgError),
        (lambda a: linalg.solveh_banded(-abs(a[:3]), a[0]), linalg.LinAlgError),
        (lambda a: linalg.solve_toeplitz(0 * a[0] + 1, a[0]), linalg.LinAlgError),
    ],
)
def test_errors(f, error):
    for function in (f, nf.jit(f, strict=True, backend="reference")):
        with pytest.raises(error):
            function(A)


def test_an_option_that_is_not_covered_is_left_to_scipy():
    def f(a):
        return linalg.qr(a, pivoting=True)[1][0, 0]

    with warnings.catch_warnings(action="ignore"):
        same(nf.jit(f)(A), f(A))
    with pytest.raises(nf.CaptureError, match="qr"):
        nf.grad(f)(A)


def stacks(a, b):
    even = a @ a.mT + np.eye(7)
    return (
        *(linalg.solve(a, b), linalg.solve(a[0], b), linalg.solve(even, V, assume_a="pos")),
        *(linalg.cholesky(even), linalg.solve_triangular(even, b[0], "T")),
    )


def test_stacks_of_systems():
    given = np.stack([A, B]), np.stack([SIDES, -SIDES])
    try:
        want = stacks(*given)
    except ValueError:
        pytest.skip("this release of SciPy takes no stacks")
    same(nf.jit(stacks, strict=True, backend="reference")(*given), want)


@pytest.mark.parametrize(
    "f",
    [
        lambda a: linalg.solve(a, V.astype(a.dtype)),
        lambda a: linalg.solve(a, V, assume_a="pos"),
        pytest.param(lambda a: linalg.inv(a), marks=thorough),
        pytest.param(lambda a: linalg.solve(a, V, assume_a="diagonal"), marks=thorough),
        pytest.param(lambda a: linalg.solve(a, V, assume_a="lower triangular"), marks=thorough),
        pytest.param(lambda a: linalg.lu_factor(a * (abs(a) > 1e-10))[0], marks=thorough),
    ],
)
def test_scipy_warns_of_a_matrix_that_is_nearly_singular(f):
    def warned(function, a):
        with warnings.catch_warnings(record=True, action="always") as seen:
            function(a)
        return [one.category for one in seen]

    fast = nf.jit(f, backend="reference")
    assert not warned(fast, definite(A))
    for dtype, least in ((float, 1e-20), (np.float32, 1e-12)):
        scales = np.where(np.arange(7) == 3, least, 1)
        a = (scales[:, None] * definite(A) * scales).astype(dtype)
        assert (linalg.LinAlgWarning in warned(fast, a)) == (linalg.LinAlgWarning in warned(f, a))
