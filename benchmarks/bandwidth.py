"""Memory-bound kernels, as a share of the bandwidth of a plain copy.

    python benchmarks/bandwidth.py --megabytes 256

Each kernel is charged for reading or writing each of its arrays once. The copy is `np.copyto`, on
one thread or on as many as numfuse has, whichever is faster.
"""

import argparse
import functools
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from timing import print_summary, seconds_per_call

import numfuse as nf
from numfuse.backends.codegen.runtime.pool import thread_count


def scale(out, x):
    out[...] = 2 * x


def triad(out, x, y):
    out[...] = x + 3 * y


def stencil(out, x):
    out[1:-1, 1:-1] = x[2:, 1:-1] + x[:-2, 1:-1] + x[1:-1, 2:] + x[1:-1, :-2]


def normalise_rows(out, x):
    out[...] = x / np.sqrt((x * x).sum(axis=1, keepdims=True))


def total(x):
    return x.sum()


def column_sums(x):
    return x.sum(axis=0)


def dot(x, y):
    return (x * y).sum()


def matrix_vector(x):
    return x @ x[0]


def vector_matrix(x):
    return x[0] @ x


KERNELS = [
    scale, triad, stencil, normalise_rows, total, column_sums, dot, matrix_vector, vector_matrix,
]  # fmt: skip


def copy_bandwidth(out, x, seconds):
    times = [seconds_per_call(lambda: np.copyto(out, x), seconds)]
    parts = [np.array_split(array, thread_count()) for array in (out, x)]
    with ThreadPoolExecutor(thread_count()) as pool:
        times.append(seconds_per_call(lambda: list(pool.map(np.copyto, *parts)), seconds))
    return 2 * x.nbytes / min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=int, default=256, help="in an array (default: 256)")
    parser.add_argument("--seconds", type=float, default=1, help="for each timing (default: 1)")
    options = parser.parse_args()
    side = math.isqrt(max(1, options.megabytes) * 10**6 // 4)
    arrays = np.random.default_rng(0).random((3, side, side), np.float32)

    copy = copy_bandwidth(*arrays[:2], options.seconds)
    print(f"{'copy':16}{copy / 1e9:7.1f} GB/s")
    shares = []
    for kernel in KERNELS:
        used = arrays[: kernel.__code__.co_argcount]
        call = functools.partial(nf.jit(kernel, strict=True), *used)
        bandwidth = used.nbytes / seconds_per_call(call, options.seconds)
        shares.append(bandwidth / copy)
        print(f"{kernel.__name__:16}{bandwidth / 1e9:7.1f} GB/s{shares[-1]:7.0%}", flush=True)
    print_summary("share of the copy's bandwidth", shares)


if __name__ == "__main__":
    main()
