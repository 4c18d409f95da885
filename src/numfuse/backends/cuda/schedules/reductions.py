"""Reductions. The threads that share a result each take some terms, and then fold them together.

The order depends on shapes alone, so a result is the same on every run and on every GPU.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import numpy as np

from numfuse.backends.codegen.accumulators import Accumulator
from numfuse.backends.codegen.llvm.builder import Index, Value
from numfuse.backends.codegen.llvm.evaluator import Environment, Evaluator
from numfuse.backends.cuda.schedules.walks import (
    Walk,
    by_speed,
    lengths,
    likely,
    power_of_two,
    volume,
)
from numfuse.backends.cuda.steps import HostStep, Launch, launch, with_temporaries
from numfuse.backends.cuda.thread import THREADS, WARP, Thread, coordinates, with_symbols
from numfuse.ir import dims
from numfuse.ir.dims import Dim, Symbol
from numfuse.ir.shapes import at_most, ceiling, offset_of
from numfuse.ir.types import DType
from numfuse.loops.ir.expressions import Rewriter, axes_in, axis_symbol
from numfuse.loops.ir.program import Kernel, Nest, Store
from numfuse.loops.passes.partial_reductions import split_reductions

ENOUGH_BLOCKS = 1024  # To keep a large GPU busy.
ENOUGH_THREADS = ENOUGH_BLOCKS * THREADS // 2
_WAVES = 4  # So many times more, and the last blocks to start hardly delay the end.
FEWEST_STEPS = 8  # A thread takes at least so many before another block joins in.
_RUN_STEPS = 32  # A sum starts afresh this often, so that rounding errors cannot pile up.
_STEPS_IN_A_TEAM = 4


def team_for(steps: int) -> int:
    """How many neighbouring threads should share so many steps."""
    if steps <= WARP:
        return power_of_two(steps)
    return min(max(power_of_two(steps // _STEPS_IN_A_TEAM), WARP), THREADS)


class Total(Accumulator):
    """One thread's part of a reduction."""

    def __init__(self, frame: Environment, store: Store, dtype: DType | None = None) -> None:
        super().__init__(frame, store, 1, store.value.dtype if dtype is None else dtype)

    def take(self, point: Evaluator) -> None:
        if label := self.store.label:  # The labels of partial results come in no order.
            self.join([point.value(self.store.value), point.value(label)])
        else:
            super().take(point)

    def join(self, state: Sequence[Value]) -> None:
        self._set(self._joined(self.get(), state))

    def narrowed(self) -> Total:
        total = Total(self.frame, self.store)
        total._set(self.folded(1, total.dtype))
        return total

    @property
    def dtypes(self) -> list[DType]:
        return [self.dtype, self.store.label.dtype] if self.store.label else [self.dtype]


def fold(
    thread: Thread, totals: Sequence[Total], lanes: int, spacing: int = 1, for_all: bool = False
) -> None:
    """Join the totals of `lanes` threads whose ranks lie `spacing` apart, in the first or in all.

    Shuffles join the lanes of a warp, and shared memory the warps.
    """
    builder, rank, span = thread.builder, thread.rank, spacing * lanes
    first = rank - rank % span + rank % spacing
    distance = spacing
    while distance < min(span, WARP):
        for total in totals:
            total.join([thread.shuffle(value, "bfly", distance) for value in total.get()])
        distance *= 2
    if span <= WARP or lanes == 1:
        # Each lane has joined in its own order, which can change the sign of a zero.
        for total in totals if for_all else ():
            total._set([thread.shuffle(value, "idx", first % WARP) for value in total.get()])
        return
    entries = THREADS // WARP * spacing
    boards = [[thread.shared(dtype, entries) for dtype in total.dtypes] for total in totals]
    with builder.if_then(rank % WARP < spacing):
        for total, board in zip(totals, boards, strict=True):
            for row, value in zip(board, total.get(), strict=True):
                row[rank // WARP * spacing + rank % spacing] = value
    thread.wait()
    with builder.if_then(rank % span < (span if for_all else spacing)):
        for total, board in zip(totals, boards, strict=True):
            for warp in range(span // WARP):
                state = [row[(first // WARP + warp) * spacing + rank % spacing] for row in board]
                (total.join if warp else total._set)(state)
    thread.wait()


class ReductionSchedule:
    """`lanes` threads share each result. Their ranks lie `spacing` apart."""

    def __init__(self, nest: Nest, lanes: int = 1, spacing: int = 1) -> None:
        self.nest, self.lanes, self.spacing = nest, lanes, spacing
        self.walk = Walk(nest, sorted(nest.reduced))
        self.free = by_speed(nest, (at for at in range(len(nest.sizes)) if at not in nest.reduced))
        self.results = dims.product(lengths(nest, self.free))

    def emit(
        self, thread: Thread, result: Index, is_active: Value, part: Index | int, parts: Dim
    ) -> None:
        """Store one of `parts` interleaved parts of a result. All threads must come here."""
        builder, sizes = thread.builder, lengths(self.nest, self.free)
        # An idle thread must not divide by the length of an empty axis.
        corner = coordinates(thread.frame, result, [dims.maximum(size, 1) for size in sizes])
        symbols = dict(zip(map(axis_symbol, self.free), corner, strict=True))
        frame = with_symbols(thread.frame, symbols)
        lane = thread.rank // self.spacing % self.lanes
        stop = builder.choose(is_active, frame.dim(self.walk.count), 0)
        totals = self._accumulate(frame, lane + part * self.lanes, stop, parts * self.lanes)
        fold(thread, totals, self.lanes, self.spacing)
        with builder.if_then(builder.and_(is_active, lane.equals(0))):
            point = Evaluator(frame)
            for total in totals:
                point.store(total.store.place, total.result(total.get()))

    def _accumulate(self, frame: Environment, start: Index, stop: Index, step: Dim) -> list[Total]:
        builder, stores = frame.builder, [store for store in self.nest.stores if store.combine]
        rounded = [store for store in stores if store.is_rounded_sum]
        is_long = bool(rounded) and not at_most(self.walk.count, step * _RUN_STEPS)
        wide = {x: np.promote_types(x.value.dtype, np.float64) for x in rounded if is_long}
        totals = [Total(frame, store, wide.get(store)) for store in stores]
        with contextlib.ExitStack() as stack:
            if is_long:
                run = frame.dim(step * _RUN_STEPS)
                start = stack.enter_context(builder.loop(start, stop, run)).index
                stop = builder.minimum(start + run, stop)
            parts = [Total(frame, at.store) if at.store in wide else at for at in totals]

            def take(point: Evaluator) -> None:
                for part in parts:
                    part.take(point)

            self.walk.run(frame, start, stop, frame.size(step), take)
            for total, part in zip(totals, parts, strict=True):
                if part is not total:
                    total.absorb(part, is_first=False)
        return [total.narrowed() for total in totals]


def _arranged(nest: Nest) -> ReductionSchedule:
    """Neighbouring threads go along whichever axis is contiguous: within a result, or across."""
    plan, everything = ReductionSchedule(nest), range(len(nest.sizes))
    steps, results = likely(plan.walk.count), volume(nest, plan.free)
    is_plentiful = results >= ENOUGH_THREADS
    is_streaming = any(len(axes_in(place.offset)) == len(everything) for place in nest.loads)
    if is_plentiful and not is_streaming:
        return plan
    if by_speed(nest, everything)[-1] in nest.reduced:
        return ReductionSchedule(nest, team_for(steps))
    if is_plentiful or steps <= FEWEST_STEPS:
        return plan
    spacing = min(power_of_two(results), WARP)
    return ReductionSchedule(nest, THREADS // spacing, spacing)


def _launch(plan: ReductionSchedule, part: Symbol, parts: Dim) -> Launch:
    together = THREADS // plan.lanes  # The results of one block.
    tiles = ceiling(plan.results, together)

    def emit(thread: Thread) -> None:
        frame, rank = thread.frame, thread.rank
        own = rank // plan.lanes if plan.spacing == 1 else rank % plan.spacing
        with thread.builder.loop(thread.block, frame.dim(tiles * parts), thread.blocks) as loop:
            frame.symbols[part], tile = coordinates(frame, loop.index, [parts, tiles])
            result = tile * together + own
            plan.emit(thread, result, result < frame.dim(plan.results), frame.symbols[part], parts)

    name = "reduce_rows" if plan.spacing == 1 < plan.lanes else "reduce_columns"
    return launch(name, tiles * parts, emit, [Kernel((plan.nest,))], sizes=(parts,), own=[part])


def reduction(nest: Nest) -> list[HostStep]:
    """With few results, several blocks share each, and a second kernel joins their parts."""
    plan, part = _arranged(nest), Symbol(0)
    tiles = dims.maximum(ceiling(plan.results, THREADS // plan.lanes), 1)
    most = dims.floordiv(plan.walk.count, plan.lanes * FEWEST_STEPS)
    parts = dims.maximum(dims.minimum(dims.floordiv(_WAVES * ENOUGH_BLOCKS, tiles), most), 1)
    if parts == 1:
        return [_launch(plan, part, 1)]
    free = sorted(plan.free)
    shape = (parts, *lengths(nest, free))
    mine = offset_of(shape, [dims.of(part), *map(dims.axis, free)])
    each = offset_of(shape, [dims.axis(axis) for axis in range(len(shape))])
    axes = [dims.axis(free.index(at) + 1) if at in free else 0 for at in range(len(nest.sizes))]
    first, second, slots = split_reductions(nest, mine, each, Rewriter(axes))
    split = ReductionSchedule(first, plan.lanes, plan.spacing)
    joined = _arranged(Nest(shape, second, frozenset([0])))
    room = dict.fromkeys(slots, dims.product(shape))
    return with_temporaries(room, [_launch(split, part, parts), _launch(joined, part, 1)])
