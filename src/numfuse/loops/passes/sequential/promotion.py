"""Scalar promotion: keeps in a register the element that a loop accumulates into.

In `for k in range(n): y[i] += a[k] * x[k]`, each addition would wait for `y[i]` to go to memory and
come back. The loop carries its value instead. The stores stay, so memory is right at every exit,
and nothing has to be known about what else the loop reads.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace

from numfuse.ir.graph import Region, Value, values_in
from numfuse.ir.types import ArrayType
from numfuse.loops.ir import kept
from numfuse.loops.ir.expressions import (
    Expression,
    Literal,
    Load,
    Place,
    Rewriter,
    Scalar,
    combined,
)
from numfuse.loops.ir.program import (
    Assign,
    Block,
    Branch,
    Callback,
    Kernel,
    Nest,
    Program,
    Repeat,
    Step,
    Store,
    is_scalar_code,
    nests_of,
    places_of,
    written_slots,
)
from numfuse.loops.ir.tiles import is_less
from numfuse.loops.passes.dependence import are_distinct, defined_in, is_inside
from numfuse.loops.passes.rewriting import attempt, require, rewrite_blocks

_MOST_STEPS = 100  # In a longer body, the wait does not show.


def promote_accumulators(program: Program) -> Program:
    def rule(steps: list[Step]) -> list[Step]:
        return [new for step in steps for new in attempt("promotion", step, _promoted) or [step]]

    return rewrite_blocks(program, rule)


def _promoted(loop: Repeat) -> list[Step]:
    steps = list(_through_branches(loop.body))
    require(len(steps) <= _MOST_STEPS, "its body is long")
    varying, ahead = defined_in(loop), list[Step]()
    stored = dict.fromkeys(store.place for step in steps for store in _scalar_stores(step))
    places = [
        place
        for place in stored
        if place.shape != (0,) and not place.indirections  # A flat place has no known bounds.
        if varying.isdisjoint(values_in([*place.index, *place.shape]))
        if _is_read_first(place, steps) and all(_can_follow(place, step) for step in steps)
    ]
    require(places, "it accumulates into no one element")
    for place in places:
        loop = _carrying(loop, place, _first_value(place, ahead))
    return [*ahead, loop]


def _can_follow(place: Place, step: Step) -> bool:
    """Whether it is plain what a step leaves in the element."""
    if stores := _scalar_stores(step):
        return all(
            not kept.masks(store) if store.place == place else are_distinct(store.place, place)
            for store in stores
            if store.place.slot is place.slot
        )
    is_check = isinstance(step, Callback) and step.unless is not None
    return is_check or place.slot not in written_slots(step)


def _through_branches(block: Block) -> Iterator[Step]:
    for step in block.steps:
        if isinstance(step, Branch):
            yield from itertools.chain(*map(_through_branches, step.sides))
        else:
            yield step


def _scalar_stores(step: Step) -> tuple[Store, ...]:
    return step.nests[0].stores if isinstance(step, Kernel) and is_scalar_code(step) else ()


def _is_read_first(place: Place, steps: list[Step]) -> bool:
    first = next(step for step in filter(is_scalar_code, steps) if place in places_of(step))
    return isinstance(first, Assign) or any(place in nest.loads for nest in nests_of(first))


def _new_scalar(place: Place) -> Value:
    return Value(ArrayType((), place.slot.dtype), Region())


def _first_value(place: Place, ahead: list[Step]) -> Expression:
    """The element before the loop. If the loop never reaches it, it may not exist."""
    if is_inside(place, ()):
        return Load(place)
    value, nothing = _new_scalar(place), Literal(0, place.slot.dtype)
    pairs = zip(place.index, place.shape, strict=True)
    tests = (test for at, size in pairs for test in (is_less(-1, at), is_less(at, size)))
    exists = functools.reduce(functools.partial(combined, "bitwise_and"), tests)
    ahead.append(Branch(exists, (Block([], [Load(place)]), Block([], [nothing])), (value,)))
    return Scalar(value)


def _carrying(loop: Repeat, place: Place, first: Expression) -> Repeat:
    carried = _new_scalar(place)
    return replace(
        loop,
        initial=(*loop.initial, first),
        carried=(*loop.carried, carried),
        body=_forwarded(loop.body, place, carried),
        results=(*loop.results, _new_scalar(place)),
    )


def _forwarded(block: Block, place: Place, current: Value) -> Block:
    """The block with the element's value in place of its loads. It also yields the last value."""
    steps: list[Step] = []
    for step in block.steps:
        known = Rewriter(forward={place: Scalar(current)}.get)
        if isinstance(step, Assign):
            step = replace(step, expression=known.expression(step.expression))
        elif isinstance(step, Branch):
            taken, other = (_forwarded(side, place, current) for side in step.sides)
            current = _new_scalar(place)
            step = replace(step, sides=(taken, other), results=(*step.results, current))
        elif stores := [store.rewritten(known) for store in _scalar_stores(step)]:
            for at, store in enumerate(stores):
                if store.place == place:
                    steps.append(Assign(current := _new_scalar(place), store.value))
                    stores[at] = replace(store, value=Scalar(current))
            step = Kernel((Nest((), tuple(stores)),))
        steps.append(step)
    return Block(steps, [*block.scalars, Scalar(current)])
