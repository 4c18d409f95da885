"""Gives a value a derivative other than that of the formula which computes it.

A formula that is good for values may be bad for slopes. `select(x == 0, 1, sin(x) / x)` is a
constant at 0, and near 0 its derivative is the difference of two huge terms. Such a lowering either
states its slopes, or names another formula for the same function.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar

from numfuse.ir.graph import Value
from numfuse.ops import build
from numfuse.ops.elementwise.markers import WithSlopes

# How many derivatives will be taken of what is being built. None: no transform is around it.
order: ContextVar[int | None] = ContextVar("order", default=None)


@contextlib.contextmanager
def at_order(count: int) -> Iterator[None]:
    token = order.set(count)
    try:
        yield
    finally:
        order.reset(token)


def with_slopes(value: Value, operands: Sequence[Value], *slopes: Callable[..., Value]) -> Value:
    """`value`, as an elementwise function of operands of its own type.

    Each slope maps `(*operands, result)` to the partial derivative for one operand. It is built
    when it is needed, so it may state slopes of its own, to any depth.
    """
    return WithSlopes(slopes)(value, *operands) if order.get() else value


def _unit(model: Value, _: Value) -> Value:
    return build.full(model.shape, 1, model.dtype)


def differentiated_as(value: Value, model: Callable[[], Value]) -> Value:
    """`value`, with every derivative of what `model` builds."""
    return with_slopes(value, [model()], _unit) if order.get() else value


def nan_where(condition: Value, value: Value) -> Value:
    """`select(condition, nan, value)`, whose slope is NaN too where a constant's would be 0."""
    factor = build.select(condition, math.nan, build.constant(1, value.dtype))
    chosen = build.select(condition, math.nan, value)
    return differentiated_as(chosen, lambda: build.multiply(value, factor))
