"""Emits a tile step, whose tiles threads share: see `loops.ir.tiles`.

The body becomes a function that runs a range of tiles on one thread, with that thread's private
slots. Where the work is unknown, the caller starts alone, and calls in the others once it has done
enough. A thread that fails a check leaves the details for the caller, which has the host.

By then other threads may have run later tiles. Where the order of faults matters, all from the
first unfinished tile on is undone (see `loops.passes.backups`), and the caller goes on alone from
it.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from numfuse.backends.codegen import matmul, tiling
from numfuse.backends.codegen.closures import Captures, define_task, pack_context, unpack_context
from numfuse.backends.codegen.flow import WORK_BETWEEN_POLLS, Flow, call_poll, step_work
from numfuse.backends.codegen.kernels import emit_sweep
from numfuse.backends.codegen.library_calls import LibraryCalls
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
from numfuse.backends.codegen.llvm.evaluator import Environment
from numfuse.backends.codegen.nests import emit_nest
from numfuse.backends.codegen.runtime import pool
from numfuse.backends.codegen.storage import OUT_OF_MEMORY, Storage
from numfuse.backends.codegen.tile_planning import bounds_of, captures_of, rooms
from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape
from numfuse.ir.shapes import ceiling, static_size
from numfuse.ir.sizes import guess
from numfuse.loops.ir.expressions import Literal, Load, Place, Slot, combined
from numfuse.loops.ir.program import (
    Block,
    Callback,
    Kernel,
    Nest,
    Product,
    Repeat,
    Reserve,
    RoutineCall,
    Step,
    Store,
    Swap,
    Tiles,
    Unwind,
    blocks_of,
    walk,
    walk_with_cold,
)
from numfuse.loops.passes.backups import Backup, backups
from numfuse.loops.passes.buffers import ALIGNMENT
from numfuse.ops.reductions import identity

# Any other outcome is the site of a failed check.
FINISHED, _INTERRUPTED, _FAILED_AHEAD = -1, -2, -3
# The words that the threads share. `_NEXT` is written often, so it starts a cache line of its own.
_OUTCOME, _EXIT, _UNFINISHED, _STARVED, _ALONE, _NEXT, _BUSY, _WORDS = 0, 1, 2, 3, 4, 16, 17, 32
_MOST_STACK_BYTES = 1 << 14
_MOST_TRIPS = 256  # That a loop is taken to have.
_SLIGHT = 100
_FEWEST_CHUNKS = 8  # For each thread.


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


def _lines(slot: Slot, shape: Shape) -> Dim:
    """Those of the cache that one copy of an array takes, with one that parts it from the next."""
    return ceiling(dims.product(shape) * slot.dtype.itemsize, ALIGNMENT) + 1


def _minor_kernels(step: Tiles) -> set[int]:
    """The ids of those that are likely to do next to none of the work, and deserve little code."""

    def shares(block: Block, runs: int) -> Iterator[tuple[int, int]]:
        for inner in block.steps:
            if isinstance(inner, Kernel):
                yield id(inner), runs * max(guess(step_work(inner)), 1)
            for body in blocks_of(inner):
                trips = min(guess(inner.count), _MOST_TRIPS) if isinstance(inner, Repeat) else 1
                yield from shares(body, runs * trips)

    works = dict(shares(step.body, 1)) if step.work is not None else {}
    return {kernel for kernel, work in works.items() if work * _SLIGHT < max(works.values())}


class _Run(Flow):
    """`run(*own, *captures, shared, words, saved words, host, reports, first, stop, budget)`.

    Its `own` slots are the thread's rooms, then the first tile's partials. It returns the budget
    that is left. Unless it `reports`, a failure is only noted.
    """

    def __init__(self, plan: TileEmitter) -> None:
        self.plan, caller = plan, plan.caller
        captures = Captures([*plan.own, *plan.captures.slots], plan.captures.symbols)
        module, parameters = caller.builder.module, [*captures.types, *[POINTER] * 4, *[I64] * 4]
        name = f"tiles{len(module.globals)}"
        builder = define(module, name, I64, parameters, internal=True, attributes=["noinline"])
        for argument in builder.function.args[: len(captures.slots)]:
            argument.add_attribute("noalias")
        self._given = dict(zip(captures.slots, builder.arguments, strict=False))
        for slot, size in plan.on_stack.items():
            self._given[slot] = builder.stack(I8, size or 1, ALIGNMENT if size > 64 else 16)
        self._pointers = {slot: builder.variable(at) for slot, at in self._given.items()}
        frame = captures.frame(builder, caller.frame.options, builder.arguments)
        super().__init__(replace(frame, pointer=lambda at: self._pointers[at].get()), caller.sites)
        self.shared, self.words, self.saved_words, self.host = builder.arguments[-8:-4]
        self.reports = builder.arguments[-4]
        self._minor = _minor_kernels(plan.step)

    def emit(self) -> Value:
        loop, (first, stop, budget) = self.plan.step, self.builder.arguments[-3:]
        self.budget.set(budget)
        self.loop_work.append(1)
        with self.builder.loop(first, stop) as tiles:
            self.frame.symbols[loop.index] = tiles.index
            for slot, shape, combine in loop.reductions:
                start = tiles.index * self.frame.dim(_lines(slot, shape) * ALIGNMENT)
                self._pointers[slot].set(self.builder.offset(self._given[slot], start))
                nothing = Literal(identity(combine, slot.dtype)[()], slot.dtype)
                fill = Store(Place.flat(slot, dims.axis(0)), nothing)
                emit_nest(self.frame, Nest((dims.product(shape),), (fill,)), is_minor=True)
            self._block(loop.body)
            self.budget.set(self.budget.get() - self.loop_work.pop())
            self._poll(None)
        self.builder.ret(self.budget.get())
        return self.builder.function

    def _step(self, step: Step) -> None:
        match step:
            case Kernel() if step.depth:
                (sweep,) = tiling.plan(step, self.frame.options.target).sweeps
                count = self.frame.dim(dims.product(sweep.tiles.values()))
                emit_sweep(self.frame, sweep, 0, count)
            case Kernel((nest,)):
                emit_nest(self.frame, nest, id(step) in self._minor)
            case Product():
                memory = self.frame.pointer(self.plan.spare)
                alone = self.builder.read(I64, self.shared, _ALONE)
                self.plan.library.multiply(self.frame, step, memory, alone)
            case RoutineCall():
                memory, builder = self.frame.pointer(self.plan.spare), self.builder
                status = self.plan.library.routines.call_alone(self.frame, step, memory)
                with builder.if_then(builder.index(status).differs(0), likely=False):
                    _add(builder, self.shared, _STARVED, 1)
            case Swap(first, second):
                one, other = self._pointers[first], self._pointers[second]
                old = one.get()
                one.set(other.get())
                other.set(old)
            case Reserve():
                pass  # Its room is large enough.
            case _:
                super()._step(step)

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
        if not self.plan.may_end_early:
            return
        _listen(self.builder, self.shared, self.host)
        with self.builder.if_then(
            self.builder.read_atomic(self.shared, _OUTCOME).differs(FINISHED)
        ):
            self.builder.ret(I64(0))


class Outcome(NamedTuple):
    outcome: Value
    exit: Value  # The site of a failed check's frame state, or a negative number.
    done: Value  # After Ctrl-C, how many tiles are complete.
    work: Value  # Roughly.


class TileEmitter:
    def __init__(self, caller: Flow, storage: Storage, library: LibraryCalls, step: Tiles) -> None:
        self.caller, self.storage, self.library, self.step = caller, storage, library, step
        self.builder, target = caller.builder, caller.frame.options.target
        self.captures = captures_of(step)
        checks = [at for at in walk_with_cold(step.body) if isinstance(at, Callback)]
        self.may_end_early = bool(checks) or not step.is_indivisible or step.work is None
        self._keeps_order = any(check.node.op.state for check in checks)
        self._rooms = rooms(step, target) or {}
        self.spare = Slot(np.dtype(np.uint8), None)  # The scratch of products and routines.
        if sizes := list(self._spare_bytes()):
            self._rooms[self.spare] = (functools.reduce(dims.maximum, sizes),)
        self.on_stack: dict[Slot, int] = {}  # In bytes. LLVM can keep those in registers.
        for slot, shape in list(self._rooms.items()):
            if (size := static_size(shape)) is not None:
                if sum(self.on_stack.values(), size * slot.dtype.itemsize) <= _MOST_STACK_BYTES:
                    self.on_stack[slot] = size * slot.dtype.itemsize
                    del self._rooms[slot]
        self.own = [*self._rooms, *(item.slot for item in step.reductions)]
        self._run = _Run(self).emit()
        self._count = caller.frame.dim(step.count)

    def _spare_bytes(self) -> Iterator[Dim]:
        for step in walk(self.step.body):
            if isinstance(step, Product):
                yield matmul.scratch_bytes(self.caller.frame.options.target, 1)
            elif isinstance(step, RoutineCall):
                lines: Dim = 0
                for shape, itemsize in self.library.routines.scratch_of(step):
                    bound = bounds_of(self.step).shape(shape)
                    assert bound is not None, "scratch grows with the shapes of the items"
                    lines += ceiling(dims.product(bound) * itemsize, ALIGNMENT)
                yield lines * ALIGNMENT

    def _shared_words(self) -> Value:
        shared = self.builder.stack(I64, _WORDS, align=64)
        for word, start in ((_OUTCOME, FINISHED), (_EXIT, -1), (_STARVED, 0), (_ALONE, 1)):
            self.builder.write(start, shared, word)
        return shared

    def _fail_if_starved(self, shared: Value) -> None:
        """A routine may run out of memory."""
        if any(isinstance(step, RoutineCall) for step in walk(self.step.body)):
            is_fed = self.builder.read(I64, shared, _STARVED).equals(0)
            self.storage.fail_unless(is_fed, OUT_OF_MEMORY)

    def _scratch(self, copies: Sequence[Backup] = ()) -> dict[Slot, Value]:
        """The first thread's rooms, the first tile's partials, and these copies."""
        tiles = dims.maximum(self.step.count, 0)
        shapes = {at: (self.storage.threads, _lines(at, room)) for at, room in self._rooms.items()}
        lines = shapes | {at: (tiles, _lines(at, shape)) for at, shape, _ in self.step.reductions}
        arrays: list[tuple[Shape, int]] = [(shape, ALIGNMENT) for shape in lines.values()]
        arrays += [(item.shape, item.copy.dtype.itemsize) for item in copies]
        pointers = self.storage.scratch(self.caller.frame, arrays, 1)[0] if arrays else []
        return dict(zip([*lines, *(item.copy for item in copies)], pointers, strict=True))

    def _arguments(self, scratch: Mapping[Slot, Value], *others: Value) -> list[Value]:
        return [
            *(scratch[at] for at in self.own),
            *self.captures.values(self.caller.frame),
            *others,
        ]

    def _frame(self, scratch: Mapping[Slot, Value]) -> Environment:
        def pointer(slot: Slot) -> Value:
            return scratch[slot] if slot in scratch else self.storage.pointer(slot)

        return replace(self.caller.frame, pointer=pointer, tags={})

    def _combine(self, scratch: Mapping[Slot, Value], done: Value) -> None:
        """Combine the partials of the first tiles into their slots."""
        tiles, element, tile = dims.Symbol(low=0), dims.axis(0), dims.axis(1)
        self.caller.frame.symbols[tiles] = done
        for slot, shape, combine in self.step.reductions:
            partials, total = Slot(slot.dtype, None), Place.flat(slot, element)
            pitch = _lines(slot, shape) * (ALIGNMENT // slot.dtype.itemsize)
            term = Load(Place.flat(partials, tile * pitch + element))
            store = Store(total, combined(combine, Load(total), term))
            nest = Nest((dims.product(shape), dims.of(tiles)), (store,), serial=frozenset([1]))
            emit_nest(self._frame({partials: scratch[slot]}), nest, is_minor=True)

    def _launch(self, arguments: Sequence[Value], length: Value, tasks: Value | int) -> None:
        """Have the threads run all the tiles that are left, `length` at a time."""
        rooms, frame = self._rooms.items(), self.caller.frame
        gaps = [frame.dim(_lines(slot, room) * ALIGNMENT) for slot, room in rooms]
        fields = [*gaps, *arguments, self._count, length]
        builder = define_task(frame, "share", [POINTER, I64, I64])
        context, task, thread = builder.arguments
        kinds = [*[POINTER] * len(self.own), *self.captures.types, *[POINTER] * 4, I64]
        values = unpack_context(builder, context, [*[I64] * len(gaps), *kinds, I64, I64])
        *own, count, length = values[len(gaps) :]
        for position in range(len(gaps)):
            own[position] = builder.offset(own[position], thread * values[position])
        if self.may_end_early:
            self._take_chunks(builder, own, count, length)
        else:
            stop = builder.minimum((task + 1) * length, count)
            builder.call(self._run, [*own, task * length, stop, I64(0)])
        context = pack_context(self.builder, fields)
        pool.call_parallel(self.builder, builder.finish(), context, tasks)

    def _take_chunks(
        self, builder: Builder, arguments: Sequence[Value], count: Value, length: Value
    ) -> None:
        *values, shared, words, saved_words, host, reports = arguments
        thread = builder.arguments[2]
        host = builder.select(thread.equals(0), host, NULL)
        arguments = [*values, shared, words, saved_words, host, reports]
        _add(builder, shared, _BUSY, 1)
        with builder.while_loop([WORK_BETWEEN_POLLS]) as chunks:
            chunks.require(_goes_on(builder, shared))
            first = _add(builder, shared, _NEXT, length)
            chunks.require(builder.icmp_unsigned("<", first, count))
            stop = first + builder.minimum(length, count - first)
            left = builder.call(self._run, [*arguments, first, stop, *chunks.values])
            with builder.if_then(builder.not_(_goes_on(builder, shared)), likely=False):
                unfinished = builder.offset(shared, _UNFINISHED, I64)
                builder.atomic_rmw("min", unfinished, first, "seq_cst")
            chunks.carry(left)
        _add(builder, shared, _BUSY, -1)
        # Another thread may be in an endless tile, so the caller goes on polling.
        with builder.while_loop() as waiting:
            waiting.require(builder.and_(thread.equals(0), builder.read_atomic(shared, _BUSY) > 0))
            _listen(builder, shared, host)
            builder.call_named("sched_yield", I32)

    def _chunk(self, tiles: Value, work: Value, left: Value) -> Value:
        """How many a thread takes at a time, if so many `tiles` are so much `work`."""
        builder, longest = self.builder, left // (self.storage.threads * _FEWEST_CHUNKS)
        return builder.maximum(builder.minimum(tiles * tiling.TASK_WORK // work, longest), 1)

    def run_through(self) -> Dim:
        """Emit a step that nothing can stop, and give its work."""
        builder, count, work = self.builder, self._count, self.step.work or 0
        with builder.if_then(count > 0):
            scratch, shared = self._scratch(), self._shared_words()
            arguments = self._arguments(scratch, shared, NULL, NULL, NULL, I64(0))
            if tiling.is_small(work) or self.step.count == 1:
                builder.write(0, shared, _ALONE)
                builder.call(self._run, [*arguments, I64(0), count, I64(0)])
            else:
                total = self.caller.frame.dim(work)
                length = self._chunk(count, builder.maximum(total, 1), count)
                is_serial = total < tiling.PARALLEL_WORK
                if any(isinstance(step, Product) for step in walk(self.step.body)):
                    # With few tiles, the threads share each product instead, and all the scratch.
                    is_serial = builder.or_(is_serial, 2 * count <= self.storage.threads)
                    builder.write(builder.choose(is_serial, 0, 1), shared, _ALONE)
                with builder.if_else(is_serial) as (serial, parallel):
                    with serial:
                        builder.call(self._run, [*arguments, I64(0), count, I64(0)])
                    with parallel:
                        self._launch(arguments, length, builder.ceil_divide(count, length))
            self._fail_if_starved(shared)
            self._combine(scratch, count)
        return work

    def run_watched(self, host: Value, words: Sequence[Value]) -> Outcome:
        """Emit the step. A failed check leaves its details and its frame state in the `words`."""
        builder, step, count = self.builder, self.step, self._count
        shared = self._shared_words()
        copies = backups(step, [*step.private, *self.own, *self.on_stack], self._keeps_order)
        scratch = self._scratch(() if step.work is None else copies)

        def read(word: int) -> Value:
            return builder.read(I64, shared, word)

        def is_unfinished(done: Value) -> Value:
            return builder.and_(done < count, read(_OUTCOME).equals(FINISHED))

        def run_alone(first: Value, stop: Value) -> Value:
            builder.write(first, shared, _UNFINISHED)
            arguments = self._arguments(scratch, shared, *words, host, I64(1))
            left = builder.call(self._run, [*arguments, first, stop, I64(WORK_BETWEEN_POLLS)])
            return builder.index(left)

        is_worth_threads = builder.index(0).differs(0)
        if step.work is not None:
            expected = self.caller.frame.dim(step.work)
            is_worth_threads = expected >= tiling.PARALLEL_WORK
        with builder.while_loop([0, 0]) as alone:
            done, work = alone.values
            alone.require(builder.not_(is_worth_threads))
            alone.require(builder.and_(is_unfinished(done), work < tiling.PARALLEL_WORK))
            stop = done + builder.minimum(done // 2 + 1, count - done)
            alone.carry(stop, work + (WORK_BETWEEN_POLLS - run_alone(done, stop)))
        partials = scratch
        with builder.if_then(is_unfinished(done)):
            if step.work is None:
                scratch, length = self._scratch(copies), self._chunk(done, work, count - done)
            else:
                length = self._chunk(count, builder.maximum(expected, 1), count - done)
            for word, start in ((_NEXT, done), (_BUSY, 0), (_UNFINISHED, count)):
                builder.write(start, shared, word)
            frame, undone = (
                self._frame({at.copy: scratch[at.copy] for at in copies}),
                dims.Symbol(0),
            )
            for item in copies:
                emit_nest(frame, item.save())
            reports = I64(int(not self._keeps_order))
            arguments = self._arguments(scratch, shared, *words, host, reports)
            self._launch(arguments, length, self.storage.threads)
            with builder.if_then(read(_OUTCOME).differs(FINISHED), likely=False):
                first = frame.symbols[undone] = builder.minimum(read(_UNFINISHED), read(_NEXT))
                builder.write(first, shared, _UNFINISHED)
                for item in copies:
                    emit_nest(frame, item.restore(dims.of(undone)))
                with builder.if_then(read(_OUTCOME).equals(_FAILED_AHEAD)):
                    builder.write(FINISHED, shared, _OUTCOME)
                    run_alone(first, count)
        self._fail_if_starved(shared)
        if step.reductions:
            is_finished = read(_OUTCOME).equals(FINISHED)
            self._combine(partials, builder.choose(is_finished, count, read(_UNFINISHED)))
        spent = builder.choose(done < count, WORK_BETWEEN_POLLS, work)
        return Outcome(read(_OUTCOME), read(_EXIT), read(_UNFINISHED), spent)
