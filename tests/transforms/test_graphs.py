"""The transforms give lean graphs, and batch by vectorising wherever that is safe."""

import numpy as np
import pytest
from transforms.kit import (
    check_batch,
    gradient,
    graph_of,
    growing_loop,
    mapped,
    nodes_of,
    normal,
    opaque,
    prefix,
    region_of,
    run,
    store,
    total,
    while_loop,
)

from numfuse.errors import CaptureError
from numfuse.ir import dims
from numfuse.ir.graph import Region, building, emit, located
from numfuse.ir.location import Location
from numfuse.ops import build
from numfuse.ops.build import apply, multiply
from numfuse.ops.control import If, Loop, index_parameter
from numfuse.ops.elementwise import Elementwise
from numfuse.ops.reductions import MatMul
from numfuse.ops.tools import row
from numfuse.ops.views import Concatenate, Update, Window
from numfuse.transforms.reverse import vjp

X, AT = normal(5, 2), np.array([2, 0, 3])


def test_a_shared_matrix_gets_one_product():
    def function(x, weights):
        return total(apply("exp", MatMul()(x, build.broadcast(weights, (4, 5, 2)))))

    graph = graph_of(gradient(function), normal(4, 3, 5), X)
    shapes = [node.result.shape for node in nodes_of(graph, MatMul)]
    assert sorted(shapes[1:]) == [(5, 2), (12, 5)]
    assert [node.op.name for node in nodes_of(graph, Elementwise)].count("exp") == 1


def test_slices_that_tile_are_joined():
    def function(x):
        return total(multiply(build.slice_axis(x, 1, 1, 1), build.slice_axis(x, 1, 0, 1)))

    graph = graph_of(gradient(function), X)
    assert len(nodes_of(graph, Concatenate)) == 1
    assert not nodes_of(graph, Update)


def test_a_pullback_can_be_batched_for_a_jacobian():
    def function(x):
        def step(_, y):
            return multiply(build.slice_axis(y, 0, 1, 2, -1), build.constant([0.5, 0.25]))

        return while_loop(lambda y: apply("greater", total(y), 1), [x], step)

    def jacobian(x, basis):
        _, pullback = vjp(region_of(function, [x]), [x], [True])
        return [*mapped(lambda way: pullback([way]), [True])(basis), *pullback([row(basis, 0)])]

    found, first = run(jacobian, np.ones(2), np.eye(2))
    np.testing.assert_array_equal(found, [[0, 0.5], [0.25, 0]])
    np.testing.assert_array_equal(first, found[0])


def indexing(x, at):
    window = Window.of((2, 2), (at.dim + dims.axis(1), dims.minimum(at.dim // 2, 1)))
    read = [row(x, at.dim), row(x, at.dim + 1, 1), build.view(x, window)]
    return [*read, store(x, [at.dim], row(x, 4)), build.dim_value(2 * at.dim - 1)]


@pytest.mark.parametrize("base", [X, normal(3, 5, 2)])
def test_a_batched_index_is_vectorised(base):
    flags = [base.ndim == 3, True]
    check_batch(indexing, flags, base, AT)
    assert not nodes_of(graph_of(mapped(indexing, flags), base, AT), Loop)


def test_a_harmless_branch_is_vectorised():
    def function(x):
        return build.branch(apply("less", row(x, 0), 0), lambda: [row(x, 1)], lambda: [total(x)])

    check_batch(function, [True], X)
    assert not nodes_of(graph_of(mapped(function, [True]), X), Loop | If)


def test_a_guarded_read_stays_in_range():
    def function(x, at):
        return build.branch(apply("less", at, 5), lambda: [row(x, at.dim)], lambda: [row(x, 0)])

    check_batch(function, [False, True], X, np.array([1, 50]))


def test_unbatched_work_stays_unbatched():
    def function(x, at):
        return multiply(total(prefix(x, at.dim)), total(apply("exp", x)))

    check_batch(function, [False, True], X, AT)
    graph = graph_of(mapped(function, [False, True]), X, AT)
    assert [node.result.shape for node in graph.nodes if node.op == Elementwise("exp")] == [(5, 2)]


def test_nested_batches_of_run_time_size():
    def function(x):
        twice = mapped(mapped(lambda y: apply("sin", y), [True]), [True])
        return twice(prefix(x, opaque(3)))

    np.testing.assert_array_equal(run(function, X)[0], np.sin(X[:3]))


def test_a_batched_stack_grows_along_its_first_axis():
    def function(x):
        return total(growing_loop(3, x, lambda _, y: build.concatenate([y, prefix(y, 1)], 0)))

    check_batch(function, [True], X)
    graph = graph_of(mapped(function, [True]), X)
    assert [node.op.axis for node in nodes_of(graph, Concatenate)] == [0]


def test_ragged_results_are_refused_at_their_line():
    here = Location("model.py", 7, "head")

    def function(x, at):
        with located(lambda: here):
            return prefix(x, at.dim)

    with pytest.raises(CaptureError, match="shape differs") as caught:
        run(mapped(function, [False, True]), X, AT)
    assert caught.value.where == here


def test_a_batched_size_can_start_a_stack():
    def function(x, at):
        size = build.add(at, 1)
        with building(Region()) as body:
            index = index_parameter(body, 2)
            length = body.parameter(index.type)
            part = body.parameter(x.type.with_shape((length.dim, 2)))
            body.results = [build.constant(True), length, apply("sin", part)]
        heads = [build.dim_value(2), build.constant(True), size]
        return total(emit(Loop(), [*heads, prefix(x, size.dim)], [body]).results[1])

    check_batch(function, [False, True], X, AT)
