"""The target-neutral passes, in the order in which they run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from numfuse.ir.graph import Graph, Node
from numfuse.ir.printer import to_text
from numfuse.ir.verifier import verify
from numfuse.passes.dead_code import remove_dead_code
from numfuse.passes.groups import tabulate_groups
from numfuse.passes.hoisting import hoist
from numfuse.passes.masks import plan_masks
from numfuse.passes.restructure import plan_restructuring
from numfuse.passes.runner import Pass, run_passes, unchanged
from numfuse.passes.selections import plan_selections
from numfuse.passes.simplify import Rewrite, Simplifier
from numfuse.passes.thresholds import split_at_thresholds
from numfuse.passes.versioning import version_loops

_MOST_SWEEPS = 4  # In a row. Each merge of two branches may nest one level deeper.


def optimise(graph: Graph, fast_math: bool = False, made_by: str = "input") -> Graph:
    """A graph with the same parameters, writes and results, which does less work."""
    return run_graph_passes(graph, made_by, optimisations(fast_math))


def run_graph_passes(graph: Graph, made_by: str, passes: Sequence[Pass[Graph]]) -> Graph:
    return run_passes(graph.name, graph, [(made_by, unchanged), *passes], verify, to_text)


def optimisations(fast_math: bool, for_cpu: bool = False) -> list[Pass[Graph]]:
    """Each pass that changes anything simplifies its result.

    Those `for_cpu` rely on its quick scatters, and on its fusion to keep their arrays unstored.
    """

    def first(graph: Graph) -> Graph:
        # Dead results hide simpler control flow from the first sweep.
        has_regions = any(node.regions for node in graph.nodes)
        return simplify(graph, fast_math, sweeps=2 if has_regions else 1)

    def following(graph: Graph, rewrites: Mapping[Node, Rewrite]) -> Graph:
        return simplify(graph, fast_math, rewrites) if rewrites else graph

    def hoisted(graph: Graph) -> Graph:
        new = hoist(graph)
        return graph if new is graph else simplify(remove_dead_code(new), fast_math)

    def tabulated(graph: Graph) -> Graph:
        new = tabulate_groups(graph, fast_math) if for_cpu else graph
        return graph if new is graph else simplify(new, fast_math)

    def copied(graph: Graph, new: Graph) -> Graph:
        return graph if new is graph else simplify(new, fast_math, sweeps=2)

    def split(graph: Graph) -> Graph:
        new = copied(graph, split_at_thresholds(graph))
        return graph if new is graph else hoisted(new)

    return [
        ("simplify", first),
        ("masks", lambda graph: following(graph, plan_masks(graph))),
        ("selections", lambda graph: following(graph, plan_selections(graph, for_cpu))),
        ("restructure", lambda graph: following(graph, plan_restructuring(graph, fast_math))),
        ("hoist", hoisted),
        ("groups", tabulated),
        ("thresholds", split),
        ("version", lambda graph: copied(graph, version_loops(graph))),
    ]


def simplify(
    graph: Graph, fast_math: bool, rewrites: Mapping[Node, Rewrite] | None = None, sweeps: int = 1
) -> Graph:
    """Sweep at least `sweeps` times, and on while a sweep leaves work for the next."""
    for done in range(1, _MOST_SWEEPS + 1):
        simplifier = Simplifier(graph, fast_math, rewrites or {})
        graph, rewrites = remove_dead_code(simplifier.sweep()), None
        if done >= sweeps and not simplifier.unfinished:
            break
    return graph
