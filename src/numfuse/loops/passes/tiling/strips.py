"""Runs scatters in strips: their indexes and terms in vectors, and then only the updates in order.

A scatter's points may meet at one element, so they cannot share a vector. But nearly all its work
is in finding where each point goes and what it adds. `np.add.at(grid, x.astype(int), w * w)` is

    for each strip of 64 points:
        for i0 < 64:  offsets[i0] = cast(x[start + i0]);  terms[i0] = w[start + i0] ** 2
        for each i in turn:  grid[offsets[i]] += terms[i]

so no index array is ever whole, and each element gets its terms in the same order. If that order is
free and the array is small, a few runs of strips each add into a *private* copy, on any thread.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape, Symbol
from numfuse.ir.graph import Node
from numfuse.ir.shapes import at_most, ceiling, static_size, unravel
from numfuse.loops.ir import kept
from numfuse.loops.ir.expressions import (
    Apply,
    Expression,
    Indirect,
    Kept,
    Literal,
    Load,
    Place,
    Position,
    Rewriter,
    Scalar,
    Slot,
    as_index,
    combined,
)
from numfuse.loops.ir.program import (
    Block,
    Branch,
    Kernel,
    Nest,
    Origin,
    Reduction,
    Step,
    Store,
    nests_of,
    walk,
)
from numfuse.loops.ir.tiles import counter, is_less, named, plain_loop, tile_step
from numfuse.ops.reductions import COMBINERS

STRIP = 64  # Points. The processor overlaps the two stages of so few.
_MOST_PARTS = 16
_UPDATES_FOR_EACH_COPY = 16  # Of each element: a private copy has to be filled and added in.
_FEWEST_IN_PART = 1 << 13
_UPDATE_COST = 6  # In additions.


@dataclass(frozen=True)
class Update:
    """At each point of a box where `when` holds, `place = combine(place, term)`, or `place = term`.

    None of that reads an array that is being updated.
    """

    place: Place
    combine: str | None
    term: Expression
    is_unordered: bool  # Whether its points may be regrouped.
    when: Expression = kept.ALWAYS
    origin: Origin | None = None

    def store(self, place: Place, term: Expression, when: Expression = kept.ALWAYS) -> Store:
        new = combined(self.combine, Load(place), term) if self.combine else term
        return Store(place, kept.choose(when, new, Kept(place)), origin=self.origin)


def is_exact(combine: str | None, slot: Slot) -> bool:
    """Whether regrouping the updates changes nothing that NumPy defines."""
    is_extreme = combine in ("maximum", "minimum", "fmax", "fmin") and slot.dtype.kind == "f"
    return is_extreme or (combine in _MERGING and slot.dtype.kind in "iub")


# How the partial results of each kind of update are combined.
_MERGING = {name: name for name in COMBINERS} | {"subtract": "add"}


def _reductions(updates: Sequence[Update]) -> list[Reduction]:
    """The arrays that are updated, if each may have private copies."""
    found: dict[Slot, Reduction] = {}
    for update in updates:
        slot, shape = update.place.slot, update.place.shape
        # Adding a copy in stores to every element, and another thread may own some.
        if (
            not update.is_unordered
            or update.combine not in _MERGING
            or slot.is_shared
            or slot.layout
        ):
            return []
        own = Reduction(slot, shape, _MERGING[update.combine])
        if shape == (0,) or found.setdefault(slot, own) != own:
            return []
    return list(found.values())


def in_parts(
    updates: Sequence[Update],
    points: Dim,
    units: Dim,
    steps_for: Callable[[Dim, Dim], list[Step]],
    otherwise: list[Step],
    origin: Node | None,
) -> list[Step] | None:
    """A tile step that gives each run of `units` private copies, unless that is sure not to pay.

    `steps_for(first, count)` does some units. The steps `otherwise` do all, where it does not pay.
    """
    if not (reductions := _reductions(updates)):
        return None
    size = sum(dims.product(item.shape) for item in reductions)
    least = dims.maximum(size * _UPDATES_FOR_EACH_COPY, _FEWEST_IN_PART)
    most = dims.minimum(points * len(updates) // least, _MOST_PARTS)
    if at_most(most, 1):
        return None
    ahead: list[Step] = []
    # Threads can share an even number more evenly.
    even = 1 << most.bit_length() - 1 if isinstance(most, int) else dims.maximum(most // 2, 1) * 2
    parts = named(even, 2, _MOST_PARTS, ahead)
    length, part, steps = named(ceiling(units, parts), 0, None, ahead), counter(parts), list[Step]()
    first = named(part.dim * length, 0, None, steps)
    count = named(dims.maximum(dims.minimum(length, units - first), 0), 0, length, steps)
    work = points * sum(
        Nest((), (at.store(at.place, at.term),)).cost + _UPDATE_COST for at in updates
    )
    steps += steps_for(first, count)
    stored = (at for step in walk(Block(steps)) for nest in nests_of(step) for at in nest.stores)
    targets = {item.slot for item in reductions}
    private = [at for at in dict.fromkeys(at.place.slot for at in stored) if at not in targets]
    tiles = tile_step(part, parts, steps, work, private, reductions, origin)
    if isinstance(most, int):
        return [*ahead, tiles]
    return [Branch(is_less(1, most), (Block([*ahead, tiles]), Block(otherwise)))]


# Given a strip's vector stage and its first point, the steps that run that stage.
Stage = Callable[[Nest, Shape], list[Step]]


class Strips:
    """Cuts a box into strips along one axis. The axes after that are short, and stay whole."""

    def __init__(
        self,
        sizes: Shape,
        updates: Sequence[Update],
        others: Sequence[Store] = (),
        stage: Stage | None = None,
    ) -> None:
        """The `others` are more stores for the vector stage."""
        self._sizes, self._updates, self._others = sizes, updates, others
        self._stage = stage or (lambda nest, corner: [Kernel((nest,))])
        inner = [static_size(sizes[axis + 1 :]) for axis in range(len(sizes))]
        self._axis, self._row = next(
            (axis, row) for axis, row in enumerate(inner) if row is not None and row <= STRIP // 2
        )
        self._rows = STRIP // max(self._row, 1)
        self._counts = (*sizes[: self._axis], ceiling(sizes[self._axis], self._rows))

    def steps(self, otherwise: list[Step], origin: Node | None) -> list[Step]:
        """`otherwise` does the same without strips."""
        points, count = dims.product(self._sizes), dims.product(self._counts)
        shared = in_parts(self._updates, points, count, self._run, otherwise, origin)
        return shared or self._run(0, count)

    def _run(self, first: Dim, count: Dim) -> list[Step]:
        strip, steps = counter(count), list[Step]()
        *outer, number = (
            named(entry, 0, None, steps) for entry in unravel(first + strip.dim, self._counts)
        )
        start, size = number * self._rows, self._sizes[self._axis]
        is_even = isinstance(size, int) and size % self._rows == 0
        rows = self._rows if is_even else dims.minimum(size - start, self._rows)
        sizes = (named(rows, 1, self._rows, steps), *self._sizes[self._axis + 1 :])
        steps += self._strip((*outer, start), sizes)
        return [plain_loop(strip, count, steps)]

    def _strip(self, corner: Shape, sizes: Shape) -> list[Step]:
        index = tuple(map(dims.axis, range(len(sizes))))
        point, shape = counter(sizes[0] * self._row), (self._rows, *sizes[1:])
        in_vectors = _Numbering([*corner[:-1], corner[-1] + index[0], *index[1:]])
        in_turn = Rewriter([*corner[:-1], corner[-1] + point.dim])
        stores = [store.rewritten(in_vectors) for store in self._others]

        @functools.cache
        def stored(value: Expression) -> Expression:
            slot = Slot(value.dtype, self._rows * self._row)
            stores.append(Store(Place(slot, shape, index), value))
            return Load(Place.flat(slot, point.dim))

        def staged(value: Expression) -> Expression:
            is_load = isinstance(value, Load) and not value.operands and len(sizes) == 1
            if is_load or isinstance(value, Literal | Scalar):
                return in_turn.expression(value)
            return stored(in_vectors.expression(value))

        updates: list[Step] = []
        for update in self._updates:
            whole, when = update.place.offset, update.when
            constant = dict(dims.terms(whole)).get((), 0) if when is kept.ALWAYS else 0
            offset = as_number(whole - constant)
            offset = kept.choose(when, offset, Position(0))
            place = Place.flat(update.place.slot, as_index(staged(offset)) + constant)
            store = update.store(place, staged(update.term), staged(when))
            updates.append(Kernel((Nest((), (store,)),)))
        reduced = frozenset(range(len(sizes)) if self._others else ())
        ahead = self._stage(Nest(sizes, tuple(stores), reduced), corner) if stores else []
        return [*ahead, plain_loop(point, sizes[0] * self._row, updates)]


class _Numbering(Rewriter):
    """Copies equal expressions as one, so that the scatters of a pass share what they stage."""

    def __init__(self, axes: Sequence[Dim]) -> None:
        super().__init__(axes)
        self._nodes: dict[Hashable, Expression] = {}
        self._names: dict[Expression, Dim] = {}

    def _replacement(self, symbol: Symbol) -> Dim | None:
        if not isinstance(symbol, Indirect):
            return super()._replacement(symbol)
        copy = self._copies.get(symbol.expression) or self.expression(symbol.expression)
        return self._names.setdefault(copy, as_index(copy))

    def _copy(self, node: Expression) -> Expression:
        key: Hashable
        match copy := super()._copy(node):
            case Literal():
                key = np.array(copy.value).astype(copy.dtype).tobytes()
            case Scalar():
                key = copy.value
            case Position():
                key = copy.dim
            case Load():
                key = copy.place
            case Apply():
                key = copy.op, copy.operands
            case _:
                key = copy
        return self._nodes.setdefault((type(copy).__name__, copy.dtype, key), copy)


def as_number(offset: Dim) -> Expression:
    """As `Position`, but a lone computed index is the expression that computes it."""
    atom = dims.as_atom(offset)
    return atom.expression if isinstance(atom, Indirect) else Position(offset)
