"""Time code for run-time shapes against static code, on the race's workloads and some stencils.

    python benchmarks/dynamic_shapes.py --only attention,heat

Each workload is compiled for its exact shapes, with its batch or length as a dynamic axis, and with
all its long axes dynamic. Each answer is checked against the static one, and that against NumPy's.
A ratio is a time over that of static code. The products' routines are compiled first, so that the
first calls compile only the programs themselves.
"""

import argparse
import copy
import os
import statistics
import time

os.environ["NUMFUSE_CACHE"] = "0"

import numpy as np
from race import agrees, snapshot, some_of
from workloads import WORKLOADS, Workload, normal, seeded, uniform

import numfuse as nf

_LONGEST_STATIC = 16  # A shorter axis counts coordinates or taps, and rarely changes.
_SHORTEST_SAMPLE = 0.002
# By argument, the axes that hold the batch or the length, unless that is the first of some arrays.
LENGTHS = {
    "attention": {0: [1], 1: [1], 2: [1]},
    "matmul": {0: [0]},
    "conjugate_gradient": {0: [0, 1], 1: [0]},
    "cholesky_by_columns": {0: [0, 1]},
    "sparse_rows": {0: [0], 1: [0], 2: [0], 3: [0]},
}


def periodic_heat():
    def f(u, steps):
        for _ in range(steps):
            around = np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, 1) + np.roll(u, -1, 1)
            u = u + 0.2 * (around - 4 * u)
        return u

    return Workload("loops", f, (uniform(0, 1, 400, 400), 50))


def periodic_slope():
    def f(u):
        return (8 * (np.roll(u, -1) - np.roll(u, 1)) - np.roll(u, -2) + np.roll(u, 2)) / 12

    return Workload("fusion", f, (uniform(0, 1, 200_000),))


def padded_blur():
    def f(image):
        p = np.pad(image, 1)
        return (p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] + 4 * image) / 8

    return Workload("fusion", f, (normal(700, 700),))


BUILDS = {one.__name__: one for one in (*WORKLOADS, periodic_heat, periodic_slope, padded_blur)}


def length_axes(name, args):
    """For each leaf of the arguments, the axes that hold the batch or the length."""
    arrays = {at: one for at, one in enumerate(args) if isinstance(one, np.ndarray)}
    first = len(next(iter(arrays.values())))
    chosen = LENGTHS.get(name) or {at: [0] for at, one in arrays.items() if len(one) == first}
    return [chosen.get(at, []) for at, one in enumerate(args) for _ in nf.tree.leaves(one)]


def long_axes(name, args):
    shapes = map(np.shape, nf.tree.leaves(args))
    return [
        {*lengths, *(axis for axis, size in enumerate(shape) if size > _LONGEST_STATIC)}
        for shape, lengths in zip(shapes, length_axes(name, args), strict=True)
    ]


def no_axes(name, args):
    return [[] for _ in nf.tree.leaves(args)]


MODES = {"static": no_axes, "length": length_axes, "all": long_axes}


def compiled(work, axes):
    """A function of the workload's leaves, and copies of them. Equal sizes share a name."""
    leaves, structure = nf.tree.flatten(copy.deepcopy(work.args))
    function = nf.value_and_grad(work.fn) if work.grad else work.fn
    names = [f"leaf{at}" for at in range(len(leaves))]
    dynamic = {
        name: {axis: f"size{leaf.shape[axis]}" for axis in own}
        for name, leaf, own in zip(names, leaves, axes, strict=True)
        if own
    }

    def flat(**given):
        return function(*nf.tree.unflatten(structure, list(given.values())))

    return nf.jit(flat, strict=True, dynamic_axes=dynamic), dict(zip(names, leaves, strict=True))


def measure(name, modes, seconds, clock):
    """For each mode, the time of a warm call and that of the first."""

    def timed(call, count=1):
        start = clock()
        for _ in range(count):
            result = call()
        return result, (clock() - start) / count

    work, calls, firsts = seeded(BUILDS[name], 0), {}, {}
    want = None if work.grad else snapshot(work.fn(*copy.deepcopy(work.args)))
    for mode in modes:
        fast, leaves = compiled(work, MODES[mode](name, work.args))
        calls[mode] = lambda fast=fast, leaves=leaves: fast(**leaves)
        answer, firsts[mode] = timed(calls[mode])
        want = want or snapshot(answer)
        if not agrees(snapshot(answer), want):
            raise SystemExit(f"{name}: wrong answer in mode {mode!r}")
        timed(calls[mode], 4)
    batch = max(1, int(_SHORTEST_SAMPLE / timed(calls["static"], 2)[1]))
    samples, deadline = {mode: [] for mode in modes}, clock() + seconds * len(modes)
    while clock() < deadline or len(samples["static"]) < 5:
        for mode, call in calls.items():  # In turns, so that all meet the same noise.
            call()
            samples[mode].append(timed(call, batch)[1])
    return {mode: (statistics.median(samples[mode]), firsts[mode]) for mode in modes}


def warm_up():
    def products(a, b):
        return a @ b, a @ b.T

    for dtype in (np.float32, np.float64):
        a = np.ones((8, 8), dtype)
        nf.jit(products, dynamic_axes={"a": {0: "n", 1: "n"}, "b": {0: "n", 1: "n"}})(a, a)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", **some_of(BUILDS))
    parser.add_argument("--modes", **some_of(list(MODES)[1:]))
    parser.add_argument("--seconds", type=float, default=0.3, help="for each timing (default: 0.3)")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    warm_up()
    titles = [*options.modes, *(f"first {mode}" for mode in options.modes)]
    print(f"{'':24}{'static ms':>10}{'first ms':>11}", *(f"{title:>14}" for title in titles))
    table = {}
    for name in options.only:
        times = measure(name, ["static", *options.modes], options.seconds, clock)
        static = times.pop("static")
        table[name] = [one[at] / static[at] for at in (0, 1) for one in times.values()]
        cells = (f"{ratio:14.2f}" for ratio in table[name])
        print(f"{name:24}{static[0] * 1e3:10.4g}{static[1] * 1e3:11.0f}", *cells, flush=True)
    raced = [table[build.__name__] for build in WORKLOADS if build.__name__ in table]
    for title, rows in (("the race", raced), ("all", table.values())):
        means = map(statistics.geometric_mean, zip(*rows, strict=True))
        print(f"{'geometric mean, ' + title:45}", *(f"{mean:14.2f}" for mean in means))


if __name__ == "__main__":
    main()
