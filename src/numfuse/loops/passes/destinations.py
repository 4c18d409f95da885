"""Lets a matrix product write straight to the place that its result would be copied to.

`out[:, :64] = a @ b` is lowered as a product into a temporary, and a kernel that copies it. Both
become one product whose rows are spaced as those of `out` are. Where the copy transposes, the
product may be computed as `b.T @ a.T`.
"""

from __future__ import annotations

import dataclasses
from collections import Counter

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape
from numfuse.ir.shapes import at_most
from numfuse.loops.ir.expressions import Load, Place, Slot, stride
from numfuse.loops.ir.program import (
    Kernel,
    Nest,
    Product,
    Program,
    Reserve,
    Step,
    Store,
    program_users,
    written_slots,
)
from numfuse.loops.passes.rewriting import rewrite_blocks
from numfuse.loops.passes.tiling.products import Contraction

_COPIED = 8  # The price of an element that a kernel transposes, as `Contraction.packing` counts.


def redirect_products(program: Program) -> Program:
    users = program_users(program)
    return rewrite_blocks(program, lambda steps: _redirect(steps, users))


def _redirect(block: list[Step], users: Counter[Slot]) -> list[Step]:
    """A product moves down to its copy, so its destination is written no earlier than it was."""
    movable: dict[Slot, int] = {}  # The position of each product whose operands are still intact.
    steps: dict[int, Step] = {}
    gone: set[Slot] = set()
    for position, step in enumerate(block):
        match step:
            case Kernel((Nest(stores=(Store(value=Load(place=source)),)) as nest,)):
                earlier = steps.get(movable.get(source.slot, -1))
                if isinstance(earlier, Product) and (moved := _through(earlier, nest, source)):
                    del steps[movable.pop(source.slot)]
                    gone.add(source.slot)
                    step = moved
        written = written_slots(step)
        for slot, at in list(movable.items()):
            product = steps[at]
            assert isinstance(product, Product)
            if not written.isdisjoint((product.left.slot, product.right.slot)):
                del movable[slot]
        steps[position] = step
        if isinstance(step, Product) and not step.epilogue:
            if users[step.result] == 2 and step.result.home is None:
                movable[step.result] = position
    return [s for s in steps.values() if not (isinstance(s, Reserve) and s.slot in gone)]


def _through(product: Product, copy: Nest, source: Place) -> Product | None:
    """The product that does the copy too, if it copies every element and keeps rows or columns."""
    (store,) = copy.stores
    place, count = store.place, len(product.shape)
    if copy.reduced or copy.serial or store.is_alarm or place.indirections:
        return None
    if place.slot in (product.left.slot, product.right.slot, product.result):
        return None
    made, read = _radix(product.output.offset, product.shape), _radix(source.offset, copy.sizes)
    if made is None or read is None or 1 in product.shape[-2:]:
        return None
    offset = dims.fill(place.offset, "i", (0,) * len(copy.sizes))
    for axis in read:
        step = stride(place.offset, axis)
        if step is None or not dims.nonnegative(step):
            return None
        covered: Dim = 1
        while made and covered != copy.sizes[axis]:
            own = made.pop(0)
            offset = offset + step * covered * dims.axis(own)
            covered = covered * product.shape[own]
        if covered != copy.sizes[axis]:
            return None
    if made:
        return None
    moved = dataclasses.replace(product, result=place.slot, layout=offset)
    if stride(offset, count - 1) == 1:
        return moved
    if stride(offset, count - 2) != 1:
        return None
    turned, plain = Contraction.of(moved).transposed(), Contraction.of(product)
    saved = _COPIED * product.shape[-2] * product.shape[-1]
    return turned.product() if at_most(turned.packing(), plain.packing() + saved) else None


def _radix(offset: Dim, sizes: Shape) -> list[int] | None:
    """The axes from fastest to slowest, if the offset counts from 0 through them with no gaps."""
    rest = [axis for axis, size in enumerate(sizes) if size != 1]
    order: list[int] = []
    step: Dim = 1
    total: Dim = 0
    while rest:
        axis = next((at for at in rest if stride(offset, at) == step), None)
        if axis is None:
            return None
        rest.remove(axis)
        order.append(axis)
        total, step = total + step * dims.axis(axis), step * sizes[axis]
    return order if total == offset else None
