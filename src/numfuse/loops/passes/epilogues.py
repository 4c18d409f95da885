"""Gives a matrix product the elementwise work that follows it, to do on each block in the cache."""

from __future__ import annotations

from numfuse.ir import dims
from numfuse.ir.shapes import offset_of
from numfuse.loops.ir.program import Block, Kernel, Nest, Product, Step, blocks_of


def attach_epilogues(block: Block) -> None:
    """Hand over the kernels that also write other arrays, as when a gradient needs the product."""
    steps: list[Step] = []
    for step in block.steps:
        for inner in blocks_of(step):
            attach_epilogues(inner)
        match steps[-1:], step:
            case [Product() as product], Kernel((nest,), scratch=()) if _follows(nest, product):
                if fused := product.with_epilogue(nest):
                    steps[-1] = fused
                    continue
        steps.append(step)
    block.steps = steps


def _follows(nest: Nest, product: Product) -> bool:
    """Whether each point needs just its own element of the product, and leaves its operands."""
    if not nest.sizes or nest.serial or dims.product(nest.sizes) != dims.product(product.shape):
        return False
    if product.layout is not None:
        return False
    if any(store.place.slot in (product.left.slot, product.right.slot) for store in nest.stores):
        return False
    own = offset_of(nest.sizes, [dims.axis(axis) for axis in range(len(nest.sizes))])
    return {place.offset for place in nest.places if place.slot is product.result} == {own}
