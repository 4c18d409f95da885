"""Scalar promotion: keeps in a register the element that a loop accumulates into.

In `for k in range(n): y[i] += a[k] * x[k]`, each addition would wait for `y[i]` to go to memory and
come back. The loop carries its value instead. The stores stay, so memory is right at every exit,
and nothing has to be known about what else the loop reads.
"""

from __future__ import annotations

from dataclasses import replace

from numfuse.ir.graph import Value, values_in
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
    steps = loop.body.steps
    require(len(steps) <= _MOST_STEPS, "its body is long")
    stores = [store for step in steps for store in _scalar_stores(step)]
    varying, ahead = defined_in(loop), list[Step]()
    for place in dict.fromkeys(store.place for store in stores):
        if place.indirections or not varying.isdisjoint(values_in([*place.index, *place.shape])):
            continue
        others = (
            step for step in steps if not isinstance(step, Assign) and not _scalar_stores(step)
        )
        if any(place.slot in written_slots(step) for step in others if not _is_check(step)):
            continue
        own = (store for store in stores if store.place.slot is place.slot)
        is_tracked = all(
            not kept.masks(store) if store.place == place else are_distinct(store.place, place)
            for store in own
        )
        if is_tracked and _is_read_first(place, steps):
            loop = _carrying(loop, place, _first_value(loop, place, ahead))
    require(loop.body.steps is not steps, "it accumulates into no one element")
    return [*ahead, loop]


def _scalar_stores(step: Step) -> tuple[Store, ...]:
    return step.nests[0].stores if isinstance(step, Kernel) and is_scalar_code(step) else ()


def _is_check(step: Step) -> bool:
    return isinstance(step, Callback) and step.unless is not None


def _is_read_first(place: Place, steps: list[Step]) -> bool:
    first = next(step for step in filter(is_scalar_code, steps) if place in places_of(step))
    return isinstance(first, Assign) or any(place in nest.loads for nest in nests_of(first))


def _new_scalar(place: Place, loop: Repeat) -> Value:
    return Value(ArrayType((), place.slot.dtype), loop.index.region)


def _first_value(loop: Repeat, place: Place, ahead: list[Step]) -> Expression:
    """The element before the loop. If the loop does not run, there may be no such element."""
    if is_inside(place, ()):
        return Load(place)
    value, nothing = _new_scalar(place, loop), Literal(0, place.slot.dtype)
    runs = combined("bitwise_and", loop.initial[0], is_less(0, loop.count))
    ahead.append(Branch(runs, (Block([], [Load(place)]), Block([], [nothing])), (value,)))
    return Scalar(value)


def _carrying(loop: Repeat, place: Place, first: Expression) -> Repeat:
    carried = current = _new_scalar(place, loop)
    steps: list[Step] = []
    for step in loop.body.steps:
        known = Rewriter(forward={place: Scalar(current)}.get)
        if isinstance(step, Assign):
            step = replace(step, expression=known.expression(step.expression))
        elif stores := [store.rewritten(known) for store in _scalar_stores(step)]:
            for at, store in enumerate(stores):
                if store.place == place:
                    steps.append(Assign(current := _new_scalar(place, loop), store.value))
                    stores[at] = replace(store, value=Scalar(current))
            step = Kernel((Nest((), tuple(stores)),))
        steps.append(step)
    return replace(
        loop,
        initial=(*loop.initial, first),
        carried=(*loop.carried, carried),
        body=Block(steps, [*loop.body.scalars, Scalar(current)]),
        results=(*loop.results, _new_scalar(place, loop)),
    )
