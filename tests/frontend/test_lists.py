"""Lists that change at run time, comprehensions and generators."""

import collections
import functools
import heapq
import itertools
import math
from dataclasses import dataclass

import numpy as np
import pytest
from harness import BACKENDS, agree, assert_same, check, whole_graph

import numfuse as nf

SAMPLES = [
    np.array([3.0, -1, 4, 1, -5, 9, 2, 6, -5, 3, 5, 8, -9, 7, 9, 3, 2, -3, 8, 4]),
    -np.arange(1.0, 21),
    np.arange(20.0) % 7,
]
Pair = collections.namedtuple("Pair", "index value")


@dataclass
class Record:
    step: int
    state: np.ndarray
    label: str | None


def numbers_before_a_break(x):
    kept = []
    for value in x:
        if value > 8:
            break
        kept.append(value * 2)
    return kept, len(kept), np.array(kept), kept[-1], kept[1::2], sum(kept)


def arrays_that_may_be_none(x):
    rows = []
    for i in range(len(x) - 1):
        if x[i] > 0:
            rows.append(x[i : i + 2] * 1)
    return np.array(rows), np.array([i for i in range(20) if x[i] > 0]), x[[len(r) for r in rows]]


def ragged(x):
    parts = [x[:1] * 1]
    while len(parts) < 5:
        parts.append(x[x > len(parts)])
    return parts, np.concatenate(parts), [len(part) for part in parts[::-1]], np.hstack(parts[1:])


def inhomogeneous(x):
    return np.array([x[: int(abs(v)) // 20 + (v > 8)] for v in x])


def records(x):
    found = []
    for i, v in enumerate(x):
        label = "high" if v > 4 else "low" if v > 0 else None
        found.append({"pair": Pair(i, v), "record": Record(i, x[:2] * v, label)})
    return found, [item["pair"].value for item in found if item["record"].label == "low"]


def columns(x):
    history = [(0, x[0])]
    while history[-1][1] < 100:
        history.append((len(history), abs(history[-1][1]) * 2 + 1))
    steps, values = zip(*history)  # noqa: B905
    low, _ = map(np.array, zip(*[(v, -v) for v in x if v < 1]))  # noqa: B905
    x = x + low.sum()
    return steps, np.array(values), np.array(history), np.stack([x * v for v in values], axis=1)


def a_dict_of_lists(x):
    log = {name: [] for name in ("step", "value")}
    for i in range(20):
        log["step"].append(i)
        log["value"] += [x[i], -x[i]]
    return log


def as_a_stack(x):
    hull = []
    for i, v in enumerate(x):
        while hull and hull[-1][1] <= v:
            hull.pop()
        hull.append((i, v))
    return hull


def as_a_queue(x):
    queue, recent, seen = collections.deque([0]), collections.deque(maxlen=3), np.zeros(20, bool)
    while queue:
        node = queue.popleft()
        recent.append(node)
        for other in ((node * 3 + 1) % 20, int(abs(x[node])) % 20):
            if not seen[other]:
                seen[other] = True
                queue.append(other)
    return seen, recent, queue


def as_a_heap(x):
    heap = [(v, i) for i, v in enumerate(x)]
    heapq.heapify(heap)
    for i in range(6):
        value, _ = heapq.heappop(heap)
        heapq.heappush(heap, (value + x[i] ** 2, i))
    return heap


def edited(x):
    items = [v for v in x if v != 9]
    items[2] = items[-1] + 1
    items.insert(3, x[0] * 7)
    del items[5]
    items.reverse()
    items.remove(x[0] * 7)
    items.pop(4)
    other = [x[1], *items[:0]] + items + [x[2]]  # noqa: RUF005
    return items.index(items[3]), items.count(3), 4 in items, other, items == other, max(items)


def sorted_by_key(x):
    pairs = [(i, v) for i, v in enumerate(x) if i % 3]
    pairs.sort(key=lambda pair: abs(pair[1]), reverse=True)
    return pairs, sorted([x[0], x[1], x[2]]), min(pairs, key=lambda pair: pair[1])


def rebound(x):
    frontier, path = [0], []
    for step in range(20):
        frontier = [node + k for node in frontier[:3] for k in (1, 2) if x[node % 20] > -4]
        path = path + [len(frontier) + step]  # noqa: RUF005
    return frontier, path


def written_by_index(x):
    counts, groups = [0] * 10, [[] for _ in range(3)]
    for v in x:
        counts[int(abs(v)) % 10] += 1
        groups[int(v) % 3].append(v)
    return counts, groups


def nested(x):
    return [[x[j] * i for j in range(i) if x[j] > 0] for i in range(20)]


def changed_after_it_was_stored(x):
    seen, y = [], x[:3] * 1
    for i in range(5):
        y += x[i]
        seen.append(y)
    return np.array(seen)


def items_changed_in_place(x):
    weights = []
    for size in range(1, 4):
        weights.append(x[:size] * 1)
    for _ in range(3):
        for weight in weights:
            weight *= 2
    return weights


def _halvings(value):
    while abs(value) > 0.1:
        yield value
        value = value / 2


def _endless(x):
    for i in itertools.count():
        yield from _halvings(x[i % 20])


def generators(x):
    for i, value in enumerate(_endless(x)):
        if 0 < value < 0.15 or i > 30:
            break
    some = list(itertools.islice(_endless(x), 2, 9, 3))
    pairs = [a * b for a, b in zip(range(3), _endless(x), strict=False)]
    return i, value, some, pairs, next((v for v in x if v > 5), None), sum(_halvings(x[0]), x[1])


def resumed(x):
    items = (v * 2 for v in (x[0], x[1], x[2]))
    for first in items:  # noqa: B007
        break
    return first, next(items), list(items)


def iterator_tools(x):
    return (
        sum(a * b for a, b in itertools.combinations(x, 2)),
        list(itertools.accumulate(filter(lambda v: v > 0, map(abs, x)))),
        list(itertools.chain(itertools.takewhile(lambda v: v < 5, x), x[:2])),
        functools.reduce(lambda a, b: a * 0.5 + b, x),
        math.prod((v for v in x if v > 5), start=x[0]),
        any(x[i + 1] > 8 for i in range(19)),
        all(v < 9 for v in x),
        np.fromiter((v + 1 for v in x), np.float32),
        x.reshape(2, 10).tolist(),
    )


def ints_among_floats(x):
    items = [2**60 + 1]
    for v in x:
        if v > 0:
            items.append(float(v) / 2)
    return items, np.array(items)[1:] * 0.5 if x[0] > 0 else None


def walrus_filter(x):
    last = x[0]
    return [last for v in x if (last := v * v - 3) > 0], last


def lists_of_lists(x):
    kept = [v for v in x if v > 2]
    return np.array([[a - b for a in kept] for b in kept]), [bin(int(v)).count("1") for v in x]


PROGRAMS = [
    *(numbers_before_a_break, arrays_that_may_be_none, ragged, inhomogeneous, records, columns),
    *(a_dict_of_lists, as_a_stack, as_a_queue, as_a_heap, edited, sorted_by_key, rebound),
    *(written_by_index, nested, changed_after_it_was_stored, items_changed_in_place),
    *(generators, resumed, iterator_tools, ints_among_floats, walrus_filter, lists_of_lists),
]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("program", PROGRAMS)
def test_one_native_compile_serves_all_data(program, backend):
    fast = nf.jit(program, backend=backend, strict=True)
    for x in SAMPLES:
        agree(fast, program, x)
    assert fast.cache_info().compiles == 1


def test_a_loop_that_appends_stays_a_loop():
    def graph(steps):
        def f(x):
            path = [x]
            for _ in range(steps):
                path.append(np.sin(path[-1]))
            return np.array(path), [row.sum() for row in path], sum(i * x for i in range(steps))

        return check(f, np.ones(2), backends=["cpu"]).lower(np.ones(2)).as_text("graph")

    assert graph(50).count("\n") == graph(50_000).count("\n")


def test_gradient_through_a_list():
    def f(x):
        path = [x]
        while path[-1].sum() > 0.1:
            path.append(path[-1] ** 2)
        return np.stack(path).sum() + sum(row[0] for row in path[::2])

    x, step = np.array([0.9, 0.5]), np.eye(2) * 1e-6
    np.testing.assert_allclose(nf.grad(f)(x), [(f(x + d) - f(x - d)) / 2e-6 for d in step], 1e-6)


def test_a_stored_array_that_changes_later_is_refused():
    def f(x):
        seen = []
        while x[0] < 10:
            x += 1
            seen.append(x)
        return seen

    with pytest.raises(nf.CaptureError, match="also held by a list") as caught:
        whole_graph(f)(np.zeros(2))
    assert caught.value.where.line == f.__code__.co_firstlineno + 3


class Model:
    def __init__(self):
        self.w, self.losses = np.ones(3), []

    def step(self, x, repeats):
        for _ in range(repeats):
            self.w *= x
            self.losses.append(self.w.sum())
        return len(self.losses)

    def step_if_better(self, x, repeats):
        self.losses.append(min(x.sum() * repeats, *self.losses[-1:], 99.0))
        return len(self.losses)


@pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
@pytest.mark.parametrize(("method", "compiles"), [(Model.step, 1), (Model.step_if_better, 2)])
def test_a_history_that_grows_from_call_to_call(method, compiles):
    fast, got, want = nf.jit(method, strict=compiles == 1), Model(), Model()
    history = got.losses
    for call in range(8):
        x = np.full(3, 1 - call / 10)
        assert fast(got, x, call + 1) == method(want, x, call + 1)
    assert got.losses is history
    assert_same(got, want)
    assert fast.cache_info().compiles <= compiles


@dataclass(frozen=True, slots=True)
class Frozen:
    index: int
    value: float


@pytest.mark.parametrize(
    "make",
    [
        lambda i, v: [i, v],
        lambda i, v: {"index": i, (0, 1): [v, ()]},
        lambda i, v: collections.OrderedDict(index=i, value=v),
        lambda i, v: Record(i, np.full((2, 3), v).T, None),
        Pair,
        Frozen,
    ],
)
def test_each_kind_of_item_is_rebuilt_for_the_caller(make):
    def kept(x):
        return [make(i, v) for i, v in enumerate(x) if v > 0]

    fast = nf.jit(kept, strict=True)
    for x in SAMPLES:
        assert_same(fast(x), kept(x))
