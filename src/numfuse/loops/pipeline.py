"""Lowers a graph to a loop program, and runs the loop passes in order."""

from __future__ import annotations

from numfuse.ir.graph import Graph
from numfuse.loops.ir.program import Program
from numfuse.loops.lowering.graphs import translate
from numfuse.loops.passes.destinations import redirect_products
from numfuse.loops.passes.epilogues import attach_epilogues
from numfuse.loops.passes.grouping import group
from numfuse.loops.passes.interchange import interchange
from numfuse.loops.passes.parallelisation import parallelise
from numfuse.loops.passes.recurrences import shorten_recurrences
from numfuse.loops.passes.scalarising import scalarise


def lower(graph: Graph) -> Program:
    program = translate(graph, set())
    redirect_products(program)
    group(program)
    scalarise(program.body)
    interchange(program.body)
    parallelise(program)
    interchange(program.body)
    attach_epilogues(program.body)
    shorten_recurrences(program.body)
    return program
