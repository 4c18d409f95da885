"""Runs a linear region backwards, from the cotangents of its results to those of its inputs.

The cotangent of a 16-bit float is a float32 until it leaves, since a sum of ones would stop growing
at 2,048 in float16 and at 256 in bfloat16.

Each node adds to the cotangents of its operands, by its rule in the `TRANSPOSE` table:

    a = c * dx                      ga = gy;  gdx = gy
    dy = a + dx                     gdx += c * ga
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence

from numfuse.ir.dims import Dim
from numfuse.ir.graph import Node, Region, Value, building, emit, located
from numfuse.ir.rewrite import Cloner, by_op
from numfuse.ir.types import INDEX_SCALAR, ArrayType, arithmetic_dtype
from numfuse.ops import build
from numfuse.ops.control import If, Loop, index_parameter
from numfuse.ops.cotangents import Cotangent
from numfuse.ops.tables import TRANSPOSE, NotLinearError
from numfuse.ops.tools import widened
from numfuse.transforms.dependence import needed_nodes, with_sizes
from numfuse.transforms.linear import (
    CustomTranspose,
    LinearIf,
    LinearLoop,
    LinearOperation,
    input_node,
    not_linear,
)


def transpose(region: Region, cotangents: Sequence[Value | None]) -> list[Value | None]:
    """Emit the cotangent of each input. None is a zero, and the list is empty if all are."""
    transposer = _Transposer(region)
    transposer.sweep(region, cotangents)
    inputs = input_node(region)
    sums = [(transposer.take_nonzero(value), value) for value in (inputs.results if inputs else ())]
    return [total and build.cast(total, value.dtype) for total, value in sums]


class _Transposer(Cloner):
    """Copies each node that is not linear when it is first needed."""

    def __init__(self, region: Region) -> None:
        super().__init__()
        self.sums: dict[Value, Cotangent] = {}
        self.inner: Region | None = None
        self.linear: set[Value] = set()
        self.waiting: dict[Node, int] = {}
        for position, node in enumerate(region.walk()):
            if isinstance(node.op, LinearOperation) or not self.linear.isdisjoint(node.operands):
                self.linear.update(node.results)
            else:
                self.waiting[node] = position

    def provide(self, values: Iterable[Value]) -> None:
        found: dict[Node, int] = {}
        pending = with_sizes(values)
        while pending:
            node = pending.pop().producer
            if node and node in self.waiting:
                found[node] = self.waiting.pop(node)
                pending += node.uses
        self.run(sorted(found, key=found.__getitem__))

    def sum(self, value: Value) -> Cotangent:
        if value not in self.sums:
            self.provide([value])
            self.sums[value] = fresh = Cotangent(
                self.type(value.type).with_dtype(arithmetic_dtype(value.dtype))
            )
            # Reads through a reshape then add to its operand's running sum, not to new zeros.
            source = build.unreshaped(value)
            if source is not value and value.region is self.inner:
                whole = self.sums.get(source)
                if whole and whole.is_dense:
                    fresh.add(build.reshape(whole.take(), fresh.type.shape))
        return self.sums[value]

    def is_zero(self, value: Value) -> bool:
        return value not in self.sums or self.sums[value].is_zero

    def take_nonzero(self, value: Value) -> Value | None:
        return None if self.is_zero(value) else self.sums[value].take()

    def add(self, values: Sequence[Value], terms: Sequence[Value | None]) -> None:
        for value, term in zip(values, terms, strict=True):
            if term and value in self.linear:
                self.sum(value).add(widened(term))

    def sweep(self, region: Region, cotangents: Sequence[Value | None]) -> None:
        self.add(region.results, cotangents)
        inputs = input_node(region)
        node: Node
        with located(lambda: node.location):
            for node in reversed(region.nodes):
                if node is inputs or all(map(self.is_zero, node.results)):
                    continue
                self.provide(node.uses)
                self.operation(node)

    @by_op
    def operation(self, node: Node) -> None:
        cotangents = [self.sum(value).take() for value in node.results]
        operands = [
            self.sum(value) if value in self.linear else widened(self.value(value))
            for value in node.operands
        ]
        if not (rule := TRANSPOSE.find(node.op)):
            raise not_linear(node)
        try:
            rule(node.op.map_dims(self.dim), operands, *cotangents)
        except NotLinearError:
            raise not_linear(node) from None

    @operation.register(CustomTranspose)
    def custom(self, node: Node, op: CustomTranspose) -> None:
        narrow = [build.cast(self.sum(value).take(), value.dtype) for value in node.results]
        self.add(node.operands, self.inline(node.regions[0], narrow))

    def reached(self, region: Region, wanted: Sequence[bool]) -> list[Value]:
        """The linear values, inside the region or not, that the wanted results depend on."""
        results = [value for value, on in zip(region.results, wanted, strict=True) if on]
        used = [value for node in needed_nodes(region.nodes, results) for value in node.uses]
        return [value for value in dict.fromkeys([*results, *used]) if value in self.linear]

    @contextlib.contextmanager
    def reversing(self, old: Region) -> Iterator[Region]:
        """Build the backward version of a nested region, which has sums of its own."""
        outside = self.sums, self.inner
        self.sums, self.inner = {}, old
        with building(Region()) as region:
            yield region
        self.sums, self.inner = outside

    @operation.register(LinearIf)
    def branch(self, node: Node, op: LinearIf) -> None:
        cotangents = [self.take_nonzero(value) for value in node.results]
        wanted = [cotangent is not None for cotangent in cotangents]
        reached = [
            value
            for side in node.regions
            for value in self.reached(side, wanted)
            if value.region is not side
        ]
        threaded = {value: self.sum(value) for value in reached}
        before = [total.take() if total.is_dense else None for total in threaded.values()]
        regions = []
        for side in node.regions:
            with self.reversing(side) as region:
                self.add(list(threaded), before)
                self.sweep(side, cotangents)
                region.results = [self.sum(value).take() for value in threaded]
            regions.append(region)
        types = tuple(total.type for total in threaded.values())
        self.add(list(threaded), emit(If(types), self.values(node.operands), regions).results)

    def live_carries(self, node: Node, inputs: Sequence[Value]) -> list[bool]:
        """Which of a loop's carried values have a cotangent on some trip."""
        wanted = [not self.is_zero(value) for value in node.results]
        while inputs:
            reached = set(self.reached(node.regions[0], wanted))
            grown = [on or value in reached for on, value in zip(wanted, inputs, strict=True)]
            if grown == wanted:
                break
            wanted = grown
        return wanted

    @operation.register(LinearLoop)
    def loop(self, node: Node, op: LinearLoop) -> None:
        (old,) = node.regions
        source = input_node(old)
        inputs = source.results if source else ()
        wanted = self.live_carries(node, inputs)
        threaded = [value for value in self.reached(old, wanted) if value.region is not old]
        live = [at for at, on in enumerate(wanted) if on]
        # Each value as it is after the last trip, and as it is before any one.
        ends = [*(node.results[at] for at in live), *threaded]
        starts = [*(inputs[at] if inputs else node.results[at] for at in live), *threaded]
        axes = [
            list(zip(end.shape, start.shape, strict=True))
            for end, start in zip(ends, starts, strict=True)
        ]
        changing = list(dict.fromkeys(pair for own in axes for pair in own if pair[0] != pair[1]))
        initial = [self.sum(value).take() for value in ends]
        trips = self.value(node.operands[0])
        with self.reversing(old) as body:
            step = index_parameter(body, trips.dim)
            sizes: dict[tuple[Dim, Dim], Dim] = {
                pair: body.parameter(INDEX_SCALAR).dim for pair in changing
            }
            carried = []
            for value, own in zip(ends, axes, strict=True):
                shape = tuple(sizes.get(pair, self.dim(pair[0])) for pair in own)
                carried.append(body.parameter(ArrayType(shape, arithmetic_dtype(value.dtype))))
            self.bind(old.parameters, [build.dim_value(trips.dim - 1 - step.dim)])
            self.add(threaded, carried[len(live) :])
            incoming = dict(zip(live, carried, strict=False))
            self.sweep(old, [incoming.get(at) for at in range(len(wanted))])
            following = [self.sum(value).take() for value in starts]
            following[:0] = [build.dim_value(self.dim(start)) for _, start in changing]
            body.results = [build.constant(True), *following]
        initial[:0] = [build.dim_value(self.dim(end)) for end, _ in changing]
        results = emit(Loop(), [trips, build.constant(True), *initial], [body]).results
        self.add([*(node.operands[1 + at] for at in live), *threaded], results[len(changing) :])
