"""A method that Python itself calls has no hooks. Capture watches for one only once it may run."""

import collections
import dataclasses
import functools
import operator
import sys

import numpy as np
import pytest

import numfuse as nf
from numfuse.frontend.boundary.session import Session

pytestmark = pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
X = np.arange(4.0)
SCALE = [1.0]


class Plain:
    def __init__(self, size=1.0):
        self.size = size * SCALE[0]

    def __call__(self, x):
        return x * SCALE[0]

    def scaled(self, x=1.0):
        return self.size * SCALE[0] * x

    def __repr__(self):
        return "x" * int(abs(SCALE[0]))

    @property
    def weight(self):
        return SCALE[0]

    def sum(self, **_):
        return SCALE[0]


class Ordered(Plain):
    def __lt__(self, other):
        return self.size * SCALE[0] < other.size * SCALE[0]


class Hashed(Plain):
    def __hash__(self):
        return int(self.size * SCALE[0] > 0)

    def __eq__(self, other):
        return hash(self) == hash(other) and SCALE[0] > 0


@dataclasses.dataclass
class Record:
    x: np.ndarray


@pytest.fixture(autouse=True)
def _scale():
    yield
    SCALE[0] = 1.0


@pytest.mark.parametrize(
    ("function", "argument"),
    [
        (lambda x, item: x * max(item).size, [Ordered(1.0), Ordered(2.0)]),
        (lambda x, item: x * len(set(item)), [Hashed(1.0), Hashed(2.0)]),
        (lambda x, item: x * max([1, 2], key=item.scaled), Plain()),
        (lambda x, item: x * max([1, 2], key=item), Plain()),
        (lambda x, item: x * operator.methodcaller("scaled")(item), Plain()),
        (lambda x, item: x * np.sum(item), Plain()),
        (lambda x, item: x * collections.defaultdict(item.scaled)[0], Plain()),
        (lambda x, item: x * collections.defaultdict(type(item))[0].size, Plain()),
        (lambda x, item: x * next(iter(functools.partial(item, 2.0), 0)), Plain()),
        (lambda x, item: x * operator.attrgetter("weight")(item), Plain()),
        (lambda x, item: x * float("{0.weight}".format(item)), Plain()),  # noqa: UP030, UP032
        (lambda x, item: x * len(f"{item}"), Plain()),
        (lambda x, item: x * len(f"{[item]!r}"), Plain()),
        (lambda x, item: x * len("%s" % (item,)), Plain()),  # noqa: UP031
        (lambda x, item: x * len(str({1: item})), Plain()),
        (lambda x, item: x * sum(map(len, map(repr, [item]))), Plain()),
        (eval("lambda x, item: x * item.scaled()"), Plain()),
    ],
)
def test_a_method_that_python_calls_sees_the_globals_of_each_call(function, argument):
    fast = nf.jit(function)
    for SCALE[0] in (1.0, -3.0):
        np.testing.assert_array_equal(fast(X, argument), function(X, argument))


def test_methods_that_are_called_by_name_are_captured_without_the_watch(monkeypatch):
    def run(x, layers):
        records = []
        for layer in reversed(layers):
            records.append(Record(x := layer(layer.scaled(x))))
        return records[-1].x + sum(layer.weight for layer in layers)

    events = []
    monkeypatch.setattr(Session, "_on_event", lambda *event: events.append(event))
    layers = [Plain(2.0), Plain(3.0)]
    np.testing.assert_array_equal(nf.jit(run, strict=True)(X, layers), run(X, layers))
    assert not events and sys.getprofile() is None
