"""Scalar code, with its branches, loops and checks, inside one kernel."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Collection, Sequence

from numfuse.backends.codegen.flow import Flow
from numfuse.backends.codegen.llvm.builder import I8, I64
from numfuse.backends.codegen.nests import emit_nest
from numfuse.backends.cuda.steps import Launch, launch
from numfuse.backends.cuda.thread import THREADS, WARP, WIDEST, Thread, coordinates
from numfuse.ir import dims
from numfuse.ir.dims import Symbol
from numfuse.ir.graph import Value, values_in
from numfuse.ir.shapes import at_most, ceiling
from numfuse.loops.ir.expressions import Slot
from numfuse.loops.ir.program import (
    Assign,
    Block,
    Branch,
    Callback,
    Kernel,
    Repeat,
    Step,
    Swap,
    Unwind,
    blocks_of,
    is_scalar_code,
    private_slots,
    slots_of,
    walk,
    written_slots,
)
from numfuse.loops.passes.dependence import defined_in, has_independent_iterations

DETAILS = 16  # In bytes, from the status to the first detail of a failed check, and to each next.
MOST_WORK = 512  # One thread does so much in less time than a launch takes.
_MOST_SWAPPED = 64
_MOST_PRIVATE_BYTES = 1 << 12


def fits_one_thread(step: Step, ragged: Collection[Symbol] = ()) -> bool:
    """Whether a step of a loop or branch is better off in that kernel than in one of its own.

    A nest whose length depends on a symbol in `ragged` is taken to be short.
    """
    match step:
        case Kernel(nests, scratch=()) if not is_scalar_code(step):
            return all(
                at_most(nest.work, MOST_WORK) or any(at in ragged for at in values_in(nest.sizes))
                for nest in nests
            )
        case Callback():
            return step.unless is not None and not slots_of(step)
        case Swap(first):
            return first.size is not None and first.size <= _MOST_SWAPPED
        case Branch() | Repeat():
            inner = (item for block in blocks_of(step) for item in block.steps)
            return all(fits_one_thread(item, ragged) for item in inner)
    return is_scalar_code(step)


def private_to_iterations(loop: Repeat, users: Counter[Slot]) -> list[Slot] | None:
    """The slots of which each thread needs its own, if a thread can take each iteration."""
    if loop.carried or at_most(loop.count, WARP - 1) or not fits_one_thread(loop, defined_in(loop)):
        return None
    private = private_slots(loop, users)
    sizes = [slot.nbytes for slot in private if slot.size is not None]
    swapped = {at for step in walk(loop.body) if isinstance(step, Swap) for at in slots_of(step)}
    if len(sizes) < len(private) or sum(sizes) > _MOST_PRIVATE_BYTES or swapped - {*private}:
        return None
    return private if has_independent_iterations(loop, private) else None


class Checks:
    """The checks that kernels make. The first to fail leaves its number and details in `status`."""

    def __init__(self, status: Slot) -> None:
        self.status = status
        self.steps: list[Callback] = []

    @property
    def size(self) -> int:
        return DETAILS * (1 + max((len(step.operands) for step in self.steps), default=0))


class _Code(Flow):
    def __init__(self, thread: Thread, checks: Checks) -> None:
        super().__init__(thread.frame, [])
        self.thread, self.checks = thread, checks

    def run(self, steps: Sequence[Step]) -> None:
        self._block(Block(list(steps)))

    def _step(self, step: Step) -> None:
        match step:
            case Assign(is_hidden=True):
                super()._step(dataclasses.replace(step, is_hidden=False))
            case Kernel(nests):
                for nest in nests:
                    emit_nest(self.frame, nest)
            case Swap():  # The host holds the pointers, so it is the contents that change places.
                first, second = self.thread.row(step.first), self.thread.row(step.second)
                with self.builder.loop(0, step.first.size) as loop:
                    first[loop.index], second[loop.index] = second[loop.index], first[loop.index]
            case _:
                super()._step(step)

    def _fail(self, check: Callback) -> None:
        builder, status = self.builder, self.thread.pointers[self.checks.status]
        number = I64(self.checks.steps.index(check) + 1)
        is_first = builder.extract_value(builder.cmpxchg(status, I64(0), number, "monotonic"), 1)
        with builder.if_then(is_first):
            self._describe(check, builder.offset(status, DETAILS))
        builder.ret_void()

    def _may_stop(self, exit: Unwind | None) -> None:
        """Nothing can interrupt a kernel."""


def _launch(name: str, steps: Sequence[Step], checks: Checks, private: Sequence[Slot]) -> Launch:
    inner = list(walk(Block(list(steps))))
    own = [step for step in inner if isinstance(step, Callback)]
    checks.steps += own

    def emit(thread: Thread) -> None:
        _Code(thread, checks).run(steps)

    made = launch(name, 1, emit, steps, details=tuple(map(id, own)), own=private)
    # Arrays whose lives do not overlap may share memory, and here their steps share a kernel.
    return dataclasses.replace(made, read_only=frozenset(), has_checks=bool(own))


def in_one_thread(steps: Sequence[Step], checks: Checks, results: Sequence[Value]) -> Launch:
    made = _launch("scalars", steps, checks, ())
    return dataclasses.replace(made, threads=1, results=tuple(results))


def _also_independent(loop: Repeat, private: Sequence[Slot]) -> list[Repeat]:
    """The loop, and those nested in it whose iterations can have a thread each too."""
    loops, varying, written = [loop], defined_in(loop), written_slots(loop)
    while loops[-1].body.steps:
        *before, inner = loops[-1].body.steps
        # Each thread repeats what comes before, so that must neither write nor see writes.
        if not isinstance(inner, Repeat) or not all(
            isinstance(step, Assign | Callback) and written.isdisjoint(slots_of(step))
            for step in before
        ):
            break
        own = [slot for slot in private if slot not in inner.slots]
        if varying.intersection(values_in([inner.count])) or not (
            has_independent_iterations(inner, own)
        ):
            break
        loops.append(inner)
    return loops


def thread_per_iteration(loop: Repeat, checks: Checks, private: Sequence[Slot]) -> Launch:
    loops = _also_independent(loop, private)
    counts = [dims.maximum(item.count, 1) for item in loops]

    def emit(thread: Thread) -> None:
        builder, frame = thread.builder, thread.frame
        for slot in private:
            size = (slot.size or 1) * slot.dtype.itemsize
            thread.pointers[slot] = builder.stack(I8, size, WIDEST)
        total = frame.dim(dims.product(counts))
        with contextlib.ExitStack() as stack:
            number = stack.enter_context(builder.loop(thread.grid_rank, total, thread.grid_size))
            for item, index in zip(loops, coordinates(frame, number.index, counts), strict=True):
                frame.symbols[item.index] = index
                stack.enter_context(builder.if_then(index < frame.dim(item.count)))
                _Code(thread, checks).run(item.body.steps[: None if item is loops[-1] else -1])

    made = _launch("iterations", [loop], checks, private)
    return dataclasses.replace(made, blocks=ceiling(dims.product(counts), THREADS), emit=emit)
