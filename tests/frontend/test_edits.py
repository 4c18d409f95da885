"""A call writes back only what it has changed, so what others store meanwhile is kept."""

import collections
import contextlib
import dataclasses
import io
import types

import numpy as np
import pytest
from harness import assert_same, whole_graph

import numfuse as nf

X = np.arange(4.0)
CALLS = 5  # The later ones go through the native dispatcher.


class Meanwhile(io.StringIO):
    """A stream that acts in the middle of a call which prints, as another thread might."""

    def __init__(self, action):
        super().__init__()
        self.action = action

    def write(self, text):
        self.action()


@dataclasses.dataclass(slots=True)
class Slotted:
    a: float = 0.0
    b: float = 0.0


def by_key(state, x):
    state["a"] = x.sum()
    state["new"] = 1
    del state["old"]


def by_index(state, x):
    state[0] = x.sum()
    state.append(x[1])


def by_attribute(state, x):
    state.a = x.sum()


def by_member(state, x):
    state.add("new")
    state.remove("old")


def untaken(state, x):
    if x[0] > 100:
        state["b"] = state["b"] + 1
    state["a"] = x.sum()


def first_row(state, x):
    state[0] = x


def table(cls=dict):
    return cls({"a": 0.0, "b": 0.0, "old": 0.0})


def store_keys(state):
    state["b"] = 7.0
    state["theirs"] = 8.0


def store_second(state):
    state[1] = 7.0


def store_b(state):
    state.b = 7.0


@pytest.mark.parametrize("at", [0, 99], ids=["returns", "raises"])
@pytest.mark.parametrize(
    ("change", "make", "other"),
    [
        (by_key, table, store_keys),
        (by_key, lambda: table(collections.OrderedDict), store_keys),
        (untaken, table, store_keys),
        (by_index, lambda: [0.0, 0.0], store_second),
        (by_index, lambda: collections.deque([0.0, 0.0]), store_second),
        (by_attribute, lambda: types.SimpleNamespace(a=0.0, b=0.0), store_b),
        (by_attribute, Slotted, store_b),
        (by_member, lambda: {"old", "kept"}, lambda state: state.add("theirs")),
        (first_row, lambda: np.zeros((2, 6))[:, 1:-1], store_second),
    ],
)
def test_what_another_stores_during_the_call_is_kept(change, make, other, at):
    def function(state, x, at):
        print()
        change(state, x)
        return x[at]

    def outcome(call):
        state = make()
        try:
            with contextlib.redirect_stdout(Meanwhile(lambda: other(state))):
                call(state, X, at)
        except IndexError:
            assert at
        return repr(sorted(state) if type(state) is set else state)

    fast = whole_graph(function)
    assert [outcome(fast) for _ in range(CALLS)] == [outcome(function)] * CALLS
    assert fast.cache_info().hits


def moved(state, x):
    state["a"] = state.pop("a") + x[1]


def moved_to_the_front(state, x):
    state.move_to_end("old", last=False)


def rekeyed(state, x):
    del state[1]
    state[1.0] = x[1]


def shifted(state, x):
    state.pop()
    state.pop()
    state.insert(0, x[1])


def negated(state, x):
    state[0] = -state[0]


def deleted_or_not(state, x):
    if x[1] > 0:
        del state.a
    else:
        del state.b


@pytest.mark.parametrize(
    ("function", "make"),
    [
        (moved, table),
        (moved, lambda: table(collections.Counter)),
        (moved_to_the_front, lambda: table(collections.OrderedDict)),
        (rekeyed, lambda: {0: 1.0, 1: 2.0}),
        (shifted, lambda: [1.0, 2.0, 3.0]),
        (shifted, lambda: collections.deque([1.0, 2.0, 3.0])),
        (negated, lambda: [0.0]),
        (negated, lambda: [np.float32(0)]),
        (negated, lambda: [0j]),
        (negated, lambda: [1 << 40]),
        (deleted_or_not, lambda: types.SimpleNamespace(a=0.0, b=0.0)),
    ],
)
def test_order_keys_and_signs_are_pythons(function, make):
    fast, want = nf.jit(function, strict=True), make()
    function(want, X)
    for _ in range(CALLS):
        fast(got := make(), X)
        assert repr(got) == repr(want)
        assert_same(got, want)
