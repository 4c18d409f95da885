"""Chooses a layout for every value. Any choice gives the right result, so this is only about cost.

A forward sweep lets each result stay where its operands are. A backward sweep then cuts a value as
its readers want it, where that moves nothing or only shifts the cuts, as in a stencil.

In `y = x[1:] - x[:-1]` with `x` cut in halves, the two views are cut at places one element apart.
`y` takes one of those cuts, so all that moves is one element at the border.
"""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Mapping, Sequence

from numfuse.ir.graph import Graph, Node, Region, Value
from numfuse.ir.meshes import Grid
from numfuse.ir.rewrite import by_op
from numfuse.ops.collectives import Constrain, Enter, Leave
from numfuse.ops.control import If, Loop
from numfuse.ops.factors import FACTORS, Factors, Labels, stacked
from numfuse.ops.views import Concatenate, Reshape, Update, View
from numfuse.transforms.partitioning import layouts, windows
from numfuse.transforms.partitioning.layouts import Layout, Split, Splits, axes_of, laid_out, merged
from numfuse.transforms.partitioning.variation import Variation

_MOST_ROUNDS = 4  # Over a loop's body. If it has not settled by then, each trip moves data.


class ShardingPlan:
    """`held` has the layouts of the arguments that arrive in shards, by position."""

    def __init__(self, graph: Graph, mesh: Grid, held: Mapping[int, Layout]) -> None:
        self.graph, self.mesh = graph, mesh
        self.variation = Variation(graph)
        self.factors: dict[Node, tuple[Factors, Splits]] = {}
        # The reductions whose results the ranks divide among them, each along this axis.
        self.scattered: dict[Node, int] = {}
        self._layouts: dict[Value, Layout] = {}
        self._requests: dict[Value, list[Layout]] = collections.defaultdict(list)
        self._layouts.update((graph.parameters[at], layout) for at, layout in held.items())
        self._forward(graph)
        for at, value in enumerate(graph.results):  # A plain array is written in slices.
            if at in graph.writes and graph.writes[at] not in held:
                self._layouts[graph.parameters[graph.writes[at]]] = self._final(value)
        self.results = [
            self[graph.parameters[graph.writes[at]]] if at in graph.writes else self._final(value)
            for at, value in enumerate(graph.results)
        ]
        self._backward(graph, self.results)
        for at, value in enumerate(graph.parameters):
            if at not in held and at not in graph.writes.values():
                self._layouts[value] = self._rows_wanted(value)

    def __getitem__(self, value: Value) -> Layout:
        return self._layouts.get(value) or layouts.whole(value.ndim)

    def _final(self, value: Value) -> Layout:
        return layouts.evened(self.mesh, self[value], value.shape)

    def _rows_wanted(self, value: Value) -> Layout:
        """If ranks are given just their rows of a plain array, they can often share their code."""
        requests = set(self._requests[value])
        layout = requests.pop() if len(requests) == 1 else self[value]
        is_rows = not any(layout[1:]) and layout == layouts.evened(self.mesh, layout, value.shape)
        return layout if is_rows and value in self._read_in_blocks else self[value]

    @functools.cached_property
    def _read_in_blocks(self) -> set[Value]:
        nodes = list(self.graph.walk())
        entering = {node for node in nodes if isinstance(node.op, Constrain | Enter)}
        others = {value for node in nodes if node not in entering for value in node.operands}
        return {node.operands[0] for node in entering} - others

    def _forward(self, region: Region) -> None:
        for node in region.nodes:
            found = self._natural(node)
            for value, layout in zip(node.results, found, strict=True):
                self._layouts[value] = () if value in self.variation.local else layout

    def _natural(self, node: Node) -> Sequence[Layout]:
        op, mesh = node.op, self.mesh
        given = [self[value] for value in node.operands]
        match op:
            case Loop():
                return self._forward_loop(node)
            case If():
                for side in node.regions:
                    self._forward(side)
                found = [merged(self[a], self[b]) for a, b in node.sources().values()]
                return list(map(_static, found, node.results))
            case Leave():
                return [layouts.of_spec(mesh, op.spec, node.result.shape)]
            case _ if self.variation.is_local(node):
                factors = stacked(node)
            case Constrain():
                left = zip(given[0], op.spec, strict=True)
                kept = tuple(split if axes is None else None for split, axes in left)
                return [merged(layouts.of_spec(mesh, op.spec, node.result.shape), kept)]
            case View():
                return [windows.of_view(mesh, op.window, given[0])]
            case Update():
                inner = windows.of_base(mesh, op.window, given[1], node.result.shape)
                return [merged(*(windows.writable(op.window, each) for each in (given[0], inner)))]
            case Reshape():
                return [windows.of_reshape(node.operands[0].shape, op.shape, given[0])]
            case Concatenate(axis):
                joined = list(merged(*given))
                joined[axis] = layouts.even(mesh, axes_of(joined)[axis], node.result.shape[axis])
                return [tuple(joined)]
            case _:
                factors = rule(op, node) if (rule := FACTORS.find(op)) else stacked(node)
        self.factors[node] = factors, (splits := _chosen(factors, node.operands, given))
        if factors.moves_splits and given:
            _move_splits(mesh, factors.operands[0], node.operands[0], given[0], splits)
        return [laid_out(labels, splits) for labels in factors.results]

    def _forward_loop(self, node: Node) -> Sequence[Layout]:
        (body,) = node.regions
        carried, following = body.parameters[1:], body.results[1:]
        found = [self[value] for value in node.operands[2:]]
        for _ in range(_MOST_ROUNDS):
            found = [
                layouts.whole(value.ndim) if value in self.variation.local else _static(each, value)
                for each, value in zip(found, carried, strict=True)
            ]
            self._layouts.update(zip(carried, found, strict=True))
            self._forward(body)
            if [axes_of(self[value]) for value in following] == list(map(axes_of, found)):
                break
            found = [self._final(value) for value in following]
        return [self[value] for value in carried]

    def _backward(self, region: Region, wanted: Sequence[Layout]) -> None:
        self._request(region.results, wanted)
        for node in reversed(region.nodes):
            results = [self[value] for value in node.results]
            if node.regions:
                for inner in node.regions:
                    self._backward(inner, [(), *results] if node.op.trips(node) else results)
                for carry in node.op.carries(node):
                    self._request([carry.initial], [self[carry.result]])
            elif node in self.factors:
                self._adopt_factors(node)
            else:
                self._adopt_positions(node)

    def _request(self, values: Sequence[Value], wanted: Sequence[Layout]) -> None:
        for value, layout in zip(values, wanted, strict=True):
            self._requests[value].append(layout)

    def _agreed(self, value: Value) -> Layout:
        """The splits that all readers want. Where they differ in the cuts alone, the middle one."""
        found: list[Split | None] = []
        for axis, own in enumerate(self[value]):
            wanted = [layout[axis] for layout in self._requests[value]]
            if len(set(axes_of(wanted))) != 1 or not wanted[0]:
                found.append(None)
            else:
                ordered = sorted(filter(None, wanted))
                found.append(own if own in wanted else ordered[len(ordered) // 2])
        return tuple(found)

    @by_op
    def _adopt_factors(self, node: Node) -> None:
        factors, splits = self.factors[node]
        for value, labels in zip(node.results, factors.results, strict=True):
            for label, split in zip(labels, self._agreed(value), strict=True):
                taken = [*splits.values()]
                if label is not None and split and _can_take(split, splits.get(label), taken):
                    splits[label] = split
        for value, labels in zip(node.results, factors.results, strict=True):
            self._layouts[value] = laid_out(labels, splits)
        self._request(node.operands, [laid_out(labels, splits) for labels in factors.operands])
        if axes := layouts.reduced_axes(factors, splits):
            layout = self[node.result]
            for axis, split in enumerate(self._agreed(node.result)):
                if split and split.axes == axes and not layout[axis]:
                    self._layouts[node.result] = (*layout[:axis], split, *layout[axis + 1 :])
                    self.scattered[node] = axis
                    break

    @_adopt_factors.register(Enter)
    def _entry(self, node: Node, op: Enter) -> None:
        self._request(node.operands, [layouts.of_spec(self.mesh, op.spec, node.operands[0].shape)])

    def _recut(self, value: Value, wanted: Layout) -> Layout:
        """Give a value those of the wanted splits that it can take."""
        found = list(self[value])
        for axis, split in enumerate(wanted):
            if split and _can_take(split, found[axis], found):
                found[axis] = split
        self._layouts[value] = tuple(found)
        return tuple(found)

    @by_op
    def _adopt_positions(self, node: Node) -> None:
        """For an operation that moves elements. By default, as for an `Leave`, nothing is asked."""

    @_adopt_positions.register(Constrain)
    def _constraint(self, node: Node, op: Constrain) -> None:
        self._request(node.operands, [self[node.result]])

    @_adopt_positions.register(View)
    def _view(self, node: Node, op: View) -> None:
        """It is never stored, so each request goes on to its base."""
        (base,) = node.operands
        for request in self._requests[node.result]:
            self._request([base], [windows.of_base(self.mesh, op.window, request, base.shape)])

    @_adopt_positions.register(Update)
    def _update(self, node: Node, op: Update) -> None:
        layout = self._recut(node.result, windows.writable(op.window, self._agreed(node.result)))
        self._request(node.operands, [layout, windows.of_view(self.mesh, op.window, layout)])

    @_adopt_positions.register(Reshape)
    def _reshape(self, node: Node, op: Reshape) -> None:
        shape, agreed = node.operands[0].shape, self._agreed(node.result)
        possible = windows.of_reshape(shape, op.shape, windows.of_reshape(op.shape, shape, agreed))
        agreed = tuple(split if can else None for split, can in zip(agreed, possible, strict=True))
        layout = self._recut(node.result, agreed)
        self._request(node.operands, [windows.of_reshape(op.shape, shape, layout)])

    @_adopt_positions.register(Concatenate)
    def _concatenation(self, node: Node, op: Concatenate) -> None:
        layout = self._recut(node.result, self._agreed(node.result))
        parts = op.windows([each.shape for each in node.operands])
        self._request(node.operands, [windows.of_view(self.mesh, part, layout) for part in parts])


def _static(layout: Layout, value: Value) -> Layout:
    """A region's result may have a run-time size where what it was given had a static one."""
    pairs = zip(layout, value.shape, strict=True)
    return tuple(split if split and split.cuts[-1] == size else None for split, size in pairs)


def _can_take(split: Split, own: Split | None, taken: Sequence[Split | None]) -> bool:
    return own.axes == split.axes if own else layouts.is_free(split, taken)


def _chosen(factors: Factors, operands: Sequence[Value], given: Sequence[Layout]) -> Splits:
    """Where operands disagree: what needs no reduction, then the largest, then the evenest."""
    offers = []
    for value, labels, layout in zip(operands, factors.operands, given, strict=True):
        size = value.type.size
        for label, split in zip(labels, layout, strict=True):
            if label is not None and split:
                longest = max(map(int.__sub__, split.cuts[1:], split.cuts))
                rank = factors.is_reduced(label), -size if isinstance(size, int) else 0, longest
                offers.append((rank, label, split))
    splits: Splits = {}
    for _, label, split in sorted(offers):
        if label not in splits and layouts.is_free(split, splits.values()):
            splits[label] = split
    return splits


def _move_splits(mesh: Grid, labels: Labels, value: Value, given: Layout, splits: Splits) -> None:
    """An all-to-all sends less than an all-gather, and leaves the work divided."""
    lost = [axes for axes, label in zip(axes_of(given), labels, strict=True) if label is None]
    for axes, (label, size) in itertools.product(lost, zip(labels, value.shape, strict=True)):
        split = layouts.even(mesh, axes, size)
        if label is None or not split or split.cuts[-2] == split.cuts[-1]:
            continue  # The axis must be whole, or is too short for all ranks.
        if layouts.is_free(split, splits.values()):
            splits.setdefault(label, split)
