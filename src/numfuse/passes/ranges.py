"""Range analysis of integers, which allows for wrap-around and learns from conditions.

Each integer has an interval, and a symbol may also have bounds in terms of older symbols. In
`for i in range(n - 1)`, the index lies in `[0, n - 2]`. So `i + 1` cannot overflow and `i + 1 < n`
is true, which removes both checks of `x[i + 1]` if `x` has `n` elements.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from numfuse.ir import dims
from numfuse.ir.dims import Application, Atom, Dim, Symbol
from numfuse.ir.graph import Node, Value
from numfuse.ir.types import INDEX, DType
from numfuse.ops.elementwise import FUNCTIONS, Elementwise
from numfuse.ops.elementwise.spans import Span
from numfuse.ops.reductions import Reduce
from numfuse.ops.sources import Constant, DimValue
from numfuse.passes.scopes import Scopes

LOWEST, HIGHEST = -(2**63), 2**63 - 1
OVERFLOWS = {f"{name}_overflows": name for name in ("add", "subtract", "multiply")}
COMPARISONS = ("less", "less_equal", "equal", "not_equal")
_ATOMS = {"min": "minimum", "max": "maximum", "floordiv": "floor_divide"}
_FACTS_KEPT = 2  # For each side of a symbol. Each one multiplies the cost of a failing proof.


@functools.cache
def _dtype_span(dtype: DType) -> Span:
    return (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def _meet(a: Span, b: Span) -> Span:
    return max(a[0], b[0]), min(a[1], b[1])


def _within(inner: Span, outer: Span) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def _combine(name: str, a: Span, b: Span) -> Span | None:
    """The span of a binary function, were integers unlimited."""
    rule = FUNCTIONS[_ATOMS.get(name, name)].span
    return rule(a, b) if rule else None


class Ranges:
    """Every integer value has a numeric span, and an int64 scalar has symbolic bounds too."""

    def __init__(self, scopes: Scopes) -> None:
        self._scopes = scopes
        self._spans: dict[Symbol, Span] = {}
        self._facts: dict[tuple[Symbol, bool], tuple[Dim, ...]] = {}
        # Scalars whose expression is wrong if the arithmetic wrapped, and the arithmetic
        # that a check has shown not to.
        self._doubtful: set[Value] = set()
        self._checked: dict[tuple[str, tuple[Value, ...]], bool] = {}

    def span(self, value: Value) -> Span:
        return self._spans.get(value) or _dtype_span(value.dtype)

    def is_exact(self, value: Value) -> bool:
        """Whether `value.dim` is the value itself, and not only modulo 2**64."""
        if value not in self._doubtful:
            return True
        match value.producer:
            case Node(Elementwise(name), operands):
                return (name, operands) in self._checked
        return False

    def exact(self, value: Value) -> Dim:
        return value.dim if self.is_exact(value) else dims.of(value)

    def interval(self, dim: Dim) -> Span:
        if isinstance(dim, int):
            return dim, dim
        low = high = 0
        for monomial, factor in dim.terms:
            term: Span | None = factor, factor
            for atom in monomial:
                term = term and _combine("multiply", term, self._atom_span(atom))
            assert term
            low, high = low + term[0], high + term[1]
        return low, high

    def _atom_span(self, atom: Atom) -> Span:
        span = self._spans.get(atom) if isinstance(atom, Symbol) else None
        if isinstance(atom, Application):
            span = _combine(atom.name, self.interval(atom.left), self.interval(atom.right))
        return span or (LOWEST, HIGHEST)

    def nonnegative(self, dim: Dim) -> bool:
        low, high = self.interval(dim)
        if low >= 0 or high < 0:
            return low >= 0
        # With no bounds but the spans, the prover would only repeat the interval arithmetic.
        return any(map(self._is_related, dims.atoms(dim))) and dims.nonnegative(
            dim, bounds=self._bounds
        )

    def _is_related(self, atom: Atom) -> bool:
        if (
            isinstance(atom, Application)
            or (atom, True) in self._facts
            or (atom, False) in self._facts
        ):
            return True
        return isinstance(atom.low, dims.Expr) or isinstance(atom.high, dims.Expr)

    def _bounds(self, symbol: Symbol, lower: bool) -> Iterator[Dim]:
        declared = symbol.low if lower else symbol.high
        if isinstance(declared, dims.Expr):
            yield declared
        yield from self._facts.get((symbol, lower), ())
        yield self._atom_span(symbol)[0 if lower else 1]

    def _fits(self, dim: Dim, span: Span | None) -> bool:
        low, high = span or self.interval(dim)
        if low < LOWEST and not self.nonnegative(dim - LOWEST):
            return False
        return high <= HIGHEST or self.nonnegative(HIGHEST - dim)

    def define(self, value: Value) -> None:
        """Work out the range of a value from those of the values that it was made from."""
        if value.dtype.kind not in "iu":
            return
        node, limits = value.producer, _dtype_span(value.dtype)
        span = self._derive(node) if node else None
        if value.expression is not None and node and node.op.is_pointwise:
            has_exact_operands = all(map(self.is_exact, node.operands))
            if not (has_exact_operands and self._fits(value.expression, span)):
                self._doubtful.add(value)
        if value.expression is not None and self.is_exact(value):
            self._spans[value] = _meet(_meet(span or limits, limits), self.interval(value.dim))
        elif span and _within(span, limits):
            self._spans[value] = span
        self.read_bounds(value)

    def read_bounds(self, value: Value) -> None:
        if value.low is not None:
            self.narrow(value, (self.interval(value.low)[0], HIGHEST))
        if value.high is not None:
            self.narrow(value, (LOWEST, self.interval(value.high)[1]))

    def narrow(self, value: Value, span: Span) -> None:
        self._scopes.put(self._spans, value, _meet(self.span(value), span))

    def _derive(self, node: Node) -> Span | None:
        operands = node.operands
        if (size := node.op.counts_to(node)) is not None:
            return 0, max(0, min(self.interval(size)[1], HIGHEST) - 1)
        if operands and operands[-1].dtype.kind not in "iub":
            return None
        match node.op:
            case Elementwise(name) if len(operands) == 2:
                return _combine(name, self.span(operands[0]), self.span(operands[1]))
            case Constant(array) if array.size:
                return (int(array.min()), int(array.max())) if array.ndim else (int(array),) * 2
            case DimValue(dim):
                return self.interval(dim)
            case op if op.copies_operand or op.reindexes:
                return self.span(operands[0])
            case op if choices := op.choices(node):
                a, b = map(self.span, choices)
                return min(a[0], b[0]), max(a[1], b[1])
            case Reduce("minimum"):  # That of no elements is the largest integer.
                return self.span(operands[0])[0], _dtype_span(operands[0].dtype)[1]
            case Reduce("maximum"):
                return _dtype_span(operands[0].dtype)[0], self.span(operands[0])[1]
            case Reduce("add", axes):
                count = self.interval(dims.product(operands[0].shape[axis] for axis in axes))
                return _combine("multiply", self.span(operands[0]), (0, min(count[1], HIGHEST)))
        return None

    def decide(self, name: str, a: Value, b: Value) -> bool | None:
        """What a comparison or an overflow test of integers gives everywhere, if that is known."""
        symbolic = not a.ndim and a.dtype == INDEX
        if name in OVERFLOWS:
            span = _combine(OVERFLOWS[name], self.span(a), self.span(b))
            if span and _within(span, (LOWEST, HIGHEST)):
                return False
            if symbolic and self._fits(self._arithmetic(OVERFLOWS[name], a, b), span):
                return False
            return None
        (a_low, a_high), (b_low, b_high) = self.span(a), self.span(b)
        gap = self.exact(b) - self.exact(a) if symbolic else None

        def above(margin: int) -> bool:
            return b_low - a_high >= margin or (gap is not None and self.nonnegative(gap - margin))

        def below(margin: int) -> bool:
            return a_low - b_high >= margin or (gap is not None and self.nonnegative(-gap - margin))

        if name in ("less", "less_equal"):
            margin = int(name == "less")
            return True if above(margin) else False if below(1 - margin) else None
        if above(1) or below(1):
            return name == "not_equal"
        return name == "equal" if above(0) and below(0) else None

    def _arithmetic(self, name: str, a: Value, b: Value) -> Dim:
        left, right = self.exact(a), self.exact(b)
        return left * right if name == "multiply" else left + (right if name == "add" else -right)

    def assume(self, name: str, operands: Sequence[Value], truth: bool) -> None:
        """Learn, until the region ends, what a function of int64 scalars gave."""
        a, b = operands
        if name in OVERFLOWS and not truth and self.is_exact(a) and self.is_exact(b):
            self._scopes.put(self._checked, (OVERFLOWS[name], (a, b)), True)
        elif name in ("less", "less_equal"):
            margin = int(name == "less")
            self._order(*((a, b, margin) if truth else (b, a, 1 - margin)))
        elif name in ("equal", "not_equal") and truth == (name == "equal"):
            self._order(a, b, 0)
            self._order(b, a, 0)

    def _order(self, small: Value, large: Value, margin: int) -> None:
        self.narrow(small, (LOWEST, self.span(large)[1] - margin))
        self.narrow(large, (self.span(small)[0] + margin, HIGHEST))
        self.assume_nonnegative(self.exact(large) - self.exact(small) - margin)

    def assume_nonnegative(self, dim: Dim) -> None:
        """Keep the claim as a bound on its newest symbol, which a proof eliminates first."""
        newest = max(dims.atoms(dim), key=lambda atom: atom.key, default=None)
        if not isinstance(newest, Value):
            return
        slope, rest = dims.split(dim, newest)
        if slope not in (1, -1):
            return
        bound, lower = -slope * rest, slope == 1
        low, high = self.interval(bound)
        self.narrow(newest, (low, HIGHEST) if lower else (LOWEST, high))
        if not isinstance(bound, int):
            facts = (bound, *self._facts.get((newest, lower), ()))
            self._scopes.put(self._facts, (newest, lower), facts[:_FACTS_KEPT])
