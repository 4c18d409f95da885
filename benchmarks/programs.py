"""Whole programs: their compile time, and their warm speed-up over NumPy.

    python benchmarks/programs.py [FILE ...]

A file lists in `CASES` functions that each return `(f, args)`, with fresh arguments. Every call
gets a copy of the arguments, since a program may change them. The default is tests/programs/*.py.
"""

import argparse
import copy
import importlib.util
import os
import statistics
import sys
import time
import warnings
from pathlib import Path

from timing import print_summary, timed

import numfuse as nf


def cases_in(path):
    spec = importlib.util.spec_from_file_location(f"cases_of_{path.stem}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return [*getattr(module, "CASES", []), *getattr(module, "GRAD_CASES", [])]


def call_seconds(function, original):
    arguments = copy.deepcopy(original)
    return timed(lambda: function(*arguments))[1]


def warm_seconds(function, original, seconds):
    deadline = time.perf_counter() + seconds
    samples = []
    while len(samples) < 3 or time.perf_counter() < deadline:
        samples.append(call_seconds(function, original))
    return statistics.median(samples)


def measure(case, seconds):
    """The seconds to compile, NumPy's and numfuse's for a call, and the number of recompiles."""
    function, arguments = case()
    plain, fast = warm_seconds(function, arguments, seconds), nf.jit(function)
    first = call_seconds(fast, arguments)
    warm = warm_seconds(fast, arguments, seconds)
    return first - warm, plain, warm, fast.cache_info().compiles - 1


def main():
    usual = Path(__file__).parents[1].glob("tests/programs/*.py")
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="*", type=Path, default=sorted(usual))
    parser.add_argument("--only", nargs="+", help="the names of cases")
    parser.add_argument("--seconds", type=float, default=0.3, help="for each timing (default: 0.3)")
    options = parser.parse_args()
    os.environ["NUMFUSE_CACHE"] = "0"
    warnings.simplefilter("ignore")
    files = [path for path in options.files if not path.name.startswith(("test_", "conftest"))]
    cases = [case for path in files for case in cases_in(path)]
    cases = [case for case in cases if not options.only or case.__name__ in options.only]
    if not cases:
        parser.error("there are no cases to run")

    print(f"{'':38}{'compile, s':>10}{'NumPy, ms':>11}{'numfuse, ms':>13}  ratio  recompiles")
    ratios = []
    for case in cases:
        print(f"{case.__name__:38}", end="", flush=True)
        try:
            compiling, plain, warm, recompiles = measure(case, options.seconds)
        except Exception as error:
            print(f"{type(error).__name__}: {error}".splitlines()[0])
            continue
        ratios.append(plain / warm)
        times = f"{compiling:10.2f}{plain * 1e3:11.3f}{warm * 1e3:13.3f}"
        print(f"{times}{ratios[-1]:7.2f}{recompiles:12}")
    if ratios:
        print_summary(f"speed-up of {len(ratios)} of {len(cases)} programs", ratios)
    return int(len(ratios) < len(cases))


if __name__ == "__main__":
    raise SystemExit(main())
