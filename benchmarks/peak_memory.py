"""Peak resident memory, against plain NumPy's, and what is still held afterwards.

    python benchmarks/peak_memory.py [--dynamic] [--programs FILE] [NAME ...]

Each function is called six times in a new process, so both call paths run. With `--dynamic` its
array arguments have run-time sizes. The figures are in MB above what the process held once the
function had been compiled. "Held" is after the last call, with the function and its result gone.
The address space is limited, so asking for memory that is not used fails too. Linux only. Exits
with 1 if a result differs, or more is held than may stay idle.
"""

import argparse
import contextlib
import gc
import math
import multiprocessing
import re
import resource
import statistics
import time
from pathlib import Path

import numpy as np
from programs import cases_in

import numfuse as nf

IDLE_MB, ROOM_MB = 70, 2500
FLOOR_MB = 10  # Added to both sides of a ratio, since a few huge pages are noise.
CASES = {}
N = 50_000_000


def case(*makers):
    """Each argument is given by a function that makes it."""

    def listed(function):
        CASES[function.__name__] = lambda: (function, [make() for make in makers])
        return function

    return listed


def ones(*shape):
    return lambda: np.ones(shape)


def places():
    return np.array([5, 6, 10**7, 4 * 10**7])


def given(value):
    return lambda: value


# What is never reached.


@case(ones(100), ones(140_000, 4))
def product_in_a_loop(x, a):
    total = 0.0
    for i in range(len(x)):
        if x[i] < 0:
            total += (a @ a.T)[i, i]
        total += x[i]
    return total


@case(ones(140_000))
def outer_in_a_branch(x):
    if x[0] < 0:
        return np.cumsum(np.outer(x, x), 0)[::-1].cumsum(1).max()
    return x.sum()


@case(ones(140_000), given(np.int64(0)))
def loop_of_no_trips(x, trips):
    total = 0.0
    for i in range(trips):
        total += np.exp(x[:, None] - x)[i].max()
    return total


@case(ones(140_000), given(np.int64(0)))
def inner_loop_of_no_trips(x, trips):
    total = 0.0
    for i in range(50):
        total += x[i]
        for j in range(trips):
            total += np.exp(x[:, None] - x)[i, j]
    return total


@case(ones(140_000))
def while_never_entered(x):
    total = x[0]
    while total < 0:
        total += np.cumsum(x[:, None] * x, 1)[:, -1].min()
    return total


@case(ones(140_000))
def after_a_return(x):
    for i in range(len(x)):
        if x[i] > 0:
            return x[i]
    return np.sort(x[:, None] + x, axis=1)[:, 7].sum()


@case(ones(140_000))
def after_a_break(x):
    total = 0.0
    for i in range(len(x)):
        if x[i] > 0:
            break
        total += np.cumsum(np.outer(x, x), 1)[i, i]
    return total


@case(ones(140_000))
def after_a_raise(x):
    if x[0] > 0:
        raise ValueError("positive")
    return np.outer(x, x)


@case(ones(140_000), lambda: np.full(10, 10**9))
def after_a_bad_index(x, at):
    total = 0.0
    for i in range(len(at)):
        total += x[at[i]]
        total += np.cumsum(np.outer(x, x), 1)[i, i]
    return total


@case(ones(140_000), lambda: np.zeros(1, bool))
def under_a_setting(x, verbose):
    out = np.empty(100)
    for i in range(100):
        out[i] = x[i] * 2
        if verbose[0]:
            out[i] += np.cumsum(np.outer(x, x), 0)[i, i]
    return out


@case(ones(140_000))
def optional_table(x):
    table = None
    if x[0] < 0:
        table = np.outer(x, x)
    total = x.sum()
    if table is not None:
        total += table[3].sum()
    return total


@case(ones(140_000))
def conditional_expression(x):
    return x * 2 if x[0] > 0 or np.outer(x, x).cumsum(0).min() > 0 else np.sort(x[:, None] - x)[0]


@case(ones(10_000_000))
def rare_pass_over_the_data(x):
    total = 0.0
    for i in range(1000):
        if x[i] < 0:
            total += np.cumsum(np.exp(x))[i] + np.cumsum(x * x)[i]
    return total


@case(ones(140_000))
def in_a_handler(x):
    try:
        if x[0] < 0:
            raise ValueError
        return x.sum()
    except ValueError:
        return np.cumsum(np.outer(x, x), 0).max()


@case(ones(140_000), given(np.int64(0)))
def optional_result(x, want_matrix):
    return np.outer(x, x) if want_matrix > 0 else None


@case(ones(140_000), given(np.int64(0)), dict)
def optional_entry(x, want_matrix, state):
    state["matrix"] = np.outer(x, x) if want_matrix > 0 else 0.0
    return x.sum()


@case(ones(140_000))
def result_of_a_search(x):
    for i in range(len(x)):
        if x[i] < 0:
            return i, np.outer(x, x)
    return -1, x * 2


# Zeros that are hardly touched.


@case(places)
def marks(at):
    seen = np.zeros(8 * N, bool)
    seen[at] = True
    return seen[at + 1].any()


@case(places)
def marks_returned(at):
    table = np.zeros(N)
    table[at] = 1.5
    return table


@case(places, given(np.int64(N)))
def marks_in_a_loop(at, size):
    table = np.zeros(size, np.int64)
    for i in range(len(at)):
        table[at[i]] += i
    return table


@case(given(np.int64(N)))
def only_zeros(size):
    return np.zeros(size), np.zeros(N, np.float32)


@case(ones(7000))
def first_row(x):
    grid = np.zeros((len(x), len(x)))
    grid[0] = x
    grid[-1] = 2 * x
    return grid


@case(places)
def counts(at):
    table = np.zeros(N, np.int64)
    np.add.at(table, at, 1)
    return table.sum(), table[at].max()


@case(places)
def sparse_bincount(at):
    return np.bincount(at, minlength=N)


@case(places)
def tables_in_turn(at):
    total = 0
    for i in range(5):
        table = np.zeros(N, np.int32)
        table[at + i] = i
        total += table[at].sum()
    return total


@case(places)
def zeros_in_a_branch(at):
    table = np.zeros(N)
    if at[0] > 0:
        table[at] = 1
    else:
        table = np.cumsum(table + 1)
    return table


@case(lambda: np.zeros(N), places)
def like_an_argument(x, at):
    out = np.zeros_like(x)
    out[at] = x[at] + 1
    return out


@case(given(np.int64(27)))
def roomy_buffer(n):
    steps, count = np.zeros(N, np.int64), 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps[count] = n
        count += 1
    return steps[:count].copy()


@case(places)
def two_tables(at):
    real, waves = np.zeros(N // 2), np.zeros(N // 2, complex)
    real[at // 2], waves[at // 2] = 1, 1j
    return real, waves


@case(ones(7000))
def identity(x):
    return np.eye(len(x))


@case(ones(10))
def two_slices(x):
    signal = np.zeros(N)
    signal[:10] = x
    signal[1000:1010] = -x
    signal[:: 10**7] += 1
    return signal


@case(ones(10))
def padded_and_read(x):
    signal = np.zeros(N)
    signal[:10] = x
    signal[int(x.sum())] = 5
    return signal.reshape(1000, -1)


@case(lambda: np.zeros(N, bool))
def through_a_mask(mask):
    out = np.zeros(len(mask))
    out[mask] = 1
    return out


@case(lambda: np.random.default_rng(0).random(N // 2) < 0.5)
def through_a_dense_mask(mask):
    out = np.zeros(len(mask))
    out[mask] = 1
    return out


@case(lambda: np.zeros(N))
def roots_through_masks(x):
    out = np.zeros_like(x)
    out[x > 0] = np.sqrt(x[x > 0])
    out[x < 0] = -1
    return out


@case(places)
def rows_of_a_table(at):
    table = np.zeros((N // 100, 100), np.float32)
    for i in range(len(at)):
        row = table[at[i] // 100]
        row += i
    return table.T


@case(places)
def visited(at):
    seen, steps = np.zeros(8 * N, bool), 0
    k = at[0]
    while not seen[k]:
        seen[k] = True
        k = (k * k + 1) % 1009
        steps += 1
    return steps


@case(ones(200, 200))
def corner_of_a_grid(x):
    grid = np.zeros((7000, 7000))
    for i in range(len(x)):
        for j in range(x.shape[1]):
            grid[i, j] = math.sqrt(x[i, j])
    return grid


# Large temporaries and results.


@case(ones(4000))
def running_sums(x):
    return np.cumsum(np.cumsum(np.outer(x, x), 0)[::-1], 1).max()


@case(ones(4000))
def filled_by_a_loop(x):
    out = np.empty((len(x), len(x)))
    out[0] = x
    for i in range(1, len(x)):
        out[i] = out[i - 1] * 0.5 + x
    return out


@case(ones(3000, 3000))
def smoothing(u):
    for _ in range(5):
        u = 0.5 * (np.roll(u, 1, 0) + np.roll(u, -1, 1))
    return u


@case(ones(12_000_000))
def growing_stages(x):
    first = np.cumsum(x[: len(x) // 2])[::-1].cumsum().max()
    second = np.cumsum(x * first)[::-1].cumsum().max()
    return np.concatenate([x, x]) * second


@case(ones(12_000_000))
def masked(x):
    return np.cumsum(x[x > 0])[::2].copy()


@case(ones(2_000_000))
def many_middling(x):
    parts = [np.cumsum(x + k) for k in range(10)]
    return sum(part[::-1].cumsum() * part for part in parts).sum()


@case(ones(6_000_000))
def sum_of_stages(x):
    total = x * 0
    for scale in (1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0):
        total = total + np.cumsum(x * scale)
    return total


@case(ones(500_000, 16), ones(8, 16, 16))
def sum_of_products(x, weights):
    return sum(x @ weight for weight in [weights[k] for k in (0, 1, 2, 3, 4, 5, 6, 7)])


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def summary(result):
    """Reading untouched zeros makes no page resident."""
    if isinstance(result, tuple):
        return list(map(summary, result))
    is_numeric = isinstance(result, np.ndarray | np.number | float | int)
    return [np.shape(result), f"{np.sum(result):.6g}"] if is_numeric else None


def measure(name, engine):
    function, args = CASES[name]()
    if engine != "numpy":
        names = function.__code__.co_varnames
        axes = {
            names[at]: {axis: f"n{at}_{axis}" for axis in range(arg.ndim)}
            for at, arg in enumerate(args)
            if engine == "dynamic" and getattr(arg, "ndim", 0)
        }
        function = nf.jit(function, dynamic_axes=axes or None)
        with contextlib.suppress(nf.CaptureError):  # It has graph breaks.
            function.lower(*args).compile()
    resource.setrlimit(resource.RLIMIT_AS, (int(megabytes("VmSize") + ROOM_MB) * 10**6,) * 2)
    Path("/proc/self/clear_refs").write_text("5")
    before = megabytes("VmRSS")
    for _ in range(6):
        start = time.process_time()
        try:
            result = function(*args)
        except Exception as error:
            seconds, outcome = time.process_time() - start, type(error).__name__
        else:
            seconds, outcome = time.process_time() - start, summary(result)
            del result
    del function
    gc.collect()
    return outcome, megabytes("VmHWM") - before, megabytes("VmRSS") - before, seconds * 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--programs", type=Path, help="measure its cases instead: see programs.py")
    parser.add_argument("--dynamic", action="store_true")
    options, failed, ratios = parser.parse_args(), False, []
    if options.programs:
        CASES.clear()
        CASES.update((make.__name__, make) for make in cases_in(options.programs))
    print(f"{'':27}NumPy, MB  numfuse  ratio  held  NumPy, ms  numfuse")
    for name in options.names or CASES:
        runs = []
        for engine in ("numpy", "dynamic" if options.dynamic else "static"):
            with multiprocessing.get_context("fork").Pool(1) as process:
                runs.append(process.apply(measure, (name, engine)))
        (wanted, peer, _, slow), (found, ours, held, fast) = runs
        faults = [f"gave {found}"] * (found != wanted) + ["holds too much"] * (held > IDLE_MB)
        ratios.append((ours + FLOOR_MB) / (peer + FLOOR_MB))
        figures = f"{peer:10.0f}{ours:9.0f}{ratios[-1]:7.2f}{held:6.0f}{slow:11.1f}{fast:9.1f}"
        print(f"{name[:26]:26}{figures}  {', '.join(faults)}", flush=True)
        failed |= bool(faults)
    print(f"peak against NumPy's: geometric mean {statistics.geometric_mean(ratios):.2f}")
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
