"""Selections, scatters and groups in exported code."""

import numpy as np
import pytest
from backends.c.callers import ARM, CHECKED, NATIVE, compare, exported

pytestmark = pytest.mark.system
rng = np.random.default_rng(0)


def summary(x, labels):
    far = abs(x[:200, None] - x)
    grid = np.zeros(12)
    for k in range(len(x)):
        grid[int(x[k] * 11)] += x[k]
    means = np.zeros(8)
    for k in range(8):
        means[k] = x[labels == k].sum() + x[(x > k / 9) & (x < k / 5)].sum()
    order = np.argsort(-far, axis=1, kind="stable")[:, :3]
    return order, np.sort(x)[:90], grid, means, np.bincount(labels % 7, minlength=7)[:7] + 0


@pytest.mark.parametrize(
    "machine",
    [NATIVE, *(pytest.param(at, marks=pytest.mark.thorough) for at in (CHECKED, ARM))],
    ids=["native", "valgrind", "arm"],
)
def test_keys_and_ranks(machine):
    x, labels = rng.random(17_000), rng.integers(0, 9, 17_000)
    axes = {"x": {0: "n"}, "labels": {0: "n"}}
    caller = exported(summary, x, labels, machine=machine, dynamic_axes=axes)
    for count in (1, 70, 1000, 17_000)[: 4 if machine is NATIVE else 3]:
        compare(caller, summary, x[:count], labels[:count])
