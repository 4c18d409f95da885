"""Bufferisation: gives each stored value of a region a slot, and reuses slots where that is safe.

A graph's values never change, so each update would need a copy. But a value that is read for the
last time releases its slot, and the node that reads it may then write there. In

    b = update(a, x)
    c = update(b, y)
    return b + c

the first update runs in place if nothing later reads `a`. The second copies `b` first.

A region owns the slots of its own values, and an `If` also hands its sides the values that die
there. A value may have a *destination*, the slot in which it has to be in the end, and is computed
there if it can be. At a region's edge, `bufferise` gives each array a slot of its own, and
`permute` swaps pointers so that no elements move.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterable, Iterator, Sequence

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape
from numfuse.ir.graph import Node, Region, Value
from numfuse.ir.shapes import domain, static_size
from numfuse.ir.types import ArrayType
from numfuse.loops.ir.expressions import Expression, Load, Place, Slot, machine_dtype
from numfuse.loops.ir.program import (
    Assign,
    Block,
    Nest,
    Origin,
    Reserve,
    Step,
    Store,
    Swap,
    Unwind,
    kernels_for,
)
from numfuse.loops.ir.reasons import StoreReason
from numfuse.loops.lowering import stages
from numfuse.loops.lowering.arguments import Arguments
from numfuse.loops.lowering.elements import Elements
from numfuse.loops.lowering.fusion import Fusion, is_undefined

_log = logging.getLogger(__name__)


def new_slot(type: ArrayType) -> Slot:
    return Slot(machine_dtype(type.dtype), static_size(type.shape))


def fits(slot: Slot, model: Slot) -> bool:
    return slot.dtype == model.dtype and slot.size == model.size


class Scope:
    """The steps of one region, as they are made."""

    def __init__(
        self, region: Region, fusion: Fusion, elements: Elements, arguments: Arguments
    ) -> None:
        self.region = region
        self.fusion = fusion
        self.elements = elements
        self.arguments = arguments
        self.block = Block()
        self.steps = self.block.steps
        self.owners: dict[Slot, Value] = {}  # The latest value in each slot that is ours to write.
        self.destinations: dict[Value, Slot] = {}  # Where a value has to be in the end.
        self.promised: set[Slot] = set()
        self.safepoint: Unwind | None = None  # If the region is a loop's body.
        self.is_indivisible = False  # Likewise.
        self._position = -1
        self._last_read: dict[Value, int] = {}
        for position, node in self._stages():
            self._last_read.update(dict.fromkeys(self.sources(node.uses), position))
        self._last_read.update(dict.fromkeys(self.sources(region.results), len(region.nodes)))

    @functools.cached_property
    def _last_saved(self) -> dict[Value, int]:
        """For the arrays in frame states: the position of the last node that has such an exit."""
        found: dict[Value, int] = {}
        for position, node in self._stages():
            for exit in (node, *node.nested):
                found.update(dict.fromkeys(exit.saved, position))
        return found

    def _stages(self) -> Iterator[tuple[int, Node]]:
        for position, node in enumerate(self.region.nodes):
            if not self.fusion.is_dead(node) and not any(map(self.fusion.is_inlined, node.results)):
                yield position, node

    def advance(self) -> Iterator[Node]:
        """Move through the nodes that need steps of their own, and on to the region's end."""
        for position, node in self._stages():
            self._position = position
            self.elements.forget()
            yield node
        self._position = len(self.region.nodes)
        self.elements.forget()

    def sources(self, values: Iterable[Value]) -> list[Value]:
        return [source for value in values for source in self.fusion.sources(value)]

    def set_destinations(self, destinations: Iterable[tuple[Value, Slot]]) -> None:
        for value, slot in destinations:
            self.destinations.setdefault(value, slot)
            self.promised.add(slot)

    def bind(self, value: Value, slot: Slot) -> None:
        """Let a slot hold a value, which goes on to a register if it has no axes."""
        if not value.ndim:
            self.steps.append(Assign(value, Load(Place(slot, (), ()))))
            return
        if slot in self.owners and value.producer:
            _log.debug("the array made at %s reuses the memory of another", value.producer.location)
        self.elements.slots[value] = slot
        slot.is_shared |= bool(self.arguments.homes(value))
        if value in self.arguments.pinned:
            self.owners.pop(slot, None)
        elif slot.writable:
            self.owners[slot] = value

    def is_released(self, slot: Slot) -> bool:
        """Whether the slot is ours, and nothing after the current node reads what it holds."""
        return slot in self.owners and self._last_read.get(self.owners[slot], -1) <= self._position

    def dying(self, node: Node) -> dict[Slot, Value]:
        """The slots that the current node reads for the last time."""
        held = {self.elements.slots[value]: value for value in self.sources(node.uses)}
        return {slot: value for slot, value in held.items() if self.is_released(slot)}

    def _owned(self, value: Value, model: Slot) -> Slot | None:
        slot = self.elements.slots.get(value)
        return slot if slot and self.owners.get(slot) is value and fits(slot, model) else None

    def takeable(self, value: Value, model: Slot) -> Slot | None:
        """A slot like `model` that starts with this value, and that may be overwritten."""
        slot = self._owned(self.fusion.stored_front(value), model)
        return slot if slot and self.is_released(slot) else None

    def home_of(self, version: Value, model: Slot) -> Slot | None:
        """The slot of a stored version of an argument, if it is ours and has not been vacated."""
        return None if version in self.arguments.vacated else self._owned(version, model)

    def vacate(self, version: Value) -> bool:
        """Let later readers have a copy, so that the next version can be made in place."""
        if version.region is not self.region:
            return False  # The other side of a branch would look for the copy too.
        if self._last_saved.get(version, -1) >= self._position:
            return False  # The caller is to find it in place, should the call end before then.
        slot, copy = self.elements.slots[version], self.copy(version, StoreReason.STILL_NEEDED)
        del self.owners[slot]
        self.elements.slots[version], self.owners[copy] = copy, version
        self.elements.forget()
        self.arguments.vacated.add(version)
        return True

    def fresh(self, value: Value) -> Slot:
        """A new slot in which to compute this value."""
        return self.reserve(new_slot(value.type), value.shape)

    def reserve(self, slot: Slot, shape: Shape, kept: Dim = 0) -> Slot:
        has_room = slot.layout and dims.product(slot.layout.shape) == dims.product(shape)
        if slot.size is None and not has_room:
            self.steps.append(Reserve(slot, shape, kept))
        return slot

    def origin(self, reason: StoreReason | None = None, value: Value | None = None) -> Origin:
        """The current node, unless the store is what computes `value` or passes it on."""
        maker = value.producer if value else None
        is_computed = maker and maker.op.is_pointwise and self.fusion.is_inlined(maker.result)
        if is_computed or self._position in (-1, len(self.region.nodes)):
            return Origin(maker, reason or StoreReason.RESULT)
        node = self.region.nodes[self._position]
        return Origin(node, reason or self.fusion.why_stored(node))

    def run(self, *nests: Nest, origin: Origin | None = None) -> None:
        origin = origin or self.origin()
        _log.debug("storing at %s: %s", origin.node and origin.node.location, origin.reason.value)
        self.steps += kernels_for(nest.made_for(origin) for nest in nests)

    def fill(self, slot: Slot, value: Value, reason: StoreReason) -> Slot:
        if not (is_undefined(value) and value.ndim):  # A scalar may be an index into the objects.
            self.run(stages.copy(self.elements, value, slot), origin=self.origin(reason, value))
        return slot

    def copy(self, value: Value, reason: StoreReason, model: Slot | None = None) -> Slot:
        slot = Slot(model.dtype, model.size) if model else new_slot(value.type)
        return self.fill(self.reserve(slot, value.shape), value, reason)

    def in_memory(self, value: Value) -> Slot:
        """A slot that holds the value in C order."""
        slot = self.elements.slots.get(value)
        return slot if slot and not slot.layout else self.copy(value, StoreReason.CONTIGUOUS)

    def operand(self, value: Value) -> Expression | Slot:
        """A value as the host takes it."""
        return self.in_memory(value) if value.ndim else self.elements.scalar(value)

    def _saved(self, value: Value) -> Expression | Slot:
        """As `operand`, but a written view that holds the value is only named, by its address."""
        slot = self.elements.slots.get(value)
        if slot and slot.writable and slot.layout and slot.layout.shape == value.shape:
            return slot
        return self.operand(value)

    def unwind(self, node: Node, first: Sequence[Step] = ()) -> Unwind | None:
        """What hands over the node's frame state, after the `first` steps, if there is any to."""
        if not (node.op.state and node.op.state.restore):
            return None
        node = self.arguments.with_originals(node)
        hot, self.steps = self.steps, list(first)
        operands = tuple(map(self._saved, node.saved))
        cold, self.steps = Block(self.steps), hot
        reads = dict.fromkeys(self.elements.slots[value] for value in self.sources(node.saved))
        return Unwind(node, operands, cold, tuple(reads))

    def set_aside(self, values: Iterable[Value], slot: Slot) -> Elements:
        """Copy those of the values that read a slot, as NumPy does where operands overlap."""
        reading = [value for value in values if self.owners[slot] in self.fusion.sources(value)]
        copies = {item: self.copy(item, StoreReason.OVERLAP) for item in dict.fromkeys(reading)}
        return self.elements.redirected(copies)

    def bufferise(
        self, values: Sequence[Value], heirs: Sequence[Value | None], spared: Sequence[Value] = ()
    ) -> list[Slot]:
        """A slot of its own for each value, in which it is to become its heir, if it has one.

        That is taken over, unless the value is `spared`, or else a copy. Versions choose first.
        """
        chosen: dict[int, Slot] = {}
        for at, (value, heir) in enumerate(zip(values, heirs, strict=True)):
            if heir and (homes := self.arguments.homes(value, heir)):
                version = self.fusion.stored_front(value)
                slot = self.home_of(version, new_slot(heir.type))
                is_free = slot and slot not in chosen.values()
                is_last = slot and self.is_released(slot) and version not in spared
                if slot and is_free and (is_last or self.vacate(version)):
                    chosen[at] = slot
                else:
                    self.arguments.moved |= homes
        unavailable = {*chosen.values(), *(self.elements.slots[value] for value in spared)}
        for at, (value, heir) in enumerate(zip(values, heirs, strict=True)):
            if at not in chosen:
                slot = self.takeable(value, model := new_slot((heir or value).type))
                if slot is None or slot in unavailable:
                    slot = self.copy(value, StoreReason.OWN_MEMORY, model)
                unavailable.add(slot)
                chosen[at] = slot
        return [chosen[at] for at in range(len(values))]

    def transfer(self, source: Slot, destination: Slot, shape: Shape) -> Slot:
        """Copy an array, since a strided slot cannot trade pointers with another."""
        sizes, index = domain(shape)
        store = Store(Place(destination, shape, index), Load(Place(source, shape, index)))
        self.run(Nest(sizes, (store,)), origin=self.origin(StoreReason.STRIDED))
        return destination

    def permute(self, held: Sequence[Slot], wanted: Sequence[Slot]) -> None:
        """Swap pointers until what each slot of `held` has is in its slot of `wanted`."""
        held = list(held)
        for position, destination in enumerate(wanted):
            source = held[position]
            if source is not destination:
                self.steps.append(Swap(destination, source))
                if destination in held[position + 1 :]:
                    held[held.index(destination, position + 1)] = source
