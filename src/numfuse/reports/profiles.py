"""What `numfuse.profile` returns."""

from __future__ import annotations

import collections
import functools
import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from numfuse.ir.location import Location
from numfuse.reports.ceilings import Ceilings
from numfuse.reports.costs import CostAnalysis, costs_of
from numfuse.reports.inventory import Entry, Inventory, Kind, alike
from numfuse.reports.stopwatch import MOST_EVENTS, Run
from numfuse.reports.wording import clipped, in_seconds, short, source, spans, table

_MOST_ROWS = 15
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


class Profile:
    """Where the time of one call went. It prints as a table, and a notebook shows it as a page."""

    __module__ = "numfuse"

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

    def _share(self, seconds: float) -> str:
        return f"{seconds / (self.seconds or 1):.1%}"

    def __repr__(self) -> str:
        heads = [f"{self.name}: {in_seconds(self.seconds)} a call", *self.notes]
        if not self.kernels:
            return "\n".join(heads)
        heads.insert(1, f"This machine: {self.ceilings}.")
        return "\n".join([*heads, "", *self._line_table(), "", *self._kernel_table()])

    def _line_table(self) -> list[str]:
        rows, items = [["time", "share", "line", ""]], list(self.lines.items())
        for where, seconds in items[:_MOST_ROWS]:
            text = clipped(source(where), 72)
            rows.append([in_seconds(seconds), self._share(seconds), short(where), text])
        if rest := [seconds for _, seconds in items[_MOST_ROWS:]]:
            rows.append([in_seconds(sum(rest)), self._share(sum(rest)), f"{len(rest)} more", ""])
        return table(rows, ">><<")

    def _kernel_table(self) -> list[str]:
        groups = (merged([self._times[entry] for entry in group]) for group in alike(self._times))
        kernels = sorted(groups, key=lambda kernel: -kernel.seconds)
        rows = [["time", "share", "kernel", "runs", "GB/s", "GFLOP/s", "ceiling", "lines", "work"]]
        for kernel in kernels[:_MOST_ROWS]:
            rows.append(
                [
                    "~" * kernel.is_estimate + in_seconds(kernel.seconds),
                    self._share(kernel.seconds),
                    kernel.name,
                    "?" if kernel.runs is None else f"{kernel.runs:,}",
                    rate_text(kernel.gigabytes_per_second),
                    rate_text(kernel.gigaflops_per_second),
                    kernel.limit(self.ceilings),
                    clipped(spans(kernel.lines), 24),
                    clipped(kernel.title, 56),
                ]
            )
        rest = kernels[_MOST_ROWS:]
        others = [(sum(kernel.seconds for kernel in rest), f"{len(rest)} more")] if rest else []
        others.append((max(self.seconds - self.kernel_seconds, 0), "outside kernels"))
        rows += [[in_seconds(time), self._share(time), *[""] * 6, text] for time, text in others]
        return table(rows, ">><>>>><<")

    def to_chrome_trace(self, path: str | os.PathLike[str]) -> Path:
        """Write the call's timeline as JSON, which Perfetto and chrome://tracing open."""
        place = {"pid": 1, "tid": 1}
        spent = [event for event in self._run.events if event[0].step]
        end = max([self.seconds, *(start + length for _, start, length in spent)])
        notes = list(self.notes)
        notes += [f"Only the first {MOST_EVENTS:,} events are here."] * self._run.is_truncated
        events = [
            {"name": "process_name", "ph": "M", **place, "args": {"name": "numfuse"}},
            {"name": self.name, "ph": "X", "ts": 0, "dur": _microseconds(end) + 0.001, **place}
            | {"args": {"notes": " ".join(notes)}},
        ]
        for entry, start, length in spent:
            details = {
                "lines": spans(entry.lines),
                "source": [source(at) for at in entry.lines][:8],
            }
            span = {"ts": _microseconds(start), "dur": _microseconds(length)}
            title = f"{entry.name} {entry.title}".strip()
            events.append(
                {"name": title, "cat": entry.kind, "ph": "X", **span, **place, "args": details}
            )
        Path(path).write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}))
        return Path(path)

    def to_html(self, path: str | os.PathLike[str]) -> Path:
        """Write one page that needs no other file and no network. Needs the `report` extra."""
        Path(path).write_text(self._page, encoding="utf-8")
        return Path(path)

    @functools.cached_property
    def _page(self) -> str:
        from numfuse.reports.page.document import page

        return page(self)

    def _repr_html_(self) -> str | None:
        """Without the extra, a notebook falls back on the table."""
        try:
            from numfuse.reports.page.document import framed
        except ModuleNotFoundError:
            return None
        return framed(self._page)


def _microseconds(seconds: float) -> float:
    return round(seconds * 1e6, 3)
