"""The native code between CPython and a compiled program, built once for the process."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import time
from collections.abc import Callable, Iterator

from llvmlite import ir

from numfuse.backends.codegen.emission import CALLBACK, UNWIND
from numfuse.backends.codegen.flow import POLL
from numfuse.backends.codegen.llvm.builder import (
    I8,
    I32,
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
from numfuse.backends.codegen.storage import FAILED
from numfuse.backends.cpu.callbacks import POLLED

_ENTER, RUN = "numfuse_enter", "numfuse_run"
_PYTHON = (
    *("PyEval_SaveThread", "PyEval_RestoreThread", "PyErr_CheckSignals"),
    *("PyObject_CallFunction", "PyObject_CallMethod", "Py_DecRef", "PyCallable_Check"),
    *("PyErr_Fetch", "PyErr_NormalizeException", "PyErr_Restore", "PyErr_Occurred"),
)
# Taking the GIL can mean waiting for another thread, so signals are checked only this often.
_NANOSECONDS_BETWEEN_CHECKS = 100_000_000
_SWITCH_NANOSECONDS = 5_000_000  # A run that keeps the GIL gives way as often as Python does.
# The words of the host record.
_THREAD, _HANDLER, _LAST_CHECK, _KEEPS_GIL, _ARRAYS, _ANSWERS, _CONTEXT = range(7)


@functools.cache
def _library() -> Library:
    exports = [_ENTER, RUN, CALLBACK, POLL, UNWIND]
    return load_once(_ENTER, _emit, host(), exports, cpython.addresses(_PYTHON), is_hot=False)


def imports() -> dict[str, int]:
    """What a compiled program needs of its host, and the function that runs one."""
    return {name: _library().address(name) for name in (CALLBACK, POLL, UNWIND, RUN)}


@functools.cache
def entry() -> Callable[..., None]:
    """`enter(main, arrays, len(arrays), handler, status, answers, context)`: `main`, with no GIL.

    A callback calls `handler(site, words)`, and so does a poll. What that or a signal handler
    raises stays pending while the program unwinds, and ctypes then raises it. On its way out the
    program may call `handler.unwind(site, words, arrays, exception)`.
    """
    word, item = ctypes.c_int64, ctypes.py_object
    pointer, status = ctypes.c_void_p, ctypes.POINTER(word)
    signature = ctypes.PYFUNCTYPE(None, pointer, item, word, item, status, word, item, word)
    return signature(_library().address(_ENTER))


def _emit(module: ir.Module) -> None:
    _emit_run(define(module, RUN, I64, [POINTER, POINTER, POINTER, I64, I64, POINTER]))
    parameters = [POINTER, POINTER, I64, POINTER, POINTER, I64, POINTER, I64]
    _emit_enter(define(module, _ENTER, VOID, parameters))
    _emit_callback(define(module, CALLBACK, I64, [POINTER, I64, POINTER]))
    _emit_poll(define(module, POLL, I64, [POINTER]))
    _emit_unwind(define(module, UNWIND, VOID, [POINTER, I64, POINTER]))


def _release_gil(builder: Builder, record: Value) -> None:
    with builder.if_then(builder.read(I64, record, _KEEPS_GIL).equals(0)):
        builder.write(builder.call_named("PyEval_SaveThread", POINTER), record, _THREAD)


def _take_gil(builder: Builder, record: Value) -> None:
    with builder.if_then(builder.read(I64, record, _KEEPS_GIL).equals(0)):
        builder.call_named("PyEval_RestoreThread", VOID, builder.read(POINTER, record, _THREAD))


def _emit_enter(builder: Builder) -> None:
    main, arrays, count, handler, status, answers, context, keeps_gil = builder.arguments
    pointers = builder.alloca(I64, count)
    pointers.type = POINTER
    items = builder.offset(arrays, tuple.__basicsize__)
    with builder.loop(0, count) as loop:
        # An array's data pointer directly follows its object header.
        field = builder.offset(builder.read(POINTER, items, loop.index), object.__basicsize__)
        builder.write(builder.read(POINTER, field), pointers, loop.index)
    builder.write(
        builder.call_named(RUN, I64, main, pointers, handler, keeps_gil, answers, context), status
    )
    builder.ret_void()


def _emit_run(builder: Builder) -> None:
    """`answers`, unless zero, is a table by site of what serves a callback in place of `handler`.

    An entry is zero, or points to a function and its operands. That is called with the GIL, as
    `function(context, operands, words)`, and returns nonzero with an exception.
    """
    main, pointers, handler, keeps_gil, answers, context = builder.arguments
    record = builder.words([NULL, handler, 0, keeps_gil, pointers, answers, context])
    _release_gil(builder, record)
    status = builder.call_pointer(main, I64, pointers, record)
    _take_gil(builder, record)
    # A loop of SciPy's reports an error only by leaving it pending.
    is_calm = builder.call_named("PyErr_Occurred", I64).equals(0)
    builder.ret(builder.choose(builder.or_(is_calm, status.differs(0)), status, FAILED))


def _text(builder: Builder, text: bytes) -> Value:
    space = builder.stack(I8, len(text) + 1)
    builder.store(ir.ArrayType(I8, len(text) + 1)(bytearray(text + b"\0")), space)
    return space


@contextlib.contextmanager
def exception_set_aside(builder: Builder) -> Iterator[Value]:
    """Gives the pending exception, and lets Python be called. What that raises takes its place."""
    parts = [builder.stack(I64) for _ in range(3)]
    builder.call_named("PyErr_Fetch", VOID, *parts)
    builder.call_named("PyErr_NormalizeException", VOID, *parts)
    kind, error, traceback = (builder.read(I64, part) for part in parts)
    yield error
    with builder.if_else(builder.call_named("PyErr_Occurred", I64).equals(0)) as (kept, replaced):
        with kept:
            builder.call_named("PyErr_Restore", VOID, kind, error, traceback)
        with replaced:
            for part in (kind, error, traceback):
                builder.call_named("Py_DecRef", VOID, part)


def _emit_unwind(builder: Builder) -> None:
    record, site, words = builder.arguments
    signature = ir.FunctionType(I64, [POINTER] * 3, var_arg=True)
    call_method = ir.Function(builder.module, signature, "PyObject_CallMethod")
    method = [builder.read(POINTER, record, _HANDLER), _text(builder, b"unwind")]
    numbers = [site, builder.ptrtoint(words, I64), builder.read(I64, record, _ARRAYS)]
    _take_gil(builder, record)
    with exception_set_aside(builder) as error:
        result = builder.call(call_method, [*method, _text(builder, b"LLLO"), *numbers, error])
        builder.call_named("Py_DecRef", VOID, result)
    _release_gil(builder, record)
    builder.ret_void()


def _emit_callback(builder: Builder) -> None:
    record, site, words = builder.arguments
    signature = ir.FunctionType(POINTER, [POINTER, POINTER], var_arg=True)
    call_function = ir.Function(builder.module, signature, "PyObject_CallFunction")
    two_integers = _text(builder, b"LL")
    _take_gil(builder, record)
    answers = builder.read(POINTER, record, _ANSWERS)
    with builder.if_then(builder.and_(builder.is_not_null(answers), site.differs(POLLED))):
        answer = builder.read(POINTER, answers, site)
        with builder.if_then(builder.is_not_null(answer)):
            given = (builder.read(POINTER, record, _CONTEXT), builder.offset(answer, 1, I64), words)
            status = builder.call_pointer(builder.read(POINTER, answer), I64, *given)
            _release_gil(builder, record)
            builder.ret(status)
    handler = builder.read(POINTER, record, _HANDLER)
    result = builder.call(
        call_function, [handler, two_integers, site, builder.ptrtoint(words, I64)]
    )
    builder.call_named("Py_DecRef", VOID, builder.ptrtoint(result, I64))
    _release_gil(builder, record)
    builder.ret(builder.zext(builder.is_null(result), I64))


def _emit_poll(builder: Builder) -> None:
    (record,) = builder.arguments
    clock = builder.stack(I64, 2)
    builder.call_named("clock_gettime", I32, I32(time.CLOCK_MONOTONIC), clock)
    now = builder.read(I64, clock, 0) * 1_000_000_000 + builder.read(I64, clock, 1)
    last = builder.read(I64, record, _LAST_CHECK)
    with builder.if_then(last.equals(0)):
        builder.write(now, record, _LAST_CHECK)
        builder.ret(I64(0))
    is_free = builder.read(I64, record, _KEEPS_GIL).equals(0)
    interval = builder.choose(is_free, I64(_NANOSECONDS_BETWEEN_CHECKS), I64(_SWITCH_NANOSECONDS))
    with builder.if_then(now - last < interval):
        builder.ret(I64(0))
    builder.write(now, record, _LAST_CHECK)
    _take_gil(builder, record)
    outcome = builder.call_named("PyErr_CheckSignals", I32)
    has_handler = builder.call_named(
        "PyCallable_Check", I32, builder.read(POINTER, record, _HANDLER)
    )
    _release_gil(builder, record)
    is_calm = builder.icmp_signed("==", outcome, I32(0))
    with builder.if_then(builder.and_(is_calm, builder.icmp_signed("!=", has_handler, I32(0)))):
        builder.ret(builder.call_named(CALLBACK, I64, record, POLLED, NULL))
    builder.ret(builder.sext(outcome, I64))
