"""What Python or numfuse reads on the program's behalf is as fresh, and in the same order."""

import collections
import importlib
import sys
import types

import numpy as np
import pytest

import numfuse as nf

X = np.arange(4.0)


def compiled(function):
    return nf.jit(function, strict=True, backend="reference")


FORMATS = [
    lambda cls: "{.k}".format(cls),  # noqa: UP032
    lambda cls: "{{{.k!r:>{.width}}}}".format(cls, cls),
    lambda cls: "{held[0].table[a][0]}".format(held=[cls]),  # noqa: UP032
    lambda cls: "{one.k}{two}".format_map({"one": cls, "two": 2}),
    lambda cls: str.format("{0.k}", cls()),
    lambda cls: "".join(map("{0.k}".format, [cls, cls])),
]


@pytest.mark.parametrize("text", FORMATS)
def test_a_lookup_in_a_format_is_guarded(text):
    class Model:
        k, width, table = "a", 4, {"a": ["b"]}

    def f(x):
        return x * len(made := text(Model)), made

    fast = compiled(f)
    for _ in range(3):
        got, want = fast(X), f(X)
        assert got[1] == want[1] and np.array_equal(got[0], want[0])
        Model.k, Model.width = Model.k * 2, Model.width + 3
        Model.table["a"][0] += "c"


def test_a_format_reads_modules_and_run_time_values():
    module = types.ModuleType("settings")

    def f(x):
        table = collections.defaultdict(int, a=x.sum())
        return "{0.k} {1[a].real:.1f} {1[b]} {2.shape}".format(module, table, x), len(table)  # noqa: UP032

    fast = compiled(f)
    for module.k in ("a", "b"):
        assert fast(X) == f(X)


@pytest.mark.parametrize("way", ["hook", "loader", "subclass"])
def test_what_a_module_computes_is_guarded(way):
    state = {"word": "a"}

    def hook(name):
        if name not in state:
            raise AttributeError(name)
        return state[name]

    def loader(name):
        return importlib.import_module("math") and hook(name)

    class Settings(types.ModuleType):
        def __getattr__(self, name):
            return hook(name)

    module = (Settings if way == "subclass" else types.ModuleType)("settings")
    if way != "subclass":
        module.__getattr__ = hook if way == "hook" else loader

    def f(x):
        return x.sum() * len(module.word) * getattr(module, "gain", 1.0)

    fast = compiled(f)
    for change in ({}, {"word": "bb"}, {"gain": 3.0}, {"gain": 4.0}):
        state.update(change)
        assert fast(X) == f(X)


@pytest.mark.parametrize("form", ["{0.k}{}", "{1.k}", "{a.k}", "{0.}", "{0.k", "{0.absent}"])
def test_a_faulty_format_fails_as_in_python(form):
    class Model:
        k = 1

    def f(x):
        try:
            return form.format(Model)
        except (ValueError, LookupError, AttributeError) as error:
            return type(error).__name__

    assert compiled(f)(X) == f(X)


@pytest.mark.parametrize("kind", [list, set])
def test_static_fields_may_change(kind):
    class Base:
        static_fields = kind()

    class Model(Base):
        def __init__(self):
            self.a, self.b = np.ones(2), np.ones(2)

    def f(model):
        return nf.tree.leaves(nf.grad(lambda m: (m.a * m.b).sum())(model))

    fast = compiled(f)
    assert len(fast(Model())) == 2
    (Base.static_fields.append if kind is list else Base.static_fields.add)("a")
    assert len(fast(Model())) == 1
    Base.static_fields.clear()
    assert len(fast(Model())) == 2
    Model.static_fields = ("b",)
    assert len(fast(Model())) == 1


def displays(x):
    seen = [s for s in {"a", "b", "c", "d", "e", "f"}]
    seen += [(s, t) for s in {8, 0, 16} for t in {32, 8, 0, 16, 24, 40}]
    seen += list({s: 0 for s in {2**3, 0, +16, 3 * 8, ~-33}})
    seen += [*(s for s in {64, 0, 8, 32, 5, 13}), *{2**3, 0, 16, 24, 32}]
    for s in {7, 15, 23, 31, 39, 1, 9}:
        seen.append(s)
        x = x * 2 + s
    return seen, x.sum()


def test_a_loop_over_a_display_of_constants_has_cpythons_order():
    assert compiled(displays)(X) == displays(X)


@pytest.mark.filterwarnings("ignore")
def test_a_driver_keeps_that_order():
    def f(x):
        seen = []
        for s in {7, 15, 23, 31, 39, 1, 9}:
            seen.append(s)
        return seen, sys._getframe().f_code.co_name

    assert nf.jit(f)(X) == f(X)
