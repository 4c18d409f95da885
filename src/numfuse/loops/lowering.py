"""Lowers a graph to a program, giving each stored value a slot.

A region owns the slots of its own values. An `If` also hands its sides the values that die there.
An owned value that is read for the last time gives up its slot, which is what makes updates work
in place and lets regions pass arrays by pointer.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape
from numfuse.ir.graph import Graph, Node, Region, Value
from numfuse.ir.types import BOOL, INDEX, INDEX_SCALAR, ArrayType
from numfuse.loops import stages
from numfuse.loops.elements import Elements
from numfuse.loops.expressions import (
    Apply,
    Expression,
    Literal,
    Load,
    Place,
    Position,
    Rewriter,
    Scalar,
    Slot,
    combined,
    machine_dtype,
    stride,
)
from numfuse.loops.grouping import group
from numfuse.loops.program import (
    Allocate,
    Assign,
    Block,
    Branch,
    Callback,
    Delivery,
    Kernel,
    Nest,
    Product,
    Program,
    Repeat,
    Reserve,
    Sorting,
    Store,
    Swap,
)
from numfuse.ops.build import slice_window
from numfuse.ops.control import If, Loop
from numfuse.ops.effects import Check, HostCall
from numfuse.ops.elementwise import Cast, Elementwise
from numfuse.ops.indexing import Nonzero, Scatter
from numfuse.ops.reductions import Accumulate, ArgSort, MatMul, Sort
from numfuse.ops.sources import Constant, Undefined
from numfuse.ops.views import Concatenate, Update
from numfuse.passes.fusion import Fusion, is_library_product, prefix_source, static_size


def lower(graph: Graph) -> Program:
    elements = Elements()
    top = _Top(graph, Fusion(graph), elements)
    deliveries = top.lower_graph()
    program = Program(top.block, deliveries, elements.objects)
    group(program)
    return program


def _new_slot(type: ArrayType) -> Slot:
    return Slot(machine_dtype(type.dtype), static_size(type.shape))


def _fits(slot: Slot, model: Slot) -> bool:
    return slot.dtype == model.dtype and slot.size == model.size


class _Scope:
    """Lowers the nodes of one region."""

    def __init__(self, region: Region, fusion: Fusion, elements: Elements) -> None:
        self.region = region
        self.fusion = fusion
        self.elements = elements
        self.block = Block()
        self.steps = self.block.steps
        self.position = -1
        self.owners: dict[Slot, Value] = {}  # The latest value in each slot that is ours to write.
        self.wishes: dict[Value, Slot] = {}  # Where a value has to be in the end.
        self.last_read: dict[Value, int] = {}
        for position, node in enumerate(region.nodes):
            if self._is_stage(node):
                self.last_read.update(dict.fromkeys(self.sources(node.uses), position))
        self.last_read.update(dict.fromkeys(self.sources(region.results), len(region.nodes)))

    def _is_stage(self, node: Node) -> bool:
        is_inlined = any(map(self.fusion.is_inlined, node.results))
        return not is_inlined and not self.fusion.is_dead(node)

    def sources(self, values: Iterable[Value]) -> list[Value]:
        return [source for value in values for source in self.fusion.sources(value)]

    def bind(self, value: Value, slot: Slot) -> None:
        self.elements.slots[value] = slot
        if slot.writable:
            self.owners[slot] = value

    def is_released(self, slot: Slot) -> bool:
        """Whether the slot is ours, and nothing after the current node reads what it holds."""
        return slot in self.owners and self.last_read.get(self.owners[slot], -1) <= self.position

    def takeable(self, value: Value, model: Slot) -> Slot | None:
        """A slot like `model` that starts with this value, and that may be overwritten."""
        while self.fusion.is_inlined(value) and prefix_source(value) is not value:
            assert value.producer
            value = value.producer.operands[0]
        slot = self.elements.slots.get(value)
        if slot and self.owners.get(slot) is value and _fits(slot, model):
            return slot if self.is_released(slot) else None
        return None

    def fresh(self, value: Value, model: Slot | None = None) -> Slot:
        """A new slot with room for this value."""
        slot = Slot(model.dtype, model.size) if model else _new_slot(value.type)
        self.reserve(slot, value.shape)
        return slot

    def reserve(self, slot: Slot, shape: Shape, kept: Dim = 0) -> None:
        if slot.size is None:
            self.steps.append(Reserve(slot, shape, kept))

    def run(self, *nests: Nest) -> None:
        for nest in nests:
            if all(size != 0 for axis, size in enumerate(nest.sizes) if axis not in nest.reduced):
                self.steps.append(Kernel((nest,)))

    def fill(self, slot: Slot, value: Value) -> Slot:
        if not (value.producer and isinstance(value.producer.op, Undefined)):
            self.run(stages.copy(self.elements, value, slot))
        return slot

    def in_memory(self, value: Value) -> Slot:
        return self.elements.slots.get(value) or self.fill(self.fresh(value), value)

    def claim(
        self, values: Sequence[Value], models: Sequence[Slot], spared: Sequence[Value] = ()
    ) -> list[Slot]:
        """A slot of its own for each value: taken over, unless it is `spared`, or else a copy."""
        unavailable = {self.elements.slots[value] for value in spared}
        claimed = []
        for value, model in zip(values, models, strict=True):
            slot = self.takeable(value, model)
            if slot is None or slot in unavailable:
                slot = self.fill(self.fresh(value, model), value)
            unavailable.add(slot)
            claimed.append(slot)
        return claimed

    def lower_nodes(self) -> None:
        for position, node in enumerate(self.region.nodes):
            self.position = position
            if self._is_stage(node):
                self.elements.forget()
                self._lower(node)
        self.position = len(self.region.nodes)
        self.elements.forget()

    def finish(self, models: Sequence[Slot]) -> list[Slot]:
        """Yield the region's results, and say which slots hold the arrays among them."""
        self.block.scalars = [
            self.elements.scalar(value) for value in _scalars(self.region.results)
        ]
        return self.claim(_arrays(self.region.results), models)

    def permute(self, held: Sequence[Slot], wanted: Sequence[Slot]) -> None:
        """Swap pointers until what each slot of `held` has is in its slot of `wanted`."""
        held = list(held)
        for position, destination in enumerate(wanted):
            source = held[position]
            if source is not destination:
                self.steps.append(Swap(destination, source))
                if destination in held[position + 1 :]:
                    held[held.index(destination, position + 1)] = source

    def _lower(self, node: Node) -> None:
        match node.op:
            case Constant(value):
                if value.ndim:
                    array = np.require(value, requirements="CA")
                    self.bind(node.result, Slot(value.dtype, value.size, False, constant=array))
            case Check() | HostCall():
                self._callback(node)
            case If():
                self._branch(node)
            case Loop():
                self._loop(node)
            case Update() | Scatter():
                self._modify(node)
            case Concatenate(axis):
                self._concatenate(node, axis)
            case MatMul() if is_library_product(node):
                self._product(node)
            case Accumulate():
                slot = self.fresh(node.result)
                self.run(*stages.accumulation(self.elements, node, slot))
                self.bind(node.result, slot)
            case Sort() | ArgSort():
                source, slot = self.in_memory(node.operands[0]), self.fresh(node.result)
                gives_order = isinstance(node.op, ArgSort)
                self.steps.append(Sorting(node.result.shape, source, slot, gives_order))
                self.bind(node.result, slot)
            case Nonzero():
                self._nonzero(node)
            case _ if not node.result.ndim and not stages.is_reduction(node):
                self.steps.append(Assign(node.result, self.elements.compute(node, ())))
            case _:
                self._evaluate(node)

    def receive(self, value: Value, slot: Slot) -> None:
        """Let a slot hold a value, which goes on to a register if it has no axes."""
        if value.ndim:
            self.bind(value, slot)
        else:
            self.steps.append(Assign(value, Load(Place(slot, (), ()))))

    def _evaluate(self, node: Node) -> None:
        value = node.result
        model = _new_slot(value.type)
        last = self.steps[-1] if self.steps else None
        if isinstance(last, Product) and not last.epilogue and self._fuse_epilogue(node, last):
            return
        slot = self.wishes.get(value)
        if slot and _fits(slot, model) and self.is_released(slot):
            nest = stages.evaluation(self.elements, node, slot)
            is_read = any(place.slot is slot for place in nest.loads)
            is_same_size = self.owners[slot].type.size == value.type.size
            if not is_read or (is_same_size and stages.is_safe_in_place(nest)):
                if not is_read:
                    self.reserve(slot, value.shape)
                self.run(nest)
                self.bind(value, slot)
                return
        slot = self.fresh(value)
        self.run(stages.evaluation(self.elements, node, slot))
        self.receive(value, slot)

    def _fuse_epilogue(self, node: Node, product: Product) -> bool:
        value, slot = node.result, product.result
        if stages.is_reduction(node) or value.dtype != slot.dtype or not self.is_released(slot):
            return False
        sizes = [size for size in product.shape if size != 1]
        nest = stages.evaluation(self.elements, node, slot)
        is_read = any(place.slot is slot for place in nest.loads)
        if list(nest.sizes) != sizes or not is_read or not stages.is_safe_in_place(nest):
            return False
        axes = [dims.axis(axis) for axis, size in enumerate(product.shape) if size != 1]
        epilogue = nest.rewritten(Rewriter(axes), product.shape)
        self.steps[-1] = dataclasses.replace(product, epilogue=epilogue)
        self.bind(value, slot)
        return True

    def _product(self, node: Node) -> None:
        left, right = map(self._strided, node.operands)
        slot = self.fresh(node.result)
        self.steps.append(Product(node.result.shape, node.operands[0].shape[-1], left, right, slot))
        self.bind(node.result, slot)

    def _strided(self, value: Value) -> Place:
        index = tuple(0 if size == 1 else dims.axis(at) for at, size in enumerate(value.shape))
        element = self.elements.at(value, index)
        if isinstance(element, Load):
            steps = (stride(element.place.offset, axis) for axis in range(value.ndim))
            if not element.operands and None not in steps:
                return element.place
        return Place(self.in_memory(value), value.shape, index)

    def _modify(self, node: Node) -> None:
        base, update = node.operands[:2]
        op, model = node.op, _new_slot(base.type)
        if not base.ndim:
            slot = self.fill(model, base)
        elif taken := self.takeable(base, model):
            nest = stages.modification(self.elements, node, taken, update)
            if stages.is_safe_in_place(nest):
                self.run(nest)
                self.bind(node.result, taken)
                return
        rim = None
        if isinstance(op, Update) and op.combine == "set" and base.ndim:
            rim = stages.rim(op.window, base.shape)
        if rim is not None:
            slot = self.fresh(node.result)
            if not (base.producer and isinstance(base.producer.op, Undefined)):
                self.run(*(stages.copy(self.elements, base, slot, part) for part in rim))
        elif base.ndim and taken:
            self._modify_from_copies(node, taken)
            return
        elif base.ndim:
            slot = self.fill(self.fresh(node.result), base)
        self.run(stages.modification(self.elements, node, slot, update))
        self.receive(node.result, slot)

    def _modify_from_copies(self, node: Node, slot: Slot) -> None:
        """Set aside the operands that overlap the base, as NumPy does."""
        copies = {}
        for operand in node.operands[1:]:
            if self.owners[slot] in self.fusion.sources(operand) and operand not in copies:
                copies[operand] = self.fill(self.fresh(operand), operand)
        aside = self.elements.redirected(copies)
        self.run(stages.modification(aside, node, slot, node.operands[1]))
        self.bind(node.result, slot)

    def _concatenate(self, node: Node, axis: int) -> None:
        result, parts = node.result, list(node.operands)
        start: Dim = 0
        slot = self.takeable(parts[0], Slot(result.dtype, None)) if axis == 0 else None
        if slot and static_size(result.shape) is None:
            elements, kept = self.elements, parts[0].type.size
            overlapping = [part for part in parts[1:] if self.owners[slot] in self.sources([part])]
            if overlapping:
                copies = {part: self.fill(self.fresh(part), part) for part in overlapping}
                elements = elements.redirected(copies)
            self.reserve(slot, result.shape, kept)
            start = parts.pop(0).shape[0]
        else:
            elements, slot = self.elements, self.fresh(result)
        for part in parts:
            window = slice_window(result.shape, axis, start, part.shape[axis])
            if not (part.producer and isinstance(part.producer.op, Undefined)):
                self.run(stages.placement(elements, part, slot, result.shape, window))
            start = start + part.shape[axis]
        self.bind(result, slot)

    def _nonzero(self, node: Node) -> None:
        """Writes each position, and keeps it by moving on only if the mask is true there."""
        (mask,), (count,) = node.operands, node.result.shape
        slot = self.fresh(node.result)
        index, found, following = (Value(INDEX_SCALAR, self.region) for _ in range(3))

        def has_room(used: Dim) -> Expression:
            return Apply(Elementwise("less"), [Position(used), Position(count)], BOOL)

        keeps = Apply(Cast(INDEX), [self.elements.at(mask, [index.dim])], INDEX)
        write = Store(Place(slot, (count,), (found.dim,)), Scalar(index))
        advance = Assign(following, combined("add", Scalar(found), keeps))
        body = Block([Kernel((Nest((), (write,)),)), advance])
        body.scalars = [has_room(following.dim), Scalar(following)]
        initial = (has_room(0), Literal(0, INDEX))
        total = Value(INDEX_SCALAR, self.region)
        self.steps.append(Repeat(mask.shape[0], index, initial, (found,), body, (total,), (slot,)))
        self.bind(node.result, slot)

    def _callback(self, node: Node) -> None:
        operands = [
            self.in_memory(value) if value.ndim else self.elements.scalar(value)
            for value in node.operands
        ]
        if isinstance(node.op, Check):
            holds = self.elements.scalar(node.operands[0])
            self.steps.append(Callback(node, tuple(operands[1:]), unless=holds))
            return
        lent = tuple(Slot(machine_dtype(value.dtype), None, False) for value in node.results)
        self.steps.append(Callback(node, tuple(operands), lent))
        for value, slot in zip(node.results, lent, strict=True):
            self.receive(value, slot)
            if value.ndim:
                self.bind(value, self.fill(self.fresh(value), value))

    def _branch(self, node: Node) -> None:
        arrays = _arrays(node.results)
        models = [_new_slot(value.type) for value in arrays]
        dying = {
            slot: value
            for value in self.sources(node.uses)
            if self.is_released(slot := self.elements.slots[value])
        }
        sides, held = [], []
        for region in node.regions:
            side = _Scope(region, self.fusion, self.elements)
            side.owners.update(dying)
            side.lower_nodes()
            held.append(side.finish(models))
            side.permute(held[-1], held[0])
            sides.append(side.block)
        condition = self.elements.scalar(node.operands[0])
        self.steps.append(Branch(condition, (sides[0], sides[1]), _scalars(node.results)))
        for value, slot in zip(arrays, held[0], strict=True):
            self.bind(value, slot)

    def _loop(self, node: Node) -> None:
        (region,), (count, *initial) = node.regions, node.operands
        index, *carried = region.parameters
        models = [_new_slot(value.type) for value in _arrays(carried)]
        slots = self.claim(_arrays(initial), models, self.sources(region.free_values()))
        body = _Scope(region, self.fusion, self.elements)
        for value, slot in zip(_arrays(carried), slots, strict=True):
            body.bind(value, slot)
        body.wish(zip(_arrays(region.results), slots, strict=True))
        body.lower_nodes()
        body.permute(body.finish(models), slots)
        start = tuple(map(self.elements.scalar, _scalars(initial)))
        results = _scalars(node.results)
        self.steps.append(
            Repeat(count.dim, index, start, _scalars(carried), body.block, results, tuple(slots))
        )
        for value, slot in zip(_arrays(node.results), slots, strict=True):
            self.bind(value, slot)

    def wish(self, destinations: Iterable[tuple[Value, Slot]]) -> None:
        for value, slot in destinations:
            self.wishes.setdefault(value, slot)


class _Top(_Scope):
    """Lowers a graph, whose arguments and results are the arrays of the call."""

    def __init__(self, graph: Graph, fusion: Fusion, elements: Elements) -> None:
        super().__init__(graph, fusion, elements)
        self.writes: Mapping[int, int] = graph.writes
        self.unsized = {
            value: position
            for position, value in enumerate(graph.results)
            if position not in graph.writes and static_size(value.shape) is None
        }
        self.allocated: dict[int, Slot] = {}

    def fresh(self, value: Value, model: Slot | None = None) -> Slot:
        """Compute a result of run-time size straight into the caller's array."""
        if value not in self.unsized or value in self.elements.slots or model:
            return super().fresh(value, model)
        if self.fusion.is_inlined(value):
            return super().fresh(value)
        return self._allocate(value, self.unsized[value])

    def _allocate(self, value: Value, position: int) -> Slot:
        slot = self.allocated[position] = Slot(value.dtype, None)
        self.steps.append(Allocate(slot, value.shape, position))
        return slot

    def lower_graph(self) -> list[Delivery]:
        graph, homes = self.region, []
        for position, value in enumerate(graph.parameters):
            slot = _new_slot(value.type)
            slot.home, slot.writable = position, position in self.writes.values()
            homes.append(slot)
            if value.ndim:
                self.bind(value, slot)
            else:
                self.receive(value, slot)
        written = [(graph.results[at], homes[home]) for at, home in self.writes.items()]
        self.wish((value, slot) for value, slot in written if value.ndim)
        self.lower_nodes()
        return self._deliver()

    def _deliver(self) -> list[Delivery]:
        parameters = len(self.region.parameters)
        pending = []
        for position, value in enumerate(self.region.results):
            home = self.writes.get(position, parameters + position)
            if not value.ndim:
                self.fill(Slot(machine_dtype(value.dtype), 1, home=home), value)
            elif position in self.writes or static_size(value.shape) is not None:
                pending.append((value, home))
            elif position not in self.allocated:
                self.fill(self._allocate(value, position), value)
        values = [value for value, _ in pending]
        slots = self.claim(values, [_new_slot(value.type) for value in values])
        for slot, (_, home) in zip(slots, pending, strict=True):
            if slot.home is None and home >= parameters:
                slot.home = home
        pairs = zip(slots, pending, strict=True)
        return [Delivery(slot, value.shape, home) for slot, (value, home) in pairs]


def _arrays(values: Iterable[Value]) -> tuple[Value, ...]:
    return tuple(value for value in values if value.ndim)


def _scalars(values: Iterable[Value]) -> tuple[Value, ...]:
    return tuple(value for value in values if not value.ndim)
