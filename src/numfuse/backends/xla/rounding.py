"""Keeps XLA to NumPy's rounding, where it has no option for that."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from numfuse.ir.graph import Node
from numfuse.ops import build
from numfuse.ops.elementwise import Elementwise
from numfuse.stablehlo.exporting import lowering as table
from numfuse.stablehlo.exporting.arrays import reduce, reshape
from numfuse.stablehlo.exporting.builder import Tensor, where
from numfuse.stablehlo.exporting.complex_functions import joined, parts
from numfuse.stablehlo.exporting.lowering import Lowering, Rule
from numfuse.stablehlo.exporting.real_functions import isnan


def _elementwise(lowering: Lowering, node: Node) -> Tensor:
    assert isinstance(node.op, Elementwise)
    name, result = node.op.name, table.RULES[Elementwise](lowering, node)
    assert isinstance(result, Tensor)
    if name == "multiply" and result.kind == "f":
        return where(isnan(result), math.nan, result)  # No sum can then fuse with the product.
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
    """XLA sums a reduction as a tree, but two vectors' product in one long chain."""
    if a.shape[-2] != 1 or b.shape[-1] != 1 or a.kind not in "fc":
        return plain(a, b)
    total = reduce(a * reshape(b, a.shape), [a.ndim - 1], Tensor.__add__, 0)
    return reshape(total, [*total.shape, 1])


RULES: dict[Any, Rule] = {Elementwise: _elementwise}
OVERRIDES = {"matmul": _matmul}
