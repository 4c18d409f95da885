"""What `numfuse.profile` returns."""

from __future__ import annotations

import functools
import json
import os
from pathlib import Path

from numfuse.reports.inventory import alike
from numfuse.reports.stopwatch import MOST_EVENTS
from numfuse.reports.timings import Timings, merged, rate_text
from numfuse.reports.wording import clipped, in_seconds, short, source, spans, table

_MOST_ROWS = 15


class Profile(Timings):
    """Where the time of one call went. It prints as a table, and a notebook shows it as a page."""

    __module__ = "numfuse"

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
                    ("~" if kernel.is_estimate else "") + in_seconds(kernel.seconds),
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
        if self._run.is_truncated:
            notes.append(f"Only the first {MOST_EVENTS:,} events are here.")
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
