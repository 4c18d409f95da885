"""Finds when an element of a pointwise loop has *settled*: no later pass would change it.

In `z = select(z < 4, z * 2, z)`, suppose that `z < 4` is false. Two passes then simplify to the
same value as one, and the condition is false again in the second. By induction the element has
reached a fixed point. Where no such proof is found, an element has settled once a pass leaves its
bits as they were, and has not used the loop's counter to do so.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from numfuse.ir.dims import Symbol
from numfuse.ir.graph import Value
from numfuse.ir.types import BOOL
from numfuse.loops.ir import kept
from numfuse.loops.ir.expressions import (
    Apply,
    Expression,
    Literal,
    Load,
    Position,
    Rewriter,
    Scalar,
    Slot,
    combined,
    negated,
    ordered,
    symbols_in,
)
from numfuse.loops.ir.kept import ALWAYS, NEVER, choose
from numfuse.loops.ir.program import Repeat
from numfuse.loops.passes.rewriting import Unsuitable, require
from numfuse.loops.passes.tiling.pointwise_passes import PointwisePass
from numfuse.ops.elementwise import Cast, Elementwise, Select

_MOST_GUESSES = 8
_Facts: TypeAlias = Mapping[Expression, Expression]
_RESTLESS = "its elements may never settle"


class Settling(NamedTuple):
    arrays: dict[Slot, Expression]  # An element of each, after a pass.
    is_active: Expression  # False if later passes would leave all of those alone.


def _is_zero(node: Expression) -> bool:
    return isinstance(node, Literal) and not any(node.dtype.type(node.value).tobytes())


def _is_never_negative_zero(node: Expression) -> bool:
    """A sum is -0.0 only if both its terms are."""
    match node:
        case Apply(op=Elementwise("add")):
            return any(map(_is_never_negative_zero, node.operands))
        case Apply(op=Cast(), operands=[operand]):
            return operand.dtype == BOOL
    return _is_zero(node)


def _folded(node: Apply) -> Expression:
    first, last = node.operands[0], node.operands[-1]
    match node.op:
        case Select():
            return choose(*node.operands)
        case Cast() if first is NEVER:
            return Literal(0, node.dtype)
        case Elementwise("invert") if first in (ALWAYS, NEVER):
            return NEVER if first is ALWAYS else ALWAYS
        case Elementwise("invert") if isinstance(first, Apply) and first.op == node.op:
            return first.operands[0]
        case Elementwise("bitwise_and" | "bitwise_or" as name) if node.dtype == BOOL:
            decisive, idle = (NEVER, ALWAYS) if name == "bitwise_and" else (ALWAYS, NEVER)
            if decisive in (first, last):
                return decisive
            return last if first is idle else first if last in (idle, first) else node
        case Elementwise("subtract") if _is_zero(last):
            return first
        case Elementwise("add") if _is_zero(first) or _is_zero(last):
            other = last if _is_zero(first) else first
            return other if node.dtype.kind in "iu" or _is_never_negative_zero(other) else node
        case Elementwise("multiply") if node.dtype.kind in "iu":
            return next(filter(_is_zero, node.operands), node)
    return node


class Simplifier:
    """Folds constants, and makes equal expressions the same object."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Expression] = {}

    def _unique(self, node: Expression) -> Expression:
        key: Hashable
        match node:
            case Literal() if node.dtype == BOOL:
                return ALWAYS if node.value else NEVER
            case Literal():
                key = node.dtype, np.array(node.value).astype(node.dtype).tobytes()
            case Scalar():
                key = "scalar", node.value
            case Position():
                key = "position", node.dim
            case Load():
                key = node.place.slot, node.place.offset
            case _:
                assert isinstance(node, Apply)
                key = node.op, node.operands
        return self._known.setdefault(key, node)

    def __call__(self, roots: list[Expression], facts: _Facts | None = None) -> list[Expression]:
        facts, done = facts or {}, dict[Expression, Expression]()
        for node in ordered(roots):
            new = node
            if isinstance(node, Apply):
                operands = [done[operand] for operand in node.operands]
                new = _folded(Apply(node.op, operands, node.dtype)).made_by(node.origin)
            new = self._unique(new)
            done[node] = facts.get(node) or facts.get(new, new)
        return [done[root] for root in roots]


def _facts(condition: Expression, value: Expression = NEVER) -> _Facts:
    """What follows if a condition has this value."""
    found = {condition: value}
    if isinstance(condition, Apply) and condition.dtype == BOOL:
        if condition.op == Elementwise("invert"):
            found |= _facts(condition.operands[0], ALWAYS if value is NEVER else NEVER)
        elif condition.op == Elementwise("bitwise_or" if value is NEVER else "bitwise_and"):
            for operand in condition.operands:
                found |= _facts(operand, value)
    return found


def settling(loop: Repeat, body: PointwisePass) -> Settling:
    simplify, slots = Simplifier(), list(body.arrays)

    def given(some: Expression, roots: list[Expression]) -> list[Expression]:
        rewriter = Rewriter(scalars={**body.counters, body.some: some})
        return simplify(list(map(rewriter.expression, roots)))

    *values, flag = given(ALWAYS, [*body.arrays.values(), body.flag or NEVER])
    arrays, used = dict(zip(slots, values, strict=True)), symbols_in(ordered([*values, flag]))
    require(set(loop.carried).isdisjoint(used), "its arrays depend on a scalar that it carries")
    following: dict[Symbol, Expression] = {loop.index: Position(loop.index.dim + 1)}
    again = Rewriter(forward=lambda place: arrays.get(place.slot), scalars=following)

    def is_final(active: Expression) -> bool:
        twice = simplify(list(map(again.expression, [*values, active])))
        return simplify(twice, facts := _facts(active)) == [*simplify(values, facts), NEVER]

    if body.flag:
        # An element whose flag is false must not notice when the others' are too.
        ending, *last = given(NEVER, [body.scalars[0], *body.arrays.values()])
        is_same = simplify(last, _facts(flag)) == simplify(values, _facts(flag))
        require(ending is NEVER and is_same and is_final(flag), _RESTLESS)
        return Settling(arrays, flag)
    for guess, _ in zip(_guesses(values, simplify), range(_MOST_GUESSES), strict=False):
        if is_final(guess):
            return Settling(arrays, guess)
    if not all(map(_is_masked, values)):
        raise Unsuitable(_RESTLESS)
    changes = (kept.differs(Load(body.place(slot)), value) for slot, value in arrays.items())
    either = functools.partial(combined, "bitwise_or")
    (active,) = simplify([functools.reduce(either, [*changes, *_uses(values, loop.index)])])
    require(active is not ALWAYS, _RESTLESS)
    return Settling(arrays, active)


def _guesses(values: list[Expression], simplify: Simplifier) -> Iterator[Expression]:
    """The conditions that choose or count, and their opposites."""
    users = (at for at in ordered(values) if isinstance(at, Apply))
    found = [at.operands[0] for at in users if isinstance(at.op, Select | Cast)]
    for condition in dict.fromkeys(at for at in reversed(found) if at.dtype == BOOL):
        yield from simplify([condition, negated(condition)])


def _is_masked(value: Expression) -> bool:
    """Whether some elements are likely to keep their value, or be given the same one again."""
    match value:
        case Apply(op=Select(), operands=[_, *choices]):
            return any(isinstance(at, Load | Literal) or _is_masked(at) for at in choices)
        case Apply(op=Elementwise("add"), operands=[Load(), Apply(op=Cast(), operands=[term])]):
            return term.dtype == BOOL
    return value.dtype == BOOL


def _uses(values: list[Expression], index: Value) -> list[Expression]:
    """For each value, a condition without which it does not depend on the index."""
    found: dict[Expression, Expression] = {}
    for node in ordered(values):
        inner = [found[operand] for operand in node.operands]
        if isinstance(node, Apply) and isinstance(node.op, Select):
            inner[1:] = [choose(node.operands[0], *inner[1:])]
        own: Expression = ALWAYS if index in symbols_in([node]) else NEVER
        found[node] = functools.reduce(functools.partial(combined, "bitwise_or"), inner, own)
    return [found[value] for value in values]
