"""The memory of the main function: its slots, its workspace, and blocks that grow at run time."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from llvmlite import ir

from numfuse.backends.codegen.llvm.builder import (
    I1,
    I8,
    I64,
    NULL,
    POINTER,
    VOID,
    Builder,
    Value,
    Variable,
    define,
)
from numfuse.backends.codegen.llvm.evaluator import Environment
from numfuse.backends.codegen.runtime.clearing import CLEAR
from numfuse.backends.codegen.runtime.pages import SETTLE
from numfuse.backends.codegen.runtime.recycling import GIVE, LARGEST_SHELVED, OFFER, TAKE
from numfuse.ir.dims import Shape
from numfuse.ir.types import Array
from numfuse.loops.ir.expressions import Slot
from numfuse.loops.ir.program import Delivery, Memory, Reserve
from numfuse.loops.passes.buffers import ALIGNMENT, aligned
from numfuse.loops.passes.demand import LARGE

FAILED, OUT_OF_MEMORY = 1, 2  # The main function's status, other than 0.
TOO_LARGE = 1 << 56  # Sizes in bytes stop growing here, where no allocation can succeed.

Arrays: TypeAlias = Sequence[tuple[Shape, int]]  # Each one's shape and item size.


def largest(builder: Builder, a: Value | int, b: Value | int) -> Value | int:
    """As `Builder.maximum`, but static sizes stay Python ints."""
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else builder.maximum(a, b)


def smallest(builder: Builder, a: Value | int, b: Value | int) -> Value | int:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else builder.minimum(a, b)


@dataclass(frozen=True, eq=False)
class Growing:
    """Memory that grows. `pointer` may instead be one of the caller's arrays."""

    pointer: Variable
    capacity: Variable
    allocation: Value  # Where the address to free is kept.


class Storage:
    # Whether its blocks are the process's own. Then a large arena or scratch is one of them too.
    recycles = True

    def __init__(
        self, builder: Builder, memory: Memory, arrays: Value, workspace: int, threads: int
    ) -> None:
        """`arrays[workspace]` is the workspace. Failure goes to `finish`, which calls `release`."""
        self.builder = builder
        self.memory = memory
        self.arrays = arrays
        self.finish = builder.append_basic_block("end")
        self.threads = threads  # How many may need scratch at once.
        self.status = builder.variable(0)
        self.constants: dict[str, Array] = {}
        self._has_arena_block = self.recycles and memory.arena_bytes >= LARGE
        self.workspace_bytes = 0 if self._has_arena_block else memory.arena_bytes
        self._scratch_start = aligned(self.workspace_bytes)
        start = builder.read(POINTER, arrays, workspace)
        padding = (0 - builder.index(builder.ptrtoint(start, I64))) & (ALIGNMENT - 1)
        self.workspace = builder.offset(start, padding)
        self._blocks: list[Growing] = []
        self.prologue = builder.block
        for _ in range(memory.block_count):
            self._new_block()
        self._scratch: Growing | None = None
        numbers = sorted({memory.blocks[slot] for slot in memory.owing})
        self._owed = {number: builder.variable(0) for number in numbers}  # In bytes.
        self._arena = self.workspace
        if self._has_arena_block:
            self._arena = builder.call_named(TAKE, POINTER, min(memory.arena_bytes, TOO_LARGE))
            builder.store(self._arena, self._new_block().allocation)
        self._pointers = {slot: self._initial(slot) for slot in memory.slots}

    def start(self) -> None:
        """The first code after the prologue."""
        if self._has_arena_block:
            self.fail_unless(self.builder.is_not_null(self._arena), OUT_OF_MEMORY)

    def _new_block(self) -> Growing:
        with self.builder.goto_block(self.prologue):
            allocation = self.builder.stack(POINTER)
            self.builder.store(NULL, allocation)
            pointer, capacity = self.builder.variable(NULL), self.builder.variable(0)
        self._blocks.append(Growing(pointer, capacity, allocation))
        return self._blocks[-1]

    def home(self, position: int) -> Value:
        return self.builder.read(POINTER, self.arrays, position)

    def _initial(self, slot: Slot) -> Variable:
        builder = self.builder
        if slot in self.memory.blocks:
            block = self._blocks[self.memory.blocks[slot]]
            if slot.home is not None and slot not in self.memory.homeless:
                block.pointer.set(self.home(slot.home))
                block.capacity.set(min(slot.nbytes, TOO_LARGE))
            return block.pointer
        if slot.home is not None:
            return builder.variable(self.home(slot.home))
        if slot.constant is not None:
            return builder.variable(self.constant(slot.constant))
        if slot in self.memory.overlays:
            host, offset = self.memory.overlays[slot]
            assert host.home is not None
            return builder.variable(builder.offset(self.home(host.home), offset))
        if slot in self.memory.offsets:
            return builder.variable(builder.offset(self._arena, self.memory.offsets[slot]))
        if slot.size is not None:
            return builder.variable(builder.stack(I8, slot.nbytes, align=16))
        return builder.variable(NULL)

    def constant(self, array: Array) -> Value:
        """Declare an array in C order, whose data are supplied when the module is linked."""
        name = f"numfuse_constant{len(self.constants)}"
        self.constants[name] = array
        data = ir.GlobalVariable(self.builder.module, ir.ArrayType(I8, array.nbytes), name)
        data.global_constant = True
        data.type = POINTER
        return data

    def pointer(self, slot: Slot) -> Value:
        return self._pointers[slot].get()

    def point(self, slot: Slot, pointer: Value) -> None:
        self._pointers[slot].set(pointer)

    def mirror(self, slot: Slot, address: Value) -> None:
        """Have the code that follows store the slot's pointer there whenever it changes."""
        self._pointers[slot].mirrors.append(address)

    def fail_unless(self, holds: Value, status: int) -> None:
        with self.builder.if_then(self.builder.not_(holds), likely=False):
            self.fail(status)

    def fail(self, status: Value | int) -> None:
        self.status.set(status)
        self.builder.branch(self.finish)

    def _heap_blocks(self) -> list[Growing]:
        return self._blocks

    def release(self) -> None:
        for block in self._heap_blocks():
            self.builder.call_named(GIVE, VOID, self.builder.read(POINTER, block.allocation))
        if self.recycles and GIVE in self.builder.module.globals:
            repeats = ir.GlobalVariable(self.builder.module, I64, "repeats")
            repeats.initializer, repeats.linkage = I64(0), "internal"
            self.builder.call_named(SETTLE, VOID, self.builder.offset(repeats, 0))

    def _put_off(self, slots: Iterable[Slot]) -> Iterator[tuple[int, Value | int]]:
        """The blocks of these slots that may still lack memory, and the bytes that each needs."""
        for slot in filter(self.memory.blocks.__contains__, slots):
            number = self.memory.blocks[slot]
            if slot.size is not None:
                yield number, min(slot.nbytes, TOO_LARGE)
            elif slot in self.memory.owing:
                yield number, self._owed[number].get()

    def provide(self, slots: Iterable[Slot]) -> None:
        """See that these slots, of any kind, have the memory that was put off until their use."""
        for number, needed in self._put_off(slots):
            self._grow(self._blocks[number], needed, 0)

    def mark_blank(self, slots: Iterable[Slot]) -> None:
        """Give a null address to those that have had no memory, and so have no contents."""
        for number, needed in self._put_off(slots):
            with self.builder.if_then(self._blocks[number].capacity.get() < needed):
                self.give_back(number)
                self._blocks[number].pointer.set(NULL)

    def give_back(self, number: int) -> None:
        builder, block = self.builder, self._blocks[number]
        builder.call_named(GIVE, VOID, builder.read(POINTER, block.allocation))
        builder.store(NULL, block.allocation)
        block.capacity.set(0)

    def clear(self, slot: Slot, size: Value | int) -> Value:
        """Zero a large array without touching it, and say whether that was done."""
        builder, is_done = self.builder, self.builder.variable(0)
        with builder.if_then(builder.index(size) >= LARGE):
            is_done.set(builder.call_named(CLEAR, I64, self.pointer(slot), size))
        return is_done.get().differs(0)

    def offer(self, slot: Slot, size: Value | int) -> Value:
        """The slot's block, which is then no longer ours, if it can be a result. Else null."""
        builder, block = self.builder, self._blocks[self.memory.blocks[slot]]
        held = builder.read(POINTER, block.allocation)
        offered = builder.call_named(OFFER, POINTER, held, size)
        builder.store(builder.select(builder.is_null(offered), held, NULL), block.allocation)
        return offered

    def offer_new(self, size: Value | int) -> Value:
        """A new block for a result, if that needs whole pages and there are enough. Else null."""
        builder, offered = self.builder, self.builder.variable(NULL)
        with builder.if_then(builder.index(size) > LARGEST_SHELVED, likely=False):
            block = builder.call_named(TAKE, POINTER, size)
            offered.set(builder.call_named(OFFER, POINTER, block, size))
        return offered.get()

    def swap(self, first: Slot, second: Slot) -> None:
        builder = self.builder
        pairs = [(self._pointers[first], self._pointers[second])]
        if first in self.memory.blocks:
            one, other = (self._blocks[self.memory.blocks[slot]] for slot in (first, second))
            pairs.append((one.capacity, other.capacity))
            if first in self.memory.owing:
                blocks = self.memory.blocks
                pairs.append((self._owed[blocks[first]], self._owed[blocks[second]]))
            old = builder.read(POINTER, one.allocation)
            builder.store(builder.read(POINTER, other.allocation), one.allocation)
            builder.store(old, other.allocation)
        for a, b in pairs:
            old = a.get()
            a.set(b.get())
            b.set(old)

    def byte_count(self, frame: Environment, shape: Shape, itemsize: int) -> Value | int:
        """The size of an array, or TOO_LARGE, which a negative length gives too."""
        builder = frame.builder
        known = math.prod(size for size in shape if isinstance(size, int)) * itemsize
        total: Value | int = min(known, TOO_LARGE)
        for size in shape:
            if not isinstance(size, int):
                result = ir.LiteralStructType([I64, I1])
                name = "llvm.umul.with.overflow.i64"
                both = builder.call_named(name, result, total, frame.dim(size))
                product, overflows = (builder.extract_value(both, at) for at in (0, 1))
                is_large = builder.icmp_unsigned(">", product, I64(TOO_LARGE))
                total = builder.choose(builder.or_(overflows, is_large), TOO_LARGE, product)
        return total

    def reserve(self, frame: Environment, step: Reserve, is_put_off: bool = False) -> None:
        itemsize, number = step.slot.dtype.itemsize, self.memory.blocks[step.slot]
        needed = self.byte_count(frame, step.shape, itemsize)
        if step.slot in self.memory.owing:
            self._owed[number].set(needed if is_put_off else 0)
        if not is_put_off:
            self._grow(self._blocks[number], needed, frame.size(step.kept * itemsize))

    def lend(self, frame: Environment, slot: Slot, shape: Shape) -> None:
        """Note the size of the caller's array that a slot of run-time size starts out at."""
        block = self._blocks[self.memory.blocks[slot]]
        block.capacity.set(self.byte_count(frame, shape, slot.dtype.itemsize))

    def _grow(self, block: Growing, needed: Value | int, kept: Value | int) -> None:
        builder = self.builder
        with builder.if_then(block.capacity.get() < needed, likely=False):
            most = LARGE if isinstance(kept, int) and kept == 0 else 2 * TOO_LARGE
            sizes = map(builder.index, (kept, needed, most))
            operands = [block.allocation, block.capacity.address, block.pointer.get(), *sizes]
            pointer = builder.call(_regrow_function(builder.module), operands)
            self.fail_unless(builder.is_not_null(pointer), OUT_OF_MEMORY)
            block.pointer.set(pointer)

    def _offsets(self, frame: Environment, arrays: Arrays) -> list[Value | int]:
        """Where each array starts, if they lie one after another, and where the last ends."""
        offsets: list[Value | int] = [0]
        for shape, itemsize in arrays:
            size = self.byte_count(frame, shape, itemsize)
            offsets.append(offsets[-1] + ((size + ALIGNMENT - 1) & -ALIGNMENT))
        return offsets

    def _scratch_block(self, arrays: Arrays, copies: int) -> Growing:
        self._scratch = self._scratch or self._new_block()
        return self._scratch

    def _spare_block(self, delivery: Delivery) -> Growing:
        return self._new_block()

    def scratch(
        self, frame: Environment, arrays: Arrays, copies: int
    ) -> tuple[list[Value], Value | int]:
        """Memory for one step: where each array is, and how far apart the copies of them are."""
        builder = self.builder
        *offsets, spacing = self._offsets(frame, arrays)
        if isinstance(spacing, int) and not (self.recycles and spacing * copies >= LARGE):
            start = self._scratch_start
            self.workspace_bytes = max(self.workspace_bytes, start + spacing * copies)
            base = builder.offset(self.workspace, start)
        else:
            block = self._scratch_block(arrays, copies)
            self._grow(block, builder.minimum(spacing, TOO_LARGE // copies) * copies, 0)
            base = block.pointer.get()
        return [builder.offset(base, offset) for offset in offsets], spacing

    def deliver(self, frame: Environment, deliveries: Sequence[Delivery]) -> None:
        """Copy each array that did not end up in its home, by way of a spare if it has to."""
        builder = self.builder
        moves = []
        for delivery in deliveries:
            home, source = self.home(delivery.home), builder.variable(self.pointer(delivery.slot))
            size = self.byte_count(frame, delivery.shape, delivery.slot.dtype.itemsize)
            is_away = builder.icmp_unsigned("!=", source.get(), home)
            moves.append((is_away, home, source, size))
            if self.memory.may_be_displaced(delivery):
                with builder.if_then(is_away):
                    spare = self._spare_block(delivery)
                    self._grow(spare, size, 0)
                    copy_bytes(builder, spare.pointer.get(), source.get(), size)
                    source.set(spare.pointer.get())
        for is_away, home, source, size in moves:
            with builder.if_then(is_away):
                copy_bytes(builder, home, source.get(), size)


def copy_bytes(builder: Builder, destination: Value, source: Value, size: Value | int) -> None:
    builder.call_named("llvm.memcpy.p0.p0.i64", VOID, destination, source, size, I1(0))


def _regrow_function(module: ir.Module) -> Value:
    """Replaces an allocation with a larger one, which is null if there is no memory.

    It is given where the allocation and its capacity are kept, so those stay in memory. As
    registers they would need a phi at every loop and every exit, for each block.
    """
    if "regrow" in module.globals:
        return module.globals["regrow"]
    parameters = [POINTER, POINTER, POINTER, I64, I64, I64]
    builder = define(module, "regrow", POINTER, parameters, internal=True, attributes=["noinline"])
    cell, room, contents, kept, needed, most = builder.arguments
    # Doubling, up to `most`, keeps the cost of appending constant on average.
    doubled = builder.minimum(builder.read(I64, room) * 2, most)
    capacity = (builder.maximum(doubled, needed) + ALIGNMENT) & -ALIGNMENT
    builder.write(capacity, room)
    allocation = builder.read(POINTER, cell)
    is_needed = kept > 0
    builder.call_named(GIVE, VOID, builder.select(is_needed, NULL, allocation))
    new = builder.call_named(TAKE, POINTER, capacity)
    with builder.if_then(builder.is_not_null(new)):
        copy_bytes(builder, new, contents, kept)
    builder.call_named(GIVE, VOID, builder.select(is_needed, allocation, NULL))
    builder.store(new, cell)
    builder.ret(new)
    return builder.function
