"""Index-set splitting: reads a joined or padded array without storing it.

A nest that reads `np.concatenate([a, b])` has a border (`ir/borders.py`) where `a` ends. It is cut
at each border, so that no piece has a test left:

    for i < 3000: y[i] = exp(a[i])
    for i < 2000: y[i + 3000] = exp(b[i])

With a run-time size, the order of the borders may be open: 2 comes before `n - 2` only if `n` is at
least 4. The nest is then cut as for such an `n`. For a shorter axis, scalar loops test each border
at each point.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape, Symbol
from numfuse.ir.graph import Region, Value, values_in
from numfuse.ir.shapes import at_most
from numfuse.ir.types import BOOL, INDEX_SCALAR, ArrayType
from numfuse.loops.ir.borders import gap_of, gaps_in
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
from numfuse.loops.ir.program import (
    Assign,
    Block,
    Branch,
    Kernel,
    Nest,
    Program,
    Repeat,
    Reserve,
    Step,
    kernels_for,
    slots_of,
)
from numfuse.loops.passes.grouping import merged
from numfuse.loops.passes.rewriting import rewrite_blocks, with_cold_blocks
from numfuse.ops.elementwise import Elementwise

_SHORTEST_AXES = (1, 2, 4, 8, 16, 32, 64)  # What may be assumed of a run-time size.
_MOST_REPEATED = 16  # The cost of a nest with no borders, if each piece is to have its code too.
_MOST_OPEN_PIECES = 32  # Of a nest whose borders have no order, however long its axes are.


def cut_at_borders(program: Program) -> Program:
    return rewrite_blocks(program, _cut)


def _cut(steps: list[Step]) -> list[Step]:
    done: list[Step] = []
    for step in _fused(steps):
        if isinstance(step, Kernel) and gaps_in(step.nests[0]):
            done += _steps_for(step.nests[0])
        elif isinstance(step, Assign) and (side := _side(step.expression)).steps:
            done += [*side.steps, replace(step, expression=side.scalars[0])]
        else:
            done.append(with_cold_blocks(step, _cut))
    return done


def _fused(steps: list[Step]) -> list[Step]:
    """Merge neighbours that will be cut alike, as those for the fields of one simulation are."""
    done: list[Step] = []
    for step in steps:
        done.append(step)
        if not isinstance(step, Kernel) or not gaps_in(step.nests[0]):
            continue
        at = len(done) - 2
        while at >= 0 and isinstance(done[at], Reserve):
            at -= 1
        if at < 0 or not isinstance(last := done[at], Kernel):
            continue
        room = done[at + 1 : -1]
        if set(slots_of(last)).isdisjoint(slot for item in room for slot in slots_of(item)):
            if both := _merged(last.nests[0], step.nests[0]):
                done[at:] = [*room, Kernel((both,))]
    return done


def _merged(first: Nest, second: Nest) -> Nest | None:
    mine, theirs = set(gaps_in(first)), set(gaps_in(second))
    if first.reduced or first.sizes != second.sizes:
        return None
    is_alike = mine == theirs if mine else first.cost <= _MOST_REPEATED
    shared = {place.slot for place in first.places} & {place.slot for place in second.places}
    return merged(first, second) if is_alike and shared else None


def _steps_for(nest: Nest) -> list[Step]:
    """Steps without borders that do the same. A nest that has any is neither reduced nor serial."""
    gaps = list(dict.fromkeys(gaps_in(nest)))
    if (bounds := _bounds_that_order(nest, gaps)) is None:
        found = list(itertools.islice(_pieces(nest), _MOST_OPEN_PIECES + 1))
        return kernels_for(found) if len(found) <= _MOST_OPEN_PIECES else _point_by_point(nest)
    if not bounds:
        return kernels_for(list(_pieces(nest)))
    there, back = _stand_ins(bounds)
    cut = kernels_for([_renamed(piece, back) for piece in _pieces(_renamed(nest, there))])
    shortfall: Dim = 0
    for size, least in bounds.items():
        shortfall += dims.minimum(size.dim - least, 0)
    return [Branch(_is_negative(shortfall), (Block(_point_by_point(nest)), Block(cut)))]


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
        if (gap := gap_of(copy)) is None:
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
    gaps = gaps_in(nest)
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
            if (gap := gap_of(node)) is None:
                pending += node.operands
                continue
            result = Value(ArrayType((), node.dtype), Region())
            before, after = map(_side, node.operands[1:])
            steps.append(Branch(_is_negative(gap), (before, after), (result,)))
            self._copies[node] = Scalar(result)
        return steps


def _side(value: Expression) -> Block:
    brancher = _Brancher()
    steps = brancher._branches([value])
    return Block(steps, [brancher.expression(value) if steps else value])
