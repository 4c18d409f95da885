"""Fetchers find a parameter's array among a call's flattened inputs.

Any such function is one. The common ones are data, so that native code can follow them too.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from numfuse.ir.types import INDEX, Array, DType, box

Fetch = Callable[[Sequence[Any]], Array]


@dataclass(frozen=True)
class Stored:
    """An array with its axes in the order of its memory."""

    position: int
    order: tuple[int, ...] | None  # None if they already are.

    def __call__(self, items: Sequence[Any]) -> Array:
        array: Array = items[self.position]
        return array if self.order is None else array.transpose(self.order)


@dataclass(frozen=True)
class _Converted:
    position: int
    dtype: DType

    def __call__(self, items: Sequence[Any]) -> Array:
        return np.array(items[self.position], self.dtype)


class Scalar(_Converted):
    """A number, as an array with no axes."""


class PackedList(_Converted):
    """A long list of numbers, as an array."""


@dataclass(frozen=True)
class Size:
    position: int
    axis: int

    def __call__(self, items: Sequence[Any]) -> Array:
        return np.array(items[self.position].shape[self.axis], INDEX)


@dataclass(frozen=True)
class Stride:
    """In bytes."""

    position: int
    axis: int

    def __call__(self, items: Sequence[Any]) -> Array:
        return np.array(items[self.position].strides[self.axis], INDEX)


@dataclass(frozen=True)
class Copied:
    """An array that compiled code cannot use as it lies, as a dense copy."""

    stored: Fetch
    dtype: DType

    def __call__(self, items: Sequence[Any]) -> Array:
        return np.array(self.stored(items), self.dtype, order="C")


@dataclass(frozen=True)
class Length:
    """Of a text, or of a list that is only appended to."""

    position: int

    def __call__(self, items: Sequence[Any]) -> Array:
        return np.array(len(items[self.position]), INDEX)


# A text never changes, so calls that each read a little of a long one share its conversion.
code_points = functools.lru_cache(8)(np.array)


@dataclass(frozen=True)
class Codes:
    """The code points of a string, or the bytes of `bytes`."""

    position: int

    def __call__(self, items: Sequence[Any]) -> Array:
        if type(text := items[self.position]) is bytes:
            return np.frombuffer(text, np.uint8)
        codes: Array = code_points(text).reshape(1).view(np.uint32)
        return codes[: len(text)]


@dataclass(frozen=True)
class Boxed:
    """Any object, for host calls to use."""

    position: int

    def __call__(self, items: Sequence[Any]) -> Array:
        return box(items[self.position])
