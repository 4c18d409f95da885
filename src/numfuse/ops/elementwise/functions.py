"""Every elementwise function, as one record each. `Ufunc` describes the fields.

    define("exp", {"f": exponential.exp, "c": elementary.exp}, slope(lambda x, y: y))

says that `exp` is `np.exp`, that back ends compute it with those two formulas for floats and for
complex numbers, and that its slope is its own result. Passes, transforms and back ends read the
record, so a new function needs nothing but a record here and a formula in `maths`.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Value
from numfuse.ir.types import Array
from numfuse.ops.build import add, apply, divide, multiply, select, subtract
from numfuse.ops.elementwise import FUNCTIONS, Ufunc, spans, stepwise
from numfuse.ops.elementwise import derivatives as d
from numfuse.ops.elementwise.derivatives import run, slope, symmetric
from numfuse.ops.elementwise.maths import (
    basic,
    exponential,
    floating,
    integer,
    logarithm,
    powers,
    signs,
    special,
    trigonometric,
)
from numfuse.ops.elementwise.maths import complex_arithmetic as arithmetic
from numfuse.ops.elementwise.maths import complex_elementary as elementary
from numfuse.ops.elementwise.maths.complex_arithmetic import by_parts
from numfuse.ops.elementwise.maths.number import Complex, Formula, Number
from numfuse.ops.elementwise.special import digamma, negative, square

_LN2 = math.log(2)
_ERF_SLOPE = 2 / math.sqrt(math.pi)


def define(name: str, *fields: Any, reference: Formula | None = None, **facts: Any) -> None:
    """Enter a record. Its reference is NumPy's function of that name, unless one is given."""
    FUNCTIONS[name] = Ufunc(name, reference or getattr(np, name), *fields, **facts)


_exact = functools.partial(define, ulps=0)
_simple = functools.partial(define, ulps=0, cost=1)
_rounded = functools.partial(define, ulps=0.5, cost=1)
_in_scipy = functools.partial(define, is_in_scipy=True)


def _same(x: Number) -> Number:
    return x


def _always(truth: bool) -> Formula:
    return lambda x: x.equals(x).lift(truth)


def _modulo(a: Dim, b: Dim) -> Dim | None:
    return a - b * dims.floordiv(a, b) if dims.nonnegative(b - 1) else None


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
    return np.vectorize(lambda a, b: not -(2**63) <= function(int(a), int(b)) < 2**63, [np.bool_])


def _on_words(function: Callable[..., int]) -> Callable[..., Array]:
    return np.vectorize(lambda *words: function(*map(int, words)), [np.uint64])


def _erfcx(x: Array) -> Any:
    """Below zero SciPy rounds `x**2`, at a cost of hundreds of ULP, so here it is split."""
    from scipy.special import erfcx  # SciPy is slow to import.

    size = abs(x.astype(np.float64))
    head = np.floor(np.minimum(size, 28) * 64) / 64
    growth = np.exp(head * head) * np.exp((size - head) * (size + head))
    return np.where(x < 0, 2 * growth - erfcx(size), erfcx(size)).astype(x.dtype)


def _erfcx_slope(x: Value, y: Value) -> Value:
    """`2 x y - 2 / sqrt(pi)` cancels as `x` grows. A continued fraction does not."""
    is_far = apply("greater", x, 3)
    fraction = far = select(is_far, x, 3)
    for level in range(32, 1, -1):
        fraction = add(far, divide(level / 2, fraction))
    near = subtract(multiply(add(x, x), y), _ERF_SLOPE)
    return select(is_far, negative(divide(y, fraction)), near)


# The records are laid out by hand, so that each takes a line or two.
# fmt: off

# Arithmetic
_rounded("add", {"b": operator.or_, "iuf": operator.add, "c": by_parts(operator.add)},
         symmetric(d.unchanged), span=spans.add, on_dims=operator.add)
_rounded("subtract", {"biuf": operator.sub, "c": by_parts(operator.sub)},
         d.difference, span=spans.subtract, on_dims=operator.sub)
_rounded("multiply", {"biuf": operator.mul, "c": arithmetic.multiply},
         d.product, span=spans.multiply, on_dims=operator.mul)
_rounded("divide", {"f": operator.truediv, "c": arithmetic.divide}, d.quotient, cost=4)
_rounded("reciprocal", {"biu": integer.reciprocal, "f": lambda x: 1 / x,
                        "c": arithmetic.reciprocal}, d.reciprocal, cost=4)
_exact("floor_divide", {"biu": integer.floor_divide, "f": floating.floor_divide},
       stepwise, span=spans.floor_divide, on_dims=dims.floordiv)
_exact("remainder", {"biu": integer.remainder, "f": floating.remainder},
       d.partials(d.unchanged, d.remainder_by_divisor), span=spans.remainder, on_dims=_modulo)
_exact("fmod", {"biu": integer.fmod, "f": floating.fmod},
       d.partials(d.unchanged, d.fmod_by_divisor))
_exact("gcd", {"biu": integer.gcd})
_simple("negative", {"biuf": operator.neg, "c": by_parts(operator.neg)},
        lambda x, y, tangent: negative(tangent), on_dims=operator.neg)
_rounded("absolute", {"biuf": abs, "c": arithmetic.absolute}, d.absolute)
_simple("sign", {"biu": integer.sign, "f": floating.sign, "c": arithmetic.sign}, d.sign)
# These take int64.
_exact("add_overflows", {"i": integer.add_overflows}, reference=_overflows(operator.add))
_exact("subtract_overflows", {"i": integer.subtract_overflows}, reference=_overflows(operator.sub))
_exact("multiply_overflows", {"i": integer.multiply_overflows}, reference=_overflows(operator.mul))
# These are for uint64, and `divide_wide` takes the two halves of a number and then its divisor.
_exact("multiply_high", {"u": integer.multiply_high}, cost=4,
       reference=_on_words(lambda a, b: a * b >> 64))
_exact("divide_wide", {"u": integer.divide_wide}, cost=40,
       reference=_on_words(lambda high, low, by: (high << 64 | low) // by if high < by else 0))
# Graphs never hold this one. Code generators use it for sums of products.
MULTIPLY_ADD = Ufunc("multiply_add", lambda a, b, c: a * b + c, {
    "b": lambda a, b, c: (a & b) | c, "iuf": basic.fma, "c": arithmetic.multiply_add})

# Order
_simple("equal", {"biuf": Number.equals, "c": arithmetic.equal})
_simple("not_equal", {"biuf": Number.differs, "c": lambda a, b: ~arithmetic.equal(a, b)})
_simple("less", {"biuf": operator.lt, "c": arithmetic.less})
_simple("less_equal", {"biuf": operator.le, "c": arithmetic.less_equal})
_simple("greater", {"biuf": operator.gt, "c": lambda a, b: arithmetic.less(b, a)})
_simple("greater_equal", {"biuf": operator.ge, "c": lambda a, b: arithmetic.less_equal(b, a)})
_simple("maximum", {"biu": integer.maximum, "f": floating.maximum, "c": arithmetic.maximum},
        symmetric(d.maximum), span=spans.maximum, on_dims=dims.maximum)
_simple("minimum", {"biu": integer.minimum, "f": floating.minimum, "c": arithmetic.minimum},
        symmetric(d.minimum), span=spans.minimum, on_dims=dims.minimum)
_simple("fmax", {"biu": integer.maximum, "f": floating.fmax, "c": arithmetic.fmax},
        symmetric(d.extreme_of_numbers))
_simple("fmin", {"biu": integer.minimum, "f": floating.fmin, "c": arithmetic.fmin},
        symmetric(d.extreme_of_numbers))

# Bits
_simple("bitwise_and", {"biu": operator.and_}, span=spans.bitwise_and)
_simple("bitwise_or", {"biu": operator.or_})
_simple("bitwise_xor", {"biu": operator.xor})
_simple("invert", {"biu": operator.invert})
_simple("left_shift", {"biu": integer.left_shift})
_simple("right_shift", {"biu": integer.right_shift}, span=spans.right_shift)
_exact("bitwise_count", {"biu": lambda x: abs(x).call("popcnt").astype(np.uint8)})

# The parts of floats and of complex numbers
_simple("floor", {"biu": _same, "f": basic.floor}, stepwise)
_simple("ceil", {"biu": _same, "f": lambda x: x.call("ceil")}, stepwise)
_simple("trunc", {"biu": _same, "f": basic.trunc}, stepwise)
_simple("rint", {"biu": _same, "f": basic.rint, "c": by_parts(basic.rint)}, stepwise)
_simple("isnan", {"biu": _always(False), "f": signs.isnan, "c": arithmetic.has_nan})
_simple("isinf", {"biu": _always(False), "f": signs.isinf, "c": arithmetic.has_inf})
_simple("isfinite", {"biu": _always(True), "f": signs.isfinite, "c": arithmetic.is_finite})
_simple("signbit", {"f": signs.signbit})
_simple("copysign", {"f": signs.copysign}, d.partials(d.copysign, stepwise))
_exact("nextafter", {"f": floating.nextafter}, d.partials(d.unchanged, stepwise))
_exact("ldexp", {"f": floating.ldexp}, lambda x, n, y, tangent, _: apply("ldexp", tangent, n))
_exact("frexp_mantissa", {"f": lambda x: floating.frexp(x)[0]},
       d.mantissa, reference=lambda x: np.frexp(x)[0])
_exact("frexp_exponent", {"f": lambda x: floating.frexp(x)[1].astype(np.int32)},
       reference=lambda x: np.frexp(x)[1])
_simple("real", {"biuf": _same, "c": lambda z: z.real}, d.linear("real"))
_simple("imag", {"biuf": lambda x: x.lift(0), "c": lambda z: z.imag}, d.linear("imag"))
_simple("conjugate", {"biuf": _same, "c": arithmetic.conjugate}, d.linear("conjugate"))
_simple("complex", {"f": Complex}, d.joined, reference=_complex)

# Powers and logarithms
_rounded("sqrt", {"f": basic.sqrt, "c": elementary.sqrt}, run(lambda x, y: [add(y, y)]), cost=6)
define("cbrt", {"f": powers.cbrt}, run(lambda x, y: [multiply(square(y), 3)]))
define("hypot", {"f": floating.hypot}, symmetric(d.hypot))
define("power", {"biu": integer.power, "f": powers.power, "c": elementary.power},
       d.partials(d.power_by_base, d.power_by_exponent), reference=_power)
define("exp", {"f": exponential.exp, "c": elementary.exp}, slope(lambda x, y: y))
define("exp2", {"f": exponential.exp2, "c": elementary.exp2}, slope(lambda x, y: multiply(y, _LN2)))
define("expm1", {"f": exponential.expm1, "c": elementary.expm1},
       slope(lambda x, y: apply("exp", x)))
define("log", {"f": logarithm.log, "c": elementary.log}, run(lambda x, y: [x]))
define("log2", {"f": logarithm.log2, "c": elementary.log2}, d.logarithm(2))
define("log10", {"f": logarithm.log10, "c": elementary.log10}, d.logarithm(10))
define("log1p", {"f": logarithm.log1p, "c": elementary.log1p}, run(lambda x, y: [add(x, 1)]))
define("logaddexp", {"f": logarithm.logaddexp}, symmetric(d.logaddexp(math.e)))
define("logaddexp2", {"f": logarithm.logaddexp2}, symmetric(d.logaddexp(2)))

# Circular and hyperbolic functions
define("sin", {"f": trigonometric.sin, "c": elementary.sin}, slope(lambda x, y: apply("cos", x)))
define("cos", {"f": trigonometric.cos, "c": elementary.cos},
       slope(lambda x, y: negative(apply("sin", x))))
define("tan", {"f": trigonometric.tan, "c": elementary.tan}, slope(d.tan_slope))
define("arcsin", {"f": trigonometric.arcsin, "c": elementary.arcsin}, run(d.arcsin_run))
define("arccos", {"f": trigonometric.arccos, "c": elementary.arccos},
       lambda x, y, tangent: run(d.arcsin_run)(x, y, negative(tangent)))
define("arctan", {"f": trigonometric.arctan, "c": elementary.arctan}, d.arctan)
define("arctan2", {"f": trigonometric.arctan2}, d.partials(d.angle_by_rise, d.angle_by_run))
define("sinh", {"f": exponential.sinh, "c": elementary.sinh}, slope(lambda x, y: apply("cosh", x)))
define("cosh", {"f": exponential.cosh, "c": elementary.cosh}, slope(lambda x, y: apply("sinh", x)))
define("tanh", {"f": exponential.tanh, "c": elementary.tanh}, slope(d.tanh_slope))
define("arcsinh", {"f": logarithm.arcsinh, "c": elementary.arcsinh}, run(d.arcsinh_run))
define("arccosh", {"f": logarithm.arccosh, "c": elementary.arccosh}, run(d.arccosh_run))
define("arctanh", {"f": logarithm.arctanh, "c": elementary.arctanh}, run(d.arctanh_run))

# Special functions
_in_scipy("erf", {"f": special.erf},
          slope(lambda x, y: multiply(d.gaussian(x), _ERF_SLOPE)), reference=_from_math(math.erf))
_in_scipy("erfc", {"f": special.erfc}, slope(lambda x, y: multiply(d.gaussian(x), -_ERF_SLOPE)),
          reference=_from_math(math.erfc))
_in_scipy("erfcx", {"f": special.erfcx}, slope(_erfcx_slope), reference=_erfcx)
define("gammaln", {"f": special.gammaln},
       slope(lambda x, y: digamma(x)), reference=_from_math(math.lgamma))
