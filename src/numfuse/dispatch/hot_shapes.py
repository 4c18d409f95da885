"""Finds the shapes that a widened program keeps being called with, which then get static code.

Counting every call by its shape would slow the small ones. So native code counts down, and leaves
the call at zero to Python, as a *sample* that stands for all those since the one before. A shape is
hot once its calls add up to about the work of a compile. Each further shape needs twice as many.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Hashable
from dataclasses import dataclass

from numfuse.dispatch.breaks import payoff
from numfuse.frontend.boundary.extents import extent_at
from numfuse.frontend.boundary.signature import FlatInputs, bits
from numfuse.frontend.program import Program

_FEWEST_CALLS, _FEWEST_SAMPLES = 16, 4
_MOST_SHAPES = 256  # That are being counted.
_MOST_HOT = 6
# In the nanoseconds of `payoff`. A call counts for its work and `_CALL` besides.
_CALL, _COMPILE, _NODES_PER_COMPILE = 100_000, 2e8, 200
# There is a sample in about this many elements of the arguments, or in 2,000 tiny calls.
_SAMPLE, _SMALLEST_CALL = 20_000_000, 10_000


@dataclass
class _Count:
    calls: int = 0
    samples: int = 0
    work: float | None = None  # Of each call.


class HotShapes:
    def __init__(self, program: Program) -> None:
        self._program = program
        self.countdown = ctypes.c_int64()  # The calls that native code may serve before a sample.
        self._counts: dict[Hashable, _Count] = {}
        self._period, self._calls, self._hot = 1, 0, 0

    def is_hot(self, flat: FlatInputs) -> bool:
        """Told of each call that Python has matched with the program."""
        if self.countdown.value > 0:
            self.countdown.value -= 1
            return False
        if self._hot >= _MOST_HOT:
            self.countdown.value = 2**62
            return False
        if len(self._counts) > _MOST_SHAPES:
            self._counts = {}
        count = self._counts.setdefault(shape := self._shape(flat), _Count())
        count.calls, count.samples = count.calls + self._period, count.samples + 1
        self._schedule(flat)
        if count.samples < _FEWEST_SAMPLES or count.calls < _FEWEST_CALLS << self._hot:
            return False
        if count.work is None:
            count.work = _CALL + payoff.saving(self._program, flat)
        if count.calls * count.work < self._compile_cost * 2**self._hot:
            return False
        self._hot += 1
        self._counts.pop(shape, None)
        return True

    def _shape(self, flat: FlatInputs) -> Hashable:
        """All that is widened in the program, numbers too, as it is in this call."""
        extents, items = self._program.guards.extents, flat.items
        sizes = (extent_at(items, place) for place, label in extents.labels if label.is_automatic)
        return *sizes, *(bits(items[at]) for at in extents.numbers)

    @functools.cached_property
    def _compile_cost(self) -> float:
        return _COMPILE * max(sum(1 for _ in self._program.graph.walk()) / _NODES_PER_COMPILE, 1)

    def _schedule(self, flat: FlatInputs) -> None:
        """Samples grow rare. The period varies, so that it keeps step with no cycle of shapes."""
        self._calls += self._period
        elements = sum(flat.items[at].size for at in self._program.arrays)
        usual = min(_FEWEST_CALLS + self._calls // 8, _SAMPLE // (_SMALLEST_CALL + elements))
        self._period = 1 + usual - hash((self._calls,)) % (1 + usual // 2)
        self.countdown.value = self._period - 1
