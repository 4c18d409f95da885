"""What `numfuse.profile` returns."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Iterator
from pathlib import Path

from numfuse.reports.breaks import WHY, described
from numfuse.reports.inventory import alike
from numfuse.reports.stopwatch import MOST_EVENTS
from numfuse.reports.timings import Timings, merged, rate_text
from numfuse.reports.wording import clipped, in_seconds, short, source, spans, table

_MOST_ROWS, _MOST_CAUSES = 15, 8


class Profile(Timings):
    """Where the time of one call went. It prints as a table, and a notebook shows it as a page."""

    __module__ = "numfuse"

    def _share(self, seconds: float) -> str:
        return f"{seconds / (self.seconds or 1):.1%}"

    def __repr__(self) -> str:
        head = f"{self.name}: {in_seconds(self.seconds)} a call"
        if self._survey:
            shares = self.native_seconds, self.python_seconds, self._outside_seconds
            head += ". It is {} native, {} Python and {} passing between them.".format(
                *map(self._share, shares)
            )
        machine = [f"This machine: {self.ceilings}."] if self.kernels else []
        parts = [
            [head, *machine, *self.notes],
            self._line_table() if self.lines else [],
            [WHY, *self._causes()] if self.breaks else [],
            self._kernel_table() if self.kernels else [],
        ]
        return "\n\n".join("\n".join(part) for part in parts if part)

    def _line_table(self) -> list[str]:
        rows, items = [["time", "share", "runs in", "line", ""]], list(self.lines.items())
        for where, seconds in items[:_MOST_ROWS]:
            texts = self._way(where), short(where), clipped(source(where), 72)
            rows.append([in_seconds(seconds), self._share(seconds), *texts])
        if rest := [seconds for _, seconds in items[_MOST_ROWS:]]:
            more = f"{len(rest)} more"
            rows.append([in_seconds(sum(rest)), self._share(sum(rest)), "", more, ""])
        if not self.python_lines:
            return table([[*row[:2], *row[3:]] for row in rows], ">><<")
        return table(rows, ">><<<")

    def _causes(self) -> Iterator[str]:
        shown, rest = self.breaks[:_MOST_CAUSES], self.breaks[_MOST_CAUSES:]
        yield from described(shown, lambda one: f"{self._share(one.seconds):>6}  ")
        if rest:
            share = self._share(sum(one.seconds for one in rest))
            yield f"{share:>6}  {len(rest)} more, in the profile's `breaks`"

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
        if self._survey:
            others.append((self._outside_seconds, "passing between Python and native code"))
            others.append((sum(self._interpreted.values()), "lines that run in Python"))
        else:
            others.append((self._outside_seconds, "outside kernels"))
        rows += [[in_seconds(time), self._share(time), *[""] * 6, text] for time, text in others]
        return table(rows, ">><>>>><<")

    def to_chrome_trace(self, path: str | os.PathLike[str]) -> Path:
        """Write the call's timeline as JSON, which Perfetto and chrome://tracing open."""
        place = {"pid": 1, "tid": 1}
        spent, is_truncated = self._timeline
        end = max([self.seconds, *(span.start + span.length for span in spent)])
        notes = list(self.notes)
        if is_truncated:
            notes.append(f"Only the first {MOST_EVENTS:,} events are here.")
        events = [
            {"name": "process_name", "ph": "M", **place, "args": {"name": "numfuse"}},
            {"name": self.name, "ph": "X", "ts": 0, "dur": _microseconds(end) + 0.001, **place}
            | {"args": {"notes": " ".join(notes)}},
        ]
        for title, kind, lines, start, length, track in spent:
            details = {"lines": spans(lines), "source": [source(at) for at in lines][:8]}
            span = {"ts": _microseconds(start), "dur": _microseconds(length), **place, "tid": track}
            events.append({"name": title, "cat": kind, "ph": "X", **span, "args": details})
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
