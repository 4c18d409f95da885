"""Times what it costs to enter compiled code, and to call back into Python from it.

    python benchmarks/entries.py [--only attribute view ...]

Each function does next to no work, so its time is that of the guards, the conversions and the
write-back. `dispatch/breaks/payoff.py` rests on these figures.
"""

import argparse
import contextlib
import functools
import io
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.special
from timing import seconds_per_call

import numfuse as nf

SECONDS_EACH = 0.2
WARM_CALLS = 8
TRIPS = 200
X = np.arange(8.0)
total = 0.0


def array(x):
    return x * 2


def attribute(state, x):
    state.total += x[1]


def entry(state, x):
    state["total"] += x[1]


def global_name(x):
    global total
    total += x[1]


def counter() -> Callable[..., None]:
    count = 0.0

    def cell(x):
        nonlocal count
        count += x[1]

    return cell


def append(history, x):
    history.append(x[1])


def mask(x):
    return x[x > 3]


def view(x):
    return x[1:-1]


def optional(x):
    return x[2] if x[1] > 0 else None


def strided_write(x):
    x[1:] += 1


def generator(rng, x):
    return x + rng.normal()


def untaken_print(x):
    if x[0] > 0:
        print(x[0])
    return x * 2


def printing(x):
    for step in range(TRIPS):
        x = np.sin(x) * 2 + np.cos(x)
        print(step)
    return x


def drawing(x):
    for _ in range(TRIPS):
        x = np.sin(x) * 2 + np.random.vonmises(0.0, 1.0)
    return x


def scipy_call(x):
    for _ in range(TRIPS):
        x = np.sin(x) * 2 + scipy.special.struve(0.0, x)
    return x


ENTRIES: dict[str, tuple[Any, ...]] = {
    "array": (array, X),
    "attribute": (attribute, types.SimpleNamespace(total=0.0), X),
    "dict entry": (entry, {"total": 0.0}, X),
    "global": (global_name, X),
    "closure cell": (counter(), X),
    "append": (append, [], X),
    "mask": (mask, X),
    "view": (view, X),
    "optional": (optional, X),
    "strided read": (array, X[::2]),
    "strided write": (strided_write, X.copy()[::2]),
    "Generator": (generator, np.random.default_rng(0), X),
    "untaken print": (untaken_print, X),
}
HOST_CALLS = {"print": (printing, X), "np.random": (drawing, X), "SciPy": (scipy_call, X)}


def microseconds(function: Callable[..., Any], arguments: list[Any]) -> float:
    call = functools.partial(function, *arguments)
    with contextlib.redirect_stdout(io.StringIO()):
        for _ in range(WARM_CALLS):
            call()
        return 1e6 * seconds_per_call(call, SECONDS_EACH)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*ENTRIES, *HOST_CALLS])
    chosen = parser.parse_args().only
    for title, cases, count in (("a call", ENTRIES, 1), ("a trip", HOST_CALLS, TRIPS)):
        print(f"{'microseconds ' + title:20} {'numfuse':>8} {'Python':>8}")
        for name, (function, *arguments) in cases.items():
            if not chosen or name in chosen:
                fast, plain = (microseconds(one, arguments) for one in (nf.jit(function), function))
                print(f"{name:20} {fast / count:8.2f} {plain / count:8.2f}")


if __name__ == "__main__":
    main()
