"""Turns a recursion into a loop over an explicit stack, which every transform and back end knows.

This is defunctionalisation: each continuation gets a number, and a call pushes that number with the
values that the continuation needs.

    def size(node):               while depth >= 0:
        if node < 0:                  if entering:
            return 0                      if node < 0: return 0
        a = size(left[node])              else: push (0, node), and enter with left[node]
        b = size(right[node])         elif pop() == 0:
        return 1 + a + b                  a = result; push (1, a), and enter with right[node]
                                      else:
                                          return 1 + a + result

Entering and returning only set registers, and add 1 or -1 to the depth. So one trip runs from a
call or a return to the next. Within it, control goes on to later *stages*: one for what follows
each branch or loop that has a call inside, and an inner loop for the body of each such loop.

Each saved value has a stack of its own, so those that nothing needs are dead code. An array that
the recursion writes stays in one register through all its versions, and so is updated in place.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Region, Value, located, values_in
from numfuse.ir.rewrite import Cloner
from numfuse.ir.types import INDEX, ArrayType
from numfuse.ops import build
from numfuse.ops.control import FOREVER
from numfuse.ops.tools import fit, row, row_window
from numfuse.passes.continuations import Continuations, Point, Recur
from numfuse.passes.recursive_bodies import Recursion, prepared
from numfuse.passes.registers import Held, Register, branch, repeat

_Entry = tuple[Register, Value]
_ENTERING, _RETURNING = range(2)  # The other stages have the numbers that follow.
_MOST_COPIED = 12  # Nodes that are emitted again, in place of a jump to them.
_MOST_RESERVED = 2**17  # Elements. A stack that could need more starts short, and doubles.
_FIRST_ROWS = 16


def emit_recursion(recursion: Recursion, operands: Sequence[Value]) -> list[Value]:
    """The results of the outermost call, in which each size that varies is a new value."""
    return _Machine(recursion).emit(operands)


class _Stack(Register):
    """It has a row for each depth."""

    def push(self, held: Held, depth: Dim, value: Value) -> None:
        held[self] = build.update(held[self], row_window(held[self].shape, [depth]), value)

    def pop(self, held: Held, depth: Dim, type: ArrayType) -> Value:
        return row(held[self], depth)

    def rows(self, count: Dim) -> Value:
        return replace(self, shape=(count, *self.shape[1:])).filler()


class _FlatStack(_Stack):
    """For arrays of varying sizes, which lie end to end."""

    def push(self, held: Held, depth: Dim, value: Value) -> None:
        held[self] = build.concatenate([held[self], build.reshape(value, (value.type.size,))], 0)

    def pop(self, held: Held, depth: Dim, type: ArrayType) -> Value:
        stack = held[self]
        start = dims.maximum(stack.shape[0] - type.size, 0)
        held[self] = build.slice_axis(stack, 0, 0, start)
        return build.reshape(build.slice_axis(stack, 0, start, type.size), type.shape)


class _Frame(Cloner):
    """The values of one call, as far as one path through a stage has got."""

    def __init__(self, continuations: Continuations, copies: Mapping[Value, Value]) -> None:
        super().__init__()
        self._continuations, self.copies = continuations, dict(copies)

    def fork(self) -> _Frame:
        return _Frame(self._continuations, self.copies)

    def keep_bounds(self, old: Value, new: Value) -> None:
        new.low, new.high = self._bound(old.low), self._bound(old.high)

    def _bound(self, old: Dim | None) -> Dim | None:
        """A bound is not worth saving a value for."""
        inner = filter(self._continuations.is_inner, values_in([old or 0]))
        return None if old is None or any(x not in self.copies for x in inner) else self.dim(old)

    def receive(self, values: Mapping[Value, Value]) -> None:
        """Arrays bring their own sizes, so that they need no view to retype them."""
        self.copies.update(values)
        sizes: dict[object, Dim] = {}
        for old, new in values.items():
            for size, own in zip(old.shape, new.shape, strict=True):
                sizes.setdefault(dims.as_atom(size), own)
        for old in values:
            if old in sizes:
                self.copies[old] = build.dim_value(sizes[old])
        for old, new in values.items():
            if old.ndim:
                self.copies[old] = fit(new, self.type(old.type).shape)

    def remake(self, values: Iterable[Value]) -> None:
        for value in values:
            if value.expression is not None:
                self.copies[value] = build.dim_value(self.dim(value.expression))
            elif value.producer:
                self.run([value.producer])


class _Machine:
    def __init__(self, recursion: Recursion) -> None:
        body = self._body = prepared(recursion)
        self._recursion, self._start = recursion, Point(body)
        self._continuations = continuations = Continuations(body, recursion.callee)
        self._calls = list(continuations.calls(self._start))
        self._stage, self._depth = Register(INDEX), Register(INDEX)
        self._registers: dict[Value, Register] = {}
        self._arguments = list(map(self._register, body.parameters[1:]))
        returned = [body.parameters[1 + at] for at in recursion.returned]
        own = self._calls[0].node.results[len(returned) :]
        self._results = list(map(self._register, (*returned, *own)))
        self._versions = continuations.versions(returned)
        self._needs = functools.cache(continuations.needs)
        # A recursion inside another saves its stacks at each call of that, so they must be short.
        self._is_nested = any(
            isinstance(node.op, Recur) and not continuations.is_call(node) for node in body.walk()
        )
        saved = dict.fromkeys(value for call in self._calls for value in self._saved(call))
        self._stacks = {value: self._stack(value.type) for value in saved}
        self._sites = self._stack(ArrayType((), INDEX))
        self._control = [self._stage, self._depth, self._sites, *self._stacks.values()]
        self._carried = list(dict.fromkeys([*self._control, *self._arguments, *self._results]))
        self._numbers: dict[Point, int] = {}
        self._layouts: dict[Point, Held] = {}
        self._awaited: set[Point] = set()  # The stages that some path has jumped to.

    def _register(self, value: Value) -> Register:
        if value not in self._registers:
            form = self._continuations.form(value)
            self._registers[value] = Register(value.dtype, form, _is_size(value))
        return self._registers[value]

    def _stack(self, type: ArrayType) -> _Stack:
        rows, size = self._recursion.most_depth, type.size
        if not isinstance(size, int):
            return _FlatStack(type.dtype, (None,))
        is_whole = rows * size <= _MOST_RESERVED and not self._is_nested
        return _Stack(type.dtype, (rows if is_whole else None, *type.shape))

    def _saved(self, call: Point) -> list[Value]:
        return [one for one in self._needs(call.following).kept if one.producer is not call.node]

    def _layout(self, stage: Point) -> Held:
        """The register in which a stage finds each of the values that it needs."""
        if stage not in self._layouts:
            layout = self._layouts[stage] = {}
            for value in reversed(self._needs(stage).kept):
                register = self._register(self._versions.get(value, value))
                layout[replace(register) if register in layout else register] = value
        return self._layouts[stage]

    def emit(self, operands: Sequence[Value]) -> list[Value]:
        held = {register: register.filler() for register in self._control}
        held |= zip(self._arguments, operands, strict=True)
        short = [one for one in self._control if type(one) is _Stack and one.shape[0] is None]
        if not short:
            held = self._trips(held, None)
        else:
            held |= {stack: stack.rows(_FIRST_ROWS) for stack in short}
            held[rows := Register(INDEX, is_size=True)] = build.dim_value(_FIRST_ROWS)
            step = functools.partial(self._trips_then_double, short, rows)
            held = repeat(held, [*self._carried, rows], self._is_running, step)
        return [held[register] for register in self._results]

    def _is_running(self, held: Held) -> Value:
        return build.at_most(0, held[self._depth].dim)

    def _trips_then_double(self, stacks: Sequence[_Stack], rows: Register, held: Held) -> Held:
        """The trips test the depth alone, and not each stack."""
        self._snapshot(held)
        count = held[rows].dim
        held = self._trips(held, count)

        def doubled() -> Held:
            longer = {one: build.concatenate([held[one], one.rows(count)], 0) for one in stacks}
            return held | longer | {rows: build.dim_value(2 * count)}

        return branch(self._is_running(held), doubled, lambda: held)

    def _trips(self, held: Held, rows: Dim | None) -> Held:
        """Until the outermost call returns, or a call needs more rows."""

        def goes_on(held: Held) -> Value:
            has_room = () if rows is None else [build.at_most(held[self._depth].dim + 1, rows)]
            return build.all_of(self._is_running(held), *has_room)

        return repeat(held, self._carried, goes_on, self._trip)

    def _snapshot(self, held: Held) -> None:
        head = self._recursion.head
        state = [held[register] for register in self._arguments[: len(head.parameters)]]
        frame = _Frame(Continuations(head, None), {})
        frame.receive(dict(zip(head.parameters, state, strict=True)))
        frame.run(head.nodes)

    def _trip(self, held: Held) -> Held:
        held[self._depth].low = 0
        self._snapshot(held)
        is_entering = self._is_at(held, _ENTERING)
        after = branch(is_entering, lambda: self._enter(held), lambda: self._return(held))
        after = self._stages(self._start, after)
        return {register: after[register] for register in self._carried if register in after}

    def _is_at(self, held: Held, number: int) -> Value:
        if (known := build.known(held[self._stage])) is not None:
            return build.constant(known == number)
        return build.apply("equal", held[self._stage], number)

    def _frame(self, held: Held, values: Mapping[Value, Value]) -> _Frame:
        frame = _Frame(self._continuations, {self._body.parameters[0]: held[self._depth]})
        frame.receive(values)
        return frame

    def _enter(self, held: Held) -> Held:
        given = [held[register] for register in self._arguments]
        frame = self._frame(held, dict(zip(self._body.parameters[1:], given, strict=True)))
        return self._run(self._start, frame, held)

    def _return(self, held: Held) -> Held:
        if len(self._calls) == 1:
            return self._resume(self._calls[0], held)
        held = dict(held)
        site = self._sites.pop(held, held[self._depth].dim, ArrayType((), INDEX))

        def among(first: int, stop: int) -> Held:
            if (middle := (first + stop) // 2) == first:
                return self._resume(self._calls[first], held)
            is_early = build.apply("less", site, middle)
            return branch(is_early, lambda: among(first, middle), lambda: among(middle, stop))

        return among(0, len(self._calls))

    def _resume(self, call: Point, held: Held) -> Held:
        held, depth = dict(held), held[self._depth].dim
        results = [held[register] for register in self._results]
        frame = self._frame(held, {})
        with located(lambda: call.node.location):
            for old in sorted(self._saved(call), key=lambda value: value.ndim):
                new = frame.copies[old] = self._stacks[old].pop(held, depth, frame.type(old.type))
                if _is_size(old):
                    new.low = 0
            frame.receive(dict(zip(call.node.results, results, strict=True)))
        frame.remake(self._needs(call.following).remade)
        return self._run(call.following, frame, held)

    def _leave(self, held: Held, stage: int, step: int, values: Iterable[_Entry]) -> Held:
        """What is held on the way to another stage. All else is dead."""
        after = {register: held[register] for register in self._control}
        after[self._stage] = build.dim_value(stage)
        after[self._depth] = build.dim_value(held[self._depth].dim + step)
        return after | dict(values)

    def _run(self, point: Point, frame: _Frame, held: Held) -> Held:
        """Emit from `point` on, until each path has called, returned or jumped."""
        stop = next(self._continuations.suspensions(point), None)
        frame.run(point.region.nodes[point.position : stop.position if stop else None])
        if not stop:
            return self._finish(point, frame, held)
        node, operands = stop.node, frame.values(stop.node.operands)
        with located(lambda: node.location):
            if self._continuations.is_call(node):
                return self._call(stop, frame, dict(held))
            if node.op.trips(node):
                return self._iterate(stop, 0, operands[1:], frame, held)
            sides = [functools.partial(self._run, one, frame.fork(), held) for one in stop.inside()]
            return branch(operands[0], *sides)

    def _call(self, call: Point, frame: _Frame, held: Held) -> Held:
        depth = held[self._depth].dim
        if len(self._calls) > 1:
            self._sites.push(held, depth, build.dim_value(self._calls.index(call)))
        for value in self._saved(call):
            self._stacks[value].push(held, depth, frame.value(value))
        given = zip(self._arguments, frame.values(call.node.operands), strict=True)
        return self._leave(held, _ENTERING, 1, given)

    def _finish(self, point: Point, frame: _Frame, held: Held) -> Held:
        """At the end of the point's region."""
        results = frame.values(point.region.results)
        if not (owner := point.owner):
            return self._leave(held, _RETURNING, -1, zip(self._results, results, strict=True))
        if trips := owner.node.op.trips(owner.node):
            return self._iterate(owner, frame.value(trips.index).dim + 1, results, frame, held)
        return self._go_past(owner, results, frame, held)

    def _iterate(
        self, loop: Point, index: Dim, values: Sequence[Value], frame: _Frame, held: Held
    ) -> Held:
        """Go to this iteration of a loop, or else past it."""
        (proceed, *carried), (start,) = values, loop.inside()
        if (count := frame.value(loop.node.operands[0]).dim) != FOREVER:
            proceed = build.all_of(proceed, build.at_most(index + 1, count))

        def again() -> Held:
            inner = frame.fork()
            inner.bind(start.region.parameters, [build.dim_value(index), *carried])
            return self._jump(start, inner, held)

        return branch(proceed, again, lambda: self._go_past(loop, carried, frame.fork(), held))

    def _go_past(self, point: Point, results: Sequence[Value], frame: _Frame, held: Held) -> Held:
        frame.bind(point.node.results, results)
        rest = point.following.rest
        is_short = sum(1 for _ in Region(nodes=list(rest)).walk()) <= _MOST_COPIED
        if is_short and not any(map(self._continuations.suspends, rest)):
            return self._run(point.following, frame, held)
        return self._jump(point.following, frame, held)

    def _number(self, stage: Point) -> int:
        return self._numbers.setdefault(stage, _RETURNING + 1 + len(self._numbers))

    def _jump(self, stage: Point, frame: _Frame, held: Held) -> Held:
        self._awaited.add(stage)
        layout = self._layout(stage)
        given = ((register, frame.value(value)) for register, value in layout.items())
        return self._leave(held, self._number(stage), 0, given)

    def _arrive(self, stage: Point, held: Held) -> Held:
        layout = self._layout(stage)
        frame = self._frame(held, {value: held[register] for register, value in layout.items()})
        frame.remake(self._needs(stage).remade)
        return self._run(stage, frame, held)

    def _stages(self, start: Point, held: Held) -> Held:
        """Emit those of a region that have been jumped to, in the order of the source."""
        for point in self._continuations.suspensions(start):
            for inner in point.inside():
                held = self._stages(inner, held)
                if inner in self._awaited:
                    with located(functools.partial(getattr, point.node, "location")):
                        held = self._loop(inner, held)
            if point.following in self._awaited:
                held = self._optional(point.following, held)
        return held

    def _optional(self, stage: Point, held: Held) -> Held:
        self._awaited.remove(stage)
        is_due = self._is_at(held, self._number(stage))
        return branch(is_due, lambda: self._arrive(stage, held), lambda: held)

    def _loop(self, start: Point, held: Held) -> Held:
        held = repeat(
            held,
            [*self._control, *self._layout(start)],
            lambda held: self._is_at(held, self._number(start)),
            lambda held: self._stages(start, self._arrive(start, held)),
        )
        self._awaited.remove(start)
        return held


def _is_size(value: Value) -> bool:
    return value.low is not None and dims.nonnegative(value.dim)
