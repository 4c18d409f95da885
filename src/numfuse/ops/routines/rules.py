"""What the rules of all routines share."""

from __future__ import annotations

from numfuse.ir.graph import Node
from numfuse.ops.factors import FACTORS, Factors, stacked
from numfuse.ops.routines import Routine
from numfuse.ops.tables import BATCH
from numfuse.ops.tools import unchanged

BATCH.register(Routine)(unchanged)  # The batch axis is one more axis of the stack.


@FACTORS.register(Routine)
def _stack_factors(op: Routine, node: Node) -> Factors:
    return stacked(node, 0 if op.dim_values else node.operands[0].ndim - op.item_axes)
