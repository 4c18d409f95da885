"""Loop skewing: overlaps the rows of a table in which each cell waits for its neighbours.

In a Gauss-Seidel sweep, `u[i, j]` needs the new `u[i, j - 1]`, so a row is one long chain and the
processor mostly waits. It also needs the new `u[i - 1, j]`, but nothing further along that row. So
a band of rows can advance together, each a little behind the one above:

    for each band of 8 rows:
        for each diagonal t:
            for each row r of the band:
                update u[8 * band + r, t - r]

The cells of a diagonal, the *wavefront*, are independent. Each sees the same values as before.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Value, values_in
from numfuse.ir.shapes import at_most, ceiling
from numfuse.ir.types import INDEX_SCALAR
from numfuse.loops.ir.expressions import Apply, Expression, Load, Place, Position, Rewriter, cost
from numfuse.loops.ir.kept import ALWAYS
from numfuse.loops.ir.program import (
    Assign,
    Block,
    Kernel,
    Nest,
    Program,
    Repeat,
    Reserve,
    Step,
    Store,
)
from numfuse.loops.passes.dependence import defined_in
from numfuse.loops.passes.rewriting import Unsuitable, attempt, require, rewrite_steps
from numfuse.loops.passes.straight_line import StraightLine

_BAND = 8
_LONGEST_LAG = 4
_FEW_ROWS, _SHORT_ROW = 3, 11
_FLOAT_LATENCY = 3  # In cycles, for each addition's worth of work.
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

    def _forward(self, place: Place) -> Expression | None:
        self._accesses.append(_Access(place, len(self._widths), False))
        return super()._forward(place)

    def _store(self, place: Place, value: Expression) -> None:
        self._accesses.append(_Access(place, len(self._widths), True))
        super()._store(place, value)

    def steps(self) -> list[Step]:
        loop = self._loop
        require(loop.runs_through and not loop.carried, "it is no plain counted loop")
        require(not at_most(loop.count, _FEW_ROWS), "it is short")
        require(any(isinstance(step, Repeat) for step in loop.body.steps), "it has no inner loop")
        room = [step for step in loop.body.steps if isinstance(step, Reserve) and step.kept == 0]
        for step in loop.body.steps:
            if not any(step is item for item in room):
                self._along_row(step)
        width, *others = dict.fromkeys(self._widths)
        require(not others and not at_most(width, _SHORT_ROW), "its rows are short or uneven")
        steady = {*values_in([width, *(size for step in room for size in step.shape)])}
        steady.update(values_in(size for item in self._accesses for size in item.place.shape))
        steady.update(loop.exit.node.saved if loop.exit else ())
        require(defined_in(loop).isdisjoint(steady), "a size or the frame state changes")
        stores = self._pending.items()
        cell = Nest((), tuple(Store(at, new, origin=self._origins.get(at)) for at, new in stores))
        lag = max(self._lags(), default=0)
        require(0 < lag <= _LONGEST_LAG, "its rows are independent, or wait for too much")
        require(self._latency(cell) > cell.cost / 2 + 2, "a cell hardly waits for the one before")
        return [*room, self._bands(cell, width, lag)]

    def _along_row(self, step: Step) -> None:
        match step:
            case Assign():
                self._step(step)
            case Repeat(count, index, carried=()) if step.runs_through:
                self._widths.append(dims.maximum(count, 0))
                self._scalars[index] = Position(self._column.dim)
                self._block(step.body)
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
        column = {self._column: self._column.dim - 1}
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

    def _bands(self, cell: Nest, width: Dim, lag: int) -> Repeat:
        loop = self._loop
        band, diagonal, along = (Value(INDEX_SCALAR, loop.index.region) for _ in range(3))
        rows = dims.minimum(loop.count - _BAND * band.dim, _BAND)
        first = dims.maximum((diagonal.dim - width + lag) // lag, 0)
        stop = dims.minimum(diagonal.dim // lag + 1, rows)
        row = first + along.dim
        here = {loop.index: _BAND * band.dim + row, self._column: diagonal.dim - lag * row}
        steps: list[Step] = [
            Kernel((cell.rewritten(Rewriter(scalars={k: Position(v) for k, v in here.items()})),))
        ]
        for index, count in ((along, stop - first), (diagonal, width + lag * (rows - 1))):
            body = Block(steps, [ALWAYS])
            steps = [Repeat(count, index, (ALWAYS,), (), body, (), loop.slots, is_indivisible=True)]
        body = Block(steps, [ALWAYS])
        return replace(loop, count=ceiling(loop.count, _BAND), index=band, body=body)
