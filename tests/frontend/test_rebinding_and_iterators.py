"""Containers that a branch replaces, and iterators that a loop advances."""

import contextlib
import copy
import dataclasses

import numpy as np
import pytest
from harness import BACKENDS, agree

import numfuse as nf

SAMPLES = np.random.default_rng(0).random((3, 24))


def flushed(x):
    waiting, sums = [], []
    for value in x:
        waiting.append(value)
        if value > 0.7:
            sums.append(sum(waiting))
            waiting = []
    return sums, waiting


def filtered(x):
    alive = [x[0]]
    for value in x:
        if value > 0.5:
            alive = [item for item in alive if item > 0.3]
        alive.append(value)
    return alive


def older_one_is_still_seen(x):
    first = current = {"total": x[0]}
    for value in x:
        current["total"] += value
        if value > 0.8:
            current = {"total": value}
    return first, current, first is current


@dataclasses.dataclass(order=True)
class Walker:
    row: int = 0
    column: int = 0
    cost: float = dataclasses.field(default=0.0, compare=False)


def restarted_object(x):
    walker, goal, arrivals = Walker(), Walker(2, 1), 0
    for value in x:
        walker.row += 1
        walker.cost += value
        arrivals += walker == goal
        arrivals += 10 * (walker != goal and walker >= goal)
        if value > 0.6:
            walker = Walker(0, 1, value)
    return walker.row, arrivals


def merged(x):
    left, right = iter(np.sort(x[:10])), iter(np.sort(x[10:]))
    a, b, total = next(left, None), next(right, None), x[0]
    while a is not None and b is not None:
        if a < b:
            total, a = total / 2 + a, next(left, None)
        else:
            total, b = total / 2 + b, next(right, None)
    return total, sum(left, x[0]), sum(right, x[0])


def runs_out(x):
    items, total = iter(x), 0.0
    while total < 12.5:
        total += next(items)
    return total


class Batches:
    def __init__(self, x):
        self.x = x

    def __iter__(self):
        self.at = 0
        return self

    def __next__(self):
        if self.at >= len(self.x) or self.x[self.at] > 0.9:
            raise StopIteration
        self.at += 5
        return self.x[self.at - 5 : self.at]


def own_iterator(x):
    batches, total = Batches(x), x[0]
    for _ in range(2):
        for batch in batches:
            total += batch.mean()
    return total, batches.at


def starred(x):
    large = [value for value in x if value > 0.75]
    first, second, *middle, last = large
    head, *rows = x.reshape(4, 6)
    rows[0][0] = head[1]
    *sizes, width = x.reshape(2, 3, 4).shape
    return first, second, middle, last, sizes, width


@contextlib.contextmanager
def setting(options, scale):
    before, options["scale"] = options["scale"], scale
    try:
        yield
    finally:
        options["scale"] = before


def checked_inside_a_manager(x):
    options = {"scale": 2.0}
    with setting(options, 3.0):
        assert np.isfinite(x).all()
        y = x * options["scale"]
    return y * options["scale"]


def root_of(parents, item):
    if parents[item] != item:
        parents[item] = root_of(parents, parents[item])
    return parents[item]


def components(x):
    parents = np.arange(10)
    for a, b in (x.reshape(-1, 2) * 10).astype(int):
        parents[root_of(parents, a)] = root_of(parents, b)
    return parents


def hashed(x):
    state = 0xCBF29CE484222325
    for byte in (x * 256).astype(np.uint8):
        state = ((state ^ int(byte)) * 0x100000001B3) & 0xFFFFFFFFFFFFFFFF
    return state


def copy_of_a_hosted_log(x):
    model, best = {"w": x * 1, "log": []}, None
    for value in x:
        model["log"].append(f"{value:.2f}")
        if value > 0.8:
            best = copy.deepcopy(model)
    return best


NATIVE = [
    *(flushed, filtered, older_one_is_still_seen, restarted_object, merged, runs_out),
    *(own_iterator, starred, checked_inside_a_manager),
]


@pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("program", [*NATIVE, components, hashed, copy_of_a_hosted_log])
def test_it_runs_as_in_python(program, backend):
    fast = nf.jit(program, backend=backend, strict=program in NATIVE)
    for sample in SAMPLES:
        agree(fast, program, sample)
