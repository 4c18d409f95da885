"""Batches a call that has a custom derivative, and that derivative once it is asked for."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from numfuse.ir.dims import Dim
from numfuse.ir.graph import Region, Value, building
from numfuse.ir.rewrite import Cloner
from numfuse.ops import build
from numfuse.ops.control import calls
from numfuse.ops.control.calls import CustomCall, CustomJvp
from numfuse.ops.tools import is_inexact

Batch = Callable[[Region, Sequence[Value], Sequence[bool], Dim], tuple[list[Value], list[bool]]]


def spread(value: Value, batched: bool, size: Dim) -> Value:
    """`value` with a batch axis, whether or not it had one."""
    return value if batched else build.broadcast(value, (size, *value.shape))


def batch_custom_call(
    batch: Batch,
    op: CustomCall,
    body: Region,
    operands: Sequence[Value],
    batched: Sequence[bool],
    size: Dim,
) -> Sequence[Value]:
    """Emit the call for a whole batch. Every result is batched, as the rules are not built yet."""
    captured, own = operands[: op.captured], operands[op.captured :]
    flags = list(batched[op.captured :])
    count = len(body.results)

    def rebuilt(
        old: Region, like: Sequence[Value], given: Sequence[bool], widened: int
    ) -> tuple[Region, list[bool]]:
        """`old` for parameters like these, with a batch axis on its first `widened` results."""
        with building(Region()) as region:
            cloner = Cloner()
            arguments = [*captured, *(cloner.parameter(value, region) for value in like)]
            results, found = batch(old, arguments, [*batched[: op.captured], *given], size)
            region.results = [
                spread(value, on or at >= widened, size)
                for at, (value, on) in enumerate(zip(results, found, strict=True))
            ]
        return region, found

    def jvp_rule() -> Region:
        return rebuilt(op.rules()[0], [*own, *own], flags * 2, 2 * count)[0]

    def vjp_rules() -> tuple[Region, Region]:
        forward, found = rebuilt(op.rules()[0], own, flags, count)
        like = [*forward.results[count:], *forward.results[:count]]
        backward, _ = rebuilt(op.rules()[1], like, [*found[count:], *[True] * count], len(own))
        with building(backward):
            for at, value in enumerate(own):
                if not flags[at] and is_inexact(value):
                    backward.results[at] = build.reduce("add", backward.results[at], [0])
        return forward, backward

    new_body, _ = rebuilt(body, own, flags, count)
    closure = [*captured, build.dim_value(size)]
    if isinstance(op, CustomJvp):
        return calls.custom_jvp(new_body, own, jvp_rule, closure)
    return calls.custom_vjp(new_body, own, vjp_rules, closure)
