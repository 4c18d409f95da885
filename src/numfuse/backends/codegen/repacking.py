"""Transposes an array ahead of a kernel or a loop that rereads it, where that gives better vectors.

The forces between `n` points read all of `positions[n, 3]` for each point. A vector of eight `x`
coordinates would take strided loads, but from a copy of shape `[3, n]` it takes one.
"""

from __future__ import annotations

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Iterator

from numfuse.backends.codegen.llvm.target import Target
from numfuse.backends.codegen.schedule import estimate, volume
from numfuse.ir.dims import Shape
from numfuse.ir.graph import values_in
from numfuse.ir.shapes import domain, static_size
from numfuse.ir.sizes import guess
from numfuse.loops.ir.expressions import Load, Place, Rewriter, Slot
from numfuse.loops.ir.program import (
    Block,
    Kernel,
    Nest,
    Program,
    Repeat,
    Reserve,
    Step,
    Store,
    written_slots,
)
from numfuse.loops.passes.dependence import defined_in
from numfuse.loops.passes.rewriting import rewrite_steps

_log = logging.getLogger(__name__)
_FEWEST_READS = 16  # Of each element.
_COPY_INSTRUCTIONS = 3  # For each element.
_LEAST_GAIN = 1.15


def repack(program: Program, target: Target) -> Program:
    """A copy goes ahead of the outermost loop that leaves the array alone."""

    def rule(kind: type, step: Step, is_in_loop: bool) -> list[Step] | None:
        steps = _repacked(step, target) if isinstance(step, kind) else []
        return steps if len(steps) > 1 else None

    for kind in Repeat, Kernel:
        program = rewrite_steps(program, functools.partial(rule, kind))
    return program


def _runs(step: Step, trips: int = 1) -> Iterator[tuple[Nest, int]]:
    """The nests that a kernel or a counted loop is sure to run, each with about how often."""
    if isinstance(step, Kernel):
        yield from ((nest, trips) for nest in step.nests if nest.sizes)
    elif type(step) is Repeat and step.runs_through:
        for inner in step.body.steps:
            yield from _runs(inner, trips * guess(step.count))


def _reread(step: Step) -> dict[Slot, Shape]:
    """The arrays that a step reads over and over, always in one shape, and does not write."""
    shapes: dict[Slot, set[Shape]] = {}
    found: dict[Slot, Shape] = {}
    for nest, trips in _runs(step):
        points = trips * volume(nest, range(len(nest.sizes)))
        for place in nest.loads:
            shapes.setdefault(place.slot, set()).add(place.shape)
            if len(place.shape) > 1 and points >= _FEWEST_READS * _size(place.shape):
                found[place.slot] = place.shape
    written, varying = (written_slots(step), defined_in(step)) if found else ((), set())
    return {
        slot: shape
        for slot, shape in found.items()
        if slot not in written and len(shapes[slot]) == 1 and varying.isdisjoint(values_in(shape))
    }


def _size(shape: Shape) -> int:
    return math.prod(map(guess, shape))


def _repacked(step: Step, target: Target) -> list[Step]:
    """The steps that make the copies that pay, best first, and then the step that reads them."""

    def price(step: Step) -> float:
        return sum(trips * estimate(nest, target) for nest, trips in _runs(step))

    options = [
        (price(new) + _COPY_INSTRUCTIONS * _size(shape), copying, new)
        for slot, shape in _reread(step).items()
        for copying, new in _alternatives(step, slot, shape)
    ]
    if options:
        least, copying, new = min(options, key=lambda option: option[0])
        if least * _LEAST_GAIN < price(step):
            _log.debug("transposing an operand of the kernel over %s", next(_runs(new))[0].sizes)
            return [*copying, *_repacked(new, target)]
    return [step]


def _alternatives(step: Step, slot: Slot, shape: Shape) -> Iterator[tuple[list[Step], Step]]:
    """For each axis that could come last instead: the steps that copy, and the new step."""
    for last in (axis for axis, size in enumerate(shape[:-1]) if size != 1):
        copy = Slot(slot.dtype, static_size(shape))
        move = functools.partial(_moved, slot, copy, last)
        sizes, index = domain(shape)
        source = Place(slot, shape, index)
        copying: list[Step] = [Reserve(copy, shape)] if copy.size is None else []
        copying.append(Kernel((Nest(sizes, (Store(move(source), Load(source)),)),)))
        yield copying, _reading(step, move)


def _reading(step: Step, move: Callable[[Place], Place]) -> Step:
    """The step, with the places moved in those nests that `_runs` finds."""
    if isinstance(step, Kernel):
        nests = (nest.rewritten(Rewriter(move=move)) if nest.sizes else nest for nest in step.nests)
        return dataclasses.replace(step, nests=tuple(nests))
    if type(step) is Repeat and step.runs_through:
        steps = [_reading(inner, move) for inner in step.body.steps]
        return dataclasses.replace(step, body=Block(steps, step.body.scalars))
    return step


def _moved(slot: Slot, copy: Slot, last: int, place: Place) -> Place:
    if place.slot is not slot:
        return place
    shape, index = (
        (*old[:last], *old[last + 1 :], old[last]) for old in (place.shape, place.index)
    )
    return Place(copy, shape, index)
