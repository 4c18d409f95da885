"""The communicator context: the words through which one rank's code reaches its engine.

    void *exchange(int64 *context, int64 number, void *message, int64 *table, void *host)

makes an `Exchange`, and returns what it received, which lasts until the next one. Null means that
the call has to end, and the context's `ENDING` says why. `host` is for polling, and may be null.

The table has a row for each rank: where the bytes for that rank start in `message`, how many they
are, and how many to expect from it. To gather 80 bytes from each of two ranks, both pass
`[0, 80, 80, 0, 80, 80]`, and receive 160.
"""

from __future__ import annotations

import ctypes
import enum
from collections.abc import Callable, Sequence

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
from numfuse.ir.types import INDEX, Array

# The words of a context. `STOP` is the address of a word that is set once any rank has failed.
FUNCTION, STOP, ENDING, RANK, SIZE, BUFFER, CAPACITY, ENGINE = range(8)
START, SENT, RECEIVED, ROW = range(4)  # The words of a table's row, and their count.

Work = Callable[[int, Array], Sequence[Array]]  # Runs a rank, given the address of its context.
MISMATCH = (
    "the ranks did not reach the same collective: all must make the same calls, with the same "
    "plain arguments"
)

_SPINS_BEFORE_YIELDING = 256
_SPINS_BEFORE_SLEEPING = 5000  # A few milliseconds.
_MICROSECONDS_ASLEEP = 100
_Exchange = ctypes.CFUNCTYPE(ctypes.c_void_p, *[ctypes.c_int64] * 5)
_free = ctypes.CFUNCTYPE(None, ctypes.c_int64)(("free", ctypes.CDLL(None)))


class RankOutcome(enum.IntEnum):
    NONE = 0  # If the call has ended all the same, this rank raised or ran out of memory.
    STOPPED = 1  # Another rank failed.
    MISMATCH = 2  # The ranks were not at the same exchange, or did not agree on its sizes.
    BROKEN = 3  # The transport failed.


class Context:
    """One rank's words for one call. Leaving its `with` frees the memory that exchanges took."""

    def __init__(
        self, function: int, stop: int, rank: int, size: int, engine: Sequence[int]
    ) -> None:
        self.words = np.array([function, stop, 0, rank, size, 0, 0, *engine], INDEX)
        self.address = np.array(self.words.ctypes.data, INDEX)

    @property
    def ending(self) -> RankOutcome:
        return RankOutcome(self.words[ENDING])

    def __enter__(self) -> Context:
        return self

    def __exit__(self, *unused: object) -> None:
        _free(self.words[BUFFER])


def error_of(context: Context, error: BaseException) -> BaseException | None:
    """What a rank that ended with `error` has to report. Nothing, if it only made way."""
    if not isinstance(error, MemoryError) or context.ending is RankOutcome.NONE:
        return error
    if context.ending is RankOutcome.MISMATCH:
        return RuntimeError(MISMATCH)
    is_broken = context.ending is RankOutcome.BROKEN
    return RuntimeError("MPI could not deliver a message") if is_broken else None


def exchange(context: Array, number: Array, message: Array, table: Array) -> list[Array]:
    """An `Exchange` from Python, for back ends that have no native code."""
    message, table = np.ascontiguousarray(message), np.ascontiguousarray(table)
    function = _Exchange(ctypes.c_int64.from_address(int(context)).value)
    address = function(int(context), int(number), message.ctypes.data, table.ctypes.data, 0)
    if not address:
        raise MemoryError("an exchange between ranks did not finish")
    received = np.empty(table[RECEIVED::ROW].sum() // message.itemsize, message.dtype)
    ctypes.memmove(received.ctypes.data, address, received.nbytes)
    return [received]


def define_exchange(module: ir.Module, name: str) -> Builder:
    return define(module, name, POINTER, [POINTER, I64, POINTER, POINTER, POINTER])


def end_if(builder: Builder, condition: Value, context: Value, ending: RankOutcome) -> None:
    with builder.if_then(condition, likely=False):
        builder.write(int(ending), context, ENDING)
        builder.ret(NULL)


def reserve(builder: Builder, context: Value, table: Value) -> Value:
    """Room for all that the table says will arrive, or null."""
    with builder.loop(0, builder.read(I64, context, SIZE), carried=[1]) as ranks:
        ranks.carry(ranks.values[0] + builder.read(I64, table, ranks.index * ROW + RECEIVED))
    (needed,) = ranks.values
    with builder.if_then(builder.read(I64, context, CAPACITY) < needed):
        builder.call_named("free", VOID, builder.read(POINTER, context, BUFFER))
        builder.write(builder.call_named("malloc", POINTER, needed), context, BUFFER)
        builder.write(needed, context, CAPACITY)
    return builder.read(POINTER, context, BUFFER)


def wait(builder: Builder, is_pending: Callable[[], Value], idle: Callable[[], None]) -> None:
    """Spin, then call `idle` and give up the processor between looks, and in the end sleep."""
    with builder.while_loop([0]) as spins:
        (count,) = spins.values
        spins.require(is_pending())
        with builder.if_then(count > _SPINS_BEFORE_YIELDING):
            builder.call_named("sched_yield", I32)
            idle()
        with builder.if_then(count > _SPINS_BEFORE_SLEEPING, likely=False):
            builder.call_named("usleep", I32, I32(_MICROSECONDS_ASLEEP))
        spins.carry(count + 1)
