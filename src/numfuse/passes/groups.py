"""Takes the masked reductions out of a loop over groups, and makes them for all groups at once.

Each iteration of

    for k in range(count):
        out[k] = x[labels == k].sum(axis=0)

reads all of `labels`. But an element belongs to one group, its *key*, so a single scatter ahead of
the loop fills a *table* with every group's sum, and an iteration only reads its row:

    table = scatter<add>(zeros(count + 1, d), x, labels)        with one row for stray labels

Terms may depend on their group, as `x - mean` does in a deviation. The mean then has a table too,
from which each element gathers the row of its key. Labels that are not compared with the counter,
as in `for label in np.unique(labels)`, find their key by a binary search.

Groups of other masks, such as `(r >= edges[k]) & (r < edges[k + 1])`, may overlap. Their table is
one reduction with an axis for the groups, which a back end can block for the cache.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape
from numfuse.ir.graph import Graph, Node, Region, Value, current_region, values_in
from numfuse.ir.rewrite import Cloner
from numfuse.ir.shapes import at_most
from numfuse.ir.sizes import guess
from numfuse.ir.types import BOOL, INDEX, replaced
from numfuse.ops import build
from numfuse.ops.elementwise import Cast, Elementwise, Select
from numfuse.ops.fusible import Pointwise
from numfuse.ops.indexing import Gather, Scatter
from numfuse.ops.indexing.searching import insertion_points
from numfuse.ops.reductions import ArgSort, Reduce, identity
from numfuse.ops.sources import DimValue
from numfuse.ops.tools import row
from numfuse.ops.views import View, Window
from numfuse.passes import windows
from numfuse.passes.dead_code import safepoint_of
from numfuse.passes.emitter import uniform
from numfuse.passes.users import LARGEST_REDONE
from numfuse.passes.versioning import runs_through

_FEWEST_GROUPS = 6  # Fewer masked passes, in vectors, are quicker than a scatter.
_MOST_GROUPS = 1 << 24
_FEWEST_ELEMENTS = 256
_FEWEST_UNCACHED = 1 << 13  # Fewer elements stay in the cache from one group to the next.
_MOST_WORK = 1 << 30  # Ctrl-C waits for a table.
# In additions, as `loops.lowering.fusion` has them. Anything costlier might be stored.
_CHEAP_TERM, _CHEAP_MASK = 3, 15


def tabulate_groups(graph: Graph) -> Graph:
    """The same graph if no loop has such reductions. Otherwise it is left to be simplified."""
    plans = {node: found for node in graph.walk() if (found := _masked_reductions(node))}
    if not plans:
        return graph
    tabulator = _Tabulator(plans)
    new = tabulator.graph(graph)
    return new if tabulator.tables else graph


class _Masked(NamedTuple):
    """A reduction of `terms` where a mask on their leading axes holds. With none, it counts."""

    node: Node
    mask: Value
    terms: Value | None


def _masked_reductions(loop: Node) -> list[_Masked]:
    if not (trips := loop.op.trips(loop)) or at_most(trips.limit.dim, _FEWEST_GROUPS - 1):
        return []
    if at_most(_MOST_GROUPS, trips.limit.dim) or not runs_through(loop):
        return []
    nodes = list(loop.regions[0].nodes)
    for node in nodes:
        nodes += () if node.op.trips(node) else (at for side in node.regions for at in side.nodes)
    return sorted(filter(None, map(_as_masked, nodes)), key=lambda at: at.node.result.serial)


def _as_masked(node: Node) -> _Masked | None:
    if not isinstance(op := node.op, Reduce) or op.in_order:
        return None
    (operand,), mask, terms = node.operands, None, None
    if at_most(operand.type.size, _FEWEST_ELEMENTS - 1):
        return None
    match op.combine, operand.producer:
        case "add", Node(Cast(), [source]) if source.dtype == BOOL and operand.dtype == INDEX:
            mask = source
        case combine, Node(Select(), [source, chosen, other]):
            neutral, filler = identity(combine, operand.dtype), uniform(other)
            if filler is not None and np.array_equal(filler, neutral, equal_nan=True):
                if operand.dtype.kind in "biuf" or combine == "add":
                    mask, terms = source, chosen
    if mask is None and (op.combine, operand.dtype) == ("bitwise_or", BOOL):
        mask = operand
    if mask is None:
        return None
    if terms and (view := build.as_view(mask)):
        base, window = view
        is_leading = base.shape == window.shape[: base.ndim]
        mask = base if is_leading and window.index == Window.whole(base.shape).index else mask
    is_reduced = mask.ndim and op.axes[: mask.ndim] == tuple(range(mask.ndim))
    return _Masked(node, mask, terms) if is_reduced else None


class _Unsuitable(Exception):
    """A value cannot be made ahead of the loop."""


def _require(condition: object) -> None:
    if not condition:
        raise _Unsuitable


class _Keys(NamedTuple):
    of_elements: Value  # The count of groups for one that is in none.
    # For each group, the first that has its label. None if no two can have the same.
    of_groups: Value | None = None


class _Tables:
    """Emits, ahead of one loop, the values that its iterations make, along a new first axis."""

    def __init__(self, loop: Node, outer: Cloner) -> None:
        (self._body,), self._outer = loop.regions, outer
        self._inner: set[Region] = {self._body}
        self._inner.update(region for node in loop.nested for region in node.regions)
        self._index = self._body.parameters[0]
        self._count = dims.maximum(outer.dim(loop.operands[0].dim), 0)
        self.reduced: dict[Value, Value] = {}
        self._tables: dict[Value, Value] = {}
        self._keys: dict[Value, _Keys] = {}
        self._keyed_by: dict[Value, Value] = {}  # For a reduction, the equality in its mask.
        self._overlapping: set[Value] = set()  # The masks that have been tabulated whole.
        self._budget = 0

    def add(self, item: _Masked) -> None:
        nodes, self._budget = current_region().nodes, LARGEST_REDONE
        before = len(nodes), dict(self._tables), dict(self._keys)
        for way in (self._by_key, self._for_each_group):
            try:
                self.reduced[item.node.result] = way(item)
                return
            except _Unsuitable:
                del nodes[before[0] :]
                self._tables, self._keys = dict(before[1]), dict(before[2])

    def _dim(self, dim: Dim) -> Dim:
        """One that no iteration changes."""
        _require(all(value.region not in self._inner for value in values_in([dim])))
        return self._outer.dim(dim)

    def _shape(self, shape: Shape) -> Shape:
        return tuple(map(self._dim, shape))

    def _following_index(self, dim: Dim) -> tuple[Dim, Dim]:
        """The step and the start of an index that is affine in the loop's."""
        step = dims.coefficient(dim, self._index)
        _require(step is not None)
        return self._dim(step or 0), self._dim(dim - (step or 0) * dims.of(self._index))

    def _producer(self, value: Value) -> Node:
        self._budget -= 1
        if self._budget < 0 or not (node := value.producer):
            raise _Unsuitable
        _require(not (node.op.is_pointwise and node.op.may_fail(node)))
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
        raise _Unsuitable

    def _viewed(self, base: Value, window: Window) -> Value:
        """The table of a window, which must be valid whatever the loop's checks find."""
        _require(not base.ndim or windows.lies_inside(window, base.shape))
        shifted = window.at([dims.axis(at + 1) for at in range(len(window.shape))])
        pairs = map(self._following_index, shifted)
        index = [start + step * dims.axis(0) for step, start in pairs]
        shape = (self._count, *self._shape(window.shape))
        if base.region not in self._inner:
            return build.view(self._outer.value(base), Window.of(shape, index))
        return build.view(self._table(base), Window.of(shape, [dims.axis(0), *index]))

    def _for_each_group(self, item: _Masked) -> Value:
        """One reduction with an axis for the groups. It must be wanted in nearly all of them."""
        (operand,), op = item.node.operands, item.node.op
        assert isinstance(op, Reduce)
        _require(item.node.result.region is self._body or item.mask in self._overlapping)
        size = dims.product(self._shape(operand.shape))
        _require(not at_most(size, _FEWEST_UNCACHED - 1))
        _require(guess(size) * guess(self._count) <= _MOST_WORK)
        _require(self._cost(item.mask) <= _CHEAP_MASK)
        _require(not item.terms or self._cost(item.terms) <= _CHEAP_TERM)
        table = Reduce(op.combine, tuple(axis + 1 for axis in op.axes))(self._table(operand))
        self._overlapping.add(item.mask)
        return table

    def _cost(self, value: Value) -> int:
        """Of one element, as far as the loop computes it. Fusion must be sure not to store it."""
        if value.region not in self._inner or value in self.reduced:
            return 0
        match self._producer(value):
            case Node(Pointwise() as op, operands):
                cost = op.cost + sum(map(self._cost, operands))
                _require(cost <= _CHEAP_TERM or any(at.dtype == BOOL for at in (value, *operands)))
                return cost
            case Node(View() as view, [base]):
                _require(view.window.repeats or self._index not in values_in(view.index))
                return 0 if at_most(base.type.size, _FEWEST_ELEMENTS) else self._cost(base)
        raise _Unsuitable

    def _by_key(self, item: _Masked) -> Value:
        op, conditions = item.node.op, self._conjuncts(item.mask)
        assert isinstance(op, Reduce)
        equality = next(filter(self._compared, conditions), None)
        if equality is None:
            raise _Unsuitable
        keys = self._keys_of(equality)
        evaluate = functools.cache(lambda value: self._at_keys(value, equality, evaluate))
        places, spare = keys.of_elements, build.dim_value(self._count)
        if others := [evaluate(at) for at in conditions if at is not equality]:
            places = build.select(build.all_of(*others), places, spare)
        terms = evaluate(item.terms) if item.terms else build.full(places.shape, 1, INDEX)
        combine, dtype = op.combine if item.terms else "add", terms.dtype
        if combine == "add" and dtype.kind in "fc":  # One sum of many terms needs the spare digits.
            terms = build.cast(terms, np.promote_types(dtype, np.float64))
        shape = (self._count + 1, *terms.shape[places.ndim :])
        start = build.full(shape, identity(combine, terms.dtype), terms.dtype)
        table = Scatter(combine, in_order=False)(start, terms, places)
        table = Gather()(table, keys.of_groups) if keys.of_groups else table
        inner = [axis - places.ndim + 1 for axis in op.axes[places.ndim :]]
        table = build.reduce(combine, build.slice_axis(table, 0, 0, self._count), inner)
        self._keyed_by[item.node.result] = equality
        return build.cast(table, item.node.result.dtype)

    def _conjuncts(self, mask: Value) -> list[Value]:
        match self._producer(mask) if mask.region in self._inner else None:
            case Node(Elementwise("bitwise_and"), operands):
                return [part for operand in operands for part in self._conjuncts(operand)]
        return [mask]

    def _compared(self, condition: Value) -> tuple[Value, Value] | None:
        """The labels, and the iteration's one label, if this tests those for equality."""
        match condition.producer:
            case Node(Elementwise("equal"), operands) if operands[0].dtype.kind in "iuf":
                for labels, other in (operands, operands[::-1]):
                    view = build.as_view(other)
                    if view and not view[0].ndim and view[0].region in self._inner:
                        return labels, view[0]
        return None

    def _invariant(self, value: Value) -> Value:
        if value.region not in self._inner:
            return self._outer.value(value)
        match self._producer(value):
            case Node(View() as view, [base]) if windows.lies_inside(view.window, base.shape):
                return view.map_dims(self._dim)(self._invariant(base))
            case Node(Pointwise() as op, operands):
                return op(*map(self._invariant, operands))
        raise _Unsuitable

    def _keys_of(self, equality: Value) -> _Keys:
        if equality in self._keys:
            return self._keys[equality]
        pair = self._compared(equality)
        assert pair
        labels, label, spare = self._invariant(pair[0]), pair[1], build.dim_value(self._count)
        if label.dtype == INDEX and dims.coefficient(label.dim, self._index) == 1:
            found = build.subtract(labels, build.dim_value(self._following_index(label.dim)[1]))
            is_inside = build.apply("less_equal", 0, found), build.apply("less", found, spare)
            keys = _Keys(build.select(build.all_of(*is_inside), found, spare))
        else:
            # A search of run-time length is a loop, at which Ctrl-C would find no frame state.
            _require(isinstance(self._count, int) or not safepoint_of(self._body))
            wanted = self._table(label)
            order = ArgSort()(wanted)
            ordered = Gather()(wanted, order)

            def search(values: Value) -> Value:
                at = insertion_points(ordered, values, "left")
                is_there = build.apply("equal", Gather()(_padded(ordered, 0), at), values)
                return build.select(is_there, Gather()(_padded(order, spare), at), spare)

            # A NaN's group is empty, so it may not read the row of the strays.
            is_number = build.apply("equal", wanted, wanted)
            own = build.select(is_number, search(wanted), build.iota(wanted.shape, 0))
            keys = _Keys(search(labels), own)
        self._keys[equality] = keys
        return keys

    def _at_keys(self, value: Value, equality: Value, evaluate: Callable[[Value], Value]) -> Value:
        """Each element as the iteration of its own group has it."""
        try:
            return (
                self._invariant(value) if self._is_leaf(value) else self._pointwise(value, evaluate)
            )
        except _Unsuitable:
            view, keys = build.as_view(value), self._keys[equality]
        if not view:
            raise _Unsuitable
        (base, window), leading = view, keys.of_elements.ndim
        _require(all(axis >= leading for axis in windows.used_axes(window.index)))
        _require(not keys.of_groups or self._follows_label(base, window, equality))
        rest = window.shape[leading:]
        own = Window(rest, window.at([*[0] * leading, *map(dims.axis, range(len(rest)))]))
        return Gather()(_padded(self._viewed(base, own), 0), keys.of_elements)

    def _is_leaf(self, value: Value) -> bool:
        return value.region not in self._inner or not self._producer(value).op.is_pointwise

    def _pointwise(self, value: Value, evaluate: Callable[[Value], Value]) -> Value:
        node = self._producer(value)
        return node.op(*map(evaluate, node.operands))

    def _follows_label(self, base: Value, window: Window, equality: Value) -> bool:
        """Whether two iterations with one label have the same elements in this window."""
        if self._index in values_in(window.index):
            return False
        if base.region not in self._inner or self._keyed_by.get(base) is equality:
            return True
        match self._producer(base):
            case Node(View() as view, [source]):
                return self._follows_label(source, view.window, equality)
            case Node(Pointwise(), operands):
                return all(self._follows_label(at, Window((), ()), equality) for at in operands)
        return False


def _padded(table: Value, filler: build.Operand) -> Value:
    """With one more row, for the elements that are in no group."""
    shape = replaced(table.shape, 0, 1)
    element = filler if isinstance(filler, Value) else build.constant(filler, table.dtype)
    return build.concatenate([table, build.broadcast(element, shape)], 0)


class _Tabulator(Cloner):
    def __init__(self, plans: dict[Node, list[_Masked]]) -> None:
        super().__init__()
        self._plans = plans
        self.tables: dict[Node, tuple[Value, Value]] = {}  # With the index of the loop.

    def visit(self, node: Node) -> Sequence[Value]:
        if node in self.tables:
            table, index = self.tables[node]
            return [row(table, self.value(index).dim)]
        if node in self._plans:
            tables, index = _Tables(node, self), node.regions[0].parameters[0]
            for item in self._plans[node]:
                tables.add(item)
                if table := tables.reduced.get(item.node.result):
                    self.tables[item.node] = table, index
        return self.copy(node).results
