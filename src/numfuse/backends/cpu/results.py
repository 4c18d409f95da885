"""Makes the arrays that a call returns. Large ones are aligned, and their memory is recycled.

The C library hands freed blocks back to the system, and faulting their pages in again can take as
long as the call itself. So large results get a NumPy memory handler (NEP 49) that keeps the blocks
that were freed last. They are still ordinary arrays that own their data.

A program may also offer the block in which it has made a result. The array then *adopts* that
block, and the handler gives it back to where it came from.

There may be no GIL, so a thread claims the list of blocks before it looks at it. If another has the
list, it goes to NumPy's allocator instead. No thread waits, so `fork` cannot leave one waiting.
"""

from __future__ import annotations

import array
import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from numfuse.backends.codegen.llvm.builder import (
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
from numfuse.backends.codegen.runtime.recycling import FREE
from numfuse.ir.types import Array, DType
from numfuse.loops.passes.buffers import ALIGNMENT

SMALLEST_RECYCLED = 1 << 16  # Bytes.
_MOST_IDLE_BYTES = 128 << 20
_MOST_IDLE_BLOCKS = 256
RESULT, _ANSWER = "numfuse_result", "numfuse_answer"
_PYTHON = (
    *("PyArray_NewFromDescr", "PyDataMem_SetHandler", "PyTraceMalloc_Track", "PyList_SetItem"),
    *("Py_IncRef", "Py_DecRef", "PyErr_Clear"),
)
_START, _SIZE = -2, -1  # The words before an array's data. An adopted block has no start.
# Fields that NumPy's header exposes in an array, in words after the header of every object.
_DATA, _FLAGS, _HANDLER = 0, 6, 9
_OWNS_DATA, _WRITEABLE = 0x4, 0x400
_PADDING = 2 * ALIGNMENT
_FUNCTIONS = ("malloc", "calloc", "realloc", "free")
_CAPSULE_NAME = b"mem_handler"


class _Handler(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        *((name, ctypes.c_void_p) for name in ("context", *_FUNCTIONS)),
    )


def recycled_arrays(layouts: Sequence[tuple[Any, DType]]) -> list[Array]:
    """Uninitialised arrays of these shapes and dtypes."""
    set_handler, handler = _handler()
    previous = set_handler(handler)  # This holds for the current thread alone.
    try:
        return [np.empty(shape, dtype) for shape, dtype in layouts]
    finally:
        set_handler(previous)


def memory_handler() -> object:
    return _handler()[1]


def maker() -> int:
    """The address of `numfuse_result(class, dtype, itemsize, handler, rank, words)`.

    It makes the array that a callback's words ask for, and puts its address in the first. If there
    is no memory it gives null, and leaves no exception.
    """
    return _library().address(RESULT)


class Answers:
    """Serves the sites that ask for results, which are put in the list that is the context.

    That runs no Python, so a signal cannot end the call there, where there is no frame state.
    """

    def __init__(self, site_count: int, sites: Mapping[int, tuple[int, DType, int]]) -> None:
        """For each such site: the result's position, dtype and rank."""
        self._sites = sites
        self._words = array.array("q", [0] * site_count if sites else [])
        starts = {}
        for number, (position, dtype, rank) in sites.items():
            starts[number] = len(self._words)
            kind = (id(np.ndarray), id(dtype), dtype.itemsize, id(memory_handler()), rank)
            self._words.extend([_library().address(_ANSWER), position, *kind])
        self.address = self._words.buffer_info()[0] if sites else 0
        for number, start in starts.items():
            self._words[number] = self.address + start * self._words.itemsize


def _default_handler() -> _Handler:
    default = ctypes.py_object.from_address(cpython.address("PyDataMem_DefaultHandler")).value
    return _Handler.from_address(cpython.in_capsule(default, _CAPSULE_NAME))


@functools.cache
def _library() -> Library:
    plain, names = _default_handler(), [f"numfuse_{name}" for name in _FUNCTIONS]
    imports = {"numpy_malloc": plain.malloc, "numpy_free": plain.free}
    imports |= cpython.addresses(_PYTHON)
    return load_once("results", _emit, host(), [*names, RESULT, _ANSWER], imports, is_hot=False)


@functools.cache
def _handler() -> tuple[Callable[[object], object], object]:
    item, pointer = ctypes.py_object, ctypes.c_void_p
    functions = (_library().address(f"numfuse_{name}") for name in _FUNCTIONS)
    handler = _Handler(b"numfuse", 1, _default_handler().context, *functions)
    cpython.keep_forever((handler, _CAPSULE_NAME))  # Arrays may outlive this module.
    wrap = cpython.function("PyCapsule_New", item, pointer, ctypes.c_char_p, pointer)
    set_handler = cpython.function("PyDataMem_SetHandler", item, item)
    return set_handler, wrap(ctypes.addressof(handler), _CAPSULE_NAME, None)


class _Idle:
    """The freed blocks, oldest first, after three words: their number, their bytes and a claim."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.words = builder.offset(builder.module.globals["idle"], 0)
        self.blocks = builder.offset(self.words, 3, I64)

    @contextlib.contextmanager
    def if_claimed(self) -> Iterator[None]:
        """Code that is skipped if another thread has the list. It must not return."""
        builder, claim = self.builder, self.builder.offset(self.words, 2, I64)
        was_claimed = builder.index(builder.atomic_rmw("xchg", claim, I64(1), "acquire"))
        with builder.if_then(was_claimed.equals(0)):
            yield
            builder.atomic_rmw("xchg", claim, I64(0), "release")

    def count(self) -> Value:
        return self.builder.read(I64, self.words)

    def size(self) -> Value:
        return self.builder.read(I64, self.words, 1)

    def _note(self, data: Value, sign: int) -> None:
        self.builder.write(self.count() + sign, self.words)
        self.builder.write(self.size() + self.builder.read(I64, data, _SIZE) * sign, self.words, 1)

    def put(self, data: Value) -> None:
        self.builder.write(data, self.blocks, self.count())
        self._note(data, 1)

    def take(self, position: Value | int) -> Value:
        builder = self.builder
        data = builder.read(POINTER, self.blocks, position)
        self._note(data, -1)
        with builder.loop(position, self.count()) as later:
            builder.write(
                builder.read(POINTER, self.blocks, later.index + 1), self.blocks, later.index
            )
        return data


def _emit(module: ir.Module) -> None:
    idle = ir.GlobalVariable(module, ir.ArrayType(I64, 3 + _MOST_IDLE_BLOCKS), "idle")
    idle.initializer, idle.linkage = idle.value_type(None), "internal"
    _emit_malloc(define(module, "numfuse_malloc", POINTER, [POINTER, I64]))
    _emit_free(define(module, "numfuse_free", VOID, [POINTER, POINTER, I64]))
    _emit_result(define(module, RESULT, POINTER, [*[I64] * 5, POINTER]))
    _emit_answer(define(module, _ANSWER, I64, [POINTER] * 3))

    builder = define(module, "numfuse_calloc", POINTER, [POINTER, I64, I64])
    context, count, itemsize = builder.arguments
    data = builder.call_named("numfuse_malloc", POINTER, context, count * itemsize)
    with builder.if_then(builder.is_not_null(data)):
        builder.call_named("memset", POINTER, data, I32(0), count * itemsize)
    builder.ret(data)

    builder = define(module, "numfuse_realloc", POINTER, [POINTER, POINTER, I64])
    context, old, size = builder.arguments
    data = builder.call_named("numfuse_malloc", POINTER, context, size)
    with builder.if_then(builder.is_not_null(data)):
        kept = builder.minimum(size, builder.read(I64, old, _SIZE))
        builder.call_named("memcpy", POINTER, data, old, kept)
        builder.call_named("numfuse_free", VOID, context, old, 0)
    builder.ret(data)


def _emit_answer(builder: Builder) -> None:
    results, operands, words = builder.arguments
    position, *kind = (builder.read(I64, operands, at) for at in range(6))
    made = builder.call_named(RESULT, POINTER, *kind, words)
    with builder.if_then(builder.is_not_null(made)):
        builder.call_named("PyList_SetItem", I32, results, position, made)
    builder.ret(builder.zext(builder.is_null(made), I64))


def _emit_result(builder: Builder) -> None:
    cls, dtype, itemsize, handler, rank, words = builder.arguments
    block, previous = builder.read(POINTER, words, rank), builder.variable(0)
    with builder.loop(0, rank, carried=[itemsize]) as axes:
        axes.carry(axes.values[0] * builder.read(I64, words, axes.index))
    size, is_offered = axes.values[0], builder.is_not_null(block)
    with builder.if_then(builder.and_(builder.not_(is_offered), size >= SMALLEST_RECYCLED)):
        previous.set(builder.call_named("PyDataMem_SetHandler", I64, handler))
        builder.call_named("PyErr_Clear", VOID)
    builder.call_named("Py_IncRef", VOID, dtype)
    flags = builder.select(is_offered, I32(_WRITEABLE), I32(0))
    layout = (dtype, builder.trunc(rank, I32), words, NULL, block, flags, 0)
    made = builder.call_named("PyArray_NewFromDescr", POINTER, cls, *layout)
    builder.call_named("PyErr_Clear", VOID)  # For a huge size, NumPy says ValueError.
    with builder.if_then(previous.get().differs(0)):
        ours = builder.call_named("PyDataMem_SetHandler", I64, previous.get())
        for item in (ours, previous.get()):
            builder.call_named("Py_DecRef", VOID, item)
        builder.call_named("PyErr_Clear", VOID)
    with builder.if_then(builder.is_null(made)):
        builder.ret(NULL)
    fields = builder.offset(made, object.__basicsize__)
    with builder.if_then(is_offered):  # It is then as if the handler had made it.
        own = builder.offset(fields, _FLAGS, I64)
        builder.write(builder.or_(builder.read(I32, own), I32(_OWNS_DATA)), own)
        builder.call_named("Py_IncRef", VOID, handler)
        builder.write(handler, fields, _HANDLER)
        builder.call_named("PyTraceMalloc_Track", I32, I32(np.lib.tracemalloc_domain), block, size)
        builder.write(0, block, _START)
        builder.write(size, block, _SIZE)
    builder.write(builder.read(POINTER, fields, _DATA), words)
    builder.ret(made)


def _emit_malloc(builder: Builder) -> None:
    (context, size), idle = builder.arguments, _Idle(builder)
    found = builder.variable(0)
    with idle.if_claimed():
        count = idle.count()
        with builder.loop(0, count) as search:
            search.require(found.get().equals(0))
            position = count - 1 - search.index  # The newest is the likeliest to be in the cache.
            data = builder.read(POINTER, idle.blocks, position)
            with builder.if_then(builder.read(I64, data, _SIZE).equals(size)):
                found.set(builder.ptrtoint(idle.take(position), I64))
    with builder.if_then(found.get().differs(0)):
        builder.ret(builder.inttoptr(found.get(), POINTER))
    start = builder.call_named("numpy_malloc", POINTER, context, size + _PADDING)
    with builder.if_then(builder.is_null(start)):
        builder.ret(NULL)
    excess = builder.index(builder.ptrtoint(start, I64)) & (ALIGNMENT - 1)
    data = builder.offset(start, _PADDING - excess)
    builder.write(start, data, _START)
    builder.write(size, data, _SIZE)
    builder.ret(data)


def _emit_free(builder: Builder) -> None:
    (context, data, _), idle = builder.arguments, _Idle(builder)

    def release(block: Value) -> None:
        start, size = builder.read(POINTER, block, _START), builder.read(I64, block, _SIZE)
        builder.call_named("numpy_free", VOID, context, start, size + _PADDING)

    with builder.if_then(builder.is_null(data)):
        builder.ret_void()
    with builder.if_then(builder.read(I64, data, _START).equals(0)):
        builder.call_pointer(builder.read(POINTER, data, FREE), VOID, data)
        builder.ret_void()
    size = builder.read(I64, data, _SIZE)
    is_kept = builder.variable(0)
    is_wanted = builder.and_(size >= SMALLEST_RECYCLED, size <= _MOST_IDLE_BYTES)
    with builder.if_then(is_wanted), idle.if_claimed():
        with builder.while_loop() as evictions:
            is_full = idle.count() >= _MOST_IDLE_BLOCKS
            evictions.require(builder.or_(is_full, idle.size() + size > _MOST_IDLE_BYTES))
            release(idle.take(0))
        idle.put(data)
        is_kept.set(1)
    with builder.if_then(is_kept.get().equals(0)):
        release(data)
    builder.ret_void()
