"""Which box of an array each rank holds."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from numfuse.ir import dims, meshes
from numfuse.ir.dims import Dim, Shape
from numfuse.ir.meshes import Axes, Grid
from numfuse.ops.factors import Factors, Labels


class Split(NamedTuple):
    """Position `k` along the mesh's `axes` holds `cuts[k]:cuts[k + 1]`, which may be empty."""

    axes: Axes
    cuts: tuple[int, ...]


class Portion(NamedTuple):
    """An axis of run-time size is never cut, so its span is the whole of it."""

    start: int
    size: Dim


Layout: TypeAlias = tuple[Split | None, ...]  # For each axis. Other mesh axes hold copies.
Box: TypeAlias = tuple[Portion, ...]
Boxes: TypeAlias = tuple[Box, ...]  # One for each rank.


def whole(ndim: int) -> Layout:
    return (None,) * ndim


def even(mesh: Grid, axes: Axes | None, size: Dim) -> Split | None:
    """As `np.array_split` cuts."""
    if not axes or not isinstance(size, int):
        return None
    count = meshes.count(mesh, axes)
    each, extra = divmod(size, count)
    return Split(axes, tuple(at * each + min(at, extra) for at in range(count + 1)))


def of_spec(mesh: Grid, spec: Iterable[Axes | None], shape: Shape) -> Layout:
    return tuple(even(mesh, axes, size) for axes, size in zip(spec, shape, strict=True))


def axes_of(layout: Iterable[Split | None]) -> tuple[Axes, ...]:
    return tuple(split.axes if split else () for split in layout)


def evened(mesh: Grid, layout: Layout, shape: Shape) -> Layout:
    return of_spec(mesh, axes_of(layout), shape)


def is_free(split: Split, taken: Iterable[Split | None]) -> bool:
    """A mesh axis splits one axis at most."""
    return not any(name in axes for axes in axes_of(taken) for name in split.axes)


def merged(*layouts: Layout) -> Layout:
    """Each split that does not clash with an earlier one."""
    found: list[Split | None] = [None] * len(layouts[0])
    for layout in layouts:
        for axis, split in enumerate(layout):
            if split and not found[axis] and is_free(split, found):
                found[axis] = split
    return tuple(found)


def box_of(mesh: Grid, layout: Layout, shape: Shape, rank: int) -> Box:
    def span(split: Split | None, size: Dim) -> Portion:
        if not split:
            return Portion(0, size)
        at = meshes.position(mesh, rank, split.axes)
        return Portion(split.cuts[at], split.cuts[at + 1] - split.cuts[at])

    return tuple(itertools.starmap(span, zip(layout, shape, strict=True)))


def boxes_of(mesh: Grid, layout: Layout, shape: Shape) -> Boxes:
    return tuple(box_of(mesh, layout, shape, rank) for rank in range(mesh.size))


def sizes(box: Box) -> Shape:
    return tuple(span.size for span in box)


def volume(box: Box) -> Dim:
    return dims.product(sizes(box))


def between(start: int, stop: int, within: Portion) -> Portion:
    """The part of a span of static size that lies from `start` to `stop`."""
    assert isinstance(within.size, int)
    first, last = max(start, within.start), min(stop, within.start + within.size)
    return Portion(first, last - first) if first < last else Portion(0, 0)


def contains(outer: Box, inner: Box) -> bool:
    return 0 in sizes(inner) or all(
        a.start <= b.start and dims.nonnegative(a.start + a.size - b.start - b.size)
        for a, b in zip(outer, inner, strict=True)
    )


Splits: TypeAlias = dict[int, Split]  # By label: see `ops.factors`.


def laid_out(labels: Labels, splits: Splits) -> Layout:
    return tuple(None if label is None else splits.get(label) for label in labels)


def reduced_axes(factors: Factors, splits: Splits) -> Axes:
    """The mesh axes along which ranks hold partial results."""
    reduced = (split for label, split in splits.items() if factors.is_reduced(label))
    return tuple(name for split in reduced for name in split.axes)
