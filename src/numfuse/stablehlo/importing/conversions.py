"""Rules that change the element type, or round as another type would."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from numfuse.ir.graph import Value
from numfuse.ir.types import BOOL, DType, arithmetic_dtype, kind_of
from numfuse.ops import build
from numfuse.ops.build import add, apply, cast, select, subtract
from numfuse.ops.elementwise import Bitcast
from numfuse.ops.elementwise.markers import StopGradient
from numfuse.ops.factorisations.matrices import real
from numfuse.stablehlo.importing.elementwise import integers
from numfuse.stablehlo.importing.translation import OpContext, rule


@rule("convert")
def _convert(site: OpContext, x: Value) -> Value:
    dtype = site.dtype
    x = x if dtype.kind == "c" else real(x)
    if kind_of(x.dtype) != "f" or dtype.kind not in "iu":
        return cast(x, dtype)
    # As in XLA, what is out of range saturates, and NaN is 0. Both limits are exact as floats.
    x, limits = cast(x, arithmetic_dtype(x.dtype)), np.iinfo(dtype)
    result = select(apply("less_equal", x, float(limits.min)), int(limits.min), cast(x, dtype))
    result = select(apply("greater_equal", x, float(limits.max + 1)), int(limits.max), result)
    return select(apply("isnan", x), 0, result)


def _reinterpreted(x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else Bitcast(dtype)(x)


@rule("bitcast_convert")
def _bitcast(site: OpContext, x: Value) -> Value:
    """A wider element is a last axis of narrower ones, the least significant first."""
    dtype = site.dtype
    if x.dtype == dtype:
        return x
    if {x.dtype.kind, dtype.kind} & {"c", BOOL.kind}:
        raise site.unsupported(f"from {x.dtype} to {dtype}")
    old, new = x.dtype.itemsize, dtype.itemsize
    if old == new:
        return Bitcast(dtype)(x)
    wide = np.dtype(f"u{max(old, new)}")
    bits = cast(_reinterpreted(x, integers("u", x.dtype)), wide)
    shape = (*x.shape, old // new) if old > new else x.shape
    last = len(shape) - 1
    shifts = build.multiply(cast(build.iota(shape, last), wide), 8 * min(old, new))
    if old > new:
        bits = apply("right_shift", build.broadcast(bits, shape, range(last)), shifts)
    else:
        bits = build.reduce("bitwise_or", apply("left_shift", bits, shifts), [last])
    return _reinterpreted(cast(bits, integers("u", dtype)), dtype)


@rule("reduce_precision")
def _reduce_precision(site: OpContext, x: Value) -> Value:
    """Rounds to even, then overflows to infinity or underflows to zero."""
    own = ml_dtypes.finfo(x.dtype)  # type: ignore[no-untyped-call]
    dropped, exponent_bits = own.nmant - site["mantissa_bits"], site["exponent_bits"]
    if dropped <= 0 and exponent_bits >= own.nexp:
        return x
    bits = Bitcast(integers("u", x.dtype))(x)
    if dropped > 0:
        is_odd = apply("bitwise_and", apply("right_shift", bits, dropped), 1)
        bits = add(bits, add(is_odd, 2 ** (dropped - 1) - 1))
        bits = apply("left_shift", apply("right_shift", bits, dropped), dropped)
    if exponent_bits < own.nexp:
        bias, reach, ones = 2 ** (own.nexp - 1) - 1, 2 ** (exponent_bits - 1) - 1, 2**own.nexp - 1
        exponent = apply("bitwise_and", apply("right_shift", bits, own.nmant), ones)
        zero = apply("bitwise_and", bits, 2 ** (own.bits - 1))
        infinity = apply("bitwise_or", zero, ones << own.nmant)
        bits = select(apply("greater", exponent, bias + reach), infinity, bits)
        bits = select(apply("less_equal", exponent, bias - reach), zero, bits)
    # Subtracting this zero changes nothing, and gives the result the derivative of `x`.
    rounded = subtract(Bitcast(x.dtype)(bits), subtract(StopGradient()(x), x))
    return select(apply("isfinite", x), rounded, x)
