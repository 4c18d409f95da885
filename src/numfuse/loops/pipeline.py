"""Lowers a graph to a loop program, and runs the loop passes in order.

Each pass takes a program and returns one that computes the same, and changes neither. The passes
listed here know nothing of the processor. A back end hands in its own, which run next:

    lower(graph, [("unroll", unroll)])

Memory is planned last, since any other pass may add or remove slots.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from numfuse.ir.graph import Graph
from numfuse.loops.ir.printer import with_memory_plan
from numfuse.loops.ir.program import Program
from numfuse.loops.lowering.graphs import translate
from numfuse.loops.passes.copies import propagate_copies
from numfuse.loops.passes.destinations import redirect_products
from numfuse.loops.passes.epilogues import attach_epilogues
from numfuse.loops.passes.grouping import contract_arrays, group
from numfuse.loops.passes.interchange import interchange
from numfuse.loops.passes.memory import plan_memory, sink_reserves
from numfuse.loops.passes.parallelisation import parallelise
from numfuse.loops.passes.pieces import cut_at_borders
from numfuse.loops.passes.scalarising import scalarise
from numfuse.loops.passes.sequential.pivots import split_at_pivots
from numfuse.loops.passes.sequential.recurrences import shorten_recurrences
from numfuse.loops.passes.sequential.wavefronts import skew_loops
from numfuse.loops.verifier import verify
from numfuse.passes.runner import Pass, run_passes, unchanged

PASSES: list[Pass[Program]] = [
    ("lower", unchanged),
    ("cut_at_borders", cut_at_borders),
    ("redirect_products", redirect_products),
    ("group", group),
    ("contract_arrays", contract_arrays),
    ("propagate_copies", propagate_copies),
    ("scalarise", scalarise),
    ("interchange", interchange),
    ("parallelise", parallelise),
    # The loops around new kernels may now move inside them.
    ("interchange", functools.partial(interchange, may_version=True)),
    ("attach_epilogues", attach_epilogues),
    ("split_at_pivots", split_at_pivots),
    ("skew_loops", skew_loops),
    ("shorten_recurrences", shorten_recurrences),
]


def lower(
    graph: Graph,
    target_passes: Sequence[Pass[Program]] = (),
    lane_passes: Sequence[Pass[Program]] = (),
) -> Program:
    """The `lane_passes` get the loops that are no kernels, before any is tuned as scalar code."""
    at = 1 + [name for name, _ in PASSES].index("attach_epilogues") if lane_passes else 0
    last: list[Pass[Program]] = [("sink_reserves", sink_reserves), ("plan_memory", plan_memory)]
    passes = [*PASSES[:at], *lane_passes, *PASSES[at:], *target_passes, *last]
    return run_passes(graph.name, translate(graph, set()), passes, verify, with_memory_plan)
