"""Many passes on one tile at a time give the very bits that whole passes do."""

import types

import numpy as np
import pytest
from backends.c import callers
from harness import agree, check
from robustness.test_interrupts import interrupted

import numfuse as nf
from numfuse.backends.codegen.emission import lower_for
from numfuse.backends.cpu.backend import CPU
from numfuse.loops.passes.tiling import time_tiling


class ThreeBands(CPU):
    def _lower(self, graph):
        return lower_for(graph, self.target, 3)


@pytest.fixture(autouse=True)
def small_caches(monkeypatch):
    for name, size in (("_FRONT", 1 << 9), ("_ROUND", 1 << 11)):
        monkeypatch.setattr(time_tiling, f"{name}_BYTES", size)
    monkeypatch.setattr(time_tiling, "_SMALLEST_STENCIL", 1 << 10)


def uniform(*shape):
    return np.random.default_rng(len(shape) + shape[0]).uniform(0, 1, shape)


def diffuse(u, steps):
    for _ in range(steps):
        u[1:-1, 1:-1] = 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])


def leapfrog(start, steps):
    u, old, now, heard = start.copy(), start.copy(), 0.0, np.zeros(5)
    for t in range(steps):
        new = np.zeros_like(u)
        new[2:-2] = 2 * u[2:-2] - old[2:-2] + 0.2 * (u[4:] - 2 * u[2:-2] + u[:-4])
        now += 0.125
        new[500] += now
        heard[t % 5] += new[501] - u[502]
        old, u = u, new
    return u, old, now, heard


def staggered(e, h, source, steps):
    for t in range(steps):
        e[0] = source[t % 7]
        e[1:-1] -= 0.5 * (h[1:] - h[:-1])
        h -= 0.7 * (e[1:] - e[:-1])


def on_a_ring(u, v, steps):
    for _ in range(steps):
        u, v = u + 0.1 * (np.roll(v, 1, 0) - np.roll(v, -2, 0)), v + 0.1 * np.roll(u, -1, 0)
    return u, v


def with_walls(p, b, steps):
    p = p.copy()
    for _ in range(steps):
        old = p.copy()
        p[1:-1, 1:-1] = (old[1:-1, 2:] + old[2:, 1:-1] + old[:-2, 1:-1]) / 3 - b[1:-1, 1:-1]
        p[:, -1] = p[:, -2]
        p[0] = p[1]
        p[-1] = p[0]
    return p


def two_buffers(a, steps):
    a, b = a.copy(), a.copy()
    for _ in range(steps):
        b[1:-1, 1:-1, 1:-1] = (a[2:, 1:-1, 1:-1] + a[:-2, 1:-1, 1:-1] + a[1:-1, 2:, :-2]) / 3
        a, b = b, a
    return a, b


def along_columns(u, steps):
    for _ in range(steps):
        u[0, 1:] += 0.1 * u[1, :-1]
        u[1, :-1] -= 0.1 * u[0, 1:]


def recorded(rain, steps):
    soil, flow = np.zeros(rain.shape[1]), np.zeros_like(rain)
    for day in range(steps):
        soil = 0.9 * soil + rain[day % len(rain)]
        flow[day % len(rain)] = soil
    return flow


def until_a_time(u, steps):
    now = 0.0
    while now < steps / 3:
        edged = np.pad(u, 1, mode="edge")
        u = 0.25 * (edged[2:, 1:-1] + edged[:-2, 1:-1] + edged[1:-1, 2:]) + now
        now += 0.3
    return u, now


def cases():
    thorough = pytest.mark.thorough
    yield diffuse, [uniform(131, 140)]
    yield leapfrog, [uniform(3001)]
    yield pytest.param(staggered, [uniform(202, 9), uniform(201, 9), uniform(7)], marks=thorough)
    yield on_a_ring, [uniform(12001, 3), uniform(12001, 3) / 2]
    yield pytest.param(recorded, [uniform(11, 2500)], marks=thorough)
    yield pytest.param(on_a_ring, [uniform(40003), uniform(40003) / 2], marks=thorough)
    yield pytest.param(with_walls, [uniform(300, 12), uniform(300, 12) / 9], marks=thorough)
    yield pytest.param(until_a_time, [uniform(200, 170)], marks=thorough)
    yield pytest.param(two_buffers, [uniform(100, 5, 6)], marks=thorough)
    yield pytest.param(along_columns, [uniform(2, 3000)], marks=thorough)


@pytest.mark.parametrize("function, arrays", list(cases()))
def test_any_number_of_passes(function, arrays):
    fast = check(function, *arrays, np.int64(23), backends=[ThreeBands()], exact=True)
    assert "tiles" in fast.lower(*arrays, np.int64(23)).as_text("loops")
    for steps in (-1, 0, 1, 2, 3, 4, 9):
        agree(fast, function, *arrays, np.int64(steps), exact=True)


@pytest.mark.thorough
def test_sizes_that_are_known_only_at_run_time():
    axes = {"u": {0: "rows", 1: "columns"}}
    fast = nf.jit(diffuse, backend=ThreeBands(), strict=True, dynamic_axes=axes)
    assert "tiles" in fast.lower(uniform(9, 9), 7).as_text("loops")
    for shape in ((0, 4), (2, 900), (59, 30), (60, 30), (200, 2), (300, 0), (333, 21)):
        agree(fast, diffuse, uniform(1, *shape)[0], 7, exact=True)


@pytest.mark.thorough
def test_a_ring_of_run_time_size():
    axes = {"u": {0: "n"}, "v": {0: "n"}}
    fast = nf.jit(on_a_ring, backend=ThreeBands(), strict=True, dynamic_axes=axes)
    for size in (0, 1, 2, 3, 700, 1001, 5003):
        agree(fast, on_a_ring, *uniform(2, size), 11, exact=True)


def test_rows_that_are_far_apart_are_left_alone():
    def mirrored(u):
        for _ in range(200):
            u = 0.5 * u + 0.25 * u[::-1]
        return u

    fast = nf.jit(mirrored, backend=ThreeBands())
    assert "tiles" not in fast.lower(uniform(300, 40)).as_text("loops")


def test_reports_describe_the_loop_as_it_was_written():
    fast = nf.jit(diffuse, backend=ThreeBands())
    costs = fast.lower(uniform(131, 140), 10).cost_analysis()
    assert costs.is_exact and costs.flops == 10 * 4 * 129 * 138


def test_ctrl_c_leaves_a_whole_number_of_passes():
    @nf.jit(backend=ThreeBands(), strict=True)
    def climb(u, clock, steps):
        for _ in range(steps):
            u[:-1] = np.maximum(u[:-1], u[1:]) + 1
            u[-1] += 1
            clock.now += 1.0

    u, clock = np.zeros(5000), types.SimpleNamespace(now=0.0)
    assert "tiles" in climb.lower(u, clock, 5).as_text("loops")
    climb(u, clock, 5)
    with interrupted():
        climb(u, clock, 10**15)
    assert clock.now > 5 and (u == clock.now).all()


@pytest.mark.system
@pytest.mark.parametrize("axes", [None, {"u": {0: "rows", 1: "columns"}}])
def test_an_export_has_tiles_too(axes):
    callers.check(diffuse, uniform(131, 140), np.int64(9), exact=True, dynamic_axes=axes, threads=2)
