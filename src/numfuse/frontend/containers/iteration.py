"""The iterables that a loop can run over without being unrolled: those that can be indexed."""

from __future__ import annotations

import copy
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import CellType
from typing import Any

import numpy as np

from numfuse.errors import CaptureError
from numfuse.frontend.containers.deferred_text import Picked
from numfuse.frontend.containers.dynamic_lists import ListStorage
from numfuse.frontend.control.generators import can_push
from numfuse.frontend.origins import is_users
from numfuse.frontend.trace import SHORT_LOOP, current, refuse
from numfuse.frontend.values.abstract_values import MOST_KINDS
from numfuse.frontend.values.convert import (
    as_index,
    equal,
    has_tracers,
    is_number,
    is_python_number,
    python_scalar,
    require,
    traced,
)
from numfuse.frontend.values.deconstruction import Deconstructor
from numfuse.frontend.values.mixed import type_of_number
from numfuse.frontend.values.planes import Planar
from numfuse.frontend.values.reconstruction import Rebuild
from numfuse.frontend.values.representations import InputSite, else_last_form, sites_of
from numfuse.frontend.values.slots import Variable, require_local
from numfuse.frontend.values.specialisation import concrete_for
from numfuse.frontend.values.structures import Standin, read_whole
from numfuse.frontend.values.texts import (
    Described,
    Text,
    as_text,
    class_of_text,
    wanted_at_run_time,
)
from numfuse.frontend.values.tracers import Choice, TracedArray, python_int
from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ops import build
from numfuse.ops.control import FOREVER

MOST_UNROLLED = 4096
_FEW_TEXTS = 2  # Run-time ones, each of which needs its own copy of a loop's body.
_FEW = 16  # A comprehension, or the like, is unrolled if that makes no more copies of its body.


@dataclass(frozen=True)
class Indexed:
    count: Dim
    item: Callable[[Dim], Any]

    # For captured code, which has ints rather than dimensions.

    def length(self) -> Any:
        return python_int(self.count)

    def has(self, index: Any) -> Any:
        return self.count == FOREVER or python_scalar(
            build.at_most(as_index(index) + 1, self.count)
        )

    def at(self, index: Any) -> Any:
        return self.item(as_index(index))

    def static_count(self, need: CaptureError | None = None) -> int:
        if isinstance(self.count, int):
            return self.count
        need = need or refuse(
            "Python needs the number of items here, which is known only at run time",
            "use a `for` statement, which stays a loop",
        )
        return int(concrete_for(build.dim_value(self.count), need))


@dataclass(frozen=True, eq=False)
class Range(Standin):
    """A `range` with a run-time bound."""

    start: Any
    stop: Any
    step: Any
    python_type = range

    def __iter__(self) -> Iterator[Any]:
        return Cursor(_range(self))

    def as_array(self) -> Any:
        return current().call(np.arange, self.start, self.stop, self.step)

    def deconstruct(self, deconstructor: Deconstructor) -> Rebuild:
        bounds = deconstructor.of((self.start, self.stop, self.step))
        return lambda run: range(*bounds(run))


class Cursor:
    """An iterator over something indexed. A loop takes all that is left of it at once."""

    def __init__(self, source: Indexed) -> None:
        self.source: Indexed | None = source
        # In a cell, so that branches and loops carry it.
        self._position = Variable(current().born(CellType(0)), "an iterator's position")
        current().born(self)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        """For Python itself, which must know whether there is an item."""
        require_local(self)
        position = operator.index(self._position.get())
        if position >= self._unspent().static_count():
            raise StopIteration
        count_unrolled(position + 1, None)
        return self.advance()

    @property
    def is_placed(self) -> bool:
        """Whether its position is known while capturing."""
        return isinstance(self._position.get(), int)

    def has_next(self) -> Any:
        return self._unspent().has(self._position.get())

    def advance(self) -> Any:
        position = as_index(self._position.get())
        current().assign(self._position, python_int(position + 1))
        return self._unspent().item(position)

    def _unspent(self) -> Indexed:
        if self.source is None:
            raise refuse("this iterator has been used by a loop already", "make a new one")
        return self.source

    def take(self) -> Indexed:
        require_local(self)
        source, skipped = self._unspent(), as_index(self._position.get())
        self.source = None
        count = source.count if source.count == FOREVER else dims.maximum(source.count - skipped, 0)
        return Indexed(count, lambda index: source.item(index + skipped))


class ArrayCursor(Cursor):
    """A cursor that can also be subscripted and taken as an array, as `array.flat` can."""

    as_array: Callable[..., Any]
    __getitem__: Callable[..., Any]
    __setitem__: Callable[..., None]


def _range(item: range | Range) -> Indexed:
    start, stop, step = map(as_index, (item.start, item.stop, item.step))
    upward, downward = (stop - start + step - 1) // step, (start - stop - step - 1) // -step
    if isinstance(step, int):
        count = upward if step > 0 else downward
    else:
        count = build.select(build.at_most(1, step), upward, downward).dim
    count = dims.maximum(count, 0)
    return Indexed(min(count, FOREVER) if isinstance(count, int) else count, _counter(start, step))


def _counter(start: Dim, step: Dim) -> Callable[[Dim], Any]:
    return lambda index: python_int(start + step * index)


def _kind(item: Any) -> object:
    """Equal for things that one run-time value can stand for. None if that is not so simple."""
    if is_number(item):
        number = type_of_number(item)
        return number and number.opened
    if type(item) is str:
        return str
    kinds = tuple(map(_kind, item)) if isinstance(item, tuple) else (None,)
    return None if None in kinds else (type(item), kinds)


def is_table(items: Any) -> bool:
    """Whether this is a list or tuple of like numbers or strings, or like tuples of them."""
    if type(items) not in (list, tuple):
        return False
    if set(map(type, read_whole(items))) in ({int}, {float}):
        items = min(items), max(items)  # Only a huge int is of another kind than the rest.
    kinds = set(map(_kind, items))
    return len(kinds) == 1 and None not in kinds


def table_item(table: Sequence[Any], index: Any, is_picked: bool = False) -> Any:
    """With `is_picked`, even a few strings are no choice, on which each use would branch."""
    if isinstance(table[0], tuple):
        columns = (table_item(column, index) for column in zip(*table, strict=True))
        return tuple.__new__(type(table[0]), columns)
    if isinstance(table[0], str):
        options = list(dict.fromkeys(table))
        tag = traced(list(map({text: at for at, text in enumerate(options)}.get, table)))[index]
        if is_picked or len(options) > MOST_KINDS:
            return Picked(options, tag.value)
        return Choice(tag.value, options) if len(options) > 1 else options[0]
    found = traced(table)[index]
    return python_scalar(found.value) if is_python_number(table[0]) else found


def is_indexed(item: Any) -> bool:
    if type(item) in (str, bytes):
        wanted_at_run_time(item)
    if type(item) is bytes:
        return len(item) > SHORT_LOOP and current().decisions.allows_texts
    if isinstance(item, Described) and class_of_text(item):
        return True
    if type(item) is str:
        return len(item) > SHORT_LOOP and current().decisions.tries_table()
    if type(item) in (list, tuple):
        return len(read_whole(item)) > _FEW and type(item[0]) is not str and is_table(item)
    if isinstance(item, Planar):
        return not item.is_scalar
    return isinstance(item, range | Range | Cursor | TracedArray | ListStorage | Text)


def is_few(count: Dim) -> bool:
    return isinstance(count, int) and count * current().unrolled <= _FEW


def is_long(item: Any) -> bool:
    """Whether going through `item` is better done by a loop than by Python."""
    if can_push(item):
        return True
    if isinstance(item, Cursor):
        return item.source is not None and not (item.is_placed and is_few(item.source.count))
    return type(item) not in (str, bytes) and is_indexed(item) and not is_few(indexed(item).count)


def _dynamic_list(dynamic: ListStorage) -> Indexed:
    revision = dynamic.revision

    def item(index: Dim) -> Any:
        if dynamic.revision is not revision:
            if not dynamic.representation.is_resized_in_loop:
                dynamic.representation.is_resized_in_loop = True
                current().decisions.note("a loop over this list tests its length each time")
                current().decisions.restart_if_changed()
            raise dynamic.unsupported("changing its length in a loop over it")
        return dynamic.read(index)

    return Indexed(dynamic.size, item)


def is_large_input(items: Any, by_index: bool) -> bool:
    """Whether this is a list of lists or of texts that is passed in, too large to follow apart."""
    if type(items) is not list or not all(type(site) is InputSite for site in sites_of(items)):
        return False
    kinds = set(map(type, read_whole(items))) if sites_of(items) else set()
    if kinds in ({str}, {bytes}, {Text}, {str, Text}) and current().decisions.allows_texts:
        return len(items) > (_FEW_TEXTS if Text in kinds else SHORT_LOOP)
    if kinds != {list}:
        return False
    return len(items) > _FEW or (by_index and sum(map(len, items)) > SHORT_LOOP)


def indexed(item: Any) -> Indexed:
    if isinstance(item, Cursor):
        return item.take()
    if isinstance(item, ListStorage):
        return _dynamic_list(item)
    if isinstance(item, Text | Described):
        text = as_text(item)
        return Indexed(text.size, text.item)
    if isinstance(item, list | tuple | str | bytes):
        return Indexed(len(item), lambda at: current().call(operator.getitem, item, python_int(at)))
    if not isinstance(item, TracedArray | Planar):
        return _range(item)
    if not item.ndim:
        raise TypeError("iteration over a 0-d array")
    return Indexed(item.dims[0], lambda index: item[python_int(index)])


def make_range(*bounds: Any) -> range | Range:
    if not has_tracers(bounds) or len(bounds) > 3:
        return range(*bounds)
    start, stop, step = (*((0,) if len(bounds) == 1 else ()), *map(as_index, bounds), 1)[:3]
    moves = build.any_of(build.at_most(1, step), build.at_most(step, -1))
    require(moves, ValueError, "range() arg 3 must not be zero")
    sizes = list(map(python_int, (start, stop, step)))
    return Range(*sizes) if has_tracers(sizes) else range(*sizes)


def _iterator(item: Any) -> Iterator[Any]:
    found: Iterator[Any] = current().call(iter, item)
    return found


def make_count(start: Any = 0, step: Any = 1) -> Iterator[Any]:
    if any(isinstance(item, float) or getattr(item, "dtype", "") == "d" for item in (start, step)):
        return itertools.count(start, step)
    return Cursor(Indexed(FOREVER, _counter(as_index(start), as_index(step))))


def make_repeat(object: Any, *times: Any, **named: Any) -> Iterator[Any]:
    if times or named:
        return itertools.repeat(object, *times, **named)
    return Cursor(Indexed(FOREVER, lambda index: object))


def make_zip(*iterables: Any, strict: bool = False) -> Iterator[Any]:
    is_shared = len({id(item) for item in iterables if isinstance(item, Cursor)}) < sum(
        isinstance(item, Cursor) for item in iterables
    )
    if not iterables or is_shared or not all(map(is_indexed, iterables)):
        return zip(*map(_iterator, iterables), strict=strict)
    sources = list(map(indexed, iterables))
    count, *others = [source.count for source in sources if source.count != FOREVER] or [FOREVER]
    for other in others:
        if strict:
            require(equal(count, other), ValueError, "zip() arguments have different lengths")
        count = dims.minimum(count, other)
    return Cursor(Indexed(count, lambda index: tuple(source.item(index) for source in sources)))


def make_reversed(sequence: Any) -> Iterator[Any]:
    if can_push(sequence) and hasattr(type(sequence), "__reversed__"):  # It is a polyfill.
        backward: Iterator[Any] = current().call(type(sequence).__reversed__, sequence)
        return backward
    if isinstance(sequence, Cursor) or not is_indexed(sequence):
        items: Iterator[Any] = reversed(sequence)
        return items
    source = indexed(sequence)
    return Cursor(Indexed(source.count, lambda index: source.item(source.count - 1 - index)))


def make_product(*iterables: Any, repeat: int = 1) -> Iterator[Any]:
    kept: list[Any] = [tuple(item) if type(item) in (str, list) else item for item in iterables]
    if not any(map(is_indexed, kept)) or not all(is_indexed(one) or is_table(one) for one in kept):
        return itertools.product(*map(_iterator, iterables), repeat=repeat)
    # It takes all the items at once, so it does not see later changes.
    copies = (
        copy.copy(one) if isinstance(one, ListStorage) or getattr(one, "ndim", 0) == 1 else one
        for one in kept
    )
    sources = list(map(indexed, copies)) * repeat

    def item(index: Dim) -> tuple[Any, ...]:
        found = []
        for source in reversed(sources):
            outer = dims.floordiv(index, source.count)
            found.append(source.item(index - outer * source.count))
            index = outer
        return tuple(reversed(found))

    return Cursor(Indexed(dims.product(source.count for source in sources), item))


def make_ndindex(*shape: Any) -> Iterator[Any]:
    sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple) else shape
    return make_product(*map(make_range, sizes))


def make_pairwise(iterable: Any) -> Iterator[Any]:
    if not is_indexed(iterable):
        return itertools.pairwise(_iterator(iterable))
    source = indexed(iterable)
    count = dims.maximum(source.count - 1, 0)
    return Cursor(Indexed(count, lambda index: (source.item(index), source.item(index + 1))))


def expected_count(items: Any) -> int:
    """How many items an iterator has left, or else 0. None of the user's code runs."""
    if type(items) is not zip:
        return 0 if is_users(items) else operator.length_hint(items)
    held: Any = items.__reduce__()[1]
    return min((expected_count(one) for one in held if not _is_endless(one)), default=0)


def _is_endless(items: Any) -> bool:
    return isinstance(items, Cursor) and bool(items.source and items.source.count == FOREVER)


def count_unrolled(iterations: int, need: CaptureError | None) -> None:
    """Refuse to unroll a loop this far. `need` is what forced it to be unrolled."""
    if iterations <= MOST_UNROLLED:
        return
    message = f"this loop would be unrolled into more than {MOST_UNROLLED:,} iterations"
    if need is None:
        raise refuse(
            f"{message}, because it runs over a Python collection",
            "use a `for` statement over a range or an array, which stays a loop",
        )
    loop = refuse(message, "").where
    message = f"the loop at line {loop.line if loop else '?'} would be unrolled into more than"
    reason = f"{message} {MOST_UNROLLED:,} iterations, because {need.message}"
    raise CaptureError(reason, need.where, need.hint)


def require_order(item: Any) -> None:
    """Before a set that has been changed is gone through, or popped."""
    trace = current()
    if id(item) in trace.set_orders and trace.decisions.may_break:
        raise refuse("only Python knows the order of this set", "use a list or a dict")


def unrolled(iterable: Any, need: CaptureError | None = None) -> Iterable[Any]:
    """The items one by one, for Python to run over."""
    if isinstance(iterable, list | tuple) and not is_users(iterable):
        count_unrolled(len(iterable), need)
        return iter(read_whole(iterable))
    if not isinstance(iterable, Cursor | str | bytes) and is_indexed(iterable):
        source = indexed(iterable)
        with else_last_form(iterable):
            count = source.static_count(need)
        count_unrolled(count, need)
        return map(source.item, range(count))
    if isinstance(iterable, Cursor) and iterable.source and iterable.source.count != FOREVER:
        count_unrolled(iterable.source.static_count(need), need)
    return _iterator(iterable)


BUILDERS: dict[Any, Callable[..., Any]] = {
    range: make_range,
    reversed: make_reversed,
    itertools.count: make_count,
    itertools.product: make_product,
    itertools.repeat: make_repeat,
    np.ndindex: make_ndindex,
}
