"""Recognises a scatter that is written as a loop over elements, so that it can run in strips.

    for k in range(n):
        cell = int(x[k])
        grid[cell] += w[k]

reads `grid` only to update it. So a strip's cells, terms and checks are all found first, in
vectors. If a check does not hold, the loop as it was written goes on from that strip, and raises.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import replace

from numfuse.ir import dims
from numfuse.ir.dims import Shape, Symbol
from numfuse.ir.graph import Node, Region, Value
from numfuse.ir.shapes import LONGEST_UNROLLED, at_most
from numfuse.ir.sizes import follow_inputs
from numfuse.ir.types import BOOL, BOOL_SCALAR, INDEX
from numfuse.loops.ir.expressions import (
    Apply,
    Expression,
    Indirect,
    Load,
    Place,
    Position,
    Rewriter,
    Scalar,
    Slot,
    as_index,
    combined,
    loads_in,
    negated,
    ordered,
    stride,
)
from numfuse.loops.ir.kept import ALWAYS, choose
from numfuse.loops.ir.program import (
    Assign,
    Block,
    Branch,
    Callback,
    Kernel,
    Nest,
    Repeat,
    Step,
    Store,
    nests_of,
    places_of,
    walk,
)
from numfuse.loops.ir.tiles import counter
from numfuse.loops.passes.dependence import defined_in, is_inside
from numfuse.loops.passes.rewriting import Unsuitable, require
from numfuse.loops.passes.tiling.strips import STRIP, Strips, Update, as_number, is_exact
from numfuse.ops.effects import UNREACHABLE
from numfuse.ops.elementwise import Elementwise

_MOST_STEPS = 1000
_COMMUTING = ("add", "multiply", "bitwise_and", "bitwise_or", "bitwise_xor")


def loop_in_strips(loop: Repeat, fast_math: bool) -> list[Step]:
    require(loop.runs_through and not loop.carried, "it is no plain counted loop")
    require(follow_inputs([loop.count]) and not at_most(loop.count, 4 * STRIP), "it may be short")
    body = _Body(loop, fast_math)
    updates, sizes = body.updates, (dims.maximum(loop.count, 0),)
    require(any(update.place.indirections for update in updates), "it scatters nothing")
    require(body.is_bounded, "Ctrl-C might wait")
    origin = updates[0].origin
    node = origin.node if origin else None
    if body.holds is ALWAYS:
        return Strips(sizes, updates).steps([loop], node)
    verdict = Place(Slot(BOOL, 1), (), ())

    def checked(nest: Nest, corner: Shape) -> list[Step]:
        holds = Value(BOOL_SCALAR, Region())
        guard = Node(UNREACHABLE, (), location=loop.origin.location if loop.origin else None)
        rest = counter(count := loop.count - corner[0])
        steps = [Assign(loop.index, Position(corner[0] + rest.dim)), *loop.body.steps]
        again = replace(loop, count=count, index=rest, body=Block(steps, [ALWAYS]), exit=None)
        fallback = Block([replace(again, is_indivisible=True)])
        check = Callback(guard, (), unless=Scalar(holds), fallback=fallback)
        return [Kernel((nest,)), Assign(holds, Load(verdict)), check]

    test = Store(verdict, body.holds, "bitwise_and")
    return Strips(sizes, updates, [test], checked).steps([loop], node)


def _both(first: Expression, second: Expression) -> Expression:
    if first is ALWAYS or second is ALWAYS:
        return second if first is ALWAYS else first
    return combined("bitwise_and", first, second)


class _Body:
    """Runs an iteration symbolically, at the point `i0`."""

    def __init__(self, loop: Repeat, fast_math: bool) -> None:
        self.updates: list[Update] = []
        self.holds: Expression = ALWAYS  # All its checks.
        self.is_bounded = False  # Whether it runs through an array.
        nests = (nest for step in walk(loop.body) for nest in nests_of(step))
        self._targets = {store.place.slot for nest in nests for store in nest.stores}
        self._fast_math, self._steps = fast_math, 0
        self._varying = defined_in(loop) - {loop.index}
        self._scalars: dict[Symbol, Expression] = {loop.index: Position(dims.axis(0))}
        self._current: set[Expression] = set()  # The loads of a target since its last update.
        self._seen: set[Expression] = set()
        self._block(loop.body, ALWAYS)
        used: list[Expression] = [self.holds]
        for update in self.updates:
            used += [update.term, update.when, Position(update.place.offset)]
        loads = loads_in(used)
        require(self._targets.isdisjoint(at.slot for at in loads), "it reads what it updates")
        require(not any(at.indirections for at in loads), "it gathers")
        self.is_bounded = any(stride(at.offset, 0) for at in loads)

    def _evaluate(self, expression: Expression) -> Expression:
        found = Rewriter(scalars=self._scalars).expression(expression)
        self._current.update(set(ordered([found])) - self._seen)
        self._seen.update(self._current)
        return found

    def _define(self, values: Iterable[Value], expressions: Iterable[Expression]) -> None:
        """An integer gets one name as an index, so that equal places compare equal."""
        for value, found in zip(values, expressions, strict=True):
            self._scalars[value] = Position(as_index(found)) if found.dtype == INDEX else found

    def _block(self, block: Block, when: Expression) -> list[Expression]:
        for step in block.steps:
            self._steps += 1
            require(self._steps <= _MOST_STEPS, "its body is too long")
            self._step(step, when)
        return list(map(self._evaluate, block.scalars))

    def _step(self, step: Step, when: Expression) -> None:
        for place in places_of(step):
            is_sure = when is ALWAYS and not self._tests_index()
            is_safe = place.slot in self._targets or is_sure or is_inside(place, self._varying)
            require(is_safe, "it may not read ahead")
        match step:
            case Assign(value, expression):
                self._define([value], [self._evaluate(expression)])
            case Kernel((Nest((), (store,)),)):
                self._store(store, when)
            case Callback(unless=Expression() as holds):
                holds = self._evaluate(holds)
                self.holds = _both(self.holds, choose(when, holds, ALWAYS))
            case Branch(condition, (first, second), results):
                test = self._evaluate(condition)
                ifs = self._block(first, _both(when, test))
                elses = self._block(second, _both(when, negated(test)))
                self._define(results, map(functools.partial(choose, test), ifs, elses))
            case Repeat(count=int(count)) if count <= LONGEST_UNROLLED and step.runs_through:
                state = list(map(self._evaluate, step.initial[1:]))
                for index in range(count):
                    self._scalars[step.index] = Position(index)
                    self._define(step.carried, state)
                    state = self._block(step.body, when)[1:]
                self._define(step.results, state)
            case _:
                raise Unsuitable("its body is not just scalar code")

    def _tests_index(self) -> bool:
        """Whether a check so far is about the counter itself, so that a load may rely on it."""
        positions = (node for node in ordered([self.holds]) if isinstance(node, Position))
        return any(
            dims.axis(0) == dims.of(at) for node in positions for at in dims.symbols(node.dim)
        )

    def _as_sum(self, value: Position, place: Place) -> tuple[str | None, Expression] | None:
        """An int64 sum is a polynomial, in which the old element is one of the terms."""
        for symbol in dims.symbols(value.dim):
            old = symbol.expression if isinstance(symbol, Indirect) else None
            if self._is_contents(old, place) and dims.coefficient(value.dim, symbol) == 1:
                return "add", Position(value.dim - dims.of(symbol))
            if old and value.dim == dims.of(symbol) and (found := self._as_binary(old, place)):
                return found
        return None

    def _as_binary(self, value: Expression, place: Place) -> tuple[str | None, Expression] | None:
        if isinstance(value, Apply) and isinstance(value.op, Elementwise):
            orders = [value.operands, value.operands[::-1]][: 1 + (value.op.name in _COMMUTING)]
            for old, *others in orders:
                if len(others) == 1 and self._is_contents(old, place):
                    return value.op.name, others[0]
        return None

    def _is_contents(self, value: Expression | None, place: Place) -> bool:
        value = as_number(value.dim) if isinstance(value, Position) else value
        return isinstance(value, Load) and value in self._current and value.place == place

    def _store(self, store: Store, when: Expression) -> None:
        value, target = self._evaluate(store.value), self._evaluate(Load(store.place))
        assert isinstance(target, Load)
        place = target.place
        require(when is ALWAYS or at_most(1, dims.product(place.shape)), "an array may be empty")
        found = self._as_sum(value, place) if isinstance(value, Position) else None
        combine, term = found or self._as_binary(value, place) or (None, value)
        is_unordered = self._fast_math or is_exact(combine, place.slot)
        self.updates.append(Update(place, combine, term, is_unordered, when, store.origin))
        self._current = {
            at for at in self._current if isinstance(at, Load) and at.place.slot is not place.slot
        }
