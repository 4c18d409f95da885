"""Whatever a function is given, makes or calls, `jit` leaves all as Python would.

A scenario takes a decorator, and yields what it sees. It runs with `nf.jit` and with none.
"""

import abc
import array
import asyncio
import collections
import contextlib
import copy
import ctypes
import dataclasses
import datetime
import enum
import functools
import gc
import heapq
import inspect
import io
import logging
import operator
import pickle
import queue
import sys
import threading
import types
import typing
import warnings
import weakref

import numpy as np
import pytest
import scipy.sparse

import numfuse as nf

SCENARIOS = []
CALLS = range(2)


def scenario(function):
    SCENARIOS.append(function)
    return function


def vector():
    return np.arange(1.0, 5.0)


def seen(item):
    """A text that shows the types and the values, now."""
    with np.printoptions(precision=10, legacy=False):
        return f"{type(item).__name__} {item!r}"


def outcome(function, *args):
    try:
        return function(*args)
    except (TypeError, ValueError, AttributeError, LookupError, RuntimeError) as error:
        return type(error), str(error)


@scenario
def array_subclass_with_attributes(jit):
    class Tagged(np.ndarray):
        def __array_finalize__(self, source):
            self.unit = getattr(source, "unit", None)

    x = vector().view(Tagged)
    x.unit = "m"
    f = jit(lambda x: np.sqrt(x[1:] * 2))
    for _ in CALLS:
        yield f(x), f(x).unit


@scenario
def matrices_masks_and_records(jit):
    @jit
    def f(x):
        x[0] = x[1]
        return x * x if x.dtype.kind == "f" else x[::-1]

    yield f(np.ma.array(vector(), mask=[0, 1, 0, 0]))
    yield f(np.arange(4.0).reshape(2, 2).view(np.matrix))
    yield f(np.rec.array([(1, 2.0), (3, 4.0)], names="a,b"))
    yield f(np.array(["a", "bc"])), f(np.array([1, None], object)), f(np.array([1, 2], "M8[D]"))
    yield f(vector().astype(np.longdouble)), f(vector())


@scenario
def array_subclass_made_inside(jit):
    class Doubling(np.ndarray):
        def sum(self):
            return 2 * np.asarray(self).sum()

    yield jit(lambda x: x.view(Doubling).sum())(vector())


@scenario
def array_protocols(jit):
    class Wrapped:
        def __init__(self, data):
            self.data, self.reads = data, 0

        def __array__(self, dtype=None, copy=None):
            self.reads += 1
            return self.data

    class Intercepting:
        def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
            return ufunc.__name__

        def __array_function__(self, function, types, args, kwargs):
            return function.__name__

    class Interfaced:
        def __init__(self, data):
            self.data, self.__array_interface__ = data, data.__array_interface__

    def write(holder, x):
        np.asarray(holder)[0] += x[1]
        return np.sum(x * holder)

    wrapped, interfaced = Wrapped(vector()), Interfaced(vector())
    yield jit(write)(wrapped, vector()), wrapped.data, wrapped.reads
    yield jit(write)(interfaced, vector()), interfaced.data
    yield jit(lambda x, other: (x + other, np.concatenate([x, other])))(vector(), Intercepting())


@scenario
def sequence_of_the_users_given_to_numpy(jit):
    class Squares:
        def __init__(self, scale):
            self.scale = scale

        def __len__(self):
            return 3

        def __getitem__(self, at):
            if at >= 3:
                raise IndexError(at)
            return self.scale * at**2

    f = jit(lambda items, x: (np.array(items) * x[0], sum(items), 2.0 in items, [*reversed(items)]))
    yield f(Squares(2.0), vector()), f(Squares(3.0), vector())


@scenario
def dict_subclasses(jit):
    class Attributes(dict):
        __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__

    class Own(dict):
        def __init__(self, **items):
            super().__init__(items)
            self.__dict__ = self

    class Record:
        def __init__(self, **items):
            self.__dict__ = items

    class Lowering(dict):
        def __setitem__(self, key, value):
            super().__setitem__(key.lower(), value * 2)

        def __missing__(self, key):
            return -1.0

    def step(state, x):
        state.total = state["total"] + x.sum()
        state["last"] = state.total
        return state.last

    def store(table, x):
        table["A"] = x[1]
        table.update(B=x[2])
        return table["a"], table["c"], table.get("c"), {**table}, table.copy()

    for state, f in ((Attributes(total=0.0), jit(step)), (Own(total=0.0), jit(step))):
        for _ in range(3):
            yield f(state, vector()), state
    yield jit(store)(table := Lowering(), vector()), table
    made = jit(lambda x: Own(total=Record(x=x).x.sum()))(vector())
    yield made, made.total, vars(made) is made


@scenario
def list_and_tuple_subclasses(jit):
    class Bounded(list):
        def append(self, item):
            super().append(item)
            del self[:-2]

        def __iter__(self):
            return reversed(self[:])

    class Point(collections.namedtuple("Point", "x y")):
        def __new__(cls, x, y=0.0):
            return super().__new__(cls, abs(x), y * 2)

        def __add__(self, other):
            return Point(self.x + other.x, self.y + other.y)

    @jit
    def f(log, x):
        for value in x:
            log.append(value)
        first, second = log
        return first, list(log), np.array(log), Point(-second, first) + Point(1.0)._replace(y=x[0])

    log = Bounded()
    for _ in range(3):
        yield f(log, vector()), log[:]


@scenario
def subclasses_of_numbers_and_text(jit):
    class Degrees(float):
        def __mul__(self, other):
            return Degrees(float(self) * other % 360)

    class Name(str):
        def __eq__(self, other):
            return self.lower() == other.lower()

        def __hash__(self):
            return hash(self.lower())

    class Level(enum.IntFlag):
        LOW, HIGH = 1, 2

    f = jit(lambda angle, name, x: (angle * x[3], name == "sum", name + "!", x * (Level(1) | 2)))
    yield f(Degrees(100), Name("SUM"), vector()), f(Degrees(200), Name("Sum"), vector())


@scenario
def library_containers(jit):
    @jit
    def f(table, x):
        table["total"] += x.sum()
        return len(table)

    inner = {"total": 1.0}
    for table in (collections.ChainMap({}, inner), collections.UserDict(inner)):
        yield f(table, vector()), f(table, vector()), table, inner

    @jit
    def g(owner, view, x):
        owner["total"] = x.sum()
        return view["total"]

    yield g(inner, types.MappingProxyType(inner), vector())

    @jit
    def h(owner, values, x):
        owner["total"] = x.max()
        return list(values)

    yield h(inner, inner.values(), vector())


@scenario
def slots_and_private_names(jit):
    class Particle:
        __slots__ = ("__mass", "at", "unset")

        def __init__(self):
            self.at, self.__mass = vector(), 2.0

        @jit
        def push(self, force):
            self.at += force / self.__mass
            self.__mass += 1
            return hasattr(self, "unset"), self.__mass

    particle = Particle()
    for _ in range(5):
        yield particle.push(1.0), particle.at
    yield outcome(jit(lambda p: p.unset), particle)[0]
    yield outcome(jit(lambda p: setattr(p, "other", 1)), particle)[0]


@scenario
def computed_attributes(jit):
    class Checked:
        def __set_name__(self, owner, name):
            self.name = name

        def __get__(self, instance, owner):
            return instance.__dict__[self.name] + 1

        def __set__(self, instance, value):
            instance.__dict__[self.name] = value * 2

    class Model:
        rate = Checked()

        def __init__(self):
            self.reads, self.rate = 0, 1.0

        @property
        def counted(self):
            self.reads += 1
            return self.reads

        @functools.cached_property
        def table(self):
            return vector() * self.counted

        def __getattr__(self, name):
            if name.startswith("x"):
                return float(len(name))
            raise AttributeError(name)

    @jit
    def f(model, x):
        model.rate += x[0]
        return model.counted + model.counted + model.table * model.xyz, model.rate

    model = Model()
    for _ in range(3):
        yield f(model, vector()), vars(model)


@scenario
def intercepted_attributes(jit):
    class Spy:
        def __getattribute__(self, name):
            if not name.startswith("__"):
                log.append(name)
            return object.__getattribute__(self, name)

        def __setattr__(self, name, value):
            log.append(f"{name}=")
            self.__dict__[name] = value

    @jit
    def f(spy, x):
        spy.total = x.sum()
        return spy.total * spy.total

    log, spy = [], Spy()
    for _ in range(3):
        yield f(spy, vector()), log


@scenario
def objects_that_object_to_being_examined(jit):
    class Touchy:
        __hash__ = None
        scale = 2.0

        def _no(self, *args):
            log.append("examined")
            raise RuntimeError("examined")

        __eq__ = __bool__ = __len__ = __iter__ = __repr__ = __getattr__ = _no

    class Callable(Touchy):
        def __call__(self, x):
            return x + 1

    class Lazy:
        scale = 3.0

        @property
        def __class__(self):
            return dict

    log, f = [], jit(lambda item, x: x * item.scale)
    yield f(Touchy(), vector()), f(Lazy(), vector()), log
    yield jit(lambda g, x: g(x) * g.scale)(Callable(), vector()), log


@scenario
def metaclasses_and_registries(jit):
    class Counting(abc.ABCMeta):
        made = 0

        def __call__(cls, *args):
            Counting.made += 1
            return super().__call__(*args)

        def __getitem__(cls, key):
            return key * Counting.made

    class Layer(metaclass=Counting):
        def __init__(self, w):
            self.w = w

    f, g = jit(lambda x: Layer(x * 2).w), jit(lambda x: x * Layer[2])
    for _ in range(3):
        yield f(vector()), g(vector()), Counting.made


@scenario
def class_of_an_object_is_changed(jit):
    class Cold:
        gain = 1.0

    class Hot:
        gain = 2.0

    @jit
    def f(item, x):
        item.__class__ = Hot
        return x * item.gain

    @jit
    def local(x):
        class State:
            pass

        State.doubled = x * 2
        return State

    yield f(item := Cold(), vector()), type(item).__name__
    yield local(vector()).doubled, local(vector()).__qualname__


@scenario
def finalisers(jit):
    class Resource:
        def __init__(self, name):
            self.name = name

        def __del__(self):
            log.append(self.name)

    @jit
    def f(holder, x):
        local = Resource("local")
        x = x * 2
        del local
        log.append("between")
        holder.clear()
        log.append("after")
        return x

    @jit
    def g(holder, x):
        holder["old"] = x * 2

    log = []
    for _ in CALLS:
        yield f([Resource("held")], vector()), log
        yield g({"old": Resource("replaced")}, vector()), log


@scenario
def arguments_are_not_kept(jit):
    class Model:
        def __init__(self):
            self.w, self.lock = vector(), threading.Lock()

    def locked(model, x):
        with model.lock:
            return x @ model.w

    for f in (jit(lambda model, x: x @ model.w), jit(locked)):
        model, x = Model(), vector()
        references = [weakref.ref(item) for item in (model, model.w, x)]
        yield [f(model, x) for _ in range(5)]
        del model, x
        gc.collect()
        yield [reference() is None for reference in references]


@scenario
def weak_references(jit):
    class Node:
        def __init__(self):
            self.value = 1.0

    @jit
    def through(node, reference, x):
        node.value += x.sum()
        return reference().value

    @jit
    def by_proxy(node, proxy, x):
        proxy.value += x.sum()
        return node.value

    @jit
    def makes(node, table, x):
        table[node] = x.sum()
        return weakref.ref(node)

    node, table = Node(), weakref.WeakKeyDictionary()
    for _ in CALLS:
        yield through(node, weakref.ref(node), vector())
        yield by_proxy(node, weakref.proxy(node), vector())
        yield makes(node, table, vector())() is node, table[node]


@scenario
def locks_queues_and_thread_locals(jit):
    @jit
    def f(lock, jobs, local, x):
        with lock:
            local.total += x.sum()
            jobs.put(x)
            x *= 2
            return lock.locked()

    class Local(threading.local):
        total = 0.0

    lock, jobs, local, x = threading.Lock(), queue.Queue(), Local(), vector()
    for _ in CALLS:
        yield f(lock, jobs, local, x), lock.locked(), jobs.get() is x, local.total


@scenario
def buffers(jit):
    @jit
    def f(buffer, view, x):
        view[0] = x[1]
        buffer[1] = buffer[0] + 1
        return view.sum()

    for buffer in (array.array("d", [0, 0]), (ctypes.c_double * 2)(), memoryview(np.zeros(2))):
        yield f(buffer, np.frombuffer(buffer), vector()), list(buffer)

    @jit
    def g(raw, x):
        np.frombuffer(raw, np.uint8)[:] = x
        return bytes(raw)

    yield g(bytearray(4), vector())


@scenario
def frames_and_series(jit):
    pandas = pytest.importorskip("pandas")

    @jit
    def f(frame, x):
        frame["b"] = np.sqrt(frame.a) * x
        frame.loc[frame.a > 2, "a"] = 0
        return np.mean(frame["b"]), x + frame.a, frame.to_numpy().sum(axis=0)

    frame = pandas.DataFrame({"a": vector()})
    for _ in CALLS:
        yield f(frame, vector()), frame
    yield jit(lambda x: pandas.Series(x * 2).rolling(2).mean())(vector())


@scenario
def sparse_matrices(jit):
    @jit
    def f(matrix, x):
        for _ in range(3):
            matrix.data *= 2
            x = matrix @ x + x @ matrix
        return x

    matrix = scipy.sparse.csr_array(np.eye(4))
    for _ in CALLS:
        yield f(matrix, vector()), matrix.data


@scenario
def order_of_sets(jit):
    def thinned():
        made = set(range(100))
        made.difference_update(set(range(100)) - {3, 9, 17, 64, 99})
        return made

    f = jit(lambda items, x: [x[0] * item for item in items])
    yield f(thinned(), vector()), f({8, 0, 16}, vector()), f({16, 8, 0}, vector())
    yield f(frozenset([8, 0, 16]), vector()), f(frozenset([16, 8, 0]), vector())

    @jit
    def g(items, x):
        items.add(5)
        return items.pop() * x

    items = thinned()
    for _ in range(3):
        yield g(items, vector()), list(items)

    yield list(jit(lambda x: {int(v) * 8 for v in x})(vector()))


@scenario
def objects_as_keys(jit):
    class Node:
        def __init__(self, value):
            self.value = value

    @jit
    def f(nodes, visited, ranks):
        for node in nodes:
            if node not in visited:
                visited.add(node)
                ranks[node] = node.value * 2
        return len(visited)

    nodes, visited, ranks = [Node(1.0), Node(2.0)], set(), {}
    yield f(nodes[:1], visited, ranks), f(nodes, visited, ranks), [ranks[n] for n in nodes]
    yield jit(hash)(nodes[0]) == hash(nodes[0]), jit(lambda n: hash(n))(nodes[0]) == hash(nodes[0])
    yield jit(lambda n: repr(n))(nodes[0]) == repr(nodes[0])
    yield jit(lambda n: f"{n}")(nodes[0]) == f"{nodes[0]}"


@scenario
def identities(jit):
    x, missing, pair, big = vector(), object(), (1.0, "a"), 10**10
    yield jit(lambda x: id(x))(x) == id(x)
    f = jit(lambda a, b: a is b)
    for item in (x, missing, pair, big, 1.5, np.float64(2), [1]):
        twin = pickle.loads(pickle.dumps(item))
        yield outcome(f, item, item), outcome(f, item, twin), outcome(f, twin, twin)
    same = jit(lambda item, x: (item, x * 2))
    for item in (missing, pair, [x], datetime.date(2020, 1, 1), f):
        yield same(item, x)[0] is item
    yield jit(lambda x: (x[:].base is x, np.asarray(x) is x, x.T is x))(x)


@scenario
def iterators_that_are_passed_in(jit):
    @jit
    def f(items, x):
        for item in items:
            x = x + item
            if item > 1:
                break
        return x

    for items in (iter([1, 2, 3, 4]), (n for n in range(5)), map(float, "1234")):
        yield f(items, vector()), f(items, vector()), list(items)


@scenario
def iterators_and_closures_that_are_returned(jit):
    x = vector()
    makers = (
        lambda x: (v * 2 for v in x),
        lambda x: map(abs, x),
        lambda x: zip(x, x, strict=True),
        lambda x: iter([x]),
        lambda x: {"x": x}.values(),
    )
    for make in makers:
        items = jit(make)(x)
        x += 1
        yield type(items).__name__, list(items)

    @jit
    def counter(x):
        total = x.sum()

        def add(amount):
            nonlocal total
            total += amount
            return total

        return add, lambda: total

    add, read = counter(x)
    yield add(1), add(2), read(), add.__qualname__


@scenario
def generator_functions(jit):
    @jit
    def running(x):
        try:
            while True:
                x *= yield x.sum()
        finally:
            log.append("closed")

    log, x = [], vector()
    steps = running(x)
    yield inspect.isgenerator(steps), next(steps), steps.send(2.0), x, log
    steps.close()
    yield log

    @contextlib.contextmanager
    @jit
    def doubled(x):
        x *= 2
        yield x.sum()
        x /= 2

    with doubled(x) as total:
        yield total, x
    yield x


@scenario
def coroutines(jit):
    @jit
    async def ticks(x):
        for value in x:
            yield value * 2

    @jit
    async def f(x):
        await asyncio.sleep(0)
        x += 1
        return [value async for value in ticks(x)]

    yield asyncio.run(f(vector())), jit(lambda x: asyncio.run(f(x * 2)))(vector())


@scenario
def functions_without_source(jit):
    space = {"np": np, "calls": 0, "log": []}
    exec(
        "def branch(x):\n return x * 2 if x[0] > 1 else -x\n"
        "def count(x):\n global calls\n calls += 1\n log.append(x.sum())\n return x * calls\n"
        "def kinds(x, n):\n return isinstance(x, np.ndarray), type(n) is int, f'{n}', x is n\n"
        "def guarded(x, n):\n try: return x[n]\n except IndexError: return -1\n"
        "def imports(x):\n import random, time\n return random.Random(1).random() * x\n"
        "def draws(x):\n from numpy.random import rand\n return rand() * x\n"
        "def same(x, n):\n return n is None, n in (1, 2), [1, 2, 3][n], str(x), '%d' % n\n",
        space,
    )
    np.random.seed(0)
    for name in ("branch", "count", "imports", "draws"):
        f = jit(space[name])
        yield f(vector()), f(vector() + 1), space["calls"], space["log"]
    for name in ("kinds", "guarded", "same"):
        f = jit(space[name])
        yield f(vector(), 1), outcome(f, vector(), 7)


@scenario
def callables_that_are_not_functions(jit):
    @dataclasses.dataclass
    class Scale:
        by: float

        def __call__(self, x):
            return x * self.by

    @functools.singledispatch
    def describe(item):
        return 0

    describe.register(np.ndarray, lambda item: item.sum())

    @functools.lru_cache
    def cached(n):
        return np.ones(n)

    def bump(n):
        cached(n)[0] += 1
        return cached(n).sum()

    callables = (np.sum, sorted, operator.itemgetter(1), Scale(2.0), Scale, describe, repr)
    for function in (*callables, functools.partial(np.clip, a_min=2, a_max=3), vector().dot):
        yield jit(function)(vector()), jit(lambda f, x: f(x))(function, vector())
    f = jit(bump)
    yield f(2), f(2), f(2), cached.cache_info()


@scenario
def copies_and_pickles(jit):
    class Model:
        copies = 0

        def __init__(self):
            self.w = vector()

        def __deepcopy__(self, memo):
            Model.copies += 1
            return Model()

    @jit
    def f(model, x):
        model.w += x
        return copy.deepcopy(model).w, pickle.loads(pickle.dumps(x * 2))

    for _ in range(3):
        yield f(Model(), vector()), Model.copies


@scenario
def dataclass_methods(jit):
    @dataclasses.dataclass(order=True, frozen=True, slots=True)
    class Event:
        time: float
        name: str = dataclasses.field(default="", compare=False)

    class Pair(typing.NamedTuple):
        left: float
        right: float

    @jit
    def f(event, x):
        other = Event(x[1], "b")
        return min(event, other).name, dataclasses.asdict(other), Pair(*x[:2])._asdict()

    yield f(Event(1.0, "a"), vector()), f(Event(3.0, "a"), vector())
    yield outcome(jit(lambda event: setattr(event, "time", 2.0)), Event(1.0))


@scenario
def output_that_is_redirected(jit):
    class Tee:
        def write(self, text):
            state["written"] += len(text)

    @jit
    def f(x):
        state["written"] += 100
        print("total", x.sum())
        return state["written"]

    @jit
    def g(x):
        with contextlib.redirect_stdout(io.StringIO()) as text:
            print(x * 2)
        return text.getvalue()

    state = {"written": 0}
    with contextlib.redirect_stdout(Tee()):
        results = [f(vector()) for _ in CALLS]
    yield results, state, g(vector())


@scenario
def text_that_the_user_makes(jit):
    class Shown:
        def __repr__(self):
            return f"<{state['step']}>"

    class Row(list):
        __repr__ = Shown.__repr__

    @jit
    def f(item, x):
        state["step"] += x[0]
        return f"{item}"

    state = {"step": 0.0}
    for item in (Row([1]), types.SimpleNamespace(a=Shown()), collections.deque([Shown()])):
        yield f(item, vector()), f(item, vector())


@scenario
def special_methods_that_python_calls(jit):
    class Task:
        sign = 1

        def __init__(self, rank):
            self.rank = rank

        def __lt__(self, other):
            return self.rank * Task.sign < other.rank * Task.sign

        def __hash__(self):
            return int(operator.index(self.rank) + np.random.random())

    first = jit(lambda x: x * heapq.nsmallest(2, [Task(2), Task(1), Task(3)])[0].rank)
    count = jit(lambda x: x * len({Task(1), Task(2)}))
    np.random.seed(0)
    for Task.sign in (1, -1):
        yield first(vector()), count(vector()), np.random.random()


@scenario
def extension_types(jit):
    contourpy = pytest.importorskip("contourpy")  # Its classes are pybind11's.
    generator = contourpy.contour_generator(z=np.eye(3))
    yield jit(lambda made, x: (made.lines(0.5), x * made.chunk_count[0]))(generator, vector())


@scenario
def frames_of_callers(jit):
    def name_of_caller():
        return sys._getframe(1).f_code.co_name, sorted(sys._getframe(1).f_locals)[-1]

    @jit
    def f(x):
        y = x * 2
        return name_of_caller(), eval("y + 1"), y

    yield f(vector())


@scenario
def exceptions_that_hold_arrays(jit):
    @jit
    def f(x):
        try:
            try:
                if x[0] > 0:
                    raise ValueError(x)
            finally:
                x += 1
        except ValueError as error:
            return error.args[0].sum()

    @jit
    def g(x):
        last, total = None, 0.0
        for _ in range(20):
            x += 1
            if last is not None:
                total += last.args[0].sum()
            try:
                if x[0] > 0:
                    raise ValueError(x)
            except ValueError as error:
                last = error
        return total

    yield f(vector()), g(vector())


@scenario
def linked_objects(jit):
    class Cell:
        def __init__(self, key, below):
            self.key, self.below = key, below

    @jit
    def f(heights):
        top, popped = None, 0
        for height in heights:
            while top is not None and top.key < height:
                top, popped = top.below, popped + 1
            top = Cell(height, top)
        return popped

    yield f(np.sin(np.arange(100.0)))


@scenario
def stop_iteration_in_a_generator(jit):
    def items(x):
        try:
            for value in x:
                if value > 2:
                    raise StopIteration
                yield value
        finally:
            x[0] = 0

    yield outcome(jit(lambda x: sum(items(x))), vector())


@pytest.mark.filterwarnings("ignore:the matrix subclass")
@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.__name__)
def test_it_is_as_in_python(scenario):
    made = []

    def jit(function):
        made.append(function)
        return nf.jit(function)

    want = list(map(seen, scenario(lambda function: function)))
    with warnings.catch_warnings(record=True, action="always", category=nf.HostCallWarning) as log:
        got = list(map(seen, scenario(jit)))
    for step, (one, other) in enumerate(zip(got, want, strict=True)):
        assert one == other, step
    assert sum(item.category is nf.HostCallWarning for item in log) <= len(made)


@pytest.mark.filterwarnings("error::numfuse.HostCallWarning")
@pytest.mark.parametrize(
    "show",
    [
        lambda x, _: print(f"{x.mean():.2f}", x, [x[0]], {"a": x[1]}, end="\r", flush=True),
        lambda x, _: print("%d" % x[0], "{}".format(x.round(2)), file=sys.stderr),  # noqa: UP031, UP032
        lambda x, _: print("#" * int(x[1]), str(x[0]).rjust(8), ", ".join(f"{v}" for v in x)),
        lambda x, _: print(np.array2string(x, precision=2), x.tolist(), round(x[0], 2)),
        lambda x, _: print(types.SimpleNamespace(a=x), {1, 2}, collections.deque([x[0]])),
        lambda x, _: (sys.stdout.write(f"{x[0]}\n"), sys.stdout.flush()),
        lambda x, _: logging.getLogger(__name__).info(f"{x!r}", extra={"x": x}),
        lambda x, _: logging.LoggerAdapter(logging.getLogger(__name__)).debug("%s", x),
        lambda x, tqdm: [x * n for n in tqdm.trange(3, disable=True)],
        lambda x, tqdm: tqdm.tqdm(total=3, disable=True).set_postfix(loss=f"{x[0]:.1f}"),
        lambda x, tqdm: tqdm.tqdm.write(f"{x[0]}"),
    ],
)
def test_output_gives_no_warning(show, capsys):
    tqdm = pytest.importorskip("tqdm")

    def f(x):
        show(x, tqdm)
        return x * 2

    want = seen(f(vector())), capsys.readouterr()
    assert (seen(nf.jit(f)(vector())), capsys.readouterr()) == want
