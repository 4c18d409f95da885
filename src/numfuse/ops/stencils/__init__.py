"""Weighted sums of neighbouring elements.

A sum of shifted views computes the same, but its transpose adds each view's cotangent to the
array in a pass of its own. As one primitive, the transpose is a `Correlate` again: one pass.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from numfuse.ir.dims import Shape
from numfuse.ir.graph import Node, primitive
from numfuse.ir.types import Array, ArrayType, replaced, require
from numfuse.ops.elementwise import Elementwise
from numfuse.ops.fusible import Cone, E, Elements, Fusible, Read


@primitive
class Correlate(Fusible):
    """`sum(signal[i + k] * weights[k] for k in range(taps))` along `axis`, wherever all exist.

    Along the other axes the weights have the signal's sizes. Usually they are a broadcast.
    """

    is_total = sums_products = True

    axis: int
    taps: int

    def infer(self, signal: ArrayType, weights: ArrayType) -> ArrayType:
        shape, axis = signal.shape, self.axis
        require(weights == signal.with_shape(replaced(shape, axis, self.taps)), "weights' type")
        return signal.with_shape(replaced(shape, axis, shape[axis] - self.taps + 1))

    def reference(self, signal: Array, weights: Array) -> Any:
        starts = range(signal.shape[self.axis] - self.taps + 1)
        shifted = (signal.take([at + k for at in starts], self.axis) for k in range(self.taps))
        return sum(part * weights.take([k], self.axis) for k, part in enumerate(shifted))

    def element(self, elements: Elements[E], node: Node, index: Shape) -> E:
        def apply(name: str, *operands: E) -> E:
            return elements.apply(Elementwise(name), operands, node.result.dtype, node)

        def term(k: int) -> E:
            sample = elements.at(node.operands[0], replaced(index, self.axis, index[self.axis] + k))
            weight = elements.at(node.operands[1], replaced(index, self.axis, k))
            return apply("multiply", sample, weight)

        return functools.reduce(functools.partial(apply, "add"), map(term, range(self.taps)))

    def cone(self, node: Node, below: Cone) -> Cone:
        return below._replace(cost=below.cost + 2).times(self.taps)

    def reads(self, node: Node) -> Iterator[Read]:
        return (read._replace(repeated=True) for read in super().reads(node))
