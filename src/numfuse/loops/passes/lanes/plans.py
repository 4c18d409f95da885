"""Decides whether a loop may run in lanes, whether that pays, and how wide: see `vectorisation`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape
from numfuse.ir.graph import values_in
from numfuse.ir.shapes import at_most
from numfuse.ir.types import INDEX, DType
from numfuse.loops.ir.expressions import Expression, Place, Position, Scalar, Slot, ordered
from numfuse.loops.ir.lanes import Divergence, SideBySide
from numfuse.loops.ir.program import (
    Assign,
    Block,
    Branch,
    Callback,
    Kernel,
    Repeat,
    Reserve,
    Step,
    Swap,
    Tiles,
    is_scalar_code,
    nests_of,
    places_of,
    slots_of,
    walk,
)
from numfuse.loops.passes.dependence import defined_in, is_inside
from numfuse.loops.passes.lanes import costs
from numfuse.loops.passes.lanes.accumulations import accumulations
from numfuse.loops.passes.lanes.contraction import contracted
from numfuse.loops.passes.lanes.costs import is_foreseen
from numfuse.loops.passes.lanes.fission import Fission, changed_slots, is_watched, stores_in
from numfuse.loops.passes.lanes.totals import Totals
from numfuse.loops.passes.lanes.unrolling import unrolled
from numfuse.loops.passes.rewriting import require

MOST_PRIVATE_BYTES = 1 << 23  # For all the lanes of one thread.
MOST_UNPOLLED_WORK = 1 << 28  # In additions, as are the other amounts of work.
_LEAST_WORK = 20_000  # Over the whole call. Less does not repay the compiler's time.
_THREADED_WORK = 1 << 16
_LEAST_GAIN = 1.5
_FEWEST_ITERATIONS = 6
_MOST_STEPS = 400
_LONG_BODY = 100  # Two registers of lanes would leave too few for its values.
_CHAIN = 6  # What a rounded sum in order waits, in each iteration.
_OVERHEAD = 40  # Of a loop in chunks.
_LONGEST_SUM = 128  # That may be added in order, with an error like that of NumPy's.
_CACHED_BYTES = 1 << 18


def _fits(step: Step) -> bool:
    if isinstance(step, Callback):
        return step.unless is not None
    is_known = isinstance(step, Assign | Kernel | Branch | Repeat | Swap | Reserve)
    return is_known and not isinstance(step, Tiles | SideBySide)


def _itemsize(steps: Sequence[Step]) -> int:
    """Of the widest floats, or failing those, of the widest elements that are stored."""
    nodes = ordered(step.expression for step in steps if isinstance(step, Assign))
    nodes += (node for step in steps for nest in nests_of(step) for node in nest.expressions)
    dtypes = {node.dtype for node in nodes if node.dtype.kind in "fc"}
    dtypes = dtypes or {store.place.slot.dtype for store in stores_in(steps)} or {INDEX}
    return max(4, *(dtype.itemsize // (1 + (dtype.kind == "c")) for dtype in dtypes))


def _is_harmless(check: Callback, loop: Repeat) -> bool:
    """Whether no index can rely on this check, so that work may run ahead of it."""
    sources = {at.value: at.expression for at in walk(loop.body) if isinstance(at, Assign)}

    def is_about_floats(node: Expression) -> bool:
        if isinstance(node, Scalar):
            return node.value in sources and is_about_floats(sources[node.value])
        kinds = {operand.dtype.kind for operand in node.operands}
        if kinds == {"b"}:
            return all(map(is_about_floats, node.operands))
        return bool(kinds) and kinds <= set("fc")

    assert check.unless
    return check.node.op.attributes().get("kind") is OverflowError or is_about_floats(check.unless)


class LanePlan:
    """Raises `Unsuitable`. The loop is likely to be started `runs` times.

    A loop that has been made from other steps has to beat those that it has `replaced`.
    """

    def __init__(
        self,
        loop: Repeat,
        temporaries: Callable[[Repeat], Sequence[Slot]],
        vector_bytes: int,
        fast_math: bool,
        runs: int,
        replaced: Block | None = None,
    ) -> None:
        require(loop.runs_through, "it may end early")
        require(not at_most(loop.count, _FEWEST_ITERATIONS - 1), "it is short")
        steps = list(walk(loop.body))
        require(len(steps) <= _MOST_STEPS, "its body is too long")
        require(all(map(_fits, steps)), "it has a call, a product or threads inside")
        self.loop, self.lanes = loop, max(vector_bytes // _itemsize(steps), 1)
        self._plain = costs.plain_cost(loop.body, self.lanes)
        self._trips = costs.trips(loop)
        if replaced:
            self._plain = costs.plain_cost(replaced, self.lanes) / self._trips
        is_open = not isinstance(loop.count, int) and runs == 1
        require(is_open or self._plain * self._trips * runs >= _LEAST_WORK, "it does little work")

        flat = replace(loop, body=unrolled(loop.body))
        self.inner = defined_in(flat)
        self.passed: list[Slot] = []  # Each stands for a scalar that the late part needs.
        own = temporaries(loop)
        fission = Fission(flat, own, self.passing)
        changed, self.late = changed_slots(fission.early), fission.late
        self.early, own = contracted(fission.early, [slot for slot in own if slot in changed])
        self.private, early = self._sizes(own), list(walk(self.early))
        self.parted: set[int] = set()  # The ids of the swaps that only some lanes may reach.
        self.is_watched = is_watched(loop)
        self.has_checks = any(isinstance(step, Callback) for step in early)
        self.has_late = bool(self.late.steps or loop.carried)
        has_loops = any(isinstance(at, Repeat | Kernel) and not is_scalar_code(at) for at in early)
        self.is_heavy = has_loops and self._plain > _LONG_BODY
        # Ctrl-C may wait for a light loop that runs through an array.
        places = (place for step in steps for place in places_of(step))
        moves = any(dims.coefficient(place.offset, loop.index) for place in places)
        self.is_brief = moves and not self.is_heavy
        self._require_safe()
        self.totals = self._totals(fast_math)
        self.cost = self._require_gain(is_reread=runs > 1)
        self.width = self._chosen_width()

        is_large = self.cost * self._trips / self.lanes >= _THREADED_WORK
        may_be_large = is_open or (self.is_heavy and not isinstance(self.work, int))
        self.is_shared = (self.is_heavy or not self.has_late) and (is_large or may_be_large)
        self.is_shared &= not at_most(loop.count, self.width)

    def passing(self, dtype: DType) -> Place:
        self.passed.append(Slot(dtype, 1))
        return Place(self.passed[-1], (), ())

    @functools.cached_property
    def work(self) -> Dim | None:
        """Of the early part of all the iterations, if sizes from outside the loop give it."""
        each = costs.work(self.early, self.inner)
        return None if each is None else each * dims.maximum(self.loop.count, 0)

    def _sizes(self, slots: Sequence[Slot]) -> dict[Slot, Dim]:
        """How many elements each private slot needs for one iteration."""
        steps, sizes = list(walk(self.early)), dict[Slot, Dim]()
        swapped = {slot for step in steps if isinstance(step, Swap) for slot in slots_of(step)}
        for slot in slots:
            family = swapped if slot in swapped else {slot}
            shapes: list[Shape] = [(at.size,) for at in slots if at in family and at.size]
            shapes += (at.shape for at in steps if isinstance(at, Reserve) and at.slot in family)
            used = [at.shape for step in steps for at in places_of(step) if at.slot is slot]
            for shape in (*shapes, *used):
                require(self.inner.isdisjoint(values_in(shape)), "a temporary changes its size")
            sizes[slot] = functools.reduce(dims.maximum, [1, *map(dims.product, shapes or used)])
        return sizes

    def _require_safe(self) -> None:
        early, loop = list(walk(self.early)), self.loop
        loops = [step for step in early if isinstance(step, Repeat)]
        late_checks = [step for step in walk(self.late) if isinstance(step, Callback)]
        for endless in (at for at in loops if not (is_foreseen(at.count) or at.runs_through)):
            # A lane that Python never reaches must not keep an earlier one from its failing check.
            inside = list(walk(Block([endless])))
            later = early[[id(at) for at in early].index(id(endless)) + len(inside) :]
            is_nested = any(at is endless for outer in loops for at in walk(outer.body))
            has_later = late_checks or any(isinstance(at, Callback) for at in later)
            require(not has_later and not (is_nested and self.has_checks), "a loop may never end")
        if self.is_watched:
            require(all(is_foreseen(at.count) for at in loops), "Ctrl-C might wait")
            require(self._plain * self.lanes <= MOST_UNPOLLED_WORK, "Ctrl-C would wait too long")
        if not all(_is_harmless(check, loop) for check in late_checks):
            doubtful = self.inner - {loop.index, *(inner.index for inner in loops)}
            places = (place for step in early for place in places_of(step))
            require(all(is_inside(at, doubtful) for at in places), "an index may rely on a check")
        divergence = Divergence(replace(loop, body=self.early), self.private)
        for step in early:
            if isinstance(step, Branch | Repeat) and divergence.is_divergent(step):
                self.parted.update(id(at) for at in walk(Block([step])) if isinstance(at, Swap))
            for nest in nests_of(step):
                require(not divergence.varies(*map(Position, nest.sizes)), "a size varies")
                terms = dims.product(nest.sizes[axis] for axis in nest.reduced)
                is_rounded = any(store.is_rounded_sum for store in nest.stores)
                require(not is_rounded or at_most(terms, _LONGEST_SUM), "it has a long sum")
                require(not any(store.is_alarm for store in nest.stores), "it has an alarm")

    def _totals(self, fast_math: bool) -> Totals | None:
        """If the late part of a light loop only accumulates."""
        if self.is_heavy or not (found := accumulations(self.loop, self.late, self.inner)):
            return None
        places = [item.target for item in found if isinstance(item.target, Place)]
        is_there = not self.has_checks or all(is_inside(at, self.inner) for at in places)
        is_seen = self.is_watched and (self.has_checks or not self.is_brief)
        return Totals(self.loop, found, fast_math, may_wait=is_there and not is_seen)

    def _require_gain(self, is_reread: bool) -> float:
        """The cost of the early part for one register of iterations."""
        early, lanes = replace(self.loop, body=self.early), self.lanes
        cost = costs.LaneCost(early, self.private, lanes, is_reread).of(self.early)
        plain, late = self._plain, costs.plain_cost(self.late, lanes)
        if self.totals:
            late = max(2 * self.totals.terms_in_order, _CHAIN) if self.totals.terms_in_order else 0
            plain = max(plain, _CHAIN) if self.totals.has_rounding else plain
        elif self.has_late:
            late += _CHAIN
        registers = -(-self._trips // lanes)
        each = (cost * registers + _OVERHEAD) / self._trips + late
        require(each * _LEAST_GAIN <= plain, "lanes would gain little")
        return cost

    @functools.cached_property
    def private_bytes(self) -> Dim:
        """For one iteration."""
        return sum(size * slot.dtype.itemsize for slot, size in self.private.items())

    def _chosen_width(self) -> int:
        """A second register keeps the processor busy while the first waits for its last result."""
        width = self.lanes
        bodies = [at.body for at in walk(self.early) if isinstance(at, Repeat)] or [self.early]
        shortest = min(sum(map(costs.operations, walk(body))) for body in bodies)
        if shortest <= _LONG_BODY and self._trips >= 4 * width:
            width *= 1 + (2 * width * costs.likely(self.private_bytes) <= _CACHED_BYTES)
        # Terms that are taken in order overlap better with the next chunk's work if that is longer.
        is_straight = not any(isinstance(step, Branch | Repeat) for step in walk(self.early))
        if self.totals and self.totals.terms_in_order > 1 and is_straight:
            width *= 1 + (shortest <= _LONG_BODY and self._trips >= 12 * width)
        while width >= 2 * self._trips:
            width //= 2
        is_large = at_most(MOST_PRIVATE_BYTES, width * self.private_bytes)
        require(not is_large, "its temporaries are large")
        require(width > 1, "it has one lane")
        return width
