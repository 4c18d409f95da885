"""Evaluates sizes, trip counts and conditions, where a call's numbers and shapes decide them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Symbol
from numfuse.ir.graph import Graph, Node, Value
from numfuse.ir.interpreter import Interpreter
from numfuse.ir.types import INDEX, OBJECT, Array
from numfuse.loops.ir.expressions import (
    Apply,
    Expression,
    Literal,
    Position,
    Scalar,
    ordered,
    symbols_in,
)
from numfuse.loops.ir.program import Branch, Repeat
from numfuse.ops.control import FOREVER

_MOST_SAMPLES = 1 << 13  # Of a loop whose iterations differ. A longer one is estimated.
_LARGEST_BOUND = 1 << 40  # Any higher one says nothing about a size.
_LONGEST_RECIPE = 64
_USUAL_COUNT = 64


class Side(NamedTuple):
    branch: Branch
    is_true: bool


Path: TypeAlias = tuple[Repeat | Side, ...]  # What a step is inside, outermost first.
Counters: TypeAlias = Mapping[Value, int]


def identity(path: Path) -> Hashable:
    return tuple(id(at) if isinstance(at, Repeat) else (id(at.branch), at.is_true) for at in path)


class Count(NamedTuple):
    value: int
    is_exact: bool = True

    def plus(self, other: Count) -> Count:
        return Count(self.value + other.value, self.is_exact and other.is_exact)

    def times(self, other: Count) -> Count:
        is_zero = Count(0) in (self, other)
        return Count(self.value * other.value, is_zero or (self.is_exact and other.is_exact))


class Known:
    """The scalars of a graph that follow from its scalar parameters and its loops' counters."""

    def __init__(self, graph: Graph, scalars: Mapping[Value, Array]) -> None:
        self._fixed = Interpreter()
        self._fixed.arrays.update(scalars)
        self._formulas: dict[Value, tuple[frozenset[Value], tuple[Node, ...]]] = {}
        self._totals: dict[tuple[Dim, Hashable], Count] = {}
        for node in graph.walk():
            if trips := node.op.trips(node):
                self._formulas[trips.index] = frozenset([trips.index]), ()
            elif not node.regions and not node.effect and len(node.results) == 1:
                self._learn(node)

    def _learn(self, node: Node) -> None:
        if node.result.ndim or node.result.dtype == OBJECT or node.op.mesh:
            return
        varying = [value for value in node.uses if value not in self._fixed.arrays]
        if not varying:
            with contextlib.suppress(ArithmeticError, ValueError):
                self._fixed.step(node)
        elif all(value in self._formulas for value in varying):
            counters, steps = zip(*map(self._formulas.__getitem__, varying), strict=True)
            needed = dict.fromkeys(step for part in steps for step in part)
            if len(needed) < _LONGEST_RECIPE:
                self._formulas[node.result] = frozenset().union(*counters), (*needed, node)

    def _counters_in(self, symbols: Iterable[Symbol]) -> set[Symbol]:
        found: set[Symbol] = set()
        for symbol in symbols:
            is_derived = isinstance(symbol, Value) and symbol in self._formulas
            found |= self._formulas[symbol][0] if is_derived else {symbol}  # type: ignore[index]
            if isinstance(symbol, Value) and not symbol.producer and symbol.expression is not None:
                found |= self._counters_in(dims.symbols(symbol.expression))
        return found

    def _scalar(self, value: Value, counters: Counters) -> Array | None:
        if value in counters:
            return np.array(counters[value], INDEX)
        if not value.producer and value.expression is not None:  # A loop pass has named it.
            dim = self.dim(value.expression, counters)
            return np.array(dim, INDEX) if isinstance(dim, int) else None
        if value not in self._formulas:
            return self._fixed.arrays.get(value)
        needed, nodes = self._formulas[value]
        if not needed <= counters.keys():
            return None
        interpreter = Interpreter()
        interpreter.arrays = {counter: np.array(counters[counter], INDEX) for counter in needed}
        fixed = self._fixed.arrays
        for node in nodes:
            interpreter.arrays.update((used, fixed[used]) for used in node.uses if used in fixed)
            interpreter.step(node)
        return interpreter.arrays[value]

    def dim(self, dim: Dim, counters: Counters | None = None) -> Dim:
        """With whatever is known put in."""

        def lookup(symbol: Symbol) -> int | None:
            found = self._scalar(symbol, counters or {}) if isinstance(symbol, Value) else None
            return None if found is None else int(found)

        return dim if isinstance(dim, int) else dims.substitute(dim, lookup)

    def count(self, dim: Dim, counters: Counters | None = None, usual: int = 1) -> Count:
        """A size that depends on data counts as its upper bound, or failing that as `usual`."""

        def bound(symbol: Symbol) -> int:
            high = None if symbol.high is None else self.count(symbol.high, counters, usual).value
            return high if high is not None and high < _LARGEST_BOUND else usual

        dim = self.dim(dim, counters)
        if isinstance(dim, int):
            return Count(max(dim, 0))
        guess = dims.substitute(dim, bound)
        assert isinstance(guess, int)
        return Count(max(guess, 0), False)

    def holds(self, condition: Expression, counters: Counters | None = None) -> bool | None:
        values: dict[Expression, Array] = {}
        for node in ordered([condition]):
            found: object = None
            if isinstance(node, Literal):
                found = node.value
            elif isinstance(node, Scalar):
                found = self._scalar(node.value, counters or {})
            elif isinstance(node, Position) and isinstance(
                dim := self.dim(node.dim, counters), int
            ):
                found = dim
            elif isinstance(node, Apply):
                found = node.op.reference(*(values[operand] for operand in node.operands))
            if found is None:
                return None
            values[node] = np.asarray(found, node.dtype)
        return bool(values[condition])

    def trips(self, loop: Repeat, counters: Counters | None = None, usual: int = 1) -> Count:
        """One that may end early counts as running to its limit, or failing that `usual` times."""
        if loop.count == FOREVER:
            return Count(usual, False)
        count = self.count(loop.count, counters, usual)
        return Count(count.value, count.is_exact and loop.runs_through)

    def total(self, dim: Dim, path: Path) -> Count:
        """The sum of `dim` over every run of a step. A branch on data counts as taken."""
        dim = self.dim(dim)
        varying, factor = (1, max(dim, 0)) if isinstance(dim, int) else (dim, 1)
        if (key := (varying, identity(path))) not in self._totals:
            self._totals[key] = self._total(varying, path, {}, _MOST_SAMPLES)
        return self._totals[key].times(Count(factor))

    def likely(self, dim: Dim, path: Path) -> int:
        """As `total`, but with a usual size for what is not known, to estimate time."""
        if (total := self.total(dim, path)).is_exact:
            return total.value
        loops = (level for level in path if isinstance(level, Repeat))
        trips = math.prod(self.trips(loop, usual=_USUAL_COUNT).value for loop in loops)
        return trips * self.count(dim, usual=_USUAL_COUNT).value

    def _total(self, dim: Dim, path: Path, counters: Counters, budget: int) -> Count:
        if not path:
            return self.count(dim, counters)
        first, rest = path[0], path[1:]
        if isinstance(first, Side):
            holds = self.holds(first.branch.condition, counters)
            if holds is not None and holds != first.is_true:
                return Count(0)
            return self._total(dim, rest, counters, budget).times(Count(1, holds is not None))
        trips = self.trips(first, counters)
        if not trips.value or first.index not in self._counters_in(_symbols(dim, rest)):
            return self._total(dim, rest, counters, budget).times(trips)
        step = -(-trips.value // max(budget, 2)) | 1  # An odd step meets both parities.
        samples, total = range(step // 2, trips.value, step) or range(1), Count(0)
        for index in samples:
            inner = {**counters, first.index: index}
            total = total.plus(self._total(dim, rest, inner, budget // len(samples)))
        is_exact = total.is_exact and trips.is_exact and step == 1
        return Count(total.value * trips.value // len(samples), is_exact)


def _symbols(dim: Dim, path: Sequence[Repeat | Side]) -> list[Symbol]:
    found = list(dims.symbols(dim))
    for level in path:
        if isinstance(level, Repeat):
            found += dims.symbols(level.count)
        else:
            found += symbols_in(ordered([level.branch.condition]))
    return found
