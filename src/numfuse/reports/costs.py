"""What `lowered.cost_analysis()` returns."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from numfuse.ir.graph import Node
from numfuse.ir.location import Location
from numfuse.ir.types import OBJECT
from numfuse.loops.ir.program import Callback
from numfuse.ops import build
from numfuse.ops.control import FOREVER
from numfuse.reports.buffers import plan_buffers
from numfuse.reports.inventory import Entry, Inventory, Kind
from numfuse.reports.subject import Subject
from numfuse.reports.wording import clipped, counted, in_bytes, in_flops, short, spans, table


@dataclass(frozen=True)
class KernelCost:
    """Its flops and bytes are for all of its runs in one call."""

    name: str
    kind: str
    title: str
    lines: tuple[Location, ...]  # The costliest first.
    runs: int | None  # None if that depends on data.
    flops: int
    bytes_accessed: int
    temp_bytes: int  # Of all the temporaries that are in use while it runs.
    bytes_sent: int  # To other devices.
    is_exact: bool


@dataclass(frozen=True)
class LoopCost:
    line: Location | None
    trips: int | None  # None if that depends on data, or on a loop around it.


@dataclass(frozen=True, repr=False)
class CostAnalysis:
    """Unless it `is_exact`, something depends on data, and has been estimated.

    Then both sides of a branch count, sizes and loops count as their limits, and those that have
    no limit count as one.
    """

    flops: int
    bytes_accessed: int
    temp_bytes: int
    kernels: int
    is_exact: bool
    per_kernel: tuple[KernelCost, ...]  # With host calls, and the scalar code between kernels.
    loops: tuple[LoopCost, ...]

    @property
    def collectives(self) -> tuple[KernelCost, ...]:
        return tuple(cost for cost in self.per_kernel if cost.kind == Kind.COLLECTIVE)

    @property
    def collective_bytes(self) -> int:
        return sum(cost.bytes_sent for cost in self.per_kernel)

    @property
    def summary(self) -> str:
        sent = f", {in_bytes(self.collective_bytes)} sent" if self.collectives else ""
        return (
            f"{counted(self.kernels, 'kernel')}, {in_flops(self.flops)}, "
            f"{in_bytes(self.bytes_accessed)} moved, {in_bytes(self.temp_bytes)} of temporaries"
            f"{sent}{'' if self.is_exact else ' (estimates: some counts depend on the data)'}"
        )

    def __repr__(self) -> str:
        rows = [["", "runs", "flops", "moved", "temporaries", "lines", "work"]]
        for cost in self.per_kernel:
            mark = "" if cost.is_exact else "~"
            runs = "?" if cost.runs is None else f"{cost.runs:,}"
            amounts = mark + in_flops(cost.flops), mark + in_bytes(cost.bytes_accessed)
            sent = f", sending {in_bytes(cost.bytes_sent)}" if cost.bytes_sent else ""
            texts = clipped(spans(cost.lines), 32), cost.title + sent
            rows.append([cost.name, runs, *amounts, in_bytes(cost.temp_bytes), *texts])
        loops = [f"loop at {short(loop.line)}: {trip_count(loop)}" for loop in self.loops]
        return "\n".join([self.summary, *table(rows, "<>>>><<"), *dict.fromkeys(loops)])


def trip_count(loop: LoopCost) -> str:
    return "its trip count varies" if loop.trips is None else counted(loop.trips, "trip")


def loop_costs(inventory: Inventory) -> Iterator[tuple[Node, LoopCost]]:
    for node in inventory.graph.walk():
        if trips := node.op.trips(node):
            count = inventory.known.dim(trips.limit.dim)
            most = max(count, 0) if isinstance(count, int) and count != FOREVER else None
            runs_through = all(map(build.known, trips.conditions))
            yield node, LoopCost(node.location, most if runs_through else None)


def _bytes_sent(inventory: Inventory, entry: Entry) -> int:
    if entry.kind is not Kind.COLLECTIVE:
        return 0
    assert isinstance(entry.step, Callback)
    node = entry.step.node
    types = [operand.type for operand in node.operands]
    if own := getattr(node.op, "bytes_sent", None):
        return inventory.known.total(own(*types), entry.path).value
    sizes = (type.size * type.dtype.itemsize for type in types if type.dtype != OBJECT)
    return inventory.known.total(sum(sizes), entry.path).value


def costs_of(inventory: Inventory) -> CostAnalysis:
    buffers = plan_buffers(inventory)
    costs = tuple(
        KernelCost(
            name=entry.name,
            kind=entry.kind.value,
            title=entry.title,
            lines=tuple(entry.lines),
            runs=entry.runs.value if entry.runs.is_exact else None,
            flops=entry.flops.value,
            bytes_accessed=entry.bytes.value,
            temp_bytes=buffers.in_use.get(entry, 0),
            bytes_sent=_bytes_sent(inventory, entry),
            is_exact=entry.flops.is_exact and entry.bytes.is_exact,
        )
        for entry in inventory.entries
    )
    return CostAnalysis(
        flops=sum(cost.flops for cost in costs),
        bytes_accessed=sum(cost.bytes_accessed for cost in costs),
        temp_bytes=buffers.total_bytes,
        kernels=sum(entry.kind.is_kernel for entry in inventory.entries),
        is_exact=buffers.is_exact and all(cost.is_exact for cost in costs),
        per_kernel=costs,
        loops=tuple(cost for _, cost in loop_costs(inventory)),
    )


def together(parts: Sequence[CostAnalysis]) -> CostAnalysis:
    """Of programs that run one after another."""
    return CostAnalysis(
        flops=sum(part.flops for part in parts),
        bytes_accessed=sum(part.bytes_accessed for part in parts),
        temp_bytes=max((part.temp_bytes for part in parts), default=0),
        kernels=sum(part.kernels for part in parts),
        is_exact=all(part.is_exact for part in parts),
        per_kernel=tuple(cost for part in parts for cost in part.per_kernel),
        loops=tuple(loop for part in parts for loop in part.loops),
    )


def cost_analysis(subject: Subject) -> CostAnalysis:
    return costs_of(Inventory(subject))
