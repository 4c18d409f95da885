"""The engine whose ranks are the processes of an MPI communicator.

Before each exchange, and when a call or the process ends, all ranks meet in one small all-reduce.
It tells them of a failure on any rank, or of a message that its receiver does not expect, before
messages are under way, which could not be recalled.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import os
import pickle
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from numfuse.backends.codegen.llvm.builder import (
    I8,
    I32,
    I64,
    NULL,
    POINTER,
    Builder,
    Value,
    define,
)
from numfuse.backends.codegen.llvm.target import host
from numfuse.backends.codegen.runtime import pool
from numfuse.backends.codegen.runtime.prebuilt import load_once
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
from numfuse.errors import needs_extra
from numfuse.ir.types import INDEX, Array

with needs_extra("mpi", "a mesh of MPI ranks"):
    from mpi4py import MPI
    from mpi4py.run import set_abort_status

_EXCHANGE, _MEET = "numfuse_exchange_by_mpi", "numfuse_meet_by_mpi"
_FUNCTIONS = ("MPI_Iallreduce", "MPI_Irecv", "MPI_Isend", "MPI_Test")
# The words of a context. A handle is an int or a pointer, and is passed in a register as either.
_COMM, _BYTE, _UINT64, _SUM, _VOTES, _REQUESTS = range(communicator.ENGINE, communicator.ENGINE + 6)
# The words of a vote, and their count. Votes are added up, and all is well if each sum is 0.
# The balance is the hashes of what a rank sends, less those of what it expects.
_BALANCE, _FAILED, _GONE, _VOTE = range(4)
_GATHERING = -1  # The other exchanges count from 1.
_MIXER = 0x5851F42D4C957F2D
_LONGEST_MESSAGE = 1 << 30  # Bytes. MPI's counts have 32 bits.
_STATUS_BYTES = 64

_worlds: list[tuple[Any, World]] = []


def world_of(comm: Any) -> World:
    """Every rank of a communicator must be the first to ask for it together."""
    if not isinstance(comm, MPI.Intracomm):
        raise TypeError(f"`comm` must be an MPI communicator, not {type(comm).__name__}")
    if found := next((world for known, world in _worlds if known is comm), None):
        return found
    if not _worlds:
        _abort_on_errors()
        atexit.register(_leave)
    _worlds.append((comm, World(comm)))
    return _worlds[-1][1]


def _abort_on_errors() -> None:
    """As under `python -m mpi4py`, an uncaught exception on one rank ends the job."""
    earlier = sys.excepthook

    def hook(*details: Any) -> None:
        earlier(*details)
        _worlds.clear()
        set_abort_status(1)

    sys.excepthook = hook


def _leave() -> None:
    """A rank that still waits for this one learns that it has gone."""
    if MPI.Is_finalized():
        return
    worlds = [world for _, world in _worlds if not world.is_broken]
    votes = np.zeros((len(worlds), 2, _VOTE), np.uint64)
    votes[:, 0, _GONE] = 1
    pairs = zip(worlds, votes, strict=True)
    requests = [
        world.comm.Iallreduce(*([row, MPI.UINT64_T] for row in vote)) for world, vote in pairs
    ]
    while not MPI.Request.Testall(requests):
        threading.Event().wait(0.001)


class World:
    def __init__(self, comm: Any) -> None:
        self.comm = comm.Dup()  # Its messages cannot be taken for the user's.
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        self.is_broken = False
        neighbours = self.comm.Split_type(MPI.COMM_TYPE_SHARED)
        self._shares_cores = neighbours.Get_size() > 1 and "NUMFUSE_NUM_THREADS" not in os.environ
        neighbours.Free()
        self._votes = np.zeros(2 * _VOTE + 1, INDEX)  # The last word is a stop that is never set.
        self._requests = np.zeros(2 * self.size, INDEX)
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def _context(self) -> Iterator[Context]:
        if self.is_broken:
            raise RuntimeError("another rank of this mesh has exited")
        handles = [item.handle for item in (self.comm, MPI.BYTE, MPI.UINT64_T, MPI.SUM)]
        words = [
            *np.array(handles, np.uint64).view(INDEX),
            *(a.ctypes.data for a in (self._votes, self._requests)),
        ]
        function, stop = _library().address(_EXCHANGE), self._votes[-1:].ctypes.data
        with self._lock, Context(function, stop, self.rank, self.size, words) as context:
            yield context

    def run(self, work: Work) -> dict[int, Sequence[Array]]:
        """If any rank raises, all do."""
        error: BaseException | None = None
        with self._context() as context:
            try:
                with pool.occupied() if self._shares_cores else contextlib.nullcontext():
                    results = work(self.rank, context.address)
            except BaseException as raised:
                error = communicator.error_of(context, raised)
            if context.ending in (RankOutcome.NONE, RankOutcome.BROKEN):
                meet = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)(_library().address(_MEET))
                if not meet(int(context.address), 0, error is not None):
                    return {self.rank: results}
            raise self._common_error(error)

    def _common_error(self, own: BaseException | None) -> BaseException:
        sums = self._votes[_VOTE:]
        if sums[_GONE]:
            self.is_broken = True
            return own or RuntimeError("another rank of this mesh has exited")
        if not sums[_FAILED]:
            return own or RuntimeError(communicator.MISMATCH)
        reports = self.comm.allgather(own and _packed(own))
        if own:
            return own
        rank, (summary, data) = next((rank, each) for rank, each in enumerate(reports) if each)
        try:
            error: BaseException = pickle.loads(data)
        except Exception:
            error = RuntimeError(summary)
        error.add_note(f"This was raised on rank {rank}.")
        return error

    def gather(self, block: Array, parts: Mapping[int, Array]) -> None:
        """Fill each of `parts` with the block of its rank."""
        table = np.zeros((self.size, ROW), INDEX)
        table[:, SENT] = block.nbytes * (self.rank in parts)
        table[list(parts), RECEIVED] = [part.nbytes for part in parts.values()]

        def work(rank: int, context: Array) -> list[Array]:
            return communicator.exchange(context, np.array(_GATHERING), block, table.ravel())

        (received,), start = self.run(work)[self.rank], 0
        for part in parts.values():
            part[...] = received[start : start + part.size].reshape(part.shape)
            start += part.size


def _packed(error: BaseException) -> tuple[str, bytes]:
    summary = f"{type(error).__name__}: {error}"
    try:
        return summary, pickle.dumps(error)
    except Exception:
        return summary, b""


@functools.cache
def _library() -> Any:
    mpi = ctypes.CDLL(MPI.__file__)
    imports = {name: ctypes.cast(mpi[name], ctypes.c_void_p).value or 0 for name in _FUNCTIONS}
    return load_once(_EXCHANGE, _emit, host(), [_EXCHANGE, _MEET], imports, is_hot=False)


def _emit(module: ir.Module) -> None:
    _emit_meet(define(module, _MEET, I64, [POINTER, I64, I64]))
    builder = communicator.define_exchange(module, _EXCHANGE)
    context, number, message, table, _ = builder.arguments
    size = builder.read(I64, context, communicator.SIZE)
    buffer = communicator.reserve(builder, context, table)
    communicator.end_if(builder, builder.is_null(buffer), context, RankOutcome.NONE)
    balance = _balance(builder, context, number, table)
    with builder.if_then(builder.call_named(_MEET, I64, context, balance, 0).differs(0)):
        builder.ret(NULL)
    comm, byte = (builder.read(I64, context, word) for word in (_COMM, _BYTE))
    requests, faults = builder.read(POINTER, context, _REQUESTS), builder.variable(0)
    with builder.while_loop([0]) as rounds:
        (done,), posted = rounds.values, builder.variable(0)

        def post(function: str, data: Value, length: Value, peer: Value) -> None:
            with builder.if_then(length > done):
                count = builder.trunc(builder.minimum(length - done, _LONGEST_MESSAGE), I32)
                request = builder.offset(requests, posted.get(), I64)
                envelope = byte, builder.trunc(peer, I32), I32(0), comm
                arguments = builder.offset(data, done), count, *envelope, request
                code = builder.call_named(function, I32, *arguments)
                faults.set(faults.get() | builder.zext(code, I64))
                posted.set(posted.get() + 1)

        with builder.loop(0, size, carried=[0]) as peers:
            row, (filled,) = builder.offset(table, peers.index * ROW, I64), peers.values
            start, sent, received = (builder.read(I64, row, at) for at in (START, SENT, RECEIVED))
            post("MPI_Irecv", builder.offset(buffer, filled), received, peers.index)
            post("MPI_Isend", builder.offset(message, start), sent, peers.index)
            peers.carry(filled + received)
        rounds.require(builder.and_(posted.get() > 0, faults.get().equals(0)))
        with builder.loop(0, posted.get()) as each:
            faults.set(faults.get() | _finish(builder, builder.offset(requests, each.index, I64)))
        rounds.carry(done + _LONGEST_MESSAGE)
    communicator.end_if(builder, faults.get().differs(0), context, RankOutcome.BROKEN)
    builder.ret(buffer)


def _balance(builder: Builder, context: Value, number: Value, table: Value) -> Value:
    def hashed(*words: Value) -> Value:
        found = I64(_MIXER)
        for word in (number, *words):  # LLVM's own instructions, as these wrap round.
            mixed = builder.mul(builder.xor(found, word), I64(_MIXER))
            found = builder.xor(mixed, builder.lshr(mixed, I64(29)))
        return found

    rank, size = (builder.read(I64, context, at) for at in (communicator.RANK, communicator.SIZE))
    with builder.loop(0, size, carried=[0]) as peers:
        peer = peers.index
        sent, received = (builder.read(I64, table, peer * ROW + at) for at in (SENT, RECEIVED))
        owed = builder.sub(hashed(rank, peer, sent), hashed(peer, rank, received))
        peers.carry(builder.add(peers.values[0], owed))
    return peers.values[0]


def _finish(builder: Builder, request: Value) -> Value:
    """Wait for a request, and give MPI's code. MPI's own wait would never give up the processor."""
    is_done, status = builder.stack(I32), builder.stack(I8, _STATUS_BYTES, align=16)
    code = builder.variable(0)

    def is_pending() -> Value:
        code.set(builder.zext(builder.call_named("MPI_Test", I32, request, is_done, status), I64))
        is_open = builder.icmp_signed("==", builder.read(I32, is_done), I32(0))
        return builder.and_(is_open, code.get().equals(0))

    communicator.wait(builder, is_pending, lambda: None)
    return code.get()


def _emit_meet(builder: Builder) -> None:
    """`meet(context, balance, has_failed)` sets the context's ending, and returns it."""
    context, balance, has_failed = builder.arguments
    votes, request = (builder.read(POINTER, context, word) for word in (_VOTES, _REQUESTS))
    builder.write(balance, votes, _BALANCE)
    builder.write(has_failed, votes, _FAILED)
    sums = builder.offset(votes, _VOTE, I64)
    handles = [builder.read(I64, context, word) for word in (_UINT64, _SUM, _COMM)]
    code = builder.call_named("MPI_Iallreduce", I32, votes, sums, I32(_VOTE), *handles, request)
    with builder.if_else(builder.icmp_signed("==", code, I32(0))) as (started, refused):
        with started, builder.if_then(_finish(builder, request).differs(0)):
            builder.write(1, sums, _GONE)
        with refused:
            builder.write(1, sums, _GONE)
    owed, failed, gone = (builder.read(I64, sums, at) for at in (_BALANCE, _FAILED, _GONE))
    ending = builder.choose(owed.equals(0), int(RankOutcome.NONE), int(RankOutcome.MISMATCH))
    ending = builder.choose((failed | gone).equals(0), ending, int(RankOutcome.STOPPED))
    builder.write(ending, context, communicator.ENDING)
    builder.ret(ending)
