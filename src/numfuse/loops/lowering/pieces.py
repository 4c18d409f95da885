"""Index-set splitting: reads a joined or padded array without storing it.

An element of `np.concatenate([a, b])` is `a[i]` or `b[i - len(a)]`, by which side of a *border* `i`
is on. The nest that reads it is cut at each border, so that no piece has a test left:

    for i < 3000: y[i] = exp(a[i])
    for i < 2000: y[i + 3000] = exp(b[i])

With a run-time size, the order of the borders may be open: 2 comes before `n - 2` only if `n` is at
least 4. The nest is then cut as for such an `n`. For a shorter axis, scalar loops test each border
at each point.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape, Symbol
from numfuse.ir.graph import Region, Value, primitive, values_in
from numfuse.ir.shapes import at_most
from numfuse.ir.types import BOOL, INDEX_SCALAR, ArrayType
from numfuse.loops.ir.expressions import (
    Apply,
    Expression,
    Place,
    Position,
    Rewriter,
    Scalar,
    axes_in,
    stride,
)
from numfuse.loops.ir.kept import ALWAYS
from numfuse.loops.ir.program import Block, Branch, Kernel, Nest, Repeat, Step
from numfuse.ops.elementwise import Elementwise
from numfuse.ops.fusible import Pointwise

_SHORTEST_AXES = (1, 2, 4, 8, 16, 32, 64)  # What may be assumed of a run-time size.
_MOST_OPEN_PIECES = 32  # Of a nest whose borders have no order, however long its axes are.


@primitive
class _Border(Pointwise):
    """Its second operand where its first is negative, else its third. The other may not exist."""


def either(
    gap: Dim, before: Callable[[], Expression], after: Callable[[], Expression]
) -> Expression:
    """`before()` where `gap` is negative. That has a static step along at most one axis."""
    if at_most(0, gap) or at_most(gap, -1):
        return after() if at_most(0, gap) else before()
    first = before()
    return Apply(_Border(), (Position(gap), first, after()), first.dtype)


def _gap(node: Expression) -> Dim | None:
    if isinstance(node, Apply) and node.op == _Border():
        assert isinstance(node.operands[0], Position)
        return node.operands[0].dim
    return None


def _gaps(nest: Nest) -> list[Dim]:
    return [gap for node in nest.expressions if (gap := _gap(node)) is not None]


def has_borders(nest: Nest) -> bool:
    return bool(_gaps(nest))


def steps_for(nest: Nest) -> list[Step]:
    """Steps without borders that do the same. A nest that has any is neither reduced nor serial."""
    gaps = list(dict.fromkeys(_gaps(nest)))
    if not gaps or 0 in nest.sizes:
        return _kernels([nest])
    if (bounds := _bounds_that_order(nest, gaps)) is None:
        found = list(itertools.islice(_pieces(nest), _MOST_OPEN_PIECES + 1))
        return _kernels(found) if len(found) <= _MOST_OPEN_PIECES else _point_by_point(nest)
    if not bounds:
        return _kernels(list(_pieces(nest)))
    there, back = _stand_ins(bounds)
    cut = _kernels([_renamed(piece, back) for piece in _pieces(_renamed(nest, there))])
    shortfall: Dim = 0
    for size, least in bounds.items():
        shortfall += dims.minimum(size.dim - least, 0)
    return [Branch(_is_negative(shortfall), (Block(_point_by_point(nest)), Block(cut)))]


def _kernels(nests: Sequence[Nest]) -> list[Step]:
    def does_anything(nest: Nest) -> bool:
        free = (size for axis, size in enumerate(nest.sizes) if axis not in nest.reduced)
        return 0 not in free and not all(store.changes_nothing for store in nest.stores)

    return [Kernel((nest,)) for nest in nests if does_anything(nest)]


def _is_negative(dim: Dim) -> Expression:
    return Apply(Elementwise("less"), (Position(dim), Position(0)), BOOL)


def _crossing(gap: Dim) -> tuple[int, Dim, bool]:
    """The axis, the first index at which the sign is no longer the same, and whether it rises."""
    (axis,) = axes_in(gap)
    step, first = stride(gap, axis), dims.fill(gap, "i", {axis: 0})
    assert isinstance(step, int)
    return axis, -(first // step) if step > 0 else first // -step + 1, step > 0


def _bounds_that_order(nest: Nest, gaps: Sequence[Dim]) -> dict[Value, int] | None:
    """The least values of sizes for which all the borders have a known order, if there are any."""
    cuts: dict[int, list[Dim]] = {}
    for axis, cut, _ in (_crossing(gap) for gap in gaps if axes_in(gap)):
        cuts.setdefault(axis, [0, nest.sizes[axis]]).append(cut)
    pairs = (pair for own in cuts.values() for pair in itertools.combinations(set(own), 2))
    claims = [(a - b, b - a) for a, b in pairs]
    claims += [(gap, -1 - gap) for gap in gaps if not axes_in(gap)]
    bounds: dict[Value, int] = {}
    for options in claims:
        sizes = set(values_in(options))
        for least in (0, *_SHORTEST_AXES):
            raised = {size: least for size in sizes if not at_most(least, size.dim)}
            if least and not raised:
                continue
            there, _ = _stand_ins(raised if least else {})
            if any(dims.nonnegative(dims.substitute(claim, there.get)) for claim in options):
                break
        else:
            return None
        for size in raised if least else ():
            bounds[size] = max(least, bounds.get(size, 0))
    return dict(sorted(bounds.items(), key=lambda item: item[0].serial))


def _stand_ins(bounds: Mapping[Value, int]) -> tuple[dict[Symbol, Dim], dict[Symbol, Dim]]:
    """Substitutions to symbols that have these lower bounds, and back."""
    there: dict[Symbol, Dim] = {}
    back: dict[Symbol, Dim] = {}
    for size, least in bounds.items():
        symbol = Symbol(least, size.high)
        there[size], back[symbol] = dims.of(symbol), size.dim
    return there, back


class _Renamer(Rewriter):
    """Replaces symbols in indexes. Shapes stay, as other steps spell them."""

    def __init__(self, names: Mapping[Symbol, Dim]) -> None:
        super().__init__()
        self._names = names

    def dim(self, dim: Dim) -> Dim:
        return dims.substitute(super().dim(dim), self._names.get)


def _renamed(nest: Nest, names: Mapping[Symbol, Dim]) -> Nest:
    renamer = _Renamer(names)
    return nest.rewritten(renamer, tuple(map(renamer.dim, nest.sizes)))


class _Resolver(Rewriter):
    """Moves to a smaller box, and drops the borders that lie outside it, or that it was cut at."""

    def __init__(self, axes: Shape, sizes: Shape, negative: Mapping[Dim, bool]) -> None:
        super().__init__(axes)
        self._corners = (0,) * len(sizes), tuple(size - 1 for size in sizes)
        self._negative = {self.dim(gap): is_negative for gap, is_negative in negative.items()}

    def _copy(self, node: Expression) -> Expression:
        copy = super()._copy(node)
        if (gap := _gap(copy)) is None:
            return copy
        if gap in self._negative:
            return copy.operands[1 if self._negative[gap] else 2]
        ends = [dims.fill(gap, "i", corner) for corner in self._corners]
        if axes_in(gap) and not _crossing(gap)[2]:
            ends.reverse()
        if at_most(0, ends[0]):
            return copy.operands[2]
        return copy.operands[1] if at_most(ends[1], -1) else copy


def _box(nest: Nest, starts: Shape, sizes: Shape, negative: Mapping[Dim, bool]) -> Nest:
    kept = [axis for axis, size in enumerate(sizes) if size != 1]
    axes = tuple(
        start + (dims.axis(kept.index(axis)) if axis in kept else 0)
        for axis, start in enumerate(starts)
    )
    sizes = tuple(sizes[axis] for axis in kept)
    return nest.rewritten(_Resolver(axes, sizes, negative), sizes)


def _pieces(nest: Nest) -> Iterator[Nest]:
    gaps = _gaps(nest)
    if not gaps or 0 in nest.sizes:
        yield nest
        return
    # The outermost axis first, so that the pieces of a band of rows can share a kernel.
    gap = min(reversed(gaps), key=lambda gap: min(axes_in(gap), default=-1))
    if not axes_in(gap):
        # An open test that no axis moves. Each side gets an axis of one point or none.
        held = dims.minimum(dims.maximum(gap + 1, 0), 1)
        for size, is_negative in ((1 - held, True), (held, False)):
            wider = replace(nest, sizes=(*nest.sizes, size))
            yield from _pieces(
                _box(wider, (0,) * len(wider.sizes), wider.sizes, {gap: is_negative})
            )
        return
    axis, cut, is_rising = _crossing(gap)
    size = nest.sizes[axis]
    cut = dims.minimum(dims.maximum(cut, 0), size)
    for start, stop, is_negative in ((0, cut, is_rising), (cut, size, not is_rising)):
        if start != stop:
            starts = tuple(start * (at == axis) for at in range(len(nest.sizes)))
            sizes = (*nest.sizes[:axis], stop - start, *nest.sizes[axis + 1 :])
            yield from _pieces(_box(nest, starts, sizes, {gap: is_negative}))


def _point_by_point(nest: Nest) -> list[Step]:
    """Scalar loops, with a branch for each border."""
    counters = [Value(INDEX_SCALAR, Region()) for _ in nest.sizes]
    point = nest.rewritten(Rewriter([counter.dim for counter in counters]), ())
    brancher = _Brancher()
    steps = [*brancher.steps_for(point), Kernel((point.rewritten(brancher),))]
    written = tuple(dict.fromkeys(store.place.slot for store in nest.stores))
    for counter, size in reversed(list(zip(counters, nest.sizes, strict=True))):
        body = Block(steps, [ALWAYS])
        steps = [Repeat(size, counter, (ALWAYS,), (), body, (), written, is_indivisible=True)]
    return steps


class _Brancher(Rewriter):
    """Copies expressions with the results of branches in place of their outermost borders."""

    def steps_for(self, point: Nest) -> list[Step]:
        places: list[Place] = [store.place for store in point.stores]
        indexes = [symbol.expression for place in places for symbol in place.indirections]
        return self._branches([*(store.value for store in point.stores), *indexes])

    def _branches(self, roots: Sequence[Expression]) -> list[Step]:
        steps: list[Step] = []
        pending, seen = list(roots), set()
        while pending:
            if (node := pending.pop()) in seen:
                continue
            seen.add(node)
            if (gap := _gap(node)) is None:
                pending += node.operands
                continue
            result = Value(ArrayType((), node.dtype), Region())
            before, after = map(_side, node.operands[1:])
            steps.append(Branch(_is_negative(gap), (before, after), (result,)))
            self._copies[node] = Scalar(result)
        return steps


def _side(value: Expression) -> Block:
    brancher = _Brancher()
    return Block(brancher._branches([value]), [brancher.expression(value)])
