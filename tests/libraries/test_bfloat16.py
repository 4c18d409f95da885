"""bfloat16, against ml_dtypes."""

import math
import subprocess
import sys

import numpy as np
import optree
import pytest
from harness import BACKENDS, agree, check
from ml_dtypes import bfloat16
from numpy_table import NUMBERS, VARIANTS, read_rows

import numfuse as nf

EVERY = np.arange(2**16, dtype=np.uint16).view(bfloat16)
OTHERS = np.random.default_rng(0).permutation(EVERY)
A, B = np.random.default_rng(1).normal(size=(2, 24, 24)).astype(bfloat16)

pytestmark = pytest.mark.filterwarnings("ignore")


def compare(function, *args, tolerance=0):
    wanted = function(*args)
    for backend in BACKENDS:
        found = nf.jit(function, backend=backend, strict=True)(*args)
        for at, (got, want) in enumerate(zip(found, wanted, strict=True)):
            assert (type(got), got.dtype, got.shape) == (type(want), want.dtype, want.shape), at
            got, want = got.astype(np.float64), want.astype(np.float64)
            np.testing.assert_allclose(got, want, tolerance, err_msg=f"{backend}, result {at}")


def arithmetic(x, y):
    return (
        *(x + y, x - y, x * y, x / y, np.sqrt(x), -x, abs(x), x * y + x, x * 0.1, 3 - x),
        *(x < y, x == y, np.isnan(x), np.maximum(x, y), np.floor(x), np.nextafter(x, y)),
        *(x + y.astype(np.float32), x * np.int8(3), x * np.int32(3), np.where(x > 0, x, 0)),
    )


def test_arithmetic_is_exact_on_every_value():
    compare(arithmetic, EVERY, OTHERS)


def test_elementary_functions_are_within_a_step():
    compare(lambda x: (np.exp(x), np.tanh(x), np.log(x), np.sin(x), x**3), A, tolerance=2**-7)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_casts_round_to_the_nearest_even(dtype):
    ties = ((EVERY.view(np.uint16).astype(np.uint32) << 16) | 0x8000).view(np.float32).astype(dtype)
    near = np.stack([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    compare(lambda x, y: (x.astype(bfloat16), y.astype(dtype), bfloat16(x[0, 16000])), near, EVERY)


def test_casts_with_other_kinds():
    def casts(n, x):
        into = [n.astype(dtype).astype(bfloat16) for dtype in (int, np.int8, bool, np.float16)]
        return *into, *((9 * x).astype(dtype) for dtype in (int, np.int8, bool, np.float16))

    compare(casts, np.arange(-3000, 3000) * 7, A)


def rearranged(x, scale):
    y = np.zeros_like(x)
    y[1:] += x[:-1] * scale
    np.add.at(y, [0, 0, 3], x[0])
    return (
        *(y, x[::2, 1:], x.T, x[x > 0], np.sort(x), x.argmax(0), x.max(), x.min(1), x.cumsum(1)),
        *(np.pad(x, 1), np.clip(x, 0, 1), np.round(x, 1), np.concatenate([x, y]), scale * scale),
    )


def test_rearranging_and_scalars():
    compare(rearranged, A, bfloat16(1.5))
    fast = nf.jit(lambda x, scale: x * scale)
    for scale in range(4):
        assert (fast(A, bfloat16(scale)) == A * bfloat16(scale)).all()
    assert fast.cache_info().compiles == 1


def test_products_have_the_dtypes_of_ml_dtypes():
    compare(lambda x, y: (x @ y, np.dot(x, y), x @ y[0]), abs(A), abs(B), tolerance=2**-7)


@pytest.mark.parametrize("backend", BACKENDS)
def test_sums_are_kept_in_float32(backend):
    found = nf.jit(lambda x: (x.sum(), x.mean()), backend=backend)(np.ones(1000, bfloat16))
    assert [(type(item), float(item)) for item in found] == [(bfloat16, 1000), (bfloat16, 1)]


def loss(weights, x):
    hidden = np.tanh(np.dot(x, weights) * 0.25 + weights[0])
    return np.mean(np.maximum(hidden, 0)[[0, 0, 5]] ** 2) + (x @ weights).max()


@pytest.mark.parametrize("backend", BACKENDS)
def test_gradients(backend):
    got = nf.jit(nf.grad(loss), backend=backend, strict=True)(A, B)
    want = nf.grad(loss)(A.astype(np.float64), B.astype(np.float64))
    assert got.dtype == bfloat16
    np.testing.assert_allclose(got.astype(np.float64), want, rtol=2**-6, atol=5e-4)


def as_python(x):
    best = 0.0
    for element in x:
        best = max(best, element)
    low = x.min()
    return float(best), math.floor(low), math.ceil(best), math.exp(low), int(low), low.item()


def test_conversions_to_python_numbers():
    check(as_python, A[0])


def test_vmap():
    got = nf.vmap(lambda row: row * row[0])(A)
    assert got.dtype == bfloat16 and (got == A * A[:, :1]).all()


@pytest.mark.parametrize("variant", ["float64", "nan"])
@pytest.mark.thorough
def test_every_row_of_the_table_agrees_or_is_left_to_numpy(variant):
    for row in read_rows():
        if not set(row.names) & set(NUMBERS):
            continue
        given = {name: VARIANTS[variant](name) for name in row.names}
        given = [x.astype(bfloat16) if name in NUMBERS else x for name, x in given.items()]
        fast = nf.jit(row.function, backend="reference", strict=True)
        try:
            wanted = row.function(*(x.copy() for x in given))
        except Exception:
            continue
        try:
            found = fast(*given)
        except nf.CaptureError:
            continue
        for got, want in zip(*map(optree.tree_leaves, (found, wanted)), strict=True):
            assert type(got) is type(want), row.text
            if isinstance(want, np.ndarray | np.generic):
                assert (got.shape, got.dtype) == (want.shape, want.dtype), row.text
                got, want = got.astype(complex), want.astype(complex)
                np.testing.assert_allclose(got, want, 2**-6, 2**-6, err_msg=row.text)


def test_other_functions_stay_in_numpy():
    agree(nf.jit(lambda x: np.median(x).astype(float)), lambda x: np.median(x).astype(float), A)
    with pytest.raises(nf.CaptureError, match="median"):
        check(lambda x: np.median(x), A)


def test_ml_dtypes_may_be_imported_late_or_never():
    program = """
import sys, numpy as np, numfuse as nf
fast = nf.jit(np.square, strict=True)
fast(np.ones(3))
assert "ml_dtypes" not in sys.modules
from ml_dtypes import bfloat16
assert fast(np.full(3, 3, bfloat16))[0] == 9
"""
    subprocess.run([sys.executable, "-c", program], check=True)
