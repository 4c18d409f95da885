"""What may be regrouped keeps NumPy's accuracy, and what may not keeps NumPy's order."""

import math

import ml_dtypes
import numpy as np
import pytest
from harness import check

import numfuse as nf

SWING = np.tile([1e200, 1e-200], 60)  # Its running product stays in range, and few others do.
PORTABLE = ["xla", pytest.param("iree", marks=pytest.mark.thorough)]


def products(x, z):
    rows, columns = x.reshape(6, 20), x.reshape(20, 6)[:, :5].T.copy()
    return (
        (np.prod(x), np.nanprod(x), math.prod(x), np.prod(z), x[x > 0].prod(), np.cumprod(x)),
        (rows.prod(1), columns.prod(0), rows.prod(), rows.T.prod(), rows[:, :4].prod(1)),
        np.multiply.reduce(x.reshape(3, 4, 10).transpose(2, 1, 0), (0, 2)),
        np.multiply.reduceat(x, [0, 50]),
        np.prod(np.exp(np.log(x)), where=x > 0) < 2,
    )


def from_a_start(x, z):
    big, tiny = x[:1].repeat(6)[:2], 1e-300
    return (
        (np.prod(big, initial=tiny), math.prod(big, start=tiny), np.prod(big + 0j, initial=tiny)),
        np.prod(big[:, None].repeat(7, 1), 0, initial=tiny),
        np.prod(x[x < 0], initial=3.0),
        np.prod(z, where=z.real > 0),
    )


@pytest.mark.parametrize("backend", ["reference", "cpu", *PORTABLE])
@pytest.mark.parametrize("function", [products, from_a_start])
def test_products_keep_their_order(function, backend):
    check(function, SWING, SWING * (0.6 + 0.8j), backends=[backend])


def test_a_long_product_is_not_shared_among_threads():
    x = np.tile([100.0, 0.01], 1 << 18)
    check(
        lambda x: (x.prod(), x.reshape(-1, 3).prod(0)), x, exact=True, dynamic_axes={"x": {0: "n"}}
    )


def test_a_batched_product_keeps_its_order():
    assert nf.vmap(np.prod)(np.stack([SWING, SWING])) == pytest.approx([1, 1])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_products_round_where_numpy_does(dtype):
    x = np.random.default_rng(0).uniform(0.8, 1.25, (30, 20)).astype(dtype)
    f = lambda x: [y.astype(float) for y in (x.prod(0), x.prod(1), x.T.prod(1), math.prod(x[0]))]  # noqa: E731
    check(f, x, exact=True)


def test_fast_math_may_regroup_a_product():
    lowered = nf.jit(lambda x: x.prod(), fast_math=True).lower(SWING)
    assert "serial" not in lowered.as_text("loops")


@pytest.mark.parametrize("backend", ["cpu", *PORTABLE])
@pytest.mark.parametrize(("rows", "columns"), [(3, 3), (1, 3), (5, 5), (5, 1)])
def test_a_deep_matrix_product_stays_accurate(rows, columns, backend):
    depth = 2**21 + 77
    a, b = np.full((depth, rows), 0.1, np.float32), np.ones((depth, columns), np.float32)
    b[5, 1:2] = np.inf
    got = nf.jit(lambda a, b: a.T @ b, backend=backend, strict=True)(a, b)
    np.testing.assert_allclose(got, np.tile(0.1 * depth * b[5], (rows, 1)), 1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize(("rows", "columns", "depth"), [(530, 410, 270_001), (2, 7, 4_300_001)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_compensated_totals_of_many_blocks(rows, columns, depth, dtype):
    def product(a, b):
        left = np.lib.stride_tricks.sliding_window_view(a, depth)
        return left @ np.lib.stride_tricks.sliding_window_view(b, depth).T + 1

    rng = np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, depth + count - 1).astype(dtype) for count in (rows, columns))
    got = nf.jit(product, strict=True)(a, b)
    for row in (0, rows // 2, rows - 1):
        want = [a[row : row + depth] @ b[at : at + depth] + 1 for at in range(columns)]
        np.testing.assert_array_equal(got[row], want)


def formulas(a, b, c, d):
    return (
        *(a * b - c * d, a * b + c, c - a * b, -(a * b) + c, a**2 - b, np.square(a) + b),
        *(a / 10, a / b / c, a * (1 / b), a / np.sqrt(abs(b)), a + 0.1 + 0.2, a * 0.1 * 0.3),
        *((a + b) - b, a * b + a * c, (a + 1e8) - 1e8, np.where(a > 0, a * b, c * d) + d),
        *(abs(a * b) - c, np.diff(a * b), np.cumsum(a * b), a / 4 + b, a[:4].prod() + b),
        *(np.outer(a, b) - c, a.astype(np.float32).astype(np.float64) - a, a % b, a // b),
    )


@pytest.mark.parametrize("backend", PORTABLE)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_each_operation_is_rounded(backend, dtype):
    operands = np.random.default_rng(0).standard_normal((4, 64)).astype(dtype)
    check(formulas, *operands, backends=[backend], exact=True)
