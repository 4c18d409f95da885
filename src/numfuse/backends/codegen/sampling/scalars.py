"""Scalar code with early returns, in which a sampler reads like its formula."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias

from llvmlite import ir

from numfuse.backends.codegen.llvm.builder import F64, I64, Builder, Type, Value
from numfuse.ops.effects.draws import address_of

Imports: TypeAlias = dict[str, Callable[[], int]]


def _arithmetic(name: str, is_reflected: bool = False) -> Callable[[Real, Any], Real]:
    def method(self: Real, other: Any) -> Real:
        operands = [self.value, self.code.real(other).value]
        result = getattr(self.code.builder, name)(*operands[:: -1 if is_reflected else 1])
        return Real(self.code, result)

    return method


def _comparison(relation: str) -> Callable[[Real, Any], Value]:
    def method(self: Real, other: Any) -> Value:
        return self.code.builder.fcmp_ordered(relation, self.value, self.code.real(other).value)

    return method


class Real:
    """A float64 whose operators each round once, and whose functions are the C library's."""

    def __init__(self, code: Code, value: Value) -> None:
        self.code, self.value = code, value

    __add__ = __radd__ = _arithmetic("fadd")
    __mul__ = __rmul__ = _arithmetic("fmul")
    __sub__, __rsub__ = _arithmetic("fsub"), _arithmetic("fsub", True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv"), _arithmetic("fdiv", True)
    __lt__, __le__ = _comparison("<"), _comparison("<=")
    __gt__, __ge__ = _comparison(">"), _comparison(">=")
    equals = _comparison("==")

    def __neg__(self) -> Real:
        return Real(self.code, self.code.builder.fneg(self.value))

    def __pow__(self, other: Real) -> Real:
        return self.map("pow", other)

    def map(self, name: str, *others: Any) -> Real:
        code = self.code
        if name in ("sqrt", "floor", "ceil", "fabs"):  # These have only one right answer.
            return Real(code, code.builder.call_named(f"llvm.{name}.f64", F64, self.value))
        rest = (code.real(other).value for other in others)
        return Real(code, code.call(name, F64, self.value, *rest))

    def log(self) -> Real:
        return self.map("log")

    def exp(self) -> Real:
        return self.map("exp")

    def sqrt(self) -> Real:
        return self.map("sqrt")

    def floor(self) -> Real:
        return self.map("floor")

    def is_nan(self) -> Value:
        return self.code.builder.not_(self.equals(self))

    def whole(self) -> Value:
        """What does not fit gives the least int64, as on x86-64."""
        builder = self.code.builder
        fits = self.map("fabs") < 2.0**63
        return builder.wrap(builder.select(fits, builder.fptosi(self.value, I64), I64(-(2**63))))


class Outcome:
    """The result of a piece of code that may end in several places."""

    value: Value

    def __init__(self, builder: Builder) -> None:
        self._builder, self.after = builder, builder.append_basic_block("drawn")
        self.ways: list[tuple[Value, Any]] = []

    def give(self, result: Real | Value) -> None:
        self.ways.append(
            (result.value if isinstance(result, Real) else result, self._builder.block)
        )
        self._builder.branch(self.after)

    def give_if(self, condition: Value, result: Real | Value, likely: bool | None = None) -> None:
        with self._builder.if_then(condition, likely=likely):
            self.give(result)


class Code:
    def __init__(self, builder: Builder, imports: Imports) -> None:
        self.builder, self.imports = builder, imports

    def real(self, item: Any) -> Real:
        if isinstance(item, Real):
            return item
        if isinstance(item, int | float):
            return Real(self, F64(float(item)))
        return Real(self, item if item.type == F64 else self.builder.sitofp(item, F64))

    def choose(self, condition: Value, if_true: Any, if_false: Any) -> Real:
        sides = (self.real(side).value for side in (if_true, if_false))
        return Real(self, self.builder.select(condition, *sides))

    def call(self, name: str, result: Type, *arguments: Value | int) -> Value:
        """One of NumPy's C functions, or of the C library's. LLVM is not told which it is."""
        self.imports[f"numpy_{name}"] = partial(address_of, name)
        return self.builder.call_named(f"numpy_{name}", result, *arguments)

    def table(self, find: Callable[[], int]) -> Value:
        """A pointer to data that is found when the program is loaded."""
        name = f"numpy_{find.__name__}"
        self.imports[name] = find
        module = self.builder.module
        if name not in module.globals:
            data = ir.GlobalVariable(module, ir.ArrayType(I64, 0), name)
            data.global_constant = True
        return self.builder.offset(module.globals[name], 0)

    @contextlib.contextmanager
    def outcome(self) -> Iterator[Outcome]:
        """Every path through the block ends in `give`."""
        builder = self.builder
        yield (outcome := Outcome(builder))
        if not builder.block.is_terminated:
            builder.unreachable()
        builder.position_at_end(outcome.after)
        phi = builder.phi(outcome.ways[0][0].type)
        for way in outcome.ways:
            phi.add_incoming(*way)
        outcome.value = builder.wrap(phi)

    @contextlib.contextmanager
    def retrying(self) -> Iterator[Callable[[Value], None]]:
        """The block starts again at its end, and wherever it rejects on a condition."""
        builder = self.builder
        head = builder.append_basic_block("attempt")
        builder.branch(head)
        builder.position_at_end(head)

        def reject_if(condition: Value) -> None:
            with builder.if_then(condition):
                builder.branch(head)

        yield reject_if
        if not builder.block.is_terminated:
            builder.branch(head)
