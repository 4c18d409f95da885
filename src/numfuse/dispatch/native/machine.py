"""The native `__call__` method, which interprets guard programs.

It tries in turn its object's `_guard_programs`, a tuple of `GuardProgram.finished()` results. If
none accepts the call, it passes the call on to `_call`. An exception from one of them is shown to
`_raised` first, which may answer that `_call` is to have the call after all.
"""

from __future__ import annotations

import ctypes
import functools
from typing import Any

from llvmlite import ir

from numfuse.backends.codegen.llvm.builder import (
    I8,
    I64,
    NULL,
    POINTER,
    VOID,
    Builder,
    Value,
    define,
)
from numfuse.backends.codegen.llvm.engine import Library
from numfuse.backends.codegen.llvm.target import host
from numfuse.backends.codegen.runtime import cpython
from numfuse.backends.codegen.runtime.prebuilt import load_once
from numfuse.backends.cpu import results, shim
from numfuse.backends.cpu.executable import OUT_OF_MEMORY
from numfuse.dispatch.native import opcodes

# A program starts with its counts of registers and of words, its result's register and its length.
# Each instruction is then its function, its length, and its operands.
HEADER = 4
_CALL, _TRY = "numfuse_call", "numfuse_try"
# As literals they are interned, and fast to look up.
_ATTRIBUTES = ("_guard_programs", "_call", "_raised")
_OBJECTS = {name: name for name in _ATTRIBUTES} | {
    "MemoryError": MemoryError,
    "out_of_memory": OUT_OF_MEMORY,
}
_FAST_CALL_WITH_KEYWORDS = 0x80 | 0x2
_INTERFACE = """
    PyMem_Calloc PyMem_Free PyBytes_AsString PyErr_Occurred PyErr_NoMemory PyErr_Fetch PyErr_Restore
    PyErr_NormalizeException PyException_SetTraceback PyException_GetTraceback PyObject_CallOneArg
    PyLong_AsLongLong PyErr_SetObject
""".split()  # noqa: SIM905


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("documentation", ctypes.c_char_p),
    )


@functools.cache
def _library() -> Library:
    cpython.keep_forever(_ATTRIBUTES)
    imports = cpython.addresses([*opcodes.INTERFACE, *_INTERFACE]) | shim.imports()
    imports[results.RESULT] = results.maker()
    imports |= {f"numfuse_object_{name}": id(item) for name, item in _OBJECTS.items()}
    return load_once(_CALL, _emit, host(), [_CALL, *map(opcodes.symbol, opcodes.OPCODES)], imports)


@functools.cache
def address(opcode: opcodes.Emitter) -> int:
    return _library().address(opcodes.symbol(opcode))


@functools.cache
def method(cls: type) -> Any:
    """The method, for instances of this class."""
    definition = _MethodDefinition(b"__call__", _library().address(_CALL), _FAST_CALL_WITH_KEYWORDS)
    cpython.keep_forever(definition)
    make = cpython.function(
        "PyDescr_NewMethod", ctypes.py_object, ctypes.py_object, ctypes.c_void_p
    )
    return make(cls, ctypes.addressof(definition))


def _emit(module: ir.Module) -> None:
    opcodes.emit_opcodes(module)
    _emit_try(define(module, _TRY, I64, [POINTER, I64, I64, I64], internal=True))
    _emit_call(define(module, _CALL, I64, [I64] * 4))


def _python(builder: Builder, name: str, *arguments: Value | int) -> Value:
    return builder.call_named(name, I64, *arguments)


def _release(builder: Builder, item: Value) -> None:
    builder.call_named("Py_DecRef", VOID, item)


def _emit_try(builder: Builder) -> None:
    """Returns the result, or zero: with an exception, or because the program does not apply."""
    code, *call = builder.arguments
    registers, words, result, length = (builder.read(I64, code, at) for at in range(HEADER))
    memory = _python(builder, "PyMem_Calloc", registers + words, 8)
    with builder.if_then(memory.equals(0), likely=False):
        builder.ret(_python(builder, "PyErr_NoMemory"))
    frame = builder.offset(builder.inttoptr(memory, POINTER), words, I64)
    for word, index in zip(call, (opcodes.ARGUMENTS, opcodes.COUNT, opcodes.KEYWORDS), strict=True):
        builder.write(word, frame, index)
    with builder.while_loop([HEADER]) as loop:
        (at,) = loop.values
        loop.require(at < length)
        opcode, operands = builder.read(POINTER, code, at), builder.offset(code, at + 2, I64)
        status = builder.call_pointer(opcode, I64, frame, operands, NULL)
        loop.require(status <= 0)
        loop.carry(at + builder.read(I64, code, at + 1) - status)
    returned = builder.choose(at.equals(length), builder.read(I64, frame, result), 0)
    builder.call_named("Py_IncRef", VOID, returned)
    is_committed = builder.read(I64, frame, opcodes.COMMITTED).differs(0)
    with builder.if_then(builder.and_(returned.equals(0), is_committed), likely=False):  # noqa: SIM117
        # A program that runs out of memory is the one failure that brings no exception.
        with builder.if_then(_python(builder, "PyErr_Occurred").equals(0)):
            kind, message = _object(builder, "MemoryError"), _object(builder, "out_of_memory")
            builder.call_named("PyErr_SetObject", VOID, kind, message)
    with builder.loop(0, registers) as loop:
        _release(builder, builder.read(I64, frame, loop.index))
    builder.call_named("PyMem_Free", VOID, memory)
    builder.ret(returned)


def _object(builder: Builder, name: str) -> Value:
    """The address of one of `_OBJECTS`."""
    module, symbol = builder.module, f"numfuse_object_{name}"
    held = module.globals.get(symbol) or ir.GlobalVariable(module, I8, symbol)
    return builder.ptrtoint(held, I64)


def _attribute(builder: Builder, owner: Value, name: str) -> Value:
    """A new reference. If there is none, the function returns."""
    found = _python(builder, "PyObject_GenericGetAttr", owner, _object(builder, name))
    with builder.if_then(found.equals(0), likely=False):
        builder.ret(I64(0))
    return found


def _emit_call(builder: Builder) -> None:
    owner, *call = builder.arguments
    programs = _attribute(builder, owner, "_guard_programs")
    with builder.loop(0, _python(builder, "PyTuple_Size", programs)) as loop:
        pair = _python(builder, "PyTuple_GetItem", programs, loop.index)
        words = _python(builder, "PyTuple_GetItem", pair, 0)
        code = builder.call_named("PyBytes_AsString", POINTER, words)
        result = builder.call_named(_TRY, I64, code, *call)
        with builder.if_then(result.differs(0)):
            _release(builder, programs)
            builder.ret(result)
        with builder.if_then(_python(builder, "PyErr_Occurred").differs(0), likely=False):
            _release(builder, programs)
            _emit_raise(builder, owner, call)
    _release(builder, programs)
    _emit_pass_on(builder, owner, call)


def _emit_pass_on(builder: Builder, owner: Value, call: list[Value]) -> None:
    otherwise = _attribute(builder, owner, "_call")
    result = _python(builder, "PyObject_Vectorcall", otherwise, *call)
    _release(builder, otherwise)
    builder.ret(result)


def _emit_raise(builder: Builder, owner: Value, call: list[Value]) -> None:
    parts = [builder.stack(I64) for _ in range(3)]
    builder.call_named("PyErr_Fetch", VOID, *parts)
    builder.call_named("PyErr_NormalizeException", VOID, *parts)
    kind, error, traceback = (builder.read(I64, part) for part in parts)
    with builder.if_then(traceback.differs(0)):
        builder.call_named("PyException_SetTraceback", VOID, error, traceback)
        _release(builder, traceback)
    observer = _attribute(builder, owner, "_raised")
    outcome = _python(builder, "PyObject_CallOneArg", observer, error)
    _release(builder, observer)
    with builder.if_then(outcome.equals(0), likely=False):  # Its own exception takes over.
        _release(builder, kind)
        _release(builder, error)
        builder.ret(I64(0))
    is_passed_on = _python(builder, "PyLong_AsLongLong", outcome).differs(0)
    _release(builder, outcome)
    with builder.if_then(is_passed_on, likely=False):
        _release(builder, kind)
        _release(builder, error)
        _emit_pass_on(builder, owner, call)
    traceback = _python(builder, "PyException_GetTraceback", error)
    builder.call_named("PyErr_Restore", VOID, kind, error, traceback)
    builder.ret(I64(0))
