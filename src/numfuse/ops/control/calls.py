"""Regions that run once, and that change how they are differentiated. `inline_calls` removes them.

Emit them with `checkpoint`, `custom_jvp` and `custom_vjp`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import field
from typing import Self

from numfuse.errors import CaptureError
from numfuse.ir import dims
from numfuse.ir.dims import Dim, Symbol
from numfuse.ir.graph import Node, Region, Value, building, emit, primitive, reachable, values_in
from numfuse.ir.interpreter import Interpreter, RegionPrimitive
from numfuse.ir.rewrite import Cloner
from numfuse.ir.types import Array, ArrayType, require
from numfuse.ops import build


@primitive
class RegionCall(RegionPrimitive):
    """Runs its region on its operands."""

    types: tuple[ArrayType, ...] = field(repr=False)

    def result_types(self, operands: Sequence[Value], regions: Sequence[Region]) -> list[ArrayType]:
        (body,) = regions
        require(len(body.parameters) == len(operands), "a call's operands")
        require(len(body.results) == len(self.types), "a call's results")
        return list(self.types)

    def interpret(
        self, interpreter: Interpreter, regions: Sequence[Region], *operands: Array
    ) -> Sequence[Array]:
        return interpreter.run(regions[0], operands)

    def flows(self, node: Node) -> Sequence[tuple[Value, Value]]:
        (body,) = node.regions
        sources, targets = [*node.operands, *body.results], [*body.parameters, *node.results]
        return list(zip(sources, targets, strict=True))


@primitive
class Checkpoint(RegionCall):
    """A call with no operands, which the backward pass runs again rather than remember."""

    def with_types(self, types: Iterable[ArrayType]) -> Self:
        return type(self)(tuple(types))


@primitive
class CustomCall(RegionCall):
    """A call with its own derivative, whose regions `rules` builds when first asked.

    Copying a node cannot reach a region that is not built yet. So these regions have no free
    values: each takes the first `captured` operands before its own parameters.
    """

    is_transparent = False

    captured: int = field(repr=False)
    rules: Callable[[], Sequence[Region]] = field(repr=False)


@primitive
class CustomJvp(CustomCall):
    """See `custom_jvp`."""


@primitive
class CustomVjp(CustomCall):
    """See `custom_vjp`."""


def checkpoint(body: Region, operands: Sequence[Value]) -> Sequence[Value]:
    """`body(*operands)`, whose intermediate values are computed again in the backward pass."""
    with building(Region()) as region:
        results = Cloner().inline(body, operands)
    sizes = list(dict.fromkeys(size for value in results for size in values_in(value.shape)))
    region.results = [*sizes, *results]
    local: dict[Symbol, Dim] = {
        size: dims.result(position) for position, size in enumerate(sizes) if size.region is region
    }
    types = tuple(
        value.type.map_dims(lambda dim: dims.substitute(dim, local.get)) for value in region.results
    )
    return emit(Checkpoint(types), [], [region]).results[len(sizes) :]


def custom_jvp(
    body: Region,
    operands: Sequence[Value],
    rule: Callable[[], Region],
    closure: Sequence[Value] = (),
) -> Sequence[Value]:
    """`body(*operands)`, with the derivative that `rule` builds.

    That region maps `(*operands, *tangents)` to `(*results, *tangents)`. Every operand and result
    has a tangent of its own type; an integer's is zero, or ignored. Of the enclosing values, the
    rule may use those that `body` uses, those in `closure`, and what is computed purely from them.
    """
    return _custom_call(CustomJvp, body, operands, lambda: [rule()], closure)


def custom_vjp(
    body: Region,
    operands: Sequence[Value],
    rules: Callable[[], tuple[Region, Region]],
    closure: Sequence[Value] = (),
) -> Sequence[Value]:
    """`body(*operands)`, with the forward and backward regions that `rules` builds.

    The first maps `operands` to `(*results, *residuals)`. The second maps the residuals and a
    cotangent for each result to a cotangent for each operand. The rest is as for `custom_jvp`.
    """
    return _custom_call(CustomVjp, body, operands, rules, closure)


def _custom_call(
    kind: type[CustomCall],
    body: Region,
    operands: Sequence[Value],
    rules: Callable[[], Sequence[Region]],
    closure: Sequence[Value],
) -> Sequence[Value]:
    captured = inputs_for([*body.free_values(), *closure])
    outside = Cloner()
    outside.bind(body.parameters, operands)
    types = tuple(outside.type(value.type) for value in body.results)
    if any(size.region is body for type in types for size in values_in(type.shape)):
        raise CaptureError(
            "a function with a custom derivative returns an array whose size depends on the data",
            body.nodes[-1].location,
            hint="select the elements outside that function",
        )
    closed_rules = functools.cache(lambda: [close(region, captured) for region in rules()])
    op = kind(types, len(captured), closed_rules)
    return emit(op, [*captured, *operands], [close(body, captured)]).results


def inputs_for(values: Iterable[Value]) -> list[Value]:
    """What to pass so that a region can have these values, oldest first so that sizes lead."""

    def mentioned(value: Value) -> Iterable[Value]:
        return values_in([*value.shape, value.expression or 0])

    opaque = (value for value in reachable(values, mentioned) if value.expression is None)
    found = (value for value in opaque if build.known(value) is None)
    return sorted(found, key=lambda value: value.serial)


def close(region: Region, captured: Sequence[Value]) -> Region:
    """`region` with no free values: it takes `captured` before its own parameters."""
    cloner = Cloner()

    def rebuild(value: Value) -> None:
        node = value.producer
        if value in cloner.copies:
            return
        if value.expression is not None:
            for atom in values_in([value.expression]):
                rebuild(atom)
            cloner.copies[value] = build.dim_value(cloner.dim(value.expression))
        elif node and not node.regions and node.is_pure:
            for used in node.uses:
                rebuild(used)
            cloner.run([node])
        else:
            raise CaptureError(
                "a custom derivative uses an outside value that its function does not",
                region.nodes[0].location if region.nodes else None,
                hint="pass that value to the function as an argument",
            )

    with building(Region()) as closed:
        for value in captured:
            cloner.parameter(value, closed)
        for value in region.free_values():
            rebuild(value)
        arguments = [cloner.parameter(value, closed) for value in region.parameters]
        closed.results = cloner.inline(region, arguments)
    return closed
