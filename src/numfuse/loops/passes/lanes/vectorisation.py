"""Runs the iterations of a loop side by side in vector lanes, whatever its body holds.

The body may have branches, inner loops and temporary arrays, as one that fills a table for each of
many strings does. `fission` first takes out what must be done in order. Then the loop runs a
*chunk* of iterations at a time:

    for each chunk:
        the early part, in groups of 16 iterations side by side      threads may share the groups
        if a check failed in it: undo it, and run the chunk as written, which raises
        the late part, in order

A light body that only accumulates has one group in a chunk, so that the processor overlaps its two
parts. A temporary array gets a last axis for the lanes, so that each access to it is one vector.
Every result comes from the same operations in the same order, unless regrouping them is exact or
`fast_math` allows it.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Symbol
from numfuse.ir.graph import Node, Value
from numfuse.ir.shapes import at_most, ceiling, static_size
from numfuse.ir.types import BOOL
from numfuse.loops.ir.expressions import (
    Apply,
    Expression,
    Load,
    Place,
    Position,
    Rewriter,
    Scalar,
    Slot,
    combined,
    negated,
)
from numfuse.loops.ir.kept import ALWAYS, NEVER
from numfuse.loops.ir.lanes import SideBySide
from numfuse.loops.ir.program import (
    Assign,
    Block,
    Branch,
    Callback,
    Kernel,
    Nest,
    Program,
    Repeat,
    Reserve,
    Step,
    Store,
    Swap,
    Unwind,
    exit_of,
    nests_of,
    program_users,
    walk,
    walk_with_cold,
)
from numfuse.loops.ir.tiles import counter, named, plain_loop, tile_step
from numfuse.loops.passes.backups import backups
from numfuse.loops.passes.copying import Copier
from numfuse.loops.passes.lanes import costs
from numfuse.loops.passes.lanes.fission import Lateness, changed_slots, new_scalar, stored
from numfuse.loops.passes.lanes.gating import gate, only_where
from numfuse.loops.passes.lanes.plans import MOST_PRIVATE_BYTES, MOST_UNPOLLED_WORK, LanePlan
from numfuse.loops.passes.lanes.temporaries import Temporaries
from numfuse.loops.passes.lanes.totals import Schedule
from numfuse.loops.passes.lanes.unbatching import batch_around, unbatched
from numfuse.loops.passes.rewriting import Unsuitable, attempt, require
from numfuse.loops.passes.tiling.scatter_loops import loop_in_strips
from numfuse.ops.effects import UNREACHABLE
from numfuse.ops.elementwise import Elementwise

_log = logging.getLogger(__name__)
_CHUNK = 256  # Iterations, where one thread does them all.
_LONGEST_CHUNK = 1 << 12
_FEWEST_GROUPS = 16  # In a chunk that threads share.
_FEWEST_IN_LANES = 3


def vectorise(program: Program, vector_bytes: int, fast_math: bool) -> Program:
    """Outer loops are tried first, since they need no folding of lanes and can have threads."""
    if not vector_bytes or not any(map(_recurs, walk(program.body))):
        return program
    temporaries, users = Temporaries(program), program_users(program)

    def visit(block: Block, runs: int) -> Block:
        def rewrite(loop: Repeat) -> list[Step]:
            plan = LanePlan(loop, temporaries.of, vector_bytes, fast_math, runs)
            if runs == 1 and plan.has_late and not plan.totals:
                strips = attempt("strips", loop, lambda at: loop_in_strips(at, fast_math))
                require(strips is None, "it is a scatter, which can have private copies")
            return _Chunks(plan).steps()

        def in_items(run: Sequence[Step], size: Dim) -> list[Step]:
            ahead, loop, own = unbatched(run, size, users)
            plan = LanePlan(loop, lambda _: own, vector_bytes, fast_math, runs, Block(list(run)))
            return [*ahead, *_Chunks(plan).steps()]

        steps: list[Step] = []
        for step, new in _with_batches(block.steps, rewrite, in_items):
            if new is not None:
                steps += new
            elif isinstance(step, Repeat):
                steps.append(replace(step, body=visit(step.body, runs * costs.trips(step))))
            elif isinstance(step, Branch):
                sides = visit(step.sides[0], runs), visit(step.sides[1], runs)
                steps.append(replace(step, sides=sides))
            else:
                steps.append(step)
        return Block(steps, block.scalars)

    return replace(program, body=visit(program.body, 1))


def _recurs(step: Step) -> bool:
    return isinstance(step, Repeat) or any(nest.serial for nest in nests_of(step))


def _with_batches(
    steps: Sequence[Step],
    rewrite: Callable[[Repeat], list[Step]],
    in_items: Callable[[Sequence[Step], Dim], list[Step]],
) -> list[tuple[Step, list[Step] | None]]:
    """Each step, with what replaces it, if anything does. A run over a batch may go as a whole."""
    new: list[list[Step] | None] = []
    for at, step in enumerate(steps):
        if at < len(new):
            continue
        new.append(attempt("vectorisation", step, rewrite))
        if new[at] is None and (found := batch_around(steps, at)):
            start, stop, size = found
            start = max([start, *(past + 1 for past in range(start, at) if new[past] is not None)])
            try:
                new[start:] = [in_items(steps[start:stop], size), *[[]] * (stop - start - 1)]
            except Unsuitable as reason:
                _log.debug("no vectorisation across the batch of %s: %s", size, reason)
    return list(zip(steps, new, strict=True))


def _extent(count: Dim, start: Dim, length: Dim, steps: list[Step]) -> Dim:
    """How many of `count` iterations the part that begins at `start` has, if there is one."""
    if start == 0 and at_most(count, length):
        return count
    if dims.exact_quotient(count, length) is not None:
        return length
    size = dims.minimum(length, count - start)
    return named(size, 1, size, steps)


class _Widening(Copier):
    """Copies the early part for the lanes. Checks become alarms, and indexes are written out.

    Each slot of `rows` gets that row in place of each of its elements.
    """

    def __init__(
        self, plan: LanePlan, position: Dim, rows: Mapping[Slot, Place], alarm: Place
    ) -> None:
        self._scalars: dict[Symbol, Expression] = {plan.loop.index: Position(position)}
        self._plan, self._rows, self._alarm = plan, rows, alarm
        slots = {slot: row.slot for slot, row in rows.items()}
        super().__init__(Rewriter(move=self._widened, scalars=self._scalars), slots)

    def _widened(self, place: Place) -> Place:
        if row := self._rows.get(place.slot):
            return Place(row.slot, place.shape + row.shape, place.index + row.index)
        return place

    def steps(self, step: Step) -> list[Step]:
        match step:
            case Reserve() | Callback(fallback=Block()):  # The guards of a fallback follow it.
                return []
            case Swap(first, second) if id(step) in self._plan.parted:
                one, other = (Place.flat(slot, dims.axis(0)) for slot in (first, second))
                stores = Store(one, Load(other)), Store(other, Load(one))
                step = Kernel((Nest((self._plan.private[first],), stores),))
            case Callback(unless=Expression() as holds):
                fails = negated(self.rewriter.expression(holds))
                return [stored(Store(self._alarm, fails, is_alarm=True))]
        (new,) = super().steps(step)
        match new:
            case Assign(value, Position(operands=()) as position):
                self._scalars[value] = position
                return []
            case Kernel():
                return [replace(new, depth=0, scratch=())]
            case Repeat():
                is_innermost = not any(isinstance(inner, Repeat) for inner in walk(new.body))
                is_short = costs.is_foreseen(new.count)
                is_short = is_short and costs.likely(new.count) <= _LONGEST_CHUNK
                is_unpolled = (is_innermost and is_short) or self._plan.is_watched
                return [replace(new, exit=None, is_indivisible=new.is_indivisible or is_unpolled)]
        return [new]


class _Chunks:
    def __init__(self, plan: LanePlan) -> None:
        self._plan, self._loop = plan, plan.loop
        self._alarm = Place(Slot(BOOL, 1), (), ())
        count, self._length = dims.maximum(plan.loop.count, 0), self._chunk_length()
        self._is_whole = self._length == count
        self._count = 1 if self._is_whole else ceiling(count, self._length)
        self._chunk = counter(self._count)
        self._start = 0 if self._is_whole else self._chunk.dim * self._length
        self._head: list[Step] = []
        self._size = _extent(count, self._start, self._length, self._head)
        self._carried = self._fresh(plan.loop.carried)
        self._state: list[Expression] = list(map(Scalar, self._carried))
        self._buffers: dict[Slot, Place] = {}  # For a whole chunk of each scalar that is passed.

    @staticmethod
    def _fresh(values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(new_scalar(value.dtype, value) for value in values)

    def _chunk_length(self) -> Dim:
        plan, count = self._plan, dims.maximum(self._loop.count, 0)
        length = _CHUNK if plan.has_late and not (plan.totals or plan.is_heavy) else plan.width
        if plan.is_shared:
            if not (plan.has_late or plan.has_checks or plan.is_watched):
                return count
            groups = min(MOST_UNPOLLED_WORK // int(plan.cost + 1), _LONGEST_CHUNK // plan.width)
            length = plan.width * max(groups, _FEWEST_GROUPS)
        return count if isinstance(count, int) and count <= length else length

    def steps(self) -> list[Step]:
        plan, loop = self._plan, self._loop
        if plan.totals:
            schedule = plan.totals.schedule(plan.width, self._chunk, self._size, self._state)
        else:
            schedule = self._general_schedule()
        before = [stored(Store(self._alarm, NEVER))] * plan.has_checks + schedule.before
        steps = [*self._head, *self._early(schedule), *schedule.late]
        body = Block(steps, [ALWAYS, *schedule.following])
        kept = *loop.slots, *schedule.kept, *[self._alarm.slot] * plan.has_checks
        is_brief = plan.is_brief or self._is_whole
        initial = ALWAYS, *loop.initial[1:], *schedule.initial
        state = initial, (*self._carried, *schedule.held), body, schedule.results, kept
        exit = None if is_brief else self._exit()
        chunks = Repeat(self._count, self._chunk, *state, loop.origin, exit, is_brief)
        fast = Block([*before, chunks, *schedule.after], schedule.finals)

        return self._versioned(fast)

    def _versioned(self, fast: Block) -> list[Step]:
        """An empty loop must touch nothing. One of few, or of vast ones, stays as it was."""
        plan, loop = self._plan, self._loop
        limits: list[tuple[Dim, Dim]] = [(_FEWEST_IN_LANES if plan.is_heavy else 1, loop.count)]
        limits.append((plan.width * plan.private_bytes, MOST_PRIVATE_BYTES))
        tests: list[Expression] = [
            Apply(Elementwise("less_equal"), list(map(Position, pair)), BOOL)
            for pair in limits
            if not at_most(*pair)
        ]
        if not tests:
            return [*fast.steps, *map(Assign, loop.results, fast.scalars)]
        other = Block([], list(loop.initial[1:]))
        if plan.is_heavy or not at_most(*limits[1]):
            plain = replace(loop, results=self._fresh(loop.results))
            other = Block([plain], list(map(Scalar, plain.results)))
        pays = functools.reduce(functools.partial(combined, "bitwise_and"), tests)
        return [Branch(pays, (fast, other), loop.results)]

    def _general_schedule(self) -> Schedule:
        """The late part stays the scalar code that it was."""
        plan, schedule = self._plan, Schedule()
        if not plan.has_late:
            return schedule
        flag = None
        if (
            not plan.is_heavy
            and (condition := gate(plan.late, self._loop.carried, plan.passed)) is not ALWAYS
        ):
            flag = plan.passing(BOOL)
            schedule.early.append(stored(Store(flag, condition)))
        room = plan.width * ceiling(self._length, plan.width)
        for slot in plan.passed:
            self._buffers[slot] = Place(Slot(slot.dtype, static_size((room,))), (room,), (0,))
        late = self._in_order(plan.late)
        schedule.late = only_where(late, self._buffers[flag.slot]) if flag else [late]
        schedule.following = list(map(Scalar, late.results))
        schedule.results = self._fresh(late.results)
        schedule.finals = list(map(Scalar, schedule.results))
        return schedule

    def _exit(self) -> Unwind | None:
        """The loop's own, at the start of a chunk."""
        loop = self._loop
        if not loop.exit or not self._plan.is_watched:
            return loop.exit
        given = map(Assign, (loop.index, *loop.carried), (Position(self._start), *self._state))
        return replace(loop.exit, block=Block([*given, *loop.exit.block.steps]))

    def _in_order(self, body: Block) -> Repeat:
        """One chunk of the loop, with this body."""
        loop, index = self._loop, counter(self._size)
        rows = {slot: replace(row, index=(index.dim,)) for slot, row in self._buffers.items()}
        body = Copier(Rewriter(move=lambda place: rows.get(place.slot, place))).block(body)
        position = Assign(loop.index, Position(self._start + index.dim))
        body, initial = Block([position, *body.steps], body.scalars), (ALWAYS, *self._state)
        state = initial, loop.carried, body, self._fresh(loop.results), loop.slots
        return Repeat(self._size, index, *state, loop.origin, is_indivisible=True)

    def _early(self, schedule: Schedule) -> list[Step]:
        """The early part of one chunk."""
        plan, loop, width = self._plan, self._loop, self._plan.width
        is_one_group = at_most(self._length, width)
        groups = 1 if is_one_group else ceiling(self._size, width)
        group, steps = counter(groups), list[Step]()
        first = 0 if is_one_group else group.dim * width
        count = self._size if is_one_group else _extent(self._size, first, width, steps)
        lane, rows = counter(count), dict[Slot, Place]()
        sizes = plan.private | {slot: 1 for slot in plan.passed if slot not in self._buffers}
        for slot, size in sizes.items():
            own = Slot(slot.dtype, static_size((size, width)))
            rows[slot] = Place(own, (width,), (lane.dim,))
            steps += [Reserve(own, (size, width))] if own.size is None else []
        private = tuple(row.slot for row in rows.values())
        for slot, row in (self._buffers | schedule.rows).items():
            rows[slot] = replace(row, index=(row.index[0] + first + lane.dim,))
        padded = tuple(row.slot for row in rows.values() if row.slot not in private)
        widening = _Widening(plan, self._start + first + lane.dim, rows, self._alarm)
        body = widening.block(Block([*plan.early.steps, *schedule.early], [ALWAYS]))
        is_polled = any(isinstance(at, Repeat) and not at.is_indivisible for at in walk(body))
        exit = loop.exit if is_polled and not plan.is_shared else None
        state = count, lane, (ALWAYS,), (), body, (), (), loop.origin, exit
        steps.append(SideBySide(*state, True, width, private, padded))
        if plan.is_shared:
            steps = [self._shared(group, groups, steps, private)]
        elif not is_one_group:
            steps = [replace(plain_loop(group, groups, steps), origin=loop.origin)]
        return self._with_checks(steps) if plan.has_checks else steps

    def _shared(self, group: Value, count: Dim, steps: list[Step], own: Sequence[Slot]) -> Step:
        plan, loop = self._plan, self._loop
        each = costs.work(plan.early, plan.inner)
        work = None if each is None else each * count * plan.width
        tiles = tile_step(group, count, steps, work or 0, own, (), loop.origin)
        if plan.is_watched or (isinstance(work, int) and work <= MOST_UNPOLLED_WORK):
            return replace(tiles, work=work)
        return replace(tiles, work=work, is_indivisible=False, exit=loop.exit)

    def _with_checks(self, steps: list[Step]) -> list[Step]:
        """On an alarm, undo the stores that matter, and run the chunk as it was written."""
        plan, loop, index = self._plan, self._loop, counter(self._size)
        body = _Widening(plan, self._start + index.dim, {}, self._alarm).block(plan.early)
        exits = filter(None, map(exit_of, walk_with_cold(Block([loop]))))
        shown = tuple(dict.fromkeys(slot for exit in exits for slot in exit.reads))
        spared = {*plan.private, *plan.passed, self._alarm.slot}
        spared.update(filter(self._is_inert, changed_slots(body).difference(shown, spared)))
        node = Node(UNREACHABLE, (), location=loop.origin.location if loop.origin else None)
        span = plain_loop(index, self._size, body.steps)
        copies = backups(replace(span, exit=Unwind(node, (), Block(), shown)), spared)
        saving: list[Step] = [Reserve(at.copy, at.shape) for at in copies if at.copy.size is None]
        saving += (Kernel((item.save(),)) for item in copies)
        undo: list[Step] = [Kernel((item.restore(),)) for item in copies]
        holds, again = new_scalar(BOOL, loop.index), Block([*undo, self._in_order(loop.body)])
        check = Callback(node, (), unless=Scalar(holds), fallback=again)
        return [*saving, *steps, Assign(holds, negated(Load(self._alarm))), check]

    def _is_inert(self, slot: Slot) -> bool:
        """Whether a second run would fail in the same way, whatever the first has left here."""
        lateness = Lateness(self._loop, [slot])
        reached = Block(list(filter(lateness.is_whole, walk(self._loop.body))))
        loops = (step for step in walk(reached) if isinstance(step, Repeat))
        has_checks = any(isinstance(step, Callback) for step in walk(reached))
        return not has_checks and all(inner.runs_through for inner in loops)
