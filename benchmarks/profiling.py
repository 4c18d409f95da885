"""Whether a profile's kernel times add up to the call's time, and what other calls pay for it.

    python benchmarks/profiling.py [--only NAME ...]

Exits with 1 if a sum is more than 10% from the time of an unprofiled call, or if profiling changes
the code of such calls. A call under 100 us is listed but not judged: much of it is spent outside
the kernels, on checking arguments and making results.
"""

import argparse
import copy
import functools
import statistics
import time
import warnings

from timing import print_summary, timed
from workloads import WORKLOADS, seeded

import numfuse as nf

TOLERANCE = 0.1
SHORTEST_JUDGED = 1e-4


def call_seconds(fast, original, writes, seconds):
    """As in a profile, a function that writes its arguments starts from the same ones each time."""
    samples, deadline = [], time.perf_counter() + seconds
    while len(samples) < 5 or time.perf_counter() < deadline:
        arguments = copy.deepcopy(original) if writes else original
        samples.append(timed(functools.partial(fast, *arguments))[1])
    return statistics.median(samples)


def measure(build, rounds, seconds):
    """Seconds for a call before any profile, for one after, and in a profile's kernels."""
    workload = seeded(build, 0)
    fast = nf.jit(nf.value_and_grad(workload.fn) if workload.grad else workload.fn)
    lowered = fast.lower(*workload.args)
    code, writes = lowered.as_text("asm"), "\n  write " in lowered.as_text("optimized")
    call = functools.partial(call_seconds, fast, workload.args, writes, seconds)
    before = min(call() for _ in range(rounds))
    # They take turns, so that a busy spell slows both.
    pairs = [(nf.profile(fast, *workload.args).kernel_seconds, call()) for _ in range(rounds)]
    kernels, after = map(min, zip(*pairs, strict=True))
    is_same = fast.cache_info().compiles == 1 and lowered.as_text("asm") == code
    return before, after, kernels, is_same


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=[build.__name__ for build in WORKLOADS])
    parser.add_argument("--rounds", type=int, default=3, help="the best counts (default: 3)")
    parser.add_argument("--seconds", type=float, default=0.25, help="for each timing")
    options = parser.parse_args()
    warnings.simplefilter("ignore")

    print(f"{'':24}{'call, ms':>10}{'kernels, ms':>13}{'kernels/call':>14}{'after/before':>14}")
    sums, changes, failures = [], [], 0
    for build in WORKLOADS:
        if options.only and build.__name__ not in options.only:
            continue
        before, after, kernels, is_same = measure(build, options.rounds, options.seconds)
        is_judged = after >= SHORTEST_JUDGED
        sums += [kernels / after] * is_judged
        changes.append(after / before)
        faults = ["OVER 10% APART"] * (is_judged and abs(kernels / after - 1) > TOLERANCE)
        faults += ["THE CODE CHANGED"] * (not is_same)
        failures += bool(faults)
        times = (
            f"{after * 1e3:10.3f}{kernels * 1e3:13.3f}{kernels / after:14.2f}{changes[-1]:14.2f}"
        )
        print(f"{build.__name__:24}{times}  {', '.join(faults)}".rstrip(), flush=True)
    if sums:
        print_summary(f"kernels over call, in {len(sums)} programs", sums)
    print_summary("unprofiled calls, after profiling over before", changes)
    return int(failures > 0)


if __name__ == "__main__":
    raise SystemExit(main())
