"""Rules for arithmetic. Where StableHLO leaves a result open, as for `1 / 0`, it is XLA's."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from numfuse.ir.graph import Value
from numfuse.ir.types import DType, arithmetic_dtype, kind_of
from numfuse.ops import build
from numfuse.ops.build import add, apply, cast, divide, multiply, select, subtract
from numfuse.ops.elementwise import Bitcast
from numfuse.ops.tools import halves
from numfuse.stablehlo.importing.parsing import decomposition
from numfuse.stablehlo.importing.sizes import agreeing
from numfuse.stablehlo.importing.terms import graph_name
from numfuse.stablehlo.importing.translation import Body, OpContext, rule

Formula = Callable[..., Value]
_SAME = "add subtract multiply maximum minimum sqrt floor ceil log tan tanh complex exp2 log2"
_RENAMED = {
    **{name: name for name in _SAME.split()},
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
    **{f"chlo.{name}": name for name in ("erf", "erfc", "sinh", "cosh", "tan")},
    **{f"chlo.a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"@mhlo.{name}": name for name in ("erf", "tan")},
    "abs": "absolute",
    "cosine": "cos",
    "exponential": "exp",
    "exponential_minus_one": "expm1",
    "is_finite": "isfinite",
    "log_plus_one": "log1p",
    "negate": "negative",
    "not": "invert",
    "round_nearest_even": "rint",
    "shift_left": "left_shift",
    "sine": "sin",
    "chlo.is_inf": "isinf",
    "chlo.lgamma": "gammaln",
    "@cpu_lgamma_ffi": "gammaln",
}
_DECOMPOSED = "bessel_i1e digamma erf_inv is_neg_inf is_pos_inf mulhi next_after polygamma zeta"
_COMPARISONS = {
    "EQ": "equal",
    "NE": "not_equal",
    "LT": "less",
    "LE": "less_equal",
    "GT": "greater",
    "GE": "greater_equal",
}


def integers(kind: str, like: DType) -> DType:
    return np.dtype(f"{kind}{like.itemsize}")


def _formula(*names: str) -> Callable[[Formula], Formula]:
    """Register a function of the operands. It gets 16-bit floats widened, and is rounded once."""

    def register(formula: Formula) -> Formula:
        @rule(*names)
        def emit(site: OpContext, *operands: Value) -> Value:
            wide = (cast(value, arithmetic_dtype(value.dtype)) for value in agreeing(*operands))
            return cast(formula(*wide), site.dtype)

        return formula

    return register


def _renamed(name: str, *operands: Value) -> Value:
    return apply(graph_name(name, operands[0]), *operands)


for _theirs, _ours in _RENAMED.items():
    _formula(_theirs)(functools.partial(_renamed, _ours))


@rule("@cpu_digamma_ffi", *(f"chlo.{name}" for name in _DECOMPOSED.split()))
def _decomposed(site: OpContext, *operands: Value) -> list[Value]:
    elements = tuple(map(_element_name, operands))
    name = "chlo.digamma" if site.name == "@cpu_digamma_ffi" else site.name
    block = decomposition(name, elements, site.operation.types[0].element)
    return Body(block, site.values).mapped(*operands)


def _element_name(value: Value) -> str:
    prefix = {"V": "bf", "u": "ui"}.get(value.dtype.kind, value.dtype.kind)
    return f"{prefix}{8 * value.dtype.itemsize}"


@_formula("divide")
def _divide(a: Value, b: Value) -> Value:
    if a.dtype.kind not in "iu":
        return divide(a, b)
    exact = a if a.dtype.kind == "u" else subtract(a, apply("fmod", a, b))
    all_ones = build.constant(np.array(-1).astype(a.dtype))
    return select(apply("equal", b, 0), all_ones, apply("floor_divide", exact, b))


@_formula("remainder")
def _remainder(a: Value, b: Value) -> Value:
    rest = apply("fmod", a, b)
    return select(apply("equal", b, 0), a, rest) if a.dtype.kind in "iu" else rest


@_formula("power")
def _power(base: Value, exponent: Value) -> Value:
    if base.dtype.kind != "i":
        return apply("power", base, exponent)
    is_negative = apply("less", exponent, 0)
    result = apply("power", base, select(is_negative, apply("bitwise_and", exponent, 1), exponent))
    is_fraction = build.all_of(is_negative, apply("not_equal", apply("absolute", base), 1))
    return select(is_fraction, 0, result)


@_formula("atan2")
def _atan2(y: Value, x: Value) -> Value:
    if y.dtype.kind != "c":
        return apply("arctan2", y, x)
    radius = apply("sqrt", add(multiply(x, x), multiply(y, y)))
    return multiply(apply("log", divide(add(x, multiply(y, 1j)), radius)), -1j)


@_formula("fma")
def _fused(*operands: Value) -> Value:
    """In float64, with what the product and the sum lose added back, as Dekker and Knuth do."""
    a, b, c = (cast(value, np.dtype(np.float64)) for value in operands)
    product = multiply(a, b)
    total = add(product, c)
    if operands[0].dtype != np.float64:
        return total
    parts = (multiply(x, y) for x in halves(a) for y in halves(b))
    lost = functools.reduce(add, parts, apply("negative", product))
    kept = subtract(total, product)
    lost = add(lost, add(subtract(product, subtract(total, kept)), subtract(c, kept)))
    matters = build.all_of(apply("isfinite", lost), apply("not_equal", lost, 0))
    return select(matters, add(total, lost), total)


@_formula("cbrt")
def _cbrt(x: Value) -> Value:
    return apply("power", x, 1 / 3) if x.dtype.kind == "c" else apply("cbrt", x)


@_formula("rsqrt")
def _rsqrt(x: Value) -> Value:
    return divide(1, apply("sqrt", x))


@_formula("chlo.square")
def _square(x: Value) -> Value:
    return multiply(x, x)


@_formula("logistic")
def _logistic(x: Value) -> Value:
    """Nothing overflows, so the derivative is finite too."""
    is_low = apply("less", _real(x), 0)
    decay = apply("exp", select(is_low, x, apply("negative", x)))
    return divide(select(is_low, decay, 1), add(decay, 1))


@_formula("sign")
def _sign(x: Value) -> Value:
    return apply("copysign", apply("sign", x), x) if x.dtype.kind == "f" else apply("sign", x)


@_formula("round_nearest_afz")
def _round_away(x: Value) -> Value:
    whole = apply("trunc", x)
    is_far = apply("greater_equal", apply("absolute", subtract(x, whole)), 0.5)
    return select(is_far, add(whole, apply("sign", x)), whole)


@_formula("real")
def _real(x: Value) -> Value:
    return apply("real", x) if x.dtype.kind == "c" else x


@_formula("imag")
def _imag(x: Value) -> Value:
    return apply("imag", x) if x.dtype.kind == "c" else build.zeros(x.type)


@_formula("chlo.conj")
def _conjugate(x: Value) -> Value:
    return apply("conjugate", x) if x.dtype.kind == "c" else x


def _shift_right(kind: str, x: Value, count: Value) -> Value:
    """In NumPy too, a count that is negative or too large shifts everything out."""
    return apply("right_shift", *(cast(value, integers(kind, x.dtype)) for value in (x, count)))


_formula("shift_right_arithmetic")(functools.partial(_shift_right, "i"))
_formula("shift_right_logical")(functools.partial(_shift_right, "u"))


@_formula("popcnt")
def _count_ones(x: Value) -> Value:
    return apply("bitwise_count", cast(x, integers("u", x.dtype)))


@_formula("count_leading_zeros")
def _count_leading_zeros(x: Value) -> Value:
    smeared = cast(x, integers("u", x.dtype))
    for power in range((8 * x.dtype.itemsize).bit_length() - 1):
        smeared = apply("bitwise_or", smeared, apply("right_shift", smeared, 2**power))
    return _count_ones(apply("invert", smeared))


def _spread(like: Value, *operands: Value) -> list[Value]:
    """Some operations also take a scalar where they take an array."""
    arrays = (value if value.ndim else build.broadcast(value, like.shape) for value in operands)
    return agreeing(like, *arrays)[1:]


@rule("clamp")
def _clamp(site: OpContext, low: Value, x: Value, high: Value) -> Value:
    low, high = _spread(x, low, high)
    return _renamed("minimum", _renamed("maximum", x, low), high)


@rule("select")
def _select(site: OpContext, condition: Value, if_true: Value, if_false: Value) -> Value:
    return select(*_spread(if_true, condition, if_true, if_false))


def total_order(x: Value) -> Value:
    """Integers in IEEE 754's order: -NaN, -inf, ..., -0.0, 0.0, ..., inf, NaN."""
    if kind_of(x.dtype) != "f":
        return x
    bits = Bitcast(integers("i", x.dtype))(x)
    mirrored = apply("bitwise_xor", bits, int(np.iinfo(bits.dtype).max))
    return select(apply("less", bits, 0), mirrored, bits)


@rule("compare")
def _compare(site: OpContext, *operands: Value) -> Value:
    if site.get("compare_type") == "TOTALORDER":
        operands = tuple(map(total_order, operands))
    return apply(_COMPARISONS[site["comparison_direction"]], *agreeing(*operands))
