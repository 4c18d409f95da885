"""Random programs that are not one graph, and so run without `strict`.

Their array work is mixed with library objects, callbacks, aliases that Python holds, generators,
exceptions and threads. Each is called several times, and after each call everything that it can
reach must be as in plain Python: values, identities, shared memory and the order of effects.
"""

import contextlib
import io
import warnings

import numpy as np
from harness import duplicate
from properties.array_programs import templates
from properties.cases import Case
from properties.control_programs import Generator
from properties.snapshots import snapshot

import numfuse as nf

PREAMBLE = """\
def program(a, b, p, q, order, i, s):
    global COUNT, HELD
    n, m = p.shape
    j, t, c = 1, a[0] * 0, a + 1
    r, grown = np.zeros((n, m), p.dtype), b[:1].copy()
    view, row = c[::-1], r[0]
    box, items, table = Box(b * 1), [1.0, 2.0], {"w": c, "k": 0}
    queue, chain, window = collections.deque([c], 3), collections.ChainMap(table), memoryview(c)
    source, steps, later, token = rows(p), iter(range(9)), [lambda: s], Noted(0)
    def bump(by):
        nonlocal j
        j = int(j + by) % 7
        note(j, c)
        return j
"""
# What is left out is dead at the end, which regions make use of.
RESULTS = "a b c r grown i j s t view row box items table queue source [f()for(f)in(later)]".split()  # noqa: SIM905

MODULE = """

import collections, concurrent.futures, contextlib, functools, heapq, io, pickle, random, threading
import weakref

LOG, COUNT, HELD = [], 0, np.zeros(3)
SHUFFLER, DRAWS, TEXT = random.Random(0), np.random.default_rng(0), io.StringIO()

class Stop(Exception):
    pass

class Box:
    def __init__(self, w):
        self.w, self.count, self.seen = w, 0, []
        for at in range(len(w)):
            w[at] = (w[at] + at) % 7

    @property
    def total(self):
        note("total")
        return self.w.sum() % 7

    def step(self, x):
        self.count += 1
        self.w = (self.w + x) % 7
        note(self.count)
        for at in range(len(x)):
            self.w[at] = (self.w[at] + self.w[at - 1]) % 7
        return self.w

    def __repr__(self):
        return f"Box({self.w.sum() + 0}, {self.count})"

class Noted:
    def __init__(self, name):
        self.name = name

    def __del__(self):
        LOG.append(f"released {self.name}")

def note(*values):
    LOG.append(pickle.loads(pickle.dumps(values)))

def through_python(item):
    return collections.deque([item]).pop()

def fold(x, start=0.0):
    for value in x:
        start = (start * 2 + value) % 7
    return start

def poke(x, at):
    TEXT.write("poke")
    for k in range(len(x)):
        x[k] = (x[k] + x[at]) % 7
    return x

def check(value):
    note("check")
    if value > 3:
        raise Stop(int(value))
    return value

def descend(x, depth):
    note(depth)
    x = (x * 2 + 1) % 7
    return descend(x, depth - 1) if depth > 0 else x

def rows(matrix):
    total = 0.0
    for row in matrix[:4]:
        for value in row:
            total = (total + value) % 7
        note("row", total)
        yield total

@contextlib.contextmanager
def watching(x):
    note("enter", x)
    try:
        yield x
    finally:
        note("exit", x)

def in_a_thread(function, *args):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()

def in_threads(function, matrix):
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        return list(pool.map(function, matrix))
"""

# Capture understands these, and must leave the objects as Python would.
CHANGES = templates("""
    box.count += 1 ; box.w = {vector} % 7 ; box.w = {vector_name} ; box.w[{index}] = {float_name}
    box.w, b = b, box.w ; box.seen.append({vector_name}) ; box.seen = items ; box.last = {float}
    items.append(float({float}) % 7) ; items[0] = float({float_name}) ; items = items[-2:]
    items = [1.0, float({float_name})] ; table["k"] += 1 ; table["w"] = {vector_name}
    table["w"][{index}] = {float_name} ; table[{counter} % 2] = items ; table.pop(0, None)
    view = table["w"] ; view = {vector_name}[::-1] ; row = {matrix_name}[{index}] ; c = box.w
    COUNT += 1 ; HELD = {vector_name} ; HELD[0] = {float_name} ; t = HELD.sum() % 7
    {float_name} = fold({vector}) ; later.append(lambda: {float_name}) ; t = later[-1]()
    later.append(lambda k={counter}: k) ; print({counter}, int({float})) ; print(box)
    items = [float(v + {counter}) % 7 for v in {vector}[:3]] ; t = sum(v * j for v in items) % 7
    s = (last := {float} % 7) + 0 ; t = last ; last = {float_name} ; last = 1 | del last
    j = int(DRAWS.integers(7)) ; i = int({vector_name} is {vector_name}) ; token = None
    i = int(box.seen is items) ; box.token = token ; box.token = None
""")
# Only CPython can run these.
BREAKS = templates("""
    note({float}) ; note({vector_name}, {int_name}) ; note(items, table, box.count, COUNT)
    note({matrix_name}) ; {vector_name} = through_python({vector_name}) ; note(window[0])
    {float_name} = through_python({float}) % 7 ; window[0] = float({float_name})
    queue.append({vector_name}) ; queue[-1][{index}] = {float_name} ; view = queue[0]
    queue.append({vector} % 7) ; chain["k"] += 2 ; chain["w"] = {vector_name} ; b = chain["w"]
    heapq.heappush(items, float({float_name})) ; SHUFFLER.shuffle(items) ; SHUFFLER.shuffle(c)
    j = SHUFFLER.randrange(7) ; TEXT.write(repr(box)) ; bump({int}) ; i = bump(1) + j - bump(2) + 7
    t = box.total ; c = box.step({vector}) ; box = Box({vector} % 7) ; poke({vector_name}, {index})
    b = descend({vector}, {counter} % 3) ; t = check({float}) % 7 ; t = next(source, t)
    source = rows({matrix_name}) ; source.close() ; j = next(steps, 0) % 7
    items = sorted(items, key=lambda v: fold(c, v)) ; items = list(map(float, map(fold, r[:3])))
    t = functools.reduce(lambda x, y: fold(a, x + y), items, 0.0) ; in_a_thread(bump, 1)
    c = np.apply_along_axis(fold, 1, {matrix}) ; in_a_thread(poke, {vector_name}, {index})
    c[:] = in_threads(fold, {matrix}) ; token = Noted({counter}) ; later.append(box.__repr__)
    note(weakref.ref({vector_name})() is {vector_name})
    note(a is b, c is box.w, view is row, getattr(view, 'base', None) is c)
""")
FAULTS = templates("""
    t = a[{counter} + 2] ; j = 6 // ({counter} - 2) % 7 ; check({float})
    t = table[{counter} % 2][0] ; del last
    assert {vector_name}[{index}] != 3 ; if {condition}: raise Stop({counter}) ; t = last
""")
ITERABLES = templates("""
    source ; rows({matrix_name}) ; steps ; items[:3] ; through_python({vector})[:4]
    map(fold, {matrix_name}[:3]) ; (v + j for v in {vector_name}[:3]) ; list(queue)[0][:4]
    range(bump(1)) ; range(j, bump(2)) ; reversed(through_python(items)[:3])
""")
MANAGERS = templates("""
    contextlib.suppress(IndexError, Stop, NameError) ; watching({vector_name}) as view
    watching({vector_name}) ; threading.Lock() ; np.errstate(all="ignore")
""")
HANDLERS = templates("Exception ; Exception as error ; (IndexError, Stop) ; LookupError ; Stop")


class OpenCase(Case):
    def compare(self, backend):
        """Returns the compiled function."""
        plain, function = self.function(), self.function()
        fast = nf.jit(function, backend=backend)
        wanted = _states(plain, plain.__globals__, self.calls)
        for got, want in zip(_states(fast, function.__globals__, self.calls), wanted, strict=True):
            for ours, theirs in zip(got, want, strict=False):
                assert ours == theirs, f"{ours}, but in Python {theirs}"
            assert len(got) == len(want)
        return fast


def _states(function, namespace, calls):
    """The state after each call. What earlier calls made is kept, since later ones may touch it."""
    kept = []
    for arguments in map(duplicate, calls):
        printed = io.StringIO()
        with contextlib.redirect_stdout(printed), warnings.catch_warnings(action="ignore"):
            try:
                outcome = function(*arguments)
            except Exception as error:
                outcome = error
            log = namespace["LOG"][:]
        # When a frame ends, Python promises no order in which its variables are let go.
        while log and isinstance(log[-1], str):
            log.pop()
        kept.append((outcome, arguments))
        names = ("COUNT", "HELD", "SHUFFLER", "DRAWS", "TEXT")
        roots = {"log": log, "printed": printed, "calls": kept[::-1]}
        yield snapshot(roots | {name: namespace[name] for name in names})
        namespace["LOG"].clear()


class OpenGenerator(Generator):
    dtypes = (np.float64,)
    grammar = Generator.grammar | {
        "change": CHANGES,
        "break": BREAKS,
        "fault": FAULTS,
        "iterable": ITERABLES,
        "manager": MANAGERS,
        "handler": HANDLERS,
    }

    def statement(self, depth):
        weights = {"change": 6, "break": 6 / (1 + depth), "fault": 0.3 * depth, None: 9}
        if depth < 2:
            weights |= {"attempt": 1.5, "managed": 1, "iteration": 1.5, "matching": 0.3}
        (kind,) = self.choose.choices(list(weights), list(weights.values()))
        if kind in self.grammar:
            return self.expand(kind).split(" | ")
        return getattr(self, kind)(depth) if kind else super().statement(depth)

    def attempt(self, depth):
        lines = ["try:", *self.inner(depth), f"    {self.expand('fault')}", *self.inner(depth)]
        handler = f"except {self.expand('handler')}:"
        clauses = [[handler], [handler], [handler, "else:"], [handler, "finally:"], ["finally:"]]
        for clause in self.choose.choice(clauses):
            # CPython warns of a jump out of `finally`.
            body = self.inner(depth) if clause != "finally:" else [f"    {self.expand('break')}"]
            lines += [clause, *body]
            if clause == handler and self.choose.random() < 0.1:
                lines += ["    raise"]
        return lines

    def managed(self, depth):
        return [f"with {self.expand('manager')}:", *self.inner(depth)]

    def iteration(self, depth):
        header = f"for k{depth}, t in enumerate({self.expand('iterable')}):"
        self.counters.append(f"k{depth}")
        lines = [header, *self.inner(depth)]
        self.counters.pop()
        return lines + (["else:", *self.inner(depth)] if self.choose.random() < 0.2 else [])

    def matching(self, depth):
        lines = ["case 0, i:", *self.inner(depth), "case _:", *self.inner(depth)]
        return [f"match {self.expand('counter')} % 2, j:", *(f"    {line}" for line in lines)]

    def case(self):
        results = [name for name in RESULTS if self.choose.random() < 0.6]
        lines = self.block(0, self.choose.randint(4, 8))
        lines += ["    note('end')", f"    return [{', '.join(results)}]"]
        n, m = self.choose.choice([2, 3, 5]), self.choose.choice([1, 2, 4])
        lengths = [n] * 5 + self.choose.choice([[], [], [n + 1, n + 2, n + 3, n]])
        calls = [self.arguments(length, m, np.float64, 0) for length in lengths]
        return OpenCase(PREAMBLE + "\n".join(lines) + MODULE, calls)


def open_program(seed):
    return OpenGenerator(seed).case()
