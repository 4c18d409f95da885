"""Transposes an array ahead of a kernel that rereads it, where that gives better vectors.

The forces between `n` points read all of `positions[n, 3]` for each point. A vector of eight `x`
coordinates would take strided loads, but from a copy of shape `[3, n]` it takes one.
"""

from __future__ import annotations

import dataclasses
import functools
import logging
import math
from collections.abc import Iterator, Sequence

from numfuse.backends.codegen.llvm.target import Target
from numfuse.backends.codegen.schedule import estimate, volume
from numfuse.ir.dims import Shape
from numfuse.ir.shapes import domain, static_size
from numfuse.ir.sizes import guess
from numfuse.loops.ir.expressions import Load, Place, Rewriter, Slot
from numfuse.loops.ir.program import Kernel, Nest, Program, Reserve, Step, Store
from numfuse.loops.passes.rewriting import rewrite_steps

_log = logging.getLogger(__name__)
_FEWEST_READS = 16  # Of each element.
_COPY_INSTRUCTIONS = 3  # For each element.
_LEAST_GAIN = 1.15


def repack(program: Program, target: Target) -> Program:
    return rewrite_steps(
        program, lambda step, _: _repacked(step, target) if isinstance(step, Kernel) else None
    )


def _reread(kernel: Kernel) -> dict[Slot, Shape]:
    """The arrays that the kernel reads over and over, always in one shape, and does not write."""
    written = {store.place.slot for nest in kernel.nests for store in nest.stores}
    shapes: dict[Slot, set[Shape]] = {}
    found: dict[Slot, Shape] = {}
    for nest in kernel.nests:
        points = volume(nest, range(len(nest.sizes)))
        for place in nest.loads:
            shapes.setdefault(place.slot, set()).add(place.shape)
            if len(place.shape) > 1 and points >= _FEWEST_READS * _size(place.shape):
                found[place.slot] = place.shape
    return {
        slot: shape
        for slot, shape in found.items()
        if slot not in written and len(shapes[slot]) == 1
    }


def _size(shape: Shape) -> int:
    return math.prod(map(guess, shape))


def _repacked(kernel: Kernel, target: Target) -> list[Step]:
    """The steps that make the copies that pay, best first, and then the kernel that reads them."""

    def price(nests: Sequence[Nest]) -> float:
        return sum(estimate(nest, target) for nest in nests)

    options = [
        (price(nests) + _COPY_INSTRUCTIONS * _size(shape), copying, nests)
        for slot, shape in _reread(kernel).items()
        for copying, nests in _alternatives(kernel, slot, shape)
    ]
    if options:
        least, copying, nests = min(options, key=lambda option: option[0])
        if least * _LEAST_GAIN < price(kernel.nests):
            _log.debug("transposing an operand of the kernel over %s", nests[0].sizes)
            return [*copying, *_repacked(dataclasses.replace(kernel, nests=nests), target)]
    return [kernel]


def _alternatives(
    kernel: Kernel, slot: Slot, shape: Shape
) -> Iterator[tuple[list[Step], tuple[Nest, ...]]]:
    """For each axis that could come last instead: the steps that copy, and the kernel's nests."""
    for last in (axis for axis, size in enumerate(shape[:-1]) if size != 1):
        copy = Slot(slot.dtype, static_size(shape))
        move = functools.partial(_moved, slot, copy, last)
        sizes, index = domain(shape)
        source = Place(slot, shape, index)
        copying: list[Step] = [Reserve(copy, shape)] if copy.size is None else []
        copying.append(Kernel((Nest(sizes, (Store(move(source), Load(source)),)),)))
        yield copying, tuple(nest.rewritten(Rewriter(move=move)) for nest in kernel.nests)


def _moved(slot: Slot, copy: Slot, last: int, place: Place) -> Place:
    if place.slot is not slot:
        return place
    shape, index = (
        (*old[:last], *old[last + 1 :], old[last]) for old in (place.shape, place.index)
    )
    return Place(copy, shape, index)
