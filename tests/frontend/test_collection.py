"""Garbage in pools is collected, or else the call is left to Python: see `frontend/heap/`."""

import collections
import warnings

import numpy as np
import pytest
from frontend.test_references import outcome

import numfuse as nf
from numfuse.frontend.control import pool_limits
from numfuse.frontend.heap.mark_compact import Collector
from numfuse.frontend.heap.things import Things

pytestmark = pytest.mark.filterwarnings("error::numfuse.HostCallWarning")


class Node:
    def __init__(self, key, next=None):
        self.key, self.next = key, next


class Tree:
    def __init__(self, key, left=None, right=None):
        self.key, self.left, self.right = key, left, right


class Sample:
    def __init__(self, values, next):
        self.values, self.next = values, next


def linked_queue(n):
    head = tail = None
    total = 0
    for i in range(n):
        node = Node(i)
        if tail is None:
            head = node
        else:
            tail.next = node
        tail = node
        if i > 5:
            total += head.key
            head = head.next
    return total, head


def generations(n):
    rows = [[i] for i in range(n // 400)]
    for step in range(n // 7):
        new = []
        for i in range(len(rows)):
            new.append([rows[(i + step) % len(rows)][-1] % 11])
            for j in range(i % 3):
                new[j].append(j + rows[i][0])
        rows = new
    return rows


def proposals(n):
    first = Tree(0, Tree(1), Tree(2))
    tree = first
    for i in range(n):
        other = Tree(i, Tree(tree.key), Tree(tree.left.key, Tree(i)))
        other.left.right = other  # A cycle.
        if i % 3:
            tree = other
        if i % 50 == 7:
            first.right = other
    return first, tree


def waiting_room(n):
    waiting = collections.deque()
    total = 0
    for i in range(n):
        waiting.append(Node(i, Node(2 * i)))
        if len(waiting) > 9:
            total += waiting.popleft().next.key
    return total, waiting


def ragged(n):
    kept = None
    for i in range(n):
        kept = Sample(np.arange(i % 5) + i, kept if i % 4 else None)
    return kept


def by_key(n):
    latest = {}
    for i in range(n):
        latest[i % 13] = Node(i, Node(-i))
    return latest


def long_chain(n):
    head = None
    for i in range(n):
        head = Node(i, Node(-i, head).next)
    total = 0
    while head is not None:
        total, head = (3 * total + head.key) % 10007, head.next
    return total


def queue_with_an_old_head(n):
    head = tail = Node(0)
    total = 0
    for i in range(n):
        tail.next = Node(i)
        tail, head = tail.next, head.next
        total += head.key
    return total


def hashed(n):
    seen, node = set(), None
    for i in range(n):
        node = Node(i, Node(i))
        if i % 100 == 0:
            seen.add(node)
    return len(seen), node in seen


def grown(depth):
    return Tree(depth, grown(depth - 1), grown(depth - 1)).left if depth else Tree(0)


def recursive(n):
    return grown(n // 250).key


@pytest.fixture
def sizes(monkeypatch):
    """Of the operands of each collection. They come very often."""
    found, collect = [], Collector.__call__

    def noted(self, *operands):
        found.append(sum(one.size for one in operands))
        return collect(self, *operands)

    monkeypatch.setattr(pool_limits, "SLACK", 64)
    monkeypatch.setattr(Collector, "__call__", noted)
    return found


def slow(*functions):
    return [pytest.param(one, marks=pytest.mark.thorough) for one in functions]


@pytest.mark.parametrize(
    "function", [linked_queue, *slow(generations, proposals, waiting_room, ragged, by_key)]
)
def test_pools_stay_small(function, sizes):
    fast, want = nf.jit(function), outcome(function, (3000,))
    assert all(outcome(fast, (3000,)) == want for _ in range(5))
    assert len(sizes) > 25 and max(sizes) < 2000


@pytest.mark.thorough
def test_a_long_chain_is_kept(sizes):
    assert nf.jit(long_chain)(30_000) == long_chain(30_000) and sizes


@pytest.mark.thorough
def test_python_does_not_get_a_queues_past(sizes, monkeypatch):
    made = []
    monkeypatch.setattr(Things, "take", lambda *args: made.append(args))
    with pytest.warns(nf.HostCallWarning):
        assert nf.jit(queue_with_an_old_head)(30_000) == queue_with_an_old_head(30_000)
    assert not made


@pytest.mark.parametrize("function", slow(queue_with_an_old_head, hashed, recursive))
def test_what_cannot_be_collected_is_left_to_python(function, sizes):
    with warnings.catch_warnings(record=True) as issued:
        warnings.simplefilter("always")
        assert nf.jit(function)(3000) == function(3000)
    assert "outgrow" in str(issued[0].message)


def rows_of_the_caller(rows, n):
    for i in range(n):
        rows[i % len(rows)].append(i)
        if i % 3 == 0:
            rows.append([i, rows[0][-1]])
            rows.pop(0)
    return rows[0]


def caught(n):
    kept, faults = Node(0, Node(1)), 0
    for i in range(n):
        try:
            other = Node(i, Node(i) if i % 3 else None)
            kept = Node(other.next.key, other)
        except AttributeError:
            faults += 1
    return kept, faults


def nested(n):
    def chain(count):
        last = None
        for i in range(count):
            last = Node(i, last if i % 5 else None)
        return last

    pair = None
    for step in range(n // 100):
        pair = Node(step, Node(-step)), chain(100 + step), pair[1] if pair else None
    return pair


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("function", "args"),
    [(rows_of_the_caller, ([[i] * 3 for i in range(80)],)), (caught, ()), (nested, ())],
)
def test_what_a_loop_does_not_carry_survives(function, args, sizes):
    args = (*args, 3000)
    assert outcome(nf.jit(function), args) == outcome(function, args) and sizes
