"""Lowers a graph to a program: its regions, its callbacks, and the arrays of the call.

`fusion.py` first decides which values are stored. Each of those gets a slot from `scope.py` and a
nest of its own, in which the others are expressions. So `np.exp(x).sum() * 2` becomes one nest that
sums `exp(m0[i0])`, and two scalar steps. Joining nests is left to the passes.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np

from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Graph, Node, Value, values_in
from numfuse.ir.shapes import static_size
from numfuse.ir.types import INDEX_SCALAR
from numfuse.loops.ir.expressions import Position, Slot, machine_dtype, negated
from numfuse.loops.ir.layouts import Layout
from numfuse.loops.ir.program import (
    Allocate,
    Assign,
    Block,
    Branch,
    Callback,
    Delivery,
    Program,
    Repeat,
    Reserve,
    RoutineCall,
    Swap,
    slots_of,
    walk_with_cold,
)
from numfuse.loops.ir.reasons import StoreReason
from numfuse.loops.lowering import packing
from numfuse.loops.lowering.arguments import Arguments, Packed
from numfuse.loops.lowering.arrays import lower_value
from numfuse.loops.lowering.elements import Elements
from numfuse.loops.lowering.fusion import Fusion
from numfuse.loops.lowering.in_place import store_changes
from numfuse.loops.lowering.scope import Scope, new_slot
from numfuse.ops import build
from numfuse.ops.control import If, Loop
from numfuse.ops.effects import UNREACHABLE, Check, HostCall, Safepoint
from numfuse.ops.routines import Routine
from numfuse.ops.sources import Constant


def translate(graph: Graph, isolated: set[int], packed: Collection[Packed] = ()) -> Program:
    scope = _GraphScope(graph, isolated, packed)
    scope.receive_arguments()
    with _packing(scope):
        _lower_nodes(scope)
        deliveries = scope.deliver_results()
    arguments = scope.arguments
    if written := [slot for slot in arguments.views if slot.writable and slot.home not in isolated]:
        unfit = {*packing.needing_dense(scope.block), *packing.reread(scope.block, written)}
        arguments.moved.update(at for at, slot in enumerate(scope.homes) if slot in unfit)
    if arguments.moved or arguments.reread:
        return translate(graph, isolated | arguments.moved, {*packed, *arguments.reread})
    return Program(scope.block, deliveries, scope.elements.objects, len(graph.parameters))


@contextlib.contextmanager
def _packing(scope: Scope) -> Iterator[None]:
    """Around the lowering of a region: make the copies that it reads, and find what it rereads."""
    arguments, slots = scope.arguments, scope.elements.slots
    read = {slot: value for slot, value in arguments.views.items() if not slot.writable}
    views = {slot: value for slot, value in read.items() if slots[value] is slot}
    for value in views.values():
        if (value, scope.region) in arguments.packed:
            scope.elements.forget()
            slots[value] = scope.copy(value, StoreReason.PACKED)  # Nobody owns it.
    yield
    found = packing.reread(scope.block, [slot for slot in views if slots[views[slot]] is slot])
    arguments.reread.update((views[slot], scope.region) for slot in found)
    slots.update((value, slot) for slot, value in views.items())


def _arrays(values: Iterable[Value]) -> tuple[Value, ...]:
    return tuple(value for value in values if value.ndim)


def _scalars(values: Iterable[Value]) -> tuple[Value, ...]:
    return tuple(value for value in values if not value.ndim)


def _symbols(value: Value) -> set[dims.Symbol]:
    return {symbol for size in value.shape for symbol in dims.symbols(size)}


def _lower_nodes(scope: Scope) -> None:
    for node in scope.advance():
        match node.op:
            case Constant(value) if value.ndim:
                array = np.require(value, requirements=["C", "A"])
                scope.bind(node.result, Slot(value.dtype, value.size, False, constant=array))
            case Constant():
                pass  # It is a literal wherever it is used.
            case Check():
                holds, details = scope.elements.scalar(node.operands[0]), node.inputs[1:]
                operands = tuple(map(scope.operand, details))
                scope.steps.append(Callback(node, operands, (), holds, scope.unwind(node)))
            case HostCall():
                _lower_host_call(scope, node)
            case Routine() as op:
                _lower_routine(scope, node, op)
            case Safepoint(is_indivisible=True):
                scope.is_indivisible |= not scope.safepoint
            case Safepoint():  # The poll comes ahead of the body, so it redoes the steps so far.
                scope.safepoint = scope.safepoint or scope.unwind(node, scope.steps)
            case If() if (side := _fallback_side(node)) is not None:
                _lower_fallback(scope, node, side)
            case If():
                _lower_branch(scope, node)
            case Loop():
                _lower_loop(scope, node)
            case _:
                lower_value(scope, node)


def _lower_region(scope: Scope, heirs: Sequence[Value]) -> list[Slot]:
    """Lower the nodes, yield the scalar results, and say which slots hold the others."""
    _lower_nodes(scope)
    scope.block.scalars = list(map(scope.elements.scalar, _scalars(scope.region.results)))
    return scope.bufferise(_arrays(scope.region.results), heirs)


def _lower_host_call(scope: Scope, node: Node) -> None:
    operands = tuple(map(scope.operand, node.inputs))
    lent = tuple(Slot(machine_dtype(value.dtype), None, False) for value in node.results)
    scope.steps.append(Callback(node, operands, lent, exit=scope.unwind(node)))
    for value, slot in zip(node.results, lent, strict=True):
        scope.bind(value, slot)
        if value.ndim:
            scope.bind(value, scope.fill(scope.fresh(value), value, StoreReason.FROM_PYTHON))


def _lower_routine(scope: Scope, node: Node, op: Routine) -> None:
    stack = node.operands[0].shape[: -op.item_axes]
    operands, results = (
        list(map(scope.in_memory, node.operands)),
        list(map(scope.fresh, node.results)),
    )
    shapes = tuple(value.shape[len(stack) :] for value in (*node.operands, *node.results))
    scope.steps.append(RoutineCall(op, dims.product(stack), (*operands, *results), shapes, node))
    for value, slot in zip(node.results, results, strict=True):
        scope.bind(value, slot)


def _fallback_side(branch: Node) -> int | None:
    """Which side is a loop's fallback, if the branch is nothing more: see `passes.hoisting`."""
    for position, side in enumerate(branch.regions):
        if side.nodes and not (branch.results or branch.regions[1 - position].nodes):
            last = side.nodes[-1]
            if last.op == UNREACHABLE and build.known(last.operands[0]) is not None:
                return position
    return None


def _lower_fallback(scope: Scope, node: Node, position: int) -> None:
    """A fallback never returns, so it may overwrite whatever it has no more use for."""
    region = node.regions[position]
    side = Scope(region, scope.fusion, scope.elements, scope.arguments)
    used = (value for value in scope.sources(node.uses) if value not in scope.arguments.snapshots)
    held = {scope.elements.slots[value]: value for value in used}
    side.owners.update((slot, value) for slot, value in held.items() if slot.writable)
    _lower_nodes(side)
    *steps, _ = side.steps
    condition = scope.elements.scalar(node.operands[0])
    holds = condition if position else negated(condition)
    scope.steps.append(Callback(region.nodes[-1], (), unless=holds, fallback=Block(steps)))


def _lower_branch(scope: Scope, node: Node) -> None:
    arrays = _arrays(node.results)
    dying = scope.dying(node)
    sides, held = [], []
    for region in node.regions:
        side = Scope(region, scope.fusion, scope.elements, scope.arguments)
        side.owners.update(dying)
        with _packing(side):
            held.append(_lower_region(side, arrays))
        sides.append(side)
    _meet_in_views(sides, held)
    sides[1].permute(held[1], held[0])
    condition, blocks = scope.elements.scalar(node.operands[0]), (sides[0].block, sides[1].block)
    scope.steps.append(Branch(condition, blocks, _scalars(node.results)))
    for value, slot in zip(arrays, held[0], strict=True):
        scope.bind(value, slot)


def _meet_in_views(sides: Sequence[Scope], held: Sequence[list[Slot]]) -> None:
    """Where one side leaves an array in a strided slot, have the other copy its own there."""
    for side, own, other in zip(sides, held, reversed(held), strict=True):
        for at, (value, slot) in enumerate(zip(_arrays(side.region.results), other, strict=True)):
            if slot.layout and slot.layout.shape == value.shape and slot not in own:
                own[at] = side.transfer(own[at], slot, value.shape)


def _lower_loop(scope: Scope, node: Node) -> None:
    (region,), (count, *initial) = node.regions, node.operands
    index, *carried = region.parameters
    slots = scope.bufferise(_arrays(initial), _arrays(carried), scope.sources(region.free_values()))
    body = Scope(region, scope.fusion, scope.elements, scope.arguments)
    for value, slot in zip(_arrays(carried), slots, strict=True):
        body.bind(value, slot)
    body.set_destinations(zip(_arrays(region.results), slots, strict=True))
    body.permute(_lower_region(body, _arrays(carried)), slots)
    start, results = tuple(map(scope.elements.scalar, _scalars(initial))), _scalars(node.results)
    state = start, _scalars(carried)
    ending = body.safepoint, body.is_indivisible
    loop = Repeat(count.dim, index, *state, body.block, results, tuple(slots), node, *ending)
    scope.steps.append(loop)
    for value, slot in zip(_arrays(node.results), slots, strict=True):
        scope.bind(value, slot)


class _GraphScope(Scope):
    """The outermost region, whose arguments and results are the arrays of the call."""

    def __init__(self, graph: Graph, isolated: set[int], packed: Collection[Packed]) -> None:
        fusion = Fusion(graph)
        super().__init__(graph, fusion, Elements(), Arguments(graph, fusion, isolated, packed))
        self.graph = graph
        self.homes: list[Slot] = []  # Of the arguments.
        self.writes = graph.writes
        self.unsized = {
            self._stored_as(value): position
            for position, value in enumerate(graph.results)
            if position not in graph.writes and static_size(value.shape) is None
        }
        self.allocated: set[int] = set()

    def _stored_as(self, result: Value) -> Value:
        """The value that a result only reshapes, if its shape is known by then. Else itself."""
        source = self.fusion.stored_front(result)
        is_alike = source.type.size == result.type.size and _symbols(result) <= _symbols(source)
        return source if is_alike and not self.fusion.is_inlined(source) else result

    def fresh(self, value: Value) -> Slot:
        """A result of run-time size is computed straight into an array that the caller makes."""
        if value in self.unsized:
            position = self.unsized[value]
            return self._allocate(self.region.results[position], position)
        return super().fresh(value)

    def _allocate(self, value: Value, position: int) -> Slot:
        slot = Slot(value.dtype, None)
        self.allocated.add(position)
        self.steps.append(Allocate(slot, value.shape, position))
        return slot

    def _allocate_instead(self, value: Value, position: int) -> bool:
        """Have the caller make the memory that a result was computed in, if that has one size."""
        slot = self.takeable(value, Slot(value.dtype, None))
        if not slot or slot.home is not None:
            return False
        steps = walk_with_cold(self.block)
        moves = [
            s for s in steps if isinstance(s, Reserve | Allocate | Swap) and slot in slots_of(s)
        ]
        match moves:
            case [Reserve(_, shape, 0) as room] if dims.product(shape) == value.type.size:
                places = [at for at, step in enumerate(self.steps) if step is room]
                if places and _symbols(value) <= set(values_in(shape)):
                    self.steps[places[0]] = Allocate(slot, value.shape, position)
                    return True
        return False

    def receive_arguments(self) -> None:
        homes, isolated = self.homes, self.arguments.isolated
        for position, value in enumerate(self.region.parameters):
            slot = new_slot(value.type)
            slot.home, slot.writable = position, position in self.writes.values()
            homes.append(slot)
            self.bind(value, slot)
        for position in self.graph.strides:
            value, slot = self.region.parameters[position], homes[position]
            strides = (self._in_elements(n, value) for n in self.graph.strides_of(position))
            slot.layout = Layout(value.shape, tuple(strides))
            self.arguments.views[slot] = value
        for value in self.arguments.snapshots:
            self.elements.slots[value] = self.copy(value, StoreReason.SNAPSHOT)  # Nobody owns it.
        written = [(self.region.results[at], home) for at, home in self.writes.items()]
        self.set_destinations(
            (value, homes[at]) for value, at in written if value.ndim and at not in isolated
        )

    def _in_elements(self, stride: Dim, array: Value) -> Dim:
        count = dims.floordiv(stride, array.dtype.itemsize)
        if isinstance(count, int):
            return count
        named = Value(INDEX_SCALAR, self.region)
        named.low = 0 if dims.nonnegative(stride) else None
        self.steps.append(Assign(named, Position(count)))
        return named.dim

    def deliver_results(self) -> list[Delivery]:
        parameters = len(self.region.parameters)
        values, heirs, homes = [], [], []
        for position, value in enumerate(self.region.results):
            home = self.writes.get(position, parameters + position)
            if position in self.writes and (home in self.arguments.isolated or not value.ndim):
                store_changes(self, self.homes[home], self.region.parameters[home], value)
            elif not value.ndim:
                self.fill(Slot(machine_dtype(value.dtype), 1, home=home), value, StoreReason.RESULT)
            elif position in self.writes or static_size(value.shape) is not None:
                values.append(value)
                heirs.append(self.region.parameters[home] if home < parameters else None)
                homes.append(home)
            elif position not in self.allocated and not self._allocate_instead(value, position):
                self.fill(self._allocate(value, position), value, StoreReason.OWN_MEMORY)
        slots = self.bufferise(values, heirs)
        views = {slot.home: slot for slot in self.arguments.views}
        for at, value in enumerate(values):  # All that a view holds leaves it before any enters.
            if slots[at].layout and slots[at].home != homes[at]:
                spare = self.reserve(new_slot(value.type), value.shape)
                slots[at] = self.transfer(slots[at], spare, value.shape)
        for at, value in enumerate(values):
            if (view := views.get(homes[at])) and slots[at] is not view:
                slots[at] = self.transfer(slots[at], view, value.shape)
        for slot, home in zip(slots, homes, strict=True):
            if slot.home is None and home >= parameters:
                slot.home = home
        return list(map(Delivery, slots, (value.shape for value in values), homes))
