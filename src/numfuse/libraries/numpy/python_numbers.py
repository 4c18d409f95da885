"""Operators whose operands are all Python numbers, with Python's results and errors."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from numfuse.frontend.values.convert import python_scalar, require, value_of
from numfuse.frontend.values.storage import refuse_if
from numfuse.frontend.values.tracers import Traced
from numfuse.frontend.values.wide_ints import Unchecked, Wide
from numfuse.ir import dims
from numfuse.ir.graph import Value
from numfuse.ir.types import BOOL, INDEX, DType
from numfuse.libraries.numpy import formulas, python_complex, python_ints, wide_arithmetic
from numfuse.libraries.numpy.operands import COMPLEX128, FLOAT64, dtype_of, example, folded
from numfuse.libraries.numpy.python_ints import is_within, require_nonzero
from numfuse.libraries.numpy.wide_arithmetic import is_huge
from numfuse.ops import build
from numfuse.ops.build import apply, select

_WIDTHS = (BOOL, INDEX, FLOAT64, COMPLEX128)
_EXACT_IN_FLOAT = 2**53


def as_python(item: Any, dtype: DType) -> Value:
    """A number, converted to the dtype that holds one of Python's types."""
    return wide_arithmetic.int64_of(item) if dtype == INDEX else value_of(item, dtype)


def forbid(fault: Value, kind: type[Exception], message: str) -> None:
    require(folded("invert", fault), kind, message)


def require_in_range(result: Value, *operands: Value, message: str = "math range error") -> Value:
    """Python raises OverflowError where finite operands give an infinite result."""
    finite = [folded("isfinite", operand) for operand in operands]
    forbid(build.all_of(apply("isinf", result), *finite), OverflowError, message)
    return result


def _dividing(name: str, left: Value, right: Value) -> Value:
    require_nonzero(right, ZeroDivisionError, "division by zero")
    return apply(name, left, right)


def _true_divide_ints(left: Any, right: Any) -> Any:
    if isinstance(right, Wide | Unchecked) or is_huge(right):
        divisor = value_of(right, FLOAT64)
    else:
        divisor = as_python(right, INDEX)
    require_nonzero(divisor, ZeroDivisionError, "division by zero")
    return python_scalar(build.divide(value_of(left, FLOAT64), build.cast(divisor, FLOAT64)))


def is_fraction(value: Value) -> Value:
    if (known := build.known(value)) is not None:
        return build.constant(np.floor(known) < known)
    return apply("less", apply("floor", value), value)


def power_faults(base: Value, exponent: Value) -> tuple[Value, Value]:
    """Whether a real power divides by zero, and whether it has no real result."""

    def is_negative(value: Value) -> Value:
        return build.all_of(folded("less", value, 0), folded("isfinite", value))

    divides = build.all_of(is_negative(exponent), folded("equal", base, 0))
    return divides, build.all_of(is_fraction(exponent), is_negative(base))


def real_power(base: Value, exponent: Value) -> Value:
    result, known = formulas.power(base, exponent), build.known(exponent)
    if known is not None and -0.5 <= known <= 1:
        return result
    return require_in_range(result, base, exponent, message="Numerical result out of range")


def _float_power(base: Value, exponent: Value) -> Value:
    divides, is_complex = power_faults(base, exponent)
    forbid(divides, ZeroDivisionError, "0.0 cannot be raised to a negative power")
    if found := build.overridden("python_power", base, exponent):
        return require_in_range(found, base, exponent, message="Numerical result out of range")
    refuse_if(
        is_complex,
        "a negative number to a fractional power is complex, so the type of this depends on "
        "run-time values",
        "use `math.pow` or `np.power`, or make the base complex",
    )
    return real_power(base, exponent)


def _complex_power(base: Value, exponent: Value) -> Value:
    is_unsuited = build.any_of(
        folded("less", folded("real", exponent), 0),
        folded("not_equal", folded("imag", exponent), 0),
    )
    message = "0.0 to a negative or complex power"
    forbid(build.all_of(is_unsuited, folded("equal", base, 0)), ZeroDivisionError, message)
    known, most = build.known(exponent), python_complex.LARGEST_SQUARED
    if known is not None and known != 0 and known.item() in range(-most, most + 1):
        return python_complex.whole_power(base, int(known.real))
    return python_complex.unless_infinite(formulas.power(base, exponent))


_Table = dict[str, Callable[..., Value]]


def _plain(*names: str) -> _Table:
    return {name: functools.partial(apply, name) for name in names}


_ARITHMETIC: dict[DType, _Table] = {
    BOOL: _plain("bitwise_and", "bitwise_or", "bitwise_xor"),
    INDEX: {
        **_plain("bitwise_or", "bitwise_xor", "invert"),
        "add": functools.partial(python_ints.checked, "add"),
        "subtract": functools.partial(python_ints.checked, "subtract"),
        "multiply": functools.partial(python_ints.checked, "multiply"),
        "floor_divide": python_ints.floor_divide,
        "remainder": python_ints.remainder,
        "power": python_ints.power,
        "bitwise_and": python_ints.bitwise_and,
        "left_shift": python_ints.left_shift,
        "right_shift": python_ints.right_shift,
        "negative": python_ints.negative,
        "absolute": python_ints.absolute,
        "positive": lambda x: x,
    },
    FLOAT64: {
        **_plain("add", "subtract", "multiply", "negative", "absolute"),
        "positive": lambda x: x,
        "divide": functools.partial(_dividing, "divide"),
        "floor_divide": functools.partial(_dividing, "floor_divide"),
        "remainder": functools.partial(_dividing, "remainder"),
        "power": _float_power,
    },
    COMPLEX128: {
        **_plain("negative"),
        "positive": lambda x: x,
        "absolute": lambda z: require_in_range(apply("absolute", z), z),
        "power": _complex_power,
    },
}


def _compare_ints(name: str, left: Any, right: Any) -> Any:
    def outcome(a: int, b: int) -> bool:
        return bool(getattr(np, name)(a, b))

    if Wide in (type(left), type(right)):
        return wide_arithmetic.compare(name, left, right)
    if is_huge(left) or is_huge(right):
        return outcome(example(left), example(right))
    a, b = as_python(left, INDEX), as_python(right, INDEX)
    excess = a.dim - b.dim
    impossible = {
        -1: dims.nonnegative(excess),
        0: dims.nonnegative(excess - 1) or dims.nonnegative(-excess - 1),
        1: dims.nonnegative(-excess),
    }
    outcomes = {outcome(sign, 0) for sign in impossible if not impossible[sign]}
    return outcomes.pop() if len(outcomes) == 1 else python_scalar(apply(name, a, b))


def _compare_exactly(name: str, whole: Any, other: Value) -> Value:
    """Compare an int with a float or complex number. Rounding the int can only make a tie."""
    rounded = value_of(whole, other.dtype)
    result, known = apply(name, rounded, other), build.known(other)
    exact = whole.value.dim if isinstance(whole, Traced) else whole
    if is_within(exact, -_EXACT_IN_FLOAT, _EXACT_IN_FLOAT):
        return result
    if known is not None and not _EXACT_IN_FLOAT <= abs(known) < math.inf:
        return result
    tie: Any
    if isinstance(whole, Traced):
        real = build.cast(other, FLOAT64)
        fitting = apply(name, whole.value, build.cast(real, INDEX))
        tie = select(apply("less", real, 2.0**63), fitting, bool(getattr(np, name)(0, 1)))
    else:
        tie = bool(getattr(np, name)(whole, int(float(whole))))
    return select(apply("equal", rounded, other), tie, result)


def _compare(name: str, dtype: DType, left: Any, right: Any) -> Any:
    if dtype == INDEX:
        return _compare_ints(name, left, right)
    if dtype_of(right) == INDEX:
        mirrored = (
            name.replace("less", "greater") if "less" in name else name.replace("greater", "less")
        )
        name, left, right = mirrored, right, left
    if dtype_of(left) == INDEX:
        return python_scalar(_compare_exactly(name, left, value_of(right, dtype)))
    return python_scalar(apply(name, value_of(left, dtype), value_of(right, dtype)))


def _simplest(item: Any) -> Any:
    is_plain = isinstance(item, Traced) and not isinstance(item, Wide | Unchecked)
    return python_scalar(item.value) if is_plain else item


def calculate(function: Callable[..., Any], name: str, *operands: Any) -> Any:
    """Apply the operator `function`, whose ufunc is called `name`."""
    operands = tuple(map(_simplest, operands))
    if not any(isinstance(item, Traced) for item in operands):
        return function(*operands)
    dtype = max(map(dtype_of, operands), key=_WIDTHS.index)
    if name == "divmod":
        quotient = calculate(operator.floordiv, "floor_divide", *operands)
        return quotient, calculate(operator.mod, "remainder", *operands)
    if dtype == BOOL and name not in _ARITHMETIC[BOOL]:
        dtype = INDEX
    if name == "power" and dtype == INDEX and not is_huge(operands[1]):
        dtype = FLOAT64 if dims.nonnegative(-1 - as_python(operands[1], INDEX).dim) else INDEX
    if name in formulas.COMPARISONS and (dtype != COMPLEX128 or name in ("equal", "not_equal")):
        return _compare(name, dtype, *operands)
    if dtype == COMPLEX128 and name in python_complex.OPERATORS:
        values = (as_python(x, dtype if dtype_of(x) == dtype else FLOAT64) for x in operands)
        return python_scalar(python_complex.operate(name, *values))
    if dtype == INDEX and name == "divide":
        return _true_divide_ints(*operands)
    if name not in _ARITHMETIC[dtype]:
        return function(*map(example, operands))  # Raises Python's own TypeError.
    if dtype == INDEX:
        return wide_arithmetic.operate(name, _ARITHMETIC[INDEX], operands)
    return python_scalar(_ARITHMETIC[dtype][name](*(as_python(x, dtype) for x in operands)))
