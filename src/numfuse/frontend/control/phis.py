"""Flattens a Python value into phi operands, and builds one from the phis' results.

Its abstract value says which parts need a phi. Say that one path leaves `(2, np.ones(3))`, and the
other `(n, np.ones(n))`. Their join is a tuple of an int and a vector of any length.

    declare        int64, int64, float64[the second]
    Flattener      2, 3, ones(3) on one path, and n, n, ones(n) on the other
    Unflattener    a new tuple, of a traced int and a new array, over the three results

Arrays cross by value. `Source` says where each came from, so that `joins.py` can restore aliasing.
A dynamic list takes its items apart in the same way, with a column for each phi.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numfuse.frontend.trace import current
from numfuse.frontend.values import addresses, structures
from numfuse.frontend.values.abstract_values import (
    AbstractValue,
    Buffer,
    Handle,
    Same,
    Tree,
    Union,
    Widener,
    is_choice,
)
from numfuse.frontend.values.chosen_views import Part
from numfuse.frontend.values.convert import declare_sizes, value_of
from numfuse.frontend.values.mixed import Number, Numbers
from numfuse.frontend.values.storage import Allocation, Cell, allocation_of
from numfuse.frontend.values.texts import Letters
from numfuse.frontend.values.tracers import NOTHING, Choice, Opaque, TracedArray
from numfuse.frontend.values.wide_ints import Width
from numfuse.ir.graph import Value
from numfuse.ir.types import INDEX, INDEX_SCALAR, OPAQUE, TAG, ArrayType
from numfuse.ops import build
from numfuse.ops.sources import Undefined

# (condition, if true, if false, their join) -> one item that the join covers
Merge = Callable[[Value, Any, Any, AbstractValue], Any]


class Source(NamedTuple):
    """Where an array or container in an abstract value comes from, on one path."""

    allocation: Allocation
    is_whole: bool
    is_view: bool = False
    identity: object = None  # Of an array.


def address_phis(abstract: Buffer) -> int:
    return addresses.field_count(len(abstract.shape)) if abstract.is_addressed else 0


def declare(abstract: AbstractValue, types: list[ArrayType]) -> None:
    """Append the types of the phis."""
    match abstract:
        case Number(dtype):
            types.append(ArrayType((), dtype))
        case Width():
            abstract.declare(types)
        case Numbers():
            types += [ArrayType((), dtype) for dtype in (TAG, *abstract.dtypes)]
        case Buffer(dtype, shape, order):
            types += [INDEX_SCALAR] * address_phis(abstract)
            sizes = declare_sizes(shape, types)
            types.append(ArrayType(tuple(sizes[axis] for axis in order), dtype))
        case Part(_, place):
            types += [INDEX_SCALAR] * (place.count(None) + 1)
        case Letters():
            abstract.declare(types)
        case Handle():
            types.append(OPAQUE)
        case Tree(_, children):
            for child in children:
                declare(child, types)
        case Union(options):
            types.append(INDEX_SCALAR)
            for option in options:
                declare(option, types)


@dataclass
class Flattener:
    """Collects the phi operands, and a source for each array and mutable container."""

    merge: Merge
    values: list[Value] = field(default_factory=list)
    sources: list[Source | None] = field(default_factory=list)

    def add(self, abstract: AbstractValue, item: Any, widener: Widener) -> None:
        absent = item is NOTHING
        if isinstance(abstract, Union):
            self._add_union(abstract.options, item, widener)
            return
        if is_choice(item) and not isinstance(abstract, Same):
            item = self._one_of(item, range(len(item.options)), abstract)
        match abstract:
            case Number(dtype):
                self.values.append(value_of(0 if absent else item, dtype))
            case Numbers() | Width():
                self.values += abstract.phi_operands(item)
            case Buffer():
                self._add_array(abstract, item)
            case Part() | Letters():
                self.values += abstract.phi_operands(item)
            case Handle():
                self.values.append(Undefined(OPAQUE)() if absent else item.value)
            case Tree(layout, children):
                if structures.is_mutable(layout.cls):
                    self.sources.append(None if absent else Source(allocation_of(item), False))
                values = [NOTHING] * len(children) if absent else structures.split(item)[1]
                for child, value in zip(children, values, strict=True):
                    self.add(child, value, widener)

    def _add_array(self, abstract: Buffer, item: Any) -> None:
        if item is NOTHING:
            shape = tuple(0 if size is None else size for size in abstract.shape)
            value, source = Undefined(ArrayType(shape, abstract.dtype))(), None
        else:
            value = item.value
            source = Source(item.cell, item.is_whole(abstract.order), item.is_view, item.identity)
        if count := address_phis(abstract):
            fields = (0,) * count if item is NOTHING else addresses.address_of(item).fields()
            self.values += map(build.dim_value, fields)
        sizes = zip(value.shape, abstract.shape, strict=True)
        self.values += [build.dim_value(size) for size, fixed in sizes if fixed is None]
        self.values.append(build.transpose(value, abstract.order))
        self.sources.append(source)

    def _add_union(self, options: Sequence[AbstractValue], item: Any, widener: Widener) -> None:
        tag = build.constant(0, INDEX)
        items = [NOTHING] * len(options)
        if is_choice(item):
            positions = [widener.position(options, option) for option in item.options]
            for old, new in enumerate(positions):
                if new:
                    tag = build.select(build.apply("equal", item.tag, old), new, tag)
            for at, option in enumerate(options):
                if members := [old for old, new in enumerate(positions) if new == at]:
                    items[at] = self._one_of(item, members, option)
        elif item is not NOTHING:
            position = widener.position(options, item)
            assert position is not None
            tag, items[position] = build.constant(position, INDEX), item
        self.values.append(tag)
        for option, held in zip(options, items, strict=True):
            self.add(option, held, widener)

    def _one_of(self, choice: Choice, members: Sequence[int], abstract: AbstractValue) -> Any:
        item = choice.options[members[0]]
        for member in members[1:]:
            chosen = build.apply("equal", choice.tag, member)
            item = self.merge(chosen, choice.options[member], item, abstract)
        return item


@dataclass
class Unflattener:
    """Consumes the phis, and collects the allocations that it makes."""

    values: Iterator[Value]
    views: frozenset[int] = frozenset()  # By position among the allocations.
    identities: Sequence[object] = ()  # Likewise.
    allocations: list[Allocation] = field(default_factory=list)

    def build(self, abstract: AbstractValue) -> Any:
        match abstract:
            case Same(item):
                return item
            case Number():
                return abstract.holding(next(self.values))
            case Width():
                return abstract.filled(self.values)
            case Numbers():
                return abstract.filled(next(self.values), self.values)
            case Buffer(_, shape, order, layout_known, is_addressed=is_addressed):
                address = addresses.read_address(self.values, len(shape)) if is_addressed else None
                for _ in range(shape.count(None)):
                    if (size := next(self.values)).expression is None:
                        size.low = 0
                cell = Cell(next(self.values), layout_known=layout_known)
                cell.is_swapped = abstract.is_swapped
                array = TracedArray.over(cell, order)
                array.is_view = len(self.allocations) in self.views
                if self.identities:
                    array.identity = self.identities[len(self.allocations)]
                if address:
                    addresses.note_copy(array, order, address)
                self.allocations.append(cell)
                return array
            case Part() | Letters():
                return abstract.filled(self.values)
            case Handle(example):
                return Opaque(next(self.values), example)
            case Tree(layout, children, sites) if structures.is_fillable(layout.cls):
                item = current().born(structures.blank(layout))
                current().origins[id(item)] = sites
                if structures.is_mutable(layout.cls):
                    self.allocations.append(allocation_of(item))
                return structures.fill(item, layout, list(map(self.build, children)))
            case Tree(layout, children):
                return structures.join(layout, list(map(self.build, children)))
            case Union(options):
                tag = next(self.values)
                items = list(map(self.build, options))
                known = build.known(tag)
                return Choice(tag, items) if known is None else items[int(known)]
        return NOTHING
