"""Changes, views, sizes found at run time and strided arrays need no Python either."""

import contextlib
import copy
import dataclasses
import io
import signal
import sys
import threading
import types

import numpy as np
import pytest
from harness import assert_same, whole_graph

import numfuse as nf

X = np.arange(6.0)
total = 0.0


@dataclasses.dataclass(slots=True)
class Slotted:
    total: float = 0.0


def python_calls(fast, *args):
    """The Python functions that one call runs, once it has settled."""
    for _ in range(8):
        fast(*args)
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        fast(*args)
    finally:
        sys.setprofile(None)
    return names


def attribute(state, x):
    state.total += x[1]


def entry(state, x):
    if x[1] > 0:
        state["total"] += x[1]
    state["last"] = x * 2


def element(state, x):
    state[1] += x[1]


def append(history, x):
    history.append(x[1])


def append_some(history, x):
    for value in x:
        if value > 2:
            history.append(float(value))


def mask(x):
    return x[x > 2], np.outer(x[x > 3], x)


def views(x):
    doubled = x * 2
    return x[1:-1], x.reshape(2, 3).T[::-1], doubled, doubled[int(x[2]) :], x[9:]


def optional(x):
    doubled = [x[1] * 2]
    return (doubled, "a") if x[1] > 0 else None, None if x[1] > 0 else [doubled], doubled


def read(x):
    return x * 2


def partly_written(x):
    x[1:] += x[:1]


def overwritten(x):
    x[...] = 3


def strided(dtype):
    return np.arange(60).astype(dtype).reshape(3, 4, 5)[::-1, 1:, ::2].transpose(1, 2, 0)


@pytest.mark.parametrize(
    ("function", "make"),
    [
        (attribute, lambda: (types.SimpleNamespace(total=0.0), X)),
        (attribute, lambda: (Slotted(), X)),
        (entry, lambda: ({"total": 0.0}, X)),
        (element, lambda: ([0.0, 1.0], X)),
        (append, lambda: ([], X)),
        (append_some, lambda: ([], np.arange(60.0))),
        (mask, lambda: (X,)),
        (views, lambda: (X,)),
        (optional, lambda: (X,)),
        (optional, lambda: (-X,)),
        (read, lambda: (strided("f8"),)),
        *(
            (function, lambda dtype=dtype: (strided(dtype),))
            for function in (partly_written, overwritten)
            for dtype in ("i1", "i2", "f4", "f8", "c16")
        ),
    ],
)
def test_the_call_runs_no_python_and_does_what_python_does(function, make):
    fast, got, want = nf.jit(function, strict=True), make(), make()
    assert python_calls(fast, *got) == []
    for _ in range(9):
        function(*want)
    assert_same(fast(*got), function(*want))
    assert_same(got, want)
    if function in (partly_written, overwritten):
        assert_same(got[0].base, want[0].base)


def test_globals_and_cells_are_stored_natively(monkeypatch):
    monkeypatch.setitem(globals(), "total", 0.0)
    count = 0.0

    def function(x):
        global total
        nonlocal count
        total += x[1]
        count += x[2]

    assert python_calls(nf.jit(function, strict=True), X) == []
    assert (total, count) == (9, 18)


def test_views_and_options_keep_their_identities():
    fast, x = nf.jit(views, strict=True), X.copy()
    for _ in range(6):
        inner, turned, doubled, tail, _ = fast(x)
        assert inner.base is x and turned.base is x and tail.base is doubled
        assert turned.strides == (-8, 24) and inner.flags.writeable and inner.flags.c_contiguous
    x.flags.writeable = False
    assert not any(fast(x)[0].flags.writeable for _ in range(6))
    fast = nf.jit(optional, strict=True)
    for _ in range(6):
        taken, other = fast(X), fast(-X)
        assert taken[0][0] is taken[2] and other[1][0] is other[2]


def test_nothing_is_leaked():
    fast, x, state = nf.jit(lambda state, x: (entry(state, x), views(x), mask(x))), X.copy(), {}
    state["total"] = 0.0
    python_calls(fast, state, x)
    before = sys.getrefcount(x), sys.getrefcount(state), sys.getrefcount(x.dtype)
    for _ in range(100):
        fast(state, x)
    assert (sys.getrefcount(x), sys.getrefcount(state), sys.getrefcount(x.dtype)) == before


def test_a_large_or_impossible_size_found_at_run_time():
    fast = nf.jit(lambda sizes: np.ones(sizes[0]), strict=True)
    assert python_calls(fast, np.array([3])) == []
    assert_same(fast(np.array([100_000])), np.ones(100_000))
    with pytest.raises(MemoryError):
        fast(np.array([2**62]))


def test_a_strided_array_is_written_up_to_a_failure():
    def function(x, at):
        x[0] += 1
        x[at] += 1

    fast, x = nf.jit(function, strict=True), np.zeros(8)
    assert python_calls(fast, x[::2], 1) == []
    with pytest.raises(IndexError):
        fast(x[::2], 9)
    assert x.tolist() == [10, 0, 9, 0, 0, 0, 0, 0]


def test_a_print_that_is_not_reached_costs_no_python():
    def function(x):
        if x[1] < 0:
            print("negative", x[1])
        return x * 2

    fast = whole_graph(function)
    assert python_calls(fast, X) == []
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert_same(fast(-X), -X * 2)
    assert printed.getvalue() == "negative -1.0\n"


def is_free(rng):
    """Asked in another thread, since the lock may be re-entrant."""
    thread = threading.Thread(target=rng.random, daemon=True)
    thread.start()
    thread.join(10)
    return not thread.is_alive()


def test_a_generator_is_opened_natively_and_its_lock_is_released():
    def function(rng, x, at):
        return x[at] + rng.normal() * x

    fast, rng = nf.jit(function), np.random.default_rng(0)
    assert python_calls(fast, rng, X, 1) == []
    for other in (rng, np.random.Generator(np.random.MT19937(1))):
        twin = copy.deepcopy(other)
        assert_same(fast(other, X, 1), function(twin, X, 1))
        with pytest.raises(IndexError):
            fast(other, X, 9)
        assert other.random() == twin.random() and is_free(other)


def test_a_long_run_lets_others_draw_and_can_be_interrupted():
    def function(rng, count):
        total = 0.0
        for _ in range(count):
            total += rng.random()
        return total

    def interrupt():
        rng.random()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    fast, rng = nf.jit(function), np.random.default_rng(0)
    assert python_calls(fast, rng, 1000) == []
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, interrupt).start()
        fast(rng, 2**60)
    assert is_free(rng)
