"""Dynamic lists, whose length is known only at run time, are stored as a struct of arrays.

All items have one abstract value, and each of its phis has a *column*. An array of fixed shape is a
row of its column. Any other lies flat in one long array, and its column says where it starts.

    [(7, array([1., 2.])), (8, array([3.]))]

    columns    [7, 8] for the ints, [2, 1] for the sizes, [0, 2] for the starts
    flats      [1., 2., 3.]

Columns are never written: each change makes new ones, which the back end does in place. The list is
a plain container of them, so branches and loops carry it like any other.
"""

from __future__ import annotations

import collections
import functools
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from numfuse.frontend.control.joins import merge
from numfuse.frontend.control.phis import Flattener, Unflattener, address_phis, declare
from numfuse.frontend.trace import current, refuse
from numfuse.frontend.values import copies, representations
from numfuse.frontend.values.abstract_values import (
    AbstractValue,
    Buffer,
    Handle,
    ItemWidener,
    Same,
    Tree,
    Union,
)
from numfuse.frontend.values.convert import as_index, require
from numfuse.frontend.values.deconstruction import Deconstructor, Locate
from numfuse.frontend.values.mixed import Number, Numbers
from numfuse.frontend.values.planes import Planar
from numfuse.frontend.values.reconstruction import Applied, Rebuild, Run, join_each
from numfuse.frontend.values.representations import Representation
from numfuse.frontend.values.slots import before_change
from numfuse.frontend.values.storage import refuse_if
from numfuse.frontend.values.structures import Reference, Standin
from numfuse.frontend.values.texts import Letters
from numfuse.frontend.values.tracers import UNBOUND, TracedArray, fresh, python_int
from numfuse.frontend.values.wide_ints import Width
from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Value, bind_results
from numfuse.ir.types import INDEX, INDEX_SCALAR, Array, ArrayType, DType
from numfuse.ops import build
from numfuse.ops.indexing import Gather
from numfuse.ops.sources import Undefined
from numfuse.ops.views import Window

_Values = Iterator[Value]
_Arrays = Iterator[Array]
_RAGGED = "setting an array element with a sequence: the array has an inhomogeneous shape"
# The array that a column was listed from. Any change but a pop from the start makes new columns.
_SOURCES: weakref.WeakKeyDictionary[Value, weakref.ref[Value]] = weakref.WeakKeyDictionary()


class Finder(NamedTuple):
    """Finds what a list's items stand for: the originals of arrays, and the things in pools."""

    array: Locate | None
    pooled: Callable[[Representation, Array], list[Any]]  # Given their handles.


def _is_fixed(type: ArrayType) -> bool:
    return all(isinstance(size, int) for size in type.shape)


def _row(column: Value, index: Dim) -> Window:
    return Window.of(column.shape[1:], [index, *map(dims.axis, range(column.ndim - 1))])


def _may_be_shared(array: TracedArray) -> bool:
    """Whether an array that is being stored may be the caller's, or be stored more than once."""
    cell = array.cell
    loop = next((scope for scope in current().scope.chain() if scope.index), None)
    return bool(cell.objection or cell.links) or cell.birth < (loop.start if loop else 0)


def _held(abstract: AbstractValue) -> Iterator[AbstractValue]:
    """The parts of an item that are references, or no containers."""
    match abstract:
        case Tree(layout) if issubclass(layout.cls, Reference):
            yield abstract
        case Tree(layout, children) if issubclass(layout.cls, ListStorage):
            if isinstance(inner := children[layout.attributes.index("representation")], Same):
                yield from _held(inner.item.item)
        case Tree(_, parts) | Union(parts):
            for part in parts:
                yield from _held(part)
        case _:
            yield abstract


def _rows(values: Sequence[Value]) -> Value:
    known = [None if value.ndim else build.known(value) for value in values]
    if all(element is not None for element in known):
        return build.constant(known, values[0].dtype)
    return build.concatenate([build.reshape(value, (1, *value.shape)) for value in values], 0)


def _packed(flat: Value, starts: Value, sizes: Value) -> tuple[Value, Value]:
    """These stretches of `flat` end to end, and where each then starts."""

    def add(at: Value, packed: Value, places: Value, place: Value) -> list[Value]:
        start, size = (build.view(one, _row(one, at.dim)).dim for one in (starts, sizes))
        part = build.slice_axis(flat, 0, start, dims.maximum(size, 0))
        return [
            build.update(packed, Window.of(part.shape, [place.dim + dims.axis(0)]), part),
            build.update(places, _row(places, at.dim), place),
            build.dim_value(place.dim + size),
        ]

    total = dims.maximum(build.reduce("add", sizes).dim, 0)
    blanks = Undefined(flat.type.with_shape((total,)))(), Undefined(starts.type)()
    packed, places, _ = build.repeat(starts.shape[0], [*blanks, build.constant(0, INDEX)], add)
    return packed, places


class ListStorage(Standin):
    """The items are the `length` rows from `first` on. `limit` is a deque's `maxlen`."""

    representation: Representation
    python_type: Any

    def __init__(
        self, representation: Representation, python_type: type, limit: int | None = None
    ) -> None:
        self.representation, self.python_type, self.limit = representation, python_type, limit
        self.first: Any = 0
        self.length: Any = 0
        self.columns: tuple[TracedArray, ...] = ()
        self.flats: tuple[TracedArray, ...] = ()
        for type in self._types():
            row = type if _is_fixed(type) else INDEX_SCALAR
            self.columns += (fresh(Undefined(row.with_shape((0, *row.shape)))()),)
            if not _is_fixed(type):
                self.flats += (fresh(Undefined(type.with_shape((0,)))()),)
        current().born(self)

    def _types(self) -> list[ArrayType]:
        types: list[ArrayType] = []
        declare(self.representation.item, types)
        return types

    def _change(self, **attributes: Any) -> None:
        if self.python_type is tuple:
            raise TypeError("a tuple cannot be changed")
        for name, value in attributes.items():
            before_change(self, name)
            setattr(self, name, value)

    @property
    def size(self) -> Dim:
        return dims.maximum(as_index(self.length), 0)

    @property
    def revision(self) -> object:
        """The same object for as long as the length cannot have changed."""
        return self.length

    def state(self) -> tuple[Any, ...]:
        """The same objects until it is changed."""
        return self.first, self.length, self.columns, self.flats

    def values(self) -> list[Value]:
        return [column.value for column in self.columns]

    def replace_columns(self, columns: Sequence[Value]) -> None:
        self._change(columns=tuple(map(fresh, columns)))

    def move_rows(self, source: Dim, target: Dim, count: Dim) -> None:
        self.write_rows(target, [build.slice_axis(one, 0, source, count) for one in self.values()])

    def write_rows(self, start: Dim, parts: Sequence[Value]) -> None:
        """`start` counts from the top of the columns, each of which gets one of the parts."""
        columns = []
        for old, new in zip(self.values(), parts, strict=True):
            index = [start + dims.axis(0), *map(dims.axis, range(1, old.ndim))]
            columns.append(build.update(old, Window.of(new.shape, index), new))
        self.replace_columns(columns)

    def pad(self, count: Dim) -> None:
        """Add rows that are to be written before they are read."""
        added = [build.full((count, *old.shape[1:]), 0, old.dtype) for old in self.values()]
        pairs = zip(self.values(), added, strict=True)
        self.replace_columns([build.concatenate(list(pair), 0) for pair in pairs])
        self._change(length=python_int(self.size + count))

    def _live(self, column: TracedArray) -> Value:
        return build.slice_axis(column.value, 0, as_index(self.first), self.size)

    def _cells(self, item: Any, is_repeated: bool = False) -> list[Value]:
        """What each column holds for `item`, once its parts of other shapes have been stored."""
        self.representation.admit([item])
        flattener = Flattener(merge)
        flattener.add(self.representation.item, item, ItemWidener())
        current().lists_share_arrays |= any(map(_may_be_shared, copies.arrays_in(item)))
        self.representation.may_repeat |= copies.may_be_stored_again(item, is_repeated)
        copies.hold(item, self.representation)
        cells, flats, old = [], [], iter(self.flats)
        for type, value in zip(self._types(), flattener.values, strict=True):
            if not _is_fixed(type):
                flat, added = next(old).value, build.reshape(value, (value.type.size,))
                flats.append(fresh(build.concatenate([flat, added], 0)))
                value = build.dim_value(flat.shape[0])
            cells.append(value)
        if flats:
            self._change(flats=tuple(flats))
        return cells

    def push(self, items: Sequence[Any]) -> None:
        if len(items) > 1 and all(item is items[0] for item in items):  # As in `[0] * n`.
            cells = self._cells(items[0], is_repeated=True)
            rows = [build.broadcast(one, (len(items), *one.shape)) for one in cells]
        else:
            self.representation.admit(items)
            rows = list(map(_rows, zip(*map(self._cells, items), strict=True)))
        added = zip(self.columns, rows, strict=False)
        columns = [fresh(build.concatenate([old.value, new], 0)) for old, new in added]
        length = self.size + len(items)
        kept = length if self.limit is None else dims.minimum(length, self.limit)
        self._change(columns=tuple(columns) or self.columns, length=python_int(kept))
        if self.limit is not None:
            self._change(first=python_int(as_index(self.first) + length - kept))

    def drop(self, from_start: bool) -> None:
        """Remove the first or the last item. There is one."""
        self._change(length=python_int(self.size - 1))
        if from_start:
            self._change(first=python_int(as_index(self.first) + 1))
            return
        shorter = [
            build.slice_axis(column.value, 0, 0, dims.maximum(column.dims[0] - 1, 0))
            for column in self.columns
        ]
        self.replace_columns(shorter)

    def read(self, index: Dim) -> Any:
        """The item at an index that is in range."""
        if self.representation.item is None:
            raise IndexError("list index out of range")
        values: list[Value] = []
        flats = iter(self.flats)
        for type, column in zip(self._types(), self.columns, strict=True):
            value = build.view(column.value, _row(column.value, as_index(self.first) + index))
            if not _is_fixed(type):
                sized = bind_results(type, values)
                flat = build.slice_axis(next(flats).value, 0, value.dim, sized.size)
                value = build.reshape(flat, sized.shape)
            values.append(value)
        item = Unflattener(iter(values)).build(self.representation.item)
        copies.hold(item, self.representation, is_copy=True)
        return item

    def write(self, index: Dim, item: Any) -> None:
        columns = [
            build.update(column.value, _row(column.value, as_index(self.first) + index), cell)
            for column, cell in zip(self.columns, self._cells(item), strict=True)
        ]
        self.replace_columns(columns)

    def _derived(
        self, length: Dim, select: Callable[[Value], Value], python_type: type
    ) -> ListStorage:
        made = type(self)(self.representation, python_type)
        made.length, made.flats = python_int(length), self.flats
        made.columns = tuple(fresh(select(self._live(column))) for column in self.columns)
        current().origins[id(made)] = representations.sites_of(self)
        return made

    def part(self, start: Dim, step: Dim, length: Dim, python_type: type) -> ListStorage:
        made = self._derived(
            length, lambda rows: build.slice_axis(rows, 0, start, length, step), python_type
        )
        if current().open_recursions and made.flats and not isinstance(made, Reference):
            made._trim_flats()  # A call copies those of a list that it is passed by value.
        return made

    def _trim_flats(self) -> None:
        """Keep only what the items of this new list use of each flat of vectors."""
        columns, flats = list(self.columns), list(self.flats)
        types = self._types()
        ragged = [at for at, type in enumerate(types) if not _is_fixed(type)]
        for number, at in enumerate(ragged):
            if at and types[at].shape == (dims.result(at - 1),):
                parts = (one.value for one in (flats[number], columns[at], columns[at - 1]))
                flats[number], columns[at] = map(fresh, _packed(*parts))
        self.columns, self.flats = tuple(columns), tuple(flats)

    def taken(self, order: Any) -> ListStorage:
        """A list of the items at these indexes, which are in range."""
        return self._derived(order.dims[0], lambda rows: Gather()(rows, order.value), list)

    def become(self, other: ListStorage) -> None:
        names = ("first", "length", "columns", "flats")
        self._change(**{name: getattr(other, name) for name in names})

    def unsupported(self, what: str) -> BaseException:
        message = f"{what} is not supported on a list that changes at run time"
        need = refuse(message, "convert the list with `np.array` first")
        return self.representation.give_up(need)

    def dtypes(self) -> dict[DType, Value]:
        """For each dtype that the numbers in the items may have, whether any does."""
        found: dict[DType, list[Value]] = collections.defaultdict(list)
        for abstract, column in _leaves(self.representation.item, iter(self.columns)):
            if isinstance(abstract, Number | Buffer):
                found[abstract.dtype].append(build.constant(True))
            elif isinstance(abstract, Width):
                found[INDEX].append(build.constant(True))
            elif isinstance(abstract, Numbers) and len(abstract.dtypes) == 1:
                found[abstract.dtypes[0]].append(build.constant(True))
            elif isinstance(abstract, Numbers):
                for tag, one in enumerate(abstract.types):
                    is_met = build.apply("equal", self._live(column), tag)
                    found[one.dtype].append(build.reduce("bitwise_or", is_met))
        if not found:
            raise self.unsupported("making an array of such items")
        return {dtype: build.any_of(*flags) for dtype, flags in found.items()}

    def as_array(self, dtype: DType | None = None) -> TracedArray:
        """As `np.array`, for a list that is not empty. Its numbers promote to `dtype`."""
        if dtype is None:
            dtype = np.result_type(*(present := self.dtypes()))
            if not build.known(is_widest := present.get(dtype, build.constant(False))):
                message = "the dtype of this list depends on which numbers it holds at run time"
                if dtype in present or not all(map(build.known, present.values())):
                    refuse_if(build.apply("invert", is_widest), message, "use `np.array` first")
        columns, flats = map(self._live, self.columns), (flat.value for flat in self.flats)
        return fresh(self._stacked(self.representation.item, columns, flats, dtype))

    def _stacked(
        self, abstract: AbstractValue, columns: _Values, flats: _Values, dtype: DType
    ) -> Value:
        match abstract:
            case Number():
                return build.cast(next(columns), dtype)
            case Width():
                return abstract.elements(columns, dtype)
            case Numbers():
                return abstract.elements(next(columns), columns, dtype)
            case Buffer(_, shape, order):
                for _ in range(address_phis(abstract)):
                    next(columns)
                sizes = [_common(next(columns)) if size is None else size for size in shape]
                rows, stored = next(columns), (self.size, *(sizes[axis] for axis in order))
                if None in shape:
                    block = (self.size, dims.product(sizes))
                    places = build.add(build.broadcast(rows, block, [0]), build.iota(block, 1))
                    rows = build.reshape(Gather()(next(flats), places), stored)
                axes = [0, *(1 + order.index(at) for at in range(len(order)))]
                return build.cast(build.transpose(rows, axes), dtype)
            case Tree(layout, children) if issubclass(layout.cls, list | tuple) and children:
                parts = [self._stacked(child, columns, flats, dtype) for child in children]
                shape = parts[0].shape
                if all(part.shape == shape for part in parts):
                    lifted = (shape[0], 1, *shape[1:])
                    parts = [build.reshape(part, lifted) for part in parts]
                    return build.concatenate(parts, 1)
        raise self.unsupported("making an array of such items")

    def note_source(self, array: Value) -> None:
        """This list is `array.tolist()`. If Python gets it unchanged, NumPy can build it."""
        if any(representations.pools_in(self.representation.item)):
            return  # Its rows can change while it does not.
        for column in self.columns[-1:]:
            if build.known(column.value) is None:  # A constant may be another list's too.
                _SOURCES[column.value] = weakref.ref(array)

    def _source(self) -> Value | None:
        is_whole_list = self.python_type is list and self.columns and as_index(self.first) == 0
        found = _SOURCES.get(self.columns[-1].value) if is_whole_list else None
        return found() if found else None

    def deconstruct(self, deconstructor: Deconstructor) -> Rebuild:
        if source := self._source():
            return Applied(np.ndarray.tolist, [deconstructor.operand(source)])
        abstract = self.representation.item
        if isinstance(abstract, Number) and self.python_type is list:
            first, length = deconstructor.of(self.first), deconstructor.of(self.length)
            rows = Applied(slice, [first, Applied(operator.add, [first, length])])
            column = deconstructor.operand(self.columns[0].value)
            numbers = Applied(operator.getitem, [column, rows])
            return Applied(np.ndarray.tolist if abstract.is_python else list, [numbers])
        cls = functools.partial(_as_type, self.python_type, self.limit)
        return Applied(cls, [self.deconstruct_with(deconstructor, _items)])

    def deconstruct_with(self, deconstructor: Deconstructor, make: Callable[..., Any]) -> Rebuild:
        """`make` is `_items`, or `fields` for a list of tuples that is wanted field by field."""
        first, length = deconstructor.of(self.first), deconstructor.of(self.length)
        rows = Applied(slice, [first, Applied(operator.add, [first, length])])
        items = self.deconstruct_rows(deconstructor, make)
        return lambda run: items(run, rows(run))

    def deconstruct_rows(
        self, deconstructor: Deconstructor, make: Callable[..., Any] | None = None
    ) -> Callable[[Run, slice | Array], Any]:
        """What builds the items in some rows of the columns."""
        columns = [deconstructor.operand(array.value) for array in self.columns]
        flats = [deconstructor.operand(array.value) for array in self.flats]
        abstract = self.representation.item
        if deconstructor.ends_call and self.representation.may_repeat:  # The caller could tell.
            representations.pool_within(abstract, self.representation.need, is_eager=True)
            current().decisions.restart_if_changed()
        held = list(_held(abstract))
        locate = deconstructor.listed_arrays() if Buffer in map(type, held) else None
        pools = {
            one.layout.setting: deconstructor.of(one.layout.cls.pool_of(one.layout.setting))  # type: ignore[attr-defined]
            for one in held
            if isinstance(one, Tree)
        }

        def rebuild(run: Run, taken: Any) -> Any:
            find = Finder(
                locate and functools.partial(locate, run),
                lambda pool, handles: pools[pool](run).take(run, handles),
            )
            count = taken.stop - taken.start if type(taken) is slice else len(taken)
            parts = (column(run)[taken] for column in columns)
            return (make or _items)(abstract, count, parts, (flat(run) for flat in flats), find)

        return rebuild


def _leaves(
    abstract: AbstractValue, columns: Iterator[TracedArray]
) -> Iterator[tuple[AbstractValue, TracedArray]]:
    """The parts of an item that are no containers, each with its first column."""
    if isinstance(abstract, Tree) and not issubclass(abstract.layout.cls, Reference):
        for child in abstract.children:
            yield from _leaves(child, columns)
        return
    types: list[ArrayType] = []
    declare(abstract, types)
    if own := [next(columns) for _ in types]:
        yield abstract, own[0]


def _common(sizes: Value) -> Dim:
    """The one size that all the rows have."""
    largest = build.reduce("maximum", sizes)
    is_common = build.reduce("bitwise_and", build.apply("equal", sizes, largest))
    require(is_common, ValueError, _RAGGED)
    return dims.maximum(largest.dim, 0)


def _as_type(cls: type, limit: int | None, items: list[Any]) -> Any:
    if cls is collections.deque:
        return collections.deque(items, limit)
    return items if cls is list else cls(items)  # A copy would touch every object twice more.


def fields(
    abstract: AbstractValue, count: int, columns: _Arrays, flats: _Arrays, find: Finder
) -> list[list[Any]]:
    """For each part that the items have, a real list of that part of them all."""
    children = abstract.children if isinstance(abstract, Tree) else ()
    return [_items(child, count, columns, flats, find) for child in children]


def _items(
    abstract: AbstractValue, count: int, columns: _Arrays, flats: _Arrays, find: Finder
) -> Any:
    match abstract:
        case Same(item):
            return [item] * count
        case Number(_, is_python):
            return next(columns).tolist() if is_python else list(next(columns))
        case Width():
            return abstract.items(columns)
        case Numbers(types):
            tags, held = next(columns).tolist(), {dtype: next(columns) for dtype in abstract.dtypes}
            choices = [_items(one, count, iter([held[one.dtype]]), flats, find) for one in types]
            return [choices[tag][at] for at, tag in enumerate(tags)]
        case Letters():
            return abstract.items(columns, flats)
        case Buffer():
            return _arrays(abstract, count, columns, flats, find.array)
        case Tree(layout) if issubclass(layout.cls, Reference):
            return find.pooled(layout.setting, next(columns))
        case Tree() if number := _number_in(abstract):
            return _lists_of_numbers(abstract, number, count, columns, flats, find)
        case Tree(layout, children):
            parts = fields(abstract, count, columns, flats, find)
            if issubclass(layout.cls, Planar):  # Dates, each with a tuple of one count.
                return list(np.array(parts[0], INDEX).reshape(count).view(layout.cls.dtype))
            if issubclass(layout.cls, ListStorage):
                return _inner_lists(dict(zip(layout.attributes, parts, strict=True)), find)
            return join_each(layout, parts, count, is_bound=not any(map(may_be_unbound, children)))
        case Union(options):
            tags = next(columns).tolist()
            choices = [_items(option, count, columns, flats, find) for option in options]
            return list(map(operator.getitem, zip(*choices, strict=True), tags))
    assert not isinstance(abstract, Handle)
    return [None] * count


def _arrays(
    abstract: Buffer, count: int, columns: _Arrays, flats: _Arrays, find: Locate | None
) -> list[Array]:
    addresses = [next(columns).tolist() for _ in range(address_phis(abstract))]
    sizes = [next(columns).tolist() if n is None else [n] * count for n in abstract.shape]
    rows, axes = next(columns), np.argsort(abstract.order)
    flat = next(flats) if None in abstract.shape else None
    dtype = abstract.dtype.newbyteorder() if abstract.is_swapped else abstract.dtype

    def copy(at: int) -> Array:
        if flat is None:
            return rows[at, ...].transpose(axes).astype(dtype)
        own: list[Any] = [sizes[axis][at] for axis in abstract.order]
        return flat[rows[at] : rows[at] + math.prod(own)].reshape(own).transpose(axes).astype(dtype)

    if not (find and addresses):
        if flat is None and abstract.shape:
            laid_out = rows.transpose(0, *(axes + 1))
            return list(map(np.ndarray.astype, laid_out, itertools.repeat(dtype)))
        return list(map(copy, range(count)))
    return [
        find(address, [size[at] for size in sizes], dtype, functools.partial(copy, at))
        for at, address in enumerate(zip(*addresses, strict=True))
    ]


def may_be_unbound(abstract: AbstractValue) -> bool:
    options = abstract.options if isinstance(abstract, Union) else (abstract,)
    return any(isinstance(option, Same) and option.item is UNBOUND for option in options)


def _number_in(abstract: Tree) -> Number | None:
    """What it holds, if it is a dynamic list of numbers of one type."""
    if not issubclass(abstract.layout.cls, ListStorage):
        return None
    parts = dict(zip(abstract.layout.attributes, abstract.children, strict=True))
    match parts["representation"], parts["columns"]:
        case Same(Representation(item=Number() as item)), Tree(_, [Buffer(_, [None]) as column]):
            return item if parts["python_type"] == Same(list) and not column.is_addressed else None
    return None


def _lists_of_numbers(
    abstract: Tree, number: Number, count: int, columns: _Arrays, flats: _Arrays, find: Finder
) -> list[Any]:
    """All the numbers are converted at once, and each list is a slice of them."""
    parts = {}
    for name, child in zip(abstract.layout.attributes, abstract.children, strict=True):
        if name == "columns":
            _, parts[name], flat = next(columns), next(columns), next(flats)
        else:
            parts[name] = _items(child, count, columns, flats, find)
    numbers = _items(number, len(flat), iter([flat]), flats, find)
    starts = parts["columns"] + np.array(parts["first"], INDEX)
    spans = map(slice, starts.tolist(), (starts + np.array(parts["length"], INDEX)).tolist())
    return list(map(numbers.__getitem__, spans))


def _inner_lists(parts: dict[str, list[Any]], find: Finder) -> list[Any]:
    """`parts` has, for each attribute of a `ListStorage`, its value in each of the lists."""
    names = ("representation", "python_type", "limit", "first", "length", "columns", "flats")
    made = []
    for own, cls, limit, first, count, columns, flats in zip(*map(parts.get, names), strict=True):
        if type(item := own.item) is Number and item.is_python:
            items = columns[0][first : first + count].tolist()
        else:
            rows = (column[first : first + count] for column in columns)
            items = _items(item, count, rows, iter(flats), find)
        made.append(_as_type(cls, limit, items))
    return made
