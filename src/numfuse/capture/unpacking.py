"""`a, b = value`, where Python cannot count the items of the value itself."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

from numfuse.capture import iteration
from numfuse.capture.generators import can_push
from numfuse.capture.iterables import collected
from numfuse.tracing import regions
from numfuse.tracing.convert import equal, require
from numfuse.tracing.host import call_host
from numfuse.tracing.trace import current
from numfuse.tracing.tracers import NOTHING, Choice, Opaque


def _exactly(count: int, items: Iterable[Any]) -> tuple[Any, ...]:
    found = tuple(itertools.islice(items, count + 1))
    if len(found) != count:
        few = f"not enough values to unpack (expected {count}, got {len(found)})"
        raise ValueError(
            few if len(found) < count else f"too many values to unpack (expected {count})"
        )
    return found


def unpacked(value: Any, shape: tuple[Any, ...] | None) -> Any:
    """`shape` has an entry for each target: None, or the shape of a nested one."""
    if shape is None:
        return value
    if isinstance(value, Choice):
        return regions.for_each_option(value, lambda option: unpacked(option, shape))
    count, items = len(shape), collected(value) if can_push(value) else value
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
