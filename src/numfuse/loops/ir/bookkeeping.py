"""Finds the slight steps between two arrays' computations that could run ahead of both.

With run-time sizes, a product and the kernel after it are seldom neighbours:

    m2 = matmul(m0, m1)
    s1 = cast(s0)
    reserve m3[s0, 64]
    kernel: ...

The scalar and the reservation touch nothing that the product does, so they can come first.
"""

from __future__ import annotations

from collections.abc import Sequence

from numfuse.loops.ir.program import (
    Allocate,
    Assign,
    Callback,
    Product,
    Reserve,
    Step,
    cold_blocks_of,
    slots_of,
    written_slots,
)


def can_lead(step: Step, work: Sequence[Step]) -> bool:
    """Whether this is a scalar, a check or room in a slot, which may move up past `work`."""
    if isinstance(step, Reserve | Allocate):
        return not any(step.slot in slots_of(item) for item in work)
    if not isinstance(step, Assign | Callback):
        return False
    written = set().union(*map(written_slots, work))
    if isinstance(step, Callback):
        if step.unless is None or any(block.steps for block in cold_blocks_of(step)):
            return False
        if any(slot.home is not None or slot.is_shared for slot in written):
            return False  # The caller is to see those stores, should the check fail.
    return written.isdisjoint(slots_of(step))


def last_product(steps: Sequence[Step]) -> int | None:
    """The position of the product at the end, if only steps that can lead it come after it."""
    for position in reversed(range(len(steps))):
        step = steps[position]
        if isinstance(step, Product):
            is_last = all(can_lead(later, [step]) for later in steps[position + 1 :])
            return position if is_last else None
        if not isinstance(step, Assign | Callback | Reserve | Allocate):
            break
    return None
