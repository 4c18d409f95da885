"""Bounds run-time sizes by what the caller knows, so that memory can be set aside beforehand."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Collection, Iterable
from typing import TypeAlias

from numfuse.ir import dims
from numfuse.ir.dims import Application, Atom, Dim, Monomial, Shape, Symbol
from numfuse.ir.graph import Carry, Graph, Node, Value
from numfuse.ir.types import BOOL, INDEX
from numfuse.ops.elementwise import Cast
from numfuse.ops.reductions import ArgReduce

Bound: TypeAlias = Dim | None
_Side: TypeAlias = tuple[Symbol, int]  # A symbol, and the sign that it is multiplied by.
_MOST_ASSUMPTIONS = 4  # Each one multiplies the work.


def _of_all(combine: Callable[[Dim, Dim], Dim], bounds: Iterable[Bound]) -> Bound:
    listed = list(bounds)
    found = [bound for bound in listed if bound is not None]
    return functools.reduce(combine, found) if len(found) == len(listed) else None


def _tightest(bounds: Iterable[Bound]) -> Bound:
    found = [bound for bound in bounds if bound is not None]
    return functools.reduce(dims.minimum, found) if found else None


class Bounds:
    """Only upper bounds are found: a lower one is the negative of the negative's."""

    def __init__(self, graph: Graph, known: Collection[Symbol]) -> None:
        self._known = known
        self._assumed: dict[_Side, Bound] = {}
        self._found: dict[_Side, Bound] = {}
        self._loops: dict[Symbol, tuple[Node, Carry]] = {
            value: (node, carry)
            for node in graph.walk()
            for carry in node.op.carries(node)
            for value in (carry.parameter, carry.result)
        }

    def shape(self, shape: Shape) -> Shape | None:
        """A shape in the known symbols alone that is at least as large, if one is found."""
        try:
            sizes = list(map(self.upper, shape))
        except RecursionError:  # A size that has passed through hundreds of branches.
            return None
        found = tuple(dims.maximum(size, 0) for size in sizes if size is not None)
        return found if len(found) == len(sizes) else None

    def upper(self, dim: Dim) -> Bound:
        terms = (self._term(*term) for term in dims.terms(dim))
        return _of_all(lambda a, b: a + b, [0, *terms])

    def _term(self, monomial: Monomial, factor: int) -> Bound:
        sign = 1 if factor > 0 else -1
        if len(monomial) > 1:
            # A product grows with each factor only while none is negative.
            negatives = [self._atom(atom, -1) for atom in monomial]
            if not all(bound is not None and dims.nonnegative(-bound) for bound in negatives):
                return None
        sides = (self._atom(atom, sign) for atom in monomial)
        return _of_all(lambda a, b: a * b * sign, [factor, *sides])

    def _atom(self, atom: Atom, sign: int) -> Bound:
        if all(symbol in self._known for symbol in dims.symbols(dims.of(atom))):
            return dims.of(atom) * sign
        if isinstance(atom, Application):
            return self._call(atom, sign)
        if (atom, sign) not in self._found:
            self._found[atom, sign] = None  # A symbol that depends on itself has no bound.
            declared = atom.high if sign > 0 else atom.low
            found = self._value(atom, sign) if isinstance(atom, Value) else None
            limit = None if declared is None else self.upper(declared * sign)
            self._found[atom, sign] = _tightest([found, limit])
        return self._found[atom, sign]

    def _call(self, call: Application, sign: int) -> Bound:
        if call.name != "floordiv":
            sides = [self.upper(call.left * sign), self.upper(call.right * sign)]
            is_below_both = (call.name == "min") == (sign > 0)
            return _tightest(sides) if is_below_both else _of_all(dims.maximum, sides)
        dividend = self.upper(call.left * sign)
        if dividend is None or not dims.nonnegative(call.right):
            return None
        if isinstance(call.right, int):
            return dims.floordiv(dividend * sign, call.right) * sign
        return dims.maximum(dividend, 0)

    def _value(self, value: Value, sign: int) -> Bound:
        def either(values: Iterable[Value]) -> Bound:
            return _of_all(dims.maximum, (self.upper(item.dim * sign) for item in values))

        if value.dtype != INDEX:
            return None
        if value.dim != dims.of(value):
            return self.upper(value.dim * sign)
        if value in self._loops:
            return self._carried(*self._loops[value], sign)
        match value.producer:
            case Node(op) as node if choices := op.choices(node) or node.sources().get(value):
                return either(choices)
            case Node(Cast(), (operand,)) if operand.dtype == BOOL:
                return max(sign, 0)
            case Node(ArgReduce(), (operand,)):
                return self.upper(operand.type.size) if sign > 0 else 0
        return None

    def _carried(self, loop: Node, carry: Carry, sign: int) -> Bound:
        """By induction: if it is at most `limit` before an iteration, how large can it be after?"""
        limit = Symbol(0)
        if len(self._assumed) == _MOST_ASSUMPTIONS:
            return None
        inner = self._assuming((carry.parameter, sign), limit)
        following = inner.upper(carry.following.dim * sign)
        first = self.upper(carry.initial.dim * sign)
        if following is None or first is None:
            return None
        if limit not in dims.symbols(following):
            return dims.maximum(dims.maximum(first, 0), following)
        step, count = _growth(following, limit), self.upper(loop.operands[0].dim)
        if step is not None and dims.nonnegative(-step):
            return dims.maximum(first, 0)
        if step is None or count is None:
            return None
        return dims.maximum(first, 0) + dims.maximum(step, 0) * dims.maximum(count, 0)

    def _assuming(self, side: _Side, limit: Symbol) -> Bounds:
        inner = copy.copy(self)
        inner._known = {*self._known, limit}
        inner._assumed = {**self._assumed, side: dims.of(limit)}
        inner._found = dict(inner._assumed)
        return inner


def _growth(dim: Dim, limit: Symbol) -> Bound:
    """At most how much `dim` exceeds `limit`, which is not negative, whatever that is."""
    if limit not in dims.symbols(dim):
        return dim
    if limit not in dims.symbols(dim - dims.of(limit)):
        return dim - dims.of(limit)
    for atom in dims.atoms(dim):
        rest = dim - dims.of(atom)
        if (
            isinstance(atom, Application)
            and atom.name != "floordiv"
            and limit not in dims.symbols(rest)
        ):
            sides = [_growth(side + rest, limit) for side in (atom.left, atom.right)]
            return _tightest(sides) if atom.name == "min" else _of_all(dims.maximum, sides)
    return None
