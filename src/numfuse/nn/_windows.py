"""Convolution and pooling. Both read one strided view that lays out each window's elements.

With channels last, every copy, reduction and gradient over that view works on whole vectors.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from numfuse.nn._arguments import Array, floats, per_channel

Sizes = int | Sequence[int]
Padding = str | int | Sequence[int | tuple[int, int]]


def _setting(number: Any, name: str, least: int) -> int:
    if not isinstance(number, int | np.integer):
        raise TypeError(f"`{name}` must hold integers, not {type(number).__name__}")
    # Python needs a key's value, so the compiler treats the number as a constant.
    (fixed,) = {int(number): None}
    if fixed < least:
        raise ValueError(f"`{name}` must be at least {least}, not {fixed}")
    return fixed


def _each_axis(given: Any, rank: int, name: str) -> tuple[Any, ...]:
    if not isinstance(given, tuple | list):
        return (given,) * rank
    if len(given) != rank:
        raise ValueError(f"`{name}` must be one integer, or {rank} of them, not {len(given)}")
    return tuple(given)


def sizes(given: Sizes, rank: int, name: str) -> tuple[int, ...]:
    """A positive size for each of `rank` axes."""
    return tuple(_setting(size, name, 1) for size in _each_axis(given, rank, name))


def _margins(
    padding: Padding, lengths: Sequence[int], extents: Sequence[int], strides: Sequence[int]
) -> list[tuple[int, ...]]:
    """How much to add before and after each spatial axis."""
    if not isinstance(padding, str):
        return [
            tuple(_setting(side, "padding", 0) for side in _each_axis(entry, 2, "padding"))
            for entry in _each_axis(padding, len(lengths), "padding")
        ]
    if padding.lower() == "valid":
        return [(0, 0)] * len(lengths)
    if padding.lower() != "same":
        raise ValueError(f'`padding` must be "same", "valid" or integers, not {padding!r}')
    totals = [
        max(extent - 1 - (length - 1) % stride, 0)
        for length, extent, stride in zip(lengths, extents, strides, strict=True)
    ]
    return [(total // 2, total - total // 2) for total in totals]


def _windows(
    x: Array, window: Sequence[int], stride: Sizes, padding: Padding, dilation: Sizes, fill: Any
) -> Array:
    """`(..., *spatial, channels)` as `(..., *positions, *window, channels)`."""
    rank = len(window)
    if x.ndim <= rank:
        raise ValueError(
            f"`x` of shape {x.shape} needs {rank} spatial axes and then one of channels"
        )
    first = x.ndim - rank - 1
    strides, gaps = sizes(stride, rank, "stride"), sizes(dilation, rank, "dilation")
    extents = tuple((size - 1) * gap + 1 for size, gap in zip(window, gaps, strict=True))
    margins = _margins(padding, x.shape[first:-1], extents, strides)
    if not isinstance(padding, str) or padding.lower() == "same":
        x = np.pad(x, [(0, 0)] * first + margins + [(0, 0)], constant_values=fill)
    for length, extent in zip(x.shape[first:-1], extents, strict=True):
        if length < extent:
            raise ValueError(
                f"a window of size {extents} does not fit in spatial axes of size "
                f"{x.shape[first:-1]}, padding included. `x` must have its channels last"
            )
    views = sliding_window_view(x, extents, tuple(range(first, first + rank)))
    steps = tuple(slice(None, None, step) for step in (*[1] * first, *strides, *gaps))
    return np.moveaxis(views, first + rank, -1)[steps]


def _within_window(rank: int) -> tuple[int, ...]:
    return tuple(range(-rank - 1, -1))


def conv(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = "valid",
    dilation: Sizes = 1,
    groups: int = 1,
) -> Array:
    """Slides filters over `x`, of shape `(..., *spatial, inputs)`, without flipping them.

    `weight` has shape `(*window, inputs // groups, outputs)`, and the window decides the number
    of spatial axes. `padding` is "valid", "same", or for all axes or each a number of zeros, where
    an axis may have a pair `(before, after)`.
    """
    x, weight, groups = np.asarray(x), np.asarray(weight), _setting(groups, "groups", 1)
    if weight.ndim < 3 or 0 in weight.shape:
        raise ValueError(f"`weight` must have shape (*window, inputs, outputs), not {weight.shape}")
    window, (depth, outputs) = weight.shape[:-2], weight.shape[-2:]
    if outputs % groups:
        raise ValueError(f"{outputs} output channels cannot be divided into {groups} groups")
    if x.ndim <= len(window) or x.shape[-1] != depth * groups:
        raise ValueError(
            f"`weight` of shape {weight.shape} with groups={groups} needs `x` to end in "
            f"{len(window)} spatial axes and then {depth * groups} channels, but it has shape "
            f"{x.shape}"
        )
    patches = _windows(x, window, stride, padding, dilation, 0)
    positions, area = patches.shape[: x.ndim - 1], math.prod(window)
    rows, width = math.prod(positions), outputs // groups
    if groups == 1:
        result = patches.reshape(rows, area * depth) @ weight.reshape(area * depth, outputs)
    elif depth == 1:  # A group of one channel leaves a matrix product nothing to reuse.
        terms = patches[..., None] * weight.reshape(*window, groups, width)
        result = np.sum(terms, tuple(range(len(positions), patches.ndim - 1)), terms.dtype)
    else:
        left = np.moveaxis(patches.reshape(*patches.shape[:-1], groups, depth), -2, 0)
        right = weight.reshape(area * depth, groups, width).transpose(1, 0, 2)
        result = (left.reshape(groups, rows, area * depth) @ right).transpose(1, 0, 2)
    result = result.reshape(*positions, outputs)
    return result if bias is None else result + per_channel(bias, outputs, "bias")


def window_shape(given: Sequence[int], name: str) -> tuple[int, ...]:
    # A lone integer would leave the number of spatial axes open, since batch axes are optional.
    if not isinstance(given, tuple | list) or not given:
        raise TypeError(f"`{name}` must be a tuple with a size for each spatial axis, like (2, 2)")
    return sizes(given, len(given), name)


def max_pool(
    x: ArrayLike,
    window: Sequence[int],
    *,
    stride: Sizes | None = None,
    padding: Padding = "valid",
    dilation: Sizes = 1,
) -> Array:
    """The largest element of each window on `x`, of shape `(..., *spatial, channels)`.

    `stride` defaults to the window's size. Equal largest elements share the gradient equally.
    """
    x, window = np.asarray(x), window_shape(window, "window")
    lowest = np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -np.inf
    fill = False if x.dtype.kind == "b" else lowest
    views = _windows(x, window, window if stride is None else stride, padding, dilation, fill)
    return np.max(views, _within_window(len(window)))


def avg_pool(
    x: ArrayLike,
    window: Sequence[int],
    *,
    stride: Sizes | None = None,
    padding: Padding = "valid",
    count_include_pad: bool = True,
) -> Array:
    """The mean of each window on `x`, of shape `(..., *spatial, channels)`.

    `stride` defaults to the window's size. Padding counts as zeros, or else is left out.
    """
    values, window = floats(x), window_shape(window, "window")
    stride, axes = window if stride is None else stride, _within_window(len(window))
    totals = np.sum(_windows(values, window, stride, padding, 1, 0), axes)
    if count_include_pad:
        return totals / math.prod(window)
    ones = np.ones((*values.shape[axes[0] : -1], 1), values.dtype)
    return totals / np.sum(_windows(ones, window, stride, padding, 1, 0), axes)
