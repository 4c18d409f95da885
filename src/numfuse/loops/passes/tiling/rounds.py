"""Strip-mines a loop of passes over arrays into *rounds*, inside which the work may be reordered.

    repeat s0 < 100: pass

becomes, for rounds of 16,

    repeat s1 < 7:
      any steps that have the effect of the next min(16, 100 - 16*s1) passes

Between two rounds every array is as the loop would have left it, so Ctrl-C can stop it there.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Region, Value, values_in
from numfuse.ir.types import BOOL, ArrayType
from numfuse.loops.ir.expressions import Expression, Position, Scalar, Slot
from numfuse.loops.ir.kept import ALWAYS
from numfuse.loops.ir.program import Assign, Block, Repeat, Reserve, Step, Swap
from numfuse.loops.ir.tiles import Reordered, counter, named, plain_loop
from numfuse.loops.passes.dependence import defined_in
from numfuse.loops.passes.rewriting import require


def copies_of(values: Sequence[Value]) -> tuple[Value, ...]:
    return tuple(Value(value.type, Region()) for value in values)


def after_swaps(steps: Sequence[Step], start: dict[Slot, Slot] | None = None) -> dict[Slot, Slot]:
    """For each slot that is swapped, the one whose memory it then has."""
    held = dict(start or {})
    for step in steps:
        if isinstance(step, Swap):
            one, other = step.first, step.second
            held[one], held[other] = held.get(other, other), held.get(one, one)
    return held


def hoisted_reserves(loop: Repeat) -> list[Step]:
    """Room for the temporaries of all passes, if each slot always holds arrays of one size."""
    varying, found = defined_in(loop), dict[Slot, Step]()
    for position, step in enumerate(loop.body.steps):
        if isinstance(step, Reserve):
            is_steady = step.kept == 0 and varying.isdisjoint(values_in(step.shape))
            require(is_steady, "a size changes between iterations")
            slot = after_swaps(loop.body.steps[:position]).get(step.slot, step.slot)
            if slot not in loop.slots:
                found[slot] = Reserve(slot, step.shape)
    return list(found.values())


class Rounds:
    def __init__(self, loop: Repeat, length: Dim) -> None:
        self._loop = loop
        self._count = (loop.count - 1) // length + 1
        self._index = counter(self._count)
        self._head: list[Step] = []
        self.first = named(self._index.dim * length, 0, loop.count - 1, self._head)
        self.passes = named(dims.minimum(length, loop.count - self.first), 1, length, self._head)
        self.carried = copies_of(loop.carried)  # At the start of a round.

    def rehearse(self, scalars: Sequence[Step]) -> Expression:
        """Shorten the last round, if these scalar steps alone end the loop. Gives the condition."""
        number, loop = counter(self.passes), self._loop
        trial = self.repeat(number, self.passes, scalars)
        more = Value(ArrayType((), BOOL), Region()), counter(self.passes + 1)
        *_, goes_on, count = results = copies_of([*loop.carried, *more])
        count.low, count.high = 1, self.passes
        yielded = [*loop.body.scalars, loop.body.scalars[0], Position(number.dim + 1)]
        self._head.append(
            replace(
                trial,
                initial=(*trial.initial, ALWAYS, Position(0)),
                carried=(*loop.carried, *more),
                body=Block(trial.body.steps, yielded),
                results=results,
            )
        )
        self.passes = count.dim
        return Scalar(goes_on)

    def repeat(self, number: Value, count: Dim, steps: Sequence[Step]) -> Repeat:
        """The round's first passes, with other steps, which define the body's scalars too."""
        loop = self._loop
        body = [Assign(loop.index, Position(self.first + number.dim)), *steps]
        return replace(
            plain_loop(number, count, body),
            initial=(ALWAYS, *map(Scalar, self.carried)),
            carried=loop.carried,
            body=Block(body, loop.body.scalars),
            results=copies_of(loop.carried),
        )

    def loop(self, steps: Sequence[Step], following: Sequence[Expression]) -> Repeat:
        """Of rounds, which run these steps and yield the condition and the carried scalars."""
        loop, exit = self._loop, self._loop.exit
        if exit:
            first = dims.as_atom(self.first)
            assert isinstance(first, Value) and first.expression is not None
            names = [Assign(loop.index, Position(first.expression))]
            names += map(Assign, loop.carried, map(Scalar, self.carried))
            exit = replace(exit, block=Block([*names, *exit.block.steps]))
        body = Block([*self._head, *steps], list(following))
        state = loop.initial, self.carried, body, loop.results, loop.slots, loop.origin, exit
        return Reordered(self._count, self._index, *state, loop.is_indivisible, loop)
