"""Sizes and numbers that change become run-time values, and hot ones get static code again."""

import types
import warnings

import numpy as np
import pytest
from harness import agree, assert_same

import numfuse as nf

SCALE, TABLE = 2, np.ones(3)


def ramp(*shape):
    return np.sin(np.arange(np.prod(shape), dtype=float)).reshape(shape)


def compiles_for(function, calls, **options):
    fast = nf.jit(function, strict=True, **options)
    for args in calls:
        agree(fast, function, *args)
    return fast.cache_info().compiles


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def relax(u, steps):
    for _ in range(steps):
        u[1:-1] = (u[:-2] + u[2:] + np.roll(u, 1)[1:-1]) / 3
    return u.shape


def area(edges, counts):
    assert len(edges) == len(counts) + 1
    return (np.diff(edges)[:, None] * counts).sum(axis=0)


def basis(x, n):
    return np.cos(np.arange(n)[:, None] * x) + np.zeros(n)[:, None]


def flat_index(x):
    n, m, k = x.shape
    return x.ravel()[n * m * k - 1] + n * m * k


def suffix_sums(x):
    sums = [0.0] * (len(x) + 1)
    for i in reversed(range(len(x))):
        sums[i] = x[i] + sums[i + 1]
    return max(sums)


def layer(model, x):
    model.last = np.tanh(x @ model.w)
    return model.last[-1]


SIZES = range(5, 35)
CALLS = {
    softmax: [(ramp(n, 4),) for n in SIZES],
    relax: [(ramp(n), 3) for n in SIZES],
    area: [(ramp(n + 1), ramp(n, 4)) for n in SIZES],
    basis: [(ramp(n), n) for n in SIZES],
    flat_index: [(ramp(n, 2 * n, 40 - n),) for n in SIZES],
    suffix_sums: [(ramp(n),) for n in SIZES],
    layer: [(types.SimpleNamespace(w=ramp(n, 3)), ramp(2 * n, n)) for n in SIZES],
}


@pytest.mark.parametrize("function", CALLS, ids=lambda function: function.__name__)
def test_the_second_compile_serves_every_size(function):
    assert compiles_for(function, CALLS[function]) == 2


def test_any_shapes_take_at_most_four_compiles():
    shapes = [(n, m) for n in range(10) for m in range(1, 11)]
    np.random.default_rng(0).shuffle(shapes)
    assert compiles_for(softmax, [(ramp(*shape),) for shape in shapes]) <= 4


def test_sizes_that_moved_together_may_part():
    calls = [
        (ramp(n), ramp(m)) for n, m in [(3, 3), (4, 4), (5, 5), (5, 1), (5, 7), (1, 6), (0, 1)]
    ]
    assert compiles_for(lambda a, b: a * b, calls * 2) == 3


def test_only_what_changed_is_widened():
    fast = nf.jit(area, strict=True)
    for args in CALLS[area][:2]:
        fast(*args)
    graph = fast._lower(CALLS[area][5], {}, is_exact=False).as_text("optimized")
    assert ", 4]" in graph
    assert "check" not in graph
    assert "float64[10, 4]" in fast.lower(*CALLS[area][5]).as_text("graph")


@pytest.mark.parametrize("transform", [nf.grad, nf.vmap, lambda f: nf.vmap(nf.grad(f))])
def test_transforms_are_widened_too(transform):
    def loss(x):
        return (softmax(x) ** 2).sum() / len(x)

    fast = transform(loss)
    for n in range(3, 23):
        found = fast(x := ramp(n, 2 * n))
    assert fast.cache_info().compiles == 2
    assert_same(found, fast.lower(x).compile()(x))


def test_a_transform_that_is_made_afresh_shares_its_code():
    def loss(x):
        return (x**3).mean()

    compiles = 0
    for n in range(3, 13):
        slope = nf.grad(loss)
        assert_same(slope(x := ramp(n)), 3 * x**2 / n)
        compiles += slope.cache_info().compiles
    assert compiles == 2


def test_globals_are_widened(monkeypatch):
    def function(x):
        return np.full(SCALE, x) * TABLE.sum() * SCALE

    fast = nf.jit(function, strict=True)
    for n in range(2, 12):
        monkeypatch.setitem(globals(), "SCALE", n)
        monkeypatch.setitem(globals(), "TABLE", ramp(3 * n))
        agree(fast, function, 1.5)
    assert fast.cache_info().compiles == 2
    for value in (0, -1, 2.5, 3):
        monkeypatch.setitem(globals(), "SCALE", value)
        agree(fast, function, 1.5)


def test_a_number_that_cannot_be_widened_does_not_hold_back_the_sizes(monkeypatch):
    def function(x):
        return x.sum() + len(f"{SCALE}")

    fast = nf.jit(function, strict=True)
    for n in range(3, 23):
        monkeypatch.setitem(globals(), "SCALE", 10.0 ** (n % 2))
        agree(fast, function, ramp(n))
    assert fast.cache_info().compiles == 3


def test_a_size_that_python_needs_stays_fixed_and_the_others_do_not():
    def function(x):
        return dict(zip("abcdefgh"[: x.shape[1]], map(np.sum, list(x.T)), strict=True))

    calls = [(ramp(10 * n + m, m),) for n in range(1, 8) for m in (2, 3)]
    assert compiles_for(function, calls) == 3


@pytest.mark.parametrize("strict", [True, False])
def test_sizes_that_would_overflow_get_code_of_their_own(strict):
    def function(x):
        x += 1
        return x.sum() * (len(x) ** 12 % 1000)

    fast = nf.jit(function, strict=strict)
    with warnings.catch_warnings(action="error"):
        for n in [*range(2, 12), 50, 50, 7, 60]:
            agree(fast, function, ramp(n))
    assert fast.cache_info().compiles == 4


def test_a_global_that_would_overflow_gets_code_of_its_own(monkeypatch):
    def function(x):
        return x * (SCALE**3 / 1000)

    fast = nf.jit(function, strict=True)
    for value in (-2, -3, 2**40, -4):
        monkeypatch.setitem(globals(), "SCALE", value)
        agree(fast, function, ramp(2))
    assert fast.cache_info().compiles == 3


def test_a_size_that_changes_the_rank_gets_code_of_its_own():
    calls = [(ramp(n, 9),) for n in [1, *range(2, 12), 0, 1]]
    assert compiles_for(lambda x: np.squeeze(x) * 2, calls[1:] + calls) == 4
    assert compiles_for(lambda x: np.cov(x), calls[:-2]) == 2


def test_what_cannot_be_widened_is_compiled_for_each_size():
    def function(x):
        return np.squeeze(x).shape, np.array_split(x, len(x))

    with warnings.catch_warnings(action="error"):
        compiles_for(function, [(ramp(n, 1),) for n in (2, 3, 1, 4)])


def test_overlapping_arguments_keep_their_extents():
    def function(a, b):
        a += b

    memory = ramp(40)
    calls = [(memory[: n * step : step], memory[:n]) for n in (4, 5, 6) for step in (2, 3)]
    compiles_for(function, calls)


def test_strides_are_widened_but_keep_their_sign_and_order():
    def function(view):
        view[0] += 1
        return (made := view * 2), made.flags.f_contiguous

    calls = [(ramp(6, n)[:, 1:4],) for n in range(5, 15)]
    assert compiles_for(function, calls) == 2
    odd = [(ramp(3, 9)[:, :6].T,), (ramp(6, 7)[::-1, 1:4],), (ramp(6, 9)[:, ::3],)]
    compiles_for(function, calls[:7] + odd + calls[:2] + odd)


def test_a_hot_shape_gets_static_code_and_others_still_need_none():
    fast = nf.jit(softmax, strict=True)
    for n in (3, 4):
        fast(ramp(n, 4))
    x = ramp(9, 4)
    for _ in range(5000):
        fast(x)
    assert fast.cache_info() == (3, 4999)
    assert "got static code" in fast.explain(x)
    assert "float64[9, 4]" in fast._lower((x,), {}, is_exact=False).as_text("graph")
    agree(fast, softmax, x)
    agree(fast, softmax, ramp(11, 4))
    assert fast.cache_info().compiles == 3


def test_many_shapes_in_turn_are_not_hot():
    fast, arrays = nf.jit(softmax, strict=True), [ramp(n, 4) for n in range(3, 103)]
    for x in arrays * 100:
        fast(x)
    assert fast.cache_info().compiles == 2


def test_a_compiled_stage_is_still_for_its_own_shape():
    fast = nf.jit(softmax, strict=True)
    for n in (3, 4, 5):
        fast(ramp(n, 4))
    with pytest.raises(TypeError, match="other arguments"):
        fast.lower(ramp(5, 4)).compile()(ramp(6, 4))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_result_is_a_view_for_the_sizes_that_make_it_one(backend):
    def head(table):
        return table[:, :3].ravel(), table[1:, 1:].reshape(-1)

    fast = nf.jit(head, strict=True, backend=backend)
    for shape in (4, 4), (5, 7), (6, 3), (2, 6), (7, 5):
        table = ramp(*shape)
        for got, want in zip(fast(table), head(table), strict=True):
            assert_same(got, want)
            assert np.shares_memory(got, table) == np.shares_memory(want, table), shape
    assert fast.cache_info().compiles == 4


def test_a_result_is_a_view_for_the_argument_that_makes_it_one():
    fast, table = nf.jit(lambda table, k: table[:, :k].ravel(), strict=True), ramp(4, 6)
    for k in (6, 2, 3, 4, 6, 5, 7):
        assert_same(got := fast(table, k), table[:, :k].ravel())
        assert np.shares_memory(got, table) == (k >= 6)
