"""The *blocks* that a program takes as it runs: its arrays of run-time size, and its large ones.

    void *numfuse_take_block(int64 bytes)   // Aligned, or null if there is no memory.
    void numfuse_give_block(void *block)    // Which may be null.
    void *numfuse_offer_block(void *block, int64 bytes)

The C library hands freed blocks back to the system, and each call would fault their pages in again.
So middling ones are rounded up to a power of two, and kept on a shelf for that size. Calls run
without the GIL, so a block changes hands by one atomic exchange, and there is no lock for a fork to
inherit. Larger ones are ranges of pages: see `pages.py`.

One of those can become the memory of a result, with no copy. To *offer* it cuts it down to the
array's size, and notes how its next owner is to `FREE` it. The offer of any other is null.
"""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable

import numpy as np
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
from numfuse.backends.codegen.llvm.engine import Library
from numfuse.backends.codegen.llvm.target import host
from numfuse.backends.codegen.runtime.clearing import CLEAR, emit_clear
from numfuse.backends.codegen.runtime.pages import BEFORE_FORK, GRAIN, IN_CHILD, SETTLE, TRIM, Pages
from numfuse.backends.codegen.runtime.prebuilt import load_once
from numfuse.loops.passes.buffers import ALIGNMENT

TAKE, GIVE, OFFER = "numfuse_take_block", "numfuse_give_block", "numfuse_offer_block"
SYMBOLS = (TAKE, GIVE, OFFER, SETTLE, CLEAR)  # What a program may import.
# Words of the header before a block's data. The last two are left to the next owner.
_SIZE, FREE = -ALIGNMENT // 8, -3
_SMALLEST_SHELVED, LARGEST_SHELVED = 1 << 16, 1 << 20  # In bytes.
_SHELF_BLOCKS = 16


@functools.cache
def _library() -> Library:
    # NumPy's own switch for huge pages holds for these blocks too.
    huge = bool(np._core.multiarray._get_madvise_hugepage())  # type: ignore[attr-defined]
    emit = functools.partial(_emit, wants_huge_pages=huge)
    exports = [*SYMBOLS, TRIM, BEFORE_FORK, IN_CHILD]
    library = load_once(("recycling", huge), emit, host(), exports, is_hot=False)
    before, after = (ctypes.PYFUNCTYPE(None)(library.address(at)) for at in (BEFORE_FORK, IN_CHILD))
    os.register_at_fork(before=before, after_in_child=after)
    return library


def address(symbol: str) -> int:
    return _library().address(symbol)


@functools.cache
def trimmer() -> Callable[[], None]:
    """What gives the system the idle pages that are not kept for good."""
    return ctypes.PYFUNCTYPE(None)(address(TRIM))


def _emit(module: ir.Module, wants_huge_pages: bool) -> None:
    words = (LARGEST_SHELVED.bit_length() + 1) * _SHELF_BLOCKS
    shelves = ir.GlobalVariable(module, ir.ArrayType(I64, words), "shelves")
    shelves.initializer, shelves.linkage = shelves.value_type(None), "internal"
    pages = Pages(module, wants_huge_pages)
    emit_clear(module)
    _emit_take(define(module, TAKE, POINTER, [I64]), shelves, pages)
    _emit_give(define(module, GIVE, VOID, [POINTER]), shelves, pages)
    builder = define(module, "free_result", VOID, [POINTER], internal=True)
    builder.call_named(GIVE, VOID, *builder.arguments)
    builder.call_named(SETTLE, VOID, pages.results_word(builder))
    _emit_offer(define(module, OFFER, POINTER, [POINTER, I64]), builder.finish(), pages)


def _shelf(builder: Builder, size: Value) -> Value:
    """The logarithm of a size, rounded up."""
    return 64 - builder.index(builder.call_named("llvm.ctlz.i64", I64, size - 1, I1(0)))


def _place(builder: Builder, shelves: Value, shelf: Value, position: Value) -> Value:
    return builder.offset(shelves, shelf * _SHELF_BLOCKS + position, I64)


def _start(builder: Builder, block: Value) -> Value:
    return builder.index(builder.ptrtoint(block, I64)) - ALIGNMENT


def _return_block(builder: Builder, start: Value, size: Value) -> None:
    with builder.if_then(builder.is_null(start)):
        builder.ret(NULL)
    builder.write(size, start)
    builder.ret(builder.offset(start, ALIGNMENT))


def _emit_take(builder: Builder, shelves: Value, pages: Pages) -> None:
    """The size of a range of pages counts its header, and that of any other block does not."""
    (wanted,) = builder.arguments
    with builder.if_then(wanted > LARGEST_SHELVED):
        size = builder.round_up(wanted + ALIGNMENT, GRAIN)
        _return_block(builder, builder.inttoptr(builder.call(pages.take, [size]), POINTER), size)
    shelf, is_kept = _shelf(builder, wanted), wanted >= _SMALLEST_SHELVED
    size = builder.choose(is_kept, builder.shl(I64(1), shelf), wanted)
    with builder.if_then(is_kept), builder.loop(0, _SHELF_BLOCKS) as search:
        place = _place(builder, shelves, shelf, search.index)
        found = builder.index(builder.atomic_rmw("xchg", place, I64(0), "acquire"))
        with builder.if_then(found.differs(0)):
            builder.ret(builder.inttoptr(found, POINTER))
    start = builder.call_named("aligned_alloc", POINTER, ALIGNMENT, size + ALIGNMENT)
    _return_block(builder, start, size)


def _emit_give(builder: Builder, shelves: Value, pages: Pages) -> None:
    (block,) = builder.arguments
    with builder.if_then(builder.is_null(block)):
        builder.ret_void()
    size = builder.read(I64, block, _SIZE)
    with builder.if_then(size > LARGEST_SHELVED):
        builder.call(pages.give, [_start(builder, block), size])
        builder.ret_void()
    with builder.if_then(size >= _SMALLEST_SHELVED), builder.loop(0, _SHELF_BLOCKS) as search:
        place = _place(builder, shelves, _shelf(builder, size), search.index)
        with builder.if_then(builder.try_exchange(place, I64(0), builder.ptrtoint(block, I64))):
            builder.ret_void()
    builder.call_named("free", VOID, builder.offset(block, -ALIGNMENT))
    builder.ret_void()


def _emit_offer(builder: Builder, free: Value, pages: Pages) -> None:
    block, used = builder.arguments
    with builder.if_then(builder.or_(builder.is_null(block), used <= LARGEST_SHELVED)):
        builder.ret(NULL)
    size, kept = builder.read(I64, block, _SIZE), builder.round_up(used + ALIGNMENT, GRAIN)
    with builder.if_then(kept < size):
        builder.write(kept, block, _SIZE)
        builder.call(pages.give, [_start(builder, block) + kept, size - kept])
    builder.write(builder.offset(free, 0), block, FREE)
    builder.ret(block)
