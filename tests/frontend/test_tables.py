"""Dicts and sets whose keys are known only at run time."""

import bisect
import collections
import heapq
import json
import warnings

import numpy as np
import pytest
from harness import BACKENDS, agree, assert_same, whole_graph

import numfuse as nf

RANDOM = np.random.default_rng(0)
SAMPLES = [RANDOM.integers(-span, span, 200) for span in (2, 40, 2**62)]


def first_places(x):
    places = {}
    for position, item in enumerate(x):
        if item not in places:
            places[item] = position
    return places, len(places), bool(places)


def toggled(x):
    """The slots fill with removed entries, and a key that comes back goes to the end."""
    state = {}
    for position, item in enumerate(x):
        key = (int(item) % 23, item > 0)
        if state.pop(key, -1) < 0:
            state[key] = position
    return state, list(state), [value for _, value in state.items()]


def totals(x):
    sums = collections.defaultdict(float)
    for item in x.tolist():
        sums[item % 7] += item % 5 / 4
    for key in sums:
        sums[key] *= 2
    return sums[-1], max(sums, key=sums.get), sum(sums.values()), sums


def counted(x):
    counts = collections.Counter(x % 9)
    del counts[100], counts[x[0] % 9]
    return counts.most_common(3), counts[100], counts


def longest_distinct_run(x):
    seen, start, best = set(), 0, 0
    for end in range(len(x)):
        while x[end] in seen:
            seen.remove(x[start])
            start += 1
        seen.add(x[end])
        best = max(best, end - start + 1)
    return best, sorted(seen), min(seen)


def shortest_path(x):
    start = (int(x[0] % 3), 0)
    cost, done, queue = {start: 0}, {(-1, -1)}, [(0, start)]
    while queue:
        so_far, (i, j) = heapq.heappop(queue)
        if (i, j) not in done:
            done.add((i, j))
            for step in ((i + 1) % 9, j), (i, (j + 1) % 9):
                new = so_far + int(x[9 * step[0] + step[1]] % 5)
                if new < cost.get(step, 1000):
                    cost[step] = new
                    heapq.heappush(queue, (new, step))
    return cost, done


def ways(x):
    counts = {0: 1}
    for item in (x[:30] % 4).tolist():
        following = {}
        for total, count in counts.items():
            for key in (total - item, total + item):
                following[key] = following.setdefault(key, 0) + count
        counts = following
    return counts


def equal_keys_of_other_types(x):
    table = {int(item % 3): 1.5 for item in x}
    probes = True, np.uint8(2), x[0], np.int8(-1), 1 if x[0] > 0 else False
    return [probe in table for probe in probes]


def missing(x):
    table = dict(zip(x % 50, x, strict=True))
    try:
        return table[x[0] + 1]
    except KeyError:
        return table[1000 * (x[0] > 0) + x[0] % 50]


def grown_while_read(x):
    table = {item: 0 for item in x}
    for key in table:
        if key == x[-1] and key > 0:
            table[key + 1000] = 0
    return len(table)


def cleared(x):
    window, sizes = {}, []
    for item in x:
        window[item] = np.arange(item % 3) * 1.0
        if len(window) > 3 + item % 20:
            sizes.append(len(window[item]))
            window.clear()
    return sizes, window


def longest_rising(x):
    tails = []
    for item in x:
        at = bisect.bisect_left(tails, item)
        if at == len(tails):
            tails.append(item)
        else:
            tails[at] = item
    return tails, bisect.bisect(x, x[5], 3), bisect.bisect_right([1, 2, 2, 5], x[0], key=abs)


def groups(x):
    members = collections.defaultdict(list)
    for position, item in enumerate(x):
        members[item % 3].append(position)
    return members


def in_the_order_of_a_set(x):
    seen = set(x)
    seen.discard(x[0])
    return list(seen)


def other_keys(x):
    a, b, c = ({item: 1 for item in x}, {item: 2 for item in x}, {item: 3 for item in x})
    return a.get(x[0] * 1.0), (x[0],) in b, x[0].astype(np.uint64) in c


def combined(x):
    a, b = set(x[:100]), {item for item in x[100:]}
    return len(a & b), a == b, len({1, 2} | a)


def handed_to_python(x):
    table = {int(item): position for position, item in enumerate(x)}
    return json.dumps(table), f"{table}", table | {1: 2}, list(reversed(table))


def kept_in_a_list(x):
    tables = []
    for start in range(x[0] % 3 + 1):
        tables.append({item: start for item in x})
    tables[0][x[0]] = 7
    return tables


def frozen(x):
    counts = collections.defaultdict(int)
    for item in x:
        counts[item % 5] += 1
    counts.default_factory = None
    return counts[x[0] % 10]


def numbered(x):
    numbers = collections.defaultdict()
    numbers.default_factory = numbers.__len__
    return [numbers[item] for item in x]


def of_either_class(x):
    table = collections.defaultdict(int) if x[0] > 0 else {}
    for item in x:
        table[item] = 1
    return isinstance(table, collections.defaultdict), table.__class__ is dict


def grown_before_it_is_read(x):
    table = {item % 5: 0 for item in x}
    keys = iter(table)
    table[x[0] % 10] = 1
    return list(keys)


def method_handed_to_python(x):
    table = {item % 3: item for item in x}
    return nf.host(sorted)([0, 1, 2], key=table.get)


def bisected_by_keywords(x):
    return bisect.bisect_left(a=[1, 5, 9], x=x[0])


NATIVE = [
    *(first_places, toggled, totals, counted, longest_distinct_run, shortest_path, ways),
    *(equal_keys_of_other_types, missing, grown_while_read, cleared, longest_rising),
]
HOSTED = [groups, in_the_order_of_a_set, other_keys, combined, handed_to_python, kept_in_a_list]


@pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
@pytest.mark.parametrize("program", [*NATIVE, *HOSTED])
def test_it_runs_as_in_python(program):
    fast = nf.jit(program, backend=BACKENDS[-1], strict=program in NATIVE)
    for sample in SAMPLES:
        agree(fast, program, sample)
        agree(fast, program, -sample)


@pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
@pytest.mark.parametrize(
    "program",
    [
        *(frozen, numbered, of_either_class, grown_before_it_is_read, method_handed_to_python),
        bisected_by_keywords,
    ],
)
def test_rarer_uses(program):
    fast = nf.jit(program, backend="reference")
    for first in (-1, 2, 7):
        agree(fast, program, np.append(first, SAMPLES[1][:70]))


def test_a_gradient_passes_through_the_values():
    def spread(weights, labels):
        sums = {}
        for weight, label in zip(weights, labels, strict=True):
            sums[label] = sums.get(label, 0.0) + weight
        return sum(total**2 for total in sums.values())

    weights, labels = RANDOM.random(200), SAMPLES[1] + 40
    want = 2 * np.bincount(labels, weights)[labels]
    assert_same(nf.jit(nf.grad(spread), backend="reference")(weights, labels), want)


def test_a_factory_that_reads_its_dict_is_native_or_runs_in_python():
    def numbered(x):
        numbers = collections.defaultdict(lambda: len(numbers))
        return [numbers[item] for item in x]

    agree(nf.jit(numbered, backend="reference", strict=True), numbered, SAMPLES[1])
    with warnings.catch_warnings(action="ignore", category=nf.HostCallWarning):
        agree(nf.jit(numbered), numbered, SAMPLES[1] / 2)


def test_replacing_keys_in_a_loop_over_them_is_refused():
    def shifted(x):
        table = {item: 0 for item in x}
        for key in table:
            table[key + 1000] = table.pop(key)

    with pytest.raises(nf.CaptureError, match="replaces keys"):
        nf.jit(shifted, backend="reference", strict=True)(SAMPLES[0])


@pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
@pytest.mark.parametrize(
    "make", [dict.fromkeys, collections.Counter, lambda x: [item for item in x if item > 0]]
)
@pytest.mark.parametrize("name", ["live", "length"])
def test_a_native_container_has_no_attributes_of_its_own(make, name):
    def assigned(x):
        items = make(x)
        setattr(items, name, 0)
        return len(items), getattr(items, name)

    def read(x):
        return getattr(make(x), name)

    for function in (assigned, read):
        agree(nf.jit(function, backend="reference"), function, SAMPLES[1])


@pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
def test_a_format_that_adds_a_key_is_followed_or_refused():
    def shown(x, key, show):
        totals = collections.defaultdict(int, {key: x[0]})
        return show(totals), len(totals)

    def by_field(totals):
        return "{0[a]}".format(totals)  # noqa: UP030, UP032

    def by_percent(totals):
        return "%(a)s" % totals  # noqa: UP031

    fast = whole_graph(shown, backend="reference")
    for key, show in [("a", by_field), ("b", by_field), ("a", by_percent)]:
        agree(fast, shown, SAMPLES[0], key, show)
    with pytest.raises(nf.CaptureError, match="changed one"):
        fast(SAMPLES[0], "b", by_percent)
