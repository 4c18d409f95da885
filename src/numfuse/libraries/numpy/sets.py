"""`unique`, `isin` and the operations on sets, mostly by sorting."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from numfuse.frontend.control import regions
from numfuse.frontend.values.convert import as_dtype, value_of
from numfuse.frontend.values.lowerings import Unlowered, implements
from numfuse.frontend.values.tracers import fresh
from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Value
from numfuse.ir.numpy_release import NUMPY
from numfuse.ir.types import BOOL, INDEX
from numfuse.libraries.numpy.along import counting, gather_along
from numfuse.libraries.numpy.operands import flat, merge_last, one_axis, static, strong
from numfuse.libraries.numpy.selection import true_positions
from numfuse.ops import build
from numfuse.ops.build import apply, repeat
from numfuse.ops.indexing import Gather, Scatter
from numfuse.ops.indexing.searching import insertion_points
from numfuse.ops.reductions import Accumulate, ArgSort, Sort
from numfuse.ops.sources import Undefined
from numfuse.ops.tools import row
from numfuse.ops.views import Window

_MOST_COMPARED = 8  # Up to this many candidates, comparing with each beats a search.
_FEWEST_TALLIED = 2048  # Fewer integers do not repay compiling a second way to find them.


def _run_starts(ordered: Value, equal_nan: bool) -> Value:
    """Which elements, or which rows, differ from the one before."""
    size = ordered.shape[0]
    earlier, later = (build.slice_axis(ordered, 0, at, dims.maximum(size - 1, 0)) for at in (0, 1))
    differs = apply("not_equal", later, earlier)
    if equal_nan and ordered.dtype.kind in "fc":  # NaN sorts last, so only NaN follows one.
        differs = build.all_of(differs, apply("equal", earlier, earlier))
    differs = build.reduce("bitwise_or", differs, range(1, ordered.ndim))
    window = build.slice_window((size,), 0, 1, differs.shape[0])
    return build.update(build.full((size,), True, BOOL), window, differs)


def _row_order(rows: Value) -> Value:
    """The stable order of the rows of a matrix, sorting by its columns from last to first."""
    count, width = rows.shape

    def step(index: Value, order: Value) -> list[Value]:
        column = build.view(rows, Window.of((count,), (dims.axis(0), width - 1 - index.dim)))
        return [Gather()(order, ArgSort()(Gather()(column, order)))]

    return repeat(width, [counting(count)], step)[0]


@implements(np.unique)
def _unique(
    ar: Any,
    return_index: Any = False,
    return_inverse: Any = False,
    return_counts: Any = False,
    axis: Any = None,
    *,
    equal_nan: Any = True,
    sorted: Any = True,  # Without it any order will do, and so this one does.
) -> Any:
    source = strong(ar).value
    wants_index, wants_inverse = static(return_index), static(return_inverse)
    axis = None if axis is None else one_axis(axis, source.ndim)
    wants_counts, equal_nan = static(return_counts), bool(static(equal_nan))
    axis = axis if source.ndim > 1 else None

    def by_sorting() -> Any:
        return _unique_by_sorting(source, axis, wants_index, wants_inverse, wants_counts, equal_nan)

    size = source.type.size
    is_few = dims.nonnegative(_FEWEST_TALLIED - 1 - size)
    if source.dtype.kind not in "biu" or axis is not None or is_few:
        results = by_sorting()
    else:
        # Differences are right even where the cast wraps, and negative if they overflow.
        items = build.cast(flat(source), INDEX)
        low, high = (
            build.cast(build.reduce(name, flat(source)), INDEX) for name in ("minimum", "maximum")
        )
        span = apply("subtract", high, low)
        is_close = build.all_of(apply("greater_equal", span, 0), apply("less", span, size))
        is_close = build.all_of(is_close, apply("less_equal", low, high))

        def by_tally() -> Any:
            places, length = build.subtract(items, low), dims.maximum(span.dim, 0) + 1
            found, *others = _tallied(places, length, wants_index, wants_inverse, wants_counts)
            if wants_inverse:
                others[bool(wants_index)] = build.reshape(others[bool(wants_index)], source.shape)
            values = build.cast(build.add(found, low), source.dtype)
            return (fresh(values, layout_known=False), *map(fresh, others))

        results = regions.branch(is_close, by_tally, by_sorting)
    return results if results[1:] else results[0]


def _tallied(
    places: Value, length: Dim, wants_index: bool, wants_inverse: bool, wants_counts: bool
) -> list[Value]:
    """The results of `unique` for a vector of integers in `range(length)`."""
    marks = build.full(places.shape, True, BOOL)
    is_present = Scatter()(build.full((length,), False, BOOL), marks, places)
    results = [found := true_positions(is_present)]
    if wants_index:
        (size,) = places.shape
        beyond = build.broadcast(build.dim_value(size), (length,))
        results.append(Gather()(Scatter("minimum")(beyond, counting(size), places), found))
    if wants_inverse:
        ranks = Accumulate("add", 0)(build.cast(is_present, INDEX))
        results.append(build.subtract(Gather()(ranks, places), 1))
    if wants_counts:
        ones = build.full(places.shape, 1, INDEX)
        tally = Scatter("add")(build.full((length,), 0, INDEX), ones, places)
        results.append(Gather()(tally, found))
    return results


def _unique_by_sorting(
    source: Value,
    axis: int | None,
    wants_index: bool,
    wants_inverse: bool,
    wants_counts: bool,
    equal_nan: bool,
) -> tuple[Any, ...]:
    by_rows = axis is not None
    if by_rows:
        items = merge_last(source, [at for at in range(source.ndim) if at != axis])
        order = _row_order(items)
    else:
        items = flat(source)
        order = ArgSort(stable=bool(wants_index))(items)
    is_indirect = by_rows or wants_index or wants_inverse
    ordered = Gather()(items, order) if is_indirect else Sort()(items)
    is_start = _run_starts(ordered, equal_nan and not by_rows)
    starts, size = true_positions(is_start), items.shape[0]
    firsts = Gather()(order, starts)
    values = Gather()(ordered, starts) if axis is None else gather_along(source, firsts, axis)
    results = [fresh(values, layout_known=False)]
    if wants_index:
        results.append(fresh(firsts))
    if wants_inverse:
        ranks = build.subtract(Accumulate("add", 0)(build.cast(is_start, INDEX)), 1)
        inverse = Scatter()(Undefined(order.type)(), ranks, order)
        results.append(fresh(inverse if by_rows else build.reshape(inverse, source.shape)))
    if wants_counts:
        bounds = build.concatenate([starts, build.broadcast(build.dim_value(size), (1,))], 0)
        results.append(
            fresh(build.subtract(build.slice_axis(bounds, 0, 1, starts.shape[0]), starts))
        )
    return tuple(results)


def _unique_named(function: Callable[..., Any], /, x: Any) -> Any:
    named = type(function([0]))
    wanted = (name in named._fields for name in ("indices", "inverse_indices", "counts"))
    return named(*_unique(x, *wanted, equal_nan=False))


for _function in (np.unique_all, np.unique_counts, np.unique_inverse):
    implements(_function)(functools.partial(_unique_named, _function))


@implements(np.unique_values)
def _unique_values(x: Any) -> Any:
    return _unique(x, equal_nan=False)


def _found_by_search(wanted: Value, candidates: Value) -> Value:
    table = Sort()(candidates)
    # A search among all but the last gives a position that can be read.
    others = build.slice_axis(table, 0, 0, dims.maximum(table.shape[0] - 1, 0))
    return apply("equal", Gather()(table, insertion_points(others, wanted, "left")), wanted)


def _found_in_range(wanted: Value, candidates: Value) -> Value:
    """For int64. A table of flags is far faster, if the candidates lie close enough together."""
    low, high = (build.reduce(name, candidates) for name in ("minimum", "maximum"))
    span = apply("subtract", high, low)
    budget = 6 * (wanted.type.size + candidates.shape[0])  # As NumPy's limit on the memory.
    is_close = build.all_of(apply("greater_equal", span, 0), apply("less", span, budget))

    def by_table() -> list[Value]:
        unset = build.full((dims.maximum(span.dim, 0) + 2,), False, BOOL)
        marks = build.full(candidates.shape, True, BOOL)
        table = Scatter()(unset, marks, build.subtract(candidates, low))
        is_within = build.all_of(
            apply("less_equal", low, wanted), apply("less_equal", wanted, high)
        )
        return [Gather()(table, build.select(is_within, build.subtract(wanted, low), span.dim + 1))]

    return build.branch(is_close, by_table, lambda: [_found_by_search(wanted, candidates)])[0]


@implements(np.isin)
def _isin(
    element: Any,
    test_elements: Any,
    assume_unique: Any = False,  # This and `kind` choose among ways to the same answer.
    invert: Any = False,
    *,
    kind: Any = None,
) -> Any:
    items, tests = strong(element), strong(test_elements)
    np.isin(np.ones(1, items.dtype), np.ones(1, tests.dtype), kind=kind)
    dtype = as_dtype(np.result_type(items.dtype, tests.dtype))
    is_whole = {items.dtype.kind, tests.dtype.kind} <= set("biu")
    mixes_signs = is_whole and dtype.kind == "f"
    dtype = INDEX if is_whole else dtype
    wanted, candidates = value_of(items, dtype), flat(value_of(tests, dtype))
    (count,), found = candidates.shape, build.full(wanted.shape, False, BOOL)
    if isinstance(count, int) and count <= _MOST_COMPARED:
        for at in range(count):
            candidate = row(candidates, at)
            found = apply("bitwise_or", found, apply("equal", wanted, candidate))
    else:
        find, nothing = _found_in_range if is_whole else _found_by_search, [found]
        has_any = build.at_most(1, count)
        (found,) = build.branch(has_any, lambda: [find(wanted, candidates)], lambda: nothing)
    if mixes_signs:  # A uint64 beyond int64 shares its bits with a negative number.
        found = apply("bitwise_and", found, apply("greater_equal", wanted, 0))
    return fresh(apply("invert", found) if static(invert) else found)


def _members(item: Any, assume_unique: Any) -> Any:
    return fresh(flat(strong(item).value)) if static(assume_unique) else _unique(item)


@implements(np.union1d)
def _union1d(ar1: Any, ar2: Any) -> Any:
    return _unique(np.concatenate([_members(ar1, True), _members(ar2, True)]))


@implements(np.intersect1d)
def _intersect1d(
    ar1: Any, ar2: Any, assume_unique: Any = False, return_indices: Any = False
) -> Any:
    dtypes = [strong(item).dtype for item in (ar1, ar2)]
    are_whole = all(dtype.kind in "iu" for dtype in dtypes)
    if NUMPY >= (2, 6) and are_whole and np.result_type(*dtypes).kind == "f":
        raise Unlowered  # NumPy compares uint64 with signed integers exactly.
    if not static(return_indices):
        both = np.sort(np.concatenate([_members(item, assume_unique) for item in (ar1, ar2)]))
        return both[:-1][both[1:] == both[:-1]]

    def with_origins(item: Any) -> Any:
        members = _members(item, True)
        origins = fresh(counting(members.dims[0]))
        return (members, origins) if static(assume_unique) else _unique(item, return_index=True)

    both, origins = map(np.concatenate, zip(with_origins(ar1), with_origins(ar2), strict=True))
    order = np.argsort(both, stable=True)
    both, origins = both[order], origins[order]
    pairs = np.flatnonzero(both[1:] == both[:-1])
    return both[pairs], origins[pairs], origins[pairs + 1]


@implements(np.setdiff1d)
def _setdiff1d(ar1: Any, ar2: Any, assume_unique: Any = False) -> Any:
    members = _members(ar1, assume_unique)
    return members[_isin(members, ar2, invert=True)]


@implements(np.setxor1d)
def _setxor1d(ar1: Any, ar2: Any, assume_unique: Any = False) -> Any:
    both = np.concatenate([_members(item, assume_unique) for item in (ar1, ar2)])
    values, counts = _unique(both, return_counts=True, equal_nan=False)
    return values[counts == 1]
