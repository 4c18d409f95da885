"""Masked loops give the same bits when each element stops at its own fixed point."""

import numpy as np
import pytest
from backends.c import callers
from harness import agree, check
from robustness.test_interrupts import interrupted

import numfuse as nf
from numfuse.backends.cpu.backend import CPU
from numfuse.loops.passes.tiling import compaction


class Uncached(CPU):
    pass


@pytest.fixture(autouse=True)
def short_rounds(monkeypatch):
    monkeypatch.setattr(compaction, "_LONGEST_ROUND", 1)


def uniform(*shape):
    numbers = np.random.default_rng(len(shape)).uniform(-2, 2, shape)
    numbers.flat[:4] = [np.nan, np.inf, -0.0, 0.0][: numbers.size]
    return numbers


def escape_times(c, limit):
    z, when = np.zeros_like(c), np.zeros(c.shape, np.int32)
    for n in range(limit):
        alive = np.abs(z) < 2
        when[alive] = n
        z[alive] = z[alive] * z[alive] + c[alive]
    return z, when


def on_a_grid(xs, ys, limit):
    x, y, count = (np.zeros((len(ys), len(xs))) for _ in "xyn")
    for _ in range(limit):
        alive = x * x + y * y <= 4
        if not alive.any():
            break
        x, y = np.where(alive, x * x - y * y + xs, x), np.where(alive, 2 * x * y + ys[:, None], y)
        count[alive] += 1
    return x, count


def hailstones(n, limit):
    steps, passes = np.zeros_like(n), 0
    while (n != 1).any() and passes < 110:
        live = n != 1
        n = np.where(live, np.where(n % 2 == 0, n // 2, 3 * n + 1), n)
        steps += live
        passes += 1
    return steps + limit, passes


def clamped(c, limit):
    z, when = c.copy(), np.full(c.shape, -1)
    for n in range(limit):
        z = z * z + c
        is_out = np.abs(z) > 2
        when[is_out & (when < 0)] = n
        z[is_out] = 2
    return z, when


def in_place(x, limit):
    done, last = np.isnan(x), -1
    for last in range(limit):  # noqa: B007
        x[~done] *= 0.875
        done |= ~(x > 1e-3) | (x > 2)
        if done.all():
            break
    return last


def chased(links, limit):
    at = np.arange(len(links))
    for _ in range(limit):
        at = np.where(at > 5, links.take(at, mode="clip"), at)
    return at


def all_move_until_the_last_is_done(x, limit):
    for _ in range(limit):
        x = x * 0.5
        if not (x > 1e-3).any():
            break
    return x


def woken_by_the_counter(x, limit):
    for n in range(limit):
        x = np.where(x > 1 - n / 20, -x, x)
    return x


def revived(x, limit):
    for n in range(limit):
        alive = x > n % 3
        x = np.where(alive, x - 0.25, x)
        if not alive.any():
            break
    return x


def counted(x, limit):
    halvings = np.zeros(len(x), int)
    for _ in range(limit):
        large = x > 1e-3
        if np.count_nonzero(large) == 0:
            break
        x = np.where(large, x / 2, x)
        halvings += large
    return x, halvings


def until_few_are_left(x, limit):
    while (x > 1e-3).sum() > 3:
        x = np.where(x > 1e-3, x / 2, x)
    return x + limit


def cases():
    def thorough(*values):
        return pytest.param(*values, marks=pytest.mark.thorough)

    yield escape_times, [uniform(2100)], True
    yield thorough(on_a_grid, [uniform(45), uniform(50)], True)
    yield hailstones, [np.arange(1, 1500)], True
    yield thorough(clamped, [uniform(1100).astype(np.float32)], True)
    yield thorough(in_place, [uniform(30, 70)], True)
    yield all_move_until_the_last_is_done, [uniform(100)[4:]], False
    yield thorough(hailstones, [np.arange(100) % 20 + 1], True)
    yield thorough(counted, [uniform(1200)], True)
    yield thorough(until_few_are_left, [uniform(300)], False)
    yield thorough(chased, [np.arange(2000) * 9 // 10], True)
    yield thorough(woken_by_the_counter, [uniform(300)], False)
    yield thorough(revived, [uniform(300)[4:]], False)


@pytest.mark.parametrize("function, arrays, settles", list(cases()))
def test_any_limit(function, arrays, settles):
    fast = check(function, *arrays, np.int64(100), backends=[Uncached()], exact=True)
    assert ("tiles" in fast.lower(*arrays, np.int64(100)).as_text("loops")) == settles
    for limit in (0, 1, 2, 31, 32, 33, 64):
        agree(fast, function, *arrays, np.int64(limit), exact=True)


@pytest.mark.thorough
@pytest.mark.parametrize("function, name", [(escape_times, "c"), (in_place, "x")])
def test_sizes_that_are_known_only_at_run_time(function, name):
    fast = nf.jit(function, backend=Uncached(), strict=True, dynamic_axes={name: {0: "n"}})
    assert "tiles" in fast.lower(uniform(9), 70).as_text("loops")
    for size in (0, 1, 31, 1024, 1025, 3000):
        agree(fast, function, uniform(size), 70, exact=True)
        agree(fast, function, uniform(2 * size)[::2], 70, exact=True)


def test_ctrl_c_stops_a_loop_that_never_settles():
    @nf.jit(backend=Uncached(), strict=True)
    def count_down(n, steps):
        while (n != 0).any():
            live = n != 0
            n[live] -= 1
            steps += live

    n, steps = np.arange(200), np.zeros(200, int)
    assert "tiles" in count_down.lower(n, steps).as_text("loops")
    count_down(n.copy(), steps.copy())
    n[0] = -1
    with interrupted():
        count_down(n, steps)
    assert n[0] < -1 and (n + steps == [-1, *range(1, 200)]).all()


@pytest.mark.system
def test_an_export_has_tiles_too():
    callers.check(escape_times, uniform(2100), np.int64(50), exact=True, threads=2)
