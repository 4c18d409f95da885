"""Loop skewing: overlaps the rows of a table in which each cell waits for its neighbours.

In a Gauss-Seidel sweep, `u[i, j]` needs the new `u[i, j - 1]`, so a row is one long chain and the
processor mostly waits. It also needs the new `u[i - 1, j]`, but nothing further along that row. So
a band of rows can advance together, each a little behind the one above:

    for each band of 8 rows:
        for each diagonal t:
            for each row r of the band:
                update u[8 * band + r, t - r]

The cells of a diagonal, the *wavefront*, are independent. Each sees the same values as before.
A running total, such as a residual, takes its terms after each band, in their original order.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape, Symbol
from numfuse.ir.graph import Value, values_in
from numfuse.ir.shapes import at_most, ceiling, static_size
from numfuse.ir.types import INDEX_SCALAR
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
    cost,
    ordered,
    symbols_in,
)
from numfuse.loops.ir.kept import ALWAYS
from numfuse.loops.ir.program import (
    Assign,
    Block,
    Branch,
    Kernel,
    Nest,
    Program,
    Repeat,
    Reserve,
    Step,
    Store,
)
from numfuse.loops.ir.tiles import Reordered, counter, is_less, plain_loop
from numfuse.loops.passes.dependence import defined_in
from numfuse.loops.passes.rewriting import Unsuitable, attempt, require, rewrite_steps
from numfuse.loops.passes.straight_line import StraightLine

_BAND = 8
_LONGEST_LAG = 4
_FEW_ROWS, _SHORT_ROW = 3, 11
_FLOAT_LATENCY = 3  # In cycles, for each addition's worth of work.
_CARRIES = "it carries more than totals of its cells"
_IRREGULAR = "it reaches other cells irregularly"


def skew_loops(program: Program) -> Program:
    def skewed(loop: Repeat) -> list[Step]:
        return _Table(loop).steps()

    return rewrite_steps(program, lambda step, _: attempt("skewing", step, skewed))


class _Access(NamedTuple):
    place: Place
    sweep: int  # Which of the loops and kernels along a row makes it.
    is_store: bool


class _Table(StraightLine):
    """Runs the steps of a row symbolically, for one cell. That fuses all its sweeps."""

    def __init__(self, loop: Repeat) -> None:
        super().__init__()
        self._loop = loop
        self._column = Value(INDEX_SCALAR, loop.index.region)
        self._widths: list[Dim] = []
        self._accesses: list[_Access] = []
        self._totals: dict[Value, Expression] = {}  # The next value of each that a sweep carries.

    def _forward(self, place: Place) -> Expression | None:
        self._accesses.append(_Access(place, len(self._widths), False))
        return super()._forward(place)

    def _store(self, place: Place, value: Expression) -> None:
        self._accesses.append(_Access(place, len(self._widths), True))
        super()._store(place, value)

    def steps(self) -> list[Step]:
        loop = self._loop
        require(loop.runs_through and not at_most(loop.count, _FEW_ROWS), "it is short")
        require(any(isinstance(step, Repeat) for step in loop.body.steps), "it has no inner loop")
        room = [step for step in loop.body.steps if isinstance(step, Reserve) and step.kept == 0]
        for step in loop.body.steps:
            if not any(step is item for item in room):
                self._along_row(step)
        require(len(self._totals) == len(loop.carried), _CARRIES)
        width, *others = dict.fromkeys(self._widths)
        require(not at_most(width, _SHORT_ROW), "its rows are short")
        require(not any(isinstance(other - width, int) for other in others), "its sweeps differ")
        cell = Nest((), self._stores())
        sizes = [*self._widths, *(size for step in room for size in step.shape)]
        sizes += (size for item in self._accesses for size in item.place.shape)
        saved = set(loop.exit.node.saved if loop.exit else ()).difference(loop.carried)
        require(defined_in(loop).isdisjoint([*values_in(sizes), *saved]), "its rows differ")
        used = {*symbols_in(ordered(self._totals.values()))}.difference(self._totals)
        require(defined_in(loop) & used.union(cell.inputs) <= {loop.index}, _CARRIES)
        lag = max(self._lags(), default=0)
        require(0 < lag <= _LONGEST_LAG, "its rows are independent, or wait for too much")
        require(self._latency(cell) > cell.cost / 2 + 2, "a cell hardly waits for the one before")
        return _if_equal(width, others, [*room, *self._bands(cell, width, lag)], loop)

    def _along_row(self, step: Step) -> None:
        match step:
            case Assign():
                self._step(step)
            case Repeat(count, index, initial, carried, body, results) if step.runs_through:
                if carried:
                    require(_names(initial[1:]) == self._loop.carried, _CARRIES)
                    require(_names(self._loop.body.scalars[1:]) == results, _CARRIES)
                self._widths.append(dims.maximum(count, 0))
                self._scalars[index] = Position(self._column.dim)
                self._totals.update(zip(carried, self._block(body)[1:], strict=True))
            case Kernel((Nest((size,)) as nest,), scratch=()) if not nest.reduced:
                self._widths.append(size)
                self._step(Kernel((nest.rewritten(Rewriter([self._column.dim]), ()),)))
            case _:
                raise Unsuitable("a row is not just loops over its cells")

    def _distance(self, first: Place, second: Place, counter: Value) -> int | None:
        """By how much the counter must grow for `second` to be the element that `first` was."""
        other = self._column if counter is self._loop.index else self._loop.index
        for a, b in zip(first.index, second.index, strict=True):
            step, gap = dims.coefficient(a, counter), a - b
            is_plain = all(isinstance(at, Value) and at is not other for at in dims.symbols(a))
            if is_plain and isinstance(gap, int) and step in (1, -1):
                return gap if step == 1 else -gap
        return None

    def _lags(self) -> Iterator[int]:
        """For each dependence between rows, how far the later row must stay behind."""
        for first, second in itertools.product(dict.fromkeys(self._accesses), repeat=2):
            if not first.is_store or first.place.slot is not second.place.slot:
                continue
            require(first.place.shape == second.place.shape, _IRREGULAR)
            down = self._distance(first.place, second.place, self._loop.index)
            right = self._distance(first.place, second.place, self._column)
            if right is None:
                raise Unsuitable(_IRREGULAR)
            if not down:
                is_in_order = right * (second.sweep - first.sweep) >= 0
                require(is_in_order, "a sweep along a row needs the whole of an earlier one")
            if down != 0:
                behind = abs(right) if down is None else -right if down > 0 else right
                yield max(behind, 0) // abs(down or 1) + 1

    def _latency(self, cell: Nest) -> int:
        """The cycles from a load of what the last cell stored to this cell's stores."""
        column: dict[Symbol, Dim] = {self._column: self._column.dim - 1}
        last = {(s.place.slot, dims.substitute(s.place.offset, column.get)) for s in cell.stores}
        ready: dict[Expression, int] = {}
        for node in cell.expressions:
            late = [ready[operand] for operand in node.operands if operand in ready]
            if isinstance(node, Load) and (node.place.slot, node.place.offset) in last:
                ready[node] = 0
            elif isinstance(node, Apply) and late:
                is_float = node.operands[-1].dtype.kind in "fc"
                ready[node] = max(late) + cost(node) * (_FLOAT_LATENCY if is_float else 1)
        return max((ready.get(store.value, 0) for store in cell.stores), default=0)

    def _bands(self, cell: Nest, width: Dim, lag: int) -> list[Step]:
        loop, count = self._loop, ceiling(self._loop.count, _BAND)
        band = counter(count)
        rows = dims.minimum(loop.count - _BAND * band.dim, _BAND)
        diagonals = width + lag * (rows - 1)
        diagonal = counter(diagonals)
        first = dims.maximum((diagonal.dim - width + lag) // lag, 0)
        length = dims.minimum(diagonal.dim // lag + 1, rows) - first
        along = counter(length)
        row = first + along.dim
        column = diagonal.dim - lag * row
        shape = (_BAND * width,)
        terms = {node: Slot(node.dtype, static_size(shape)) for node in self._terms()}
        kept = (Store(Place(at, shape, (row * width + column,)), x) for x, at in terms.items())
        here: dict[Symbol, Expression] = {
            loop.index: Position(_BAND * band.dim + row),
            self._column: Position(column),
        }
        point = cell.with_stores([*cell.stores, *kept]).rewritten(Rewriter(scalars=here))
        wavefront = plain_loop(along, length, [Kernel((point,))])
        body = Block([plain_loop(diagonal, diagonals, [wavefront])], [ALWAYS])
        if self._totals:
            body.steps.append(fold := self._fold(terms, shape, rows * width))
            body.scalars += map(Scalar, fold.results)
        state = loop.initial, loop.carried, body, loop.results, loop.slots
        bands = Reordered(count, band, *state, loop.origin, loop.exit, original=loop)
        return [*(Reserve(slot, shape) for slot in terms.values() if slot.size is None), bands]

    def _terms(self) -> list[Expression]:
        """What the totals take from each cell."""
        late: set[Expression] = set()
        needed = list(self._totals.values())
        for node in ordered(needed):
            is_total = isinstance(node, Scalar) and node.value in self._totals
            if is_total or not late.isdisjoint(node.operands):
                require(isinstance(node, Apply | Scalar), _CARRIES)
                late.add(node)
                needed += node.operands
        early = (node for node in dict.fromkeys(needed) if node not in late)
        return [node for node in early if not isinstance(node, Literal)]

    def _fold(self, terms: Mapping[Expression, Slot], shape: Shape, count: Dim) -> Repeat:
        """The loop that takes a band's terms into the totals, row by row as the program did."""
        index = counter(count)
        copies: dict[Expression, Expression] = {
            node: Load(Place(slot, shape, (index.dim,))) for node, slot in terms.items()
        }
        for node in ordered(self._totals.values()):
            if node not in copies and isinstance(node, Apply):
                copies[node] = Apply(node.op, [copies.get(x, x) for x in node.operands], node.dtype)
        body = Block([], [ALWAYS, *(copies.get(node, node) for node in self._totals.values())])
        initial = ALWAYS, *map(Scalar, self._loop.carried)
        results = tuple(Value(total.type, total.region) for total in self._totals)
        carried = tuple(self._totals)
        return Repeat(count, index, initial, carried, body, results, is_indivisible=True)


def _names(scalars: Sequence[Expression]) -> tuple[Value | None, ...]:
    return tuple(item.value if isinstance(item, Scalar) else None for item in scalars)


def _if_equal(width: Dim, others: Sequence[Dim], steps: list[Step], loop: Repeat) -> list[Step]:
    """Keep the loop too, for when its sweeps turn out to differ in length."""
    if not others:
        return steps
    require(not loop.carried, _CARRIES)
    gap = sum(dims.maximum(other - width, width - other) for other in others)
    return [Branch(is_less(0, gap), (Block([loop]), Block(steps)))]
