"""np.linalg and scipy.linalg, against the libraries themselves."""

import numpy as np
import pytest
import scipy.linalg
from harness import BACKENDS, agree, check
from numpy import linalg

import numfuse as nf

REFERENCE = ["reference"]


def matrix(*shape, dtype="f8", seed=0):
    real, imaginary = np.random.default_rng([seed, *shape]).standard_normal((2, *shape))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def conditioned(*shape, dtype="f8"):
    """Far from singular, and in need of pivoting."""
    side = shape[-1]
    return (matrix(*shape, dtype=dtype) + 2 * side**0.5 * np.eye(side)[::-1]).astype(dtype)


def definite(*shape, dtype="f8"):
    """Each triangle is that of another positive definite matrix."""
    return (matrix(*shape, dtype=dtype) + (4 + 2 * shape[-1]) * np.eye(shape[-1])).astype(dtype)


def systems(a, p, b, v):
    solved = linalg.solve(a, b), linalg.solve(a, v), linalg.inv(a)
    return (
        solved,
        linalg.det(a),
        linalg.slogdet(a),
        linalg.cholesky(p),
        linalg.cholesky(p, upper=True),
    )


def system_arguments(stack, side, dtype):
    square = (*stack, side, side)
    sides = matrix(*stack, side, 3, dtype=dtype), matrix(side, dtype=dtype)
    return conditioned(*square, dtype=dtype), definite(*square, dtype=dtype), *sides


@pytest.mark.parametrize(
    ("stack", "side", "dtype"),
    [
        *(((), 1, "f8"), ((), 2, "f4"), ((7,), 3, "c16"), ((2, 3), 4, "f8"), ((), 6, "c8")),
        *(((3,), 9, "f8"), ((), 20, "c16"), ((), 0, "f8"), ((0,), 8, "f8"), ((3001,), 3, "f8")),
    ],
)
def test_systems(stack, side, dtype):
    arguments = system_arguments(stack, side, dtype)
    check(systems, *arguments, backends=["cpu"] if stack == (3001,) else BACKENDS)


def test_run_time_sizes():
    def everything(a, x):
        square = a @ a.T + np.eye(len(a))
        solved = linalg.solve(square, a), linalg.slogdet(square), linalg.cholesky(square)
        return solved, linalg.svd(a), linalg.qr(a), linalg.eigh(square), linalg.lstsq(a, a @ x)[::2]

    fast = nf.jit(everything, strict=True, dynamic_axes={"a": {0: "m", 1: "n"}, "x": {0: "n"}})
    for rows, columns in [(4, 3), (3, 5), (9, 9)]:
        agree(fast, everything, matrix(rows, columns), matrix(columns))
    assert fast.cache_info().compiles == 1


def test_stacks_broadcast_and_dtypes_promote():
    def solve(a, b):
        return linalg.solve(a, b)

    check(solve, conditioned(2, 1, 3, 3), matrix(4, 3, 2, dtype="c8"))
    for a, b in [
        (conditioned(5, 5, dtype="f4"), matrix(4, 5, 2, dtype="f4")),
        (np.array([[2, 1], [1, 3]], np.int8), np.ones(2, np.float32)),
        (np.eye(2, dtype=bool), [1, 2]),
        (np.zeros((2, 2)), np.ones((0, 2, 1))),
        (conditioned(3, 3).T, matrix(3, 0)),
    ]:
        check(solve, a, b, backends=REFERENCE)


def decompositions(a):
    factors = linalg.qr(a), linalg.qr(a, "complete"), linalg.qr(a, mode="r")
    singular = linalg.svd(a), linalg.svd(a, full_matrices=False), linalg.svdvals(a)
    return factors, singular, linalg.pinv(a), linalg.matrix_rank(a)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((5, 3), "f8"),
        ((2, 3, 7), "c16"),
        ((2, 4, 4), "f4"),
        ((30, 4), "c8"),
        ((0, 2), "f8"),
        ((3, 0), "c16"),
    ],
)
def test_decompositions_have_numpys_signs(shape, dtype):
    check(decompositions, matrix(*shape, dtype=dtype))


@pytest.mark.parametrize(
    ("shape", "dtype"), [((2, 5, 5), "f8"), ((4, 4), "c16"), ((3, 3), "f4"), ((0, 0), "f8")]
)
def test_eigenvalues(shape, dtype):
    def spectra(a):
        hermitian = linalg.eigh(a), linalg.eigh(a, "u"), linalg.eigvalsh(a, UPLO="U")
        return hermitian, linalg.eig(a), linalg.eigvals(a)

    check(spectra, matrix(*shape, dtype=dtype))


def test_eigenvalues_are_real_only_if_all_of_them_are():
    def spectrum(a):
        values, vectors = linalg.eig(a)
        return values, vectors * values, np.abs(linalg.eigvals(a)).max(), values.real

    fast = nf.jit(spectrum, strict=True)
    for a in [np.array([[2.0, 1], [0.5, 3]]), np.array([[0.0, -1], [2, 0.5]])]:
        agree(fast, spectrum, a)
    assert fast.cache_info().compiles == 1


RANK_ONE = np.outer([1.0, 2, 3, 4], [1.0, -1, 2])


@pytest.mark.parametrize(
    ("a", "b", "backends"),
    [
        (matrix(6, 3), matrix(6), BACKENDS),
        (matrix(6, 3, dtype="c8"), matrix(6, 2, dtype="f4"), BACKENDS),
        (matrix(2, 5), matrix(2, 3), BACKENDS),
        (RANK_ONE, matrix(4, 2), BACKENDS),
        (matrix(3, 3), matrix(3), REFERENCE),
        (matrix(0, 2), matrix(0), BACKENDS),
        (matrix(2, 0), matrix(2), BACKENDS),
        (matrix(3, 2), matrix(3, 0), BACKENDS),
    ],
)
def test_least_squares(a, b, backends):
    check(lambda a, b: (linalg.lstsq(a, b), linalg.lstsq(a, b, 1e-3)), a, b, backends=backends)


SQUARE, STACK, TALL = conditioned(3, 3), conditioned(2, 4, 4, dtype="c8"), matrix(5, 3)
SINGULAR = np.array([[1.0, 2], [2, 4]])
NAN = np.array([[1.0, 2], [np.nan, 4]])


def conditions(a):
    return [linalg.cond(a, p) for p in (None, -2, 1, -1, np.inf, "fro")]


def norms(a):
    return (
        linalg.norm(a, 2, (-1, -2)),
        linalg.matrix_norm(a, ord="nuc", keepdims=True),
        linalg.norm(a, -2, (0, 1)),
    )


def powers(a):
    return [linalg.matrix_power(a, n) for n in (0, 1, 2, 3, 6, -2)]


def ranks(a):
    cut = linalg.matrix_rank(a, 1.0), linalg.matrix_rank(a, rtol=0.5)
    return cut, linalg.matrix_rank(a, hermitian=True), linalg.matrix_rank(a[..., 0, :])


def hermitian_forms(a):
    values = linalg.svd(a, compute_uv=False, hermitian=True)
    return linalg.svd(a, hermitian=True), values, linalg.pinv(a, hermitian=True)


def aliases(a):
    products = linalg.matmul(a, a), linalg.vecdot(a, a, axis=0), linalg.tensordot(a, a, axes=1)
    parts = linalg.diagonal(a, offset=1), linalg.trace(a, dtype="c16"), linalg.matrix_transpose(a)
    return products, parts, linalg.outer(a[0], a[1]), linalg.cross(a, a[::-1], axis=0)


CASES = {
    "cond": (conditions, [SQUARE, STACK, np.zeros((2, 2)), np.diag([2, 0])]),
    "cond of NaN": (lambda a: linalg.cond(a, 1), [NAN]),
    "norms": (norms, [TALL, STACK]),
    "powers": (powers, [SQUARE, STACK, np.array([[1, 1], [1, 0]])]),
    "ranks": (ranks, [SQUARE, STACK, SINGULAR]),
    "hermitian": (hermitian_forms, [SQUARE, STACK]),
    "aliases": (aliases, [SQUARE]),
    "pinv": (lambda a: (linalg.pinv(a, 0.5), linalg.pinv(a, rtol=None)), [RANK_ONE, STACK]),
    "pinv by matrix": (lambda a: linalg.pinv(a, [0.0, 0.7]), [STACK]),
    "chain": (lambda a: linalg.multi_dot([a[:, 0], a, a.T, a, a[0]]), [TALL]),
    "chains": (lambda a: (linalg.multi_dot([a, a.T]), linalg.multi_dot([a, a.T, a[:, 0]])), [TALL]),
    "tensorinv": (lambda a: linalg.tensorinv(a.reshape(2, 3, 6)), [conditioned(6, 6)]),
    "tensorsolve": (
        lambda a: linalg.tensorsolve(a.reshape(2, 3, 6), a[0], (0, 1)),
        [conditioned(6, 6)],
    ),
    "polyfit": (lambda a: np.polyfit(a[:, 0], a[:, 1], 2, cov=True), [TALL]),
}


@pytest.mark.parametrize("name", CASES)
def test_functions_built_on_the_others(name):
    function, inputs = CASES[name]
    for a in inputs:
        function(a)
        check(function, a, backends=REFERENCE)


def test_determinants_at_the_extremes():
    def determinants(a):
        return linalg.det(a), linalg.slogdet(a)

    fast = nf.jit(determinants, strict=True)
    for diagonal in [
        (1e200, 1e200, -1e-300),
        (1e-200, 1e-200, 1e300),
        (-1, 0, 1),
        (1, np.inf, 1),
        (0, 1, np.nan),
    ]:
        agree(fast, determinants, np.diag(np.array(diagonal, float)))
    assert not np.signbit(fast(np.diag([-1.0, 0, 1]))[0])


FAILURES = [
    (linalg.inv, SINGULAR),
    (linalg.inv, np.stack([np.eye(9), np.ones((9, 9))])),
    (linalg.cholesky, -np.eye(2)),
    (linalg.cholesky, np.ones((8, 8), complex)),
    (linalg.svd, NAN),
    (linalg.pinv, NAN),
    (linalg.eig, NAN),
    *((function, TALL) for function in (linalg.inv, linalg.det, linalg.eigh, linalg.eigvals)),
    *((function, np.ones(3)) for function in (linalg.slogdet, linalg.qr, linalg.svd)),
    (linalg.cond, np.ones((0, 0))),
]


@pytest.mark.parametrize(("function", "a"), FAILURES)
def test_raises_linalg_error(function, a):
    with pytest.raises(linalg.LinAlgError):
        function(a)
    check(lambda a: function(a), a)


def test_other_errors():
    for function, error, a in [
        (lambda a: linalg.inv(a), TypeError, np.eye(2, dtype="f2")),
        (lambda a: linalg.solve(a, a[1:]), ValueError, SQUARE),
        (lambda a: linalg.qr(a, "thin"), ValueError, SQUARE),
        (lambda a: linalg.eigh(a, "X"), ValueError, SQUARE),
        (lambda a: linalg.lstsq(a, a[1:]), linalg.LinAlgError, SQUARE),
        (lambda a: linalg.lstsq(a, a[0]), linalg.LinAlgError, NAN),
        (lambda a: linalg.matrix_power(a, 1.5), TypeError, SQUARE),
    ]:
        with pytest.raises(error):
            nf.jit(function, backend="reference", strict=True)(a)


def test_tiny_matrices_need_no_library_and_are_factorised_once():
    def kalman(state, spread, noise, readings):
        for reading in readings:
            gain = linalg.solve(spread[:2, :2] + noise, spread[:2]).T
            state = state + gain @ (reading - state[:2])
            spread = spread - gain @ spread[:2] + 0.1 * np.eye(4)
        return state, spread

    arguments = matrix(4), np.eye(4) + 0.5, np.eye(2), matrix(20, 2)
    lowered = check(kalman, *arguments).lower(*arguments)
    assert "getrf" not in lowered.as_text("llvm")
    assert lowered.as_text("optimized").count("= lu(") == 1


def test_a_fixed_matrix_is_factorised_before_the_loop():
    def implicit_steps(a, u):
        for _ in range(5):
            u = linalg.solve(a, u)
        return u

    arguments = conditioned(10, 10), matrix(10)
    text = check(implicit_steps, *arguments).lower(*arguments).as_text("optimized")
    assert text.index("= lu(") < text.index("= loop(")


@pytest.mark.parametrize(("side", "dtype"), [(3, "c16"), (8, "c16"), (7, "f4")])
def test_scipy(side, dtype):
    def solvers(a, p, b, v):
        found = [scipy.linalg.solve(a, v), scipy.linalg.solve_triangular(p, v, unit_diagonal=True)]
        factors = scipy.linalg.lu_factor(a)
        for trans in (0, 1, 2):
            found.append(scipy.linalg.lu_solve(factors, b, trans))
            found.append(scipy.linalg.solve_triangular(p, b, trans, lower=trans == 1))
        for lower in (False, True):
            factor = scipy.linalg.cho_factor(p, lower=lower)
            found += [factor, scipy.linalg.cho_solve(factor, v), scipy.linalg.cholesky(p, lower)]
            found.append(scipy.linalg.solve(p, b, lower=lower, assume_a="pos"))
        return factors, found

    check(solvers, *system_arguments((), side, dtype))


def test_scipys_errors():
    check(lambda a: scipy.linalg.solve_triangular(a, a), np.diag([1.0, 0]), backends=REFERENCE)
    check(lambda a: scipy.linalg.cho_factor(a), NAN, backends=REFERENCE)
    check(lambda a: scipy.linalg.solve(a, a), SINGULAR, backends=REFERENCE)
