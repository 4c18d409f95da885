"""Arithmetic and reductions of masked arrays, with what NumPy leaves under the mask.

That depends on the way in. `a / b` and `np.ma.sqrt(a)` put the first operand's data back, and mask
what is not finite. `np.sqrt(a)` and `-a` compute all elements, and fill those outside the domain.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from numfuse.frontend.trace import current
from numfuse.frontend.values.convert import asarray, is_number, is_python_number, truth
from numfuse.frontend.values.lowerings import Unlowered
from numfuse.frontend.values.planes import is_masked_constant
from numfuse.libraries.numpy.operands import static
from numfuse.libraries.numpy.planar.arrays import ENTRIES, lowers, lowers_each
from numfuse.libraries.numpy.planar.masked import (
    Masked,
    as_masked,
    both,
    masked,
    shrunk,
    unmasked,
)
from numfuse.libraries.numpy.shapes import perhaps_view
from numfuse.ops import build

_MIRRORED = {"less": "greater", "less_equal": "greater_equal"}
_MIRRORED |= {new: old for old, new in _MIRRORED.items()}
_COMPARISONS = ("equal", "not_equal", *_MIRRORED)
_TOTAL = "exp sin cos arctan arcsinh sinh cosh tanh absolute fabs negative floor ceil logical_not"
# By name: which arguments are outside the domain, and what the ufunc leaves there.
_DOMAINS: dict[str, tuple[Callable[[Any], Any], float]] = {
    "sqrt": (lambda x: x < 0, 0.0),
    "arccosh": (lambda x: x < 1, 1.0),
    **dict.fromkeys(("log", "log2", "log10"), (lambda x: x <= 0, 1.0)),
    **dict.fromkeys(("arcsin", "arccos"), (lambda x: (x < -1) | (x > 1), 0.0)),
}
_UNARY_UFUNCS = f"{_TOTAL} positive invert square expm1 log1p rint sign isnan isinf isfinite"
_BINARY_UFUNCS = """add subtract multiply minimum maximum hypot arctan2 logical_and logical_or
    logical_xor divide floor_divide remainder power bitwise_and bitwise_or bitwise_xor"""


def _result(found: Masked) -> Any:
    """One with no axes is a number, or `masked`."""
    return found if found.ndim else found.element(found.planes)


def _arrays(data: Any, mask: Any, is_bare: Any, fill: Any) -> Masked:
    data, mask = asarray(data), asarray(mask)
    if mask.dims != data.dims:
        mask = np.broadcast_to(mask, data.shape).copy()
    return masked(data, mask, is_bare, fill)


def _first_fill(*operands: Any) -> Any:
    found = next((one for one in operands if isinstance(one, Masked)), None)
    is_first = found is not None and not (found is operands[-1] and is_masked_constant(operands[0]))
    return found.fill if found is not None and is_first else None


def _cast(item: Any, like: Any) -> Any:
    if item.dtype.kind == "c" and like.dtype.kind != "c":
        raise Unlowered
    return item.astype(like.dtype)


def _shared_mask(source: Masked) -> Any:
    """The result of a function of one array has that array's very mask, if it has one."""
    if type(source.is_bare) is bool:
        return unmasked(source.data) if source.is_bare else source.mask
    is_shared = build.apply("invert", truth(source.is_bare))
    return perhaps_view(source.mask.copy(), source.mask, is_shared)


def _binary(name: str, a: Any, b: Any) -> Masked:
    x, y = as_masked(a), as_masked(b)
    data, mask = getattr(np, name)(x.data, y.data), x.mask | y.mask
    data = np.where(mask, _cast(x.data, data), data)
    return _arrays(data, mask, both(x.is_bare, y.is_bare), _first_fill(a, b))


def _is_unsafe(dividend: Any, divisor: Any) -> Any:
    return abs(dividend) * np.finfo(float).tiny >= abs(divisor)


def _quotient(name: str, a: Any, b: Any) -> Masked:
    x, y = as_masked(a), as_masked(b)
    data = getattr(np, name)(x.data, y.data)
    mask = ~np.isfinite(data) | x.mask | y.mask | _is_unsafe(x.data, y.data)
    data = np.where(mask, data.dtype.type(0), data)
    if np.can_cast(x.dtype, data.dtype):
        data = data + mask * x.data
    return _arrays(data, mask, False, _first_fill(a, b))


def _power(a: Any, b: Any) -> Masked:
    x, y = as_masked(a), as_masked(b)
    hidden = x.mask | y.mask
    data = np.where(hidden, x.data, np.power(x.data, y.data))
    mask = hidden | (invalid := ~np.isfinite(data))
    found = _arrays(data, mask, shrunk(mask), x.fill)
    if data.dtype.kind in "fc":
        data = np.where(invalid, found.fill_value().astype(data.dtype), data)
    return replace(found, planes=(data, found.mask))


def _compare(name: str, a: Any, b: Any) -> Masked:
    if not (isinstance(a, Masked) or is_masked_constant(a)):
        name, a, b = _MIRRORED.get(name, name), b, a
    x, y, compare = as_masked(a), as_masked(b), getattr(np, name)
    data, mask = compare(x.data, y.data), x.mask | y.mask
    if name not in _MIRRORED:
        data = np.where(mask, compare(x.mask, y.mask), data)
    fill = None if x.fill is None else x.fill_value().astype(bool)
    is_bare = x.is_bare is True and y.is_bare is True
    return _arrays(data, mask, is_bare or shrunk(mask), fill)


def _unary(name: str, a: Any) -> Masked:
    x = as_masked(a)
    data = getattr(np, name)(x.data)
    if name in _DOMAINS:
        mask, is_bare = ~np.isfinite(data) | _DOMAINS[name][0](_real(x).data) | x.mask, False
    else:
        mask, is_bare = _shared_mask(x), x.is_bare
    if np.can_cast(x.dtype, data.dtype, "same_kind"):
        data = np.where(mask, x.data.astype(data.dtype), data)
    return _arrays(data, mask, is_bare, x.fill)


def _real(x: Masked) -> Masked:
    if x.dtype.kind == "c":
        raise Unlowered
    return x


def _unary_ufunc(name: str, a: Any) -> Masked:
    x = as_masked(a)
    data, mask = getattr(np, name)(x.data), _shared_mask(x)
    if name in _DOMAINS:
        is_outside, filler = _DOMAINS[name]
        hidden = asarray(is_outside(_real(x).data) | mask)
        data = np.where(hidden, filler, data)
        mask = perhaps_view(hidden, mask, truth(shrunk(hidden)))
    return _arrays(data, mask, False, x.fill)


def _binary_ufunc(name: str, a: Any, b: Any) -> Masked:
    x, y = as_masked(a), as_masked(b)
    if x.mask is y.mask:
        raise Unlowered
    given = (one if is_number(one) else own.data for one, own in ((a, x), (b, y)))
    data, mask = getattr(np, name)(*given), x.mask | y.mask
    if name in ("divide", "floor_divide", "remainder"):
        is_unsafe = _is_unsafe(x.data, y.data)
        data, mask = np.where(is_unsafe, data.dtype.type(1), data), mask | is_unsafe
    return _arrays(data, mask, shrunk(mask), _first_fill(a, b))


def _operator(name: str, lowering: Callable[..., Any], a: Any, b: Any, /) -> Any:
    """A NumPy scalar on the left calls the ufunc, where an array gives way."""
    if is_number(a) and not is_python_number(a) and isinstance(b, Masked):
        return _binary_ufunc(name, a, b)
    return lowering(a, b)


def _entry(function: Callable[..., Masked], count: int, *fixed: Any) -> Callable[..., Any]:
    def lowering(*operands: Any) -> Any:
        if len(operands) != count:
            raise Unlowered
        if any(map(is_masked_constant, operands)) and not any(
            as_masked(one).ndim for one in operands
        ):
            return np.ma.masked
        return _result(function(*fixed, *operands))

    return lowering


def _register() -> None:
    operators = {name: _entry(_binary, 2, name) for name in ("add", "subtract", "multiply")}
    operators |= {name: _entry(_quotient, 2, name) for name in ("divide", "floor_divide")}
    operators["power"] = _entry(_power, 2)
    ENTRIES.update({f"ma.{name}": lowering for name, lowering in operators.items()})
    operators = {name: functools.partial(_operator, name, one) for name, one in operators.items()}
    operators |= {name: _entry(_compare, 2, name) for name in _COMPARISONS}
    for name, lowering in operators.items():
        lowers(Masked, f"{name}.operator")(lowering)
    for name in (*_TOTAL.split(), *_DOMAINS):
        ENTRIES[f"ma.{name}"] = _entry(_unary, 1, name)
    for name in (*_UNARY_UFUNCS.split(), *_DOMAINS):
        lowers(Masked, name)(_entry(_unary_ufunc, 1, name))
    for name in (*_BINARY_UFUNCS.split(), *_COMPARISONS):
        lowers(Masked, name)(_entry(_binary_ufunc, 2, name))


_register()


@lowers_each(Masked, "add= subtract= multiply= divide=")
def _in_place(name: str, a: Any, b: Any, /) -> Masked:
    if not isinstance(a, Masked) or is_masked_constant(b):
        raise Unlowered
    y, ufunc = as_masked(b), getattr(np, name[:-1])
    is_changed = y.is_bare is not True or ufunc is np.divide
    if is_changed and a.is_bare is not False:  # NumPy may give this one object a mask.
        raise Unlowered
    if is_changed:
        hidden = y.mask | _is_unsafe(a.data, y.data) if ufunc is np.divide else y.mask
        np.logical_or(a.mask, hidden, out=a.mask)
    neutral = y.dtype.type(ufunc in (np.multiply, np.divide))
    ufunc(a.data, np.where(a.mask, neutral, y.data), out=a.data)
    return a


def _reduced(a: Masked, data: Any, axis: Any, keepdims: Any) -> Masked:
    """A result is masked where all that went into it was."""
    is_empty = np.all(a.mask, axis, keepdims=keepdims)
    if a.is_bare is not False:
        is_empty = is_empty & current().call(operator.not_, a.is_bare)
    return _arrays(data, is_empty, a.is_bare, None)


def _count(a: Masked, axis: Any, keepdims: Any) -> Any:
    return np.sum(~a.mask, axis, keepdims=keepdims)


def _sum(a: Masked, axis: Any = None, dtype: Any = None, *, keepdims: Any = False) -> Masked:
    return _reduced(a, np.sum(a.filled(0), axis, dtype, keepdims=keepdims), axis, keepdims)


def _quantified(name: str, a: Masked, axis: Any = None, *, keepdims: Any = False) -> Masked:
    found = getattr(np, name)(a.filled(name == "all"), axis, keepdims=keepdims)
    return _reduced(a, found, axis, keepdims)


def _extreme(name: str, a: Masked, axis: Any = None, *, keepdims: Any = False) -> Masked:
    worst = (np.ma.minimum_fill_value if name == "min" else np.ma.maximum_fill_value)(a.example())
    best = getattr(np, name)(_real(a).filled(a.dtype.type(worst)), axis, keepdims=keepdims)
    found = _reduced(a, best, axis, keepdims)
    if a.is_bare or not found.ndim:
        return found
    fill = found.fill_value()
    return masked(found.filled(fill), found.mask, False, fill)


def _plain(name: str, a: Masked, axis: Any, **options: Any) -> Masked:
    data = asarray(getattr(np, name)(a.data, axis, **options))
    if data.ndim and a.fill is not None:
        raise Unlowered
    return masked(data, unmasked(data), True)


def _mean(a: Masked, axis: Any = None, *, keepdims: Any = False) -> Masked:
    if a.dtype == np.float16:
        raise Unlowered
    if a.is_bare:
        return _plain("mean", a, axis, keepdims=keepdims)
    total = _sum(a, axis, float if a.dtype.kind in "biu" else None, keepdims=keepdims)
    count = _count(a, axis, keepdims)
    if total.ndim:
        return _quotient("divide", _binary("multiply", total, 1.0), count)
    return _arrays(total.data / count, total.mask, False, None)


def _var(a: Masked, axis: Any = None, *, ddof: Any = 0, keepdims: Any = False) -> Masked:
    if _real(a).is_bare:
        return _plain("var", a, axis, ddof=ddof, keepdims=keepdims)
    count = _count(a, axis, keepdims) - ddof
    deviations = _binary("subtract", a, _mean(a, axis, keepdims=True))
    squares = replace(deviations, planes=(deviations.data * deviations.data, deviations.mask))
    found = _quotient("divide", _sum(squares, axis, keepdims=keepdims), count)
    if not found.ndim:
        return found
    mask = np.all(a.mask, axis, keepdims=keepdims) | (count <= 0)
    return masked(found.data, mask, shrunk(mask), a.fill)


def _std(a: Masked, axis: Any = None, *, ddof: Any = 0, keepdims: Any = False) -> Masked:
    return _unary("sqrt", _var(a, axis, ddof=ddof, keepdims=keepdims))


def _reduction(function: Callable[..., Masked], is_split: bool) -> Callable[..., Any]:
    """One that `is_split` needs to know whether its array is bare."""

    @functools.wraps(function)
    def lowering(a: Any, *args: Any, **kwargs: Any) -> Any:
        def reduce(one: Masked) -> Any:
            return _result(function(one, *args, **kwargs))

        if not isinstance(a, Masked):
            raise Unlowered
        return a.by_bareness(reduce) if is_split else reduce(a)

    return lowering


_REDUCTIONS: dict[str, Callable[..., Masked]] = {
    **{"sum": _sum, "mean": _mean, "var": _var, "std": _std},
    **{name: functools.partial(_quantified, name) for name in ("any", "all")},
    **{name: functools.partial(_extreme, name) for name in ("min", "max")},
}
for _name, _function in _REDUCTIONS.items():
    lowers(Masked, f"{_name} ma.{_name}")(_reduction(_function, _name not in ("sum", "any", "all")))


@lowers(Masked, ".count ma.count")
def _count_unmasked(a: Any, axis: Any = None) -> Any:
    def count(one: Masked) -> Any:
        if one.is_bare and (axis is None or one.ndim == 1):
            return one.read("size") if axis is None else asarray(_count(one, axis, False))
        return _count(one, static(axis), False)

    if not isinstance(a, Masked):
        raise Unlowered
    return a.by_bareness(count)


@lowers_each(Masked, "argmin argmax")
def _place_of_extreme(name: str, a: Any, axis: Any = None) -> Any:
    if not isinstance(a, Masked):
        raise Unlowered
    worst = np.ma.minimum_fill_value if name == "argmin" else np.ma.maximum_fill_value
    return getattr(np, name)(_real(a).filled(a.dtype.type(worst(a.example()))), axis)
