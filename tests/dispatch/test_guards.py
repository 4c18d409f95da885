"""Guards cover all that capture read, and nothing else, both in Python and in native code."""

import abc
import builtins
import copy
import dataclasses
import enum
import functools
import io
import itertools
import math
import operator
import sys
import threading
import types
import typing
import warnings
import weakref
from unittest import mock

import numpy as np
import pytest
from harness import assert_same

import numfuse as nf

X = np.arange(1.0, 4.0)
STATE = {"scale": 2.0, "log": []}


def outcome(function, *args):
    try:
        return function(*args)
    except (AttributeError, LookupError, NameError, TypeError) as error:
        return type(error).__name__


def is_native(fast, *args):
    names = []
    sys.setprofile(lambda frame, event, _: names.append(frame.f_code.co_name))
    try:
        fast(*args)
    finally:
        sys.setprofile(None)
    return "_flatten" not in names


def settled(function, *args):
    """Compiled, and called until its guard program is native."""
    fast = nf.jit(function, strict=True)
    for _ in range(4):
        assert_same(fast(*args), function(*args))
    assert is_native(fast, *args)
    return fast


def sees(function, args, *changes):
    """Each change alters the result. Native guards that reject a call leave it to Python's."""
    fast = settled(function, *args)
    for change in changes:
        before = repr(outcome(function, *args))
        change()
        want = outcome(function, *args)
        assert repr(want) != before
        for _ in range(5):
            assert_same(outcome(fast, *args), want)


def ignores(function, args, *changes):
    fast = settled(function, *args)
    interpreted = nf.jit(function, strict=True, backend="reference")
    interpreted(*args)
    for change in changes:
        change()
        assert is_native(fast, *args)
        assert_same(fast(*args), function(*args))
        assert_same(interpreted(*args), function(*args))
    assert fast.cache_info().compiles == interpreted.cache_info().compiles == 1


def setting(owner, name, value):
    return lambda: setattr(owner, name, value)


def storing(owner, key, value):
    return lambda: operator.setitem(owner, key, value)


def plain_class(*bases, **attributes):
    return type("Plain", bases, {"__module__": __name__, **attributes})


def holder(cls=None, **attributes):
    made = (cls or plain_class())()
    for name, value in attributes.items():
        setattr(made, name, value)
    return made


# What was not read.


@pytest.mark.parametrize(
    "cls", [types.SimpleNamespace, plain_class(), plain_class(__slots__=("w", "log", "new"))]
)
def test_unread_attributes_are_ignored(cls):
    model = holder(cls, w=X, log=[])
    ignores(
        lambda model: model.w * 2,
        [model],
        lambda: model.log.append({"step": "one"}),
        setting(model, "log", model),
        setting(model, "new", threading.Lock()),
        lambda: delattr(model, "log"),
    )


def test_unread_entries_and_items_are_ignored():
    table, items = {"a": X, "b": None}, [X + 1, "middle", 2.0]
    ignores(
        lambda table, items: table["a"] * items[0] + items[-1] + table.get("c", 1),
        [table, items],
        storing(table, "b", np.ones(7)),
        storing(table, (1, 2), table),
        lambda: items.insert(1, items),
        storing(items, -1, 3.0),
    )


def test_unread_parts_of_globals_closures_and_defaults_are_ignored(monkeypatch):
    closed, default = holder(w=X, log=[]), holder(shift=1.0)

    def function(x, extra=default, *, named=default):
        return x * STATE["scale"] + closed.w + extra.shift + named.shift

    ignores(
        function,
        [X + 1],
        lambda: monkeypatch.setitem(STATE, "log", ["one"]),
        lambda: monkeypatch.setitem(globals(), "UNUSED", 1),
        lambda: closed.log.append("one"),
        setting(default, "other", "two"),
    )


def test_a_global_that_only_an_untaken_branch_reads_is_ignored(monkeypatch):
    def function(x, verbose):
        if verbose:
            print(STATE)
        return x * 2

    ignores(function, [X, False], lambda: monkeypatch.setitem(globals(), "STATE", "other"))


def test_methods_loops_and_tests_read_no_more_than_they_use():
    class Layer:
        def __init__(self):
            self.w, self.log = X + 1, []

        def __call__(self, x):
            return x * self.w

    class Model:
        def __init__(self):
            self.layers, self.log, self.cache = [Layer(), Layer()], [], {}

        def apply(self, x):
            for layer in self.layers:
                x = layer(x)
            return x if self.cache is not None and isinstance(self.log, list) else -x

    model = Model()
    ignores(
        model.apply,
        [X],
        lambda: model.layers[0].log.append("one"),
        lambda: model.log.append(1),
        storing(model.cache, "key", X),
    )


@pytest.mark.parametrize("before", [{}, {"mean": None}, {"mean": "text"}])
def test_what_is_only_set_is_not_read(before):
    def fit(model, table, x):
        model.mean = table["mean"] = x.mean()

    fast, model, table = nf.jit(fit, strict=True), holder(**before), dict(before)
    for step in range(6):
        fast(model, table, X + step)
        assert vars(model) == table == {"mean": 2 + step}
    assert fast.cache_info().compiles == 1


# What was read.


@pytest.mark.parametrize(
    "cls", [types.SimpleNamespace, plain_class(), plain_class(__slots__=("w", "k"))]
)
def test_attributes_are_guarded(cls):
    model = holder(cls, w=X)
    sees(
        lambda model: model.w * getattr(model, "k", 2),
        [model],
        setting(model, "k", 3),
        setting(model, "w", np.ones(2, "f4")),
        lambda: delattr(model, "k"),
        lambda: delattr(model, "w"),
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda table: table.get("b", 5) + table["a"],
        lambda table: "b" in table,
        lambda table: len(table),
        lambda table: list(table),
        lambda table: sum(table.values()),
        lambda table: {**table},
        lambda table: dict(**table),
        lambda table: table | {},
        lambda table: table == {"a": 1},
        lambda table: table.copy(),
        lambda table: sorted(table),
    ],
)
def test_a_new_key_is_seen_by_whatever_depends_on_it(function):
    table = {"a": 1}
    sees(function, [table], storing(table, "b", 2))


@pytest.mark.parametrize(
    "function",
    [
        lambda items: items[-1],
        lambda items: len(items),
        lambda items: items[1:],
        lambda items: [*items],
        lambda items: items + items,
        lambda items: 7.0 in items,
        lambda items: np.array(items),
        lambda items: max(items),
        lambda items: list(reversed(items)),
        lambda items: items.count(7.0),
    ],
)
def test_a_new_item_is_seen_by_whatever_depends_on_it(function):
    items = [1.0, 2.0]
    sees(function, [items], lambda: items.append(7.0))


def test_truth_and_patterns_are_guarded():
    def function(items, table, point):
        first = 1 if items else 2
        second = not table
        match items, table, point:
            case [_], {"k": k}, types.SimpleNamespace(x=x):
                return first, second, k + x
        return first, second

    items, table, point = [], {}, types.SimpleNamespace()
    changes = [lambda: items.append(1), storing(table, "k", 1), setting(point, "x", 2)]
    sees(function, [items, table, point], *changes, lambda: items.append(2))


def test_sharing_between_inputs_is_guarded():
    def function(pair):
        pair.a.n = 1
        pair.b.n = 2
        return pair.a.n

    pair = holder(a=types.SimpleNamespace(), b=types.SimpleNamespace())
    sees(function, [pair], setting(pair, "b", pair.a), setting(pair, "a", types.SimpleNamespace()))


@pytest.mark.filterwarnings("ignore::numfuse.RecompileWarning")
def test_changes_to_a_class_are_seen():
    base = plain_class(k=1, scale=lambda self, x: x * self.k)
    child, other = plain_class(base), plain_class(k=9, scale=lambda self, x: x - self.k)
    model = child()
    sees(
        lambda model, x: model.scale(x),
        [model, X],
        setting(base, "k", 2),
        setting(child, "k", 3),
        setting(model, "k", 4),
        setting(child, "k", property(lambda self: 5)),
        setting(base, "scale", lambda self, x: x + self.k),
        setting(child, "__bases__", (other,)),
        setting(child, "scale", lambda self, x: x / self.k),
        setting(model, "__class__", other),
        setting(model, "scale", np.negative),
    )


def test_new_bases_are_seen():
    first, second = plain_class(), plain_class()
    child = plain_class(first)
    for function in (lambda item: isinstance(item, first), lambda item: issubclass(child, first)):
        child.__bases__ = (first,)
        sees(function, [child()], setting(child, "__bases__", (second,)))


def five_for_k(self, name):
    return 5 if name == "k" else object.__getattribute__(self, name)


def test_a_class_that_is_registered_later_is_seen():
    interface, cls = abc.ABCMeta("Interface", (), {}), plain_class()
    sees(lambda item: isinstance(item, interface), [cls()], lambda: interface.register(cls))


@pytest.mark.parametrize(
    ("name", "method", "function"),
    [
        ("__bool__", lambda self: False, lambda item: 1 if item else 2),
        ("__len__", lambda self: 0, lambda item: not item),
        ("__eq__", lambda self, other: True, lambda item: item == 1),
        ("__eq__", lambda self, other: True, lambda item: item != 1),
        ("__eq__", lambda self, other: True, lambda item: item in (1, 2)),
        ("__iadd__", lambda self, other: 5, lambda item: operator.iadd(item, 1)),
        ("__getattr__", lambda self, name: 5, lambda item: getattr(item, "absent", 1)),
        ("__getattribute__", five_for_k, lambda item: item.k),
        ("__copy__", lambda self: 5, lambda item: copy.copy(item) == 5),
        ("__call__", lambda self: 5, lambda item: callable(item)),
        ("__len__", lambda self: 0, lambda item: hasattr(item, "__len__")),
        ("__contains__", lambda self, item: True, lambda item: 1 in item),
        ("__init__", lambda self: setattr(self, "k", 5), lambda item: type(item)().k),
        ("__name__", "Other", lambda item: type(item).__name__),
    ],
)
def test_a_special_method_that_is_added_later_is_seen(name, method, function):
    base = plain_class(k=1, __add__=lambda self, other: other)
    if name == "__contains__":
        base.__iter__ = lambda self: iter(())
    child = plain_class(base)
    sees(function, [child()], setting(child, name, method))


def test_a_setter_that_is_added_later_is_called():
    def function(model):
        model.k = 1
        return model.k

    cls = plain_class()
    sees(
        function,
        [cls()],
        setting(cls, "__setattr__", lambda self, name, k: object.__setattr__(self, name, k + 1)),
        setting(cls, "k", property(lambda self: self.j, lambda self, k: setattr(self, "j", k))),
    )


@pytest.mark.parametrize(
    ("owner", "name", "function"),
    [
        (np, "tanh", lambda x: np.tanh(x)),
        (np.linalg, "norm", lambda x: np.linalg.norm(x)),
        (math, "sin", lambda x: math.sin(x[0])),
        (builtins, "divmod", lambda x: divmod(x, 2)),
    ],
)
def test_a_patched_library_function_is_called(owner, name, function, monkeypatch):
    patch = functools.partial(monkeypatch.setattr, owner, name, lambda x, *rest: x * 10)
    sees(function, [X], patch, monkeypatch.undo)


def test_a_patch_is_seen_through_an_import_in_the_function(monkeypatch):
    def function(x):
        from math import cos, tau

        return cos(x) * tau

    sees(
        function,
        [0.0],
        lambda: monkeypatch.setattr(math, "cos", lambda x: 2.0),
        lambda: monkeypatch.setattr(math, "tau", 1.0),
    )


@pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
def test_a_mock_counts_every_call():
    def function(x):
        return np.tanh(x) + 1

    fast = nf.jit(function)
    for _ in range(5):
        fast(X)
    with mock.patch("numpy.tanh", return_value=X) as tanh:
        for _ in range(5):
            assert_same(fast(X), X + 1)
    assert tanh.call_count == 5
    assert_same(fast(X), function(X))


def test_a_new_global_hides_a_builtin(monkeypatch):
    hide = functools.partial(monkeypatch.setitem, globals(), "abs", lambda x: x * 3)
    sees(lambda x: abs(x), [-X], hide, monkeypatch.undo)


def test_a_new_global_hides_range(monkeypatch):
    def function(x):
        for k in range(3):
            x = x + k
        return x

    sees(function, [X], lambda: monkeypatch.setitem(globals(), "range", lambda n: (n, n)))


@pytest.mark.parametrize("is_outermost", [True, False])
def test_the_parts_of_a_function_are_guarded(is_outermost):
    def helper(x, k=1, *, j=1):
        return x * k + j

    def other(x, k, *, j):
        return x / k - j

    sees(
        helper if is_outermost else lambda x: helper(x),
        [X],
        setting(helper, "__defaults__", (2,)),
        storing(helper.__kwdefaults__, "j", 3),
        setting(helper, "__kwdefaults__", {"j": 4}),
        setting(helper, "__code__", other.__code__),
    )


def test_a_functions_names_and_attributes_are_guarded():
    def helper():
        pass

    sees(
        lambda: (helper.__name__, helper.__doc__, getattr(helper, "k", 0)),
        [],
        setting(helper, "__name__", "other"),
        setting(helper, "__doc__", "Text."),
        setting(helper, "k", 1),
    )


def test_the_defaults_of_records_are_guarded():
    @dataclasses.dataclass
    class Settings:
        rate: float = 1.0
        shift: float = dataclasses.field(default=1.0, kw_only=True)

    class Point(typing.NamedTuple):
        x: float = 1.0

    sees(
        lambda x: x * Settings().rate + Settings().shift + Point().x,
        [X],
        setting(Settings.__init__, "__defaults__", (2.0,)),
        storing(Settings.__init__.__kwdefaults__, "shift", 3.0),
        setting(Point.__new__, "__defaults__", (4.0,)),
    )


def test_what_an_enum_member_holds_is_guarded():
    class Mode(enum.Enum):
        FAST = [1.0]  # noqa: RUF012

        def scale(self, x):
            return x * self.value[0] + self.shift

    Mode.FAST.shift = 1.0
    sees(
        lambda mode, x: mode.scale(x),
        [Mode.FAST, X],
        storing(Mode.FAST.value, 0, 2.0),
        setting(Mode.FAST, "shift", 2.0),
        setting(Mode, "scale", lambda self, x: -x),
    )
    Mode.table = [1]
    sees(
        lambda: (Mode.table[0], Mode.FAST.table[0], getattr(Mode.FAST, "added", 0)),
        [],
        storing(Mode.table, 0, 2),
        setting(Mode.FAST, "added", 1),
    )


def test_the_parts_of_a_partial_are_guarded():
    bound = functools.partial(lambda x, k=1: x * k)
    sees(lambda x: bound(x), [X], storing(bound.keywords, "k", 2))


def test_what_python_itself_looks_up_in_a_class_is_guarded():
    class Item:
        sign = 1

        def __init__(self, n):
            self.n = n

        def __lt__(self, other):
            return self.n * self.sign < other.n * other.sign

    sees(
        lambda: [item.n for item in sorted([Item(1), Item(2)])],
        [],
        setting(Item, "sign", -1),
        setting(Item, "__lt__", lambda self, other: self.n < other.n),
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda item: operator.attrgetter("table")(item)["k"],
        lambda item: object.__getattribute__(item, "table")["k"],
        lambda item: super(type(item), item).table["k"],
        lambda item: type(item).entry(),
        lambda item: isinstance(None, type(item)),
    ],
)
def test_class_attributes_are_guarded_however_they_are_reached(function):
    class Meta(type):
        def entry(cls):
            return cls.table["k"]

        def __instancecheck__(cls, item):
            return cls.table["k"] > 1

    base = Meta("Base", (), {"table": {"k": 1}})
    sees(function, [Meta("Child", (base,), {})()], storing(base.table, "k", 2))


def test_the_names_in_a_class_are_guarded():
    cls = plain_class(k=1)
    sees(lambda: [name for name in vars(cls) if name[0] != "_"], [], setting(cls, "j", 2))


def test_a_dataclass_that_is_given_another_comparison_uses_it():
    cls = dataclasses.make_dataclass("Record", ["n"])
    sees(lambda: cls(1) == cls(2), [], setting(cls, "__eq__", lambda self, other: True))


def test_modules_are_guarded_however_they_are_reached(monkeypatch):
    def function():
        import guarded_settings

        return vars(guarded_settings)["k"], getattr(math, "added", 0)

    first, second = types.ModuleType("guarded_settings"), types.ModuleType("guarded_settings")
    first.k, second.k = 1, 3
    monkeypatch.setitem(sys.modules, "guarded_settings", first)
    sees(
        function,
        [],
        setting(first, "k", 2),
        storing(sys.modules, "guarded_settings", second),
        lambda: monkeypatch.setattr(math, "added", 1, raising=False),
    )


def unpack_nothing(items):
    try:
        [] = items
    except ValueError:
        return False
    return True


@pytest.mark.parametrize(
    "function",
    [
        unpack_nothing,
        lambda items: [] in iter([items]),
        lambda items: len(list(filter(None, [items]))),
        lambda items: list(itertools.takewhile(lambda _: items, [1])),
        lambda items: list(itertools.compress([1], (one for one in [items]))),
    ],
)
def test_an_empty_list_that_only_python_looks_at_is_guarded(function):
    items = []
    sees(function, [items], lambda: items.append(1))


def test_lists_are_chained_inside_a_branch():
    def function(x, rows):
        return sum(itertools.chain.from_iterable(rows)) if x[0] > 0 else 0

    rows = [[1], []]
    sees(function, [X, rows], lambda: rows[1].append(2))


def test_a_deletion_that_does_not_happen_keeps_the_order_of_attributes():
    def function(model, x):
        if x[0] < 0:
            del model.a

    model = holder(a=1, b=2)
    nf.jit(function, strict=True)(model, X)
    assert list(vars(model).items()) == [("a", 1), ("b", 2)]


@pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
def test_python_changes_the_class_of_an_argument():
    model, other = holder(), plain_class()
    nf.jit(lambda model: setattr(model, "__class__", other))(model)
    assert type(model) is other


@pytest.mark.parametrize(
    ("imported", "edited"),
    [
        ("def f(a, b):\n return a - b", "def f(b, a):\n return a - b"),
        ("def f(a, b):\n return a - b", "def f(a, b):\n return a + b"),
        (
            "def f(a, b):\n if b > 5:\n  a = a * 2\n a = a + 1\n return a",
            "def f(a, b):\n if b > 5:\n  a = a * 2\n  a = a + 1\n return a",
        ),
        (
            "f, g = lambda a, b: a - b, lambda a, b: a * b",
            "g, f = lambda a, b: a * b, lambda a, b: a - b",
        ),
    ],
)
def test_source_that_was_edited_after_its_import_is_not_used(imported, edited, tmp_path):
    path, names = tmp_path / "edited.py", {"__name__": "edited"}
    exec(compile(imported, str(path), "exec"), names)
    path.write_text(edited)
    assert_same(nf.jit(names["f"], strict=True, static_argnames="b")(X, 3), names["f"](X, 3))


# Odd arguments.


def cyclic():
    items = []
    items.append((items, {"self": items}))
    return items


def deep(make):
    return functools.reduce(lambda inner, _: make(inner), range(3000), None)


def released():
    view = memoryview(b"bytes")
    view.release()
    return view


ODD = {
    "dead proxy": lambda: weakref.proxy(holder()),
    "mock array": lambda: mock.MagicMock(spec=np.ndarray),
    "cycle": cyclic,
    "deep list": lambda: deep(lambda inner: [inner]),
    "deep tuple": lambda: deep(lambda inner: (inner,)),
    "huge int": lambda: 10**5000,
    "long tuple": lambda: tuple(map(str, range(1000))),
    "odd keys": lambda: {holder(): 1, frozenset([math.nan]): 2},
    "record": lambda: np.zeros(1, "i4,f4")[0],
    "object array": lambda: np.array([holder, None]),
    "unhashable alias": lambda: list[[]],
    "generator": lambda: (k for k in range(3)),
    "file": io.StringIO,
    "lock": threading.Lock,
    "released view": released,
    "empty cell": types.CellType,
}


@pytest.mark.parametrize("name", ODD)
def test_any_argument_is_accepted(name):
    def function(x, item, box):
        return x * 2, item, box.item

    item, fast = ODD[name](), nf.jit(function)
    for _ in range(5):
        with warnings.catch_warnings(action="ignore", category=nf.HostCallWarning):
            got = fast(X, item, types.SimpleNamespace(item=item))
        assert_same(got[0], X * 2)
        is_kept = got[1] is item and got[2] is item
        assert is_kept
