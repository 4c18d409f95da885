"""The iterables that a loop can run over without being unrolled: those that can be indexed."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from numfuse.errors import CaptureError
from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ops import build
from numfuse.ops.control import FOREVER
from numfuse.tracing.concrete import concrete_for
from numfuse.tracing.containers import Transparent
from numfuse.tracing.convert import as_index, equal, has_tracers, require
from numfuse.tracing.slots import require_local
from numfuse.tracing.trace import current, refuse
from numfuse.tracing.tracers import TracedArray, python_int

MOST_UNROLLED = 4096


@dataclass(frozen=True)
class Indexed:
    count: Dim
    item: Callable[[Dim], Any]

    def static_count(self, need: CaptureError | None = None) -> int:
        if isinstance(self.count, int):
            return self.count
        need = need or refuse(
            "Python needs the number of items here, which is known only at run time",
            "use a `for` statement, which stays a loop",
        )
        return int(concrete_for(build.dim_value(self.count), need))


@dataclass(frozen=True, eq=False)
class Range(Transparent):
    """A `range` with a run-time bound."""

    start: Any
    stop: Any
    step: Any

    def __iter__(self) -> Iterator[Any]:
        return Cursor(_range(self))

    def as_array(self) -> Any:
        return current().call(np.arange, self.start, self.stop, self.step)


class Cursor:
    """An iterator over something indexed. A loop takes all that is left of it at once."""

    def __init__(self, source: Indexed) -> None:
        self.source: Indexed | None = source
        self.position = 0
        current().born(self)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        source = self._unspent()
        if self.position >= source.static_count():
            raise StopIteration
        self.position += 1
        count_unrolled(self.position, None)
        return source.item(self.position - 1)

    def _unspent(self) -> Indexed:
        require_local(self)
        if self.source is None:
            raise refuse("this iterator has been used by a loop already", "make a new one")
        return self.source

    def take(self) -> Indexed:
        source, skipped = self._unspent(), self.position
        self.source = None
        count = source.count if source.count == FOREVER else source.count - skipped
        return Indexed(count, lambda index: source.item(index + skipped))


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


def is_indexed(item: object) -> bool:
    return isinstance(item, range | Range | Cursor | TracedArray)


def indexed(item: Any) -> Indexed:
    if isinstance(item, Cursor):
        return item.take()
    if not isinstance(item, TracedArray):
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


def make_enumerate(iterable: Any, start: Any = 0) -> Iterator[Any]:
    return make_zip(make_count(start), iterable)


def make_count(start: Any = 0, step: Any = 1) -> Iterator[Any]:
    if any(isinstance(item, float) or getattr(item, "dtype", "") == "d" for item in (start, step)):
        return itertools.count(start, step)
    return Cursor(Indexed(FOREVER, _counter(as_index(start), as_index(step))))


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
    if not isinstance(sequence, range | Range | TracedArray):
        items: Iterator[Any] = reversed(sequence)
        return items
    source = indexed(sequence)
    return Cursor(Indexed(source.count, lambda index: source.item(source.count - 1 - index)))


def make_product(*iterables: Any, repeat: int = 1) -> Iterator[Any]:
    if not all(isinstance(item, range | Range) for item in iterables):
        return itertools.product(*map(_iterator, iterables), repeat=repeat)
    sources = list(map(indexed, iterables)) * repeat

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


def count_unrolled(iterations: int, need: CaptureError | None) -> None:
    """Refuse to unroll a loop this far. `need` is what forced it to be unrolled."""
    if iterations <= MOST_UNROLLED:
        return
    message = f"this loop would be unrolled into more than {MOST_UNROLLED:,} iterations"
    if need is None:
        raise refuse(
            f"{message}, because it is a comprehension or runs over a Python collection",
            "use a `for` statement over a range or an array, which stays a loop",
        )
    loop = refuse(message, "").where
    message = f"the loop at line {loop.line if loop else '?'} would be unrolled into more than"
    reason = f"{message} {MOST_UNROLLED:,} iterations, because {need.message}"
    raise CaptureError(reason, need.where, need.hint)


def unrolled(iterable: Any, need: CaptureError | None = None) -> Iterable[Any]:
    """The items one by one, for Python to run over."""
    if is_indexed(iterable) and not isinstance(iterable, Cursor):
        source = indexed(iterable)
        count = source.static_count(need)
        count_unrolled(count, need)
        return map(source.item, range(count))
    if isinstance(iterable, Cursor) and iterable.source and iterable.source.count != FOREVER:
        count_unrolled(iterable.source.static_count(need), need)
    if type(iterable) in (list, tuple) and isinstance(iterable, Sized):
        count_unrolled(len(iterable), need)
    return _iterator(iterable)


BUILDERS: dict[Any, Callable[..., Any]] = {
    range: make_range,
    enumerate: make_enumerate,
    zip: make_zip,
    reversed: make_reversed,
    itertools.count: make_count,
    itertools.product: make_product,
    itertools.pairwise: make_pairwise,
    np.ndindex: make_ndindex,
}
