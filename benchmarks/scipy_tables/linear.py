"""Calls of `scipy.linalg` and `scipy.sparse`."""

import numpy as np
from scipy import linalg, sparse
from scipy.sparse import linalg as solvers


def dense_calls(n, random):
    a, b = random.normal(size=(2, n, n))
    even, v, long = a @ a.T + n * np.eye(n), b[0].copy(), random.normal(size=n * n)
    bands = random.normal(size=(5, n * n)) + np.array([[0], [0], [12], [0], [0]])
    yield "linalg.inv", lambda a: linalg.inv(a), (a,)
    yield "linalg.inv, definite", lambda a: linalg.inv(a), (even,)
    yield "linalg.solve", lambda a, v: linalg.solve(a, v), (a, v)
    yield "linalg.solve, symmetric", lambda a, v: linalg.solve(a, v, assume_a="sym"), (even, v)
    yield "linalg.det", lambda a: linalg.det(a), (a / n**0.5,)
    yield "linalg.norm", lambda x: linalg.norm(x), (long,)
    yield "linalg.eigh", lambda a: linalg.eigh(a), (even,)
    yield "linalg.eigh, subset", lambda a: linalg.eigh(a, subset_by_index=[0, 2]), (even,)
    yield "linalg.eigh, generalised", lambda a, b: linalg.eigh(a, b), (a, even)
    yield "linalg.eig", lambda a: linalg.eig(a), (a,)
    yield "linalg.svd", lambda a: linalg.svd(a), (a,)
    yield "linalg.qr", lambda a: linalg.qr(a), (a,)
    yield "linalg.lstsq", lambda a, v: linalg.lstsq(a, v), (a[:, : n // 2].copy(), v)
    yield "linalg.pinv", lambda a: linalg.pinv(a), (a,)
    yield "linalg.expm", lambda a: linalg.expm(a), (a,)
    yield "linalg.sqrtm", lambda a: linalg.sqrtm(a), (even,)
    yield "linalg.sqrtm, pairs", lambda a: linalg.sqrtm(a), (a + n * np.eye(n),)
    yield "solve_banded (1, 1)", lambda a, b: linalg.solve_banded((1, 1), a, b), (bands[1:4], long)
    yield "solve_banded (2, 2)", lambda a, b: linalg.solve_banded((2, 2), a, b), (bands, long)
    yield "solveh_banded", lambda a, b: linalg.solveh_banded(a, b), (bands[:3], long)
    column = 0.5 ** np.arange(4 * n) + 0.01
    yield "solve_toeplitz", lambda c, b: linalg.solve_toeplitz(c, b), (column, long[: 4 * n])
    yield "block_diag", lambda a, b: linalg.block_diag(a, b), (a, b)


def sparse_calls(side, random):
    line = sparse.diags_array([-1.0, 2.1, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    grid = sparse.kronsum(line, line, "csr")
    n = grid.shape[0]
    loose = sparse.random_array((n, n), density=min(20 / n, 0.3), format="csr", rng=random)
    x, wide, entries = random.normal(size=n), random.normal(size=(n, 8)), loose.tocoo()
    order = random.permutation(entries.nnz)
    triplets = entries.data[order], entries.row[order], entries.col[order]
    for name, a in {"grid": grid, "random": loose}.items():
        yield f"csr @ vector, {name}", lambda a, x: a @ x, (a, x)
        yield f"csc @ vector, {name}", lambda a, x: a @ x, (a.tocsc(), x)
        yield f"coo @ vector, {name}", lambda a, x: a @ x, (a.tocoo(), x)
        yield f"csr @ matrix, {name}", lambda a, x: a @ x, (a, wide)
        yield f"csr @ csr, {name}", lambda a, b: a @ b, (a, grid)
        yield f"csr + csr, {name}", lambda a, b: a + b, (a, grid)
        yield f"csr.tocsc, {name}", lambda a: a.tocsc(), (a,)
        yield f"csr.tocoo, {name}", lambda a: a.tocoo(), (a,)
        yield f"csr[1:, 1:], {name}", lambda a: a[1:, 1:], (a,)
        yield f"csr[rows][:, rows], {name}", lambda a, at: a[at][:, at], (a, np.flatnonzero(x > -1))
        yield f"coo.tocsr, {name}", lambda a: a.tocsr(), (a.tocoo(),)
    yield "dia @ vector", lambda a, x: a @ x, (grid.todia(), x)
    yield "csr * number", lambda a: a * 2.0, (grid,)
    yield "csr.T", lambda a: a.T, (grid,)
    yield "csr.diagonal", lambda a: a.diagonal(), (grid,)
    yield "csr.sum(axis=1)", lambda a: a.sum(axis=1), (grid,)
    yield "csr.toarray", lambda a: a.toarray(), (grid[:1000, :1000],)
    yield "csr from triplets", lambda v, i, j: sparse.csr_array((v, (i, j)), (n, n)), triplets
    yield "diags as csr", lambda x: sparse.diags([x, x[1:]], [0, 1], format="csr"), (x,)
    yield "kron as csr", lambda a: sparse.kron(a, a, "csr"), (line,)
    yield "cg", lambda a, b: solvers.cg(a, b), (grid, x)
    yield "gmres", lambda a, b: solvers.gmres(a, b, maxiter=2), (grid, x)
    yield "spsolve*", lambda a, b: solvers.spsolve(2 * a, b), (grid[:5000, :5000], x[:5000])


def calls(large):
    yield from dense_calls(300 if large else 6, np.random.default_rng(0))
    yield from sparse_calls(250 if large else 5, np.random.default_rng(0))
