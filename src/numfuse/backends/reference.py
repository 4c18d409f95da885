"""The back end that interprets a graph with NumPy."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from numfuse.backends.protocol import Executable
from numfuse.ir.changes import with_snapshots, write_back
from numfuse.ir.graph import Graph
from numfuse.ir.interpreter import interpret
from numfuse.ir.types import Array
from numfuse.passes.versions import partly_written


class Reference:
    unwinds = True

    def __init__(self, fast_math: bool = False) -> None:
        """The interpreter rounds in one way only."""

    def interpret(self, graph: Graph, arguments: Sequence[Array]) -> list[Array]:
        return interpret(graph, arguments)

    def compile(self, graph: Graph) -> Executable:
        partial = partly_written(graph)

        def run(arguments: Sequence[Array]) -> Sequence[Array]:
            given = with_snapshots(arguments, partial)
            results = [np.array(result, order="C") for result in self.interpret(graph, given)]
            for result, parameter in graph.writes.items():
                write_back(arguments[parameter], given[parameter], results[result])
                results[result] = arguments[parameter]
            return results

        return run

    def as_text(self, graph: Graph, stage: str) -> str:
        raise ValueError(f"the reference back end has no stage {stage!r}: use graph or optimized")
