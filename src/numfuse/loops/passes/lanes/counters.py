"""Drops the overflow checks of integers that only count.

`hits += 1` is checked, since Python's ints do not wrap. But if `hits` starts as a small constant,
and gets nothing other than such steps, no run lasts long enough for it to overflow. Without
the check its loop can run in vectors and threads.
"""

from __future__ import annotations

from numfuse.ir import dims
from numfuse.ir.dims import Symbol
from numfuse.ir.types import BOOL, INDEX
from numfuse.loops.ir.expressions import Apply, Expression, Literal, Position, Scalar
from numfuse.loops.ir.kept import ALWAYS, NEVER
from numfuse.loops.ir.program import Assign, Branch, Callback, Program, Repeat, Step, walk
from numfuse.loops.passes.rewriting import rewrite_steps
from numfuse.ops.elementwise import Cast, Elementwise, Select

_LARGEST_START = 1 << 32
_LARGEST_STEP = 2
_TESTS = Elementwise("add_overflows"), Elementwise("subtract_overflows")


class _Counters:
    """Takes every integer to be a counter, and strikes out those that prove otherwise."""

    def __init__(self, steps: list[Step]) -> None:
        self.sources: dict[Symbol, list[Expression]] = {}
        for step in steps:
            if isinstance(step, Assign):
                self.sources[step.value] = [step.expression]
            elif isinstance(step, Branch):
                yields = (side.scalars for side in step.sides)
                self.sources |= {at: own for at, *own in zip(step.results, *yields, strict=True)}
            elif isinstance(step, Repeat):
                state = step.carried, step.results, step.initial[1:], step.body.scalars[1:]
                for carried, result, *own in zip(*state, strict=True):
                    self.sources[carried] = self.sources[result] = own
        self._counters = {at for at, own in self.sources.items() if own[0].dtype == INDEX}
        known = -1
        while known != len(self._counters):
            known = len(self._counters)
            for value, own in self.sources.items():
                if value in self._counters and not all(map(self.counts, own)):
                    self._counters.remove(value)

    def counts(self, node: Expression) -> bool:
        match node:
            case Literal(value=number):
                return node.dtype == INDEX and abs(int(number)) <= _LARGEST_START
            case Scalar(value=value):
                return value in self._counters
            case Position(dim=dim):
                *_, (atoms, step) = dims.terms(dim) or [((), 0)]
                step = 0 if atoms else step
                return abs(step) <= _LARGEST_STEP and dims.as_atom(dim - step) in self._counters
            case Apply(op=Elementwise("add" | "subtract"), operands=(counter, step)):
                return self.counts(counter) and self.is_step(step)
            case Apply(op=Select(), operands=(_, *choices)):
                return all(map(self.counts, choices))
        return False

    def is_step(self, node: Expression) -> bool:
        match node:
            case Literal(value=number):
                return abs(int(number)) <= _LARGEST_STEP
            case Scalar(value=value) if len(self.sources.get(value, ())) == 1:
                return self.is_step(*self.sources[value])
        return (
            isinstance(node, Apply) and isinstance(node.op, Cast) and node.operands[0].dtype == BOOL
        )


def drop_counter_checks(program: Program) -> Program:
    steps = list(walk(program.body))
    tests = [
        at for at in steps if isinstance(at, Assign) and getattr(at.expression, "op", 0) in _TESTS
    ]
    if not tests:
        return program
    counters = _Counters(steps)
    known: dict[Symbol, Expression] = {
        test.value: NEVER
        for test in tests
        if counters.counts(test.expression.operands[0])
        and counters.is_step(test.expression.operands[1])
    }

    def rule(step: Step, is_in_loop: bool) -> list[Step] | None:
        match step:
            case Assign(value, Apply(op=Elementwise("invert"), operands=(Scalar(value=test),))):
                if known.get(test) is NEVER:
                    known[value] = ALWAYS
            case Callback(unless=Scalar(value=holds)) if known.get(holds) is ALWAYS:
                return []
        if isinstance(step, Assign) and step.value in known:
            return [Assign(step.value, known[step.value])]
        return None

    return rewrite_steps(program, rule) if known else program
