"""Gives a matrix product the elementwise work that follows it, to do on each block in the cache.

In `np.tanh(x @ w + b)`, the sum and the `tanh` are the product's *epilogue*. Lowering attaches one
that overwrites the product. This pass attaches those that write other arrays.
"""

from __future__ import annotations

from numfuse.ir import dims
from numfuse.ir.shapes import offset_of
from numfuse.loops.ir.bookkeeping import last_product
from numfuse.loops.ir.program import Kernel, Nest, Product, Program, Step
from numfuse.loops.passes.rewriting import rewrite_blocks


def attach_epilogues(program: Program) -> Program:
    """Hand over the kernels that also write other arrays, as when a gradient needs the product."""
    return rewrite_blocks(program, _attach)


def _attach(block: list[Step]) -> list[Step]:
    steps: list[Step] = []
    for step in block:
        match step:
            case Kernel((nest,), scratch=()) if (position := last_product(steps)) is not None:
                product = steps[position]
                assert isinstance(product, Product)
                if _follows(nest, product) and (fused := product.with_epilogue(nest)):
                    steps[position:] = [*steps[position + 1 :], fused]
                    continue
        steps.append(step)
    return steps


def _follows(nest: Nest, product: Product) -> bool:
    """Whether each point needs just its own element of the product, and leaves its operands."""
    if not nest.sizes or nest.serial or dims.product(nest.sizes) != dims.product(product.shape):
        return False
    operands = product.left.slot, product.right.slot
    if product.layout is not None or any(store.place.slot in operands for store in nest.stores):
        return False
    own = offset_of(nest.sizes, [dims.axis(axis) for axis in range(len(nest.sizes))])
    return {place.offset for place in nest.places if place.slot is product.result} == {own}
