"""Slices of sorts, as selections."""

import numpy as np
import pytest
from harness import agree, check

import numfuse as nf
from numfuse.ops.reductions.ranks import network

rng = np.random.default_rng(0)


def optimised_text(function, *args, **options):
    return nf.jit(function, strict=True, **options).lower(*args).as_text("optimized")


def awkward_rows(length, dtype=np.float64):
    """Random, tied, constant, falling and periodic rows, and for floats some with NaN."""
    steps = np.arange(length)
    rows = [
        rng.normal(size=length) * 50,
        rng.integers(-2, 3, length),
        steps * 0,
        -steps,
        steps % 16,
    ]
    if np.dtype(dtype).kind == "f":
        odd = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0]
        rows += [rng.choice(odd, length), np.where(steps == 3, 1, np.nan), rows[0] / (steps % 50)]
        rows += [np.where(steps % 41 == 7, np.nan, rows[0])]
    return np.array(rows).astype(dtype)


def both_ends(x):
    order = np.argsort(x, axis=1, kind="stable")
    values = np.sort(x, axis=1)
    parts = order[:, :5], order[:, ::-1][:, :3], values[:, 1:4], values[:, -2]
    return [part.copy() for part in parts]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "dtype",
    [np.float64, *(pytest.param(at, marks=pytest.mark.thorough) for at in "fbHq")],
)
def test_rows_of_any_length(dtype):
    fast = nf.jit(both_ends, strict=True, dynamic_axes={"x": {1: "n"}})
    for length in (2, 4, 5, 31, 32, 33, 100, 1000, 20_011):
        agree(fast, both_ends, awkward_rows(length, dtype), exact=True)
    text = fast.lower(awkward_rows(100, dtype)).as_text("optimized")
    assert text.count("extremes") == 4
    assert "sort<" not in text


def spellings(x, labels):
    nearest = np.argpartition(x, 4, axis=1)[:, :4]
    total = 0.0
    for rank in range(7):
        total += np.sort(x[1])[rank] * rank
    return (
        np.sort(np.take_along_axis(x, nearest, 1), axis=1),
        np.partition(x, -3, axis=0)[-3],
        np.argsort(-x.ravel())[:70],
        labels[np.argsort(x[0])][:6],
        labels[x.argsort()[:, 1:6]].sum(axis=1),
        np.sort(x.ravel())[2000:2003],
        total,
    )


def test_other_spellings():
    args = rng.normal(size=(40, 90)), rng.integers(0, 3, 90)
    text = check(spellings, *args).lower(*args).as_text("optimized")
    assert text.count("sort<") == text.count("partition<") == 1


def test_a_run_time_count():
    def ends(x, k):
        return np.argsort(x, kind="stable")[:, : k[0]], np.sort(x)[:, -k[0] :]

    x, fast = rng.integers(0, 90, (3, 300)), nf.jit(ends, strict=True)
    for k in (0, 1, 9, 40, 299, 300, 400, -7):
        agree(fast, ends, x, np.array([k]))
    assert "sort<" not in optimised_text(ends, x, np.array([3]))


def test_a_sort_that_is_read_whole_stays():
    def few_and_all(x):
        ordered = np.sort(x)
        return ordered[:3], ordered.cumsum()

    assert "extremes" not in optimised_text(few_and_all, np.ones(100))
    assert "extremes" not in optimised_text(lambda x: np.sort(x)[::7], np.ones(100))


def test_transforms_of_a_selection():
    def lowest(x):
        return (np.sort(x)[:3] ** 2).sum()

    x = rng.normal(size=(4, 50))
    got = nf.jit(nf.vmap(nf.value_and_grad(lowest)), backend="reference")(x)
    np.testing.assert_allclose(got[0], list(map(lowest, x)))
    np.testing.assert_allclose(got[1], 2 * x * (x <= np.sort(x)[:, 2:3]))


def neighbours(x, y, labels):
    far = ((x[:, None] - y) ** 2).sum(axis=2)
    nearest = np.argsort(far, axis=1)[:, 1:4]
    scores = np.exp(x @ y.T)
    best = np.argpartition(scores, -2, axis=1)[:, -2:]
    return (
        np.take_along_axis(far, nearest, 1),
        (labels[nearest][:, :, None] == np.arange(3)).sum(axis=1).argmax(axis=1),
        np.take_along_axis(scores, best, 1).sum(axis=1),
        np.median(abs(x[:, :1] - y[:, 0]), axis=1),
    )


def points(n, m):
    return rng.random((n, 3)), rng.random((m, 3)), rng.integers(0, 3, m)


def test_the_matrix_that_is_searched_is_never_whole():
    args = points(601, 500)
    text = check(neighbours, *args, backends=["cpu"]).lower(*args).as_text("loops")
    assert "[300500]" not in text


@pytest.mark.thorough
def test_tiles_of_rows_of_run_time_size():
    axes = {"x": {0: "n"}, "y": {0: "m"}, "labels": {0: "m"}}
    fast = nf.jit(neighbours, strict=True, dynamic_axes=axes)
    for n, m in ((0, 5), (1, 2), (700, 3), (3, 9000), (301, 1000)):
        agree(fast, neighbours, *points(n, m))


@pytest.mark.parametrize("length", range(1, 12))
def test_a_network_sorts_every_row_of_zeros_and_ones(length):
    wires = list(np.indices((2,) * length).reshape(length, -1))
    for low, high in network(length):
        wires[low], wires[high] = wires[low] & wires[high], wires[low] | wires[high]
    assert (np.diff(wires, axis=0) >= 0).all()


@pytest.mark.parametrize("dtype", [np.float64, pytest.param(np.uint8, marks=pytest.mark.thorough)])
def test_ranks_of_small_windows(dtype):
    def filters(image):
        windows = np.lib.stride_tricks.sliding_window_view(image, (3, 3))
        columns = image.reshape(4, -1)
        return (
            np.median(windows, axis=(2, 3)),
            np.percentile(columns, [20, 75], axis=0),
            np.sort(columns, axis=0)[2] + 0,
        )

    image = rng.integers(0, 99, (48, 50)).astype(dtype)
    if dtype is np.float64:
        image[rng.random(image.shape) < 0.1], image[3, ::3] = np.nan, np.inf
    text = check(filters, image).lower(image).as_text("optimized")
    assert "partition<" not in text
    assert "sort<" not in text
