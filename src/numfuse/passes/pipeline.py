"""The target-neutral passes, in the order in which they run."""

from __future__ import annotations

from numfuse.ir.graph import Graph


def optimise(graph: Graph, fast_math: bool = False) -> Graph:
    return graph
