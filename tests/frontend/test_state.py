"""Objects, globals, closures and aliased arrays are never stale, and see every change."""

import collections
import dataclasses
import functools
import sys

import numpy as np
import pytest
from harness import BACKENDS, agree, assert_same, check

import numfuse as nf

X = np.arange(1.0, 7.0)
GAIN, WEIGHTS, CALLS = 2.0, np.ones(6), 0
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Body:
    position: np.ndarray
    speed: float = 1.0
    tags: dict = dataclasses.field(default_factory=dict)

    def __post_init__(self):
        self.reach = self.speed * GAIN


class Counter:
    scale = 3.0

    def __init__(self):
        self.__steps, self.total, self.last = 0, np.zeros(6), None

    @property
    def steps(self):
        return self.__steps

    def __add__(self, other):
        return self.total + other

    @nf.jit
    def update(self, x):
        self.__steps += 1
        if x[0] > 0:
            self.total += x * self.scale / self.steps
        self.last = self + x
        return self


class Doubler(Counter):
    def __call__(self, x):
        return super().__add__(x) * 2


def test_nested_arguments_by_position_and_keyword():
    def f(tree, *rest, pair, **others):
        return {
            "sum": tree["a"][0] + pair.left * rest[0],
            "pair": Pair(others["z"], tree["b"].speed),
        }

    args, kwargs = ({"a": [X], "b": Body(X)}, 2), {"pair": Pair(X, None), "z": X * 2}
    assert_same(nf.jit(f)(*args, **kwargs), f(*args, **kwargs))


def test_changes_to_containers_are_written_back():
    def f(state, items, body):
        state["x"] = state["x"] * 2
        state["new"] = items.pop()
        del state["old"]
        for _ in range(5):
            items[0] = items[0] + body.position
            body.speed *= 0.5
            state["count"] += 1
        return Body(items[0], 4.0)

    check(f, {"x": X, "old": 1, "count": 0}, [X + 1, X + 2], Body(X + 3))


def test_state_on_self_does_not_recompile():
    fast, plain = Counter(), Counter()
    before = Counter.update.cache_info().compiles
    for x in (X, -X, X * 2, X, X):
        assert fast.update(x) is fast
        with nf.disable_jit():
            plain.update(x)
        assert_same(fast, plain)
    assert Counter.update.cache_info().compiles - before == 1  # `last` is only written.


def test_callable_objects_and_class_attributes(monkeypatch):
    assert_same(nf.jit(Doubler())(X), Doubler()(X))
    counter = Counter().update(X)
    monkeypatch.setattr(Counter, "scale", 5.0)
    assert_same(counter.update(X).total, X * 3 + X * 5 / 2)


def _scaled(x):
    return x * GAIN + WEIGHTS


def test_globals_are_never_stale(monkeypatch):
    def f(x):
        return _scaled(x), Body(x).reach

    fast, module = nf.jit(f), sys.modules[__name__]
    agree(fast, f, X)
    monkeypatch.setattr(module, "WEIGHTS", X * 3)
    agree(fast, f, X)
    WEIGHTS[0] = 50
    agree(fast, f, X)
    assert fast.cache_info().compiles == 1
    for gain in (0.0, -0.0, 3.0, 4.0, 5.0):
        monkeypatch.setattr(module, "GAIN", gain)
        assert np.signbit(agree(fast, f, X)[1]) == np.signbit(gain)
    assert fast.cache_info().compiles == 2  # Then it has become a run-time value.
    monkeypatch.setattr(module, "_scaled", lambda x: -x)
    agree(fast, f, X)


def test_written_globals_and_nonlocals_are_state(monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "CALLS", 0)
    total = np.float64(0)

    @nf.jit
    def f(x):
        global CALLS
        nonlocal total
        for value in x:
            if value > 2:
                CALLS += 1
                total += value

    for _ in range(3):
        f(X)
    assert (CALLS, total, f.cache_info().compiles) == (12, 54, 1)


def test_a_class_attribute_that_appears_later():
    class Settings:
        pass

    fast, settings = nf.jit(lambda x, given: x * getattr(given, "scale", 1.0)), Settings()
    for _ in range(5):
        assert_same(fast(X, settings), X)
    Settings.scale = 5.0
    assert_same(fast(X, settings), X * 5)


def test_new_closures_share_a_compile():
    fast = nf.jit(lambda f, x: f(x))
    for scale in (X * 2, X * 3, X * 4):
        assert_same(fast(functools.partial(lambda a, b, s=scale: a * s + b, X), X), X * scale + X)
    assert fast.cache_info() == (1, 2)


def test_python_numbers_are_run_time_values_unless_python_needs_them():
    def f(x, rate, step, axis):
        return (x * rate + step).sum(axis=axis)

    fast = nf.jit(f)
    for step in range(-2, 3):
        agree(fast, f, X.reshape(2, 3), step / 7, step, 0)
    assert fast.cache_info().compiles == 1
    agree(fast, f, X.reshape(2, 3), 0.5, 1, 1)
    assert fast.cache_info().compiles == 2


def test_a_size_that_keeps_changing_stops_recompiling():
    def f(n):
        return np.arange(n) * np.ones(n)

    fast = nf.jit(f)
    for n in (3, 4, 5, 6, 0, 1, -1):
        agree(fast, f, n)
    assert fast.cache_info().compiles == 3


@pytest.mark.parametrize("backend", BACKENDS)
def test_overlap_is_right_on_every_call(backend):
    def f(a, b):
        before = b * 2
        a += b
        a[0] = 9
        return before + b

    fast, base, square = nf.jit(f, backend=backend), np.arange(12.0), np.arange(9.0).reshape(3, 3)
    pairs = [
        (X, X + 1), (X, X), (base[:6], base[3:9]), (base[:6], base[6:]), (base[1:7], base[:6]),
        (base[::2], base[1::2]), (base[:6], base[5::-1]), (square, square.T), (X, X + 1),
    ]  # fmt: skip
    for pair in pairs:
        agree(fast, f, *pair)


@pytest.mark.parametrize("backend", BACKENDS)
def test_globals_overlap_arguments_and_each_other(backend, monkeypatch):
    def f(x):
        x += 1
        WEIGHTS[:] *= 2
        return X.sum()

    def outcome(function, start):
        base = np.arange(20.0)
        monkeypatch.setitem(globals(), "WEIGHTS", base[4:10])
        monkeypatch.setitem(globals(), "X", base[8:16])
        return function(base[start : start + 3]), base

    fast = nf.jit(f, backend=backend)
    for start in (0, 3, 14, 3):
        assert_same(outcome(fast, start), outcome(f, start))


def test_results_keep_their_sharing():
    def f(x):
        y = x * 2
        return x, x[1::2], y, y[::-1], y

    x = X.copy()
    same, view, y, flipped, again = nf.jit(f)(x)
    assert same is x and again is y
    view[0], flipped[0] = -1, -2
    assert (x[1], y[-1]) == (-1, -2)


@pytest.mark.parametrize("steps", [0, 1, 2, 5])
@pytest.mark.parametrize("backend", BACKENDS)
def test_swapped_buffers(steps, backend):
    def f(u, v, steps):
        for _ in range(steps):
            v[1:-1] = u[2:] + u[:-2]
            u, v = v, u
        return u

    fast, u, v = nf.jit(f, backend=backend), X.copy(), -X
    agree(fast, f, u, v, steps)
    assert fast(u, v, steps) is (v if steps % 2 else u)


def rebound_then_written(x, n):
    y = x
    for _ in range(n):
        y += 1
        y = y * 2
    y[0] = -1
    return y + x


def chosen_then_written(x, n):
    other = x * 3
    target = x if n > 1 else other
    target += 1
    x[1] = 7
    other[2] = 8
    return target + 0, other


def best_so_far(x, n):
    best = x
    for i in range(n):
        x = x + 1
        if i == 1:
            best = x
        x[0] += 10
    return best + 0, x


def rotated(x, n):
    a, b, c = x, x * 2, x * 3
    first = b
    for i in range(n):
        a[i] += c[0]
        a, b, c = b, c, a
    return a + 0, first + 0


def chosen_list(x, n):
    left, right = [x], [x * 2]
    chosen = left if n > 1 else right
    chosen[0] = chosen[0] + 1
    return left, right


def rebuilt_state(x, n):
    state = {"x": x, "pair": Pair(1.0, x)}
    for _ in range(n):
        state = {"x": state["x"] + 1, "pair": Pair(state["pair"].left * 2, state["x"])}
    return state


@pytest.mark.parametrize(
    "program",
    [rebound_then_written, chosen_then_written, best_so_far, rotated, chosen_list, rebuilt_state],
)
@pytest.mark.parametrize("backend", BACKENDS)
def test_aliasing_that_depends_on_the_path(program, backend):
    fast = nf.jit(program, backend=backend, strict=True)
    for n in range(5):
        agree(fast, program, X, n)
    assert fast.cache_info().compiles == 1


@pytest.mark.parametrize(
    "layout",
    [np.asfortranarray, lambda a: a[::-1, ::2], lambda a: a.astype(">f8").T, lambda a: a[:1].T],
)
def test_writes_reach_any_layout(layout):
    def f(a):
        a[0] *= 2
        flat = a.reshape(-1)
        flat += 1
        return a.sum(axis=0)

    check(f, layout(np.arange(12.0).reshape(3, 4)))


def test_a_read_only_argument_is_not_written():
    frozen = X.copy()
    frozen.flags.writeable = False
    check(rebound_then_written, frozen, 0)
    check(chosen_then_written, frozen, 2)
    check(lambda x: x + 1, frozen)


def test_dynamic_axes_compile_once():
    def f(x, y):
        z = x @ np.ones((3, 2)) + y[:, None]
        return z - z.mean(axis=0), x.shape[0], x[1:].reshape(-1)

    fast = nf.jit(f, dynamic_axes={"x": {0: "batch"}, "y": {0: "batch"}})
    for n in (4, 1, 33, 0):
        agree(fast, f, np.arange(3.0 * n).reshape(n, 3), np.ones(n))
    assert fast.cache_info().compiles == 1
    with pytest.raises(ValueError, match="'batch'"):
        fast(np.ones((2, 3)), np.ones(3))
