"""Dicts and sets that are passed in and used with run-time keys, and keys that are no integers."""

import collections
import copy
import dataclasses
import heapq
import sys

import numpy as np
import pytest
from harness import IS_CONFORMANCE, agree

import numfuse as nf
from numfuse.dispatch.native.conversion import reader_for
from numfuse.frontend.boundary.sources import Converted
from numfuse.frontend.containers import schemas

pytestmark = pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
RANDOM = np.random.default_rng(0)
KEYS = RANDOM.integers(0, 40, 150)
thorough = pytest.mark.thorough


def spelled(function, *args):
    """The result or the error, and the arguments afterwards, with their types and orders."""
    try:
        result = function(*args)
    except (KeyError, RuntimeError, IndexError) as error:
        result = type(error), error.args if type(error) is KeyError else ()
    return repr((result, args))


def behaves(program, *calls, compiles=None, **options):
    fast = nf.jit(program, **{"strict": True, "backend": "reference", **options})
    for args in calls:
        assert spelled(fast, *copy.deepcopy(args)) == spelled(program, *copy.deepcopy(args))
    # Other back ends take a table's keys as constants.
    assert compiles is None or IS_CONFORMANCE or fast._compiles == compiles


def prices(count, step=1):
    return {step * k: k / 4 for k in range(count)}


def looked_up(price, items):
    total = 0.0
    for item in items:
        total += price[item] + price.get(item + 1, 2.0) + (item - 1 in price)
    return total, len(price)


def edited(stock, items):
    for at, item in enumerate(items):
        if item % 3 == 0 and item in stock:
            del stock[item]
        elif at % 2:
            stock[item] = stock.get(item, 0) + 1
        else:
            stock.setdefault(int(item) + 3, 0.5)
    return stock, sum(stock.values()), list(stock)


def stopped(stock, items):
    for item in items:
        stock[item % 7] = stock[item] + 1


def tallied(counts, sums, items):
    for item in items:
        counts[int(item)] += 1
        sums[item % 5, item > 9] += 0.5
    return counts.most_common(2), counts[1000]


def marked(seen, items):
    new = 0
    for item in items:
        if item not in seen:
            seen.add(int(item) * 64)
            new += 1
    return new


def emptied(table, items):
    for item in items:
        table[item] = 1.0
        if item == 7:
            table.clear()
    return table.copy()


def recent(cache, items):
    for item in items:
        if item in cache:
            cache[item] = cache.pop(item)
        else:
            del cache[next(iter(cache))]
            cache[item] = 0.5
    return frozenset(items)


def summed_into(vectors, out, items):
    for item in items:
        out += vectors[item]


def indexed(places, items):
    return sum(np.eye(12)[places[item % 12]].sum() for item in items)


def walked(members, items):
    return [member for member in members if member % 2 == items[0] % 2]


def shortest(graph, start):
    best, queue = {start: 0.0}, [(0.0, start)]
    while queue:
        far, node = heapq.heappop(queue)
        for other, length in graph[node].items():
            if far + length < best.get(other, np.inf) and node not in graph[other]:
                best[other] = far + graph[node][other]
                heapq.heappush(queue, (far + length, other))
    return best


def neighbourly(graph, items):
    total = 0
    for item in items:
        if row := graph[item]:
            total += len(row) + row[-1] + sum(row) + (item in row) + sorted(row)[0]
            total += items[row].max() + np.sum(row) + min(reversed(row), key=bool)
    return total


def ancestors(parent, items):
    node, path = int(items[0]), []
    while node is not None:
        path.append(node)
        node = parent[node]
    return path


@dataclasses.dataclass
class Shop:
    price: dict
    sold: collections.Counter

    def sell(self, items):
        for item in items:
            self.sold[item] += 1
            self.price[item] *= 1.5


def test_new_contents_and_sizes_are_no_new_compile():
    calls = [(prices(count), KEYS) for count in (40, 41, 500, 39, 0, 45, 46)]
    behaves(looked_up, *calls, compiles=1, backend="cpu")


@thorough
def test_other_types_are_compiled_anew():
    mixed = prices(40) | {3: 7, True: np.float32(2), 2.5: 1.0}
    behaves(looked_up, (prices(40), KEYS), (mixed, KEYS), (prices(40), KEYS / 1), compiles=3)


@pytest.mark.parametrize("count", [30, pytest.param(0, marks=thorough)])
def test_changes_are_written_back_in_order(count):
    behaves(edited, (prices(count, 2), KEYS))


def test_changes_before_an_error_are_written_back():
    behaves(stopped, (prices(30), KEYS), (prices(40), KEYS))


@pytest.mark.parametrize(
    ("program", "args"),
    [
        (marked, (set(range(0, 60, 3)), KEYS)),
        *(
            pytest.param(*case, marks=thorough)
            for case in [
                (tallied, (collections.Counter(), collections.defaultdict(float), KEYS)),
                (
                    tallied,
                    (collections.Counter(KEYS), collections.defaultdict(int, {(1, 0): 2}), KEYS),
                ),
                (recent, (prices(20), KEYS)),
                (summed_into, ({k: np.full(2, k) for k in range(40)}, np.zeros(2), KEYS)),
                (indexed, ({k: (k,) * (k % 2 + 1) for k in range(12)}, KEYS)),
                (neighbourly, ({k: list(range(k % 4, 0, -1)) for k in range(40)}, KEYS[:70])),
                (emptied, (prices(20), KEYS)),
                (walked, (set(range(0, 9000, 101)), KEYS)),
                (shortest, ({k: {(k + 1) % 30: 1.5, 7 * k % 30: 2.0} for k in range(30)}, 0)),
                (ancestors, ({k: k // 2 if k else None for k in range(40)}, KEYS)),
                (Shop.sell, (Shop(prices(40), collections.Counter()), KEYS)),
            ]
        ),
    ],
)
def test_it_runs_as_in_python(program, args):
    behaves(program, args)


def test_equal_numbers_are_one_key():
    def counted(floats, integers):
        counts = {True: 10}
        for at in range(len(floats)):
            for key in floats[at], integers[at], integers[at].astype(np.uint64):
                counts[key] = counts.get(key, 0) + 1
        return counts, np.nan in counts, None in counts

    floats = np.array([-0.0, 1.0, 0.5, 2.0**63, -(2.0**63), np.inf, 2.0**53, 2.0**64] * 10)
    integers = np.array([0, 1, -1, -(2**63), 7, 2**53 + 1, 2**53, 0] * 10)
    behaves(counted, (floats, integers))


def test_a_nan_as_a_key_is_left_to_python():
    def distinct(x):
        return len({item for item in x})

    x = np.append(KEYS / 2, [np.nan, np.nan])
    behaves(distinct, (x,), strict=False)
    with pytest.raises(nf.CaptureError, match="NaN"):
        nf.jit(distinct, backend="reference", strict=True)(x)


@thorough
@pytest.mark.parametrize("span", [50, 2**63 - 1])
def test_a_set_has_pythons_order(span):
    def listed(x):
        return list({item for item in x}), list({(item % 9, item) for item in x})

    behaves(listed, (RANDOM.integers(-span, span, 100),))


@thorough
def test_a_large_set_has_pythons_order():
    def listed(x):
        return np.array(list(set(x)))

    agree(nf.jit(listed, strict=True), listed, RANDOM.integers(-(2**40), 2**40, 200_000) * 64)


@thorough
def test_sets_combine():
    def combined(given, x):
        made = set(x)
        both, either = given & made, made | given
        sizes = len(given - made), len(made ^ given), len({1, 2} | made)
        return sorted(both), sorted(either), sizes, both <= made, made == given

    behaves(combined, (set(range(0, 300, 3)), KEYS))


def aliased(graph, row, items):
    row[0] = 5
    return sum(graph[item][0] for item in items)


def grown(graph, row, items):
    for item in items:
        graph[item].append(len(graph[item]))


def handed_back(graph, row, items):
    return graph[items[0] * 0] is row, graph[items[0] * 0]


@thorough
@pytest.mark.parametrize("program", [aliased, grown, handed_back])
def test_inner_lists_stay_themselves(program):
    graph = {k: [k] for k in range(12)}
    behaves(program, (graph, graph[0], KEYS % 12), strict=False)


@thorough
def test_a_few_lookups_do_not_convert_a_long_dict(monkeypatch):
    fast, long = nf.jit(looked_up), prices(6000)
    for table in prices(50), long:
        agree(fast, looked_up, table, KEYS[:20])
    monkeypatch.setattr(schemas, "converted", None)
    for _ in range(5):
        agree(fast, looked_up, long, KEYS[:20])
    assert fast._compiles == 1


def members(schema, words, rest):
    """The items that some words stand for, wherever their parts lie."""
    if isinstance(schema, schemas.Fields):
        return [members(part, words, rest) for part in schema.parts]
    if isinstance(schema, schemas.Scalars):
        return [next(words) for _ in range(schema.width)]
    inner, length = iter(rest[next(words) :]), next(words)
    return [members(schema.item, inner, rest) for _ in range(length)]


def test_native_code_converts_as_python_does():
    numbers = [cls(1) if cls is not type(None) else None for cls in schemas.CLASSES.values()]
    numbers += [np.int8(-3), np.uint32(2**32 - 1), np.float32(0.1), False, -(2**63), -0.0]
    inner = {2**40, 7.5}
    table = {(k, 0.5): (one, [{k: inner}] * k) for k, one in enumerate(numbers)}
    source = Converted(0, schemas.described(table))
    native, references = reader_for(source), sys.getrefcount(inner)
    found = [
        [members(source.schema.item, iter(row), rest.tolist()) for row in entries.tolist()]
        for entries, rest in (native(table), source.read([table]))
    ]
    assert found[0] == found[1]
    unfit = [
        *({key: (1, [])} for key in [(1, np.nan), (2**63, 0.5), (1, 2), (1,), 1]),
        *(
            {(1, 0.5): value}
            for value in [(1j, []), (1, ()), (1, [{1: {"a"}}]), (1, [{1: {np.nan}}])]
        ),
    ]
    for other in unfit:
        assert native(table | other) is source.read([table | other]) is None
    del other, found
    assert sys.getrefcount(inner) == references


LETTERS = "".join(RANDOM.choice(list("ACGTé"), 120))
WORDS = {LETTERS[at : at + at % 4]: at for at in range(100)}


def numbered(vocabulary, text):
    found = 0
    for at in range(len(text) - 3):
        found += vocabulary.setdefault(text[at : at + 3], len(vocabulary))
    return found, vocabulary[""]


def paired(text):
    counts = {("start", 0): 1}
    for at in range(len(text) - 2):
        key = text[at : at + 2], at % 2
        counts[key] = counts.get(key, 0) + 1
    return counts


def averaged(vectors, items):
    total = np.zeros(3)
    for item in items:
        total += vectors[item].sum(axis=0) / len(vectors[item])
    return total


def among(members, items):
    others = members
    others |= {1}
    return sum(item in members for item in items), len(others), type(others)


def triangles(graph):
    return sum(len(graph[one] & graph[other]) for one in graph for other in graph[one])


def thinned(members, items):
    for item in items:
        members.discard(item)
    return list(members)


@pytest.mark.parametrize(
    ("program", "calls"),
    [
        (averaged, [({k: np.ones((k % n + 1, 3)) for k in range(40)}, KEYS) for n in (2, 3)]),
        pytest.param(paired, [(LETTERS,), (LETTERS[::-1] + "x",)], marks=thorough),
        pytest.param(
            numbered,
            [(WORDS | {str(k): k for k in range(n)}, LETTERS[n:] * 3) for n in (70, 80)],
            marks=thorough,
        ),
        pytest.param(among, [(frozenset(range(n, 60, n)), KEYS) for n in (2, 3)], marks=thorough),
        pytest.param(thinned, [(set(range(n, 999, n)), KEYS) for n in (2, 3)], marks=thorough),
        pytest.param(
            triangles,
            [({k: {(k + d) % n for d in (1, 2, 3)} for k in range(n)},) for n in (70, 80)],
            marks=thorough,
        ),
    ],
)
def test_other_keys_and_values_compile_once(program, calls):
    behaves(program, *calls, compiles=1)


def test_a_frozen_set_that_is_gone_through_is_a_constant():
    def weighted(members, x):
        return [x[0] * member for member in members]

    sets = [frozenset(range(12)), frozenset(map(float, range(12))), frozenset(range(3, 15))]
    behaves(weighted, *((one, KEYS) for one in sets for _ in range(2)), compiles=3)


def overwritten(vectors, first, items):
    first += 1
    return sum(vectors[item % 2].sum() for item in items)


def scaled(vectors, first, items):
    for item in items:
        vectors[item] *= 2


def picked(vectors, first, items):
    found = vectors[items[0] * 0]
    return found, [vectors[item * 0] for item in items]


@thorough
@pytest.mark.parametrize("program", [overwritten, scaled, picked])
def test_inner_arrays_stay_themselves(program):
    vectors = {k: np.ones(2) for k in range(40)}
    behaves(program, (vectors, vectors[0], KEYS), strict=False)
    if result := program is picked and nf.jit(picked)(vectors, None, KEYS):
        assert result[0] is result[1][0] is vectors[0]
