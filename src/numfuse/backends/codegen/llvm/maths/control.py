"""Functions that are emitted once per module, and the branches and loops inside them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from llvmlite import ir

from numfuse.backends.codegen.llvm import types
from numfuse.backends.codegen.llvm.maths.number import Complex, Number, where

Operands = Number | tuple[Number, Number]
Formula = TypeVar("Formula", bound=Callable[..., Any])


class _Attributes(ir.values.FunctionAttributes):  # type: ignore[misc]
    _known = ir.values.FunctionAttributes._known | {"willreturn", "memory(none)"}


def pack(operand: Operands) -> ir.Value:
    if isinstance(operand, Number):
        return operand.value
    first, second = operand
    return types.pair(first.builder, first.value, second.value)


def unpack(model: Number) -> Number | Complex:
    """Split a struct, held as if it were one of its parts, into a Complex."""
    if not isinstance(model.value.type, ir.LiteralStructType):
        return model
    real, imag = (model.like(model.builder.extract_value(model.value, i)) for i in (0, 1))
    return Complex(real, imag)


def _part(operand: Number | Complex) -> Number:
    return operand if isinstance(operand, Number) else operand.real


def _as_function(formula: Formula, attributes: Sequence[str]) -> Formula:
    """Emit `formula`, which gives one or two values of its first operand's dtype, as a function."""

    def define(
        symbol: str, operands: Sequence[Number | Complex], values: Sequence[ir.Value]
    ) -> ir.Function:
        signature = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        function = ir.Function(_part(operands[0]).builder.module, signature, symbol)
        function.linkage = "internal"
        function.attributes = _Attributes([*attributes, "nounwind", "willreturn", "memory(none)"])
        builder = ir.IRBuilder(function.append_basic_block())
        parameters = [
            unpack(Number(builder, part.target, part.dtype, argument))
            for part, argument in zip(map(_part, operands), function.args, strict=True)
        ]
        result = pack(formula(*parameters))
        signature.return_type = function.return_value.type = result.type
        builder.ret(result)
        return function

    @functools.wraps(formula)
    def call(*operands: Number | Complex) -> Number | Complex:
        first = _part(operands[0])
        topic = formula.__module__.rpartition(".")[2]
        symbol = f"{topic}.{formula.__name__}.{first.dtype.str[1:]}x{first.lanes}"
        values = [pack(operand) for operand in operands]
        function = first.builder.module.globals.get(symbol) or define(symbol, operands, values)
        return unpack(first.like(first.builder.call(function, values)))

    return cast(Formula, call)


def inlined(formula: Formula) -> Formula:
    """For short formulas that belong in the caller's loop."""
    return _as_function(formula, ["alwaysinline"])


def outlined(formula: Formula) -> Formula:
    """For formulas so long that a call costs little beside them."""
    return _as_function(formula, ["noinline"])


def cold(formula: Formula) -> Formula:
    """For slow paths."""
    return _as_function(formula, ["noinline", "cold"])


def _any_lane(condition: Number) -> ir.Value:
    if condition.lanes == 1:
        return condition.value
    return types.intrinsic(condition.builder, "vector.reduce.or", ir.IntType(1), [condition.value])


def patch_all(
    usual: Sequence[Number], rare: Number, compute: Callable[[], Sequence[Number]]
) -> list[Number]:
    """`usual`, with the `rare` lanes taken from `compute`, which runs only if there are any.

    The other lanes keep their value, so no result depends on its neighbours. Like `repeat`, this
    adds basic blocks, so it is for use inside a function made by one of the decorators above.
    """
    builder = rare.builder
    before = builder.block
    with builder.if_then(_any_lane(rare), likely=False):
        patched = [where(rare, new, old) for new, old in zip(compute(), usual, strict=True)]
        after = builder.block
    merged = [old.like(builder.phi(old.value.type)) for old in usual]
    for result, old, new in zip(merged, usual, patched, strict=True):
        result.value.add_incoming(old.value, before)
        result.value.add_incoming(new.value, after)
    return merged


def patch(usual: Number, rare: Number, compute: Callable[[], Number]) -> Number:
    return patch_all([usual], rare, lambda: [compute()])[0]


def repeat(
    state: Sequence[Number],
    active: Callable[..., Number],
    step: Callable[..., Sequence[Number]],
) -> list[Number]:
    """Apply `step` to each lane of `state` for as long as that lane is `active`."""
    builder = state[0].builder
    before = builder.block
    head, body, done = (builder.append_basic_block() for _ in range(3))
    builder.branch(head)
    builder.position_at_end(head)
    current = [initial.like(builder.phi(initial.value.type)) for initial in state]
    running = active(*current)
    builder.cbranch(_any_lane(running), body, done)
    builder.position_at_end(body)
    for initial, old, new in zip(state, current, step(*current), strict=True):
        old.value.add_incoming(initial.value, before)
        old.value.add_incoming(where(running, new, old).value, builder.block)
    builder.branch(head)
    builder.position_at_end(done)
    return current
