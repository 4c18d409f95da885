"""Bounds the pools that no collector can serve: see `heap/collection.py`."""

from __future__ import annotations

from typing import Any

from numfuse.frontend.trace import current
from numfuse.frontend.values.convert import as_index
from numfuse.frontend.values.storage import refuse_if
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Value
from numfuse.ops import build

SLACK = 1 << 21  # The elements by which a loop may grow its pools, however little is live.
GROWTH = 3  # The next collection comes when they are this many times what the last one left.
_UNCOLLECTED = 8  # Without a collector, the slack is this many times as much.


def sizes() -> dict[Any, Dim]:
    """How many elements each pool takes now."""
    return {
        pool: sum(
            as_index(part.length) + sum(one.value.type.size for one in part.columns + part.flats)
            for part in pool.parts.values()
        )
        for pool in current().pools.values()
    }


def limit_growth(before: dict[Any, Dim]) -> None:
    """Leave the call to Python once the pools are far larger than they were."""
    if current().may_break_here() and (now := sizes()) != before:
        most = _UNCOLLECTED * SLACK + GROWTH * sum(before.values())
        give_up_if(build.at_most(most, sum(now.values())))


def give_up_if(flag: Value) -> None:
    message = "these linked objects or inner lists outgrow what compiled code can collect"
    with current().exceptions.suspended():
        refuse_if(flag, message, "keep the data in arrays")
