"""Calls that run no Python: they must be just like those that do, and never stale."""

import collections
import concurrent.futures
import contextlib
import copy
import dataclasses
import functools
import gc
import pickle
import resource
import sys
import traceback
import tracemalloc
import types
import weakref

import numpy as np
import pytest
from harness import agree, assert_same

import numfuse as nf
from numfuse.dispatch.breaks import payoff

X = np.arange(6.0)
SCALE = 2.0
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Layer:
    weights: object
    rate: object = 0.5

    @nf.jit
    def apply(self, x):
        return x * self.weights + self.rate


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


def python_calls(fast, *args, **kwargs):
    """The Python functions that one call runs, once it has settled."""
    for _ in range(5):
        fast(*args, **kwargs)
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        fast(*args, **kwargs)
    finally:
        sys.setprofile(None)
    return names


def native(function, *args, **options):
    fast = nf.jit(function, **options)
    assert "_flatten" not in python_calls(fast, *args)
    return fast


def test_common_inputs_and_results_need_no_python():
    def helper(x, shift=1, *, by=np.float32(3)):  # noqa: B008
        return x * by + shift + SCALE

    bound, inner = functools.partial(helper, shift=2), nf.jit(helper)

    def function(tree, layer, pair, slotted, flag, *, n):
        y = bound(tree["a"][0]) + inner(pair.first) + layer.apply(slotted.value) * tree[1]
        tree["a"][0] += 0
        made = {"y": y, "again": y, "sum": y.sum(), "n": n + 1, "name": "a"}
        return made, [pair, tree["b"].T * 2], Pair(None, flag), Layer(y + 1, pair.second * 2)

    tree = {"a": [X.copy()], "b": X.reshape(2, 3) + 1, 1: np.float32(2)}
    args = (tree, Layer(X + 1), Pair(X + 2, 1j), Slotted(X + 3), True)
    fast = nf.jit(function, strict=True)
    assert python_calls(fast, *args, n=4) == []
    got = fast(*args, n=9)
    assert_same(got, function(*args, n=9))
    assert got[0]["y"] is got[0]["again"] and got[1][0] is args[2]
    assert got[1][1].flags.f_contiguous and type(got[0]["n"]) is int
    assert fast.cache_info() == (1, 6)


def test_every_change_of_an_argument_is_seen():
    def function(a, b):
        return a * 2 + b

    square = np.arange(9.0).reshape(3, 3)
    fast, unaligned = native(function, square, 1), np.zeros(73, "u1")[1:].view("f8").reshape(3, 3)
    unaligned[...] = square
    others = [square.T, square[::-1], square[:2], square.ravel(), unaligned, 2.0]
    others += [square.view("i8") >> 52, square.astype(">f8"), pickle.loads(pickle.dumps(square))]
    for args in [*((a, 1) for a in others), *((square, b) for b in (1.5, True, 2**70, None))]:
        python_calls(fast, square, 1)
        for _ in range(5):
            try:
                want = function(*args)
            except TypeError:
                with pytest.raises(TypeError):
                    fast(*args)
            else:
                assert_same(fast(*args), want)
    for args, kwargs in [((square,), {}), ((square, 1, 1), {}), ((square,), {"c": 1})]:
        with pytest.raises(TypeError):
            fast(*args, **kwargs)
    for stride in (2, 3, 2):
        view = np.arange(9.0)[::stride][:3]
        python_calls(fast, view, 1)
        agree(fast, function, view, 1)


def test_keywords_and_static_values_are_told_apart():
    fast = nf.jit(lambda a, b: a / b, static_argnames="b")
    for _ in range(5):
        assert fast(a=X[1], b=2.0) == 0.5 and fast(b=2.0, a=X[1]) == 0.5 == fast(X[1], 2.0)
        assert fast(**{"".join("a"): X[1], "b": 0.0}) == np.inf == -fast(a=X[1], b=-0.0)


def test_every_change_of_state_is_seen(monkeypatch):
    offset, layer, table = 1.0, Layer(X + 1), {"a": 1, "b": [2]}
    space, ordered = types.SimpleNamespace(n=1), collections.OrderedDict(a=1, b=2)

    def helper(x, k=1, *, j=1):
        return x * k + j

    def function(x):
        extra = next(iter(table.values())) + len(table["b"]) + next(iter(ordered.values()))
        return helper(x) * SCALE + offset + layer.weights * layer.rate + space.n + extra

    def rebind():
        nonlocal offset
        offset = np.arange(6)

    changes = [
        lambda: monkeypatch.setitem(globals(), "SCALE", 3.0),
        rebind,
        lambda: setattr(helper, "__defaults__", (5,)),
        lambda: helper.__kwdefaults__.update(j=7),
        lambda: setattr(helper, "__code__", (lambda x, k, *, j: x * k - j).__code__),
        lambda: setattr(layer, "weights", X * 3),
        lambda: setattr(layer, "rate", 0.25),
        lambda: layer.weights.fill(4),
        lambda: setattr(space, "n", 2j),
        lambda: table["b"].append(3),
        lambda: table.update(a=9),
        lambda: ordered.move_to_end("a"),
    ]
    fast = nf.jit(function, strict=True)
    for change in changes:
        assert "_flatten" not in python_calls(fast, X)
        before = function(X)
        change()
        assert not np.array_equal(before, function(X))
        assert_same(fast(X), function(X))
    python_calls(fast, X)
    del layer.weights
    with pytest.raises(AttributeError):
        fast(X)


def test_teaching_a_function_is_seen():
    def twice(x):
        return x * 2

    fast = native(lambda x: twice(x), X)
    nf.implements(twice)(lambda x: x * 3)
    assert_same(fast(X), X * 3)


def test_dicts_are_told_apart_by_their_keys():
    fast = native(lambda items: (len(items), [*items.values()]), {})
    for items in ({"a": X, "b": X + 1}, {"b": X, "a": X + 1}, {"a": X}, {}):
        for _ in range(5):
            assert_same(fast(items), (len(items), [*items.values()]))
    with pytest.warns(nf.HostCallWarning):
        assert fast({Pair: 1, len: 2}) == (2, [1, 2])


def test_aliasing_overlap_and_writability_are_seen():
    def function(a, b):
        a += 1
        return a + b

    base = np.arange(12.0)
    fast = native(function, base[:6], base[6:])
    frozen = X.copy()
    frozen.flags.writeable = False
    for args in [(base[:6], base[5:11]), (base[5:11], base[:6]), (X, X), (frozen, X), (X, X[:])]:
        python_calls(fast, base[:6], base[6:])
        agree(fast, function, *args)
    same = X.copy()
    python_calls(fast, same, same)
    agree(fast, function, X, X + 1)


def test_dynamic_axes_must_agree():
    axes = {"a": {0: "n"}, "b": {0: "n"}}
    fast = native(lambda a, b: (a * b).sum(), X, X + 1, dynamic_axes=axes)
    assert fast(X[:3], np.ones(3)) == 3 and fast.cache_info().compiles == 1
    with pytest.raises(ValueError, match="dynamic axis"):
        fast(X[:3], np.ones(4))


def test_what_needs_python_still_gets_it(capsys, monkeypatch):
    layer = Layer(X.copy(), 0)

    def changing(layer):
        layer.rate += 1
        return layer.weights[1:]

    def calling(x):
        nf.host_call(print, None, x.sum())
        return x[x > 2]

    monkeypatch.setattr(payoff, "_HOST_CALL", 0)
    assert native(changing, layer)(layer).base is not None and layer.rate == 7
    assert_same(native(calling, X)(X + 1), X[2:] + 1)
    assert capsys.readouterr().out.split() == ["15.0"] * 6 + ["21.0"]


def test_disabling_nesting_and_methods():
    def function(x):
        return x + nf.is_compiling()

    fast, layer = native(function, X), Layer(X + 1)
    with nf.disable_jit():
        assert_same(fast(X), X)
    assert_same(nf.jit(lambda: fast(np.arange(6.0)), strict=True)(), X + 1)
    assert fast.cache_info() == (1, 5)
    assert "_flatten" not in python_calls(layer.apply, X)
    assert_same(Layer(X + 2, 1.0).apply(X), X * (X + 2) + 1)


def test_an_error_names_the_users_line_and_leaks_nothing():
    def function(x, n):
        return x * x[n], {"x": x}

    x = X.copy()
    fast = native(function, x, 1)
    with pytest.raises(IndexError) as caught:
        fast(x, 6)
    assert [entry.name for entry in traceback.extract_tb(caught.tb)][1:] == ["function"]
    del caught
    clear_caches = getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache

    def exercise():
        for _ in range(300):
            fast(x, 1), fast(x[:3], 1)
            with contextlib.suppress(IndexError):
                fast(x, 6)
        gc.collect()
        clear_caches()  # They hold on to names.
        counted = (x, x.dtype, function, vars(function), fast, fast._guard_programs, IndexError)
        return [sys.getrefcount(item) for item in counted], tracemalloc.get_traced_memory()[0]

    exercise()
    tracemalloc.start()
    try:
        (counts, size), (later_counts, later_size) = exercise(), exercise()
    finally:
        tracemalloc.stop()
    assert later_counts == counts and later_size - size < 2000


def test_a_table_keeps_neither_its_arguments_nor_its_function_alive():
    layer = Layer(X + 1)
    fast = native(lambda layer: layer.weights + 1, layer)
    references = [weakref.ref(item) for item in (layer, layer.weights, fast)]
    del layer, fast
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_threads_share_a_function_with_more_signatures_than_guard_programs():
    fast = nf.jit(lambda x: np.cumsum(x * 2)[::-1].sum(), strict=True)

    def work(size):
        x = np.arange(size * 300.0).reshape(-1, *[1] * size)
        return all(fast(x) == np.cumsum(x * 2).sum() for _ in range(50))

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, [*range(1, 11)] * 2))
    compiles, hits = fast.cache_info()
    assert compiles == 10 and hits >= 960  # A call that waited for a compile is neither.


def test_large_results_are_plain_aligned_and_cause_no_page_faults():
    x = np.ones(5 << 20)  # Larger than any block that the C library would keep.
    fast = native(lambda x: x + 1, x)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(5):
        fast(x)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 50
    result = fast(x)
    assert result.flags.owndata and result.flags.writeable and result.ctypes.data % 64 == 0
    assert np._core.multiarray.get_handler_name() == "default_allocator"


def test_compiled_functions_can_be_copied_and_pickled(monkeypatch):
    fast = native(np.cos, X)
    assert copy.deepcopy(Layer(fast)).weights is fast is copy.copy(fast)
    assert_same(pickle.loads(pickle.dumps(fast))(X), np.cos(X))
    monkeypatch.setitem(sys.modules, __name__, types.SimpleNamespace(Layer=Layer))
    assert Layer.apply.__reduce__() == "Layer.apply"


class Quantity(float):
    def __new__(cls, value, unit):
        self = super().__new__(cls, value)
        self.unit = unit
        return self


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({1: "a"}, {True: "a"}),
        ({0.0: "a"}, {-0.0: "a"}),
        ({(1,): "a"}, {(1.0,): "a"}),
        ({True}, {1}),
        (frozenset({1}), frozenset({1.0})),
        (range(0, 3, 2), range(0, 4, 2)),
        (np.timedelta64(1, "m"), np.timedelta64(60, "s")),
        (Quantity(2, "m"), Quantity(2, "km")),
    ],
    ids=repr,
)
def test_arguments_that_are_equal_but_differ_do_not_share_code(first, second):
    def function(x, item):
        return x + 1, repr(item), getattr(item, "unit", None)

    fast = nf.jit(function)
    for item in [first] * 5 + [second] * 5 + [first]:
        assert fast(X, item)[1:] == function(X, item)[1:]
    assert fast.cache_info().compiles == 2
