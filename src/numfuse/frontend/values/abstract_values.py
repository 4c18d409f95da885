"""Abstract values: what a variable may hold where paths of the program meet.

An abstract value is the part of a Python value that all paths agree on. What differs is left to
phis, which are the results of a branch or the carried values of a loop. `Widener.widen` is the join
of this lattice. With `n` a traced int and `x` a float64 array from before the branch:

    one path        the other        their join                     phis
    x               x                Same(x)                        none
    (n, "a")        (2, "a")         Tree(Number(int), Same("a"))   the int
    np.ones(3)      np.ones(4)       Buffer(float64, (None,))       the size, the array
    None            np.ones(3)       Union(Same(None), Buffer)      a tag, the array

`None` is the bottom: nothing has been seen yet. `control/phis.py` makes the phis.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from numfuse.frontend.decisions import Topic
from numfuse.frontend.trace import Site, current
from numfuse.frontend.values import structures
from numfuse.frontend.values.chosen_views import Part, form_of
from numfuse.frontend.values.mixed import Number, Numbers, types_of
from numfuse.frontend.values.structures import Layout
from numfuse.frontend.values.texts import Letters, Text, class_of_text
from numfuse.frontend.values.tracers import (
    NOTHING,
    Choice,
    Marker,
    Opaque,
    TracedArray,
    TracedScalar,
    Tracer,
)
from numfuse.frontend.values.wide_ints import Wide, Width
from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Value, values_in
from numfuse.ir.types import DType

MOST_KINDS = 8  # Of things in one place, such as strings, that each use has to branch on.
_MOST_GIVEN_STRINGS = 3


def identical(a: Any, b: Any) -> bool:
    """Whether no program could tell these two apart."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, Wide):
        return bool(a.number == b.number)
    if isinstance(a, TracedScalar):
        return a.value is b.value and a.is_python == b.is_python
    if isinstance(a, float | complex | np.generic):
        return np.asarray(a).tobytes() == np.asarray(b).tobytes()
    return isinstance(a, int | str | bytes | range | Layout) and a == b


@dataclass(frozen=True, eq=False)
class Same:
    item: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and identical(self.item, other.item)


@dataclass(frozen=True)
class Buffer:
    dtype: DType
    shape: tuple[Dim | None, ...]  # None where the size is a phi too.
    order: tuple[int, ...]
    layout_known: bool
    is_swapped: bool = False
    is_addressed: bool = False  # Whether the phis of an `Address` come first.


@dataclass(frozen=True)
class Handle:
    example: Any = field(compare=False)


@dataclass(frozen=True)
class Tree:
    layout: Layout
    children: tuple[AbstractValue, ...]
    sites: frozenset[Site] = frozenset()  # Where the container may have been made.


@dataclass(frozen=True)
class Union:
    options: tuple[AbstractValue, ...]


# None stands for NOTHING so far.
AbstractValue: TypeAlias = (
    Same | Number | Numbers | Width | Letters | Buffer | Part | Handle | Tree | Union | None
)


def depth(abstract: AbstractValue) -> int:
    """How many containers lie one inside another."""
    if isinstance(abstract, Tree):
        return 1 + max(map(depth, abstract.children), default=0)
    return max(map(depth, abstract.options)) if isinstance(abstract, Union) else 0


def _tracks_addresses() -> bool:
    return bool(current().decisions[Topic.TRACKS_ADDRESSES])


def _is_stored_otherwise(option: AbstractValue, item: Any) -> bool:
    """Whether they are dynamic lists whose columns may mean different things."""
    if not (isinstance(item, structures.Standin) and "representation" in vars(item)):
        return False
    match option:
        case Same(structures.Standin() as other):
            return other.representation is not item.representation
        case Tree(layout, children) if "representation" in layout.attributes:
            return children[layout.attributes.index("representation")] != Same(item.representation)
    return False


def is_choice(item: Any) -> bool:
    """A mixed number is one item to an abstract value, where any other choice is several."""
    return type(item) is Choice


@dataclass(frozen=True)
class Widener:
    """`start` is when the region began."""

    start: int
    always_copies: bool = False

    def widen(self, abstract: AbstractValue, item: Any) -> AbstractValue:
        """The join with `item`. It may have dropped a `Same`: repeat until none changes."""
        if item is NOTHING or abstract == Same(item):
            return abstract
        if abstract is None and self._outlives(item):
            return Same(item)
        if isinstance(abstract, Same) and is_choice(abstract.item):
            abstract = None
        if is_choice(item):
            for option in item.options:
                abstract = self.widen(abstract, option)
            return abstract
        if abstract is None:
            return Same(item) if self._outlives(item) else self._opened(item)
        options = list(abstract.options if isinstance(abstract, Union) else [abstract])
        position = self.position(options, item)
        if position is None:
            options.append(self.widen(None, item))
        else:
            options[position] = self._absorb(options[position], item)
        return Union(tuple(options)) if len(options) > 1 else options[0]

    def position(self, options: Sequence[AbstractValue], item: Any) -> int | None:
        """Which option `item` belongs to."""
        if Same(item) in options:
            return options.index(Same(item))
        return next((at for at, option in enumerate(options) if self._suits(option, item)), None)

    def _is_uncopied(self, item: Any) -> bool:
        # By name, since a class that the function defines is a new one in each attempt.
        return (
            not self.always_copies
            and type(item).__qualname__ in current().decisions[Topic.UNCOPIED]
        )

    def _is_part(self, item: Any) -> bool:
        """Whether this stays a view on an older array, and is not copied."""
        if (
            self.always_copies
            or not current().decisions[Topic.KEEPS_VIEWS]
            or form_of(item) is None
        ):
            return False
        sizes = values_in([*item.byte_strides, *item.cell.value.shape])
        return item.cell.birth < self.start and all(map(self._is_outer, sizes))

    def _is_outer(self, value: Value) -> bool:
        return value.serial < self.start or value.region is current().root

    def _outlives(self, item: Any) -> bool:
        """Whether `item` still means the same after the region."""
        if isinstance(item, Wide):
            return all(map(self._is_outer, item.number.limbs))
        if isinstance(item, TracedScalar):
            return self._is_outer(item.value)
        if isinstance(item, Tracer):
            return item.birth < self.start
        if not structures.is_container(item):
            return True
        return structures.is_fillable(type(item)) and current().birth(item) < self.start

    def is_lasting(self, abstract: AbstractValue) -> bool:
        """Whether `abstract` mentions nothing that was made in the region."""
        match abstract:
            case Same(item):
                return self._outlives(item)
            case Buffer(_, shape):
                return all(size is None or self._size(size) == size for size in shape)
            case Tree(_, parts) | Union(parts):
                return all(map(self.is_lasting, parts))
        return not isinstance(abstract, Part)

    def _size(self, size: Dim) -> Dim | None:
        is_outer = all(map(self._is_outer, values_in([size])))
        return size if is_outer and dims.nonnegative(size) else None

    def _opened(self, item: Any) -> AbstractValue:
        if self._is_part(item) and not item.is_whole(item.order):
            return Part.of(item, self._size)
        if isinstance(item, TracedArray):
            shape = tuple(map(self._size, item.dims))
            known = item.cell.layout_known and item.is_dense(item.order)
            known, is_addressed = known or item.ndim < 2, _tracks_addresses()
            return Buffer(item.dtype, shape, item.order, known, item.is_swapped, is_addressed)
        if class_of_text(item):
            return Letters.of(item)
        if isinstance(item, Opaque):
            return Handle(item.example)
        if self._is_wide(item):
            return Width().covering(item)
        if types := self._types(item):
            return Numbers.of(types)
        layout, values = structures.split(item)
        return Tree(layout, tuple(self.widen(None, value) for value in values), self._sites(item))

    def _types(self, item: Any) -> list[Number]:
        return types_of(item)

    def _is_wide(self, item: Any) -> bool:
        return isinstance(item, Wide)

    def _as_width(self, option: AbstractValue, item: Any) -> Width | None:
        """What covers `option`, if it and `item` are Python ints of which one is wide."""
        match option:
            case Width() if Width.takes(item):
                return option
            case Same(other) if self._is_wide(other) or self._is_wide(item):
                return Width().covering(other) if Width.takes(other) and Width.takes(item) else None
            case Number(dtype, True) if dtype.kind == "i" and self._is_wide(item):
                return Width(is_signed=True)
        return None

    def _sites(self, item: Any) -> frozenset[Site]:
        return current().origins.get(id(item), frozenset())

    def _suits(self, option: AbstractValue, item: Any) -> bool:
        if self._as_width(option, item):
            return True
        if not self.always_copies and _is_stored_otherwise(option, item):
            return False
        match option:
            case Part(form):
                return form_of(item) == form
            case Same(other) if self._is_part(other) and form_of(other) == form_of(item):
                return True
            case Buffer() if self._is_part(item) and not item.is_whole(item.order):
                return False
            case Letters(cls):
                return class_of_text(item) is cls
            case Same(other) if class_of_text(other) and class_of_text(item):
                is_traced = isinstance(other, Tracer) or isinstance(item, Tracer)
                return is_traced and class_of_text(item) is class_of_text(other)
            case Same(Opaque(stays_apart=True)):
                return False
            case Same(TracedArray() | Opaque() as other):
                return self._suits(self._opened(other), item)
            case Same(other) if types_of(other):
                return bool(types_of(item))
            case Same(other) if structures.is_container(other) and type(other) is type(item):
                # Two older lists stay a choice, so that a change to either is seen through both.
                copyable = not (self._outlives(item) and structures.is_mutable(type(item)))
                copyable &= not self._is_uncopied(other)
                return copyable and structures.split(other)[0] == structures.split(item)[0]
            case Number() | Numbers():
                return bool(types_of(item))
            case Buffer(dtype, shape) if isinstance(item, TracedArray):
                is_alike = item.dtype == dtype and item.ndim == len(shape)
                return is_alike and item.is_swapped == option.is_swapped
            case Handle():
                return isinstance(item, Opaque)
            case Tree() if self._is_uncopied(item) and self._outlives(item):
                return False
            case Tree(layout) if type(item) is layout.cls:
                return structures.split(item)[0] == layout
        return False

    def _absorb(self, option: AbstractValue, item: Any) -> AbstractValue:
        if option != Same(item) and (width := self._as_width(option, item)):
            return width.covering(item)
        match option:
            case Part() | Letters():
                return option.covering(item)
            case Same(other) if self._is_part(item) and form_of(other) == form_of(item):
                return option if other is item else Part.of(item, self._size)
            case Same(other) if identical(other, item):
                return option
            case Same(other) if class_of_text(other) and class_of_text(item):
                return Letters.of(other).covering(item)
            case Same(other) if types := types_of(other):
                return Numbers.of([*types, *types_of(item)])
            case Same():
                return self._opened(item)
            case Number():
                return Numbers.of([option, *self._types(item)])
            case Numbers(known):
                return Numbers.of([*known, *self._types(item)])
            case Buffer(_, shape, order, known):
                sizes = tuple(a if a == b else None for a, b in zip(shape, item.dims, strict=True))
                alike = item.ndim < 2 or (item.cell.layout_known and item.is_dense(order))
                is_addressed = option.is_addressed or _tracks_addresses()
                return replace(
                    option, shape=sizes, layout_known=known and alike, is_addressed=is_addressed
                )
            case Tree(layout, children, sites):
                wider = tuple(map(self.widen, children, structures.split(item)[1]))
                return Tree(layout, wider, sites | self._sites(item))
        return option


_STORABLE = (Sequence, np.datetime64, np.timedelta64)  # Of the types that have stand-ins.


class Unstorable(Exception):
    """No arrays can stand for this item."""


def _with_letters(abstract: AbstractValue) -> AbstractValue:
    """Strings that are too many to branch on, or several of the caller's, are stored as text."""
    trace = current()
    if not isinstance(abstract, Union) or not trace.decisions.allows_texts:
        return abstract
    words = [one.item for one in abstract.options if type(one) is Same and type(one.item) is str]
    given = sum(id(word) in trace.constant_texts for word in words)
    if len(words) <= MOST_KINDS and given <= _MOST_GIVEN_STRINGS:
        return abstract
    trace.decisions.has_texts = True
    letters = Letters(str, all(len(word) == 1 for word in words))
    others = [one for one in abstract.options if type(one) is not Same or type(one.item) is not str]
    return Union((*others, letters)) if others else letters


@dataclass(frozen=True)
class ItemWidener(Widener):
    """For the items of a dynamic list. Its joins mean the same in every attempt at capture."""

    start: int = 0
    always_copies: bool = True

    def _outlives(self, item: Any) -> bool:
        is_text = type(item) is Text or (isinstance(item, Opaque) and class_of_text(item))
        if types_of(item) or is_text or isinstance(item, TracedArray | Choice):
            return False
        if isinstance(item, structures.Reference):
            return False
        if isinstance(item, structures.Standin) and not issubclass(item.python_type, _STORABLE):
            raise Unstorable
        if structures.is_container(item):
            if current().original(item) is not None and structures.is_mutable(type(item)):
                raise Unstorable  # It would come back as a copy.
            return False
        is_chosen = any(item is one for one in current().decisions.representations.values())
        if type(item) is not int and (structures.is_key(item) or type(item) is Marker or is_chosen):
            return True
        raise Unstorable

    def _is_wide(self, item: Any) -> bool:
        """One that may be negative is stored as an int64, which it most likely is."""
        return isinstance(item, Wide) and item.number.low >= 0

    def _types(self, item: Any) -> list[Number]:
        """Each new constant would cost an attempt."""
        return [one.opened for one in types_of(item)]

    def widen(self, abstract: AbstractValue, item: Any) -> AbstractValue:
        wider = _with_letters(super().widen(abstract, item))
        if isinstance(wider, Union) and len(wider.options) > MOST_KINDS:
            raise Unstorable
        return wider

    def _size(self, size: Dim) -> Dim | None:
        return size if isinstance(size, int) else None


def storing(abstract: AbstractValue, items: Iterable[Any]) -> AbstractValue:
    """The abstract value of a dynamic list's items, joined with these."""
    distinct = {id(item): item for item in items}
    try:
        return functools.reduce(ItemWidener().widen, distinct.values(), abstract)
    except RecursionError:  # An item contains itself.
        raise Unstorable from None
