"""Writes out short serial axes, as a convolution has, so that their loads can overlap."""

from __future__ import annotations

import itertools
import math

from numfuse.backends.cuda.schedules.walks import volume
from numfuse.ir import dims
from numfuse.loops.ir.expressions import Expression, Rewriter, Slot, axes_in
from numfuse.loops.ir.program import Kernel, Nest, Program, Step
from numfuse.loops.passes.grouping import merged
from numfuse.loops.passes.rewriting import rewrite_blocks

_MOST_COST = 384
_FEWEST_POINTS = 1024


def unroll(program: Program) -> Program:
    return rewrite_blocks(program, _unroll)


def _unroll(steps: list[Step]) -> list[Step]:
    """A nest that is written out also takes in the one before it, such as its fill with zeros."""
    done: list[Step] = []
    for step in steps:
        nest = _only_nest(step)
        if nest and (nest := _written_out(nest)):
            before = _only_nest(done[-1]) if done else None
            if before and not before.reduced and (both := merged(before, nest)):
                nest, done = both, done[:-1]
            step = Kernel((nest,))
        done.append(step)
    return done


def _only_nest(step: Step) -> Nest | None:
    return step.nests[0] if isinstance(step, Kernel) and len(step.nests) == 1 else None


def _written_out(nest: Nest) -> Nest | None:
    """None unless all along its serial axes, a point keeps to one element of what it writes."""
    serial = sorted(nest.serial)
    free = [at for at in range(len(nest.sizes)) if at not in nest.serial]
    counts = [size for axis in serial if isinstance(size := nest.sizes[axis], int) and size > 0]
    if not serial or nest.reduced or len(counts) < len(serial):
        return None
    if math.prod(counts) * nest.cost > _MOST_COST or volume(nest, free) < _FEWEST_POINTS:
        return None
    written = {store.place.slot: store.place for store in nest.stores if not store.is_alarm}
    own = [place for place in nest.places if place.slot in written]
    if len(written) < len(nest.stores) or any(
        at.indirections or at.offset != written[at.slot].offset or axes_in(at.offset) & nest.serial
        for at in own
    ):
        return None
    axes: dict[int, dims.Dim] = {axis: dims.axis(position) for position, axis in enumerate(free)}
    latest: dict[Slot, Expression] = {}
    for corner in itertools.product(*map(range, counts)):
        axes.update(zip(serial, corner, strict=True))
        index = [axes[axis] for axis in range(len(nest.sizes))]
        stores = nest.rewritten(Rewriter(index, forward=lambda at: latest.get(at.slot))).stores
        latest.update((store.place.slot, store.value) for store in stores)
    return Nest(tuple(nest.sizes[axis] for axis in free), stores)
