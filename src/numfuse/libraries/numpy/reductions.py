"""`ufunc.reduce` and `ufunc.accumulate`, and the functions that are named forms of them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numfuse.frontend.values.convert import (
    as_dtype,
    asarray,
    require,
    result_like,
    scalar_or_array,
    value_of,
)
from numfuse.frontend.values.lowerings import implements, method, unsupported
from numfuse.frontend.values.tracers import Traced, TracedArray, TracedScalar, fresh
from numfuse.ir import dims
from numfuse.ir.graph import Value
from numfuse.ir.types import BOOL, INDEX, DType, arithmetic_dtype, is_bfloat16, kind_of
from numfuse.libraries.numpy.formulas import LOGICAL, formula_of
from numfuse.libraries.numpy.operands import (
    ABSENT,
    deliver,
    flat,
    merge_last,
    one_axis,
    output_array,
    require_safe_cast,
    some_axes,
    static,
    strong,
)
from numfuse.libraries.numpy.ufuncs import (
    UFUNCS,
    apply_ufunc,
    as_mask,
    fitted,
    loop_dtypes,
    require_whole_power,
)
from numfuse.ops import build
from numfuse.ops.build import repeat
from numfuse.ops.elementwise import FUNCTIONS
from numfuse.ops.elementwise.markers import StopGradient
from numfuse.ops.reductions import COMBINERS, Accumulate, ArgReduce, Reduce, identity
from numfuse.ops.slopes import differentiated_as
from numfuse.ops.tools import widened

BINARY_UFUNCS = tuple(ufunc for ufunc in UFUNCS if (ufunc.nin, ufunc.nout) == (2, 1))
_ON_BOOLS = {
    **LOGICAL,
    **dict.fromkeys(("add", "maximum", "fmax"), "bitwise_or"),
    **dict.fromkeys(("multiply", "minimum", "fmin"), "bitwise_and"),
}


def combiner(ufunc: np.ufunc, dtype: DType) -> str:
    return _ON_BOOLS.get(ufunc.__name__, ufunc.__name__) if dtype == BOOL else ufunc.__name__


def total_dtype(ufunc: np.ufunc, element: DType, dtype: Any, out: Any) -> DType:
    """The dtype in which a reduction or accumulation keeps its running result."""
    target = output_array(out)
    given = (None if target is None else target.dtype, element, None)
    signature = (None if dtype is None else as_dtype(dtype), None, None)
    return loop_dtypes(ufunc, given, signature=signature, reduction=True, casting="unsafe")[0]


def reduction_axes(axis: Any, ndim: int) -> tuple[int, ...]:
    if not ndim and axis is not None and not isinstance(axis, tuple):
        one_axis(axis, 1)  # NumPy lets 0 and -1 stand for all axes of a scalar.
        return ()
    return some_axes(axis, ndim)


def reduced(value: Value, source: Traced, axes: Sequence[int], keepdims: Any) -> Any:
    """The array that holds a reduction of `source`, whose other axes keep their memory order."""
    kept = [axis for axis in range(source.ndim) if axis not in axes]
    if keepdims is not ABSENT and static(keepdims):
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(source.dims))
        return scalar_or_array(build.broadcast(value, shape, kept), [source])
    if not kept or not isinstance(source, TracedArray):
        return TracedScalar(value)
    order = [kept.index(axis) for axis in source.order if axis in kept]
    return fresh(value, order, layout_known=source.cell.layout_known)


def require_elements(value: Value, axes: Sequence[int], message: str) -> None:
    sizes = (build.at_most(1, value.shape[axis]) for axis in axes)
    require(build.all_of(*sizes), ValueError, message)


def running(ufunc: np.ufunc, value: Value, axis: int) -> Value:
    name, size = combiner(ufunc, value.dtype), value.shape[axis]
    later = dims.maximum(size - 1, 0)
    if ufunc is np.power:
        require_whole_power(build.slice_axis(value, axis, 1, later))
    if name in FUNCTIONS:
        return Accumulate(name, axis)(value)

    def step(index: Value, totals: Value) -> list[Value]:
        before = build.slice_axis(totals, axis, index.dim, 1)
        window = build.slice_window(value.shape, axis, index.dim + 1, 1)
        return [build.update(totals, window, formula_of(ufunc)(before, build.view(value, window)))]

    return repeat(later, [value], step)[0]


def _associative(
    name: str, value: Value, axes: Sequence[int], start: Value | None, mask: Value | None
) -> Value:
    dtype = value.dtype
    if mask is not None:
        value = build.select(mask, value, build.constant(identity(name, dtype)))
    if name in ("add", "multiply"):
        value = build.cast(value, arithmetic_dtype(dtype))
    total = build.reduce(name, value, axes)
    if start is not None:
        total = build.apply(name, build.cast(start, total.dtype), total)
    return build.cast(total, dtype)


def _sequential(
    ufunc: np.ufunc, value: Value, axes: Sequence[int], start: Value | None, mask: Value | None
) -> Value:
    rows = merge_last(value, axes)
    chosen = None if mask is None else merge_last(mask, axes)
    last, count = rows.ndim - 1, rows.shape[-1]
    skipped = int(start is None)
    if ufunc is np.power:
        exponents = build.slice_axis(rows, last, skipped, count - skipped)
        require_whole_power(exponents, chosen)

    def column(array: Value, position: dims.Dim) -> Value:
        return build.reshape(build.slice_axis(array, last, position, 1), rows.shape[:-1])

    def step(index: Value, total: Value) -> list[Value]:
        following = formula_of(ufunc)(total, column(rows, index.dim + skipped))
        if chosen is not None:
            following = build.select(column(chosen, index.dim), following, total)
        return [following]

    first = column(rows, 0) if start is None else build.broadcast(start, rows.shape[:-1])
    return repeat(count - skipped, [first], step)[0]


def _log_sum_exp(
    ufunc: np.ufunc,
    total: Value,
    value: Value,
    axes: Sequence[int],
    start: Value | None,
    mask: Value | None,
) -> Value:
    """`total` less a constant. Near -1e9, running totals round away the weights of the terms."""
    exp, log = ("exp", "log") if ufunc is np.logaddexp else ("exp2", "log2")
    shift = widened(StopGradient()(total))
    shift = build.select(build.apply("isfinite", shift), shift, 0)
    kept = [axis for axis in range(value.ndim) if axis not in axes]
    gaps = build.subtract(widened(value), build.broadcast(shift, value.shape, kept))
    first = start and build.subtract(widened(build.broadcast(start, shift.shape)), shift)
    summed = _associative(
        "add", build.apply(exp, gaps), axes, first and build.apply(exp, first), mask
    )
    return build.cast(build.apply(log, summed), total.dtype)


def _rounds_products(ufunc: np.ufunc, dtype: DType) -> bool:
    return ufunc is np.multiply and kind_of(dtype) in "fc"


def product(
    value: Value,
    axes: Sequence[int],
    start: Value | None = None,
    mask: Value | None = None,
    rounds_each_step: bool = False,
) -> Value:
    """Floats multiplied one after another, from `start`. The first of `axes` varies slowest."""
    dtype, wide = value.dtype, arithmetic_dtype(value.dtype)
    # No complex number leaves every product unchanged: (1 + 0j) * inf has a NaN.
    needs_neutral = dtype.kind == "c" and (start or mask)
    if needs_neutral or is_bfloat16(dtype) or (rounds_each_step and wide != dtype):
        return _sequential(np.multiply, value, axes, start or build.constant(1, dtype), mask)
    if mask is not None:
        value = build.select(mask, value, 1)
    slowest_first = iter(axes)
    order = [next(slowest_first) if axis in axes else axis for axis in range(value.ndim)]
    factors, axes = build.transpose(build.cast(value, wide), order), sorted(axes)
    if start is not None:
        start, kept = build.cast(start, wide), [at for at in range(value.ndim) if at not in axes]
        spread = build.broadcast(start, factors.shape, kept[len(kept) - start.ndim :])
        firsts = (build.apply("equal", build.iota(factors.shape, axis), 0) for axis in axes)
        factors = build.multiply(build.select(build.all_of(*firsts), spread, 1), factors)
    total = Reduce("multiply", tuple(axes), in_order=True)(factors) if axes else factors
    if start is not None:
        count = dims.product(factors.shape[axis] for axis in axes)
        total = build.select(build.at_most(1, count), total, build.broadcast(start, total.shape))
    return build.cast(total, dtype)


def combined(
    ufunc: np.ufunc,
    value: Value,
    axes: Sequence[int],
    start: Value | None = None,
    mask: Value | None = None,
) -> Value:
    if _rounds_products(ufunc, value.dtype):
        if value.dtype.kind == "c":  # With no `start`, `reduceat` begins at an element, not at 1.
            return _sequential(ufunc, value, axes, start, mask)
        return product(value, axes, start, mask)
    if (name := combiner(ufunc, value.dtype)) in COMBINERS:
        return _associative(name, value, axes, start, mask)
    total = _sequential(ufunc, value, axes, start, mask)
    if ufunc not in (np.logaddexp, np.logaddexp2):
        return total
    return differentiated_as(total, lambda: _log_sum_exp(ufunc, total, value, axes, start, mask))


def reduce_with(
    ufunc: np.ufunc,
    /,
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = ABSENT,
    where: Any = True,
) -> Any:
    if out is ...:
        return asarray(reduce_with(ufunc, array, axis, dtype, None, keepdims, initial, where))
    source = strong(array)
    axes = reduction_axes(axis, source.ndim)
    value = build.cast(source.value, total_dtype(ufunc, source.dtype, dtype, out))
    name = combiner(ufunc, value.dtype)
    if len(axes) > 1 and name not in COMBINERS:
        ufunc.reduce(np.ones((1, 1), value.dtype), axis=None)  # Raises unless order is free.
    mask = None if where is ABSENT else as_mask(where)
    mask = None if mask is None else fitted(mask, value.shape)
    start = None if initial is ABSENT or initial is None else value_of(initial, value.dtype)
    if start is not None and start.ndim:
        raise ValueError("the initial value of a reduction must be a scalar")
    if start is None and (initial is None or ufunc.identity is None):
        lack = f"reduction operation {ufunc.__name__} which has no identity"
        if mask is not None:
            raise ValueError(f"a where mask needs 'initial' in {lack}")
        require_elements(value, axes, f"zero-size array to {lack}")
    elif start is None and name not in COMBINERS:
        start = build.constant(ufunc.identity, value.dtype)
    if _rounds_products(ufunc, value.dtype) and isinstance(source, TracedArray):
        # NumPy follows the memory, and holds a float16 product in float32 only in its inner loop.
        inner = [axis for axis in source.order if source.dims[axis] != 1][-1:]
        ordered = [axis for axis in source.order if axis in axes]
        total = product(value, ordered, start, mask, not set(inner).issubset(axes))
    else:
        total = combined(ufunc, value, axes, start, mask)
    return deliver(reduced(total, source, axes, keepdims), out)


def accumulate_with(
    ufunc: np.ufunc, /, array: Any, axis: Any = 0, dtype: Any = None, out: Any = None
) -> Any:
    source, out = strong(array), None if out is ... else out
    if not source.ndim:
        raise TypeError("cannot accumulate on a scalar")
    axes = some_axes(axis, source.ndim)
    if len(axes) != 1:
        raise ValueError("accumulate does not allow multiple axes")
    value = build.cast(source.value, total_dtype(ufunc, source.dtype, dtype, out))
    return deliver(result_like(running(ufunc, value, axes[0]), [source]), out)


for _ufunc in BINARY_UFUNCS:
    implements(_ufunc.reduce)(functools.partial(reduce_with, _ufunc))
    implements(_ufunc.accumulate)(functools.partial(accumulate_with, _ufunc))


def _total(
    ufunc: np.ufunc,
    /,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = ABSENT,
    where: Any = True,
) -> Any:
    return reduce_with(ufunc, a, axis, dtype, out, keepdims, initial, where)


def extreme(
    ufunc: np.ufunc,
    /,
    a: Any,
    axis: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = ABSENT,
    where: Any = True,
) -> Any:
    return reduce_with(ufunc, a, axis, None, out, keepdims, initial, where)


def _logical(
    ufunc: np.ufunc,
    /,
    a: Any,
    axis: Any = None,
    out: Any = None,
    keepdims: Any = False,
    *,
    where: Any = True,
) -> Any:
    return reduce_with(ufunc, a, axis, BOOL, out, keepdims, ABSENT, where)


def _cumulative(
    ufunc: np.ufunc, /, a: Any, axis: Any = None, dtype: Any = None, out: Any = None
) -> Any:
    source = strong(a)
    if axis is None or not source.ndim:
        source = fresh(flat(source.value))
    return accumulate_with(ufunc, source, 0 if axis is None else operator.index(axis), dtype, out)


def _position(
    ufunc: np.ufunc, /, a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False
) -> Any:
    source = strong(a)
    axes = reduction_axes(axis if axis is None else operator.index(axis), source.ndim)
    value, along = (source.value, axes[0]) if len(axes) == 1 else (flat(source.value), 0)
    require_elements(value, [along], f"attempt to get arg{ufunc.__name__[:3]} of an empty sequence")
    found = ArgReduce(ufunc.__name__, along)(build.cast(value, arithmetic_dtype(value.dtype)))
    if not found.ndim:
        found.low = 0
    require_safe_cast(output_array(out), INDEX)
    return deliver(scalar_or_array(reduced(found, source, axes, keepdims).value), out)


_NAMED: dict[str, tuple[Callable[..., Any], np.ufunc]] = {
    "sum": (_total, np.add),
    "prod": (_total, np.multiply),
    "max": (extreme, np.maximum),
    "min": (extreme, np.minimum),
    "any": (_logical, np.logical_or),
    "all": (_logical, np.logical_and),
    "cumsum": (_cumulative, np.add),
    "cumprod": (_cumulative, np.multiply),
    "argmax": (_position, np.maximum),
    "argmin": (_position, np.minimum),
}
for _name, (_lowering, _ufunc) in _NAMED.items():
    implements(getattr(np, _name))(method(_name)(functools.partial(_lowering, _ufunc)))
implements(np.amax)(functools.partial(extreme, np.maximum))
implements(np.amin)(functools.partial(extreme, np.minimum))


@implements(np.ptp)
def _ptp(a: Any, axis: Any = None, out: Any = None, keepdims: Any = False) -> Any:
    if isinstance(a, TracedArray) and isinstance(out, TracedArray) and a.cell is out.cell:
        raise unsupported("`np.ptp` into its own input", "assign its result instead")
    highest, lowest = (
        extreme(ufunc, a, axis, None, keepdims) for ufunc in (np.maximum, np.minimum)
    )
    return apply_ufunc(np.subtract, highest, lowest, out=out)


@implements(np.count_nonzero)
def _count_nonzero(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    source = strong(a)
    axes = reduction_axes(axis, source.ndim)
    count = build.reduce("add", build.cast(build.cast(source.value, BOOL), INDEX), axes)
    if not count.ndim:
        count.low = 0
    result = reduced(count, source, axes, keepdims)
    # Older versions of NumPy give the whole array's count as a Python int.
    is_python = axis is None and not result.ndim and not hasattr(np.count_nonzero(0), "dtype")
    return TracedScalar(count, is_python=True) if is_python else result
