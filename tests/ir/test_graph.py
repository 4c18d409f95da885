"""The printer, the verifier, the cloner and the interpreter."""

import numpy as np
import pytest

from numfuse.ir.graph import Graph, Region, building, emit
from numfuse.ir.interpreter import interpret
from numfuse.ir.printer import to_text
from numfuse.ir.rewrite import Cloner
from numfuse.ir.types import BOOL_SCALAR, INDEX, INDEX_SCALAR, ArrayType, GraphError
from numfuse.ir.verifier import verify
from numfuse.ops import build
from numfuse.ops.control import If
from numfuse.ops.sources import DimValue


def example():
    with building(Graph()) as graph:
        size, flag = graph.parameter(INDEX_SCALAR), graph.parameter(BOOL_SCALAR)
        x = graph.parameter(ArrayType((size.dim + 1,), INDEX))
        graph.results = list(build.branch(flag, lambda: [build.add(x, 2)], lambda: [x]))
    graph.writes[0] = 2
    return graph


TEXT = """\
graph main(%0: int64, %1: bool, %2: int64[%0 + 1]):
  %3: int64[%0 + 1] = if(%1)
    region():
      %4: int64 = constant<2>
      %5: int64[%0 + 1] = view<[%0 + 1], []>(%4)
      %6: int64[%0 + 1] = elementwise<add>(%2, %5)
      return %6
    region():
      return %2
  return %3
  write %3 to %2
"""


def test_a_graph_and_its_copy_print_alike():
    copy = Cloner().graph(example())
    verify(copy)
    assert to_text(example()) == to_text(copy) == TEXT


def test_a_node_uses_the_values_in_its_regions_and_types():
    graph = example()
    assert set(graph.nodes[0].uses) == set(graph.parameters)


def test_dimensions_wrap_around_as_int64_does():
    with building(Graph()) as graph:
        graph.results = [DimValue(graph.parameter(INDEX_SCALAR).dim + 1)()]
    assert interpret(graph, [np.array(2**63 - 1)]) == [-(2**63)]


def leak(graph):
    graph.results = graph.nodes[0].regions[0].results


def reorder(graph):
    graph.nodes[0].regions[0].nodes.reverse()


def repeat(graph):
    graph.nodes *= 2


def retype(graph):
    graph.results[0].type = INDEX_SCALAR


def misdirect(graph):
    graph.writes[0] = 0


def drop_size(graph):
    graph.parameters.reverse()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (leak, "a return uses a value that is not in scope"),
        (reorder, "Elementwise uses a value that is not in scope"),
        (repeat, "defined twice"),
        (retype, "If's result types"),
        (misdirect, "does not fit parameter 0"),
        (drop_size, "the type .* uses a value that is not in scope"),
    ],
)
def test_the_verifier_rejects(damage, message):
    graph = example()
    damage(graph)
    with pytest.raises(GraphError, match=message):
        verify(graph)


def test_operands_that_do_not_fit_are_refused_at_once():
    with building(Graph()) as graph:
        number, flag = graph.parameter(INDEX_SCALAR), graph.parameter(BOOL_SCALAR)
        with pytest.raises(GraphError, match="add of"):
            build.add(number, flag)
        with pytest.raises(GraphError, match="a branch's results"):
            emit(If((INDEX_SCALAR,)), [flag], [Region(results=[number]), Region(results=[flag])])
