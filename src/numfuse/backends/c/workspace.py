"""Puts arrays of run-time size in the caller's workspace, wherever their size has a bound.

After the arena and the static scratch, each such block has a room that is as large as it can ever
need. The other blocks come from the heap.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from numfuse.backends.c.interface import Interface, ParameterKind
from numfuse.backends.codegen.bounds import Bounds
from numfuse.backends.codegen.llvm.builder import POINTER, Builder, Value, Variable
from numfuse.backends.codegen.llvm.evaluator import Environment
from numfuse.backends.codegen.storage import (
    OUT_OF_MEMORY,
    TOO_LARGE,
    Arrays,
    Growing,
    Storage,
    copy_bytes,
    largest,
    smallest,
)
from numfuse.ir import dims
from numfuse.ir.dims import Shape
from numfuse.loops.ir.program import Delivery, Memory, Program, Reserve, walk_with_cold
from numfuse.loops.passes.buffers import aligned

# A bound may be far above the truth, so it is used only if it is modest with axes this long.
_LONG_AXIS = 1 << 14
_MOST_SPARE_BYTES = 1 << 28


@dataclass(frozen=True)
class _Demand:
    """Arrays whose shapes the caller knows, side by side, several times over."""

    arrays: Arrays
    copies: int = 1


@dataclass(frozen=True)
class _Room:
    demands: list[_Demand]  # It has to meet one at a time.
    size: Variable


class Workspace(Storage):
    recycles = False

    def __init__(
        self,
        builder: Builder,
        memory: Memory,
        arrays: Value,
        interface: Interface,
        bounds: Bounds,
        threads: int,
    ) -> None:
        self._interface, self._bounds = interface, bounds
        self._rooms: dict[Growing, _Room] = {}
        self._scratch_room: Growing | None = None
        super().__init__(builder, memory, arrays, interface.workspace_position, threads)

    def _demand(self, arrays: Arrays, copies: int = 1) -> _Demand | None:
        bounded: list[tuple[Shape, int]] = []
        for shape, itemsize in arrays:
            if (bound := self._bounds.shape(shape)) is None:
                return None
            is_known = self._interface.is_known(shape)
            if not (is_known or is_modest(bound, itemsize) or self._fits_an_argument(bound)):
                return None
            bounded.append((bound, itemsize))
        return _Demand(tuple(bounded), copies)

    def _fits_an_argument(self, bound: Shape) -> bool:
        """A loop keeps a copy of the part of an argument that it writes: see
        `loops.passes.backups`.
        """
        written = (
            at.value.shape for at in self._interface.parameters if at.kind is ParameterKind.WRITTEN
        )
        return any(
            all(dims.nonnegative(whole - part) for whole, part in zip(shape, bound, strict=True))
            for shape in written
            if len(shape) == len(bound)
        )

    def _add_room(self, block: Growing, demands: Iterable[_Demand]) -> Growing:
        with self.builder.goto_block(self.prologue):
            self._rooms[block] = _Room(list(demands), self.builder.variable(0))
        return block

    def plan(self, program: Program) -> None:
        """Blocks that trade their memory, directly or through others, get rooms of one size."""
        numbers = self.memory.blocks
        groups = {number: {number} for number in numbers.values()}
        for slot, family in self.memory.families.items():
            if slot in numbers:
                joined = groups[numbers[slot]] | groups[numbers[family]]
                groups.update(dict.fromkeys(joined, joined))
        demands: dict[int, list[_Demand | None]] = {min(group): [] for group in groups.values()}
        for step in walk_with_cold(program.body):
            if isinstance(step, Reserve) and step.slot in numbers:
                demand = self._demand([(step.shape, step.slot.dtype.itemsize)])
                demands[min(groups[numbers[step.slot]])].append(demand)
        for number, group in groups.items():
            if all(demands[min(group)]):
                self._add_room(self._blocks[number], filter(None, demands[min(group)]))

    def _scratch_block(self, arrays: Arrays, copies: int) -> Growing:
        if not (demand := self._demand(arrays, copies)):
            return super()._scratch_block(arrays, copies)
        self._scratch_room = self._scratch_room or self._add_room(self._new_block(), [])
        self._rooms[self._scratch_room].demands.append(demand)
        return self._scratch_room

    def _spare_block(self, delivery: Delivery) -> Growing:
        demand = self._demand([(delivery.shape, delivery.slot.dtype.itemsize)])
        return self._add_room(self._new_block(), [demand]) if demand else self._new_block()

    def _grow(self, block: Growing, needed: Value | int, kept: Value | int) -> None:
        if block not in self._rooms:
            super()._grow(block, needed, kept)
            return
        # The block has had no memory so far, or has been one of the caller's arrays.
        builder, size = self.builder, self._rooms[block].size
        with builder.if_then(block.capacity.get() < needed):
            # Only arithmetic that wraps around can pass a bound.
            self.fail_unless(size.get() >= needed, OUT_OF_MEMORY)
            room = builder.read(POINTER, block.allocation)
            copy_bytes(builder, room, block.pointer.get(), kept)
            block.pointer.set(room)
            block.capacity.set(size.get())

    def _heap_blocks(self) -> list[Growing]:
        return [block for block in self._blocks if block not in self._rooms]

    def lay_out(self, frame: Environment) -> list[Value | int]:
        """Where each room starts, and where the last one ends. The frame has the sizes."""
        builder = frame.builder
        offsets: list[Value | int] = [aligned(self.workspace_bytes)]
        for room in self._rooms.values():
            size: Value | int = 0
            for demand in dict.fromkeys(room.demands):
                one = self._offsets(frame, demand.arrays)[-1]
                one = smallest(builder, one, TOO_LARGE // demand.copies)
                size = largest(builder, size, one * demand.copies)
            offsets.append(smallest(builder, offsets[-1] + size, TOO_LARGE))
        return offsets

    def open_rooms(self, frame: Environment) -> None:
        """This belongs in the prologue, but has to wait until all demands are known."""
        builder, offsets = self.builder, self.lay_out(frame)
        for at, (block, room) in enumerate(self._rooms.items()):
            builder.store(builder.offset(self.workspace, offsets[at]), block.allocation)
            room.size.set(offsets[at + 1] - offsets[at])


def is_modest(bound: Shape, itemsize: int) -> bool:
    size = dims.substitute(dims.product(bound), lambda symbol: _LONG_AXIS)
    return isinstance(size, int) and size * itemsize <= _MOST_SPARE_BYTES
