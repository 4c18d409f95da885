"""Custom derivatives, checkpoints, checks and host calls."""

import numpy as np
import pytest
from transforms.kit import (
    check_batches,
    check_derivatives,
    gradient,
    graph_of,
    loop,
    mapped,
    nodes_of,
    opaque,
    prefix,
    region_of,
    run,
    scalarised,
    slope,
    stacked,
    total,
    while_loop,
)

from numfuse.errors import CaptureError
from numfuse.ir.graph import emit, located
from numfuse.ir.location import Location
from numfuse.ops import build
from numfuse.ops.build import add, apply, multiply
from numfuse.ops.control import Loop
from numfuse.ops.control.calls import RegionCall, checkpoint, custom_jvp, custom_vjp
from numfuse.ops.effects import HostCall
from numfuse.ops.elementwise.markers import Scale, StopGradient
from numfuse.ops.tools import row

X, Y = np.array([0.9, -0.4, 0.7]), np.array([0.3, 1.1, -0.6])
HERE = Location("model.py", 12, "loss")


def hidden(x, y):
    """Has no derivative of its own, so a right answer can only come from the rule."""
    return StopGradient()(apply("exp", multiply(x, y)))


def with_jvp(x, y):
    def rule(x, y, dx, dy):
        result = with_jvp(x, y)
        return [result, multiply(result, add(multiply(y, dx), multiply(dy, x)))]

    return custom_jvp(region_of(hidden, [x, y]), [x, y], lambda: region_of(rule, [x, y] * 2))[0]


def with_vjp(x, y):
    def forward(x, y):
        result = with_vjp(x, y)
        return [result, result, x, y]

    def backward(result, x, y, cotangent):
        return [multiply(multiply(cotangent, result), other) for other in (y, x)]

    def rules():
        return region_of(forward, [x, y]), region_of(backward, [x, x, y, x])

    return custom_vjp(region_of(hidden, [x, y]), [x, y], rules)[0]


def checkpointed(x, y):
    def inner(x):
        return loop(opaque(2), [x], lambda _, z: apply("sin", multiply(z, y)))

    def outer(x):
        (z,) = checkpoint(region_of(inner, [x]), [x])
        return prefix(multiply(z, z), opaque(2))

    (part,) = checkpoint(region_of(outer, [x]), [x])
    return multiply(x, total(apply("cos", part)))


def in_a_loop(function):
    return lambda x, y: loop(2, [x], lambda _, z: apply("sin", function(z, y)))


def on_run_time_sizes(function):
    def sliced(x, y):
        size = opaque(2)
        return total(function(prefix(x, size), prefix(y, size)))

    return sliced


FUNCTIONS = [with_jvp, with_vjp, checkpointed]
PLACES = [lambda function: function, in_a_loop, on_run_time_sizes]


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("place", PLACES)
def test_derivatives_and_batching(place, function):
    check_derivatives(place(function), X, Y)
    check_batches(place(function), X, Y)
    flags = [True, False]
    check_derivatives(mapped(place(function), flags), *stacked([X, Y], flags), order=1)


def test_nothing_for_the_transforms_is_left():
    graph = graph_of(gradient(scalarised(in_a_loop(with_jvp))), X, Y)
    assert not nodes_of(graph, RegionCall | Scale | StopGradient)


def clip_gradient(x, limit):
    def rules():
        return region_of(lambda x: x, [x]), region_of(lambda g: apply("minimum", g, limit), [x])

    with located(lambda: HERE):
        return custom_vjp(region_of(lambda x: x, [x]), [x], rules, [limit])[0]


def clipped(x, limit):
    return total(multiply(clip_gradient(x, StopGradient()(limit)), 5))


def test_a_backward_rule_need_not_be_linear():
    np.testing.assert_array_equal(run(gradient(clipped), X, 2.0)[0], [2, 2, 2])
    each = scalarised(mapped(clipped, [False, True]))
    assert np.all(run(gradient(each), X, np.array([-7.0, -9.0]))[0] == -16)
    with pytest.raises(CaptureError, match="not linear"):
        run(slope(clipped, [X, None]), X, 2.0)


def test_a_closed_over_value_cannot_be_differentiated():
    with pytest.raises(CaptureError, match="closes over") as caught:
        run(gradient(lambda x, limit: total(clip_gradient(x, limit))), X, 2.0)
    assert caught.value.where == HERE


def test_a_checkpointed_body_tapes_only_its_input():
    def deep(z):
        for _ in range(4):
            z = apply("sin", z)
        return z

    def function(x):
        return total(loop(3, [x], lambda _, z: checkpoint(region_of(deep, [z]), [z]))[0])

    forward, _ = nodes_of(graph_of(gradient(function), X), Loop)
    assert [value.shape for value in forward.results if value.ndim == 2] == [(3, 3)]


def host(function, operands, types, name="outside"):
    with located(lambda: HERE):
        return emit(
            HostCall(name, function, tuple(types), may_remember=name != "print"), operands
        ).results


def test_a_host_call_has_no_derivative():
    with pytest.raises(CaptureError, match="outside") as caught:
        run(gradient(lambda x: host(lambda x: [x], [x], [x.type])), 1.0)
    assert caught.value.where == HERE


@pytest.mark.parametrize("draws", [False, True])
def test_effects_happen_once(draws):
    seen = []

    def draw():
        seen.append("drawn")
        return [np.array(3.0)]

    def step(_, z):
        host(lambda z: seen.append(float(z)) or [], [z], [], "print")
        return multiply(z, host(draw, [], [z.type])[0] if draws else build.constant(3.0))

    def function(x):
        return checkpoint(region_of(lambda x: loop(2, [x], step), [x]), [x])

    assert run(gradient(function), 1.0) == [9]
    assert seen == ([1, "drawn", 3, "drawn"] if draws else [1, 3])


def test_checks_stay_in_the_forward_pass():
    def function(x):
        build.check(apply("greater", x, 0), ValueError, "{} is negative", x)
        return x

    with pytest.raises(ValueError, match="-1"):
        run(gradient(function), -1.0)
    with pytest.raises(ValueError, match="-2"):
        run(mapped(function, [True]), np.array([1.0, -2, -3]))
    assert run(mapped(function, [True]), np.zeros(0))[0].shape == (0,)


def test_an_untaken_branch_does_nothing():
    seen = []

    def function(x, at):
        def taken():
            build.check(apply("less", at, 3), IndexError, "out of range")
            host(lambda at: seen.append(int(at)) or [], [at], [])
            never_for_others = while_loop(
                lambda n: apply("not_equal", n, 3), [at], lambda _, n: add(n, 1)
            )
            return [add(row(x, at.dim), build.cast(never_for_others[0], x.dtype))]

        return build.branch(apply("less", at, 3), taken, lambda: [build.constant(0.0)])

    (found,) = run(mapped(function, [False, True]), X, np.array([2, 99, 0]))
    np.testing.assert_array_equal(found, [X[2] + 3, 0, X[0] + 3])
    assert seen == [2, 0]
