"""New arrays: filled, counted, copied or converted."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from numfuse.frontend.values.broadcasting import broadcast_into
from numfuse.frontend.values.convert import (
    as_dtype,
    as_index,
    as_shape,
    asarray,
    is_python_number,
    require,
    traced,
    truth,
    value_of,
)
from numfuse.frontend.values.lowerings import Unlowered, implements, method, unsupported
from numfuse.frontend.values.specialisation import prefer_static
from numfuse.frontend.values.tracers import TracedArray, TracedScalar, fresh
from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape
from numfuse.ir.graph import Value
from numfuse.ir.types import DTYPES, INDEX, ArrayType, DType
from numfuse.libraries.numpy.indexing import assign
from numfuse.libraries.numpy.operands import example, operand, static
from numfuse.libraries.numpy.shapes import (
    expand_dims,
    is_dense_at_run_time,
    order_letter,
    perhaps_view,
)
from numfuse.libraries.numpy.ufuncs import as_mask
from numfuse.ops import build
from numfuse.ops.sources import Iota, Undefined


def _numeric(dtype: Any) -> DType:
    if np.dtype(dtype) not in DTYPES:
        raise Unlowered
    return as_dtype(dtype)


def require_cpu(device: Any) -> None:
    if device not in (None, "cpu"):
        raise ValueError(f'Device not understood. Only "cpu" is allowed, but received: {device}')


def _axes(ndim: int, order: Any) -> Sequence[int]:
    letter = "C" if order is None else order.upper()
    if letter not in ("C", "F"):
        raise ValueError("only 'C' or 'F' order is permitted")
    return range(ndim)[:: 1 if letter == "C" else -1]


def _filled(shape: Shape, fill: Any, dtype: DType) -> Value:
    if fill is None:
        return Undefined(ArrayType(shape, dtype))()
    # Only a Python int is checked against the dtype's range.
    is_int = is_python_number(fill) and isinstance(example(fill), int)
    value = value_of(fill, dtype) if is_int else build.cast(traced(fill).value, dtype)
    return broadcast_into(value, shape)


@implements(np.full, creates=True)
def full(
    shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C", *, device: Any = None
) -> TracedArray:
    require_cpu(device)
    if fill_value is None:
        raise Unlowered
    kind, sizes = traced(fill_value).dtype if dtype is None else _numeric(dtype), as_shape(shape)
    return fresh(_filled(sizes, fill_value, kind), _axes(len(sizes), order))


def _new(
    fill: Any, /, shape: Any, dtype: Any = None, order: Any = "C", *, device: Any = None
) -> TracedArray:
    require_cpu(device)
    kind, sizes = _numeric(dtype), as_shape(shape)
    return fresh(_filled(sizes, fill, kind), _axes(len(sizes), order))


zeros = implements(np.zeros, creates=True)(functools.partial(_new, 0))
ones = implements(np.ones, creates=True)(functools.partial(_new, 1))
empty = implements(np.empty, creates=True)(functools.partial(_new, None))


@implements(np.ndarray, creates=True)
def _ndarray(shape: Any, dtype: Any = None, *, order: Any = None) -> TracedArray:
    return empty(shape, dtype, order)


def laid_out(value: Value, like: TracedArray, order: Any = "K") -> TracedArray:
    """A new array that holds `value`, with the layout that `order=` asks for."""
    letter = order_letter(like, order, "K")
    if letter == "K" and value.ndim == like.ndim:
        return fresh(value, like.order, layout_known=like.cell.layout_known)
    return fresh(value, _axes(value.ndim, "F" if letter == "F" else "C"))


def _like(
    fill: Any,
    /,
    a: Any,
    dtype: Any = None,
    order: Any = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> TracedArray:
    require_cpu(device)
    like = asarray(a)
    kind = like.dtype if dtype is None else _numeric(dtype)
    return laid_out(
        _filled(like.dims if shape is None else as_shape(shape), fill, kind), like, order
    )


for _function, _fill in ((np.zeros_like, 0), (np.ones_like, 1), (np.empty_like, None)):
    implements(_function)(functools.partial(_like, _fill))


@implements(np.full_like)
def _full_like(a: Any, fill_value: Any, *args: Any, **keywords: Any) -> TracedArray:
    return _like(np.nan if fill_value is None else fill_value, a, *args, **keywords)


@implements(np.array)
def array(
    object: Any,
    dtype: Any = None,
    *,
    copy: Any = True,
    order: Any = "K",
    subok: bool = False,
    ndmin: Any = 0,
) -> TracedArray:
    kind, copy = None if dtype is None else _numeric(dtype), static(copy)
    if isinstance(copy, np._CopyMode):  # SciPy passes these.
        copy = None if copy is np._CopyMode.IF_NEEDED else copy.value
    if isinstance(object, TracedArray):
        result = _converted(object, kind or object.dtype, order, copy)
    elif copy is False:
        raise ValueError("Unable to avoid copy while creating an array as requested.")
    else:
        value = value_of(object, kind)
        result = fresh(value, _axes(value.ndim, "F" if order in ("F", "f") else "C"))
    missing = static(ndmin) - result.ndim
    return expand_dims(result, tuple(range(missing))) if missing > 0 else result


def _converted(source: TracedArray, dtype: DType, order: Any, copy: bool | None) -> TracedArray:
    value = build.cast(source.value, dtype)
    if copy or dtype != source.dtype:
        result = laid_out(value, source, order)
    elif (
        order is None
        or order.upper() in ("K", "A")
        or (source.cell.layout_known and source.is_dense(_axes(source.ndim, order)))
    ):
        return source
    else:
        is_dense = is_dense_at_run_time(source, _axes(source.ndim, order))
        result = perhaps_view(laid_out(value, source, order), source, is_dense)
    if copy is False and result.cell.links:
        raise unsupported("`copy=False` for this array", "leave it out")
    if copy is False:
        raise ValueError("Unable to avoid copy while creating an array as requested.")
    return result


@implements(np.asarray, np.asanyarray)
def _asarray(
    a: Any, dtype: Any = None, order: Any = None, *, device: Any = None, copy: Any = None
) -> TracedArray:
    require_cpu(device)
    return array(a, dtype, copy=copy, order=order)


def _contiguous(order: str, /, a: Any, dtype: Any = None) -> TracedArray:
    return array(a, dtype, copy=None, order=order, ndmin=1)


implements(np.ascontiguousarray)(functools.partial(_contiguous, "C"))
implements(np.asfortranarray)(functools.partial(_contiguous, "F"))


@implements(np.copy)
def _copy(a: Any, order: Any = "K", subok: bool = False) -> TracedArray:
    return array(a, order=order)


@method("copy")
def _copy_method(a: Any, /, order: Any = "C") -> Any:
    return a if isinstance(a, TracedScalar) else array(a, order=order or "C")


@method("astype")
def _astype_method(
    a: Any,
    /,
    dtype: Any,
    order: Any = "K",
    casting: Any = "unsafe",
    subok: bool = True,
    copy: Any = True,
) -> Any:
    kind = _numeric(dtype)
    if casting == "same_value":
        raise unsupported("`astype` with `casting='same_value'`")
    if not np.can_cast(a.dtype, kind, casting):
        raise TypeError(f"Cannot cast array data from {a.dtype!r} to {kind!r} by rule {casting!r}")
    if isinstance(a, TracedScalar):
        return TracedScalar(build.cast(a.value, kind))
    return _converted(a, kind, order, static(copy) or None)


@implements(np.astype)
def _astype(x: Any, dtype: Any, /, *, copy: Any = True, device: Any = None) -> Any:
    require_cpu(device)
    np.astype(example(x), dtype)
    return _astype_method(x, dtype, copy=copy)


@method("fill")
def _fill_method(a: Any, value: Any, /) -> None:
    example(a).fill(example(value))
    assign(asarray(a), value)


@implements(np.copyto)
def _copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    if not isinstance(dst, TracedArray):
        raise TypeError("copyto() argument 1 must be a numpy.ndarray")
    source = operand(src)
    sample = example(source) if is_python_number(source) else source.dtype.type(1)
    np.copyto(np.ones(1, dst.dtype), sample, casting)
    value = _filled(dst.dims, source, dst.dtype)
    if (mask := as_mask(where)) is not None:
        value = build.select(broadcast_into(mask, dst.dims), value, dst.value)
    dst.write(value)


def _count(start: Any, stop: Any, step: Any) -> Dim:
    require(truth(step != 0), ZeroDivisionError, "division by zero")
    if all(np.asarray(example(item)).dtype.kind in "iu" for item in (start, stop, step)):
        distance, stride = as_index(stop) - as_index(start), as_index(step)
        return distance * stride if stride in (1, -1) else -dims.floordiv(-distance, stride)
    steps = (stop - start) / step
    require(truth(abs(steps) < 2.0**63), ValueError, "arange: cannot compute length")
    return as_index(math.ceil(steps))


@implements(np.arange, creates=True)
def arange(
    start: Any = None, stop: Any = None, step: Any = None, dtype: Any = None, *, device: Any = None
) -> TracedArray:
    require_cpu(device)
    if stop is None:
        start, stop = None, start
    bounds = [0 if start is None else start, stop, 1 if step is None else step]
    start, stop, step = (item[()] if isinstance(item, TracedArray) else item for item in bounds)
    samples: Any = [type(example(item))(1) for item in (start, stop, step)]
    kind = _numeric(np.arange(*samples, dtype=dtype).dtype)
    if kind.kind not in "iuf":
        raise Unlowered
    count = dims.maximum(prefer_static(_count(start, stop, step)), 0)
    # NumPy converts the first two elements, and goes on by their difference.
    wide = np.promote_types(kind, np.float32) if kind.kind == "f" else kind
    first, second = (build.cast(value_of(item, kind), wide) for item in (start, start + step))
    delta = build.subtract(second, first)
    if kind == INDEX:
        delta = build.dim_value(delta.dim)
    values = build.cast(Iota(count)(), wide)
    if (known := build.known(delta)) is None or known != 1:
        values = build.multiply(values, delta)
    if (known := build.known(first)) is None or known != 0:
        values = build.add(first, values)
    return fresh(build.cast(values, kind))
