"""Early exits: `any`, `all`, and `argmax` or `argmin` of bools stop once the answer is known.

A kernel cannot stop its other threads, so a long search runs in rounds, each over four times as
many elements as the last, until one has a hit. `np.argmax(x > 0)` becomes

    while not found:
        found, first = any and argmax of x[start : start + size] > 0
        start, size = start + size, 4 * size

Each row of a search along rows stops by itself: see `backends/codegen/nests.py`.
"""

from __future__ import annotations

from dataclasses import replace

from numfuse.ir import dims
from numfuse.ir.graph import Region, Value
from numfuse.ir.shapes import at_most
from numfuse.ir.sizes import guess
from numfuse.ir.types import BOOL, INDEX, INDEX_SCALAR
from numfuse.loops.ir.expressions import Literal, Load, Place, Position, Slot, combined, negated
from numfuse.loops.ir.kept import ALWAYS, choose
from numfuse.loops.ir.program import Block, Kernel, Nest, Program, Repeat, Step, Store
from numfuse.loops.ir.tiles import counter, cut, is_less, named
from numfuse.loops.passes.rewriting import rewrite_steps
from numfuse.ops.reductions import identity

_FIRST_ROUND = 1 << 13  # Elements.
_GROWTH = 4
_MOST_ROUNDS = 32


def is_a_search(nest: Nest) -> bool:
    """Whether a nest only reduces one bool, so that any term but the identity settles it."""
    first = nest.stores[0]
    return (
        first.value.dtype == BOOL
        and first.combine in ("bitwise_or", "bitwise_and", "maximum", "minimum")
        and all((at.value, at.combine) == (first.value, first.combine) for at in nest.stores)
    )


def search_in_rounds(program: Program) -> Program:
    def rule(step: Step, is_in_loop: bool) -> list[Step] | None:
        if not isinstance(step, Kernel) or len(step.nests) > 1:
            return None
        (nest,) = step.nests
        if len(nest.stores) > 1 or len(nest.reduced) < len(nest.sizes) or not is_a_search(nest):
            return None
        return None if at_most(dims.product(nest.sizes), _GROWTH * _FIRST_ROUND) else _rounds(step)

    return rewrite_steps(program, rule)


def _rounds(kernel: Kernel) -> list[Step]:
    (nest,), (store,) = kernel.nests, kernel.nests[0].stores
    length, steps = dims.maximum(nest.sizes[0], 0), list[Step]()
    start, size, *results = (Value(INDEX_SCALAR, Region()) for _ in range(4))
    start.low = size.low = 0
    taken = named(dims.minimum(size.dim, length - start.dim), 0, None, steps)
    outcome = Place(Slot(BOOL, 1), (), ()) if store.label else store.place
    stores = dict.fromkeys([store, replace(store, place=outcome, label=None)])
    whole = replace(kernel, nests=(nest.with_stores(stores),))
    steps.append(cut(whole, {0: (start.dim, taken)}))
    is_open = Load(outcome) if identity(store.combine or "", BOOL) else negated(Load(outcome))
    again = combined("bitwise_and", is_open, is_less(start.dim + taken, length))
    body = Block(steps, [again, Position(start.dim + taken), Position(_GROWTH * size.dim)])
    first = max(_FIRST_ROUND // max(guess(dims.product(nest.sizes[1:])), 1), 1)
    state = (ALWAYS, Position(0), Position(first)), (start, size), body, tuple(results)
    rounds: list[Step] = [Repeat(_MOST_ROUNDS, counter(_MOST_ROUNDS), *state, is_indivisible=True)]
    if store.label:  # With no hit, the first of all the elements is the answer.
        label = choose(is_open, Literal(0, INDEX), Load(store.place))
        rounds.append(Kernel((Nest((), (Store(store.place, label, origin=store.origin),)),)))
    return rounds
