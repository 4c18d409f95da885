"""Gives a matrix product the elementwise work that follows it, to do on each block in the cache."""

from __future__ import annotations

import dataclasses

from numfuse.ir import dims
from numfuse.loops.ir.expressions import Rewriter
from numfuse.loops.ir.program import Block, Kernel, Nest, Product, Step, blocks_of
from numfuse.loops.lowering.elements import unravel
from numfuse.loops.lowering.fusion import offset_of
from numfuse.loops.lowering.pieces import has_borders


def with_epilogue(product: Product, nest: Nest) -> Product | None:
    """The nest may see the product's rows in another shape, but its columns must be the same."""
    *rows, columns = product.shape
    *own_rows, own_columns = (*nest.sizes, 1) if columns == 1 else nest.sizes
    if product.epilogue or nest.reduced or own_columns != columns or has_borders(nest):
        return None
    index = [0 if size == 1 else dims.axis(axis) for axis, size in enumerate(rows)]
    axes = [entry for entry, size in zip(index, rows, strict=True) if size != 1]
    if own_rows != [size for size in rows if size != 1]:
        axes = list(unravel(offset_of(tuple(rows), index), tuple(own_rows)))
    epilogue = nest.rewritten(Rewriter([*axes, dims.axis(len(rows))]), product.shape)
    return dataclasses.replace(product, epilogue=epilogue)


def attach_epilogues(block: Block) -> None:
    """Hand over the kernels that also write other arrays, as when a gradient needs the product."""
    steps: list[Step] = []
    for step in block.steps:
        for inner in blocks_of(step):
            attach_epilogues(inner)
        match steps[-1:], step:
            case [Product() as product], Kernel((nest,), scratch=()) if _follows(nest, product):
                if fused := with_epilogue(product, nest):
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
