"""Cuts a kernel into tiles that fit the cache and that threads can share.

`for i0 < 1000000` becomes `for i0 < 20000`, say, once for each of 50 tiles, with `20000*tile + i0`
as its index. A *sweep* runs some nests over all their tiles. A reduction with few results takes
two: one for a partial result from each tile, and one to combine those.

Tiles depend on shapes alone, so results do not depend on the number of threads.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from numfuse.backends.codegen.llvm.target import Target
from numfuse.backends.codegen.schedule import (
    collapse,
    free_axes,
    transposed_axis,
    vector_axis,
    volume,
)
from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape, Symbol
from numfuse.ir.shapes import at_most, ceiling, offset_of
from numfuse.ir.sizes import follow_inputs, guess, is_likely_at_most
from numfuse.loops.ir.expressions import Place, Rewriter, Slot
from numfuse.loops.ir.program import Kernel, Nest
from numfuse.loops.passes.grouping import long_axes
from numfuse.loops.passes.partial_reductions import rereads_long_arrays, split_reductions

PARALLEL_WORK = 1 << 17  # Below this much `Nest.work`, waking other threads does not pay.
TASK_WORK = 1 << 16
_ROW_BLOCK = 2048  # The elements that each nest of a row kernel does before the next one runs.
_SERIAL_ROWS = 32
_SLIGHT = 100
_FEW_ROWS = 4  # So many may be unrolled together.
_VECTOR_BLOCK = 64
_TRANSPOSED_BLOCK = 64
_MOST_PARTS = 64
_REREAD_PART, _MOST_REREAD_PARTS = 2048, 256
_FEWEST_ROWS_IN_PART = 32
_LARGEST_PARTIAL = 1 << 16


@dataclass(frozen=True)
class Sweep:
    """Nests that run once for each tile. A tile has a number along each of `tiles`."""

    nests: tuple[Nest, ...]
    work: Dim
    tiles: Mapping[Symbol, Dim] = field(default_factory=dict)
    scratch: Mapping[Slot, Shape] = field(default_factory=dict)  # Each thread has its own.
    minor: Collection[int] = ()  # The positions of the nests that deserve little code.


@dataclass(frozen=True)
class Tiling:
    sweeps: tuple[Sweep, ...]
    partials: Mapping[Slot, Shape] = field(default_factory=dict)  # Passed from sweep to sweep.
    small: Sweep | None = None  # Runs instead, if the work turns out to be small.


def is_small(work: Dim) -> bool:
    return at_most(work, PARALLEL_WORK - 1)


def plan(kernel: Kernel, target: Target, is_minor: bool = False) -> Tiling:
    """A kernel that `is_minor` beside its neighbours is not worth the code for threads."""
    if kernel.depth:
        sweep = _by_rows(kernel)
        everything = range(len(sweep.nests))
        return Tiling(
            (dataclasses.replace(sweep, work=0, minor=everything) if is_minor else sweep,)
        )
    nest = collapse(kernel.nests[0])
    if is_minor:
        return Tiling((Sweep((nest,), 0, minor=[0]),))
    whole = Sweep((nest,), nest.work)
    if is_small(nest.work):
        return Tiling((whole,))
    axis = vector_axis(nest, target)
    if _should_split(nest):
        split = _split(nest, axis)
        return split if isinstance(nest.work, int) else dataclasses.replace(split, small=whole)
    cut = _Cut(nest.sizes, _blocks(nest, axis))
    return Tiling((Sweep((cut.apply(nest),), nest.work, cut.tiles),))


class _Cut:
    """Some axes, cut into blocks. Within a tile, such an axis counts from the block's start."""

    def __init__(self, sizes: Shape, blocks: Mapping[int, Dim]) -> None:
        self.tiles: dict[Symbol, Dim] = {}
        self.starts: dict[int, Dim] = {}
        self.sizes: dict[int, Dim] = {}
        for axis, block in sorted(blocks.items()):
            size = sizes[axis]
            if at_most(size, block):
                continue
            tile = Symbol(0)
            self.tiles[tile] = ceiling(size, block)
            start = self.starts[axis] = dims.of(tile) * block
            is_even = dims.exact_quotient(size, block) is not None
            self.sizes[axis] = block if is_even else dims.minimum(block, size - start)

    def axes(self, count: int) -> list[Dim]:
        return [self.starts.get(axis, 0) + dims.axis(axis) for axis in range(count)]

    def apply(self, nest: Nest) -> Nest:
        sizes = tuple(self.sizes.get(axis, size) for axis, size in enumerate(nest.sizes))
        return nest.rewritten(Rewriter(self.axes(len(sizes))), sizes)


def _block_size(size: Dim, wanted: int, multiple: int) -> int:
    """About `wanted`. A divisor of the size is best, since all tiles are then alike."""
    wanted = max(1, wanted)
    rounded = -(-wanted // multiple) * multiple
    if isinstance(size, int):
        for block in range(rounded, min(2 * rounded, rounded + 64 * multiple) + 1, multiple):
            if size % block == 0:
                return block
    return rounded


def _reckoned(size: Dim) -> Dim:
    """A size to choose blocks by. One that may change within a call is not worth a division."""
    likely = max(guess(size), 1)
    is_open = not isinstance(size, int) and follow_inputs([size]) and likely > _FEW_ROWS
    return size if is_open else likely


def _fitting(room: int, each: Dim) -> Dim:
    return room // dims.maximum(each, 1)


def _blocks(nest: Nest, vector: int | None) -> dict[int, Dim]:
    """Blocks of the outer free axes that leave each tile about one task's work."""
    axes = free_axes(nest)
    outer = [axis for axis in axes if not any(at <= axis for at in nest.serial)]
    if vector in outer and (across := transposed_axis(nest, vector)) in outer:
        blocks: dict[int, Dim] = {axis: 1 for axis in outer if axis < min(vector, across)}
        return blocks | {vector: _TRANSPOSED_BLOCK, across: _TRANSPOSED_BLOCK}
    sizes = [_reckoned(size) for size in nest.sizes]
    inner = nest.cost * dims.product(size for at, size in enumerate(sizes) if at not in outer)
    blocks = {}
    for position, axis in reversed(list(enumerate(outer))):
        is_last = guess(inner * sizes[axis]) > TASK_WORK and isinstance(sizes[axis], int)
        if is_last or position == 0 or not isinstance(sizes[axis], int):
            shares_loads = bool(nest.reduced) and axis == outer[-1]
            multiple = _VECTOR_BLOCK if axis == vector else _FEW_ROWS if shares_loads else 1
            if isinstance(inner, int):
                blocks[axis] = _block_size(nest.sizes[axis], TASK_WORK // inner, multiple)
            else:
                blocks[axis] = multiple * dims.maximum(_fitting(TASK_WORK // multiple, inner), 1)
        if is_last:
            return dict.fromkeys(outer[:position], 1) | blocks
        inner *= sizes[axis]
    return blocks


def _should_split(nest: Nest) -> bool:
    """Whether threads should share the first reduced axis, each with a partial result."""
    if not nest.reduced:
        return False
    if rereads_long_arrays(nest):
        return True
    first, results = min(nest.reduced), volume(nest, free_axes(nest))
    if first == 0 and guess(nest.sizes[0]) >= 2 * _FEWEST_ROWS_IN_PART:
        return results <= _LARGEST_PARTIAL
    return results < 8 and guess(nest.sizes[first]) > results


def _split(nest: Nest, vector: int | None) -> Tiling:
    first, free = min(nest.reduced), free_axes(nest)
    size = nest.sizes[first]
    row = nest.cost * volume(nest, (axis for axis in range(len(nest.sizes)) if axis != first))
    multiple = _VECTOR_BLOCK if first == vector else 1
    fewest = _FEWEST_ROWS_IN_PART if first == 0 and vector in free else 1
    shortest = -(-max(fewest, TASK_WORK // row) // multiple) * multiple
    most = _MOST_PARTS
    if rereads_long_arrays(nest):  # A part should stay in the nearest cache for all the rows.
        fitting = _REREAD_PART // volume(nest, range(2, len(nest.sizes)))
        shortest, most = max(fitting // multiple, 1) * multiple, _MOST_REREAD_PARTS
    block = dims.maximum(shortest, ceiling(size, most * multiple) * multiple)
    cut = _Cut(nest.sizes, {first: block})
    if not cut.tiles:
        return Tiling((Sweep((nest,), nest.work),))
    ((tile, count),) = cut.tiles.items()
    shape = (count, *(nest.sizes[axis] for axis in free))
    here = offset_of(shape, [dims.of(tile), *map(dims.axis, free)])
    there = offset_of(shape, [dims.axis(len(free)), *map(dims.axis, range(len(free)))])
    axes = [dims.axis(free.index(at)) if at in free else 0 for at in range(len(nest.sizes))]
    part, finals, slots = split_reductions(cut.apply(nest), here, there, Rewriter(axes))
    final = Nest((*shape[1:], count), finals, frozenset([len(free)]))
    minor = () if isinstance(nest.work, int) else [0]
    sweeps = Sweep((part,), nest.work, cut.tiles), Sweep((final,), final.work, minor=minor)
    return Tiling(sweeps, dict.fromkeys(slots, shape))


def _rows_in_block(nests: Sequence[Nest], axis: int) -> Dim:
    rows = (dims.product(map(_reckoned, nest.sizes[axis + 1 :])) for nest in nests)
    row = functools.reduce(dims.maximum, rows)
    wanted = _ROW_BLOCK // max(guess(row), 1)
    if any(nest.serial == set(range(axis + 1, len(nest.sizes))) for nest in nests if nest.serial):
        wanted = max(wanted, _SERIAL_ROWS)  # Such a nest can only have its vectors across rows.
    elif not isinstance(row, int):
        return dims.maximum(_FEW_ROWS * _fitting(_ROW_BLOCK // _FEW_ROWS, row), 1)
    multiple = _VECTOR_BLOCK if wanted >= _VECTOR_BLOCK else 8 if wanted >= 8 else 1
    return _block_size(nests[0].sizes[axis], wanted, multiple)


def _is_slight(part: Dim, work: Dim) -> bool:
    """Whether a nest of run-time size does little of a kernel's work, as one with no columns."""
    return not isinstance(part, int) and is_likely_at_most(_SLIGHT * part, work)


def _by_rows(kernel: Kernel) -> Sweep:
    """Run all the nests on one block of rows, then go on to the next."""
    nests, sizes = kernel.nests, kernel.nests[0].sizes
    for axis in range(kernel.depth):
        row = max(volume(nest, range(axis + 1, len(nest.sizes))) for nest in nests)
        if row <= _ROW_BLOCK:
            break
    block = _rows_in_block(nests, axis)
    cut = _Cut(sizes, dict.fromkeys(range(axis), 1) | {axis: block})
    rows = block if axis in cut.starts and isinstance(block, int) else sizes[axis]
    rows = dims.minimum(rows, block)
    scratch: dict[Slot, Shape] = {}

    def into_scratch(place: Place) -> Place:
        if place.slot not in kernel.scratch:
            return place
        at = long_axes(place)[axis]
        shape = scratch[place.slot] = (rows, *place.shape[at + 1 :])
        index = (place.index[at] - cut.starts.get(axis, 0), *place.index[at + 1 :])
        return Place(place.slot, shape, index)

    moved = [cut.apply(nest).rewritten(Rewriter(move=into_scratch)) for nest in nests]
    work = sum(nest.work for nest in nests)
    minor = [at for at, nest in enumerate(nests) if _is_slight(nest.work, work)]
    return Sweep(tuple(moved), work, cut.tiles, scratch, minor)
