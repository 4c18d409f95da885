"""Finds the scatters of a program, joins those over the same points, and runs them in strips.

Scatters into different arrays can always share a pass, as the sums and the counts of a mean do.
Those into one array can if their order is free, as for the four corners of a deposit under
`fast_math`. A scatter of whole rows has vectors already, and only gets private copies.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.shapes import at_most
from numfuse.ir.sizes import follow_inputs
from numfuse.loops.ir.expressions import Apply, Load, Position, Rewriter, Slot, loads_in
from numfuse.loops.ir.program import (
    Allocate,
    Assign,
    Callback,
    Kernel,
    Nest,
    Program,
    Reserve,
    Step,
    nests_of,
    slots_of,
    written_slots,
)
from numfuse.loops.passes.rewriting import attempt, rewrite_blocks, rewrite_steps
from numfuse.loops.passes.tiling.scatter_loops import loop_in_strips
from numfuse.loops.passes.tiling.strips import STRIP, Strips, Update, in_parts, is_exact
from numfuse.ops.elementwise import Elementwise
from numfuse.ops.indexing import Scatter
from numfuse.ops.reductions import COMBINERS

_MOST_JOINED = 32
_SLIGHT = 4  # In additions. So little work for each point is not worth a stage of its own.


def strip_scatters(program: Program, fast_math: bool) -> Program:
    def rule(step: Step, is_in_loop: bool) -> list[Step] | None:
        return attempt("strips", step, functools.partial(loop_in_strips, fast_math=fast_math))

    program = rewrite_steps(program, rule)
    return rewrite_blocks(program, functools.partial(_in_block, fast_math=fast_math))


def _as_update(step: Kernel, fast_math: bool) -> Update | None:
    if len(step.nests) > 1 or len(step.nests[0].stores) > 1:
        return None
    (nest,) = step.nests
    (store,), points = nest.stores, dims.product(nest.sizes)
    place, term, combine = store.place, store.value, None
    if 0 not in nest.serial or not place.indirections or at_most(points, 4 * STRIP):
        return None
    if isinstance(term, Apply) and isinstance(term.op, Elementwise) and len(term.operands) == 2:
        if isinstance(old := term.operands[0], Load) and old.place == place:
            combine, term = term.op.name, term.operands[1]
    if any(read.slot is place.slot for read in loads_in([term, Position(place.offset)])):
        return None
    op = store.origin and store.origin.node and store.origin.node.op
    is_free = fast_math or (isinstance(op, Scatter) and not op.in_order)
    return Update(
        place, combine, term, is_free or is_exact(combine, place.slot), origin=store.origin
    )


def _has_rows(nest: Nest) -> bool:
    return len(nest.serial) < len(nest.sizes)


@dataclass
class _Pass:
    """Scatters that are held back, so that later ones can join them."""

    kernels: list[Kernel] = field(default_factory=list)
    updates: list[Update] = field(default_factory=list)

    def _read(self) -> set[Slot]:
        return {slot for kernel in self.kernels for slot in slots_of(kernel)}

    def can_wait_for(self, step: Step) -> bool:
        is_check = isinstance(step, Callback) and step.unless is not None
        if not (is_check or isinstance(step, Kernel | Assign | Reserve | Allocate)):
            return False
        written = set() if is_check else written_slots(step)
        is_apart = all(update.place.slot not in slots_of(step) for update in self.updates)
        return is_apart and written.isdisjoint(self._read())

    def can_take(self, kernel: Kernel, update: Update) -> bool:
        (first,), (nest,), slot = self.kernels[0].nests, kernel.nests, update.place.slot
        if (first.sizes, first.serial) != (nest.sizes, nest.serial) or _has_rows(nest):
            return False
        if len(self.updates) == _MOST_JOINED:
            return False
        if not (rivals := [other for other in self.updates if other.place.slot is slot]):
            return self.can_wait_for(kernel)
        targets = {other.place.slot for other in self.updates} - {slot}
        others = zip(self.kernels, self.updates, strict=True)
        is_read = any(slot in slots_of(at) for at, other in others if other.place.slot is not slot)
        kinds = {"add" if at.combine == "subtract" else at.combine for at in (update, *rivals)}
        commute = len(kinds) == 1 and None not in kinds and kinds <= set(COMBINERS)
        is_free = commute and all(at.is_unordered for at in (update, *rivals))
        return is_free and not is_read and targets.isdisjoint(slots_of(kernel))

    def steps(self) -> list[Step]:
        plain: list[Step] = list(self.kernels)
        if not plain:
            return []
        (nest,), origin = self.kernels[0].nests, self.updates[0].origin
        node, points = origin.node if origin else None, dims.product(nest.sizes)
        cost = sum(at.cost for kernel in self.kernels for at in nests_of(kernel))
        if not _has_rows(nest) and (len(plain) > 1 or cost > _SLIGHT + 3):
            if follow_inputs(nest.sizes[-1:]) or len(nest.sizes) == 1:
                return Strips(nest.sizes, self.updates).steps(plain, node)
        part = functools.partial(_leading_part, self.kernels)
        return in_parts(self.updates, points, nest.sizes[0], part, plain, node) or plain


def _leading_part(kernels: Sequence[Kernel], first: Dim, count: Dim) -> list[Step]:
    sizes = kernels[0].nests[0].sizes
    moved = Rewriter([dims.axis(axis) + (0 if axis else first) for axis in range(len(sizes))])
    return [Kernel((at.nests[0].rewritten(moved, (count, *sizes[1:])),)) for at in kernels]


def _in_block(steps: list[Step], fast_math: bool) -> list[Step]:
    done: list[Step] = []
    held = _Pass()
    for step in steps:
        if isinstance(step, Kernel) and (update := _as_update(step, fast_math)):
            if held.kernels and not held.can_take(step, update):
                done, held = [*done, *held.steps()], _Pass()
            held.kernels.append(step)
            held.updates.append(update)
            continue
        if held.kernels and not held.can_wait_for(step):
            done, held = [*done, *held.steps()], _Pass()
        done.append(step)
    return [*done, *held.steps()]
