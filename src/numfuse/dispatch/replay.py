"""Replay: a call that compiled code refuses midway is undone, and Python runs it from the start.

    def walk(path, rng, n):
        code = 0
        for i in range(n):
            path[i] = step = int(rng.integers(4))
            code = code * 4 + step      # After 32 steps, this needs more than 64 bits.
        return code

Changes to objects are stored only when a run ends, so those are simply dropped. Arrays are written
and streams are advanced as it goes. If either may come before a refusal, as here, the run starts
with a *checkpoint*: a copy of `path`, and a journal that will hold the state of `rng`.

Output cannot be undone, so where it may precede a refusal the graph breaks at the output. Where a
checkpoint would cost more than compiling saves, the graph breaks at the refusal.

Nearly all arithmetic on ints could overflow, and hardly any does. So it never slows a warm call:
for its sake alone, a checkpoint that is not negligible is taken only in the first few calls, and an
overflow that cannot be undone raises OverflowError. It counts as a refusal once it has happened, or
if a loop *compounds* the int, as it does `code`: see `compounding.py`.
"""

from __future__ import annotations

import enum
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from numfuse.backends.protocol import Executable
from numfuse.dispatch.breaks import payoff
from numfuse.dispatch.compounding import compounding
from numfuse.errors import CaptureError
from numfuse.frontend.boundary import memory
from numfuse.frontend.boundary.signature import FlatInputs
from numfuse.frontend.boundary.snapshots import WriteBack
from numfuse.frontend.host.callbacks import Callback
from numfuse.frontend.host.effects import Effect, OutputOnly
from numfuse.frontend.host.journal import Journal, journal
from numfuse.frontend.origins import is_user_frame
from numfuse.frontend.program import Program
from numfuse.frontend.values.convert import BEYOND_64_BITS
from numfuse.ir.changes import store_changes
from numfuse.ir.exits import Progress, note_progress, take_progress
from numfuse.ir.graph import Node, Region
from numfuse.ir.location import Location
from numfuse.ir.types import Array
from numfuse.ops.control import Loop
from numfuse.ops.effects import COLLECTING, Check, HostCall, Snapshot
from numfuse.ops.effects.draws import Draw

_TRIAL_RUNS = 3  # A compile has cost far more than this many checkpoints.
_MOST_TRIAL_BYTES = 2**27
_SPARE_REPLAYS = 32
_CHECKPOINT, _BYTE, _REPLAY = 6000, 0.15, 100_000  # In the nanoseconds of `payoff`.
# The saving is over Python, which may take dozens of times as long as the compiled call.
_NEGLIGIBLE, _AFFORDABLE = 1 / 2000, 1 / 2


class Undone(Exception):
    """A run has been refused, and all that the caller can reach is as it was before."""

    def __init__(self, refusal: CaptureError) -> None:
        super().__init__()
        self.refusal = refusal


class _Risk(enum.IntEnum):
    NONE = 0
    OVERFLOW = 1
    GROWTH = 2  # An overflow in a loop that compounds an int.
    REFUSAL = 3


class _Hazard(NamedTuple):
    """A place where a run may be refused, and what may have been done by then."""

    node: Node
    risk: _Risk
    has_changed: bool  # An array or a stream.
    lasting: Node | None  # A host call that cannot be undone.


def _callback(node: Node) -> Callback | None:
    function = node.op.function if isinstance(node.op, HostCall) else None
    return function if isinstance(function, Callback) else None


def _risk(node: Node, is_compounding: bool) -> _Risk:
    match node.op:
        case Check(kind=kind) if issubclass(kind, CaptureError):
            return _Risk.REFUSAL
        case Check(message=message) if BEYOND_64_BITS in message:
            return _Risk.GROWTH if is_compounding else _Risk.OVERFLOW
        case Snapshot(restore=WriteBack(refusal=CaptureError())):
            return _Risk.REFUSAL
    callback = _callback(node)
    return _Risk.REFUSAL if callback and callback.may_refuse else _Risk.NONE


def _is_lasting(node: Node) -> bool:
    if callback := _callback(node):
        return callback.is_lasting
    op = node.op
    return isinstance(op, HostCall) and not isinstance(op, Draw) and op.name != COLLECTING


def _draws(node: Node) -> bool:
    return (callback := _callback(node)) is not None and callback.effect is Effect.DRAWS


def _hazards(program: Program) -> Iterator[_Hazard]:
    has_drawn, lasting, growing = False, None, compounding(program.graph)

    def pass_by(node: Node) -> None:
        nonlocal has_drawn, lasting
        has_drawn |= _draws(node)
        lasting = node if _is_lasting(node) else lasting

    def visit(region: Region, has_written: bool, is_compounding: bool) -> Iterator[_Hazard]:
        for node in region.nodes:
            if isinstance(node.op, Snapshot):
                has_written = _has_written(node.op.restore)
            if risk := _risk(node, is_compounding):
                pass_by(node)  # A host call is refused once it has been made.
                yield _Hazard(node, risk, has_written or has_drawn, lasting)
            if node.calls_host and isinstance(node.op, Loop):
                for inner in node.regions[0].walk():  # An earlier iteration has run all of it.
                    pass_by(inner)
            grows = isinstance(node.op, Loop) and not growing.isdisjoint(node.nested)
            for part in node.regions:
                yield from visit(part, has_written, is_compounding or grows)
            pass_by(node)

    return visit(program.graph, False, False)


def _has_written(restore: object) -> bool:
    return isinstance(restore, WriteBack) and bool(restore.arrays)


class Replay:
    """Runs a program that has hazards. It raises `Undone` in place of a refusal."""

    def __init__(self, program: Program, hazards: Sequence[_Hazard]) -> None:
        self._program, self._hazards = program, hazards
        copied = {copy.parameter for copy in program.copied_back}
        self._written = [at for at in program.graph.writes.values() if at not in copied]
        self._stakes = max((one.risk for one in hazards if one.has_changed), default=_Risk.NONE)
        # Without a journal, nothing tells whether a host call has been made.
        nodes = list(program.graph.walk())
        callbacks = filter(None, map(_callback, nodes))
        self._calls_user = any(one.use.is_explicit for one in callbacks)
        self._follows_output = any(one.lasting for one in hazards)
        self._follows_draws = self._stakes > _Risk.NONE and any(map(_draws, nodes))
        self._trials, self._replays, self._saving = _TRIAL_RUNS, 0, 0.0
        self.needs_checkpoint: bool | None = None  # In a warm call. The first run decides.

    @staticmethod
    def of(program: Program) -> Replay | None:
        hazards = list(_hazards(program))
        return Replay(program, hazards) if hazards else None

    def admit(self, flat: FlatInputs) -> None:
        """Raises CaptureError at the statement where the graph has to break, if there is one."""
        for place, risk, _, lasting in self._hazards:
            callback = lasting and _callback(lasting)
            is_output = callback and callback.use.is_output
            if lasting and risk >= (_Risk.GROWTH if is_output else _Risk.REFUSAL):
                line = f"line {place.location.line}" if place.location else "a later line"
                message = f"this call could not be undone if {line} had to run in Python"
                kind = OutputOnly if is_output else CaptureError
                raise kind(message, lasting.location, "move it after that line")
        at_stake = (
            one.node for one in self._hazards if one.has_changed and one.risk >= _Risk.GROWTH
        )
        if (node := next(at_stake, None)) and _BYTE * self._bytes(flat) > self._allowance(flat):
            message = "some values make this line run in Python, after writes too dear to undo"
            raise CaptureError(message, node.location, "move the writes after it")

    def _bytes(self, flat: FlatInputs) -> int:
        return sum(self._program.fetchers[at](flat.items).nbytes for at in self._written)

    def _allowance(self, flat: FlatInputs) -> float:
        return _CHECKPOINT + _AFFORDABLE * payoff.saving(self._program, flat)

    def _is_negligible(self, flat: FlatInputs) -> bool:
        cost = _CHECKPOINT + _BYTE * self._bytes(flat)
        return cost <= _NEGLIGIBLE * self._saving

    def run(self, executable: Executable, flat: FlatInputs) -> Any:
        if self.needs_checkpoint is None:
            self._saving = payoff.saving(self._program, flat)
            is_at_risk = self._follows_output or self._stakes > _Risk.NONE
            may_refuse = any(one.risk >= _Risk.GROWTH for one in self._hazards)
            self.needs_checkpoint = (
                self._stakes >= _Risk.GROWTH
                or (may_refuse and (self._follows_output or self._follows_draws))
                or self._calls_user
                or (is_at_risk and self._is_negligible(flat))
            )
            self._trials *= is_at_risk and self._bytes(flat) <= _MOST_TRIAL_BYTES
        is_trial, self._trials = self._trials > 0, max(self._trials - 1, 0)
        checked = functools.partial(self._checkpointed, executable)
        return self._program.run(checked if is_trial else self.warm(executable), flat.items)

    def still_pays(self, hits: int) -> bool:
        """Told of each replay. Whether the calls that have gone through make up for them."""
        self._replays += 1
        self.needs_checkpoint = self.needs_checkpoint or self._stakes > _Risk.NONE
        return (self._replays - _SPARE_REPLAYS) * _REPLAY <= hits * self._saving

    def warm(self, executable: Executable) -> Callable[[Sequence[Array]], Sequence[Array]]:
        run = self._checkpointed if self.needs_checkpoint else self._unchecked
        return functools.partial(run, executable)

    def _unchecked(self, executable: Executable, arguments: Sequence[Array]) -> Sequence[Array]:
        try:
            return executable(arguments)
        except Exception as error:
            self.stopped(error)
            raise

    def stopped(self, error: BaseException) -> None:
        """Told of the exception that has ended a run with no checkpoint."""
        refusal, progress = _examined(error)
        has_written = progress and self._written and _has_written(progress.restore)
        if refusal and not (has_written or self._follows_output or self._follows_draws):
            raise Undone(refusal) from None

    def _checkpointed(self, executable: Executable, arguments: Sequence[Array]) -> Sequence[Array]:
        before = {at: arguments[at].copy() for at in self._written if self._stakes}
        token = journal.set(done := Journal())
        try:
            return executable(arguments)
        except BaseException as error:
            refusal, progress = _examined(error)
            is_saved = before or not (progress and self._written and _has_written(progress.restore))
            if not (refusal and is_saved and done.is_reversible):
                raise
            take_progress(error)
            done.undo()
            _put_back(executable, arguments, before)
            if not isinstance(error, Exception):  # Ctrl-C might as well have come at the start.
                raise
            raise Undone(refusal) from None
        finally:
            journal.reset(token)


def refusal_in(error: BaseException) -> CaptureError | None:
    """The refusal that an exception from compiled code amounts to, if any."""
    return _examined(error)[0]


def _examined(error: BaseException) -> tuple[CaptureError | None, Progress | None]:
    """The refusal that an exception amounts to, if any, and how far its run had got."""
    if progress := take_progress(error):
        note_progress(error, progress)
        if progress.restore is None:  # It has finished, and a signal's handler has raised.
            return None, progress
        if isinstance(progress.restore, WriteBack) and progress.restore.refusal:
            return progress.restore.refusal, progress
    if isinstance(error, CaptureError):
        return CaptureError(error.message, error.where, error.hint), progress
    if type(error) is OverflowError and BEYOND_64_BITS in str(error):
        hint = "use floats, or keep the int small with `%` or `&`"
        return CaptureError("a Python int outgrows 64 bits", _line_of(error), hint), progress
    return None, progress


def _line_of(error: BaseException) -> Location | None:
    entry, where = error.__traceback__, None
    while entry:
        if is_user_frame(frame := entry.tb_frame):
            where = Location(frame.f_code.co_filename, entry.tb_lineno, frame.f_code.co_name)
        entry = entry.tb_next
    return where


def _put_back(executable: Executable, arguments: Sequence[Array], before: dict[int, Array]) -> None:
    """Other threads may own some elements. A second run, on copies, shows which this one wrote."""
    after = list(arguments)
    if before and threading.active_count() > 1:
        for at, start in before.items():
            after[at] = memory.laid_out_like(arguments[at], start)
        token = journal.set(again := Journal())
        try:
            executable(after)
        except Exception as error:
            take_progress(error)
        finally:
            journal.reset(token)
            again.undo()
    for at, start in before.items():
        store_changes(arguments[at], after[at], start)
