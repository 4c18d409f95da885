"""What the rules of all routines share."""

from __future__ import annotations

from collections.abc import Sequence

from numfuse.ir.graph import Value, emit
from numfuse.ops.routines import Routine
from numfuse.ops.routines.bits import PackBits
from numfuse.ops.tables import BATCH, JVP, TRANSPOSE

for _table in (JVP, TRANSPOSE, BATCH):
    _table.waive("it is only a base class", Routine)


def over_stack(op: Routine, *operands: Value) -> Sequence[Value]:
    """The batching rule: the batch axis is one more axis of the stack."""
    return emit(op, operands).results


BATCH.register(PackBits)(over_stack)
for _table in (JVP, TRANSPOSE):
    _table.waive("it gives integers", PackBits)
