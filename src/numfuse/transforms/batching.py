"""Batching: a region for one element becomes a region for many, with the batch axis first.

Whatever has no safe vectorised form runs in a loop over the batch, exactly as it was written.

With `x` batched and `w` shared by all the elements:

    y = x * w       (3,)            y = x * broadcast(w)    (n, 3)
    s = sum(y, 0)   ()              s = sum(y, 1)           (n,)

An operation's rule is in the `BATCH` table. A branch whose condition differs between the elements
runs both sides and selects, if neither side may fail.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any

from numfuse.errors import CaptureError
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Node, Region, Value, building, current_region, emit, located, values_in
from numfuse.ir.rewrite import Cloner, by_op, declared_types
from numfuse.ir.types import OBJECT, ArrayType
from numfuse.ops import build
from numfuse.ops.control import If
from numfuse.ops.control.calls import CustomCall
from numfuse.ops.indexing import Gather, Scatter
from numfuse.ops.sources import DimValue
from numfuse.ops.tables import BATCH
from numfuse.ops.tools import row
from numfuse.ops.views import Update, View
from numfuse.transforms.batched_calls import batch_custom_call, spread
from numfuse.transforms.batched_windows import evaluate, indexed_part
from numfuse.transforms.stacking import Row, stack_rows

_log = logging.getLogger(__name__)


def batch(
    region: Region,
    arguments: Sequence[Value],
    batched: Sequence[bool],
    size: Dim,
    each: bool = False,
    kind: Callable[[Dim, Region | None], Batcher] | None = None,
) -> tuple[list[Value], list[bool]]:
    """Emit `region` for `size` elements. Returns its results, and which have a batch axis.

    With `each`, it does as a Python loop and `np.stack` would: host calls are made for each element
    in turn, even on shared arguments, and sizes that depend on the element must turn out equal.
    """
    batcher = (kind or Batcher)(size, region if each else None)
    batcher.mark(region.parameters, batched)
    try:
        return batcher.inline(region, arguments), batcher.flags(region.results)
    except _UnstackableError as error:
        raise CaptureError(error.message, error.where, error.hint) from None


class _UnstackableError(CaptureError):
    """A region's results make no array. An enclosing node may yet run element by element."""


class Batcher(Cloner):
    def __init__(self, size: Dim, outermost: Region | None) -> None:
        super().__init__()
        self.outermost = outermost  # Set only when standing for a Python loop.
        self.size = size
        self.batched: set[Value] = set()
        # Remembered between attempts at an outer loop, so that nesting is not exponential.
        self.carried_flags: dict[Node, list[bool]] = {}

    def flags(self, values: Sequence[Value]) -> list[bool]:
        return [value in self.batched for value in values]

    def mark(self, values: Sequence[Value], flags: Sequence[bool]) -> None:
        for value, on in zip(values, flags, strict=True):
            (self.batched.add if on else self.batched.discard)(value)

    def keep_bounds(self, old: Value, new: Value) -> None:
        bounds = [bound for bound in (old.low, old.high) if bound is not None]
        if self.batched.isdisjoint([old, *values_in(bounds)]):
            super().keep_bounds(old, new)

    def is_repeated(self, node: Node) -> bool:
        return self.outermost is not None and node.calls_host

    def is_shared(self, node: Node) -> bool:
        """Whether running a node once serves every element."""
        return self.batched.isdisjoint(node.uses) and not self.is_repeated(node)

    def wide(self, old: Value) -> Value:
        return spread(self.value(old), old in self.batched, self.size)

    def is_ragged(self, value: Value) -> bool:
        """Whether the elements' versions of this value cannot be stacked."""
        opaque = value.dtype == OBJECT and value in self.batched
        return opaque or not self.batched.isdisjoint(values_in(value.shape))

    def inline(self, region: Region, arguments: Sequence[Value]) -> list[Value]:
        self.bind(region.parameters, arguments)
        nodes = region.nodes
        last_use = {value: at for at, node in enumerate(nodes) for value in node.uses}
        last_use.update(dict.fromkeys(region.results, len(nodes)))
        for node in nodes:
            self.batched.difference_update(node.results)
        position = 0
        with located(lambda: nodes[position].location):
            while position < len(nodes):
                if self.attempt(nodes[position]):
                    position += 1
                else:
                    position = self.one_by_one(nodes, position, last_use)
        return self.values(region.results)

    def attempt(self, node: Node) -> bool:
        """Emit a node for the whole batch at once, if that can be done."""
        if self.is_shared(node):
            self.run([node])
            return True
        if self.is_repeated(node) or any(map(self.is_ragged, node.results)):
            return False
        emitted = current_region().nodes
        before = len(emitted)
        try:
            results = self.vectorised(node)
        except _UnstackableError:
            results = None
        if results is None:
            del emitted[before:]
            return False
        self.bind(node.results, results)
        return True

    def one_by_one(self, nodes: Sequence[Node], start: int, last_use: dict[Value, int]) -> int:
        """Loop over the batch, from `start` until nothing ragged is left. Returns where it ends."""
        group: list[Node] = []
        end, position = start + 1, start
        if self.is_repeated(nodes[start]):  # One element's calls all come before the next one's.
            end = max(at + 1 for at, node in enumerate(nodes) if self.is_repeated(node))
        while position < end:
            node = nodes[position]
            position += 1
            if self.is_shared(node):
                self.run([node])
                continue
            group.append(node)
            self.batched.update(node.results)
            for value in filter(self.is_ragged, node.results):
                end = max(end, last_use.get(value, 0) + 1)
                if end > len(nodes):
                    if value.region is not self.outermost or value.dtype == OBJECT:
                        raise _unstackable(value)
                    end = len(nodes)
        _log.debug("no batched form at %s: %d nodes loop", nodes[start].location, len(group))
        made = dict.fromkeys(value for node in group for value in node.results)
        outputs = [value for value in made if last_use.get(value, 0) >= end]
        used = dict.fromkeys(value for node in group for value in node.uses if value not in made)
        # Types mention what such an integer is computed from, so it has to stay an expression.
        derived = [value for value in used if value.expression is not None]
        inputs = [value for value in used if value.expression is None]
        inputs += [atom for atom in values_in(value.dim for value in derived) if atom not in used]

        def step(index: Dim) -> list[Value]:
            element = Cloner()
            for value in inputs:
                new = self.value(value)
                element.copies[value] = row(new, index) if value in self.batched else new
            element.bind(derived, [build.dim_value(element.dim(value.dim)) for value in derived])
            element.run(group)
            return element.values(outputs)

        def shared(size: Dim) -> Dim | None:
            return self.dim(size) if self.batched.isdisjoint(values_in([size])) else None

        rows = [Row(tuple(map(shared, value.shape)), value.dtype) for value in outputs]
        self.bind(outputs, stack_rows(self.size, rows, step))
        return end

    def widened(self, type: ArrayType, axis: int = 0) -> ArrayType:
        return type.with_shape((*type.shape[:axis], self.size, *type.shape[axis:]))

    def vectorised(self, node: Node) -> Sequence[Value] | None:
        op = node.op
        if op.trips(node):
            return self.loop(node)
        if op.is_transparent and self.batched.isdisjoint(node.operands):
            return self.uniform(node)
        if any(value.dtype == OBJECT for value in (*node.operands, *node.results)):
            return None
        if self.batched.isdisjoint(op.dim_values) and (rule := BATCH.find(op)):
            results = rule(op.map_dims(self.dim), *map(self.wide, node.operands))
        else:
            results = self.rewritten(node)
        if results is not None:
            self.batched.update(node.results)
        return [results] if isinstance(results, Value) else results

    @by_op
    def rewritten(self, node: Node) -> Any:
        """The results of a node that has regions, or attributes that vary over the batch."""
        return None

    @rewritten.register(CustomCall)
    def custom(self, node: Node, op: CustomCall) -> Sequence[Value]:
        operands, flags = self.values(node.operands), self.flags(node.operands)
        return batch_custom_call(batch, op, node.regions[0], operands, flags, self.size)

    @rewritten.register(DimValue)
    def dimension(self, node: Node, op: DimValue) -> Value:
        return evaluate(op.dim, (self.size,), self.value)

    @rewritten.register(View, Update)
    def indexed(self, node: Node, op: View | Update) -> Value | Sequence[Value]:
        part = indexed_part(op.window, node.operands[0].shape)
        shape = (self.size, *map(self.dim, part.shape))
        indexes = [evaluate(entry, shape, self.value) for entry in part.index]
        by_index = Scatter(op.combiner) if op.combiner else Gather()
        return BATCH.rules[type(by_index)](by_index, *map(self.wide, node.operands), *indexes)

    @rewritten.register(If)
    def both_sides(self, node: Node, op: If) -> Sequence[Value] | None:
        """Run both sides for every element, and select."""
        # A matrix product would turn the zero cotangent of the side not taken into NaN.
        multiplies = any(inner.op.sums_products for inner in node.nested)
        if _size_results(node) or op.may_fail(node) or multiplies:
            return None
        sides = []
        for region in node.regions:
            self.inline(region, [])
            sides.append(list(map(self.wide, region.results)))
        condition = self.value(node.operands[0])
        return [
            build.select(build.broadcast(condition, if_true.shape, [0]), if_true, if_false)
            for if_true, if_false in zip(*sides, strict=True)
        ]

    def uniform(self, node: Node) -> Sequence[Value] | None:
        """A node whose regions run for all of the elements, or for none."""
        regions = [self.region(region) for region in node.regions]
        each = [self.flags(region.results) for region in node.regions]
        flags = list(map(any, zip(*each, strict=True)))
        self.mark(node.results, flags)
        if any(map(self.is_ragged, node.results)):
            return None
        axes = _batch_axes(node, flags)
        for old, region in zip(node.regions, regions, strict=True):
            with building(region):
                region.results = self.packed(old.results, axes)
        types = (
            type if axis is None else self.widened(type, axis)
            for type, axis in zip(declared_types(node.results, self.dim), axes, strict=True)
        )
        new = emit(node.op.with_types(types), self.values(node.operands), regions)
        return _unpacked(self.adopt(node.results, new.results), axes)

    def packed(self, values: Sequence[Value], axes: Sequence[int | None]) -> list[Value]:
        return [
            self.value(value) if axis is None else build.move_axis(self.wide(value), 0, axis)
            for value, axis in zip(values, axes, strict=True)
        ]

    def loop(self, node: Node) -> Sequence[Value] | None:
        (old,) = node.regions
        if not self.batched.isdisjoint(node.operands[:2]):
            return None
        flags = self.carried_flags.get(node, [False] * len(node.results))
        following = self.flags(node.operands[2:])
        body = None
        while body is None or any(map(bool.__gt__, following, flags)):
            flags = self.carried_flags[node] = list(map(max, flags, following))
            self.mark(old.parameters[1:], flags)
            if any(map(self.is_ragged, old.parameters)):
                return None
            body = self.loop_body(old, _batch_axes(node, flags))
            following = self.flags(old.results[1:])
        if old.results[0] in self.batched or (
            self.writes_unevenly(old) and not _size_results(node)
        ):
            return None
        axes = _batch_axes(node, flags)
        with building(body):
            body.results = [self.value(old.results[0]), *self.packed(old.results[1:], axes)]
        self.mark(node.results, flags)
        operands = [*self.values(node.operands[:2]), *self.packed(node.operands[2:], axes)]
        return _unpacked(self.adopt(node.results, emit(node.op, operands, [body]).results), axes)

    def loop_body(self, old: Region, axes: Sequence[int | None]) -> Region:
        with building(Region()) as body:
            for value, axis in zip(old.parameters, [None, *axes], strict=True):
                if axis is None:
                    self.parameter(value, body)
                else:
                    body.parameter(self.widened(self.type(value.type), axis))
            self.inline(old, _unpacked(body.parameters, [None, *axes]))
        return body

    def writes_unevenly(self, body: Region) -> bool:
        """Whether only some elements write to an array, which would copy all of it on each trip."""
        uneven = (node for node in body.walk() if any(self.flags(node.op.controls(node))))
        return any(inner.op.updates_base for node in uneven for inner in node.nested)


def _size_results(node: Node) -> set[Value]:
    sizes = (size for value in node.results for size in values_in(value.shape))
    return {size for size in sizes if size.producer is node}


def _batch_axes(node: Node, flags: Sequence[bool]) -> list[int | None]:
    """Where each result has its batch axis. A stack's comes second, so that pushes stay cheap."""
    sizes = _size_results(node)
    stacks = [not sizes.isdisjoint(values_in(value.shape[:1])) for value in node.results]
    return [int(stack) if on else None for stack, on in zip(stacks, flags, strict=True)]


def _unpacked(values: Sequence[Value], axes: Sequence[int | None]) -> list[Value]:
    pairs = zip(values, axes, strict=True)
    return [build.move_axis(value, axis, 0) if axis else value for value, axis in pairs]


def _unstackable(value: Value) -> CaptureError:
    assert value.producer
    if value.dtype == OBJECT:
        message = "`vmap` cannot stack the Python objects that this gives for each element"
        return _UnstackableError(message, value.producer.location, hint="return arrays or numbers")
    return _UnstackableError(
        "`vmap` cannot stack results whose shape differs between the elements",
        value.producer.location,
        hint="keep a fixed shape and mask with `np.where`, or reduce the result before returning",
    )
