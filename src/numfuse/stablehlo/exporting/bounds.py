"""Upper bounds on run-time integers, from what is known at one place in a graph."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeAlias

from numfuse.ir import dims
from numfuse.ir.dims import Application, Dim, Expr, Symbol
from numfuse.ir.graph import Value, values_in
from numfuse.passes.ranges import Ranges
from numfuse.passes.scopes import Scopes

# An int, a polynomial in the sizes of the dynamic axes, or None for no bound.
Bound: TypeAlias = Dim | None

LARGEST_SIZE = 2**31 - 1  # StableHLO's sizes have 32 bits.
_HUGE = 2**62  # A bound that says no more than the dtype does.
_DEPTH = 5


def least(*bounds: Bound) -> Bound:
    """One of the bounds: a number if there is one of any use."""
    number = min((bound for bound in bounds if isinstance(bound, int)), default=_HUGE)
    symbolic = [bound for bound in bounds if isinstance(bound, Expr)]
    if number > LARGEST_SIZE and symbolic:
        return functools.reduce(lambda a, b: b if dims.nonnegative(a - b) else a, symbolic)
    return number if number < _HUGE else None


def _combining(combine: Callable[[Dim, Dim], Dim]) -> Callable[..., Bound]:
    def combined(*bounds: Any) -> Bound:
        return None if None in bounds else functools.reduce(combine, bounds)

    return combined


greatest, plus = _combining(dims.maximum), _combining(operator.add)


def times(*bounds: Bound) -> Bound:
    """For a product of numbers that are not negative."""
    if any(bound is not None and dims.nonnegative(-bound) for bound in bounds):
        return 0
    return _combining(operator.mul)(*(greatest(bound, 0) for bound in bounds))


def _without_constant(dim: Expr) -> tuple[Dim, int]:
    monomial, last = dim.terms[-1]
    return (dim, 0) if monomial else (dim - last, last)


class Bounds:
    """What is learned lasts until its scope ends."""

    def __init__(self, axes: Collection[Value]) -> None:
        self.scopes = Scopes()
        self.ranges = Ranges(self.scopes)
        self._axes = set(axes)
        self._limits: dict[Dim, Bound] = {}
        self._relations: dict[Symbol, tuple[Dim, ...]] = {}

    def is_exact(self, size: Dim) -> bool:
        """Whether the arguments' shapes give this size, so that its axis needs no padding."""
        return isinstance(size, int) or self._axes.issuperset(values_in([size]))

    def limit(self, dim: Dim, bound: Bound) -> None:
        """Learn that `dim <= bound`."""
        if isinstance(dim, int) or self.is_exact(dim) or bound is None:
            return
        varying, offset = _without_constant(dim)
        if (best := least(known := self._limits.get(varying), bound - offset)) != known:
            self.scopes.put(self._limits, varying, best)
            self.ranges.assume_nonnegative(bound - dim)

    def relate(self, value: Value, base: Dim, gap: Bound) -> None:
        """Learn that `value <= base + gap`, where the base is older."""
        if gap is None:
            return
        if not self.is_exact(base):
            self.scopes.put(self._relations, value, (*self._relations.get(value, ()), base + gap))
        self.limit(dims.of(value), plus(self.upper(base), gap))

    def fit(self, size: Dim, whole: Dim) -> None:
        """Learn that `size <= whole`, even while the whole has no bound."""
        value = dims.as_atom(size)
        if isinstance(value, Value) and all(old.key < value.key for old in values_in([whole])):
            self.relate(value, whole, 0)

    def upper(self, dim: Dim, depth: int = _DEPTH) -> Bound:
        if isinstance(dim, int) or self.is_exact(dim):
            return dim
        varying, offset = _without_constant(dim)
        found = self._eliminating(varying, depth - 1) if depth else ()
        best = least(self._limits.get(varying), self.ranges.interval(varying)[1], *found)
        return plus(best, offset)

    def _eliminating(self, dim: Dim, depth: int) -> Iterator[Bound]:
        """Bounds found by putting the newest atom at its worst."""
        atom = max(dims.atoms(dim), key=lambda atom: atom.key)
        (slope, rest), upper = dims.split(dim, atom), functools.partial(self.upper, depth=depth)
        if not isinstance(slope, int):
            if min(self.ranges.interval(factor)[0] for factor in (slope, dims.of(atom))) >= 0:
                yield plus(times(upper(slope), upper(dims.of(atom))), upper(rest))
            return
        if dim != (alone := dims.of(atom) * (1 if slope > 0 else -1)):
            if (most := upper(alone)) is not None:
                yield plus(abs(slope) * most, self.upper(rest, depth + 1))
        if not isinstance(atom, Application):
            for bound in self._symbolic(atom, slope > 0):
                yield upper(slope * bound + rest)
        elif atom.name != "floordiv":
            sides = [upper(slope * side + rest) for side in (atom.left, atom.right)]
            yield greatest(*sides) if (slope > 0) == (atom.name == "max") else least(*sides)
        elif isinstance(atom.right, int) and atom.right > 0:
            worst = atom.left if slope > 0 else atom.left - atom.right + 1
            scaled = upper(slope * worst + atom.right * rest)
            yield None if scaled is None else scaled // atom.right

    def _symbolic(self, atom: Symbol, is_upper: bool) -> Iterator[Dim]:
        if isinstance(declared := atom.high if is_upper else atom.low, Expr):
            yield declared
        if is_upper:
            yield from self._relations.get(atom, ())
