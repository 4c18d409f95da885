"""Builds graphs by hand, and compares the CPU back end with the interpreter on them."""

import numpy as np

from numfuse.backends.cpu.backend import CPU
from numfuse.backends.reference import Reference
from numfuse.ir.graph import Graph, Region, building, emit
from numfuse.ir.types import INDEX_SCALAR, ArrayType
from numfuse.ir.verifier import verify
from numfuse.ops import build
from numfuse.ops.control import Loop, index_parameter


def trace(function, arguments, writes=None, dynamic=()):
    """The graph of `function` and its arguments. Lengths in `dynamic` become run-time values."""
    with building(Graph(writes=writes or {})) as graph:
        sizes = {length: graph.parameter(INDEX_SCALAR) for length in dynamic}
        for size in sizes.values():
            size.low = 0
        shapes = [[sizes[n].dim if n in sizes else n for n in item.shape] for item in arguments]
        pairs = zip(shapes, arguments, strict=True)
        results = function(*(graph.parameter(ArrayType(tuple(s), a.dtype)) for s, a in pairs))
        graph.results = list(results) if isinstance(results, list | tuple) else [results]
    graph.writes = {result: at + len(sizes) for result, at in graph.writes.items()}
    verify(graph)
    return graph, [*(np.array(length, np.int64) for length in sizes), *arguments]


def assert_close(actual, expected, tolerance):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind in "fc" and tolerance:
        finite = np.abs(expected[np.isfinite(expected)])
        relative = tolerance * float(np.finfo(expected.dtype).eps)
        absolute = relative * float(finite.max(initial=1))
        np.testing.assert_allclose(actual, expected, rtol=relative, atol=absolute)
    else:
        np.testing.assert_array_equal(actual, expected)


def compare(graph, arguments, target=None, tolerance=0):
    """Run both back ends. `tolerance` counts machine epsilons of the largest element."""
    executable = CPU(target).compile(graph)
    wanted = [item.copy() for item in arguments]
    expected = Reference().compile(graph)(wanted)
    for _ in range(2):  # The second call finds the first one's leavings in the workspace.
        given = [item.copy() for item in arguments]
        actual = executable(given)
        for mine, theirs in zip([*actual, *given], [*expected, *wanted], strict=True):
            assert_close(mine, theirs, tolerance)
        for position, result in enumerate(actual):
            if position in graph.writes:
                assert result is given[graph.writes[position]]
            else:
                others = [*given, *actual[:position]]
                assert not any(np.shares_memory(result, other) for other in others)
    return executable


def check(function, *arguments, writes=None, dynamic=(), target=None, tolerance=0):
    return compare(*trace(function, arguments, writes, dynamic), target, tolerance)


def loop(count, body, *initial, growing=()):
    """`body(index, *carried)`, repeated. Carried arrays at `growing` may change their length."""

    def with_lengths(values):
        return [*(build.dim_value(values[at].shape[0]) for at in growing), *values]

    operands = [build.dim_value(count), build.constant(True), *with_lengths(initial)]
    with building(Region()) as region:
        index = index_parameter(region, count)
        lengths = {at: region.parameter(INDEX_SCALAR) for at in growing}
        carried = []
        for at, value in enumerate(initial):
            shape = (lengths[at].dim, *value.shape[1:]) if at in lengths else value.shape
            carried.append(region.parameter(value.type.with_shape(shape)))
        for length in lengths.values():
            length.low = 0
        results = body(index.dim, *carried)
        region.results = [build.constant(True), *with_lengths(results)]
    return emit(Loop(), operands, [region]).results[len(growing) :]
