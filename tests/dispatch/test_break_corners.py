"""The corners of Python that a driver and its regions could get wrong."""

import concurrent.futures
import dataclasses
import functools
import gc
import inspect
import io
import pickle
import queue
import signal
import sys
import threading
import traceback
import warnings
import weakref

import numpy as np
import pytest
import scipy.sparse.linalg
from harness import agree, check

import numfuse as nf
from numfuse.dispatch.breaks import heat, payoff
from numfuse.frontend.breaks import drivers

pytestmark = pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
X = np.linspace(0.1, 1, 20)
PROGRAMS = []


@pytest.fixture(autouse=True)
def every_region_pays(monkeypatch):
    monkeypatch.setattr(heat, "_HOT", 0)
    monkeypatch.setattr(payoff, "check", lambda *args, **kwargs: 0.0)


def program(function):
    PROGRAMS.append(function)
    return function


def python():
    """Something that only CPython can do."""
    return io.StringIO().write("")


def regions(fast):
    splits = filter(None, fast._policy.drivers.functions.values())
    return sum(site.is_native for split in splits for site in split.regions.values())


def fold(x):
    total = 0.0
    for value in x:
        total += value
    return total


@program
def header_is_evaluated_in_order(x):
    start, total = 1, 0.0

    def advance():
        nonlocal start
        start += 3 + python()
        return 9

    for at in range(start, advance()):
        total += x[at]
    return total


@program
def handler_deletes_its_name(x):
    error, total = python(), 0.0
    try:
        for at in range(100):
            total += x[at]
    except IndexError as error:  # noqa: F841
        pass
    python()
    return error if total < 0 else total


@program
def variable_is_deleted_twice(x):
    doomed = python()
    try:
        for value in x:
            if value > 0.5:
                del doomed
    except UnboundLocalError:
        return python(), value


def _raise_again(x):
    for value in x:
        if value > 0.5:
            raise


@program
def bare_raise_and_cause(x):
    seen = []
    for attempt in range(4):
        try:
            try:
                raise KeyError(attempt + python())
            except KeyError as first:
                if attempt < 2:
                    _raise_again(x)
                for value in x:
                    if value > 0.5:
                        raise ValueError from first
        except Exception as error:
            seen.append(repr((error, error.__cause__, error.__context__, python())))
    return seen


@program
def later_star_handler_reads(x):
    total = 0.0
    try:
        raise ExceptionGroup("", [KeyError(), ValueError()])
    except* KeyError:
        for value in x:
            total += value
    except* ValueError:
        seen = total + python()
    return seen


@program
def iterators_are_left_midway(x):
    seen = []
    for items in (iter(x), enumerate(x), (value for value in x)):
        count = python()
        try:
            for _ in items:
                count += 1
                x[count * 5]
        except IndexError:
            seen.append((count, next(items)))
    return seen, fold(x)


@program
def loop_in_a_case(x):
    match python():
        case 0:
            for value in x:
                if value > 0.5:
                    break
            else:
                value = None
    return value, python()


@program
def walrus(x):
    total = python()
    sums = [(total := total + value) for value in x]
    lazy = ((last := value) for value in x)
    next(lazy)
    for _ in x:
        total += last
    return sums, next(lazy), last, total


class Private:
    def method(self, x):
        def __helper(value):
            return value + 1

        import math as __math

        try:
            1 / python()
        except ZeroDivisionError as __error:
            kind = type(__error).__name__
        match fold(x):
            case __total:
                return __helper(__total), __helper.__name__, __math.pi, kind


@program
def private_names(x):
    python()
    return Private().method(x)


def _annotated():
    def inner(value: int):
        return value

    return inner


@program
def annotations(x):
    python()
    for _ in x:
        kind = float

    def inner(value: int) -> kind:
        return value

    @dataclasses.dataclass
    class Point:
        x: kind

    for _ in x[:2]:
        made = _annotated()
    return repr((inner.__annotations__, made.__annotations__, Point.__qualname__))


def _counted(function):
    @functools.wraps(function)
    def wrapper(*args):
        wrapper.calls += 1
        return function(*args)

    wrapper.calls = 0
    return wrapper


@program
def decorators(x):
    python()
    counted = _counted(fold)
    python()
    for _ in range(3):
        total = counted(x)
    python()
    return total, counted.calls, counted.__name__, counted.__wrapped__ is fold


@program
def functions_as_data(x):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        same = pool.submit(id, fold).result() == id(fold)
    vectorized = np.vectorize(fold, signature="(n)->()")
    best = max(fold, python, key=lambda one: one is fold)
    return same, best is fold, pickle.loads(pickle.dumps(vectorized))(x), vectorized(x)


@program
def library_object_holds_a_callback(x):
    def smooth(y):
        return y / fold(y)

    operator = scipy.sparse.linalg.LinearOperator((20, 20), matvec=smooth, dtype=float)
    for _ in range(3):
        x = operator.matmat(x[:, None])[:, 0] + 1
    return x


def _peek(name):
    return sys._getframe(1).f_locals[name]


@program
def callee_reads_the_frame(x):
    total = python()
    for value in x:
        total += value
    return _peek("total")


@program
def eval_reads_the_frame(x):
    total = python()
    for value in x:
        total += value
    return eval("total + value")


class Warns:
    def __init__(self, x):
        warnings.warn(str(fold(x) > 0), stacklevel=2)


@program
def constructor_warns_at_its_caller(x):
    with warnings.catch_warnings(record=True, action="always") as caught:
        Warns(x)
    return [(one.filename, one.lineno) for one in caught if one.category is UserWarning]


@program
def handler_shows_the_traceback(x):
    try:
        python()
        for at in range(100):
            x[at] = 1
    except IndexError as error:
        frames = traceback.extract_tb(error.__traceback__)
        return {frame.filename for frame in frames} == {__file__}, frames[-1].line


def _accumulate(x):
    total = 0.0
    try:
        while total < 100:
            step = yield total
            for value in x:
                total += step * value
        return total
    finally:
        x[0] = total


@program
def generator_is_sent_values_and_closed(x):
    first, second = _accumulate(x), _accumulate(x)
    seen = [next(first), first.send(1), next(second), second.send(2), second.close()]
    try:
        first.send(50)
    except StopIteration as stop:
        return seen, stop.value


class Noted:
    def __init__(self, log):
        self.log = log

    def __del__(self):
        self.log.append("released")


@program
def dead_variable_lets_go(x):
    log = []
    held = Noted(log)
    for held in x:  # noqa: B007
        log += [0][:0]
    python()
    return list(log), fold(x)


@program
def dead_variable_keeps_alive(x):
    log = []
    items = [Noted(log)]
    python()
    kept = items.pop()  # noqa: F841
    for value in x:
        x = x + value
    python()
    return list(log)


@program
def compiling_keeps_no_input(x):
    y, stream = x + 1, io.StringIO()
    references = weakref.ref(y), weakref.ref(stream)
    for _ in y[:3]:
        stream.write("a")
    python()
    y = stream = None
    return [reference() is None for reference in references]


@pytest.mark.parametrize("function", PROGRAMS)
def test_a_program_with_breaks_does_what_python_does(function):
    fast = nf.jit(function, backend="reference")
    for _ in range(3):
        assert agree(fast, function, X) is not None
    assert regions(fast)


def test_a_closure_that_refers_to_itself_leaves_with_its_attributes():
    def f(x):
        counted = _counted(fold)
        counted(x)
        return counted

    counted = nf.jit(f, strict=True)(X)
    assert counted(X) == fold(X) and (counted.calls, counted.__name__) == (2, "fold")


def test_raising_from_a_caught_exception_compiles():
    def f(x, at):
        try:
            raise KeyError("first")
        except KeyError as first:
            if x[at] > 0.5:
                raise ValueError from first

    with pytest.raises(ValueError) as caught:
        check(f, X, 0)(X, 19)
    assert caught.value.__cause__.args == ("first",)


def test_an_exception_from_a_region_makes_no_cycle():
    def f(x):
        held = io.StringIO()
        try:
            python()
            for at in range(100):
                x[at] = 1
        except IndexError:
            return weakref.ref(held)

    fast = nf.jit(f)
    gc.disable()
    try:
        assert [fast(X.copy())() for _ in range(4)] == [None] * 4
    finally:
        gc.enable()


@nf.jit
def descend(x, depth):
    python()
    return descend(x, depth - 1) if depth else fold(x)


def test_recursion_goes_as_deep_as_in_python():
    assert descend(X, sys.getrecursionlimit() - len(inspect.stack(0)) - 30) == fold(X)
    assert descend(X, 3) == fold(X) and regions(descend)


def test_many_threads_reach_a_site_at_once():
    barrier = threading.Barrier(12)

    def f(x):
        barrier.wait()
        total = 0.0
        for value in x:
            total += value
        y = x * total
        python()
        return (y + 1).sum()

    fast, rows = nf.jit(f, backend="reference"), X * np.arange(48)[:, None]
    with concurrent.futures.ThreadPoolExecutor(barrier.parties) as pool:
        np.testing.assert_allclose(list(pool.map(fast, rows)), list(pool.map(f, rows)))
    sites = fast._policy.drivers.split(f).regions.values()
    assert any(site.is_native and drivers.has_loop(site.statements) for site in sites)


def test_a_handler_sees_the_progress_at_ctrl_c():
    def f(x, alarm):
        count = 0
        try:
            alarm()
            while count < x[1]:
                x[0] += 1
                count += 1
        except KeyboardInterrupt:
            python()
        return count

    fast, x = nf.jit(f), np.array([0, np.inf])
    assert fast(np.array([0, 5.0]), python) == 5 and regions(fast)

    def alarm():
        threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()

    assert fast(x, alarm) in (x[0], x[0] - 1)


def test_a_loop_whose_wrapper_has_a_keyword_is_still_a_region():
    def weighed(series, weights):
        total = 0.0
        for at, (value, weight) in enumerate(zip(series.pop(), weights, strict=True), start=1):
            total += value * weight / at
        return total

    class Source(queue.SimpleQueue):
        pop = queue.SimpleQueue.get

    fast, source, x = nf.jit(weighed), Source(), np.arange(5000.0)
    source.put(x)
    with pytest.warns(nf.HostCallWarning):
        assert fast(source, x) == weighed([x], x)
    (header,) = (line for line in fast.explain(source, x).splitlines()[:9] if "for at" in line)
    assert "native" in header
