"""What the lowerings that rearrange elements share: reading along one axis, and layouts."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from numfuse.frontend.values.convert import as_index
from numfuse.frontend.values.specialisation import prefer_static
from numfuse.frontend.values.tracers import TracedArray, fresh
from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Value
from numfuse.libraries.numpy.operands import flat, one_axis, strong
from numfuse.ops import build
from numfuse.ops.indexing import Gather


def as_size(item: Any) -> Dim:
    """An integer that decides a shape, and so is best known while capturing."""
    return prefer_static(as_index(item))


def listed_axes(axis: Any, ndim: int, may_repeat: bool = False) -> tuple[int, ...]:
    """The axes that an int or a sequence names, in their own order."""
    named = tuple(map(operator.index, axis if np.iterable(axis) else [axis]))
    return normalize_axis_tuple(named, ndim, allow_duplicate=may_repeat)


def contents_along(a: Any, axis: Any) -> tuple[Value, int]:
    """The contents and the axis, for a function that flattens when `axis` is None."""
    value = strong(a).value
    if axis is None or not value.ndim:
        value = flat(value)
    return value, one_axis(0 if axis is None else axis, value.ndim)


def counting(size: Dim) -> Value:
    return build.iota((size,), 0)


def gather_along(value: Value, positions: Value, axis: int) -> Value:
    """As `np.take`, for positions that are known to be inside."""
    shape = value.shape[:axis] + positions.shape
    outer = [build.iota(shape, at) for at in range(axis)]
    return Gather()(value, *outer, build.broadcast(positions, shape))


def wrapped_size(size: Dim) -> Dim:
    """A divisor for positions along an axis, which may be empty."""
    return dims.maximum(size, 1)


def like_fortran(value: Value, source: TracedArray) -> TracedArray:
    """A new array in C order, unless `source` is dense in Fortran order alone."""
    axes = range(source.ndim)
    is_fortran = source.is_dense(axes[::-1]) and not source.is_dense(axes)
    order = axes[::-1] if is_fortran and value.ndim == source.ndim else None
    return fresh(value, order, layout_known=source.cell.layout_known)
