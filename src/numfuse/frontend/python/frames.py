"""The control flow of one running function: what its rewritten statements call."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from types import CellType, FunctionType, GeneratorType
from typing import Any

from numfuse.errors import CaptureError
from numfuse.frontend.budget import unrolling
from numfuse.frontend.containers import iteration
from numfuse.frontend.containers.dynamic_lists import ListStorage
from numfuse.frontend.control import regions
from numfuse.frontend.control.exceptions import NOT_THE_USERS, ExceptionLowering, Handler, reraise
from numfuse.frontend.control.generators import Pushable, can_push
from numfuse.frontend.heap.collection import collection
from numfuse.frontend.python import library_calls, objects
from numfuse.frontend.python.managers import Managed
from numfuse.frontend.python.unpacking import followed
from numfuse.frontend.rewrite import functions
from numfuse.frontend.rewrite.statements import BREAK, CONTINUE, RETURN, RUNNING
from numfuse.frontend.trace import Slot, current, refuse, tick
from numfuse.frontend.values import structures
from numfuse.frontend.values.convert import python_scalar, truth, value_of
from numfuse.frontend.values.slots import Global, Variable
from numfuse.frontend.values.specialisation import concrete, concrete_for, constant, is_cheap
from numfuse.frontend.values.texts import class_of_text
from numfuse.frontend.values.tracers import NOTHING, Choice, Opaque
from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Value
from numfuse.ir.types import INDEX
from numfuse.ops import build
from numfuse.ops.control import FOREVER

Names = Sequence[str]
Block = Callable[[], Any]


@dataclass(frozen=True)
class LoopShape:
    statement: Hashable
    assigned: Names
    dead: Names  # Between iterations and afterwards.
    statuses: Sequence[int]  # The exits that the body has.
    is_comprehension: bool
    start: int = field(default_factory=tick)


class Frame:
    """`own` and `outer` are closures over the function's locals and nonlocals."""

    def __init__(self, own: FunctionType, outer: FunctionType, global_names: Names) -> None:
        trace = self.trace = current()
        self.slots: dict[str, Slot] = {}
        for name, cell in functions.cells_of(own).items():
            self.slots[name] = Variable(trace.born(cell), name)
        shared: dict[str, Slot] = {name: Global(own.__globals__, name) for name in global_names}
        shared |= {name: Variable(cell, name) for name, cell in functions.cells_of(outer).items()}
        for slot in shared.values():
            slot.get()
            trace.touch(slot)
        self.slots |= shared
        self.status = Variable(trace.born(CellType(RUNNING)), "the status")
        self.result = Variable(trace.born(CellType(NOTHING)), "the result")

    def _forget(self, names: Names) -> None:
        for name in names:
            self.trace.assign(self.slots[name], NOTHING)

    def _run(self, block: Block, assigned: Names, dead: Names) -> None:
        for name in assigned:
            self.trace.touch(self.slots[name])
        block()
        self._forget(dead)

    def _has_status(self, status: int) -> Value:
        held = self.status.get()
        if isinstance(held, int):
            return build.constant(held == status)
        return build.apply("equal", value_of(held, INDEX), status)

    def branch(
        self, site: Hashable, test: Any, then: Block, orelse: Block, assigned: Names, dead: Names
    ) -> None:
        if isinstance(test, bool):
            self._run(then if test else orelse, assigned, ())
        else:
            sides = [functools.partial(self._run, side, assigned, dead) for side in (then, orelse)]
            regions.branch(truth(test), sides[0], sides[1], site)

    def leave(self, status: int, dead: Names, result: Any = None) -> None:
        self.trace.assign(self.status, status)
        if status == RETURN:
            self.trace.assign(self.result, result)
        if self.trace.scope.start > self.status.birth:
            self._forget(dead)

    def returned(self, dead: Names) -> Any:
        """The trace keeps every variable alive, which must not keep their arrays in reach."""
        result = self.result.get()
        for slot in (self.result, *(self.slots[name] for name in dead)):
            slot.set(NOTHING)
        return result

    def unless_left(
        self, site: Hashable, block: Block, assigned: Names, dead: Names, skipped: Names = ()
    ) -> None:
        def carry_on() -> None:
            self.trace.assign(self.status, RUNNING)
            self._run(block, assigned, dead)

        regions.branch(self._has_status(RUNNING), carry_on, lambda: self._forget(skipped), site)

    def try_(
        self,
        kinds: Callable[[], Any],
        wants_error: bool,
        body: Block,
        catch: Callable[[BaseException], Any],
        orelse: Block,
        assigned: Names,
    ) -> None:
        """`try`, with its `except` clauses in `catch`: see `frontend.control.exceptions`."""
        handler = Handler(tuple(structures.nested(kinds())), wants_error)
        self._try(handler, body, catch, orelse, assigned)

    def _try(
        self,
        handler: Handler,
        body: Block,
        catch: Callable[[BaseException], Any],
        orelse: Block,
        assigned: Names,
    ) -> None:
        exceptions: ExceptionLowering = self.trace.exceptions

        def handle(error: BaseException) -> None:
            with exceptions.during(error):
                self._run(functools.partial(catch, error), assigned, ())

        try:
            with exceptions.handling(handler):
                exceptions.run_try(handler, functools.partial(self._run, body, assigned, ()))
        except (*NOT_THE_USERS, CaptureError):
            raise
        except handler.kinds as error:
            return handle(error)
        exceptions.dispatch(handler, handle, functools.partial(self._run, orelse, assigned, ()))

    def _protected(
        self, body: Block, leave: Callable[[BaseException | None], Any], assigned: Names
    ) -> None:
        """Run `leave` however `body` ends. It says whether it has dealt with the exception."""

        def finish(error: BaseException | None = None) -> None:
            status, result = self.status.get(), self.result.get()
            self.trace.assign(self.status, RUNNING)
            is_handled = leave(error)

            def go_on() -> None:
                self.trace.assign(self.status, status)
                self.trace.assign(self.result, result)
                if error is not None:
                    regions.branch(
                        truth(is_handled), lambda: None, functools.partial(reraise, error)
                    )

            regions.branch(self._has_status(RUNNING), go_on, lambda: None)

        handler = Handler((BaseException,), wants_error=True, only_raises=True)
        self._try(handler, body, finish, finish, assigned)

    def finally_(self, body: Block, cleanup: Block, assigned: Names) -> None:
        def leave(error: BaseException | None) -> bool:
            cleanup()
            return False

        self._protected(body, leave, assigned)

    def with_(self, manager: Managed, body: Callable[[Any], Any], assigned: Names) -> None:
        if manager.is_inert or manager.leaves_once:
            with manager as entered:
                self._run(functools.partial(body, entered), assigned, ())
        else:
            self._protected(functools.partial(body, manager.enter()), manager.leave, assigned)

    def _clear(self, shape: LoopShape, status: int) -> None:
        """End the effect of a `continue` or a `break`."""
        if status not in shape.statuses:
            return
        cleared: Any = RUNNING
        if max(shape.statuses) > status:
            held = self.status.get()
            if isinstance(held, int):
                cleared = RUNNING if held == status else held
            else:
                cleared = python_scalar(build.select(self._has_status(status), RUNNING, held.value))
        self.trace.assign(self.status, cleared)

    def _iterate(self, shape: LoopShape, body: Block) -> None:
        self._run(body, shape.assigned, ())
        self._clear(shape, CONTINUE)

    def _finish(self, shape: LoopShape) -> Any:
        """Whether the loop ran to its end, as its `else` block asks."""
        finished = python_scalar(self._has_status(RUNNING))
        self._clear(shape, BREAK)
        return finished

    def _loop(
        self, shape: LoopShape, count: Dim, first: Value, step: Callable[[Dim], Value]
    ) -> None:
        def body(skipped: int, index: Dim) -> Value:
            self._begin(shape)
            proceed = step(skipped + index)
            self._forget(shape.dead)
            return proceed

        site = regions.site_here(shape.statement)
        starts = build.all_of(first, build.at_most(1, count))
        variables = [*self.slots.values(), self.status, self.result]
        may_peel = not shape.is_comprehension and is_cheap(starts)
        loop = functools.partial(regions.loop, collector=functools.partial(collection, variables))
        try:
            loop(count, first, functools.partial(body, 0), site, may_peel, variables)
        except regions.NewKeys:
            if concrete(starts, "to know whether this loop runs"):
                rest = count if count == FOREVER else dims.maximum(count - 1, 0)
                loop(rest, body(0, 0), functools.partial(body, 1), site)

    def _begin(self, shape: LoopShape) -> None:
        """An iteration begins only if none has left the loop."""
        if shape.statuses:
            self.trace.assign(self.status, RUNNING)
            self.trace.assign(self.result, NOTHING)

    def for_loop(self, shape: LoopShape, iterable: Any, body: Callable[[Any], None]) -> Any:
        if isinstance(iterable, Choice):
            return regions.for_each_option(iterable, lambda item: self.for_loop(shape, item, body))
        if isinstance(iterable, Opaque) and not class_of_text(iterable):
            return self._host_loop(shape, iterable, body)
        iterable = followed(iterable)
        if objects.special(iterable, "__iter__") and not iteration.is_indexed(iterable):
            iterable = self.trace.call(iter, iterable)
        if can_push(iterable):
            iterable.push(functools.partial(self._take, shape, body))
            return self._finish(shape)
        need = regions.static_need(regions.site_here(shape.statement))
        if need or not iteration.is_indexed(iterable):
            copies = self._unroll(shape, iter(iteration.unrolled(iterable, need)), body, need)
            self.trace.note_unrolled(copies, need or f"it runs over a {type(iterable).__name__}")
            if isinstance(iterable, GeneratorType) and self.trace.birth(iterable) > shape.start:
                iterable.close()  # Python drops it here, which runs its `finally` blocks.
            return self._finish(shape)
        source = iteration.indexed(iterable)
        if source.count in (0, 1) or (shape.is_comprehension and iteration.is_few(source.count)):
            count, around = source.static_count(), self.trace.unrolled
            try:
                self.trace.unrolled *= count
                self._unroll(shape, map(source.item, range(count)), body, None)
            finally:
                self.trace.unrolled = around
            if count and isinstance(iterable, ListStorage | iteration.Cursor):
                source.item(0)  # It objects if a list's length has changed.
            self.trace.note_unrolled(count, "it is a short comprehension")
            return self._finish(shape)

        def step(index: Dim) -> Value:
            self._iterate(shape, lambda: body(source.item(index)))
            return self._has_status(RUNNING)

        self._loop(shape, source.count, build.constant(True), step)
        return self._finish(shape)

    def _take(self, shape: LoopShape, body: Callable[[Any], None], item: Any) -> Any:
        """One iteration of a loop over a generator. Returns whether it has left the loop."""
        self._begin(shape)
        self._iterate(shape, lambda: body(item))
        self._forget(shape.dead)
        is_running = python_scalar(self._has_status(RUNNING))
        return self.trace.call(operator.not_, is_running)

    def _unroll(
        self,
        shape: LoopShape,
        items: Iterator[Any],
        body: Callable[[Any], None],
        need: CaptureError | None,
    ) -> int:
        """Returns how many iterations there were."""
        may_leave = any(status != CONTINUE for status in shape.statuses)
        expected = 0 if may_leave and type(items) is zip else iteration.expected_count(items)
        with unrolling(self.trace, expected) as advance:
            for count in itertools.count(1):
                running = constant(self._has_status(RUNNING))
                if running is not None and not running:
                    break
                if running is None and isinstance(items, GeneratorType | Pushable):
                    raise refuse(
                        "this loop may end at run time, but its generator would go on running",
                        "loop over `list(...)` of the generator, or over a range or an array",
                    )
                if (item := next(items, NOTHING)) is NOTHING:
                    break
                advance()
                iteration.count_unrolled(count, need)
                block = functools.partial(self._iterate, shape, functools.partial(body, item))
                self.unless_left((shape.statement, "rest"), block, (), shape.dead)
        return count - 1

    def _host_loop(self, shape: LoopShape, iterable: Opaque, body: Callable[[Any], None]) -> Any:
        items = self.trace.call(iter, iterable)
        latest = Variable(self.trace.born(CellType(NOTHING)), "the item")

        def test() -> Any:
            has_item, item = library_calls.host_next(items)
            self.trace.assign(latest, item)
            return has_item

        return self.while_loop(shape, test, lambda: body(latest.get()))

    def while_loop(self, shape: LoopShape, test: Block, body: Block) -> Any:
        def ask() -> Any:
            for name in shape.assigned:
                self.trace.touch(self.slots[name])
            answers.append(test())
            return answers[-1]

        answers: list[Any] = []

        def step(index: Dim) -> Value:
            self._iterate(shape, body)
            return truth(regions.branch(self._has_status(RUNNING), ask, lambda: False))

        proceed = truth(ask())
        if need := regions.static_need(regions.site_here(shape.statement)):
            with unrolling(self.trace) as advance:
                for count in itertools.count(1):
                    if not concrete_for(proceed, need):
                        break
                    advance()
                    iteration.count_unrolled(count, need)
                    proceed = step(count)
                    self.trace.note_unrolled(count, need)
        elif (known := constant(proceed)) is None or known:
            self._loop(shape, FOREVER, proceed, step)
            exits = [status for status in shape.statuses if status != CONTINUE]
            if len(exits) == 1 and all(answer is True for answer in answers):  # `while True`
                self.trace.assign(self.status, exits[0])
        return self._finish(shape)
