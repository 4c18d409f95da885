"""Large blocks: ranges of pages, which go back to the system once they are no longer being reused.

A fresh page costs a fault, which can take as long as the work that is done on it. So a block that
is given back becomes an *idle range*, from which later blocks are cut, and neighbours join again:

    take 300 MB, give it                one idle range of 300 MB
    take 100 MB, take 150 MB            both are cut from it, and no page faults
    give both, take 500 MB              the 300 MB are unmapped, and 500 MB are mapped

So what is mapped never exceeds, by more than `_SLACK`, the most that was in use at one time.

Up to `KEPT` bytes may stay idle for good. A program *settles* as it ends. The first time that it
leaves more than that, the excess is unmapped at once. A program that does so again is being called
repeatedly, so its pages stay, and a thread unmaps whatever then goes unused for a whole second.

A thread claims the list before it looks at it. If another has the list, it goes straight to the
system instead. No call waits, so `fork` cannot leave one waiting. Ahead of a fork the excess is
unmapped and the thread is joined, since Python warns if a process that forks has other threads.
"""

from __future__ import annotations

import contextlib
import mmap
import signal
import sys
from collections.abc import Iterator

from llvmlite import ir

from numfuse.backends.codegen.llvm.builder import (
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

SETTLE, TRIM = "numfuse_settle", "numfuse_trim"
BEFORE_FORK, IN_CHILD = "numfuse_before_fork", "numfuse_in_child"
KEPT = 32 << 20
GRAIN = 1 << 16  # A multiple of every system's page size.
_SLACK = 64 << 20
_HUGE_PAGE = 2 << 20
_MOST_RANGES = 256
_NAP = 5_000_000  # In nanoseconds. A fork may have to wait for so long.
_IDLE_NAPS = 200
_PAUSE, _MOST_PAUSES = 100_000, 5000  # Of a fork that waits for the list, or for the thread to go.
_STACK_BYTES = 1 << 20
_OPAQUE_BYTES = 128  # Holds a thread's attributes or a signal set on every platform.
# The words of the state. `_UNUSED` is the least that has been idle since the thread last looked.
# `_OWNER` is the process that has yet to join that `_THREAD`, which runs until it `_ENDS`.
# Each range is then its start and its size.
_CLAIM, _COUNT, _IDLE, _UNUSED, _OWNER, _THREAD, _ENDS, _RESULTS_REPEAT, _RANGES = range(9)


class Pages:
    """Emits the functions. `take(size)` gives an address or 0, and `give(start, size)` nothing.

    void numfuse_settle(int64 *repeats)         // The word is the program's own, and starts as 0.
    void numfuse_trim()                         // Unmaps the excess now.
    void numfuse_before_fork()                  // That too, and joins the thread.
    void numfuse_in_child()
    """

    def __init__(self, module: ir.Module, wants_huge_pages: bool) -> None:
        self._module = module
        self._wants_huge_pages = wants_huge_pages and hasattr(mmap, "MADV_HUGEPAGE")
        self._state = ir.GlobalVariable(
            module, ir.ArrayType(I64, _RANGES + 2 * _MOST_RANGES), "pages"
        )
        self._state.initializer, self._state.linkage = self._state.value_type(None), "internal"
        self._remove = self._emit_remove()
        self._unmap_idle = self._emit_unmap_idle()
        self.take = self._emit_take()
        self.give = self._emit_give()
        self._join = self._emit_join()
        self._emit_settle(self._emit_start(self._emit_reaper()))
        self._emit_trim()
        self._emit_before_fork()
        self._emit_in_child()

    def results_word(self, builder: Builder) -> Value:
        """What settles when an array that has a block is freed."""
        return builder.offset(self._state, _RESULTS_REPEAT, I64)

    def _define(self, name: str, result: Value, *parameters: Value) -> Builder:
        return define(self._module, f"pages.{name}", result, parameters, internal=True)

    def _get(self, builder: Builder, word: Value | int) -> Value:
        return builder.read(I64, self._state, word)

    def _set(self, builder: Builder, word: Value | int, value: Value | int) -> None:
        builder.write(value, self._state, word)

    def _range(self, builder: Builder, position: Value) -> tuple[Value, Value]:
        word = position * 2 + _RANGES
        return self._get(builder, word), self._get(builder, word + 1)

    def _insert(self, builder: Builder, start: Value, size: Value) -> None:
        with builder.if_then(size > 0):
            count = self._get(builder, _COUNT)
            self._set(builder, count * 2 + _RANGES, start)
            self._set(builder, count * 2 + _RANGES + 1, size)
            self._set(builder, _COUNT, count + 1)
            self._set(builder, _IDLE, self._get(builder, _IDLE) + size)

    @contextlib.contextmanager
    def _if_claimed(self, builder: Builder) -> Iterator[None]:
        """Code that is skipped if another thread has the list. It must not return."""
        claim = builder.offset(self._state, _CLAIM, I64)
        was_claimed = builder.index(builder.atomic_rmw("xchg", claim, I64(1), "acquire"))
        with builder.if_then(was_claimed.equals(0)):
            yield
            unused = builder.minimum(self._get(builder, _UNUSED), self._get(builder, _IDLE))
            self._set(builder, _UNUSED, unused)
            builder.atomic_rmw("xchg", claim, I64(0), "release")

    def _emit_remove(self) -> Value:
        """The last range takes the place of the one at this position."""
        builder = self._define("remove", VOID, I64)
        (position,), last = builder.arguments, self._get(builder, _COUNT) - 1
        self._set(builder, _IDLE, self._get(builder, _IDLE) - self._range(builder, position)[1])
        for word, value in enumerate(self._range(builder, last), _RANGES):
            self._set(builder, position * 2 + word, value)
        self._set(builder, _COUNT, last)
        return builder.finish()

    def _emit_unmap_idle(self) -> Value:
        """`(bytes, sign)` starts with the smallest range if the sign is 1, else with the largest.

        Blocks are cut from the start of a range, so it is the end that goes.
        """
        builder = self._define("unmap_idle", VOID, I64, I64)
        wanted, sign = builder.arguments
        with builder.while_loop([wanted]) as ranges:
            (left,), count = ranges.values, self._get(builder, _COUNT)
            ranges.require(builder.and_(left > 0, count > 0))
            with builder.loop(1, count, carried=[0]) as search:
                sizes = [self._range(builder, at)[1] for at in (search.index, *search.values)]
                is_better = sizes[0] * sign < sizes[1] * sign
                search.carry(builder.choose(is_better, search.index, *search.values))
            start, size = self._range(builder, search.values[0])
            kept = builder.maximum(size - left, 0)
            builder.call(self._remove, search.values)
            self._insert(builder, start, kept)
            _unmap(builder, start + kept, size - kept)
            ranges.carry(left - size)
        return builder.finish()

    def _emit_take(self) -> Value:
        builder = self._define("take", I64, I64)
        (wanted,), found = builder.arguments, builder.variable(0)
        with self._if_claimed(builder):
            with builder.loop(0, self._get(builder, _COUNT), carried=[-1, sys.maxsize]) as search:
                (best, least), size = search.values, self._range(builder, search.index)[1]
                fits = builder.and_(size >= wanted, size < least)
                search.carry(
                    builder.choose(fits, search.index, best), builder.choose(fits, size, least)
                )
            with builder.if_else(best >= 0) as (hit, miss):
                with hit:
                    found.set(self._range(builder, best)[0])
                    builder.call(self._remove, [best])
                    self._insert(builder, found.get() + wanted, least - wanted)
                with miss:
                    # With some slack, small ranges stop displacing each other.
                    slack = builder.maximum(_SLACK - wanted, 0)
                    excess = builder.minimum(self._get(builder, _IDLE) - slack, wanted)
                    builder.call(self._unmap_idle, [excess, I64(1)])
        with builder.if_then(found.get().equals(0)):
            found.set(self._map(builder, wanted))
        with builder.if_then(found.get().equals(0), likely=False):
            with self._if_claimed(builder):
                builder.call(self._unmap_idle, [self._get(builder, _IDLE), I64(1)])
            found.set(self._map(builder, wanted))
        builder.ret(found.get())
        return builder.function

    def _map(self, builder: Builder, size: Value) -> Value:
        """Fresh pages, or 0. As for NumPy's arrays, they are huge from twice that size on."""
        is_huge = size >= 2 * _HUGE_PAGE
        spare = builder.choose(is_huge, _HUGE_PAGE, 0)
        access, kind = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        settings = (I32(access), I32(kind), I32(-1), 0)
        mapped = builder.call_named("mmap", I64, 0, size + spare, *settings)
        start = builder.choose(is_huge, (mapped + (_HUGE_PAGE - 1)) & -_HUGE_PAGE, mapped)
        with builder.if_then(builder.and_(mapped.differs(-1), is_huge)):
            with builder.if_then(start > mapped):
                _unmap(builder, mapped, start - mapped)
            _unmap(builder, start + size, mapped + _HUGE_PAGE - start)
            if self._wants_huge_pages:
                builder.call_named("madvise", I32, start, size, I32(mmap.MADV_HUGEPAGE))
        return builder.choose(mapped.differs(-1), start, 0)

    def _emit_give(self) -> Value:
        builder = self._define("give", VOID, I64, I64)
        first, stop = builder.arguments[0], builder.arguments[0] + builder.arguments[1]
        low, high = builder.variable(first), builder.variable(stop)
        with self._if_claimed(builder):
            count = self._get(builder, _COUNT)
            with builder.loop(0, count) as search:
                position = count - 1 - search.index
                start, size = self._range(builder, position)
                with builder.if_then(builder.or_((start + size).equals(first), start.equals(stop))):
                    low.set(builder.minimum(low.get(), start))
                    high.set(builder.maximum(high.get(), start + size))
                    builder.call(self._remove, [position])
            with builder.if_then(self._get(builder, _COUNT) < _MOST_RANGES):
                self._insert(builder, low.get(), high.get() - low.get())
                low.set(high.get())
        with builder.if_then(low.get() < high.get()):
            _unmap(builder, low.get(), high.get() - low.get())
        return builder.finish()

    def _excess(self, builder: Builder) -> Value:
        return builder.read_atomic(self._state, _IDLE) - KEPT

    def _goes_on(self, builder: Builder) -> Value:
        return builder.read_atomic(self._state, _ENDS).equals(0)

    def _end(self, builder: Builder) -> None:
        builder.atomic_rmw("xchg", builder.offset(self._state, _ENDS, I64), I64(1), "seq_cst")

    def _emit_reaper(self) -> Value:
        """The thread, which ends once there is no excess, or when it is told to."""
        builder = self._define("reaper", POINTER, POINTER)
        with builder.while_loop() as periods:
            periods.require(self._goes_on(builder))
            with builder.loop(0, _IDLE_NAPS) as naps:
                naps.require(self._goes_on(builder))
                _sleep(builder, _NAP)
            with self._if_claimed(builder):
                unused = builder.minimum(self._get(builder, _UNUSED), self._excess(builder))
                builder.call(self._unmap_idle, [unused, I64(-1)])
                self._set(builder, _UNUSED, self._get(builder, _IDLE))
                with builder.if_then(self._excess(builder) <= 0):
                    self._end(builder)
        builder.ret(NULL)
        return builder.function

    def _emit_join(self) -> Value:
        """End this process's thread, if it has one. The caller has claimed the list."""
        builder = self._define("join", VOID)
        with builder.if_then(self._get(builder, _OWNER).equals(_process(builder))):
            self._end(builder)
            _join(builder, self._get(builder, _THREAD))
        self._set(builder, _OWNER, 0)
        return builder.finish()

    def _emit_start(self, reaper: Value) -> Value:
        """Start the thread unless this process has it, and say whether it now has."""
        builder = self._define("start", I64)
        process = _process(builder)
        is_ours = self._get(builder, _OWNER).equals(process)
        with builder.if_then(builder.and_(is_ours, self._goes_on(builder))):
            builder.ret(I64(1))
        builder.call(self._join, [])
        self._set(builder, _ENDS, 0)
        attributes, blocked, previous, thread = (
            builder.stack(I8, _OPAQUE_BYTES, align=16) for _ in range(4)
        )
        builder.call_named("pthread_attr_init", I32, attributes)
        builder.call_named("pthread_attr_setstacksize", I32, attributes, _STACK_BYTES)
        # It inherits this mask, so signals go to the program's own threads.
        builder.call_named("sigfillset", I32, blocked)
        builder.call_named("pthread_sigmask", I32, I32(int(signal.SIG_SETMASK)), blocked, previous)
        body = builder.offset(reaper, 0)
        status = builder.call_named("pthread_create", I32, thread, attributes, body, NULL)
        builder.call_named("pthread_sigmask", I32, I32(int(signal.SIG_SETMASK)), previous, NULL)
        builder.call_named("pthread_attr_destroy", I32, attributes)
        with builder.if_then(builder.icmp_signed("!=", status, I32(0))):
            builder.ret(I64(0))
        self._set(builder, _THREAD, builder.read(I64, thread))
        self._set(builder, _OWNER, process)
        self._set(builder, _UNUSED, self._get(builder, _IDLE))
        builder.ret(I64(1))
        return builder.function

    def _emit_settle(self, start: Value) -> None:
        builder = define(self._module, SETTLE, VOID, [POINTER])
        (repeats,) = builder.arguments
        with builder.if_then(self._excess(builder) > 0), self._if_claimed(builder):
            is_watched = builder.variable(0)
            with builder.if_then(builder.read(I64, repeats).differs(0)):
                is_watched.set(builder.call(start, []))
            builder.write(1, repeats)
            with builder.if_then(is_watched.get().equals(0)):
                builder.call(self._unmap_idle, [self._excess(builder), I64(-1)])
        builder.ret_void()

    def _emit_trim(self) -> None:
        builder = define(self._module, TRIM, VOID, [])
        with self._if_claimed(builder):
            builder.call(self._unmap_idle, [self._excess(builder), I64(-1)])
            self._set(builder, _RESULTS_REPEAT, 0)
        builder.ret_void()

    def _emit_before_fork(self) -> None:
        """The wait has an end, since a fork that Python did not see may have left a claim."""
        builder = define(self._module, BEFORE_FORK, VOID, [])
        is_done = builder.variable(0)
        with builder.loop(0, _MOST_PAUSES) as tries:
            tries.require(is_done.get().equals(0))
            with builder.if_then(tries.index > 0):
                _sleep(builder, _PAUSE)
            with self._if_claimed(builder):
                builder.call(self._join, [])
                builder.call(self._unmap_idle, [self._excess(builder), I64(-1)])
                is_done.set(1)
        builder.ret_void()

    def _emit_in_child(self) -> None:
        """If another thread had the list, it may be half changed, so the child starts a new one."""
        builder = define(self._module, IN_CHILD, VOID, [])
        with builder.if_then(self._get(builder, _CLAIM).differs(0)):
            for word in (_COUNT, _IDLE, _UNUSED, _CLAIM):
                self._set(builder, word, 0)
        self._set(builder, _OWNER, 0)
        builder.ret_void()


def _process(builder: Builder) -> Value:
    return builder.index(builder.sext(builder.call_named("getpid", I32), I64))


def _sleep(builder: Builder, nanoseconds: int) -> None:
    builder.call_named("nanosleep", I32, builder.words([0, nanoseconds]), NULL)


def succeeds(builder: Builder, name: str, *operands: Value) -> Value:
    """Call a C function whose status is 0 on success."""
    return builder.icmp_signed("==", builder.call_named(name, I32, *operands), I32(0))


def _join(builder: Builder, thread: Value) -> None:
    """Linux still counts a thread for a moment after a join: for as long as its clock is there."""
    if sys.platform != "linux":
        builder.call_named("pthread_join", I32, thread, NULL)
        return
    clock, time = builder.stack(I32), builder.stack(I64, 2)
    has_clock = succeeds(builder, "pthread_getcpuclockid", thread, clock)
    builder.call_named("pthread_join", I32, thread, NULL)
    with builder.if_then(has_clock), builder.loop(0, _MOST_PAUSES) as tries:
        tries.require(succeeds(builder, "clock_gettime", builder.read(I32, clock), time))
        _sleep(builder, _PAUSE)


def _unmap(builder: Builder, start: Value, size: Value) -> None:
    builder.call_named("munmap", I32, start, size)
