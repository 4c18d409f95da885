"""How the benchmarks measure time."""

import statistics
import time
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")

_SHORTEST_SAMPLE = 0.002  # Quicker calls are timed in batches, so the clock's own cost is lost.
_SECONDS_TO_SETTLE = 0.2  # Another library's idle threads spin for a while before they sleep.


def timed(call: Callable[[], Result]) -> tuple[Result, float]:
    """The result of one call, and the seconds that it took."""
    start = time.perf_counter()
    result = call()
    return result, time.perf_counter() - start


def seconds_per_call(call: Callable[[], object], seconds: float, least: int = 3) -> float:
    """The median time of a warm call, over `seconds` and at least `least` samples."""
    time.sleep(_SECONDS_TO_SETTLE)
    call()
    batch = max(1, int(_SHORTEST_SAMPLE / timed(call)[1]))
    samples: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(samples) < least or time.perf_counter() < deadline:
        start = time.perf_counter()
        for _ in range(batch):
            call()
        samples.append((time.perf_counter() - start) / batch)
    return statistics.median(samples)
