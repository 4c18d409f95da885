"""Rules for calls, branches, loops and assertions."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence

import numpy as np

from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Region, Value, building, emit
from numfuse.ir.types import INDEX, INDEX_SCALAR, ArrayType
from numfuse.ops import build
from numfuse.ops.control import FOREVER, If, Loop, index_parameter
from numfuse.ops.tools import counted_loop
from numfuse.stablehlo.importing.sizes import fit, index_of
from numfuse.stablehlo.importing.terms import Term, evaluated, parameter, terms_of
from numfuse.stablehlo.importing.translation import RULES, Body, OpContext, rule

Values = Sequence[Value]


@rule("func.call")
def _call(site: OpContext, *operands: Value) -> list[Value]:
    return site.bodies[0](*operands)


@rule("composite")
def _composite(site: OpContext, *operands: Value) -> Value | Sequence[Value]:
    """JAX wraps CHLO's operations so. Their own rules are faster than the decomposition."""
    name = site["name"]
    if not name.startswith("chlo.") or name not in RULES:
        return _call(site, *operands)
    attributes = site.get("composite_attributes", {})
    inner = dataclasses.replace(site.operation, name=name, attributes=attributes)
    return RULES[name](OpContext(inner, site.values), *operands)


@rule("@shape_assertion")
def _shape_assertion(site: OpContext, holds: Value, *details: Value) -> list[Value]:
    parts = re.split(r"\{(\d+)\}", site["error_message"])
    message = "{}".join(part.replace("{", "{{").replace("}", "}}") for part in parts[::2])
    build.check(holds, ValueError, message, *(details[int(at)] for at in parts[1::2]))
    return []


def _branch(
    condition: Value, if_true: Callable[[], Values], if_false: Callable[[], Values]
) -> Values:
    """As `build.branch`, but each size on which the sides differ is an extra result."""
    if (truth := build.known(condition)) is not None:
        return if_true() if truth else if_false()
    regions = [Region(), Region()]
    for region, side in zip(regions, (if_true, if_false), strict=True):
        with building(region):
            region.results = list(side())
    differing: list[tuple[Dim, Dim]] = []

    def merged(first: Dim, second: Dim) -> Dim:
        if first == second:
            return first
        differing.append((first, second))
        return dims.result(len(differing) - 1)

    pairs = zip(regions[0].results, regions[1].results, strict=True)
    types = [ArrayType(tuple(map(merged, a.shape, b.shape)), a.dtype) for a, b in pairs]
    for at, region in enumerate(regions):
        with building(region):
            region.results[:0] = [build.dim_value(pair[at]) for pair in differing]
    results = emit(If((*[INDEX_SCALAR] * len(differing), *types)), [condition], regions).results
    for size in results[: len(differing)]:
        size.low = 0
    return results[len(differing) :]


@rule("if")
def _if(site: OpContext, condition: Value) -> Values:
    return _branch(condition, *site.bodies)


@rule("case")
def _case(site: OpContext, index: Value) -> Values:
    """An index that is out of range takes the last branch."""
    bodies, position = site.bodies, build.cast(index, np.dtype(np.uint32))
    known = build.known(index)

    def choose(first: int, last: int) -> Values:
        if first == last:
            return bodies[first]()
        middle = (first + last) // 2
        is_low = build.apply("less_equal", position, middle)
        if known is not None:
            is_low = build.constant(0 <= known <= middle)
        halves = (
            functools.partial(choose, first, middle),
            functools.partial(choose, middle + 1, last),
        )
        return _branch(is_low, *halves)

    return choose(0, len(bodies) - 1)


@rule("while")
def _while(site: OpContext, *initial: Value) -> Values:
    condition, body = site.bodies
    steps = terms_of(body.block)
    # Whatever the loop only reads need not be carried, nor stored for a derivative.
    moving = [at for at, step in enumerate(steps) if step != parameter(at)]

    def state(carried: Values) -> list[Value]:
        changed = dict(zip(moving, carried, strict=True))
        return [changed.get(at, value) for at, value in enumerate(initial)]

    def advance(values: Values) -> list[Value]:
        results = body(*values)
        return [fit(results[at], initial[at].shape) for at in moving]

    if counter := _counter(condition, steps, initial, moving):
        which, start, count = counter
        moving.remove(which)

        def counting(done: Dim, carried: Values) -> list[Value]:
            values = state(carried)
            values[which] = build.cast(build.dim_value(start + done), initial[which].dtype)
            return values

        first = [initial[at] for at in moving]
        return counting(
            count, counted_loop(count, first, lambda at, *rest: advance(counting(at, rest)))
        )
    with building(Region()) as region:
        index_parameter(region, FOREVER)
        following = advance(state([region.parameter(initial[at].type) for at in moving]))
        region.results = [*condition(*state(following)), *following]
    head = [build.constant(FOREVER, INDEX), *condition(*initial)]
    return state(emit(Loop(), [*head, *(initial[at] for at in moving)], [region]).results)


def _counter(
    condition: Body, steps: Sequence[Term], initial: Values, moving: Sequence[int]
) -> tuple[int, Dim, Dim] | None:
    """For `while i < stop: ...; i += 1`: the position of `i`, its start and the number of trips."""
    match terms_of(condition.block):
        case [Term("LT", (Term("parameter", _, int(which)) as own, bound))]:
            pass
        case _:
            return None
    step = steps[which]
    if initial[which].dtype.kind != "i" or initial[which].ndim or step.name != "add":
        return None
    others = [term for term in step.operands if term != own]
    if len(others) != 1 or others[0].parameters() or bound.parameters() & {None, *moving}:
        return None
    if index_of(evaluated(others[0], condition, initial)) != 1:
        return None
    start, stop = index_of(initial[which]), index_of(evaluated(bound, condition, initial))
    return which, start, dims.maximum(stop - start, 0)
