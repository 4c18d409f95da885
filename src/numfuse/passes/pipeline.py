"""The target-neutral passes, in the order in which they run."""

from __future__ import annotations

from collections.abc import Mapping

from numfuse.ir.graph import Graph, Node
from numfuse.passes.dead_code import remove_dead_code
from numfuse.passes.dumping import Observer, unobserved
from numfuse.passes.hoisting import hoist
from numfuse.passes.masks import plan_masks
from numfuse.passes.restructure import plan_restructuring
from numfuse.passes.simplify import Recipe, Simplifier
from numfuse.passes.versioning import version_loops

_MOST_SWEEPS = 4  # In a row. Each merge of two branches may nest one level deeper.


def optimise(graph: Graph, fast_math: bool = False, after: Observer = unobserved) -> Graph:
    """A graph with the same parameters, writes and results, which does less work."""
    # Dead results hide simpler control flow from the first sweep.
    has_regions = any(node.regions for node in graph.nodes)
    graph = after("simplify", simplify(graph, fast_math, sweeps=2 if has_regions else 1))
    if recipes := plan_masks(graph):
        graph = after("masks", simplify(graph, fast_math, recipes))
    if recipes := plan_restructuring(graph, fast_math):
        graph = after("restructure", simplify(graph, fast_math, recipes))
    hoisted = after("hoist", hoist(graph))
    if hoisted is not graph:
        graph = after("simplify", simplify(remove_dead_code(hoisted), fast_math))
    if (versioned := version_loops(graph)) is not graph:
        graph = after("version", simplify(versioned, fast_math, sweeps=2))
    return graph


def simplify(
    graph: Graph, fast_math: bool, recipes: Mapping[Node, Recipe] | None = None, sweeps: int = 1
) -> Graph:
    """Sweep at least `sweeps` times, and on while a sweep leaves work for the next."""
    for done in range(1, _MOST_SWEEPS + 1):
        simplifier = Simplifier(graph, fast_math, recipes or {})
        graph, recipes = remove_dead_code(simplifier.sweep()), None
        if done >= sweeps and not simplifier.unfinished:
            break
    return graph
