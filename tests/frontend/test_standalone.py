"""The plain interface that exports get."""

import functools

import numpy as np
import pytest

import numfuse as nf
from numfuse.ir.interpreter import interpret
from numfuse.ir.standalone import Role
from numfuse.ir.verifier import verify

X = np.arange(6.0).reshape(2, 3)
CALLS = 0


def standalone(function, *args, embed=True, keywords=None, **options):
    fast = function if hasattr(function, "lower") else nf.jit(function, **options)
    found = fast.lower(*args, **keywords or {})._standalone(embed)
    verify(found.graph)
    return found, [(port.name, port.role) for port in found.parameters]


def test_every_leaf_is_a_parameter_in_the_signature_s_order():
    def f(params, x, unused, scale, axis):
        x *= scale
        return {"y": (x @ params["w"].T).T, "same": x, "n": (3, x.sum(axis))}

    keywords = {"axis": 1, "scale": 2.0}
    dynamic = {"x": {0: "batch"}}
    found, ports = standalone(f, {"w": X + 0}, X + 0, X.T, keywords=keywords, dynamic_axes=dynamic)
    names = ["batch", "params['w']", "x", "unused", "scale"]
    assert ports == list(zip(names, [Role.SIZE, *[Role.ARRAY] * 3, Role.NUMBER], strict=True))
    assert found.results == ["result['y']", "result['same']", "result['n'][0]", "result['n'][1]"]
    assert (found.fixed, found.graph.writes) == ({"axis": 1}, {4: 2})
    x = np.ones((5, 3))
    got = interpret(found.graph, [np.array(5), X, x, X.T.copy(), np.array(3.0)])
    for a, b in zip(got, [X @ x.T * 3, x * 3, 3, x.sum(1) * 3, x * 3], strict=True):
        np.testing.assert_array_equal(a, b)


def test_one_example_may_stand_for_two_arguments():
    def f(a, b, flag):
        return a["w"].sum() + (b["w"].sum() if flag is True else 0)

    both, dynamic = {"w": X}, {"a": {0: "n"}, "b": {0: "m"}}
    found, ports = standalone(f, both, both, True, dynamic_axes=dynamic)
    assert [name for name, _ in ports] == ["n", "m", "a['w']", "b['w']", "flag"]
    for flag, want in [(True, 18), (False, 3)]:
        assert interpret(found.graph, list(map(np.array, [1, 2, X[:1], X, flag]))) == [want]


class Model:
    def __init__(self):
        self.w, self.spare, self.calls = np.asfortranarray(X), X + 1, 0

    @nf.jit
    def predict(self, x):
        return self.w @ x

    @nf.jit
    def count(self, x):
        self.calls += 1
        return x


@pytest.mark.parametrize("embed", [True, False])
def test_weights_are_embedded_or_passed(embed):
    found, ports = standalone(Model().predict, X[0], embed=embed)
    assert ports == [("x", Role.ARRAY)] + [("self.w", Role.CAPTURED)] * (not embed)
    (got,) = interpret(found.graph, [X[1]] + [X] * (not embed))
    np.testing.assert_array_equal(got, X @ X[1])


def test_captured_numbers_are_always_embedded():
    model = Model()
    _, ports = standalone(
        functools.partial(lambda model, x: model.w @ x + model.calls, model), X[0], embed=False
    )
    assert [role for _, role in ports] == [Role.ARRAY, Role.CAPTURED]


def test_a_long_list_is_an_array():
    table, other = [at / 2 for at in range(2000)], list(range(2000))
    found, ports = standalone(lambda given, at: given[at] + table[at], other, 1)
    assert ports == [("given", Role.ARRAY), ("at", Role.NUMBER)]
    assert interpret(found.graph, [-np.array(other), np.array(1001)]) == [-500.5]


def early_number(x, at):
    if at > 2:
        return 0, False
    return x[at], x.any()


def early_index(x, at):
    return -1 if at > 2 else x.argmax()


def caught(x, at):
    try:
        return {"y": x[at], "unit": "m"}
    except IndexError:
        return {"y": np.float32(-1), "unit": "m"}


def other_layouts(x, at):
    square = np.outer(x, x + 1)
    if at == 0:
        return square.T, 1
    if at == 1:
        return [square[:at, ::-1], x[0]]
    return np.zeros((3, 3)), 0.5


@pytest.mark.parametrize("function", [early_number, early_index, caught, other_layouts])
def test_returns_of_unlike_python_types_share_a_result(function):
    found, _ = standalone(function, X[1], 0)
    for at in (0, 1, 5):
        want = [leaf for leaf in nf.tree.leaves(function(X[1], at)) if not isinstance(leaf, str)]
        for a, b in zip(interpret(found.graph, [X[1], np.array(at)]), want, strict=True):
            assert a.shape == np.shape(b)
            np.testing.assert_array_equal(a, b)


def through_views():
    whole = np.zeros(6)
    low, high = whole[:3], whole[2:]

    def f(x):
        low[:] = x
        return high.sum()

    return f


def counting(x):
    global CALLS
    CALLS += 1


@pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (Model().count, r"(?s)changes `self`.* in count\n"),
        (counting, r"(?s)changes `CALLS`.* in counting\n"),
        (through_views(), r"(?s)`high` and `low` overlap.* in f\n"),
        (lambda x: print(x), "`print` runs in Python"),
        (lambda x: x if x[0] else None, r"(?s)known only at run time.* in <lambda>\n"),
        (lambda x: x if x[0] else x[None], "known only at run time"),
        (lambda x: (x, "a") if x[0] else (-x, "b"), "known only at run time"),
        (lambda x: (x, 2**70), r"`result\[1\]` does not fit"),
    ],
)
def test_what_needs_python_is_refused(function, message):
    with pytest.raises(nf.CaptureError, match=message):
        standalone(function, X[0])
