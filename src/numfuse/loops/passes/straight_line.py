"""If-conversion and store forwarding: runs scalar steps symbolically, to leave one set of stores.

    t = x[i] * 2
    if t > 0:
        y[i] = t

leaves the single store `y[i] = select(x[i] * 2 > 0, x[i] * 2, y[i])`.
"""

from __future__ import annotations

from numfuse.ir.dims import Symbol
from numfuse.loops.ir.expressions import Apply, Expression, Kept, Load, Place, Rewriter, ordered
from numfuse.loops.ir.kept import choose
from numfuse.loops.ir.program import (
    Assign,
    Block,
    Branch,
    Callback,
    Kernel,
    Origin,
    Step,
    Store,
    defined_by,
    is_scalar_code,
    nests_of,
    places_of,
    walk,
)
from numfuse.loops.passes.dependence import are_distinct, is_inside
from numfuse.loops.passes.rewriting import Unsuitable, require
from numfuse.ops.special import SpecialFunction

_MOST_STEPS = 300


class StraightLine:
    """Every load that remains sees memory as it was before the pending stores."""

    def __init__(self) -> None:
        self._steps = 0
        self._scalars: dict[Symbol, Expression] = {}
        self._pending: dict[Place, Expression] = {}
        self._origins: dict[Place, Origin | None] = {}

    def _rewriter(self) -> Rewriter:
        return Rewriter(forward=self._forward, scalars=self._scalars)

    def _forward(self, place: Place) -> Expression | None:
        """What is to be stored here. No other pending store may be to the same element."""
        others = (other for other in self._pending if other.slot is place.slot and other != place)
        require(all(are_distinct(other, place) for other in others), "two accesses may meet")
        return self._pending.get(place)

    def _store(self, place: Place, value: Expression) -> None:
        if self._forward(place) or not (isinstance(value, Load) and value.place == place):
            self._pending[place] = value

    def _stores(self) -> tuple[Store, ...]:
        return tuple(Store(at, x, origin=self._origins.get(at)) for at, x in self._pending.items())

    def _block(self, block: Block) -> list[Expression]:
        for step in block.steps:
            self._steps += 1
            require(self._steps <= _MOST_STEPS, "its body is too long")
            self._step(step)
        return list(map(self._rewriter().expression, block.scalars))

    def _step(self, step: Step) -> None:
        match step:
            case Assign(value, expression):
                self._scalars[value] = self._rewriter().expression(expression)
            case Kernel((nest,)) if not nest.sizes:
                for store in nest.rewritten(self._rewriter()).stores:
                    self._store(store.place, store.value)
                    self._origins[store.place] = store.origin
            case Branch():
                self._branch(step)
            case _:
                raise Unsuitable("its body is not just scalar code")

    def _branch(self, branch: Branch) -> None:
        """Do the work of both sides, and choose between the results."""
        condition, before = self._rewriter().expression(branch.condition), self._pending
        outcomes, written = [], []
        for side in branch.sides:
            require(_can_speculate(side), "a side of a branch cannot run unless it is taken")
            self._pending = dict(before)
            outcomes.append(self._block(side))
            written.append(self._pending)
        self._pending = dict(before)
        for place in written[0] | written[1]:
            old = Kept(place) if place.slot.is_shared else Load(place)
            if_true, if_false = (side.get(place, old) for side in written)
            if if_true is not if_false:
                self._store(place, choose(condition, if_true, if_false))
        for result, *pair in zip(branch.results, *outcomes, strict=True):
            self._scalars[result] = choose(condition, *pair)


def _calls_scipy(step: Step) -> bool:
    """Such a call may warn, and can cost more than the branch around it ever does."""
    nodes = [node for nest in nests_of(step) for node in nest.expressions]
    nodes += ordered([step.expression]) if isinstance(step, Assign) else ()
    return any(isinstance(node, Apply) and isinstance(node.op, SpecialFunction) for node in nodes)


def _can_speculate(side: Block) -> bool:
    """Whether a branch's side is scalar code that touches only what is there even if not taken."""
    steps = list(walk(side))
    if not all(is_scalar_code(step) or isinstance(step, Branch | Callback) for step in steps):
        return False
    if any(map(_calls_scipy, steps)):
        return False
    defined = {value for step in steps for value in defined_by(step)}
    return all(is_inside(place, defined) for step in steps for place in places_of(step))
