"""Python's ints, held in 64 bits: what would not fit raises OverflowError, or is replayed."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator

from numfuse.frontend.values.convert import BEYOND_64_BITS, require
from numfuse.frontend.values.storage import refuse_if
from numfuse.frontend.values.wide_ints import LARGEST as LARGEST
from numfuse.frontend.values.wide_ints import SMALLEST as SMALLEST
from numfuse.ir import dims
from numfuse.ir.dims import Dim, Symbol
from numfuse.ir.graph import Value
from numfuse.ir.types import INDEX
from numfuse.libraries.numpy.operands import FLOAT64, folded
from numfuse.ops import build
from numfuse.ops.build import apply

_EXACT: dict[str, Callable[[Dim, Dim], Dim]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
}


def _bounds(symbol: Symbol, lower: bool) -> Iterator[Dim]:
    declared = symbol.low if lower else symbol.high
    if declared is not None:
        yield declared
    if not isinstance(declared, int):
        yield SMALLEST if lower else LARGEST


def is_within(dim: Dim, low: int, high: int) -> bool:
    """Whether range analysis proves `low <= dim <= high`."""
    return all(dims.nonnegative(slack, bounds=_bounds) for slack in (high - dim, dim - low))


def bounded(value: Value, low: int, high: int) -> Value:
    """Tell range analysis of bounds that hold whatever the operands are."""
    value.low, value.high = low, high
    return value


def require_fits(holds: Value) -> None:
    require(holds, OverflowError, BEYOND_64_BITS)


def require_nonnegative(value: Value, message: str) -> None:
    if not dims.nonnegative(value.dim):
        require(folded("greater_equal", value, 0), ValueError, message)


def require_nonzero(value: Value, kind: type[Exception], message: str) -> None:
    if value.dtype != INDEX or not dims.nonnegative(value.dim - 1):
        require(folded("not_equal", value, 0), kind, message)


def checked(name: str, left: Value, right: Value) -> Value:
    """`add`, `subtract` or `multiply`."""
    if not is_within(_EXACT[name](left.dim, right.dim), SMALLEST, LARGEST):
        require_fits(apply("invert", apply(f"{name}_overflows", left, right)))
    return apply(name, left, right)


def negative(value: Value) -> Value:
    return checked("subtract", build.dim_value(0), value)


def absolute(value: Value) -> Value:
    if dims.nonnegative(value.dim):
        return value
    if not is_within(value.dim, -LARGEST, LARGEST):
        require_fits(folded("not_equal", value, SMALLEST))
    return apply("absolute", value)


def floor_divide(left: Value, right: Value) -> Value:
    require_nonzero(right, ZeroDivisionError, "integer division or modulo by zero")
    if not dims.nonnegative(right.dim) and not is_within(left.dim, -LARGEST, LARGEST):
        require_fits(
            build.any_of(folded("not_equal", right, -1), folded("not_equal", left, SMALLEST))
        )
    return apply("floor_divide", left, right)


def remainder(left: Value, right: Value) -> Value:
    require_nonzero(right, ZeroDivisionError, "integer modulo by zero")
    rest = apply("remainder", left, right)
    divisor = right.dim
    return bounded(rest, 0, divisor - 1) if isinstance(divisor, int) and divisor > 0 else rest


def bitwise_and(left: Value, right: Value) -> Value:
    masks = [dim for dim in (left.dim, right.dim) if isinstance(dim, int) and dim >= 0]
    result = apply("bitwise_and", left, right)
    return bounded(result, 0, min(masks)) if masks else result


def left_shift(value: Value, count: Value) -> Value:
    require_nonnegative(count, "negative shift count")
    if isinstance(count.dim, int) and count.dim < 63:
        return checked("multiply", value, build.dim_value(2**count.dim))
    shifted = apply("left_shift", value, count)
    if value.dim != 1 or not is_within(count.dim, SMALLEST, 62):
        require_fits(apply("equal", apply("right_shift", shifted, count), value))
    return shifted


def right_shift(value: Value, count: Value) -> Value:
    require_nonnegative(count, "negative shift count")
    shifted = apply("right_shift", value, count)
    if not isinstance(count.dim, int):
        return shifted
    low = 0 if dims.nonnegative(value.dim) else SMALLEST >> count.dim
    return bounded(shifted, low, LARGEST >> count.dim)


def power(base: Value, exponent: Value) -> Value:
    count = exponent.dim
    if isinstance(count, int) and 0 <= count <= 4:
        result = base if count else build.dim_value(1)
        for _ in range(count - 1):
            result = checked("multiply", result, base)
        return result
    if not dims.nonnegative(count):
        refuse_if(
            apply("less", exponent, 0),
            "an int to a negative power is a float, so the type of this depends on run-time values",
            "make the base a float, as in `2.0 ** k`",
        )
    if base.dim == 2:
        return left_shift(build.dim_value(1), exponent)
    result = apply("power", base, exponent)
    # A result that has wrapped around is off by at least 2**64, far more than any rounding.
    estimate = apply("power", build.cast(base, FLOAT64), build.cast(exponent, FLOAT64))
    error = apply("absolute", build.subtract(estimate, build.cast(result, FLOAT64)))
    require_fits(apply("less", error, 2.0**62))
    return result
