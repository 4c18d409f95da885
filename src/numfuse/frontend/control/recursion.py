"""Captures a recursive function once, with real calls, where inlining it would never end.

Calls are inlined at first. When that gets no nearer to an end, goes too deep or makes too much
code, the function is decided to be recursive, and capture starts again. Its body is then traced to
a fixed point, like that of a loop, and each call of itself becomes a `Recur` node:

    def depth(n):          pass 1    `n` is 5 and passes 4, so it is an int. No call has returned
        if n <= 0:         pass 2    one path returns 0, and the other still finds no result
            return 0       pass 3    the call gives 0 and the body 1, so the result is an int
        return 1 + depth(n - 1)      pass 4    all fits

Functions that it calls are inlined as usual, so a mutual recursion is that of its outermost member.
`passing.py` says what crosses a call, and `passes.call_stack` makes a loop of the last pass.

If that is refused, the outermost call is *peeled*: it is inlined, so that what it makes, such as a
memo, comes from outside the recursion. If that is refused too, all calls are inlined again.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from types import FunctionType, MethodType
from typing import Any, cast

from numfuse.errors import CaptureError
from numfuse.frontend import budget
from numfuse.frontend.control import passing, pool_limits
from numfuse.frontend.control.joins import Path
from numfuse.frontend.control.subgraphs import spliced
from numfuse.frontend.decisions import Topic
from numfuse.frontend.trace import current, refuse, tick
from numfuse.frontend.values.specialisation import is_steady
from numfuse.frontend.values.storage import Allocation, Cell
from numfuse.frontend.values.structures import Standin, is_container
from numfuse.frontend.values.tracers import NOTHING, Choice, Traced, TracedScalar
from numfuse.ir import dims
from numfuse.ir.graph import Region, Value, bind_results, emit
from numfuse.ir.types import INDEX_SCALAR, ArrayType
from numfuse.ops import build
from numfuse.ops.tools import fit
from numfuse.passes.call_stack import emit_recursion
from numfuse.passes.continuations import Recur
from numfuse.passes.recursive_bodies import Recursion

Inline = Callable[[FunctionType, Sequence[Any], dict[str, Any]], Any]
_MOST_PASSES = 16
_MOST_OPEN = 3  # Recursions of one function inside each other, as in a triple integral.


class _NoResult(BaseException):
    """Ends a path at a call, while no path is known to return."""


def call(
    function: FunctionType, args: Sequence[Any], kwargs: dict[str, Any], inline: Inline
) -> Any:
    """Call a function that has been decided to be recursive."""
    trace, code = current(), function.__code__
    decisions = trace.decisions
    is_peeled = code in decisions[Topic.PEELED]
    if code in decisions[Topic.INLINED] or (is_peeled and code not in trace.calling):
        return inline(function, args, kwargs)
    try:
        bound = inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs)
    except TypeError:
        return inline(function, args, kwargs)
    bound.apply_defaults()
    for name, parameter in bound.signature.parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            trace.born(bound.arguments[name])
    items = tuple(bound.arguments.values())
    alike = [one for one in trace.open_recursions if one.function.__code__ is code]
    for one in reversed(alike):
        if one.function is function and one.callbacks == _callbacks(items):
            return one.recur(items)
    if len(alike) >= _MOST_OPEN:
        raise passing.unsettled()

    def run(items: Sequence[Any]) -> Any:
        bound.arguments.update(zip(list(bound.arguments), items, strict=True))
        return inline(function, bound.args, bound.kwargs)

    try:
        return _Capture(function, items, run).result()
    except CaptureError as refusal:
        decisions.require(Topic.INLINED if is_peeled else Topic.PEELED, code, need=refusal)
        raise


def reenter(
    function: FunctionType, args: Sequence[Any], kwargs: dict[str, Any], inline: Inline
) -> Any:
    """Inline a call inside another. If it is much like the last, on a run-time path, stop that."""
    trace, code = current(), function.__code__
    items, outer = (function, *args, *kwargs.values()), trace.reentries.get(code)
    known = _known_of(items, True), _known_of(items, False)
    if outer and budget.is_own_frame(code):
        before, time = cast(tuple[tuple[object, object], int], outer)
        levels = [scope for scope in trace.scope.chain() if scope.start > time]
        if levels and known[1] == before[1]:
            numbers = [item.value for item in items if isinstance(item, TracedScalar)]
            may_end = known[0] != before[0] or any(map(is_steady, numbers))
            if not (may_end and budget.gains_by_inlining(trace, levels)):
                budget.stop_inlining(trace, [*trace.calling, code], budget.ends_on_data())
    trace.reentries[code] = known, tick()
    try:
        return inline(function, args, kwargs)
    finally:
        del trace.reentries[code]
        trace.reentries.update({code: outer} if outer else {})


def _known_of(item: Any, is_exact: bool) -> object:
    """Unless it `is_exact`, this leaves out what a real call could pass at run time."""
    if isinstance(item, Traced):
        return item.ndim, [is_exact and isinstance(size, int) and size for size in item.dims]
    if type(item) is tuple:
        return [_known_of(part, is_exact) for part in item]
    if isinstance(item, Choice | Standin):
        return type(item)
    if type(item) in (bool, int, float, str):
        return item if is_exact else (0, [])
    is_flat = type(item) is list and not any(map(is_container, item))
    return len(item) * is_exact if is_flat else id(item)


def _callbacks(items: Sequence[Any]) -> list[Any]:
    """A call with other functions than these starts a recursion of its own."""
    methods = (item.__func__ if type(item) is MethodType else item for item in items)
    return [item for item in methods if type(item) in (FunctionType, functools.partial)]


def _shifted(types: Sequence[ArrayType], count: int) -> list[ArrayType]:
    """For results that follow `count` others."""
    moved = {at: dims.result(at + count) for at in range(len(types))}
    return [type.map_dims(lambda size: dims.fill(size, "r", moved)) for type in types]


class _Capture:
    """One outermost call."""

    def __init__(
        self, function: FunctionType, items: tuple[Any, ...], run: Callable[[Sequence[Any]], Any]
    ) -> None:
        self.function, self.callbacks = function, _callbacks(items)
        self._items, self._run = items, run
        self._trace = trace = current()
        self._start = tick()
        self._state, self._results = passing.State(self._start), passing.Item(self._start)
        self._arguments = passing.Arguments(self._start)
        self._context, self._outer_calls = self._context_now(), len(trace.calling)
        self._limit = trace.recursion_limit()
        self._frames = self._limit  # The fewest that Python has between two calls.
        self._has_returned = self._has_recurred = self._grew = False
        # By position among the arguments' arrays and containers: see `passing.Passed`.
        self._written: dict[int, int] = {}  # With the position of the operand.
        self._objections: dict[int, Callable[[], BaseException]] = {}
        self._received: list[tuple[Allocation, int | None, object]] = []

    def _context_now(self) -> tuple[Any, ...]:
        trace, exceptions = self._trace, self._trace.exceptions
        return (
            [*exceptions.handlers],
            exceptions.handled,
            {**trace.error_modes},
            trace.warning_filters,
        )

    def result(self) -> Any:
        self._trace.open_recursions.append(self)
        try:
            body = self._settled_body()
        finally:
            self._trace.open_recursions.remove(self)
        if not body:
            return self._run(self._items)
        head = Path()
        with head.entered():
            self._state.assign(self._state.parameters(head.scope))
            self._trace.snapshot(starts_iteration=True)
        head.forget()
        count = len(head.scope.parameters)
        returned = [*range(count), *(count + at for at in self._written.values())]
        recursion = Recursion(self, body, head.scope, returned, self._limit // self._frames)

        def run(operands: Sequence[Value], types: Sequence[ArrayType]) -> Sequence[Value]:
            with spliced():
                return _typed(emit_recursion(recursion, operands), types)

        return self._invoke(self._items, run, self._state.thaw)

    def _settled_body(self) -> Region | None:
        """None if these arguments lead to no call."""
        for _ in range(_MOST_PASSES):
            self._arguments.admit(Path(result=self._items))
            self._grew = self._has_recurred = False
            arguments = self._arguments.abstracts.copy()
            path = self._follow()
            if not self._has_recurred:
                path.forget()
                return None
            if path.scope.waits:
                raise path.scope.waits
            result, path.result = path.result, NOTHING
            self._grew |= self._state.cover([Path(), path])
            self._grew |= self._state.admit(path)
            if not path.raises:
                with path.entered():
                    self._leave(result, arguments == self._arguments.abstracts)
            path.forget()
            if self._grew:
                continue
            if not self._has_returned or path.raises:
                raise refuse("this recursion never returns", "give it a base case")
            return path.scope
        raise passing.unsettled()

    def _follow(self) -> Path:
        """Unlike a loop's body, it may not drop a pool at its end, since callers are waiting."""
        path = Path()
        path.scope.can_fail = True
        with path.entered():
            path.result, path.raises = self._trace.exceptions.run(self._enter)
        return path

    def _enter(self) -> Any:
        trace = self._trace
        scope = self._body = trace.scope
        scope.index = scope.parameter(INDEX_SCALAR)
        scope.index.low = 0
        self._state.assign(self._state.parameters(scope))
        self._state.freeze()
        if trace.exceptions.handlers:
            trace.exceptions.set_cause(0)
        given = self._arguments.parameters(scope)
        items = self._arguments.receive(given)
        self._first_argument = len(scope.parameters) - len(given)
        # The caller can still reach its arrays, whatever the callee does with their names.
        self._received = [
            (one, given.index(one.value), one.hold())
            if isinstance(one, Cell)
            else (one, None, None)
            for one in self._arguments.made
        ]
        before, result = pool_limits.sizes(), self._run(items)
        pool_limits.limit_growth(before)
        return result

    def _leave(self, result: Any, are_positions_kept: bool) -> None:
        """At the end of the body."""
        scope, finals = self._trace.scope, []
        self._state.mark(self._state.held())
        self._grew |= self._results.admit(Path(result=result)) or not self._has_returned
        self._state.require_unmarked(self._results)
        self._has_returned, written, objections = True, {}, {}
        for position, (own, operand, _) in enumerate(self._received if are_positions_kept else ()):
            if own.objection and own.objection is not passing.changes_a_copy:
                objections[position] = own.objection
            if isinstance(own, Cell) and operand is not None:
                if (final := own.read()) is not scope.parameters[self._first_argument + operand]:
                    written[position] = operand
                    finals.append(final)
        self._grew |= written != self._written or objections.keys() != self._objections.keys()
        self._written, self._objections = written, objections
        results = self._results.values(Path(result=result))
        scope.results = [*self._state.values(Path()), *finals, *results]

    def recur(self, items: tuple[Any, ...]) -> Any:
        """A call from inside the body."""
        trace, self._has_recurred = self._trace, True
        between = [scope for scope in trace.scope.chain() if scope.start > self._start]
        is_inside = self._body in between and all(scope.can_fail for scope in between)
        if not is_inside or self._context_now() != self._context:
            raise refuse(
                "this recursive call is inside a `try`, a `with` or a transform",
                "move that around the outermost call",
            )
        frames = len(set(filter(budget.is_own_frame, trace.calling[self._outer_calls :])))
        self._grew |= frames < self._frames
        self._frames = min(frames, self._frames)
        assert self._body.index
        has_room = build.at_most(self._body.index.dim + 2, self._limit // self._frames)
        build.check(has_room, RecursionError, "maximum recursion depth exceeded")
        self._admit_arguments(items)
        self._grew |= self._state.admit_here()
        if not self._has_returned:
            raise _NoResult
        self._state.freeze()
        before = list(self._state.held())

        def settle() -> None:
            self._state.mark(before)
            self._state.freeze()
            self._state.pass_on()

        return self._invoke(
            items,
            lambda operands, types: emit(Recur(self, tuple(types)), operands).results,
            settle,
        )

    def _admit_arguments(self, items: tuple[Any, ...]) -> None:
        before = self._arguments.abstracts.copy()
        self._grew |= self._arguments.admit(Path(result=items))
        if self._arguments.fills_a_default():
            self._trace.decisions.require(Topic.PEELED, self.function.__code__)
        if self._arguments.has_unlike_views():
            self._arguments = passing.Arguments(self._start, by_reference=False)
            self._arguments.admit(Path(result=items))
        if before != self._arguments.abstracts:
            self._written, self._objections = {}, {}

    def _invoke(
        self,
        items: tuple[Any, ...],
        run: Callable[[Sequence[Value], Sequence[ArrayType]], Sequence[Value]],
        settle: Callable[[], None],
    ) -> Any:
        """Pass the arguments and the state to `run`, and put its results in force."""
        passed = self._arguments.passed(items)
        given = self._arguments.values(Path(result=items))
        types = [*self._state.types(), *(given[at].type for at in self._written.values())]
        count, own = len(types) - len(self._written), len(types)
        types += _shifted(self._results.types(), own)
        results = run([*self._state.values(Path()), *given], types)
        self._state.assign(results[:count])
        settle()
        for position, final in zip(self._written, results[count:own], strict=True):
            if position in passed.arrays:
                passed.write_back(position, final)
        for position, objection in self._objections.items():
            if source := passed.sources[position]:
                source.allocation.objection = objection
        result = self._results.assign(results[own:])
        passing.relink(self._results, passed.sources)
        self._trace.exceptions.resume()
        return result


def _typed(values: Sequence[Value], types: Sequence[ArrayType]) -> list[Value]:
    """With the sizes that `types` give them. Where that is an earlier value, an array says it."""
    found = list(values)
    slots: dict[dims.Dim, int] = {dims.result(at): at for at in range(len(values))}
    for at in reversed(range(len(values))):
        for declared, size in zip(types[at].shape, values[at].shape, strict=True):
            if declared in slots:
                found[slots[declared]] = build.dim_value(size)
    return [fit(x, bind_results(type, found).shape) for x, type in zip(found, types, strict=True)]
