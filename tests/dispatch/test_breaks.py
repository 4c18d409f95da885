"""Functions that are not one graph do what Python does, and their array work is compiled."""

import collections
import concurrent.futures
import contextlib
import functools
import inspect
import io
import logging
import pickle
import random
import traceback
import warnings
import weakref

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.sparse
from harness import agree
from tqdm import tqdm

import numfuse as nf
from numfuse.dispatch.breaks import heat

pytestmark = pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
X = np.linspace(0.1, 1, 200)
TOTAL = 0.0


def native_lines(fast):
    """The source of the first line of each compiled region."""
    lines = set()
    for split in filter(None, fast._policy.drivers.functions.values()):
        text, start = inspect.getsourcelines(split.anatomy.code)
        sites = (site for site in split.regions.values() if site.is_native)
        lines |= {text[one.lineno - start].strip() for site in sites for one in site.statements}
    return lines


def python():
    """Something that only CPython can do."""
    return io.StringIO().write("")


def loop_between_breaks(x):
    series = pd.Series(x)
    level = 0.0
    for value in series.to_numpy():  # native
        level = 0.9 * level + value
    return pd.Series([level]).to_numpy()


def statements_around_a_break(x):
    matrix = scipy.sparse.eye_array(len(x), format="bsr")
    for _ in range(30):
        y = np.tanh(x * 2 + 1) - x  # native
        z = matrix @ y
        x = np.sqrt(abs(z * y + x)) / 2  # native
    return x


def returns_from_the_loop(x):
    python()
    for at, value in enumerate(x):  # native
        if value > 0.5:
            return at, value
    return python()


def falls_through_the_loop(x):
    python()
    for at, value in enumerate(x):  # native
        if value > 5:
            return at, value
    return python(), at


def leaves_a_variable_unbound(x):
    python()
    for value in x:  # native
        if value > 5:
            found = value
    python()
    return found


def binds_a_variable_on_some_paths(x):
    python()
    for value in x:  # native
        if value > 0.5:
            found = value
    python()
    return found


def handler_reads_the_progress(x):
    total, at = 0.0, 0
    try:
        python()
        while True:  # native
            total += x[at]
            at += 1
    except IndexError:
        python()
    return total, at


def suppressed_midway(x):
    total = 0.0
    with contextlib.suppress(IndexError), io.StringIO():
        for at in range(1000):  # native
            total += x[at]
    return total


def closure_sees_each_change(x):
    total = 0.0
    seen = collections.ChainMap({"read": lambda: total})
    for value in x:  # native
        total += value
    return seen["read"]()


def rebinds_outer_names(x):
    count = 0

    def add():
        global TOTAL
        nonlocal count
        python()
        TOTAL = 0.0
        for value in x:  # native
            TOTAL += value
            count += 1

    add()
    return count, TOTAL


def breaks_and_continues(x):
    for step in range(40):
        x = np.cos(x) * 0.5 + x * 0.1  # native
        if step % 2:
            continue
        python()
        if step > 30:
            break
    else:
        x = None
    return x, step


def _generate(x):
    for _ in range(3):
        for _ in range(100):  # native
            x = np.sin(x)
        yield x + python()


def generator_with_a_loop(x):
    return list(_generate(x))


class Base:
    def __init__(self, x):
        self.log = io.StringIO()
        self.__total = 0.0
        for value in x:  # native
            self.__total += value

    def __call__(self, x):
        return x * self.__total


class Derived(Base):
    def __call__(self, x):
        self.log.write("called")
        for _ in range(100):  # native
            x = np.sin(x)
        return super().__call__(x)


def classes(x):
    return Base(x)(x), Derived(x)(x)


def _cost(guess, x):
    total = 0.0
    for value in x:  # native
        total += abs(value - guess) ** 2
    return total


def callbacks(x):
    best = scipy.optimize.minimize_scalar(functools.partial(_cost, x=x), bounds=(0, 1)).x
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        return round(best, 4), list(pool.map(lambda guess: _cost(guess, x), [0.1, 0.2, 0.3]))


def frame_is_read_by_a_library(x):
    frame, mean = pd.DataFrame({"x": x}), 0.0
    for value in x:  # native
        mean += value / len(x)
    return len(frame.query("x > @mean"))


def groups_of_many_sizes(x):
    found = []
    for _, rows in pd.DataFrame({"x": x}).groupby(
        np.sqrt(np.arange(len(x))).astype(int)[::-1] // 2
    ):
        level = 0.0
        for value in rows["x"].to_numpy():  # native
            for _ in range(50):
                level = 0.9 * level + value
        found.append(level)
    return found


def views_held_by_python(x):
    view = memoryview(x)
    seen = []
    for _ in range(3):
        for at in range(len(x)):  # native
            x[at] += 1
        seen.append(view[0])
    return seen


PROGRAMS = {
    loop_between_breaks: [],
    statements_around_a_break: [],
    returns_from_the_loop: [],
    falls_through_the_loop: [],
    leaves_a_variable_unbound: [],
    binds_a_variable_on_some_paths: [],
    handler_reads_the_progress: [],
    suppressed_midway: [],
    closure_sees_each_change: [],
    rebinds_outer_names: [],
    breaks_and_continues: [],
    generator_with_a_loop: [_generate],
    classes: [Base, Derived],
    callbacks: [_cost],
    frame_is_read_by_a_library: [],
    groups_of_many_sizes: [],
    views_held_by_python: [],
}


@pytest.mark.parametrize("program", PROGRAMS)
def test_python_runs_the_function_and_the_marked_lines_are_compiled(program, monkeypatch):
    monkeypatch.setattr(heat, "_HOT", 10_000)
    fast = nf.jit(program)
    for scale in (1, 1.01, 1.02, 1.03, 1.04):
        agree(fast, program, X * scale)
    text = "".join(map(inspect.getsource, [program, *PROGRAMS[program]]))
    marked = {line.strip() for line in text.split("\n") if line.endswith("# native")}
    assert marked and marked <= native_lines(fast)


def test_one_warning_gives_the_line_the_cause_and_the_way_out():
    fast = nf.jit(loop_between_breaks)
    with pytest.warns(nf.HostCallWarning, match=r"Series.*To compile it whole") as caught:
        fast(X), fast(X), fast(X[:50])
    line = loop_between_breaks.__code__.co_firstlineno + 1
    assert [(one.filename, one.lineno) for one in caught] == [(__file__, line)]
    with pytest.raises(nf.CaptureError):
        nf.jit(loop_between_breaks, strict=True)(X)


def test_printing_logging_and_progress_bars_give_no_warning():
    log = logging.getLogger("model")

    def f(x):
        for step in tqdm(range(3), disable=True):
            x = np.sin(x)
            print(step, x[0])
            log.debug("step %d", step)
        return x

    with warnings.catch_warnings(action="error"):
        agree(nf.jit(f), f, X)


def test_scalar_statements_stay_in_python(monkeypatch):
    def f(a):
        shuffler, items = random.Random(0), [1, 2]
        for _ in range(100):
            a = a * 0.5 + 1
            shuffler.shuffle(items)
        return a, items

    monkeypatch.setattr(heat, "_HOT", 1000)
    agree(fast := nf.jit(f), f, 1.0)
    assert not native_lines(fast)


def test_what_a_loop_ran_over_is_released_when_it_ends():
    def f(x, events):
        def items():
            try:
                yield from io.StringIO("a\nb\n")
            finally:
                events.append("closed")

        for _ in items():
            break
        events.append("after")

    agree(nf.jit(f), f, X, [])


def test_an_overwritten_variable_lets_go_of_its_object():
    def f(x):
        held = np.zeros(3)
        reference = weakref.ref(held)
        held = x * 2
        for _ in range(100):
            x = np.sin(x) + held
        return x, reference() is None

    assert agree(nf.jit(f), f, X)[1]


def test_functions_keep_their_identity_and_names():
    def f(handlers):
        def inner():
            return 1

        python()
        handlers.append(_cost)
        return inner.__qualname__, pickle.loads(pickle.dumps(_cost)) is _cost

    handlers = []
    assert nf.jit(f)(handlers) == f([]) and handlers == [_cost]


def test_a_traceback_ends_at_the_users_line():
    def f(x):
        python()
        for at in range(1000):
            x[at] = 1

    with pytest.raises(IndexError) as caught:
        nf.jit(f)(X.copy())
    frames = traceback.extract_tb(caught.tb)
    assert {frame.filename for frame in frames} == {__file__}
    assert frames[-1].line == "x[at] = 1"


def test_a_call_that_raises_does_not_stop_the_next_from_compiling():
    def f(x, name):
        return {"double": x * 2}[name]

    fast = nf.jit(f)
    with warnings.catch_warnings(action="error"):
        with pytest.raises(KeyError):
            fast(X, "triple")
        fast(X, "double")
    assert fast.cache_info().compiles == 1


@pytest.mark.parametrize("argument", [np.array(["a"]), np.ma.array([1.0]), 2**70, pd.Series([1])])
def test_any_argument_is_taken(argument):
    assert type(nf.jit(lambda item: item * 1 if type(item) is int else item[:])(argument)) is type(
        argument
    )


def test_a_function_that_lists_its_variables_sees_only_its_own():
    def f(x):
        python()
        for value in x:
            last = value
        return sorted(locals())

    assert nf.jit(f)(X) == f(X)


def test_a_generator_function_is_lazy():
    fast, x = nf.jit(_generate), X.copy()
    made = fast(x)
    x[:] = 1
    np.testing.assert_allclose(list(made), list(_generate(np.ones(200))))
