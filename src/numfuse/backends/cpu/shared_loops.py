"""Shares among threads a loop whose iterations are independent, but too irregular for a kernel.

Its cost is unknown, so the caller starts alone, and calls in the others once it has done enough
work. A thread that fails a check leaves the details for the caller, which alone talks to the host.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from numfuse.backends.cpu import pool, tiling
from numfuse.backends.cpu.closures import Captures, define_task, pack_context, unpack_context
from numfuse.backends.cpu.flow import WORK_BETWEEN_POLLS, Flow, call_poll, step_work
from numfuse.backends.cpu.kernels import identify
from numfuse.backends.cpu.schedule import guess, volume
from numfuse.backends.llvm.builder import I8, I32, I64, NULL, POINTER, Builder, Value, define
from numfuse.loops.dependence import defined_in, has_independent_iterations
from numfuse.loops.expressions import Slot
from numfuse.loops.program import (
    Assign,
    Branch,
    Callback,
    Kernel,
    Repeat,
    Step,
    blocks_of,
    nests_of,
    private_slots,
    slots_of,
    walk,
)
from numfuse.ops.control import FOREVER
from numfuse.passes.fusion import at_most

FINISHED, _INTERRUPTED = -1, -2  # Any other outcome is the site of a failed check.
# The words that the threads share. The second is written often, so it has a cache line to itself.
_OUTCOME, _NEXT, _BUSY, _WORDS = 0, 16, 17, 32
_FEW_ITERATIONS = 15
_MOST_PRIVATE_BYTES = 1 << 14  # They are on the stack.
_USUAL_ITERATIONS = 64  # Of a `while` loop.
_FEWEST_CLAIMS = 8  # For each thread.


def plan_sharing(loop: Repeat, users: Counter[Slot]) -> list[Slot] | None:
    """The slots of which each thread needs its own, if the loop can be shared and may be long."""
    if loop.carried or at_most(loop.count, _FEW_ITERATIONS) or not all(map(_fits, walk(loop.body))):
        return None
    private = private_slots(loop, users)
    sizes = [slot.size * slot.dtype.itemsize for slot in private if slot.size is not None]
    if len(sizes) < len(private) or sum(sizes) > _MOST_PRIVATE_BYTES:
        return None
    is_long = _likely_work(loop) >= tiling.PARALLEL_WORK
    return private if is_long and has_independent_iterations(loop, private) else None


def _fits(step: Step) -> bool:
    if isinstance(step, Kernel):
        work = step.nests[0].work
        return not step.depth and (tiling.is_small(work) or not isinstance(work, int))
    if isinstance(step, Callback):
        return step.unless is not None and not slots_of(step)
    return isinstance(step, Assign | Branch | Repeat)


def _likely_work(step: Step) -> int:
    inner = sum(_likely_work(item) for block in blocks_of(step) for item in block.steps)
    if isinstance(step, Repeat):
        return inner * (_USUAL_ITERATIONS if step.count == FOREVER else guess(step.count))
    points = sum(nest.cost * volume(nest, range(len(nest.sizes))) for nest in nests_of(step))
    return inner + (points or guess(step_work(step)))


def _read(builder: Builder, shared: Value, word: int) -> Value:
    return builder.index(
        builder.load_atomic(builder.offset(shared, word, I64), "seq_cst", 8, typ=I64)
    )


def _add(builder: Builder, shared: Value, word: int, amount: Value | int) -> Value:
    """Gives the old value."""
    pointer = builder.offset(shared, word, I64)
    return builder.index(builder.atomic_rmw("add", pointer, builder.index(amount), "seq_cst"))


def _conclude(builder: Builder, shared: Value, outcome: int) -> Value:
    """Set the outcome, and say whether this was the first to."""
    both = builder.cmpxchg(shared, I64(FINISHED), I64(outcome), "seq_cst")
    return builder.extract_value(both, 1)


def _listen(builder: Builder, shared: Value, host: Value) -> None:
    """Poll, in the thread that has the host. An interruption overrides a failed check."""
    is_listening = builder.icmp_unsigned("!=", host, NULL)
    with (
        builder.if_then(
            builder.and_(is_listening, _read(builder, shared, _OUTCOME).equals(FINISHED))
        ),
        builder.if_then(call_poll(builder, host).differs(0)),
    ):
        builder.atomic_rmw("xchg", shared, I64(_INTERRUPTED), "seq_cst")


class _Run(Flow):
    """`run(*captures, shared, words, host, first, stop, budget)`, which returns the budget left."""

    def __init__(self, caller: Flow, captures: Captures, private: Sequence[Slot]) -> None:
        module, parameters = caller.builder.module, [*captures.types, *[POINTER] * 3, *[I64] * 3]
        name = f"iterations{len(module.globals)}"
        builder = define(module, name, I64, parameters, internal=True, attributes=["noinline"])
        for argument in builder.function.args[: len(captures.slots)]:
            argument.add_attribute("noalias")
        own = [builder.stack(I8, (slot.size or 1) * slot.dtype.itemsize, 16) for slot in private]
        everything = Captures([*private, *captures.slots], captures.symbols)
        frame = everything.frame(builder, caller.frame.options, [*own, *builder.arguments])
        super().__init__(frame, caller.sites)
        self.shared, self.words, self.host = builder.arguments[-6:-3]

    def emit(self, loop: Repeat) -> Value:
        first, stop, budget = self.builder.arguments[-3:]
        self.budget.set(budget)
        self.loop_work.append(1)
        with self.builder.loop(first, stop) as iterations:
            self.frame.symbols[loop.index] = iterations.index
            self._block(loop.body)
            self._poll(self.loop_work.pop())
        self.builder.ret(self.budget.get())
        return self.builder.function

    def _fail(self, check: Callback) -> None:
        with self.builder.if_then(_conclude(self.builder, self.shared, len(self.sites))):
            self._describe(check, self.words)
        self.builder.ret(I64(0))

    def _may_stop(self) -> None:
        _listen(self.builder, self.shared, self.host)
        with self.builder.if_then(_read(self.builder, self.shared, _OUTCOME).differs(FINISHED)):
            self.builder.ret(I64(0))


def _define_task(caller: Flow, captures: Captures, run: Value) -> Value:
    builder = define_task(caller.frame, "share", [POINTER, I64, I64])
    context, _, thread = builder.arguments
    fields = unpack_context(builder, context, [*captures.types, *[POINTER] * 3, I64, I64])
    *values, shared, words, host, count, length = fields
    host = builder.select(thread.equals(0), host, NULL)
    _add(builder, shared, _BUSY, 1)
    with builder.while_loop([WORK_BETWEEN_POLLS]) as claims:
        first = _add(builder, shared, _NEXT, length)
        goes_on = _read(builder, shared, _OUTCOME).equals(FINISHED)
        claims.require(builder.and_(goes_on, builder.icmp_unsigned("<", first, count)))
        stop = first + builder.minimum(length, count - first)
        claims.carry(builder.call(run, [*values, shared, words, host, first, stop, *claims.values]))
    _add(builder, shared, _BUSY, -1)
    # Another thread may be in an endless iteration, so the caller goes on polling.
    with builder.while_loop() as waiting:
        waiting.require(builder.and_(thread.equals(0), _read(builder, shared, _BUSY) > 0))
        _listen(builder, shared, host)
        builder.call_named("sched_yield", I32)
    builder.ret_void()
    return builder.function


def share_loop(
    caller: Flow, loop: Repeat, private: Sequence[Slot], host: Value, words: Value, threads: int
) -> tuple[Value, Value]:
    """Emit the loop. Gives its outcome, and roughly how much work it did."""
    builder, (_, used), inner = caller.builder, identify(loop), defined_in(loop)
    captures = Captures(
        [slot for slot in used.slots if slot not in private],
        [symbol for symbol in used.symbols if symbol not in inner],
    )
    run = _Run(caller, captures, private).emit(loop)
    shared, count = builder.stack(I64, _WORDS, align=64), caller.frame.dim(loop.count)
    arguments = [*captures.values(caller.frame), shared, words, host]
    builder.write(FINISHED, shared, _OUTCOME)

    def is_unfinished(done: Value) -> Value:
        return builder.and_(done < count, builder.read(I64, shared, _OUTCOME).equals(FINISHED))

    with builder.while_loop([0, 0]) as alone:
        done, work = alone.values
        alone.require(builder.and_(is_unfinished(done), work < tiling.PARALLEL_WORK))
        stop = done + builder.minimum(done // 2 + 1, count - done)
        left = builder.call(run, [*arguments, done, stop, I64(WORK_BETWEEN_POLLS)])
        alone.carry(stop, work + (WORK_BETWEEN_POLLS - builder.index(left)))
    with builder.if_then(is_unfinished(done)):
        longest = (count - done) // (threads * _FEWEST_CLAIMS)
        length = builder.maximum(builder.minimum(done * tiling.TASK_WORK // work, longest), 1)
        builder.write(done, shared, _NEXT)
        builder.write(0, shared, _BUSY)
        context = pack_context(builder, [*arguments, count, length])
        pool.call_parallel(builder, _define_task(caller, captures, run), context, threads)
    return builder.read(I64, shared, _OUTCOME), builder.choose(
        done < count, WORK_BETWEEN_POLLS, work
    )
