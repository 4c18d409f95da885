"""Large arrays get memory on the path that runs, and give it back."""

import gc
import mmap
import os
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from harness import assert_same

import numfuse as nf
from numfuse.backends.codegen import storage
from numfuse.backends.codegen.runtime.recycling import trimmer
from numfuse.loops.passes import demand

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
CALLS = 5  # The last ones are native.
SIZE = 20_000_000
AT = np.array([5, 6, SIZE // 2])
HUGE = np.ones(2_000_000)  # Its outer product would take 32 TB.
AXES = pytest.mark.parametrize("axes", [None, {"x": {0: "n"}}], ids=["static", "dynamic"])


def resident():
    """In MB."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6


def in_a_branch(x):
    return np.cumsum(np.outer(x, x), 0).max() if x[0] < 0 else x.sum()


def in_a_loop(x):
    total = 0.0
    for i in range(100):
        if x[i] < 0:
            total += np.cumsum(np.outer(x, x), 0)[i, i]
        total += x[i]
    return total


def standing_for_none(x):
    table = None
    if x[0] < 0:
        table = np.outer(x, x)
    total = x.sum()
    if table is not None:
        total += table[3].sum()
    return total


@AXES
@pytest.mark.parametrize("function", [in_a_branch, in_a_loop, standing_for_none])
def test_an_untaken_branch_gets_no_memory(function, axes):
    fast = nf.jit(function, strict=True, dynamic_axes=axes)
    for _ in range(CALLS):
        assert fast(HUGE) == function(HUGE)
    if Path("/proc/sys/vm/overcommit_memory").read_text() != "1\n":
        with pytest.raises(MemoryError):
            fast(-HUGE)
    if axes:
        assert fast(-HUGE[:200]) == function(-HUGE[:200])


@AXES
def test_a_failed_check_comes_before_the_memory_that_follows_it(axes):
    def function(x):
        if x[0] > 0:
            raise ValueError("positive")
        return np.outer(x, x)

    with pytest.raises(ValueError, match="positive"):
        nf.jit(function, strict=True, dynamic_axes=axes)(HUGE)


def or_none(x, state):
    return np.outer(x, x) if x[0] < 0 else None


def or_smaller(x, state):
    if x[0] < 0:
        return x.sum(), np.outer(x, x).T
    return 1.0, x[:3] * 2


def in_an_entry(x, state):
    state["table"] = np.outer(x, x) if x[0] < 0 else 0


def from_a_loop(x, state):
    for i in range(3):
        if x[i] < 0:
            return {"table": np.outer(x, x)[::-1]}
    return {"table": None}


def after_no_trips(x, state):
    table = None
    for k in range(-int(x[0])):
        table = np.outer(x, x + k)
    return table


@AXES
@pytest.mark.parametrize(
    "function", [or_none, or_smaller, in_an_entry, from_a_loop, after_no_trips]
)
def test_a_result_that_is_not_returned_gets_no_memory(function, axes):
    fast = nf.jit(function, strict=True, dynamic_axes=axes)

    def outcome(call, x):
        return call(x, state := {}), state

    for x in [HUGE] * CALLS + [-HUGE[:500], HUGE[:500], -HUGE[:50]] * bool(axes):
        assert_same(outcome(fast, x), outcome(function, x))


@AXES
def test_an_exception_keeps_the_stores_of_a_path_with_no_array(axes):
    def function(x, at, state):
        state["table"] = np.outer(x, x) if x[0] < 0 else None
        state["spare"] = np.empty((len(x), len(x))) if x[1] < 0 else 1
        out = np.empty(len(at))
        for i in range(len(at)):
            out[i] = np.exp(x[at[i]])
        return out

    fast, at = nf.jit(function, strict=True, dynamic_axes=axes), np.arange(1_000_000) * 3
    for _ in range(CALLS):
        with pytest.raises(IndexError):
            fast(HUGE, at, state := {})
        assert state == {"table": None, "spare": 1}
    if axes:
        with pytest.raises(IndexError):
            fast(-HUGE[:400], at, state := {})
        assert_same(state["table"], np.ones((400, 400)))
        assert state["spare"].flags == state["table"].flags


def held_twice(x):
    table = np.outer(x, x)
    return table if x[0] < 0 else None, [table[1:]] if x[1] < 0 else 0


def left_empty(x):
    return np.empty((len(x), len(x))) if x[0] < 0 else None


@AXES
def test_a_result_is_made_wherever_it_is_shown(axes, monkeypatch):
    monkeypatch.setattr(demand, "LARGE", 2 << 20)
    monkeypatch.setenv("NUMFUSE_CACHE", "0")
    fast, empty = (nf.jit(f, strict=True, dynamic_axes=axes) for f in (held_twice, left_empty))
    for signs in [(1, 1), (1, -1), (-1, 1), (-1, -1)] * 2:
        x = np.tile(np.array(signs, float), 300)
        assert_same(fast(x), held_twice(x))
        assert np.shape(empty(x)) == np.shape(left_empty(x))


def through_a_mask(x, value):
    out = np.zeros(len(x), value.dtype)
    out[x] = value
    return out


@AXES
def test_an_empty_mask_leaves_zeros_untouched(axes):
    fast, mask = nf.jit(through_a_mask, strict=True, dynamic_axes=axes), np.zeros(SIZE, bool)
    mask[AT] = True
    fast(mask, np.float64(2))
    trimmer()()
    before = resident()
    for _ in range(CALLS):
        assert np.array_equal(np.flatnonzero(fast(mask, np.float64(2))), AT)
        assert resident() - before < 40


@pytest.mark.parametrize(
    "value", [np.float64(-0.0), np.float16(3), np.complex64(1j), np.True_, np.int8(-1)], ids=repr
)
def test_masks_of_any_density_may_follow_each_other(value, monkeypatch):
    monkeypatch.setattr(storage, "LARGE", 1 << 20)
    monkeypatch.setenv("NUMFUSE_CACHE", "0")
    fast = nf.jit(through_a_mask, strict=True, dynamic_axes={"x": {0: "n"}})
    draws = np.random.default_rng(0).random(1_100_003)
    for density in (0.5, 0.5, 1e-5, 1e-5, 1, 0, 0.01):
        mask = draws < density
        assert fast(mask, value).tobytes() == through_a_mask(mask, value).tobytes()


def marked(at, size):
    table = np.zeros(size)
    table[at] = 1
    return table


def marked_in_a_loop(at, size):
    table = np.zeros(size)
    for i in range(len(at)):
        table[at[i]] += 1
    return table


@pytest.mark.parametrize("function", [marked, marked_in_a_loop])
@pytest.mark.parametrize("is_static", [True, False])
def test_zeros_that_are_returned_stay_untouched(function, is_static):
    fast = nf.jit(lambda at, size: function(at, SIZE if is_static else size), strict=True)
    fast(AT, np.int64(SIZE))
    for shift in range(CALLS):
        before = resident()
        table = fast(AT + shift, np.int64(SIZE))
        assert resident() - before < 40
        assert np.array_equal(np.flatnonzero(table), AT + shift)


def test_recycled_pages_are_zeros_again():
    fast = nf.jit(lambda at: marked(at, 4_200_001), strict=True)
    for _ in range(CALLS):
        table = fast(AT[:2])
        assert table.sum() == 2
        table[:] = np.nan
        del table


def test_a_result_that_adopts_its_block_is_an_ordinary_array():
    fast = nf.jit(marked_in_a_loop, strict=True)
    for _ in range(CALLS):
        table = fast(AT[:2], np.int64(300_000))
    assert table.base is None
    assert table.flags == np.zeros(3).flags
    table.resize(400_000, refcheck=False)
    assert table.sum() == 2
    tracemalloc.start()
    try:
        table = fast(AT[:2], np.int64(300_000))
        assert tracemalloc.get_traced_memory()[0] >= table.nbytes
        del table
        assert tracemalloc.get_traced_memory()[0] < 100_000
    finally:
        tracemalloc.stop()


def running_sums(x):
    return np.cumsum(np.cumsum(np.outer(x, x), 0)[::-1], 1).max()


@AXES
def test_idle_pages_go_back_after_one_call_or_with_their_function(axes):
    x, fast = np.ones(3000), nf.jit(running_sums, strict=True, dynamic_axes=axes)
    fast.lower(x).compile()
    trimmer()()
    before = resident()
    assert fast(x) == 9e6
    assert resident() - before < 70
    for _ in range(CALLS):
        fast(x)
    del fast
    gc.collect()
    assert resident() - before < 70


@pytest.mark.thorough
@pytest.mark.parametrize("forks", [False, True])
def test_idle_pages_go_back_once_calls_stop(forks):
    x, fast = np.ones(3000), nf.jit(running_sums, strict=True)
    fast(x)

    def goes_back():
        trimmer()()
        before = resident()
        for _ in range(CALLS):
            fast(x)
        return any(time.sleep(0.1) or resident() - before < 70 for _ in range(300))

    if forks:
        fast(x)  # The child inherits the note of a thread that it does not have.
        if not (child := os.fork()):
            os._exit(not goes_back())
        assert os.waitpid(child, 0)[1] == 0
    assert goes_back()


def test_threads_never_share_a_block():
    def function(x):
        out = np.cumsum(x)
        for i in range(3):
            out[i] = np.cumsum(out[::-1])[-1]
        return out

    fast = nf.jit(function, strict=True, dynamic_axes={"x": {0: "n"}})

    def agrees(number):
        x = np.full(140_000 + 9000 * (number % 7), number)
        return np.array_equal(fast(x), function(x))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(agrees, range(60)))


def test_the_terms_of_a_long_sum_are_not_all_held():
    x = np.ones(1_000_000)
    fast = nf.jit(lambda x: sum(np.cumsum(x * k) for k in (1, 2, 3, 4, 5, 6, 7, 8)), strict=True)
    assert fast.lower(x).cost_analysis().temp_bytes <= 3 * x.nbytes
    assert fast(x)[-1] == 36 * len(x)


def test_a_result_is_made_after_the_arrays_before_it_are_done_with():
    def function(x):
        return np.concatenate([x, x]) * np.cumsum(x).max()

    fast = nf.jit(function, strict=True, dynamic_axes={"x": {0: "n"}})
    text = fast.lower(HUGE).as_text("loops")
    assert text.index("reduce_maximum") < text.index("allocate")
    assert_same(fast(HUGE[:9]), function(HUGE[:9]))


def swapped(x, y):
    for i in range(5):
        x, y = y + 1, np.cumsum(x)
        if x[i] > 4:
            x = x[::-1] * 2
    return x, y, np.empty(len(x)).shape


def written(x, y):
    for i in range(3):
        x[:] = np.roll(x, 1) + np.sort(y)
        y = np.zeros(len(y))
        y[i] = x[i]
    return y, x.copy()


def failing(x, y):
    for i in range(3):
        x[:] = np.cumsum(x[::-1])
        y[int(x[i])] = 1
    return x + y


@AXES
@pytest.mark.parametrize("function", [swapped, written, failing])
def test_blocks_change_hands(function, axes, monkeypatch):
    for module in (demand, storage):
        monkeypatch.setattr(module, "LARGE", 2 << 20)
    monkeypatch.setenv("NUMFUSE_CACHE", "0")
    fast = nf.jit(function, strict=True, dynamic_axes=axes and axes | {"y": {0: "n"}})

    def outcome(call):
        arrays = np.ones(300_000), np.arange(300_000.0) % 7
        try:
            return call(*arrays), arrays
        except IndexError as error:
            return str(error), arrays

    for _ in range(CALLS):
        assert_same(outcome(fast), outcome(function))
