"""Races programs with records, dates, containers, text, recursion, draws and wide integers.

One source runs in Python, under `nf.jit(strict=True)` and under `numba.njit`, on a small and a
large input. Numba gets lists and dicts as its own typed ones, made before the clock starts.
The aim is a geometric mean of 1.5 times Numba's speed, with none under 0.7.

    python benchmarks/idioms.py [--seconds 0.3] [--no-numba] [PATTERN ...]
"""

import argparse
import copy
import fnmatch
import functools
import random
import warnings
from types import FunctionType

import idiom_programs
import numpy as np
from timing import print_summary, seconds_per_call

import numfuse as nf

SCALES = {"small": 1, "large": 500}


def with_numba(name):
    """The program under `njit`, with the helpers that it calls."""
    import numba

    namespace = dict(vars(idiom_programs))
    for key, item in vars(idiom_programs).items():
        if isinstance(item, FunctionType):
            namespace[key] = numba.njit(FunctionType(item.__code__, namespace))
    return namespace[name]


def typed(item):
    import numba

    if type(item) is dict:
        made = numba.typed.Dict()
        made.update(item)
        return made
    return numba.typed.List(item) if type(item) is list else item


def outcome(function, args):
    """The result, from a copy of the arguments and with the global streams at their start."""
    random.seed(0)
    np.random.seed(0)
    return function(*copy.deepcopy(args))


def agree(ours, expected):
    if isinstance(expected, tuple):
        return len(ours) == len(expected) and all(map(agree, ours, expected))
    if np.asarray(expected).dtype.kind == "f":
        return np.allclose(ours, expected, rtol=1e-9)
    return np.array_equal(ours, expected)


def seconds(function, args, duration, convert=lambda item: item):
    args = map(convert, copy.deepcopy(args))
    return seconds_per_call(functools.partial(function, *args), duration)


def race(name, options):
    """For each size, our speed over Python's and over Numba's, if it compiles the program."""
    plain, make = idiom_programs.PROGRAMS[name]
    rival = None if options.no_numba else with_numba(name)
    for size, scale in SCALES.items():
        args, ours = make(scale, np.random.default_rng(0)), nf.jit(plain, strict=True)
        title = f"{name:16} {size:6}"
        try:
            is_right = agree(outcome(ours, args), outcome(plain, args))
        except (nf.CaptureError, OverflowError) as error:
            print(title, "REFUSED:", str(error).strip().splitlines()[0][:100], flush=True)
            yield None
            continue
        if not is_right:
            print(title, "WRONG", flush=True)
            yield None
            continue
        own, python = (seconds(one, args, options.seconds) for one in (ours, plain))
        over_numba = None
        try:
            if rival:
                over_numba = seconds(rival, args, options.seconds, typed) / own
        except Exception:  # Numba does not compile it.
            rival = None
        beside = "-" if over_numba is None else f"{over_numba:.2f}"
        print(f"{title} {own * 1e6:12.1f} {python / own:10.1f} {beside:>10}", flush=True)
        yield python / own, over_numba


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", default=["*"], help="the programs to run")
    parser.add_argument("--seconds", type=float, default=0.3, help="spent on each timing")
    parser.add_argument("--no-numba", action="store_true", help="race only against Python")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", module="numba")
    print(f"{'program':16} {'size':6} {'numfuse µs':>12} {'x Python':>10} {'x Numba':>10}")
    rows = [
        row
        for name in idiom_programs.PROGRAMS
        if any(fnmatch.fnmatch(name, pattern) for pattern in options.patterns)
        for row in race(name, options)
    ]
    compiled = list(filter(None, rows))
    print(f"{len(compiled)} of {len(rows)} compile and are right")
    for column, title in enumerate(("Over Python", "Over Numba")):
        if ratios := [row[column] for row in compiled if row[column]]:
            print_summary(title, ratios)


if __name__ == "__main__":
    main()
