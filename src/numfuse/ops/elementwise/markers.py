"""Operations that mean something to differentiation alone. `inline_calls` removes them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import field
from typing import Any, Literal

import numpy as np

from numfuse.ir.graph import Primitive, Value, primitive
from numfuse.ir.types import Array, ArrayType, require


@primitive
class StopGradient(Primitive):
    """Its operand, as a constant."""

    def infer(self, operand: ArrayType) -> ArrayType:
        return operand

    def reference(self, operand: Array) -> Array:
        return operand


@primitive
class Barrier(Primitive):
    """Its operand, under a new name, so that no pass shares what is deliberately computed twice."""

    def infer(self, operand: ArrayType) -> ArrayType:
        return operand

    def reference(self, operand: Array) -> Array:
        return operand


@primitive
class WithSlopes(Primitive):
    """Its first operand, as an elementwise function of the others. See `ops.slopes`."""

    slopes: tuple[Callable[..., Value], ...] = field(repr=False)

    def infer(self, value: ArrayType, *operands: ArrayType) -> ArrayType:
        require(all(operand == value for operand in operands), "slopes need equal types")
        return value

    def reference(self, value: Array, *operands: Array) -> Array:
        return value


@primitive
class Scale(Primitive):
    """A product or quotient that is 0 where its first operand is, whatever the factor.

    Spelled out as a `Select` it would lose its derivative at 0, and would not look linear.
    """

    name: Literal["multiply", "divide"]
    symmetric: bool = False  # A zero factor absorbs as well.

    def infer(self, operand: ArrayType, factor: ArrayType) -> ArrayType:
        require(operand == factor, "scale needs equal types")
        return operand

    def reference(self, operand: Array, factor: Array) -> Any:
        absorbed = (operand == 0) | ((factor == 0) & self.symmetric)
        return np.where(absorbed, np.zeros_like(operand), getattr(np, self.name)(operand, factor))
