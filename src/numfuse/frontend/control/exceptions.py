"""Exception lowering: compiles `try` to branches, since the graph has no unwinding.

Inside a `try`, a check that it would catch becomes a branch. Its failing side only notes the
*cause*, a number for the handler and the class. Its other side stays open, and takes in all that
follows, until the `try` or the region around the check ends.

    try:                    if i is in bounds:
        y = x[i]                y = x[i]
        z = y + 1               z = y + 1
    except IndexError:      else:
        z = 0                   cause = 1
                            if cause == 1:
                                z = 0

After a region, what follows is a branch on whether a cause was noted, and a loop stops once one is.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from types import CellType
from typing import Any

from numfuse.errors import CaptureError
from numfuse.frontend.control import regions
from numfuse.frontend.control.joins import Join, Path
from numfuse.frontend.control.raising import (
    emit_raise,
    in_context,
    is_constant,
    proxied,
    proxy,
    raised_at,
)
from numfuse.frontend.decisions import Restart
from numfuse.frontend.host.callbacks import call_host
from numfuse.frontend.trace import Scope, Slot, current, refuse, tick
from numfuse.frontend.values import copies
from numfuse.frontend.values.convert import BEYOND_64_BITS, truth, value_of
from numfuse.frontend.values.deconstruction import context_of
from numfuse.frontend.values.lowerings import Unlowered, unsupported
from numfuse.frontend.values.representations import Costly
from numfuse.frontend.values.slots import Global, Variable
from numfuse.frontend.values.tracers import NOTHING, fresh
from numfuse.ir.graph import Node, Value
from numfuse.ir.location import blame
from numfuse.ir.types import INDEX, GraphError
from numfuse.ops import build
from numfuse.ops.effects import Check

Kinds = tuple[type[BaseException], ...]
_DEEPEST = 24  # Open branches. A further check is refused if it fails.


class Abandoned(BaseException):
    """Every run that gets here has failed already."""


NOT_THE_USERS = (Restart, Costly, Abandoned, KeyboardInterrupt, RecursionError, GraphError)


@dataclass(eq=False)
class Handler:
    """An open `try`. One that `is_barrier` stands for a block that nothing can unwind through."""

    kinds: Kinds
    wants_error: bool = False
    is_barrier: bool = False
    only_raises: bool = False  # A barrier to checks and host calls, which are too many to follow.
    start: int = field(default_factory=tick)
    checked: set[type] = field(default_factory=set)  # What checks and host calls may send here.
    # By class and line, what `raise` has sent here. None for one that differs from run to run.
    raised: dict[type, dict[Hashable, BaseException | None]] = field(default_factory=dict)

    def note(self, kind: type, error: BaseException | None) -> None:
        key = error and (raised_at(error), error.args, repr(context_of(error)))
        self.raised.setdefault(kind, {})[key] = error


@dataclass(eq=False)
class RunningGenerator:
    """A running generator, or `map`'s function. Python lets no StopIteration out of these."""

    is_suspended: bool = False
    foreign: BaseException | None = None  # Raised by its consumer, while it was suspended.
    start: int = field(default_factory=tick)


@dataclass
class _Split:
    holds: Value
    join: Join
    passing: Path
    failing: Path
    inside: contextlib.ExitStack


class ExceptionLowering:
    """`cause` holds 0, or the number in `causes` of what has been raised and not yet handled."""

    def __init__(self) -> None:
        self.handlers: list[Handler] = []
        self.causes: list[tuple[Handler, type[BaseException]]] = []
        self.cause = Variable(CellType(0), "the exception")
        self.error = Variable(CellType(NOTHING), "the exception")
        # Assigning these goes through no hook, so each new branch has to log them beforehand.
        self.variables: dict[Hashable, Slot] = {}
        self.handled: BaseException | None = None  # In an `except` or `finally` block.
        self._vague: list[BaseException] = []  # Proxies for what `raise` made and no run keeps.
        self._splits: list[_Split] = []
        self._producers: list[RunningGenerator] = []

    def note(self, slot: Slot) -> None:
        if isinstance(slot, Variable | Global):
            self.variables[slot.key] = slot

    @contextlib.contextmanager
    def handling(self, handler: Handler) -> Iterator[None]:
        if not self.handlers:
            self.variables.clear()
        self.handlers.append(handler)
        try:
            yield
        finally:
            self.handlers.remove(handler)

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        handlers, self.handlers = self.handlers, []
        try:
            with self.during(None):
                yield
        finally:
            self.handlers = handlers

    @contextlib.contextmanager
    def during(self, handled: BaseException | None) -> Iterator[None]:
        """A check that fails in this block has that exception as its `__context__`."""
        outer, self.handled = self.handled, handled
        try:
            yield
        finally:
            self.handled = outer

    @contextlib.contextmanager
    def producing(self) -> Iterator[RunningGenerator]:
        self._producers.append(RunningGenerator())
        try:
            yield self._producers[-1]
        finally:
            self._producers.pop()

    def _stops_producer(self, error: BaseException, handler: Handler | None) -> bool:
        return isinstance(error, StopIteration) and any(
            not (
                one.is_suspended or one.foreign is error or (handler and handler.start > one.start)
            )
            for one in self._producers
        )

    def _catcher(self, kind: type[BaseException]) -> Handler | None:
        found = (handler for handler in self.handlers[::-1] if issubclass(kind, handler.kinds))
        return None if kind is CaptureError else next(found, None)

    def _can_reach(self, handler: Handler, is_raise: bool = False) -> bool:
        between = (scope for scope in current().scope.chain() if scope.start > handler.start)
        is_shallow = len(self._splits) < _DEEPEST
        is_open = not handler.is_barrier and (is_raise or not handler.only_raises)
        return is_open and is_shallow and all(s.can_fail for s in between)

    def _number(self, handler: Handler, kind: type[BaseException]) -> int:
        if (handler, kind) not in self.causes:
            self.causes.append((handler, kind))
        return self.causes.index((handler, kind)) + 1

    def _fail(self, handler: Handler, kind: type[BaseException], make: Callable[[], Any]) -> None:
        with self.suspended():
            error = make() if handler.wants_error else NOTHING
        self.set_cause(self._number(handler, kind), error)

    def set_cause(self, cause: Any, error: Any = NOTHING) -> None:
        current().assign(self.cause, cause)
        current().assign(self.error, error)

    def intercept(self, node: Node) -> bool:
        """Deal with a node that an open `try` may have to catch. False leaves it to be added."""
        check = node.op
        if not isinstance(check, Check):
            unseen = [
                inner
                for part in node.regions
                if not isinstance(part, Scope)
                for inner in part.walk()
            ]
            for inner in unseen:
                if inner.op.raises and self._catcher(inner.op.raises):
                    raise _cannot_unwind(inner.op.raises)
            return False
        if self.handled is not None and not issubclass(check.kind, CaptureError):
            node.op = check = in_context(check, self.handled)
        # Python has no such limit, so no `except` is meant for it.
        if BEYOND_64_BITS in check.message or not (handler := self._catcher(check.kind)):
            return False
        holds, *details = node.operands
        if not self._can_reach(handler):
            refusal = _cannot_unwind(check.kind)
            node.op = Check(CaptureError, refusal.message, functools.partial(_again, refusal))
            return False

        def make() -> Any:
            arrays = [fresh(detail) for detail in details]
            return call_host("making the exception", check.error, arrays, {})

        handler.checked.add(check.kind)
        self._split(holds, lambda: self._fail(handler, check.kind, make))
        return True

    def routes(self) -> list[tuple[type[BaseException], int | CaptureError]]:
        """For a host call: each kind that is caught, innermost first, and what becomes of it."""
        for handler in self.handlers:
            handler.checked.update(handler.kinds)
        return [
            (
                kind,
                self._number(handler, kind) if self._can_reach(handler) else _cannot_unwind(kind),
            )
            for handler in self.handlers[::-1]
            for kind in handler.kinds
        ]

    def has_none(self) -> Value:
        """Whether nothing has been raised."""
        cause = self.cause.get()
        if isinstance(cause, int):
            return build.constant(not cause)
        return build.apply("equal", value_of(cause, INDEX), 0)

    def resume(self) -> None:
        """After something that may have failed: go on only in the runs where it has not."""
        if (known := build.known(holds := self.has_none())) is None:
            self._split(holds, lambda: None)
            self.set_cause(0)
        elif not known:
            raise Abandoned

    def _split(self, holds: Value, fail: Callable[[], None]) -> None:
        trace, join = current(), Join()
        failing, passing, inside = Path(), Path(), contextlib.ExitStack()
        with failing.entered():
            fail()
        # The variables of a call that begins inside the `try` or the region end with it.
        opened = (scope.start for scope in trace.scope.chain() if not scope.is_split)
        newest = max(next(opened), self.handlers[-1].start)
        inside.enter_context(passing.entered())
        passing.scope.can_fail = passing.scope.is_split = True
        for slot in list(self.variables.values()):
            if slot.birth < newest:
                trace.touch(slot)
        self._splits.append(_Split(holds, join, passing, failing, inside))

    def run(self, body: Callable[[], Any], is_guess: bool = False) -> tuple[Any, bool]:
        """Capture the body of a region: its result, and whether it always raises."""
        with self._closing() as outcome:
            try:
                outcome.result = body()
            except Abandoned:
                pass
            except NOT_THE_USERS:
                raise
            except BaseException as error:
                if isinstance(error, Unlowered):
                    raise unsupported("this call, with these arguments,") from None
                if isinstance(error, CaptureError) and not is_guess:
                    raise
                outcome.raises = self.throw(error)
        return outcome.result, outcome.raises

    def run_try(self, handler: Handler, body: Callable[[], Any]) -> None:
        """Capture the body of a `try`. What it raises in every run is raised now."""
        depth = len(self._splits)
        with self._closing() as outcome:
            try:
                body()
            except Abandoned:
                pass
            except (*NOT_THE_USERS, CaptureError):
                raise
            except BaseException as error:
                if len(self._splits) == depth and proxied(error) is None:
                    raise
                outcome.raises = self.throw(error)

    def throw(self, error: BaseException) -> bool:
        """Raise at run time what was raised while capturing. Whether it leaves the function."""
        trace, kind = current(), type(error)
        handler = self._catcher(kind)
        if self._stops_producer(error, handler):
            error, handler = stray_stop(error), None
        is_caught = handler is not None and self._can_reach(handler, is_raise=True)
        if (real := proxied(error)) is not None and handler and handler.only_raises and is_caught:
            self._fail(handler, kind, lambda: real)
            return False
        if real is not None:
            try:
                call_host("raising the exception", reraise, [real], {}, None)
            except Abandoned:
                return False
            error = GraphError("unreachable")
        elif handler and is_caught:
            readers = (one for one in self.handlers if one.wants_error and not one.only_raises)
            if any(issubclass(kind, one.kinds) for one in readers):
                _require_no_arrays(error)
            handler.note(kind, error if is_constant(error) else None)
            # Only `__exit__` is shown a traceback, which takes long to make.
            make = functools.partial(blame, where=raised_at(error) if handler.only_raises else None)
            self._fail(handler, kind, lambda: call_host("making the exception", make, [error], {}))
            return False
        elif handler:
            error = _cannot_unwind(kind, error)
        elif trace.decisions.may_break and self._has_vague_context(error):
            message = "only Python has the exception that this one is raised during"
            error = CaptureError(message, raised_at(error), "raise it after the `except` block")
        host_calls = len(trace.host_calls)
        with self.suspended():
            emit_raise(error)
        del trace.host_calls[host_calls:]  # Building an error's message is no host call.
        return True

    def _has_vague_context(self, error: BaseException) -> bool:
        context = context_of(error)
        return context is not None and (context in self._vague or self._has_vague_context(context))

    def _caught(self, handler: Handler, kind: type[BaseException], real: Any) -> BaseException:
        """A handler that does not read its exception gets none made, but may chain one to it."""
        if handler.wants_error:
            return proxy(kind, real)
        raised = list(handler.raised.get(kind, {}).values())
        if len(raised) == 1 and raised[0] is not None and kind not in handler.checked:
            return raised[0]
        made = proxy(kind, NOTHING)
        self._vague += [made] if raised else []
        return made

    @contextlib.contextmanager
    def _closing(self) -> Iterator[Path]:
        """Ends the branches that are opened inside the block, which says how it has ended."""
        depth, outcome = len(self._splits), Path()
        try:
            yield outcome
            while len(self._splits) > depth:
                split = self._splits.pop()
                split.inside.close()
                split.passing.result, split.passing.raises = outcome.result, outcome.raises
                paths = [split.passing, split.failing]
                split.join.cover(paths)
                split.join.require_same_layouts(None)
                outcome.result, outcome.raises = split.join.emit_branch(split.holds, paths), False
        finally:
            while len(self._splits) > depth:
                self._splits.pop().inside.close()

    def dispatch(
        self, handler: Handler, handle: Callable[[BaseException], Any], orelse: Callable[[], Any]
    ) -> None:
        """After the body of a `try`: handle its own causes, and pass the others on."""
        is_clear, cause, error = self.has_none(), self.cause.get(), self.error.get()
        self.set_cause(0)

        def among(causes: Sequence[tuple[int, type[BaseException]]]) -> None:
            if not causes:
                self.set_cause(cause, error)
                raise Abandoned
            (number, kind), *others = causes
            is_last = not others and not any(owner in self.handlers for owner, _ in self.causes)
            regions.branch(
                build.constant(True) if is_last else truth(cause == number),
                lambda: handle(self._caught(handler, kind, error)),
                lambda: among(others),
            )

        own = [(at, kind) for at, (owner, kind) in enumerate(self.causes, 1) if owner is handler]
        regions.branch(is_clear, orelse, lambda: among(own))


def _cannot_unwind(kind: type[BaseException], error: BaseException | None = None) -> CaptureError:
    refusal = refuse(
        f"{kind.__name__} is raised here at run time, and cannot be passed to the `try` or `with` "
        "block around it",
        "test for the condition with `if`, or move the block around the compiled call",
    )
    if error is not None:
        refusal.where = raised_at(error)
    return refusal


def _require_no_arrays(error: BaseException) -> None:
    """The exception that a handler gets is made by a host call, from copies."""
    if copies.arrays_in((error.args, list(vars(error).values()))):
        message = "this exception holds an array, and a handler reads it"
        raise CaptureError(message, raised_at(error), "keep the array in a variable instead")


def stray_stop(error: BaseException) -> CaptureError:
    refusal = refuse(
        "StopIteration is raised here, inside a generator or `map`",
        "end a generator with `return`, and give `next` a default",
    )
    refusal.where = raised_at(error)
    return refusal


def _again(refusal: CaptureError, *details: object) -> CaptureError:
    return CaptureError(refusal.message, refusal.where, refusal.hint)


def reraise(error: BaseException) -> None:
    raise error
