"""`profile`: what it counts and what it leaves alone. benchmarks/profiling.py checks its times."""

import copy
import itertools
import json
import time

import numpy as np
import pytest
from harness import assert_same

import numfuse as nf
from numfuse.api.profiling import runnable
from numfuse.reports import stopwatch
from numfuse.reports.measuring import Profiler

pytestmark = pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")


def relax(state, w, steps):
    for _ in range(steps):
        state["x"][...] = np.tanh(state["x"] @ w)
    state["calls"] += 1
    return np.sort(state["x"] * 2)


@pytest.fixture(scope="module")
def relaxed():
    state, fast = {"x": np.ones((64, 64)), "calls": 0}, nf.jit(relax)
    return nf.profile(fast, state, np.eye(64), steps=5), state, fast


def test_the_counts_are_those_of_the_cost_analysis(relaxed):
    profile, state, fast = relaxed
    costs = fast.lower(state, np.eye(64), steps=5).cost_analysis().per_kernel
    assert [(k.name, k.runs, k.flops, k.bytes_accessed) for k in profile.kernels] == [
        (k.name, k.runs, k.flops, k.bytes_accessed) for k in costs
    ]
    product = profile.kernels[0]
    assert (product.runs, product.flops) == (5, 5 * (2 * 64**3 + 64**2))
    assert product.gigaflops_per_second == product.flops / product.seconds / 1e9


def test_lines_share_out_the_time_of_the_kernels(relaxed):
    profile, first = relaxed[0], relax.__code__.co_firstlineno
    assert {where.line - first for where in profile.lines} == {2, 4}
    assert sum(profile.lines.values()) == pytest.approx(profile.kernel_seconds)
    assert 0 < profile.kernel_seconds <= profile.seconds


def test_the_table(relaxed):
    text = str(relaxed[0])
    for part in ("GB/s", "GFLOP/s", "This machine", "np.tanh(", "matmul [64,64] @ [64,64], tanh"):
        assert part in text


def test_the_arguments_and_the_function_are_left_alone(relaxed):
    _, state, fast = relaxed
    assert_same(state, {"x": np.ones((64, 64)), "calls": 0}, exact=True)
    assert fast.cache_info() == (0, 0)
    assert "clock" not in fast.lower(state, np.eye(64), steps=5).as_text("llvm")
    other = copy.deepcopy(state)
    assert_same(fast(copy.deepcopy(state), np.eye(64), steps=5), relax(other, np.eye(64), 5))


def test_the_trace_has_an_event_for_each_run_inside_one_for_the_call(relaxed, tmp_path):
    events = json.loads(relaxed[0].to_chrome_trace(tmp_path / "t.json").read_text())["traceEvents"]
    call, *inner = (event for event in events if event["ph"] == "X")
    assert call["name"] == "relax" and call["dur"] >= inner[-1]["ts"] + inner[-1]["dur"]
    assert [event["cat"] for event in inner].count("product") == 5
    assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-6 for a, b in itertools.pairwise(inner))
    assert all(event["args"]["lines"].startswith("test_profile.py:") for event in inner)


def test_work_that_depends_on_data_is_counted_as_it_runs(monkeypatch, tmp_path):
    def halve(x):
        while x[0] > 1:
            x *= 0.5
        return np.exp(x[: int(x[1])])

    x = np.full(20000, 2.0**30)
    x[1] *= 777
    monkeypatch.setattr(stopwatch, "MOST_EVENTS", 30)
    profile = nf.profile(halve, x)
    counts = {k.title.split()[0].strip(","): (k.runs, k.flops) for k in profile.kernels}
    assert counts["multiply"] == (30, 30 * 20000) and counts["exp"] == (1, 777)
    assert "Only the first" in profile.to_chrome_trace(tmp_path / "t.json").read_text()


def test_light_and_shared_loops_are_timed_as_wholes():
    def loops(x, out):
        for _ in range(1000):
            x = x / x.sum() + 1
        for i in range(len(out)):
            while out[i] > 1:
                out[i] = out[i] / 2
        return x

    profile = nf.profile(loops, np.ones(40), np.full(50000, 9.0))
    kernels = [kernel for kernel in profile.kernels if kernel.kind == "kernel"]
    assert kernels and all(kernel.is_estimate and kernel.runs == 1000 for kernel in kernels)
    (scalar,) = (kernel for kernel in profile.kernels if kernel.kind == "scalar loop")
    assert scalar.seconds > 0 and scalar.flops is None


def test_a_host_call_is_made_once_and_on_copies(capsys, always_pays):
    def noisy(x, random, names):
        print("here")
        names.sort()
        time.sleep(0.01)
        return x * random.normal()

    random, names = np.random.default_rng(0), ["b", "a"]
    profile = nf.profile(noisy, np.ones(3), random, names)
    assert capsys.readouterr().out == "here\n" and "happened once" in str(profile)
    assert names == ["b", "a"] and random.normal() == np.random.default_rng(0).normal()
    (sleep,) = (kernel for kernel in profile.kernels if "sleep" in kernel.title)
    assert sleep.kind == "host call" and sleep.seconds > 0.009  # It cannot return early.


def test_another_back_end_says_what_is_measured():
    class Model:
        def __init__(self):
            self.w = np.ones(100)

        @nf.jit(backend="reference")
        def step(self):
            self.w *= 2

    model = Model()
    profile = nf.profile(model.step)
    assert "CPU back end's times" in str(profile) and "its whole call takes" in str(profile)
    assert len(profile.kernels) == 1 and model.w[0] == 1


def test_a_mesh_is_timed_as_a_whole():
    fast = nf.jit(lambda x: x.sum(), mesh=nf.Mesh({"data": 2}), in_shardings=nf.P("data"))
    profile = nf.profile(fast, np.ones(100))
    assert profile.seconds > 0 and not profile.kernels and "whole calls" in str(profile)
    report = nf.check(fast, np.ones(100))
    assert report and "host calls" not in str(report)


def test_errors_are_the_function_s_own():
    with pytest.raises(IndexError):
        nf.profile(lambda x, i: x[i], np.ones(3), np.array([7]))
    with pytest.raises(TypeError, match="rather than ArraySpecs"):
        nf.profile(np.sin, nf.ArraySpec(3, float))


def test_the_call_includes_what_python_does_around_the_kernels(monkeypatch):
    def bump(inner, numbers):
        inner += np.array(numbers)
        return inner.sum()

    def slowly(*arguments):
        time.sleep(0.002)
        copyto(*arguments)

    grid, copyto = np.zeros((4, 2000), ">f8"), np.copyto
    monkeypatch.setattr("numfuse.reports.measuring._MOST_RUNS", 3)
    monkeypatch.setattr(np, "copyto", slowly)  # It writes a byte-swapped argument back.
    profile = nf.profile(nf.jit(bump, strict=True), grid[:, 1:-1], [0.5] * 1998)
    assert profile.seconds - profile.kernel_seconds > 0.0019  # Sleep cannot return early.
    assert "of the call is outside kernels" in str(profile) and not grid.any()
    assert "`inner` (63.9 kB) is copied, and back," in str(profile)


def test_interruptions_are_left_out_of_the_kernels_and_noted():
    profiler = Profiler(runnable(nf.jit(lambda x: np.sort(x * 2) + 1), (np.ones(99),), {}))
    watch, (seconds, record) = profiler._watch, profiler.run()
    records = [(seconds + 1, record.copy()) for _ in range(3)]
    for (_, words), entry in zip(records, watch.inventory.entries, strict=True):
        words[stopwatch._HEAD + stopwatch._METER_WORDS * watch.meters[entry]] += 10**9
    profile = profiler.profile(records)
    assert profile.seconds == pytest.approx(profiler.profile([(seconds, record)]).seconds)
    assert "With interruptions" in str(profile)


def test_globals_closures_and_overlapping_arguments_are_left_alone():
    memory, log, count = np.arange(9.0), [], 0

    def step(front, back):
        global LAST
        nonlocal count
        front += back
        count += 1
        LAST = front.sum()
        log.append(LAST)

    assert nf.profile(nf.jit(step, strict=True), memory[:6], memory[3:]).kernels
    assert (memory.tolist(), log, count) == (list(range(9)), [], 0) and "LAST" not in globals()


@pytest.mark.system
def test_copying_swapped_arguments_back_has_a_row(tmp_path):
    def leapfrog(u, before, steps):
        u[:], before[:] = 1, 2  # Every element is written, so whole arrays may be copied back.
        for _ in range(steps):
            before[1:] -= u[:-1]
            u, before = before, u
        return u

    profile = nf.profile(nf.jit(leapfrog), np.ones(100_000), np.ones(100_000), 3)
    assert "copy of swapped arrays" in str(profile)
    profile.to_html(tmp_path / "page.html")
    assert "copy of swapped arrays" in (tmp_path / "page.html").read_text()


def test_storing_the_changes_to_partly_written_arguments_is_a_copy():
    @nf.jit
    def leapfrog(u, before, steps):
        for _ in range(steps):
            before[1:] -= u[:-1]
            u, before = before, u
        return u

    arguments = np.ones(100_000), np.ones(100_000), 3
    profile = nf.profile(leapfrog, *arguments)
    assert "copy of changes to the caller's [100000]" in str(profile)
    assert not any(kernel.title.startswith("fill") for kernel in profile.kernels)
    assert "gets the elements that changed" in leapfrog.explain(*arguments)
