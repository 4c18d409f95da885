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
Writes through the mask become one choice, and a group that has to be compacted, as for its median,
is a slice of one counting sort.

Groups of other masks, such as `(r >= edges[k]) & (r < edges[k + 1])`, may overlap. Their table is
one reduction with an axis for the groups, which a back end can block for the cache.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from numfuse.ir import dims
from numfuse.ir.graph import Carry, Graph, Node, Region, Value, current_region, values_in
from numfuse.ir.rewrite import Cloner
from numfuse.ir.shapes import at_most
from numfuse.ir.sizes import guess
from numfuse.ir.types import BOOL, INDEX, replaced
from numfuse.ops import build
from numfuse.ops.elementwise import Cast, Elementwise, Select
from numfuse.ops.fusible import Pointwise
from numfuse.ops.indexing import Gather, Nonzero, Scatter
from numfuse.ops.indexing.searching import insertion_points
from numfuse.ops.reductions import Accumulate, ArgSort, Reduce, identity
from numfuse.ops.sources import Undefined
from numfuse.ops.tools import row, row_window
from numfuse.ops.views import View, Window
from numfuse.passes import windows
from numfuse.passes.dead_code import safepoint_of
from numfuse.passes.emitter import uniform
from numfuse.passes.iterations import Iterations, Unsuitable, require
from numfuse.passes.users import LARGEST_REDONE, Users, find_users
from numfuse.passes.versioning import runs_through

_Made = TypeVar("_Made")

_FEWEST_GROUPS = 6  # Fewer masked passes, in vectors, are quicker than a scatter.
_FEWEST_SORTED = 16
_MOST_GROUPS = 1 << 24
_FEWEST_ELEMENTS = 256
_FEWEST_UNCACHED = 1 << 13  # Fewer elements stay in the cache from one group to the next.
_MOST_WORK = 1 << 30  # Ctrl-C waits for a table.
# In additions, as `loops.lowering.fusion` has them. Anything costlier might be stored.
_CHEAP_TERM, _CHEAP_MASK = 3, 15


def tabulate_groups(graph: Graph, fast_math: bool) -> Graph:
    """The same graph if no loop has such reductions. Otherwise it is left to be simplified."""
    plans = {node: found for node in graph.walk() if (found := _masked_work(node, fast_math))}
    if not plans:
        return graph
    tabulator = _Tabulator(plans, find_users(graph))
    new = tabulator.graph(graph)
    return new if tabulator.has_changed else graph


class _Masked(NamedTuple):
    """A reduction or a choice of `terms` where a mask on their leading axes holds.

    With no terms, it counts the mask or finds its positions.
    """

    node: Node
    mask: Value
    terms: Value | None


def _masked_work(loop: Node, fast_math: bool) -> list[_Masked]:
    if not (trips := loop.op.trips(loop)) or at_most(trips.limit.dim, _FEWEST_GROUPS - 1):
        return []
    if at_most(_MOST_GROUPS, trips.limit.dim) or not runs_through(loop):
        return []
    nodes = list(loop.regions[0].nodes)
    for node in nodes:
        nodes += () if node.op.trips(node) else (at for side in node.regions for at in side.nodes)
    found = (_as_masked(node, fast_math) for node in nodes)
    return sorted(filter(None, found), key=lambda at: at.node.result.serial)


def _as_masked(node: Node, fast_math: bool) -> _Masked | None:
    if not node.operands or at_most(node.operands[0].type.size, _FEWEST_ELEMENTS - 1):
        return None
    match node:
        case Node(Reduce(combine, axes, in_order=False), [operand]):
            found = _as_reduction(node, combine, operand, fast_math)
            return (
                found if found and axes[: found.mask.ndim] == (*range(found.mask.ndim),) else None
            )
        case Node(Nonzero(), [mask]):
            return _Masked(node, build.unreshaped(mask), None)
        case Node(Select(), [mask, chosen, other]) if other in node.result.region.parameters:
            return _Masked(node, _unrepeated(mask), chosen)
    return None


def _as_reduction(node: Node, combine: str, operand: Value, fast_math: bool) -> _Masked | None:
    match operand.producer:
        case Node(Cast(), [mask]) if (combine, mask.dtype, operand.dtype) == ("add", BOOL, INDEX):
            return _Masked(node, mask, None)
        case Node(Elementwise("multiply"), factors) if combine == "add":
            # Zero times an infinity in another group is NaN.
            for weight, terms in (
                (factors, factors[::-1]) if fast_math or operand.dtype.kind in "iu" else ()
            ):
                match _unrepeated(weight).producer:
                    case Node(Cast(), [mask]) if mask.dtype == BOOL and mask.ndim:
                        return _Masked(node, mask, terms)
        case Node(Select(), [mask, chosen, other]) if (
            operand.dtype.kind in "biuf" or combine == "add"
        ):
            neutral, filler = identity(combine, operand.dtype), uniform(other)
            if filler is not None and np.array_equal(filler, neutral, equal_nan=True):
                return _Masked(node, _unrepeated(mask), chosen)
    return (
        _Masked(node, operand, None) if (combine, operand.dtype) == ("bitwise_or", BOOL) else None
    )


def _unrepeated(mask: Value) -> Value:
    """The mask of rows, if this repeats one along later axes."""
    base, window = build.as_view(mask) or (mask, Window.whole(mask.shape))
    is_leading = base.ndim and base.shape == window.shape[: base.ndim]
    return base if is_leading and window.index == Window.whole(base.shape).index else mask


class _Keys(NamedTuple):
    of_elements: Value  # The count of groups for one that is in none.
    # For each group, the first that has its label. None if no two can have the same.
    of_groups: Value | None = None


class _Groups(Iterations):
    def __init__(self, loop: Node, outer: Cloner) -> None:
        super().__init__(loop, outer)
        self._keys: dict[Value, _Keys] = {}
        self._keyed_by: dict[Value, Value] = {}  # For a reduction, the equality in its mask.
        self._overlapping: set[Value] = set()  # The masks that have been tabulated whole.

    def _attempt(self, way: Callable[[_Masked], _Made], item: _Masked) -> _Made | None:
        nodes, self._budget = current_region().nodes, LARGEST_REDONE
        before = len(nodes), dict(self._tables), dict(self._keys)
        try:
            return way(item)
        except Unsuitable:
            del nodes[before[0] :]
            _, self._tables, self._keys = before
            return None

    def reduction(self, item: _Masked) -> Value | None:
        """Its table."""
        if table := self._attempt(self._by_key, item) or self._attempt(self._for_each_group, item):
            self.reduced[item.node.result] = table
        return table

    def members(self, item: _Masked) -> tuple[Value, Value] | None:
        """The positions of the elements, one group after another, and where each group starts."""
        return self._attempt(self._counting_sort, item)

    def written(self, item: _Masked, initial: Value) -> Value | None:
        """What is left in an array of which each iteration sets its own group's elements."""

        def at_once(item: _Masked) -> Value:
            _, places, (terms,) = self._keyed(item.mask, item.terms)
            is_member = build.apply("less", places, build.dim_value(self._count))
            chosen = build.broadcast(is_member, terms.shape, range(places.ndim))
            return build.select(chosen, terms, initial)

        return self._attempt(at_once, item)

    def _counting_sort(self, item: _Masked) -> tuple[Value, Value]:
        require(not at_most(self._count, _FEWEST_SORTED - 1))
        require(not safepoint_of(self._body))  # Ctrl-C would find no frame state in the new loop.
        equality, places, _ = self._keyed(item.mask, None)
        zeros = build.full((self._count + 1,), 0, INDEX)
        counts = Scatter("add", in_order=False)(zeros, build.full(places.shape, 1, INDEX), places)
        starts = build.subtract(Accumulate("add", 0)(counts), counts)
        keys = build.reshape(places, (places.type.size,))

        def place(at: Value, order: Value, cursors: Value) -> list[Value]:
            key = row_window(cursors.shape, [row(keys, at.dim).dim])
            cursor = build.view(cursors, key)
            order = build.update(order, row_window(order.shape, [cursor.dim]), at)
            return [order, build.update(cursors, key, build.add(cursor, 1))]

        order, _ = build.repeat(keys.shape[0], [Undefined(keys.type)(), starts], place)
        own = self._keys[equality].of_groups
        return order, Gather()(starts, own) if own else starts

    def _for_each_group(self, item: _Masked) -> Value:
        """One reduction with an axis for the groups. It must be wanted in nearly all of them."""
        (operand,), op = item.node.operands, item.node.op
        assert isinstance(op, Reduce)
        require(item.node.result.region is self._body or item.mask in self._overlapping)
        size = dims.product(self._shape(operand.shape))
        require(not at_most(size, _FEWEST_UNCACHED - 1))
        require(guess(size) * guess(self._count) <= _MOST_WORK)
        require(self._cost(item.mask) <= _CHEAP_MASK)
        require(not item.terms or self._cost(item.terms) <= _CHEAP_TERM)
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
                require(cost <= _CHEAP_TERM or any(at.dtype == BOOL for at in (value, *operands)))
                return cost
            case Node(View() as view, [base]):
                require(view.window.repeats or self._index not in values_in(view.index))
                return 0 if at_most(base.type.size, _FEWEST_ELEMENTS) else self._cost(base)
        raise Unsuitable

    def _keyed(self, mask: Value, terms: Value | None) -> tuple[Value, Value, list[Value]]:
        """The mask's test of labels, each element's key if all the mask holds, and any terms."""
        conditions = self._conjuncts(mask)
        if not (equality := next(filter(self._compared, conditions), None)):
            raise Unsuitable
        places, spare = self._keys_of(equality).of_elements, build.dim_value(self._count)

        @functools.cache
        def evaluate(value: Value) -> Value:
            return self._at_keys(value, equality, evaluate)

        if others := [evaluate(at) for at in conditions if at is not equality]:
            places = build.select(build.all_of(*others), places, spare)
        return equality, places, [evaluate(terms)] if terms else []

    def _by_key(self, item: _Masked) -> Value:
        op, (equality, places, found) = item.node.op, self._keyed(item.mask, item.terms)
        assert isinstance(op, Reduce)
        keys, (terms,) = self._keys[equality], found or [build.full(places.shape, 1, INDEX)]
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
            require(isinstance(self._count, int) or not safepoint_of(self._body))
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
        except Unsuitable:
            view, keys = build.as_view(value), self._keys[equality]
        if not view:
            raise Unsuitable
        (base, window), leading = view, keys.of_elements.ndim
        require(all(axis >= leading for axis in windows.used_axes(window.index)))
        require(not keys.of_groups or self._follows_label(base, window, equality))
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
    def __init__(self, plans: dict[Node, list[_Masked]], users: Users) -> None:
        super().__init__()
        self._plans, self._users = plans, users
        self._reads: dict[Node, Callable[[], Value]] = {}  # What replaces a node inside its loop.
        self.has_changed = False

    def visit(self, node: Node) -> Sequence[Value]:
        if node in self._reads:
            return [self._reads[node]()]
        if node not in self._plans:
            return self.copy(node).results
        groups, (body,), finished = _Groups(node, self), node.regions, dict[Value, Value]()
        for item in self._plans[node]:
            if isinstance(item.node.op, Reduce) and (table := groups.reduction(item)):
                self._reads[item.node] = functools.partial(self._row, table, body)
            elif isinstance(item.node.op, Nonzero) and (found := groups.members(item)):
                self._reads[item.node] = functools.partial(self._positions, *found, item.node, body)
            elif carry := self._only_written(item.node, node):
                if whole := groups.written(item, self.value(carry.initial)):
                    finished[carry.result] = whole
        self.has_changed |= bool(self._reads or finished)
        return list(map(finished.get, node.results, self.copy(node).results))

    def _row(self, table: Value, body: Region) -> Value:
        return row(table, self.value(body.parameters[0]).dim)

    def _positions(self, order: Value, starts: Value, node: Node, body: Region) -> Value:
        return build.slice_axis(
            order, 0, self._row(starts, body).dim, self.dim(node.result.shape[0])
        )

    def _only_written(self, node: Node, loop: Node) -> Carry | None:
        """The array that this masked write passes on, if nothing else in the loop looks at it."""
        for carry in loop.op.carries(loop) if node.op == Select() else ():
            if carry.following is node.result and carry.parameter is node.operands[2]:
                is_private = self._users[carry.parameter] == {node}
                is_last = self._users[node.result] == set(loop.regions)
                is_once = loop.regions[0].results.count(node.result) == 1
                return carry if is_private and is_last and is_once else None
        return None
