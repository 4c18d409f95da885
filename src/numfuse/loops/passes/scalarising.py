"""Writes out the tiniest kernels inside loops as scalar code.

`p += v * dt` on arrays of three becomes three stores with constant indexes. Their elements can then
stay in registers. A vector load would wait for the scalar stores before it to reach the cache.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any

from numfuse.ir.shapes import LONGEST_UNROLLED, static_size
from numfuse.loops.ir.expressions import Expression, Literal, Place, Rewriter, combined
from numfuse.loops.ir.program import Kernel, Nest, Program, Step, Store
from numfuse.loops.passes.rewriting import rewrite_steps
from numfuse.ops.reductions import identity

_MOST_POINTS = 9
_MOST_WORK = 128


def scalarise(program: Program) -> Program:
    def rule(step: Step, is_in_loop: bool) -> list[Step] | None:
        if is_in_loop and isinstance(step, Kernel) and all(map(_is_tiny, step.nests)):
            if all(slot.size is not None for slot in step.scratch):
                return [Kernel((_written_out(nest),)) for nest in step.nests]
        return None

    return rewrite_steps(program, rule)


def _is_tiny(nest: Nest) -> bool:
    points = static_size(nest.sizes)
    if not points or nest.serial or any(store.label for store in nest.stores):
        return False
    is_short = all(size in range(LONGEST_UNROLLED + 1) for size in nest.sizes)
    return is_short and points <= _MOST_POINTS and points * nest.cost <= _MOST_WORK


def _written_out(nest: Nest) -> Nest:
    sizes: Any = nest.sizes
    stores: list[Store] = []
    terms: dict[tuple[Place, str], list[Expression]] = {}
    for point in itertools.product(*map(range, sizes)):
        for store in nest.rewritten(Rewriter(point)).stores:
            if store.combine:
                terms.setdefault((store.place, store.combine), []).append(store.value)
            else:
                stores.append(store)
    origins = {store.place.slot: store.origin for store in nest.stores}
    for (place, combine), values in terms.items():
        start: Expression = Literal(identity(combine, values[0].dtype)[()], values[0].dtype)
        total = functools.reduce(functools.partial(combined, combine), values, start)
        stores.append(Store(place, total, origin=origins[place.slot]))
    return Nest((), tuple(stores))
