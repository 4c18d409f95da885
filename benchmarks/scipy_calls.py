"""Times the calls of SciPy that compile against SciPy itself, on small and on large inputs.

    python benchmarks/scipy_calls.py [--only signals lfilter ...] [--size small] [--cpu-time]

Each file in `scipy_tables/` has a generator `calls(large)`, which yields a name, a function and
its arguments. A call is compiled under `strict=True`, unless its name ends in `*`, which marks a
solver that stays in SciPy.
"""

import argparse
import runpy
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from timing import seconds_per_call

import numfuse as nf

BAR = 1.2  # The most that a call may take, in units of SciPy's time.
SECONDS_EACH = 0.1
WARMING_CALLS = 5  # Python dispatches the first few.
TABLES = Path(__file__).with_name("scipy_tables")


def processor_seconds(call: Callable[[], object], seconds: float) -> float:
    """The least processor time of a call, which other work on the machine disturbs less."""

    def sample(batch: int) -> float:
        start = time.process_time()
        for _ in range(batch):
            call()
        return (time.process_time() - start) / batch

    batch = max(1, int(seconds / 20 / max(sample(1), 1e-6)))
    return min(sample(batch) for _ in range(3))


def rows(only: list[str], sizes: list[str]) -> Iterator[tuple[str, str, Any, Any]]:
    tables = sorted(TABLES.glob("*.py"))
    named = [table for table in tables if table.stem in only]
    parts = [part for part in only if TABLES / f"{part}.py" not in tables] or [""]
    for table in named or tables:
        calls = runpy.run_path(str(table))["calls"]
        for size in sizes:
            for name, function, arguments in calls(size == "large"):
                if any(part in name for part in parts):
                    yield name, size, function, arguments


def measure(name: str, function: Any, arguments: Any, clock: Any) -> tuple[float, float]:
    """The seconds that SciPy and numfuse take."""
    fast = nf.jit(function, strict=not name.endswith("*"))
    for _ in range(WARMING_CALLS):
        fast(*arguments)
    theirs = clock(lambda: function(*arguments), SECONDS_EACH)
    return theirs, clock(lambda: fast(*arguments), SECONDS_EACH)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", default=[], help="tables, and parts of calls' names")
    parser.add_argument("--size", choices=["small", "large"])
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    options = parser.parse_args()
    clock = processor_seconds if options.cpu_time else seconds_per_call
    sizes = [options.size] if options.size else ["small", "large"]
    ratios = []
    print(f"{'ratio':>6} {'SciPy ms':>9} {'ours ms':>9}  size   call")
    for name, size, function, arguments in rows(options.only, sizes):
        theirs, ours = measure(name, function, arguments, clock)
        ratios.append(ours / theirs)
        print(
            f"{ratios[-1]:6.2f} {theirs * 1e3:9.4f} {ours * 1e3:9.4f}  {size}  {name}", flush=True
        )
    if not ratios:
        parser.error("no call matches --only")
    print(
        f"\n{sum(ratio <= BAR for ratio in ratios)} of {len(ratios)} calls take at most {BAR} "
        f"times SciPy's time. Geometric mean {statistics.geometric_mean(ratios):.2f}, "
        f"worst {max(ratios):.2f}."
    )


if __name__ == "__main__":
    main()
