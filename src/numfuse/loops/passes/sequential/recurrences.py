"""Speeds up scalar loops in which each iteration reads what the one before has stored.

Such a loop runs at the pace of that chain and of its mispredicted branches. So a cheap branch on
data becomes a choice, and an integer minimum or maximum takes its newest operand last. The
additions and choices that follow it are made on both of its operands, while those are compared.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from numfuse.ir import dims
from numfuse.ir.graph import Value
from numfuse.ir.types import BOOL, ArrayType
from numfuse.loops.ir.expressions import (
    Apply,
    Expression,
    Literal,
    Load,
    Place,
    Scalar,
    combined,
    cost,
    loads_in,
    ordered,
)
from numfuse.loops.ir.program import (
    Assign,
    Block,
    Branch,
    Kernel,
    Nest,
    Program,
    Repeat,
    Step,
)
from numfuse.loops.passes.rewriting import attempt, require, rewrite_steps
from numfuse.loops.passes.sequential.distribution import distribute
from numfuse.loops.passes.straight_line import StraightLine
from numfuse.ops.elementwise import Elementwise, Select

_LARGEST_BODY = 32  # In additions. Both sides of its branches count.


def shorten_recurrences(program: Program) -> Program:
    def rule(step: Step, is_in_loop: bool) -> list[Step] | None:
        return attempt("shortening", step, lambda loop: _Recurrence(loop).steps(is_in_loop))

    return rewrite_steps(program, rule)


def _extreme(node: Expression) -> tuple[str, Sequence[Expression]] | None:
    """The name and operands of an integer minimum or maximum, which may be spelt as a choice."""
    if not isinstance(node, Apply) or node.dtype.kind not in "iu":
        return None
    test, *choices = node.operands
    is_choice = node.op == Select() and isinstance(test, Apply) and test.op == Elementwise("less")
    for name, order in (("minimum", choices), ("maximum", choices[::-1])):
        if node.op == Elementwise(name):
            return name, node.operands
        if is_choice and all(map(_is_same, test.operands, order)):
            return name, choices
    return None


def _is_same(first: Expression, second: Expression) -> bool:
    are_literals = isinstance(first, Literal) and isinstance(second, Literal)
    return first is second or (are_literals and vars(first) == vars(second))


def _terms(node: Expression, name: str) -> list[Expression]:
    """What a tree of minima, or of maxima, chooses among."""
    extreme = _extreme(node)
    if not extreme or extreme[0] != name:
        return [node]
    return list(dict.fromkeys(term for operand in extreme[1] for term in _terms(operand, name)))


class _Race(NamedTuple):
    """`won` if the newest value is strictly beyond the bound, and otherwise `lost`."""

    name: str  # "minimum" or "maximum".
    newest: Expression
    bound: Expression
    won: Expression
    lost: Expression

    def expression(self) -> Expression:
        pair = (self.newest, self.bound) if self.name == "minimum" else (self.bound, self.newest)
        wins = Apply(Elementwise("less"), pair, BOOL)
        return Apply(Select(), [wins, self.won, self.lost], self.won.dtype)

    def through(
        self, node: Apply, position: int, limit: Callable[[_Race], Expression]
    ) -> _Race | None:
        """The race for a node that has this one's outcome as its only late operand."""

        def given(operand: Expression) -> Expression:
            operands = [*node.operands[:position], operand, *node.operands[position + 1 :]]
            return Apply(node.op, operands, node.dtype)

        if node.op in (Elementwise("add"), Elementwise("subtract")):
            return self._replace(won=given(self.won), lost=given(self.lost))
        if node.op != Select() or position == 0:
            return None
        # Where the other side is chosen, the bound becomes one that nothing is beyond.
        never = limit(self)
        sides = (self.bound, never) if position == 1 else (never, self.bound)
        bound = Apply(Select(), [node.operands[0], *sides], node.dtype)
        return self._replace(bound=bound, lost=given(self.lost))


class _Recurrence(StraightLine):
    def __init__(self, loop: Repeat) -> None:
        super().__init__()
        self._loop = loop
        self._limits: list[Assign] = []

    def _limit(self, race: _Race) -> Expression:
        """A bound that nothing is beyond. Seeing that, LLVM would put the long chain back."""
        dtype = race.bound.dtype
        number = np.iinfo(dtype).min if race.name == "minimum" else np.iinfo(dtype).max
        value = Value(ArrayType((), dtype), self._loop.index.region)
        self._limits.append(Assign(value, Literal(number, dtype), is_hidden=True))
        return Scalar(value)

    def _branch(self, branch: Branch) -> None:
        require(
            loads_in([self._rewriter().expression(branch.condition)]), "a branch is predictable"
        )
        super()._branch(branch)

    def steps(self, is_inner: bool) -> list[Step]:
        require(self._loop.runs_through and not self._loop.carried, "it is no plain counted loop")
        self._block(self._loop.body)
        nodes = ordered(self._pending.values())
        require(sum(map(cost, nodes)) <= _LARGEST_BODY, "its body is costly")
        late: set[Expression] = set()  # What has to wait for the iteration before.
        copies: dict[Expression, Expression] = {}
        races: dict[Expression, _Race] = {}
        for node in nodes:
            if not late.isdisjoint(node.operands) or self._was_just_stored(node):
                late.add(node)
            if extreme := _extreme(node):
                items = sorted(_terms(node, extreme[0]), key=late.__contains__)
                join = functools.partial(combined, extreme[0])
                copies[node] = functools.reduce(join, (copies[item] for item in items))
                if len(items) > 1 and late.intersection(items) == {items[-1]}:
                    bound, newest = copies[node].operands
                    races[node] = _Race(extreme[0], newest, bound, newest, bound)
            elif isinstance(node, Apply):
                copy = Apply(node.op, [copies[item] for item in node.operands], node.dtype)
                copies[node] = copy.made_by(node.origin)
                match [(at, item) for at, item in enumerate(node.operands) if item in late]:
                    case [(at, item)] if item in races:
                        if race := races[item].through(copy, at, self._limit):
                            races[node] = race
                            copies[node] = race.expression() if node.op == Select() else copy
            else:
                copies[node] = node
        require(late, "no iteration reads what the last one stored")
        stores = tuple(replace(store, value=copies[store.value]) for store in self._stores())
        ahead, nest = distribute(self._loop, Nest((), stores), is_inner)
        body = Block([Kernel((nest,))], self._loop.body.scalars)
        return [*self._limits, *ahead, replace(self._loop, body=body)]

    def _was_just_stored(self, node: Expression) -> bool:
        return isinstance(node, Load) and any(
            self._precedes(node.place, place) for place in self._pending
        )

    def _precedes(self, read: Place, written: Place) -> bool:
        step = dims.coefficient(written.offset, self._loop.index)
        return read.slot is written.slot and bool(step) and written.offset - read.offset == step
