"""The functions that consume or wrap iterables. Over a long one, they run as loops."""

from __future__ import annotations

import bisect
import collections
import functools
import heapq
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from numfuse.frontend.containers import iteration
from numfuse.frontend.containers.iteration import is_long
from numfuse.frontend.containers.lists import DynamicList
from numfuse.frontend.containers.tails import Tail
from numfuse.frontend.control import regions
from numfuse.frontend.control.generators import can_push
from numfuse.frontend.polyfills.tables import Set, View
from numfuse.frontend.python import objects
from numfuse.frontend.python.operators import type_of
from numfuse.frontend.python.unpacking import collected, followed
from numfuse.frontend.trace import SHORT_LOOP, current, refuse
from numfuse.frontend.values import lowerings, representations, structures
from numfuse.frontend.values.convert import has_tracers, python_scalar, truth
from numfuse.frontend.values.lowerings import DECLINED, HANDLERS
from numfuse.frontend.values.mixed import Mixed, types_of
from numfuse.frontend.values.slots import require_local
from numfuse.frontend.values.tracers import Choice, Opaque, Traced, TracedArray
from numfuse.frontend.values.wide_ints import Wide
from numfuse.libraries.numpy.conversions import python_number
from numfuse.libraries.numpy.wide_arithmetic import is_huge
from numfuse.libraries.stdlib import summing
from numfuse.libraries.stdlib.polyfills import iterators, sequences
from numfuse.ops import build

Function = Callable[..., Any]


def _iter(item: Any, *sentinel: Any) -> Any:
    if sentinel or isinstance(item, Opaque):
        return DECLINED
    if isinstance(item, Traced) and not isinstance(item, TracedArray):
        raise TypeError(f"'{item.python_type.__name__}' object is not iterable")
    if isinstance(item, iteration.Cursor):
        return item
    if iteration.is_indexed(item):
        return iteration.Cursor(iteration.indexed(item))
    if method := objects.special(item, "__iter__"):
        item = current().call(method)
    elif isinstance(item, Iterator):
        require_local(item)
    if objects.special(item, "__next__"):
        return current().call(iterators.stepped, item)
    if id(item) in current().set_orders:
        _, order = current().set_orders[id(item)]
        if item == set(order):
            return iter(order)
        iteration.require_order(item)
    return iter(item)


def _next(iterator: Any, *default: Any) -> Any:
    if isinstance(iterator, Opaque):
        return DECLINED
    if isinstance(iterator, iteration.Cursor):
        return current().call(iterators.advanced, iterator, *default)
    if not objects.special(iterator, "__next__"):
        require_local(iterator)
        return next(iterator, *default)
    return current().call(iterators.next_or, iterator, *default)


def _in_any_order(items: Any) -> Any:
    return current().call(iter, View(items, "keys")) if isinstance(items, Set) else items


def _extreme(name: str, *args: Any, key: Any = None, **default: Any) -> Any:
    """As Python's `min` and `max`, which keep the earlier item unless a later one beats it."""
    call, beats = current().call, operator.lt if name == "min" else operator.gt
    items = args if len(args) != 1 else args[0] if key else _in_any_order(args[0])
    if isinstance(items, Opaque):
        return DECLINED
    if isinstance(items, TracedArray) and items.ndim == 1 and not key and not default:
        # A NaN beats nothing, and nothing beats it.
        best = call(np.fmin.reduce if name == "min" else np.fmax.reduce, items)
        return regions.branch(truth(items[0] != items[0]), lambda: items[0], lambda: best)
    are_ints = len(args) > 1 and all(type_of(item) is int for item in args)
    are_narrow = are_ints and not any(isinstance(item, Wide) or is_huge(item) for item in args)
    if are_narrow and not key and has_tracers(args):
        # As dimensions, so that range analysis sees `min(i + 1, n) <= n`.
        values: Any = (item if isinstance(item, int) else item.value for item in args)
        combine = functools.partial(build.apply, f"{name}imum")
        return python_scalar(functools.reduce(combine, values))
    if not is_long(items):
        items = tuple(iteration.unrolled(items))
    return call(iterators.extreme, items, beats, key, **default)


def _sum(items: Any, /, start: Any = 0) -> Any:
    call = current().call
    if isinstance(items, Opaque):
        return DECLINED
    if isinstance(items, TracedArray) and items.ndim and isinstance(items.dims[0], int):
        if items.dims[0] and type_of(start) is not complex:  # Which takes float64s as floats.
            # Python adds the items in their own dtype, where `np.sum` would widen small integers.
            dtype = call(np.result_type, start, items)
            return call(operator.add, start, call(np.add.reduce, items, axis=0, dtype=dtype))
    if is_long(items) and (has_tracers(items) or isinstance(items, Iterator)):
        return call(iterators.total, items, start)
    listed = list(items if type(items) in (list, tuple, range) else iteration.unrolled(items))
    if all(isinstance(item, int | float | complex) for item in (*listed, start)):
        return sum(listed, start)
    state = (start, summing.EXACT)
    for item in listed:
        state = summing.step(*state, item)
    return summing.settled(*state)


def _quantifier(is_all: bool, items: Any) -> Any:
    if isinstance(items, Opaque):
        return DECLINED
    if isinstance(items, TracedArray) and items.ndim == 1:
        return python_scalar(truth(current().call(np.all if is_all else np.any, items)))
    if isinstance(items, list | tuple) and all(type_of(item) in (bool, np.bool_) for item in items):
        return python_scalar((build.all_of if is_all else build.any_of)(*map(truth, items)))
    return current().call(iterators.all_of if is_all else iterators.any_of, items)


def _list(*items: Any) -> Any:
    return collected(*items) if items and not isinstance(items[0], Opaque) else DECLINED


def _tuple(*items: Any) -> Any:
    if not items or isinstance(items[0], Opaque) or type(items[0]) is tuple:
        return DECLINED
    found = collected(*items)
    return found.converted(tuple) if isinstance(found, DynamicList) else tuple(found)


def _keys(items: list[Any], key: Function) -> Any:
    """The first key tells whether they are known now. If not, many are computed by a loop."""
    call = current().call
    keys = [call(key, item) for item in items[:1]]
    is_numeric = any(isinstance(leaf, Traced | Mixed) for leaf in structures.nested(keys))
    if is_numeric and iteration.is_table(items):
        return call(sequences.keys_after, keys[0], items[1:], key)
    return keys + [call(key, item) for item in items[1:]]


def _sorted(items: Any, /, **options: Any) -> Any:
    if isinstance(items, Opaque):
        return DECLINED
    call, key = current().call, options.get("key")
    found = collected(items if key else _in_any_order(items))
    if isinstance(found, DynamicList):
        call(objects.get_attribute(found, "sort"), **options)
        return found
    keys = _keys(found, key) if key else found
    if not has_tracers((keys, options.get("reverse"))):

        def compare(a: int, b: int) -> int:
            return -bool(call(operator.lt, keys[a], keys[b]))

        less, reverse = functools.cmp_to_key(compare), options.get("reverse", False)
        order = sorted(range(len(found)), key=less, reverse=reverse)
        return [found[at] for at in order]
    if iteration.is_table(found) or (len(found) <= SHORT_LOOP and all(map(types_of, found))):
        return call(sequences.in_order, found, keys, options.get("reverse", False))
    raise refuse("these items are sorted by run-time keys", "sort an array, with `np.argsort`")


def _over_long(loop: Function, position: int | slice = 0) -> Function:
    """A handler that calls `loop` if the iterable at `position` is long."""

    def handler(*args: Any, **kwargs: Any) -> Any:
        iterables = args[position if isinstance(position, slice) else slice(position, position + 1)]
        is_looped = any(type(item) is Choice or is_long(item) for item in iterables)
        return current().call(loop, *args, **kwargs) if is_looped else DECLINED

    return handler


def _map(function: Any, *iterables: Any, **options: Any) -> Any:
    map(id, (), **dict.fromkeys(options))  # Python 3.14 is the first to take `strict`.
    if options.get("strict"):
        call = current().call
        return call(itertools.starmap, function, call(zip, *iterables, strict=True))
    if any(isinstance(item, Opaque | Choice) for item in iterables) or any(map(is_long, iterables)):
        return current().call(iterators.mapped, function, *iterables)

    def apply(*items: Any) -> Any:
        with current().exceptions.producing():
            return current().call(function, *items)

    return map(apply, *map(iteration.unrolled, iterables))


def _has_run_time_length(item: Any) -> bool:
    source = item.source if isinstance(item, iteration.Cursor) else None
    if iteration.is_indexed(item) and not isinstance(item, iteration.Cursor):
        source = iteration.indexed(item)
    return source is not None and not isinstance(source.count, int)


def _zip(*iterables: Any, strict: bool = False) -> Any:
    iterables = tuple(map(followed, iterables))
    others = [item for item in iterables if not iteration.is_indexed(item)]
    loose = [item for item in others if type(item) not in (list, tuple)]
    if others and not loose and any(map(_has_run_time_length, iterables)):
        sources = tuple(map(iteration.indexed, iterables))
        return current().call(iterators.zipped_up_to, min(map(len, others)), sources, strict)
    if len(loose) != 1 or not (can_push(loose[0]) or isinstance(loose[0], Opaque)):
        if any(isinstance(item, Opaque) for item in iterables):
            raise refuse("this zips several Python objects", "convert them to arrays")
        return iteration.make_zip(*iterables, strict=strict)
    at = next(at for at, item in enumerate(iterables) if item is loose[0])
    before, after = (
        tuple(map(iteration.indexed, part)) for part in (iterables[:at], iterables[at + 1 :])
    )
    return current().call(iterators.zipped, before, loose[0], after, strict)


def _selections(loop: Function, options: tuple[int, ...], iterable: Any, r: Any = None) -> Any:
    is_fixed = isinstance(iterable, range | iteration.Range | DynamicList | TracedArray)
    if not is_fixed or type(r) is not int or not 0 < r < 5:
        return DECLINED
    snapshot = collected(iterable) if getattr(iterable, "ndim", 0) == 1 else iterable
    source = iteration.indexed(snapshot.copy() if isinstance(snapshot, DynamicList) else snapshot)
    return current().call(loop, source, r, *options)


def _pairwise(items: Any) -> Any:
    if can_push(items):
        return current().call(iterators.paired, items)
    return DECLINED if isinstance(items, Opaque) else iteration.make_pairwise(items)


def _join(function: Function, parts: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(parts, DynamicList | TracedArray) or not is_long(parts) or "out" in kwargs:
        return DECLINED
    return current().call(iterators.joined, function, parts, *args, **kwargs)


def _split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> Any:
    cuts = indices_or_sections
    is_vector = isinstance(cuts, DynamicList) or (isinstance(cuts, TracedArray) and cuts.ndim == 1)
    if not (isinstance(ary, TracedArray) and is_vector and _has_run_time_length(cuts)):
        return DECLINED
    return current().call(iterators.pieces, ary, cuts, axis)


def _heap_function(loop: Function, heap: Any, *args: Any) -> Any:
    need = refuse("a heap is kept in this list", "keep only numbers, or tuples of them, in it")
    if isinstance(heap, DynamicList):
        return current().call(loop, heap, *args)
    if isinstance(heap, Tail):
        raise heap.representation.give_up(need)
    if type(heap) is not list:
        return DECLINED
    representations.to_dynamic(heap, need, [*heap, *args])
    raise representations.to_last_form(heap, need)


def _bisection(is_right: bool, a: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(a, Tail):
        a.as_array()
    is_searchable = isinstance(a, DynamicList | TracedArray) or iteration.is_table(a)
    is_searchable |= type(a) in (list, tuple) and len(a) <= SHORT_LOOP and all(map(types_of, a))
    given = list(structures.nested((a, args, kwargs)))
    if not is_searchable or not has_tracers(given) or any(isinstance(x, Opaque) for x in given):
        return DECLINED
    return current().call(sequences.bisected, is_right, a, *args, **kwargs)


def _insertion(is_right: bool, a: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    if type(a) is list:
        need = refuse("this list is kept in order", "keep only numbers, or tuples of them, in it")
        representations.to_dynamic(a, need, [*a, x])
    if isinstance(a, Tail):
        a.as_array()
    if not isinstance(a, DynamicList) or isinstance(x, Opaque):
        return DECLINED
    return current().call(sequences.insorted, is_right, a, x, *args, **kwargs)


def _from_iterable(items: Any, dtype: Any, count: Any = -1) -> Any:
    call = current().call
    if isinstance(items, Opaque) or np.dtype(dtype).shape:
        return DECLINED
    wanted = items if type(count) is int and count < 0 else call(itertools.islice, items, count)
    array = call(np.array, collected(wanted), dtype)
    return array if wanted is items else call(np.reshape, array, count)


@lowerings.method("tolist")
def _to_list(array: Any, /) -> Any:
    source = array.value
    if not array.ndim:
        return python_number(source)
    found = current().call(iterators.to_list, array)
    if isinstance(found, DynamicList):
        found.note_source(source)
    return found


HANDLERS |= {
    iter: _iter,
    next: _next,
    min: functools.partial(_extreme, "min"),
    max: functools.partial(_extreme, "max"),
    sum: _sum,
    all: functools.partial(_quantifier, True),
    any: functools.partial(_quantifier, False),
    list: _list,
    tuple: _tuple,
    sorted: _sorted,
    map: _map,
    zip: _zip,
    enumerate: lambda iterable, start=0: _zip(iteration.make_count(start), iterable),
    filter: _over_long(iterators.filtered, 1),
    collections.deque: _over_long(sequences.bounded),
    functools.reduce: _over_long(iterators.reduce, 1),
    math.prod: _over_long(iterators.product_of),
    np.fromiter: _from_iterable,
    np.split: _split,
    np.array_split: _split,
    bisect.bisect_left: functools.partial(_bisection, False),
    bisect.bisect_right: functools.partial(_bisection, True),
    bisect.insort_left: functools.partial(_insertion, False),
    bisect.insort_right: functools.partial(_insertion, True),
    itertools.accumulate: _over_long(iterators.accumulated),
    itertools.chain: _over_long(iterators.chained, slice(None)),
    itertools.chain.from_iterable: _over_long(iterators.flattened),
    itertools.combinations: functools.partial(_selections, iterators.combined, (1,)),
    itertools.combinations_with_replacement: functools.partial(
        _selections, iterators.combined, (0,)
    ),
    itertools.compress: _over_long(iterators.compressed, slice(None)),
    itertools.dropwhile: _over_long(iterators.dropped_while, 1),
    itertools.filterfalse: _over_long(iterators.rejected, 1),
    itertools.islice: _over_long(iterators.sliced),
    itertools.pairwise: _pairwise,
    itertools.permutations: functools.partial(_selections, iterators.permuted, ()),
    itertools.starmap: _over_long(iterators.starmapped, 1),
    itertools.takewhile: _over_long(iterators.taken_while, 1),
}
for _joiner in (np.concatenate, np.hstack, np.vstack, np.dstack, np.column_stack):
    HANDLERS[_joiner] = functools.partial(_join, _joiner)
for _name in ("heappush", "heappop", "heapreplace", "heappushpop", "heapify"):
    HANDLERS[getattr(heapq, _name)] = functools.partial(_heap_function, getattr(sequences, _name))
