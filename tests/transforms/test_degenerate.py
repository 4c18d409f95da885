"""Derivatives at the origin of a norm, at repeated eigenvalues, singular matrices, NaN and bits."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest
from numpy import linalg
from scipy import special
from transforms.kit import normal

import numfuse as nf

MODES = list(itertools.product([nf.jacfwd, nf.jacrev], repeat=2))
thorough = pytest.mark.thorough


def run(function, *args, backend="reference"):
    return nf.jit(function, backend=backend, strict=True)(*args)


def differences(function, a, way, step=1e-3):
    """The first and second derivatives along `way`, from five points."""
    values = np.array([function(a + k * step * way) for k in range(-2, 3)])
    return values @ [1, -8, 0, 8, -1] / 12 / step, values @ [-1, 16, -30, 16, -1] / 12 / step**2


def check_along_a_line(function, a, modes=MODES):
    way = normal(*a.shape, seed=3)
    if a.dtype.kind == "c":
        way = way + 1j * normal(*a.shape, seed=4)
    slope, curvature = differences(function, a, way)

    def line(t):
        return function(a + t * way)

    for outer, inner in modes:
        found = run(lambda t, o=outer, i=inner: (i(line)(t), o(i(line))(t)), 0.0)
        np.testing.assert_allclose(found, (slope, curvature), rtol=1e-6, atol=1e-6)


RADIAL = {
    "cos": lambda x: np.cos(linalg.norm(x)),
    "spring": lambda x: 0.5 * 3 * linalg.norm(x) * linalg.norm(x),
    "gaussian": lambda x: np.exp(-((np.sqrt(x @ x) / 2) ** 2)),
    "hypot": lambda x: np.cosh(math.hypot(x[0], x[1], x[2])),
    "rows": lambda x: np.sinc(
        linalg.norm(x * np.arange(3.0)[:, None], axis=1, keepdims=True)
    ).sum(),
    "modulus": lambda x: np.cos(abs(x[0] + 1j * x[1])) * (2 + x[2]),
    "deviation": lambda x: np.std(x) * np.tanh(np.std(x)),
    "loop": lambda x: sum_of_cosines(abs(x)),
    "carried": lambda x: np.cos(np.hypot.reduce(x)),
    "branch": lambda x: np.cos(linalg.norm(x) if x[0] < 1 else x[1]),
    "checkpoint": lambda x: np.cos(nf.checkpoint(linalg.norm)(x)),
    "cancelling": lambda x: (1 + abs(x[0])) * (np.arange(3.0) @ (np.exp(x) / (1 + abs(x[0])))),
    "signed": lambda x: (3 * np.sign(x) * np.log1p(abs(x)) * np.exp(abs(x) / 2)).sum(),
    "copysign": lambda x: math.copysign(math.tanh(abs(x[0])), x[0]),
}


def sum_of_cosines(x):
    total = 0.0
    for i in range(len(x)):
        total += np.cos(x[i] * (i + 1))
    return total


@pytest.mark.parametrize("name", RADIAL)
def test_a_smooth_function_of_a_norm_at_the_origin(name):
    modes = MODES if name == "cos" else MODES[1:2]
    check_along_a_line(RADIAL[name], np.zeros(3), modes)


def test_the_hessian_at_the_origin_and_beside_it():
    points = np.array([[0.0, 0, 0], [1e-100, 0, 0], [1e-9, 0, 2e-9]])
    found = run(nf.vmap(nf.hessian(RADIAL["cos"])), points, backend="cpu")
    np.testing.assert_allclose(found, [-np.eye(3)] * 3, atol=1e-14)
    assert not run(nf.hessian(lambda x: abs(x).sum()), np.zeros(2)).any()


def test_dividing_by_a_norm_adds_nothing_to_what_follows():
    def flops(length):
        def loss(x, weights):
            return np.sin((x / length(x)) @ weights).sum()

        lowered = nf.jit(nf.hessian(loss), strict=True).lower(normal(4), normal(4, 500))
        return lowered.cost_analysis().flops

    assert flops(linalg.norm) < 1.05 * flops(lambda x: np.sqrt(x @ x + 1e-9))


def test_an_even_function_of_a_root_has_a_slope_at_zero():
    assert run(nf.grad(lambda x: np.cos(2 * np.sqrt(x)) + np.sqrt(x) ** 2), 0.0) == -1


def test_the_slope_at_zero_of_a_signed_magnitude():
    def slopes(size):
        return run(nf.grad(lambda x: (np.sign(x) * size(abs(x))).sum()), np.array([0.0, -3]))

    np.testing.assert_array_equal(slopes(np.log1p), [1, 0.25])
    np.testing.assert_array_equal(slopes(lambda size: np.maximum(size - 1, 0)), [0, 1])
    assert slopes(np.sqrt)[0] == 0


@pytest.mark.thorough
@pytest.mark.parametrize("p", [[1.0, 3, 0], [2.0, 0], [1.0, 1, 4, 0], [1.0, 3, 1]])
def test_a_root_at_the_origin_moves(p):
    check_along_a_line(lambda p: np.exp(np.roots(p)).sum().real, np.array(p), MODES[1:2])


def eigenvalues(a):
    return linalg.eigvalsh(a + a.conj().mT)


def singular_values(a):
    return linalg.svdvals(a)


def product_in_a_loop(values):
    total = 1.0
    for value in values:
        total *= value
    return total


def rebuilt(a):
    left, values, right = linalg.svd(a)
    return np.sin((left * values) @ right).sum()


ROTATION = linalg.qr(normal(4, 4))[0]
REPEATED = ROTATION @ np.diag([1.0, 1, 1, 2]) @ ROTATION.T
SPECTRAL = {
    "squares": (lambda a: (eigenvalues(a) ** 2).sum(), np.ones((3, 3))),
    "dot": (lambda a: eigenvalues(a) @ eigenvalues(a), np.zeros((3, 3))),
    "product": (lambda a: np.prod(eigenvalues(a)), REPEATED),
    "looped": (lambda a: product_in_a_loop(eigenvalues(a)), REPEATED),
    "one_null_value": (rebuilt, np.diag([0.0, 1, 2])),
    "largest": (lambda a: eigenvalues(a)[-1], REPEATED),
    "free_energy": (lambda a: special.logsumexp(linalg.eigh(a)[0]), np.eye(3) + 0j),
    "stack": (lambda a: np.log(eigenvalues(a)).sum() ** 2, np.stack([REPEATED, np.eye(4)])),
    "nuclear": (lambda a: linalg.norm(a, "nuc"), ROTATION[:3]),
    "low_rank": (lambda a: np.cos(singular_values(a)).sum(), np.ones((4, 3))),
    "wide": (lambda a: (linalg.svd(a)[1] ** 2).sum(), np.ones((2, 3)) * 1j),
    "spectral_norm": (lambda a: linalg.norm(a, 2), np.ones((4, 3))),
}


@pytest.mark.parametrize("name", SPECTRAL)
def test_repeated_values(name):
    check_along_a_line(*SPECTRAL[name], MODES[1:2])


@thorough
@pytest.mark.parametrize("name", [*SPECTRAL, *RADIAL])
def test_kinks_in_every_mode(name):
    check_along_a_line(*SPECTRAL.get(name) or (RADIAL[name], np.zeros(3)))


def test_what_ties_leave_unknown_is_nan():
    def root(a):
        values, vectors = linalg.eigh(a)
        return ((vectors * np.sqrt(values)) @ vectors.T)[0, 1]

    def rectified(t):
        return (nf.nn.relu(eigenvalues(REPEATED + t * ROTATION)) ** 2).sum()

    assert np.isnan(run(nf.grad(root), REPEATED)).any()
    assert np.isnan(run(nf.grad(nf.grad(rectified)), 0.0))
    jordan = np.array([[1.0, 1], [0, 1]])
    assert np.isnan(run(nf.grad(lambda a: (linalg.eigvals(a) ** 2).sum().real), jordan)).any()


def of_rank(side, rank):
    return np.rint(3 * normal(side, rank)) @ np.rint(3 * normal(rank, side, seed=1)) / 8


@pytest.mark.parametrize(
    "a",
    [
        np.array([[1.0, 1, 2], [2, 2, -1], [4, 4, 3]]),
        np.zeros((2, 2)),
        of_rank(4, 2),
        of_rank(5, 5)[:, [0, 0, 1, 2, 3]],
        of_rank(4, 3) * (1 + 2j),
        np.stack([np.zeros((5, 5)), of_rank(5, 5), of_rank(5, 3)]),
    ],
)
def test_singular_determinants(a):
    check_along_a_line(lambda a: linalg.det(a).sum().real, a, MODES[1:2])


def test_cofactors_keep_their_scale_at_any_size():
    slope = nf.jit(nf.grad(lambda a, n: linalg.det(a[:n, :n])), strict=True)
    a = np.diag([1e-30, 0, 1e40, 2, 3])
    for n, cofactor in ((2, 1e-30), (5, 6e10)):
        np.testing.assert_allclose(
            slope(a, n), np.diag([0, cofactor, 0, 0, 0]), atol=cofactor / 1e14
        )


def test_a_pseudo_inverse_that_drops_a_real_singular_value():
    a, weights = ROTATION[:, :3] * [3, 2, 0.5], normal(3, 4)
    check_along_a_line(lambda a: (linalg.pinv(a, 0.3) * weights).sum(), a, MODES[1:2])
    check_along_a_line(lambda a: linalg.lstsq(a, np.ones(4), 0.3)[0].sum(), a, MODES[1:2])


def test_a_zero_weight_has_a_slope():
    scores, weights = np.array([1.0, 2, 800]), np.array([0.0, 0.5, 0])
    slopes = run(nf.grad(lambda a, b: special.logsumexp(a, b=b), (0, 1)), scores, weights)
    np.testing.assert_allclose(slopes, [[0, 1, 0], [2 / math.e, 2, np.inf]])
    entropy = nf.grad(lambda x: special.entr(special.softmax(x)).sum())
    assert not run(entropy, np.array([0.0, 0, -1e9])).round(15).any()


@pytest.mark.parametrize("ufunc", [np.logaddexp, np.logaddexp2])
def test_masked_scores_share_a_slope_equally(ufunc):
    def total(x):
        chosen = ufunc.reduce(x, 1, where=np.arange(3) > 0, initial=x[1, 0])
        return ufunc.reduce(x, 1).sum() + 3 * chosen[1]

    found = run(nf.grad(total), np.full((2, 3), -1e9, np.float32))
    np.testing.assert_allclose(found, [[1 / 3] * 3, [4 / 3] * 3], rtol=1e-6)


def scattered_maximum(x):
    found = np.zeros(1)
    np.maximum.at(found, [0, 0, 0], x)
    return found[0]


@pytest.mark.parametrize(
    "function", [np.max, np.median, lambda x: np.clip(x, 0, 2).sum(), scattered_maximum]
)
def test_a_nan_result_has_a_nan_slope(function):
    assert np.isnan(run(nf.grad(lambda x: function(x)), np.array([1.0, np.nan, 3]))).any()


def test_a_nan_that_is_passed_over_does_no_harm():
    x = np.array([[1.0, np.nan], [1, 3]])
    found = run(nf.grad(lambda x: np.max(x, 1)[1] + np.nanmax(x[0])), x)
    np.testing.assert_array_equal(found, [[1, 0], [0, 1]])


@pytest.mark.parametrize(
    ("dtype", "view", "index", "wanted"),
    [
        ("f8", "u8", 0, [0, 1, 1, 1]),
        ("f8", "u1", [8, 31], [1, 0, 1, 0]),
        ("f4", "i8", np.array([False, True]), [1, 1, 0, 0]),
        ("c16", "i8", slice(1, 3), [1, -1j, 1 - 1j, 1 - 1j]),
    ],
)
def test_a_write_through_an_integer_view(dtype, view, index, wanted):
    def total(x):
        y = x.copy()
        y.view(view)[index] = 0
        return (y.real + y.imag).sum()

    np.testing.assert_array_equal(run(nf.grad(total), np.zeros(4, dtype)), wanted)


USES = 4096


def in_a_loop(x):
    total = np.float32(0)
    for i in range(USES):
        if i >= 0:
            total += x[0] * np.cos(x[1])
    return total


def carried(x):
    total, state = np.float32(0), x
    for _ in range(USES):
        state = state * np.cos(x[1])
        total += state[0]
    return total


def wide_sum(x):
    return x.astype(np.float32).sum()


def many_uses(x):
    return sum([wide_sum(x[:1]) * k for k in (1,) * 32 + (USES - 32,)])


HALVES = {
    "gather": lambda x: wide_sum(x[np.zeros(USES, int)]),
    "loop": in_a_loop,
    "carry": carried,
    "cumsum": lambda x: wide_sum(np.cumsum(x)),
    "windows": lambda x: wide_sum(np.lib.stride_tricks.as_strided(x, (USES, 2), (0, 2))),
    "ties": lambda x: np.max(x).astype(np.float32) * USES**2,
    "uses": many_uses,
}


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("name", HALVES)
def test_half_precision_cotangents_are_summed_widely(name, dtype):
    found = run(nf.grad(HALVES[name]), np.zeros(USES, dtype), backend="cpu")
    assert (found.dtype, float(found[0])) == (dtype, USES)


def test_a_half_precision_slope_has_the_range_of_float32():
    found = run(nf.grad(lambda x: 1000 * np.arctan2(np.float16(1), x)), np.float16(300))
    assert float(found) == pytest.approx(-1000 / 90001, rel=1e-3)
