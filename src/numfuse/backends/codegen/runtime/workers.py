"""Emits the thread pool that `pool.py` describes.

Each thread starts on the same contiguous share of the indexes on every call, then steals from the
far end of the others'. A share is one atomic word, and the job is read only after a claim on such
a word succeeds, so the caller waits for claimed work alone and a late worker does no harm.
"""

from __future__ import annotations

from llvmlite import ir

from numfuse.backends.codegen.llvm.builder import (
    I1,
    I8,
    I32,
    I64,
    NULL,
    POINTER,
    VOID,
    Builder,
    Value,
    define,
)
from numfuse.backends.codegen.llvm.target import Target

SYMBOL, RESET, HOLD = "numfuse_parallel", "numfuse_pool_reset", "numfuse_pool_hold"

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


class Workers:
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
        builder = define(self.module, RESET, VOID, [])
        builder.call_named("memset", POINTER, self.field(builder, 0), I32(0), self.state_bytes)
        builder.ret_void()
        builder = define(self.module, HOLD, I64, [I64])
        builder.ret(builder.zext(self.hold(builder, *builder.arguments), I64))

    def hold(self, builder: Builder, is_busy: Value) -> Value:
        """Mark the pool as busy or idle, and say whether that is a change."""
        return builder.try_exchange(self.field(builder, _BUSY), 1 - is_busy, is_busy)

    def field(self, builder: Builder, offset: Value | int) -> Value:
        return builder.offset(self.state, offset)

    def load(self, builder: Builder, offset: Value | int) -> Value:
        return builder.read_atomic(self.field(builder, offset))

    def store(
        self, builder: Builder, offset: Value | int, value: Value | int, ordering: str = "release"
    ) -> None:
        field = self.field(builder, offset)
        field.type = I64.as_pointer()  # llvmlite's atomic store insists on a typed pointer.
        builder.store_atomic(builder.index(value), field, ordering, 8)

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
                with builder.if_then(
                    builder.try_exchange(self.field(builder, share), word, claimed)
                ):
                    self.wake(builder)
                    self.run_tasks(builder, builder.choose(own, start, stop - 1), thread)
                    finished.set(finished.get() + 1)
            with builder.if_then(finished.get() > 0):
                builder.atomic_rmw("sub", self.field(builder, _PENDING), finished.get(), "release")
        return builder.finish()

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
        with builder.while_loop() as life:
            seen = self.load(builder, _GENERATION)
            life.require(self.goes_on(builder))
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
        builder.ret(NULL)
        return builder.function

    def goes_on(self, builder: Builder) -> Value:
        """Whether a worker should look for more work."""
        return I1(1)

    def create(self, builder: Builder, thread: Value, attributes: Value, worker: Value) -> None:
        number = builder.inttoptr(thread, POINTER)
        builder.call_named("pthread_create", I32, builder.stack(I64), attributes, worker, number)

    def rouse(self, builder: Builder) -> None:
        """Make every worker ask again whether it goes on."""
        builder.atomic_rmw("add", self.field(builder, _GENERATION), I64(1), "seq_cst")
        for name in ("pthread_mutex_lock", "pthread_mutex_unlock"):
            builder.call_named(name, I32, self.field(builder, _MUTEX))
        builder.call_named("pthread_cond_broadcast", I32, self.field(builder, _CONDITION))

    def emit_start(self, worker: Value) -> Value:
        """Start the workers. If the system refuses one, the others steal its share."""
        builder = define(self.module, "pool.start", VOID, [], internal=True)
        attributes, blocked, previous = (
            builder.stack(I8, _OPAQUE_BYTES, align=16) for _ in range(3)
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
            self.create(builder, threads.index, attributes, worker)
        builder.call_named("pthread_sigmask", I32, set_mask, previous, NULL)
        builder.call_named("pthread_attr_destroy", I32, attributes)
        self.store(builder, _STARTED, 1)
        return builder.finish()

    def emit_parallel(self, drain: Value, start: Value) -> None:
        builder = define(self.module, SYMBOL, VOID, [POINTER, POINTER, I64])
        task, context, count = builder.arguments
        worthwhile = builder.and_(count > 1, builder.index(self.threads) > 1)
        with builder.if_then(worthwhile):  # noqa: SIM117
            with builder.if_then(builder.try_exchange(self.field(builder, _BUSY), I64(0), I64(1))):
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
