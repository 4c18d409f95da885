"""Keeps XLA to NumPy's rounding, where it has no option for that."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from numfuse.ir import dims
from numfuse.ir.graph import Node
from numfuse.ops import build
from numfuse.ops.elementwise import Elementwise
from numfuse.stablehlo.exporting.arrays import reduce, reshape
from numfuse.stablehlo.exporting.builder import Tensor, joined, parts, where
from numfuse.stablehlo.exporting.lowering import Exporter, Rule
from numfuse.stablehlo.exporting.rounding import matmul_in_blocks, uncontracted

_THIN, _DEEP = 8, 8192


def _elementwise(lowering: Exporter, op: Elementwise, node: Node) -> Tensor:
    name, result = op.name, uncontracted(lowering, op, node)
    if name not in ("add", "subtract") or result.kind not in "fc":
        return result
    for position, known in enumerate(map(build.known, node.operands)):
        if known is not None and not known.any():
            zero = -known if position and name == "subtract" else known
            if result.kind == "f":
                return _plus_zero(result, zero)
            return joined(*map(_plus_zero, parts(result), (zero.real, zero.imag)))
    return result


def _plus_zero(x: Tensor, zero: Any) -> Tensor:
    """XLA drops `+ 0.0`, which turns -0.0 into 0.0."""
    return x if np.signbit(zero).any() else where(x.equals(0), 0, x)


def _matmul(plain: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    """XLA sums a reduction as a tree, but a thin product in one long chain."""
    (rows, depth), columns = a.shape[-2:], b.shape[-1]
    if a.kind not in "fc":
        return plain(a, b)
    if rows == columns == 1:
        total = reduce(a * reshape(b, a.shape), [a.ndim - 1], Tensor.__add__, 0)
        return reshape(total, [*total.shape, 1])
    is_thin = dims.nonnegative(_THIN - dims.minimum(rows, columns))
    is_deep = dims.nonnegative(depth - _DEEP - 1)
    return matmul_in_blocks(plain, a, b) if is_thin and is_deep else plain(a, b)


RULES: dict[Any, Rule] = {Elementwise: _elementwise}
OVERRIDES = {"matmul": _matmul}
