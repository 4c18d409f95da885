"""The signatures, containers, side effects, caching and errors of the derivative transforms."""

import collections
import dataclasses
import fractions
import math
import queue

import numpy as np
import pytest
from harness import assert_same

import numfuse as nf

X, Y = np.array([0.5, -1.0, 2.0]), np.array([1.5, 0.25, -3.0])
Point = collections.namedtuple("Point", "x y")
SCALE = np.ones(3)


def interpreted(function):
    return nf.jit(function, backend="reference")


@interpreted
def weighted(x, y, power=2):
    return np.sum(x**power * y)


@dataclasses.dataclass
class Layer:
    weight: np.ndarray
    activation: object = np.sin
    name: str = "layer"
    repeats: int = 2
    bias: object = None
    epsilon: float = dataclasses.field(default=0.5, metadata={"static": True})


class Model:
    def __init__(self):
        self.layers = [Layer(X.copy(), lambda v: v * v)]
        self.gain = 3.0
        self.calls = 0

    def loss(self):
        self.calls += 1
        (layer,) = self.layers
        return self.gain * layer.repeats * layer.epsilon * layer.activation(layer.weight).sum()

    @nf.grad
    def gradient(self):
        return self.loss()


def test_argnums_aux_and_keywords():
    assert_same(nf.grad(weighted)(X, Y, power=3), 3 * X**2 * Y)
    assert_same(nf.grad(weighted, [-1, 0])(X, Y), (X**2, 2 * X * Y))
    assert_same(nf.value_and_grad(weighted, 1)(X, Y), (np.sum(X**2 * Y), X**2))
    paired = interpreted(lambda x: (x @ x, {"twice": 2 * x, "kept": x[x > 0], "name": "a"}))
    aux = {"twice": 2 * X, "kept": X[X > 0], "name": "a"}
    assert_same(nf.grad(paired, has_aux=True)(X), (2 * X, aux))
    assert_same(nf.value_and_grad(paired, has_aux=True)(X), ((X @ X, aux), 2 * X))


def test_a_gradient_has_its_arguments_structure_and_types():
    @interpreted
    def function(tree):
        return tree["b"][0].sum() * tree["a"].x + 2 * tree["a"].y + 4 * tree["b"][1]

    tree = {"b": [X.astype("f4"), np.array(1.0), Y], "a": Point(2.0, np.float32(1)), "c": None}
    expected = {
        "b": [np.full(3, 2, "f4"), np.array(4.0), np.zeros(3)],
        "a": Point(1.5, np.float32(2)),
        "c": None,
    }
    assert_same(nf.grad(function)(tree), expected)


def test_settings_pass_through_and_changes_reach_the_object():
    model = Model()
    for calls, gradient in enumerate(
        [nf.grad(Model.loss), Model.gradient, interpreted(lambda m: m.gradient())]
    ):
        found = gradient(model)
        assert (model.calls, found.gain) == (calls + 1, X @ X)
        assert_same(found.layers, [Layer(6 * X, model.layers[0].activation)])
        assert found.layers[0].activation is model.layers[0].activation


def test_an_argument_is_differentiated_only_where_it_is_named():
    assert_same(nf.grad(weighted)(X, X), 2 * X * X)
    assert_same(interpreted(lambda x: nf.grad(lambda y: y @ x)(x))(X), X)


def test_closures_and_globals_are_never_stale(monkeypatch):
    weights = Y.copy()
    fast = interpreted(nf.grad(lambda x: np.sum(x * weights * SCALE)))
    assert_same(fast(X), Y)
    weights *= 2
    monkeypatch.setitem(globals(), "SCALE", X.copy())
    assert_same(fast(X), 2 * Y * X)
    assert fast.cache_info().compiles == 1


def test_an_inline_gradient_compiles_once():
    compiles = 0
    for step in range(5):
        target = Y + step
        gradient = nf.grad(lambda x: np.sum((x - target) ** 2))  # noqa: B023
        assert_same(gradient(X), 2 * (X - target))
        compiles += gradient.cache_info().compiles
    assert compiles == 1


def test_a_transform_compiles_even_when_jit_is_disabled():
    with nf.disable_jit():
        assert_same(nf.grad(weighted)(X, Y), 2 * X * Y)


@pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
@pytest.mark.parametrize("transform", [nf.grad, nf.jacfwd, nf.jacrev, nf.hessian])
def test_side_effects_happen_once(transform, capsys):
    log, seen, count = [], np.zeros(3), 0

    def function(x, out):
        nonlocal count
        count += 1
        x *= 2
        out[:] = x
        seen[1] += x[0]
        log.append(x[1])
        for value in x[:2]:
            print(f"{value:.1f}", str(value))
        return x @ x

    x, out = X.copy(), np.zeros(3)
    found = interpreted(transform(function))(x, out)
    assert_same(found, 8 * (np.eye(3) if transform is nf.hessian else X))
    assert_same((x, out, seen, log, count), (2 * X, 2 * X, np.array([0, 1.0, 0]), [x[1]], 1))
    assert capsys.readouterr().out == "1.0 1.0\n-2.0 -2.0\n"


def test_a_change_that_an_alias_would_miss_is_refused():
    def writes_argument(x, y):
        x *= 2
        return x @ y

    def writes_alias(x, y):
        y *= 2
        return x @ y

    def counts(model, same):
        return model.loss() * same.calls

    for function, item in [
        (writes_argument, X.copy()),
        (writes_alias, X.copy()),
        (counts, Model()),
    ]:
        with pytest.raises(nf.CaptureError, match="in another way"):
            interpreted(nf.grad(function))(item, item)


def test_an_exception_keeps_its_message_and_what_came_before():
    def fails(x, seen):
        seen[0] = x[0]
        x[2] = 7
        raise KeyError(f"{x[1]}")

    def catches(x, seen):
        try:
            return nf.grad(fails)(x, seen)
        except KeyError:
            return seen[0] + x[2]

    with pytest.raises(KeyError, match=r"-1\.0"):
        interpreted(nf.grad(fails))(X.copy(), np.zeros(1))
    assert interpreted(catches)(X.copy(), np.zeros(1)) == X[0] + 7


def test_jvp_matches_containers_by_key():
    function = interpreted(lambda tree, n: (tree["a"] * tree["b"] * n, np.argmax(tree["a"])))
    found = nf.jvp(function, ({"a": X, "b": 2.0}, 3), ({"b": 1.0, "a": Y}, 0))
    assert_same(found, ((6 * X, np.int64(2)), (3 * (X + 2 * Y), np.int64(0))))
    assert_same(
        nf.jvp(interpreted(lambda x: (x * x, x)), [3.0], [1.0], has_aux=True), (9.0, 6.0, 3.0)
    )


@pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
def test_a_pullback_works_anywhere_and_remembers_its_point(capsys):
    weights, x = Y.copy(), X.copy()

    def function(x):
        print("forward")
        kept = (x * weights)[x > 0]
        while kept.sum() ** 2 < 100:
            kept = 2 * kept
        return {"squares": kept**2}

    value, pullback = nf.vjp(function, x)
    weights[:] = x[:] = 0
    cotangent, expected = {"squares": np.ones(2)}, 8 * X * Y**2 * (X > 0)
    assert_same(value, {"squares": np.array([1.5, -12]) ** 2})
    assert_same(pullback(cotangent), (expected,))
    assert_same(interpreted(lambda pull: pull(cotangent))(pullback), (expected,))
    rows = interpreted(nf.vmap(pullback))({"squares": np.eye(2)})
    assert_same(rows, (np.diag(expected)[X > 0],))
    assert capsys.readouterr().out == "forward\n"


def test_a_pullback_inside_jit_is_differentiable():
    def function(x):
        _, pullback, aux = nf.vjp(lambda v: (np.sin(v), "aux"), x, has_aux=True)
        return sum(pullback(x * k)[0].sum() for k in range(len(aux)))

    assert_same(interpreted(nf.grad(function))(X), 3 * (np.cos(X) - X * np.sin(X)))


@pytest.mark.parametrize("jacobian", [nf.jacfwd, nf.jacrev])
def test_jacobians_nest_the_arguments_inside_the_results(jacobian):
    matrix = np.outer(X[:2], Y)
    found = interpreted(jacobian(lambda m, s: {"row": s * m.sum(0), "s": s * s}, (0, 1)))(
        matrix, 2.0
    )
    row = (2 * np.repeat(np.eye(3)[:, None], 2, 1), matrix.sum(0))
    assert_same(found, {"row": row, "s": (np.zeros((2, 3)), np.float64(4))})


def test_a_hessian_of_a_tree_is_a_tree_of_trees():
    found, aux = interpreted(nf.hessian(lambda p: (p.x @ p.x * p.y, 1), has_aux=True))(
        Point(X, 2.0)
    )
    assert_same((found, aux), (Point(Point(4 * np.eye(3), 2 * X), Point(2 * X, np.float64(0))), 1))


def test_the_complex_convention_is_that_of_jax():
    assert_same(interpreted(nf.grad(lambda z: abs(z) ** 2))(3 + 4j), 6 - 8j)
    for transform in (nf.grad, nf.jacfwd, nf.jacrev):
        assert np.isclose(interpreted(transform(np.sin, holomorphic=True))(1j), math.cosh(1))
    with pytest.raises(TypeError, match="holomorphic=True"):
        nf.grad(np.sin)(1j)


def test_a_cycle_is_refused():
    model = Model()
    model.owner = model
    with pytest.raises(nf.CaptureError, match="Model contains itself"):
        nf.grad(Model.loss)(model)


def test_stop_gradient():
    def function(x):
        fixed = nf.stop_gradient({"x": x, "n": 2})
        return x @ fixed["x"] * fixed["n"]

    assert_same(interpreted(nf.grad(function))(X), 2 * X)
    assert function(X) == 2 * X @ X


def test_integers_are_refused_by_name_unless_allowed():
    with pytest.raises(TypeError, match="`weighted` for `y`, which is int64"):
        nf.grad(weighted, 1)(X, np.arange(3))
    function = interpreted(lambda params: params["w"][params["at"]].sum())
    params = {"w": X, "at": np.array([2, 2])}
    with pytest.raises(nf.CaptureError, match=r"`params\['at'\]`"):
        nf.grad(function)(params)
    expected = {"w": np.array([0, 0, 2.0]), "at": np.array([0, 0])}
    assert_same(nf.grad(function, allow_int=True)(params), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nf.grad(np.sin)(X), r"`sin` returns float64 of shape \(3,\)"),
        (lambda: nf.grad(np.argmax)(X), "returns int64"),
        (lambda: nf.grad(lambda x: (x, x))(1.0), "returns a tuple"),
        (lambda: nf.grad(lambda x: None)(1.0), "returns None"),
        (lambda: nf.grad(lambda x: x)(1), "`x`, which is a Python int"),
        (lambda: nf.grad(weighted, has_aux=True)(X, Y), "must return a pair"),
        (lambda: nf.grad(weighted, 2)(X, Y), "given 2 positional arguments"),
        (lambda: nf.jvp(np.sin, (X,), (X[:2],)), r"`tangents\[0\]` is float64 of shape \(2,\)"),
        (lambda: nf.jvp(np.sin, X, X), "tuples or lists"),
        (lambda: nf.vjp(interpreted(lambda x: [x]), X)[1](X), "`cotangent` has the wrong"),
        (lambda: nf.jacfwd(np.argsort)(X), "needs floating-point results"),
    ],
)
def test_errors_name_the_culprit_and_the_line(call, message):
    with pytest.raises(nf.CaptureError, match=message) as caught:
        call()
    assert caught.value.where.line == call.__code__.co_firstlineno


@pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
def test_a_host_call_is_refused_only_on_the_differentiated_path():
    def through(x):
        return nf.host_call(np.sum, nf.ArraySpec((), float), x)

    def through_text(x):
        return float(repr(float(x[0])))

    def through_an_object(x):
        return float(fractions.Fraction(x[0]))

    for function in (through, through_text, through_an_object):
        with pytest.raises(nf.CaptureError, match="runs in Python") as caught:
            nf.grad(function)(X)
        assert caught.value.where.line == function.__code__.co_firstlineno + 1

    def beside(x):
        scale = 2 if through(x) > 0 else 3
        return scale * x @ x * nf.stop_gradient(through(x)), through(x)

    assert_same(interpreted(nf.grad(beside, has_aux=True))(X), (4 * X * X.sum(), X.sum()))


@pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
def test_a_value_that_python_keeps_and_gives_back_is_refused():
    store = queue.SimpleQueue()

    def loss(x, hide):
        total = 0.0
        for element in x:  # Each trip reads what the one before it stored.
            total += nf.host_call(store.get, nf.ArraySpec((), float)) * element
            store.put(nf.stop_gradient(element) if hide else element)
        return total

    store.put(1.0)
    with pytest.raises(nf.CaptureError, match=r"SimpleQueue\.put.*may keep") as caught:
        interpreted(nf.grad(loss))(X, False)
    assert "store.put(" in str(caught.value)
    assert_same(interpreted(nf.grad(loss))(X, True), np.array([1, *X[:2]]))


def test_reporting_a_value_and_drawing_a_number_make_no_detour():
    generator, store = np.random.default_rng(0), queue.SimpleQueue()

    def loss(x):
        store.put(x[0])
        return generator.normal(size=3) @ x

    with pytest.warns(nf.HostCallWarning):
        assert_same(interpreted(nf.grad(loss))(X), np.random.default_rng(0).normal(size=3))


class Rebinding:
    def __init__(self, weight):
        self.weight, self.loss = weight, self.squares

    def squares(self):
        return np.sum(self.weight**2)


def test_a_method_that_an_object_holds_reads_the_transformed_object():
    model = Rebinding(X)
    assert_same(interpreted(nf.grad(lambda model: model.loss()))(model).weight, 2 * X)
    assert_same(interpreted(nf.vmap(lambda model: model.loss()))(model), X**2)
    assert model.loss.__self__ is model


def test_a_closure_over_the_differentiated_object_is_refused():
    model = Rebinding(X)
    model.loss = lambda: model.weight.sum()
    with pytest.raises(nf.CaptureError, match="inside this Rebinding refers back"):
        interpreted(nf.grad(lambda own: own.loss()))(model)
