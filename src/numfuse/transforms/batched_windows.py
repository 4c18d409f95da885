"""Turns dimensions that differ between the elements of a batch into index arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Placeholder, Shape
from numfuse.ir.graph import Value
from numfuse.ir.types import INDEX
from numfuse.ops import build
from numfuse.ops.views import Window

_FUNCTIONS = {"floordiv": "floor_divide", "min": "minimum", "max": "maximum"}


def evaluate(dim: Dim, shape: Shape, lookup: Callable[[Value], Value]) -> Value:
    """`dim` at each position of `shape`: the batch axis, then the axes that `dim` mentions.

    `lookup` gives each integer, as a scalar or for every element.
    """

    def array(atom: dims.Atom) -> Value:
        if isinstance(atom, dims.Application):
            sides = (evaluate(side, shape, lookup) for side in (atom.left, atom.right))
            return build.apply(_FUNCTIONS[atom.name], *sides)
        if isinstance(atom, Placeholder):
            return build.iota(shape, atom.position + 1)
        assert isinstance(atom, Value)
        found = lookup(atom)
        return build.broadcast(found, shape, range(found.ndim))

    terms = []
    for monomial, factor in dims.terms(dim):
        factors = list(map(array, monomial))
        if factor != 1 or not factors:
            factors.append(build.full(shape, factor, INDEX))
        terms.append(functools.reduce(build.multiply, factors))
    return functools.reduce(build.add, terms) if terms else build.full(shape, 0, INDEX)


def indexed_part(window: Window, base: Shape) -> Window:
    """The window without the last axes that it takes whole, which need no index arrays."""
    shape, index = window.shape, window.index
    while shape and len(index) > 1 and shape[-1] == base[len(index) - 1]:
        last = len(shape) - 1
        if index[-1] != dims.axis(last) or any(window.steps(last)[: len(index) - 1]):
            break
        shape, index = shape[:-1], index[:-1]
    return Window(shape, index)
