"""How a formula is emitted: as an instruction, as a function, or with a branch or a loop."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from numfuse.ops.elementwise.maths.number import Complex, Formula, Number, Operand

_Formula = TypeVar("_Formula", bound=Formula)


def native(instruction: str) -> Callable[[_Formula], _Formula]:
    """For a formula that only the back ends without this instruction need."""

    def decorate(formula: Formula) -> Any:
        def choose(x: Number, *others: Operand) -> Any:
            return x.call(instruction, *others) if x.has(instruction) else formula(x, *others)

        return choose

    return decorate


def _subroutine(formula: _Formula, *hints: str) -> _Formula:
    """The formula gives one or two values, of its first operand's dtype."""

    @functools.wraps(formula)
    def call(*operands: Number | Complex) -> Any:
        first = operands[0] if isinstance(operands[0], Number) else operands[0].real
        return first.subroutine(formula, hints, operands)

    return cast(_Formula, call)


def inlined(formula: _Formula) -> _Formula:
    """For short formulas that belong in the caller's loop."""
    return _subroutine(formula, "alwaysinline")


def outlined(formula: _Formula) -> _Formula:
    """For formulas so long that a call costs little beside them."""
    return _subroutine(formula, "noinline")


def cold(formula: _Formula) -> _Formula:
    """For slow paths."""
    return _subroutine(formula, "noinline", "cold")


def patch(usual: Number, rare: Number, compute: Callable[[], Number]) -> Number:
    return cast(Number, rare.patch([usual], lambda: [compute()])[0])


def repeat(state: Sequence[Number], active: Formula, step: Formula, most: int = 0) -> list[Number]:
    """Apply `step` to each lane of `state` for as long as that lane is `active`.

    If the steps are known to be at `most` a few, a back end may unroll them.
    """
    return state[0].repeat(state, active, step, most)
