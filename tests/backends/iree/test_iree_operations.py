"""What IREE computes, against the interpreter: every function, every dtype, and random graphs."""

import itertools
import os

import numpy as np
import pytest
from backends.cpu.graphs import trace
from backends.cpu.random_graphs import random_graph
from backends.xla.test_xla_functions import DTYPES, assert_agree, calls, samples
from backends.xla.test_xla_graphs import assert_equal, without_host_calls
from harness import agree, check

import numfuse as nf
from numfuse.backends import IREE
from numfuse.backends.reference import Reference
from numfuse.ir.rewrite import rewrite
from numfuse.ops.elementwise import Cast, Elementwise

pytestmark = pytest.mark.thorough
SEEDS = range(*map(int, os.environ.get("NUMFUSE_TEST_SEEDS", "0:6").split(":")))


def both(function, *arguments):
    graph, arguments = trace(function, arguments)
    return IREE().compile(graph)(arguments), Reference().compile(graph)(arguments)


@pytest.mark.parametrize("dtype", ["?", "i1", "i8", "u1", "u8", "f2", "f4", "f8", "c16"])
def test_functions(dtype):
    numbers, found = samples(np.dtype(dtype)), list(calls(np.dtype(dtype)))
    operands = [np.array(side) for side in zip(*itertools.product(numbers, repeat=2), strict=True)]
    results = both(lambda *xs: [Elementwise(f)(*(*xs, xs[1])[:n]) for f, n in found], *operands)
    assert_agree([name for name, _ in found], results, operands)


@pytest.mark.parametrize("dtype", ["?", "i1", "u8", "f2", "f8", "c8"])
def test_conversions(dtype):
    numbers, targets = samples(np.dtype(dtype)), list(map(np.dtype, DTYPES))
    got, want = both(lambda x: [Cast(target)(x) for target in targets], numbers)
    for target, mine, theirs in zip(targets, got, want, strict=True):
        # NumPy's own loops disagree about floats beyond an unsigned range.
        is_open = numbers.dtype.kind in "fc" and target.kind == "u"
        kept = (numbers.real > -1) & (numbers.real < 2.0**31) if is_open else ...
        np.testing.assert_array_equal(mine[kept], theirs[kept], str(target), strict=True)


def moved(x, i):
    changed, total = x.copy(), x[0].copy()
    changed[i] = x[:3]
    np.add.at(changed, (i, i), x[0, :3])
    for at in i:
        total = total + x[at] if at else total
    along = np.sort(x), np.argsort(x, 0, stable=True), x.max(0), x.argmin(1), x.cumsum(1)
    return changed, total, along, x[i, ::-1], x @ x.T, np.pad(x, 1), x.sum(), x[:0] * 2


@pytest.mark.parametrize("dtype", ["?", "i1", "u4", "f2", "f8", "c16"])
def test_array_operations(dtype):
    x = np.random.default_rng(0).integers(-3, 4, (4, 5)).astype(dtype)
    check(moved, x, np.array([3, 0, 3]), backends=["iree"], exact=True)


def factorised(a, b):
    slope = None if a.dtype.kind == "c" else nf.grad(lambda b: np.linalg.solve(a, b).sum())
    return np.linalg.cholesky(a), np.linalg.solve(a, b), slope and slope(b)


@pytest.mark.parametrize("dtype", ["f8", "c16"])
def test_triangular_factors(dtype):
    real, imaginary = np.random.default_rng(0).normal(size=(2, 2, 3, 3))
    b = real + 1j * imaginary if dtype == "c16" else real
    fast = check(factorised, b @ b.conj().mT + np.eye(3), b, backends=["iree"])
    agree(fast, factorised, -b @ b.conj().mT - np.eye(3), b)


@pytest.mark.parametrize("seed", SEEDS)
def test_windows_and_writes(seed):
    graph, arguments = random_graph(seed)
    graph = rewrite(graph, without_host_calls)
    mine, theirs = ([x.copy() for x in arguments] for _ in range(2))
    assert_equal(IREE().compile(graph)(mine), Reference().compile(graph)(theirs))
    assert_equal(mine, theirs)
