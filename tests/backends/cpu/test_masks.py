"""Positions and bits of masks, around the ends of the words in which the CPU reads them."""

import numpy as np
import pytest
from harness import agree, check

import numfuse as nf

RANDOM = np.random.default_rng(0)


def read(mask):
    packed = [np.packbits(mask, bitorder=order) for order in ("big", "little")]
    return np.flatnonzero(mask), np.argwhere(mask), np.ix_(mask, ~mask), packed


def test_every_length_and_density():
    fast = nf.jit(read, strict=True, dynamic_axes={"mask": {0: "length"}})
    for length in (2, 0, 1, 7, 8, 9, 63, 64, 65, 127, 128, 200, 5003):
        for density in (0, 0.01, 0.08, 0.5, 0.97, 1):
            agree(fast, read, RANDOM.random(length) < density, exact=True)


@pytest.mark.parametrize("shape", [(5, 131), (3, 2, 64), (0, 70)])
def test_packing_rows(shape):
    check(lambda a: [np.packbits(a, axis) for axis in (None, 0, -1)], RANDOM.integers(-1, 2, shape))


def test_packing_a_batch():
    masks = RANDOM.random((3, 100)) < 0.5
    np.testing.assert_array_equal(nf.vmap(np.packbits)(masks), np.packbits(masks, -1))


def test_reshaped_results_of_run_time_size():
    def reshaped(a, counts):
        found = np.flatnonzero(a > 0)
        return a.repeat(counts[0]), found[:, None], found[None], found, found[: counts[0], None]

    for count in (0, 3):
        check(reshaped, RANDOM.normal(size=300), np.array([count]), exact=True)


def test_a_reshaped_result_is_computed_in_place():
    lowered = nf.jit(lambda a, counts: a.repeat(counts[0])).lower(np.ones(300), np.array([3]))
    assert "reserve" not in lowered.as_text("loops")


@pytest.mark.parametrize("width", [4, 8, 16])
def test_a_count_that_is_read_back_as_one_lane(width):
    def running_counts(keep, rows):
        return np.cumsum(np.count_nonzero(rows[np.flatnonzero(keep)], axis=1))

    check(running_counts, np.ones(1), RANDOM.random((1, width)) < 0.5, exact=True)
