"""Shares the time of a call among *accounts*: lines that CPython runs, regions, and compiling.

Each lap charges the time since its thread's last one to the account that was open, and opens
another. While other threads have an account open, the caller's thread is taken to wait for them,
and they share that time by their work. So the accounts add up to the time on the wall.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import statistics
import threading
import time
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from numfuse.reports.stopwatch import MOST_EVENTS

COMPILING = "compiling"
_IDLE = "idle"
_CALIBRATIONS = 200
_now = functools.partial(time.clock_gettime_ns, time.CLOCK_MONOTONIC)  # As the stopwatch reads it.


class Lap(NamedTuple):
    account: Hashable
    thread: int  # The caller's is 0.
    start: int  # In nanoseconds.
    end: int


class _Ledger:
    """One thread's accounts."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.open: Hashable = _IDLE
        self.since = self.waited = 0
        self.nanoseconds: dict[Hashable, int] = collections.defaultdict(int)
        self.laps: dict[Hashable, int] = collections.defaultdict(int)


class LineClock:
    def __init__(self) -> None:
        self._own = _Ledger(0)
        self._ledgers = {threading.get_ident(): self._own}
        self._lock = threading.Lock()
        self._working = 0  # The other threads that have an account open.
        self._busy = (0, 0)  # How long any has had one, and since when if one still has.
        self.events: list[tuple[Hashable, int, int, int]] = []  # The first, as a `Lap`'s fields.
        for _ in range(_CALIBRATIONS):
            self.lap(None)
        self.lap(_IDLE)
        self._lap_cost = statistics.median(end - start for _, _, start, end in self.events)
        self.events.clear()
        self._own.nanoseconds.clear()
        self._own.laps.clear()

    @property
    def threads(self) -> int:
        return len(self._ledgers)

    def lap(self, account: Hashable) -> Hashable:
        """Returns the account that was open."""
        now = _now()
        ledger = self._ledgers.get(threading.get_ident()) or self._new_ledger()
        before, spent = ledger.open, now - ledger.since
        if ledger is self._own:
            waited = self._waited(now)
            spent, ledger.waited = spent - (waited - ledger.waited), waited
        elif before is _IDLE or account is _IDLE:
            self._count_worker(now, (before is _IDLE) - (account is _IDLE))
        if before is not _IDLE:
            ledger.nanoseconds[before] += spent
            ledger.laps[before] += 1
            if len(self.events) < MOST_EVENTS:
                self.events.append((before, ledger.number, ledger.since, now))
        ledger.open = account
        ledger.since = _now()
        return before

    def _new_ledger(self) -> _Ledger:
        with self._lock:
            return self._ledgers.setdefault(threading.get_ident(), _Ledger(len(self._ledgers)))

    def _waited(self, now: int) -> int:
        total, since = self._busy
        return total + max(now - since, 0) if since else total

    def _count_worker(self, now: int, change: int) -> None:
        with self._lock:
            self._working += change
            self._busy = self._waited(now), now if self._working else 0

    @contextlib.contextmanager
    def charging(self, account: Hashable) -> Iterator[None]:
        before = self.lap(account)
        try:
            yield
        finally:
            self.lap(before)

    def seconds(self) -> dict[Hashable, float]:
        """By account, without what the laps themselves took."""
        found: dict[Hashable, float] = collections.defaultdict(float)
        others = [one for one in tuple(self._ledgers.values()) if one is not self._own]
        work = sum(sum(tuple(one.nanoseconds.values())) for one in others)
        for ledger in (self._own, *others):
            scale = 1 if ledger is self._own else min(self._own.waited / (work or 1), 1)
            for account, spent in tuple(ledger.nanoseconds.items()):
                found[account] += (
                    scale * max(spent - self._lap_cost * ledger.laps[account], 0) / 1e9
                )
        return dict(found)
