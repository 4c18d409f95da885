"""`datetime64` and `timedelta64`: one plane of int64, which counts units.

NaT is the least int64, so a minimum finds it. Where NumPy puts it last instead, as in a sort, the
counts are *ranked* first: one is taken from each, which wraps NaT around to the greatest.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numfuse.frontend.containers.dynamic_lists import ListStorage
from numfuse.frontend.values.convert import has_tracers, is_python_number, require, traced, truth
from numfuse.frontend.values.lowerings import Unlowered
from numfuse.frontend.values.planes import DATE_TYPES
from numfuse.frontend.values.reconstruction import Applied, Constant, Rebuild
from numfuse.frontend.values.tracers import Traced, TracedArray, TracedScalar
from numfuse.ir.types import DTYPES, INDEX, DType
from numfuse.libraries.numpy import creation
from numfuse.libraries.numpy.operands import static, strong
from numfuse.libraries.numpy.planar import units
from numfuse.libraries.numpy.planar.arranging import array, concatenate, rearranged, stacked
from numfuse.libraries.numpy.planar.arrays import (
    ENTRIES,
    ArrayModel,
    as_model,
    constant,
    dispatch,
    examples,
    lowers,
    lowers_each,
    of_dynamic_list,
    view_of,
)
from numfuse.ops import build

NAT = -(2**63)


class Dates(ArrayModel):
    kinds = "mM"

    @property
    def counts(self) -> Any:
        return self.planes[0]

    @classmethod
    def made(cls, planes: Sequence[Any]) -> Any:
        return cls((strong(planes[0]),))

    @classmethod
    def opened(cls, item: Any, planes: Sequence[Any], attribute: Callable[[str], Any]) -> Any:
        return of(strong(planes[0]), item.dtype)

    @classmethod
    def converted(cls, item: Any) -> ArrayModel:
        if not has_tracers(item):
            return as_model(constant(item, cls.dtype))
        if isinstance(item, ListStorage):
            return as_model(of_dynamic_list(item, cls.dtype))
        if type(item) in (list, tuple):
            return stacked(cls, item)
        np.array(examples(item), cls.dtype)
        return of(creation.array(_counts_as(item, cls.dtype)), cls.dtype)

    def element(self, planes: Sequence[Any]) -> Any:
        return of(TracedScalar(planes[0].value), self.dtype)

    def store(self, key: Any, value: Any) -> None:
        if getattr(value, "python_type", type(value)) is not np.ndarray:
            if not isinstance(value, list | tuple):  # NumPy is stricter about a scalar.
                np.empty(1, self.dtype)[0] = examples(value)
        super().store(key, value)

    def concrete(self, use: str) -> Any:
        return self.counts.concrete(use).view(self.dtype)

    def __bool__(self) -> Any:
        if self.dtype.kind == "M" or not self.is_scalar:
            raise self.refusal("the truth")
        return self.counts != 0

    def deconstruct(self, deconstructor: Any) -> Rebuild:
        if self.is_scalar:  # NumPy is slow to view a scalar.
            counts = deconstructor.operand(self.counts.value)
        else:
            (counts,) = deconstructor.plane(self.counts)
        dates = Applied(np.ndarray.view, [counts, Constant(self.dtype)])
        return Applied(operator.itemgetter(()), [dates]) if self.is_scalar else dates


def of(counts: Any, dtype: DType) -> Dates:
    python_type = np.ndarray if isinstance(counts, TracedArray) else dtype.type
    return Dates.typed(dtype, python_type)((counts,))


def _dates(item: Any) -> Dates:
    if type(item) in (list, tuple):
        item = array(item)
    if not isinstance(found := as_model(item), Dates):
        raise Unlowered
    return found


def _where(condition: Any, if_true: Any, if_false: Any) -> Any:
    """As `np.where`, but a result with no axes is a scalar."""
    if not condition.ndim and (known := build.known(condition.value)) is not None and not known:
        if isinstance(if_false, Traced):
            return if_false
    found = np.where(condition, if_true, if_false)
    return found if found.ndim else found[()]


def _is_nat(*operands: Any) -> Any:
    """Whether any of them is. One that is known not to be needs no test."""
    tests = [one == NAT for one in operands if one.ndim or build.known(one.value) in (None, NAT)]
    found = tests[0] if tests else traced(np.False_)
    return found | tests[1] if len(tests) > 1 else found


def _whole(numbers: Any) -> Any:
    """Floats as counts, with NaT for what int64 cannot hold."""
    fits = abs(numbers) < 2.0**63
    return _where(fits, _where(fits, numbers, 0).astype(INDEX), NAT)


def _counts_as(item: Any, dtype: DType) -> Any:
    """The counts of a date or a number that is cast to a dtype of dates."""
    if isinstance(item, (ArrayModel, *DATE_TYPES)):
        old = _dates(item)
        if not units.is_rescaled(old.dtype, dtype):
            return old.counts
        if old.dtype.kind != dtype.kind:
            raise Unlowered
        np.ones(1, old.dtype).astype(dtype)
        if not isinstance(item, ArrayModel):
            return traced(item.astype(dtype).view(INDEX))
        return _where(_is_nat(old.counts), NAT, units.rescaled(old.counts, old.dtype, dtype))
    numbers = strong(item)
    if numbers.dtype.kind == "c" or (np.datetime_data(dtype)[0] == "generic" and dtype.kind == "M"):
        raise Unlowered
    return _whole(numbers.astype(float)) if numbers.dtype.kind == "f" else numbers.astype(INDEX)


def _resolved(name: str, *operands: Any) -> tuple[list[Any], list[DType]]:
    """The operands as the ufunc's loop takes them, and its dtypes, the result's last."""
    given = [
        _dates(one) if isinstance(one, list | tuple) and _holds_dates(one) else one
        for one in operands
    ]
    found: list[Any] = [
        one if isinstance(one, (ArrayModel, *DATE_TYPES)) else traced(one) for one in given
    ]
    if any(isinstance(one, ArrayModel) and not isinstance(one, Dates) for one in found):
        raise Unlowered
    ufunc = getattr(np, name)
    kinds = [one.python_type if is_python_number(one) else one.dtype for one in found]
    try:
        dtypes = ufunc.resolve_dtypes((*(np.dtype(k) if k is bool else k for k in kinds), None))
    except TypeError:
        raise Unlowered from None
    if not any(dtype.kind in "mM" for dtype in dtypes[:-1]):
        raise Unlowered
    return [
        _counts_as(one, dtype) if dtype.kind in "mM" else strong(one).astype(dtype)
        for one, dtype in zip(found, dtypes, strict=False)
    ], list(dtypes)


def _holds_dates(items: Sequence[Any]) -> bool:
    return any(isinstance(one, (ArrayModel, *DATE_TYPES)) for one in items)


@lowers_each(Dates, "add subtract")
def _add(name: str, a: Any, b: Any, /) -> Any:
    (x, y), dtypes = _resolved(name, a, b)
    return of(_where(_is_nat(x, y), NAT, getattr(np, name)(x, y)), dtypes[-1])


@lowers(Dates, "multiply")
def _multiply(a: Any, b: Any, /) -> Any:
    (x, y), dtypes = _resolved("multiply", a, b)
    product = x * y
    counts = _whole(product) if product.dtype.kind == "f" else product
    return of(_where(_is_nat(x if dtypes[0].kind == "m" else y), NAT, counts), dtypes[-1])


@lowers_each(Dates, "divide floor_divide remainder")
def _divide(name: str, a: Any, b: Any, /) -> Any:
    (x, y), (_, divisor, result) = _resolved(name, a, b)
    if result.kind == "f":
        return _where(_is_nat(x, y), np.nan, x / y)
    if divisor.kind == "f":
        return of(_where(_is_nat(x), NAT, _whole(x / y)), result)
    is_lost = (_is_nat(x, y) if divisor.kind == "m" else _is_nat(x)) | (y == 0)
    safe = _where(y == 0, 1, y)
    if result.kind == "i":
        return _where(is_lost, 0, x // safe)
    # By a number, even `//` rounds towards zero.
    counts = x % safe if name == "remainder" else (x - np.fmod(x, safe)) // safe
    return of(_where(is_lost, NAT, counts), result)


@lowers_each(Dates, "negative positive absolute")
def _signed(name: str, a: Any, /) -> Any:
    (x,), dtypes = _resolved(name, a)
    return of(getattr(np, name)(x), dtypes[-1])  # NaT is its own negation.


@lowers_each(Dates, "less less_equal greater greater_equal equal not_equal")
def _compare(name: str, a: Any, b: Any, /) -> Any:
    (x, y), _ = _resolved(name, a, b)
    if name == "not_equal":
        return (x != y) | _is_nat(x)
    if name == "equal":
        return (x == y) & ~_is_nat(x)
    low, high = (y, x) if name.startswith("greater") else (x, y)
    # Ranked, NaT is below nothing. And nothing is below its count.
    return (low - 1 if name.endswith("equal") else np.maximum(low, low - 1)) < high


@lowers_each(Dates, "isnat isnan isfinite")
def _isnat(name: str, a: Any, /) -> Any:
    counts = _dates(a).counts
    return counts != NAT if name == "isfinite" else counts == NAT


@lowers_each(Dates, "minimum maximum fmin fmax")
def _extreme(name: str, a: Any, b: Any, /) -> Any:
    (x, y), dtypes = _resolved(name, a, b)
    choose = np.minimum if "min" in name else np.maximum
    is_ranked = name in ("maximum", "fmin")
    return of(choose(x - 1, y - 1) + 1 if is_ranked else choose(x, y), dtypes[-1])


@lowers(Dates, "clip")
def _clip(a: Any, low: Any, high: Any, /) -> Any:
    return _extreme("minimum", _extreme("maximum", a, low), high)


@lowers_each(Dates, "add= subtract= multiply= divide= floor_divide= remainder=")
def _in_place(name: str, a: Any, b: Any, /) -> Any:
    if not isinstance(a, Dates):
        raise Unlowered
    result = dispatch([name[:-1]], (a, b), {})
    if not isinstance(result, Dates) or result.ndim > a.ndim:
        raise Unlowered
    if not np.can_cast(result.dtype, a.dtype, "same_kind"):
        raise Unlowered
    np.positive(_counts_as(result, a.dtype), out=a.counts)
    return a


@lowers_each(Dates, "min max")
def _reduce_extreme(name: str, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    found, shift = _dates(a), int(name == "max")
    counts = getattr(np, name)(found.counts - shift, axis, keepdims=keepdims)
    return of(counts + shift, found.dtype)


@lowers(Dates, "ptp")
def _ptp(a: Any, axis: Any = None) -> Any:
    return _add("subtract", _reduce_extreme("max", a, axis), _reduce_extreme("min", a, axis))


@lowers_each(Dates, "minimum.accumulate maximum.accumulate")
def _running_extreme(name: str, a: Any, /, axis: Any = 0) -> Any:
    found, ufunc = _dates(a), np.maximum if name.startswith("max") else np.minimum
    shift = int(ufunc is np.maximum)
    return of(ufunc.accumulate(found.counts - shift, axis) + shift, found.dtype)


@lowers_each(Dates, "argmin argmax")
def _place_of_extreme(name: str, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return getattr(np, name)(_dates(a).counts - int(name == "argmax"), axis, keepdims=keepdims)


def _durations(a: Any) -> Dates:
    if (found := _dates(a)).dtype.kind != "m" or not found.ndim:
        raise Unlowered
    return found


@lowers(Dates, "sum")
def _sum(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    found = _durations(a)
    is_lost = np.any(found.counts == NAT, axis, keepdims=keepdims)
    return of(_where(is_lost, NAT, np.sum(found.counts, axis, keepdims=keepdims)), found.dtype)


@lowers(Dates, "mean")
def _mean(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    total, counts = _sum(a, axis, keepdims=keepdims), _durations(a).counts
    return _divide("divide", total, np.size(counts) if axis is None else np.size(counts, axis))


@lowers(Dates, "median")
def _median(a: Any) -> Any:
    ordered = _sort(rearranged("ravel", _durations(a)))
    if isinstance(size := ordered.counts.size, int) and not size:
        raise Unlowered
    padded = concatenate([ordered, of(creation.full(int(has_tracers(size)), NAT), ordered.dtype)])
    low, high = padded.select((size - 1) // 2), padded.select(size // 2)
    middle = _divide("divide", _add("add", low, high), 2)
    last = padded.counts[size - 1]
    return of(_where(last == NAT, NAT, middle.counts), ordered.dtype)


@lowers(Dates, "cumsum")
def _cumsum(a: Any, axis: Any = None) -> Any:
    found = _durations(a)
    is_lost = np.cumsum(found.counts == NAT, axis) > 0
    return of(np.where(is_lost, NAT, np.cumsum(found.counts, axis)), found.dtype)


@lowers(Dates, "diff")
def _diff(a: Any, n: Any = 1, axis: Any = -1, *, prepend: Any = None, append: Any = None) -> Any:
    found, n, axis = _dates(a), static(n), static(axis)
    np.diff(found.example(), n, axis)
    if n and (prepend is not None or append is not None):
        ends = [None if one is None else _dates(one) for one in (prepend, found, append)]
        if found.ndim != 1:
            raise Unlowered
        parts = [array(one) for one in ends if one is not None]
        found = concatenate([one if one.ndim else one.select(None) for one in parts])
    before = [slice(None)] * (axis % found.ndim)
    for _ in range(n):
        later, earlier = (found.select((*before, s)) for s in (slice(1, None), slice(-1)))
        found = _add("subtract", later, earlier)
    return found


@lowers(Dates, "sort")
def _sort(a: Any, axis: Any = -1, kind: Any = None) -> Any:
    found = _dates(a)
    return of(np.sort(found.counts - 1, axis, kind) + 1, found.dtype)


@lowers(Dates, ".sort")
def _sort_in_place(a: Any, axis: Any = -1, kind: Any = None) -> None:
    a.store(..., _sort(a, operator.index(axis), kind))


@lowers(Dates, "argsort")
def _argsort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    return np.argsort(_dates(a).counts - 1, axis, kind, stable=stable)


@lowers(Dates, "lexsort")
def _lexsort(keys: Any) -> Any:
    if type(keys) not in (list, tuple):
        raise Unlowered
    return np.lexsort(tuple(_dates(k).counts - 1 if isinstance(k, ArrayModel) else k for k in keys))


def _ranked(*items: Any) -> list[Any]:
    found = list(map(_dates, items))
    if len({one.dtype.kind for one in found}) > 1:
        raise Unlowered
    dtype = np.result_type(*(one.dtype for one in found))
    return [_counts_as(one, dtype) - 1 for one in found]


@lowers(Dates, "searchsorted")
def _searchsorted(a: Any, v: Any, side: Any = "left", sorter: Any = None) -> Any:
    ranks, sought = _ranked(a, v)
    return np.searchsorted(ranks, sought, side, sorter)


@lowers(Dates, "isin")
def _isin(element: Any, test_elements: Any) -> Any:
    ranks, others = _ranked(element, test_elements)
    if not ranks.ndim:
        raise Unlowered
    return np.isin(ranks, others) & (ranks != -NAT - 1)


@lowers(Dates, "unique")
def _unique(
    ar: Any, return_index: Any = False, return_inverse: Any = False, return_counts: Any = False
) -> Any:
    found = _dates(ar)
    result = np.unique(found.counts - 1, return_index, return_inverse, return_counts)
    if isinstance(result, tuple):
        return of(result[0] + 1, found.dtype), *result[1:]
    return of(result + 1, found.dtype)


lowers_each(Dates, "ravel broadcast_to take_along_axis ascontiguousarray")(rearranged)


@lowers(Dates, "astype")
def _astype(a: Any, dtype: Any) -> Any:
    new = np.dtype(dtype)
    if new.kind in "mM":
        new = examples(a).astype(new).dtype  # With no unit, it keeps the one that it has.
        counts = _counts_as(a, new)
    elif new in DTYPES and new.kind in "iuf":
        return _dates(a).counts.astype(new)
    else:
        raise Unlowered
    is_array = getattr(a, "python_type", None) is np.ndarray
    return of(creation.array(counts) if is_array else counts, new)


@lowers(Dates, ".view")
def _view(a: Any, dtype: Any) -> Any:
    if isinstance(dtype, type) and issubclass(dtype, np.ndarray):
        raise Unlowered
    counts, new = a.counts if isinstance(a, Dates) else a, np.dtype(dtype)
    if new.kind not in "mM":
        return counts.view(new)
    if not new.isnative or np.datetime_data(new)[0] == "generic" or counts.dtype.itemsize != 8:
        raise Unlowered
    return of(view_of(counts) if counts.visible_dtype == INDEX else counts.view(INDEX), new)


@lowers(Dates, "arange")
def _arange(start: Any, stop: Any, step: Any = 1) -> Any:
    samples = examples((start, stop, step))
    if not all(type(one) in DATE_TYPES for one in samples[:2]) or np.ndim(samples[2]):
        raise Unlowered
    if len({one.dtype.kind for one in samples[:2]}) > 1 or not isinstance(samples[2], _STEPS):
        raise Unlowered
    origins: Any = [np.zeros((), one.dtype)[()] for one in samples[:2]]
    dtype = np.arange(origins[0], origins[1], samples[2]).dtype
    duration = np.dtype(dtype.str.replace("M8", "m8"))
    bounds = [_counts_as(start, dtype), _counts_as(stop, dtype), _counts_as(step, duration)]
    message = "arange: cannot use NaT (not-a-time) datetime values"
    require(truth(~(_is_nat(*bounds[:2]) | _is_nat(bounds[2]))), ValueError, message)
    require(truth(bounds[2] != 0), ValueError, "arange: step cannot be zero")
    return of(creation.arange(*bounds), dtype)


_STEPS = (int, np.integer)


def _scalar(cls: Any, value: Any, unit: Any = None, /) -> Any:
    """As `np.datetime64(value, unit)` or `np.timedelta64(value, unit)`."""
    if not isinstance(value, Traced | Dates) or value.ndim or has_tracers(unit):
        raise Unlowered
    dtype = cls(examples(value), *[unit] * (unit is not None)).dtype
    counts = _counts_as(value, dtype)
    return of(TracedScalar(counts.value), dtype)


ENTRIES |= {cls.__name__: functools.partial(_scalar, cls) for cls in DATE_TYPES}
