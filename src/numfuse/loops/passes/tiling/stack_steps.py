"""Reads a step as work on each item of a stack, if that is what it is.

A nest over `[20, 50, 3, 3]` is one over `[1000, 3, 3]`, for a stack of 1,000. If it loads
`m0[9*i0 + 3*i2 + i1]`, each item needs a *window* of nine elements, and windows lie nine apart.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape
from numfuse.ir.shapes import unravel
from numfuse.ir.types import BOOL, INDEX
from numfuse.loops.ir.expressions import (
    Apply,
    Expression,
    Literal,
    Load,
    Place,
    Rewriter,
    Slot,
    axis_symbol,
    index_range,
)
from numfuse.loops.ir.program import Kernel, Nest, Product, RoutineCall, Step, nests_of
from numfuse.loops.passes.rewriting import Unsuitable, require
from numfuse.loops.passes.tiling.products import Contraction
from numfuse.ops.elementwise import Elementwise, Select

LONGEST_WINDOW = 1024
_LONGEST_OVERLAP = 64
_MOST_POINTS = 1 << 13  # For one item.
_MOST_CHOICES = 16


class Rows(NamedTuple):
    """Item `i` starts at `start + pitch * i` in a slot."""

    slot: Slot
    start: Dim
    pitch: Dim


class Use(NamedTuple):
    """A step touches some of the elements from `low` to `high` of each item."""

    rows: Rows
    low: int
    high: int
    is_store: bool
    is_whole: bool  # It touches them all.


def use_of(nest: Nest, place: Place, is_store: bool = False) -> Use:
    """The pitch is 0 if every item has the same address, or one that it looks up."""
    pitch = dims.coefficient(place.offset, axis_symbol(0))
    if pitch == 0:
        return Use(Rows(place.slot, 0, 0), 0, 0, is_store, False)
    require(pitch is not None and not place.indirections, "items are not evenly spaced")
    assert pitch is not None
    require(not any(isinstance(at, dims.Placeholder) for at in dims.symbols(pitch)), "skewed items")
    if not (span := index_range(place.offset - pitch * dims.axis(0), (1, *nest.sizes[1:]))):
        raise Unsuitable("an item's strides are not known")
    low, length = dict(dims.terms(span[0])).get((), 0), span[1] - span[0] + 1
    assert isinstance(length, int)
    longest = LONGEST_WINDOW
    if isinstance(pitch, int):
        low, longest = low % abs(pitch), min(longest, max(abs(pitch), _LONGEST_OVERLAP))
    require(length <= longest, "an item is spread out")
    moving = (
        at for at in range(1, len(nest.sizes)) if axis_symbol(at) in dims.symbols(place.offset)
    )
    is_whole = not nest.serial and dims.product(nest.sizes[at] for at in moving) == length
    return Use(Rows(place.slot, span[0] - low, pitch), low, low + length - 1, is_store, is_whole)


def uses_of(part: Nest | RoutineCall) -> list[Use]:
    """Loads come first."""
    if isinstance(part, Nest):
        stores = (use_of(part, store.place, True) for store in part.stores)
        return [*(use_of(part, place) for place in part.loads), *stores]
    assert part.origin
    uses = []
    for at, (slot, size) in enumerate(
        zip(part.slots, map(dims.product, part.item_shapes), strict=True)
    ):
        require(isinstance(size, int) and 0 < size <= LONGEST_WINDOW, "an item is large")
        assert isinstance(size, int)
        uses.append(Use(Rows(slot, 0, size), 0, size - 1, at >= len(part.origin.operands), True))
    return uses


def parts_of(
    step: Step, count: Dim, is_small: Callable[[RoutineCall], bool]
) -> list[Nest | RoutineCall]:
    """Routines on so many items, and nests that have them on their first axis."""
    if isinstance(step, RoutineCall):
        require(step.count == count and is_small(step), "a routine is not for small items")
        return [step]
    if not isinstance(step, Kernel | Product):
        raise Unsuitable("it is no operation on arrays")
    nests = [Contraction.of(step).nest()] if isinstance(step, Product) else []
    return [_by_items(nest, count) for nest in (*nests, *nests_of(step))]


def _split(sizes: Shape, count: Dim) -> tuple[int, int]:
    """How many leading axes hold the items, and how many points of those each item has."""
    for depth in range(1, len(sizes) + 1):
        each = dims.exact_quotient(dims.product(sizes[:depth]), count)
        if isinstance(each, int) and each > 0:
            return depth, each
    raise Unsuitable("its leading axes are not the stack's")


def _by_items(nest: Nest, count: Dim) -> Nest:
    depth, each = _split(nest.sizes, count)
    leading, rest = set(range(depth)), nest.sizes[depth:]
    points = each * dims.product(rest)
    require(isinstance(points, int) and 0 < points <= _MOST_POINTS, "an item is large")
    require(leading.isdisjoint(nest.serial), "items depend on each other")
    require(leading <= nest.reduced or leading.isdisjoint(nest.reduced), "some items are combined")
    outer = unravel(each * dims.axis(0) + (dims.axis(1) if each > 1 else 0), nest.sizes[:depth])
    axes = [*outer, *(dims.axis(2 + at) for at in range(len(rest)))]
    stores = nest.rewritten(Rewriter(axes, forward=_as_choice)).stores

    def renumbered(marked: frozenset[int]) -> frozenset[int]:
        found = {axis - depth + 2 for axis in marked if axis >= depth}
        return frozenset(found | {0, 1} if 0 in marked else found)

    return Nest((count, each, *rest), stores, renumbered(nest.reduced), renumbered(nest.serial))


def _as_choice(place: Place) -> Expression | None:
    """A lookup along a short axis, as a choice among its elements. That is quicker, and safe."""
    if len(place.indirections) != 1 or dims.of(symbol := place.indirections[0]) not in place.index:
        return None
    size = place.shape[place.index.index(dims.of(symbol))]
    if not isinstance(size, int) or not 0 < size <= _MOST_CHOICES:
        return None

    def element(at: int) -> Expression:
        meaning: dict[dims.Symbol, Dim] = {symbol: at}
        index = tuple(dims.substitute(entry, meaning.get) for entry in place.index)
        return Load(replace(place, index=index))

    def choose(otherwise: Expression, at: int) -> Expression:
        is_it = Apply(Elementwise("equal"), [symbol.expression, Literal(at, INDEX)], BOOL)
        return Apply(Select(), [is_it, element(at), otherwise], place.slot.dtype)

    return functools.reduce(choose, range(1, size), element(0))
