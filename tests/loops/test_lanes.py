"""Loops that run side by side in vector lanes keep every bit, and fail as Python does."""

import math

import numpy as np
import pytest
from harness import agree, check
from properties.cases import fault, other_processors, shrink
from properties.lane_programs import always_use_lanes, lane_program

import numfuse as nf

rng = np.random.default_rng(0)
IN_LANES = "side by side"


def loops_of(fast, *args):
    return fast.lower(*args).as_text("loops")


def in_lanes(function, *args, exact=True, **options):
    fast = check(function, *args, backends=["cpu"], exact=exact, **options)
    text = loops_of(fast, *args)
    assert IN_LANES in text
    return fast, text


def forces(x, cutoff):
    force, energy, count = np.zeros_like(x), 0.0, 0
    for i in range(len(x)):
        for j in range(i + 1, len(x)):
            d = x[i] - x[j]
            d -= np.rint(d)
            r = np.sqrt(d[0] * d[0] + d[1] * d[1] + d[2] * d[2])
            if r > cutoff:
                continue
            force[i] -= d / r
            force[j] += d / r
            energy += 1 / r
            count += 1
    return force, energy, count


def test_pair_forces_keep_their_order():
    _, text = in_lanes(forces, rng.random((45, 3)), 0.4)
    assert "reducing" not in text


@pytest.mark.thorough
def test_fast_math_gives_each_tile_its_own_totals():
    x = rng.random((200, 3))
    _, text = in_lanes(forces, x, 0.4, exact=False, fast_math=True)
    assert "reducing" in text


def test_a_failed_check_leaves_what_python_leaves():
    def push(x, force, softening):
        for i in range(len(x)):
            for j in range(i):
                d = x[i] - x[j]
                pull = d / math.sqrt(d[0] * d[0] + d[1] * d[1] + softening[i])
                force[i] -= pull
                force[j] += pull

    x, force, softening = rng.random((60, 2)), rng.random((60, 2)), np.full(60, 0.01)
    fast, _ = in_lanes(push, x, force, softening)
    softening[40] = -0.02
    with pytest.raises(ValueError, match=r"math domain|nonnegative"):
        push(x, force.copy(), softening)
    agree(fast, push, x, force, softening, exact=True)


@pytest.mark.thorough
def test_a_histogram_of_distances_runs_only_the_pairs_that_count():
    def histogram(x, step):
        counts = np.zeros(20, np.int64)
        for i in range(len(x)):
            for j in range(i):
                k = int(math.sqrt((x[i, 0] - x[j, 0]) ** 2 + (x[i, 1] - x[j, 1]) ** 2) / step)
                if k < len(counts):
                    counts[k] += 2
        return counts

    x = rng.random((300, 2))
    fast, text = in_lanes(histogram, x, 0.02)
    assert "reducing" in text
    agree(fast, histogram, x, -0.02)
    x[250] = np.nan
    agree(fast, histogram, x, 0.02)


def warp(x, y):
    cost = np.full((len(x) + 1, len(y) + 1), np.inf)
    cost[0, 0] = 0
    for i in range(len(x)):
        for j in range(len(y)):
            cost[i + 1, j + 1] = abs(x[i] - y[j]) + min(cost[i, j], cost[i, j + 1], cost[i + 1, j])
    return cost[-1, -1]


def test_tables_are_filled_side_by_side():
    def closest(queries, y):
        best, where, total = np.inf, -1, 0.0
        for at, x in enumerate(queries):
            cost = warp(x, y)
            total += cost
            if cost < best:
                best, where = cost, at
        return best, where, total

    in_lanes(closest, rng.random((21, 10)), rng.random(12))


@pytest.mark.thorough
def test_lanes_leave_a_loop_at_different_times():
    def escape(points):
        steps = np.zeros(len(points), np.int64)
        for at, c in enumerate(points):
            z, n = 0j, 0
            while n < 50 and z.real * z.real + z.imag * z.imag < 4:
                z, n = z * z + c, n + 1
            steps[at] = n
        return steps

    in_lanes(escape, rng.uniform(-2, 1, 203) + 1j * rng.uniform(-1, 1, 203))


def test_only_a_counter_loses_its_overflow_check():
    def count(x, start):
        small, large = 0, start
        for item in x:
            if item > 0.5:
                small += 1
                large += 1
        return small, large

    x = rng.random(10)
    fast = nf.jit(count, strict=True)
    assert loops_of(fast, x, 0).count("OverflowError") == 1


def _thorough_after(count, seeds):
    return [pytest.param(at, marks=[pytest.mark.thorough] * (at >= count)) for at in range(seeds)]


@pytest.mark.parametrize("seed", _thorough_after(5, 60))
def test_a_random_loop_agrees_with_numpy(seed, monkeypatch):
    always_use_lanes(monkeypatch)
    others = list(other_processors().values())
    backend, case = "cpu" if seed % 3 else others[seed // 3 % len(others)], lane_program(seed)
    if fault(case, backend):
        small = shrink(case, backend)
        raise AssertionError(str(small)) from fault(small, backend)


def test_a_mapped_table_is_laid_out_for_lanes_and_keeps_two_rows():
    def warps(queries, y):
        return nf.vmap(warp, in_axes=(0, None))(queries, y)

    queries, y = rng.random((21, 10)), rng.random(12)
    fast = nf.jit(warps, strict=True)
    np.testing.assert_array_equal(fast(queries, y), [warp(x, y) for x in queries])
    text = loops_of(fast, queries, y)
    assert IN_LANES in text
    assert "floordiv" in text


def edits(words, lengths, target, is_fresh):
    old, new = np.zeros((2, len(target) + 1), np.int64)
    old, new, found = old.copy(), new.copy(), np.zeros(len(words), np.int64)
    for at, word in enumerate(words):
        for j in range(len(old) - (not is_fresh)):
            old[j] = j
        for i in range(lengths[at]):
            new[0] = i + 1
            for j in range(len(target)):
                new[j + 1] = min(old[j + 1] + 1, new[j] + 1, old[j] + (word[i] != target[j]))
            old, new = new, old
        found[at] = old[-1]
    return found


@pytest.mark.thorough
@pytest.mark.parametrize("is_fresh", [True, False])
def test_rows_that_are_reused_are_private_only_if_written_first(is_fresh):
    arguments = rng.integers(0, 3, (37, 9)), rng.integers(0, 10, 37), rng.integers(0, 3, 12)
    fast = check(lambda *args: edits(*args, is_fresh), *arguments, backends=["cpu"])
    assert (IN_LANES in loops_of(fast, *arguments)) == is_fresh


@pytest.mark.thorough
def test_a_failure_is_raised_though_a_later_iteration_never_ends():
    def roots(x):
        out = np.empty_like(x)
        for i in range(len(x)):
            r = x[i]
            while not abs(r - 1) < 1e-3:
                r = math.sqrt(r)
            out[i] = r
        return out

    x = rng.uniform(0.5, 9, 3000)
    fast, _ = in_lanes(roots, x)
    x[100], x[101:] = -1, np.nan
    agree(fast, roots, x)


def test_fast_math_makes_products_of_constant_powers():
    def powers(x):
        return x**12 - x**6 + x**-7 + x**2.5 + x**-3.5

    x = rng.uniform(0.5, 2, 5)
    fast = check(powers, x, backends=["reference"], fast_math=True)
    assert "<power>" not in fast.lower(x).as_text("optimized")


def test_an_array_that_an_outer_loop_reads_is_no_temporary_of_an_inner_one():
    def function(stack):
        results = np.empty_like(stack)
        for item, q in enumerate(stack):
            r = np.zeros(q.shape)
            for column in range(1, q.shape[1]):
                for first in range(3):
                    for row in range(1, len(q)):
                        r[row, column] = q[row].sum() % 7
                        r[first] = (q[row] + row) % 7
            results[item] = r
        return results

    check(function, np.arange(297.0).reshape(3, 9, 11), exact=True)
