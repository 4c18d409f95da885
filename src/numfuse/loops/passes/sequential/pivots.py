"""Index-set splitting: cuts a loop at the one iteration that writes what all of them read.

Each iteration of `d[i, j] = min(d[i, j], d[i, k] + d[k, j])` reads `d[i, k]`, the *pivot*, which
the iteration `j == k` writes. Those before it are independent, and so are those after it. The loop
becomes a kernel for each side, with that one iteration between them.
"""

from __future__ import annotations

from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.shapes import at_most
from numfuse.loops.ir.expressions import Place, Position, Rewriter, axes_in, stride
from numfuse.loops.ir.program import Kernel, Nest, Program, Repeat, Step
from numfuse.loops.passes.dependence import is_independent
from numfuse.loops.passes.rewriting import Unsuitable, attempt, require, rewrite_steps
from numfuse.loops.passes.straight_line import StraightLine

_SHORT = 15


def split_at_pivots(program: Program) -> Program:
    def split(loop: Repeat) -> list[Step]:
        return _Splitter().steps(loop)

    return rewrite_steps(program, lambda step, _: attempt("splitting", step, split))


class _Splitter(StraightLine):
    def steps(self, loop: Repeat) -> list[Step]:
        require(loop.runs_through and not loop.carried, "it is no plain counted loop")
        require(not at_most(loop.count, _SHORT), "it is short")
        self._scalars[loop.index] = Position(dims.axis(0))
        self._block(loop.body)
        count = dims.maximum(loop.count, 0)
        nest = Nest((count,), self._stores())
        pivots = {
            _turn(store.place, place)
            for store in nest.stores
            for place in nest.loads
            if place.slot is store.place.slot and not axes_in(place.offset)
        }
        pivot = pivots.pop() if len(pivots) == 1 else None
        if pivot is None:
            raise Unsuitable("it has no one pivot")
        # Each side is shown to be independent as if it had no other end.
        for start, size in ((0, pivot), (pivot + 1, count - pivot - 1)):
            require(is_independent([_part(nest, start, size)], 0, 0, ()), "a side is dependent")
        cut, after = (dims.minimum(dims.maximum(at, 0), count) for at in (pivot, pivot + 1))
        spans = (0, cut), (cut, after - cut), (after, count - after)
        parts = (_part(nest, start, size) for start, size in spans if size != 0)
        return [Kernel((part,), origin=loop.origin) for part in parts]


def _turn(written: Place, read: Place) -> Dim | None:
    """The only iteration that can write a fixed element."""
    if written.shape != read.shape or written.indirections or read.indirections:
        return None
    for moving, fixed in zip(written.index, read.index, strict=True):
        if (step := stride(moving, 0)) in (1, -1):
            return (fixed - dims.fill(moving, "i", (0,))) * (1 if step == 1 else -1)
    return None


def _part(nest: Nest, start: Dim, size: Dim) -> Nest:
    if size == 1:
        return nest.rewritten(Rewriter([start]), ())
    return nest.rewritten(Rewriter([start + dims.axis(0)]), (size,))
