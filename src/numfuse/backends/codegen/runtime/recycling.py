"""The memory of temporaries whose size is known only at run time.

    void *numfuse_take_block(int64 bytes)   // Aligned, or null if there is no memory.
    void numfuse_give_block(void *block)    // Which may be null.

The C library hands large freed blocks back to the system, and each call would fault their pages in
again. So they are rounded up to a power of two, and kept on a shelf for that size. Calls run
without the GIL, so a block changes hands by one atomic exchange, and there is no lock for a fork
to inherit.
"""

from __future__ import annotations

from llvmlite import ir

from numfuse.backends.codegen.llvm.builder import (
    I1,
    I64,
    NULL,
    POINTER,
    VOID,
    Builder,
    Value,
    define,
)
from numfuse.backends.codegen.llvm.target import host
from numfuse.backends.codegen.runtime.prebuilt import load_once
from numfuse.loops.passes.buffers import ALIGNMENT

TAKE, GIVE = "numfuse_take_block", "numfuse_give_block"
_SMALLEST, _LARGEST = 1 << 16, 1 << 26  # Of those that are kept, in bytes.
_MOST_IDLE_BYTES = 256 << 20
_SHELF_BLOCKS = 16


def address(symbol: str) -> int:
    library = load_once("recycling", _emit, host(), [TAKE, GIVE], is_hot=False)
    return library.address(symbol)


def _emit(module: ir.Module) -> None:
    """The first word of `idle` counts the bytes on the shelves. A block starts with its size."""
    words = 1 + (_LARGEST.bit_length() + 1) * _SHELF_BLOCKS
    idle = ir.GlobalVariable(module, ir.ArrayType(I64, words), "idle")
    idle.initializer, idle.linkage = idle.value_type(None), "internal"
    _emit_take(define(module, TAKE, POINTER, [I64]), idle)
    _emit_give(define(module, GIVE, VOID, [POINTER]), idle)


def _is_kept(builder: Builder, size: Value) -> Value:
    return builder.and_(size >= _SMALLEST, size <= _LARGEST)


def _shelf(builder: Builder, size: Value) -> Value:
    """The logarithm of a size, rounded up."""
    return 64 - builder.index(builder.call_named("llvm.ctlz.i64", I64, size - 1, I1(0)))


def _place(builder: Builder, idle: Value, shelf: Value, position: Value) -> Value:
    return builder.offset(idle, 1 + shelf * _SHELF_BLOCKS + position, I64)


def _count(builder: Builder, idle: Value, change: Value) -> Value:
    old = builder.atomic_rmw("add", builder.offset(idle, 0), change, "monotonic")
    return builder.index(old) + change


def _emit_take(builder: Builder, idle: Value) -> None:
    (wanted,) = builder.arguments
    shelf, is_kept = _shelf(builder, wanted), _is_kept(builder, wanted)
    size = builder.choose(is_kept, builder.shl(I64(1), shelf), wanted)
    with builder.if_then(is_kept), builder.loop(0, _SHELF_BLOCKS) as search:
        place = _place(builder, idle, shelf, search.index)
        found = builder.index(builder.atomic_rmw("xchg", place, I64(0), "acquire"))
        with builder.if_then(found.differs(0)):
            _count(builder, idle, 0 - size)
            builder.ret(builder.inttoptr(found, POINTER))
    start = builder.call_named("aligned_alloc", POINTER, ALIGNMENT, size + ALIGNMENT)
    with builder.if_then(builder.is_null(start)):
        builder.ret(NULL)
    builder.write(size, start)
    builder.ret(builder.offset(start, ALIGNMENT))


def _emit_give(builder: Builder, idle: Value) -> None:
    (block,) = builder.arguments
    with builder.if_then(builder.is_null(block)):
        builder.ret_void()
    start = builder.offset(block, -ALIGNMENT)
    size = builder.read(I64, start)
    with builder.if_then(_is_kept(builder, size)):
        has_room = _count(builder, idle, size) <= _MOST_IDLE_BYTES
        with builder.if_then(has_room), builder.loop(0, _SHELF_BLOCKS) as search:
            place = _place(builder, idle, _shelf(builder, size), search.index)
            with builder.if_then(builder.try_exchange(place, I64(0), builder.ptrtoint(block, I64))):
                builder.ret_void()
        _count(builder, idle, 0 - size)
    builder.call_named("free", VOID, start)
    builder.ret_void()
