"""Masked reductions in a loop over groups, made for all the groups at once."""

import numpy as np
import pytest
from harness import agree, check

import numfuse as nf

rng = np.random.default_rng(0)
thorough = pytest.mark.thorough


def reductions_in_loops(fast, *args):
    lines = fast.lower(*args).as_text("optimized").splitlines()
    return sum(line.startswith("      ") and "= reduce<" in line for line in lines)


def summaries(x, labels, out):
    for k in range(len(out)):
        mask = labels == k - 1
        if mask.any():
            rows = x[mask]
            out[k, 0], out[k, 1] = rows.mean(axis=0), rows.std(axis=0)
            out[k, 2] = rows.max(), mask.sum(), np.where(mask, x[:, 0], 0).sum()
        out[k, 3] = x[mask & (x[:, 1] > 0)].sum(axis=0)


@pytest.mark.parametrize("dtype", [np.float64, pytest.param(np.float32, marks=thorough)])
def test_groups_by_the_counter(dtype):
    """Some labels belong to no group, one group is empty, and one holds a NaN."""
    x, labels = rng.normal(size=(40_000, 3)).astype(dtype), rng.integers(-3, 12, 40_000)
    labels[labels == 4], labels[:2], x[0], x[1] = 5, (2, -3), np.nan, np.inf
    args = x, labels.astype(np.int8), np.zeros((10, 4, 3), dtype)
    assert not reductions_in_loops(check(summaries, *args), *args)


@thorough
def test_groups_of_run_time_sizes():
    axes = {"x": {0: "n"}, "labels": {0: "n"}, "out": {0: "k"}}
    fast = nf.jit(summaries, strict=True, dynamic_axes=axes)
    for n, k in ((0, 3), (5, 0), (1, 1), (70, 9), (50_001, 7), (300, 500)):
        agree(fast, summaries, rng.normal(size=(n, 3)), rng.integers(-2, 9, n), np.ones((k, 4, 3)))


def test_groups_by_a_table_of_labels():
    def by_label(x, labels, wanted, centres):
        out = np.zeros((len(wanted), 3))
        for k, label in enumerate(wanted):
            own = x[labels == label]
            out[k] = own.sum(), own.var(), ((own - centres[k]) ** 2).sum()
        return out

    wanted = np.array([3, 0.5, np.nan, 3, -0.0, 7, np.inf, 99])
    args = rng.normal(size=900), rng.choice([*wanted[:-1], 0, 4], 900), wanted, np.arange(8.0)
    # Two groups have one label, but not one centre.
    assert reductions_in_loops(check(by_label, *args), *args) == 1


def test_an_empty_group_raises_in_its_turn():
    def peaks(image, regions, out):
        for k in range(1, len(out)):
            out[k] = image[regions == k].max()

    check(peaks, rng.integers(0, 99, (30, 40)), rng.integers(0, 6, (30, 40)), np.zeros(9))


def test_groups_that_overlap():
    def bands(radius, values, edges):
        found = []
        for low, high in zip(edges[:-2], edges[2:], strict=True):
            inside = values[(radius >= low) & (radius < high)]
            if len(inside):
                found.append(inside.mean() + inside.std())
        return np.array(found)

    radius, values = rng.random((2, 30_011))
    radius[:3], values[0] = (np.nan, 0.5, 1), np.inf
    args = radius, values, np.array([0, 0.1, 0.5, 0.3, 0.9, 1, np.nan, 0.2, 0.4, 0.7, 2])
    fast = check(bands, *args)
    assert not reductions_in_loops(fast, *args)
    assert "bool[270099]" not in fast.lower(*args).as_text("loops")


def test_labels_that_the_loop_changes_are_read_each_time():
    def merging(labels):
        sizes = np.zeros(8)
        for k in range(8):
            sizes[k] = (labels == k).sum()
            labels[labels == k] += 1
        return sizes

    check(merging, rng.integers(0, 8, 500), backends=["reference"])


def test_masks_of_two_axes():
    def regions(image, labels):
        out = np.zeros((8, 4))
        for k in range(8):
            mask = labels[1:] == k
            if mask.sum():
                out[k] = *image[1:][mask].mean(axis=0), image[1:, :, 0][mask].std()
        return out

    args = rng.random((30, 41, 3)), rng.integers(1, 9, (30, 41))
    assert not reductions_in_loops(check(regions, *args), *args)


def test_no_array_has_an_axis_for_the_groups():
    def tallies(x, centres):
        out = np.zeros((len(centres), 4))
        for k, centre in enumerate(centres):
            gap = abs(x - centre) * 3 + 1
            near = np.where(x[:, :1] > centre, x, 0)
            ahead = x[k : k + 8200, 0] > x[k + 1 : k + 8201, 1]
            out[k] = (gap < 2).sum(), (gap < 3).sum(), near.sum() * near.sum(axis=0)[1], ahead.sum()
        return out

    args = rng.random((9000, 2)), rng.random(50)
    text = check(tallies, *args).lower(*args).as_text("loops")
    assert not any(f"[{size}]" in text for size in (900_000, 450_000, 410_000))


@pytest.mark.parametrize("is_listed", [False, pytest.param(True, marks=thorough)])
def test_groups_that_are_compacted_or_written(is_listed):
    def standardised(x, labels, wanted):
        middles, scores = np.zeros(20), np.full(x.shape, 7.0)
        for k in range(20):
            mask = labels == (wanted[k] if is_listed else k)
            middles[k] = np.median(x[mask, 0]) + (x[mask, 1] * np.arange(mask.sum())).sum()
            scores[mask] = (x[mask] - x[mask].mean(axis=0)) * 2
        return middles, scores

    args = rng.normal(size=(700, 2)), rng.integers(-2, 19, 700), rng.integers(-5, 25, 20)
    text = check(standardised, *args).lower(*args).as_text("optimized")
    assert "nonzero" not in text


@pytest.mark.parametrize("fast_math", [False, True])
def test_a_mask_as_a_factor(fast_math):
    def sums(x, labels):
        return np.array([((labels == k)[:, None] * x).sum(axis=0) for k in range(40)])

    x, labels = rng.random((300, 2)), rng.integers(0, 10, 300)
    x[0, 0] = 1 if fast_math else np.inf
    fast = check(sums, x, labels, backends=["reference"], fast_math=fast_math)
    assert reductions_in_loops(fast, x, labels) == (not fast_math)
