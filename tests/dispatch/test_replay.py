"""A call that compiled code refuses midway ends as it does in Python."""

import contextlib
import functools
import io
import random
import threading
import types
import warnings

import numpy as np
import pytest
from harness import agree

import numfuse as nf
from numfuse.api import stages

pytestmark = pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
WARM = 6  # Calls, after which a guard program serves the next.


def factorial(n):
    product = 1
    for i in range(2, n + 1):
        product *= i
    return product


def counted(state, n):
    state.calls += 1
    state.log.append(n)
    return factorial(n)


def written(x, n):
    x += 1
    return factorial(n)


def walk(path, rng, k):
    for i in range(len(path)):
        path[i] += rng.integers(4)
    return 2**k


def caught(x):
    try:
        return int(x[0])
    except OverflowError:
        return -1


def many_checks(x, at):
    x[0] += 1
    try:
        return sum([x[at + step] for step in (*range(26),)])
    except IndexError:
        return x[0]


def test_an_int_outgrows_64_bits_with_one_warning_at_its_line():
    fast = nf.jit(factorial)
    with pytest.warns(nf.HostCallWarning, match="outgrows 64 bits") as issued:
        assert [fast(n) for n in (5, 30, 6, 40)] == [factorial(n) for n in (5, 30, 6, 40)]
    assert [one.lineno for one in issued] == [factorial.__code__.co_firstlineno + 3]
    with pytest.raises(OverflowError):
        nf.jit(factorial, strict=True)(30)


def test_a_warm_call_is_replayed_and_the_next_is_native_again():
    fast = nf.jit(counted)
    for n in [5] * WARM + [25, 5]:
        agree(fast, counted, types.SimpleNamespace(calls=0, log=[]), n)
    hits = fast._hits.value
    agree(fast, counted, types.SimpleNamespace(calls=0, log=[]), 5)
    assert fast._hits.value == hits + 1


def test_a_call_that_is_always_refused_stops_being_tried(monkeypatch):
    fast, tries = nf.jit(factorial), []
    withdraw = fast._withdraw
    monkeypatch.setattr(fast, "_withdraw", lambda *given: tries.append(withdraw(*given)))
    assert {fast(25) for _ in range(200)} == {factorial(25)}
    assert len(tries) < 25


def test_code_that_does_not_make_up_for_its_replays_is_given_up():
    fast, sizes = nf.jit(factorial), [5, 6, 7, 25] * 50
    assert list(map(fast, sizes)) == list(map(factorial, sizes))
    before = fast.cache_info()
    assert fast(5) == 120 and fast.cache_info() == before


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("step", [1, 2])
def test_written_arrays_are_put_back(backend, step):
    agree(nf.jit(written, backend=backend), written, np.arange(8.0)[::step], 25)


def test_arrays_and_generators_are_put_back_in_a_warm_call():
    fast = nf.jit(walk)
    for k in [3, 4, 5] + [3] * WARM + [-1, 70]:
        agree(fast, walk, np.ones(50), np.random.default_rng(1), k)


def test_the_global_streams_are_put_back():
    def noisy(x, n):
        for _ in range(n):
            x = np.tanh(x) * np.cos(x)
        return x.sum() + np.random.rand() + random.random(), factorial(n)

    def seeded(function):
        np.random.seed(0), random.seed(0)
        return function(np.zeros(100), 60), np.random.rand(), random.random()

    fast = nf.jit(noisy)
    assert seeded(fast) == seeded(noisy)
    assert fast.cache_info().compiles == 1


def test_a_replay_keeps_what_another_thread_has_written():
    def fill(x, k):
        x[0] += 1
        return 2**k

    def other():
        running.wait()
        x[1] = 7

    def meddling(arguments):
        running.set()
        thread.join()
        return executable(arguments)

    fast, x, running, done = nf.jit(fill), np.zeros(2), threading.Event(), threading.Event()
    for k in range(3):
        fast(x, k)
    compiled = next(iter(fast._cache.values()))[0]
    executable, compiled.executable = compiled.executable, meddling
    (thread := threading.Thread(target=other)).start()
    threading.Thread(target=done.wait).start()
    try:
        assert fast(x, -1) == 0.5
    finally:
        done.set()
    assert list(x) == [4, 7]


def fibonacci(n):
    a, b = 0, 1
    for _ in range(4 * n):
        if a >= 0:
            a, b = b, a + b
    return a


@pytest.mark.parametrize("huge", [factorial, fibonacci])
def test_output_is_not_repeated(huge):
    def chatty(x, n):
        print("start")
        for _ in range(100):
            x = np.tanh(x) * np.cos(x)
        return huge(n), x.sum() > 9

    with contextlib.redirect_stdout(io.StringIO()) as shown:
        assert nf.jit(chatty)(np.ones(50), 25) == (huge(25), False)
    assert shown.getvalue() == "start\n"


def test_counters_and_indexes_break_no_graph():
    def counting(x):
        steps = 0
        print("start")
        while x.sum() > 1e-9:
            x, steps = x / 2 + 0 * x[steps * steps % 9], steps + 1
        return steps

    fast = nf.jit(counting)
    assert fast(np.ones(100)) == counting(np.ones(100))
    assert fast.cache_info().compiles == 1


def test_a_small_write_to_a_large_array_is_not_checkpointed():
    def poke(x, k):
        x[0] += 1
        return sum(2 ** (k - i) for i in range(3))

    fast, x = nf.jit(poke), np.zeros(10**6)
    assert (fast(x, 5), fast(x, 0), x[0]) == (56, 1.75, 2)
    assert fast.cache_info().compiles == 0


def test_a_handler_does_not_catch_the_limit_of_64_bits():
    fast = nf.jit(caught)
    for value in (3.5, np.inf, 1e30):
        agree(fast, caught, np.array([value]))


def test_a_try_with_too_many_checks():
    fast = nf.jit(many_checks, backend="reference")
    for at in (0, 5):
        agree(fast, many_checks, np.arange(30.0), at)


def test_an_exception_of_the_replay_has_no_context():
    with pytest.raises(ZeroDivisionError) as raised:
        nf.jit(lambda n: factorial(n) // (n - 25))(25)
    assert raised.value.__context__ is None


def test_a_fault_of_the_back_end_leaves_the_call_to_python(monkeypatch):
    monkeypatch.setattr(stages.Specialisation, "_compiled", lambda self: [][0])
    monkeypatch.setenv("NUMFUSE_VERIFY", "1")
    with pytest.raises(IndexError):
        nf.jit(factorial)(5)
    monkeypatch.setenv("NUMFUSE_VERIFY", "0")
    fast = nf.jit(factorial)
    with warnings.catch_warnings(record=True, action="always") as issued:
        assert (fast(5), fast(6)) == (120, 720)
    (warning,) = issued
    assert "compiling it raised IndexError" in str(warning.message)
    with pytest.raises(IndexError):
        nf.jit(factorial, strict=True)(5)


class Unhashable(type):
    __hash__ = None


@pytest.mark.parametrize(
    "make",
    [
        lambda: 10**40,
        lambda: [1] * 2000 + [2**64],
        lambda: functools.reduce(lambda inner, _: (inner,), range(5000), ()),
        lambda: Unhashable("Odd", (), {"__mul__": lambda self, other: 1})(),
    ],
)
def test_an_argument_may_be_anything(make):
    fast, argument = nf.jit(lambda x, y: (x + 1, bool(y * 2))), make()
    for _ in range(3):
        assert fast(1, argument) == (2, True)


def test_generator_functions_and_functions_without_source():
    def doubling(x):
        for _ in range(3):
            x *= 2
            yield x[0]

    lazy = nf.jit(doubling)(x := np.ones(2))
    assert (x[0], next(lazy), x[0], list(lazy)) == (1, 2, 2, [4, 8])
    exec("def f(x):\n while x[0] < 5: x = x + 1\n return x", namespace := {})
    agree(nf.jit(namespace["f"]), namespace["f"], np.ones(2))


def test_numpy_warns_of_a_poorly_conditioned_fit():
    fast = nf.jit(lambda x, y: np.polyfit(x, y, 2))
    np.testing.assert_allclose(fast(np.arange(4.0), np.arange(4.0) ** 2), [1, 0, 0], atol=1e-12)
    with pytest.warns(np.exceptions.RankWarning):
        fast(np.ones(4), np.ones(4))
