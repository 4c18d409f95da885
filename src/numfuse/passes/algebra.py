"""Identities of elementwise operations that hold bit for bit, unless fast_math is on."""

from __future__ import annotations

import functools
import math

import numpy as np

from numfuse.ir.graph import Node, Primitive, Value
from numfuse.ir.types import BOOL, Array, DType
from numfuse.ops.elementwise import Bitcast, Cast, Elementwise, Select
from numfuse.ops.reductions import COMBINERS, identity
from numfuse.ops.views import View
from numfuse.passes.emitter import Emitter, opposite, uniform
from numfuse.passes.ranges import COMPARISONS

IDEMPOTENT = ("bitwise_and", "bitwise_or", "minimum", "maximum")
_MIRRORED = {"greater": "less", "greater_equal": "less_equal"}
_ON_BOOLS = {
    **dict.fromkeys(("add", "maximum"), "bitwise_or"),
    **dict.fromkeys(("multiply", "minimum"), "bitwise_and"),
    "not_equal": "bitwise_xor",
}
_ABSORBED_BY = {"multiply": "add", "bitwise_and": "bitwise_or", "bitwise_or": "bitwise_and"}
_DEEPEST_CHOICE = 4
_HIGHEST_POWER = 16


def simplify_elementwise(out: Emitter, op: Elementwise, *operands: Value) -> Value | None:
    name, kind = op.name, operands[0].dtype.kind
    if len(operands) == 1:
        return _unary(out, name, *operands)
    if name in _MIRRORED:
        return out.apply(_MIRRORED[name], *reversed(operands))
    if kind == "b" and name in _ON_BOOLS:
        return out.apply(_ON_BOOLS[name], *operands)
    if len(operands) > 2:
        return None
    left, right = operands
    if left is right and (same := _with_itself(out, name, left)):
        return same
    with_constant = _inexact if kind in "fc" else _integer
    if (element := uniform(right)) is not None:
        if name == "power" and out.fast_math and left.dtype.char in "fd":
            return _by_squaring(out, left, float(element))
        return with_constant(out, name, left, element)
    if (element := uniform(left)) is not None and (name in COMBINERS or name == "equal"):
        return with_constant(out, name, right, element)
    return None


def _by_squaring(out: Emitter, base: Value, exponent: float) -> Value | None:
    """A whole or half power, such as Lennard-Jones's twelfth, as a few products."""
    if not 1 <= abs(exponent) <= _HIGHEST_POWER or 2 * exponent % 1:
        return None
    if exponent < 0:
        base = out.apply("divide", out.fill(base.shape, 1, base.dtype), base)
    whole, factors = int(abs(exponent)), [out.apply("sqrt", base)] if exponent % 1 else []
    for bit in range(whole.bit_length()):
        base = out.apply("multiply", base, base) if bit else base
        factors += [base] * (whole >> bit & 1)
    return functools.reduce(functools.partial(out.apply, "multiply"), factors)


def _unary(out: Emitter, name: str, operand: Value) -> Value | None:
    match operand.producer:
        case Node(Elementwise(inner), inner_operands):
            if inner == name and name in ("negative", "invert", "conjugate"):
                return inner_operands[0]
            if name == "invert" and (other := opposite(inner, inner_operands)):
                return out.apply(other[0], *other[1])
    if operand.dtype.kind in "iub" and name in ("isnan", "isinf", "isfinite"):
        return out.fill(operand.shape, name == "isfinite", BOOL)
    return None


def _with_itself(out: Emitter, name: str, operand: Value) -> Value | None:
    if name in IDEMPOTENT:
        return operand
    if operand.dtype.kind in "fc":
        return None
    if name in COMPARISONS:
        return out.fill(operand.shape, name in ("equal", "less_equal"), BOOL)
    if name in ("subtract", "bitwise_xor"):
        return out.fill(operand.shape, 0, operand.dtype)
    return None


def _integer(out: Emitter, name: str, operand: Value, element: Array) -> Value | None:
    dtype = operand.dtype
    if name in COMBINERS and element == identity(name, dtype):
        return operand
    if name in _ABSORBED_BY and element == identity(_ABSORBED_BY[name], dtype):
        return out.fill(operand.shape, element, dtype)
    if dtype == BOOL:
        if name == "equal" and element:
            return operand
        return out.apply("invert", operand) if name in ("equal", "bitwise_xor") else None
    if name in ("subtract", "left_shift", "right_shift") and element == 0:
        return operand
    if name == "remainder" and element == 1:
        return out.fill(operand.shape, 0, dtype)
    return operand if name in ("floor_divide", "power") and element == 1 else None


def _inexact(out: Emitter, name: str, operand: Value, element: Array) -> Value | None:
    # A complex product with 1 multiplies by its zero imaginary part, which spoils infinities.
    is_real = operand.dtype.kind == "f"
    if name in ("multiply", "divide") and element == 1 and (is_real or out.fast_math):
        return operand
    if name in ("add", "subtract") and element == 0:
        # -0.0 + 0.0 is 0.0, so the zero that changes nothing is -0.0.
        subtracted = element if name == "subtract" else -element
        return operand if out.fast_math or not any(subtracted.tobytes()) else None
    if name == "multiply" and element == 0 and out.fast_math:
        return out.fill(operand.shape, 0, operand.dtype)
    if name == "divide" and (out.fast_math or (is_real and abs(math.frexp(element)[0]) == 0.5)):
        with np.errstate(all="ignore"):
            reciprocal = np.reciprocal(element)
        if np.isfinite(reciprocal):
            return out.apply(
                "multiply", operand, out.fill(operand.shape, reciprocal, element.dtype)
            )
    return None


def multiply_by_reciprocal(out: Emitter, op: Elementwise, *operands: Value) -> Value | None:
    if not out.fast_math or op.name != "divide":
        return None
    dividend, divisor = operands
    match divisor.producer:
        case Node(View() as view) if view.window.repeats and uniform(dividend) != 1:
            ones = out.fill(divisor.shape, 1, divisor.dtype)
            return out.apply("multiply", dividend, out.apply("divide", ones, divisor))
    return None


def _choice(value: Value, depth: int = _DEEPEST_CHOICE) -> bool:
    """Whether this is one of a few constants, as a status or a tag is."""
    match value.producer:
        case Node(Select(), [_, if_true, if_false]) if depth:
            return _choice(if_true, depth - 1) and _choice(if_false, depth - 1)
        case Node(Cast(), [operand]):
            return operand.dtype == BOOL
    return uniform(value) is not None


def compare_each_choice(out: Emitter, op: Primitive, *operands: Value) -> Value | None:
    """Turn `select(c, 1, 0) == 0` back into a function of `c`."""
    if not (op.name in COMPARISONS if isinstance(op, Elementwise) else op == Cast(BOOL)):
        return None
    varying = [operand for operand in operands if uniform(operand) is None]
    if len(varying) != 1 or not _choice(varying[0]):
        return None
    (chosen,) = varying
    assert chosen.producer
    condition, *choices = chosen.producer.operands
    choices = choices or [out.fill(chosen.shape, number, chosen.dtype) for number in (1, 0)]
    outcomes = [
        out.make(op, *(choice if operand is chosen else operand for operand in operands))
        for choice in choices
    ]
    return out.select(condition, *outcomes)


def simplify_select(
    out: Emitter, op: Select, condition: Value, if_true: Value, if_false: Value
) -> Value | None:
    if (truth := uniform(condition)) is not None:
        return if_true if truth else if_false
    if if_true is if_false:
        return if_true
    match condition.producer:
        case Node(Elementwise("invert"), [operand]):
            return out.select(operand, if_false, if_true)
    match if_true.producer, if_false.producer:
        case Node(Select(), [inner, first, _]), _ if inner is condition:
            return out.select(condition, first, if_false)
        case _, Node(Select(), [inner, _, second]) if inner is condition:
            return out.select(condition, if_true, second)
    if if_true.dtype != BOOL:
        return None
    if condition.ndim and (uniform(if_true) is None or uniform(if_false) is None):
        return None  # This may be `flags[mask] = True`, which must go on showing what it keeps.
    for fixed, other, taken in ((if_true, if_false, True), (if_false, if_true, False)):
        if (truth := uniform(fixed)) is not None:
            flag = condition if bool(truth) == taken else out.apply("invert", condition)
            return out.apply("bitwise_or" if truth else "bitwise_and", flag, other)
    return None


def _is_lossless(source: DType, target: DType) -> bool:
    if source.kind in "iu" and target.kind in "fc":
        return source.itemsize * 8 <= np.finfo(target).nmant + 1
    return np.can_cast(source, target, "safe")


def simplify_cast(out: Emitter, op: Cast, operand: Value) -> Value | None:
    if operand.dtype == op.dtype:
        return operand
    match operand.producer:
        case Node(Cast(), [source]) if _is_lossless(source.dtype, operand.dtype):
            # Out of range, an integer wraps around, while a float gives whatever the CPU does.
            if source.dtype == op.dtype or operand.dtype.kind in "iu" or op.dtype.kind not in "iu":
                return out.make(op, source)
    return None


def simplify_bitcast(out: Emitter, op: Bitcast, operand: Value) -> Value | None:
    match operand.producer:
        case Node(Bitcast(), [source]):
            return out.make(op, source)
    return operand if operand.dtype == op.dtype else None
