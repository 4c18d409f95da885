"""The scalars of one call, as the host sees them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from numfuse.backends.cuda.module import WORD, word_count
from numfuse.ir import dims
from numfuse.ir.dims import Application, Atom, Dim, Symbol
from numfuse.ir.types import INDEX
from numfuse.loops.ir.expressions import (
    Apply,
    Expression,
    Indirect,
    Literal,
    Load,
    Position,
    Scalar,
    Slot,
    ordered,
)

_CALLS: dict[str, Callable[[int, int], int]] = {
    "floordiv": lambda left, right: left // right if right else 0,
    "min": min,
    "max": max,
}


Orders = dict[Expression, list[Expression]]  # The nodes of each root, which calls share.


class Values(dict[Symbol | Slot, Any]):
    """Holds NumPy's scalars, or Python's ints for int64. One that is missing is on the device."""

    def __init__(self, read_back: Callable[[Symbol], Any], orders: Orders) -> None:
        super().__init__()
        self._read_back, self._orders = read_back, orders

    def __missing__(self, symbol: Symbol) -> Any:
        value = self[symbol] = self._read_back(symbol)
        return value

    def dim(self, dim: Dim) -> int:
        if isinstance(dim, int):
            return dim
        total = 0
        for monomial, factor in dim.terms:
            for atom in monomial:
                factor *= self._atom(atom)
            total += factor
        return int(dims.wrapped(total))  # type: ignore[arg-type]

    def _atom(self, atom: Atom) -> int:
        if isinstance(atom, Application):
            return _CALLS[atom.name](self.dim(atom.left), self.dim(atom.right))
        return int(self.evaluate(atom.expression) if isinstance(atom, Indirect) else self[atom])

    def evaluate(self, root: Expression) -> Any:
        if not isinstance(root, Apply):
            return self._leaf(root)
        if root not in self._orders:
            self._orders[root] = ordered([root])
        found: dict[Expression, Any] = {}
        with np.errstate(all="ignore"):
            for node in self._orders[root]:
                if isinstance(node, Apply):
                    operands = (np.asarray(found[item], item.dtype) for item in node.operands)
                    found[node] = np.asarray(node.op.reference(*operands), node.dtype)[()]
                else:
                    found[node] = self._leaf(node)
        return found[root]

    def _leaf(self, node: Expression) -> Any:
        if isinstance(node, Scalar):
            return self[node.value]
        if isinstance(node, Position):
            return self.dim(node.dim)
        if isinstance(node, Load):
            return self[node.place.slot]
        assert isinstance(node, Literal)
        return node.dtype.type(node.value)

    def words(self, symbol: Symbol) -> list[int]:
        """A scalar as parameters of a kernel."""
        value = self[symbol]
        if isinstance(value, int) or value.dtype == INDEX:
            return [int(value)]
        padded = value.tobytes().ljust(WORD * word_count(value.dtype), b"\0")
        return memoryview(padded).cast("q").tolist()
