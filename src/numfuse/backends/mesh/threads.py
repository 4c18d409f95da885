"""The engine whose ranks are threads of this process, which copy straight from each other."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Sequence

import numpy as np
from llvmlite import ir

from numfuse.backends.codegen.flow import POLL
from numfuse.backends.codegen.llvm.builder import I64, NULL, POINTER, Builder, Value
from numfuse.backends.codegen.llvm.target import host
from numfuse.backends.codegen.runtime import pool
from numfuse.backends.codegen.runtime.prebuilt import load_once
from numfuse.backends.cpu import shim
from numfuse.backends.mesh import communicator
from numfuse.backends.mesh.communicator import (
    RECEIVED,
    ROW,
    SENT,
    START,
    Context,
    RankOutcome,
    Work,
)
from numfuse.ir.types import INDEX, Array

_SYMBOL = "numfuse_exchange_by_threads"
# The words of the board that a call's ranks share. Each rank posts a notice on a line of its own.
_LINE = 16
_STOP, _ARRIVED, _NOTICES = 0, _LINE, 2 * _LINE
_NUMBER, _MESSAGE, _TABLE, _IS_DONE = range(4)
# The engine's words of a context. `_DUE` arrivals complete the last barrier.
_BOARD, _DUE = communicator.ENGINE, communicator.ENGINE + 1


class Threads:
    def __init__(self, size: int) -> None:
        self.size = size

    def run(self, work: Work) -> dict[int, Sequence[Array]]:
        """The first rank runs on this thread, so host calls and Ctrl-C happen here."""
        board = np.zeros(_NOTICES + _LINE * self.size, INDEX)
        results: dict[int, Sequence[Array]] = {}
        errors: dict[int, BaseException] = {}
        start, function = board.ctypes.data, _address()

        def serve(rank: int) -> None:
            with Context(function, start, rank, self.size, [start, 0]) as context:
                try:
                    results[rank] = work(rank, context.address)
                    board[_NOTICES + _LINE * rank + _IS_DONE] = 1
                except BaseException as error:
                    board[_STOP] = 1
                    if own := communicator.error_of(context, error):
                        errors[rank] = own

        threads = [threading.Thread(target=serve, args=(rank,)) for rank in range(1, self.size)]
        with pool.occupied() if threads else contextlib.nullcontext():
            try:
                for thread in threads:
                    thread.start()
                serve(0)
                _join(threads)
            except BaseException:
                board[_STOP] = 1
                _join(threads)
                raise
        if errors:
            raise errors[min(errors)]
        return dict(sorted(results.items()))


def _join(threads: Sequence[threading.Thread]) -> None:
    for thread in threads:
        if thread.ident is not None:
            thread.join()


@functools.cache
def _address() -> int:
    imports = {POLL: shim.imports()[POLL]}
    return load_once(_SYMBOL, _emit, host(), [_SYMBOL], imports, is_hot=False).address(_SYMBOL)


def _emit(module: ir.Module) -> None:
    builder = communicator.define_exchange(module, _SYMBOL)
    context, number, message, table, caller = builder.arguments
    rank, size = (builder.read(I64, context, at) for at in (communicator.RANK, communicator.SIZE))
    board = builder.read(POINTER, context, _BOARD)
    buffer = communicator.reserve(builder, context, table)
    communicator.end_if(builder, builder.is_null(buffer), context, RankOutcome.NONE)
    for word, value in ((_NUMBER, number), (_MESSAGE, message), (_TABLE, table)):
        builder.write(value, _notice(builder, board, rank), word)
    is_interrupted = _meet(builder, context, board, caller)
    fits = builder.variable(1)
    with builder.loop(0, size, carried=[0]) as sources:
        notice, (filled,) = _notice(builder, board, sources.index), sources.values
        row = builder.offset(builder.read(POINTER, notice, _TABLE), rank * ROW, I64)
        length = builder.read(I64, table, sources.index * ROW + RECEIVED)
        is_same = builder.read(I64, notice, _NUMBER).equals(number)
        is_expected = builder.and_(is_same, builder.read(I64, row, SENT).equals(length))
        with builder.if_else(is_expected) as (expected, unexpected):
            with expected:
                sent = builder.read(POINTER, notice, _MESSAGE)
                part = builder.offset(sent, builder.read(I64, row, START))
                builder.call_named("memcpy", POINTER, builder.offset(buffer, filled), part, length)
            with unexpected:
                fits.set(0)
        sources.carry(filled + length)
    # All are known to be on their way here, and none may leave while its message is being read.
    due = _arrive(builder, context, board)
    communicator.wait(builder, lambda: builder.read_atomic(board, _ARRIVED) < due, lambda: None)
    communicator.end_if(builder, is_interrupted, context, RankOutcome.NONE)
    communicator.end_if(builder, fits.get().equals(0), context, RankOutcome.MISMATCH)
    builder.ret(buffer)


def _notice(builder: Builder, board: Value, rank: Value) -> Value:
    return builder.offset(board, rank * _LINE + _NOTICES, I64)


def _arrive(builder: Builder, context: Value, board: Value) -> Value:
    due = builder.read(I64, context, _DUE) + builder.read(I64, context, communicator.SIZE)
    builder.write(due, context, _DUE)
    builder.atomic_rmw("add", builder.offset(board, _ARRIVED, I64), I64(1), "seq_cst")
    return due


def _meet(builder: Builder, context: Value, board: Value, caller: Value) -> Value:
    """Wait for all ranks, or end the call. Says whether a signal's handler raised meanwhile.

    A rank leaves only by taking its arrival back, which it cannot once all have arrived.
    """
    due, ending = _arrive(builder, context, board), builder.variable(-1)

    def idle() -> None:
        with builder.if_then(ending.get() < 0):
            with builder.loop(0, builder.read(I64, context, communicator.SIZE)) as ranks:
                notice = _notice(builder, board, ranks.index)
                with builder.if_then(builder.read_atomic(notice, _IS_DONE).differs(0)):
                    ending.set(int(RankOutcome.MISMATCH))
            with builder.if_then(builder.is_not_null(caller)):  # noqa: SIM117
                with builder.if_then(builder.call_named(POLL, I64, caller).differs(0)):
                    ending.set(int(RankOutcome.NONE))
                    builder.write(1, board, _STOP)

    def is_pending() -> Value:
        arrived = builder.read_atomic(board, _ARRIVED)
        with builder.if_then(
            builder.and_(ending.get() < 0, builder.read_atomic(board, _STOP).differs(0))
        ):
            ending.set(int(RankOutcome.STOPPED))
        with builder.if_then(builder.and_(ending.get() >= 0, arrived < due), likely=False):
            counter = builder.offset(board, _ARRIVED, I64)
            with builder.if_then(builder.try_exchange(counter, arrived, arrived - 1)):
                builder.write(ending.get(), context, communicator.ENDING)
                builder.ret(NULL)
        return arrived < due

    communicator.wait(builder, is_pending, idle)
    return ending.get().equals(int(RankOutcome.NONE))
