"""Whole programs: their compile time, their warm speed-up over NumPy, and their warm start.

    python benchmarks/programs.py [FILE ...]

The last is the first call in a new process, with the disk cache that another has left, against the
first call of that other process. Each includes one run, and all that the call has to load.

A file lists in `CASES` functions that each return `(f, args)`, with fresh arguments. Every call
gets a copy of the arguments, since a program may change them. The default is tests/programs/*.py.
"""

import argparse
import copy
import importlib.util
import json
import logging
import os
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

from timing import in_new_process, print_summary, timed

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


class Captures(logging.Handler):
    count = 0

    def emit(self, record):
        self.count += record.getMessage().endswith(" is captured")


def first_call(case):
    """In a process that has made no other: its seconds, and how many captures it needed."""
    logger, captures = logging.getLogger("numfuse.dispatch.stored"), Captures()
    logger.addHandler(captures)
    logger.setLevel(logging.DEBUG)
    function, arguments = case()
    return {"seconds": call_seconds(nf.jit(function), arguments), "captures": captures.count}


def report_starts(files, cases):
    print(f"{'first call':38}{'uncached, s':>12}{'cached, s':>11}  share  captures")
    found = []
    for case in cases:
        print(f"{case.__name__:38}", end="", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            command = (__file__, *files, "--first-call", "--only", case.__name__)
            cold, warm = (
                in_new_process(*command, NUMFUSE_CACHE="1", NUMFUSE_CACHE_DIR=folder)
                for _ in range(2)
            )
        if error := cold.get("error") or warm.get("error"):
            print(error.splitlines()[-1])
            continue
        found.append((cold["seconds"], warm["seconds"], warm["captures"]))
        share = warm["seconds"] / cold["seconds"]
        print(f"{cold['seconds']:12.2f}{warm['seconds']:11.3f}{share:7.2f}{warm['captures']:10}")
    if found:
        median = statistics.median(warm for _, warm, _ in found)
        shares = [warm / cold for cold, warm, _ in found if cold > 1]
        print(f"cached: median {median:.3f} s, {sum(n > 0 for *_, n in found)} had to capture")
        print(
            f"{sum(share <= 0.1 for share in shares)} of {len(shares)} over a second take a tenth"
        )
    return len(found)


def report_speeds(cases, seconds):
    print(f"{'':38}{'compile, s':>10}{'NumPy, ms':>11}{'numfuse, ms':>13}  ratio  recompiles")
    ratios = []
    for case in cases:
        print(f"{case.__name__:38}", end="", flush=True)
        try:
            compiling, plain, warm, recompiles = measure(case, seconds)
        except Exception as error:
            print(f"{type(error).__name__}: {error}".splitlines()[0])
            continue
        ratios.append(plain / warm)
        times = f"{compiling:10.2f}{plain * 1e3:11.3f}{warm * 1e3:13.3f}"
        print(f"{times}{ratios[-1]:7.2f}{recompiles:12}")
    if ratios:
        print_summary(f"speed-up of {len(ratios)} of {len(cases)} programs", ratios)
    return len(ratios)


def main():
    usual = Path(__file__).parents[1].glob("tests/programs/*.py")
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="*", type=Path, default=sorted(usual))
    parser.add_argument("--only", nargs="+", help="the names of cases")
    parser.add_argument("--seconds", type=float, default=0.3, help="for each timing (default: 0.3)")
    parser.add_argument("--part", choices=["speed", "start"], help="leave out the other table")
    parser.add_argument("--first-call", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    files = [path for path in options.files if not path.name.startswith(("test_", "conftest"))]
    cases = [case for path in files for case in cases_in(path)]
    cases = [case for case in cases if not options.only or case.__name__ in options.only]
    if not cases:
        parser.error("there are no cases to run")
    if options.first_call:
        print(json.dumps(first_call(*cases)))
        return 0
    os.environ["NUMFUSE_CACHE"] = "0"
    counts = [report_speeds(cases, options.seconds)] if options.part != "start" else []
    counts += [report_starts(files, cases)] if options.part != "speed" else []
    return int(min(counts) < len(cases))


if __name__ == "__main__":
    raise SystemExit(main())
