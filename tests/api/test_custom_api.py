"""`custom_jvp`, `custom_vjp` and `checkpoint`."""

import functools

import numpy as np
import pytest
from harness import assert_same

import numfuse as nf

X = np.array([0.5, -1.0, 2.0])


def interpreted(function):
    return nf.jit(function, backend="reference")


@nf.custom_jvp
def sine(x):
    return nf.host_call(np.sin, x, x)


@sine.defjvp
def sine_jvp(primals, tangents):
    return sine(primals[0]), sine(primals[0] + np.pi / 2) * tangents[0]


@functools.partial(nf.custom_vjp, nondiff_argnums=(0,))
def clip_gradient(limit, x):
    return x


clip_gradient.defvjp(
    lambda limit, x: (x, None), lambda limit, _, cotangent: (np.clip(cotangent, -limit, limit),)
)


def test_a_forward_rule_serves_every_mode_and_order():
    def derivatives(x):
        first = nf.grad(sine)
        return nf.jacfwd(sine)(x), nf.vmap(nf.grad(nf.grad(first)))(x), sine(x)

    assert_same(interpreted(derivatives)(X), (np.diag(np.cos(X)), -np.cos(X), np.sin(X)))
    assert_same(interpreted(nf.grad(lambda x: nf.vmap(sine)(x).sum()))(X), np.cos(X))
    assert_same(sine(X), np.sin(X))


def test_a_rule_for_each_argument_with_keywords_and_defaults():
    @nf.custom_jvp
    def product(x, y=3.0, z=1.0):
        return x * y * z

    product.defjvps(lambda t, result, x, y, z: 10 * t * y, None, lambda t, result, *_: t * result)
    assert interpreted(nf.grad(lambda x: product(x, z=x)))(2.0) == 30 + 12


def test_a_backward_rule_in_a_loop_with_a_run_time_setting():
    def function(x, limit):
        for _ in range(3):
            x = 2 * clip_gradient(limit, x)
        return x @ X

    assert_same(interpreted(nf.grad(function))(X, 5.0), np.array([4.0, -5, 5]))


def test_both_rules_may_stay_in_python():
    @nf.custom_vjp
    def exponential(x):
        return nf.host_call(np.exp, x, x)

    exponential.defvjp(
        lambda x: (exponential(x),) * 2,
        lambda result, cotangent: (nf.host_call(np.multiply, result, result, cotangent),),
    )
    assert_same(nf.grad(lambda x: exponential(x) @ X)(X), np.exp(X) * X)
    assert_same(interpreted(nf.jacrev(exponential))(X), np.diag(np.exp(X)))


def test_residuals_and_containers():
    @nf.custom_vjp
    def score(tree, scale, unused):
        return np.sum(tree["x"][tree["x"] > 0] ** 2) * scale

    def forward(tree, scale, unused):
        x = tree["x"]
        return score(tree, scale, unused), (x[x > 0], x > 0, x.shape, scale, np.square)

    def backward(residuals, cotangent):
        kept, mask, shape, scale, square = residuals
        found = np.zeros(shape)
        found[mask] = 2 * kept * scale * cotangent
        return {"x": found}, square(kept).sum() * cotangent, None

    score.defvjp(forward, backward)
    found = interpreted(nf.grad(score, (0, 1, 2)))({"x": X}, 3.0, [X])
    assert_same(found, ({"x": 6 * X * (X > 0)}, 4.25, [np.zeros(3)]))
    second = interpreted(nf.hessian(lambda x: score({"x": x}, 3.0, 0)))(X)
    assert_same(second, np.diag(6.0 * (X > 0)))


def test_a_rule_sees_its_closure_as_it_was_at_the_call():
    slope = np.array([7.0])

    @nf.custom_jvp
    def same(x):
        return x

    same.defjvp(lambda primals, tangents: (primals[0], slope[0] * tangents[0]))

    def function(x):
        result = same(x)
        slope[0] += 1
        return result

    fast = interpreted(nf.grad(function))
    assert [fast(1.0), fast(1.0)] == [7, 8]


def test_what_a_custom_derivative_cannot_do():
    def closes_over(x):
        scaled = nf.custom_jvp(lambda y: x * y)
        scaled.defjvps(lambda tangent, result, y: x * tangent)
        return scaled(x)

    @nf.custom_vjp
    def overwrites(x):
        x[0] = 0
        return x.sum()

    with pytest.raises(nf.CaptureError, match="closes over"):
        nf.grad(closes_over)(1.0)
    with pytest.raises(nf.CaptureError, match="changes an argument"):
        nf.grad(overwrites)(X.copy())
    with pytest.raises(nf.CaptureError, match="has no derivative yet"):
        nf.grad(nf.custom_vjp(np.sum))(X)
    with pytest.raises(nf.CaptureError, match="not linear"):
        nf.jvp(functools.partial(clip_gradient, 1.0), (X,), (X,))


@pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
def test_checkpoint_changes_neither_derivatives_nor_effects(capsys):
    def run(wrap):
        counter = np.zeros(1)

        def block(state, x):
            print("block")
            counter[0] += 1
            for _ in range(2):
                state[:] = np.sin(state * x)
            return state.sum()

        def function(x):
            state, total = np.ones(3), 0.0
            for _ in range(3):
                total += wrap(block)(state, x)
            return total

        return interpreted(nf.hessian(function))(X), counter, capsys.readouterr().out

    assert_same(run(nf.checkpoint), run(lambda function: function))


def test_a_method_with_arguments_that_are_fixed_by_name():
    class Scaler:
        factor = 3.0

        @functools.partial(nf.custom_jvp, nondiff_argnames=("self",))
        def apply(self, x):
            return x

        @apply.defjvp
        def apply_jvp(self, primals, tangents):
            return primals[0], self.factor * tangents[0]

    assert Scaler().apply(2.0) == 2
    assert interpreted(nf.value_and_grad(Scaler().apply))(2.0) == (2, 3)
    with pytest.raises(ValueError, match="no positional argument `y`"):
        nf.custom_vjp(lambda x: x, nondiff_argnames=("y",))
