"""How splits and boxes pass through index windows and reshapes."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape
from numfuse.ir.meshes import Grid
from numfuse.ir.types import replaced
from numfuse.ops.views import Window
from numfuse.transforms.partitioning import layouts
from numfuse.transforms.partitioning.layouts import Box, Layout, Portion, Split


class _Walk(NamedTuple):
    """Along one axis of a base, step `i` of a view's `axis` reads `step * i + (low to high)`."""

    axis: int | None  # The one with the longest step, or None if the index is fixed.
    step: int
    low: int
    high: int

    def first_from(self, cut: int) -> int:
        """With a positive step, the first whose middle is not before `cut`."""
        return -(((self.low + self.high) // 2 - cut) // self.step)


def _terms(window: Window, base_axis: int) -> tuple[int, dict[int, int]] | None:
    """The start of an index and its step for each axis that moves it, if all that is static."""
    steps = {axis: window.steps(axis)[base_axis] for axis in range(len(window.shape))}
    moving = {axis: step for axis, step in steps.items() if step != 0}
    start = window.start[base_axis]
    numbers = [start, *moving.values(), *(window.shape[axis] for axis in moving)]
    return (start, moving) if all(isinstance(item, int) for item in numbers) else None  # type: ignore[return-value]


def _reach(start: int, steps: dict[int, int], box: Box) -> tuple[int, int]:
    low = high = start
    for axis, step in steps.items():
        first, size = box[axis]
        assert isinstance(size, int)
        ends = step * first, step * (first + size - 1)
        low, high = low + min(ends), high + max(ends)
    return low, high


def _walk(window: Window, base_axis: int) -> _Walk | None:
    if (terms := _terms(window, base_axis)) is None or 0 in window.shape:
        return None
    start, steps = terms
    axis = max(steps, key=lambda at: (abs(steps[at]), window.shape[at]), default=None)
    step = 0 if axis is None else steps.pop(axis)
    return _Walk(axis, step, *_reach(start, steps, tuple(Portion(0, n) for n in window.shape)))


def _clipped(split: Split, inner: list[int], size: Dim) -> Split:
    assert isinstance(size, int)
    return Split(split.axes, (0, *(min(max(cut, 0), size) for cut in inner), size))


def of_view(mesh: Grid, window: Window, base: Layout) -> Layout:
    """The layout in which each element of a view stays on its rank, as far as there is one."""
    found: list[Split | None] = [None] * len(window.shape)
    for base_axis, split in enumerate(base):
        walk = _walk(window, base_axis) if split else None
        if split and walk and walk.axis is not None and not found[walk.axis]:
            size = window.shape[walk.axis]
            if walk.step > 0:
                found[walk.axis] = _clipped(split, [*map(walk.first_from, split.cuts[1:-1])], size)
            else:
                found[walk.axis] = layouts.even(mesh, split.axes, size)
    return tuple(found)


def of_base(mesh: Grid, window: Window, view: Layout, shape: Shape) -> Layout:
    """The other way round from `of_view`, for a base of this shape."""
    found: list[Split | None] = [None] * len(shape)
    for base_axis, size in enumerate(shape):
        walk = _walk(window, base_axis) if any(view) and isinstance(size, int) else None
        split = view[walk.axis] if walk and walk.axis is not None else None
        if split and walk and layouts.is_free(split, found):
            if walk.step > 0:
                start = max(walk.low, (walk.low + walk.high + 1 - walk.step) // 2)
                inner = [walk.step * cut + start for cut in split.cuts[1:-1]]
                found[base_axis] = _clipped(split, inner, size)
            else:
                found[base_axis] = layouts.even(mesh, split.axes, size)
    return tuple(found)


def needed(window: Window, box: Box, shape: Shape) -> Box:
    """A box of the base that holds all that a box of the view reads."""
    if 0 in layouts.sizes(box):
        return (Portion(0, 0),) * len(shape)
    found = []
    for base_axis, size in enumerate(shape):
        if isinstance(size, int) and (terms := _terms(window, base_axis)):
            low, high = _reach(*terms, box)
            found.append(Portion(low, high + 1 - low))
        else:
            found.append(Portion(0, size))
    return tuple(found)


def local(window: Window, box: Box, held: Box) -> Window:
    """A box of the view, as a window on the box `held` of the base."""
    index = window.at([span.start + dims.axis(axis) for axis, span in enumerate(box)])
    moved = [entry - span.start for entry, span in zip(index, held, strict=True)]
    return Window.of(layouts.sizes(box), moved)


def _steps_within(walk: _Walk, start: int, stop: int, size: Dim) -> Portion:
    """The steps that stay between `start` and `stop` altogether."""
    ends = start - walk.low, stop - 1 - walk.high
    first, last = ends if walk.step > 0 else ends[::-1]
    return layouts.between(-(-first // walk.step), last // walk.step + 1, Portion(0, size))


def writable(window: Window, layout: Layout) -> Layout:
    """Those splits of a base under which each rank can write its own box of the window."""

    def fits(base_axis: int, split: Split) -> bool:
        if (walk := _walk(window, base_axis)) is None or walk.axis is None:
            return walk is not None
        size = window.shape[walk.axis]
        blocks = itertools.pairwise(split.cuts)
        return sum(_steps_within(walk, *block, size).size for block in blocks) == size

    return tuple(split if split and fits(at, split) else None for at, split in enumerate(layout))


def written(window: Window, layout: Layout, held: Box) -> Box | None:
    """The box of the window that lands in `held`, under a `writable` layout, if any does."""
    found = tuple(Portion(0, size) for size in window.shape)
    for base_axis, (start, size) in enumerate(held):
        if not layout[base_axis]:
            continue
        walk = _walk(window, base_axis)
        assert walk
        assert isinstance(size, int)
        if walk.axis is None:
            if not start <= walk.low < start + size:
                return None
            continue
        first, count = _steps_within(walk, start, start + size, window.shape[walk.axis])
        assert isinstance(count, int)
        span = layouts.between(first, first + count, found[walk.axis])
        found = replaced(found, walk.axis, span)
    return None if 0 in layouts.sizes(found) else found


class AxisGroup(NamedTuple):
    """Adjacent axes before a reshape and after it, with the same elements. None has size 1."""

    old: list[int]
    new: list[int]


def runs(old: Shape, new: Shape) -> list[AxisGroup]:
    before, after = ([at for at, size in enumerate(shape) if size != 1] for shape in (old, new))
    for length in itertools.product(range(1, len(before) + 1), range(1, len(after) + 1)):
        first = AxisGroup(before[: length[0]], after[: length[1]])
        if length == (len(before), len(after)):
            break
        is_inner = length[0] < len(before) and length[1] < len(after)
        if is_inner and extent(old, first.old) == extent(new, first.new) != 0:
            rest = (
                tuple(1 if at in taken else size for at, size in enumerate(shape))
                for shape, taken in zip((old, new), first, strict=True)
            )
            return [first, *runs(*rest)]
    return [AxisGroup(before, after)]


def extent(shape: Shape, axes: list[int]) -> Dim:
    return dims.product(shape[axis] for axis in axes)


def rows_of(run: AxisGroup, old: Shape, new: Shape) -> tuple[int, int] | None:
    """How many elements a step of the first axis spans on each side, if the run can be cut."""
    total, ones, others = extent(old, run.old), extent(old, run.old[1:]), extent(new, run.new[1:])
    if not (run.old and run.new and isinstance(total, int) and total == extent(new, run.new) != 0):
        return None
    return (ones, others) if isinstance(ones, int) and isinstance(others, int) else None


def of_reshape(old: Shape, new: Shape, layout: Layout) -> Layout:
    """A split passes from the first axis of a run to the first on the other side."""
    found: list[Split | None] = [None] * len(new)
    for run in runs(old, new) if any(layout) else ():
        if (rows := rows_of(run, old, new)) and (split := layout[run.old[0]]):
            inner = [-(-cut * rows[0] // rows[1]) for cut in split.cuts[1:-1]]
            found[run.new[0]] = _clipped(split, inner, new[run.new[0]])
    return tuple(found)
