"""Values that are shared between compiled code and Python, and what surrounds a `try`."""

import collections
import heapq
import itertools

import numpy as np
import pytest
from harness import agree, whole_graph

import numfuse as nf

pytestmark = pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning", "ignore:Mean of empty")
X = np.array([3.0, -1, 4, 1, -5, 9, 2, 6, -5, 3, 5, 8, -9, 7, 9, 3, 2, -3, 8, 4])
KEPT = []
WEIGHTS = np.ones(3)


class Box:
    def __init__(self, value):
        self.value = value


def sorted_objects(x):
    boxes = [Box(v) for v in x[:4]]
    sorted(boxes, key=lambda box: box.value)[0].value = x[5]
    return [box.value for box in boxes]


def smallest_records(x):
    records = [[v, 0] for v in x[:4]]
    for record in heapq.nsmallest(2, records):
        record[1] = 1
    return records


def list_changed_through_a_dict(x):
    table, items = {}, [1.0]
    table[int(x[0])] = items
    table[int(x[0])].append(2.0)
    return items


def list_changed_after_grouping(x):
    groups, items = collections.defaultdict(list), [1]
    groups[int(x[0])].append(items)
    items.append(2)
    return groups


def sums_of_copied_rows(x):
    sums = {}
    for row in x.reshape(10, 2):
        if (key := int(row[0]) % 2) in sums:
            sums[key] += row
        else:
            sums[key] = row.copy()
    return sums


def text_before_a_change(x):
    table = {}
    table[int(x[0])] = 1
    text = f"{table}"
    table[100] = 2
    return text


def finally_in_a_loop(x):
    total = 0.0
    for i in range(20):
        try:
            total += x[int(x[i] * 3)]
        except IndexError:
            total -= 0.5
        finally:
            total += 0.25
    return total


def reductions_of_growing_lists(x):
    singles = [v for v in x.astype(np.float32) if v > 0]
    return np.sum([int(v) for v in x if v > 0]), np.mean(singles)


def product_takes_its_items_at_once(x):
    items, total = [v for v in x if v > 0], 0.0
    for a, b in itertools.product(items, [1.0, 2.0]):
        items[-1] += 1
        total += a * b
    return total


def bounded_deques_added(x):
    recent = collections.deque(maxlen=3)
    for v in x:
        if v > 0:
            recent.append(v)
    return list(recent + recent)


def unpacking_stops_early(x):
    def items():
        for i in range(20):
            x[i] += 1
            yield x[i]

    try:
        a, b = items()
    except ValueError:
        return x[0]
    return a + b


@nf.host
def keep(array):
    KEPT.append(array)


@nf.host
def keep_a_copy(array):
    KEPT.append(array.copy())


@nf.host
def head(array):
    return array[:2]


@nf.host
def weights():
    return WEIGHTS


@nf.host
def raise_and_sum(a, b):
    a += 1
    return b.sum()


@nf.host
def first_if_negative(x):
    found = 0
    if x[0] < 0:
        found = x[0]
    return found


def host_keeps_a_copy(x):
    for _ in range(100):
        x += 1
        keep_a_copy(x)


def host_returns_a_python_number(x):
    return first_if_negative(x) + x[0]


@pytest.mark.parametrize(
    "function",
    [
        *(sorted_objects, smallest_records, list_changed_through_a_dict),
        *(list_changed_after_grouping, sums_of_copied_rows, text_before_a_change),
        *(finally_in_a_loop, reductions_of_growing_lists, product_takes_its_items_at_once),
        *(bounded_deques_added, host_keeps_a_copy, host_returns_a_python_number),
        unpacking_stops_early,
    ],
)
def test_agrees_with_python(function):
    fast = nf.jit(function, backend="reference")
    for x in (X, -X):
        agree(fast, function, x)


def array_changed_through_a_dict(x):
    table = {}
    table[int(x[0])] = x
    table[int(x[0])][0] = 55.0


def sums_of_rows(x):
    sums = {}
    for row in x.reshape(10, 2):
        if (key := int(row[0]) % 2) in sums:
            sums[key] += row
        else:
            sums[key] = row
    return sums


def buffer_changed_after_grouping(x):
    groups, buffer = collections.defaultdict(list), np.zeros(2)
    for v in x:
        buffer += v
        groups[int(v)].append(buffer)
    return groups


def host_returns_a_view(x):
    head(x)[0] = 77.0


def host_returns_a_global(x):
    weights()[0] = x[0]


def host_gets_overlapping_views(x):
    return raise_and_sum(x[:5], x[2:7])


def changed_after_host_keeps_it(x):
    keep(x)
    x += 1


def host_keeps_it_in_a_loop(x):
    for _ in range(100):
        x += 1
        keep(x)


@pytest.mark.parametrize(
    "function",
    [
        *(array_changed_through_a_dict, sums_of_rows, buffer_changed_after_grouping),
        *(host_returns_a_view, host_returns_a_global, host_gets_overlapping_views),
        *(changed_after_host_keeps_it, host_keeps_it_in_a_loop),
    ],
)
def test_a_change_that_would_miss_a_copy_is_refused(function):
    with pytest.raises(nf.CaptureError, match=__file__):
        whole_graph(function, backend="reference")(X.copy())


def test_except_does_not_swallow_the_limit_on_ints():
    def f(x):
        try:
            return int(x[0]) ** 50 > 0
        except OverflowError:
            return False

    with pytest.raises(OverflowError, match="64 bits"):
        nf.jit(f, backend="reference", strict=True)(X)
