"""How the benchmarks measure time."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")

_SHORTEST_SAMPLE = 0.002  # Quicker calls are timed in batches, so the clock's own cost is lost.
_SECONDS_TO_SETTLE = 0.2  # Another library's idle threads spin for a while before they sleep.
# These can pin OpenBLAS to an older, slower kernel, which would flatter numfuse.
_UNFAIR_SETTINGS = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")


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


def in_new_process(script: str, *arguments: object, **settings: str) -> Any:
    """The JSON on a script's last line of output, or {"error": why} if it fails.

    numfuse's disk cache is off, unless `settings` for the environment say otherwise.
    """
    environment = {key: value for key, value in os.environ.items() if key not in _UNFAIR_SETTINGS}
    environment |= {"NUMFUSE_CACHE": "0", **settings}
    command = [sys.executable, script, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        return {"error": f"exit {done.returncode}: {done.stderr[-160:]}"}
    return json.loads(done.stdout.splitlines()[-1])


def measured_apart(script: str, *arguments: object, **settings: str) -> Any:
    """As `in_new_process`, but a failure ends the benchmark."""
    result = in_new_process(script, *arguments, **settings)
    if "error" in result:
        raise SystemExit(result["error"])
    return result


def print_summary(title: str, ratios: list[float]) -> None:
    mean = statistics.geometric_mean(ratios)
    print(f"{title}: geometric mean {mean:.2f}, from {min(ratios):.2f} to {max(ratios):.2f}")
