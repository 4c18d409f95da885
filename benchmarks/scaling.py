"""How numfuse's costs grow with the length of a loop, and how soon it gives up or stops.

python benchmarks/scaling.py
"""

import argparse
import functools
import os
import signal
import threading
import time

import numpy as np
from timing import seconds_per_call, timed

import numfuse as nf

WRITES = 100_000


def relax(x, steps):
    for _ in range(steps):
        x = x + 0.01 * np.sin(x)
    return x


def relax_briefly(x):
    for _ in range(100):
        x = x + 0.01 * np.sin(x)
    return x


def relax_at_length(x):
    for _ in range(10_000_000):
        x = x + 0.01 * np.sin(x)
    return x


def smooth(x):
    for i in range(1, len(x)):
        x[i] = 0.5 * (x[i] + x[i - 1])


def named(x, scales):
    for step in range(10_000_000):
        x = x * scales[f"step{step}"]  # Python needs `step` to know which entry to compile.
    return x


def orbit(x, limit):
    while x[0] < limit:
        x[0] = np.cos(x[0])


def compile_seconds(function, *arguments):
    return timed(lambda: nf.jit(function, strict=True).lower(*arguments).compile())[1]


def refusal_seconds():
    start = time.perf_counter()
    try:
        nf.jit(named).lower(np.ones(8), {"step0": 2.0})
    except nf.CaptureError:
        return time.perf_counter() - start
    raise SystemExit("the loop that cannot be unrolled was not refused")


def interrupt_seconds():
    """From SIGINT, sent during an endless loop, until the caller sees KeyboardInterrupt."""
    fast = nf.jit(orbit, strict=True)
    fast(np.zeros(1), 0.5)
    sent = []

    def interrupt():
        sent.append(time.perf_counter())
        os.kill(os.getpid(), signal.SIGINT)

    try:
        threading.Timer(0.3, interrupt).start()
        fast(np.zeros(1), 2.0)
    except KeyboardInterrupt:
        return time.perf_counter() - sent[0]
    raise SystemExit("the endless loop ended")


def print_pair(title, small, large):
    print(f"{title:<58}{small * 1e3:9.2f} ms{large * 1e3:9.2f} ms{large / small:7.2f}x", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5, help="repeats of each (default: 5)")
    rounds = range(max(1, parser.parse_args().rounds))
    # A shell starts its background jobs with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)

    x = np.ones(8)
    compile_seconds(relax, x, 1)  # The first compile also loads LLVM.
    for title, cases in {
        "an argument": [(relax, x, 100), (relax, x, 10_000_000)],
        "a literal": [(relax_briefly, x), (relax_at_length, x)],
    }.items():
        times = [[compile_seconds(*case) for case in cases] for _ in rounds]
        print_pair(f"compile 100 and 10,000,000 steps, counted by {title}", *np.min(times, axis=0))

    fast = nf.jit(smooth, strict=True)
    calls = [functools.partial(fast, np.ones(size)) for size in (WRITES, 10 * WRITES)]
    times = [[seconds_per_call(call, 0.1) for call in calls] for _ in rounds]
    print_pair(f"run {WRITES:,} and {10 * WRITES:,} element writes", *np.min(times, axis=0))

    for title, measure in {
        "refuse to unroll 10,000,000 steps, at worst": refusal_seconds,
        "stop an endless loop after Ctrl-C, at worst": interrupt_seconds,
    }.items():
        print(f"{title:<58}{max(measure() for _ in rounds) * 1e3:9.2f} ms", flush=True)


if __name__ == "__main__":
    main()
