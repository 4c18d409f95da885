"""Shares among threads a loop whose iterations are independent, but too irregular for a kernel.

Its cost is unknown, so the caller starts alone, and calls in the others once it has done enough
work. A thread that fails a check leaves the details for the caller, which alone talks to the host.

By then other threads may have run later iterations. Where the order of faults matters, all from the
first unfinished iteration on is undone (see `loops.passes.backups`), and the caller goes on alone
from it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from numfuse.backends.codegen import tiling
from numfuse.backends.codegen.closures import Captures, define_task, pack_context, unpack_context
from numfuse.backends.codegen.flow import WORK_BETWEEN_POLLS, Flow, call_poll, step_work
from numfuse.backends.codegen.kernels import identify
from numfuse.backends.codegen.llvm.builder import (
    I8,
    I32,
    I64,
    NULL,
    POINTER,
    Builder,
    Value,
    define,
)
from numfuse.backends.codegen.nests import emit_nest
from numfuse.backends.codegen.runtime import pool
from numfuse.backends.codegen.schedule import volume
from numfuse.backends.codegen.storage import Storage
from numfuse.ir import dims
from numfuse.ir.shapes import at_most
from numfuse.ir.sizes import guess
from numfuse.loops.ir.expressions import Slot
from numfuse.loops.ir.program import (
    Assign,
    Branch,
    Callback,
    Kernel,
    Repeat,
    Step,
    Unwind,
    blocks_of,
    cold_blocks_of,
    exit_of,
    nests_of,
    private_slots,
    walk,
    walk_with_cold,
)
from numfuse.loops.passes.backups import backups
from numfuse.loops.passes.dependence import defined_in, has_independent_iterations
from numfuse.ops.control import FOREVER

# Any other outcome is the site of a failed check.
FINISHED, _INTERRUPTED, _FAILED_AHEAD = -1, -2, -3
# The words that the threads share. `_NEXT` is written often, so it starts a cache line of its own.
_OUTCOME, _EXIT, _UNFINISHED, _NEXT, _BUSY, _WORDS = 0, 1, 2, 16, 17, 32
_FEW_ITERATIONS = 15
_MOST_PRIVATE_BYTES = 1 << 14  # They are on the stack.
_USUAL_ITERATIONS = 64  # Of a `while` loop.
_FEWEST_CHUNKS = 8  # For each thread.


def plan_sharing(loop: Repeat, users: Counter[Slot]) -> list[Slot] | None:
    """The slots of which each thread needs its own, if the loop can be shared and may be long."""
    if loop.carried or loop.is_indivisible or at_most(loop.count, _FEW_ITERATIONS):
        return None
    if not all(map(_fits, walk(loop.body))):
        return None
    cold = [block for step in walk(loop.body) for block in cold_blocks_of(step)]
    if not all(_is_plain(step) for block in cold for step in walk_with_cold(block)):
        return None
    private = private_slots(loop, users)
    exits = filter(None, map(exit_of, walk_with_cold(loop.body)))
    if any(slot in private for exit in exits for slot in exit.operands):
        return None  # The host would read it after the thread's stack has gone.
    sizes = [slot.nbytes for slot in private if slot.size is not None]
    if len(sizes) < len(private) or sum(sizes) > _MOST_PRIVATE_BYTES:
        return None
    is_long = _likely_work(loop) >= tiling.PARALLEL_WORK
    return private if is_long and has_independent_iterations(loop, private) else None


def _fits(step: Step) -> bool:
    work = step.nests[0].work if isinstance(step, Kernel) else 0
    return _is_plain(step) and (tiling.is_small(work) or not isinstance(work, int))


def _is_plain(step: Step) -> bool:
    """Whether it needs nothing of the main function."""
    if isinstance(step, Kernel):
        return not step.depth
    if isinstance(step, Callback):
        return step.unless is not None and not any(isinstance(at, Slot) for at in step.operands)
    return isinstance(step, Assign | Branch | Repeat)


def _likely_work(step: Step) -> int:
    inner = sum(_likely_work(item) for block in blocks_of(step) for item in block.steps)
    if isinstance(step, Repeat):
        return inner * (_USUAL_ITERATIONS if step.count == FOREVER else guess(step.count))
    points = sum(nest.cost * volume(nest, range(len(nest.sizes))) for nest in nests_of(step))
    return inner + (points or guess(step_work(step)))


def _goes_on(builder: Builder, shared: Value) -> Value:
    return builder.read_atomic(shared, _OUTCOME).equals(FINISHED)


def _add(builder: Builder, shared: Value, word: int, amount: Value | int) -> Value:
    """Gives the old value."""
    pointer = builder.offset(shared, word, I64)
    return builder.index(builder.atomic_rmw("add", pointer, builder.index(amount), "seq_cst"))


def _conclude(builder: Builder, shared: Value, outcome: int) -> Value:
    """Set the outcome, and say whether this was the first to."""
    return builder.try_exchange(shared, I64(FINISHED), I64(outcome))


def _listen(builder: Builder, shared: Value, host: Value) -> None:
    """Poll, in the thread that has the host. An interruption overrides a failed check."""
    is_listening = builder.and_(builder.is_not_null(host), _goes_on(builder, shared))
    with builder.if_then(is_listening), builder.if_then(call_poll(builder, host).differs(0)):
        builder.atomic_rmw("xchg", shared, I64(_INTERRUPTED), "seq_cst")


class _Run(Flow):
    """`run(*captures, shared, words, saved words, host, reports, first, stop, budget)`.

    It returns the budget that is left. Unless it `reports`, a failure is only noted.
    """

    def __init__(self, caller: Flow, captures: Captures, private: Sequence[Slot]) -> None:
        module, parameters = caller.builder.module, [*captures.types, *[POINTER] * 4, *[I64] * 4]
        name = f"iterations{len(module.globals)}"
        builder = define(module, name, I64, parameters, internal=True, attributes=["noinline"])
        for argument in builder.function.args[: len(captures.slots)]:
            argument.add_attribute("noalias")
        own = [builder.stack(I8, (slot.size or 1) * slot.dtype.itemsize, 16) for slot in private]
        everything = Captures([*private, *captures.slots], captures.symbols)
        frame = everything.frame(builder, caller.frame.options, [*own, *builder.arguments])
        super().__init__(frame, caller.sites)
        self.shared, self.words, self.saved_words, self.host = builder.arguments[-8:-4]
        self.reports = builder.arguments[-4]

    def emit(self, loop: Repeat) -> Value:
        first, stop, budget = self.builder.arguments[-3:]
        self.budget.set(budget)
        self.loop_work.append(1)
        with self.builder.loop(first, stop) as iterations:
            self.frame.symbols[loop.index] = iterations.index
            self._block(loop.body)
            self.budget.set(self.budget.get() - self.loop_work.pop())
            self._poll(None)
        self.builder.ret(self.budget.get())
        return self.builder.function

    def _fail(self, check: Callback) -> None:
        builder = self.builder
        with builder.if_then(self.reports.equals(0)):
            _conclude(builder, self.shared, _FAILED_AHEAD)
            builder.ret(I64(0))
        self._cold(check.fallback)
        with builder.if_then(_conclude(builder, self.shared, len(self.sites))):
            self._describe(check, self.words)
            if check.exit:
                self._cold(check.exit.block)
                builder.write(self._describe(check.exit, self.saved_words), self.shared, _EXIT)
        builder.ret(I64(0))

    def _may_stop(self, exit: Unwind | None) -> None:
        _listen(self.builder, self.shared, self.host)
        with self.builder.if_then(
            self.builder.read_atomic(self.shared, _OUTCOME).differs(FINISHED)
        ):
            self.builder.ret(I64(0))


def _define_task(caller: Flow, captures: Captures, run: Value) -> Value:
    builder = define_task(caller.frame, "share", [POINTER, I64, I64])
    context, _, thread = builder.arguments
    fields = unpack_context(builder, context, [*captures.types, *[POINTER] * 4, I64, I64, I64])
    *values, shared, words, saved_words, host, reports, count, length = fields
    host = builder.select(thread.equals(0), host, NULL)
    arguments = [*values, shared, words, saved_words, host, reports]
    _add(builder, shared, _BUSY, 1)
    with builder.while_loop([WORK_BETWEEN_POLLS]) as chunks:
        chunks.require(_goes_on(builder, shared))
        first = _add(builder, shared, _NEXT, length)
        chunks.require(builder.icmp_unsigned("<", first, count))
        stop = first + builder.minimum(length, count - first)
        left = builder.call(run, [*arguments, first, stop, *chunks.values])
        with builder.if_then(builder.not_(_goes_on(builder, shared)), likely=False):
            builder.atomic_rmw("min", builder.offset(shared, _UNFINISHED, I64), first, "seq_cst")
        chunks.carry(left)
    _add(builder, shared, _BUSY, -1)
    # Another thread may be in an endless iteration, so the caller goes on polling.
    with builder.while_loop() as waiting:
        waiting.require(builder.and_(thread.equals(0), builder.read_atomic(shared, _BUSY) > 0))
        _listen(builder, shared, host)
        builder.call_named("sched_yield", I32)
    return builder.finish()


class _Undo:
    """Emits the copies that let the iterations from any one on be undone."""

    def __init__(
        self, caller: Flow, storage: Storage, loop: Repeat, private: Sequence[Slot], is_rerun: bool
    ) -> None:
        self._backups = backups(loop, private, is_rerun)
        arrays = [(item.shape, item.copy.dtype.itemsize) for item in self._backups]
        pointers = storage.scratch(caller.frame, arrays, 1)[0] if arrays else []
        own = {item.copy: at for item, at in zip(self._backups, pointers, strict=True)}
        self._frame = replace(
            caller.frame, pointer=lambda at: own[at] if at in own else storage.pointer(at), tags={}
        )

    def save(self) -> None:
        for item in self._backups:
            emit_nest(self._frame, item.save())

    def restore(self, first: Value) -> None:
        symbol = dims.Symbol(low=0)
        self._frame.symbols[symbol] = first
        for item in self._backups:
            emit_nest(self._frame, item.restore(dims.of(symbol)))


class SharedLoop(NamedTuple):
    outcome: Value
    exit: Value  # The site of a failed check's frame state, or a negative number.
    done: Value  # After Ctrl-C, how many iterations are complete.
    work: Value  # Roughly.


def share_loop(
    caller: Flow,
    storage: Storage,
    loop: Repeat,
    private: Sequence[Slot],
    host: Value,
    words: Sequence[Value],
) -> SharedLoop:
    """Emit the loop. A failed check leaves its details and its frame state in the two `words`."""
    builder, (_, used), inner = caller.builder, identify(loop), defined_in(loop)
    captures = Captures(
        [slot for slot in used.slots if slot not in private],
        [symbol for symbol in used.symbols if symbol not in inner],
    )
    checks = (step for step in walk_with_cold(loop.body) if isinstance(step, Callback))
    keeps_order = any(check.node.op.state for check in checks)
    run = _Run(caller, captures, private).emit(loop)
    shared, count = builder.stack(I64, _WORDS, align=64), caller.frame.dim(loop.count)
    arguments, threads = [*captures.values(caller.frame), shared, *words, host], storage.threads
    builder.write(FINISHED, shared, _OUTCOME)
    builder.write(-1, shared, _EXIT)

    def read(word: int) -> Value:
        return builder.read(I64, shared, word)

    def is_unfinished(done: Value) -> Value:
        return builder.and_(done < count, read(_OUTCOME).equals(FINISHED))

    def run_alone(first: Value, stop: Value) -> Value:
        builder.write(first, shared, _UNFINISHED)
        left = builder.call(run, [*arguments, I64(1), first, stop, I64(WORK_BETWEEN_POLLS)])
        return builder.index(left)

    with builder.while_loop([0, 0]) as alone:
        done, work = alone.values
        alone.require(builder.and_(is_unfinished(done), work < tiling.PARALLEL_WORK))
        stop = done + builder.minimum(done // 2 + 1, count - done)
        alone.carry(stop, work + (WORK_BETWEEN_POLLS - run_alone(done, stop)))
    with builder.if_then(is_unfinished(done)):
        longest = (count - done) // (threads * _FEWEST_CHUNKS)
        length = builder.maximum(builder.minimum(done * tiling.TASK_WORK // work, longest), 1)
        for word, start in ((_NEXT, done), (_BUSY, 0), (_UNFINISHED, count)):
            builder.write(start, shared, word)
        undo = _Undo(caller, storage, loop, private, keeps_order)
        undo.save()
        context = pack_context(builder, [*arguments, I64(int(not keeps_order)), count, length])
        pool.call_parallel(builder, _define_task(caller, captures, run), context, threads)
        with builder.if_then(read(_OUTCOME).differs(FINISHED), likely=False):
            first = builder.minimum(read(_UNFINISHED), read(_NEXT))
            builder.write(first, shared, _UNFINISHED)
            undo.restore(first)
            with builder.if_then(read(_OUTCOME).equals(_FAILED_AHEAD)):
                builder.write(FINISHED, shared, _OUTCOME)
                run_alone(first, count)
    spent = builder.choose(done < count, WORK_BETWEEN_POLLS, work)
    return SharedLoop(read(_OUTCOME), read(_EXIT), read(_UNFINISHED), spent)
