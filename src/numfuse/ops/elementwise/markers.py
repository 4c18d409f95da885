"""Operations that mean something to differentiation alone. `inline_calls` removes them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import field
from typing import Any, Literal

import numpy as np

from numfuse.ir.graph import Primitive, Value, primitive
from numfuse.ir.types import Array, ArrayType, require


class Marker(Primitive):
    """Gives its first operand, unless it says otherwise. All operands have one type."""

    is_marker = True
    is_total = True

    def infer(self, first: ArrayType, *others: ArrayType) -> ArrayType:
        require(all(other == first for other in others), "a marker needs equal types")
        return first

    def reference(self, *operands: Array) -> Any:
        return operands[0]


@primitive
class StopGradient(Marker):
    """Its operand, as a constant."""

    is_locally_constant = True


@primitive
class Barrier(Marker):
    """Its operand, under a new name, so that no pass shares what is deliberately computed twice."""


@primitive
class WithSlopes(Marker):
    """Its first operand, as an elementwise function of the others. See `ops.slopes`."""

    slopes: tuple[Callable[..., Value], ...] = field(repr=False)


@primitive
class Scale(Marker):
    """A product or quotient that is 0 where its first operand is, whatever the factor.

    Spelled out as a `Select` it would lose its derivative at 0, and would not look linear.
    """

    name: Literal["multiply", "divide"]
    symmetric: bool = False  # A zero factor absorbs as well.

    def reference(self, *operands: Array) -> Any:
        operand, factor = operands
        absorbed = (operand == 0) | ((factor == 0) & self.symmetric)
        return np.where(absorbed, np.zeros_like(operand), getattr(np, self.name)(operand, factor))
