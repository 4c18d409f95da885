"""What stays in Python is called in order, on every run, and never frozen."""

import logging
import random
import time

import numpy as np
import pytest
import scipy.linalg
from harness import BACKENDS, assert_same, check, whole_graph

import numfuse as nf

pytestmark = pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
X = np.arange(1.0, 5.0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_print_runs_in_order_with_run_time_values(backend, capsys):
    def f(x):
        print("start", x)
        for i in range(4):
            x = x * 2
            if x[0] > 4:
                print(f"{i:02d}: {x[0]:.1f} {x!r}", "%d" % i, "{}".format(x.sum()), str(i) + "!")  # noqa: UP031, UP032
        print("done", {"i": i}, sep="|")

    f(X)
    want, fast = capsys.readouterr().out, nf.jit(f, backend=backend)
    for _ in range(2):
        fast(X)
        assert capsys.readouterr().out == want


def test_the_legacy_generator_gives_numpys_stream():
    def f(x, n):
        for _ in range(3):
            x = x + np.random.rand(4) * np.random.normal() + random.random()
        order = np.arange(n)
        np.random.shuffle(order)
        return x, order, np.random.randint(0, 9, size=n)

    def twice(function):
        np.random.seed(1)
        random.seed(2)
        return function(X, 5), function(X, 5), np.random.rand()

    assert_same(twice(nf.jit(f)), twice(f))


def test_a_generator_is_left_in_numpys_state():
    def f(x, rng, seed):
        own = np.random.default_rng(seed)
        for i in range(1, 4):
            if rng.random() < 0.7:
                x = x + rng.normal(size=x.shape) + own.integers(0, i)
        return x[rng.permutation(4)], rng.choice(x, 2)

    check(f, X, np.random.default_rng(0), 7, strict=False)


def test_the_clock_is_not_frozen():
    fast = nf.jit(lambda: time.perf_counter() + 0.0)
    assert fast() < fast()


def test_library_functions_without_a_lowering(caplog):
    def f(a):
        logging.getLogger("test").warning("sum %.1f", a.sum())
        return scipy.linalg.expm(a / 9) * 2, scipy.linalg.null_space(a).shape, sorted(a[0])

    for a in (np.eye(3), np.ones((3, 3))):
        check(f, a, strict=False)
    assert "sum 9.0" in caplog.text


def test_one_warning_names_the_line():
    def f(x, rng):
        rng.multivariate_hypergeometric([2, 3], 2, method="count")
        return x

    fast, rng = nf.jit(f), np.random.default_rng(0)
    with pytest.warns(nf.HostCallWarning, match="hypergeometric`") as caught:
        fast(X, rng), fast(X[:2], rng)
    assert [(w.filename, w.lineno) for w in caught] == [(__file__, f.__code__.co_firstlineno + 1)]


def test_strict_refuses_a_host_call():
    with pytest.raises(nf.CaptureError, match=r"time\.time\(\)"):
        nf.jit(lambda x: x + time.time(), strict=True)(X)


@pytest.mark.parametrize("backend", BACKENDS)
def test_host_call(backend):
    seen = []

    def record(x):
        seen.append(x.sum())
        return x[x > 2], x.sum()

    def f(x):
        for _ in range(2):
            kept, total = nf.host_call(record, (nf.ArraySpec([None], float), x[0]), x)
            x = nf.host_call(lambda v: v + total + len(kept), x, x)  # noqa: B023
        return x

    assert_same(nf.jit(f, backend=backend)(X), f(X))
    assert seen[:2] == seen[2:]


def test_a_wrong_declared_result_is_refused():
    fast = whole_graph(lambda x: nf.host_call(np.diff, x, x))
    with pytest.raises(nf.CaptureError, match=r"returned float64\[3\]"):
        fast(X)


def test_a_change_to_a_copied_argument_is_refused():
    fast = whole_graph(lambda x: nf.host_call(lambda v: v.fill(0), None, x))
    with pytest.raises(nf.CaptureError, match="changed one"):
        fast(X)


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_exception_in_a_host_call_reaches_the_caller(backend):
    def fail(x):
        if x[0] > 1:
            raise LookupError("from the host")
        return x

    fast = nf.jit(lambda x: nf.host_call(fail, x, x) + 1, backend=backend)
    with pytest.raises(LookupError, match="from the host"):
        fast(X + 1)
    assert_same(fast(X), X + 1)
