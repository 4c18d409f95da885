"""Makes the steps by which a loop in lanes accumulates into scalars and elements.

The lanes leave their terms in a row. A total whose order matters then takes them one by one, in a
register. Any other keeps a partial result in each lane, and those are joined when the loop ends:

    in lanes:  row[lane] = term                 in lanes:  row[lane] += term
    in order:  total += row[lane]               at the end: total += row.sum()

Terms are taken one chunk late, from one of two rows in turn. So those additions need not wait for
the divisions of their own chunk, and overlap those of the next.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Value
from numfuse.ir.types import BOOL, INDEX, DType
from numfuse.loops.ir.expressions import Apply, Expression, Load, Place, Position, Scalar, Slot
from numfuse.loops.ir.kept import ALWAYS, changes
from numfuse.loops.ir.program import Assign, Block, Branch, Kernel, Nest, Repeat, Step, Store
from numfuse.loops.ir.tiles import counter
from numfuse.loops.passes.lanes.accumulations import Accumulation, Term, combiner
from numfuse.loops.passes.lanes.fission import new_scalar, stored
from numfuse.ops.elementwise import Elementwise

_MOST_UNROLLED = 96  # Terms of one chunk.


@dataclass
class Schedule:
    """What surrounds the lanes. The loop over chunks carries the loop's scalars, then `held`."""

    before: list[Step] = field(default_factory=list)
    early: list[Step] = field(default_factory=list)  # For the end of the early part.
    late: list[Step] = field(default_factory=list)
    after: list[Step] = field(default_factory=list)
    # For the slots that the early steps name, the first lane's element.
    rows: dict[Slot, Place] = field(default_factory=dict)
    kept: list[Slot] = field(default_factory=list)  # Those that pass from chunk to chunk.
    held: list[Value] = field(default_factory=list)
    initial: list[Expression] = field(default_factory=list)  # Of those that are held.
    following: list[Expression] = field(default_factory=list)
    results: tuple[Value, ...] = ()
    finals: list[Expression] = field(default_factory=list)  # The results of the original loop.


class Totals:
    """Unless they `may_wait`, totals are up to date, and in their places, after every chunk."""

    def __init__(
        self, loop: Repeat, found: Sequence[Accumulation], fast_math: bool, may_wait: bool
    ) -> None:
        self._loop, self._found, self._may_wait = loop, found, may_wait
        self._joins = [item.joining(fast_math) if may_wait else None for item in found]
        pairs = zip(found, self._joins, strict=True)
        self.terms_in_order = sum(len(item.terms) for item, kind in pairs if not kind)
        self.has_rounding = any(item.dtype.kind in "fc" and item.terms for item in found)
        self._terms: dict[int, list[Term]] = {}  # In order, by their total. Each is a row's load.

    def _scalar(self, dtype: DType) -> Value:
        return new_scalar(dtype, self._loop.index)

    def schedule(
        self, width: int, chunk: Value, size: Dim, state: Sequence[Expression]
    ) -> Schedule:
        """For chunks of `size` iterations, at whose start the loop's scalars are `state`."""
        plan, waits = Schedule(), self._may_wait
        turn = width * (chunk.dim - 2 * dims.floordiv(chunk.dim, 2)) if waits else 0
        places = [item.target for item in self._found if isinstance(item.target, Place)]
        olds = [self._scalar(place.slot.dtype) for place in places]
        loads: list[Step] = list(map(Assign, olds, map(Load, places)))
        partials = {}
        for at, (item, kind) in enumerate(zip(self._found, self._joins, strict=True)):
            if kind:
                partials[at] = self._partial(plan, item, kind, width)
            elif item.terms:
                self._terms[at] = [self._left(plan, term, width, turn) for term in item.terms]
        if not waits:
            plan.late = loads
            totals = self._in_order(plan.late, [*state, *map(Scalar, olds)], 0, size)
            plan.late += self._stores(places, olds, totals[len(state) :])
            plan.following = totals[: len(state)]
            plan.results = tuple(self._scalar(total.dtype) for total in plan.following)
            plan.finals = list(map(Scalar, plan.results))
            return plan
        # The chunk that still waits has its size, and the start of its rows, carried too.
        plan.before += loads
        plan.held = [self._scalar(dtype) for dtype in (*(old.dtype for old in olds), INDEX, INDEX)]
        plan.initial = [*map(Scalar, olds), Position(0), Position(0)]
        *held, start, count = plan.held
        totals = [*state, *map(Scalar, held)]
        if 0 < width * self.terms_in_order <= _MOST_UNROLLED:
            totals = self._whole_chunk(plan.late, totals, start.dim, chunk, width)
        else:
            totals = self._in_order(plan.late, totals, start.dim, count.dim)
        plan.following = [*totals, Position(turn), Position(size)]
        plan.results = tuple(self._scalar(total.dtype) for total in plan.following)
        *results, start, count = plan.results
        totals = self._in_order(plan.after, list(map(Scalar, results)), start.dim, count.dim)
        totals = [partials[at].onto(t) if at in partials else t for at, t in enumerate(totals)]
        plan.after += self._stores(places, olds, totals[len(state) :])
        plan.finals = totals[: len(state)]
        return plan

    @staticmethod
    def _stores(
        places: Sequence[Place], olds: Sequence[Value], totals: Sequence[Expression]
    ) -> list[Step]:
        return [
            stored(changes(at, Scalar(old), new) if at.slot.is_shared else Store(at, new))
            for at, old, new in zip(places, olds, totals, strict=True)
        ]

    @staticmethod
    def _left(plan: Schedule, term: Term, width: int, start: Dim) -> Term:
        """Have the lanes leave a term in a row."""
        own, row = Slot(term.value.dtype, 1), Slot(term.value.dtype, 2 * width)
        plan.rows[own] = Place(row, (2 * width,), (start,))
        plan.kept.append(row)
        plan.early.append(stored(Store(Place(own, (), ()), term.value)))
        return Term(term.kind, Load(plan.rows[own]))

    def _in_order(
        self, steps: list[Step], totals: Sequence[Expression], start: Dim, count: Dim
    ) -> list[Expression]:
        """The totals, when they have taken so many terms from their rows."""
        if not self._terms:
            return list(totals)
        lane, body = counter(count), Block([], [ALWAYS])
        running = {at: self._scalar(totals[at].dtype) for at in self._terms}
        results = {at: self._scalar(totals[at].dtype) for at in self._terms}
        for at, total in running.items():
            body.scalars.append(self._taken(body.steps, at, Scalar(total), start + lane.dim))
        state = (ALWAYS, *(totals[at] for at in running)), tuple(running.values())
        loop = Repeat(count, lane, *state, body, tuple(results.values()))
        steps.append(replace(loop, origin=self._loop.origin, is_indivisible=True))
        return [Scalar(results[at]) if at in results else old for at, old in enumerate(totals)]

    def _whole_chunk(
        self, steps: list[Step], totals: Sequence[Expression], start: Dim, chunk: Value, width: int
    ) -> list[Expression]:
        """As `_in_order`, for the chunk before this one. That is full, so it needs no loop."""
        side, running = Block(), {at: totals[at] for at in self._terms}
        for lane in range(width):
            running = {
                at: self._taken(side.steps, at, old, start + lane) for at, old in running.items()
            }
        side.scalars = list(running.values())
        results = {at: self._scalar(totals[at].dtype) for at in running}
        has_any = Apply(Elementwise("less"), (Position(0), Position(chunk.dim)), BOOL)
        sides = side, Block([], [totals[at] for at in running])
        steps.append(Branch(has_any, sides, tuple(results.values())))
        return [Scalar(results[at]) if at in results else old for at, old in enumerate(totals)]

    def _taken(self, steps: list[Step], at: int, total: Expression, position: Dim) -> Expression:
        """A total after the terms of one iteration."""
        for kind, load in self._terms[at]:
            assert isinstance(load, Load)
            value, term = self._scalar(load.dtype), Load(replace(load.place, index=(position,)))
            steps.append(Assign(value, Term(kind, term).onto(total)))
            total = Scalar(value)
        return total

    def _partial(self, plan: Schedule, item: Accumulation, kind: str, width: int) -> Term:
        """Have each lane keep a partial result. Give the term that all of those make."""
        own, joined = (Place(Slot(item.dtype, 1), (), ()) for _ in range(2))
        row = plan.rows[own.slot] = Place(Slot(item.dtype, width), (width,), (0,))
        plan.kept.append(row.slot)
        each, value = replace(row, index=(dims.axis(0),)), self._scalar(item.dtype)
        total: Expression = Load(own)
        for term in item.terms:
            total = term.onto(total)
        plan.before.append(Kernel((Nest((width,), (Store(each, Term(kind, total).neutral),)),)))
        plan.early.append(stored(Store(own, total)))
        folding = Store(joined, Load(each), combiner(kind))
        plan.after.append(Kernel((Nest((width,), (folding,), frozenset([0])),)))
        plan.after.append(Assign(value, Load(joined)))
        return Term(kind, Scalar(value))
