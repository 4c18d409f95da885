"""Zeroes a large array without touching it, as `calloc` does: its pages are dropped.

    int64 numfuse_clear(void *data, int64 bytes)    // Gives 0 if it leaves that to the caller.

A table of 400 MB with three marks in it then takes three pages. But a histogram that had counts
all over it in the last call will have them again, and filling its pages is faster than faulting
them in anew. So the old contents are sampled, and pages that were well used are left.
"""

from __future__ import annotations

import mmap
import sys

from llvmlite import ir

from numfuse.backends.codegen.llvm.builder import I8, I32, I64, POINTER, Builder, Value, define
from numfuse.backends.codegen.runtime.pages import GRAIN, succeeds

CLEAR = "numfuse_clear"
_SAMPLES, _MOST_UNUSED = 16, 3  # Each is one grain.


def emit_clear(module: ir.Module) -> None:
    builder = define(module, CLEAR, I64, [POINTER, I64])
    data, size = builder.arguments
    # Only Linux promises that private pages read as zeros once they have been dropped.
    if sys.platform == "linux":
        start = builder.index(builder.ptrtoint(data, I64))
        head, tail = (0 - start) & (GRAIN - 1), (start + size) & (GRAIN - 1)
        inner, length = builder.offset(data, head), size - head - tail
        with builder.if_then(length >= GRAIN), builder.if_then(_is_sparse(builder, inner, length)):
            pages = (start + head, length, I32(mmap.MADV_DONTNEED))
            with builder.if_then(succeeds(builder, "madvise", *pages)):
                for edge, count in ((data, head), (builder.offset(inner, length), tail)):
                    builder.call_named("memset", POINTER, edge, I32(0), count)
                builder.ret(I64(1))
    builder.ret(I64(0))


def _is_sparse(builder: Builder, data: Value, length: Value) -> Value:
    with builder.loop(0, _SAMPLES, carried=[0]) as samples:
        (unused,) = samples.values
        samples.require(unused <= _MOST_UNUSED)
        grain = builder.offset(data, (length // _SAMPLES * samples.index) & -GRAIN)
        samples.carry(unused + 1 - _is_used(builder, grain))
    return unused > _MOST_UNUSED


def _is_used(builder: Builder, grain: Value) -> Value:
    """1 or 0. Pages that have only been read count as resident, so the contents matter too."""
    count, is_used = GRAIN // mmap.PAGESIZE, builder.variable(0)
    flags = builder.stack(I8, GRAIN // 1024)
    with builder.if_then(succeeds(builder, "mincore", grain, GRAIN, flags)):
        with builder.loop(0, count, carried=[1]) as pages:
            flag = builder.zext(builder.read(I8, flags, pages.index), I64)
            pages.carry(pages.values[0] & flag)
        with builder.if_then(pages.values[0] > 0), builder.loop(0, GRAIN // 8) as words:
            words.require(is_used.get().equals(0))
            is_used.set(builder.zext(builder.read(I64, grain, words.index).differs(0), I64))
    return is_used.get()
