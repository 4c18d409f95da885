"""Decides which values of a loop or branch its backward pass stores, and which it recomputes.

What is stored never outweighs what was read: of an array that changes, only the slices.

    for i in range(n):
        s = s * exp(x[i])

The backward pass needs `s` and `exp(x[i])` from every trip. `s` varies, so it is stored on a tape.
`x` does not change, so `exp(x[i])` is a cheap function of the index, and is computed again.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from numfuse.ir.dims import Dim
from numfuse.ir.graph import Node, Region, Value, building, values_in
from numfuse.ir.rewrite import Cloner
from numfuse.ops import build
from numfuse.ops.control import index_parameter
from numfuse.ops.elementwise import Elementwise
from numfuse.ops.views.boxes import covers

_ARITHMETIC = ("add", "subtract", "multiply", "negative")  # Quicker than a store and a load.

# Emits the read of a stored value. The cloner has restored the values that it depends on.
Reader = Callable[[Cloner], Value]


class Variance(enum.IntEnum):
    """How a value changes over all the loops around it, not only the innermost."""

    INVARIANT = 0
    INDEXED = 1  # A cheap function of the indexes and of invariants.
    VARYING = 2


def reads_part(node: Node) -> bool:
    """Whether the result is some of the first operand's elements, and perhaps not all."""
    if not node.op.reindexes:
        return False
    view = build.as_view(node.result)
    return not covers(view[1], view[0].shape) if view else not node.op.copies_operand


class ResidualPlanner:
    def __init__(self) -> None:
        self.looped: set[Region] = set()
        self.variances: dict[Value, Variance] = {}

    def variance(self, value: Value) -> Variance:
        default = Variance.VARYING if value.region in self.looped else Variance.INVARIANT
        return self.variances.get(value, default)

    def note(self, node: Node) -> None:
        """Classify the results of a node that was just emitted in a loop."""
        if node.is_pure and not node.regions:
            variance = max(map(self.variance, node.uses), default=Variance.INVARIANT)
            is_cheap = node.op.is_pointwise or node.op.is_marker or node.op.reindexes
            if variance is Variance.INVARIANT or is_cheap or not node.operands:
                self.variances.update(dict.fromkeys(node.results, variance))

    def _recomputes(self, value: Value, node: Node) -> bool:
        if node.op.reindexes:
            return not reads_part(node) or self.variance(node.operands[0]) < Variance.VARYING
        if not node.operands:
            return not node.regions and node.is_pure
        return self.variances.get(value, Variance.VARYING) < Variance.VARYING

    def plan(self, known: Region, linear: Region) -> Residuals:
        """How to give `linear` the values of `known` that it uses."""
        plan = self._plan(known, linear, set())
        spared = self._derivable(known, set(plan.stored))
        return plan if spared.isdisjoint(plan.stored) else self._plan(known, linear, spared)

    def _derivable(self, known: Region, stored: set[Value]) -> set[Value]:
        """What a little arithmetic gives from values that the backward pass has anyway."""
        found: set[Value] = set()

        def is_at_hand(value: Value) -> bool:
            is_steady = known in self.looped and self.variance(value) < Variance.VARYING
            return is_steady or value in found or value in stored

        for node in known.nodes:
            is_quick = isinstance(node.op, Elementwise) and node.op.name in _ARITHMETIC
            if is_quick or (
                node.op.reindexes and build.as_view(node.result) and not reads_part(node)
            ):
                found.update(node.results if all(map(is_at_hand, node.uses)) else ())
        return found

    def _plan(self, known: Region, linear: Region, spared: set[Value]) -> Residuals:
        plan = Residuals(linear, [], [])
        seen: set[Value] = set()
        pending = linear.free_values()
        while pending:
            value = pending.pop()
            if value.region is not known or value in seen or value in known.parameters[:1]:
                continue
            seen.add(value)
            if value.expression is not None:
                pending += values_in([value.expression])
            elif value.producer and (value in spared or self._recomputes(value, value.producer)):
                pending += value.producer.uses
            else:
                plan.stored.append(value)
                pending += values_in(value.shape)
        plan.needed.extend(sorted(seen, key=lambda value: value.serial))
        plan.stored.sort(key=lambda value: value.serial)
        return plan


@dataclass(frozen=True)
class Residuals:
    linear: Region
    needed: list[Value]  # Oldest first, so each comes after those that it depends on.
    stored: list[Value]

    def restore(
        self, readers: Mapping[Value, Reader], loop: tuple[Value, Dim] | None = None
    ) -> Region:
        """The linear region, led by nodes that get its residuals back.

        For a loop's body, `loop` is the index of the forward pass and the number of trips.
        """
        cloner = Cloner()
        with building(Region()) as region:
            if loop:
                cloner.copies[loop[0]] = index_parameter(region, loop[1])
            for value in self.needed:
                if value in readers:
                    cloner.copies[value] = readers[value](cloner)
                elif value.expression is not None:
                    cloner.copies[value] = build.dim_value(cloner.dim(value.expression))
                elif value.producer and value not in cloner.copies:
                    cloner.run([value.producer])
            region.results = cloner.inline(self.linear, [])
        return region
