"""Running totals along rows, and the positions of a mask, which are found by counting."""

from __future__ import annotations

import dataclasses
import itertools
import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from numfuse.backends.codegen.llvm import maths, types
from numfuse.backends.codegen.llvm.builder import Index, Value
from numfuse.backends.cuda.schedules.reductions import ENOUGH_BLOCKS
from numfuse.backends.cuda.schedules.walks import likely
from numfuse.backends.cuda.steps import HostStep, Launch, launch, with_temporaries
from numfuse.backends.cuda.thread import THREADS, WARP, Thread
from numfuse.ir import dims, graph
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Node, primitive
from numfuse.ir.shapes import at_most, ceiling
from numfuse.ir.types import Array, ArrayType, DType, arithmetic_dtype
from numfuse.loops.ir.expressions import Slot
from numfuse.ops.build import move_axis
from numfuse.ops.reductions import COMBINERS, Accumulate, identity
from numfuse.ops.routines import Routine

_ITEMS = 4  # The neighbours that one thread takes at a time.
SHORTEST = WARP
FEWEST_TILES = 4  # In a part of a row.
_ENOUGH_COLUMNS = 1 << 12  # For a thread each.


@primitive
class Scan(Routine):
    """`Accumulate` along the last axis, in any grouping."""

    item_axes: ClassVar[int] = 1

    combine: str

    def infer(self, operand: ArrayType) -> ArrayType:
        return operand

    def reference(self, operand: Array) -> Array:
        return np.asarray(Accumulate(self.combine, operand.ndim - 1).reference(operand))


def as_scan(node: Node) -> graph.Value | None:
    """A rule for `rewrite`. Of the functions that round, only sums may be regrouped."""
    if not isinstance(op := node.op, Accumulate) or op.combine not in COMBINERS:
        return None
    (operand,), dtype = node.operands, node.result.dtype
    if arithmetic_dtype(dtype) != dtype or at_most(operand.shape[op.axis], SHORTEST):
        return None
    if op.combine != "add" and (dtype.kind == "c" or (dtype.kind, op.combine) == ("f", "multiply")):
        return None
    if likely(dims.product(operand.shape[op.axis + 1 :])) >= _ENOUGH_COLUMNS:
        return None
    last = operand.ndim - 1
    return move_axis(Scan(op.combine)(move_axis(operand, op.axis, last)), last, op.axis)


@dataclass(frozen=True)
class _Pass:
    """A team goes through each of the `parts` of each row, which are `span` elements long."""

    combine: str
    dtype: DType
    source: Slot
    target: Slot
    output: str  # Each "running" total, each part's "total", or the "positions" of true elements.
    rows: Dim
    length: Dim
    parts: Dim
    span: Dim
    room: Dim = 0  # How many positions the target holds.
    totals: Slot | None = None  # For each part, that of the row up to its end.

    @property
    def team(self) -> int:
        return WARP if at_most(self.span, THREADS * _ITEMS) else THREADS

    @property
    def width(self) -> int:
        """So many neighbours are aligned, and in one row."""
        return math.gcd(_ITEMS, *(factor for _, factor in dims.terms(self.length)))

    def launch(self) -> Launch:
        return launch(
            "scan",
            ceiling(self.rows * self.parts, THREADS // self.team),
            lambda thread: _Scanner(self, thread).emit(),
            reads=[self.source, *filter(None, [self.totals])],
            writes=[self.target],
            sizes=(self.rows, self.length, self.parts, self.span, self.room),
            details=(self.combine, self.dtype, self.output, self.team),
        )


class _Scanner:
    def __init__(self, plan: _Pass, thread: Thread) -> None:
        self.plan, self.thread, self.builder = plan, thread, thread.builder
        neutral = identity(plan.combine, plan.dtype)
        # Adding -0.0 leaves even a zero as it is.
        is_sum = plan.combine == "add" and plan.dtype.kind in "fc"
        self.neutral = types.constant((-neutral if is_sum else neutral)[()], plan.dtype, 1)

    def _join(self, earlier: Value, later: Value) -> Value:
        plan, target = self.plan, self.thread.frame.options.target
        return maths.apply(self.builder, target, plan.combine, plan.dtype, [earlier, later])

    def emit(self) -> None:
        plan, thread, builder, frame = self.plan, self.thread, self.builder, self.thread.frame
        teams, count = THREADS // plan.team, frame.dim(plan.rows * plan.parts)
        length, parts, span = map(frame.dim, (plan.length, plan.parts, plan.span))
        with builder.loop(thread.block * teams, count, thread.blocks * teams) as loop:
            number = loop.index + thread.rank // plan.team
            row, part = number // parts, number % parts
            start = row * length + part * span
            size = builder.choose(number < count, builder.minimum(length - part * span, span), 0)
            carry = builder.variable(self.neutral)
            if plan.totals:
                with builder.if_then(builder.and_(number < count, part > 0)):
                    carry.set(thread.row(plan.totals)[number - 1])
            with builder.loop(0, span, plan.team * _ITEMS) as tiles:
                first = tiles.index + thread.rank % plan.team * _ITEMS
                carry.set(self._tile(start + first, size - first, carry.get()))
            if plan.output == "total":
                with builder.if_then(builder.and_(number < count, (thread.rank % plan.team) < 1)):
                    thread.row(plan.target)[number] = carry.get()

    def _tile(self, first: Index, left: Index, carry: Value) -> Value:
        """Do this thread's elements, of which `left` exist, and give the team's next carry."""
        plan, thread, builder = self.plan, self.thread, self.builder
        elements = self._load(first, left)
        running = list(itertools.accumulate(elements, self._join))
        before, carry = self._across_team(running[-1], carry)
        totals = [builder.wrap(self._join(before, item)) for item in running]
        target = thread.row(plan.target)
        if plan.output == "positions":
            for item, (element, total) in enumerate(zip(elements, totals, strict=True)):
                with builder.if_then(
                    builder.and_(element > 0, total <= thread.frame.dim(plan.room))
                ):
                    target[total - 1] = first + item
        elif plan.output == "running":
            for item in range(0, _ITEMS, plan.width):
                with builder.if_then(left > item, likely=True):
                    target.store_run(first + item, totals[item : item + plan.width])
        return carry

    def _load(self, first: Index, left: Index) -> list[Value]:
        plan, builder, target = self.plan, self.builder, self.thread.frame.options.target
        elements = [builder.variable(self.neutral) for _ in range(_ITEMS)]
        for item in range(0, _ITEMS, plan.width):
            with builder.if_then(left > item, likely=True):
                run = self.thread.row(plan.source).load_run(first + item, plan.width)
                for element, loaded in zip(elements[item:], run, strict=False):
                    element.set(maths.cast(builder, target, loaded, plan.source.dtype, plan.dtype))
        return [element.get() for element in elements]

    def _across_team(self, own: Value, carry: Value) -> tuple[Value, Value]:
        """The carry joined with the values of all earlier threads, and with those of all."""
        thread, builder, lane = self.thread, self.builder, self.thread.rank % WARP
        for distance in (1, 2, 4, 8, 16):
            joined = self._join(thread.shuffle(own, "up", distance), own)
            own = maths.select(builder, lane >= distance, joined, own)
        earlier = maths.select(builder, lane > 0, thread.shuffle(own, "up", 1), self.neutral)
        if self.plan.team == WARP:
            last = thread.shuffle(own, "idx", WARP - 1)
            return self._join(carry, earlier), self._join(carry, last)
        board, warp = thread.shared(self.plan.dtype, THREADS // WARP), thread.rank // WARP
        with builder.if_then(lane.equals(WARP - 1)):
            board[warp] = own
        thread.wait()
        before = carry
        for other in range(THREADS // WARP):
            carry = self._join(carry, board[other])
            before = maths.select(builder, warp > other, carry, before)
        thread.wait()
        return self._join(before, earlier), carry


def scan(
    combine: str, source: Slot, target: Slot, rows: Dim, length: Dim, positions: Dim | None = None
) -> list[HostStep]:
    """Fill the target with running totals, or with so many `positions` of a mask.

    A few long rows are cut into parts, whose totals are found and scanned first.
    """
    output, dtype = "running" if positions is None else "positions", target.dtype
    whole = _Pass(combine, dtype, source, target, output, rows, length, 1, length, positions or 0)
    tile = THREADS * _ITEMS
    most = dims.floordiv(ENOUGH_BLOCKS, dims.maximum(rows, 1))
    parts = dims.maximum(dims.minimum(most, dims.floordiv(length, FEWEST_TILES * tile)), 1)
    if parts == 1:
        return [whole.launch()]
    apart, totals = Slot(dtype, None), Slot(dtype, None)
    cut = dataclasses.replace(whole, parts=parts, span=ceiling(length, parts * tile) * tile)
    passes = [
        dataclasses.replace(cut, target=apart, output="total"),
        _Pass(combine, dtype, apart, totals, "running", rows, parts, 1, parts),
        dataclasses.replace(cut, totals=totals),
    ]
    room = dict.fromkeys((apart, totals), rows * parts)
    return with_temporaries(room, [item.launch() for item in passes])
