"""A loop whose iterations run at once, each in one lane of the vector registers.

    repeat s0 < 8 side by side in 8 lanes:
      s1 = m0[s0]                              one vector load
      repeat s2 < 60:                          one loop, for all the lanes
        s3 = m1[s2]                            the same in every lane, so a scalar
        m2[8*s2 + s0] = multiply(s1, s3)

It means what the plain loop means. A scalar that may differ between lanes is *varying*, and any
other is *uniform*. A branch or loop that a varying scalar controls is *divergent*: it runs for as
long as any lane needs it, under a mask of those that do.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from numfuse.ir.dims import Symbol
from numfuse.loops.ir.expressions import Expression, Load, Position, Slot, ordered, symbols_in
from numfuse.loops.ir.program import Assign, Branch, Repeat, walk


@dataclass(frozen=True)
class SideBySide(Repeat):
    """From 1 to `width` independent iterations. It has no checks, but an alarm ends it at once.

    The last index of a `private` or `padded` slot counts lanes, and has room for idle ones too.
    Nothing outside the loop uses a `private` slot.
    """

    width: int = 1
    private: tuple[Slot, ...] = ()
    padded: tuple[Slot, ...] = ()

    @functools.cached_property
    def divergence(self) -> Divergence:
        return Divergence(self)


class Divergence:
    """Which of a loop's scalars are varying, if each lane has its own copy of `private` slots."""

    def __init__(self, loop: Repeat, private: Collection[Slot] = ()) -> None:
        self.varying: set[Symbol] = {loop.index}
        self._private = private
        steps, known = list(walk(loop.body)), 0
        while known < len(self.varying):
            known = len(self.varying)
            for step in steps:
                if isinstance(step, Assign):
                    self._follow([step.value], [step.expression])
                elif isinstance(step, Branch):
                    self._follow(step.results, [step.condition])
                    yields = (side.scalars for side in step.sides)
                    for result, *sources in zip(step.results, *yields, strict=True):
                        self._follow([result], sources)
                elif isinstance(step, Repeat):
                    self._follow(step.results, _controls(step))
                    state = step.carried, step.results, step.initial[1:], step.body.scalars[1:]
                    for carried, result, *sources in zip(*state, strict=True):
                        self._follow([carried, result], sources)

    def _follow(self, values: Iterable[Symbol], sources: Iterable[Expression]) -> None:
        if self.varies(*sources):
            self.varying.update(values)

    def varies(self, *expressions: Expression) -> bool:
        nodes = ordered(expressions)
        is_own = any(isinstance(node, Load) and node.place.slot in self._private for node in nodes)
        return is_own or not self.varying.isdisjoint(symbols_in(nodes))

    def is_divergent(self, step: Branch | Repeat) -> bool:
        return self.varies(*([step.condition] if isinstance(step, Branch) else _controls(step)))


def _controls(loop: Repeat) -> list[Expression]:
    return [Position(loop.count), loop.initial[0], loop.body.scalars[0]]
