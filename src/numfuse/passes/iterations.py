"""Makes ahead of a loop what each of its iterations would, as a *table* with a row for each.

In `for k in range(n)`, the table of `edges[k + 1] - 2 * k` is `edges[1 : n + 1] - 2 * arange(n)`.
Only views and pointwise work have one, and only those that no check in the loop is needed for.
"""

from __future__ import annotations

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape
from numfuse.ir.graph import Node, Region, Value, values_in
from numfuse.ir.rewrite import Cloner
from numfuse.ops import build
from numfuse.ops.fusible import Pointwise
from numfuse.ops.sources import DimValue
from numfuse.ops.views import View, Window
from numfuse.passes import windows


class Unsuitable(Exception):
    """A value cannot be made ahead of the loop."""


def require(condition: object) -> None:
    if not condition:
        raise Unsuitable


class Iterations:
    """`outer` has copied the nodes before the loop, and `reduced` has the tables of reductions."""

    def __init__(self, loop: Node, outer: Cloner) -> None:
        (self._body,), self._outer = loop.regions, outer
        self._inner: set[Region] = {self._body}
        self._inner.update(region for node in loop.nested for region in node.regions)
        self._index = self._body.parameters[0]
        self._count = dims.maximum(outer.dim(loop.operands[0].dim), 0)
        self.reduced: dict[Value, Value] = {}
        self._tables: dict[Value, Value] = {}
        self._budget = 0  # Of nodes to visit.

    def _dim(self, dim: Dim) -> Dim:
        """One that no iteration changes."""
        require(all(value.region not in self._inner for value in values_in([dim])))
        return self._outer.dim(dim)

    def _shape(self, shape: Shape) -> Shape:
        return tuple(map(self._dim, shape))

    def _following_index(self, dim: Dim) -> tuple[Dim, Dim]:
        """The step and the start of an index that is affine in the loop's."""
        step = dims.coefficient(dim, self._index)
        require(step is not None)
        return self._dim(step or 0), self._dim(dim - (step or 0) * dims.of(self._index))

    def _producer(self, value: Value) -> Node:
        self._budget -= 1
        if self._budget < 0 or not (node := value.producer):
            raise Unsuitable
        require(not (node.op.is_pointwise and node.op.may_fail(node)))
        return node

    def _table(self, value: Value) -> Value:
        if value not in self._tables:
            self._tables[value] = self.reduced.get(value) or self._new_table(value)
        return self._tables[value]

    def _new_table(self, value: Value) -> Value:
        shape = (self._count, *self._shape(value.shape))
        if value.region not in self._inner:
            return build.broadcast(self._outer.value(value), shape)
        if value is self._index or isinstance(self._producer(value).op, DimValue):
            step, start = map(build.dim_value, self._following_index(value.dim))
            return build.add(build.multiply(build.iota(shape, 0), step), start)
        match self._producer(value):
            case Node(View() as view, [base]):
                return self._viewed(base, view.window)
            case Node(Pointwise() as op, operands):
                return op(*map(self._table, operands))
        raise Unsuitable

    def _viewed(self, base: Value, window: Window) -> Value:
        """The table of a window, which must be valid whatever the loop's checks find."""
        require(not base.ndim or windows.lies_inside(window, base.shape))
        shifted = window.at([dims.axis(at + 1) for at in range(len(window.shape))])
        pairs = map(self._following_index, shifted)
        index = [start + step * dims.axis(0) for step, start in pairs]
        shape = (self._count, *self._shape(window.shape))
        if base.region not in self._inner:
            return build.view(self._outer.value(base), Window.of(shape, index))
        return build.view(self._table(base), Window.of(shape, [dims.axis(0), *index]))

    def _invariant(self, value: Value) -> Value:
        if value.region not in self._inner:
            return self._outer.value(value)
        match self._producer(value):
            case Node(View() as view, [base]) if windows.lies_inside(view.window, base.shape):
                return view.map_dims(self._dim)(self._invariant(base))
            case Node(Pointwise() as op, operands):
                return op(*map(self._invariant, operands))
        raise Unsuitable
