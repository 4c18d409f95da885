"""The work of compiling does not grow with the data, but for a search's one step for each bit."""

import re

import numpy as np
import pytest
from harness import check
from numpy_table import INDEXES, INPUTS, MASKS, read_rows

import numfuse as nf
from numfuse.backends.codegen.emission import Main, lower_for
from numfuse.backends.codegen.llvm.evaluator import CodeOptions
from numfuse.backends.codegen.llvm.target import LEVELS, host
from numfuse.backends.cpu.backend import CPU
from numfuse.loops.ir import expressions


def emitted(function, *args):
    """The LLVM text, before LLVM has seen it."""
    graph = nf.jit(function, strict=True).lower(*args)._stages.optimised
    return Main(graph, lower_for(graph, host(), 2), CodeOptions(host(), False)).emit().text


def lines(function, *args):
    return emitted(function, *args).count("\n")


@pytest.mark.parametrize(
    "function",
    [lambda x, a: np.interp(x, a, a), lambda x, a: np.isin(x, a), lambda x, a: np.digitize(x, a)],
)
def test_the_steps_of_a_search_are_analysed_once_each(function, monkeypatch):
    calls, ordered = [], expressions.ordered
    monkeypatch.setattr(expressions, "ordered", lambda roots: calls.append(1) or ordered(roots))

    def work(size):
        calls.clear()
        return lines(function, np.zeros(1000), np.zeros(size)), len(calls)

    for small, large in zip(work(2**7), work(2**14), strict=True):
        assert large <= 3 * small


def built_inside(size):
    listed, members = [0.5 * k for k in range(size)], set(range(0, 2 * size, 2))
    table = np.array(listed)
    return [
        lambda x: np.cumsum(np.arange(size)) * x[0] + np.linspace(0, 1, size),
        lambda x: np.eye(size) @ table * x[0],
        lambda x: np.polyval(listed, x) + np.polynomial.polynomial.polyval(x, table),
        lambda x: np.array([item * x[0] for item in listed]),
        lambda x: np.convolve(np.pad(x, size), table),
        lambda x: (x[0] in listed, int(x[1]) in members),
    ]


@pytest.mark.parametrize("case", range(6))
def test_closures_and_arrays_that_are_built_inside(case):
    small, large = (lines(built_inside(size)[case], np.ones(8)) for size in (1100, 3148))
    assert large <= 1.3 * small + 100


@pytest.mark.parametrize("kind", [set, frozenset, dict.fromkeys])
def test_a_large_set_is_searched_by_a_loop(kind):
    whole, halves = kind(range(0, 400, 2)), kind(k / 2 for k in range(200))

    def members(x):
        return [(item in whole, item not in halves) for item in (x[0], x[1], x[2], int(x[0]))]

    check(members, np.array([398.0, 99.5, np.nan]), backends=["reference"])
    check(members, np.array([3.0, -0.0, 2**53]), backends=["reference"])


def test_a_routine_is_emitted_once_for_all_run_time_sizes():
    def sieve(x):
        for limit in (1, 2, 3, 4):
            x = x[x > limit]
        return x

    assert len(re.findall(r'define internal i64 @"nonzero', emitted(sieve, np.zeros(500)))) == 2
    check(sieve, np.linspace(0, 5, 500))


def test_long_straight_code_is_cut_into_blocks():
    def scaled(items, x):
        return np.array(items) * x

    items, x = [0.5 * k for k in range(300)], np.arange(300.0)
    assert "callbr" in emitted(scaled, items, x)
    check(scaled, items, x, backends=["cpu"], exact=True)
    assert nf.jit(scaled, backend=CPU(LEVELS["neon"])).lower(items, x).as_text("asm")


@pytest.mark.parametrize("dtype", ["float64", "int32"])
@pytest.mark.parametrize("columns", [2, 3, 4])
def test_the_last_rows_of_a_narrow_table_are_read_in_masked_runs(columns, dtype):
    def mixed(a):
        return a[:, 0] * a[:, -1] + a[:, 1]

    fast = nf.jit(mixed, strict=True, dynamic_axes={"a": {0: "rows"}})
    for rows in range(36):
        a = np.arange(rows * columns, dtype=dtype).reshape(rows, columns)
        assert np.array_equal(fast(a), mixed(a))


@pytest.mark.thorough
def test_every_row_of_the_table():
    def size_of(row, extra):
        sizes = {"rows": 148 + extra, "columns": 150 + extra}
        dtypes = dict.fromkeys(INDEXES, int) | dict.fromkeys(MASKS, bool)
        shapes = {name: [sizes.get(size, size) for size in INPUTS[name]] for name in row.names}
        args = [np.zeros(shape, dtypes.get(name, float))[()] for name, shape in shapes.items()]
        return lines(row.function, *args)

    rows, grown, skipped = list(read_rows()), [], 0
    for row in rows:
        try:
            small = size_of(row, 2048)  # Its matrices already get the code for large memory.
        except Exception:
            skipped += 1
            continue  # It has a meaning only for other sizes or dtypes.
        if size_of(row, 8192) > 1.5 * small + 500:  # Long vectors also get code for threads.
            grown.append(row.text)
    assert not grown and skipped < len(rows) // 4
