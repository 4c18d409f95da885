"""Reverse mode: forward mode, then partial evaluation, then transposition.

For `y = sin(x)`, forward mode adds `dy = cos(x) * dx`. Partial evaluation emits `y` and sets that
linear map aside. Transposition turns it into `gx = cos(x) * gy`, once the cotangent `gy` is known.
So an operation needs only a forward rule, and a transpose if it is linear.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from numfuse.ir.graph import Region, Value, building
from numfuse.ops.collectives import Collect, Share, across_ranks
from numfuse.ops.tables import Tangents
from numfuse.ops.tools import is_inexact
from numfuse.transforms.forward import jvp
from numfuse.transforms.partial_evaluation import partially_evaluate
from numfuse.transforms.transposition import transpose

Pullback = Callable[[Tangents], list[Value | None]]


def vjp(
    region: Region, primals: Sequence[Value], active: Sequence[bool], count: int | None = None
) -> tuple[list[Value], Pullback]:
    """Emit `region(*primals)`, and return its results and what emits its backward pass.

    The pullback takes a cotangent for each of the first `count` results (by default all), and
    gives one for each primal. None is a zero, and is what inactive primals get. It may be called
    any number of times, wherever the results are in scope.
    """
    with building(Region()) as both:
        tangents = [
            both.parameter(primal.type) if on and is_inexact(primal) else None
            for primal, on in zip(primals, active, strict=True)
        ]
        outputs, output_tangents = jvp(region, primals, tangents, count, for_transposing=True)
    results, linear = partially_evaluate(both, outputs, output_tangents)

    def pullback(cotangents: Tangents) -> list[Value | None]:
        pairs = zip(across_ranks(Share, cotangents, results), output_tangents, strict=True)
        found = iter(transpose(linear, [cotangent for cotangent, moves in pairs if moves]))
        own = [next(found, None) if tangent else None for tangent in tangents]
        return across_ranks(Collect, own, primals)

    return results, pullback
