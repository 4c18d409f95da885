"""Threads that share compiled code. These tests bite hardest on free-threaded Python."""

import concurrent.futures
import gc
import sys
import sysconfig
import threading
import warnings

import numpy as np
import pytest

import numfuse as nf
from numfuse.tracing.silence import silenced

IS_FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
CALLS = 100_000 if IS_FREE_THREADED else 2000


def together(work, count=4):
    start = threading.Barrier(count)

    def begin(number):
        start.wait()
        return work(number)

    with concurrent.futures.ThreadPoolExecutor(count) as threads:
        return list(threads.map(begin, range(count)))


@pytest.mark.skipif(not IS_FREE_THREADED, reason="this Python always has the GIL")
def test_no_import_turns_the_gil_on():
    nf.jit(lambda x: np.linalg.inv(x) @ np.sort(x))(np.eye(40))
    assert nf.nn.save and nf.tree.leaves([1])
    assert not sys._is_gil_enabled()


def test_each_thread_gets_large_results_of_its_own():
    add, x = nf.jit(lambda x, k: x + k, strict=True), np.zeros(10_000)

    def work(number):
        results = (add(x, float(number)) for _ in range(CALLS))
        return all(result[0] == result[-1] == number for result in results)

    assert all(together(work))


@pytest.mark.parametrize(("backend", "calls"), [("cpu", CALLS), ("reference", CALLS // 20)])
def test_every_hit_is_counted(backend, calls):
    fast, x = nf.jit(lambda x: x + 1, backend=backend), np.zeros(2)
    fast(x)
    together(lambda _: all(fast(x)[0] == 1 for _ in range(calls)))
    assert fast.cache_info() == (1, 4 * calls)


class Model:
    pass


@pytest.mark.parametrize(
    ("holder", "key"), [([None], 0), ({}, "w"), (Model(), "w")], ids=["list", "dict", "object"]
)
def test_weights_can_be_replaced_while_other_threads_use_them(holder, key):
    store = setattr if isinstance(holder, Model) else type(holder).__setitem__
    store(holder, key, np.zeros(8))
    fast = nf.jit(lambda model: (model.w if isinstance(model, Model) else model[key]) + 1)
    for _ in range(5):
        fast(holder)

    def work(number):
        for step in range(CALLS):
            if number:
                result = fast(holder)
                assert result[0] == result[-1] >= 1
            else:
                store(holder, key, np.full(8, float(step)))

    together(work, 3)


def test_compiles_at_once_leave_the_collector_on(monkeypatch):
    """The second compile finds the collector off, and goes on only when the first has ended."""
    first, second = (nf.jit(function).lower(np.ones(2)) for function in (np.sin, np.cos))
    has_looked, has_ended = threading.Event(), threading.Event()
    other = threading.Thread(target=second.compile)
    is_enabled, enable = gc.isenabled, gc.enable

    def look():
        found = is_enabled()
        if threading.current_thread() is other:
            has_looked.set()
            has_ended.wait(60)
        return found

    def end():
        other.start()
        has_looked.wait(60)
        enable()
        has_ended.set()

    monkeypatch.setattr(gc, "isenabled", look)
    monkeypatch.setattr(gc, "enable", end)
    first.compile()
    other.join()
    was_left_on = is_enabled()
    enable()
    assert was_left_on


def test_captures_at_once_hide_no_warning_of_the_users():
    """The thread that starts to hide its own warnings first is also the first to stop."""
    turns = threading.Barrier(2, timeout=60)

    def first():
        with silenced():
            turns.wait(), turns.wait()
        with pytest.raises(UserWarning):
            warnings.warn("the other thread is silenced", stacklevel=1)
        turns.wait()

    def second():
        turns.wait()
        with silenced():
            turns.wait(), turns.wait()
            warnings.warn("this one is", stacklevel=1)

    with warnings.catch_warnings(action="error"):
        together(lambda number: (first, second)[number](), 2)
        with pytest.raises(UserWarning):
            warnings.warn("neither is", stacklevel=1)
