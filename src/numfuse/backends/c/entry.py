"""Emits the functions that the header declares."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from llvmlite import ir

from numfuse.backends.c.emission import BAD_ARGUMENT, Exported
from numfuse.backends.c.interface import Parameter, ParameterKind
from numfuse.backends.codegen.emission import MAIN
from numfuse.backends.codegen.llvm import types
from numfuse.backends.codegen.llvm.builder import (
    F64,
    I32,
    I64,
    NULL,
    POINTER,
    Builder,
    Type,
    Value,
    define,
)
from numfuse.backends.codegen.llvm.target import Target
from numfuse.backends.codegen.storage import OUT_OF_MEMORY, TOO_LARGE
from numfuse.ir.types import INDEX, DType
from numfuse.loops.passes.buffers import ALIGNMENT

# Each function's name in the module, and what follows the user's name in its symbol.
_CALL, _SIZE, _ERROR = "export.call", "export.size", "export.error"
SUFFIXES = {_CALL: "", _SIZE: "_workspace_bytes", _ERROR: "_error"}
_FLOAT_REGISTERS = 8  # For arguments, on x86-64.


def emit_entries(program: Exported) -> int | None:
    """Gives the size of the workspace, unless that depends on the size parameters."""
    size = _emit_size(program)
    _emit_call(program)
    _emit_error(program)
    return size


def _are_in_range(builder: Builder, sizes: Sequence[Parameter], values: Sequence[Value]) -> Value:
    """The program may rely on a size's declared bounds."""
    holds = [ir.IntType(1)(1)]
    for size, value in zip(sizes, values, strict=True):
        holds += [value >= (size.value.low or 0), value <= (size.value.high or TOO_LARGE)]
    return functools.reduce(builder.and_, holds)


def _emit_size(program: Exported) -> int | None:
    """It leaves room to align any pointer, and gives SIZE_MAX for what cannot be allocated."""
    sizes = program.interface.sizes
    builder = define(program.module, _SIZE, I64, [I64] * len(sizes))
    used = program.storage.lay_out(program.sized_frame(builder, builder.arguments))[-1]
    fits = builder.and_(
        _are_in_range(builder, sizes, builder.arguments), builder.index(used) < TOO_LARGE
    )
    builder.ret(builder.choose(fits, used + ALIGNMENT, -1))
    return used + ALIGNMENT if isinstance(used, int) else None


def _passed_as(parameters: Sequence[Parameter], target: Target) -> Iterator[list[Type]]:
    """The arguments that carry each parameter, by the platform's rules for C."""
    free = _FLOAT_REGISTERS
    for parameter in parameters:
        dtype = _by_value(parameter)
        if dtype is None:
            yield [POINTER]
            continue
        part = types.memory_type(dtype)
        if dtype.kind != "c":
            free -= not isinstance(part, ir.IntType)
            yield [part]
        elif target.is_arm:
            yield [ir.ArrayType(part, 2)]
        elif dtype == np.complex64:
            free -= 1
            yield [F64]  # Both parts share a register.
        elif free >= 2:
            free -= 2
            yield [F64, F64]
        else:
            yield [ir.ArrayType(F64, 2).as_pointer()]  # Both parts go on the stack.


def _by_value(parameter: Parameter) -> DType | None:
    if parameter.kind is ParameterKind.CAPACITY:
        return INDEX
    return (
        parameter.value.dtype
        if parameter.kind in (ParameterKind.SIZE, ParameterKind.NUMBER)
        else None
    )


def _emit_call(program: Exported) -> None:
    interface, module = program.interface, program.module
    passed = list(_passed_as(interface.parameters, program.frame.options.target))
    builder = define(module, _CALL, I32, [*itertools.chain(*passed), POINTER])
    arrays, arguments = builder.stack(POINTER, interface.array_count), iter(builder.arguments)
    sizes: list[Value] = []
    for parameter, kinds in zip(interface.parameters, passed, strict=True):
        parts = [next(arguments) for _ in kinds]
        if _by_value(parameter) is None:
            (pointer,) = parts
        elif isinstance(kinds[0], ir.PointerType):
            parts[0].add_attribute("byval")
            pointer = builder.offset(parts[0], 0)
        else:
            pointer = builder.stack(I64, 2)
            for at, part in enumerate(parts):
                builder.write(part, pointer, at)
        builder.write(pointer, arrays, parameter.position)
        for axis in range(parameter.value.ndim) if parameter.kind is ParameterKind.SHAPE else ():
            builder.write(0, pointer, axis)
        if parameter.kind is ParameterKind.SIZE:
            sizes += parts
    workspace = next(arguments)
    builder.write(workspace, arrays, interface.workspace_position)

    needed = builder.index(builder.call(module.globals[_SIZE], sizes))
    has_room = builder.or_(builder.is_not_null(workspace), needed.equals(ALIGNMENT))
    for holds, status in [
        (_are_in_range(builder, interface.sizes, sizes), BAD_ARGUMENT),
        (needed.differs(-1), OUT_OF_MEMORY),
        (has_room, BAD_ARGUMENT),
    ]:
        with builder.if_then(builder.not_(holds), likely=False):
            builder.ret(I32(status))
    builder.ret(builder.trunc(builder.call_named(MAIN, I64, arrays, NULL), I32))


def _emit_error(program: Exported) -> None:
    """Offsets into one text need no relocations, and so no writable memory."""
    listed = [*program.messages(), "unknown status"]
    texts = {text: text.replace("\0", " ").encode(errors="replace") + b"\0" for text in listed}
    starts = dict(
        zip(texts, itertools.accumulate(map(len, texts.values()), initial=0), strict=False)
    )
    text = program.storage.constant(np.frombuffer(b"".join(texts.values()), np.uint8))
    table = program.storage.constant(np.array([starts[item] for item in listed], np.int32))
    builder = define(program.module, _ERROR, POINTER, [I32])
    status = builder.minimum(builder.zext(builder.arguments[0], I64), len(listed) - 1)
    builder.ret(builder.offset(text, builder.zext(builder.read(I32, table, status), I64)))
