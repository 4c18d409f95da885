"""Partial evaluation: emits what does not depend on the tangents, and sets the rest aside.

Forward mode gives one region with both kinds of node. Reverse mode needs them apart:

    y = sin(x)                      known:   y = sin(x)
    dy = cos(x) * dx                linear:  dy = cos(x) * dx

The known values that the linear region uses, here `x`, are its *residuals*. A loop or a branch is
divided into one of each kind. `residuals` chooses what to store for it, and `tapes` stores that.
"""

from __future__ import annotations

from collections.abc import Sequence

from numfuse.ir import dims
from numfuse.ir.graph import Effect, Node, Region, Value, building, current_region, emit, located
from numfuse.ir.rewrite import Cloner, by_op, declared_types
from numfuse.ops import build
from numfuse.ops.control import If, Loop
from numfuse.ops.control.calls import RegionCall
from numfuse.ops.elementwise.markers import Barrier
from numfuse.ops.tools import fit, is_inexact, without_axes
from numfuse.ops.views import View, Window
from numfuse.transforms.dependence import dependents, needed_nodes, with_sizes
from numfuse.transforms.linear import CustomTranspose, Inputs, LinearIf, LinearLoop, not_linear
from numfuse.transforms.residuals import ResidualPlanner, Variance, reads_part
from numfuse.transforms.tapes import TapedLoop, emit_branch


def partially_evaluate(
    region: Region, known: Sequence[Value], linear: Sequence[Value | None]
) -> tuple[list[Value], Region]:
    """Emit the `known` values of a region that is linear in its parameters, and return them.

    Also returns the linear region, whose results are the `linear` values that are not None.
    """
    evaluator = _PartialEvaluator(dependents(region, region.parameters, enter_custom=True))
    remainder = evaluator.linear_region(
        region, region.parameters, known, list(filter(None, linear))
    )
    return evaluator.values(known), remainder


class _PartialEvaluator(Cloner):
    """Each value's copy is in the region being built, or in the linear region beside it."""

    def __init__(self, varying: set[Value]) -> None:
        super().__init__()
        self.varying = varying
        self.planner = ResidualPlanner()
        self.taping = True
        self.replaying = False

    def known(self, values: Sequence[Value]) -> list[Value]:
        return [value for value in values if value not in self.varying]

    def linear_region(
        self, old: Region, inputs: Sequence[Value], known: Sequence[Value], results: Sequence[Value]
    ) -> Region:
        with building(Region()) as linear:
            types = tuple(self.type(value.type) for value in inputs)
            self.bind(inputs, emit(Inputs(types), []).results)
        self.divide(old.nodes, known, linear)
        linear.results = self.values(results) if self.taping else []
        linear.nodes = needed_nodes(linear.nodes, linear.results)
        return linear

    def divide(self, nodes: Sequence[Node], known: Sequence[Value], linear: Region) -> None:
        forward = self.forward_nodes(nodes, known)
        node: Node
        with located(lambda: node.location):
            for node in nodes:
                is_mixed = node.op.runs_regions and not self.varying.isdisjoint(node.uses)
                if node in forward and not is_mixed:
                    self.run([node])
                else:
                    self.set_aside(node, linear)

    @by_op
    def set_aside(self, node: Node, linear: Region) -> None:
        """Put a node in the linear region. Of one with regions, only the linear part goes there."""
        with building(linear):
            self.bind(node.results, self.copy(node).results)

    def forward_nodes(self, nodes: Sequence[Node], results: Sequence[Value]) -> set[Node]:
        """What only the derivative needs waits for the backward pass, and is not stored.

        Partial reads cannot wait, as that would keep the whole array.
        """
        needed = set(with_sizes(results))
        forward, used = set(), set(needed)
        for node in reversed(nodes):
            if not node.op.runs_regions and not self.varying.isdisjoint(node.operands):
                if not node.results or not used.isdisjoint(self.known(node.results)):
                    raise not_linear(node)
            elif node.regions or node.effect or reads_part(node) or needed & set(node.results):
                forward.add(node)
                needed.update(node.uses)
            used.update(node.uses)
        return forward

    def visit(self, node: Node) -> Sequence[Value]:
        if self.replaying and node.op.effect and not node.results:
            return []
        if isinstance(node.op, CustomTranspose):  # Of tangents that turned out to be zeros.
            return [build.zeros(self.type(value.type)) for value in node.results]
        if current_region() not in self.planner.looped:
            return super().visit(node)
        if isinstance(node.op, View) and node.op.window.repeated_axes and reads_part(node):
            return [self.slice_then_broadcast(node.op.map_dims(self.dim).window, node.operands[0])]
        new = self.copy(node)
        self.planner.note(new)
        return new.results

    def slice_then_broadcast(self, window: Window, base: Value) -> Value:
        """Two views in place of one, so that a tape can hold the slice without its repeats."""
        repeated = window.repeated_axes
        part = without_axes(window, repeated)
        kept = tuple(dims.axis(at) for at in range(len(window.shape)) if at not in repeated)
        first = emit(View(part.shape, part.index), [self.value(base)])
        second = emit(View(window.shape, kept), first.results)
        self.planner.note(first)
        self.planner.note(second)
        return second.result

    def emit_linear(
        self,
        linear: Region,
        kind: type[LinearIf | LinearLoop],
        node: Node,
        operands: Sequence[Value],
        regions: Sequence[Region],
    ) -> None:
        results = [value for value in node.results if value in self.varying]
        with building(linear):
            op = kind(tuple(self.type(value.type) for value in results))
            self.bind(results, emit(op, operands, regions).results)

    def partition(self, node: Node, values: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        """Of values that match the node's results, those for its known and its linear ones."""
        pairs = list(zip(node.results, values, strict=True))
        known = [value for result, value in pairs if result not in self.varying]
        return known, [value for result, value in pairs if result in self.varying]

    @set_aside.register(Loop)
    def divide_loop(self, node: Node, op: Loop, linear: Region) -> None:
        (old,) = node.regions
        initial, linear_initial = self.partition(node, node.operands[2:])
        carried, inputs = self.partition(node, old.parameters[1:])
        following, linear_following = self.partition(node, old.results[1:])
        following.insert(0, old.results[0])
        with building(Region()) as body:
            self.planner.looped.add(body)
            index, *_ = (self.parameter(value, body) for value in (old.parameters[0], *carried))
            self.planner.variances[index] = Variance.INDEXED
            linear_body = self.linear_region(old, inputs, following, linear_following)
            body.results = self.values(following)
        plan = self.planner.plan(body, linear_body)
        loop = TapedLoop(body, self.values([*node.operands[:2], *initial]), plan.stored)
        self.adopt(self.known(node.results), loop.results[: len(initial)])
        readers = {value: loop.reader(value) for value in plan.stored}
        with building(linear):
            operands = [build.dim_value(loop.trips), *self.values(linear_initial)]
        restored = plan.restore(readers, (index, loop.trips))
        self.emit_linear(linear, LinearLoop, node, operands, [restored])

    @set_aside.register(If)
    def divide_branch(self, node: Node, op: If, linear: Region) -> None:
        looped = current_region() in self.planner.looped
        regions, plans = [], []
        for old in node.regions:
            known, results = self.partition(node, old.results)
            with building(Region()) as region:
                if looped:
                    self.planner.looped.add(region)
                linear_side = self.linear_region(old, [], known, results)
                region.results = self.values(known)
            regions.append(region)
            plans.append(self.planner.plan(region, linear_side))
        condition = self.value(node.operands[0])
        types = declared_types(self.known(node.results), self.dim)
        stored = [value for plan in plans for value in plan.stored]
        outputs, readers = emit_branch(condition, regions, types, stored, looped)
        self.adopt(self.known(node.results), outputs[: len(types)])
        restored = [plan.restore(readers) for plan in plans]
        self.emit_linear(linear, LinearIf, node, [condition], restored)

    def replay(self, body: Region, linear: Region) -> None:
        """Run the known part of `body` again, in the linear region."""
        inputs = [
            value
            for value in self.known(body.free_values())
            if value.ndim and is_inexact(value) and build.known(value) is None
        ]
        before, was_replaying = self.values(inputs), self.replaying
        self.replaying = True
        with building(linear):
            self.bind(inputs, list(map(Barrier(), before)))
            self.divide(body.nodes, [], linear)
        self.bind(inputs, before)
        self.replaying = was_replaying

    @set_aside.register(RegionCall)
    def divide_call(self, node: Node, op: RegionCall, linear: Region) -> None:
        (body,) = node.regions
        known, results = self.partition(node, body.results)
        self.bind(body.parameters, self.values(node.operands))
        # A checkpoint is run again. But what a host call returned cannot be had a second time.
        replays = op.is_transparent and not any(
            inner.op.effect is Effect.ORDERED and inner.results for inner in body.walk()
        )
        was_taping = self.taping
        self.taping &= not replays
        self.divide(body.nodes, known, Region() if replays else linear)
        self.bind(self.known(node.results), self.values(known))
        self.taping = was_taping
        if replays and self.taping:
            self.replay(body, linear)
        with building(linear):
            for old, result in zip(self.partition(node, node.results)[1], results, strict=True):
                self.copies[old] = fit(self.value(result), self.type(old.type).shape)
