"""Builds the parallel tile step, `Tiles`: a loop whose iterations threads may run in any order.

Its body is any block. Tiles write different elements of the slots that they share. A *private*
slot passes nothing from tile to tile, so each thread has its own. A *reduction* slot is only ever
combined into, so each tile has its own, which starts at the identity. Those *partials* are then
combined into the slot in the order of the tiles. So a histogram of 80,000 keys is

    tiles s0 < 8, reducing m1 by add:
      kernel:
        for serial i0 < 10000:
          m1[m0[10000*s0 + i0]] = add(m1[m0[10000*s0 + i0]], 1)

The number of tiles must follow from shapes alone if there are reductions, so that results do not
depend on the number of threads. The step is also a valid `Repeat`, which is how it runs on a back
end that has no threads for it. A tile may swap shared slots, but must swap them back.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape
from numfuse.ir.graph import Node, Region, Value
from numfuse.ir.types import BOOL, INDEX_SCALAR
from numfuse.loops.ir.expressions import Apply, Expression, Place, Position, Rewriter, Slot
from numfuse.loops.ir.kept import ALWAYS
from numfuse.loops.ir.program import (
    Assign,
    Block,
    Kernel,
    Reduction,
    Repeat,
    Step,
    Tiles,
    slots_of,
    walk,
    written_slots,
)
from numfuse.ops.elementwise import Elementwise


@dataclass(frozen=True)
class Reordered(Repeat):
    """A loop that does the work of another, in tiles. Reports describe the original."""

    original: Repeat | None = field(default=None, compare=False)


def as_written(loop: Repeat) -> Repeat:
    return (loop.original or loop) if isinstance(loop, Reordered) else loop


def counter(count: Dim) -> Value:
    """A new index for a loop or a tile step."""
    index = Value(INDEX_SCALAR, Region())
    index.low, index.high = 0, count - 1
    return index


def named(dim: Dim, low: Dim | None, high: Dim | None, steps: list[Step]) -> Dim:
    """A scalar for a dimension, which keeps small the indexes that are made from it."""
    if isinstance(dim, int):
        return dim
    value = Value(INDEX_SCALAR, Region())
    value.low, value.high, value.expression = low, high, dim
    steps.append(Assign(value, Position(dim)))
    return dims.of(value)


def is_less(first: Dim, second: Dim) -> Expression:
    return Apply(Elementwise("less"), (Position(first), Position(second)), BOOL)


def cut(kernel: Kernel, ranges: Mapping[int, tuple[Dim, Dim]]) -> Kernel:
    """The kernel on a part of some free axes, each given by its start and length."""
    nests = []
    for nest in kernel.nests:
        starts, sizes = zip(
            *(ranges.get(axis, (0, size)) for axis, size in enumerate(nest.sizes)), strict=True
        )
        back = tuple(dims.axis(axis) - start for axis, start in enumerate(starts))

        def move(place: Place, back: Shape = back) -> Place:
            """Scratch is indexed from the start of the part."""
            if place.slot not in kernel.scratch:
                return place
            return replace(place, index=tuple(dims.fill(at, "i", back) for at in place.index))

        axes = [dims.axis(axis) + start for axis, start in enumerate(starts)]
        nests.append(nest.rewritten(Rewriter(axes, move), sizes))
    return replace(kernel, nests=tuple(nests))


def _written(body: Block, private: Iterable[Slot]) -> tuple[Slot, ...]:
    steps = list(walk(body))
    written = set().union(*map(written_slots, body.steps)).difference(private)
    written.difference_update(*(step.scratch for step in steps if isinstance(step, Kernel)))
    return tuple(dict.fromkeys(at for step in steps for at in slots_of(step) if at in written))


def plain_loop(index: Value, count: Dim, steps: Sequence[Step]) -> Repeat:
    """A loop that stands for operations on whole arrays, and carries no scalars."""
    body = Block(list(steps), [ALWAYS])
    return Repeat(count, index, (ALWAYS,), (), body, (), _written(body, ()), is_indivisible=True)


def tile_step(
    index: Value,
    count: Dim,
    steps: Sequence[Step],
    work: Dim,
    private: Sequence[Slot] = (),
    reductions: Sequence[Reduction] = (),
    origin: Node | None = None,
) -> Tiles:
    """A private slot of run-time size needs a `Reserve` among the steps, as any other does."""
    body, own = Block(list(steps), [ALWAYS]), tuple(private)
    loop = count, index, (ALWAYS,), (), body, (), _written(body, own), origin
    return Tiles(*loop, is_indivisible=True, work=work, private=own, reductions=tuple(reductions))
