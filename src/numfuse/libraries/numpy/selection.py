"""Indexing by arrays of integers and by masks."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from numfuse.frontend.values.broadcasting import broadcast_into, broadcast_shape, stretch
from numfuse.frontend.values.convert import equal, require, traced
from numfuse.frontend.values.lowerings import implements, method
from numfuse.frontend.values.specialisation import constant
from numfuse.frontend.values.storage import Windowed, retype
from numfuse.frontend.values.tracers import TracedArray, TracedScalar, fresh
from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape
from numfuse.ir.graph import Node, Value
from numfuse.ir.shapes import at_most
from numfuse.ir.types import BOOL, INDEX
from numfuse.libraries.numpy.operands import flat, folded
from numfuse.ops import build
from numfuse.ops.elementwise import Elementwise
from numfuse.ops.indexing import Gather, Nonzero, Scatter
from numfuse.ops.views import Window


def true_positions(mask: Value) -> Value:
    """As `np.flatnonzero`."""
    mask = flat(whole := build.cast(mask, BOOL))
    if (known := constant(mask)) is not None:
        return build.constant(np.flatnonzero(known), INDEX)
    count = build.reduce("add", build.cast(whole if whole.ndim else mask, INDEX))
    count.low, count.high = 0, mask.shape[0]
    return Nonzero(count.dim)(mask)


def coordinates(positions: Value, shape: Shape) -> list[Value]:
    """As `np.unravel_index`, for positions that are in range."""
    found = []
    for size in shape[:0:-1]:
        outer = build.apply("floor_divide", positions, size)
        found.append(build.subtract(positions, build.multiply(outer, size)))
        positions = outer
    return [positions, *reversed(found)]


def _unshifted(index: Value, size: Dim) -> tuple[Value, int]:
    """An array and a small number whose sum this is, so that `i` and `i + 1` share their range."""
    # A sum that wraps around is then out of bounds, as the true sum is.
    is_wide = index.dtype == INDEX or (index.dtype == np.int32 and at_most(size, 2**30))
    match index.producer:
        case Node(Elementwise("add" | "subtract" as name), [source, other]) if is_wide:
            number = build.known(other)
            if number is not None and not number.ndim and abs(int(number)) < 2**30:
                return build.cast(source, INDEX), int(number) if name == "add" else -int(number)
    return build.cast(index, INDEX), 0


def checked_indexes(index: Value, size: Dim, axis: int = 0, unless: Value | None = None) -> Value:
    """An array of indexes, checked, with the negative ones counted from the start."""
    known, given = build.known(index), index
    index = build.cast(index, INDEX)
    low: Dim
    high: Dim
    shift = 0
    if known is None or 0 in index.shape:
        source, shift = _unshifted(given, size)
        low, high = (build.reduce(name, source).dim for name in ("minimum", "maximum"))
    else:
        low, high = int(known.astype(INDEX).min()), int(known.astype(INDEX).max())
    above = build.at_most(-size - shift, low)
    inside = build.all_of(above, build.at_most(high, size - 1 - shift))
    is_above = build.known(above)
    culprit = build.select(above, high, low) if is_above is None else high if is_above else low
    culprit = build.add(culprit, shift) if shift else culprit
    message = f"index {{}} is out of bounds for axis {axis} with size {{}}"
    require(build.any_of(inside, *filter(None, [unless])), IndexError, message, culprit, size)
    if dims.nonnegative(low + shift):
        return index
    return build.select(build.apply("less", index, 0), build.add(index, size), index)


def _fitted_mask(mask: Value, sizes: Shape, axis: int) -> Value:
    message = f"boolean index did not match indexed array from axis {axis} on"
    if not mask.ndim:
        return build.broadcast(mask, (1,))
    # NumPy does not compare an axis of the mask that is empty. Such a mask selects nothing.
    sizes = sizes[: mask.ndim]
    pairs = list(zip(mask.shape, sizes, strict=True))
    fits = (build.any_of(equal(own, size), equal(own, 0)) for own, size in pairs)
    require(build.all_of(*fits), IndexError, message)
    if mask.shape == sizes or 0 in mask.shape:
        return mask
    nothing = build.full(sizes, False, BOOL)
    is_same = build.all_of(*(equal(own, size) for own, size in pairs))
    return build.branch(is_same, lambda: [retype(mask, sizes)], lambda: [nothing])[0]


class Selection:
    """Index arrays on the leading axes of `view`. Their own axes go at `place` in the result.

    `axes` says which axis of the user's array each stands at, for errors.
    """

    def __init__(
        self, view: TracedArray, arrays: Sequence[Value], axes: Sequence[int], place: int
    ) -> None:
        self.view, self.place = view, place
        self._arrays: list[tuple[Value, int, int]] = []
        self._mask_shape: Shape = ()  # As the user gave it.
        self.leading = 0
        for array, axis in zip(arrays, axes, strict=True):
            if array.dtype == BOOL:
                self._mask_shape = array.shape
                array = _fitted_mask(array, view.dims[self.leading :], axis)
            self._arrays.append((array, axis, self.leading))
            self.leading += array.ndim if array.dtype == BOOL else 1
        self.rest = view.dims[self.leading :]
        only = self._arrays[0][0]
        is_mask = len(arrays) == 1 and only.dtype == BOOL and 0 not in only.shape
        self.mask = only if is_mask else None

    @functools.cached_property
    def indexes(self) -> list[Value]:
        """One for each leading axis, all of one shape. A lone mask has one for all its axes."""
        if self.mask:
            return [true_positions(self.mask)]
        found = [
            coordinates(true_positions(array), array.shape) if array.dtype == BOOL else [array]
            for array, _, _ in self._arrays
        ]
        shapes = [index.shape for group in found for index in group]
        shape = broadcast_shape(shapes, IndexError, "indexing arrays")
        is_empty = equal(dims.product(shape), 0) if len(set(shapes)) > 1 else None
        for group, (array, axis, own) in zip(found, self._arrays, strict=True):
            if array.dtype != BOOL:
                group[0] = checked_indexes(array, self.view.dims[own], axis, is_empty)
        return [stretch(index, shape) for group in found for index in group]

    @property
    def _order(self) -> list[int]:
        """For each axis of the result, which it is of `(*index axes, *other axes)`."""
        count = 1 if self.mask else self.indexes[0].ndim
        others = list(range(count, count + len(self.rest)))
        return [*others[: self.place], *range(count), *others[self.place :]]

    def rows(self) -> Value:
        value = self.view.value
        return build.reshape(value, (self.mask.type.size, *self.rest)) if self.mask else value

    def read(self, is_in_order: bool = False) -> TracedArray:
        """`is_in_order` says that all the index arrays lie in C order."""
        order, view = self._order, self.view
        gathered = build.transpose(Gather()(self.rows(), *self.indexes), order)
        # NumPy lays the index axes outermost, but follows the operands' strides within each group.
        inner = [axis for axis in view.order if axis >= self.leading and view.dims[axis] != 1]
        is_plain = inner == sorted(inner) and (view.cell.layout_known or len(inner) < 2)
        is_known = is_plain and (is_in_order or self.indexes[0].ndim == 1)
        return fresh(gathered, list(map(order.index, range(len(order)))), layout_known=is_known)

    def spread(self, value: Value) -> Value:
        """`value` broadcast to the result's shape, with the index axes moved first."""
        order, shape = self._order, (*self.indexes[0].shape, *self.rest)
        value = broadcast_into(value, tuple(shape[axis] for axis in order))
        return build.transpose(value, list(map(order.index, range(len(order)))))

    def write(self, value: Value) -> None:
        view, mask = self.view, self.mask
        if len(self._arrays) == 1 and len(self._mask_shape) == view.ndim and value.ndim > 1:
            # Only a mask with the array's own shape takes NumPy's route that is this strict.
            is_same = build.all_of(*map(equal, self._mask_shape, view.dims))
            message = "NumPy boolean array indexing assignment requires a 0 or 1-dimensional input"
            require(folded("invert", is_same), TypeError, message)
        if mask and value.ndim <= len(self.rest) - self.place:
            chosen = build.broadcast(mask, view.dims, range(mask.ndim))
            row = build.broadcast(broadcast_into(value, self.rest), view.dims)
            view.write(build.select(chosen, row, view.value))
        else:
            self.scatter(self.spread(self._without_extra_axes(value)))

    def _without_extra_axes(self, value: Value) -> Value:
        """NumPy drops a value's extra axes by a reshape, so an empty value may have any."""
        extra = value.ndim - len(self._order)
        if extra <= 0 or value.shape[:extra] == (1,) * extra:
            return value
        kept = value.type.with_shape(value.shape[extra:])
        message = "shape mismatch: the value has more axes than the indexing result"
        require(equal(value.type.size, kept.size), ValueError, message)
        return build.reshape(value, kept.shape)

    def scatter(self, update: Value, combine: str = "set") -> None:
        """Write `update`, whose index axes come first, or combine it as `ufunc.at` does."""
        view = self.view
        match view.steps:
            case [Windowed(window)] if not self.mask and window.index:
                # Writing to the memory itself copies none of the elements that stay as they are.
                indexes = _through(window, self.indexes, view.cell.value.shape)
                view.cell.write((), Scatter(combine)(view.cell.read(), update, *indexes))
            case _:
                changed = Scatter(combine)(self.rows(), update, *self.indexes)
                view.write(build.reshape(changed, view.dims))


def _through(window: Window, indexes: Sequence[Value], base: Shape) -> list[Value]:
    """Indexes into the base of a window, for the elements that `indexes` select of the window."""
    sizes, entries = list(window.shape), list(window.index)
    while len(entries) > 1 and len(sizes) > len(indexes):  # Whole last axes need no index.
        (last,) = dims.symbols(dims.axis(len(sizes) - 1))
        is_elsewhere = any(last in dims.symbols(entry) for entry in entries[:-1])
        if entries[-1] != dims.of(last) or sizes[-1] != base[len(entries) - 1] or is_elsewhere:
            break
        del sizes[-1], entries[-1]
    count = indexes[0].ndim
    shape = (*indexes[0].shape, *sizes[len(indexes) :])
    along = [build.broadcast(index, shape, range(count)) for index in indexes]
    along += [build.iota(shape, axis) for axis in range(count, len(shape))]
    found = []
    for axis, start in enumerate(window.start[: len(entries)]):
        terms = [build.broadcast(build.dim_value(start), shape)] if start != 0 else []
        for at, index in enumerate(along):
            if step := window.steps(at)[axis]:
                terms.append(index if step == 1 else build.multiply(index, step))
        found.append(functools.reduce(build.add, terms or [build.full(shape, 0, INDEX)]))
    return found


@implements(np.nonzero)
@method("nonzero")
def nonzero(a: Any) -> tuple[TracedArray, ...]:
    found = traced(a)
    if isinstance(found, TracedScalar) or not found.ndim:
        raise ValueError("Calling nonzero on 0d arrays is not allowed")
    return tuple(map(fresh, coordinates(true_positions(found.value), found.dims)))


@implements(np.flatnonzero)
def flatnonzero(a: Any) -> TracedArray:
    return fresh(true_positions(traced(a).value))
