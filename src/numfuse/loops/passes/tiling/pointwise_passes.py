"""Runs a loop's body symbolically, for one element, if it never mixes the elements of its arrays.

    alive = z < 4
    if not alive.any():
        break
    z[alive] *= 2

leaves `z = select(some, select(z < 4, z * 2, z), z)`. The scalar `some` is all that the elements
share: whether the *flag*, here `z < 4`, holds for any of them.
"""

from __future__ import annotations

from collections.abc import Mapping

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Symbol
from numfuse.ir.graph import Region, Value, values_in
from numfuse.ir.shapes import unravel
from numfuse.ir.types import BOOL, INDEX, INDEX_SCALAR, ArrayType
from numfuse.loops.ir.expressions import (
    Apply,
    Expression,
    Literal,
    Load,
    Place,
    Position,
    Rewriter,
    Scalar,
    Slot,
    negated,
    ordered,
    symbols_in,
)
from numfuse.loops.ir.kept import choose
from numfuse.loops.ir.program import (
    Assign,
    Block,
    Branch,
    Callback,
    Kernel,
    Nest,
    Repeat,
    Reserve,
    Step,
    Store,
    Swap,
    nests_of,
    walk,
    written_slots,
)
from numfuse.loops.passes.dependence import defined_in
from numfuse.loops.passes.rewriting import require
from numfuse.ops.elementwise import Cast, Elementwise, Select

_MOST_STEPS = 64
_SMALL_NUMBER = 1 << 16
_MIXES = "it mixes the elements of its arrays"


class PointwisePass:
    """Each load that remains of an array which the loop writes sees it as the pass found it."""

    def __init__(self, loop: Repeat) -> None:
        steps = list(walk(loop.body))
        is_plain = all(not isinstance(step, Repeat) for step in steps)
        sizes = {dims.product(nest.sizes) for step in steps for nest in nests_of(step)}
        require(is_plain and len(sizes) == 1 and len(steps) <= _MOST_STEPS, _MIXES)
        (self.size,) = sizes
        self._varying = defined_in(loop)
        self.element = Value(INDEX_SCALAR, Region())  # Its position in C order.
        self.element.low, self.element.high = 0, self.size - 1
        self.some = Value(ArrayType((), BOOL), Region())
        self.flag: Expression | None = None
        self._count = Value(INDEX_SCALAR, Region())
        changing = (step for step in steps if isinstance(step, Kernel | Swap))
        self._written = set().union(*map(written_slots, changing))
        self._arrays: dict[Slot, Expression] = {
            slot: Load(self.place(slot)) for slot in loop.slots if slot in self._written
        }
        carried, self._unread = list(self._arrays), set(self._arrays.values())
        is_whole = all(slot.size in (None, self.size) and not slot.layout for slot in carried)
        require(is_whole, _MIXES)
        self._totals: dict[Slot, Expression] = {}
        self._scalars: dict[Symbol, Expression] = {}
        self._checks: list[Expression] = []
        self._is_speculative = False
        self.scalars = self._block(loop.body)  # What the body yields.
        require(all(slot in self._arrays for slot in carried), _MIXES)
        self.arrays = {slot: self._arrays[slot] for slot in carried}
        require(self._unread.isdisjoint(self.arrays.values()), "an array may have another size")
        results = ordered([*self.arrays.values(), *self.scalars])
        require(self._count not in symbols_in(results), _MIXES)
        self.counters = self._counters(loop)
        require(all(map(self._is_sure, self._checks)), "it has checks")

    def place(self, slot: Slot) -> Place:
        return Place.flat(slot, self.element.dim)

    def _forward(self, place: Place) -> Expression | None:
        if place.slot not in self._written:
            require(not (self._is_speculative and place.indirections), "a load may need its branch")
            return None
        if place.slot in self._totals:
            return self._totals[place.slot]
        require(place.offset == self.element.dim and place.slot in self._arrays, _MIXES)
        self._unread.discard(self._arrays[place.slot])
        return self._arrays[place.slot]

    def _rewriter(self, axes: tuple[Dim, ...] | None = None) -> Rewriter:
        return Rewriter(axes, forward=self._forward, scalars=self._scalars)

    def _block(self, block: Block) -> list[Expression]:
        for step in block.steps:
            self._step(step)
        return list(map(self._rewriter().expression, block.scalars))

    def _step(self, step: Step) -> None:
        match step:
            case Assign(value, expression):
                self._scalars[value] = self._tested(self._rewriter().expression(expression))
            case Kernel(nests):
                for nest in nests:
                    self._nest(nest)
            case Swap(first, second):
                require(self._totals.keys().isdisjoint([first, second]), _MIXES)
                held = {
                    first: self._arrays.pop(second, None),
                    second: self._arrays.pop(first, None),
                }
                self._arrays.update((slot, value) for slot, value in held.items() if value)
            case Branch():
                self._branch(step)
            case Callback(unless=Expression() as holds, fallback=None):
                self._checks.append(self._rewriter().expression(holds))
            case _:
                require(
                    isinstance(step, Reserve) and step.kept == 0, "its body is not just kernels"
                )

    def _nest(self, nest: Nest) -> None:
        require(not nest.serial and self._varying.isdisjoint(values_in(nest.sizes)), _MIXES)
        for store in nest.rewritten(self._rewriter(unravel(self.element.dim, nest.sizes))).stores:
            require(not (store.is_alarm or store.label), _MIXES)
            if store.combine:
                require(len(nest.reduced) == len(nest.sizes) and store.place.slot.size == 1, _MIXES)
                require(not (self.flag or self._is_speculative), "it has more than one flag")
                self._totals[store.place.slot] = self._total(store)
            else:
                require(store.place.offset == self.element.dim, _MIXES)
                self._arrays[store.place.slot] = store.value

    def _total(self, store: Store) -> Expression:
        """Note the flag, and give the reduction of it."""
        if store.combine == "bitwise_or" and store.value.dtype == BOOL:
            self.flag = store.value
            return Scalar(self.some)
        match store:
            case Store(combine="add", value=Apply(op=Cast(), operands=[flag])):
                require(flag.dtype == BOOL and store.value.dtype == INDEX, _MIXES)
                self.flag = flag
                return Scalar(self._count)
        require(store.combine == "bitwise_and" and store.value.dtype == BOOL, _MIXES)
        self.flag = negated(store.value)
        return negated(Scalar(self.some))

    def _tested(self, expression: Expression) -> Expression:
        """A count of the true flags may only be compared with zero."""
        match expression:
            case Apply(op=Elementwise(name), operands=[first, Literal(value=0)]):
                if name in ("equal", "less_equal") and _is_scalar(first, self._count):
                    return negated(Scalar(self.some))
                if name == "not_equal" and _is_scalar(first, self._count):
                    return Scalar(self.some)
            case Apply(op=Elementwise("less"), operands=[Literal(value=0), last]):
                if _is_scalar(last, self._count):
                    return Scalar(self.some)
            case Apply(op=Cast(), operands=[first]) if _is_scalar(first, self._count):
                return Scalar(self.some) if expression.dtype == BOOL else expression
        return expression

    def _branch(self, branch: Branch) -> None:
        condition, before = self._rewriter().expression(branch.condition), self._arrays
        outer, self._is_speculative = self._is_speculative, True
        outcomes = []
        for side in branch.sides:
            self._arrays = dict(before)
            outcomes.append((self._block(side), self._arrays))
        (if_true, one), (if_false, other) = outcomes
        self._arrays = {at: choose(condition, one[at], other[at]) for at in one if at in other}
        for result, *pair in zip(branch.results, if_true, if_false, strict=True):
            self._scalars[result] = choose(condition, *pair)
        self._is_speculative = outer

    def _counters(self, loop: Repeat) -> Mapping[Symbol, Expression]:
        """The carried integers that each pass adds a little to, in terms of the loop's index."""
        found: dict[Symbol, Expression] = {}
        for value, first, last in zip(
            loop.carried, loop.initial[1:], self.scalars[1:], strict=True
        ):
            while isinstance(last, Apply) and _is_scalar(last.operands[0], self.some):
                if not isinstance(last.op, Select):
                    break
                last = last.operands[1]
            if isinstance(last, Position) and isinstance(first, Literal):
                step = last.dim - dims.of(value)
                if isinstance(step, int) and max(abs(step), abs(first.value)) < _SMALL_NUMBER:
                    found[value] = Position(int(first.value) + step * loop.index.dim)
        return found

    def _is_sure(self, holds: Expression) -> bool:
        """No loop runs for long enough to overflow a counter."""
        match holds:
            case Apply(
                op=Elementwise("invert"),
                operands=[
                    Apply(op=Elementwise("add_overflows"), operands=[left, Literal() as step])
                ],
            ):
                is_counter = any(_is_scalar(left, value) for value in self.counters)
                return is_counter and abs(step.value) < _SMALL_NUMBER
        return False


def _is_scalar(expression: Expression, value: Symbol) -> bool:
    return isinstance(expression, Scalar) and expression.value is value
