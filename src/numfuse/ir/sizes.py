"""What can be said of a run-time size ahead of the call, for choices that only affect speed.

The arguments' axes are taken to be long. If `n` is the length of one, `min(n, 3)` is then 3, and
`max(n - 2, 0)` is about as long as any other size that is not known.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from numfuse.ir import dims
from numfuse.ir.dims import Application, Atom, Dim, Symbol
from numfuse.ir.graph import Graph, Value

_UNKNOWN_SIZE = 256
_VAST = 1_000_003
_NEGLIGIBLE = 10_000


def is_input_size(symbol: Symbol) -> bool:
    """Whether this is the length of something that the program is called with."""
    if not isinstance(symbol, Value) or symbol.producer or not isinstance(symbol.region, Graph):
        return False
    return isinstance(symbol.low, int) and symbol.low >= 0


def follow_inputs(sizes: Iterable[Dim]) -> bool:
    """Whether these mention no scalars but the inputs' sizes."""
    symbols = (symbol for size in sizes for symbol in dims.symbols(size))
    return all(isinstance(at, dims.Placeholder) or is_input_size(at) for at in symbols)


def when_large(size: Dim, length: int = _VAST) -> int:
    """The value if every symbol is vast."""
    found = dims.substitute(size, lambda symbol: length)
    assert isinstance(found, int)
    return found


def is_likely_at_most(size: Dim, limit: Dim) -> bool:
    """Whether this is provable, or holds for long axes."""
    gap = limit - size
    return dims.nonnegative(gap) or (follow_inputs([gap]) and when_large(gap) >= 0)


def is_negligible(work: Dim, others: Iterable[Dim]) -> bool:
    """Whether some work of run-time size is next to nothing beside one of the others.

    `n` is beside `n * n`. It is not beside `n * m`, since `m` may be small while `n` is large.
    """
    if isinstance(work, int) or not follow_inputs([work]):
        return False
    symbols, least = set(dims.symbols(work)), _NEGLIGIBLE * when_large(work)
    return any(set(dims.symbols(one)) == symbols and when_large(one) >= least for one in others)


def guess(size: Dim) -> int:
    """A stand-in for a size."""
    if isinstance(size, int):
        return size
    symbols = set(dims.symbols(size))
    if len(symbols) == 1 and is_input_size(*symbols):
        found = {when_large(size, length) for length in (_UNKNOWN_SIZE, _VAST, 2 * _VAST)}
        if len(found) == 1:
            return found.pop()
    # What is taken away is ignored, as for the rest of an axis after some index.
    terms = [factor * math.prod(map(_guess_atom, atoms)) for atoms, factor in size.terms]
    return max(terms) if max(terms) > 0 else _UNKNOWN_SIZE


def _guess_atom(atom: Atom) -> int:
    if not isinstance(atom, Application):
        return _UNKNOWN_SIZE
    left, right = guess(atom.left), guess(atom.right)
    if atom.name == "floordiv":
        return max(left // right, 1) if right > 0 and isinstance(atom.left, int) else left
    if atom.name == "max":
        return max(left, right)
    known = [side for side in (atom.left, atom.right) if isinstance(side, int)]
    return min(known or (left, right))
