"""Conversions between kinds of number, Python's `round`, and the methods of Python's numbers."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np

from numfuse.frontend.values.convert import (
    equal,
    float_to_int,
    python_scalar,
    require,
    scalar_or_array,
    traced,
    value_of,
)
from numfuse.frontend.values.limbs import Integer
from numfuse.frontend.values.lowerings import (
    Unlowered,
    attribute,
    implements,
    implements_once_imported,
    method,
)
from numfuse.frontend.values.tracers import Traced, TracedArray
from numfuse.frontend.values.wide_ints import Unchecked, Wide, holding
from numfuse.ir import dims
from numfuse.ir.graph import Value
from numfuse.ir.types import BOOL, DTYPES, INDEX, DType, kind_of
from numfuse.libraries.numpy import python_ints
from numfuse.libraries.numpy.operands import COMPLEX128, FLOAT64, UINT64, example, operand
from numfuse.ops import build
from numfuse.ops.build import add, apply, multiply, select, subtract
from numfuse.ops.tools import halves
from numfuse.ops.views import Window

_EXACT_POWERS_OF_TEN = 22


def only_element(item: Any, kind: type[Exception] = TypeError, message: str = "") -> Value:
    value = traced(item).value
    if not value.ndim:
        return value
    message = message or "only an array of size 1 can be converted to a Python scalar"
    require(equal(value.type.size, 1), kind, message)
    return build.view(value, Window((), (0,) * value.ndim))


def whole_number(value: Value) -> Value:
    """As Python's `int`."""
    if kind_of(value.dtype) in "fc":
        return float_to_int(value)
    if value.dtype == UINT64:
        python_ints.require_fits(apply("less_equal", value, python_ints.LARGEST))
    if value.dtype.itemsize == INDEX.itemsize:
        return build.cast(value, INDEX)
    if value.dtype == BOOL:
        return python_ints.bounded(build.cast(value, INDEX), 0, 1)
    limits = np.iinfo(value.dtype)
    return python_ints.bounded(build.cast(value, INDEX), int(limits.min), int(limits.max))


def python_number(value: Value) -> Any:
    """As `.item()`."""
    if value.dtype == UINT64:
        known = build.known(value)
        return holding(Integer.of(value)) if known is None else known.item()
    if value.dtype.kind in "iu":
        return python_scalar(whole_number(value))
    widest = {"b": BOOL, "f": FLOAT64, "c": COMPLEX128}[kind_of(value.dtype)]
    return python_scalar(build.cast(value, widest))


@implements(bool)
def _bool(item: Any, /) -> Any:
    message = (
        "The truth value of an array with no element or more than one is ambiguous. "
        "Use a.any() or a.all()"
    )
    if isinstance(item, Wide):
        return python_scalar(value_of(item, BOOL))
    value = only_element(item, ValueError, message)
    if value.dtype == INDEX and item.is_python and dims.nonnegative(value.dim - 1):
        return True
    return python_scalar(build.cast(value, BOOL))


def _as_int(item: Any) -> Any:
    if isinstance(item, Wide | Unchecked):
        return item
    value = only_element(item)
    return python_number(value) if value.dtype == UINT64 else python_scalar(whole_number(value))


@implements(int)
def _int(item: Any, /, base: Any = None) -> Any:
    if base is not None:
        raise Unlowered
    int(example(item))
    return _as_int(item)


@implements(operator.index)
def _index(item: Any, /) -> Any:
    operator.index(example(item))
    return _as_int(item)


@implements(float)
def _float(item: Any, /) -> Any:
    float(example(item))
    if isinstance(item, Wide | Unchecked):
        return python_scalar(value_of(item, FLOAT64))
    return python_scalar(build.cast(only_element(item), FLOAT64))


@implements(complex)
def _complex(real: Any = 0, imag: Any = None) -> Any:
    if imag is None:
        complex(example(real))
        return python_scalar(build.cast(only_element(real), COMPLEX128))
    complex(example(real), example(imag))
    first, second = only_element(real), only_element(imag)
    x, y = build.cast(first, FLOAT64), build.cast(second, FLOAT64)
    if second.dtype.kind == "c":
        x = subtract(x, build.cast(apply("imag", second), FLOAT64))
    if first.dtype.kind == "c":
        y = add(y, build.cast(apply("imag", first), FLOAT64))
    return python_scalar(apply("complex", x, y))


@method("item")
def _item(array: Any, /, *index: Any) -> Any:
    position = index[0] if len(index) == 1 and isinstance(index[0], tuple) else index
    if len(position) == 1:
        array = np.ravel(array)[position]
    elif position:
        if len(position) != array.ndim:
            raise ValueError("incorrect number of indices for array")
        array = array[position]
    return python_number(only_element(array, ValueError))


def _scalar_type(dtype: DType, item: Any, imag: Any = None, /) -> Any:
    if imag is not None:
        dtype.type(example(item), example(imag))
        item = _complex(item, imag)
    if isinstance(item, TracedArray) and item.ndim and item.visible_dtype == dtype:
        return item
    return scalar_or_array(value_of(item, dtype), [item])


for _dtype in DTYPES:
    implements(_dtype.type)(functools.partial(_scalar_type, _dtype))


@implements_once_imported("ml_dtypes", "bfloat16")
def _bfloat16(item: Any, /) -> Any:
    return _scalar_type(np.dtype("bfloat16"), item)


def _round_float(x: Value, digits: int) -> Value:
    """Python rounds the exact decimal value, so a tie made by scaling must be undone."""
    if not 0 <= digits <= _EXACT_POWERS_OF_TEN:
        raise Unlowered
    scale = build.constant(10.0**digits)
    scaled = multiply(x, scale)
    error = apply("negative", scaled)
    for part in halves(x):
        for other in halves(scale):
            error = add(error, multiply(part, other))
    nearest = apply("rint", scaled)
    is_tie = apply("equal", apply("absolute", subtract(scaled, nearest)), 0.5)
    nudged = apply("rint", add(scaled, multiply(apply("sign", error), 0.5)))
    rounded = apply("copysign", build.divide(select(is_tie, nudged, nearest), scale), x)
    return select(apply("less", apply("absolute", scaled), 2.0**53), rounded, x)


def _round_int(number: Any, digits: int) -> Any:
    if digits >= 0:
        return +number
    unit = 10**-digits
    quotient, rest = divmod(number, unit)
    return (quotient + (rest + (quotient & 1) > unit // 2)) * unit


@implements(round)
def _round(number: Any, ndigits: Any = None) -> Any:
    round(example(number), example(ndigits))
    number = traced(operand(number))
    if ndigits is None:
        value = number.value
        return python_scalar(
            whole_number(apply("rint", value) if value.dtype.kind == "f" else value)
        )
    digits = operator.index(ndigits)
    if not number.is_python:
        return np.round(number, digits)
    if number.dtype == FLOAT64:
        return python_scalar(_round_float(number.value, digits))
    return _round_int(number, digits)


@method("is_integer")
def _is_integer(number: Traced, /) -> Any:
    if number.dtype.kind != "f":
        return True
    return python_scalar(apply("equal", subtract(number.value, apply("floor", number.value)), 0))


@method("bit_length")
def _bit_length(number: Traced, /) -> Any:
    if isinstance(number, Wide):
        length = build.dim_value(0)
        for at, limb in enumerate(abs(number.number).limbs):
            length = select(apply("equal", limb, 0), length, add(build.bit_length(limb), 64 * at))
        return python_scalar(length)
    return python_scalar(build.bit_length(apply("absolute", whole_number(number.value))))


@method("bit_count")
def _bit_count(number: Traced, /) -> Any:
    if isinstance(number, Wide):
        counts = (whole_number(apply("bitwise_count", limb)) for limb in abs(number.number).limbs)
        return python_scalar(functools.reduce(add, counts))
    value = whole_number(number.value) if number.dtype == BOOL else number.value
    return python_scalar(whole_number(apply("bitwise_count", value)))


@attribute("numerator")
def _numerator(number: Any) -> Any:
    return +number


@attribute("denominator")
def _denominator(number: Traced) -> int:
    return 1
