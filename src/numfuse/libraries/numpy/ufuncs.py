"""Calls of ufuncs: promotion, broadcasting, and the keywords that they all take."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numfuse.frontend.values.broadcasting import broadcast_into, broadcast_shape, stretch
from numfuse.frontend.values.convert import (
    as_dtype,
    is_python_number,
    require,
    scalar_or_array,
    value_of,
)
from numfuse.frontend.values.lowerings import Unlowered, implements
from numfuse.frontend.values.tracers import PYTHON_TYPES, Traced, TracedArray, fresh
from numfuse.frontend.values.wide_ints import Wide
from numfuse.ir.dims import Shape
from numfuse.ir.graph import Value
from numfuse.ir.types import BOOL, DTYPES, INDEX, DType
from numfuse.libraries.numpy.formulas import COMPARISONS, formula_of
from numfuse.libraries.numpy.operands import (
    FLOAT32,
    FLOAT64,
    UINT64,
    dtype_of,
    folded,
    operand,
    output_array,
    require_safe_cast,
)
from numfuse.ops import build

UFUNCS = tuple(
    dict.fromkeys(
        item
        for item in vars(np).values()
        if isinstance(item, np.ufunc) and item.signature is None and item is not np.isnat
    )
)


def promotes_as(item: Any) -> Any:
    """A dtype, or the type of a Python number, which adapts to the other operands."""
    dtype = dtype_of(item)
    return PYTHON_TYPES[dtype.kind] if is_python_number(item) and dtype != BOOL else dtype


def loop_dtypes(ufunc: np.ufunc, given: Sequence[Any], **options: Any) -> list[DType]:
    """The dtypes that NumPy computes in, of the operands and then the results."""
    found = ufunc.resolve_dtypes(tuple(given), **options)
    if any(dtype not in DTYPES for dtype in found):
        raise Unlowered
    return list(map(as_dtype, found))


def _comparable(ufunc: np.ufunc, operands: Sequence[Any]) -> Sequence[Any]:
    """Integers compare exactly, so a Python int that may not fit its partner's dtype widens."""
    if ufunc.__name__ not in COMPARISONS or any(dtype_of(x).kind not in "iu" for x in operands):
        return operands

    def widened(item: Any, partner: Any) -> Any:
        if not is_python_number(item):
            return item
        if isinstance(item, Wide) and item.number.is_within(0, 2**64 - 1):
            return scalar_or_array(value_of(item, UINT64))
        if isinstance(item, Traced):
            return scalar_or_array(item.value)
        for dtype in (dtype_of(partner), INDEX, UINT64):
            if np.iinfo(dtype).min <= item <= np.iinfo(dtype).max:
                return dtype.type(item)
        return np.float64(math.inf if item > 0 else -math.inf)

    left, right = operands
    return widened(left, right), widened(right, left)


def as_mask(where: Any) -> Value | None:
    """The value of `where=`, or None if it selects everything."""
    if where is True:
        return None
    require_safe_cast(where, BOOL)
    return value_of(where, BOOL)


def fitted(value: Value, shape: Shape) -> Value:
    """`value` broadcast to the shape of an output, which does not itself stretch."""
    if value.ndim > len(shape):
        raise ValueError("non-broadcastable output operand: an input has more dimensions")
    return broadcast_into(value, shape)


def require_whole_power(exponent: Value, mask: Value | None = None) -> None:
    if exponent.dtype.kind != "i":
        return
    if (known := build.known(exponent)) is not None and (known >= 0).all():
        return
    allowed = folded("greater_equal", exponent, 0)
    if mask is not None:
        allowed = build.select(mask, allowed, True)
    message = "Integers to negative integer powers are not allowed."
    require(build.reduce("bitwise_and", allowed), ValueError, message)


def _scalar_power(formula: Callable[..., Value], base: Value, exponent: Value) -> Value:
    """With one exponent for all elements, NumPy takes the power 0.5 to be `sqrt`."""
    is_half = folded("equal", exponent, 0.5)
    if (truth := build.known(is_half)) is not None:
        return build.apply("sqrt", base) if truth else formula(base, exponent)
    is_odd = build.any_of(build.apply("equal", base, 0), build.apply("equal", base, -math.inf))
    root = build.select(build.apply("equal", base, 0), base, math.nan)
    return build.select(build.apply("bitwise_and", is_half, is_odd), root, formula(base, exponent))


def _outputs(ufunc: np.ufunc, positional: Sequence[Any], out: Any) -> list[TracedArray | None]:
    if len(positional) > ufunc.nout or (positional and out is not None):
        raise TypeError(f"{ufunc.__name__}() was given too many outputs")
    if out is None or out is ...:
        out = (*positional, *[None] * (ufunc.nout - len(positional)))
    elif not isinstance(out, tuple) and ufunc.nout > 1:
        raise TypeError("'out' must be a tuple of arrays")
    if isinstance(out, tuple) and len(out) != ufunc.nout:
        raise ValueError("The 'out' tuple must have exactly one entry per ufunc output")
    return list(map(output_array, out if isinstance(out, tuple) else (out,)))


def new_result(value: Value, operands: Sequence[Any], order: str | None) -> Traced:
    order = (order or "K").upper()
    if order not in ("K", "C", "F", "A"):
        raise ValueError(f"order must be one of 'C', 'F', 'A', or 'K' (got {order!r})")
    if order == "K" or not value.ndim:
        return scalar_or_array(value, operands)
    arrays = [item for item in operands if isinstance(item, TracedArray)]
    if order == "A" and all(array.is_dense(range(array.ndim)[::-1]) for array in arrays):
        order = "F"
    return fresh(value, range(value.ndim)[:: -1 if order == "F" else 1])


def call_ufunc(
    ufunc: np.ufunc,
    formula: Callable[..., Any],
    /,
    *args: Any,
    out: Any = None,
    where: Any = True,
    dtype: Any = None,
    casting: str = "same_kind",
    order: str | None = "K",
    subok: bool = True,  # Traced arrays are of no subclass, so either setting gives the same.
    signature: Any = None,
) -> Any:
    if len(args) < ufunc.nin:
        raise TypeError(f"{ufunc.__name__}() takes at least {ufunc.nin} positional arguments")
    operands = _comparable(ufunc, list(map(operand, args[: ufunc.nin])))
    outputs = _outputs(ufunc, args[ufunc.nin :], out)
    options: dict[str, Any] = {"casting": casting}
    if dtype is not None and signature is not None:
        raise TypeError("cannot specify both 'signature' and 'dtype'")
    if dtype is not None:
        signature = (None,) * ufunc.nin + (as_dtype(dtype),) * ufunc.nout
    if signature is not None:
        options["signature"] = signature
    given = [*map(promotes_as, operands), *(None if x is None else x.dtype for x in outputs)]
    dtypes = loop_dtypes(ufunc, given, **options)
    values = list(map(value_of, operands, dtypes))
    mask = as_mask(where)
    targets = [target for target in outputs if target is not None]
    if targets:
        shape, spread = targets[0].dims, fitted
    else:
        shapes = [value.shape for value in (*values, mask) if value is not None]
        shape, spread = broadcast_shape(shapes), stretch
    stretched = [spread(value, shape) for value in values]
    mask = None if mask is None else spread(mask, shape)
    if ufunc is np.power:
        require_whole_power(values[1] if mask is None and 0 not in shape else stretched[1], mask)
    results: Any
    if ufunc is np.power and not values[1].ndim and dtypes[0] in (FLOAT32, FLOAT64):
        results = _scalar_power(lambda x, y: formula(x, stretch(y, shape)), stretched[0], values[1])
    else:
        results = formula(*stretched)

    def finish(value: Value, dtype: DType, target: TracedArray | None) -> Traced:
        value = build.cast(value, dtype)
        if target is None and out is ... and not shape:
            return fresh(value)
        if target is None:
            return new_result(value, operands, order)
        value = fitted(build.cast(value, target.dtype), target.dims)
        if mask is not None:
            value = build.select(fitted(mask, target.dims), value, target.value)
        target.write(value)
        return target

    if ufunc.nout == 1:
        return finish(results, dtypes[-1], outputs[0])
    return tuple(map(finish, results, dtypes[ufunc.nin :], outputs))


def apply_ufunc(ufunc: np.ufunc, *args: Any, **keywords: Any) -> Any:
    """`ufunc(*args)`, traced even if no argument is."""
    return call_ufunc(ufunc, formula_of(ufunc), *args, **keywords)


for _ufunc in UFUNCS:
    implements(_ufunc)(functools.partial(call_ufunc, _ufunc, formula_of(_ufunc)))
