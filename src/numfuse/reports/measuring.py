"""Runs a function under the stopwatch, on copies of what it writes."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from numfuse.backends.cpu.backend import CPU
from numfuse.backends.protocol import Executable
from numfuse.ir.types import Array
from numfuse.reports import ceilings
from numfuse.reports.copies import on_host, private_items
from numfuse.reports.fusions import copied_inputs
from numfuse.reports.inventory import Entry, Inventory
from numfuse.reports.profiles import Profile
from numfuse.reports.snapshots import Snapshot
from numfuse.reports.stopwatch import Reading, Record, Run, Stopwatch
from numfuse.reports.subject import Subject
from numfuse.reports.timings import KernelTime, Span, Timeline
from numfuse.reports.trips import Count
from numfuse.reports.wording import counted, in_seconds

_SECONDS = 0.25  # For the runs of one measurement.
_LONG_RUN = 2.0  # In seconds. So long a run gains nothing from a warm cache.
_FEWEST_RUNS, _MOST_RUNS = 3, 101
_RUNS_ON_MESH = 5
# Time that no kernel accounts for gets a note if it is more than both.
_NOTABLE_SHARE, _NOTABLE_SECONDS = 0.1, 2e-4
_MOST_NAMED = 3
ESTIMATES = "~ marks a share, by work, of a loop that was timed as a whole."
_Outcome = TypeVar("_Outcome")


def repeated(run: Callable[[], _Outcome], subject: Subject) -> list[_Outcome]:
    """The outcomes of enough runs for a median. The first only warms up, unless it is long."""
    start = time.perf_counter()
    outcomes = [run()]
    if subject.has_effects:
        return outcomes
    if subject.is_shared:  # MPI's ranks must make the same calls, whatever their clocks say.
        return [run() for _ in range(_RUNS_ON_MESH)]
    if time.perf_counter() - start < _LONG_RUN:
        outcomes, deadline = [run() for _ in range(_FEWEST_RUNS)], time.perf_counter() + _SECONDS
        while len(outcomes) < _MOST_RUNS and time.perf_counter() < deadline:
            outcomes.append(run())
    return outcomes


class _Rehearsal:
    """Makes the call with any executable, each time from the user's values, and undoes it."""

    def __init__(self, subject: Subject, is_for_host: bool) -> None:
        self._program = subject.program
        self._items = private_items(subject.program, subject.items, is_for_host)
        self._snapshot = Snapshot(subject.program, self._items)

    def seconds(self, executable: Executable) -> float:
        """With those that Python takes to prepare the arguments and to build the result."""
        try:
            start = time.perf_counter()
            result = self._program.run(executable, self._items)
            seconds = time.perf_counter() - start
            del result  # Freeing it is no part of the call.
            return seconds
        finally:
            self._snapshot.restore()


def _whole_call(subject: Subject) -> float:
    executable, rehearsal = subject.compile(), _Rehearsal(subject, is_for_host=False)

    def finished(arguments: Sequence[Array]) -> Sequence[Array]:
        results = executable(arguments)
        for result in results[-1:]:
            on_host(result)  # A device may still be at work until a result is asked for.
        return results

    return statistics.median(repeated(lambda: rehearsal.seconds(finished), subject))


class Profiler:
    """Times the CPU back end's kernels, whichever back end the subject has."""

    def __init__(self, subject: Subject) -> None:
        backend = subject.backend
        backend = backend if isinstance(backend, CPU) else CPU(fast_math=subject.fast_math)
        self._inventory, self._peaks = Inventory(subject, backend), ceilings.measured()
        self._watch = Stopwatch(self._inventory, backend)
        self._rehearsal = _Rehearsal(subject, is_for_host=True)

    def run(self) -> Record:
        return self._watch.run(self._rehearsal.seconds)

    def profile(self, records: Sequence[Record], notes: Sequence[str] = ()) -> Profile:
        inventory, peaks, run = self._inventory, self._peaks, self._watch.read(records)
        times = kernel_times(self._watch, run, peaks)
        which = f"Medians of {len(records)} runs" if records[1:] else "One run"
        notes = [f"{which}, on {counted(peaks.threads, 'thread')}.", *notes]
        if any(kernel.is_estimate for kernel in times.values()):
            notes.append(ESTIMATES)
        whole = statistics.median(seconds for seconds, _ in records)
        if whole - run.seconds > max(_NOTABLE_SHARE * run.seconds, _NOTABLE_SECONDS):
            notes.append(f"With interruptions and the clock, a run took {in_seconds(whole)}.")
        outside = run.seconds - sum(kernel.seconds for kernel in times.values())
        if outside > max(_NOTABLE_SHARE * run.seconds, _NOTABLE_SECONDS):
            share = f"{outside / run.seconds:.0%} of the call is outside kernels"
            notes.append(f"{share}, where Python prepares the arguments and builds the result.")
            notes += [f"{text}." for text in copied_inputs(inventory.subject)[:_MOST_NAMED]]
        timeline = Timeline(list(spans_of(run)), run.is_truncated)
        name = inventory.graph.name
        return Profile(name, run.seconds, [inventory], times, timeline, peaks, notes)


def measure(subject: Subject) -> Profile:
    if subject.is_shared:
        note = "On a mesh, only whole calls are timed. `explain` lists kernels and collectives."
        inventory, seconds = Inventory(subject), _whole_call(subject)
        name, timeline = inventory.graph.name, Timeline([], False)
        return Profile(name, seconds, [inventory], {}, timeline, ceilings.measured(), [note])
    once = subject.has_effects
    note = "It has host calls, so it ran once, cold, and their effects happened once."
    notes = [note] if once else []
    if not isinstance(subject.backend, CPU):
        name = type(subject.backend).__name__
        note = f"These are the CPU back end's times. {name}'s kernels cannot be timed"
        if not once:
            note += f", but its whole call takes {in_seconds(_whole_call(subject))}, with transfers"
        notes.append(f"{note}.")
    profiler = Profiler(subject)
    return profiler.profile(repeated(profiler.run, subject), notes)


def kernel_times(watch: Stopwatch, run: Run, peaks: ceilings.Ceilings) -> dict[Entry, KernelTime]:
    readings = dict(_readings(watch, run))
    return {entry: _timed(entry, *readings[entry], peaks) for entry in watch.inventory.entries}


def spans_of(run: Run) -> Iterator[Span]:
    for entry, start, length in run.events:
        if entry.step:
            yield Span(
                f"{entry.name} {entry.title}".strip(), entry.kind, tuple(entry.lines), start, length
            )


def _readings(watch: Stopwatch, run: Run) -> Iterator[tuple[Entry, tuple[Reading, bool]]]:
    """Each entry's reading, and whether that is only a share of one."""
    shared: set[Entry] = set()
    for entry, reading in run.readings.items():  # A loop comes before what it holds.
        if entry in shared:
            continue
        inside: Sequence[Entry] = [item for item in watch.wholes.get(entry, ()) if item.name]
        if not inside or inside == [entry]:
            yield entry, (reading, False)
            continue
        shared.update(watch.wholes[entry])
        efforts = [item.effort.total() + 1 for item in inside]
        for item, effort in zip(inside, efforts, strict=True):
            share = Reading(reading.seconds * effort / sum(efforts), 0, None, None)
            yield item, (share, len(inside) > 1)


def _timed(
    entry: Entry, reading: Reading, is_estimate: bool, peaks: ceilings.Ceilings
) -> KernelTime:
    def best(measured: int | None, count: Count) -> int | None:
        return measured if measured is not None else count.value if count.is_exact else None

    return KernelTime(
        name=entry.name,
        kind=entry.kind.value,
        title=entry.title,
        lines=tuple(entry.lines),
        seconds=reading.seconds,
        runs=best(None if reading.flops is None else reading.laps, entry.runs),
        flops=best(reading.flops, entry.flops),
        bytes_accessed=best(reading.bytes, entry.bytes),
        peak_flops=peaks.compute(entry.work.dtype),
        is_estimate=is_estimate,
    )
