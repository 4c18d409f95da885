"""Emits one rank's share of a graph, with its own static sizes and no padding."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from numfuse.errors import CaptureError
from numfuse.ir import dims, meshes
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Graph, Node, Region, Value, building, emit, located
from numfuse.ir.meshes import Axes
from numfuse.ir.rewrite import by_op, declared_types
from numfuse.ir.types import INDEX_SCALAR, OBJECT, Array, ArrayType, box, replaced
from numfuse.ops import build
from numfuse.ops.collectives import Collective, Enter, Leave
from numfuse.ops.control import If, Loop
from numfuse.ops.effects import Check, HostCall
from numfuse.ops.reductions import ArgReduce
from numfuse.ops.sources import Constant
from numfuse.ops.views import Concatenate, Reshape, Update, View, Window
from numfuse.transforms.partitioning import layouts, moving, sums, windows
from numfuse.transforms.partitioning.agreement import Agreement
from numfuse.transforms.partitioning.fetching import Fetcher
from numfuse.transforms.partitioning.layouts import Box, Layout, Portion, laid_out, reduced_axes
from numfuse.transforms.partitioning.planning import ShardingPlan
from numfuse.transforms.partitioning.transfers import Channel, reshaped


def partition(plan: ShardingPlan, rank: int, exchange: Callable[..., Sequence[Array]]) -> Graph:
    """Its parameters and results are this rank's blocks. A last parameter is its context."""
    old, emitter = plan.graph, _RankEmitter(plan, rank)
    with building(Graph(name=old.name, writes=dict(old.writes))) as new:
        emitter.enter(old, new)
        emitter.link = Channel(plan.mesh, rank, new.parameter(INDEX_SCALAR), exchange)
        emitter.finish(old, plan.results)
    return new


class _RankEmitter(Fetcher):
    def __init__(self, plan: ShardingPlan, rank: int) -> None:
        super().__init__(plan, rank)
        self.agreement, self.sums = Agreement(plan), sums.due(plan)

    def block_type(self, value: Value, declared: ArrayType) -> ArrayType:
        axes = zip(self.plan[value], self.box(value), declared.shape, strict=True)
        return declared.with_shape(tuple(span.size if split else n for split, span, n in axes))

    def enter(self, old: Region, new: Region) -> None:
        self.regions[old] = new
        for value in old.parameters:
            self.copies[value] = new.parameter(self.block_type(value, self.type(value.type)))
            self.keep_bounds(value, self.copies[value])

    def finish(self, old: Region, wanted: Sequence[Layout]) -> None:
        self.run(old.nodes)
        value: Value
        with located(lambda: value.producer.location if value.producer else None):
            for value, layout in zip(old.results, wanted, strict=True):
                self.regions[old].results.append(self.laid_out(value, layout))

    @by_op
    def visit(self, node: Node) -> Sequence[Value]:
        if node in self.plan.factors:
            return self.bounded(node, self.by_factors(node))
        if not any(map(self.is_sharded, (*node.operands, node.result))):
            # The one operation on a mesh that comes here is a constraint, which holds already.
            return self.values(node.operands) if node.op.mesh else super().visit(node)
        return self.bounded(node, [self.by_position(node)])

    @visit.register(Enter)
    def own_block(self, node: Node, op: Enter) -> Sequence[Value]:
        (whole,) = node.operands
        return [self.laid_out(whole, layouts.of_spec(self.mesh, op.spec, whole.shape))]

    @visit.register(Leave)
    def as_block(self, node: Node, op: Leave) -> Sequence[Value]:
        return self.wholes(node.operands)

    @visit.register(Collective)
    def collective(self, node: Node, op: Collective) -> Sequence[Value]:
        return [self.link.collective(op, self.wholes(node.operands))]

    def bounded(self, node: Node, results: Sequence[Value]) -> Sequence[Value]:
        self.bind(node.results, results)
        for old, new in zip(node.results, results, strict=True):
            if not old.ndim and new.expression is None:
                self.keep_bounds(old, new)
        return results

    @visit.register(If, Loop)
    def control(self, node: Node, op: If | Loop) -> Sequence[Value]:
        wanted = [self.plan[value] for value in node.results]
        agreed = self.link.broadcast if self.agreement.is_needed(node) else lambda value: value
        regions = []
        for old in node.regions:
            with building(Region()) as region:
                self.enter(old, region)
                self.finish(old, [(), *wanted] if op.trips(node) else wanted)
                if op.trips(node):
                    region.results[0] = agreed(region.results[0])
            regions.append(region)
        initial = [carry.initial for carry in op.carries(node)]
        *counts, condition = self.values(node.operands[: len(node.operands) - len(initial)])
        initial = list(map(self.laid_out, initial, wanted))
        types = map(self.block_type, node.results, declared_types(node.results, self.dim))
        new = emit(op.with_types(types), [*counts, agreed(condition), *initial], regions)
        return self.bounded(node, new.results)

    @visit.register(Check, HostCall)
    def effect(self, node: Node, op: Check | HostCall) -> Sequence[Value]:
        """Outside `shard_map`, the first rank alone calls Python, and holds the objects."""
        op, operands = op.map_dims(self.dim), self.wholes(node.operands)
        is_local = self.plan.variation.is_local(node)
        lacks_objects = any(map(self.is_first_ranks, node.operands))
        if is_local and lacks_objects:
            raise CaptureError(
                "every rank would need a Python object that is made just once",
                node.location,
                hint="pass the object in as an argument, or make it from this rank's own data",
            )
        if is_local or not (node.calls_host or lacks_objects):
            return self.bounded(node, emit(op, operands).results)
        made = () if self.rank else emit(op, operands).results
        if not node.calls_host:  # The others wait there for the first rank's error.
            build.branch(operands[0], list, self.wait)
        for old, own in itertools.zip_longest(node.results, made):
            if old.dtype == OBJECT:
                self.copies[old] = own or Constant(box(None))()
            else:
                self.copies[old] = self.link.broadcast(own or self.type(old.type))
        return self.bounded(node, self.values(node.results))

    def wait(self) -> list[Value]:
        self.link.broadcast(build.constant(True))
        return []

    def is_first_ranks(self, value: Value) -> bool:
        is_argument = value.region is self.plan.graph and not value.producer
        is_given = is_argument or build.known(value) is not None
        return value.dtype == OBJECT and not is_given and value not in self.plan.variation.local

    def by_factors(self, node: Node) -> Sequence[Value]:
        factors, splits = self.plan.factors[node]
        wanted = [laid_out(labels, splits) for labels in factors.operands]
        operands = list(map(self.laid_out, node.operands, wanted))
        for at, axis in factors.counters.items():
            if wanted[at][axis]:
                operands[at] = build.iota(operands[at].shape, axis)
        axes = reduced_axes(factors, splits)
        if node.op.updates_base and meshes.position(self.mesh, self.rank, axes):
            operands[0] = build.zeros(operands[0].type)  # The base is added once.
        results = emit(node.op.map_dims(self.dim), operands).results
        if not (axes := self.sums.get(node, ())):
            return results
        typical = layouts.volume(self.boxes(node.result)[0])
        if isinstance(node.op, ArgReduce):
            held = self.boxes(node.operands[0], wanted[0])[self.rank][node.op.axis]
            results = (self.candidate(node.op, node, operands[0], results[0], held, axes, typical),)
        if (along := self.plan.scattered.get(node)) is not None:
            split = self.plan[node.result][along]
            assert split
            cuts = itertools.pairwise(split.cuts)
            parts = [build.slice_axis(results[0], along, a, b - a) for a, b in cuts]
            return [self.link.reduce_scatter(parts, axes, factors.combine)]
        return [self.link.all_reduce(results[0], axes, factors.combine, typical)]

    def candidate(
        self,
        op: ArgReduce,
        node: Node,
        block: Value,
        found: Value,
        held: Portion,
        axes: Axes,
        typical: Dim,
    ) -> Value:
        """The place of this rank's extreme if no rank has a better one, or else the axis's size."""
        own, size = build.reduce(op.combine, block, [op.axis]), node.operands[0].shape[op.axis]
        best = self.link.all_reduce(own, axes, op.combine, typical)
        is_best, is_nan = build.apply("equal", own, best), build.apply("not_equal", own, own)
        place = build.add(found, held.start if held.size else size)
        return build.select(build.apply("bitwise_or", is_best, is_nan), place, size)

    def by_position(self, node: Node) -> Value:
        first = node.operands[0]
        match node.op:
            case View() as op if node.result.ndim:
                self.views[node.result] = op.window, first
                return node.result
            case View() as op:
                return self.through(op.window, first, self.boxes(node.result))
            case Update() as op:
                return self.updated(node, op)
            case Reshape():
                return self.reshaped(first, node.result)
            case Concatenate(axis):
                return self.joined(node, axis)
        return self.laid_out(first, self.plan[node.result])

    def updated(self, node: Node, op: Update) -> Value:
        layout, (base, update) = self.plan[node.result], node.operands
        parts = [windows.written(op.window, layout, held) for held in self.boxes(node.result)]
        nothing = (Portion(0, 0),) * update.ndim
        new = self.fetch(update, tuple(nothing if part is None else part for part in parts))
        block = self.laid_out(base, layout)
        if (part := parts[self.rank]) is None:
            return block
        window = moving.converted(windows.local(op.window, part, self.box(node.result)), self.dim)
        return build.update(block, window, new, op.combine)

    def joined(self, node: Node, axis: int) -> Value:
        boxes, own = self.boxes(node.result), self.box(node.result)
        sizes = [operand.shape[axis] for operand in node.operands]
        is_static = all(isinstance(size, int) for size in sizes)
        parts, start = [], 0
        for operand, size in zip(node.operands, sizes, strict=True):
            spans = [Portion(0, size)] * len(boxes)
            if is_static and isinstance(size, int):
                shifted = [Portion(box[axis].start - start, box[axis].size) for box in boxes]
                spans, start = [layouts.between(0, size, span) for span in shifted], start + size
            wanted = map(replaced, boxes, itertools.repeat(axis), spans)
            parts.append(self.fetch(operand, tuple(wanted)))
        block = build.concatenate([part for part in parts if part.shape[axis] != 0] or parts, axis)
        held = own if is_static else replaced(own, axis, Portion(0, sum(sizes)))
        return moving.part(block, held, own, self.dim)

    def reshaped(self, operand: Value, result: Value) -> Value:
        """Each rank takes the rows that hold its part of a run, and drops what is over."""
        old, new, layout = operand.shape, result.shape, self.plan[result]
        runs = windows.runs(old, new)
        cut = {
            at: rows
            for at, run in enumerate(runs)
            if (rows := windows.rows_of(run, old, new)) and layout[run.new[0]]
        }

        def needed(box: Box) -> Box:
            found = [Portion(0, size) for size in old]
            for at, (before, after) in cut.items():
                start, size = box[runs[at].new[0]]
                assert isinstance(size, int)
                first, stop = start * after // before, -(-(start + size) * after // before)
                found[runs[at].old[0]] = Portion(first, stop - first if size else 0)
            return tuple(found)

        own = self.box(result)
        held, shape = needed(own), tuple(map(self.dim, layouts.sizes(own)))
        block = self.fetch(operand, tuple(map(needed, self.boxes(result))))
        if cut and 0 not in shape and block.type.size != dims.product(shape):
            index: list[Dim] = list(map(dims.axis, range(len(runs))))
            for at, (before, after) in cut.items():
                index[at] += (
                    own[runs[at].new[0]].start * after - held[runs[at].old[0]].start * before
                )
            flat = build.reshape(block, tuple(windows.extent(block.shape, run.old) for run in runs))
            block = build.view(
                flat, Window.of([windows.extent(shape, run.new) for run in runs], index)
            )
        return reshaped(block, shape)
