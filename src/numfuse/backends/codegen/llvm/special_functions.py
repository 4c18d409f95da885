"""Calls the inner loop of one of SciPy's ufuncs on the lanes of a vector.

    void loop(char **arrays, const intp *count, const intp *strides, void *data)

The call is wrapped in a function that takes and returns registers, and is declared to touch no
memory. So LLVM makes one call for all four outputs of `airy`. The loop and its data are imported
under names that say which they are, such as `scipy_loop.functions.jv.dd.d`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from llvmlite import ir

from numfuse.backends.codegen.llvm import types
from numfuse.backends.codegen.llvm.builder import I8, I64, POINTER, VOID, Builder, Value, define
from numfuse.backends.codegen.llvm.maths.control import pure_attributes
from numfuse.backends.codegen.llvm.vectors import Access, Lanes
from numfuse.ops.special import SpecialFunction

_PREFIX = "scipy_loop."


def call(builder: Builder, op: SpecialFunction, operands: Sequence[Value], lanes: Lanes) -> Value:
    """Idle lanes are left out, since the loop might warn of them or take long. They give 0."""
    width = types.lane_count(operands[0].type)
    name = f"{op.name}.{op.loop.replace('->', '.')}"
    if (symbol := f"special.{name}.x{width}") not in builder.module.globals:
        _define(builder.module, symbol, name, op, width)
    count = builder.index(lanes.active if width == lanes.width else width)
    outputs = builder.call(builder.module.globals[symbol], [count, *operands])
    return builder.extract_value(outputs, op.output)


def _define(module: ir.Module, symbol: str, name: str, op: SpecialFunction, width: int) -> None:
    given, made = op.dtypes
    parameters, results = ([types.register_type(at, width) for at in side] for side in op.dtypes)
    outputs = ir.LiteralStructType(results)(None)
    builder = define(module, symbol, outputs.type, [I64, *parameters], internal=True)
    builder.function.attributes = pure_attributes(["noinline"])
    count, *operands = builder.arguments
    accesses = [Access(builder, dtype, Lanes(width, width)) for dtype in given + made]
    arrays = [builder.stack(I8, at.dtype.itemsize * width, align=16) for at in accesses]
    values = [*operands, *(types.constant(0, dtype, width) for dtype in made)]
    for access, array, value in zip(accesses, arrays, values, strict=True):
        access.store(value, array, 1)
    if (data := f"{_PREFIX}data.{name}") not in module.globals:
        ir.GlobalVariable(module, I8, data).type = POINTER
    tables = map(builder.words, (arrays, [count], [at.dtype.itemsize for at in accesses]))
    builder.call_named(f"{_PREFIX}functions.{name}", VOID, *tables, module.globals[data])
    for at, (access, array) in enumerate(list(zip(accesses, arrays, strict=True))[len(given) :]):
        outputs = builder.insert_value(outputs, access.load(array, 1), at)
    builder.ret(outputs)


def imported(module: ir.Module) -> Iterator[tuple[str, tuple[str, str, str]]]:
    """Each symbol that these calls need, with its ufunc, its loop and its part."""
    for symbol in module.globals:
        if symbol.startswith(_PREFIX):
            _, part, name, operands, outputs = symbol.split(".")
            yield symbol, (name, f"{operands}->{outputs}", part)
