"""What cannot repay a call of compiled code stays in Python, and numfuse then gets out of the way.

Overhead is measured in counts: of compiles, of numfuse's own frames, and of bytecodes.
"""

import io
import sys
import time
import traceback
import types

import numpy as np
import pytest
import scipy.integrate
from harness import agree

import numfuse as nf
from numfuse.dispatch.breaks import heat, payoff, regions
from numfuse.frontend.origins import is_internal_frame

pytestmark = pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
X = np.linspace(0.1, 1, 50)
GRID = np.ones((600, 600))
position = io.StringIO().tell  # Only Python can call it.


def internal_calls(function, *args):
    names = []

    def note(frame, event, _):
        if event == "call" and is_internal_frame(frame):
            names.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        function(*args)
    finally:
        sys.setprofile(None)
    return names


def _move(bodies):
    for body in bodies:
        body.x += body.v


def _bisect(values):
    low, high = 0, len(values)
    while low < high:
        middle = (low + high) // 2
        if values[middle] < 77.5:
            low = middle + 1
        else:
            high = middle
    return low


DEAR_ENTRIES = {
    "a search in a list": (_bisect, list(map(float, range(1500)))),
    "a long list": (lambda values: sum(values), [0.5] * 5000),
    "a copied view": (lambda grid: grid[3, 4] + 1, GRID.astype(">f8")[::2, ::3]),
    "many edits": (_move, [types.SimpleNamespace(x=0.0, v=1.0) for _ in range(30)]),
}


@pytest.mark.parametrize("name", DEAR_ENTRIES)
def test_a_function_whose_entry_costs_more_than_it_saves_runs_in_python_without_a_warning(
    name, recwarn
):
    function, argument = DEAR_ENTRIES[name]
    agree(fast := nf.jit(function), function, argument)
    assert fast.cache_info().compiles == 0 and not recwarn
    assert isinstance(fast._policy.refusal, payoff.TooSmall)


@pytest.mark.parametrize(
    ("function", "argument"),
    [
        (lambda x: x + 1, 1.0),
        (lambda grid: np.sqrt(grid * grid + 1) - grid, GRID.astype(">f8")[::2, ::3]),
        (lambda values: sum([np.sin(v) * v + np.cos(v) for v in values]), [0.5] * 5000),
    ],
)
def test_a_function_that_loses_little_or_repays_its_entry_is_compiled(function, argument):
    agree(fast := nf.jit(function), function, argument)
    assert fast.cache_info().compiles == 1


def _helper(total, step):
    return total + 2 * step


def _scalars(count):
    total = 0
    for _ in range(count):
        total = total * 3 + position()
        if total > 5:
            total = _helper(total, 1) % 7
        total += 1
    return total


def test_a_driver_without_array_work_gives_way_to_the_function_itself():
    fast = nf.jit(_scalars)
    for _ in range(4):
        agree(fast, _scalars, 100)
    assert fast._policy.drivers.driver(_scalars)[0] is _scalars


def test_a_driver_that_is_running_drops_its_idle_sites():
    def bytecodes(function, count):
        events = []

        def note(frame, event, _):
            if frame.f_code.co_name != "_scalars":
                return None
            frame.f_trace_opcodes = True
            events.append(event)
            return note

        sys.settrace(note)
        try:
            function(count)
        finally:
            sys.settrace(None)
        return events.count("opcode")

    plain = bytecodes(_scalars, 300) - bytecodes(_scalars, 200)
    driven = bytecodes(nf.jit(_scalars), 300) - bytecodes(nf.jit(_scalars), 200)
    assert plain < driven < 1.25 * plain


def test_a_function_that_keeps_falling_back_is_called_without_its_guards():
    def f(x, is_plain):
        return x * 2 if is_plain else 1 / x + position()

    fast = nf.jit(f)
    assert [fast(1.0, False) for _ in range(300)] == [1.0] * 300
    assert "__call__" not in internal_calls(fast, 1.0, False)
    with pytest.raises(ZeroDivisionError) as caught:
        fast(0.0, False)
    assert {frame.filename for frame in traceback.extract_tb(caught.tb)} == {__file__}
    assert fast(1.0, True) == 2 and fast.cache_info().compiles == 1


def test_a_callback_that_is_one_region_calls_it_directly(monkeypatch):
    def f(start, rate):
        def change(u, t):
            """Reaction and diffusion."""
            near = np.roll(u, 1) + np.roll(u, -1)
            return rate * (near - 2 * u) + u * (1 - u)

        return scipy.integrate.odeint(change, start, [0, 3]).round(4)

    monkeypatch.setattr(heat, "_HOT", 10_000)
    fast = nf.jit(f)
    for _ in range(2):
        agree(fast, f, X, 3.0)
    assert "enter" not in internal_calls(fast, X, 3.0)
    agree(fast, f, X, 2.0)


def _smooth(x, weight=0.5):
    for _ in range(20):
        x = weight * np.sin(x) + 1
    return x


def test_a_direct_driver_takes_any_arguments_and_new_defaults(monkeypatch):
    def f(items):
        return [(position(), _smooth(item)) for item in items]

    fast = nf.jit(f)
    agree(fast, f, [X] * 80)
    assert "enter" not in internal_calls(fast, [X])
    monkeypatch.setattr(_smooth, "__defaults__", (0.25,))
    agree(fast, f, [X, X[:5], X[:6], X[:7], X[:8], np.ma.array(X), X])


def _spread(x, levels):
    if not levels:
        return x.sum() + position()
    middle = np.sin(x) * 2 + 1
    return _spread(middle, levels - 1) + _spread(-middle, levels - 1)


class _Tree:
    def spread(self, x, levels):
        return self.spread(x + 1, levels - 1) if levels else x.sum() + position()


@pytest.mark.parametrize(("function", "lines"), [(_spread, [1, 2, 3]), (_Tree().spread, [])])
def test_a_statement_that_recurses_is_in_no_region(function, lines):
    agree(fast := nf.jit(function), function, X, 3)
    _, split = fast._policy.drivers.driver(function)
    covered = {one.lineno for site in split.regions.values() for one in site.statements}
    assert covered <= {function.__code__.co_firstlineno + line for line in lines}


def _native_sites(fast):
    splits = filter(None, fast._policy.drivers.functions.values())
    return [site.is_native for split in splits for site in split.regions.values()].count(True)


def test_a_clock_in_a_branch_is_not_taken_to_be_rare():
    def f(spins):
        for at in range(len(spins)):
            cost = spins[at] * (spins[at - 1] + spins[at - 2]) + spins[at - 3] * np.exp(spins[at])
            cost += np.sin(cost) * np.cos(cost) + np.tanh(cost)
            if cost < 0 or time.time() > np.exp(-cost):
                spins[at] = -spins[at]

    agree(fast := nf.jit(f), f, np.ones(500))
    assert fast.cache_info().compiles == 0 and _native_sites(fast) == 0


def test_a_guess_at_the_length_of_other_loops_does_not_excuse_a_host_call():
    def f(counts, weights):
        total = 0
        for _ in range(counts[0]):
            total += int(time.time() > weights[0])
        for row in range(counts[1]):
            for column in range(counts[2]):
                total += row ^ column
        return total

    agree(fast := nf.jit(f), f, np.array([50, 3, 3]), X / X.sum())
    assert fast.cache_info().compiles == 0 and _native_sites(fast) == 1


def test_a_small_region_is_not_compiled_for_each_length_of_a_list(monkeypatch):
    def f(x):
        for count in range(1, 9):
            parts = [x + position()] * count
            for part in parts:
                x = np.sin(part) * x + np.cos(part)
        return x

    captures, check = [], payoff.check
    monkeypatch.setattr(payoff, "check", lambda *given: captures.append(1) or check(*given))
    agree(nf.jit(f), f, X)
    assert len(captures) == 2


def test_a_small_region_is_not_compiled_for_each_value_of_its_loops_variable(monkeypatch):
    def f(x):
        for n in range(8):
            position()
            scales = [ord(letter) / 100 for letter in "a sentence of some length"[n : n + 3]]
            for _ in range(20):
                x = np.sin(x) * scales[0] + scales[2]
        return x

    compiled = []
    monkeypatch.setattr(regions.RegionSite, "note", lambda site, _: compiled.append(site))
    agree(fast := nf.jit(f), f, X)
    assert len(compiled) == 1 and _native_sites(fast) == 1
