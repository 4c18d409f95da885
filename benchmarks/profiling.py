"""Whether a profile's kernel times add up to the call's time, and other calls keep their code.

    python benchmarks/profiling.py [--only NAME ...]

Plain and profiled calls take turns, so that a busy spell slows both. Each round gives one profile,
and its ratio to the median plain call of that round. Exits with 1 if the median ratio is more than
10% from 1, or if profiling changes what plain calls run. A call under 100 us is listed but not
judged: much of it is spent outside the kernels, on checking arguments and making results.

Keep the cores free. A profile has each kernel's median, which leaves interruptions out, while a
call that is longer than a time slice always has some.
"""

import argparse
import functools
import time
import warnings
from statistics import median

from timing import print_summary, timed
from workloads import WORKLOADS, seeded

import numfuse as nf
from numfuse.api.profiling import runnable
from numfuse.reports.measuring import Profiler
from numfuse.reports.snapshots import Snapshot

TOLERANCE = 0.1
SHORTEST_JUDGED = 1e-4


def one_round(plain, profiler, seconds):
    """Seconds for a plain call, and in a profile's kernels. The order cancels a steady drift."""
    calls, records, deadline = [], [], time.perf_counter() + seconds
    while not calls or time.perf_counter() < deadline:
        calls.append(plain())
        records += [profiler.run(), profiler.run()]
        calls.append(plain())
    return median(calls), profiler.profile(records).kernel_seconds


def measure(build, rounds, seconds):
    """Each round's times, and whether plain calls still run the code that they did before."""
    workload = seeded(build, 0)
    fast = nf.jit(nf.value_and_grad(workload.fn) if workload.grad else workload.fn)
    subject = runnable(fast, workload.args, {})
    snapshot, call = (
        Snapshot(subject.program, subject.items),
        functools.partial(fast, *workload.args),
    )

    def plain():
        """As in a profile, a function that writes its arguments starts from the same ones."""
        seconds = timed(call)[1]
        snapshot.restore()
        return seconds

    plain()
    code = subject.compile()
    profiler = Profiler(subject)  # `nf.profile` makes one too, but compiles it for each profile.
    one_round(plain, profiler, 0)  # Both warm up.
    times = [one_round(plain, profiler, seconds) for _ in range(rounds)]
    return times, fast.cache_info().compiles == 1 and subject.compile() is code


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=[build.__name__ for build in WORKLOADS])
    parser.add_argument("--rounds", type=int, default=7, help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=0.2, help="a round (default: %(default)s)")
    options = parser.parse_args()
    warnings.simplefilter("ignore")

    print(f"{'':24}{'call, ms':>10}{'kernels, ms':>13}{'kernels/call':>14}{'over rounds':>15}")
    judged, failures = [], 0
    for build in WORKLOADS:
        if options.only and build.__name__ not in options.only:
            continue
        times, is_same = measure(build, options.rounds, options.seconds)
        ratios = [kernels / call for call, kernels in times]
        ratio, (call, kernels) = median(ratios), map(median, zip(*times, strict=True))
        is_judged = call >= SHORTEST_JUDGED
        judged += [ratio] * is_judged
        faults = ["OVER 10% APART"] * (is_judged and abs(ratio - 1) > TOLERANCE)
        faults += ["THE CODE CHANGED"] * (not is_same)
        failures += bool(faults)
        row = f"{build.__name__:24}{call * 1e3:10.3f}{kernels * 1e3:13.3f}{ratio:14.2f}"
        row += f"{min(ratios):7.2f} to {max(ratios):.2f}  {', '.join(faults)}"
        print(row.rstrip(), flush=True)
    if judged:
        print_summary(f"kernels over call, in {len(judged)} programs", judged)
    return int(failures > 0)


if __name__ == "__main__":
    raise SystemExit(main())
