"""Says when a CPU program takes and gives back memory, so that it follows the path that runs.

The arena is there for the whole call, whichever branches are taken. So a *large* slot stays out of
it, and gets a block ahead of the first step that uses it, as NumPy's array would:

    if s0:
      kernel: m1[i0] = 0                    m1 gets a block, whose fresh pages are zeros already
      kernel: m1[m0[i0]] = 1
      kernel: m2[0] = reduce_add(m1[i0])    m1 gives its block back

A result that is made in a block is *handed over* at the end, with no copy. The steps themselves do
not change: the plan is a set of tables that the emitter consults, by the id of each step.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape
from numfuse.ir.shapes import domain, offset_of
from numfuse.ir.sizes import when_large
from numfuse.loops.ir.expressions import Apply, Expression, Literal, Load, Slot, ordered
from numfuse.loops.ir.program import (
    Allocate,
    Block,
    Branch,
    Callback,
    Delivery,
    Kernel,
    Memory,
    Nest,
    Product,
    Program,
    Repeat,
    Reserve,
    Step,
    Store,
    Swap,
    Unwind,
    blocks_of,
    exit_of,
    nests_of,
    program_users,
    slots_of,
    walk,
    walk_with_cold,
    written_slots,
)
from numfuse.loops.ir.tiles import as_written
from numfuse.loops.passes.memory import Timeline, plan_memory
from numfuse.ops.control import FOREVER
from numfuse.ops.elementwise import Select

LARGE = 32 << 20  # In bytes. From this size on, glibc always maps fresh pages for NumPy too.
_SPARSE = 8  # Zeros are hardly touched if at most one element in so many is stored to.
_LONG_AXIS = 1 << 14  # What a run-time size is taken for, in that comparison.


@dataclass(frozen=True)
class Zeros:
    """A kernel that fills a slot with zeros, which need not run if the slot has fresh pages."""

    slot: Slot
    shape: Shape
    fill: Kernel


@dataclass(frozen=True)
class Sparse:
    """What runs in place of `out[i] = select(mask[i], x[i], 0)` if `out` has fresh pages.

    It stores no zeros. Pages that were well used last time are kept, and get the plain kernel.
    """

    slot: Slot
    shape: Shape
    kernel: Kernel


@dataclass(frozen=True)
class Demand:
    memory: Memory
    put_off: Collection[int] = ()  # Each `Reserve` of an array that may never get any contents.
    # The slots that may still lack memory ahead of a step, or of an exit's handing over.
    needs: dict[int, list[Slot]] = field(default_factory=dict)
    last_uses: dict[int, list[int]] = field(default_factory=dict)  # Blocks, to give back after it.
    zeros: dict[int, list[Zeros]] = field(default_factory=dict)  # These come ahead of a step.
    remains: dict[int, Kernel | None] = field(default_factory=dict)  # What is left of it to do.
    sparse: dict[int, Sparse] = field(default_factory=dict)
    deliveries: Sequence[Delivery] = ()  # To arrays that the caller has made.
    handovers: Sequence[Delivery] = ()


def plan_demand(program: Program) -> Demand:
    large = {slot for slot in program.memory.slots if slot.writable and slot.nbytes >= LARGE}
    if not large and not any(isinstance(at, Reserve | Allocate) for at in walk(program.body)):
        return Demand(program.memory, deliveries=program.deliveries)
    return _Planner(program, large).demand


class _Planner:
    def __init__(self, program: Program, large: set[Slot]) -> None:
        self._program = program
        self._timeline = Timeline(program)
        self._lifetimes = self._timeline.lifetimes()
        self._family = self._timeline.families.find
        arguments = range(program.argument_count)
        self._lent = {self._family(slot) for slot in self._lifetimes if slot.home in arguments}
        # Unless one of its family may be in an argument's memory, a large result starts with none.
        self._homeless = {
            slot for slot in large if slot.home is None or self._family(slot) not in self._lent
        }
        families = set(map(self._family, self._homeless))
        self._large = {slot for slot in large if self._family(slot) in families}
        memory = program.memory
        if self._large:
            memory = plan_memory(program, self._large, self._homeless).memory
        self._handovers = [
            item
            for item in program.deliveries
            if item.slot in self._homeless and item.home == item.slot.home
        ]
        deliveries = [item for item in program.deliveries if item not in self._handovers]
        self._put_off = {id(step): step.slot for step in _idle_reserves(program.body)}
        families = set(map(self._family, self._put_off.values()))
        owing = frozenset(slot for slot in memory.blocks if self._family(slot) in families)
        self._waiting = self._large | owing
        memory = dataclasses.replace(memory, owing=owing)
        self.demand = Demand(
            memory, self._put_off, deliveries=deliveries, handovers=self._handovers
        )
        self._find_copies()
        self._without_copies = dict(self.demand.remains)
        if self._waiting:
            self._find_needs(program.body, self._large - self._homeless)
        self._find_zeros(program.body)
        self._find_sparse(program.body)
        self._find_last_uses()

    def _need(self, user: Step | Unwind, slots: Collection[object], given: set[Slot]) -> None:
        lacking = self._waiting - given
        wanted = [at for at in slots if isinstance(at, Slot) and at in lacking]
        if wanted:  # A safepoint repeats some steps, so one may be met twice.
            known = self.demand.needs.get(id(user), [])
            self.demand.needs[id(user)] = list(dict.fromkeys([*known, *wanted]))
            given.update(wanted)

    def _find_needs(self, block: Block, given: set[Slot]) -> None:
        """`given` has the slots that have memory on every path. A swap may take that away."""
        for step in block.steps:
            match step:
                case Swap(first, second):
                    if (first in given) != (second in given):
                        given ^= {first, second}
                case Reserve(slot) if id(step) in self._put_off:
                    given.discard(slot)
                case Reserve(slot, _, 0):
                    given.add(slot)
                case Branch(_, sides):
                    outcomes = set(given), set(given)
                    for side, outcome in zip(sides, outcomes, strict=True):
                        self._find_needs(side, outcome)
                    given.clear()
                    given |= outcomes[0] & outcomes[1]
                case Repeat():
                    swapped = _swapped(step)
                    swapped.update(at.slot for at in _idle_reserves(step.body))
                    steady = set(step.slots) - swapped  # No trip need ask for these again.
                    given -= swapped
                    entered = set(given)  # A loop of no trips asks for nothing.
                    self._need(step, [at for at in _always_used(step) if at in steady], entered)
                    self._find_needs(step.body, entered)
                case Callback(_, operands, fallback=fallback):
                    self._need(step, operands, given)
                    if fallback:
                        self._find_needs(fallback, set(given))
                case _:
                    rest = self._without_copies.get(id(step), step)
                    self._need(step, slots_of(rest) if rest else (), given)
            if exit := exit_of(step):
                # After a fallback, any slot may have been swapped.
                saving = set() if isinstance(step, Callback) and step.fallback else set(given)
                self._find_needs(exit.block, saving)
                self._need(exit, exit.operands, saving)

    def _leave_out(self, kernel: Kernel, store: Store) -> None:
        left = self.demand.remains.get(id(kernel)) or kernel
        kept = ((nest, [at for at in nest.stores if at is not store]) for nest in left.nests)
        nests = tuple(nest.keeping(stores) for nest, stores in kept if stores)
        depth = left.depth if len(nests) > 1 or left.scratch else 0
        rest = dataclasses.replace(left, nests=nests, depth=depth)
        self.demand.remains[id(kernel)] = rest if nests else None

    def _find_zeros(self, block: Block) -> None:
        for position, step in enumerate(block.steps):
            for inner in blocks_of(step):
                self._find_zeros(inner)
            for nest, store in _first_stores(step):
                slot, shape = store.place.slot, store.place.shape
                may_be_large = slot.size is None or slot in self._large
                if not (may_be_large and _is_zero(store.value)) or self._family(slot) in self._lent:
                    continue
                assert isinstance(step, Kernel)
                if not self._is_filled_later(store, block.steps[position:]):
                    fill = Kernel((Nest(nest.sizes, (store,)),))
                    self.demand.zeros.setdefault(id(step), []).append(Zeros(slot, shape, fill))
                    self._leave_out(step, store)

    def _find_sparse(self, block: Block) -> None:
        """Each gets a second kernel, so those in loops and the larger ones are left as they are."""
        for position, step in enumerate(block.steps):
            for side in step.sides if isinstance(step, Branch) else ():
                self._find_sparse(side)
            rest = self.demand.remains.get(id(step), step)
            if not isinstance(rest, Kernel) or len(rest.nests) > 1:
                continue
            for nest, store in _first_stores(rest):
                slot = store.place.slot
                may_be_large = slot.size is None or slot in self._large
                if not may_be_large or self._family(slot) in self._lent:
                    continue
                later = block.steps[position:]
                if _may_choose_zero(store.value) and not self._is_filled_later(store, later):
                    skipping = dataclasses.replace(store, skips_zeros=True)
                    stores = (skipping if at is store else at for at in nest.stores)
                    kernel = dataclasses.replace(rest, nests=(nest.with_stores(stores),))
                    self.demand.sparse[id(step)] = Sparse(slot, store.place.shape, kernel)

    def _is_filled_later(self, zeros: Store, steps: Sequence[Step]) -> bool:
        """Whether so much is sure to be stored that pages at hand are better than fresh ones."""
        slot, size = zeros.place.slot, dims.product(zeros.place.shape)
        known = set(dims.symbols(size))
        return any(
            known.issuperset(dims.symbols(count))
            and when_large(count, _LONG_AXIS) * _SPARSE > when_large(size, _LONG_AXIS)
            for count in _store_counts(steps, slot, zeros, ())
        )

    def _find_copies(self) -> None:
        """A result of run-time size that is only a copy of a block can have the block itself."""
        steps, users = self._program.body.steps, program_users(self._program)
        made = {step.slot: step for step in steps if isinstance(step, Allocate)}
        taken = {self._family(item.slot) for item in self._program.deliveries} | self._lent
        for position, step in enumerate(steps):
            for _, store in _first_stores(step):
                result, value = made.get(store.place.slot), store.value
                if not (result and isinstance(value, Load) and users[result.slot] == 2):
                    continue
                assert isinstance(step, Kernel)
                source, family = value.place.slot, self._family(value.place.slot)
                is_whole = value.place.offset == store.place.offset
                if not is_whole or source not in self.demand.memory.blocks or family in taken:
                    continue
                if sum(at.slot is result.slot for nest in step.nests for at in nest.places) > 1:
                    continue
                if self._keeps_contents(source, steps[position:]):
                    taken.add(family)
                    self._leave_out(step, store)
                    self.demand.remains[id(result)] = None
                    home = self._program.argument_count + result.result
                    self._handovers.append(Delivery(source, result.shape, home))

    def _keeps_contents(self, slot: Slot, steps: Sequence[Step]) -> bool:
        """Whether these steps, which end the program, do no more to the slot's block than read."""
        blocks = self.demand.memory.blocks
        return all(blocks.get(at) != blocks[slot] for step in steps for at in written_slots(step))

    def _find_last_uses(self) -> None:
        """A block of run-time size is given back early only if another is yet to be taken."""
        blocks, timeline = self.demand.memory.blocks, self._timeline
        ends: dict[int, int] = {}
        for slot, block in blocks.items():
            ends[block] = max(ends.get(block, -1), self._lifetimes[slot].last)
        for item in self._handovers:
            del ends[blocks[item.slot]]
        for slot, block in blocks.items():
            if self._family(slot) in self._lent:
                ends.pop(block, None)
        copies = Counter(map(id, walk_with_cold(self._program.body)))
        static = {blocks[slot] for slot in self._large}
        takers = (*blocks, *timeline.allocated)
        last_taken = max((timeline.first[slot] for slot in takers), default=-1)

        def visit(body: Block, waiting: Collection[int], is_in_loop: bool) -> None:
            for step in body.steps:
                span = range(timeline.moments[id(step)], timeline.ends[id(step)] + 1)
                ending = [block for block in waiting if ends[block] in span]
                if not ending or copies[id(step)] > 1:
                    continue
                for inner in blocks_of(step):
                    visit(inner, ending, is_in_loop or isinstance(step, Repeat))
                # In a loop, only an array that is sure to be large is worth the calls.
                self.demand.last_uses[id(step)] = [
                    block for block in ending if block in static or not is_in_loop
                ]

        waiting = [block for block, end in ends.items() if end < last_taken or block in static]
        visit(self._program.body, waiting, False)


def _swapped(step: Step) -> set[Slot]:
    swaps = (inner for inner in walk(Block([step])) if isinstance(inner, Swap))
    return {slot for swap in swaps for slot in slots_of(swap)}


def _idle_reserves(block: Block, is_nested: bool = False) -> Iterator[Reserve]:
    """Those for an array that a branch or a loop may only pass on, as one that stands for None.

    Each comes just ahead of the first step that names its slot: see `memory.sink_reserves`.
    """
    following: Step | None = None
    for step in reversed(block.steps):
        if not isinstance(step, Reserve):
            following = step
            for inner in blocks_of(step):
                yield from _idle_reserves(inner, True)
        elif step.kept == 0 and 0 not in step.shape:
            if step.slot in _replaced(following) if following else is_nested:
                yield step


def _replaced(step: Step) -> set[Slot]:
    """The slots to which it may give other arrays, without touching those that they have."""
    if isinstance(step, Branch):  # It may choose between two versions of a loop.
        loops = (at for side in step.sides for at in side.steps if isinstance(at, Repeat))
        return _swapped(step).union(*map(_replaced, loops))
    step = as_written(step) if isinstance(step, Repeat) else step
    inner = step.body.steps if isinstance(step, Repeat) else ()
    return _swapped(step) | {at.slot for at in inner if isinstance(at, Reserve) and at.kept == 0}


def _always_used(loop: Repeat) -> Iterator[Slot]:
    for step in loop.body.steps:
        if isinstance(step, Repeat):
            yield from _always_used(step)
        elif not isinstance(step, Swap | Callback):
            yield from slots_of(step)


def _first_stores(step: Step) -> Iterator[tuple[Nest, Store]]:
    """The stores of a kernel that write all of an array in C order, ahead of any other access."""
    if not isinstance(step, Kernel):
        return
    seen = set(step.scratch)
    for nest in step.nests:
        for store in nest.stores:
            place, (sizes, index) = store.place, domain(store.place.shape)
            is_whole = sizes and nest.sizes == sizes and not (store.combine or store.is_alarm)
            if (
                is_whole
                and place.slot not in seen
                and place.offset == offset_of(place.shape, index)
            ):
                if sum(other.slot is place.slot for other in nest.places) == 1:
                    yield nest, store
        seen.update(place.slot for place in nest.places)


def _is_zero(value: Expression) -> bool:
    return isinstance(value, Literal) and not any(value.dtype.type(value.value).tobytes())


def _may_choose_zero(value: Expression) -> bool:
    choosing: set[Expression] = set()
    for node in ordered([value]):
        if isinstance(node, Apply) and isinstance(node.op, Select):
            if any(_is_zero(at) or at in choosing for at in node.operands[1:]):
                choosing.add(node)
    return value in choosing


def _store_counts(
    steps: Sequence[Step], slot: Slot, zeros: Store, loops: tuple[Repeat, ...]
) -> Iterator[Dim]:
    """For each store to the slot that is in no branch, roughly how many elements it reaches."""
    for step in steps:
        if isinstance(step, Repeat) and step.runs_through and step.count != FOREVER:
            yield from _store_counts(step.body.steps, slot, zeros, (*loops, step))
        elif isinstance(step, Product) and step.result is slot:
            yield dims.product(step.shape)
        for nest in nests_of(step):
            for store in nest.stores:
                if store.place.slot is slot and store is not zeros:
                    used = set(dims.symbols(store.place.offset))
                    sizes = (
                        size for axis, size in enumerate(nest.sizes) if axis not in nest.reduced
                    )
                    trips = (loop.count for loop in loops if loop.index in used)
                    yield dims.product([*sizes, *trips])
