"""Operations on each element alone. Operands have equal shapes: broadcasts are explicit."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Value, primitive
from numfuse.ir.types import BOOL, INDEX, INDEX_SCALAR, Array, ArrayType, DType, require
from numfuse.ops.fusible import Pointwise

_UFUNCS = """
    add subtract multiply divide floor_divide remainder fmod power negative absolute sign
    reciprocal conjugate sqrt cbrt maximum minimum fmax fmin copysign nextafter floor ceil trunc
    rint equal not_equal less less_equal greater greater_equal isnan isinf isfinite signbit
    bitwise_and bitwise_or bitwise_xor invert left_shift right_shift gcd bitwise_count exp exp2
    expm1 log log2 log10 log1p sin cos tan arcsin arccos arctan arctan2 hypot sinh cosh tanh
    arcsinh arccosh arctanh logaddexp logaddexp2 ldexp
"""


def _power(base: Array, exponent: Array) -> Any:
    if base.dtype.kind == "f":  # As C's `pow`: `np.power` takes a scalar 0.5 to mean `sqrt`.
        return np.float_power(base, exponent).astype(base.dtype)
    # Capture checks integer exponents, but a masked element may still hold a negative one.
    return np.power(base, np.maximum(exponent, 0) if base.dtype.kind == "i" else exponent)


def _complex(real: Array, imaginary: Array) -> Array:
    joined = np.empty(real.shape, np.result_type(real.dtype, np.complex64))
    joined.real, joined.imag = real, imaginary
    return joined


def _from_math(function: Callable[[float], float]) -> Callable[[Array], Array]:
    def scalar(x: float) -> float:
        try:
            return function(x)
        except (ValueError, OverflowError):
            return math.inf

    return lambda x: np.vectorize(scalar, otypes=[np.float64])(x).astype(x.dtype)


def _overflows(function: Callable[[int, int], int]) -> Callable[[Array, Array], Array]:
    def scalar(a: int, b: int) -> bool:
        return not -(2**63) <= function(int(a), int(b)) < 2**63

    return np.vectorize(scalar, otypes=[np.bool_])


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _UFUNCS.split()},
    "power": _power,
    "real": np.real,
    "imag": np.imag,
    "complex": _complex,
    "frexp_mantissa": lambda x: np.frexp(x)[0],
    "frexp_exponent": lambda x: np.frexp(x)[1],
    "erf": _from_math(math.erf),
    "erfc": _from_math(math.erfc),
    "gammaln": _from_math(math.lgamma),
    "add_overflows": _overflows(operator.add),
    "subtract_overflows": _overflows(operator.sub),
    "multiply_overflows": _overflows(operator.mul),
}

_ON_DIMS: dict[str, Callable[..., Dim]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "floor_divide": dims.floordiv,
    "minimum": dims.minimum,
    "maximum": dims.maximum,
}
_SIMPLE = """
    add subtract multiply negative absolute maximum minimum equal not_equal less less_equal greater
    greater_equal bitwise_and bitwise_or bitwise_xor invert left_shift right_shift real imag complex
    conjugate isnan isinf isfinite signbit copysign floor ceil trunc rint fmax fmin sign
"""
_COSTS = {**dict.fromkeys(_SIMPLE.split(), 1), "divide": 4, "reciprocal": 4, "sqrt": 6}


@functools.cache
def _result_dtype(name: str, dtypes: tuple[DType, ...]) -> DType:
    with np.errstate(all="ignore"):
        return np.asarray(FUNCTIONS[name](*(np.ones(1, dtype) for dtype in dtypes))).dtype


def _is_modest(dim: Dim) -> bool:
    """Whether this looks like index arithmetic. Hashes wrap around, and must stay opaque."""
    terms = dims.terms(dim)
    small = all(len(monomial) <= 3 and abs(factor) < 2**24 for monomial, factor in terms)
    return small and len(terms) <= 8 and sum(1 for _ in dims.symbols(dim)) <= 16


@primitive
class Elementwise(Pointwise):
    """The function of this name in FUNCTIONS, on operands of one dtype.

    Only `ldexp` mixes dtypes: its exponent is int64. The `_overflows` functions take int64.
    """

    name: str

    @property
    def cost(self) -> int:
        return _COSTS.get(self.name, 20)

    def infer(self, *operands: ArrayType) -> ArrayType:
        first = operands[0]
        others = first.with_dtype(INDEX) if self.name == "ldexp" else first
        if any(operand != others for operand in operands[1:]):
            require(False, f"{self.name} of {operands}")
        return first.with_dtype(_result_dtype(self.name, tuple(item.dtype for item in operands)))

    def reference(self, *operands: Array) -> Any:
        return FUNCTIONS[self.name](*operands)

    def as_dim(self, *operands: Value) -> Dim | None:
        if operands[0].type != INDEX_SCALAR:
            return None
        arguments = [operand.dim for operand in operands]
        if self.name in _ON_DIMS:
            dim = _ON_DIMS[self.name](*arguments)
        elif self.name == "remainder" and dims.nonnegative(arguments[1] - 1):
            dim = arguments[0] - arguments[1] * dims.floordiv(*arguments)
        else:
            return None
        return dim if _is_modest(dim) else None


@primitive
class Select(Pointwise):
    def infer(self, condition: ArrayType, if_true: ArrayType, if_false: ArrayType) -> ArrayType:
        fits = if_true == if_false and condition == if_true.with_dtype(BOOL)
        require(fits, "select needs a bool condition and equal types")
        return if_true

    def reference(self, *operands: Array) -> Any:
        return np.where(*operands)


@primitive
class Cast(Pointwise):
    """As `ndarray.astype`."""

    copies_operand = True

    dtype: DType

    def infer(self, operand: ArrayType) -> ArrayType:
        return operand.with_dtype(self.dtype)

    def reference(self, operand: Array) -> Array:
        if operand.dtype.kind == "c" and self.dtype.kind not in "cb":
            operand = operand.real
        return operand.astype(self.dtype)


@primitive
class Bitcast(Pointwise):
    """The same bits, read as another integer or real dtype of the same size."""

    dtype: DType

    def infer(self, operand: ArrayType) -> ArrayType:
        require(operand.dtype.itemsize == self.dtype.itemsize, "bitcast changes the item size")
        return operand.with_dtype(self.dtype)

    def reference(self, operand: Array) -> Array:
        return operand.view(self.dtype)
