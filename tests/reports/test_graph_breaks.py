"""What `explain`, `profile`, `check` and the warning say of a function with graph breaks."""

import collections
import concurrent.futures
import importlib
import inspect
import io
import json
import logging
import random
import sys
import time
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.sparse
from tqdm import tqdm, trange

import numfuse as nf
from numfuse.dispatch.breaks import heat
from numfuse.frontend.breaks.probes import PROBE

pytestmark = pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
X = np.linspace(0.1, 1, 500)
NAP = 0.01
RUNS, SEEN, TOTALS, STREAM = 0, [], np.zeros(3), np.random.default_rng(0)


def line(function, text):
    lines, first = inspect.getsourcelines(function)
    (number,) = (at for at, source in enumerate(lines, first) if text in source)
    return number


def numbers(places):
    return {where.line for where in places}


def nap():
    """Only CPython can run it, and it cannot return early."""
    with io.StringIO():
        time.sleep(NAP)


def simulate(u):
    for step in range(40):
        u = np.tanh(u * 1.01) + np.sqrt(u)
        u = u / u.max()
        if step % 20 == 0:
            nap()
    return u


@pytest.fixture(scope="module")
def profile():
    return nf.profile(simulate, X)


def test_a_profile_tells_native_lines_from_python_lines(profile):
    native = {line(simulate, "np.tanh"), line(simulate, "u.max")}
    assert numbers(profile.native_lines) == native
    assert not native & numbers(profile.python_lines)
    assert {line(simulate, "for step"), line(simulate, "nap()")} < numbers(profile.python_lines)
    times = {where.line: seconds for where, seconds in profile.python_lines.items()}
    assert times[line(nap, "time.sleep")] > 1.9 * NAP
    assert sum(profile.lines.values()) <= profile.seconds
    assert profile.native_seconds + profile.python_seconds == pytest.approx(
        sum(profile.lines.values())
    )
    rows = str(profile).splitlines()
    assert "% native" in rows[0] and "% Python" in rows[0]
    assert any("native" in row and "np.tanh" in row for row in rows)
    assert any("Python" in row and "time.sleep" in row for row in rows)


def test_a_cause_is_named_once_with_the_lines_that_it_keeps_in_python(profile):
    (cause,) = (one for one in profile.breaks if "StringIO" in one.reason)
    assert cause.where.line == line(nap, "StringIO") and "nf.host_call" in cause.hint
    kept = (line(simulate, text) for text in ("for step", "if step", "nap()"))
    assert numbers(cause.lines) == {cause.where.line, *kept}
    assert "way out: move that" in str(profile)


def test_the_kernels_of_a_region_add_up_over_its_calls(profile):
    (kernel,) = (kernel for kernel in profile.kernels if "tanh" in kernel.title)
    assert kernel.runs == 40 and kernel.flops == 40 * 5 * len(X)
    assert len({kernel.name for kernel in profile.kernels}) == len(profile.kernels)


def test_the_trace_has_lines_regions_and_kernels(profile, tmp_path):
    events = json.loads(profile.to_chrome_trace(tmp_path / "trace.json").read_text())["traceEvents"]
    assert {"Python", "region", "kernel", "compiling"} <= {event.get("cat") for event in events}
    assert sum("tanh" in event["name"] for event in events) == 40


def test_a_branch_that_only_later_calls_take_has_its_kernel():
    def f(x):
        for step in range(6):
            io.StringIO()
            x = x * 2 + 1
            if step > 3:
                x = np.sort(x)
        return x

    assert [kernel.runs for kernel in nf.profile(f, X).kernels if "sort" in kernel.title] == [2]


def orbit(x):
    for _ in range(2000):
        x = 3.2 * x * (1 - x)
    return x


@pytest.mark.parametrize("callback", [orbit, nf.jit(orbit)], ids=["plain", "compiled"])
def test_callbacks_and_other_threads_are_in_the_profile(callback):
    def f(seeds):
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            ends = list(pool.map(callback, seeds))
        return ends, scipy.optimize.brenth(callback, 0, 0.5)

    profile = nf.profile(f, [0.1, 0.2, 0.3])
    assert line(orbit, "3.2") in numbers(profile.native_lines) - numbers(profile.python_lines)
    assert sum(kernel.runs for kernel in profile.kernels if "loop" in kernel.title) == 5
    assert "other thread" in str(profile)
    assert callback is orbit or callback.cache_info() == (0, 0)


def test_the_time_after_a_callee_returns_is_the_callers():
    def key(item):
        return item

    def f(items):
        io.StringIO()
        for _ in map(time.sleep, items):
            if items:
                continue
            items = None
        time.sleep(key(NAP))

    times = {at.line: seconds for at, seconds in nf.profile(f, [NAP, NAP]).python_lines.items()}
    assert times[line(f, "for _")] > 1.9 * NAP and times[line(f, "key(NAP)")] > 0.9 * NAP


class Tally:
    count = 0


def record(value):
    global RUNS, NEW
    RUNS, NEW = RUNS + 1, value
    Tally.count += 1
    SEEN.append(value)
    TOTALS[0] += STREAM.random() + np.random.rand() + random.random()


@pytest.mark.parametrize("report", [nf.profile, nf.check])
def test_a_report_leaves_the_program_and_the_function_as_they_were(report, capsys):
    def f(x, log):
        nonlocal calls
        calls += 1
        print(io.StringIO("once").read())
        x += 1
        log.append(x.sum())
        record(log[0])

    def state():
        streams = STREAM.bit_generator.state, np.random.get_state()[1:3], random.getstate()
        own = calls, x.tolist(), log, fast.cache_info(), fast._policy.drivers.functions
        return repr((own, streams, RUNS, "NEW" in globals(), Tally.count, SEEN, TOTALS))

    calls, x, log, fast = 0, np.ones(3), [], nf.jit(f)
    before, tracer = state(), sys.gettrace()
    with warnings.catch_warnings(action="error"):
        assert report(fast, x, log)
    assert state() == before and sys.gettrace() is tracer
    assert capsys.readouterr().out == "once\n" * (1 if report is nf.profile else 2)


def test_containers_of_all_kinds_are_put_back_but_imports_stay(tmp_path, monkeypatch):
    (tmp_path / "lazy_package").mkdir()
    (tmp_path / "lazy_package/__init__.py").write_text("count = 0")
    (tmp_path / "lazy_package/part.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    package = importlib.import_module("lazy_package")
    state = {1}, collections.deque([1]), {Model(): 1}, collections.Counter(a=1), Model()
    names = {"package": package, "state": state, "importlib": importlib}
    source = """def f():
        importlib.import_module("lazy_package.part")
        package.count, state[4].part = 1, package.part
        for one in state[:4]:
            one.clear()
    """
    exec(source, names)
    nf.profile(names["f"])
    assert package.part is sys.modules.pop("lazy_package.part")
    assert sys.modules.pop("lazy_package").count == 0
    assert all(len(one) == 1 for one in state[:4]) and not vars(state[4])


def test_a_statement_that_mixes_in_one_library_operation_is_told_to_part_with_it():
    def f(u, matrix):
        for _ in range(3):
            u = u + 0.1 * (matrix @ u) - u * u
        return u

    (cause,) = nf.profile(f, X, scipy.sparse.eye_array(len(X), format="bsr")).breaks
    assert "`operator.matmul` on this `bsr_array`" in cause.reason
    assert "a statement of its own" in cause.hint


def test_a_call_that_raises_is_undone_too():
    def f(x):
        record(io.StringIO())
        raise KeyError(len(x))

    with pytest.raises(KeyError):
        nf.profile(f, X)
    assert not SEEN and not TOTALS.any()
    assert "Both raise KeyError" in str(nf.check(f, X))


def test_an_ordinary_driver_never_calls_a_probe():
    fast = nf.jit(nap)
    nf.profile(fast), fast()
    (split,) = fast._policy.drivers.functions.values()
    assert split.observer.probe is None and PROBE not in split._live()


def test_a_function_that_python_runs_as_it_is_has_one_line():
    def f():
        time.sleep(NAP)
        return locals()

    profile = nf.profile(f)
    assert profile.python_seconds > 0.9 * NAP and len(profile.lines) == 1
    assert "locals" in profile.breaks[0].reason


def test_a_call_that_compiled_code_refuses_midway():
    def grow(n):
        code = 1
        for _ in range(n):
            code *= 4
        return code

    fast = nf.jit(grow)
    assert "outgrows 64 bits" in str(nf.profile(fast, 100))
    assert fast(100) == 4**100 and "outgrows 64 bits" in fast.explain(100)


def test_explain_before_a_call_gives_the_first_break_and_runs_nothing():
    def f(x):
        record(x[0])
        return pd.Series(x)

    for argument in (X, nf.ArraySpec(3, float)):
        text = nf.jit(simulate).explain(argument)
        assert f"test_graph_breaks.py:{line(nap, 'StringIO')} " in text and "not run yet" in text
    assert "runs in Python" in nf.jit(f).explain(X) and not SEEN
    with pytest.raises(TypeError, match="ArraySpec"):
        nf.profile(simulate, nf.ArraySpec(3, float))


def test_explain_after_a_call_lists_each_line_and_region():
    def batches(x):
        for start in (0, 250):
            yield x[start : start + 250]

    def f(x):
        total = 0.0
        for batch in batches(pd.Series(x).to_numpy()):
            tqdm.write("", file=io.StringIO())
            for value in batch:
                total = 0.9 * total + value
        if total < 0:
            total = np.sqrt(x).sum()
        return total

    fast = nf.jit(f)
    fast(X)
    text = fast.explain(X)
    ways = {
        int(row[0]): row[1]
        for row in map(str.split, text.split("\n\n")[1].split("\n"))
        if row[0].isdigit()
    }
    assert ways[line(f, "pd.Series")] == ways[line(batches, "yield")] == "Python"
    assert ways[line(f, "0.9 *")] == "native" and ways[line(f, "np.sqrt")] == "not"
    assert "around 1 compiled region" in text and "k1: scalar loop" in text
    assert "`pandas.Series`" in text and "cannot hold `yield`" in text


def test_explain_says_when_a_whole_function_is_too_small():
    text = nf.jit(lambda items: items[0] + len(items) + sum(items)).explain([1.0] * 5000)
    assert "too little work" in text and "strict=True" in text


def test_what_needs_one_whole_graph_says_so():
    def f(x):
        return locals()

    with pytest.raises(nf.CaptureError, match="needs one whole graph"):
        nf.jit(f).lower(X)
    with pytest.raises(nf.CaptureError):
        nf.jit(f, strict=True).explain(X)
    with pytest.raises(nf.CaptureError):
        nf.profile(nf.jit(f, strict=True), X)


def test_check_looks_inside_library_results():
    def f(x, fault):
        frame = pd.DataFrame({"x": x, "gap": np.nan, "name": "a"})
        total = 0.0
        for value in x:
            total += value + fault * nf.is_compiling()
        return frame.assign(total=total), scipy.sparse.eye_array(2) * total

    assert nf.check(f, X, 1e-15)
    differences = nf.check(f, X, 1.0).differences
    assert [text.split(" is ")[0] for text in differences] == [
        "the result[0]['total'].values[0]",
        "the result[1].data[0]",
    ]


class Model:
    def __repr__(self):
        return "model"


def bars(x):
    with tqdm(total=3, disable=True) as bar:
        for step in trange(3, disable=True):
            x = np.sin(x)
            bar.update(1)
            bar.set_postfix(loss=float(x[0]), step=step)
    return x


def printed(x):
    for step in range(3):
        x = np.sin(x)
        print(f"{step}: {x.mean():.3f} {Model()}", Model(), str(Model()), file=sys.stderr)
        sys.stdout.write(f"\r{x[0]:.2f}")
    with np.printoptions(precision=2):
        print(x[:2])
    return x


def logged(x):
    log = logging.getLogger("model")
    for step in range(3):
        x = np.sin(x)
        log.debug("%d %s %s", step, x, Model())
    return x


@pytest.mark.parametrize("program", [bars, printed, logged])
def test_output_gives_no_warning_however_hot(program, monkeypatch):
    monkeypatch.setattr(heat, "_BLAZING", 0)
    with warnings.catch_warnings(action="error"):
        nf.jit(program)(X)


def test_a_function_warns_once_for_all_of_its_breaks_and_filters_apply(monkeypatch):
    def f(x):
        print(x[0], Model())
        series = pd.Series(x * 2)
        nap()
        return series * x

    monkeypatch.setattr(heat, "_BLAZING", 0)
    fast = nf.jit(f)
    with pytest.warns(
        nf.HostCallWarning, match=r"`pandas.Series`.*move that.*nf.profile"
    ) as caught:
        fast(X), fast(X[:9])
    assert [(one.filename, one.lineno) for one in caught] == [(__file__, line(f, "pd.Series"))]
    with warnings.catch_warnings(action="error", category=nf.HostCallWarning):
        with pytest.raises(nf.HostCallWarning):
            nf.jit(f)(X)
        warnings.simplefilter("ignore", nf.HostCallWarning)
        nf.jit(f)(X)
