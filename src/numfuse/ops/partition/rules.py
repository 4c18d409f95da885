"""Rules for partitioning."""

from __future__ import annotations

from collections.abc import Sequence

from numfuse.ir.graph import Value
from numfuse.ops import build
from numfuse.ops.partition import Partition
from numfuse.ops.tables import JVP


@JVP.register(Partition)
def _partition_jvp(
    op: Partition, operands: Sequence[Value], tangents: Sequence[Value], _: Value
) -> Value:
    return build.reordered(tangents[0], Partition(gives_order=True)(*operands))
