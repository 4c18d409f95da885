"""The process's native thread pool.

    void numfuse_parallel(void (*task)(void *context, int64 index, int64 thread),
                          void *context, int64 count)

runs `task` once for each index in [0, count), and returns when all are done. The caller takes part
as thread 0, and `thread` is below `thread_count()`. No two tasks of one call run at once with the
same `thread`, so it can select scratch memory that belongs to the call. While the pool is busy, a
second caller (or a task that calls) runs its own tasks inline, as thread 0.

Emit a call with `call_parallel`, and load the module with the import `{SYMBOL: address()}`.
`emit_pool` puts the pool in a module of your own instead.

Each thread starts on the same contiguous share of the indexes on every call, then steals from the
far end of the others'. A share is one atomic word, and the job is read only after a claim on such
a word succeeds, so the caller waits for claimed work alone and a late worker does no harm.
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

from numfuse.backends.cpu.routines import load_once
from numfuse.backends.llvm.builder import I8, I32, I64, NULL, POINTER, VOID, Builder, Value, define
from numfuse.backends.llvm.engine import Library
from numfuse.backends.llvm.target import Target, host

SYMBOL = "numfuse_parallel"
_RESET, _HOLD = "numfuse_pool_reset", "numfuse_pool_hold"

MOST_THREADS = 1024
_STACK_BYTES = 16 << 20
_SPINS = 8192  # A few hundred microseconds: enough to bridge a trip through Python.
_SPINS_PER_YIELD = 512
_CLAIMS_PER_THREAD = 64  # More indexes than this are claimed in runs.
_OPAQUE_BYTES = 128  # Holds a mutex, condition, attribute or signal set on every platform.

# Byte offsets in the pool's state. Words that different threads write are a cache line apart.
_LINE = 128
_BUSY, _STARTED = 0, 8
_GENERATION, _TASK, _CONTEXT, _COUNT, _RUN = range(_LINE, _LINE + 40, 8)
_PENDING, _ASLEEP, _MUTEX, _CONDITION, _SHARES = range(2 * _LINE, 7 * _LINE, _LINE)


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
    exports = [SYMBOL, _RESET, _HOLD]
    library = load_once((SYMBOL, thread_count()), emit, host(), exports, is_hot=False)
    os.register_at_fork(after_in_child=ctypes.PYFUNCTYPE(None)(library.address(_RESET)))
    return library


def address() -> int:
    """The address of `numfuse_parallel`, compiled on first use."""
    return _library().address(SYMBOL)


@functools.cache
def _hold() -> Callable[[int], int]:
    return ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(_library().address(_HOLD))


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
    _Pool(module, target, threads).emit()


class _Pool:
    def __init__(self, module: ir.Module, target: Target, threads: int) -> None:
        self.module = module
        self.target = target
        self.threads = threads
        self.state_bytes = _SHARES + threads * _LINE
        self.state = ir.GlobalVariable(module, ir.ArrayType(I8, self.state_bytes), "pool.state")
        self.state.initializer = self.state.value_type(None)
        self.state.linkage = "internal"
        self.state.align = _LINE

    def emit(self) -> None:
        drain = self.emit_drain()
        self.emit_parallel(drain, self.emit_start(self.emit_worker(drain)))
        builder = define(self.module, _RESET, VOID, [])
        builder.call_named("memset", POINTER, self.field(builder, 0), I32(0), self.state_bytes)
        builder.ret_void()
        builder = define(self.module, _HOLD, I64, [I64])
        (is_busy,) = builder.arguments
        builder.ret(builder.zext(self.exchange(builder, _BUSY, 1 - is_busy, is_busy), I64))

    def field(self, builder: Builder, offset: Value | int) -> Value:
        return builder.offset(self.state, offset)

    def load(self, builder: Builder, offset: Value | int) -> Value:
        return builder.index(
            builder.load_atomic(self.field(builder, offset), "seq_cst", 8, typ=I64)
        )

    def store(
        self, builder: Builder, offset: Value | int, value: Value | int, ordering: str = "release"
    ) -> None:
        field = self.field(builder, offset)
        field.type = I64.as_pointer()  # llvmlite's atomic store insists on a typed pointer.
        builder.store_atomic(builder.index(value), field, ordering, 8)

    def exchange(self, builder: Builder, offset: Value | int, old: Value, new: Value) -> Value:
        """Replace a word if it still holds `old`, and say whether it did."""
        outcome = builder.cmpxchg(self.field(builder, offset), old, new, "seq_cst")
        return builder.extract_value(outcome, 1)

    def pause(self, builder: Builder, spin: Value) -> None:
        if self.target.is_arm:
            builder.call_named("llvm.aarch64.isb", VOID, I32(15))
        else:
            builder.call_named("llvm.x86.sse2.pause", VOID)
        # The thread being waited for may need this processor.
        with builder.if_then((spin % _SPINS_PER_YIELD).equals(_SPINS_PER_YIELD - 1)):
            builder.call_named("sched_yield", I32)

    def wake(self, builder: Builder) -> None:
        """Wake any sleepers. If one holds the mutex, the next claim tries again."""
        mutex = self.field(builder, _MUTEX)
        with builder.if_then(self.load(builder, _ASLEEP).differs(0), likely=False):
            status = builder.call_named("pthread_mutex_trylock", I32, mutex)
            with builder.if_then(builder.icmp_signed("==", status, I32(0))):
                self.store(builder, _ASLEEP, 0)
                builder.call_named("pthread_mutex_unlock", I32, mutex)
                builder.call_named("pthread_cond_broadcast", I32, self.field(builder, _CONDITION))

    def emit_drain(self) -> Value:
        """Run tasks until none is unclaimed. A share holds `stop << 32 | start`, in runs."""
        builder = define(
            self.module, "pool.drain", VOID, [I64], internal=True, attributes=["noinline"]
        )
        (thread,) = builder.arguments
        with builder.loop(0, self.threads) as victims:
            share = (thread + victims.index) % self.threads * _LINE + _SHARES
            own = victims.index.equals(0)
            finished = builder.variable(0)
            with builder.while_loop() as claims:
                word = self.load(builder, share)
                start, stop = word & 0xFFFFFFFF, word >> 32
                claims.require(start < stop)
                claimed = word + builder.choose(own, 1, -1 << 32)
                with builder.if_then(self.exchange(builder, share, word, claimed)):
                    self.wake(builder)
                    self.run_tasks(builder, builder.choose(own, start, stop - 1), thread)
                    finished.set(finished.get() + 1)
            with builder.if_then(finished.get() > 0):
                builder.atomic_rmw("sub", self.field(builder, _PENDING), finished.get(), "release")
        builder.ret_void()
        return builder.function

    def run_tasks(self, builder: Builder, run: Value, thread: Value) -> None:
        task, context = (builder.read(POINTER, self.field(builder, at)) for at in (_TASK, _CONTEXT))
        length = self.load(builder, _RUN)
        stop = builder.minimum((run + 1) * length, self.load(builder, _COUNT))
        with builder.loop(run * length, stop) as tasks:
            builder.call_pointer(task, VOID, context, tasks.index, thread)

    def emit_worker(self, drain: Value) -> Value:
        builder = define(self.module, "pool.worker", POINTER, [POINTER], internal=True)
        thread = builder.ptrtoint(builder.arguments[0], I64)
        mutex, condition = self.field(builder, _MUTEX), self.field(builder, _CONDITION)
        with builder.while_loop():
            seen = self.load(builder, _GENERATION)
            builder.call(drain, [thread])
            with builder.loop(0, _SPINS) as spins:
                spins.require(self.load(builder, _GENERATION).equals(seen))
                self.pause(builder, spins.index)
            with builder.if_then(spins.index.equals(_SPINS)):
                builder.call_named("pthread_mutex_lock", I32, mutex)
                # Either this thread sees the new generation, or the caller sees the flag.
                self.store(builder, _ASLEEP, 1, "seq_cst")
                with builder.if_then(self.load(builder, _GENERATION).equals(seen)):
                    builder.call_named("pthread_cond_wait", I32, condition, mutex)
                builder.call_named("pthread_mutex_unlock", I32, mutex)
        builder.unreachable()
        return builder.function

    def emit_start(self, worker: Value) -> Value:
        """Start the workers. If the system refuses one, the others steal its share."""
        builder = define(self.module, "pool.start", VOID, [], internal=True)
        attributes, blocked, previous, handle = (
            builder.stack(I8, _OPAQUE_BYTES, align=16) for _ in range(4)
        )
        set_mask = I32(3 if "apple" in self.target.triple else 2)
        builder.call_named("pthread_mutex_init", I32, self.field(builder, _MUTEX), NULL)
        builder.call_named("pthread_cond_init", I32, self.field(builder, _CONDITION), NULL)
        builder.call_named("pthread_attr_init", I32, attributes)
        builder.call_named("pthread_attr_setstacksize", I32, attributes, _STACK_BYTES)
        # Workers inherit this mask, so signals go to the program's own threads.
        builder.call_named("sigfillset", I32, blocked)
        builder.call_named("pthread_sigmask", I32, set_mask, blocked, previous)
        with builder.loop(1, self.threads) as threads:
            number = builder.inttoptr(threads.index, POINTER)
            builder.call_named("pthread_create", I32, handle, attributes, worker, number)
        builder.call_named("pthread_sigmask", I32, set_mask, previous, NULL)
        builder.call_named("pthread_attr_destroy", I32, attributes)
        self.store(builder, _STARTED, 1)
        builder.ret_void()
        return builder.function

    def emit_parallel(self, drain: Value, start: Value) -> None:
        builder = define(self.module, SYMBOL, VOID, [POINTER, POINTER, I64])
        task, context, count = builder.arguments
        worthwhile = builder.and_(count > 1, builder.index(self.threads) > 1)
        with builder.if_then(worthwhile):  # noqa: SIM117
            with builder.if_then(self.exchange(builder, _BUSY, I64(0), I64(1))):
                with builder.if_then(self.load(builder, _STARTED).equals(0), likely=False):
                    builder.call(start, [])
                self.publish(builder, task, context, count)
                builder.call(drain, [I64(0)])
                with builder.while_loop([0]) as spins:
                    spins.require(self.load(builder, _PENDING).differs(0))
                    self.pause(builder, spins.values[0])
                    spins.carry(spins.values[0] + 1)
                self.store(builder, _BUSY, 0)
                builder.ret_void()
        with builder.loop(0, count) as tasks:
            builder.call_pointer(task, VOID, context, tasks.index, 0)
        builder.ret_void()

    def publish(self, builder: Builder, task: Value, context: Value, count: Value) -> None:
        length = builder.ceil_divide(count, self.threads * _CLAIMS_PER_THREAD)
        runs = builder.ceil_divide(count, length)
        builder.write(task, self.field(builder, _TASK))
        builder.write(context, self.field(builder, _CONTEXT))
        for offset, value in ((_COUNT, count), (_RUN, length), (_PENDING, runs)):
            self.store(builder, offset, value)
        with builder.loop(0, self.threads) as shares:
            start = builder.ceil_divide(shares.index * runs, self.threads)
            stop = builder.ceil_divide((shares.index + 1) * runs, self.threads)
            self.store(builder, shares.index * _LINE + _SHARES, stop << 32 | start)
        builder.atomic_rmw("add", self.field(builder, _GENERATION), I64(1), "seq_cst")
