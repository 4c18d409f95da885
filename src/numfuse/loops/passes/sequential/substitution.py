"""Speeds up loops in which each iteration takes a dot product with what the earlier ones stored.

Forward substitution, `x[j] -= a[j, :j] @ x[:j]`, is one, and so are the rows of a Cholesky or LU
factorisation. A vector load stalls if it covers an element that has only just been stored, and the
lanes must then be folded before the next element is known. So only the older terms are summed in
vectors, which can run ahead. The newest few are added one by one, oldest first.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Symbol
from numfuse.ir.graph import Value
from numfuse.ir.types import ArrayType
from numfuse.loops.ir.expressions import Load, Place, Rewriter, Scalar, combined, stride
from numfuse.loops.ir.kept import ALWAYS
from numfuse.loops.ir.program import (
    Block,
    Kernel,
    Nest,
    Program,
    Repeat,
    Step,
    Store,
    is_scalar_code,
    nests_of,
    walk,
)
from numfuse.loops.ir.tiles import counter
from numfuse.loops.passes.rewriting import attempt, require, rewrite_blocks

_VECTOR_BYTES = 64
_LIGHT_TERM = 6  # In additions. Costlier terms gain more from vectors than they lose by the stall.


def add_newest_terms_last(program: Program) -> Program:
    def rule(steps: list[Step]) -> list[Step]:
        return [new for step in steps for new in attempt("peeling", step, _peeled) or [step]]

    return rewrite_blocks(program, rule)


def _peeled(loop: Repeat) -> list[Step]:
    scalar_code = filter(is_scalar_code, walk(loop.body))
    stored = (store.place for step in scalar_code for n in nests_of(step) for store in n.stores)
    before: dict[Symbol, Dim] = {loop.index: loop.index.dim - 1}
    newest = [Place.flat(at.slot, dims.substitute(at.offset, before.get)) for at in stored]
    steps = [new for step in loop.body.steps for new in _split(step, newest, loop) or [step]]
    require(len(steps) > len(loop.body.steps), "it sums nothing that it has just stored")
    return [replace(loop, body=Block(steps, loop.body.scalars))]


def _split(step: Step, newest: Sequence[Place], loop: Repeat) -> list[Step] | None:
    match step:
        case Kernel((Nest((dims.Expr() as size,), (store,)) as nest,), 0) if store.is_rounded_sum:
            is_last = next(_ends(nest, size, newest), None)
        case _:
            return None
    if is_last is None or nest.cost > _LIGHT_TERM or store.value.dtype.itemsize < 4:
        return None
    lanes = _VECTOR_BYTES // store.value.dtype.itemsize
    old = dims.maximum(size - 1, 0) // lanes * lanes
    index = counter(size - old)
    total, result = (Value(ArrayType((), store.value.dtype), loop.index.region) for _ in range(2))
    start, at = (0, old + index.dim) if is_last else (size - old, size - old - 1 - index.dim)
    older = nest.rewritten(Rewriter([start + dims.axis(0)]), (old,))
    term = Rewriter([at]).expression(store.value)
    body = Block([], [ALWAYS, combined("add", Scalar(total), term)])
    initial = ALWAYS, Load(store.place)
    return [
        replace(step, nests=(older,)),
        Repeat(size - old, index, initial, (total,), body, (result,), is_indivisible=True),
        Kernel((Nest((), (Store(store.place, Scalar(result), origin=store.origin),)),)),
    ]


def _ends(nest: Nest, size: Dim, newest: Sequence[Place]) -> Iterator[bool]:
    """For each vector that ends in a newest element, whether that is its last or its first."""
    for place in (place for place in nest.loads if stride(place.offset, 0) in (1, -1)):
        for is_last, position in ((True, size - 1), (False, 0)):
            if Place.flat(place.slot, dims.fill(place.offset, "i", (position,))) in newest:
                yield is_last
