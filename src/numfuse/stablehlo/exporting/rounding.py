"""Spellings that keep a compiler of StableHLO to NumPy's rounding, for targets that need them."""

from __future__ import annotations

import math
from collections.abc import Callable

from numfuse.ir import dims
from numfuse.ir.graph import Node
from numfuse.ops.elementwise import Elementwise
from numfuse.stablehlo.exporting import arrays
from numfuse.stablehlo.exporting.builder import Tensor, isnan, where
from numfuse.stablehlo.exporting.lowering import RULES, Exporter

_BLOCK = 512


def uncontracted(lowering: Exporter, op: Elementwise, node: Node) -> Tensor:
    """An `Elementwise`. A product passes through a select, so no sum can fuse with it."""
    result = RULES[Elementwise](lowering, op, node)
    assert isinstance(result, Tensor)
    if op.name == "multiply" and result.kind == "f":
        return where(isnan(result), math.nan, result)
    return result


def matmul_in_blocks(plain: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    """A deep product as the sum of a batch of shallow ones, whose errors do not pile up.

    The batch is no larger than the larger operand.
    """
    *batch, rows, depth = a.shape
    columns, at = b.shape[-1], len(batch)
    length = dims.maximum(_BLOCK, dims.minimum(rows, columns))
    count = dims.floordiv(depth + length - 1, length)
    a = arrays.resize(a, [*batch, rows, count * length])
    a = arrays.reshape(a, [*batch, rows, count, length])
    b = arrays.resize(b, [*batch, count * length, columns])
    b = arrays.reshape(b, [*batch, count, length, columns])
    parts = plain(arrays.transpose(a, [*range(at), at + 1, at, at + 2]), b)
    return arrays.reduce(parts, [at], Tensor.__add__, 0)
