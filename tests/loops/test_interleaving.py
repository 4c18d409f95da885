"""Stacks of small matrices, which run a tile at a time with vectors across the stack."""

import numpy as np
import pytest
from harness import agree, check
from numpy import linalg

import numfuse as nf
from numfuse.backends.codegen.llvm.target import LEVELS, host
from numfuse.backends.cpu.backend import CPU

thorough = pytest.mark.thorough


def normal(*shape, dtype="f8"):
    real, imaginary = np.random.default_rng(shape).standard_normal((2, *shape))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def regular(*shape, dtype="f8"):
    """Far from singular, with other pivots in each matrix."""
    side = shape[-1]
    permutations = np.eye(side)[np.argsort(normal(*shape[:-1]))]
    return (normal(*shape, dtype=dtype) + (3 + side) * permutations).astype(dtype)


def interleaved(function, *arguments, **options):
    fast = check(function, *arguments, backends=["cpu"], **options)
    text = fast.lower(*arguments).as_text("loops")
    assert "interleave" in text
    return fast, text


def systems(a, b):
    definite = a @ a.mT.conj() + np.eye(a.shape[-1], dtype=a.dtype)
    solved = linalg.solve(a, b), linalg.inv(a)
    return solved, linalg.det(a), linalg.slogdet(a), linalg.cholesky(definite)


@pytest.mark.parametrize(
    ("stack", "side", "dtype"),
    [
        ((3, 23), 3, "f4"),
        ((1001,), 5, "f8"),
        pytest.param((17,), 2, "c16", marks=thorough),
        pytest.param((19,), 7, "c8", marks=thorough),
        pytest.param((64,), 16, "f8", marks=thorough),
        pytest.param((40,), 1, "f8", marks=thorough),
    ],
)
def test_systems(stack, side, dtype):
    a, b = regular(*stack, side, side, dtype=dtype), normal(*stack, side, 11, dtype=dtype)
    interleaved(systems, a, b)


@thorough
@pytest.mark.parametrize("level", ["avx2", "sse4"])
def test_narrower_vectors(level):
    if not host().has("avx2"):
        pytest.skip("this processor cannot run them")
    fast = nf.jit(lambda a, b: (systems(a, b), linalg.eigh(a)), backend=CPU(LEVELS[level]))
    agree(fast, fast.__wrapped__, regular(21, 5, 5), normal(21, 5, 2))


def test_a_chain_stores_only_its_results():
    def filtered(spread, noise, state):
        gain = linalg.solve(spread[:, :2, :2] @ spread[:, :2, :2].mT + noise, spread[:, :2]).mT
        likelihood = linalg.slogdet(spread)[1].sum()
        return np.einsum("nij,nj->ni", gain, state[:, 1:3]) + state, likelihood

    arguments = regular(999, 4, 4), np.eye(2), normal(999, 4)
    fast, text = interleaved(filtered, *arguments)
    assert text.count("tiles") == 1
    doubled = regular(1998, 4, 4), np.eye(2), normal(1998, 4)
    few, many = (fast.lower(*given).cost_analysis().temp_bytes for given in (arguments, doubled))
    assert many - few < 12 * 999  # The rest is one tile's.


@thorough
def test_run_time_counts_and_strides():
    def changes(a, b):
        return linalg.solve(a[1:], b[1:] - b[:-1]) * np.arange(len(a) - 1)[:, None, None]

    fast = nf.jit(changes, strict=True, dynamic_axes={"a": {0: "n"}, "b": {0: "n"}})
    for count in (100, 1, 2, 33, 3001):
        agree(fast, changes, regular(count, 3, 3), normal(count, 3, 1))
    assert fast.cache_info().compiles == 1
    a, b = regular(90, 5, 5)[::-2], normal(45, 5, 4)[..., ::3]
    assert np.allclose(nf.jit(changes, strict=True)(a, b), changes(a, b))


def test_a_failed_check_leaves_what_came_before_it():
    def steps(a, x, log):
        for at in range(3):
            log[at] = 1
            a -= np.eye(2)
            x[:] = linalg.solve(a, x) @ x.mT

    a = np.tile(9 * np.eye(2), (50, 1, 1))
    fast, _ = interleaved(steps, a, normal(50, 2, 2), np.zeros(3))
    a[49] = 2 * np.eye(2)
    agree(fast, steps, a, normal(50, 2, 2), np.zeros(3))


def test_lookups_wait_for_their_checks():
    def volumes(points, cells, table):
        sizes = linalg.det(points[cells[:, 1:]] - points[cells[:, :1]])
        return table[(sizes * sizes).astype(np.int64)]

    cells = np.arange(70)[:, None] + np.arange(3)
    fast, _ = interleaved(volumes, normal(72, 2), cells, normal(500))
    agree(fast, volumes, 1e6 * normal(72, 2), cells, normal(500))
    agree(fast, volumes, normal(72, 2), cells << 40, normal(500))


def test_singular_and_special_matrices_go_as_in_numpy():
    def measures(a):
        return linalg.slogdet(a), linalg.eigh(a)

    a = np.round(2 * normal(60, 6, 6))
    a[:10, 4], a[10:20, :, 3] = a[:10, 1], 0
    a[20], a[21], a[22] = 0, np.eye(6), 1
    a[23] *= 1e-303
    a[24] *= 1e300
    a[25, 2, 4], a[26, 0, 5] = np.nan, np.inf
    interleaved(measures, a)


@pytest.mark.parametrize("side", [3, *(pytest.param(n, marks=thorough) for n in (2, 4, 9, 16))])
def test_eigenvectors_have_numpys_signs(side):
    def spectra(a):
        return linalg.eigh(a), linalg.eigh(a, "U"), linalg.eigvalsh(a)

    x = normal(150, side, side)
    kinds = x, x @ x.mT, np.round(x), np.triu(np.tril(x, 1), -1), x * (x > 0), 1e-200 * x
    interleaved(spectra, np.concatenate(kinds))


@pytest.mark.parametrize(
    "shape",
    [(3, 3), *(pytest.param(at, marks=thorough) for at in [(2, 2), (4, 3), (9, 2), (6, 6)])],
)
def test_singular_vectors_and_qr_have_numpys_signs(shape):
    def factors(a):
        return linalg.svd(a), linalg.qr(a), linalg.svdvals(a.mT), linalg.qr(a.mT, "r")

    x = normal(200, *shape)
    graded = x * 3 ** normal(200, 1, shape[1])
    kinds = x, graded, np.round(3 * x), np.triu(x), x * (x > -1), 1e-200 * x, np.eye(*shape) + x / 4
    fast, _ = interleaved(factors, a := np.concatenate(kinds))
    a[77, 0, 0] = np.nan
    agree(fast, factors, a)


@thorough
def test_one_matrix_in_each_iteration():
    def each(a, b):
        out = np.empty_like(b)
        for i in range(len(a)):
            out[i] = linalg.solve(a[i], b[i]) + linalg.eigvalsh(a[i])[0]
        return out

    a, b = regular(900, 5, 5), normal(900, 5, 9)
    fast = check(each, a, b, backends=["cpu"])
    a[800, :, 1] = 0
    agree(fast, each, a, b)


@thorough
def test_transforms():
    def energy(a, x):
        return x @ linalg.solve(a, x) + linalg.slogdet(a)[1] + linalg.det(a)

    a, x = regular(50, 4, 4), normal(50, 4)
    slopes = nf.vmap(nf.value_and_grad(energy))
    for got, want in zip(
        nf.jit(slopes)(a, x), nf.jit(slopes, backend="reference")(a, x), strict=True
    ):
        np.testing.assert_allclose(got, want, rtol=1e-9, atol=1e-9)
