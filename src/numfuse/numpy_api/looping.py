"""Loops over values, for lowerings whose steps depend on one another."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from numfuse.ir.dims import Dim
from numfuse.ir.graph import Region, Value, building, emit
from numfuse.ops import build
from numfuse.ops.control import Loop, index_parameter


def repeat(
    count: Dim, initial: Sequence[Value], step: Callable[..., Sequence[Value]]
) -> Sequence[Value]:
    """Replace the values by `step(index, *values)`, `count` times. `step` emits no check."""
    with building(Region()) as body:
        index = index_parameter(body, count)
        carried = [body.parameter(value.type) for value in initial]
        body.results = [build.constant(True), *step(index, *carried)]
    return emit(Loop(), [build.dim_value(count), build.constant(True), *initial], [body]).results
