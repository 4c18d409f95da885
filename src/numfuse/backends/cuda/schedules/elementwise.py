"""Nests that reduce nothing: elementwise work, stencils, gathers and transposes."""

from __future__ import annotations

from numfuse.backends.codegen.llvm.builder import Index, Value
from numfuse.backends.codegen.llvm.evaluator import Evaluator
from numfuse.backends.cuda.schedules.walks import (
    Walk,
    finish_points,
    is_contiguous,
    lengths,
    likely,
)
from numfuse.backends.cuda.steps import Launch, launch
from numfuse.backends.cuda.thread import THREADS, WARP, Thread, coordinates, with_symbols
from numfuse.ir import dims
from numfuse.ir.shapes import ceiling
from numfuse.loops.ir.expressions import Place, axis_symbol, stride
from numfuse.loops.ir.program import Kernel, Nest

_TILE = WARP
_PITCH = _TILE + 1  # A column of the tile then lies in 32 different banks.
_SHORTEST_SIDE = 16
_MOST_TILE_BYTES = 40 << 10
_BUSY = 1 << 16  # With fewer steps than this, threads that take several would leave cores idle.


def elementwise(nest: Nest) -> Launch:
    if transposition := Transposition.of(nest):
        tiles = dims.product(transposition.counts)
        return launch("transpose", tiles, transposition.emit, [Kernel((nest,))])
    walk = Walk.across(nest)

    def emit(thread: Thread) -> None:
        walk.run(thread.frame, thread.grid_rank, thread.frame.size(walk.count), thread.grid_size)

    if isinstance(walk.count, int) and walk.count < _BUSY:
        walk.repeats = 1
    blocks = ceiling(walk.count, THREADS * walk.repeats)
    return launch("serial" if nest.serial else "elementwise", blocks, emit, [Kernel((nest,))])


class Transposition:
    """Some loads are contiguous along another axis than the stores. A block reads a tile of each
    by its rows into shared memory, and works from its columns."""

    def __init__(self, nest: Nest, across: int, along: int, staged: list[Place]) -> None:
        self.nest, self.staged, self.tiled = nest, staged, (across, along)
        sizes = enumerate(lengths(nest, range(len(nest.sizes))))
        self.counts = [ceiling(size, _TILE) if axis in self.tiled else size for axis, size in sizes]

    @staticmethod
    def of(nest: Nest) -> Transposition | None:
        axes = [axis for axis, size in enumerate(nest.sizes) if likely(size) >= _SHORTEST_SIDE]
        along = next((axis for axis in axes if is_contiguous(nest.stores[0].place, axis)), None)
        if along is None or nest.serial or nest.reduced:
            return None
        distinct = {(place.slot, place.offset): place for place in nest.loads}.values()
        apart = [
            place
            for place in distinct
            if not place.indirections
            and stride(place.offset, along) not in (None, 0)
            and not is_contiguous(place, along)
        ]
        for across in axes:
            staged = [place for place in apart if is_contiguous(place, across)]
            while sum(at.slot.dtype.itemsize for at in staged) * _TILE * _PITCH > _MOST_TILE_BYTES:
                staged.pop()
            if staged:
                return Transposition(nest, across, along, staged)
        return None

    def emit(self, thread: Thread) -> None:
        builder, frame = thread.builder, thread.frame
        tiles = {at: thread.shared(at.slot.dtype, _TILE * _PITCH) for at in self.staged}
        lane, warp = thread.rank % _TILE, thread.rank // _TILE
        lines = [warp + turn for turn in range(0, _TILE, THREADS // _TILE)]
        with builder.loop(
            thread.block, frame.dim(dims.product(self.counts)), thread.blocks
        ) as loop:
            corner = coordinates(frame, loop.index, self.counts)
            points = [self._point(thread, corner, lane, line)[0] for line in lines]
            for place, tile in tiles.items():
                values = [thread.row(place.slot)[point.dim(place.offset)] for point in points]
                for line, value in zip(lines, values, strict=True):
                    tile[line * _PITCH + lane] = value
            thread.wait()
            for line in lines:
                point, is_inside = self._point(thread, corner, line, lane)
                with builder.if_then(is_inside, likely=True):
                    for place, tile in tiles.items():
                        point.assume_loaded(place, tile[lane * _PITCH + line])
                    finish_points(self.nest, [point])
            thread.wait()

    def _point(
        self, thread: Thread, corner: list[Index], *within: Index
    ) -> tuple[Evaluator, Value]:
        """A point of the tile, or else the nearest one in the nest, and which of those it is."""
        index, tests = list(corner), []
        for axis, step in zip(self.tiled, within, strict=True):
            wanted, size = corner[axis] * _TILE + step, thread.frame.dim(self.nest.sizes[axis])
            index[axis] = thread.builder.minimum(wanted, size - 1)
            tests.append(wanted < size)
        symbols = {axis_symbol(axis): entry for axis, entry in enumerate(index)}
        return Evaluator(with_symbols(thread.frame, symbols)), thread.builder.and_(*tests)
