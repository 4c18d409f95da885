"""A thread pool that ends with its program, or before its library is unloaded."""

from __future__ import annotations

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
from numfuse.backends.codegen.llvm.target import Target
from numfuse.backends.codegen.runtime.workers import Workers

_STOP = "pool.stop"


class JoinedWorkers(Workers):
    """The first word of `_owners` is the process while workers run. The rest are their handles."""

    def __init__(self, module: ir.Module, target: Target, threads: int) -> None:
        super().__init__(module, target, threads)
        self._owners = ir.GlobalVariable(module, ir.ArrayType(I64, threads), "pool.owners")
        self._owners.initializer, self._owners.type = self._owners.value_type(None), POINTER
        self._stop = self._emit_stop()

    def _set_owner(self, builder: Builder, process: Value) -> Value:
        return builder.index(builder.atomic_rmw("xchg", self._owners, process, "seq_cst"))

    def goes_on(self, builder: Builder) -> Value:
        return builder.read_atomic(self._owners).differs(0)

    def create(self, builder: Builder, thread: Value, attributes: Value, worker: Value) -> None:
        with builder.if_then(self._set_owner(builder, _process(builder)).equals(0)):
            builder.call_named("atexit", I32, builder.offset(self._stop, 0))
        handle = builder.offset(self._owners, thread, I64)
        number = builder.inttoptr(thread, POINTER)
        status = builder.call_named("pthread_create", I32, handle, attributes, worker, number)
        with builder.if_then(builder.icmp_signed("!=", status, I32(0))):
            builder.write(0, handle)

    def _emit_stop(self) -> Value:
        """A forked child has no workers to join. The pool stays busy, so later calls work alone."""
        builder = define(self.module, _STOP, VOID, [])
        is_ours = builder.read_atomic(self._owners).equals(_process(builder))
        with builder.if_then(is_ours), builder.if_then(self.hold(builder, builder.index(1))):
            self._set_owner(builder, I64(0))
            self.rouse(builder)
            with builder.loop(1, self.threads) as threads:
                handle = builder.read(I64, self._owners, threads.index)
                with builder.if_then(handle.differs(0)):
                    builder.call_named("pthread_join", I32, handle, NULL)
        return builder.finish()


def _process(builder: Builder) -> Value:
    return builder.sext(builder.call_named("getpid", I32), I64)
