"""Products of matrices and vectors."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from numfuse.frontend.values.broadcasting import broadcast_shape, stretch
from numfuse.frontend.values.convert import (
    as_dtype,
    asarray,
    equal,
    require,
    shape_template,
    traced,
)
from numfuse.frontend.values.lowerings import implements, method
from numfuse.frontend.values.storage import retype
from numfuse.frontend.values.tracers import TracedArray, TracedScalar, fresh
from numfuse.ir import dims
from numfuse.ir.graph import Value
from numfuse.ir.types import DType, arithmetic_dtype
from numfuse.libraries.numpy.operands import deliver, flat, output_array, strong
from numfuse.libraries.numpy.shapes import expand_dims, moveaxis, ravel
from numfuse.libraries.numpy.ufuncs import apply_ufunc, fitted, loop_dtypes
from numfuse.ops import build
from numfuse.ops.reductions import MatMul

_SMALLEST_SPLIT = 8  # With fewer rows, columns or terms, copying the parts out does not pay.


def _multiplied(left: Value, right: Value) -> Value:
    """A large complex product is four real ones, for which back ends have tuned routines."""
    sizes = (*left.shape[-2:], right.shape[-1])
    if left.dtype.kind != "c" or any(dims.nonnegative(_SMALLEST_SPLIT - 1 - n) for n in sizes):
        return MatMul()(left, right)
    a, b, c, d = (build.apply(part, side) for side in (left, right) for part in ("real", "imag"))
    real = build.subtract(MatMul()(a, c), MatMul()(b, d))
    return build.apply("complex", real, build.add(MatMul()(a, d), MatMul()(b, c)))


def product(left: Value, right: Value, dtype: DType) -> Value:
    """`left @ right` in `dtype`, where each has at least one axis."""
    shapes = f"{shape_template(left.shape)} and {shape_template(right.shape)}"
    inner = (left.shape[-1], right.shape[-min(right.ndim, 2)])
    message = f"shapes {shapes} are not aligned for a matrix product"
    require(equal(*inner), ValueError, message, *left.shape, *right.shape)
    size = inner[0] if isinstance(inner[0], int) else inner[1]
    rows, columns = left.shape[-2:-1], right.shape[-1:] if right.ndim > 1 else ()
    batch = broadcast_shape([left.shape[:-2], right.shape[:-2]])
    wide = arithmetic_dtype(dtype)

    def matrices(value: Value, own: dims.Shape, core: dims.Shape) -> Value:
        value = retype(build.cast(build.cast(value, dtype), wide), (*value.shape[:-2], *own))
        return stretch(value if own == core else build.reshape(value, core), (*batch, *core))

    result = _multiplied(
        matrices(left, (*rows, size), (*(rows or [1]), size)),
        matrices(right, (size, *columns), (size, *(columns or [1]))),
    )
    return build.cast(build.reshape(result, (*batch, *rows, *columns)), dtype)


def _result(value: Value, layout_known: bool = True) -> Any:
    return fresh(value, layout_known=layout_known) if value.ndim else TracedScalar(value)


@implements(operator.matmul)
def matmul(x1: Any, x2: Any, /, out: Any = None, **options: Any) -> Any:
    """`options` choose the dtype: they are `casting` and `signature`."""
    left, right, target = asarray(x1), asarray(x2), output_array(out)
    if not left.ndim or not right.ndim:
        raise ValueError("matmul: an operand does not have enough dimensions")
    given = [left.dtype, right.dtype, None if target is None else target.dtype]
    kind = loop_dtypes(np.matmul, given, **options)[-1]
    value = product(left.value, right.value, kind)
    core = (left.ndim > 1) + (right.ndim > 1)
    if target is not None and target.ndim >= core:
        batch = target.dims[: target.ndim - core]
        value = fitted(value, (*batch, *value.shape[value.ndim - core :]))
    # NumPy lays the batch axes out as the operands have them.
    batches = [[axis for axis in item.order if axis < item.ndim - 2] for item in (left, right)]
    is_known = value.ndim - core < 2 or all(axes == sorted(axes) for axes in batches)
    return deliver(_result(value, is_known), out)


@implements(operator.imatmul)
def _matmul_in_place(x1: Any, x2: Any, /) -> Any:
    if not isinstance(x1, TracedArray):
        return matmul(x1, x2)
    if traced(x2).ndim < 2:
        raise ValueError("in-place matrix multiplication needs a second operand of two dimensions")
    return matmul(x1, x2, x1)


def _contracted(left: TracedArray, right: TracedArray) -> Any:
    """The sum of products over the last axis of `left` and the first of `right`."""
    columns = right.dims[1:]
    value = right.value
    if len(columns) > 1:
        value = build.reshape(value, (right.dims[0], dims.product(columns)))
    result = product(left.value, value, as_dtype(np.result_type(left.dtype, right.dtype)))
    return _result(build.reshape(result, (*left.dims[:-1], *columns)))


def _scaled(factor: Any, array: Any) -> Any:
    """Where NumPy leaves this to BLAS, a factor of zero gives zero even for a NaN or infinity."""
    result = apply_ufunc(np.multiply, factor, array)
    if result.dtype.char not in "fdFD" or not array.ndim:
        return result
    with np.errstate(all="ignore"):
        if np.dot(
            np.zeros((), result.dtype), np.full((2,) * array.ndim, np.nan, result.dtype)
        ).any():
            return result
    is_skipped = (factor == 0) & (np.size(array) > 1)
    np.copyto(result, np.where(is_skipped & ~np.isfinite(array), 0, array) * factor + 0)
    return result


@implements(np.dot)
@method("dot")
def dot(a: Any, b: Any, out: Any = None) -> Any:
    left, right = asarray(a), asarray(b)
    if left.ndim and right.ndim:
        result = _contracted(left, moveaxis(right, -min(right.ndim, 2), 0))
    else:
        result = _scaled(*sorted((strong(a), strong(b)), key=lambda item: item.ndim))
    if (target := output_array(out)) is None:
        return result
    if target.dtype != result.dtype or not target.is_dense(range(target.ndim)):
        raise ValueError("output array is not acceptable: it must be a C array of the right type")
    deliver(result, target)
    return target if target.ndim else result


@implements(np.inner)
def _inner(a: Any, b: Any, /) -> Any:
    left, right = asarray(a), asarray(b)
    return _contracted(left, moveaxis(right, -1, 0)) if left.ndim and right.ndim else dot(a, b)


def conjugated(array: TracedArray) -> Any:
    return np.conjugate(array) if array.dtype.kind == "c" else array


@implements(np.vdot)
def _vdot(a: Any, b: Any, /) -> Any:
    left, right = (fresh(flat(traced(item).value)) for item in (a, b))
    return _contracted(conjugated(left), right)


@implements(np.outer)
def _outer(a: Any, b: Any, out: Any = None) -> Any:
    return apply_ufunc(np.multiply, expand_dims(ravel(a), 1), expand_dims(ravel(b), 0), out=out)
