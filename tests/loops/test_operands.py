"""Products whose operand is made a tile at a time, and symmetric products."""

import numpy as np
import pytest
from harness import agree, check
from numpy.lib.stride_tricks import sliding_window_view

import numfuse as nf
from numfuse import nn

thorough = pytest.mark.thorough


def whole(*shape, dtype="f8"):
    """Small integers, whose sums are exact in any order."""
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


def channels_last(x, w):
    return np.maximum(nn.conv(x, w, padding="same"), 0)


def channels_first(x, w):
    return np.einsum("nchwij,ocij->nohw", sliding_window_view(x, (3, 3), (2, 3)), w)


def flattened(x, w):
    return sliding_window_view(x, w.shape)[::2].reshape(-1, w.size) @ w.ravel() + 1


def by_tensordot(x, w):
    return np.tensordot(sliding_window_view(x, (5, 3), (0, 1)), w, ((3, 4, 2), (0, 1, 2)))


CONVOLUTIONS = [
    (channels_last, (3, 61, 47, 16), (3, 3, 16, 20)),
    (channels_first, (5, 16, 39, 45), (17, 16, 3, 3)),
    (flattened, (301, 300), (5, 5)),
    pytest.param(channels_first, (2, 3, 90, 90), (4, 3, 3, 3), marks=thorough),
    pytest.param(by_tensordot, (101, 103, 8), (5, 3, 8, 33), marks=thorough),
]


@pytest.mark.parametrize(("function", "image", "filters"), CONVOLUTIONS)
def test_windows_are_not_all_copied(function, image, filters):
    x, w = whole(*image), whole(*filters)
    fast = check(function, x, w, backends=["cpu"], exact=True)
    assert fast.lower(x, w).cost_analysis().temp_bytes < 3 * x.nbytes


@pytest.mark.parametrize(
    ("function", "image", "filters"),
    [CONVOLUTIONS[0], *(pytest.param(*case, marks=thorough) for case in CONVOLUTIONS[1:3])],
)
def test_gradients(function, image, filters):
    slopes = nf.grad(lambda pair: (function(*pair) ** 2).sum())
    pair = whole(*image), whole(*filters)
    found = nf.jit(slopes)(pair), nf.jit(slopes, backend="reference")(pair)
    assert all(map(np.array_equal, *found))


@thorough
def test_run_time_sizes():
    def both(x, w):
        flat = x.reshape(-1, 40)
        return nf.value_and_grad(lambda w: (channels_last(x, w) ** 2).sum())(w), flat.T @ flat

    axes = {"x": {0: "n", 1: "rows"}}
    fast, plain = (nf.jit(both, dynamic_axes=axes, backend=at) for at in ("cpu", "reference"))
    for count, rows in [(9, 53), (0, 4), (1, 1), (2, 301)]:
        agree(fast, plain, whole(count, rows, 10, 8), whole(3, 3, 8, 24), exact=True)


def test_an_image_that_changes_before_the_product_is_copied_in_time():
    def function(x, w):
        patches = sliding_window_view(x, (5, 5)).reshape(-1, 25)
        x += 1
        return patches @ w

    check(function, whole(120, 120), whole(25, 20), backends=["cpu"], exact=True)


@pytest.mark.parametrize(
    ("rows", "columns", "dtype"),
    [
        (3001, 70, "f8"),
        pytest.param(170, 431, "f8", marks=thorough),
        pytest.param(30011, 7, "f4", marks=thorough),
        pytest.param(700, 1111, "f4", marks=thorough),
    ],
)
def test_symmetric_products(rows, columns, dtype):
    def products(a, b):
        return a.T @ a + np.eye(columns, dtype=dtype), b @ b.T

    a = whole(rows, columns, dtype=dtype)
    fast = check(products, a, a.T.copy(), backends=["cpu"], exact=True)
    assert columns < 32 or fast.lower(a, a.T.copy()).as_text("loops").count("triangle") == 2
    a = np.sin(a + np.arange(columns, dtype=dtype))
    assert all(np.array_equal(found, found.T) for found in fast(a, a.T.copy()))


def test_a_product_of_few_terms_is_not_stored():
    def nearest(rays, centres):
        return np.abs(rays @ centres.T).min(axis=1), rays @ centres[:3]

    rays, centres = whole(300, 3), whole(200, 3)
    fast = check(nearest, rays, centres, backends=["cpu"], exact=True)
    assert fast.lower(rays, centres).cost_analysis().temp_bytes < 8 * 300 * 20


def test_a_covariance_stores_no_centred_copy():
    def statistics(a):
        return np.cov(a, rowvar=False)

    a = whole(9001, 30)
    assert check(statistics, a, backends=["cpu"]).lower(a).cost_analysis().temp_bytes < a.nbytes / 4


@thorough
def test_stacks_parts_and_near_misses():
    def products(a):
        one = a[0]
        shifted = one[1:].T @ one[:-1], one[:, 1:].T @ one[:, :-1]
        return a.mT @ a, one[::2, 3:].T @ one[::2, 3:], shifted, np.corrcoef(one.T), np.cov(a[1].T)

    check(products, whole(2, 4200, 90), backends=["cpu"])
