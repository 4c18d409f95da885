"""Sharding rules, which describe an operation as `einsum` would: by a label for each axis.

A matrix product is `[[0, 1], [1, 2]]` for its operands and `[[0, 2]]` for its result. Axes with one
label are cut alike, and each rank runs the operation on its blocks. Cutting along label 1, which no
result has, leaves a partial sum on each rank, and the ranks then combine those.

A rule in `FACTORS` is `rule(op, node)`. With no rule, every rank does all the work.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from numfuse.ir.graph import Node, Value
from numfuse.ops.tables import Table

Labels: TypeAlias = Sequence[int | None]  # For each axis. None is for one that must be whole.


@dataclass(frozen=True)
class Factors:
    operands: Sequence[Labels]
    results: Sequence[Labels]
    combine: str = "add"
    # The operands that count along an axis, and so count from 0 within a block.
    counters: Mapping[int, int] = field(default_factory=dict)
    # Whether the split of an axis that must be whole goes to another axis, rather than away.
    moves_splits: bool = False

    def is_reduced(self, label: int) -> bool:
        return not any(label in labels for labels in self.results)


FACTORS: Table[Factors] = Table()


def stacked(node: Node, count: int = 0, whole: Collection[int] = ()) -> Factors:
    """For what does the same all along its first `count` axes, but for those that must be `whole`.

    With none, every rank does all the work, which is right for any operation.
    """

    def labels(value: Value) -> Labels:
        return [at if at < count and at not in whole else None for at in range(value.ndim)]

    return Factors([*map(labels, node.operands)], [*map(labels, node.results)], moves_splits=True)
