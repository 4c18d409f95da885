"""The one way in which sharded data moves: each rank names a box, and gets what it lacks of it.

A slice, a halo exchange, an all-to-all and an all-gather differ only in the boxes.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

from numfuse.ir import meshes
from numfuse.ir.dims import Dim, Shape
from numfuse.ir.graph import Value
from numfuse.ir.meshes import Grid
from numfuse.ops import build
from numfuse.ops.sources import Undefined
from numfuse.ops.views import Window
from numfuse.transforms.partitioning import layouts, windows
from numfuse.transforms.partitioning.layouts import Box, Boxes, Layout, Portion
from numfuse.transforms.partitioning.transfers import Channel

Convert = Callable[[Dim], Dim]  # From the whole graph's dimensions to the rank's.


def covers(held: Boxes, wanted: Boxes) -> bool:
    return all(map(layouts.contains, held, wanted))


def converted(window: Window, convert: Convert) -> Window:
    return Window.of([*map(convert, window.shape)], [*map(convert, window.index)])


def part(block: Value, held: Box, wanted: Box, convert: Convert) -> Value:
    """A box within the one that `block` holds."""
    if held == wanted:
        return block
    type = block.type.with_shape(tuple(map(convert, layouts.sizes(wanted))))
    if block.producer and isinstance(block.producer.op, Undefined):
        return Undefined(type)()
    if 0 in type.shape:
        return build.zeros(type)
    identity = Window(layouts.sizes(wanted), Window.whole((2,) * len(held)).index)
    return build.view(block, converted(windows.local(identity, wanted, held), convert))


def widened(wanted: Boxes, layout: Layout, shape: Shape) -> Boxes:
    """Whole rows where most of each is wanted, so that a stencil's points share one halo."""

    def widen(span: Portion, is_split: object, size: Dim) -> Portion:
        is_most = isinstance(size, int) and isinstance(span.size, int) and 2 * span.size > size
        return Portion(0, size) if is_most and not is_split else span

    return tuple(tuple(map(widen, box, layout, shape)) for box in wanted)


def _pieces(mesh: Grid, layout: Layout, rank: int, box: Box) -> Iterator[tuple[int, Box]]:
    """A box, cut where blocks meet, with the nearest rank that holds each piece. In C order."""
    if 0 in layouts.sizes(box):
        return
    choices = []
    for span, split in zip(box, layout, strict=True):
        blocks = itertools.pairwise(split.cuts) if split else ()
        spans = [layouts.between(*block, span) for block in blocks] or [span]
        choices.append([(at, each) for at, each in enumerate(spans) if each.size != 0])
    for choice in itertools.product(*choices):
        owner = rank
        for axes, (at, _) in zip(layouts.axes_of(layout), choice, strict=True):
            owner = meshes.moved(mesh, owner, axes, at)
        yield owner, tuple(span for _, span in choice)


def _assembled(pieces: list[tuple[Box, Value]], axis: int = 0) -> Value:
    if len(pieces) == 1:
        return pieces[0][1]
    slabs = itertools.groupby(pieces, lambda piece: piece[0][axis])
    return build.concatenate([_assembled(list(slab), axis + 1) for _, slab in slabs], axis)


def _kind(layout: Layout, shape: Shape, held: Boxes, wanted: Boxes, senders: int) -> str:
    def reach(have: Portion, want: Portion) -> Dim:
        return max(have.start - want.start, want.start + want.size - have.start - have.size)  # type: ignore[type-var]

    split = [axis for axis, each in enumerate(layout) if each]
    if any(all(box[axis].size == shape[axis] for box in wanted) for axis in split):
        return "all-gather" if len(set(wanted)) < len(set(held)) else "all-to-all"
    if senders == 1 and len(set(wanted)) == 1:
        return "broadcast"
    is_near = all(
        2 * reach(have[axis], want[axis]) <= max(have[axis].size, 2) or want[axis].size == 1  # type: ignore[operator,type-var]
        for have, want in zip(held, wanted, strict=True)
        for axis in split
        if 0 not in layouts.sizes(want)
    )
    return "halo exchange" if is_near else "all-to-all"


def move(
    link: Channel, block: Value, layout: Layout, shape: Shape, wanted: Boxes, convert: Convert
) -> Value:
    """This rank's wanted box of an array of this shape, of which it holds `block`."""
    mesh, rank = link.mesh, link.rank
    held = layouts.boxes_of(mesh, layout, shape)
    pieces = [dict(_pieces(mesh, layout, each, box)) for each, box in enumerate(wanted)]
    sent: dict[int, Dim] = {}
    for target, sources in enumerate(pieces):
        for source in sources.keys() - {target}:
            sent[source] = sent.get(source, 0) + layouts.volume(sources[source])
    mine = {target: sources[rank] for target, sources in enumerate(pieces) if rank in sources}
    parts = {box: part(block, held[rank], box, convert) for box in dict.fromkeys(mine.values())}
    outgoing = {target: parts[box] for target, box in mine.items() if target != rank}
    incoming = {
        source: tuple(map(convert, layouts.sizes(box)))
        for source, box in pieces[rank].items()
        if source != rank
    }
    counts = [sent[source] for source in sorted(sent)]
    most = max(counts) if all(isinstance(count, int) for count in counts) else counts[0]  # type: ignore[type-var]
    kind = _kind(layout, shape, held, wanted, len(sent))
    axes = tuple(itertools.chain(*layouts.axes_of(layout)))
    got = link.exchange(kind, axes, outgoing, incoming, block.dtype, convert(most))
    if not pieces[rank]:
        return part(block, held[rank], wanted[rank], convert)
    return _assembled(
        [(box, got.get(source) or parts[box]) for source, box in pieces[rank].items()]
    )
