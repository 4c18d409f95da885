"""Uniform integers between bounds."""

from __future__ import annotations

from typing import Any

import numpy as np

from numfuse.frontend.trace import current
from numfuse.frontend.values.broadcasting import broadcast_together
from numfuse.frontend.values.convert import is_number, require, traced
from numfuse.frontend.values.lowerings import Unlowered
from numfuse.frontend.values.mixed import Mixed
from numfuse.ir import dims
from numfuse.ir.dims import Shape
from numfuse.ir.graph import Value
from numfuse.ir.types import INDEX, DType
from numfuse.libraries.numpy.operands import folded, static
from numfuse.libraries.numpy.random.parameters import (
    array_of,
    dtype_among,
    result,
    shape_of,
    spread,
)
from numfuse.libraries.numpy.random.streams import LEGACY, NEW, Stream, lowers
from numfuse.ops import build

_WORD = np.dtype(np.uint64)


def up_to(stream: Stream, shape: Shape, top: Value, by_masking: bool) -> Value:
    """Integers from 0 to `top`, which is an int64 that is read as unsigned."""
    if by_masking:
        return stream.many("random_interval", INDEX, shape, top)
    zero = build.constant(0, INDEX)
    return stream.many("random_bounded_uint64", INDEX, shape, zero, top, zero, zero)


def _narrow(stream: Stream, shape: Shape, top: Value, dtype: DType) -> Value:
    """The same for under 32 bits, where the numbers of an array share words."""
    mask = build.subtract(build.apply("left_shift", 1, build.bit_length(top)), 1)
    zero, masks = build.constant(0, INDEX), build.constant(stream.is_legacy, INDEX)
    unsigned = np.dtype(f"u{dtype.itemsize}")
    symbol = f"random_buffered_bounded_{'bool' if dtype.kind == 'b' else unsigned}"
    return build.cast(stream.many(symbol, unsigned, shape, zero, top, mask, masks), INDEX)


class _Bounds:
    """NumPy checks none of them for an empty result."""

    def __init__(self, dtype: DType, is_empty: Value) -> None:
        self._dtype, self._is_empty = dtype, is_empty
        self._wide = _WORD if dtype == _WORD else INDEX
        limits = None if dtype.kind == "b" else np.iinfo(dtype)
        self._least, self._most = (int(limits.min), int(limits.max)) if limits else (0, 1)

    def insist(self, holds: Value, message: str) -> None:
        holds = build.reduce("bitwise_and", holds) if holds.shape else holds
        require(build.any_of(holds, self._is_empty), ValueError, message)

    def read(self, item: Any, name: str, excess: int) -> tuple[Value, Value]:
        """A bound less `excess`, and whether that has not wrapped around."""
        if isinstance(item, Mixed) or (is_number(item) and type(item) is not int):
            if isinstance(item, Mixed) or traced(item).dtype.kind == "f":
                item = current().call(int, item)
        if type(item) is int:
            if not self._least <= item - excess <= self._most:
                raise Unlowered
            return build.constant(item - excess, self._wide), build.constant(True)
        value = array_of(item).value
        if value.dtype.kind not in "biu" or (value.dtype == _WORD and self._dtype != _WORD):
            raise Unlowered
        value = value if value.dtype == _WORD else build.cast(value, INDEX)
        fits = folded("greater_equal", value, self._least + excess)
        message = f"{name} is out of bounds for {self._dtype}"
        if name == "low":
            self.insist(fits, message)
        elif self._dtype.itemsize < 8:
            self.insist(folded("less_equal", value, self._most + excess), message)
        return build.subtract(build.cast(value, self._wide), excess), fits


@lowers("integers", NEW)
def _integers(
    stream: Stream,
    low: Any,
    high: Any = None,
    size: Any = None,
    dtype: Any = np.int64,
    endpoint: Any = False,
) -> Any:
    kind, is_closed = dtype_among(dtype, "biu"), bool(static(endpoint))
    low, high = (0, low) if high is None else (low, high)
    bounds = _Bounds(kind, build.at_most(dims.product(shape_of(size)), 0))
    first, _ = bounds.read(low, "low", 0)
    last, has_last = bounds.read(high, "high", int(not is_closed))
    first, last = broadcast_together([first, last])
    is_ordered = build.apply(
        "bitwise_and", build.apply("less_equal", first, last), _like(has_last, last)
    )
    is_from_zero = folded("equal", first, 0)
    is_from_zero = build.reduce("bitwise_and", is_from_zero) if first.shape else is_from_zero
    faults = ("high < 0", "low > high") if is_closed else ("high <= 0", "low >= high")
    if (known := build.known(is_from_zero)) is None or known:
        others = folded("invert", is_from_zero)
        bounds.insist(build.apply("bitwise_or", is_ordered, others), faults[0])
    bounds.insist(is_ordered, faults[1])
    ends = [build.cast(value, INDEX) for value in (first, build.subtract(last, first))]
    shape, (start, top) = spread(ends, size)
    if kind.itemsize < 4:
        offsets = _narrow(stream, shape, top, kind)
    else:
        offsets = up_to(stream, shape, top, stream.is_legacy)
    return result(build.cast(build.add(start, offsets), kind), size, dtype is int or dtype is bool)


def _like(flags: Value, model: Value) -> Value:
    return broadcast_together([flags, model])[0]


@lowers("randint", LEGACY)
def _randint(stream: Stream, low: Any, high: Any = None, size: Any = None, dtype: Any = int) -> Any:
    return _integers(stream, low, high, size, dtype)


@lowers("tomaxint", LEGACY)
def _tomaxint(stream: Stream, size: Any = None) -> Any:
    return result(stream.many("random_positive_int", INDEX, shape_of(size)), size)
