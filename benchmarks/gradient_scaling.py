"""How the time and memory of a gradient grow with the number of element writes in a loop.

python benchmarks/gradient_scaling.py
"""

import argparse
import concurrent.futures
import multiprocessing
import resource

import numpy as np
from timing import seconds_per_call

import numfuse as nf

WRITES = 300_000
ROW = 100


def recurrence(x):
    y = np.zeros_like(x)
    for i in range(1, len(x)):
        y[i] = np.tanh(y[i - 1] * x[i] + x[i - 1])
    return y @ y


def conditional(x):
    y = x.copy()
    for i in range(1, len(x)):
        if y[i - 1] > 0.5:
            y[i] *= y[i - 1]
    return y.sum()


def until_large(x):
    y, i = x.copy(), 1
    while i < len(y) and y[i - 1] < 2:
        y[i] += np.sin(y[i] * y[i - 1])
        i += 1
    return y.sum()


def table(x):
    y = x.reshape(-1, ROW).copy()
    for i in range(1, len(y)):
        for j in range(1, ROW):
            y[i, j] += 0.5 * max(y[i - 1, j], y[i, j - 1])
    return y.sum()


def prepared(function, size):
    x = np.random.default_rng(0).random(size)
    return nf.jit(nf.grad(function), strict=True).lower(x).compile(), x


def peak_bytes(function, size):
    """How far one call raises the most memory that this process has held. Linux counts in KiB."""
    gradient, x = prepared(function, size)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    gradient(x)
    return 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)


def in_new_process(function, *arguments):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def seconds(function, size):
    gradient, x = prepared(function, size)
    return seconds_per_call(lambda: gradient(x), 0.3)


def main():
    argparse.ArgumentParser(description=__doc__.splitlines()[0]).parse_args()
    sizes = (WRITES, 10 * WRITES)
    print(
        f"Per write, for {sizes[0]:,} and {sizes[1]:,} writes. Linear growth keeps each pair level."
    )
    for function in (recurrence, conditional, until_large, table):
        memory = [in_new_process(peak_bytes, function, size) / size for size in sizes]
        times = [1e9 * seconds(function, size) / size for size in sizes]
        print(
            f"{function.__name__:<14}{times[0]:7.1f}{times[1]:7.1f} ns"
            f"{memory[0]:9.1f}{memory[1]:7.1f} bytes",
            flush=True,
        )


if __name__ == "__main__":
    main()
