"""Programs in which text, dates, tables, heaps and recursion meet."""

import collections
import heapq
import weakref

import numpy as np
import pytest
from harness import agree

import numfuse as nf
from numfuse.dispatch.breaks import payoff

WORDS = [
    "".join("aébc"[at * k % 7 % 4] for k in range(at % 6)) + "x" * (at % 5) for at in range(90)
]
DAYS = np.datetime64("2020-01-01") + (np.arange(40) ** 2 % 7).astype("m8[D]")


def same(function, *calls, strict=True):
    fast = nf.jit(function, strict=strict)
    for args in calls:
        assert repr(fast(*args)) == repr(function(*args))


def merge_sorted(items):
    if len(items) < 2:
        return items
    half = len(items) // 2
    left, right = merge_sorted(items[:half]), merge_sorted(items[: half - 1 : -1])
    merged, i, j = [], 0, 0
    while i < len(left) and j < len(right):
        if left[i] <= right[j]:
            merged.append(left[i])
            i += 1
        else:
            merged.append(right[j])
            j += 1
    return merged + left[i:] + right[j:]


@pytest.mark.thorough
def test_a_recursion_on_slices_of_a_list_of_words():
    same(merge_sorted, (WORDS,), (WORDS[:70],))


@pytest.mark.thorough
def test_a_heap_of_the_callers_words():
    def commonest(words):
        heap = []
        for word, count in collections.Counter(words).items():
            heapq.heappush(heap, (count, word))
            if len(heap) > 3:
                heapq.heappop(heap)
        return heap

    same(commonest, (WORDS[:12] * 2,))


@pytest.mark.thorough
def test_a_recursion_stores_both_a_list_and_its_copies():
    def spellings(letters, size):
        found, path = [], []

        def extend():
            if len(path) == size:
                found.append(path)
                found.append(path[::-1])
                return
            for at in range(len(letters)):
                path.append(letters[at:])
                extend()
                path.pop()

        extend()
        return found

    same(spellings, ("abc", 3))


def by_day(days):
    counts, seen, gaps = {}, set(), collections.Counter()
    for day in days:
        counts[day] = counts.get(day, 0) + 1
        seen.add((day - days[0], 1))
        gaps[day - days[1]] += 1
    return counts, len(seen), gaps


@pytest.mark.thorough
def test_dates_are_keys():
    same(by_day, (DAYS,))


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
def test_dates_that_hashing_treats_apart():
    def has_first(days):
        seen = {day: 1 for day in days}
        return days[0].astype("M8[s]") in seen, int(days[0].astype(int)) in seen

    same(has_first, (DAYS,), strict=False)
    same(by_day, (np.where(np.arange(40) % 9 == 8, np.datetime64("NaT"), DAYS),), strict=False)


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
@pytest.mark.parametrize("steps", [0, 50])
def test_looking_words_up_pays_only_beside_other_work(steps, monkeypatch):
    def scored(words, scores):
        total = 0.0
        for word in words:
            score = scores.get(word, 0.5)
            for _ in range(steps):
                score = score * score / 4 + 0.1
            total += score
        return total

    paid, check = [], payoff.check
    monkeypatch.setattr(
        payoff, "check", lambda *given, **named: paid.append(check(*given, **named))
    )
    agree(nf.jit(scored), scored, WORDS * 50, dict.fromkeys(WORDS[:30], 1.0))
    assert bool(paid) == bool(steps)


@pytest.mark.filterwarnings("error")
def test_a_call_into_python_may_reach_a_dead_weak_proxy():
    gone = [weakref.proxy(set())]
    hosted = nf.host(lambda x: x + len(gone))

    def f(x):
        return hosted(x) * 2

    assert (nf.jit(f)(np.ones(200_000)) == 4).all()
