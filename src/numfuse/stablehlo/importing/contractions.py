"""Rules for products and convolutions, which become matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from numfuse.ir import dims
from numfuse.ir.graph import Value
from numfuse.ir.types import DType, arithmetic_dtype, kind_of
from numfuse.ops import build
from numfuse.ops.reductions import MatMul
from numfuse.ops.tools import drop_axes
from numfuse.stablehlo.importing.sizes import fit
from numfuse.stablehlo.importing.terms import graph_name
from numfuse.stablehlo.importing.translation import OpContext, rule
from numfuse.stablehlo.importing.windows import Sliding, pairs_of


def _accumulating(site: OpContext, *operands: Value) -> DType:
    """The result's dtype, unless that would round floats before they are multiplied."""
    dtype = arithmetic_dtype(site.dtype)
    floats = [arithmetic_dtype(value.dtype) for value in operands if kind_of(value.dtype) in "fc"]
    return np.result_type(dtype, *floats) if dtype.kind in "fc" else dtype


def _grouped(x: Value, *groups: Sequence[int]) -> Value:
    """`x` with an axis for each group of its own."""
    shape = tuple(dims.product(x.shape[axis] for axis in group) for group in groups)
    return build.reshape(build.transpose(x, [axis for group in groups for axis in group]), shape)


def _contracted(
    left: Value, right: Value, batch: Sequence[Sequence[int]], summed: Sequence[Sequence[int]]
) -> Value:
    """The batch's axes, then the other axes of `left`, then those of `right`."""
    expected = list(right.shape)
    for left_axis, right_axis in zip([*batch[0], *summed[0]], [*batch[1], *summed[1]], strict=True):
        expected[right_axis] = left.shape[left_axis]
    right = fit(right, tuple(expected))
    rows, columns = (
        [axis for axis in range(x.ndim) if axis not in (*batch[side], *summed[side])]
        for side, x in enumerate((left, right))
    )
    product = MatMul()(
        _grouped(left, *([axis] for axis in batch[0]), rows, summed[0]),
        _grouped(right, *([axis] for axis in batch[1]), summed[1], columns),
    )
    sizes = [left.shape[axis] for axis in (*batch[0], *rows)]
    return build.reshape(product, (*sizes, *(right.shape[axis] for axis in columns)))


@rule("dot_general", "dot")
def _dot(site: OpContext, left: Value, right: Value) -> Value:
    batch: Any = [[], []]
    summed: Any = [[left.ndim - 1], [0]]
    if numbers := site.get("dot_dimension_numbers"):
        batch = [numbers[f"{side}_batching_dimensions"] for side in ("lhs", "rhs")]
        summed = [numbers[f"{side}_contracting_dimensions"] for side in ("lhs", "rhs")]
    dtype = _accumulating(site, left, right)
    product = _contracted(build.cast(left, dtype), build.cast(right, dtype), batch, summed)
    return build.cast(product, site.dtype)


def _split(x: Value, axis: int, groups: int) -> Value:
    """`x` with this axis cut into groups, which a new first axis counts."""
    size = dims.floordiv(x.shape[axis], groups)
    x = fit(x, (*x.shape[:axis], groups * size, *x.shape[axis + 1 :]))
    parts = build.reshape(x, (*x.shape[:axis], groups, size, *x.shape[axis + 1 :]))
    return build.move_axis(parts, axis, 0)


def _patches(site: OpContext, x: Value, window: Sequence[Any], padding: Sequence[Any]) -> Value:
    """`(batch, *spatial, features)` as `(batch, *positions, *window, features)`."""
    rank = len(window)
    names = ("window_strides", "lhs_dilation", "rhs_dilation")
    strides, base, gaps = ([1, *(site.get(name) or [1] * rank), 1] for name in names)
    sliding = Sliding([1, *window, 1], strides, base, gaps, [(0, 0), *padding, (0, 0)])
    views = drop_axes(sliding.over(x, build.constant(0, x.dtype)), [rank + 2, 2 * rank + 3])
    return build.move_axis(views, rank + 1, 2 * rank + 1)


@rule("convolution", "dynamic_conv")
def _convolution(site: OpContext, x: Value, kernel: Value, *given: Value) -> Value:
    numbers, dtype, rank = site["dimension_numbers"], _accumulating(site, x, kernel), x.ndim - 2

    def channels_last(which: str) -> list[int]:
        ends = (numbers[f"{which}_{end}_dimension"] for end in ("batch", "feature"))
        return [next(ends), *numbers[f"{which}_spatial_dimensions"], next(ends)]

    features = (numbers[f"kernel_{side}_feature_dimension"] for side in ("input", "output"))
    kernel = build.transpose(kernel, [*numbers["kernel_spatial_dimensions"], *features])
    for axis in np.flatnonzero(site.get("window_reversal", [])).tolist():
        kernel = build.flip(kernel, axis)
    padding = pairs_of(given[0]) if given else site.get("padding") or [(0, 0)] * rank
    x = build.cast(build.transpose(x, channels_last("input")), dtype)
    patches = _patches(site, x, kernel.shape[:rank], padding)
    kernel = build.cast(kernel, dtype)
    by_batch, by_feature = site["batch_group_count"], site["feature_group_count"]
    window = range(rank + 1)
    if (groups := by_batch * by_feature) == 1:
        summed = [[rank + 1 + axis for axis in window], window]
        result = _contracted(patches, kernel, [[], []], summed)
    else:
        patches = _split(patches, 0 if by_batch > 1 else patches.ndim - 1, groups)
        kernel = _split(kernel, rank + 1, groups)
        if kernel.shape[-2] == 1:
            result = _depthwise(patches, kernel)
        else:
            summed = [[first + axis for axis in window] for first in (rank + 2, 1)]
            result = build.move_axis(_contracted(patches, kernel, [[0], [0]], summed), 0, rank + 1)
        result = build.reshape(result, (*result.shape[:-2], groups * result.shape[-1]))
    result = build.transpose(result, np.argsort(channels_last("output")).tolist())
    return build.cast(result, site.dtype)


def _depthwise(patches: Value, kernel: Value) -> Value:
    """A group of one feature leaves a matrix product nothing to reuse, so this multiplies out."""
    rank = kernel.ndim - 3
    patches = build.move_axis(fit(patches, (*patches.shape[:-1], 1)), 0, patches.ndim - 2)
    kernel = build.move_axis(drop_axes(kernel, [rank + 1]), 0, rank)
    shape = (*patches.shape[:-1], kernel.shape[-1])
    factors = (build.broadcast(factor, shape) for factor in (patches, kernel))
    terms = build.apply(graph_name("multiply", kernel), *factors)
    return build.reduce(graph_name("add", kernel), terms, range(rank + 1, 2 * rank + 1))
