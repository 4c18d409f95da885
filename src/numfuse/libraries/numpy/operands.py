"""What the arithmetic lowerings share: stand-ins to ask NumPy about, axes, and `out=`."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from numfuse.frontend.values.convert import (
    PYTHON_NUMBERS,
    fit,
    is_number,
    require,
    scalar_or_array,
    traced,
    value_of,
)
from numfuse.frontend.values.specialisation import constant
from numfuse.frontend.values.tracers import Traced, TracedArray, TracedScalar
from numfuse.ir.graph import Value
from numfuse.ir.types import DType
from numfuse.ops import build
from numfuse.ops.elementwise import FUNCTIONS

FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
COMPLEX128: DType = np.dtype(np.complex128)
UINT64: DType = np.dtype(np.uint64)

ABSENT: Any = vars(np)["_NoValue"]  # NumPy's mark for an argument that was left out.


def example(item: Any) -> Any:
    """A small real object of the same type, which NumPy can be asked about."""
    if isinstance(item, TracedScalar):
        return item.python_type(1)
    if isinstance(item, TracedArray):
        return np.ones([min(n, 2) if isinstance(n, int) else 1 for n in item.dims], item.dtype)
    if type(item) in (list, tuple):
        return type(item)(map(example, item))
    return item


def operand(item: Any) -> Any:
    """A number as it is, so that a Python one stays weak, and anything else as an array."""
    return item if is_number(item) else traced(item)


def strong(item: Any) -> Any:
    """As `np.asarray`, except that a number becomes a NumPy scalar."""
    found = traced(item)
    return TracedScalar(found.value) if found.is_python else found


def converted(item: Any, dtype: DType) -> Any:
    """A new array in the layout of `item`, or a NumPy scalar if that has no axes."""
    return scalar_or_array(value_of(item, dtype), [item])


def inexact(item: Any) -> Any:
    """As `strong`, with integers converted to float64."""
    found = strong(item)
    return found if found.dtype.kind in "fc" else converted(found, FLOAT64)


def require_all(holds: Any, kind: type[Exception], message: str) -> None:
    """Raise `kind` unless every element is true. What follows from constants needs no check."""
    everywhere = build.reduce("bitwise_and", traced(holds).value)
    known = constant(everywhere)
    require(everywhere if known is None else build.constant(known), kind, message)


def dtype_of(item: Any) -> DType:
    found: DType = np.dtype(type(item)) if type(item) in PYTHON_NUMBERS else item.dtype
    return found


def static(item: Any) -> Any:
    """The value of an argument that selects what a function does, such as `keepdims`."""
    return item.concrete("an option") if isinstance(item, Traced) else item


def one_axis(axis: Any, ndim: int) -> int:
    return normalize_axis_index(operator.index(axis), ndim)


def some_axes(axis: Any, ndim: int) -> tuple[int, ...]:
    """The axes that `axis=` names, in ascending order."""
    if axis is None:
        return tuple(range(ndim))
    named = axis if isinstance(axis, tuple) else (axis,)
    return tuple(sorted(normalize_axis_tuple(tuple(map(operator.index, named)), ndim)))


def flat(value: Value) -> Value:
    return build.reshape(value, (value.type.size,))


def merge_last(value: Value, axes: Sequence[int]) -> Value:
    """`value` with these axes merged into one, which comes last."""
    kept = [axis for axis in range(value.ndim) if axis not in axes]
    moved = build.transpose(value, [*kept, *axes])
    merged = moved.type.with_shape(moved.shape[len(kept) :]).size
    return build.reshape(moved, (*moved.shape[: len(kept)], merged))


def folded(name: str, value: Value, *numbers: complex) -> Value:
    """As `build.apply`, but a constant if `value` is one, so that a check on it costs nothing."""
    if value.ndim or (known := build.known(value)) is None:
        return build.apply(name, value, *numbers)
    with np.errstate(all="ignore"):
        return build.constant(FUNCTIONS[name].reference(known, *numbers))


def require_safe_cast(item: Any, dtype: DType) -> None:
    """NumPy converts a list as it must, but an array only if that loses nothing."""
    if isinstance(item, TracedArray) and not np.can_cast(item.dtype, dtype):
        raise TypeError(f"Cannot cast array data from {item.dtype!r} to {dtype!r} safely")


def output_array(out: Any) -> TracedArray | None:
    """The array that `out=` names, if it names one."""
    if isinstance(out, tuple):
        if len(out) != 1:
            raise ValueError("The 'out' tuple must have exactly one entry per output")
        (out,) = out
    if out is not None and not isinstance(out, TracedArray):
        raise TypeError("return arrays must be of ArrayType")
    return out


def deliver(result: Any, out: Any) -> Any:
    """`result`, or else `out` after `result` is written to it."""
    if (target := output_array(out)) is None:
        return result
    value = fit(traced(result).value, target.dims, "output parameter has the wrong shape")
    target.write(build.cast(value, target.dtype))
    return target
