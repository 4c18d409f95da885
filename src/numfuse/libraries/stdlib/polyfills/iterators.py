"""Functions of iterables, for those that are too long to unroll. Their loops stay loops."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from numfuse.frontend.values.tracers import NOTHING
from numfuse.libraries.stdlib import summing

Items = Iterable[Any]
Function = Callable[..., Any]


def to_list(array: Any) -> list[Any]:
    return [row.tolist() for row in array]


def joined(join: Function, parts: Any, *args: Any, **keywords: Any) -> Any:
    """For `np.concatenate` and its like. Along the first axis, each step appends in place."""
    if not len(parts):
        raise ValueError("need at least one array to concatenate")
    whole = join([parts[0]], *args, **keywords)
    for part in parts[1:]:
        whole = join([whole, part], *args, **keywords)
    return whole


def pieces(array: Any, cuts: Items, axis: int) -> list[Any]:
    """`np.split`, at any number of places."""
    before, start, found = (slice(None),) * range(array.ndim)[axis], 0, []
    for stop in cuts:
        found.append(array[(*before, slice(start, stop))])
        start = operator.index(stop)
    found.append(array[(*before, slice(start, None))])
    return found


def total(items: Items, start: Any) -> Any:
    errors = summing.EXACT
    for item in items:
        start, errors = summing.step(start, errors, item)
    return summing.settled(start, errors)


def reduce(combine: Function, items: Items, initial: Any = NOTHING) -> Any:
    result, has_result = initial, initial is not NOTHING
    for item in items:
        result = combine(result, item) if has_result else item
        has_result = True
    if not has_result:
        raise TypeError("reduce() of empty iterable with no initial value")
    return result


def extreme(items: Items, beats: Function, key: Function | None, default: Any = NOTHING) -> Any:
    is_found, best, rank = False, NOTHING, NOTHING
    for item in items:
        own = key(item) if key else item
        if not is_found or beats(own, rank):
            best, rank = item, own
        is_found = True
    if is_found:
        return best
    if default is NOTHING:
        raise ValueError("iterable argument is empty")
    return default


def any_of(items: Items) -> bool:
    for item in items:  # noqa: SIM110
        if item:
            return True
    return False


def all_of(items: Items) -> bool:
    for item in items:  # noqa: SIM110
        if not item:
            return False
    return True


def next_or(iterator: Any, default: Any = NOTHING) -> Any:
    """`next`, for an object of the user's."""
    if default is NOTHING:
        return iterator.__next__()
    try:
        return iterator.__next__()
    except StopIteration:
        return default


def stepped(iterator: Any) -> Iterator[Any]:
    while True:
        try:
            item = iterator.__next__()
        except StopIteration:
            return
        yield item


def advanced(cursor: Any, default: Any = NOTHING) -> Any:
    """`next`, for something that has `has_next` and `advance`."""
    if cursor.has_next():
        return cursor.advance()
    if default is NOTHING:
        raise StopIteration
    return default


def product_of(items: Items, *, start: Any = 1) -> Any:
    for item in items:
        start = start * item
    return start


def mapped(function: Function, *iterables: Items) -> Iterator[Any]:
    for items in zip(*iterables, strict=False):
        yield function(*items)


def starmapped(function: Function, iterable: Items) -> Iterator[Any]:
    for items in iterable:
        yield function(*items)


def filtered(test: Function | None, items: Items) -> Iterator[Any]:
    for item in items:
        if test(item) if test else item:
            yield item


def rejected(test: Function | None, items: Items) -> Iterator[Any]:
    for item in items:
        if not (test(item) if test else item):
            yield item


def compressed(data: Items, selectors: Items) -> Iterator[Any]:
    for item, is_kept in zip(data, selectors, strict=False):
        if is_kept:
            yield item


def dropped_while(test: Function, items: Items) -> Iterator[Any]:
    has_begun = False
    for item in items:
        if has_begun or not test(item):
            has_begun = True
            yield item


def taken_while(test: Function, items: Items) -> Iterator[Any]:
    for item in items:
        if not test(item):
            return
        yield item


def chained(*iterables: Items) -> Iterator[Any]:
    for items in iterables:
        yield from items


def flattened(iterables: Iterable[Items]) -> Iterator[Any]:
    for items in iterables:
        yield from items


def accumulated(
    items: Items, func: Function | None = None, *, initial: Any = None
) -> Iterator[Any]:
    has_result, result = initial is not None, NOTHING
    if has_result:
        result = initial
        yield result
    for item in items:
        result = (func(result, item) if func else result + item) if has_result else item
        has_result = True
        yield result


def paired(items: Items) -> Iterator[Any]:
    has_last, last = False, NOTHING
    for item in items:
        if has_last:
            yield last, item
        has_last, last = True, item


def sliced(items: Items, *bounds: Any) -> Iterator[Any]:
    """As `itertools.islice`, which takes no item beyond the last that it needs."""
    key = slice(*bounds)
    start, step = key.start or 0, 1 if key.step is None else key.step
    stop = math.inf if key.stop is None else key.stop
    if start < 0 or stop < 0 or step < 1:
        raise ValueError("islice() needs indices that are not negative, and a positive step")
    if start == 0 and stop == 0:
        return
    for index, item in enumerate(items):
        if start <= index < stop and (index - start) % step == 0:
            yield item
        if index + 1 >= stop and index + 1 >= start:
            return


def zipped(
    before: Sequence[Any], items: Items, after: Sequence[Any], strict: bool
) -> Iterator[Any]:
    """`zip(*before, items, *after)`, where all but `items` have `has` and `at`."""
    taken = 0
    if strict or all([source.has(0) for source in before]):
        for item in items:
            if not all([source.has(taken) for source in (*before, *after)]):
                if strict:
                    raise ValueError("zip() arguments have different lengths")
                return
            yield (*[one.at(taken) for one in before], item, *[one.at(taken) for one in after])
            taken += 1
            if not strict and not all([source.has(taken) for source in before]):
                return
    if strict and any([source.has(taken) for source in (*before, *after)]):
        raise ValueError("zip() arguments have different lengths")


def zipped_up_to(most: int, sources: Sequence[Any], strict: bool) -> Iterator[Any]:
    """`zip` of things that have `has` and `at`, one of which has exactly `most` items."""
    if strict and any([source.has(most) or not source.has(most - 1) for source in sources]):
        raise ValueError("zip() arguments have different lengths")
    for index in tuple(range(most)):
        if not all([source.has(index) for source in sources]):
            return
        yield tuple([source.at(index) for source in sources])


def combined(source: Any, r: int, gap: int = 1, start: Any = 0) -> Iterator[Any]:
    """As `itertools.combinations`, of something that has `length` and `at`. A gap of 0 repeats."""
    for index in range(start, source.length()):
        if r == 1:
            yield (source.at(index),)
        else:
            for rest in combined(source, r - 1, gap, index + gap):
                yield (source.at(index), *rest)


def permuted(source: Any, r: int, taken: tuple[Any, ...] = ()) -> Iterator[Any]:
    for index in range(source.length()):
        if all([index != other for other in taken]):
            if r == 1:
                yield tuple([source.at(at) for at in (*taken, index)])
            else:
                yield from permuted(source, r - 1, (*taken, index))
