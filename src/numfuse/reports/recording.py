"""Profiles a call that has graph breaks.

It runs once. A line clock times the lines that CPython runs and each region as a whole, and each
region's code has a stopwatch, which adds up its kernels' times over all of its calls.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from numfuse.backends.cpu.backend import CPU
from numfuse.ir.location import Location
from numfuse.reports import ceilings
from numfuse.reports.breaks import Survey, Way
from numfuse.reports.fusions import copied_inputs
from numfuse.reports.inventory import Entry, Inventory, Kind
from numfuse.reports.line_clock import COMPILING, Lap, LineClock
from numfuse.reports.measuring import ESTIMATES, kernel_times, spans_of
from numfuse.reports.profiles import Profile
from numfuse.reports.stopwatch import MOST_EVENTS, Run, Stopwatch
from numfuse.reports.subject import Subject
from numfuse.reports.timings import KernelTime, Span, Timeline
from numfuse.reports.trips import Count, Known
from numfuse.reports.wording import counted, in_seconds, short

_NOTABLE_SHARE = 0.1
_MOST_NAMED = 3


class _TimedCode:
    """One specialisation of a region. Its inventory holds for any numbers that it is given."""

    def __init__(self, subject: Subject, numbers: collections.Counter[str]) -> None:
        backend = subject.backend
        backend = backend if isinstance(backend, CPU) else CPU(fast_math=subject.fast_math)
        self.copies, self._scalars = copied_inputs(subject), subject.scalars(subject.graph)
        self.inventory = Inventory(dataclasses.replace(subject, items=()), backend, numbers)
        self.watch = Stopwatch(self.inventory, backend)

    def read(self) -> tuple[Run, dict[Entry, KernelTime]]:
        watch, inventory = self.watch, self.inventory
        run, calls = watch.read([(0, watch.written())]), Count(watch.calls)
        known = Known(inventory.graph, self._scalars) if calls.value == 1 else inventory.known
        for entry in inventory.entries:
            entry.runs = known.total(1, entry.path).times(calls)
            if entry.kind not in (Kind.SCALARS, Kind.SCALAR_LOOP):
                entry.flops = known.total(entry.work.flops, entry.path)
                entry.bytes = known.total(entry.work.bytes, entry.path)
            entry.flops, entry.bytes = entry.flops.times(calls), entry.bytes.times(calls)
        return run, kernel_times(watch, run, ceilings.measured())


@dataclass(eq=False)
class RegionAccount:
    """Of a region, or of another compiled function that a driver calls."""

    where: Location
    codes: list[_TimedCode] = field(default_factory=list)
    is_compiled: bool = False
    is_python: bool = False  # Whether CPython ran the function whole, with no probes.


class Recording:
    def __init__(self) -> None:
        self.clock = LineClock()
        self._numbers = collections.Counter[str]()

    def timed(self, account: RegionAccount, subject: Subject) -> CPU:
        """A back end that compiles the subject with a stopwatch."""
        account.codes.append(code := _TimedCode(subject, self._numbers))
        return code.watch.backend

    def profile(self, name: str, survey: Survey) -> Profile:
        seconds = self.clock.seconds()
        compiling = seconds.pop(COMPILING, 0)
        python: dict[Location, float] = collections.defaultdict(float)
        for account, spent in seconds.items():
            if where := _python_line(account):
                python[where] += spent
        regions = {one: spent for one, spent in seconds.items() if isinstance(one, RegionAccount)}
        codes: list[_TimedCode] = []
        runs: list[Run] = []
        times: dict[Entry, KernelTime] = {}
        for account, spent in regions.items():
            read = {code: code.read() for code in account.codes if code.watch.calls}
            own = {entry: time for _, found in read.values() for entry, time in found.items()}
            # Calls on several threads at once share their time.
            clocks = sum(run.clock_seconds for run, _ in read.values())
            scale = min(spent / (clocks + sum(time.seconds for time in own.values()) or 1), 1)
            seconds[account] -= clocks * scale
            times |= {
                at: dataclasses.replace(t, seconds=t.seconds * scale) for at, t in own.items()
            }
            codes += read
            runs += [run for run, _ in read.values()]
        total = sum(seconds.values())
        outside = total - sum(python.values()) - sum(time.seconds for time in times.values())
        notes = [
            "It has graph breaks, so it ran once, and its effects happened once.",
            f"The times leave out {in_seconds(compiling)} of compiling, as a warm call would.",
        ]
        if self.clock.threads > 1:
            threads = counted(self.clock.threads - 1, "other thread")
            notes.append(f"The lines of {threads} share the time for which the caller waited.")
        notes += [ESTIMATES] if any(time.is_estimate for time in times.values()) else []
        if codes and outside > _NOTABLE_SHARE * total:
            notes += [f"{text}." for code in codes for text in code.copies][:_MOST_NAMED]
        timeline = self._timeline(runs)
        inventories, peaks = [code.inventory for code in codes], ceilings.measured()
        return Profile(name, total, inventories, times, timeline, peaks, notes, survey, python)

    def _timeline(self, runs: list[Run]) -> Timeline:
        laps = [Lap(*event) for event in tuple(self.clock.events)]
        origin = min(lap.start for lap in laps)
        found = list(_spans(laps, origin))
        for run in runs:  # On a track of their own, since the stopwatch knows no threads.
            shift = (run.origin - origin) / 1e9
            found += [one._replace(start=one.start + shift, track=0) for one in spans_of(run)]
        return Timeline(found, len(laps) >= MOST_EVENTS or any(run.is_truncated for run in runs))


def _python_line(account: Hashable) -> Location | None:
    if isinstance(account, RegionAccount):
        return account.where if account.is_python else None
    return Location(*account) if isinstance(account, tuple) else None


def _spans(laps: list[Lap], origin: int) -> Iterator[Span]:
    for account, thread, start, end in laps:
        moments = (start - origin) / 1e9, (end - start) / 1e9
        if where := _python_line(account):
            yield Span(short(where), Way.PYTHON, (where,), *moments, thread + 1)
        elif isinstance(account, RegionAccount) and account.is_compiled:
            title = f"region at {short(account.where)}"
            yield Span(title, "region", (account.where,), *moments, thread + 1)
        elif account is COMPILING:
            yield Span(COMPILING, COMPILING, (), *moments, thread + 1)
