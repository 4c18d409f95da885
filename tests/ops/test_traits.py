"""What operations say of themselves, and that passes need no more than that."""

import numpy as np
import pytest

from numfuse.ir.graph import Graph, Primitive, building, primitive
from numfuse.ir.rewrite import by_op
from numfuse.ir.types import BOOL_SCALAR, INDEX_SCALAR, ArrayType
from numfuse.ops import build
from numfuse.ops.control import If
from numfuse.ops.elementwise.markers import Barrier, Marker
from numfuse.passes.hoisting import hoist

VECTOR = ArrayType((8,), np.dtype(float))


@primitive
class Halve(Primitive):
    def infer(self, operand):
        return operand


@primitive
class TotalHalve(Halve):
    is_total = True


@pytest.mark.parametrize(("op", "is_hoisted"), [(Halve(), False), (TotalHalve(), True)])
def test_an_unknown_operation_passes_a_check_only_if_it_says_that_it_may(op, is_hoisted):
    with building(Graph()) as graph:
        x, count = graph.parameter(VECTOR), graph.parameter(INDEX_SCALAR)

        def step(index, total):
            build.check(build.apply("less", build.reduce("add", total), 9), ValueError, "too large")
            return [build.add(total, op(x))]

        graph.results = list(build.repeat(count.dim, [x], step))
    (loop,) = (node for node in hoist(graph).walk() if node.op.trips(node))
    assert all(node.op != op for node in loop.nested) == is_hoisted


def test_a_view_may_fail_unless_it_provably_lies_inside():
    with building(Graph()) as graph:
        x, start = graph.parameter(VECTOR), graph.parameter(INDEX_SCALAR)
        nodes = [build.slice_axis(x, 0, first, 4).producer for first in (4, 5, start.dim)]
    assert [node.op.may_fail(node) for node in nodes] == [False, True, True]


def test_branches_and_loops_describe_their_flows():
    with building(Graph()) as graph:
        x, y, flag = map(graph.parameter, (VECTOR, VECTOR, BOOL_SCALAR))
        (chosen,) = build.branch(flag, lambda: [x], lambda: [y])
        (last,) = build.repeat(3, [chosen], lambda index, value: [build.add(value, y)])
    branch, loop = chosen.producer, last.producer
    assert branch.sources() == {chosen: [x, y]}
    assert (list(branch.op.controls(branch)), branch.op.trips(branch)) == ([flag], None)
    (carry,) = loop.op.carries(loop)
    assert loop.sources() == {carry.parameter: [chosen, carry.following], last: [carry.parameter]}
    assert loop.op.trips(loop).limit.dim == 3


def test_a_rule_serves_subclasses_and_can_be_overridden():
    class Namer:
        @by_op
        def name(self, node):
            return "other"

        @name.register(Marker, If)
        def special(self, node, op):
            return op.title

    class Shouter(Namer):
        def special(self, node, op):
            return op.title.upper()

    with building(Graph()) as graph:
        Halve()(Barrier()(graph.parameter(VECTOR)))
    assert [Namer().name(node) for node in graph.nodes] == ["barrier", "other"]
    assert [Shouter().name(node) for node in graph.nodes] == ["BARRIER", "other"]
