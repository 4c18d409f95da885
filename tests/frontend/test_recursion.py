"""Recursion that ends on data, as real calls on an explicit stack."""

import sys

import pytest
from frontend import recursive_programs as programs
from frontend.recursive_programs import PROGRAMS
from harness import check

import numfuse as nf
from numfuse.frontend import budget
from numfuse.frontend.control import regions

QUICK = ("flood_fill", "union_find", "merge_sort_of_copies", "tree_walk", "failing", "too_deep")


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
    check(function, *PROGRAMS[function])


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
