"""Times functions whose arguments are views, against NumPy on the same views.

    python benchmarks/views.py [--only one_element rolling_mean ...]

"dense" is the compiled function's time on contiguous copies, made beforehand. A ratio is NumPy's
time over numfuse's on the views, so more is better.
"""

import argparse
import functools
import tracemalloc
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from timing import print_summary, seconds_per_call

import numfuse as nf

SECONDS_EACH = 0.3
WARM_CALLS = 8
LONG, SHORT, SIDE = 1_000_000, 2_000, 600


def one_element(column, i):
    column[i] += 1.0


def two_columns(positions, speeds, i):
    positions[i] += 0.1 * speeds[i]


def total(x):
    return x.sum()


def scale(x):
    x *= -1.0


def standardise(x):
    return (x - x.mean()) / x.std()


def row_means(x):
    return x.mean(axis=1)


def product(a, b):
    return a @ b


def reread(x, steps):
    y = np.zeros(len(x))
    for _ in range(steps):
        y = 0.5 * y + x
    return y


def relax(grid, steps):
    for _ in range(steps):
        grid[1:-1] = 0.5 * (grid[2:] + grid[:-2])


def pairs(points):
    return ((points[:, None] - points[None]) ** 2).sum(axis=2).max()


def cases() -> dict[str, tuple[Callable[..., Any], tuple[Any, ...]]]:
    random = np.random.default_rng(0).random
    table, wide, square = random((LONG, 3)), random((SHORT, 40)), random((2 * SIDE, 2 * SIDE))
    signal, matrix = random(LONG), random((SIDE, SIDE))
    return {
        "one_element": (one_element, (table[:, 0], 5)),
        "two_columns": (two_columns, (table[:, 0], table[:, 1], 5)),
        "column_sum": (total, (table[:, 1],)),
        "column_scale": (scale, (table[:, 2],)),
        "column_standardise": (standardise, (table[:, 1],)),
        "reversed_sum": (total, (signal[::-1],)),
        "interior_sum": (total, (square[1:-1, 1:-1],)),
        "broadcast_means": (row_means, (np.broadcast_to(signal[:SHORT], (SHORT, SHORT)),)),
        "rolling_mean": (row_means, (sliding_window_view(signal[:100_000], 200),)),
        "rolling_product": (product, (sliding_window_view(signal[:100_000], 200), signal[:200])),
        "block_product": (product, (square[:SIDE, :SIDE], matrix)),
        "strided_product": (product, (square[::2, ::2], matrix)),
        "strided_matvec": (product, (square[::2, ::2], signal[:SIDE])),
        "column_reread": (reread, (wide[:, 3], 500)),
        "column_relax": (relax, (wide[:, 4], 500)),
        "pairs": (pairs, (wide[:, 5:8],)),
    }


def warm(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Callable[[], Any]:
    call = functools.partial(nf.jit(function, strict=True), *arguments)
    for _ in range(WARM_CALLS):
        call()
    return call


def peak_bytes(call: Callable[[], Any]) -> int:
    tracemalloc.start()
    call()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def main() -> None:
    known = cases()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=known, default=list(known))
    print(f"{'µs':<20}{'NumPy':>10}{'numfuse':>10}{'dense':>10}{'ratio':>8}{'peak kB':>10}")
    ratios = []
    for name in parser.parse_args().only:
        function, views = known[name]
        copies = tuple(one.copy() if isinstance(one, np.ndarray) else one for one in views)
        calls = functools.partial(function, *views), warm(function, views), warm(function, copies)
        plain, fast, dense = (1e6 * seconds_per_call(call, SECONDS_EACH) for call in calls)
        ratios.append(plain / fast)
        times = f"{plain:>10.2f}{fast:>10.2f}{dense:>10.2f}"
        print(f"{name:<20}{times}{ratios[-1]:>8.2f}{peak_bytes(calls[1]) / 1000:>10.0f}")
    print_summary("NumPy over numfuse", ratios)


if __name__ == "__main__":
    main()
