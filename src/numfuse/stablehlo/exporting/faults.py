"""StableHLO cannot raise. A program carries a status instead: the first check that failed, or 0.

It runs on after a failure, which is safe as no operation can leave its arrays. Loops stop.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from numfuse.ir.dims import Dim
from numfuse.ir.graph import Node
from numfuse.ir.types import ArrayType
from numfuse.stablehlo.exporting.builder import Tensor, full, where

# Only one failure is reported, so the details of all checks share these: a type, and a number.
Slot: TypeAlias = tuple[ArrayType, int]
STATUS: Slot = (ArrayType((), np.dtype(np.int32)), -1)


@dataclass(frozen=True)
class FaultSite:
    """What a status means: a check or a host call failed, or else some sizes outgrew a guess."""

    node: Node
    slots: Sequence[Slot]
    guessed: Mapping[Dim, int] = field(default_factory=dict)


def slots_for(details: Sequence[Tensor]) -> list[Slot]:
    seen: Counter[ArrayType] = Counter()
    slots = []
    for detail in details:
        slots.append((detail.type, seen[detail.type]))
        seen[detail.type] += 1
    return slots


class Faults:
    """What has gone wrong since a region began. `before` says that nothing had until then."""

    def __init__(self, before: Tensor | None = None) -> None:
        self._before = before
        self.slots: dict[Slot, Tensor] = {}

    def is_clear(self) -> Tensor | None:
        """Whether no check has failed so far, or None if none can have."""
        if not self.slots:
            return self._before
        clear = self.slots[STATUS].equals(0)
        return clear if self._before is None else clear & self._before

    def add(self, later: Mapping[Slot, Tensor]) -> None:
        clear = self.slots[STATUS].equals(0) if self.slots and later else None
        for slot, tensor in later.items():
            earlier = self.slots.get(slot)
            self.slots[slot] = where(clear, tensor, earlier) if clear and earlier else tensor

    def values(self, slots: Sequence[Slot]) -> list[Tensor]:
        return [self.slots.get(slot) or full(slot[0]) for slot in slots]
