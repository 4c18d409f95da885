"""The process's native thread pool.

    void numfuse_parallel(void (*task)(void *context, int64 index, int64 thread),
                          void *context, int64 count)

runs `task` once for each index in [0, count), and returns when all are done. The caller takes part
as thread 0, and `thread` is below `thread_count()`. No two tasks of one call run at once with the
same `thread`, so it can select scratch memory that belongs to the call. While the pool is busy, a
second caller (or a task that calls) runs its own tasks inline, as thread 0.

Emit a call with `call_parallel`, and load the module with the import `{SYMBOL: address()}`.
`emit_pool` puts the pool in a module of your own instead.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from llvmlite import ir

from numfuse.backends.codegen.llvm.builder import VOID, Builder, Value
from numfuse.backends.codegen.llvm.engine import Library
from numfuse.backends.codegen.llvm.target import Target, host
from numfuse.backends.codegen.runtime import workers
from numfuse.backends.codegen.runtime.prebuilt import load_once

SYMBOL = workers.SYMBOL
MOST_THREADS = 1024


@functools.cache
def thread_count() -> int:
    """How many threads the pool has, counting the caller. Fixed for the process."""
    setting = os.environ.get("NUMFUSE_NUM_THREADS", "").strip()
    if not setting:
        return min(_allowed_processors(), *_cgroup_quotas(), MOST_THREADS)
    if not setting.isdecimal() or not 1 <= int(setting) <= MOST_THREADS:
        raise ValueError(
            f"NUMFUSE_NUM_THREADS must be a whole number from 1 to {MOST_THREADS}, not {setting!r}"
        )
    return int(setting)


def _allowed_processors() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _cgroup_quotas(
    root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> list[int]:
    """The CPU limits, in whole processors, on this process's control group and its ancestors."""
    sources = [[root / "cpu/cpu.cfs_quota_us", root / "cpu/cpu.cfs_period_us"], [root / "cpu.max"]]
    with contextlib.suppress(OSError):
        for line in membership.read_text().splitlines():
            if line.startswith("0::/"):
                group = Path(line.removeprefix("0::/"))
                sources += [[root / level / "cpu.max"] for level in (group, *group.parents)]
    quotas = []
    for files in sources:
        # A group with no limit says "max" or -1.
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join(file.read_text() for file in files).split())
            if quota > 0:
                quotas.append(math.ceil(quota / period))
    return quotas


@functools.cache
def _library() -> Library:
    emit = functools.partial(emit_pool, target=host(), threads=thread_count())
    exports = [SYMBOL, workers.RESET, workers.HOLD]
    library = load_once((SYMBOL, thread_count()), emit, host(), exports, is_hot=False)
    os.register_at_fork(after_in_child=ctypes.PYFUNCTYPE(None)(library.address(workers.RESET)))
    return library


def address() -> int:
    """The address of `numfuse_parallel`, compiled on first use."""
    return _library().address(SYMBOL)


@functools.cache
def _hold() -> Callable[[int], int]:
    return ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(_library().address(workers.HOLD))


@contextlib.contextmanager
def occupied() -> Iterator[None]:
    """Keep the pool busy if it is idle, so that every caller runs its own tasks inline."""
    is_ours = thread_count() > 1 and _hold()(1)
    try:
        yield
    finally:
        if is_ours:
            _hold()(0)


def call_parallel(builder: Builder, task: Value, context: Value, count: Value | int) -> None:
    """Emit a call of `numfuse_parallel`."""
    builder.call_named(SYMBOL, VOID, builder.offset(task, 0), builder.offset(context, 0), count)


def emit_pool(module: ir.Module, target: Target, threads: int) -> None:
    """Define `numfuse_parallel`, and `numfuse_pool_reset` for a forked child to call.

    A child that does not call it still gets right answers, on one thread.
    """
    workers.Workers(module, target, threads).emit()
