"""Finds the arithmetic by which a loop *compounds* an int, so that it soon outgrows 64 bits.

    product *= i                  a product that feeds itself
    a, b = b, a + b               a sum that feeds both its terms
    h = (h * 31 + c) % 2**61      a modulus that leaves no room for the product

Counters and running totals do not compound. Nor does an int that is kept small: by a modulus of
32 bits, by being an index, or by a comparison that ends its loop, as `2 * root + 1` is in a heap.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator

from numfuse.ir.graph import Node, Region, Value
from numfuse.ir.types import INDEX_SCALAR
from numfuse.ops import build
from numfuse.ops.control import Loop
from numfuse.ops.elementwise import Elementwise

_SUMS, _PRODUCTS = ("add", "subtract"), ("multiply", "left_shift", "power")
_REDUCTIONS, _MIXES = ("remainder", "bitwise_and"), ("bitwise_or", "bitwise_xor", "negative")
_ORDERS = ("less", "less_equal", "greater", "greater_equal")
_SMALL_MODULUS = 2**32
_Edges = dict[Value, list[Value]]


def _name(node: Node) -> str | None:
    return node.op.name if isinstance(node.op, Elementwise) else None


def _closure(edges: _Edges, starts: Iterable[Value]) -> set[Value]:
    pending = list(found := set(starts))
    for value in pending:
        pending += (new := set(edges.get(value, ())) - found)
        found |= new
    return found


def _growing_sources(node: Node) -> Iterable[Value]:
    """The operands that make its result large, if they are."""
    if _name(node) in _REDUCTIONS:
        known = (one for one in map(build.known, node.operands) if one is not None)
        return () if any(0 <= one <= _SMALL_MODULUS for one in known) else node.operands
    return node.operands if _name(node) in (*_SUMS, *_PRODUCTS, *_MIXES) else node.op.choices(node)


def _limited(nodes: list[Node]) -> Iterator[Value]:
    """The ints whose size a loop's end, or a check of an index, depends on."""
    sources: _Edges = collections.defaultdict(list)
    for node in nodes:
        for result in node.results:
            sources[result] += node.op.controls(node) if node.regions else node.operands
        for source, target in node.op.flows(node) if node.regions else ():
            sources[target].append(source)
    tests = [node.regions[0].results[0] for node in nodes if isinstance(node.op, Loop)]
    tests += [node.operands[0] for node in nodes if node.op.raises is IndexError and node.operands]
    for value in _closure(sources, tests):
        if (test := value.producer) and _name(test) in _ORDERS:
            if all(not one.ndim and build.known(one) != 0 for one in test.operands):
                for one in test.operands:
                    yield from (one, *(one.producer.op.dim_values if one.producer else ()))


def compounding(graph: Region) -> set[Node]:
    nodes = list(graph.walk())
    ints = [node for node in nodes if [one.type for one in node.results] == [INDEX_SCALAR]]
    flows = [flow for node in nodes if node.regions for flow in node.op.flows(node)]
    flows += [(one, node.result) for node in ints for one in _growing_sources(node)]
    targets: _Edges = collections.defaultdict(list)
    sources: _Edges = collections.defaultdict(list)
    for source, target in flows:
        targets[source].append(target)
        if not (target.producer and _name(target.producer) in _REDUCTIONS):
            sources[target].append(source)
    loops = (node.regions[0] for node in nodes if isinstance(node.op, Loop))
    carried = _closure(targets, (one for body in loops for one in body.parameters[1:]))
    limited = _closure(sources, _limited(nodes))

    def compounds(node: Node) -> bool:
        fed = _closure(targets, node.results)
        if sum(one in fed for one in node.operands) <= (_name(node) in _SUMS):
            return False
        return node.result not in _closure(targets, fed & limited)

    arithmetic = (node for node in ints if _name(node) in (*_SUMS, *_PRODUCTS))
    return {node for node in arithmetic if node.result in carried and compounds(node)}
