"""The order in which CPython goes through a set to which members have only been added, one by one.

That is the order of its slots. A member goes to the slot that the low bits of its hash name, or to
the first free one of the next nine, and failing that the higher bits choose where to look next.
When three fifths of the slots are taken, their members move, in order, to a larger table.
"""

from __future__ import annotations

from typing import Any

import numpy as np

_FEWEST_SLOTS, _NEIGHBOURS, _SHIFT, _LARGE = 8, 9, 5, 50_000


def positions(hashes: Any) -> Any:
    """The indexes of the members that have these hashes, in the set's order."""
    slots = np.full(_FEWEST_SLOTS, -1)
    for member in range(len(hashes)):
        slots[_free_slot(slots, hashes[member])] = member
        if 5 * (member + 1) >= 3 * (len(slots) - 1):
            slots = _grown(slots, hashes, (member + 1) * (2 if member >= _LARGE else 4))
    return slots[slots >= 0]


def _grown(old: Any, hashes: Any, wanted: int) -> Any:
    size = len(old)
    while size <= wanted:
        size *= 2
    slots = np.full(size, -1)
    for member in old:
        if member >= 0:
            slots[_free_slot(slots, hashes[member])] = member
    return slots


def _free_slot(slots: Any, code: Any) -> Any:
    mask, higher = len(slots) - 1, code.astype(np.uint64)
    start = slot = int(code) & mask
    while slots[slot] >= 0:
        if slot < start + _NEIGHBOURS <= mask:
            slot += 1
        else:
            higher >>= _SHIFT
            start = slot = (5 * start + 1 + (int(higher) & mask)) & mask
    return slot
