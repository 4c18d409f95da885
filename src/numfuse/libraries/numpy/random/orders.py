"""Shuffles, permutations and choices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from numfuse.frontend.containers.dynamic_lists import ListStorage
from numfuse.frontend.polyfills import draws as polyfills
from numfuse.frontend.trace import current
from numfuse.frontend.values.convert import as_index, asarray, equal, is_number, require, value_of
from numfuse.frontend.values.lowerings import Unlowered
from numfuse.frontend.values.tracers import TracedArray, TracedScalar, fresh, python_int
from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape
from numfuse.ir.graph import Value
from numfuse.ir.types import INDEX, ArrayType
from numfuse.libraries.numpy.operands import FLOAT64, flat, one_axis, static
from numfuse.libraries.numpy.random.integers import up_to
from numfuse.libraries.numpy.random.parameters import (
    array_of,
    forbid,
    insist,
    numbers,
    population_of,
    shape_of,
)
from numfuse.libraries.numpy.random.streams import LEGACY, NEW, Stream, element, lowers, replaced
from numfuse.ops import build
from numfuse.ops.control import FOREVER
from numfuse.ops.sources import Undefined

_HALF = 2**32 - 1


def _masked_partners(stream: Stream, length: Dim, steps: Dim) -> Value:
    """For each step of a shuffle, a position up to its own.

    A quarter of the masked words are rejected, so a branch on that would often be mispredicted.
    Every word is stored instead, and only an accepted one moves on to the next place.
    """

    def attempt(index: Value, partners: Value, done: Value, mask: Value) -> list[Value]:
        zero, top = build.constant(0, INDEX), build.dim_value(length - 1 - done.dim)
        given = (zero, build.constant(_HALF, INDEX), zero, zero)
        half = stream.one("random_bounded_uint64", INDEX, *given, position=index)
        smaller = build.apply("right_shift", mask, 1)
        mask = build.select(build.apply("less_equal", top, smaller), smaller, mask)
        partner = build.apply("bitwise_and", half, mask)
        after = build.add(done, build.cast(build.apply("less_equal", partner, top), INDEX))
        return [build.apply("less", after, steps), replaced(partners, done, partner), after, mask]

    def from_halves() -> list[Value]:
        mask = build.apply("left_shift", 1, build.bit_length(build.dim_value(length - 1)))
        start = [Undefined(ArrayType((steps,), INDEX))(), build.constant(0, INDEX)]
        return [build.repeat_while(FOREVER, [*start, build.subtract(mask, 1)], attempt)[0]]

    def one_by_one() -> list[Value]:
        return [up_to(stream, (steps,), build.subtract(length - 1, build.iota((steps,), 0)), True)]

    is_usual = build.all_of(build.at_most(1, steps), build.at_most(length, _HALF))
    return build.branch(is_usual, from_halves, one_by_one)[0]


def _shuffled(
    stream: Stream, lines: Value, by_masking: bool = True, steps: Dim | None = None
) -> Value:
    """Fisher and Yates's shuffle of each line along the last axis, or its first `steps`."""
    *outer, length = lines.shape
    steps = dims.maximum(length - 1, 0) if steps is None else steps
    if by_masking and not outer:
        partners = _masked_partners(stream, length, steps)
    else:
        tops = build.subtract(length - 1, build.iota((*outer, steps), len(outer)))
        partners = flat(up_to(stream, tops.shape, tops, by_masking))

    def swap(line: Dim, step: Value, items: Value) -> list[Value]:
        partner = element(partners, build.dim_value(line * steps + step.dim))
        here, there = (
            build.dim_value(line * length + at) for at in (length - 1 - step.dim, partner.dim)
        )
        first, second = element(items, here), element(items, there)
        return [replaced(replaced(items, there, first), here, second)]

    def shuffle(line: Dim, items: Value) -> Sequence[Value]:
        return build.repeat(steps, [items], lambda step, items: swap(line, step, items))

    if not outer:
        return shuffle(0, lines)[0]
    count, items = dims.product(outer), flat(lines)
    (items,) = build.repeat(count, [items], lambda line, items: shuffle(line.dim, items))
    return build.reshape(items, lines.shape)


def _order(stream: Stream, count: Dim, steps: Dim | None = None) -> TracedArray:
    return fresh(_shuffled(stream, build.iota((count,), 0), steps=steps))


def _shuffle_array(stream: Stream, x: TracedArray, axis: int) -> None:
    if x.ndim == 1:
        x.write(_shuffled(stream, x.value))
        return
    # NumPy draws nothing for an array that is empty along another axis.
    steps = dims.maximum(dims.minimum(x.dims[axis] - 1, dims.product(x.dims)), 0)
    x.write(value_of(np.take(x, _order(stream, x.dims[axis], steps), axis)))


@lowers("shuffle", NEW)
def _shuffle(stream: Stream, x: Any, axis: Any = 0) -> None:
    if isinstance(x, TracedArray) and x.ndim and x.writeable:
        _shuffle_array(stream, x, one_axis(static(axis), x.ndim))
    elif (type(x) is list or isinstance(x, ListStorage)) and static(axis) == 0:
        count = as_index(current().call(len, x))
        partners = _masked_partners(stream, count, dims.maximum(count - 1, 0))
        current().call(polyfills.swap_each, x, fresh(partners))
    else:
        raise Unlowered


@lowers("shuffle", LEGACY)
def _legacy_shuffle(stream: Stream, x: Any) -> None:
    _shuffle(stream, x)


@lowers("permutation", NEW)
def _permutation(stream: Stream, x: Any, axis: Any = 0) -> Any:
    items = population_of(x)
    if not items.ndim:
        if not is_number(x) or items.dtype.kind not in "iu" or items.dtype == np.uint64:
            raise Unlowered
        return _order(stream, dims.maximum(as_index(x), 0))
    axis = one_axis(static(axis), items.ndim)
    if items.ndim == 1 and isinstance(items, TracedArray):
        return fresh(_shuffled(stream, items.value))
    return items[(*[slice(None)] * axis, _order(stream, items.dims[axis]))]


@lowers("permutation", LEGACY)
def _legacy_permutation(stream: Stream, x: Any) -> Any:
    return _permutation(stream, x)


@lowers("permuted", NEW)
def _permuted(stream: Stream, x: Any, *, axis: Any = None, out: Any = None) -> Any:
    items = array_of(x)
    is_fit = out is None or (isinstance(out, TracedArray) and out.writeable)
    if not (is_fit and items.ndim):
        raise Unlowered
    if out is None:
        out = np.copy(items, "K")
    else:
        same = out.ndim == items.ndim and build.all_of(*map(equal, out.dims, items.dims))
        require(same or build.constant(False), ValueError, "out must have the same shape as x")
        np.copyto(out, items, casting="safe")
    if axis is None:
        lines = out.T if out.flags.f_contiguous and not out.flags.c_contiguous else out
        lines.write(build.reshape(_shuffled(stream, flat(lines.value)), lines.dims))
    else:
        lines = np.moveaxis(out, one_axis(static(axis), out.ndim), -1)
        lines.write(_shuffled(stream, lines.value))
    return out


def _probabilities(stream: Stream, p: Any, population: Dim) -> TracedArray:
    weights, own = fresh(numbers(p)), array_of(p).dtype
    if weights.ndim != 1:
        raise Unlowered
    is_coarse = isinstance(p, TracedArray) and own.kind == "f"
    tolerance = float(np.sqrt(np.finfo(own if is_coarse else FLOAT64).eps))
    names, subject = (
        ("'a' and 'p'", "probabilities") if stream.is_legacy else ("a and p", "Probabilities")
    )
    notes = "" if stream.is_legacy else ". See Notes section of docstring for more information."
    insist(equal(weights.dims[0], population), f"{names} must have same size")
    total = np.sum(weights)
    forbid(np.isnan(total), f"{subject} contain NaN")
    forbid(weights < 0, f"{subject} are not non-negative")
    forbid(abs(total - 1) > tolerance, f"{subject} do not sum to 1{notes}")
    return weights


def _distinct(stream: Stream, population: Dim, count: Dim, shuffles: bool) -> Value:
    """A large share is the end of a shuffle that stops early. Less is picked by Floyd's method."""

    def by_shuffling() -> list[Value]:
        steps = dims.maximum(dims.minimum(count, population - 1), 0)
        order = _shuffled(stream, build.iota((population,), 0), False, steps)
        return [build.slice_axis(order, 0, population - count, count)]

    def by_floyd() -> list[Value]:
        tops = build.add(population - count, build.iota((count,), 0))
        picks = _without_repeats(up_to(stream, (count,), tops, False), population - count)
        return [_shuffled(stream, picks, False) if shuffles else picks]

    few = dims.floordiv(population, 50 if shuffles else 20)
    is_small = build.any_of(build.at_most(population, 10_000), build.at_most(count, few))
    return build.branch(is_small, by_floyd, by_shuffling)[0]


def _without_repeats(picks: Value, first_top: Dim) -> Value:
    """A pick that is taken already gives way to its own upper bound, which cannot be."""
    slots = 2 * picks.shape[0] + 1

    def find(table: Value, item: Value) -> Value:
        """Its slot in an open hash table, or the empty one where it would go."""

        def probe(_: Value, slot: Value) -> list[Value]:
            held = element(table, slot)
            is_other = build.all_of(
                build.apply("not_equal", held, item), build.apply("not_equal", held, -1)
            )
            following = build.select(equal(slot.dim + 1, slots), 0, build.add(slot, 1))
            return [is_other, build.select(is_other, following, slot)]

        return build.repeat_while(slots, [build.apply("remainder", item, slots)], probe)[0]

    def step(index: Value, kept: Value, table: Value) -> list[Value]:
        pick = element(kept, index)
        is_taken = build.apply("equal", element(table, find(table, pick)), pick)
        pick = build.select(is_taken, build.add(index, first_top), pick)
        return [replaced(kept, index, pick), replaced(table, find(table, pick), pick)]

    return build.repeat(picks.shape[0], [picks, build.full((slots,), -1, INDEX)], step)[0]


def _picks(
    stream: Stream, population: Dim, shape: Shape, replace: bool, weights: Any, shuffles: bool
) -> Value:
    count = dims.product(shape)
    if replace and weights is None:
        return up_to(stream, shape, build.dim_value(population - 1), stream.is_legacy)
    if replace:
        totals = np.cumsum(weights)
        shares = fresh(stream.many("random_standard_uniform", FLOAT64, shape))
        if not shape:  # One pass, where a search would first have to divide them all.
            return build.cast(np.sum(totals / totals[-1] <= shares).value, INDEX)
        return value_of(np.searchsorted(totals / totals[-1], shares, "right"))
    flag = "'replace=False'" if stream.is_legacy else "replace is False"
    message = f"Cannot take a larger sample than population when {flag}"
    insist(build.at_most(count, population), message)
    if weights is not None:
        forbid(
            np.count_nonzero(weights > 0) < python_int(count),
            "Fewer non-zero entries in p than size",
        )
        given = (stream.receiver, weights, python_int(count))
        picks = current().call(polyfills.weighted_without_replacement, *given).value
    elif stream.is_legacy:
        picks = build.slice_axis(_order(stream, population).value, 0, 0, count)
    else:
        picks = _distinct(stream, population, count, shuffles)
    return build.reshape(picks, shape)


@lowers("choice", NEW)
def _choice(
    stream: Stream,
    a: Any,
    size: Any = None,
    replace: Any = True,
    p: Any = None,
    axis: Any = 0,
    shuffle: Any = True,
) -> Any:
    items = population_of(a)
    shape, replace, shuffle = shape_of(size), bool(static(replace)), bool(static(shuffle))
    if items.ndim:
        is_boxed = size is not None and not shape and not isinstance(items, TracedArray)
        if is_boxed or (stream.is_legacy and items.ndim > 1):
            raise Unlowered
        population = items.dims[axis := one_axis(static(axis), items.ndim)]
        fault = "'a' cannot be empty" if stream.is_legacy else "a cannot be empty"
    elif items.dtype.kind in "iu":
        population = as_index(a)
        fault = "a must be greater than 0" if stream.is_legacy else "a must be a positive integer"
    else:
        raise Unlowered
    is_fine = build.any_of(build.at_most(1, population), build.at_most(dims.product(shape), 0))
    insist(is_fine, f"{fault} unless no samples are taken")
    weights = None if p is None else _probabilities(stream, p, population)
    picks = _picks(stream, population, shape, replace, weights, shuffle)
    chosen = TracedScalar(picks, True) if size is None else fresh(picks)
    if not items.ndim:
        return chosen
    if not isinstance(items, TracedArray):
        return items[chosen]
    taken = np.take(items, chosen, axis)
    return taken if size is None else asarray(taken)


@lowers("choice", LEGACY)
def _legacy_choice(
    stream: Stream, a: Any, size: Any = None, replace: Any = True, p: Any = None
) -> Any:
    return _choice(stream, a, size, replace, p)
