"""Makes the arrays that a call returns. Large ones are aligned, and their memory is recycled.

The C library hands freed blocks back to the system, and faulting their pages in again can take as
long as the call itself. So large results get a NumPy memory handler (NEP 49) that keeps the blocks
that were freed last. They are still ordinary arrays that own their data.

There may be no GIL, so a thread claims the list of blocks before it looks at it. If another has the
list, it goes to NumPy's allocator instead. No thread waits, so `fork` cannot leave one waiting.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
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
from numfuse.backends.codegen.llvm.target import host
from numfuse.backends.codegen.runtime import cpython
from numfuse.backends.codegen.runtime.prebuilt import load_once
from numfuse.ir.types import Array, DType
from numfuse.loops.passes.buffers import ALIGNMENT

SMALLEST_RECYCLED = 1 << 16  # Bytes.
_MOST_IDLE_BYTES = 128 << 20
_MOST_IDLE_BLOCKS = 256
_START, _SIZE = -2, -1  # The words before an array's data.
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


@functools.cache
def _handler() -> tuple[Callable[[object], object], object]:
    item, pointer = ctypes.py_object, ctypes.c_void_p
    default = item.from_address(cpython.address("PyDataMem_DefaultHandler")).value
    plain = _Handler.from_address(cpython.in_capsule(default, _CAPSULE_NAME))
    names = [f"numfuse_{name}" for name in _FUNCTIONS]
    imports = {"numpy_malloc": plain.malloc, "numpy_free": plain.free}
    library = load_once("results", _emit, host(), names, imports, is_hot=False)
    handler = _Handler(b"numfuse", 1, plain.context, *map(library.address, names))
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
