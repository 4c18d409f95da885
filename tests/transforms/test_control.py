"""Loops and branches under every transform, and what their gradients cost."""

import numpy as np
import pytest
from transforms.kit import (
    check_batch,
    check_batches,
    check_derivatives,
    gradient,
    graph_of,
    growing_loop,
    loop,
    mapped,
    normal,
    opaque,
    prefix,
    scalarised,
    stacked,
    store,
    total,
    while_loop,
)

from numfuse.ir import dims
from numfuse.ir.graph import Region, building, emit
from numfuse.ir.interpreter import Interpreter
from numfuse.ir.types import INDEX_SCALAR
from numfuse.ops import build
from numfuse.ops.build import add, apply, multiply, subtract
from numfuse.ops.control import If, Loop
from numfuse.ops.indexing import Gather, Scatter
from numfuse.ops.reductions import MatMul
from numfuse.ops.sources import Undefined
from numfuse.ops.tools import row
from numfuse.ops.views import Concatenate, Reshape, Update, View


def sin(x):
    return apply("sin", x)


def positive(x):
    return apply("greater", x, 0)


def recurrence(x):
    def step(i, a):
        return store(a, [i + 1], sin(multiply(row(a, i), row(x, i))))

    return loop(x.shape[0] - 1, [x], step)


def accumulation(x):
    def step(i, a):
        return store(a, [i], add(row(a, i), multiply(row(a, i + 1), row(x, i))))

    return loop(x.shape[0] - 1, [x], step)


def conditional_writes(x):
    def step(i, a):
        def write():
            return [store(a, [i + 1], multiply(sin(row(a, i)), row(x, i)))]

        return build.branch(positive(row(x, i)), write, lambda: [a])

    return loop(x.shape[0] - 1, [x], step)


def inner_reads(x):
    def step(i, a):
        def gather(j, s):
            return add(s, multiply(row(a, i + j), sin(row(a, i))))

        (s,) = loop(2, [build.constant(0.1)], gather)
        return store(a, [i + 2], sin(s))

    return loop(x.shape[0] - 2, [x], step)


def reshaped_reads(x):
    grid = build.reshape(x, (2, x.shape[0] // 2))

    def step(i, s):
        return sin(add(s, row(Reshape(x.shape)(grid), i)))

    return loop(x.shape[0], [build.constant(0.0)], step)


def appending(x):
    def step(i, path):
        new = sin(multiply(row(path, path.shape[0] - 1), row(x, i)))
        return build.concatenate([path, build.broadcast(new, (1,))], 0)

    return total(growing_loop(x.shape[0], prefix(x, 1), step))


def scattered(x):
    def step(i, a):
        at = add(build.constant([0, 1, 0]), i)
        return Scatter()(a, sin(Gather()(a, at)), at)

    return loop(x.shape[0] - 1, [x], step)


def stops_early(x):
    def step(i, a):
        a = store(a, [i + 1], sin(add(row(a, i), row(a, i + 1))))
        return [apply("less", row(a, i), 9), a]

    return loop(x.shape[0] - 1, [x], step, build.constant(True))


def substitution(rhs, lower):
    def step(i, y):
        known = total(multiply(prefix(row(lower, i), i), prefix(y, i)))
        return store(y, [i], apply("tanh", subtract(row(rhs, i), known)))

    return loop(rhs.shape[0], [build.zeros(rhs.type)], step)


def until_small(x, rate):
    def step(_, y):
        return multiply(sin(y), rate)

    return while_loop(lambda y: apply("greater", total(multiply(y, y)), 0.05), [x], step)


def nested_while(x):
    def step(i, a):
        (y,) = until_small(prefix(a, i + 1), build.constant(0.4))
        return store(a, [i], add(total(y), row(x, i)))

    return loop(x.shape[0], [x], step)


def shrinking(x):
    def step(_, a):
        size = a.shape[0] - 1
        return multiply(prefix(a, size), sin(build.slice_axis(a, 0, 1, size)))

    return total(growing_loop(opaque(2), x, step))


def uneven_branch(x):
    regions = []
    for size, name in ((2, "sin"), (opaque(3), "exp")):
        with building(Region()) as region:
            part = apply(name, prefix(x, size))
            region.results = [build.dim_value(size), multiply(part, part)]
        regions.append(region)
    types = (INDEX_SCALAR, x.type.with_shape((dims.result(0),)))
    return total(sin(emit(If(types), [positive(row(x, 0))], regions).results[1]))


def recurrent_network(weights, inputs):
    def step(i, state):
        drive = build.broadcast(row(inputs, i), state.shape)
        return apply("tanh", add(MatMul()(state, weights), drive))

    return loop(inputs.shape[0], [build.full((2, 2), 0.1, weights.dtype)], step)


def rotation(x, y):
    zero = build.zeros(x.type)
    return loop(opaque(3), [zero, zero, x], lambda _, a, b, c: [b, multiply(c, y), sin(a)])


def guarded_log(x):
    return build.branch(positive(x), lambda: [apply("log", x)], lambda: [multiply(x, x)])


LINEAR = [
    *(recurrence, accumulation, conditional_writes, inner_reads),
    *(reshaped_reads, appending, scattered, stops_early),
]
VECTOR = np.array([0.9, -0.4, 0.7, 1.2])
CASES = {
    **{function.__name__: (function, VECTOR) for function in LINEAR},
    "substitution": (substitution, VECTOR, normal(4, 4)),
    "until small": (until_small, VECTOR, 0.55),
    "no trips": (until_small, VECTOR / 100, 0.55),
    "nested while": (nested_while, VECTOR[:3]),
    "shrinking": (shrinking, VECTOR),
    "uneven branch": (uneven_branch, np.array([0.02, 0.4, -0.3])),
    "other uneven branch": (uneven_branch, np.array([-0.05, 0.4, -0.3])),
    "recurrent network": (recurrent_network, normal(2, 2), normal(3, 2)),
    "rotation": (rotation, VECTOR, VECTOR[::-1]),
    "guarded log": (guarded_log, -0.05),
}


@pytest.mark.parametrize("name", CASES)
def test_derivatives(name):
    check_derivatives(*CASES[name])


def test_third_derivatives():
    check_derivatives(until_small, VECTOR[:2], 0.4, order=3)


@pytest.mark.parametrize("name", CASES)
def test_batching(name):
    check_batches(*CASES[name])


@pytest.mark.parametrize("name", CASES)
def test_batch_of_gradients(name):
    function, *arrays = CASES[name]
    flags = [True] + [False] * (len(arrays) - 1)
    check_batch(gradient(scalarised(function)), flags, *stacked(arrays, flags))


@pytest.mark.parametrize("name", CASES)
def test_gradient_of_batch(name):
    function, *arrays = CASES[name]
    flags = [True] + [False] * (len(arrays) - 1)
    check_derivatives(mapped(function, flags), *stacked(arrays, flags), order=1)


class Meter(Interpreter):
    """Counts the elements touched, were views free and writes to a dying array in place."""

    def __init__(self):
        super().__init__()
        self.work = 0

    def step(self, node):
        super().step(node)
        touched = node.results
        if isinstance(node.op, Update | Scatter) or node.op == Concatenate(0):
            base, *touched = node.operands
            source = base.producer
            viewed = source and isinstance(source.op, View)
            popped = viewed and source.operands[0].ndim and source.op.window.is_whole(base.shape)
            if viewed and not popped:
                touched = node.results
        elif isinstance(node.op, View | Reshape | Undefined | If | Loop):
            touched = []
        self.work += 1 + sum(self.arrays[value].size for value in touched)


def cost(function, size):
    x = np.resize(VECTOR, size)
    meter = Meter()
    meter.run(graph_of(function, x), [x])
    return meter.work, max(array.size for array in meter.arrays.values())


@pytest.mark.parametrize("function", LINEAR)
def test_gradient_is_linear_in_time_and_memory(function):
    small, large = (cost(gradient(scalarised(function)), size) for size in (24, 96))
    assert large[0] < 4.4 * small[0]
    assert large[1] <= 3 * 96


def test_second_derivative_is_linear_too():
    second = gradient(scalarised(gradient(scalarised(stops_early))))
    small, large = (cost(second, size) for size in (16, 64))
    assert large[0] < 4.4 * small[0]


def tapes(function, *arrays):
    graph = graph_of(gradient(scalarised(function)), *arrays)
    forward = next(node for node in graph.nodes if isinstance(node.op, Loop))
    pairs = zip(forward.operands[2:], forward.results, strict=True)
    return [tape.shape for start, tape in pairs if isinstance(start.producer.op, Undefined)]


def test_invariants_and_their_slices_are_not_taped():
    assert tapes(recurrent_network, normal(2, 2), normal(5, 2)) == [(5, 2, 2)] * 2
