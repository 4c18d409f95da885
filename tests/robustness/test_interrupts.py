"""Ctrl-C leaves what Python would have left at some moment of the call, and keeps the progress."""

import contextlib
import heapq
import signal
import types

import numpy as np
import pytest

import numfuse as nf


@contextlib.contextmanager
def interrupted(seconds=0.05):
    old = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, seconds)
            yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, old)


def new_state(size=2):
    return types.SimpleNamespace(w=np.zeros(size), moment=np.zeros(size), steps=0)


@pytest.mark.parametrize(("backend", "calls"), [("cpu", 1), ("cpu", 5), ("reference", 1)])
def test_a_loop_keeps_its_progress(backend, calls):
    @nf.jit(strict=True, backend=backend)
    def run(state, steps):
        for _ in range(steps):
            state.w = np.floor(state.w + 1.5)
            state.moment += 1
            state.steps += 1

    for _ in range(calls):
        run(new_state(), 3)
    state = new_state()
    with interrupted(0.2):
        run(state, 10**15)
    assert state.steps > 0 and state.w[0] == state.moment[0] in (state.steps, state.steps + 1)


def test_work_on_a_copy_does_not_reach_the_original():
    @nf.jit(strict=True)
    def run(u, steps):
        v = u.copy()
        for step in range(steps):
            v[step % 100] = v[(step + 1) % 100] % 5 + 1
        u[:] = v

    run(np.zeros(100), 3)
    u = np.zeros(100)
    with interrupted():
        run(u, 10**15)
    assert not u.any()


@pytest.mark.parametrize("calls", [1, 5])
def test_a_call_that_has_no_loop_to_stop_stores_all_its_changes(calls):
    @nf.jit(strict=True)
    def step(state):
        state.moment += np.exp(np.sin(state.w) * 0)
        state.steps += 1

    state = new_state(4_000_000)
    for _ in range(calls):
        step(state)
    with interrupted(0.002):
        while True:
            step(state)
    assert state.moment[0] == state.moment[-1] == state.steps


def test_a_loop_that_threads_share_has_done_its_first_iterations():
    @nf.jit(strict=True)
    def run(out, lengths):
        for i in range(len(out)):
            state, left = 1.0, lengths[i]
            while left > 0:
                state, left = state * 0.5 + 1, left - 1
            out[i] = 1 + (state > 9)

    run(np.zeros(4000), np.ones(4000, int))
    out, lengths = np.zeros(4000), np.full(4000, 20_000)
    lengths[1000] = 2**62
    with interrupted(0.3):
        run(out, lengths)
    done = np.count_nonzero(out)
    assert 0 < done <= 1000 and out[:done].all()


@pytest.mark.thorough
def test_a_heap_keeps_each_of_its_items():
    @nf.jit(strict=True)
    def churn(heap, steps):
        for _ in range(steps):
            heapq.heapreplace(heap, (heap[0][0] + 1000, heap[0][1]))

    items = [(at, str(at)) for at in range(1000)]
    churn(items.copy(), 3)
    for _ in range(10):
        heap = items.copy()
        with interrupted():
            churn(heap, 10**15)
        assert sorted((key % 1000, name) for key, name in heap) == items
