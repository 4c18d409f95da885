"""Invariant work that a loop may never reach is done when it is first needed, and only then."""

import numpy as np
import pytest

import numfuse as nf
from numfuse.ops.reductions import Accumulate

BACKENDS = ("reference", "cpu")
DATA = np.linspace(1, 2, 80)
SIGNS = {"never": np.ones(9), "late": np.linspace(3, -1, 9), "always": -np.ones(9)}


def costly(a):
    return np.cumsum(a[:, None] * a, 0)


def in_a_branch(x, a):
    total = 0.0
    for i in range(len(x)):
        if x[i] < 0:
            total += costly(a)[i, 3]
        total += x[i]
    return total


def in_a_nest(x, a):
    out = np.zeros(len(x))
    for i in range(len(x)):
        for j in range(i):
            if x[i] < 0:
                table = costly(a)
                out[i] += table[i, j]
                if j > 2:
                    out[j] += np.exp(-table).sum(1)[i]
    return out


def under_a_fixed_condition(x, a):
    out = x.copy()
    for i in range(len(x)):
        if x[-1] < 0:
            out[i] += costly(a)[i, i]
    return out


def in_a_loop_of_no_trips(x, a):
    total = 0.0
    for i in range((x < 0).sum()):
        total += costly(a)[i].max()
    return total


def in_an_inner_loop_of_no_trips(x, a):
    total, trips = 0.0, (x < 0).sum()
    for i in range(len(x)):
        for j in range(trips):
            total += costly(a)[i, j]
    return total


def in_a_while_loop(x, a):
    total = x[-1]
    while total < 0:
        total += costly(a).min() / 4
    return total


def after_a_continue(x, a):
    total = 0.0
    for i in range(len(x)):
        if x[i] >= 0:
            continue
        row = costly(a)[i].copy()
        row[i] = x[i]
        total += row.sum()
    return total


def changed_by_each_trip(x, a):
    total = 0.0
    for i in range(len(x)):
        if x[i] < 0:
            table = costly(a)
            table[i] = 0
            total += table.sum()
    return total


PROGRAMS = [
    *(in_a_branch, in_a_nest, under_a_fixed_condition, in_a_loop_of_no_trips),
    *(in_an_inner_loop_of_no_trips, in_a_while_loop, after_a_continue, changed_by_each_trip),
]


@pytest.mark.parametrize("function", PROGRAMS)
@pytest.mark.parametrize("axes", [None, {"a": {0: "n"}}], ids=["static", "dynamic"])
def test_work_is_done_once_if_it_is_reached(function, axes, monkeypatch):
    runs, reference = [], Accumulate.reference
    monkeypatch.setattr(Accumulate, "reference", lambda *args: runs.append(1) or reference(*args))
    backends = [nf.jit(function, strict=True, dynamic_axes=axes, backend=name) for name in BACKENDS]
    for name, x in SIGNS.items():
        runs.clear()
        for fast in backends:
            np.testing.assert_allclose(fast(x, DATA), function(x, DATA), rtol=1e-12)
        assert len(runs) == (name != "never")
