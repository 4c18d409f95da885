"""Defines what a program would import from numfuse, so that only the C library is left."""

from __future__ import annotations

from llvmlite import ir

from numfuse.backends.c.threads import JoinedWorkers
from numfuse.backends.codegen import matmul
from numfuse.backends.codegen.flow import POLL
from numfuse.backends.codegen.llvm.builder import I32, I64, NULL, POINTER, VOID, Builder, define
from numfuse.backends.codegen.llvm.target import Target
from numfuse.backends.codegen.runtime import pool
from numfuse.backends.codegen.runtime.recycling import GIVE, TAKE
from numfuse.loops.passes.buffers import ALIGNMENT


def add_runtime(
    module: ir.Module, target: Target, products: list[matmul.Variant], threads: int
) -> None:
    for routine in dict.fromkeys(products):
        matmul.emit_matmul(module, target, routine, threads)
    if pool.SYMBOL in module.globals and threads > 1:
        JoinedWorkers(module, target, threads).emit()
    elif pool.SYMBOL in module.globals:
        _run_in_turn(define(module, pool.SYMBOL, VOID, [POINTER, POINTER, I64]))
    if POLL in module.globals:
        define(module, POLL, I64, [POINTER]).ret(I64(0))
    if TAKE in module.globals:
        _take(define(module, TAKE, POINTER, [I64]))
    if GIVE in module.globals:
        builder = define(module, GIVE, VOID, [POINTER])
        builder.call_named("free", VOID, *builder.arguments)
        builder.ret_void()


def _run_in_turn(builder: Builder) -> None:
    task, context, count = builder.arguments
    with builder.loop(0, count) as tasks:
        builder.call_pointer(task, VOID, context, tasks.index, 0)
    builder.ret_void()


def _take(builder: Builder) -> None:
    """Older versions of Android have no `aligned_alloc`."""
    block = builder.stack(POINTER)
    status = builder.call_named("posix_memalign", I32, block, ALIGNMENT, *builder.arguments)
    has_failed = builder.icmp_signed("!=", status, I32(0))
    builder.ret(builder.select(has_failed, NULL, builder.read(POINTER, block)))
