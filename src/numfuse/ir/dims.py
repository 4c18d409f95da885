"""Dimensions: ints, or canonical polynomials in run-time integers.

Two dimensions are equal when their canonical forms are. `nonnegative` proves inequalities from
the bounds that symbols carry; it answers False whenever it cannot tell.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

_serials = itertools.count()
_PROOF_DEPTH = 10
_MOST_MENTIONS = 24


class Symbol:
    """A run-time integer. Its inclusive bounds may mention only older symbols."""

    def __init__(self, low: Dim | None = None, high: Dim | None = None) -> None:
        self.serial = next(_serials)
        self.low = low
        self.high = high
        # Orders atoms so that each comes after all that it depends on.
        self.key: tuple[Any, ...] = (self.serial,)

    def __repr__(self) -> str:
        return f"s{self.serial}"


class Placeholder(Symbol):
    """Stands for a position, in the attributes of an operation."""

    def __init__(self, prefix: str, position: int) -> None:
        super().__init__()
        self.prefix = prefix
        self.position = position

    def __repr__(self) -> str:
        return f"{self.prefix}{self.position}"


@dataclass(frozen=True)
class Application:
    """A function of two dimensions that is no polynomial."""

    name: Literal["floordiv", "min", "max"]
    left: Dim
    right: Dim

    @functools.cached_property
    def key(self) -> tuple[Any, ...]:
        inner = [atom.key for side in (self.left, self.right) for atom in atoms(side)]
        newest = max(inner, default=(-1,))
        depth = 1 + max((key[1] for key in inner if len(key) > 1), default=0)
        return (newest[0], depth, self.name, _order(self.left), _order(self.right))


Atom: TypeAlias = Symbol | Application
Monomial: TypeAlias = tuple[Atom, ...]


class Expr:
    """A polynomial in atoms that is not constant. Arithmetic keeps it canonical."""

    __slots__ = ("_hash", "_symbols", "terms")

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms
        self._hash = hash(terms)
        self._symbols: tuple[Symbol, ...] | None = None

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __add__(self, other: Dim) -> Dim:
        if isinstance(other, Expr):
            return _collect(self.terms + other.terms)
        varying = self.terms
        if not varying[-1][0]:  # The constant term comes last.
            varying, other = varying[:-1], other + varying[-1][1]
        return Expr(varying + terms(other))

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, Expr):
            scaled = tuple([(monomial, factor * other) for monomial, factor in self.terms])
            return Expr(scaled) if other else 0
        return _collect(
            (tuple(sorted(mine + theirs, key=_key)), a * b)
            for mine, a in self.terms
            for theirs, b in other.terms
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floordiv(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floordiv(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - other * floordiv(self, other)

    def __repr__(self) -> str:
        return render(self, repr)


Dim: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Dim, ...]


_key: Callable[[Atom], tuple[Any, ...]] = operator.attrgetter("key")


def _order(dim: Dim) -> tuple[Any, ...]:
    return tuple((tuple(map(_key, monomial)), factor) for monomial, factor in terms(dim))


def _collect(parts: Iterable[tuple[Monomial, int]]) -> Dim:
    totals: dict[Monomial, int] = {}
    for monomial, factor in parts:
        totals[monomial] = totals.get(monomial, 0) + factor
    constant = totals.pop((), 0)
    kept = [term for term in totals.items() if term[1]]
    if not kept:
        return constant
    if len(kept) > 1:
        kept.sort(key=lambda term: tuple(map(_key, term[0])))
    return Expr((*kept, *terms(constant)))


def terms(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    if isinstance(dim, Expr):
        return dim.terms
    return (((), dim),) if dim else ()


def of(atom: Atom) -> Expr:
    return Expr((((atom,), 1),))


def as_atom(dim: Dim) -> Atom | None:
    """The atom that `dim` consists of, if it is nothing more."""
    if not isinstance(dim, Expr) or len(dim.terms) > 1:
        return None
    monomial, factor = dim.terms[0]
    return monomial[0] if factor == 1 and len(monomial) == 1 else None


# Made at once, so that their order is their position.
_AXES = tuple(of(Placeholder("i", position)) for position in range(128))
_results: dict[int, Expr] = {}


def axis(position: int) -> Expr:
    """In an index map, the coordinate along this axis of the view."""
    return _AXES[position]


def result(position: int) -> Expr:
    """In a declared result type, the value of an earlier result of the same node."""
    if position not in _results:  # `functools.cache` could give two threads a symbol each.
        _results.setdefault(position, of(Placeholder("r", position)))
    return _results[position]


def atoms(dim: Dim) -> Iterator[Atom]:
    """The atoms of the polynomial itself, without those inside calls."""
    return iter([atom for monomial, _ in terms(dim) for atom in monomial])


def symbols(dim: Dim) -> Iterator[Symbol]:
    """Each mention of a symbol, those inside calls included."""
    return iter(_mentions(dim))


def _mentions(dim: Dim) -> tuple[Symbol, ...]:
    if not isinstance(dim, Expr):
        return ()
    if dim._symbols is None:
        found: list[Symbol] = []
        for monomial, _ in dim.terms:
            for atom in monomial:
                if isinstance(atom, Application):
                    found += _mentions(atom.left) + _mentions(atom.right)
                else:
                    found.append(atom)
        dim._symbols = tuple(found)
    return dim._symbols


def is_large(dim: Dim) -> bool:
    """Whether this should go by the name of an opaque value, rather than be part of others.

    The length of `x[k:]` mentions that of `x` three times, so twelve such slices in a row would
    mention the first length 3**12 times. Naming the large ones bounds the size of them all.
    """
    return len(_mentions(dim)) > _MOST_MENTIONS


def wrapped(dim: Dim) -> Dim:
    """A constant as int64 arithmetic leaves it."""
    return (dim + 2**63) % 2**64 - 2**63 if isinstance(dim, int) else dim


def product(dims: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for dim in dims:
        total = total * dim
    return total


def substitute(dim: Dim, lookup: Callable[[Symbol], Dim | None]) -> Dim:
    """Replace each symbol for which `lookup` has an answer."""
    if isinstance(dim, int):
        return dim

    def replace(atom: Atom) -> Dim:
        if isinstance(atom, Application):
            left, right = substitute(atom.left, lookup), substitute(atom.right, lookup)
            if (left, right) == (atom.left, atom.right):
                return of(atom)
            return _CALLS[atom.name](left, right)
        found = lookup(atom)
        return of(atom) if found is None else found

    if single := as_atom(dim):
        return replace(single)
    parts: list[tuple[Monomial, int]] = []
    for monomial, factor in dim.terms:
        part = replace(monomial[0]) if len(monomial) == 1 else product(map(replace, monomial))
        parts += [(inner, factor * scale) for inner, scale in terms(part)]
    return _collect(parts)


def fill(dim: Dim, prefix: str, values: Mapping[int, Dim] | Shape) -> Dim:
    """Replace the placeholders of one kind: "i" for axes, "r" for results."""

    def lookup(symbol: Symbol) -> Dim | None:
        if isinstance(symbol, Placeholder) and symbol.prefix == prefix:
            return values[symbol.position]
        return None

    return substitute(dim, lookup)


def split(dim: Dim, atom: Atom) -> tuple[Dim, Dim]:
    """`(coefficient, rest)` such that `dim == coefficient * atom + rest`."""
    having, lacking = [], []
    for monomial, factor in terms(dim):
        if atom in monomial:
            at = monomial.index(atom)
            having.append((monomial[:at] + monomial[at + 1 :], factor))
        else:
            lacking.append((monomial, factor))
    if not having:
        return 0, dim
    # What is left of a canonical polynomial is still in order.
    rest = Expr(tuple(lacking)) if lacking and lacking[0][0] else sum(n for _, n in lacking)
    return _collect(having), rest


def coefficient(dim: Dim, symbol: Symbol) -> Dim | None:
    """How much `dim` grows when `symbol` grows by one, or None if that varies with it."""
    if symbol not in _mentions(dim):
        return 0
    slope, rest = split(dim, symbol)
    return None if symbol in _mentions(slope) or symbol in _mentions(rest) else slope


def exact_quotient(dim: Dim, divisor: Dim) -> Dim | None:
    """`dim / divisor`, if that is a polynomial."""
    if divisor == 0:
        return None

    def leading(polynomial: Dim) -> tuple[Monomial, int]:
        return max(terms(polynomial), key=lambda term: [atom.key for atom in reversed(term[0])])

    divisor_atoms, divisor_factor = leading(divisor)
    quotient: Dim = 0
    while dim != 0:
        monomial, factor = leading(dim)
        left = list(monomial)
        for atom in divisor_atoms:
            if atom not in left:
                return None
            left.remove(atom)
        if factor % divisor_factor:
            return None
        step = _collect([(tuple(left), factor // divisor_factor)])
        quotient, dim = quotient + step, dim - step * divisor
    return quotient


def floordiv(dim: Dim, divisor: Dim) -> Dim:
    """Division rounded down. A zero divisor gives 0, as in NumPy."""
    if divisor == 0 or dim == 0:
        return 0
    if isinstance(dim, int) and isinstance(divisor, int):
        return dim // divisor
    if not nonnegative(divisor - 1):
        return of(Application("floordiv", dim, divisor))
    whole: Dim = 0
    for term in terms(dim):
        whole = whole + (exact_quotient(_collect([term]), divisor) or 0)
    rest = dim - whole * divisor
    if isinstance(rest, int) and isinstance(divisor, int):
        return whole + rest // divisor
    if nonnegative(rest) and nonnegative(divisor - 1 - rest):
        return whole
    return whole + of(Application("floordiv", rest, divisor))


def minimum(a: Dim, b: Dim) -> Dim:
    if nonnegative(b - a):
        return a
    return b if nonnegative(a - b) else of(Application("min", *sorted((a, b), key=_order)))


def maximum(a: Dim, b: Dim) -> Dim:
    if nonnegative(a - b):
        return a
    return b if nonnegative(b - a) else of(Application("max", *sorted((a, b), key=_order)))


_CALLS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "floordiv": floordiv,
    "min": minimum,
    "max": maximum,
}


# A symbol's lower bounds if the flag is set, else its upper bounds.
Bounds: TypeAlias = Callable[[Symbol, bool], Iterable[Dim]]


def _declared(symbol: Symbol, lower: bool) -> Iterable[Dim]:
    bound = symbol.low if lower else symbol.high
    return () if bound is None else (bound,)


def nonnegative(dim: Dim, depth: int = _PROOF_DEPTH, bounds: Bounds = _declared) -> bool:
    """Try to prove `dim >= 0`, by putting the newest atom at its worst bound."""
    if isinstance(dim, int):
        return dim >= 0
    if not depth:
        return False

    def holds(claim: Dim) -> bool:
        return nonnegative(claim, depth - 1, bounds)

    atom = max(atoms(dim), key=_key)
    slope, rest = split(dim, atom)
    rising = holds(slope)
    if not rising and not holds(-slope):
        return False
    if isinstance(atom, Symbol):
        return any(holds(slope * bound + rest) for bound in bounds(atom, rising))
    if atom.name != "floordiv":
        claims = (holds(slope * side + rest) for side in (atom.left, atom.right))
        return any(claims) if rising == (atom.name == "max") else all(claims)
    if rising and holds(atom.left) and holds(atom.right) and holds(rest):
        return True
    if not holds(atom.right - 1):
        return False
    # divisor * quotient lies in [dividend - divisor + 1, dividend], and `dim` is a whole number.
    worst = atom.left - atom.right + 1 if rising else atom.left
    return holds(slope * worst + atom.right * rest + atom.right - 1)


def render(dim: Dim, name: Callable[[Symbol], str]) -> str:
    def show(atom: Atom) -> str:
        if isinstance(atom, Symbol):
            return name(atom)
        return f"{atom.name}({render(atom.left, name)}, {render(atom.right, name)})"

    text = ""
    for monomial, factor in terms(dim):
        factors = [str(abs(factor))] if abs(factor) != 1 or not monomial else []
        sign = (" - " if factor < 0 else " + ") if text else ("-" if factor < 0 else "")
        text += sign + "*".join([*factors, *map(show, monomial)])
    return text or "0"
