"""Checks that a graph is well formed."""

from __future__ import annotations

from collections.abc import Iterable

from numfuse.ir.graph import Graph, Region, Value, bind_results, values_in
from numfuse.ir.printer import to_text
from numfuse.ir.types import INDEX_SCALAR, GraphError, require


def verify(graph: Graph) -> None:
    """Raise GraphError, with the graph's text, unless scopes and types are all in order."""
    try:
        _verify_region(graph, set())
        for result, parameter in graph.writes.items():
            fits = graph.results[result].type == graph.parameters[parameter].type
            require(fits, f"result {result} does not fit parameter {parameter}")
    except GraphError as error:
        error.add_note(to_text(graph))
        raise


def _verify_region(region: Region, visible: set[Value]) -> None:
    defined: list[Value] = []

    def use(values: Iterable[Value], user: str) -> None:
        require(visible.issuperset(values), f"{user} uses a value that is not in scope")

    def define(value: Value) -> None:
        require(value not in visible and value.region is region, "a value is defined twice")
        sizes = list(values_in(value.shape))
        use(sizes, f"the type {value.type}")
        require(all(size.type == INDEX_SCALAR for size in sizes), "a size is no int64 scalar")
        visible.add(value)
        defined.append(value)

    for parameter in region.parameters:
        define(parameter)
    for node in region.nodes:
        name = type(node.op).__name__
        use([*node.operands, *node.op.dim_values], name)
        require(node.op.runs_regions == bool(node.regions), f"{name}'s regions")
        for inner in node.regions:
            _verify_region(inner, visible)
        declared = node.op.result_types(node.operands, node.regions)
        expected = [bind_results(type, node.results) for type in declared]
        require(expected == [value.type for value in node.results], f"{name}'s result types")
        for value in node.results:
            define(value)
    use(region.results, "a return")
    visible.difference_update(defined)
