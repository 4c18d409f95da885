"""`a, b = value` and `f(*value)`, where Python cannot count the items of the value itself."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from numfuse.frontend import placement
from numfuse.frontend.containers import iteration
from numfuse.frontend.containers.lists import DynamicList
from numfuse.frontend.control import regions
from numfuse.frontend.control.generators import can_push
from numfuse.frontend.host.callbacks import call_host
from numfuse.frontend.polyfills import loops
from numfuse.frontend.trace import current, refuse
from numfuse.frontend.values.abstract_values import Tree
from numfuse.frontend.values.convert import equal, require
from numfuse.frontend.values.representations import to_dynamic
from numfuse.frontend.values.structures import read_whole
from numfuse.frontend.values.tracers import NOTHING, Choice, Opaque, TracedArray


@dataclass(frozen=True)
class Spread:
    """Among a call's arguments: `*items`, whose number may be known only at run time."""

    items: Any


def collected(items: Any) -> Any:
    """A new list of the items: a dynamic one, if they are many or their count is not known."""
    if isinstance(items, DynamicList):
        return items.converted(list)
    if type(items) in (list, tuple, range) or not iteration.is_long(items):
        items = read_whole(items) if type(items) is list else items
        return list(items if type(items) in (list, tuple, range) else iteration.unrolled(items))
    return current().call(loops.collect, items)


def followed(items: Any) -> Any:
    """What a loop is to run over in place of `items`, so that it sees a list's length change."""
    if iteration.is_large_input(items, by_index=False):
        to_dynamic(items, refuse("a loop runs over this list of lists", "use an array"), ())
    if isinstance(items, DynamicList) and items.representation.is_resized_in_loop:
        if items.python_type is list:
            return current().call(loops.up_to_its_end, items)
    return items


def spread(items: Any) -> Iterable[Any]:
    if isinstance(items, DynamicList) or can_push(items):
        return [Spread(collected(items))]
    return iteration.unrolled(items)


def call_spread(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    match args:
        case [Spread(DynamicList() as rows)] if function is zip:
            row = rows.representation.item
            if isinstance(row, Tree) and issubclass(row.layout.cls, DynamicList) and not kwargs:
                return current().call(loops.columns, rows)
            if isinstance(row, Tree) and issubclass(row.layout.cls, tuple | list):
                return current().call(loops.transposed, rows, row.layout.items)
    parts = [item.items if type(item) is Spread else (item,) for item in args]
    items = [item for part in parts for item in iteration.unrolled(part)]
    return placement.call_placing(function, *items, **kwargs)


def _exactly(count: int, items: Iterable[Any]) -> tuple[Any, ...]:
    found = tuple(itertools.islice(items, count + 1))
    if len(found) != count:
        few = f"not enough values to unpack (expected {count}, got {len(found)})"
        raise ValueError(
            few if len(found) < count else f"too many values to unpack (expected {count})"
        )
    return found


def unpacked(value: Any, shape: tuple[Any, ...] | str | None) -> Any:
    """`shape` has an entry for each target: None, "*", or the shape of a nested one."""
    if not isinstance(shape, tuple):
        return value
    if isinstance(value, Choice):
        return regions.for_each_option(value, lambda option: unpacked(option, shape))
    count, items = len(shape), value
    if "*" in shape:
        before = shape.index("*")
        # The rows of an array stay views of it where they can be counted.
        is_counted = isinstance(value, TracedArray) and value.ndim and type(value.dims[0]) is int
        listed = list(iteration.unrolled(value)) if is_counted else current().call(list, value)
        firsts, rest, lasts = current().call(loops.starred, listed, before, count - before - 1)
        return tuple(map(unpacked, (*firsts, rest, *lasts), shape))
    if can_push(value):
        items = collected(current().call(itertools.islice, value, count + 1))
    if isinstance(items, Opaque):
        items = call_host("unpacking", _exactly, (count, items), {}, (NOTHING,) * count)
    elif iteration.is_indexed(items):
        source = iteration.indexed(items)
        message = f"expected {count} values to unpack, but got {{}}"
        require(equal(source.count, count), ValueError, message, source.count)
        items = map(source.item, range(count))
    elif type(items) is not tuple:
        items = current().call(iter, items)
    return tuple(map(unpacked, _exactly(count, items), shape))
