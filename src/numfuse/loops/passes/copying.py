"""Copies whole blocks with other scalars, places or slots, as a `Rewriter` copies expressions."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from numfuse.loops.ir.expressions import Expression, Rewriter, Slot
from numfuse.loops.ir.program import Assign, Block, Branch, Callback, Kernel, Repeat, Step, Swap


class Copier:
    """`slots` replaces those that steps name as wholes. Exits stay as they are."""

    def __init__(self, rewriter: Rewriter, slots: Mapping[Slot, Slot] | None = None) -> None:
        self.rewriter, self.slots = rewriter, slots or {}

    def block(self, block: Block) -> Block:
        steps = [new for step in block.steps for new in self.steps(step)]
        return Block(steps, list(map(self.rewriter.expression, block.scalars)))

    def steps(self, step: Step) -> list[Step]:
        """What stands for one step."""
        rewriter, copy = self.rewriter, self.rewriter.expression
        match step:
            case Assign(_, expression):
                step = replace(step, expression=copy(expression))
            case Kernel(nests):
                new = (at.rewritten(rewriter, tuple(map(rewriter.dim, at.sizes))) for at in nests)
                step = replace(step, nests=tuple(new))
            case Swap(first, second):
                step = Swap(self.slots.get(first, first), self.slots.get(second, second))
            case Callback(_, operands, _, unless, _, fallback):
                given = tuple(copy(at) if isinstance(at, Expression) else at for at in operands)
                holds, cold = unless and copy(unless), fallback and self.block(fallback)
                step = replace(step, operands=given, unless=holds, fallback=cold)
            case Branch(condition, (first_side, second_side), results):
                sides = self.block(first_side), self.block(second_side)
                step = Branch(copy(condition), sides, results)
            case Repeat():
                count, initial = rewriter.dim(step.count), tuple(map(copy, step.initial))
                slots = tuple(self.slots.get(slot, slot) for slot in step.slots)
                body = self.block(step.body)
                step = replace(step, count=count, initial=initial, body=body, slots=slots)
        return [step]
