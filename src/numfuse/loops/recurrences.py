"""Speeds up scalar loops in which each iteration reads what the one before has stored.

Such a loop runs at the pace of that chain and of its mispredicted branches. So a cheap branch on
data becomes a choice, and an integer minimum or maximum takes its newest operand last.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence

from numfuse.ir import dims
from numfuse.loops.expressions import (
    Apply,
    Expression,
    Literal,
    Load,
    Place,
    combined,
    cost,
    ordered,
)
from numfuse.loops.program import Block, Branch, Kernel, Nest, Repeat, Store, walk
from numfuse.loops.straight_line import StraightLine, Unsuitable, loads_in, require
from numfuse.ops.elementwise import Elementwise, Select

_LARGEST_BODY = 32  # In additions. Both sides of its branches count.


def shorten_recurrences(block: Block) -> None:
    for step in list(walk(block)):
        if isinstance(step, Repeat) and step.runs_through and not step.carried:
            with contextlib.suppress(Unsuitable):
                step.body.steps = [_Recurrence(step).kernel()]


def _extreme(node: Expression) -> tuple[str, Sequence[Expression]] | None:
    """The name and operands of an integer minimum or maximum, which may be spelt as a choice."""
    if not isinstance(node, Apply) or node.dtype.kind not in "iu":
        return None
    if isinstance(node.op, Elementwise) and node.op.name in ("minimum", "maximum"):
        return node.op.name, node.operands
    test, *choices = node.operands
    if node.op == Select() and isinstance(test, Apply) and test.op == Elementwise("less"):
        for name, order in (("minimum", choices), ("maximum", choices[::-1])):
            if all(map(_is_same, test.operands, order)):
                return name, choices
    return None


def _is_same(first: Expression, second: Expression) -> bool:
    are_literals = isinstance(first, Literal) and isinstance(second, Literal)
    return first is second or (are_literals and vars(first) == vars(second))


def _terms(node: Expression, name: str) -> list[Expression]:
    """What a tree of minima, or of maxima, chooses among."""
    extreme = _extreme(node)
    if not extreme or extreme[0] != name:
        return [node]
    return list(dict.fromkeys(term for operand in extreme[1] for term in _terms(operand, name)))


class _Recurrence(StraightLine):
    def __init__(self, loop: Repeat) -> None:
        super().__init__()
        self._loop = loop

    def _branch(self, branch: Branch) -> None:
        require(loads_in([self._rewriter().expression(branch.condition)]))
        super()._branch(branch)

    def kernel(self) -> Kernel:
        self._block(self._loop.body)
        nodes = ordered(self._pending.values())
        require(sum(map(cost, nodes)) <= _LARGEST_BODY)
        late: set[Expression] = set()  # What has to wait for the iteration before.
        copies: dict[Expression, Expression] = {}
        for node in nodes:
            if not late.isdisjoint(node.operands) or self._was_just_stored(node):
                late.add(node)
            if extreme := _extreme(node):
                items = sorted(_terms(node, extreme[0]), key=late.__contains__)
                join = functools.partial(combined, extreme[0])
                copies[node] = functools.reduce(join, (copies[item] for item in items))
            elif isinstance(node, Apply):
                copies[node] = Apply(node.op, [copies[item] for item in node.operands], node.dtype)
            else:
                copies[node] = node
        require(late)
        stores = tuple(Store(place, copies[value]) for place, value in self._pending.items())
        return Kernel((Nest((), stores),))

    def _was_just_stored(self, node: Expression) -> bool:
        return isinstance(node, Load) and any(
            self._precedes(node.place, place) for place in self._pending
        )

    def _precedes(self, read: Place, written: Place) -> bool:
        step = dims.coefficient(written.offset, self._loop.index)
        return read.slot is written.slot and bool(step) and written.offset - read.offset == step
