"""Sparse matrices and their solvers, against SciPy."""

import warnings

import numpy as np
import pytest
from scipy import sparse
from scipy.sparse import linalg

import numfuse as nf

RANDOM = np.random.default_rng(0)
DENSE, OTHER = RANDOM.normal(size=(2, 5, 7)) * (RANDOM.random((2, 5, 7)) < 0.5)
X, Y, WIDE = RANDOM.normal(size=7), RANDOM.normal(size=5), RANDOM.normal(size=(7, 19))
ROWS, COLUMNS = RANDOM.integers(0, 2, 90), RANDOM.integers(0, 7, 90)
VALUES = RANDOM.normal(size=90)
thorough = pytest.mark.thorough
KINDS = [sparse.csr_array] + [
    pytest.param(getattr(sparse, name), marks=thorough)
    for name in ("csc_array", "coo_array", "csr_matrix", "csc_matrix", "coo_matrix")
]
BACKENDS = ["reference", pytest.param("cpu", marks=thorough)]


def same(got, want):
    assert type(got) is type(want)
    if isinstance(want, tuple | list):
        for pair in zip(got, want, strict=True):
            same(*pair)
    elif sparse.issparse(want):
        assert got.shape == want.shape
        for name in ("data", "indices", "indptr", "coords", "offsets"):
            same(getattr(got, name, None), getattr(want, name, None))
    elif isinstance(want, np.ndarray | np.generic | float):
        tolerance = 1e-5 if np.asarray(want).dtype == np.float32 else 1e-10
        np.testing.assert_allclose(got, want, tolerance, 1e-13, strict=True)
    else:
        assert got == want


def agree(f, *args, backend="reference"):
    same(nf.jit(f, strict=True, backend=backend)(*args), f(*args))


def slopes_agree(f, x, *args, backend="reference", strict=True):
    direction = np.cos(np.arange(x.size)).reshape(x.shape)
    want = (f(x + 1e-6 * direction, *args) - f(x - 1e-6 * direction, *args)) / 2e-6

    def both(x, *args):
        forward = nf.jvp(lambda x: f(x, *args), (x,), (direction,))[1]
        return forward, np.sum(nf.grad(f)(x, *args) * direction)

    with warnings.catch_warnings(action="ignore", category=nf.HostCallWarning):
        got = nf.jit(both, backend=backend, strict=strict)(x, *args)
    np.testing.assert_allclose(got, [want, want], 1e-6, 1e-7)


def products(a, x, y, wide):
    return a @ x, y @ a, a.T @ y, a @ wide, wide[:5].T @ a, a.dot(wide[:, :3]), a @ (1j * x)


@pytest.mark.parametrize("kind", [*KINDS, pytest.param(sparse.dia_array, marks=thorough)])
def test_products(kind):
    agree(products, kind(DENSE), X, Y, WIDE, backend="cpu")


def algebra(a, b, scale):
    gram = a.T @ b
    return (
        *(a + b, a - a, a.multiply(b), -a, scale * a, a / scale, abs(a), gram, gram + gram.T),
        *(a.T, a.tocsr(), a.tocsc(), a.tocoo(), a.copy(), a.astype(np.float32), a.multiply(X)),
        *(a.toarray(), a.diagonal(), a.diagonal(-2), a.trace(1), a.sum(), sum([a, b])),
        *(gram.shape, gram.nnz, gram.format, gram.dtype, gram.indptr, sparse.issparse(gram)),
    )


@thorough
@pytest.mark.parametrize("kind", [sparse.csr_array, sparse.csc_matrix, sparse.coo_array])
def test_algebra(kind):
    agree(algebra, kind(DENSE), sparse.csr_array(OTHER), 2.5)


def slices(a, rows, mask, n):
    return (
        *(a[1:], a[:, 2:-1], a[n:, :n], a[3:1], a[::2, ::3], a[rows], a[:, rows], a[:, mask]),
        *(a[np.ix_(rows, rows)], a[[0, -1]], a[1, 2], a[-1, n]),
    )


@pytest.mark.parametrize("kind", [*KINDS[:2], KINDS[3]])
def test_slices(kind):
    agree(slices, kind(DENSE), np.array([3, 0, 3, 1]), X > 0, 3)


def made(values, rows, columns, x):
    line = sparse.diags_array([-1.0, x, x[1:]], offsets=[-1, 0, 1], shape=(7, 7))
    shifted = sparse.eye_array(7) - 0.1 * line
    return (
        sparse.coo_array((values, (rows, columns))),
        sparse.coo_array((values, (rows, columns))).tocsc(),
        sparse.csr_matrix((values, (rows, columns)), shape=(3, 8)),
        sparse.csr_array((x[:3] * 2, [2, 0, 1], [0, 1, 3])),
        sparse.csc_array(np.outer(x > 0, x)),
        sparse.csr_array((2, 3)),
        *(
            line,
            line @ x,
            line.T.tocsr(),
            shifted.tocsc(),
            (line @ line).toarray(),
            sparse.diags(x),
        ),
        *(sparse.eye(3, 4, 1), sparse.identity(3, format="csr"), line.tocsr().sum(axis=0)),
        sparse.kron(line, sparse.eye_array(3)).tocsr(),
        sparse.kron(np.ones((2, 1)), line, format="csc"),
        np.ones((7, 7)) - line.tocsr(),
    )


@thorough
def test_constructors():
    agree(made, VALUES, ROWS, COLUMNS, X)


@thorough
def test_the_loops_on_the_cpu():
    def f(values, rows, columns, b):
        a = sparse.coo_array((values, (rows, columns)), shape=(5, 7)).tocsr()
        return a + b, (a.T @ b)[1:, [3, 1]], (a + sparse.eye_array(5, 7)).tocoo(), a.toarray()

    agree(f, VALUES, ROWS, COLUMNS, sparse.csr_array(OTHER), backend="cpu")


def test_sharing_and_identity():
    def f(a, x):
        weights = 1 / x[:3]
        graph = sparse.csr_array((weights, np.arange(3), np.arange(4)))
        graph *= 3
        twice, flipped = 2 * a, a.T
        a *= 0.5
        twice.data = twice.data + 1
        return weights, twice, flipped, a.tocsr() is a

    ours, theirs = sparse.csr_array(DENSE), sparse.csr_array(DENSE)
    got = nf.jit(f, strict=True, backend="reference")(ours, X)
    same((got, ours), (f(theirs, X), theirs))
    assert np.shares_memory(got[2].data, ours.data)


@thorough
def test_a_loop_carries_a_matrix_whose_size_changes():
    def f(a, steps):
        power = a
        for _ in range(steps):
            power = power @ a + a
        return power

    fast = nf.jit(f, strict=True, backend="reference")
    for size, steps in ((4, 0), (5, 2), (3, 3)):
        a = sparse.csr_array(DENSE[:size, :size])
        same(fast(a, steps), f(a, steps))


@pytest.mark.parametrize(
    "f",
    [
        lambda a: (2 * a).max(),
        lambda a: ((2 * a) != a).nnz,
        lambda a: sparse.csr_matrix(a).sum(axis=1).cumsum(),
        lambda a: (2 * a)[1].data,
        lambda a: sparse.vstack([a, -a]).data,
        lambda a: np.ndim(-a),
        lambda a: (sparse.eye_array(3) + sparse.eye_array(3, k=1)).data,
    ],
)
def test_what_is_not_covered_is_left_to_scipy(f):
    a = sparse.csr_array(DENSE)
    with warnings.catch_warnings(action="ignore"):
        same(nf.jit(f)(a), f(a))
    with pytest.raises(nf.CaptureError):
        nf.jit(f, strict=True)(a)


@pytest.mark.parametrize(
    ("f", "error"),
    [
        (lambda a: a @ Y, ValueError),
        (lambda a: a + a.T, ValueError),
        (lambda a: a[5, 0], IndexError),
        (lambda a: a[:, [7]], IndexError),
        (lambda a: sparse.coo_array((VALUES, (ROWS, COLUMNS)), shape=(2, 6)), ValueError),
        (lambda a: sparse.diags([X, X[:3]], [0, 1]), ValueError),
        (lambda a: linalg.cg(a, Y), ValueError),
    ],
)
def test_errors(f, error):
    for function in (f, nf.jit(f, strict=True, backend="reference")):
        with pytest.raises(error):
            function(sparse.csr_array(DENSE))


@thorough
def test_an_entry_that_is_zero_has_a_slope():
    def f(x, b):
        a = sparse.coo_array((x, (ROWS[:7], COLUMNS[:7])), shape=(5, 7)).tocsr()
        gram = (a + b).T @ (a - b) + sparse.diags_array(x)
        dense = sparse.csr_array(np.outer(x, X))
        return np.sum(np.sin(gram[1:] @ (x + 1))) + (dense @ X).sum() + gram.toarray()[2].sum()

    slopes_agree(f, X * (X > 0), sparse.csr_array(OTHER))
    with pytest.raises(nf.CaptureError, match="nnz"):
        nf.grad(lambda x: x[0] * sparse.diags_array(x).tocsr().nnz)(X)


@pytest.mark.parametrize("backend", [*BACKENDS, pytest.param("xla", marks=thorough)])
def test_batches_of_vectors_and_of_matrices(backend):
    def f(x, a):
        scaled = a.copy()
        scaled.data = scaled.data * x[0]
        return (a.T @ (a @ x)) @ x + (scaled @ x).sum()

    a = sparse.csr_array(DENSE)
    got = nf.jit(nf.vmap(f, (1, None)), backend=backend)(WIDE, a)
    same(got, np.array([f(x, a) for x in WIDE.T]))
    slopes_agree(f, X, a, backend=backend)


SIDE = np.arange(24.0)
EVEN = sparse.diags_array([-1.0, 2.2 + SIDE / 9, -1.0], offsets=[-1, 0, 1], shape=(24, 24)).tocsr()
SKEW = (EVEN + 0.7 * sparse.eye_array(24, k=2)).tocsr()
JACOBI = linalg.LinearOperator((24, 24), lambda x: x / (2.2 + SIDE / 9), dtype=float)


@pytest.mark.parametrize(
    ("solve", "a"), [(linalg.cg, EVEN), pytest.param(linalg.gmres, SKEW, marks=thorough)]
)
def test_iterative_solvers_take_scipys_steps(solve, a):
    def f(a, b):
        outer = linalg.aslinearoperator(a)
        inner = linalg.LinearOperator(a.shape, matvec=lambda x: outer @ x + x)
        return solve(a, b, M=JACOBI), solve(inner, b, b, rtol=1e-14, maxiter=1), solve(a, 0 * b)

    agree(f, a, np.sin(SIDE))


@thorough
def test_the_solvers_options():
    def f(a, c, b):
        seen = []
        linalg.cg(a.toarray(), b[:, None], atol=0.1, callback=lambda x: seen.append(x.sum()))
        linalg.gmres(c, b, restart=3, callback=lambda r: seen.append(r), callback_type="pr_norm")
        return np.array(seen), linalg.gmres(c + 1j * a, b, M=sparse.diags(1 / a.diagonal()))

    agree(f, EVEN, SKEW, np.sin(SIDE), backend="cpu")


def factored(a, b):
    factors = linalg.splu(a.tocsc())
    return factors.solve(factors.solve(b), "T")


SOLVERS = {
    "cg": lambda a, b: linalg.cg(a + a.T, b, b, rtol=1e-13)[0],
    "gmres": lambda a, b: linalg.gmres(a, b, rtol=1e-13, M=JACOBI)[0],
    "plain gmres": lambda a, b: linalg.gmres(linalg.aslinearoperator(a), b, rtol=1e-13)[0],
    "spsolve": linalg.spsolve,
    "splu": factored,
    "factorized": lambda a, b: linalg.factorized(a.tocsc())(b),
}


@pytest.mark.parametrize(
    "name", [one if one == "spsolve" else pytest.param(one, marks=thorough) for one in SOLVERS]
)
def test_solves_are_differentiated_at_their_solutions(name):
    def f(x, a):
        scaled = a.copy()
        scaled.data *= 1 + x[scaled.indices] / 9
        return np.sum(SOLVERS[name](scaled, x) ** 2)

    slopes_agree(f, np.sin(SIDE), SKEW, strict=name.endswith(("cg", "gmres")))


def test_an_incomplete_factorisation_is_not_taken_for_its_matrix():
    def f(x, a, scales):
        return linalg.spilu((a * x[0] if scales else a).tocsc(), drop_tol=0.5).solve(x).sum()

    slopes_agree(f, np.cos(SIDE), SKEW.tocsc(), False, strict=False)
    with pytest.raises(nf.CaptureError, match="spilu"):
        nf.grad(f)(np.cos(SIDE), SKEW.tocsc(), True)


def test_direct_solvers_stay_in_scipy():
    factors, b = linalg.splu(SKEW.tocsc()), np.sin(SIDE)
    slopes_agree(lambda x: np.sum(factors.solve(x) ** 2), b, strict=False)
    with warnings.catch_warnings(action="error"):
        nf.grad(lambda x: linalg.spsolve(SKEW, x).sum())(b)
    with pytest.raises(nf.CaptureError, match="spsolve"):
        nf.jit(lambda a, b: linalg.spsolve(2 * a, b), strict=True)(SKEW, b)


@thorough
@pytest.mark.parametrize("solve", [linalg.cg, linalg.gmres])
def test_a_derivative_s_solve_that_fails_is_reported(solve):
    def f(b):
        return solve(EVEN + 0 * SKEW, b, start, maxiter=1, **options)[0].sum()

    options = {"restart": 2} if solve is linalg.gmres else {}
    start = linalg.spsolve(EVEN, np.sin(SIDE))
    for derivative in (nf.grad(f), lambda b: nf.jvp(f, (b,), (SIDE,))):
        with pytest.raises(np.linalg.LinAlgError, match="did not converge"):
            nf.jit(derivative, backend="reference")(np.sin(SIDE))


@thorough
def test_the_gradient_of_cg_needs_the_symmetry_that_its_value_may_not():
    a = EVEN.toarray()
    a[0] = np.eye(24)[0]  # A boundary condition.

    def f(b):
        return linalg.cg(a, b, rtol=1e-10)[0].sum()

    with pytest.raises(np.linalg.LinAlgError, match=r"Hermitian|converge"):
        nf.jit(nf.grad(f), backend="reference")(np.sin(SIDE))


def as_matrices(a, x):
    rows, columns = a.sum(axis=1), a.mean(0)
    return (
        *(rows, columns, rows.A1, columns.T.A, np.asarray(1 / (rows + 9)).ravel(), np.ravel(rows)),
        *(np.array(a.todense()) @ x, rows.flatten(), rows[1, 0], columns.max(), a.mean()),
        *(a.power(2), a.getrow(1), a[2], a[:, 3], a - np.ones((5, 7))),
    )


def test_the_old_classes_give_numpys_matrices():
    with warnings.catch_warnings(action="ignore", category=PendingDeprecationWarning):
        agree(as_matrices, sparse.csr_matrix(DENSE), X)


@thorough
def test_a_slope_passes_through_numpys_matrix():
    def f(x, a):
        weighted = a @ sparse.diags(x)
        return np.sum(np.asarray(weighted.sum(1)) ** 2) + np.sin(weighted.mean(0).A1).sum()

    slopes_agree(f, X, sparse.csr_matrix(DENSE))


def blocks(x, a):
    line = sparse.spdiags([x, 2 * x], [0, -2], 7, 7)
    saddle = sparse.bmat([[line, a.T], [a, None]], format="csr")
    assembled = sparse.coo_array((x, (ROWS[:7], COLUMNS[:7])), shape=(5, 7)).tocsr()
    assembled.sum_duplicates()
    made = (
        *(line, saddle, sparse.vstack([a, assembled]), sparse.hstack((a.T, line), "csc")),
        *(sparse.block_diag([a, np.outer(x, x)]), assembled[1], a[:, 2], a[-1, 1:]),
    )
    return [one.toarray() for one in made], a[2] @ x, assembled[0].dot(WIDE), a[:, 1].shape


@thorough
def test_blocks_and_single_lines():
    agree(blocks, X, sparse.csr_array(DENSE))
    with pytest.raises(ValueError, match="incompatible"):
        nf.jit(lambda a: sparse.vstack([a, a.T]) @ X, strict=True)(sparse.csr_array(DENSE))


@thorough
def test_a_slope_passes_through_blocks():
    def f(x, a):
        saddle = sparse.bmat([[sparse.spdiags(x, 1, 7, 7), a.T], [a * x[0], None]])
        return np.sin(saddle @ np.arange(12.0)).sum() + (a * x[1])[2] @ x

    slopes_agree(f, X, sparse.csr_array(DENSE))
