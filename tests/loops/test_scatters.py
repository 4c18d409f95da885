"""Scatters in strips, with their order kept unless it is free."""

import numpy as np
import pytest
from harness import agree, check

import numfuse as nf

rng = np.random.default_rng(0)
thorough = pytest.mark.thorough
CPU = ["cpu"]


def loops(fast, *args):
    return fast.lower(*args).as_text("loops")


def deposit(x, y, mass):
    grid = np.zeros((9, 9))
    i, j = np.floor(x).astype(int), np.floor(y).astype(int)
    u, v = x - i, y - j
    np.add.at(grid, (i, j), mass * (1 - u) * (1 - v))
    np.add.at(grid, (i + 1, j), mass * u * (1 - v))
    np.subtract.at(grid, (i, j - 1), mass * v)
    return grid


@pytest.mark.parametrize("fast_math", [False, True])
def test_a_deposit_stores_no_index(fast_math):
    x, y, mass = rng.uniform(-8, 8, (3, 20_003))
    fast = check(deposit, x, y, mass, backends=CPU, exact=not fast_math, fast_math=fast_math)
    text = loops(fast, x, y, mass)
    assert "int64[20003]" not in text
    assert ("reducing" in text) == ("private" in text) == fast_math
    for stray, message in ((8.5, "index 9 is"), (-9.5, "index -10 is"), (np.nan, "out of bounds")):
        x[-2] = stray
        with pytest.raises(IndexError, match=message):
            fast(x, y, mass)


def several(keys, values, rows, total):
    count, peak, last = np.zeros(7, np.int32), np.full(7, -np.inf), np.zeros(7)
    sums = np.zeros((7, rows.shape[1]), rows.dtype)
    np.add.at(count, keys % 7, 1)
    np.maximum.at(peak, keys % 7, values * 2)
    last[keys % 7] = values - 1
    np.add.at(total, keys % 7, values * values)
    np.add.at(total, keys % 5, peak[keys % 7])
    np.add.at(sums, keys % 7, rows)
    pairs = np.bincount((keys[:, None] + rows).ravel(), (values[:, None] * rows).ravel(), 3)
    return count, peak, last, sums, pairs, np.histogram(values[:, None] * rows, 9, (-3, 3))[0]


def several_arguments(n):
    return rng.integers(0, 50, n), rng.normal(size=n), rng.integers(0, 9, (n, 5)), np.ones(14)[::2]


def test_scatters_of_several_kinds():
    check(several, *several_arguments(17_001), backends=CPU, exact=True)


@thorough
@pytest.mark.parametrize("fast_math", [False, True])
def test_scatters_of_run_time_length(fast_math):
    axes = {name: {0: "n"} for name in ("keys", "values", "rows")}
    fast = nf.jit(several, strict=True, dynamic_axes=axes, fast_math=fast_math)
    for n in (1, 127, 128, 129, 5000, 60_001):
        agree(fast, several, *several_arguments(n), exact=not fast_math)


def spread(position, charge, density, hits):
    for k in range(len(position)):
        cell = int(position[k])
        for side in range(2):
            density[cell + side] += charge[k] * abs(cell + 1 - side - position[k])
        if 0 <= cell < 4:
            hits[cell * 2] += 1
        else:
            hits[1] ^= cell


@pytest.mark.parametrize("is_dynamic", [False, pytest.param(True, marks=thorough)])
def test_a_loop_that_scatters_stops_where_python_would(is_dynamic):
    position, charge = rng.uniform(-9, 9, (2, 1000))
    args = position, charge, np.ones(10), np.zeros(7, int)
    axes = {"position": {0: "n"}, "charge": {0: "n"}} if is_dynamic else None
    fast = check(spread, *args, backends=CPU, exact=True, dynamic_axes=axes)
    assert "reduce_bitwise_and" in loops(fast, *args)
    for stray in (9.5, -11, np.nan, np.inf):
        position[700] = stray
        agree(fast, spread, *args, exact=True)


def test_a_loop_that_counts_has_private_copies():
    def counts(x, weights):
        table, sums = np.zeros((8, 8), int), np.zeros(8)
        for k in range(len(x)):
            table[int(x[k]), int(weights[k])] += 1
            sums[int(x[k])] += weights[k]
        return table, sums

    x, weights = rng.uniform(-8, 8, (2, 40_001))
    fast = check(counts, x, weights, backends=CPU, fast_math=True)
    assert "reducing" in loops(fast, x, weights)
    x[30_000], weights[100] = np.nan, 8
    agree(fast, counts, x, weights)


def test_a_loop_that_reads_what_it_updates_stays():
    def chained(keys, a):
        for k in range(len(keys)):
            old = a[keys[k]]
            a[keys[k] // 2] += 1
            a[keys[k]] = old + 0.5

    check(chained, rng.integers(0, 4, 600), np.zeros(4), backends=CPU, exact=True)


def test_gathers_from_small_tables():
    def picked(at, tables):
        return [table[at % len(table)] + at.astype(table.dtype) for table in tables]

    kinds = (1, "d"), (17, "q"), (112, "d"), (5, "f"), (97, "I"), (224, "f")
    tables = [rng.integers(0, 1000, size).astype(dtype) for size, dtype in kinds]
    check(picked, rng.integers(0, 9999, 1013), tables, backends=CPU, exact=True)
    check(lambda at, table: table[at], np.arange(-97, 97, dtype="i"), tables[4], backends=CPU)
