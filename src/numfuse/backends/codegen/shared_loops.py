"""Makes a tile step of each loop whose iterations are independent, but too irregular for a kernel.

    for i in range(n):
        while x[i] > 1:
            x[i] /= 3

Each iteration is a tile. Its work is unknown, so threads join in only once it has proved large.
"""

from __future__ import annotations

import logging
from collections import Counter
from dataclasses import fields, replace

from numfuse.backends.codegen import tiling
from numfuse.backends.codegen.flow import step_work
from numfuse.backends.codegen.llvm.target import Target
from numfuse.backends.codegen.routines.small import is_small
from numfuse.backends.codegen.schedule import volume
from numfuse.backends.codegen.tile_planning import rooms
from numfuse.ir.shapes import at_most
from numfuse.ir.sizes import guess
from numfuse.loops.ir.expressions import Slot
from numfuse.loops.ir.program import (
    Assign,
    Branch,
    Callback,
    Kernel,
    Program,
    Repeat,
    RoutineCall,
    Step,
    Tiles,
    blocks_of,
    nests_of,
    private_slots,
    program_users,
    walk,
    written_slots,
)
from numfuse.loops.passes.dependence import has_independent_iterations
from numfuse.loops.passes.rewriting import rewrite_steps
from numfuse.ops.control import FOREVER

_log = logging.getLogger(__name__)
_FEW_ITERATIONS = 15
_MOST_PRIVATE_BYTES = 1 << 14
_USUAL_ITERATIONS = 64  # Of a `while` loop.


def share_loops(program: Program, target: Target) -> Program:
    users = program_users(program)

    def rule(step: Step, is_in_loop: bool) -> list[Step] | None:
        if isinstance(step, Tiles):
            return [step]
        if not isinstance(step, Repeat) or (private := _private(step, users)) is None:
            return None
        shared = Tiles(*(getattr(step, at.name) for at in fields(Repeat)))
        shared = replace(shared, private=tuple(private))
        if rooms(shared, target) is None:
            return None
        _log.debug("threads share the loop at %s", step.origin and step.origin.location)
        return [shared]

    return rewrite_steps(program, rule)


def _private(loop: Repeat, users: Counter[Slot]) -> list[Slot] | None:
    """The slots of which each thread needs its own, if the loop can be shared and may be long."""
    if loop.carried or loop.is_indivisible or at_most(loop.count, _FEW_ITERATIONS):
        return None
    if not all(map(_is_light, walk(loop.body))):
        return None
    private = private_slots(loop, users)
    sizes = [slot.nbytes for slot in private if slot.size is not None]
    if len(sizes) < len(private) or sum(sizes) > _MOST_PRIVATE_BYTES:
        return None
    if not _keeps_routines_apart(loop, private):
        return None
    is_long = _likely_work(loop) >= tiling.PARALLEL_WORK
    return private if is_long and has_independent_iterations(loop, private) else None


def _keeps_routines_apart(loop: Repeat, private: list[Slot]) -> bool:
    """A routine takes whole arrays, so those that the loop writes have to be private."""
    calls = [step for step in walk(loop.body) if isinstance(step, RoutineCall)]
    others = (step for step in walk(loop.body) if isinstance(step, Kernel))
    written = set().union(*map(written_slots, others))
    written.update(
        *(call.slots[len(call.origin.operands) if call.origin else 0 :] for call in calls)
    )
    return all(slot in private for call in calls for slot in call.slots if slot in written)


def _is_light(step: Step) -> bool:
    """Whether it has no threads of its own to lose."""
    if isinstance(step, Kernel):
        work = step.nests[0].work
        return not step.depth and (tiling.is_small(work) or not isinstance(work, int))
    if isinstance(step, RoutineCall):
        return step.count == 1 and is_small(step)
    return isinstance(step, Assign | Branch | Callback | Repeat)


def _likely_work(step: Step) -> int:
    inner = sum(_likely_work(item) for block in blocks_of(step) for item in block.steps)
    if isinstance(step, Repeat):
        return inner * (_USUAL_ITERATIONS if step.count == FOREVER else guess(step.count))
    points = sum(nest.cost * volume(nest, range(len(nest.sizes))) for nest in nests_of(step))
    return inner + (points or guess(step_work(step)))
