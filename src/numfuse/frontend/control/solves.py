"""Captures the functions of a linear solve as regions: see `transforms.solves`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from numfuse.frontend.control.subgraphs import Subgraph, spliced
from numfuse.frontend.trace import refuse
from numfuse.ir.graph import Region, Value, values_in
from numfuse.ir.rewrite import Cloner
from numfuse.ops.slopes import at_order, order
from numfuse.transforms import solves

Map = Callable[..., Sequence[Value]]  # From a vector's arrays to another's.
Solver = Callable[..., Sequence[Value]]  # Takes a `Map`, and then the right-hand side.


def _captured(function: Map, like: Sequence[Value]) -> Region:
    subgraph = Subgraph()
    parameters = list(map(subgraph.parameter, like))
    subgraph.capture(lambda: (function(*parameters), None))
    subgraph.require_no_changes("a linear solve that is differentiated")
    sizes = values_in(size for value in subgraph.region.results for size in value.shape)
    if any(size.region is subgraph.region for size in sizes):
        raise refuse("a solver returns an array whose size depends on the data", "fix its size")
    return subgraph.region


def transposing(matvec: Map) -> Map:
    """The product with the transpose of a square matrix."""

    def vecmat(*vector: Value) -> Sequence[Value]:
        product = _captured(matvec, vector)
        with spliced():
            return solves.transposed_product(lambda *x: Cloner().inline(product, x), vector)

    return vecmat


def solved(
    matvec: Map,
    b: Sequence[Value],
    first: Solver,
    solve: Solver,
    transpose_solve: Solver | None,
    is_symmetric: bool = False,
) -> Sequence[Value]:
    """`first(matvec, *b)`, whose derivatives come from the other two solvers."""
    if order.get() is None:
        return first(matvec, *b)
    product = _captured(matvec, b)

    def region(solver: Solver, given: Map) -> Region:
        with at_order(0):
            return _captured(lambda *side: solver(given, *side), b)

    asked = region(first, matvec)
    if solve is first:
        again = Region(asked.parameters, asked.nodes, asked.results[: len(b)])
        again = Cloner().region(again)
    else:
        again = region(solve, matvec)
    if is_symmetric:
        transposed: Region | None = again
    else:
        transposed = transpose_solve and region(
            lambda *x: transpose_solve(*x)[: len(b)], transposing(matvec)
        )
    with spliced():
        return solves.linear_solve(solves.System(product, asked, again, transposed), b)
