"""Writes out the loops over the two or three components of a vector.

`for k in range(3): force[i, k] += d[k]` becomes three statements with constant indexes. Then each
element can be told from the others, and kept in a register.
"""

from __future__ import annotations

from dataclasses import replace

from numfuse.ir import dims
from numfuse.ir.dims import Symbol
from numfuse.ir.graph import Value
from numfuse.ir.shapes import LONGEST_UNROLLED, at_most
from numfuse.ir.types import INDEX
from numfuse.loops.ir.expressions import Expression, Literal, Position, Rewriter, Scalar
from numfuse.loops.ir.program import (
    Assign,
    Block,
    Branch,
    Callback,
    Repeat,
    Step,
    is_scalar_code,
    walk,
)
from numfuse.loops.passes.copying import Copier
from numfuse.loops.passes.dependence import defined_in
from numfuse.loops.passes.lanes.fission import given_to, new_scalar, scalars_used

_MOST_STEPS = 128


def unrolled(block: Block) -> Block:
    steps: list[Step] = []
    for step in block.steps:
        if isinstance(step, Branch):
            step = replace(step, sides=(unrolled(step.sides[0]), unrolled(step.sides[1])))
        elif isinstance(step, Repeat):
            step = _without_idle_starts(replace(step, body=unrolled(step.body)))
        steps += _copies(step) if isinstance(step, Repeat) and _is_tiny(step) else [step]
    return Block(steps, block.scalars)


def _without_idle_starts(loop: Repeat) -> Repeat:
    """A loop that is sure to run needs no start for a scalar that it only overwrites.

    Otherwise the `n` of `for n in range(100)` would seem to pass between the loops around it.
    """
    proceed, *starts = loop.initial
    if not (starts and isinstance(proceed, Literal) and proceed.value and at_most(1, loop.count)):
        return loop
    used, pairs = scalars_used([loop]), zip(loop.carried, starts, strict=True)
    starts = [start if value in used else Literal(0, start.dtype) for value, start in pairs]
    return replace(loop, initial=(proceed, *starts))


def _is_tiny(loop: Repeat) -> bool:
    if not isinstance(loop.count, int) or loop.count > LONGEST_UNROLLED or not loop.runs_through:
        return False
    steps, inner = list(walk(loop.body)), defined_in(loop)

    def can_copy(step: Step) -> bool:
        if not isinstance(step, Callback):
            return is_scalar_code(step) or isinstance(step, Branch)
        is_steady = not step.exit or (
            not step.exit.block.steps and inner.isdisjoint(given_to(step.exit))
        )
        return step.unless is not None and not step.fallback and is_steady

    return loop.count * len(steps) <= _MOST_STEPS and all(map(can_copy, steps))


class _Renaming(Copier):
    def __init__(self, scalars: dict[Symbol, Expression]) -> None:
        super().__init__(Rewriter(scalars=scalars))
        self._scalars = scalars

    def renamed(self, value: Value) -> Value:
        new = new_scalar(value.dtype, value)
        self._scalars[value] = Position(dims.of(new)) if value.dtype == INDEX else Scalar(new)
        return new

    def steps(self, step: Step) -> list[Step]:
        (new,) = super().steps(step)
        match new:
            case Assign(value, Position(operands=()) as position):
                self._scalars[value] = position
                return []
            case Assign(value):
                return [replace(new, value=self.renamed(value))]
            case Branch():
                return [replace(new, results=tuple(map(self.renamed, new.results)))]
        return [new]


def _copies(loop: Repeat) -> list[Step]:
    steps: list[Step] = []
    state = list(loop.initial[1:])
    for index in range(loop.count):  # type: ignore[arg-type]
        copier = _Renaming({loop.index: Position(index)})
        steps += map(Assign, map(copier.renamed, loop.carried), state)
        body = copier.block(loop.body)
        steps += body.steps
        state = body.scalars[1:]
    return [*steps, *map(Assign, loop.results, state)]
