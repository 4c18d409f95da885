"""Loops whose iterations depend on each other give the same bits once they are rearranged."""

import logging

import numpy as np
import pytest
from harness import agree, check

import numfuse as nf

rng = np.random.default_rng(0)
ALL_AXES = {"u": {0: "m", 1: "n"}}


def was_applied(caplog, name):
    return any(record.getMessage().startswith(f"{name} of") for record in caplog.records)


@pytest.fixture
def passes(caplog):
    caplog.set_level(logging.DEBUG, "numfuse.loops.passes.rewriting")
    return caplog


def gauss_seidel(u):
    for i in range(1, u.shape[0] - 1):
        for j in range(1, u.shape[1] - 1):
            u[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])


def backwards_with_corners(u):
    for i in range(u.shape[0] - 2, 0, -1):
        for j in range(u.shape[1] - 3, 1, -1):
            u[i, j] = (u[i, j + 1] + u[i + 1, j - 2] + u[i - 1, j + 1] + u[i + 1, j + 2]) / 4.5


def vector_then_scalar(u):
    for i in range(1, u.shape[0] - 1):
        u[i, 1:-1] += u[i - 1, 2:] + u[i + 1, :-2] + u[i, 2:]
        for j in range(1, u.shape[1] - 1):
            u[i, j] = (u[i, j] + u[i, j - 1]) / 5


def rolling_row(u):
    row = u[0].copy()
    for i in range(1, u.shape[0]):
        for j in range(1, u.shape[1] - 1):
            row[j] = (row[j - 1] + row[j + 1] + u[i, j]) / 3
    return row


def warping(u):
    for i in range(1, u.shape[0]):
        for j in range(1, u.shape[1]):
            if u[i, j] > 0.1:
                u[i, j] = u[i, j] + 0.5 * min(u[i, j - 1], u[i - 1, j], u[i - 1, j - 1])


def with_residuals(u):
    total = worst = np.float64(0)
    for i in range(1, u.shape[0] - 1):
        for j in range(1, u.shape[1] - 1):
            old = u[i, j]
            u[i, j] = (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]) / 4.5
            total += (u[i, j] - old) * (u[i, j] - old)
            worst = max(worst, abs(u[i, j] - old))
    return total, worst


@pytest.mark.parametrize(
    "function",
    [
        gauss_seidel,
        backwards_with_corners,
        vector_then_scalar,
        rolling_row,
        warping,
        with_residuals,
    ],
)
def test_rows_advance_as_a_wavefront(function, passes):
    check(function, rng.random((21, 19)), exact=True)
    assert was_applied(passes, "skewing")


def test_a_wavefront_serves_any_shape(passes):
    fast = nf.jit(gauss_seidel, strict=True, dynamic_axes=ALL_AXES)
    for shape in (30, 40), (10, 3), (3, 10), (11, 5), (2, 9), (9, 2), (0, 0):
        agree(fast, gauss_seidel, rng.random(shape), exact=True)
    assert was_applied(passes, "skewing")


def test_sweeps_whose_lengths_may_differ(passes):
    def sweep(u, n):
        for i in range(1, len(u) - 1):
            u[i, 1:-1] += u[i - 1, 2:] + u[i + 1, :-2]
            for j in range(1, n - 1):
                u[i, j] = (u[i, j] + u[i, j - 1]) / 4.5

    fast = nf.jit(sweep, strict=True)
    for n in 20, 13, 0, 21, 22:
        agree(fast, sweep, rng.random((20, 20)), n, exact=True)
    assert was_applied(passes, "skewing")


def needs_the_whole_sweep(u):
    for i in range(1, u.shape[0]):
        for j in range(1, u.shape[1] - 1):
            u[i, j] = (u[i, j - 1] + u[i - 1, j]) / 3
        for j in range(1, u.shape[1] - 1):
            u[i, j] = (u[i, j + 1] + u[i, j - 1]) / 3


def needs_the_end_of_the_row(u):
    for i in range(1, u.shape[0]):
        for j in range(1, u.shape[1]):
            u[i, j] = (u[i, j - 1] + u[i - 1, -1]) / 3


def reads_across_the_diagonal(u):
    for i in range(1, u.shape[0]):
        for j in range(1, u.shape[1]):
            u[i, j] = (u[i, j - 1] + u[j, i]) / 3


@pytest.mark.parametrize(
    "function", [needs_the_whole_sweep, needs_the_end_of_the_row, reads_across_the_diagonal]
)
def test_other_dependences_keep_their_order(function):
    check(function, rng.random((20, 20)), exact=True)


def test_a_loop_is_split_at_its_pivot(passes):
    def relax(d):
        for k in range(len(d)):
            for i in range(len(d)):
                for j in range(3, len(d) - 2):  # The pivot falls before, inside and after this.
                    if d[i, k] + d[k, j] < d[i, j]:
                        d[i, j] = d[i, k] + d[k, j]

    check(relax, rng.normal(size=(24, 24)), exact=True)  # With negative cycles, pivots change.
    assert was_applied(passes, "splitting")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_substitution_adds_its_newest_terms_last(dtype, passes):
    def solve(a, x):
        n = len(x)
        for i in range(n):
            for j in range(i):
                a[i, j] = (a[i, j] - a[i, :j] @ a[:j, j]) / a[j, j]
            for j in range(i, n):
                a[i, j] -= a[i, :i] @ a[:i, j]
        for i in range(n):
            x[i] -= a[i, :i] @ x[:i]
        for i in range(n - 1, -1, -1):
            x[i] = (x[i] - a[i, i + 1 :] @ x[i + 1 :]) / a[i, i]

    check(solve, (rng.random((37, 37)) + 9 * np.eye(37)).astype(dtype), rng.random(37, dtype))
    assert sum(r.getMessage().startswith("peeling of") for r in passes.records) == 3
    assert was_applied(passes, "parallelisation")


def knapsack(weights, table):
    for i in range(len(weights)):
        for c in range(table.shape[1]):
            if weights[i] <= c:
                table[i + 1, c] = max(table[i, c], table[i, c - weights[i]] + i)
            else:
                table[i + 1, c] = table[i, c]


def strictly_above_going_down(weights, table):
    for i in range(len(weights)):
        for c in range(table.shape[1] - 1, 1, -1):
            if c > weights[i]:
                table[0, c] += table[0, c - weights[i]]


def below(weights, table):
    for i in range(len(weights)):
        for c in range(table.shape[1]):
            if c < weights[i]:
                table[i, c] += table[i + 1, weights[i] - c]


def not_above_going_down(weights, table):
    for i in range(len(weights)):
        for c in range(table.shape[1] - 1, -1, -1):
            if c <= weights[i]:
                table[i, c] += table[i + 1, weights[i] - c]


def from_a_start_that_wraps(weights, table):
    for i in range(len(weights)):
        for c in range(weights[i], 9):
            table[i, c] += c


@pytest.mark.parametrize(
    "function",
    [knapsack, strictly_above_going_down, below, not_above_going_down, from_a_start_that_wraps],
)
def test_a_loop_is_cut_where_its_test_changes(function):
    fast, table = nf.jit(function, strict=True), rng.integers(0, 99, (6, 20))
    for weights in [3, 0, 19, 7, 1], [5, 20, 21, 2, 4], [2, 8, -3, 0, 0], [1, 2**62, 1, -40, 1]:
        agree(fast, function, np.array(weights), table, exact=True)
    assert fast.lower(np.array(weights), table).as_text("optimized").count("loop(") >= 3


def test_an_accumulated_element_is_carried(passes):
    def products(starts, columns, y, rows):
        for row in rows:
            for k in range(starts[row], starts[row + 1]):
                y[row] += 0.5 * y[columns[k]]  # This may be the same element.
                if y[row] > 1:
                    y[row] -= y[columns[k] - 1]

    fast, starts, y = nf.jit(products, strict=True), np.array([0, 3, 3, 7, 9]), rng.random(3)
    for columns in [0, 1, 2, 2, 0, 2, 1, 0, 0], [0, 1, 2, 2, 0, 9, 1, 0, 0]:
        for rows in [0, 1, 2], [2, 0, 3]:
            agree(fast, products, starts, np.array(columns), y, np.array(rows), exact=True)
    assert was_applied(passes, "promotion")
