"""Gives one rank any box of any value, whatever it holds itself."""

from __future__ import annotations

from collections.abc import Sequence

from numfuse.ir.graph import Graph, Region, Value, building
from numfuse.ir.rewrite import Cloner
from numfuse.ops import build
from numfuse.ops.views import Window
from numfuse.transforms.partitioning import layouts, moving, windows
from numfuse.transforms.partitioning.layouts import Box, Boxes, Layout
from numfuse.transforms.partitioning.planning import ShardingPlan
from numfuse.transforms.partitioning.transfers import Channel


class Fetcher(Cloner):
    """Each value's copy is this rank's block of it.

    Every decision is made from the boxes of all ranks, so that all make the same exchanges.
    """

    link: Channel

    def __init__(self, plan: ShardingPlan, rank: int) -> None:
        super().__init__()
        self.plan, self.mesh, self.rank = plan, plan.mesh, rank
        self.regions: dict[Region | Graph, Region] = {}
        # A view of sharded data has no block. Its readers fetch what they need of its base.
        self.views: dict[Value, tuple[Window, Value]] = {}
        self._fetched: dict[Value, list[tuple[Boxes, Value]]] = {}

    def boxes(self, value: Value, layout: Layout | None = None) -> Boxes:
        layout = self.plan[value] if layout is None else layout
        return layouts.boxes_of(self.mesh, layout, value.shape)

    def box(self, value: Value) -> Box:
        return layouts.box_of(self.mesh, self.plan[value], value.shape, self.rank)

    def is_sharded(self, value: Value) -> bool:
        return value in self.views or any(self.plan[value])

    def laid_out(self, value: Value, layout: Layout) -> Value:
        if value not in self.views and layout == self.plan[value]:
            return self.value(value)
        return self.fetch(value, self.boxes(value, layout))

    def wholes(self, values: Sequence[Value]) -> list[Value]:
        return [self.laid_out(value, layouts.whole(value.ndim)) for value in values]

    def fetch(self, value: Value, wanted: Boxes) -> Value:
        """It is emitted in the value's own region, so a loop does not fetch it on every trip."""
        with building(self.regions[value.region]):
            if value in self.views:
                return self.through(*self.views[value], wanted)
            fetched = self._fetched.setdefault(value, [(self.boxes(value), self.value(value))])
            found = next((pair for pair in fetched if moving.covers(pair[0], wanted)), None)
            if found is None:
                layout = self.plan[value]
                boxes = moving.widened(wanted, layout, value.shape)
                block = moving.move(self.link, fetched[0][1], layout, value.shape, boxes, self.dim)
                fetched.append(found := (boxes, block))
            return moving.part(found[1], found[0][self.rank], wanted[self.rank], self.dim)

    def through(self, window: Window, base: Value, wanted: Boxes) -> Value:
        needed = tuple(windows.needed(window, box, base.shape) for box in wanted)
        block = self.fetch(base, needed)
        local = moving.converted(
            windows.local(window, wanted[self.rank], needed[self.rank]), self.dim
        )
        if 0 in local.shape:
            return build.zeros(block.type.with_shape(local.shape))
        return build.view(block, local)
