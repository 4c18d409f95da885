"""Elementwise functions that are not ufuncs: `where`, `clip`, `round` and closeness."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from numfuse.frontend.values.broadcasting import broadcast_together
from numfuse.frontend.values.convert import (
    as_dtype,
    equal,
    is_python_number,
    python_scalar,
    result_like,
    scalar_or_array,
    traced,
    value_of,
)
from numfuse.frontend.values.lowerings import implements, method
from numfuse.frontend.values.storage import retype
from numfuse.frontend.values.tracers import Traced
from numfuse.ir.graph import Value
from numfuse.ir.numpy_release import NUMPY
from numfuse.ir.types import BOOL, INDEX, DType, arithmetic_dtype, is_bfloat16, kind_of
from numfuse.libraries.numpy.operands import (
    ABSENT,
    FLOAT64,
    deliver,
    dtype_of,
    example,
    operand,
    static,
    strong,
)
from numfuse.libraries.numpy.ufuncs import apply_ufunc
from numfuse.ops import build


def common_dtype(*operands: Any) -> DType:
    """As `np.result_type`, in which Python numbers are weak."""
    return as_dtype(
        np.result_type(*(example(x) if is_python_number(x) else x.dtype for x in operands))
    )


@implements(np.where)
def where(condition: Any, x: Any = ABSENT, y: Any = ABSENT, /) -> Any:
    if x is ABSENT:
        return np.nonzero(condition)
    if y is ABSENT:
        raise ValueError("either both or neither of x and y should be given")
    mask, x, y = traced(condition), operand(x), operand(y)
    dtype = common_dtype(x, y)

    def choice(item: Any) -> Value:
        if NUMPY >= (2, 5):  # Before that, `where` lets a Python int wrap around.
            return value_of(item, dtype)
        if isinstance(item, Traced):
            return build.cast(item.value, dtype)
        return build.constant(np.asarray(item).astype(dtype))

    values = broadcast_together([build.cast(mask.value, BOOL), choice(x), choice(y)])
    return result_like(build.select(*values), [mask, x, y])


def _attainable(bound: Any, dtype: DType, is_lower: bool) -> Any:
    """A Python int beyond the dtype's range, on the side that it bounds, clips nothing."""
    if dtype.kind not in "iu" or not is_python_number(bound) or dtype_of(bound) != INDEX:
        return bound
    limit = int(np.iinfo(dtype).min if is_lower else np.iinfo(dtype).max)
    if not isinstance(bound, Traced):
        return max(bound, limit) if is_lower else min(bound, limit)
    if dtype == INDEX or limit >= 2**63:
        return bound
    return python_scalar(build.apply("maximum" if is_lower else "minimum", bound.value, limit))


@method("clip")
def _clip(a: Any, min: Any = None, max: Any = None, out: Any = None, **keywords: Any) -> Any:
    source = strong(a)
    low = None if min is None else _attainable(operand(min), source.dtype, is_lower=True)
    high = None if max is None else _attainable(operand(max), source.dtype, is_lower=False)
    if low is None and high is None:
        return apply_ufunc(np.positive, source, out=out, **keywords)
    if low is None or high is None:
        ufunc, bound = (np.minimum, high) if low is None else (np.maximum, low)
        return apply_ufunc(ufunc, source, bound, out=out, **keywords)
    dtype = common_dtype(source, low, high)
    dtype = arithmetic_dtype(dtype) if is_bfloat16(dtype) else dtype  # It has no `clip` loop.
    # Of two equal operands, such as 0.0 and -0.0, the second is the result.
    raised = apply_ufunc(np.maximum, low, source, dtype=dtype)
    return apply_ufunc(np.minimum, high, raised, out=out, **keywords)


@implements(np.clip)
def _clip_function(
    a: Any, a_min: Any = ABSENT, a_max: Any = ABSENT, out: Any = None, **keywords: Any
) -> Any:
    if a_min is ABSENT and a_max is ABSENT:
        return _clip(a, out=out, **keywords)
    if a_min is ABSENT or a_max is ABSENT:
        raise TypeError("clip() needs both `a_min` and `a_max`")
    if "min" in keywords or "max" in keywords:
        raise ValueError("`min` and `max` are forbidden when `a_min` and `a_max` are provided")
    return _clip(a, a_min, a_max, out, **keywords)


def _rounded(value: Value, decimals: int) -> Value:
    if value.dtype.kind == "c":
        parts = (_rounded(build.apply(name, value), decimals) for name in ("real", "imag"))
        return build.apply("complex", *parts)
    if kind_of(value.dtype) != "f":
        wide = _rounded(build.cast(value, FLOAT64), decimals) if decimals < 0 else value
        return build.cast(wide, value.dtype)
    if not decimals:
        return build.apply("rint", value)
    scale, unscale = ("multiply", "divide") if decimals > 0 else ("divide", "multiply")
    with np.errstate(over="ignore"):
        factor = build.constant(np.float64(10) ** abs(decimals), value.dtype)
    return build.apply(unscale, build.apply("rint", build.apply(scale, value, factor)), factor)


@implements(np.round, np.around)
@method("round")
def _round(a: Any, decimals: Any = 0, out: Any = None) -> Any:
    source, decimals = strong(a), operator.index(decimals)
    dtype = np.round(np.ones(1, source.dtype), decimals).dtype
    if out is not None and not np.can_cast(dtype, out.dtype, "same_kind"):
        raise TypeError(f"Cannot cast the rounded {dtype} to {out.dtype}")
    value = _rounded(build.cast(source.value, dtype), decimals)
    return deliver(scalar_or_array(value, [source]), out)


@implements(np.isclose)
def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: Any = False) -> Any:
    a, b = operand(a), operand(b)
    if dtype_of(b).kind in "biu":
        b = b * 1.0 if is_python_number(b) else scalar_or_array(value_of(b, FLOAT64), [b])
    distance = abs(apply_ufunc(np.subtract, a, b))
    is_near = (distance <= operand(atol) + operand(rtol) * abs(b)) & apply_ufunc(np.isfinite, b)
    result = is_near | apply_ufunc(np.equal, a, b)
    if static(equal_nan):
        return result | (apply_ufunc(np.isnan, a) & apply_ufunc(np.isnan, b))
    return result


def _holds_everywhere(mask: Traced) -> Value:
    return build.reduce("bitwise_and", mask.value)


@implements(np.allclose)
def _allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: Any = False) -> Any:
    return python_scalar(_holds_everywhere(_isclose(a, b, rtol, atol, equal_nan)))


@implements(np.array_equal)
def _array_equal(a1: Any, a2: Any, equal_nan: Any = False) -> Any:
    if a1 is None or a2 is None:
        return False
    left, right = strong(a1), strong(a2)
    if left.ndim != right.ndim:
        return False
    first, second, equal_nan = left.value, right.value, static(equal_nan)

    def compare() -> list[Value]:
        a, b = scalar_or_array(first), scalar_or_array(retype(second, first.shape))
        return [_holds_everywhere((a == b) | ((a != a) & (b != b)) if equal_nan else a == b)]

    same_shape = build.all_of(*map(equal, left.dims, right.dims))
    return python_scalar(build.branch(same_shape, compare, lambda: [build.constant(False)])[0])


@implements(np.array_equiv)
def _array_equiv(a1: Any, a2: Any) -> Any:
    left, right = strong(a1), strong(a2)
    for first, second in zip(left.dims[::-1], right.dims[::-1], strict=False):
        fits = build.any_of(equal(first, second), equal(first, 1), equal(second, 1))
        if not python_scalar(fits):
            return False
    return python_scalar(_holds_everywhere(left == right))
