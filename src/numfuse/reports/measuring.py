"""Runs a function under the stopwatch, on copies of what it writes."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from numfuse.backends.cpu.backend import CPU
from numfuse.backends.protocol import Executable
from numfuse.reports import ceilings
from numfuse.reports.copies import on_host
from numfuse.reports.inventory import Entry, Inventory
from numfuse.reports.profiles import KernelTime, Profile
from numfuse.reports.stopwatch import Reading, Run, Stopwatch
from numfuse.reports.subject import Subject
from numfuse.reports.trips import Count
from numfuse.reports.wording import counted, in_seconds

_SECONDS = 0.25  # For the runs of one measurement.
_LONG_RUN = 2.0  # In seconds. So long a run gains nothing from a warm cache.
_FEWEST_RUNS, _MOST_RUNS = 3, 101
_Outcome = TypeVar("_Outcome")


def repeated(run: Callable[[], _Outcome], once: bool = False) -> list[_Outcome]:
    """The outcomes of enough runs for a median. The first only warms up, unless it is long."""
    start = time.perf_counter()
    outcomes = [run()]
    if not once and time.perf_counter() - start < _LONG_RUN:
        outcomes, deadline = [run() for _ in range(_FEWEST_RUNS)], time.perf_counter() + _SECONDS
        while len(outcomes) < _MOST_RUNS and time.perf_counter() < deadline:
            outcomes.append(run())
    return outcomes


class _Arguments:
    """Each run starts from the user's values, in arrays of its own wherever it writes."""

    def __init__(self, subject: Subject) -> None:
        self._given = [fetch(subject.items) for fetch in subject.program.fetchers]
        written = subject.program.graph.writes.values()
        self._originals = {at: on_host(self._given[at]) for at in written}
        self._copies = {at: np.array(array, order="C") for at, array in self._originals.items()}

    @functools.cached_property
    def _on_host(self) -> list[Any]:
        return [np.require(on_host(array), requirements="C") for array in self._given]

    def fresh(self, is_for_cpu: bool) -> list[Any]:
        for at, original in self._originals.items():
            self._copies[at][...] = original
        given = self._on_host if is_for_cpu else self._given
        return [self._copies.get(at, array) for at, array in enumerate(given)]


def _whole_call(executable: Executable, arguments: _Arguments, once: bool) -> float:
    def run() -> float:
        fresh, start = arguments.fresh(is_for_cpu=False), time.perf_counter()
        for result in executable(fresh)[-1:]:
            on_host(result)  # A device may still be at work until a result is asked for.
        return time.perf_counter() - start

    return statistics.median(repeated(run, once))


def measure(subject: Subject) -> Profile:
    arguments, once = _Arguments(subject), subject.has_effects
    notes = ["It has host calls, so it ran once, cold, and their effects happened once."] * once
    if subject.is_shared:
        seconds = _whole_call(subject.compile(), arguments, once)
        notes = [
            "On a mesh, only one whole call is timed. `explain` lists kernels and collectives."
        ]
        run = Run(seconds, {}, [], False)
        return Profile(Inventory(subject), run, {}, ceilings.measured(), notes)
    backend = subject.backend
    if not isinstance(backend, CPU):
        name = type(backend).__name__
        note = f"These are the CPU back end's times. {name}'s kernels cannot be timed"
        if not once:
            seconds = _whole_call(subject.compile(), arguments, once)
            note += f", but its whole call takes {in_seconds(seconds)}, with transfers"
        notes.append(f"{note}.")
        backend = CPU(fast_math=subject.fast_math)
    inventory, peaks = Inventory(subject, backend), ceilings.measured()
    watch = Stopwatch(inventory, backend)
    records = repeated(lambda: watch.run(arguments.fresh(is_for_cpu=True)), once)
    run, count = watch.read(records), len(records)
    readings = dict(_readings(watch, run))
    times = {entry: _timed(entry, *readings[entry], peaks) for entry in inventory.entries}
    which = f"Medians of {count} runs" if count > 1 else "One run"
    notes.insert(0, f"{which}, on {counted(peaks.threads, 'thread')}.")
    if any(kernel.is_estimate for kernel in times.values()):
        notes.append("~ marks a share, by work, of a loop that was timed as a whole.")
    return Profile(inventory, run, times, peaks, notes)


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
