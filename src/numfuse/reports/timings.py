"""The measured times of one call, by kernel and by line."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from numfuse.ir.location import Location
from numfuse.reports.breaks import GraphBreak, Survey, Way
from numfuse.reports.ceilings import Ceilings
from numfuse.reports.costs import CostAnalysis, costs_of, together
from numfuse.reports.inventory import Entry, Inventory, Kind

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


class Span(NamedTuple):
    title: str
    kind: str
    lines: tuple[Location, ...]
    start: float  # In seconds, from the start of the call.
    length: float
    track: int = 1


class Timeline(NamedTuple):
    spans: Sequence[Span]
    is_truncated: bool


class Timings:
    """What a profile's table and its page both show.

    A function with graph breaks has a survey, the seconds of the lines that CPython ran, and an
    inventory for each specialisation of each region.
    """

    def __init__(
        self,
        name: str,
        seconds: float,
        inventories: Sequence[Inventory],
        times: dict[Entry, KernelTime],
        timeline: Timeline,
        ceilings: Ceilings,
        notes: Sequence[str],
        survey: Survey | None = None,
        interpreted: Mapping[Location, float] | None = None,
    ) -> None:
        self._inventories, self._times, self._timeline = inventories, times, timeline
        self._survey, self._interpreted = survey, interpreted or {}
        self._entries = [entry for one in inventories for entry in one.entries]
        self._firsts: dict[tuple[str, int], Location] = {}  # A line may hold several functions.
        self.name = name
        self.seconds = seconds
        self.kernels = tuple(times.values())
        self.ceilings = ceilings
        self.notes = tuple(notes)

    @property
    def kernel_seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

    @property
    def python_seconds(self) -> float:
        """Those of the lines that CPython ran, and of host calls."""
        return sum(self.python_lines.values())

    @property
    def native_seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels if kernel.kind != Kind.HOST_CALL)

    @property
    def _outside_seconds(self) -> float:
        return max(self.seconds - self.kernel_seconds - sum(self._interpreted.values()), 0)

    def _by_line(self, *parts: Iterable[tuple[Location, float]]) -> dict[Location, float]:
        found: dict[Location, float] = collections.defaultdict(float)
        for where, seconds in itertools.chain(*parts):
            found[self._firsts.setdefault((where.file, where.line), where)] += seconds
        return dict(sorted(found.items(), key=lambda item: -item[1]))

    def _shares(self, are_host_calls: bool) -> Iterator[tuple[Location, float]]:
        for entry, kernel in self._times.items():
            if (entry.kind is Kind.HOST_CALL) == are_host_calls:
                yield from ((at, share * kernel.seconds) for at, share in entry.lines.items())

    @functools.cached_property
    def native_lines(self) -> dict[Location, float]:
        """Seconds, the most first. The lines of a fused kernel share its time by their work."""
        return self._by_line(self._shares(are_host_calls=False))

    @functools.cached_property
    def python_lines(self) -> dict[Location, float]:
        """A line's seconds take in the libraries that it calls, but not the user's functions."""
        return self._by_line(self._interpreted.items(), self._shares(are_host_calls=True))

    @functools.cached_property
    def lines(self) -> dict[Location, float]:
        """Seconds, the most first, in native code and in Python together."""
        return self._by_line(self.native_lines.items(), self.python_lines.items())

    def _way(self, where: Location) -> Way:
        if where not in self.python_lines:
            return Way.NATIVE
        return Way.BOTH if where in self.native_lines else Way.PYTHON

    @functools.cached_property
    def breaks(self) -> tuple[GraphBreak, ...]:
        """Why lines ran in Python, the costliest reason first. One whole graph has none."""
        return tuple(self._survey.breaks(self._interpreted)) if self._survey else ()

    @functools.cached_property
    def costs(self) -> CostAnalysis:
        """With graph breaks, those of all the regions together."""
        return together([costs_of(inventory) for inventory in self._inventories])
