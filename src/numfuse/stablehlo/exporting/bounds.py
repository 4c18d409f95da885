"""Upper bounds on run-time integers, from what is known at one place in a graph."""

from __future__ import annotations

import math
from collections.abc import Iterator

from numfuse.ir import dims
from numfuse.ir.dims import Atom, Call, Dim, Expr, Symbol
from numfuse.ir.graph import Value
from numfuse.passes.ranges import Ranges
from numfuse.passes.scopes import Scopes

_DEPTH = 5
_HUGE = 2**62  # A bound that says no more than the dtype does.


def _without_constant(dim: Expr) -> tuple[Dim, int]:
    monomial, last = dim.terms[-1]
    return (dim, 0) if monomial else (dim - last, last)


class Bounds:
    """A bound is an int, or infinity. What is learned lasts until its scope ends."""

    def __init__(self) -> None:
        self.scopes = Scopes()
        self.ranges = Ranges(self.scopes)
        self._limits: dict[Dim, float] = {}
        self._relations: dict[Symbol, tuple[Dim, ...]] = {}

    def limit(self, dim: Dim, bound: float) -> None:
        """Learn that `dim <= bound`."""
        if isinstance(dim, int) or bound == math.inf:
            return
        varying, offset = _without_constant(dim)
        if bound - offset < self._limits.get(varying, math.inf):
            self.scopes.put(self._limits, varying, bound - offset)
            self.ranges.assume_nonnegative(int(bound) - dim)

    def relate(self, value: Value, base: Dim, gap: float) -> None:
        """Learn that `value <= base + gap`, where the base is older."""
        if gap == math.inf:
            return
        if isinstance(base, Expr):
            known = self._relations.get(value, ())
            self.scopes.put(self._relations, value, (*known, base + int(gap)))
        self.limit(dims.of(value), self.upper(base) + gap)

    def upper(self, dim: Dim, depth: int = _DEPTH) -> float:
        if isinstance(dim, int):
            return dim
        varying, offset = _without_constant(dim)
        best = min(self._limits.get(varying, math.inf), self.ranges.interval(varying)[1])
        if depth:
            best = min([best, *self._eliminating(varying, depth - 1)])
        return best + offset if best < _HUGE else math.inf

    def _eliminating(self, dim: Dim, depth: int) -> Iterator[float]:
        """Bounds found by putting the newest atom at its worst."""
        atom = max(dims.atoms(dim), key=lambda atom: atom.key)
        slope, rest = dims.split(dim, atom)
        if not isinstance(slope, int):
            if min(self.ranges.interval(factor)[0] for factor in (slope, dims.of(atom))) >= 0:
                factors = self.upper(slope, depth), self.upper(dims.of(atom), depth)
                yield (0 if 0 in factors else math.prod(factors)) + self.upper(rest, depth)
            return
        if dim != (alone := dims.of(atom) * (1 if slope > 0 else -1)):
            yield abs(slope) * self.upper(alone, depth) + self.upper(rest, depth + 1)
        if not isinstance(atom, Call):
            for bound in self._symbolic(atom, slope > 0):
                yield self.upper(slope * bound + rest, depth)
        elif atom.name != "floordiv":
            sides = [self.upper(slope * side + rest, depth) for side in (atom.left, atom.right)]
            yield max(sides) if (slope > 0) == (atom.name == "max") else min(sides)
        elif isinstance(atom.right, int) and atom.right > 0:
            worst = atom.left if slope > 0 else atom.left - atom.right + 1
            scaled = self.upper(slope * worst + atom.right * rest, depth)
            yield scaled if scaled == math.inf else scaled // atom.right

    def _symbolic(self, atom: Atom, is_upper: bool) -> Iterator[Dim]:
        assert isinstance(atom, Symbol)
        if isinstance(declared := atom.high if is_upper else atom.low, Expr):
            yield declared
        if is_upper:
            yield from self._relations.get(atom, ())
