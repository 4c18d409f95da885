"""Index-set splitting: reads a joined or padded array without storing it.

An element of `np.concatenate([a, b])` is `a[i]` or `b[i - len(a)]`, by which side of a *border* `i`
is on. The nest that reads it is cut at each border, so that no piece has a test left:

    for i < 3000: y[i] = exp(a[i])
    for i < 2000: y[i + 3000] = exp(b[i])
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape
from numfuse.ir.graph import primitive
from numfuse.loops.ir.expressions import Apply, Expression, Position, Rewriter, axes_in, stride
from numfuse.loops.ir.program import Nest
from numfuse.ops.fusible import Pointwise


@primitive
class _Border(Pointwise):
    """Its second operand where its first is negative, else its third. The other may not exist."""


def either(
    gap: Dim, before: Callable[[], Expression], after: Callable[[], Expression]
) -> Expression:
    """`before()` where `gap` is negative. That is a static affine function of at most one axis."""
    if isinstance(gap, int):
        return before() if gap < 0 else after()
    first = before()
    return Apply(_Border(), (Position(gap), first, after()), first.dtype)


def _gap(node: Expression) -> Dim | None:
    if isinstance(node, Apply) and node.op == _Border():
        assert isinstance(node.operands[0], Position)
        return node.operands[0].dim
    return None


def has_borders(nest: Nest) -> bool:
    return any(_gap(node) is not None for node in nest.expressions)


class _Resolver(Rewriter):
    """Moves to a smaller box, and drops the borders that lie outside it."""

    def __init__(self, axes: Shape, sizes: Shape) -> None:
        super().__init__(axes)
        self._corners = (0,) * len(sizes), tuple(size - 1 for size in sizes)

    def _copy(self, node: Expression) -> Expression:
        copy = super()._copy(node)
        if (gap := _gap(copy)) is None:
            return copy
        sides = {dims.nonnegative(dims.fill(gap, "i", corner)) for corner in self._corners}
        return copy.operands[1 + sides.pop()] if len(sides) == 1 else copy


def _box(nest: Nest, starts: Shape, sizes: Shape) -> Nest:
    kept = [axis for axis, size in enumerate(sizes) if size != 1]
    axes = tuple(
        start + (dims.axis(kept.index(axis)) if axis in kept else 0)
        for axis, start in enumerate(starts)
    )
    sizes = tuple(sizes[axis] for axis in kept)
    return nest.rewritten(_Resolver(axes, sizes), sizes)


def pieces(nest: Nest) -> Iterator[Nest]:
    """Nests without borders that do the same. One that has any is neither reduced nor serial."""
    gaps = [gap for node in nest.expressions if (gap := _gap(node)) is not None]
    if not gaps or 0 in nest.sizes:
        yield nest
        return
    # The outermost axis first, so that the pieces of a band of rows can share a kernel.
    gap = min(reversed(gaps), key=lambda gap: min(axes_in(gap)))
    (axis,) = axes_in(gap)
    step, first, size = stride(gap, axis), dims.fill(gap, "i", {axis: 0}), nest.sizes[axis]
    assert isinstance(step, int) and isinstance(first, int) and isinstance(size, int)
    cut = min(max(-(first // step) if step > 0 else first // -step + 1, 0), size)
    for start, stop in ((0, cut), (cut, size)):
        if start < stop:
            starts = tuple(start * (at == axis) for at in range(len(nest.sizes)))
            sizes = (*nest.sizes[:axis], stop - start, *nest.sizes[axis + 1 :])
            yield from pieces(_box(nest, starts, sizes))
