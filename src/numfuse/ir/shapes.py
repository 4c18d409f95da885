"""Arithmetic on shapes and C-order positions, with sizes that may be symbolic."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape

LONGEST_UNROLLED = 4  # A loop or a reduction of at most this length is written out.


def at_most(size: Dim, limit: Dim) -> bool:
    """Whether this is provable."""
    return dims.nonnegative(limit - size)


def ceiling(size: Dim, divisor: Dim) -> Dim:
    return dims.floordiv(size + divisor - 1, divisor)


def static_size(shape: Shape) -> int | None:
    """The number of elements, if every length is known."""
    lengths = [length for length in shape if isinstance(length, int)]
    return math.prod(lengths) if len(lengths) == len(shape) else None


def offset_of(shape: Shape, index: Sequence[Dim]) -> Dim:
    """The C-order position of an element."""
    offset: Dim = 0
    for size, entry in zip(shape, index, strict=True):
        offset = offset * size + entry
    return offset


def domain(shape: Shape) -> tuple[Shape, Shape]:
    """The sizes of a nest that covers `shape`, and its index. Axes of size 1 are left out."""
    axes = itertools.count()
    index = tuple(0 if size == 1 else dims.axis(next(axes)) for size in shape)
    return tuple(size for size in shape if size != 1), index


def unravel(offset: Dim, shape: Shape) -> Shape:
    """The coordinates of a C-order position. The divisions cancel when they are recombined."""
    index: list[Dim] = []
    outer: Dim = 0
    for axis, size in enumerate(shape):
        if size == 1:
            index.append(0)
            continue
        inner = dims.product(shape[axis + 1 :])
        quotient = offset if inner == 1 else dims.floordiv(offset, inner)
        index.append(quotient - outer * size)
        outer = quotient
    return tuple(index)
