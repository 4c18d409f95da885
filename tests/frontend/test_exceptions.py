"""`try` around what fails only at run time."""

import logging

import numpy as np
import pytest
from harness import BACKENDS, agree, whole_graph

import numfuse as nf

SAMPLES = [np.array(row, float) for row in ([1, 2, 0], [9, 0, 1], [0, 7, -1], [2, -2, 8], [0] * 3)]


class Rejected(Exception):
    pass


def bad_index(x):
    done = 0
    try:
        x[2] += 1
        done = 1
        y = x[int(x[0])]
        done = 2
        y += x[int(x[1])]
    except IndexError:
        y = x[0] - 100
    else:
        done = 3
    return y, done


def in_a_loop(x):
    total, failures = 0.0, 0
    for v in x:
        try:
            total += 1 / float(v)
        except ZeroDivisionError:
            failures += 1
            continue
        total *= 2
    return total, failures


def _checked(v):
    if v < 0:
        raise Rejected(f"{v} is negative")
    return v


def around_a_loop(x):
    try:
        for i in range(3):
            x[i] = _checked(x[i]) + x[int(x[i])]
    except Rejected:
        return -i
    except (KeyError, IndexError):
        return i
    return 10


def nested(x):
    try:
        try:
            y = _checked(x[1]) + x[int(x[0])]
        except IndexError:
            y = _checked(x[2] - 2)
        y = y * 2
    except Rejected:
        y = x.sum()
    return y


def retried(x):
    for jitter in (0.0, 1.0, 1.5):
        try:
            return np.linalg.cholesky(np.diag(x + jitter))
        except np.linalg.LinAlgError:
            pass
    raise ValueError("not positive definite")


def translated(x):
    try:
        return np.linalg.inv(np.diag(x))
    except np.linalg.LinAlgError as error:
        raise Rejected(f"singular, with trace {x.sum()}") from error


def message(x):
    try:
        return str(_checked(x.min()))
    except Rejected as error:
        return f"failed: {error}"


def raised_again(x):
    try:
        try:
            return _checked(x[1]) + {0.0: 5, 1.0: 6}[x[0]]
        except Exception:
            logging.getLogger(__name__).debug("passing it on")
            raise
    except Rejected:
        return None


def in_python(x):
    try:
        return int(str(x[0]).removesuffix("0.0")[:1])
    except ValueError:
        return -1


def one_or_another(x):
    if x[0] > 1:
        raise KeyError("large")
    raise ValueError("small")


class Counted:
    def __init__(self):
        self.entered, self.errors = 0, []

    def __enter__(self):
        self.entered += 1
        return self

    def __exit__(self, kind, error, traceback):
        self.errors.append(str(error))
        return kind is Rejected


def managed(x):
    counted, total = Counted(), x[0]
    for v in x:
        with counted as inner, np.errstate(all="ignore"):
            if v > 8:
                raise KeyError(f"{v} is large")
            if v == 0:
                continue
            total += _checked(v) * inner.entered
    return total, counted


def cleaned_up(x):
    cleanups = 0
    try:
        for v in x:
            try:
                if v == 7:
                    return cleanups
                _checked(v)
            finally:
                cleanups += 1
                x[0] += 1
    except Rejected:
        cleanups *= -1
    return cleanups


def _guarded_items(log):
    try:
        yield 1
        yield 2
    finally:
        log.append("closed")


def generator_cleanup(x):
    log = []
    for item in _guarded_items(log):
        log.append(item * x[0])
        break
    return log


NATIVE = [
    generator_cleanup,
    one_or_another,
    bad_index,
    in_a_loop,
    around_a_loop,
    nested,
    retried,
    translated,
]


@pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "program", [*NATIVE, message, raised_again, in_python, managed, cleaned_up]
)
def test_handlers_run_as_in_python(program, backend):
    fast = whole_graph(program, backend=backend, strict=program in NATIVE[:-1])
    for x in SAMPLES:
        agree(fast, program, x)
    assert fast.cache_info().compiles == 1


def test_gradient_through_a_handler():
    gradient = nf.grad(lambda x: (retried(x) ** 4).sum())
    for x, jitter in (([1.0, 2, 3], 0), ([1.0, -0.5, 3], 1)):
        np.testing.assert_allclose(gradient(np.array(x)), 2 * (np.array(x) + jitter))


def test_cleanup_is_refused_only_in_the_runs_that_fail():
    def f(x):
        try:
            return x[int(x[0])]
        finally:
            x[0] = 0

    fast = nf.jit(f, strict=True)
    agree(fast, f, SAMPLES[0])
    with pytest.raises(nf.CaptureError, match="IndexError"):
        fast(SAMPLES[1].copy())
    with pytest.warns(nf.HostCallWarning, match="IndexError"):
        agree(nf.jit(f), f, SAMPLES[1])


@pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
@pytest.mark.parametrize("is_certain", [False, True])
def test_exit_gets_the_traceback(is_certain):
    class Noting:
        line = 0

        def __enter__(self):
            return self

        def __exit__(self, kind, error, traceback):
            if traceback is not None:
                self.line = int(traceback.tb_lineno)
            return True

    def function(x):
        with Noting() as noted:
            if is_certain or x[0] > 0:
                raise ValueError("positive")
        return noted.line

    fast = nf.jit(function)
    for sign in (1, -1):
        assert fast(np.full(2, sign)) == function(np.full(2, sign))
