"""Calls in which a size or a count that is known only at run time changes what NumPy does."""

import numpy as np
import pytest
from harness import BACKENDS, agree, check

import numfuse as nf


def selected(x, mask):
    return x[mask]


def assigned(x, mask, new):
    x[mask] = new


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_empty_axis_of_a_mask_matches_any_size(backend):
    dynamic = {"x": {0: "n"}, "mask": {0: "m"}}
    for function, rest in ((selected, ()), (assigned, (7.0,))):
        fast = nf.jit(function, backend=backend, strict=True, dynamic_axes=dynamic)
        for n, m in [(1, 0), (3, 0), (3, 3), (3, 2), (0, 2), (0, 0)]:
            agree(fast, function, np.arange(n * 2.0).reshape(n, 2), np.arange(m) != 1, *rest)


@pytest.mark.parametrize("mask", [(0, 0), (0, 3), (3, 0), (0, 2), (3, 3)])
@pytest.mark.parametrize("shape", [(3, 3), (0, 0), (0, 3)])
def test_empty_masks_of_two_axes(shape, mask):
    x, mask = np.zeros(shape), np.zeros(mask, bool)
    check(selected, x, mask, backends=["reference"])
    for new in [(0, 0), (1, 0), (0,)]:
        check(assigned, x, mask, np.zeros(new), backends=["reference"])


def weighted_counts(bins, weights):
    keep = weights > 0
    return np.bincount(bins[keep], weights[keep], minlength=2)


def test_a_weighted_bincount_of_nothing_is_refused():
    fast = check(weighted_counts, np.array([0, 3, 3]), np.array([1.0, -2.0, 4.0]))
    with pytest.raises(nf.CaptureError, match="bincount"):
        fast(np.array([0, 3, 3]), -np.ones(3))


def spaced(x):
    return np.linspace(np.float32(0), np.float32(3), len(x), retstep=True)


def total(x, y):
    return np.einsum("ij,ij", x, y, optimize=True), np.einsum(
        "ij,j,i", x, y[0], y[:, 0], optimize=True
    )


def test_types_that_depend_on_a_size():
    fast = nf.jit(spaced, strict=True, dynamic_axes={"x": {0: "n"}})
    for size in (0, 1, 4):
        agree(fast, spaced, np.ones(size))
    sizes = {0: "n", 1: "m"}
    fast = nf.jit(total, strict=True, dynamic_axes={"x": sizes, "y": sizes})
    for shape in [(1, 1), (1, 3), (3, 1), (2, 3)]:
        agree(fast, total, np.ones(shape), np.full(shape, 2.0))


def power(matrix, exponent):
    return np.linalg.matrix_power(matrix, exponent)


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_matrix_power_stops_compiling_for_each_exponent(dtype):
    fast, matrix = nf.jit(power, strict=True), np.array([[1, 1], [1, 0]], dtype)
    for exponent in (5, 6, 7, 0, 1, 2, 21, -1, -6):
        agree(fast, power, matrix, exponent)
    assert fast.cache_info().compiles == 3
    assert fast(matrix, 1) is matrix


@pytest.mark.parametrize("dtype", [np.float16, np.complex64, np.complex128])
def test_large_products_use_the_tuned_routine(dtype):
    real, imag = np.random.default_rng(0).normal(size=(2, 64, 64))
    matrix = (real + 1j * imag if np.dtype(dtype).kind == "c" else real).astype(dtype)
    fast = check(lambda a, b: a @ b, matrix, matrix.T)
    assert "numfuse_matmul" in fast.lower(matrix, matrix.T).as_text("llvm")


def test_an_evenly_spaced_array_of_run_time_size_is_reshaped_as_a_view():
    def doubled(x):
        x.reshape(2, 2)[0] *= 2

    check(doubled, np.arange(8)[::2], dynamic_axes={"x": {0: "n"}})


@pytest.mark.parametrize(
    "taken",
    [
        lambda a, k: a[:, :k].reshape(-1),
        lambda a, k: a[:, :k].ravel(),
        lambda a, k: np.ascontiguousarray(a[:, :k]),
        lambda a, k: a[:, :k].T.reshape(4, -1) if k % 2 == 0 else a * 1,
    ],
)
def test_a_write_is_refused_where_a_run_time_size_makes_a_view_of_a_copy(taken):
    def written(a, k):
        part = taken(a, k[0])
        part[0] = -1
        return part.sum()

    fast, a = nf.jit(written, backend="reference", strict=True), np.arange(24.0).reshape(6, 4)
    check(written, a, np.array([4]), backends=["reference"], strict=False)
    agree(fast, written, a, np.array([2]))
    with pytest.raises(nf.CaptureError, match=r"part\[0\] = -1"):
        fast(a, np.array([4]))


def flattened_in_place(a, k):
    part = a[:, :k]
    part.shape = (-1,)
    return part.sum()


@pytest.mark.parametrize(
    ("taken", "usual", "special"),
    [
        (flattened_in_place, 2, 4),
        (lambda a, k: a[:k, :2].reshape(-1, copy=False).sum(), 3, 1),
        (lambda a, k: a.T[:k].flatten("A"), 2, 4),
        (lambda a, k: a[:k].T.reshape(2, -1, order="A") + 0, 3, 1),
    ],
)
def test_a_run_time_size_that_changes_the_layout_is_refused(taken, usual, special):
    def function(a, k):
        return taken(a, k[0])

    fast, a = nf.jit(function, backend="reference", strict=True), np.arange(24.0).reshape(6, 4)
    agree(fast, function, a, np.array([usual]))
    check(function, a, np.array([special]), backends=["reference"], strict=False)
    with pytest.raises(nf.CaptureError, match="a run-time size decides"):
        fast(a, np.array([special]))
