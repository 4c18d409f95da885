"""Optimisers against their textbook formulas, and inside compiled steps."""

import functools
from dataclasses import dataclass, field

import numpy as np
import pytest
from harness import assert_same

import numfuse as nf
from numfuse import nn, optim

GRADIENTS = np.random.default_rng(0).standard_normal((6, 4))
START = np.array([1.0, -2.0, 0.5, 3.0])


def run(optimiser):
    params = {"w": START[:3], "rest": [START[3]]}
    state = optimiser.init(params)
    for gradient in GRADIENTS:
        updates, state = optimiser.update({"w": gradient[:3], "rest": [gradient[3]]}, state, params)
        params = optim.apply_updates(params, updates)
    return np.append(params["w"], params["rest"])


@pytest.mark.parametrize(("momentum", "nesterov"), [(None, False), (0.9, False), (0.9, True)])
def test_sgd(momentum, nesterov):
    want, velocity = START.copy(), 0
    for gradient in GRADIENTS:
        velocity = (momentum or 0) * velocity + gradient
        want -= 0.1 * (gradient + momentum * velocity if nesterov else velocity)
    np.testing.assert_allclose(run(optim.sgd(0.1, momentum, nesterov)), want, 1e-13)


@pytest.mark.parametrize(
    ("make", "options", "decay"),
    [
        (optim.adam, {}, 0),
        (optim.adamw, {"weight_decay": 0.3}, 0.3),
        (optim.adamw, {"weight_decay": 1, "mask": {"w": False, "rest": [True]}}, [0, 0, 0, 1]),
        (optim.adamw, {"weight_decay": 1, "mask": lambda p: nf.tree.map(np.ndim, p)}, [1, 1, 1, 0]),
    ],
)
def test_adam_with_a_schedule(make, options, decay):
    want, mean, square = START.copy(), 0, 0
    for step, gradient in enumerate(GRADIENTS, 1):
        mean, square = 0.8 * mean + 0.2 * gradient, 0.95 * square + 0.05 * gradient**2
        direction = mean / (1 - 0.8**step) / (np.sqrt(square / (1 - 0.95**step) + 1e-4) + 1e-3)
        want -= 0.1 / step * (direction + np.multiply(decay, want))
    got = run(make(lambda count: 0.1 / (count + 1), 0.8, 0.95, 1e-3, 1e-4, **options))
    np.testing.assert_allclose(got, want, 1e-13)


def test_clipping():
    got = run(optim.chain(optim.clip(0.5), optim.sgd(1)))
    np.testing.assert_allclose(got, START - GRADIENTS.clip(-0.5, 0.5).sum(0))
    norms = np.linalg.norm(GRADIENTS, axis=1, keepdims=True)
    assert norms.min() < 1.5 < norms.max()
    got = run(optim.chain(optim.clip_by_global_norm(1.5), optim.sgd(1)))
    np.testing.assert_allclose(got, START - (GRADIENTS * np.minimum(1, 1.5 / norms)).sum(0))
    assert_same(optim.clip_by_global_norm(1).update([np.zeros(2)], ())[0], [np.zeros(2)])


@pytest.mark.parametrize(
    ("schedule", "values"),
    [
        (optim.linear_schedule(1, 0, 4, 1), [1, 1, 0.75, 0.5, 0.25, 0, 0]),
        (optim.cosine_decay_schedule(2, 3, alpha=0.5), [2, 1.75, 1.25, 1, 1]),
        (optim.warmup_cosine_decay_schedule(0, 1, 2, 4, 0.2), [0, 0.5, 1, 0.6, 0.2, 0.2]),
        (optim.exponential_decay(8, 2, 0.25, 1, end_value=1), [8, 8, 4, 2, 1, 1]),
        (optim.exponential_decay(1, 2, 3, staircase=True), [1, 1, 3, 3, 9]),
        (optim.piecewise_constant_schedule(1, {2: 0.5, 3: 0.1}), [1, 1, 0.5, 0.05, 0.05]),
        (optim.join_schedules([optim.constant_schedule(7), np.sqrt], [2]), [7, 7, 0, 1]),
    ],
)
def test_schedules(schedule, values):
    fast = nf.jit(schedule, backend="reference", strict=True)
    steps = range(len(values))
    for got in (schedule(np.array(steps)), [*map(schedule, steps)], [*map(fast, steps)]):
        np.testing.assert_allclose(got, values, atol=1e-15)
    assert fast.cache_info().compiles == 1


def test_float16_parameters_stay_finite_and_integers_stay_put():
    optimiser = optim.chain(optim.clip_by_global_norm(1e3), optim.adamw(0.5, weight_decay=0.5))
    params = [np.float16([0, 0, 0]), np.array([3, 2**60 + 1])]
    grads = [np.float16([0, 1e-3, -500]), np.zeros(2, int)]
    updates, _ = optimiser.update(grads, optimiser.init(params), params)
    want = [np.float16([0, -0.5, 0.5]), params[1]]
    assert_same(optim.apply_updates(params, updates), want, exact=True)


def test_a_compiled_step_keeps_every_type_and_so_compiles_once():
    optimiser = optim.chain(
        optim.clip_by_global_norm(1.0),
        optim.trace(0.5, nesterov=True),
        optim.adamw(
            optim.warmup_cosine_decay_schedule(0, 0.1, 2, 6),
            mask=lambda params: nf.tree.map(lambda leaf: np.ndim(leaf) > 1, params),
            conjugate=False,
        ),
    )

    def step(params, state):
        grads = nf.tree.map(lambda leaf: 2 * leaf, params)
        updates, state = optimiser.update(grads, state, params)
        return optim.apply_updates(params, updates), state

    layer = nn.Conv.init(nf.random.key(0), 2, 3, (2,), stride=2)
    start = [layer, np.float32(2), np.array(3.0), 4.0, np.complex64([1 + 2j]), np.arange(2)]
    fast = nf.jit(step, strict=True)
    got = want = (start, optimiser.init(start))
    for _ in range(8):
        got, want = fast(*got), step(*want)
    assert fast.cache_info().compiles == 1
    assert (got[0][0].weight.dtype, got[0][0].stride) == (np.float32, 2)
    for ours, plain in zip(nf.tree.leaves(got), nf.tree.leaves(want), strict=True):
        assert type(ours) is type(plain)
        np.testing.assert_allclose(ours, plain, 1e-5, strict=True)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: optim.adam(0.1, b1=1), ValueError, "`b1`"),
        (lambda: optim.sgd(0.1, nesterov=True), ValueError, "momentum"),
        (lambda: optim.clip_by_global_norm(0), ValueError, "`max_norm`"),
        (lambda: optim.chain(optim.adam), TypeError, "not a function"),
        (lambda: optim.adam(0.1).update(START, START), ValueError, "`state`"),
        (lambda: optim.adamw(1).update(START, optim.adamw(1).init(START)), ValueError, "params"),
        (lambda: optim.apply_updates(START, GRADIENTS), ValueError, r"\(6, 4\) does not fit"),
        (lambda: optim.warmup_cosine_decay_schedule(0, 1, 5, 5), ValueError, "includes the warm"),
        (lambda: optim.join_schedules([np.sqrt], [3]), ValueError, "one boundary between"),
    ],
)
def test_wrong_arguments_are_explained(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


def descend(optimiser, params, loss, steps=1):
    state = optimiser.init(params)
    for _ in range(steps):
        updates, state = optimiser.update(nf.grad(loss)(params), state, params)
        params = optim.apply_updates(params, updates)
    return params


class Plain:
    def __init__(self, gain, eps):
        self.gain, self.eps = gain, eps


class Declared(Plain):
    static_fields = ("eps",)


@dataclass
class Fields:
    gain: np.ndarray
    eps: float


@dataclass
class Trained(Fields):
    eps: float = field(metadata={"static": False})


@pytest.mark.parametrize("wrap", [lambda f: f, nf.jit(backend="reference", strict=True)])
def test_a_python_float_in_an_object_must_be_declared(wrap):
    @wrap
    def step(layers):
        return descend(optim.sgd(0.5), layers, lambda x: x[0].gain.sum() + x[0].eps + x[1])

    for cls, way in ((Plain, r"static_fields = \('eps',\)"), (Fields, "metadata")):
        with pytest.raises(TypeError, match=rf"params\[0\]\.eps.*np\.array.*{way}"):
            step([cls(START, 1.0), 2.0])
    assert_same(step([Declared(START, 1.0), 2.0]), [Declared(START - 0.5, 1.0), 1.5])
    assert step([Plain(START, np.array(1.0)), 2.0])[0].eps == 0.5
    assert step([Trained(START, 1.0), 2.0])[0].eps == 0.5


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(optim.sgd, 0.1, 0.5),
        functools.partial(optim.adam, optim.constant_schedule(0.1)),
        functools.partial(optim.adamw, 0.1, weight_decay=0.5),
        functools.partial(optim.scale, -0.1),
    ],
)
def test_a_complex_parameter_descends_once_its_convention_is_given(make):
    def loss(params):
        return (abs(params["z"] - 1j) ** 2).sum()

    start = {"z": np.array([1 - 2j])}
    with pytest.raises(TypeError, match=r"params\['z'\].*conjugate=True.*conjugate=False"):
        descend(make(), start, loss)
    got = descend(make(conjugate=True), start, loss, 5)
    assert loss(got) < 0.75 * loss(start)
    by_hand = optim.chain(optim.scale(1, conjugate=True), make(conjugate=False))
    assert_same(got, descend(by_hand, start, loss, 5))
