"""Python that is not numeric stays in Python, around numeric work that is compiled."""

import bisect
import collections
import contextlib
import random
from dataclasses import dataclass

import numpy as np
import pytest
from harness import BACKENDS, agree, assert_same, whole_graph

import numfuse as nf

pytestmark = pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
SAMPLES = [np.arange(100.0) ** 2 % 11, np.arange(100.0) % 3]
NAMES = ["zero", "one", "two"]


def counted(x):
    counts, groups = {}, collections.defaultdict(list)
    for i, v in enumerate(x):
        counts[int(v)] = counts.get(int(v), 0) + 1
        groups[NAMES[int(v) % 3]].append(i)
    return counts, dict(groups), max(counts, key=counts.get), collections.Counter(x.astype(int))


def sets(x):
    seen, repeats = set(), 0
    for v in x:
        repeats += (v, v > 2) in seen
        seen.add((v, v > 2))
    return repeats, sorted(seen), len({int(v) for v in x}), {x[0]: 1, x[1]: 2}


def text(x):
    lines = []
    for i in range(len(x)):
        if x[i] > 1:
            lines.append(f"{i:3d}: {x[i]:.2f}")
    return "\n".join(lines), " ".join(NAMES[k] for k in np.argsort(x[:3], kind="stable"))


def keyed_by_step(x):
    table = {f"step{i}": x[i] * 2 for i in range(len(x))}
    total = np.zeros(2)
    for _, value in table.items():
        total[1] += value
    return table, total


def kept_in_order(x):
    items = []
    for v in x[:20]:
        bisect.insort(items, v)
    random.Random(0).shuffle(items)
    return items


def moments_appear_in_a_loop(x):
    moments = {}
    for i in range(50):
        for name in ("a", "b"):
            moments[name] = moments.get(name, 0) * 0.5 + x[i : i + 2]
    return moments


def records_changed_later(x):
    rows = []
    for v in x:
        if v > 1:
            rows.append({"value": v})
    for row in rows:
        row["share"] = row["value"] / x.sum()
    return sorted(rows, key=lambda row: (-row["share"], str(row["value"])))[:3]


def suppressed(x):
    found = x[0] - 1
    with contextlib.suppress(IndexError):
        found = x[int(x[2]) * 30]
    return found


@contextlib.contextmanager
def _scaled(settings, factor):
    settings["scale"] *= factor
    try:
        yield settings["scale"]
    finally:
        settings["scale"] /= factor


def managed(x):
    settings = {"scale": 1.0}
    for i in range(len(x)):
        with _scaled(settings, 2) as scale:
            x[i] *= scale + settings["scale"]
    return settings


PROGRAMS = [counted, sets, text, keyed_by_step, kept_in_order, records_changed_later]


@pytest.mark.parametrize("program", PROGRAMS)
def test_same_as_python(program):
    fast = nf.jit(program, backend=BACKENDS[-1])
    for x in SAMPLES:
        agree(fast, program, x)


@pytest.mark.parametrize("program", [moments_appear_in_a_loop, suppressed, managed])
def test_needs_no_python(program):
    for x in SAMPLES:
        agree(nf.jit(program, strict=True), program, x)


def test_an_object_that_keeps_an_array_is_not_used_stale():
    def f(x, is_used_after):
        view = memoryview(x)
        first = view[0]
        x += 1
        return view[0] if is_used_after else first

    for is_used_after in (False, True):
        agree(nf.jit(f), f, SAMPLES[0], is_used_after)
    with pytest.raises(nf.CaptureError, match="changes an array that is shared"):
        whole_graph(f)(SAMPLES[0].copy(), True)


@dataclass
class Agent:
    energy: np.float64


def test_the_callers_objects_keep_their_identity():
    def survivors(agents):
        return [agent for agent in agents if agent.energy > 0]

    agents = [Agent(np.float64(energy)) for energy in (1, -1, 2)]
    assert list(map(id, nf.jit(survivors)(agents))) == [id(agents[0]), id(agents[2])]


def test_a_host_function_runs_once_for_each_call():
    calls = []

    @nf.host
    def centre(x):
        calls.append(len(x))
        x -= x.mean()
        return x.max(), x[:2] * 2

    def f(x):
        for _ in range(3):
            top, head = centre(x)
            x[:2] += head / top
        return x @ x

    fast = whole_graph(f)
    for x in SAMPLES:
        agree(fast, f, x)
    assert (len(calls), fast.cache_info().compiles) == (12, 1)
    assert fast.lower(SAMPLES[0]).as_text("graph").lower().count("matmul") == 1


def test_a_host_function_that_changes_a_list_is_a_graph_break():
    note = nf.host(lambda x, log: log.append(x[0]))

    def f(x):
        log = []
        note(x * 2, log)
        return log

    agree(nf.jit(f), f, SAMPLES[0])
    with pytest.raises(nf.CaptureError, match="changes its argument"):
        whole_graph(f)(SAMPLES[0])


def test_a_host_function_of_unknown_result():
    @nf.host
    def parse(x):
        return np.array([float(word) for word in " ".join(map(str, x)).split()])

    def f(x):
        return np.sin(x) + parse(x * 2)

    assert_same(nf.jit(f)(SAMPLES[0]), f(SAMPLES[0]))


def test_a_host_function_may_not_read_what_compiled_code_writes():
    table = np.zeros(3)
    total = nf.host(lambda: table.sum())

    def f(x):
        table[0] = x[1]
        return total()

    with pytest.raises(nf.CaptureError, match="can reach what the compiled code uses"):
        whole_graph(f)(SAMPLES[0])
    assert nf.jit(f)(SAMPLES[0]) == SAMPLES[0][1]
