"""Runs the late part of a loop only for those iterations in which it does something.

    if r < cutoff:
        counts[int(r / step)] += 1

The processor would often mispredict that branch. The lanes have worked out its condition already,
so the iterations that take it are first listed without a branch, and the loop runs over those.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from numfuse.ir.dims import Symbol
from numfuse.ir.graph import Value
from numfuse.ir.types import INDEX
from numfuse.loops.ir.expressions import Apply, Expression, Load, Place, Position, Scalar, Slot
from numfuse.loops.ir.kept import ALWAYS, NEVER, choose
from numfuse.loops.ir.program import Assign, Block, Branch, Repeat, Step, Store
from numfuse.loops.ir.tiles import counter
from numfuse.loops.passes.lanes.fission import new_scalar, stored
from numfuse.ops.elementwise import Cast, Elementwise


def gate(block: Block, unchanged: Sequence[Symbol | None], passed: Sequence[Slot]) -> Expression:
    """When a block does more than yield these scalars, in terms of the slots that are `passed`."""
    known: dict[Symbol, Expression] = {}
    expected: dict[Symbol, Symbol | None] = {}
    yields = block.scalars[len(block.scalars) - len(unchanged) :]
    for outcome, old in zip(yields, unchanged, strict=True):
        if not isinstance(outcome, Scalar) or outcome.value in expected:
            return ALWAYS
        expected[outcome.value] = old
    found: Expression = NEVER
    for step in block.steps:
        match step:
            case Assign(value, Load(place=place) as load) if place.slot in passed:
                known[value] = load
            case Assign(_, Position(operands=())):
                pass
            case Branch(Scalar(value=test), sides, results) if test in known:
                olds = [expected.pop(result, None) for result in results]
                own = choose(known[test], *(gate(side, olds, passed) for side in sides))
                found = own if found is NEVER else choose(found, ALWAYS, own)
            case _:
                return ALWAYS
    return found if all(new is old for new, old in expected.items()) else ALWAYS


def only_where(loop: Repeat, flags: Place) -> list[Step]:
    """The iterations of a loop whose elements of a row of flags are true."""
    (room,), index = flags.shape, counter(loop.count)
    assert isinstance(room, int)
    listed = Slot(INDEX, room)
    so_far, following, total = (_count(loop.index, room) for _ in range(3))
    step = Apply(Cast(INDEX), [Load(replace(flags, index=(index.dim,)))], INDEX)
    steps: list[Step] = [
        stored(Store(Place(listed, (room,), (so_far.dim,)), Position(index.dim))),
        Assign(following, Apply(Elementwise("add"), [Scalar(so_far), step], INDEX)),
    ]
    state = (ALWAYS, Position(0)), (so_far,), Block(steps, [ALWAYS, Scalar(following)]), (total,)
    listing = Repeat(loop.count, index, *state, (listed,), loop.origin, is_indivisible=True)
    at = counter(total.dim)
    position = Assign(loop.index, Load(Place(listed, (room,), (at.dim,))))
    body = Block([position, *loop.body.steps], loop.body.scalars)
    return [listing, replace(loop, count=total.dim, index=at, body=body)]


def _count(beside: Value, most: int) -> Value:
    value = new_scalar(INDEX, beside)
    value.low, value.high = 0, most
    return value
