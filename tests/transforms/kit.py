"""Builds graphs from Python functions on values, and compares transforms with their definitions."""

import numpy as np

from numfuse.ir import dims
from numfuse.ir.graph import Graph, Region, Value, building, emit
from numfuse.ir.interpreter import interpret
from numfuse.ir.rewrite import Cloner
from numfuse.ir.types import ArrayType
from numfuse.ir.verifier import verify
from numfuse.ops import build
from numfuse.ops.control import FOREVER, Loop, index_parameter
from numfuse.ops.tools import is_inexact, or_zeros, row_window
from numfuse.passes.dead_code import remove_dead_code
from numfuse.transforms.batched_calls import spread
from numfuse.transforms.batching import batch
from numfuse.transforms.forward import jvp
from numfuse.transforms.inlining import inline_calls
from numfuse.transforms.reverse import vjp


def listed(results):
    return [results] if isinstance(results, Value) else list(results)


def region_of(function, like):
    with building(Region()) as region:
        cloner = Cloner()
        region.results = listed(function(*(cloner.parameter(value, region) for value in like)))
    return region


def graph_of(function, *arrays):
    with building(Graph()) as graph:
        values = [graph.parameter(ArrayType(np.shape(a), np.asarray(a).dtype)) for a in arrays]
        graph.results = listed(function(*values))
    verify(graph)
    graph = remove_dead_code(inline_calls(graph))
    verify(graph)
    return graph


def run(function, *arrays):
    return interpret(graph_of(function, *arrays), list(map(np.asarray, arrays)))


def nodes_of(graph, kind):
    return [node for node in graph.walk() if isinstance(node.op, kind)]


def loop(count, initial, step, proceed=None):
    """With `proceed`, `step` returns the next condition first."""
    with building(Region()) as body:
        index, cloner = index_parameter(body, count), Cloner()
        carried = [cloner.parameter(value, body) for value in initial]
        following = listed(step(index.dim, *carried))
        body.results = following if proceed else [build.constant(True), *following]
    heads = [build.dim_value(count), proceed or build.constant(True)]
    return emit(Loop(), [*heads, *initial], [body]).results


def while_loop(condition, initial, step):
    def body(index, *carried):
        following = listed(step(index, *carried))
        return [condition(*following), *following]

    return loop(FOREVER, initial, body, condition(*initial))


def growing_loop(count, stack, step, condition=None):
    """Replaces a stack, whose length may change, by `step(index, stack)`."""
    with building(Region()) as body:
        index = index_parameter(body, count)
        size = body.parameter(index.type)
        new = step(index.dim, body.parameter(stack.type.with_shape((size.dim, *stack.shape[1:]))))
        proceed = condition(new) if condition else build.constant(True)
        body.results = [proceed, build.dim_value(new.shape[0]), new]
    heads = [build.dim_value(count), build.constant(True), build.dim_value(stack.shape[0])]
    return emit(Loop(), [*heads, stack], [body]).results[1]


def store(array, position, new):
    return build.update(array, row_window(array.shape, position), new)


def total(value):
    return build.reduce("add", value)


def prefix(value, size):
    return build.slice_axis(value, 0, 0, size)


def opaque(number):
    """An integer that is known only at run time."""
    return dims.of(build.cast(build.constant(float(number)), np.dtype(np.int64)))


def _weights(value, seed):
    """Fixed and uneven, for any shape."""
    phase = build.full(value.shape, seed, value.dtype)
    for axis in range(value.ndim):
        position = build.cast(build.iota(value.shape, axis), value.dtype)
        phase = build.add(phase, build.multiply(position, 1.3 + axis))
    return build.apply("cos", build.add(phase, 0.4j) if value.dtype.kind == "c" else phase)


def scalarised(function):
    """A real number that depends on all of the results."""

    def score(*values):
        found = build.constant(0.0)
        for at, result in enumerate(filter(is_inexact, listed(function(*values)))):
            weighted = build.apply("real", build.multiply(result, _weights(result, at + 0.5)))
            found = build.add(found, build.cast(total(weighted), found.dtype))
        return found

    return score


def gradient(function):
    """Of a function to one real number, for each inexact argument."""

    def pulled(*values):
        (result,), pullback = vjp(region_of(function, values), values, [True] * len(values))
        found = zip(pullback([build.constant(1, result.dtype)]), values, strict=True)
        return [or_zeros(cotangent, value) for cotangent, value in found if is_inexact(value)]

    return pulled


def slope(function, directions):
    def pushed(*values):
        tangents = [None if way is None else build.constant(way) for way in directions]
        results, found = jvp(region_of(function, values), values, tangents)
        return list(map(or_zeros, found, results))

    return pushed


def mapped(function, flags):
    def batched(*values):
        size = values[flags.index(True)].shape[0]
        with building(Region()) as region:
            parameters = [
                region.parameter(value.type.with_shape(value.shape[on:]))
                for value, on in zip(values, flags, strict=True)
            ]
            region.results = listed(function(*parameters))
        results, found = batch(region, values, flags, size)
        return [spread(result, on, size) for result, on in zip(results, found, strict=True)]

    return batched


def directions_for(arrays, seed):
    random = np.random.default_rng(seed)

    def draw(array):
        real, imaginary = random.standard_normal((2, *array.shape))
        return np.asarray(real + 1j * imaginary if array.dtype.kind == "c" else real)

    return [draw(a) if a.dtype.kind in "fc" else None for a in map(np.asarray, arrays)]


def shifted(arrays, directions, step):
    pairs = zip(map(np.asarray, arrays), directions, strict=True)
    return [array if way is None else np.asarray(array + step * way) for array, way in pairs]


def check_derivatives(function, *arrays, order=2):
    """Both modes against central differences, and then both modes of each of those."""
    score = scalarised(function)
    directions = directions_for(arrays, order)
    plain = graph_of(score, *arrays)
    above, below = (interpret(plain, shifted(arrays, directions, h))[0] for h in (1e-6, -1e-6))
    expected = (above - below) / 2e-6
    assert np.isfinite(expected)
    (forward,) = run(slope(score, directions), *arrays)
    pairs = zip(
        run(gradient(score), *arrays), [d for d in directions if d is not None], strict=True
    )
    reverse = sum(np.sum(found * way).real for found, way in pairs)
    np.testing.assert_allclose([forward, reverse], expected, rtol=2e-6, atol=2e-7)
    if order > 1:
        check_derivatives(slope(score, directions), *arrays, order=order - 1)
        check_derivatives(gradient(score), *arrays, order=order - 1)


def check_batch(function, flags, *arrays):
    size = len(arrays[flags.index(True)])
    pairs = list(zip(map(np.asarray, arrays), flags, strict=True))
    elements = [[np.asarray(a[at]) if on else a for a, on in pairs] for at in range(size)]
    plain = graph_of(function, *elements[0])
    expected = zip(*(interpret(plain, element) for element in elements), strict=True)
    for found, wanted in zip(run(mapped(function, flags), *arrays), expected, strict=True):
        np.testing.assert_allclose(found, np.stack(wanted), rtol=1e-12, atol=1e-13, strict=True)


def stacked(arrays, flags):
    """Three elements near these arguments. Integer arrays are rolled."""

    def vary(array, at):
        if array.dtype.kind in "fc":
            return array * (1 - 0.21 * at) + 0.03 * at
        return np.roll(array, at)

    pairs = zip(map(np.asarray, arrays), flags, strict=True)
    return [np.stack([vary(a, at) for at in range(3)]) if on else a for a, on in pairs]


def check_batches(function, *arrays):
    """With each argument batched alone, and with all of them."""
    count = len(arrays)
    choices = [tuple(at == chosen for at in range(count)) for chosen in range(count)]
    for flags in dict.fromkeys([*choices, (True,) * count]):
        check_batch(function, list(flags), *stacked(arrays, flags))


def normal(*shape, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape))
