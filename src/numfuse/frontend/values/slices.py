"""Python's rules for negative indices and slices, on sizes that may be symbolic."""

from __future__ import annotations

from typing import Any

from numfuse.frontend.values.convert import as_index, require
from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ops import build

_BEYOND_ANY_SIZE = 2**62


def from_start(index: Dim, size: Dim) -> Dim:
    if dims.nonnegative(index):
        return index
    if dims.nonnegative(-1 - index):
        return index + size
    return build.select(build.apply("less", index, 0), index + size, index).dim


def _bound(item: Any, size: Dim, low: Dim, high: Dim, is_lower: bool) -> Dim:
    """One end of a slice. Where its sign is known, it is clamped only on its own side.

    That spells the lengths of `x[1:]` and `x[:-1]` alike for a run-time size. The other clamp
    would only move an empty slice.
    """
    index = as_index(item)
    if isinstance(index, int):
        index = min(max(index, -_BEYOND_ANY_SIZE), _BEYOND_ANY_SIZE)
    end = from_start(index, size)
    if dims.nonnegative(index) or dims.nonnegative(-1 - index):
        return dims.maximum(end, low) if is_lower else dims.minimum(end, high)
    return dims.minimum(dims.maximum(end, low), high)


def _span(key: slice, size: Dim, is_rising: bool) -> tuple[Dim, Dim]:
    """Where a slice starts, and the distance that it covers."""
    low, high = (0, size) if is_rising else (-1, size - 1)
    first, last = (key.start, key.stop) if is_rising else (key.stop, key.start)
    lower = low if first is None else _bound(first, size, low, high, True)
    upper = high if last is None else _bound(last, size, low, high, False)
    return lower if is_rising else upper, dims.maximum(upper - lower, 0)


def sliced(key: slice, size: Dim) -> tuple[Dim, Dim, Dim]:
    """The start, step and length of a slice."""
    step = 1 if key.step is None else as_index(key.step)
    is_moving = build.any_of(build.at_most(1, step), build.at_most(step, -1))
    require(is_moving, ValueError, "slice step cannot be zero")
    step = dims.minimum(dims.maximum(step, -_BEYOND_ANY_SIZE), _BEYOND_ANY_SIZE)
    if dims.nonnegative(step) or dims.nonnegative(-step):
        start, distance = _span(key, size, dims.nonnegative(step))
    else:
        ways = zip(_span(key, size, True), _span(key, size, False), strict=True)
        start, distance = (build.select(build.at_most(1, step), a, b).dim for a, b in ways)
    stride = dims.maximum(dims.maximum(step, -step), 1)
    length = dims.maximum((distance + stride - 1) // stride, 0)
    if length != size and dims.is_large(length):
        opaque = build.apply("minimum", length, size)  # Too large to be seen through.
        opaque.low, opaque.high = 0, size
        length = opaque.dim
    return start, step, length
