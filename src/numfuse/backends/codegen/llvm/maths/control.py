"""Functions that are emitted once per module, and the branches and loops inside them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from numfuse.backends.codegen.llvm import types
from numfuse.backends.codegen.llvm.lines import LineBuilder
from numfuse.backends.codegen.llvm.maths.register import Register
from numfuse.ops.elementwise.maths.number import Complex, Formula, Number, where


class _Attributes(ir.values.FunctionAttributes):  # type: ignore[misc]
    _known = ir.values.FunctionAttributes._known | {"willreturn", "memory(none)"}


def pure_attributes(hints: Sequence[str]) -> Any:
    """Of a function whose result depends on its arguments alone."""
    return _Attributes([*hints, "nounwind", "willreturn", "memory(none)"])


def pack(operand: Number | tuple[Any, Any]) -> ir.Value:
    if isinstance(operand, Number):
        return operand.value
    first, second = operand
    return types.pair(first.builder, first.value, second.value)


def unpack(model: Register) -> Number | Complex:
    """Split a struct, held as if it were one of its parts, into a Complex."""
    if not isinstance(model.value.type, ir.LiteralStructType):
        return model
    real, imag = (model.like(model.builder.extract_value(model.value, i)) for i in (0, 1))
    return Complex(real, imag)


def subroutine(
    first: Register, formula: Formula, hints: Sequence[str], operands: Sequence[Any]
) -> Number | Complex:
    """Call an internal function of the module, which is defined on its first use."""
    module, topic = first.builder.module, formula.__module__.rpartition(".")[2]
    symbol = f"{topic}.{formula.__name__}.{first.dtype.str[1:]}x{first.lanes}"
    values = [pack(operand) for operand in operands]
    if symbol not in module.globals:
        signature = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        function = ir.Function(module, signature, symbol)
        function.linkage = "internal"
        function.attributes = pure_attributes(hints)
        builder = LineBuilder(function.append_basic_block())
        parts = (item.real if isinstance(item, Complex) else item for item in operands)
        parameters = [
            unpack(type(first)(builder, first.target, part.dtype, argument))
            for part, argument in zip(parts, function.args, strict=True)
        ]
        result = pack(formula(*parameters))
        signature.return_type = function.return_value.type = result.type
        builder.ret(result)
    return unpack(first.like(first.builder.call(module.globals[symbol], values)))


def _any_lane(condition: Register) -> ir.Value:
    if condition.lanes == 1:
        return condition.value
    return types.intrinsic(condition.builder, "vector.reduce.or", ir.IntType(1), [condition.value])


def patch(
    rare: Register, usual: Sequence[Register], compute: Callable[[], Sequence[Register]]
) -> list[Register]:
    """The lanes that are not rare keep their value, so no result depends on its neighbours."""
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


def repeat(
    first: Register, state: Sequence[Register], active: Formula, step: Formula, most: int
) -> list[Register]:
    builder = first.builder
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
