"""Compiles a program again, with a look at the clock after each of its entries.

Each look charges the time since the last one to a meter, so the meters add up to the whole run.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from numfuse.backends.codegen.emission import Main
from numfuse.backends.codegen.llvm.builder import I32, I64, POINTER, VOID, Builder, Value, define
from numfuse.backends.cpu.backend import CPU
from numfuse.backends.cpu.executable import NativeExecutable
from numfuse.backends.protocol import Executable
from numfuse.ir import dims
from numfuse.ir.graph import Graph
from numfuse.ir.types import Array
from numfuse.loops.ir.program import Block, Program, Repeat, Step, Swap, Tiles, walk
from numfuse.loops.ir.tiles import Reordered, as_written
from numfuse.reports.inventory import Entry, Inventory, Kind

MOST_EVENTS = 20_000
_LIGHT_ITERATION = 1 << 13  # In additions. In a lighter one, the clock would be most of the time.
_CALIBRATIONS = 16
_EVENTS, _HEAD = range(2)  # The first word of the record, and where its meters start.
_NANOSECONDS, _LAPS, _FLOPS, _BYTES, _METER_WORDS = range(5)
_IGNORED, _CLOCK = 0, 1  # The meters before those of the entries.
_CALLS = (Kind.HOST_CALL, Kind.COLLECTIVE)
Record: TypeAlias = tuple[float, Array]  # One run's seconds, and its meters and events.


@dataclass(frozen=True)
class Reading:
    """One meter, without what the clock itself took. Counts are None unless made in the run."""

    seconds: float
    laps: int
    flops: int | None
    bytes: int | None


@dataclass(frozen=True)
class Run:
    seconds: float
    readings: dict[Entry, Reading]
    events: list[tuple[Entry, float, float]]  # The first laps, with their starts and lengths.
    is_truncated: bool
    clock_seconds: float  # What the readings leave out.
    origin: int  # The clock's nanoseconds, at the moment from which events are timed.


class Stopwatch:
    def __init__(self, inventory: Inventory, backend: CPU) -> None:
        self.inventory = inventory
        self.wholes: dict[Entry, list[Entry]] = {}  # Loops timed as one, and what they hold.
        for entry in inventory.of_step.values():
            if isinstance(loop := entry.step, Repeat):
                if isinstance(loop, Tiles | Reordered) or self._is_light(entry, loop):
                    self.wholes[entry] = self._inside(loop)
        self.entries = [inventory.outside, inventory.delivery, *inventory.of_step.values()]
        self.meters = {entry: meter for meter, entry in enumerate(self.entries, _CLOCK + 1)}
        self.counted: set[Entry] = set()
        self.log_start = _HEAD + _METER_WORDS * (len(self.entries) + _CLOCK + 1)
        self.record = np.zeros(self.log_start + 2 * MOST_EVENTS, np.int64)
        self.backend: CPU = _TimedCPU(self, backend)  # It compiles this program, with the clock.

    @functools.cached_property
    def executable(self) -> Executable:
        return self.backend.compile(self.inventory.graph)

    @property
    def calls(self) -> int:
        """Those that the meters have added up."""
        return int(self.record[_HEAD + _METER_WORDS * _IGNORED + _LAPS])

    def _inside(self, loop: Repeat) -> list[Entry]:
        found = map(self.inventory.of_step.get, map(id, [loop, *walk(as_written(loop).body)]))
        return list(filter(None, found))

    def _is_light(self, entry: Entry, loop: Repeat) -> bool:
        inside, iterations = self._inside(loop), self.inventory.known.likely(1, (*entry.path, loop))
        is_light = sum(item.effort.total() for item in inside) < _LIGHT_ITERATION * iterations
        has_calls = any(item.kind in _CALLS for item in inside)
        return entry.kind is Kind.SCALAR_LOOP or (is_light and not has_calls)

    def run(self, call: Callable[[Executable], float]) -> Record:
        """`call` runs the executable once, and gives the seconds that it all took."""
        self.record[: self.log_start] = 0
        return call(self.executable), self.written()

    def written(self) -> Array:
        return self.record[: self.log_start + 2 * min(self.record[_EVENTS], MOST_EVENTS)].copy()

    def read(self, runs: Sequence[Record]) -> Run:
        """Each meter's median, so that an interruption in one run is blamed on no kernel.

        The events are those of the median run.
        """
        _, record = sorted(runs, key=lambda run: run[0])[len(runs) // 2]
        log = record[self.log_start :].reshape(-1, 2)
        first = _CALIBRATIONS  # The calibration's last lap, from which the program is timed.
        lap = float(np.median(np.diff(log[: first + 1, 1]))) / 1e9
        meters = np.stack([each[_HEAD : self.log_start] for _, each in runs])
        meters = meters.reshape(len(runs), -1, _METER_WORDS)
        spent = meters[:, _CLOCK:, _NANOSECONDS].sum(axis=1) / 1e9
        around = np.median([seconds for seconds, _ in runs] - spent)  # Outside the program.
        times = np.median(meters[..., _NANOSECONDS] / 1e9 - lap * meters[..., _LAPS], axis=0)
        readings = {}
        for entry, meter in self.meters.items():
            _, laps, flops, moved = meters[0, meter].tolist()
            counts = (flops, moved) if entry in self.counted else (None, None)
            readings[entry] = Reading(max(float(times[meter]), 0), laps, *counts)
        moments = ((log[first:, 1] - log[first, 1]) / 1e9).tolist()
        events = [
            (self.entries[meter - _CLOCK - 1], start, end - start)
            for meter, start, end in zip(log[first + 1 :, 0], moments, moments[1:], strict=False)
            if meter > _CLOCK
        ]
        total = float(around) + sum(reading.seconds for reading in readings.values())
        is_truncated, clock = bool(record[_EVENTS] > MOST_EVENTS), lap * meters[0, :, _LAPS].sum()
        return Run(total, readings, events, is_truncated, float(clock), int(log[first, 1]))


class _TimedCPU(CPU):
    def __init__(self, watch: Stopwatch, model: CPU) -> None:
        super().__init__(model.target, model.fast_math)
        self._graph, self._program = watch.inventory.graph, watch.inventory.program
        self.emitter = functools.partial(_TimedMain, watch)  # type: ignore[assignment]

    def _lower(self, graph: Graph) -> Program:
        return self._program

    def compile_captured(
        self, captured: Graph, optimise: Callable[[], Graph], settings: str
    ) -> NativeExecutable:
        return self.compile(self._graph)


def _add(builder: Builder, record: Value, word: Value | int, amount: Value | int) -> None:
    builder.write(builder.read(I64, record, word) + amount, record, word)


class _TimedMain(Main):
    def __init__(self, watch: Stopwatch, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._watch = watch
        self._lap_function = self._define_lap()
        self._last = self.builder.stack(I64)  # Each call has its own: threads may call at once.
        self._owners = [watch.inventory.outside]  # Of the scalar code in each open loop.
        self._is_inside_whole = False
        self._has_unmetered_code = False

    def _record(self, builder: Builder) -> Value:
        return builder.inttoptr(I64(self._watch.record.ctypes.data), POINTER)

    def _define_lap(self) -> Value:
        builder = define(
            self.module, "lap", VOID, [I64, POINTER], internal=True, attributes=["noinline"]
        )
        meter, last = builder.arguments
        record, clock = self._record(builder), builder.stack(I64, 2)
        builder.call_named("clock_gettime", I32, I32(time.CLOCK_MONOTONIC), clock)
        now = builder.read(I64, clock) * 10**9 + builder.read(I64, clock, 1)
        words = meter * _METER_WORDS + _HEAD
        _add(builder, record, words + _NANOSECONDS, now - builder.read(I64, last))
        _add(builder, record, words + _LAPS, 1)
        builder.write(now, last)
        events = builder.read(I64, record, _EVENTS)
        with builder.if_then(events < MOST_EVENTS):
            builder.write(meter, record, events * 2 + self._watch.log_start)
            builder.write(now, record, events * 2 + self._watch.log_start + 1)
        builder.write(events + 1, record, _EVENTS)
        return builder.finish()

    def _lap(self, meter: int) -> None:
        self.builder.call(self._lap_function, [I64(meter), self._last])
        self._has_unmetered_code = False

    def _settle(self) -> None:
        if self._has_unmetered_code and not self._is_inside_whole:
            self._lap(self._watch.meters[self._owners[-1]])

    def _block(self, block: Block) -> list[Value]:
        if block is self.program.body:
            self.builder.write(I64(0), self._last)
            for meter in (_IGNORED, *[_CLOCK] * _CALIBRATIONS):
                self._lap(meter)
        values = super()._block(block)
        loop = self._owners[-1].step
        if block is (loop.body if isinstance(loop, Repeat) else self.program.body):
            self._settle()
        return values

    def _deliver(self) -> None:
        super()._deliver()
        self._lap(self._watch.meters[self._watch.inventory.delivery])

    def _step(self, step: Step) -> None:
        entry = self._watch.inventory.of_step.get(id(step))
        if entry is None or self._is_inside_whole:
            super()._step(step)
            self._has_unmetered_code |= not isinstance(step, Swap)
            return
        self._settle()
        if isinstance(step, Repeat) and entry not in self._watch.wholes:
            self._owners.append(entry)
            super()._step(step)
            self._owners.pop()
            return
        self._is_inside_whole = True
        super()._step(step)
        self._is_inside_whole = False
        if not isinstance(step, Repeat):
            self._count(entry)
        self._lap(self._watch.meters[entry])

    def _count(self, entry: Entry) -> None:
        """Add up the work as it is done, since sizes and trip counts may depend on data."""
        amounts = {_FLOPS: entry.work.flops, _BYTES: entry.work.bytes}
        if all(at in self.frame.symbols for dim in amounts.values() for at in dims.symbols(dim)):
            self._watch.counted.add(entry)
            builder, words = self.builder, _HEAD + _METER_WORDS * self._watch.meters[entry]
            for word, dim in amounts.items():
                amount = builder.maximum(self.frame.dim(dim), 0)
                _add(builder, self._record(builder), words + word, amount)
