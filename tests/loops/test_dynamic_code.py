"""Code for run-time sizes has the form of static code, and is right for every size."""

import itertools

import numpy as np
import pytest
from harness import agree

import numfuse as nf

rng = np.random.default_rng(0)
ROWS, BOTH = {0: "n"}, {0: "n", 1: "m"}


def dynamic(function, **axes):
    return nf.jit(function, strict=True, dynamic_axes=axes)


def loops(fast, *args):
    return fast.lower(*args).as_text("loops")


def rolled(u):
    return np.roll(u, 1, 0) + 2 * np.roll(u, -1, 0) + 3 * np.roll(u, 1, 1) - np.roll(u, -1, 1)


def rolled_far(u):
    return np.roll(u, 2, 0) + 2 * np.roll(u, -3, 0) + 3 * np.roll(u, 1, 0)


def padded(u):
    p = np.pad(u, 1, constant_values=5.0)
    return p[:-2, 1:-1] + 2 * p[2:, 1:-1] + 3 * p[1:-1, 2:]


def flipped(u):
    return np.roll(u, 1, 1)[::-1, ::-2] * 2


@pytest.mark.parametrize("function", [rolled, rolled_far, padded, flipped])
def test_joins_are_read_from_their_parts(function):
    fast = dynamic(function, u=BOTH)
    assert "reserve" not in loops(fast, np.ones((9, 9)))
    for shape in itertools.product([0, 1, 2, 3, 4, 5, 7, 8, 9, 40], [0, 1, 2, 3, 37]):
        agree(fast, function, rng.random(shape))


def test_borders_with_no_order():
    def crossed(a, b):
        return np.concatenate([a, b]) - 2 * np.concatenate([b, a])

    fast = dynamic(crossed, a={0: "n"}, b={0: "m"})
    assert "reserve" not in loops(fast, np.ones(3), np.ones(4))
    for n, m in itertools.product([0, 1, 2, 19, 50], repeat=2):
        agree(fast, crossed, rng.random(n), rng.random(m))


@pytest.mark.parametrize("shift", [-100, -3, 2, 100])
def test_a_roll_may_go_round_a_short_axis_many_times(shift):
    def both(u):
        return np.roll(u, shift), np.roll(u, shift) + np.roll(u, -1)

    fast = dynamic(both, u=ROWS)
    for size in [0, 1, 2, 3, 4, 7, 50, 99, 100, 101, 102, 300]:
        agree(fast, both, rng.random(size))


def test_a_stencil_takes_one_pass_and_copies_its_rim():
    def smooth(u, steps):
        for _ in range(steps):
            u[2:-2, 1:-1] = u[4:, 1:-1] + u[:-4, 1:-1] + u[2:-2, 2:]
        return u

    fast = dynamic(smooth, u=BOTH)
    assert "swap" in loops(fast, np.ones((9, 9)), 3)
    for shape in itertools.product([0, 1, 2, 3, 4, 5, 30], [0, 1, 2, 3, 21]):
        agree(fast, smooth, rng.random(shape), 3)


def test_a_result_is_computed_in_the_callers_array():
    def layer(x, w):
        return np.tanh(x @ w / len(x))

    fast = dynamic(layer, x=ROWS)
    text = loops(fast, np.ones((9, 20)), np.ones((20, 30)))
    assert "reserve" not in text and "kernel" not in text
    for rows in [1, 3, 50]:
        agree(fast, layer, rng.random((rows, 20)), rng.random((20, 30)))


def attention(q, k, v):
    scores = np.exp(q @ k.transpose(0, 2, 1))
    return scores / scores.sum(axis=-1, keepdims=True) @ v


def test_attention_runs_in_tiles():
    queries, keys = {0: "heads", 1: "n"}, {0: "heads", 1: "m"}
    fast = dynamic(attention, q=queries, k=keys, v=keys)
    sizes = [(2, 3, 3), (0, 5, 5), (3, 0, 5), (3, 5, 0), (67, 100, 101), (2, 1537, 700)]
    for heads, n, m in sizes:
        args = [rng.random((heads, length, 8)) for length in (n, m, m)]
        agree(fast, attention, *args)
    assert "tiles" in loops(fast, *args)


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
def test_either_operand_of_a_correlation_may_be_the_longer(mode):
    def slide(a, v):
        return np.correlate(a, v, mode)

    fast = dynamic(slide, a={0: "n"}, v={0: "m"})
    for n, m in itertools.product([0, 1, 2, 5, 6, 40], repeat=2):
        agree(fast, slide, rng.random(n), rng.random(m))


def test_taps_of_run_time_number():
    def filtered(x, taps):
        y = np.zeros(len(x) - len(taps) + 1)
        for k in range(len(taps)):
            y += taps[k] * x[k : k + len(y)]
        return y

    fast = dynamic(filtered, x={0: "n"}, taps={0: "m"})
    for n, m in [(5, 0), (5, 1), (5, 6), (5, 7), (300, 128), (300, 129)]:
        agree(fast, filtered, rng.random(n), rng.random(m), exact=True)


def test_a_loop_with_a_temporary_row_becomes_a_kernel():
    def normalised(x):
        out = np.empty_like(x)
        for i in range(len(x)):
            row = np.exp(x[i])
            out[i] = row / row.sum()
        return out

    fast = dynamic(normalised, x=BOTH)
    assert "repeat" not in loops(fast, np.ones((9, 9)))
    for shape in [(0, 5), (5, 0), (1, 1), (700, 3), (9, 3000), (2, 70_000)]:
        agree(fast, normalised, rng.random(shape))


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.complex128])
def test_scans_along_rows_of_run_time_length(dtype):
    def totals(x):
        return np.cumsum(x, axis=1), np.cumsum(x[:, ::-1], axis=1)

    fast = dynamic(totals, x=BOTH)
    for shape in itertools.product([0, 1, 4, 7, 37], [0, 1, 2, 50]):
        agree(fast, totals, (9 * rng.random(shape)).astype(dtype), exact=True)


def test_tiles_cover_arrays_of_any_proportions():
    def shifted(x, row):
        y = x[:, 1:] + row[1:]
        return y, (x * row).sum(axis=1)

    fast = dynamic(shifted, x=BOTH, row={0: "m"})
    for n, m in [(0, 9), (9, 0), (2, 100_003), (100_003, 2), (401, 403)]:
        agree(fast, shifted, rng.random((n, m)), rng.random(m))


def test_one_element_of_a_joined_array_whose_side_is_known_only_at_run_time():
    def scaled(x):
        return x * np.concatenate([np.ones(1), np.cumsum(x)])[len(x) : len(x) + 1]

    fast = nf.jit(scaled, strict=True)
    for size in (5, 7, 0, 1, 3):
        x = np.arange(1.0, size + 1)
        assert np.array_equal(fast(x), scaled(x))
