"""Functions over a program's slots and scalars, and the contexts that carry those to threads."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from llvmlite import ir

from numfuse.backends.codegen.llvm import types
from numfuse.backends.codegen.llvm.builder import I64, POINTER, VOID, Builder, Type, Value, define
from numfuse.backends.codegen.llvm.evaluator import CodeOptions, Environment
from numfuse.ir.dims import Symbol
from numfuse.loops.ir.expressions import Slot, dtype_of

_FIELD_BYTES = 16  # Holds any scalar.


def scalar_type(symbol: Symbol) -> Type:
    return types.register_type(dtype_of(symbol), 1)


@dataclass(frozen=True)
class Captures:
    """What a function takes from the program."""

    slots: Sequence[Slot]
    symbols: Sequence[Symbol]

    @property
    def types(self) -> list[Type]:
        return [*[POINTER] * len(self.slots), *map(scalar_type, self.symbols)]

    def values(self, frame: Environment) -> list[Value]:
        return [*map(frame.pointer, self.slots), *(frame.symbols[item] for item in self.symbols)]

    def frame(self, builder: Builder, options: CodeOptions, values: Sequence[Value]) -> Environment:
        """A frame in which the slots and symbols have these values. Any more are ignored."""
        pointers = dict(zip(self.slots, values, strict=False))
        symbols = dict(zip(self.symbols, values[len(self.slots) :], strict=False))
        return Environment(builder, options, symbols, pointers.__getitem__, {})

    def define(
        self, caller: Environment, name: str, indexes: int, attributes: Iterable[str] = ()
    ) -> tuple[Environment, list[Value]]:
        """Start a function of the captures and some more i64s, which are returned too."""
        builder = define_task(caller, name, [*self.types, *[I64] * indexes], attributes)
        for argument in builder.function.args[: len(self.slots)]:
            argument.add_attribute("noalias")  # Only slots that nothing writes can overlap.
        frame = self.frame(builder, caller.options, builder.arguments)
        return frame, builder.arguments[len(self.types) :]


def define_task(
    caller: Environment, name: str, parameters: Sequence[Type], attributes: Iterable[str] = ()
) -> Builder:
    module: ir.Module = caller.builder.module
    name = f"{name}{len(module.globals)}"
    return define(module, name, VOID, parameters, internal=True, attributes=attributes)


def pack_context(builder: Builder, values: Sequence[Value]) -> Value:
    context = builder.stack(I64, 2 * max(1, len(values)))
    for position, value in enumerate(values):
        builder.store(value, builder.offset(context, position * _FIELD_BYTES))
    return context


def unpack_context(builder: Builder, context: Value, field_types: Sequence[Type]) -> list[Value]:
    return [
        builder.read(field_type, builder.offset(context, position * _FIELD_BYTES))
        for position, field_type in enumerate(field_types)
    ]
