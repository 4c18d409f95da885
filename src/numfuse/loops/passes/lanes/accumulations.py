"""Recognises the scalars and elements into which a loop only accumulates.

    if r < cutoff:
        energy += e

adds the *term* `select(r < cutoff, e, -0.0)` in every iteration, since adding -0.0 changes no bit.
The terms can be worked out side by side. If the order does not matter, each lane can also keep a
partial result, which leaves nothing to be done in order.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from numfuse.ir import dims
from numfuse.ir.dims import Symbol
from numfuse.ir.graph import Value
from numfuse.ir.types import BOOL, DType
from numfuse.loops.ir.expressions import (
    Apply,
    Expression,
    Indirect,
    Literal,
    Load,
    Place,
    Position,
    Scalar,
    Slot,
    combined,
    ordered,
    symbols_in,
)
from numfuse.loops.ir.kept import choose
from numfuse.loops.ir.program import Block, Repeat
from numfuse.loops.passes.rewriting import Unsuitable, require
from numfuse.loops.passes.straight_line import StraightLine
from numfuse.ops.elementwise import Elementwise, Select
from numfuse.ops.reductions import identity

# Python's `min` and `max` are choices that pass over a NaN, unlike NumPy's functions.
_LESSER, _GREATER = "lesser", "greater"
# For each way to take in a term, the reduction that joins partial results.
_COMBINERS = {"subtract": "add", _LESSER: "minimum", _GREATER: "maximum"} | {
    name: name for name in ("add", "multiply", "minimum", "maximum", "bitwise_or", "bitwise_and")
}
_MORE = "it does more than accumulate"


class Term(NamedTuple):
    kind: str
    value: Expression

    @property
    def neutral(self) -> Expression:
        """The value that would change nothing."""
        dtype = self.value.dtype
        zero = dtype.type(0)
        if self.kind == "add" and dtype.kind in "fc":
            return Literal(-zero, dtype)
        return Literal(identity(_COMBINERS[self.kind], dtype)[()], dtype)

    def onto(self, total: Expression) -> Expression:
        if self.kind not in (_LESSER, _GREATER):
            return combined(self.kind, total, self.value)
        pair = (self.value, total) if self.kind == _LESSER else (total, self.value)
        return choose(Apply(Elementwise("less"), pair, BOOL), self.value, total)


@dataclass(frozen=True)
class Accumulation:
    target: Value | Place
    dtype: DType
    terms: Sequence[Term]  # Of one iteration, in order.

    def joining(self, fast_math: bool) -> str | None:
        """How a partial result is taken in, if the terms may be regrouped."""
        kinds = {"add" if term.kind == "subtract" else term.kind for term in self.terms}
        is_free = self.dtype.kind in "iub" or (fast_math and self.dtype.char in "fdFD")
        return kinds.pop() if is_free and len(kinds) == 1 else None


def combiner(kind: str) -> str:
    return _COMBINERS[kind]


class _Summary(StraightLine):
    """What one iteration leaves in each carried scalar, and in each place that it stores to."""

    def __init__(self, body: Block) -> None:
        super().__init__()
        self.yields = self._block(body)[1:]
        self.stores = self._pending


def accumulations(loop: Repeat, body: Block, inner: set[Symbol]) -> list[Accumulation] | None:
    """All that `body`, the late part of a loop, does. None if it does more than accumulate."""
    try:
        summary = _Summary(body)
        for place in summary.stores:
            require(inner.isdisjoint(symbols_in(ordered([Load(place)]))), "a place moves")
        outcomes: list[tuple[Value | Place, Expression]] = [
            *zip(loop.carried, summary.yields, strict=True),
            *summary.stores.items(),
        ]
        state: set[Value | Slot] = {*loop.carried, *(place.slot for place in summary.stores)}
        return [
            Accumulation(target, outcome.dtype, terms_of(outcome, target, state))
            for target, outcome in outcomes
        ]
    except Unsuitable:
        return None


def terms_of(
    outcome: Expression, target: Value | Place, state: Collection[Value | Slot]
) -> list[Term]:
    """What is taken into `target` to give `outcome`. No term may read any of the `state`."""
    reading: set[Expression] = set()
    for node in ordered([outcome]):
        marks = [*symbols_in([node]), *([node.place.slot] if isinstance(node, Load) else [])]
        if any(mark in state for mark in marks) or not reading.isdisjoint(node.operands):
            reading.add(node)
    found: dict[Expression, list[Term]] = {}

    def is_same(first: Expression, second: Expression) -> bool:
        if isinstance(first, Load) and isinstance(second, Load):
            return first.place == second.place
        are_scalars = isinstance(first, Scalar) and isinstance(second, Scalar)
        return first is second or (are_scalars and vars(first)["value"] is vars(second)["value"])

    def terms(node: Expression) -> list[Term]:
        if node not in found:
            found[node] = parse(node)
        return found[node]

    def parse(node: Expression) -> list[Term]:
        match node:
            case Scalar(value=own) | Load(place=own) if own == target:
                return []
            case Literal(value=number) if node.dtype.kind in "iub" and not number:
                return [Term("bitwise_and", node)]
            case Literal() if node.dtype == BOOL:
                return [Term("bitwise_or", node)]
            case Position(dim=dim) if node in reading:
                for symbol in dims.symbols(dim):
                    base = symbol.expression if isinstance(symbol, Indirect) else None
                    if symbol is target or base in reading:
                        rest = Position(dim - dims.of(symbol))
                        others = symbols_in(ordered([rest]))
                        require(
                            reading.isdisjoint(rest.operands)
                            and not any(at in state for at in others),
                            _MORE,
                        )
                        return [*(terms(base) if base else []), Term("add", rest)]
            case Apply(op=Elementwise(name), operands=(left, right)) if name in _COMBINERS:
                require(name != "multiply" or node.dtype.kind != "c", "no factor is neutral")
                if right not in reading:
                    return [*terms(left), Term(name, right)]
                if left not in reading and name in ("add", "multiply"):
                    return [*terms(right), Term(name, left)]
            case Apply(op=Select(), operands=(test, chosen, other)) if test not in reading:
                first, second, shared = terms(chosen), terms(other), 0
                while shared < min(len(first), len(second)) and first[shared] is second[shared]:
                    shared += 1
                return [
                    *first[:shared],
                    *(Term(at.kind, choose(test, at.value, at.neutral)) for at in first[shared:]),
                    *(Term(at.kind, choose(test, at.neutral, at.value)) for at in second[shared:]),
                ]
            case Apply(op=Select(), operands=(Apply(op=Elementwise("less")) as test, new, old)):
                for kind, pair in ((_LESSER, (new, old)), (_GREATER, (old, new))):
                    is_real = node.dtype.kind in "fiu"
                    if is_real and new not in reading and all(map(is_same, test.operands, pair)):
                        return [*terms(old), Term(kind, new)]
        raise Unsuitable(_MORE)

    return terms(outcome)
