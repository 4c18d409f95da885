"""What may crash or hang a process. `python scenarios.py NAME` runs one, and exits with 0."""

import concurrent.futures
import ctypes
import gc
import itertools
import mmap
import multiprocessing
import os
import random
import sys
import threading
import time
from pathlib import Path

import numpy as np

import numfuse as nf

X = np.arange(300_000.0).reshape(500, 600) % 7


def rows(x):
    return (x - x.max(axis=1, keepdims=True)).sum(axis=1) + (x[:, :64] @ x[:64])[:, 0]


@nf.jit
def decorated(x):
    return rows(x)


def agrees(fast, x=X):
    np.testing.assert_array_equal(fast(x), rows(x))
    return True


def scaled(factor):
    def function(x):
        total = x * 0
        for _ in range(3):
            total += x * factor
        return total

    return function


def threads_call_and_compile_at_once():
    slope = nf.grad(lambda x: (x * x).sum())

    def work(number):
        for _ in range(4):
            agrees(decorated, X[number % 2 :])
            np.testing.assert_array_equal(nf.jit(scaled(number))(X[0]), X[0] * 3 * number)
            np.testing.assert_array_equal(slope(X[0, : number % 3 + 1]), X[0, : number % 3 + 1] * 2)

    sys.setswitchinterval(1e-4)
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert decorated.cache_info().compiles == 2


def processes_after_the_pool_has_run():
    import joblib

    functions = [decorated, nf.jit(rows)]
    assert all(map(agrees, functions * 5))
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            assert pool.map(agrees, functions) == [True, True]
            assert pool.apply(nf.vmap(nf.grad(np.sum), 1), [X[:2]]).tolist() == [[1, 1]] * 600
    functions = [decorated, nf.jit(lambda x: rows(x))]
    for found in joblib.Parallel(2)(joblib.delayed(fast)(X) for fast in functions):
        np.testing.assert_array_equal(found, rows(X))


def fork_while_another_thread_compiles():
    fast, done = nf.jit(scaled(2)), threading.Event()

    def compile_more():
        for length in itertools.takewhile(lambda _: not done.is_set(), itertools.count(10)):
            fast(np.ones(length))

    threading.Thread(target=compile_more).start()
    try:
        for attempt in range(12):
            time.sleep(0.013 * attempt)
            child = multiprocessing.get_context("fork").Process(target=fast, args=[np.ones(5)])
            child.start()
            child.join(60)
            code = child.exitcode
            child.kill()
            assert code == 0
    finally:
        done.set()


def interrupts_while_compiling():
    """Ctrl-C arrives between any two bytecodes, so this raises it as random functions start."""

    def interrupted(after, fast):
        calls = itertools.count()

        def trace(frame, event, argument):
            if next(calls) == after:
                raise KeyboardInterrupt

        sys.settrace(trace)
        try:
            fast(X[0])
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        return next(calls)

    os.environ["NUMFUSE_CACHE"] = "0"
    sys.unraisablehook = lambda unraisable: None  # Python drops one that lands in a finaliser.
    nf.jit(scaled(2))(X[0])
    total, choose = interrupted(-1, nf.jit(scaled(2))), random.Random(0)
    for _ in range(int(os.environ.get("TRIES", 30))):
        fast = nf.jit(scaled(2))
        interrupted(choose.randrange(total), fast)
        assert not nf.is_compiling()
        assert gc.isenabled()
        np.testing.assert_array_equal(fast(X[0]), X[0] * 6)


def exit_with_work_in_flight():
    @nf.jit
    def forever(x, started):
        while x[0, 0] >= 0:
            x[:] = np.sqrt(x @ x.T) % 7
            started[0] = 1

    def compile_forever():
        for factor in itertools.count():
            nf.jit(scaled(factor))(X[0])

    started = np.zeros(1)
    threading.Thread(target=forever, args=[X[:, :500].copy(), started], daemon=True).start()
    threading.Thread(target=compile_forever, daemon=True).start()
    while not started[0]:
        time.sleep(0.01)


def _native_threads():
    return set(os.listdir("/proc/self/task"))


def one_allowed_processor():
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    os.environ.pop("NUMFUSE_NUM_THREADS", None)
    want, before = rows(X), _native_threads()
    np.testing.assert_array_equal(decorated(X), want)
    assert _native_threads() <= before


def an_idle_pool_sleeps():
    def switches():
        lines = (Path(f"/proc/self/task/{task}/status").read_text() for task in sorted(workers))
        return [
            line
            for text in lines
            for line in text.splitlines()
            if "State" in line or "ctxt" in line
        ]

    os.environ["NUMFUSE_NUM_THREADS"] = "3"
    before = _native_threads()
    decorated(X)
    workers = _native_threads() - before
    assert len(workers) == 2
    while sum("sleeping" in line for line in switches()) < 2:
        time.sleep(0.05)
    time.sleep(0.2)
    asleep = switches()
    time.sleep(0.3)
    assert switches() == asleep


def _resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def _growth(action, count):
    """Bytes for each action, once caches and allocators have settled."""
    for _ in range(count // 2):
        action()
    before = _resident_bytes()
    for _ in range(count):
        action()
    return (_resident_bytes() - before) / count


def a_million_calls():
    x, state = np.arange(8.0), {"t": 0}

    def counted(x, state):
        state["t"] += 1
        return x[x > 2], x[1:]

    def fails():
        try:
            pick(x, 9)
        except IndexError:
            return
        raise AssertionError

    plain, slow = nf.jit(lambda x: {"y": x * 2, "total": x.sum()}), nf.jit(counted)
    pick = nf.jit(lambda x, i: x[x >= 0][i])
    assert _growth(lambda: plain(x), 1_000_000) < 0.1
    assert _growth(lambda: slow(x, state), 40_000) < 4
    assert _growth(fails, 20_000) < 8


def compiling_and_dropping():
    factors = itertools.count()

    def once():
        fast = nf.jit(scaled(next(factors)))
        for _ in range(5):
            fast(X[0])

    os.environ["NUMFUSE_CACHE"] = "0"
    growth = _growth(once, int(os.environ.get("TRIES", 150)))
    assert growth < 4096, growth


def guarded(array, at_end):
    """A copy that touches a page which cannot be read, at one end or the other."""
    pages = -(-array.nbytes // mmap.PAGESIZE) + 2
    memory = np.frombuffer(mmap.mmap(-1, pages * mmap.PAGESIZE), np.uint8)
    for page in (0, pages - 1):
        address = ctypes.c_void_p(memory.ctypes.data + page * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    start = (pages - 1) * mmap.PAGESIZE - array.nbytes if at_end else mmap.PAGESIZE
    order = "F" if array.flags.f_contiguous else "C"
    copy = np.ndarray(array.shape, array.dtype, memory, start, order=order)
    copy[...] = array
    return copy


def nothing_past_an_array_s_ends():
    from properties.array_programs import array_program
    from properties.control_programs import control_program
    from properties.loop_programs import loop_program

    def products(a, b, v):
        return a @ b, a.T @ a, a @ v, v @ b, b.T[::-1] @ a.T, a.T.copy(), np.sort(v)

    programs = []
    for seed in range(*map(int, os.environ.get("NUMFUSE_TEST_SEEDS", "0:4").split(":"))):
        for case in (array_program(seed), control_program(seed), loop_program(seed)):
            programs.append((case.function(), case.calls[0], case.dynamic_axes))
    for m, k, n in [(37, 53, 71), (3, 301, 67)]:
        arrays = [np.ones(shape, np.float32) for shape in [(m, k), (k, n), k]]
        programs.append((products, arrays, None))
    ran = 0
    for function, arguments, axes in programs:
        fast = nf.jit(function, dynamic_axes=axes)
        for at_end in (True, False):
            try:
                fast(*(guarded(a, at_end) if type(a) is np.ndarray else a for a in arguments))
                ran += 1
            except (ValueError, IndexError, ZeroDivisionError, nf.CaptureError):
                continue
    assert ran > len(programs)


def more_than_two_billion_elements():
    def f(x, at):
        x[-3:] += 1
        x[at] = 9
        table = x[: 2**31 + 2**10].reshape(-1, 2**10)
        return x.sum(), x.argmax(), x[at], np.flatnonzero(x), table.max(axis=0), table.any(axis=1)

    x, at = np.zeros(2**31 + 2**11, np.int8), np.array([2**31 + 5])
    total, largest, picked, places, columns, any_in_row = nf.jit(f)(x, at)
    assert (total, largest, picked.tolist()) == (12, 2**31 + 5, [9])
    assert places.tolist() == [2**31 + 5, len(x) - 3, len(x) - 2, len(x) - 1]
    assert (columns.argmax(), any_in_row.argmax()) == (5, 2**21)
    assert nf.jit(lambda x: x + 1)(x)[-4:].tolist() == [1, 2, 2, 2]


if __name__ == "__main__":
    globals()[sys.argv[1]]()
