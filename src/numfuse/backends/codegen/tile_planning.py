"""Settles which tile steps threads can run, and how much memory each thread needs for them.

A private slot gets a *room* that is as large as any tile may ask for: `reserve m1[min(64, n - s0)]`
needs 64 elements. A step with no such bound, or that needs the host, becomes a plain loop.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from dataclasses import fields, replace

from numfuse.backends.codegen import tiling
from numfuse.backends.codegen.bounds import Bounds
from numfuse.backends.codegen.closures import Captures
from numfuse.backends.codegen.kernels import identify
from numfuse.backends.codegen.llvm.target import Target
from numfuse.ir import dims
from numfuse.ir.dims import Shape
from numfuse.ir.graph import Graph
from numfuse.ir.shapes import static_size
from numfuse.loops.ir.expressions import Slot
from numfuse.loops.ir.program import (
    Assign,
    Block,
    Branch,
    Callback,
    Kernel,
    Product,
    Program,
    Repeat,
    Reserve,
    RoutineCall,
    Step,
    Swap,
    Tiles,
    exit_of,
    private_slots,
    program_users,
    slots_of,
    walk,
    walk_with_cold,
)
from numfuse.loops.passes.dependence import defined_in
from numfuse.loops.passes.rewriting import rewrite_steps

_log = logging.getLogger(__name__)


def plan_tiles(program: Program, target: Target) -> Program:
    """The temporaries that other passes have added to a body become private too."""
    if not any(isinstance(step, Tiles) for step in walk(program.body)):
        return program
    users = program_users(program)

    def rule(step: Step, is_in_loop: bool) -> list[Step] | None:
        if not isinstance(step, Tiles):
            return None
        private = tuple(dict.fromkeys([*step.private, *private_slots(step, users)]))
        body = rewrite_steps(replace(program, body=step.body), _in_order).body
        planned = replace(step, body=body, private=private)
        if rooms(planned, target) is not None:
            return [planned]
        _log.debug("threads cannot run the tiles at %s", step.origin and step.origin.location)
        return rewrite_steps(replace(program, body=Block([_as_loop(step)])), rule).body.steps

    return rewrite_steps(program, rule)


def _as_loop(step: Tiles) -> Repeat:
    return Repeat(*(getattr(step, field.name) for field in fields(Repeat)))


def _in_order(step: Step, is_in_loop: bool) -> list[Step] | None:
    """One thread runs all the tiles of a step that is inside another."""
    if not isinstance(step, Tiles):
        return None
    return rewrite_steps(Program(Block([_as_loop(step)]), [], [], 0), _in_order).body.steps


def captures_of(step: Tiles) -> Captures:
    """The slots that all its tiles share, and the scalars that it needs from outside."""
    (_, used), inner = identify(step), defined_in(step)
    own = {*step.private, *(item.slot for item in step.reductions)}
    own.update(*(at.scratch for at in walk(step.body) if isinstance(at, Kernel)))
    slots = [slot for slot in used.slots if slot not in own]
    return Captures(slots, [symbol for symbol in used.symbols if symbol not in inner])


def bounds_of(step: Tiles) -> Bounds:
    """For sizes in its body, in terms of the scalars outside it."""
    return Bounds(Graph(), set(captures_of(step).symbols))


def rooms(step: Tiles, target: Target) -> dict[Slot, Shape] | None:
    """For each private slot, and the scratch of each kernel. None if threads cannot run it."""
    steps, hot = list(walk_with_cold(step.body)), list(walk(step.body))
    is_hot = set(map(id, hot)).__contains__
    find_bounds = functools.cache(lambda: bounds_of(step))  # That reads the whole body.
    if not all(_fits(at, step, find_bounds) and (is_hot(id(at)) or _is_plain(at)) for at in steps):
        return None
    reduced = {item.slot for item in step.reductions}
    for exit in filter(None, map(exit_of, steps)):
        if not (reduced.isdisjoint(exit.reads) and set(step.private).isdisjoint(exit.operands)):
            return None  # The host would find there only what one thread has done.
    wanted: dict[Slot, list[Shape]] = {}
    for inner in hot:
        if isinstance(inner, Reserve):
            wanted.setdefault(inner.slot, []).append(inner.shape)
        elif isinstance(inner, Kernel) and inner.depth:
            for slot, shape in tiling.plan(inner, target).sweeps[0].scratch.items():
                wanted.setdefault(slot, []).append(shape)
    for slot in step.private:
        if slot.size is not None:
            wanted.setdefault(slot, [(slot.size,)])
    swapped = {at for inner in hot if isinstance(inner, Swap) for at in slots_of(inner)}
    for slot in swapped.intersection(
        step.private
    ):  # Any of them may come to have the memory of another.
        wanted[slot] = [shape for other in wanted if other in swapped for shape in wanted[other]]
        wanted[slot] = list(dict.fromkeys(wanted[slot]))
    if not all(map(wanted.get, step.private)):
        return None
    is_static = all(static_size(at) is not None for shapes in wanted.values() for at in shapes)
    bounds = Bounds(Graph(), ()) if is_static else find_bounds()
    found = {}
    for slot, shapes in wanted.items():
        known = [shape for shape in map(bounds.shape, shapes) if shape is not None]
        if len(known) < len(shapes):
            return None
        largest = functools.reduce(dims.maximum, map(dims.product, known))
        found[slot] = known[0] if len(known) == 1 else (largest,)
    return found


def _is_plain(step: Step) -> bool:
    """Whether it needs no memory of its own."""
    if isinstance(step, Kernel):
        return not step.depth
    return not isinstance(step, Product | RoutineCall | Reserve)


def _fits(step: Step, tiles: Tiles, bounds: Callable[[], Bounds]) -> bool:
    """Whether it needs nothing of the main function."""
    if isinstance(step, Callback):
        return step.unless is not None and not any(isinstance(at, Slot) for at in step.operands)
    if isinstance(step, Reserve):
        return step.slot in tiles.private
    if isinstance(step, Swap):
        return (step.first in tiles.private) == (step.second in tiles.private)
    if isinstance(step, RoutineCall):  # Its scratch may follow the shapes of its items.
        return all(bounds().shape(at) is not None for at in step.item_shapes)
    is_loop = isinstance(step, Repeat) and not isinstance(step, Tiles)
    return is_loop or isinstance(step, Assign | Branch | Kernel | Product)
