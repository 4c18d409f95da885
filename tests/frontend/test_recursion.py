"""Recursion that ends on data, as real calls on an explicit stack."""

import os
import signal
import sys
import threading
import time

import numpy as np
import pytest
from frontend import recursive_programs as programs
from frontend.recursive_programs import PROGRAMS
from harness import agree, check

import numfuse as nf
from numfuse.frontend import budget
from numfuse.frontend.control import regions

QUICK = ("flood_fill", "union_find", "merge_sort_of_copies", "tree_walk", "failing", "too_deep")
ON_CPU = (*QUICK, "quicksort_of_views", "quicksort_by_masks", "merge_sort", "queens", "sudoku")


@pytest.fixture
def impatient(monkeypatch):
    """Small inputs would otherwise be inlined."""
    monkeypatch.setattr(budget, "_RECURSION_SIZE", 0)
    monkeypatch.setattr(budget, "_WHOLE_RECURSION_SIZE", 0)
    monkeypatch.setattr(budget, "_SHORT_RECURSION", 2)
    monkeypatch.setattr(regions, "_DEEPEST_RECURSION", 2)
    monkeypatch.setattr(regions, "is_steady", lambda condition: False)


def _marked(function):
    marks = () if function.__name__ in QUICK else pytest.mark.thorough
    return pytest.param(function, marks=marks, id=function.__name__)


@pytest.mark.parametrize("function", [_marked(function) for function in PROGRAMS])
def test_it_runs_as_in_python(function, impatient):
    backends = ["cpu"] if function.__name__ in ON_CPU else ["reference"]
    check(function, *PROGRAMS[function], backends=backends)


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
@pytest.mark.parametrize("function", programs.REFUSED)
def test_what_cannot_be_exact_runs_in_python(function):
    agree(nf.jit(function, backend="reference"), function, np.arange(6.0), programs.D)


LEFT, RIGHT = np.array([1, 3, -1, -1, -1]), np.array([2, 4, -1, -1, -1])


def _below(values, node=0):
    if node < 0 or values[node] > 5:
        return np.ones(2)
    total = np.zeros(2)
    for side in range(2):
        total = total + np.tanh(values[node] * _below(values, (LEFT if side else RIGHT)[node]))
    return total * values[:2]


def _loss(values):
    return _below(values).sum()


def test_it_is_differentiated_and_batched():
    batch = np.linspace(0.5, 1.5, 10).reshape(2, 5)
    slopes = nf.jit(nf.vmap(nf.grad(_loss)), strict=True, backend="reference")(batch)
    for x, slope in zip(batch, slopes, strict=True):
        expected = [(_loss(x + step) - _loss(x - step)) / 2e-6 for step in 1e-6 * np.eye(5)]
        assert np.allclose(slope, expected)


@pytest.mark.thorough
def test_it_runs_on_xla():
    check(_loss, np.linspace(0.5, 1.5, 5), backends=["xla"])


@pytest.mark.thorough
def test_ctrl_c_leaves_arrays_and_objects_in_step():
    def spin(counter, a, depth):
        counter.k += 1
        a[0] += 1
        for _ in range(a[1] if depth else 0):
            spin(counter, a, depth - 1)

    fast, counter, a = nf.jit(spin, strict=True), programs.Node(0), np.array([0, 2])
    for depth in range(5):
        fast(counter, a, depth)

    def interrupt(before=a[0]):
        while a[0] == before:
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        fast(counter, a, 60)
    assert counter.k == a[0] > 57


def test_a_scalar_recursion_serves_every_depth():
    fast = nf.jit(programs.fibonacci, strict=True, backend="reference")
    assert [fast(n) for n in (1, 6, 9)] == [1, 8, 34]
    assert "loop" in fast.lower(9).as_text("graph")


def test_a_higher_limit_lets_it_go_deeper():
    fast, limit = nf.jit(programs.down, strict=True), sys.getrecursionlimit()
    for _ in range(5):
        assert fast(limit - 1) == limit - 1
    with pytest.raises(RecursionError):
        fast(limit)
    sys.setrecursionlimit(10**9)
    try:
        assert fast(10**6) == 10**6
    finally:
        sys.setrecursionlimit(limit)
