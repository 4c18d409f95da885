"""Compiling is never a long wait, and a loop never waits for ever."""

import ast
import io
import itertools
import math
import sys
import threading
import time
import types
import warnings

import numpy as np
import pytest
from harness import agree

import numfuse as nf
from numfuse.api import stages
from numfuse.dispatch import progress
from numfuse.dispatch.breaks import payoff
from numfuse.frontend import decisions
from numfuse.frontend.boundary.outputs import Outputs
from numfuse.frontend.budget import TooLong
from numfuse.frontend.rewrite.parsing import parse
from numfuse.ir.types import GraphError

pytestmark = pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
X = np.linspace(0, 1, 4)
PAIRS = [(X + at, X / 99) for at in range(300)]


def over_a_list(pairs):
    total = 0.0
    for p, q in pairs:
        total += np.tanh(p * q).sum()
    return total


def nested(x):
    for a in "abcdefgh":
        for b in "abcdefgh":
            for c in "abcdefgh":
                x = np.sin(x) + len({a, b, c})
    return x


def recursive(x, depth=7):
    if depth == 0:
        return np.sin(x) * np.cos(x) + np.tanh(x)
    try:  # This rules out real calls.
        return recursive(x + 1, depth - 1) - recursive(x / 2, depth - 1)
    except KeyError:
        return x


@pytest.mark.parametrize(
    ("function", "argument"), [(over_a_list, PAIRS), (nested, X), (recursive, X)]
)
def test_long_unrolling_is_left_to_python(function, argument):
    fast = nf.jit(function, backend="reference")
    agree(fast, function, argument)
    assert isinstance(fast._policy.refusal, TooLong)


def test_captures_that_come_to_nothing_share_one_budget():
    def late(x):
        for name in "abcdefghijklmnopqrstuvwxyz" * 2:
            x = np.sin(x) * ord(name) + np.cos(x) / 2 - np.tanh(x) * np.exp(-x * x) + abs(x) % 3
        return x.shape, io.BytesIO().tell()

    fast = nf.jit(late, backend="reference")
    whole = fast._policy.budget.for_capture()
    agree(fast, late, X)
    assert fast._policy.budget.for_capture() < whole
    assert fast._policy.drivers.split(late).budget is fast._policy.budget


def test_short_unrolling_is_compiled():
    fast = nf.jit(over_a_list, backend="reference")
    agree(fast, over_a_list, PAIRS[:20])
    assert fast.cache_info().compiles == 1


def test_recompiling_stops_until_a_signature_is_hot():
    fast = nf.jit(lambda x: x.sum(), backend="reference")
    with warnings.catch_warnings(record=True, action="always") as issued:
        assert [fast(np.full([1] * rank, rank)) for rank in range(1, 30)] == list(range(1, 30))
    assert [one.category for one in issued] == [nf.RecompileWarning]
    assert fast.cache_info().compiles == 8
    assert {fast(np.ones(500)) for _ in range(5000)} == {500}
    assert fast.cache_info().compiles == 9 and fast.cache_info().hits


def waits_in_its_test(job, x):
    job.started.set()
    while not job.stop:
        x = np.sin(x)
    return x.shape


def waits_in_its_body(job, x):
    job.started.set()
    for _ in range(10**12):
        x = np.sin(x)
        if job.flags[0]:
            break
    return x.shape


@pytest.mark.parametrize("function", [waits_in_its_test, waits_in_its_body])
def test_a_loop_sees_a_flag_that_a_thread_sets(function):
    job = types.SimpleNamespace(stop=False, flags=np.zeros(1), started=threading.Event())
    fast, results = nf.jit(function), []
    thread = threading.Thread(target=lambda: results.append(fast(job, X)), daemon=True)
    thread.start()
    job.started.wait()
    thread.join(0.5)  # It is in its loop by now, or soon.
    job.stop, job.flags[0] = True, 1
    thread.join(120)
    assert results == [X.shape]


def test_a_setting_in_a_brief_loop_and_a_flag_that_the_loop_sets_stay_native():
    def solve(job, x, rng):
        for _ in range(10):
            if job.dry_run:
                break
            x = np.sin(x) + rng.random()
        while not job.done:
            x = x / 2
            job.done = bool(x.sum() < 1e-3)
        return x

    fast = nf.jit(solve, backend="reference")
    agree(
        fast, solve, types.SimpleNamespace(dry_run=False, done=False), X, np.random.default_rng(0)
    )
    assert fast.cache_info().compiles == 1 and fast._policy.refusal is None


class Stream(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty, self.flushed = lambda: is_terminal, threading.Event()
        self.flush = self.flushed.set


@pytest.mark.parametrize(("is_terminal", "patience"), [(True, 0), (True, 600), (False, 0)])
def test_a_long_compile_on_a_terminal_says_what_it_is(monkeypatch, is_terminal, patience):
    stream, compiled = Stream(is_terminal), stages.Specialisation._compiled
    is_said = is_terminal and not patience

    def slowly(self):
        stream.flushed.wait(60 * is_said)
        return compiled(self)

    monkeypatch.setattr(stages.Specialisation, "_compiled", slowly)
    monkeypatch.setattr(progress, "PATIENCE", patience)
    monkeypatch.setattr(sys, "stderr", stream)
    nf.jit(over_a_list, backend="reference")(PAIRS[:1])
    line = over_a_list.__code__.co_firstlineno
    said = f"numfuse: still compiling `over_a_list` (test_patience.py, line {line})...\n"
    assert stream.getvalue() == said * is_said


def test_a_loop_over_enumerate_is_foreseen_after_two_iterations():
    def numbered(pairs):
        total = 0.0
        for at, (p, q) in enumerate(pairs):
            total += np.tanh(p * q).sum() * at
        return total

    fast = nf.jit(numbered, backend="reference")
    agree(fast, numbered, PAIRS)
    assert isinstance(fast._policy.refusal, TooLong) and not fast._policy.budget.wasted


def test_a_long_loop_that_ends_early_while_capturing_is_not_too_long():
    def first_few(pairs):
        total = 0.0
        for (p, q), name in zip(pairs, "abcde" * 60, strict=False):
            if name == "e":
                break
            total += np.tanh(p * q).sum()
        return total

    fast = nf.jit(first_few, backend="reference")
    agree(fast, first_few, PAIRS)
    assert not isinstance(fast._policy.refusal, TooLong)


def test_a_region_of_hundreds_of_arrays_is_not_worth_compiling():
    def stacked(rows):
        io.BytesIO().tell()
        return {name: np.asarray(one) for name, one in rows.items()}

    fast = nf.jit(stacked, backend="reference")
    agree(fast, stacked, {"p": [p for p, _ in PAIRS]})
    assert not any(site.is_native for site in fast._policy.drivers.split(stacked).regions.values())


@pytest.mark.parametrize("start", [[1, 2, 3], [0]])
def test_a_list_that_is_read_as_an_array_and_extended_compiles_once(start):
    def generate(tokens, table):
        for _ in range(5):
            tokens.append(int(np.sin(table[tokens]).sum(axis=0).argmax()))
        return tokens[-1], tokens[0], np.mean(tokens)

    fast, table = nf.jit(generate), np.random.default_rng(0).normal(size=(8, 8))
    got, want = list(start), list(start)
    for _ in range(6):
        assert repr((fast(got, table), got)) == repr((generate(want, table), want))
    assert fast.cache_info().compiles == 1 and fast._policy.refusal is None


@pytest.mark.parametrize("start", [[], [2, 3], [1.5], [1, 0.5], [True], [2**70]])
@pytest.mark.parametrize("use", [np.array, math.prod, lambda t: (np.size(t), t[-1], t[3])])
def test_a_growing_list_keeps_the_types_of_its_numbers(start, use):
    def extend(items, x):
        for at in range(4):
            items.append(int(x[at]))
        return use(items)

    fast, got, want = nf.jit(extend, backend="reference"), list(start), list(start)
    for _ in range(2):
        assert repr((fast(got, X + 2), got)) == repr((extend(want, X + 2), want))


def test_verifying_raises_a_fault_in_capture(monkeypatch):
    def broken(*args):
        raise GraphError("broken")

    monkeypatch.setattr(Outputs, "finish", broken)
    monkeypatch.setenv("NUMFUSE_VERIFY", "1")
    with pytest.raises(GraphError):
        nf.jit(lambda x: x + 1)(X)
    monkeypatch.setenv("NUMFUSE_VERIFY", "0")
    agree(nf.jit(lambda x: x + 1), lambda x: x + 1, X)


def test_a_parse_that_a_thread_switch_spoils_is_repeated(monkeypatch):
    real, turns = ast.parse, itertools.cycle([True, False])

    def spoiled(*args):
        if next(turns):
            raise SystemError("AST constructor recursion depth mismatch")
        return real(*args)

    with monkeypatch.context() as patch:
        patch.setattr(ast, "parse", spoiled)
        tree = parse("x = 1")
    assert ast.unparse(tree) == "x = 1"


class Link:
    def __init__(self, before):
        self.before = before


def test_capture_that_emits_nothing_uses_the_budget_too():
    def chain(x):
        seen, last = set(), None
        for _ in [None] * 500:
            if (last := Link(last)) not in seen:
                seen.add(last)
        return x * len(seen)

    fast = nf.jit(chain, backend="reference")
    fast._policy.budget.steps = 20_000
    agree(fast, chain, X)
    assert isinstance(fast._policy.refusal, TooLong) and fast._policy.budget.steps < 20_000


def test_a_host_call_that_a_large_capture_could_not_repay_ends_the_next_at_once(monkeypatch):
    def walk(x):
        for _ in range(1000):
            x = x + (time.time() > 0)
        return x

    checked, check = [], payoff.check
    monkeypatch.setattr(decisions, "_SMALL_CAPTURE", 0)
    monkeypatch.setattr(payoff, "check", lambda *a, **k: checked.append(1) or check(*a, **k))
    agree(nf.jit(walk, backend="reference"), walk, X)
    assert len(checked) == 1
