"""The measured times of one call, by kernel and by line."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from numfuse.ir.location import Location
from numfuse.reports.ceilings import Ceilings
from numfuse.reports.costs import CostAnalysis, costs_of
from numfuse.reports.inventory import Entry, Inventory, Kind
from numfuse.reports.stopwatch import Run

_NOISE = 1.25  # A kernel that moves more than this many times what memory can is in the cache.


@dataclass(frozen=True)
class KernelTime:
    """Over all of its runs in one call. A count is None if it is not known."""

    name: str
    kind: str
    title: str
    lines: tuple[Location, ...]
    seconds: float
    runs: int | None
    flops: int | None
    bytes_accessed: int | None
    peak_flops: float  # In a second, for its dtype.
    is_estimate: bool  # Whether its time is a share of that of a loop, which was timed as one.

    @property
    def gigabytes_per_second(self) -> float | None:
        return _rate(self.bytes_accessed, self.seconds)

    @property
    def gigaflops_per_second(self) -> float | None:
        return _rate(self.flops, self.seconds)

    def limit(self, ceilings: Ceilings) -> str:
        """How near it comes to the ceiling that it is nearest to."""
        moved, flops = self.gigabytes_per_second or 0, self.gigaflops_per_second or 0
        level = "memory" if moved * 1e9 <= _NOISE * ceilings.memory else "cache"
        shares = {level: moved / getattr(ceilings, level), "compute": flops / self.peak_flops}
        name = max(shares, key=shares.__getitem__)
        if not (share := shares[name] * 1e9) or self.kind == Kind.HOST_CALL:
            return ""
        return f"{share:.0%} of {name}" if share <= 1 else f"all of {name}"


def _rate(count: int | None, seconds: float) -> float | None:
    return count / seconds / 1e9 if count is not None and seconds else None


def _sum(counts: Iterable[int | None]) -> int | None:
    counts = list(counts)
    return None if None in counts else sum(filter(None, counts))


def merged(group: Sequence[KernelTime]) -> KernelTime:
    first = group[0]
    return KernelTime(
        first.name + (f" +{len(group) - 1}" if group[1:] else ""),
        first.kind,
        first.title,
        first.lines,
        sum(item.seconds for item in group),
        _sum(item.runs for item in group),
        _sum(item.flops for item in group),
        _sum(item.bytes_accessed for item in group),
        first.peak_flops,
        any(item.is_estimate for item in group),
    )


def rate_text(rate: float | None) -> str:
    return "" if not rate else f"{rate:.0f}" if rate >= 10 else f"{rate:.2g}"


class Timings:
    """What a profile's table and its page both show."""

    def __init__(
        self,
        inventory: Inventory,
        run: Run,
        times: dict[Entry, KernelTime],
        ceilings: Ceilings,
        notes: Sequence[str],
    ) -> None:
        self._inventory, self._run, self._times = inventory, run, times
        self.name = inventory.graph.name
        self.seconds = run.seconds
        self.kernels = tuple(times.values())
        self.ceilings = ceilings
        self.notes = tuple(notes)

    @property
    def kernel_seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

    @functools.cached_property
    def lines(self) -> dict[Location, float]:
        """Seconds, the most first. The lines of a fused kernel share its time by their work."""
        found: dict[Location, float] = collections.defaultdict(float)
        firsts: dict[tuple[str, int], Location] = {}  # A line may hold several functions.
        for entry, kernel in self._times.items():
            for where, share in entry.lines.items():
                found[firsts.setdefault((where.file, where.line), where)] += share * kernel.seconds
        return dict(sorted(found.items(), key=lambda item: -item[1]))

    @functools.cached_property
    def costs(self) -> CostAnalysis:
        return costs_of(self._inventory)
