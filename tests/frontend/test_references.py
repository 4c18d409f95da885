"""Lists and objects that are held by reference: see `frontend/heap/`."""

import copy

import numpy as np
import pytest
from frontend.linked_programs import FLOATS, PROGRAMS, horner, transformed

import numfuse as nf

QUICK = ("stack", "union_find", "grouped", "breadth_first", "fails_midway", "tokens_added")


def spelled(item, seen):
    """Its types and values, and which of its parts are one object."""
    if isinstance(item, np.ndarray):
        return item.dtype, item.tolist()
    if isinstance(item, int | float | np.generic | type | None):
        return type(item), item
    if isinstance(item, tuple):
        return [spelled(part, seen) for part in item]
    if id(item) in seen:
        return seen[id(item)]
    seen[id(item)] = len(seen)
    if isinstance(item, dict):
        return type(item), [(key, spelled(value, seen)) for key, value in item.items()]
    if hasattr(item, "__iter__"):
        return type(item), [spelled(part, seen) for part in item]
    names = getattr(item, "__slots__", None) or vars(item)
    return type(item), [(name, spelled(getattr(item, name), seen)) for name in names]


def outcome(function, args):
    args = copy.deepcopy(args)
    try:
        result = function(*args)
    except (AttributeError, IndexError) as error:
        result = type(error)
    return spelled((result, args), {})


@pytest.mark.parametrize("name", QUICK)
def test_a_program_in_the_interpreter(name):
    function, args = PROGRAMS[name]
    fast = nf.jit(function, strict=True, backend="reference")
    assert outcome(fast, args) == outcome(function, args)


@pytest.mark.thorough
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_from_its_first_call_to_native_dispatch(name):
    function, args = PROGRAMS[name]
    fast, want = nf.jit(function, strict=True), outcome(function, args)
    assert all(outcome(fast, args) == want for _ in range(6))


def add_edges(rows, edges):
    for a, b in edges:
        rows[a].append(int(b))


def test_other_lengths_are_no_new_compile_and_shared_rows_are_noticed():
    fast, edges = nf.jit(add_edges, strict=True), np.array([[0, 1], [2, 5], [0, 7]])
    for count in range(20, 26):
        args = [list(range(at % 3)) for at in range(count)], edges
        assert outcome(fast, args) == outcome(add_edges, args)
    assert fast.cache_info().compiles == 1
    with pytest.raises(nf.CaptureError):
        fast([[1]] * 70, edges)


@pytest.mark.thorough
def test_transforms_see_through_links():
    slopes, batch = nf.jit(transformed, strict=True)(FLOATS)
    steps = 1e-6 * np.eye(len(FLOATS))
    differences = [(horner(FLOATS + step) - horner(FLOATS - step)) / 2e-6 for step in steps]
    np.testing.assert_allclose(slopes, differences, 1e-6)
    np.testing.assert_allclose(batch, [horner(FLOATS), horner(FLOATS / 2)])
