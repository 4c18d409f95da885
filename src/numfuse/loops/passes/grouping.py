"""Loop fusion: joins kernels that share their leading axes, and nests that share all of them.

A softmax is lowered as separate kernels for the maxima, the exponentials, their sums and the
quotients. The exponentials and their sums cover the same box, and become one nest. All four work
within a row, so they become one kernel, which takes a block of rows through every nest while it is
in the cache. Array contraction then turns the arrays between them into scratch for one block.

A kernel is held back for as long as no later step needs it, so that others can still join it.
Work only ever moves later, which keeps it behind the checks that it relies on.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from numfuse.ir import dims
from numfuse.ir.dims import Symbol
from numfuse.ir.graph import Node
from numfuse.ir.shapes import at_most
from numfuse.ir.sizes import is_likely_at_most
from numfuse.loops.ir.expressions import Expression, Place, Rewriter, Slot, ordered, symbols_in
from numfuse.loops.ir.program import (
    Allocate,
    Assign,
    Callback,
    Kernel,
    Nest,
    Program,
    Reserve,
    Step,
    cold_blocks_of,
    program_users,
    slots_of,
)
from numfuse.loops.ir.reasons import Apart, StoreReason
from numfuse.loops.passes.dependence import is_independent, may_meet
from numfuse.loops.passes.partial_reductions import rereads_long_arrays
from numfuse.loops.passes.rewriting import rewrite_blocks

_log = logging.getLogger(__name__)
_MOST_OPEN = 256  # An optimiser has one for each parameter.
_MOST_NESTS = 12
_MOST_FOLLOWERS = 64
_LARGEST_NEST = 160  # In expressions.
_MOST_STORES = 8
_FEW_ROWS = 7
_SLIGHT = 1024  # So many times smaller than another, a kernel need not join any itself.
_LONG_ROW = 1 << 15


def group(program: Program) -> Program:
    return rewrite_blocks(program, _group)


def contract_arrays(program: Program) -> Program:
    """Turn what only one kernel uses into its scratch, and drop stores that nothing loads."""
    users = program_users(program)
    private = {slot for slot, count in users.items() if count == 1 and slot.home is None}
    return rewrite_blocks(program, lambda steps: _contract(steps, private))


@dataclass
class _Accesses:
    reads: set[Slot | Symbol] = field(default_factory=set)
    writes: set[Slot | Symbol] = field(default_factory=set)

    def add(self, other: _Accesses) -> None:
        self.reads |= other.reads
        self.writes |= other.writes

    def conflicts(self, later: _Accesses) -> bool:
        untouched = self.writes.isdisjoint(later.reads) and self.writes.isdisjoint(later.writes)
        return not (untouched and self.reads.isdisjoint(later.writes))


def _accesses(step: Step) -> _Accesses | None:
    """What a step reads and writes, or None if no kernel should be held back past it."""
    match step:
        case Kernel((nest,)):
            reads: set[Slot | Symbol] = {*(place.slot for place in nest.loads), *nest.inputs}
            return _Accesses(reads, {store.place.slot for store in nest.stores})
        case Assign(value, expression):
            return _Accesses({*slots_of(step), *symbols_in(ordered([expression]))}, {value})
        case Reserve(slot, shape) | Allocate(slot, shape):
            sizes = (*shape, step.kept) if isinstance(step, Reserve) else shape
            return _Accesses({symbol for size in sizes for symbol in dims.symbols(size)}, {slot})
        case Callback(node, unless=Expression()) if not any(b.steps for b in cold_blocks_of(step)):
            return _Accesses({*slots_of(step), *node.uses})
    return None


def _frees_arrays(nest: Nest) -> bool:
    """Whether it is there to let large arrays die before the next are made, and so cannot wait."""
    return any(at.origin and at.origin.reason is StoreReason.RELEASES for at in nest.stores)


class _Group:
    """A kernel that is being held back, and the slight steps that wait for it."""

    def __init__(self, nest: Nest, accesses: _Accesses) -> None:
        self.nests = [nest]
        self.depth = len(nest.sizes)
        self.accesses = accesses
        self.followers: list[Step] = []
        self.waiting = _Accesses()
        self.refusals: list[tuple[Node | None, Apart]] = []
        self.frees_arrays = _frees_arrays(nest)

    def steps(self) -> list[Step]:
        depth = self.depth if len(self.nests) > 1 else 0
        followers = _group(self.followers)
        return [Kernel(tuple(self.nests), depth, refusals=tuple(self.refusals)), *followers]

    def refuse(self, nest: Nest, reason: Apart) -> bool:
        self.refusals += [(store.origin.node, reason) for store in nest.stores if store.origin]
        _log.debug("a nest over %s stays out of an earlier kernel: %s", nest.sizes, reason.value)
        return False

    def lead(self, step: Step, accesses: _Accesses) -> bool:
        """Let a scalar or a much smaller kernel wait, so that large ones can still join."""
        if isinstance(step, Kernel):
            small, large = (dims.product(nest.sizes) for nest in (step.nests[0], self.nests[0]))
            if not self.nests[0].reduced or not is_likely_at_most(_SLIGHT * small + 1, large):
                return False
        if len(self.followers) >= _MOST_FOLLOWERS:
            return False
        self.followers.append(step)
        self.waiting.add(accesses)
        self.accesses.add(accesses)
        return True

    def join(self, nest: Nest, accesses: _Accesses) -> bool:
        if self.waiting.conflicts(accesses):
            return self.refuse(nest, Apart.WAITS)
        both = merged(self.nests[-1], nest)
        nests = [*self.nests[:-1], both] if both else [*self.nests, nest]
        if len(nests) > 1:
            depth = _shared_depth(nests)
            if isinstance(depth, Apart):
                return self.refuse(nest, depth)
            if len(nests) > _MOST_NESTS:
                return self.refuse(nest, Apart.FULL)
            self.depth = depth
        self.nests = nests
        self.frees_arrays |= _frees_arrays(nest)
        self.accesses.add(accesses)
        return True


def _group(steps: list[Step]) -> list[Step]:
    done: list[Step] = []
    held: list[_Group] = []

    def release(groups: Sequence[_Group]) -> None:
        for item in groups:
            held.remove(item)
            done.extend(item.steps())

    for step in steps:
        release([item for item in held if item.frees_arrays])
        accesses = _accesses(step)
        needed = [item for item in held if not accesses or item.accesses.conflicts(accesses)]
        if accesses and isinstance(step, Kernel) and step.nests[0].sizes:
            for item in needed[:-1]:
                item.refuse(step.nests[0], Apart.SEVERAL)
            release(needed[:-1])
            reads = {place.slot for place in step.nests[0].loads}
            siblings = [item for item in held if not item.accesses.reads.isdisjoint(reads)]
            if any(item.join(step.nests[0], accesses) for item in needed[-1:] or siblings):
                continue
            if not (needed and needed[-1].lead(step, accesses)):
                release(needed[-1:])
                held.append(_Group(step.nests[0], accesses))
                release(held[:-_MOST_OPEN])
            continue
        can_wait = isinstance(step, Assign) and len(needed) == 1
        if not (accesses and can_wait and needed[0].lead(step, accesses)):
            release(needed)
            done.append(step)
    release(list(held))
    return done


def merged(first: Nest, second: Nest) -> Nest | None:
    """One nest for both, if they meet only where both are at the same point."""
    if first.sizes != second.sizes or first.serial or second.serial:
        return None
    if first.reduced and second.reduced and first.reduced != second.reduced:
        return None
    stores = len(first.stores) + len(second.stores)
    if len(first.expressions) + len(second.expressions) > _LARGEST_NEST or stores > _MOST_STORES:
        return None
    for writer, other in ((first, second), (second, first)):
        for store in writer.stores:
            met = [place for place in other.places if may_meet(place, store.place)]
            if any(store.combine or place.offset != store.place.offset for place in met):
                return None
    written = {(store.place.slot, store.place.offset): store.value for store in first.stores}
    second = second.rewritten(Rewriter(forward=lambda at: written.get((at.slot, at.offset))))
    replaced = {(store.place.slot, store.place.offset) for store in second.stores}
    kept = [item for item in first.stores if (item.place.slot, item.place.offset) not in replaced]
    return Nest(first.sizes, (*kept, *second.stores), first.reduced | second.reduced)


def _shared_depth(nests: Sequence[Nest]) -> int | Apart:
    """How many leading axes the nests can run through together, or why there are none."""
    written = {store.place.slot for nest in nests for store in nest.stores}
    places = [place for nest in nests for place in nest.places if place.slot in written]
    if len({(place.slot, dims.product(place.shape)) for place in places}) > len(written):
        return Apart.SHAPES  # Two arrays of different sizes share a slot, so rows do not line up.
    sizes = nests[0].sizes

    def obstacle(axis: int) -> Apart | None:
        if any(axis in nest.reduced or axis in nest.serial for nest in nests):
            return Apart.TOTAL
        if any(nest.sizes[axis : axis + 1] != (sizes[axis],) for nest in nests):
            return Apart.SHAPES
        loose = {place.slot for place in places if not _follows(place, axis, sizes[axis])}
        is_free = not loose or is_independent(nests, axis, axis, written - loose)
        return None if is_free else Apart.NEIGHBOURS

    if any(map(rereads_long_arrays, nests)):
        return Apart.TOTAL
    if reason := obstacle(0):
        return reason
    depth = next(filter(obstacle, range(1, len(sizes))), len(sizes))
    longest = (dims.product(nest.sizes[depth:]) for nest in nests)
    if at_most(dims.product(sizes[:depth]), _FEW_ROWS):
        # So few rows would leave threads idle, where separate kernels can split each row.
        return depth if all(at_most(length, _LONG_ROW) for length in longest) else Apart.FEW_ROWS
    return depth


def long_axes(place: Place) -> list[int]:
    return [axis for axis, size in enumerate(place.shape) if size != 1]


def _follows(place: Place, axis: int, size: dims.Dim) -> bool:
    """Whether this axis of the nest is also that axis of the array, leaving out those of size 1."""
    found = long_axes(place)[axis : axis + 1]
    return any(place.shape[at] == size and place.index[at] == dims.axis(axis) for at in found)


def _contract(steps: list[Step], private: set[Slot]) -> list[Step]:
    gone: set[Slot] = set()
    for position, step in enumerate(steps):
        if not isinstance(step, Kernel):
            continue
        loaded = {place.slot for nest in step.nests for place in nest.loads}
        stored = [store.place.slot for nest in step.nests for store in nest.stores]
        own = [slot for slot in dict.fromkeys(stored) if slot in private]
        nests = []
        for nest in step.nests:
            kept = [s for s in nest.stores if s.place.slot in loaded or s.place.slot not in own]
            if kept:
                nests.append(nest.keeping(kept) if len(kept) < len(nest.stores) else nest)
        loose = {
            place.slot
            for nest in nests
            for place in nest.places
            if not all(_follows(place, axis, nest.sizes[axis]) for axis in range(step.depth))
        }
        scratch = tuple(slot for slot in own if slot in loaded - loose and step.depth)
        gone.update(slot for slot in own if slot not in loaded or slot in scratch)
        steps[position] = replace(step, nests=tuple(nests), scratch=scratch)
    left = (step for step in steps if not (isinstance(step, Kernel) and not step.nests))
    return [step for step in left if not (isinstance(step, Reserve) and step.slot in gone)]
