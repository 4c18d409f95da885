"""Steps that read the rows of one matrix do so in one pass."""

import numpy as np
import pytest
from harness import agree, check

import numfuse as nf
from numfuse.backends.cpu.backend import CPU
from numfuse.loops.passes.tiling import shared_rows


class Uncached(CPU):
    pass


@pytest.fixture(autouse=True)
def small_caches(monkeypatch):
    monkeypatch.setattr(shared_rows, "_SMALLEST_MATRIX", 1 << 12)
    monkeypatch.setattr(shared_rows, "_BLOCK_BYTES", 1 << 12)


def operands(rows=1203, columns=70, dtype=np.float64):
    random = np.random.default_rng(0).normal
    return [random(size=shape).astype(dtype) for shape in ((rows, columns), columns, rows)]


def normal_equations(a, x, y):
    return a.T @ (a @ x - y)


def descent(a, x, y):
    for _ in range(3):
        error = np.tanh(a @ x) - y
        loss = (error * error).mean()
        x = x - (error @ a) / len(y)
    return x, loss, error


def both_sides(a, x, y):
    return y @ a, a @ x, a.max(axis=0), a.sum(axis=1)


def as_sums(a, x, y):
    return (a * ((a * x).sum(axis=1) - y)[:, None]).sum(axis=0)


def several_vectors(a, x, y):
    return np.tanh(a @ np.stack([x, x * x, -x], axis=1)).T @ a


def updated(a, x, y):
    a -= np.outer(a @ x, x) / 100
    return y @ a


def waits_for_a_total(a, x, y):
    r = a @ x
    return a.T @ (r / np.abs(r).sum())


def rows_that_meet(a, x, y):
    r = a @ x
    return a.T @ (r + r[::-1]), a @ (a.T @ y)[::-1] * 1e-3


def cases():
    yield from ((descent, True), (waits_for_a_total, False))
    for function in (normal_equations, both_sides, as_sums, several_vectors, updated):
        yield pytest.param(function, True, marks=pytest.mark.thorough)
    yield pytest.param(rows_that_meet, None, marks=pytest.mark.thorough)


@pytest.mark.parametrize("function, is_shared", list(cases()))
def test_one_pass(function, is_shared):
    fast = check(function, *operands(), backends=[Uncached()])
    assert is_shared in (None, "reducing" in fast.lower(*operands()).as_text("loops"))


@pytest.mark.thorough
def test_sizes_that_are_known_only_at_run_time():
    axes = {"a": {0: "n", 1: "m"}, "x": {0: "m"}, "y": {0: "n"}}
    fast = nf.jit(normal_equations, backend=Uncached(), strict=True, dynamic_axes=axes)
    assert "reducing" in fast.lower(*operands()).as_text("loops")
    for shape in ((0, 5), (300, 0), (255, 9), (256, 9), (2000, 1), (257, 700)):
        agree(fast, normal_equations, *operands(*shape))


@pytest.mark.thorough
def test_views_and_single_precision():
    a, x, y = operands(4000, 40, np.float32)
    for view in (a, a[::-1], np.asfortranarray(a), np.hstack([a, a])[:, 3:43]):
        check(normal_equations, view, x, y, backends=[Uncached()])
