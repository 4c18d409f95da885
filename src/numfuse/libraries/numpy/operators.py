"""Python's operators on arrays, NumPy scalars and Python numbers."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from numfuse.frontend.values.convert import (
    is_number,
    is_python_number,
    python_scalar,
    scalar_or_array,
    traced,
    value_of,
)
from numfuse.frontend.values.lowerings import Unlowered, implements
from numfuse.frontend.values.tracers import Traced, TracedArray
from numfuse.ir.types import BOOL, INDEX
from numfuse.libraries.numpy import formulas, wide_arithmetic
from numfuse.libraries.numpy.operands import COMPLEX128, FLOAT64, dtype_of, example, operand, static
from numfuse.libraries.numpy.python_numbers import calculate
from numfuse.libraries.numpy.ufuncs import apply_ufunc
from numfuse.ops import build

_BINARY: dict[str, np.ufunc] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
_OTHERS: dict[Callable[..., Any], np.ufunc] = {
    operator.lt: np.less,
    operator.le: np.less_equal,
    operator.eq: np.equal,
    operator.ne: np.not_equal,
    operator.gt: np.greater,
    operator.ge: np.greater_equal,
    operator.neg: np.negative,
    operator.pos: np.positive,
    operator.invert: np.invert,
    operator.inv: np.invert,
    operator.abs: np.absolute,
    abs: np.absolute,
    divmod: np.divmod,
}
UFUNC_OF: dict[Any, np.ufunc] = _OTHERS | {
    getattr(operator, f"__{prefix}{name}__"): ufunc
    for name, ufunc in _BINARY.items()
    for prefix in ("", "i")
}
_OF_COMPLEX = ("add", "subtract", "multiply", "divide", "power", "equal", "not_equal")


def _array_power(base: Any, exponent: Any, out: Any) -> Any:
    """An array's `**` calls another ufunc for a few exponents, which can change the dtype."""
    if base.dtype == BOOL and is_python_number(exponent) and dtype_of(exponent) == INDEX:
        exponent = static(exponent)
    if type(exponent) is int and exponent == 2:
        return apply_ufunc(np.square, base, out=out)
    if base.dtype.kind in "fc" and type(exponent) is int and exponent == -1:
        return apply_ufunc(np.reciprocal, base, out=out)
    if base.dtype.kind in "fc" and type(exponent) is float and exponent == 0.5:
        return apply_ufunc(np.sqrt, base, out=out)
    return apply_ufunc(np.power, base, exponent, out=out)


def _scalar_power(base: Any, exponent: Any) -> Any:
    """NumPy's real scalars call C's `pow`, without the ufunc's special case for 0.5."""
    dtype = np.result_type(example(base), example(exponent))
    if dtype.kind != "f":
        return apply_ufunc(np.power, base, exponent)
    return scalar_or_array(formulas.power(value_of(base, dtype), value_of(exponent, dtype)))


def _with_non_number(function: Callable[..., Any], *operands: Any) -> Any:
    """No number equals None or a string, and the other operators reject None."""
    if function not in (operator.eq, operator.ne) and not any(item is None for item in operands):
        raise Unlowered
    outcome = function(*map(example, operands))
    (number,) = (item for item in operands if isinstance(item, Traced))
    if not number.ndim:
        return outcome
    return scalar_or_array(build.full(number.dims, function is operator.ne, BOOL), [number])


def _operate(
    function: Callable[..., Any], ufunc: np.ufunc, *operands: Any, out: TracedArray | None = None
) -> Any:
    left, right = operands[0], operands[-1]
    if is_python_number(left) and dtype_of(left) == COMPLEX128 and is_number(right):
        # np.float64 is a float, so Python's complex takes it without asking NumPy.
        is_float = dtype_of(right) == FLOAT64 and ufunc.__name__ in _OF_COMPLEX
        operands = (left, python_scalar(traced(right).value)) if is_float else operands
    if all(map(is_python_number, operands)):
        return calculate(function, ufunc.__name__, *operands)
    has_array = any(isinstance(item, TracedArray) for item in operands)
    if not has_array and all(map(is_number, operands)):
        return _scalar_power(left, right) if ufunc is np.power else apply_ufunc(ufunc, *operands)
    if any(item is None or isinstance(item, str) for item in operands):
        if not any(isinstance(item, Traced) for item in operands):
            raise Unlowered
        return _with_non_number(function, *operands)
    is_numpys = any(is_number(item) and not is_python_number(item) for item in operands)
    if not has_array and (not is_numpys or ufunc is np.multiply):
        raise Unlowered  # A sequence's own operator, such as repetition.
    if ufunc is np.power and isinstance(left, TracedArray):
        return _array_power(left, right, out)
    return apply_ufunc(ufunc, *operands, out=out)


def _in_place(function: Callable[..., Any], ufunc: np.ufunc, target: Any, other: Any) -> Any:
    out = target if isinstance(target, TracedArray) else None
    return _operate(function, ufunc, target, other, out=out)


for _name, _ufunc in _BINARY.items():
    _function = getattr(operator, f"__{_name}__")
    implements(_function)(functools.partial(_operate, _function, _ufunc))
    implements(getattr(operator, f"__i{_name}__"))(functools.partial(_in_place, _function, _ufunc))
for _function, _ufunc in _OTHERS.items():
    implements(_function)(functools.partial(_operate, _function, _ufunc))


@implements(pow)
def _pow(base: Any, exp: Any, mod: Any = None) -> Any:
    if mod is None:
        return _operate(operator.pow, np.power, base, exp)
    operands = (base, exp, mod)
    if not all(is_python_number(item) and dtype_of(item).kind in "bi" for item in operands):
        raise Unlowered
    return wide_arithmetic.modular_power(*operands)


@implements(operator.contains)
def _contains(container: Any, item: Any) -> Any:
    if not isinstance(container, TracedArray):
        return operator.contains(example(container), example(item))
    if item is None or isinstance(item, str):
        return False
    matches = apply_ufunc(np.equal, container, operand(item))
    return python_scalar(build.reduce("bitwise_or", matches.value))
