"""Other ways to write the standard operations that IREE gets wrong or rejects."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numfuse.backends.iree.copies import barrier, writable, written
from numfuse.backends.iree.triangles import KERNELS
from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.types import ArrayType
from numfuse.ops.elementwise import Elementwise
from numfuse.stablehlo.exporting import arrays
from numfuse.stablehlo.exporting.builder import (
    Operand,
    Tensor,
    aligned,
    apply,
    broadcast,
    clip,
    joined,
    where,
)
from numfuse.stablehlo.exporting.lowering import Consumer
from numfuse.stablehlo.exporting.rounding import matmul_in_blocks, uncontracted

# In float32 these are approximations that fail for large, negative or infinite arguments.
_ROUGH = ("sine", "cosine", "tan", "atan2")
# IREE lacks these, or expands them into formulas that lose digits.
_LACKING = {"power": "fd", "cbrt": "fd", "exponential_minus_one": "d", "log_plus_one": "d"}
_LONGEST_SUM, _BLOCK = 2048, 256


def _apply(standard: Callable[..., Tensor], name: str, *operands: Operand) -> Tensor:
    tensors = aligned(*operands)
    dtype = tensors[0].dtype
    if dtype == np.float32 and name in _ROUGH:
        return apply(name, *(x.convert(np.float64) for x in tensors)).convert(dtype)
    return standard(name, *tensors)


def _simple(
    standard: Callable[..., Tensor],
    name: str,
    operands: Sequence[Tensor],
    result: ArrayType,
    suffix: str = "",
) -> Tensor:
    if name == "pad":  # It fails for complex numbers. The exporter pads only at the end.
        x, filler = operands
        return arrays.overwrite(broadcast(filler, result.shape), x, [0] * x.ndim)
    if name == "reverse" and result.dtype.kind == "u":
        signed = operands[0].bitcast(f"i{result.dtype.itemsize}")
        return standard(name, [signed], signed.type, suffix).bitcast(result.dtype)
    return standard(name, operands, result, suffix)


def _constant(standard: Callable[..., Tensor], value: Any, dtype: Any = None) -> Tensor:
    """IREE cannot fill an array with a complex number that it knows."""
    array = np.asarray(value, dtype)
    if array.dtype.kind != "c":
        return standard(array)
    return joined(*barrier(standard(array.real), standard(array.imag)))


def _gather(
    standard: Callable[..., Tensor], x: Tensor, indexes: Sequence[Tensor], first: int = 0
) -> Tensor:
    """IREE does not always clip indexes, and fails to fuse a strided slice into a gather."""
    sizes, (x,) = x.shape[first:], barrier(x)
    return standard(x, [clip(at, 0, n - 1) for at, n in zip(indexes, sizes, strict=False)], first)


def _scatter(
    standard: Callable[..., Tensor],
    x: Tensor,
    indexes: Sequence[Tensor],
    new: Tensor,
    combine: arrays.Combine | None,
) -> Tensor:
    """IREE writes wherever an index points, so one that is out of range goes to a spare row."""
    if 0 in x.shape or 0 in new.shape:
        return x
    sizes, item = x.shape[: len(indexes)], x.shape[len(indexes) :]
    rows, count = dims.product(sizes), indexes[0].type.size
    inside = ((at >= 0) & (at < size) for at, size in zip(indexes, sizes, strict=True))
    flat = indexes[0]
    for at, size in zip(indexes[1:], sizes[1:], strict=True):
        flat = flat * size + at
    flat = arrays.reshape(where(functools.reduce(Tensor.__and__, inside), flat, rows), [count])
    roomy = arrays.resize(arrays.reshape(x, [rows, *item]), [rows + 1, *item])
    changed = standard(roomy, [flat], arrays.reshape(new, [count, *item]), combine)
    return arrays.reshape(arrays.resize(changed, [rows, *item]), x.shape)


def _reduce(
    standard: Callable[..., Tensor],
    x: Tensor,
    axes: Sequence[int],
    combine: arrays.Combine,
    identity: Any,
) -> Tensor:
    """IREE adds in a row, so its error grows with the length. Blocks keep it near NumPy's."""
    count = dims.product(x.shape[axis] for axis in axes)
    is_long_sum = isinstance(count, int) and count > _LONGEST_SUM and identity == 0
    if x.kind not in "fc" or not is_long_sum or 0 in x.shape:
        return standard(x, axes, combine, identity)
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    outer, blocks = [x.shape[axis] for axis in kept], dims.floordiv(count + _BLOCK - 1, _BLOCK)
    rows = arrays.reshape(arrays.transpose(x, [*kept, *axes]), [*outer, count])
    rows = arrays.reshape(arrays.resize(rows, [*outer, blocks * _BLOCK]), [*outer, blocks, _BLOCK])
    # The barrier keeps IREE from merging the two reductions again.
    (totals,) = barrier(standard(rows, [len(kept) + 1], combine, identity))
    return arrays.reduce(totals, [len(kept)], combine, identity)


def _matmul(standard: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    """A product's terms are added in a row too."""
    depth = a.shape[-1]
    if a.kind not in "fc" or not isinstance(depth, int) or depth <= _LONGEST_SUM:
        return standard(a, b)
    return matmul_in_blocks(lambda a, b: barrier(standard(a, b))[0], a, b)


def _overwrite(
    standard: Callable[..., Tensor], x: Tensor, new: Tensor, starts: Sequence[Dim | Tensor]
) -> Tensor:
    return new if new.shape == x.shape else written(standard(writable(x), new, starts))


def _operation(
    standard: Callable[..., list[Tensor]],
    name: str,
    operands: Sequence[Tensor],
    *rest: Any,
    **options: Any,
) -> list[Tensor]:
    """IREE sorts in place. It scatters so too, but into the padded copy that `_scatter` makes."""
    operands = list(map(writable, operands)) if name == "sort" else operands
    return standard(name, operands, *rest, **options)


def target(fast_math: bool) -> Consumer:
    wrappers: Any = (
        *(_apply, _simple, _constant, _gather, _scatter),
        *(_reduce, _matmul, _overwrite, _operation),
    )
    overrides = {wrapper.__name__.lstrip("_"): wrapper for wrapper in wrappers}
    rules: Any = {} if fast_math else {Elementwise: uncontracted}
    return Consumer("IREE", rules, _LACKING, KERNELS, overrides, fast_math=fast_math)
