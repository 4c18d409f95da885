"""The native thread pool."""

import ctypes
import functools
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from llvmlite import ir

from numfuse.backends.codegen.llvm import engine
from numfuse.backends.codegen.llvm.builder import I64, POINTER, VOID, define
from numfuse.backends.codegen.llvm.target import LEVELS, Target, host
from numfuse.backends.codegen.runtime import pool
from numfuse.backends.codegen.runtime.prebuilt import load_once

TASK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
PARALLEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)

# Each task waits for the others, so `meet` returns only if three threads really run at once.
PRELUDE = """
import ctypes, os, signal, threading, time
from numfuse.backends.codegen.runtime import pool
TASK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
parallel = ctypes.CFUNCTYPE(None, TASK, ctypes.c_void_p, ctypes.c_int64)(pool.address())
def meet():
    barrier, seen = threading.Barrier(3, timeout=20), {}
    def task(context, index, thread):
        barrier.wait()
        seen[thread] = signal.SIGINT in signal.pthread_sigmask(signal.SIG_BLOCK, [])
    parallel(TASK(task), None, 3)
    assert seen == {0: False, 1: True, 2: True}, seen
"""


def run_script(script, threads="3"):
    environment = {**os.environ, "NUMFUSE_NUM_THREADS": threads}
    command = [sys.executable, "-c", PRELUDE + script]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)


@functools.cache
def counting_pool(threads):
    """A pool of its own, and a native task that counts its visits to each index."""

    def emit(module):
        pool.emit_pool(module, host(), threads)
        builder = define(module, "visit", VOID, [POINTER, I64, I64])
        counts, index, _ = builder.arguments
        builder.atomic_rmw("add", builder.offset(counts, index, I64), I64(1), "monotonic")
        builder.ret_void()

    library = load_once((__name__, threads), emit, host(), [pool.SYMBOL, "visit"])
    return PARALLEL(library.address(pool.SYMBOL)), library.address("visit")


def visits_each_once(threads, count):
    parallel, visit = counting_pool(threads)
    counts = np.zeros(count + 1, np.int64)
    parallel(visit, counts.ctypes.data, count)
    return (counts[:-1] == 1).all() and counts[-1] == 0


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_every_index_runs_once(threads):
    for count in [0, 1, 2, 3, 7, 128, 129, 1000, 100_003] * 30:
        assert visits_each_once(threads, count)


def test_concurrent_callers():
    with ThreadPoolExecutor(4) as executor:
        assert all(executor.map(functools.partial(visits_each_once, 3), range(2000)))


def test_a_task_may_call_the_pool():
    parallel = PARALLEL(pool.address())
    seen = []

    @TASK
    def outer(context, row, thread):
        caller = threading.get_ident()

        @TASK
        def inner(context, column, inner_thread):
            seen.append((row, column, inner_thread, threading.get_ident() == caller))

        if thread < pool.thread_count():
            parallel(inner, None, 3)

    parallel(outer, None, 4)
    assert sorted(seen) == [(row, column, 0, True) for row in range(4) for column in range(3)]


def test_workers_block_signals_wake_from_sleep_and_allow_exit():
    result = run_script("meet(); time.sleep(0.1); meet()")
    assert result.returncode == 0, result.stderr


def test_a_forked_child_has_workers_of_its_own():
    result = run_script(
        "meet(); time.sleep(0.05); child = os.fork(); meet()\n"
        "assert child == 0 or os.waitpid(child, 0)[1] == 0"
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("setting", ["0", "-2", "many", "1.5", "100000"])
def test_bad_thread_count(monkeypatch, setting):
    monkeypatch.setenv("NUMFUSE_NUM_THREADS", setting)
    with pytest.raises(ValueError, match="NUMFUSE_NUM_THREADS must be a whole number"):
        pool.thread_count.__wrapped__()


def test_cgroup_quotas(tmp_path):
    (tmp_path / "outer/inner").mkdir(parents=True)
    (tmp_path / "outer/cpu.max").write_text("250000 100000\n")
    (tmp_path / "outer/inner/cpu.max").write_text("max 100000\n")
    (tmp_path / "membership").write_text("0::/outer/inner\n")
    assert pool._cgroup_quotas(tmp_path, tmp_path / "membership") == [3]


@pytest.mark.parametrize(
    "target", [*LEVELS.values(), Target("arm64-apple-darwin", "apple-m1", "+neon", 16)]
)
def test_compiles_for_other_processors(target):
    module = ir.Module()
    pool.emit_pool(module, target, 4)
    assert pool.SYMBOL in engine.assembly(engine.optimise(str(module), target), target)
