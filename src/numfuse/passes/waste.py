"""How much is wasted if a node runs although the program would not have reached it.

With `x` of length n, `x[:8] * 2` is *slight*, `np.exp(x)` is *linear* in what is in memory already,
and `np.outer(x, x)` is neither.
"""

from __future__ import annotations

from numfuse.ir.dims import Dim
from numfuse.ir.graph import Node, Value
from numfuse.ir.shapes import at_most
from numfuse.ops.reductions import MatMul

_SLIGHT_WORK = 1 << 12  # In elements: some microseconds, as for a few trips of a loop in Python.
_PASSES = 16


def is_free(node: Node) -> bool:
    """Whether it gives an array that its readers find or generate for themselves."""
    is_view = node.op.reindexes and len(node.operands) == 1
    return (is_view or node.op.is_generated) and node.result.ndim > 0


def _work(node: Node) -> list[Dim]:
    """Sizes, of which the largest is roughly its count of operations."""
    if is_free(node):
        return []
    if isinstance(node.op, MatMul):
        return [node.result.type.size * node.operands[0].shape[-1]]
    if node.regions:
        return [size for inner in node.nested for size in _work(inner)]
    operands = () if node.op.reindexes else node.operands
    return [value.type.size for value in (*operands, *node.results)]


def _repeats(node: Node) -> bool:
    return any(inner.op.trips(inner) for inner in (node, *node.nested))


def is_slight(node: Node, trips: Dim = 0) -> bool:
    """Whether it costs next to nothing, or next to nothing for each of so many trips of a loop."""
    limits = [_SLIGHT_WORK, _SLIGHT_WORK + trips * _PASSES]
    return _is_within(node, limits)


def _is_within(node: Node, limits: list[Dim]) -> bool:
    is_bounded = (any(at_most(size, limit) for limit in limits) for size in _work(node))
    return not _repeats(node) and all(is_bounded)


def _stored(value: Value) -> Dim:
    """The size of the array that a value is a view of."""
    while (node := value.producer) and is_free(node):
        if not node.operands:
            return 1
        value = node.operands[0]
    return value.type.size


def is_linear(node: Node) -> bool:
    sources = [_stored(value) for value in node.uses]
    return _is_within(node, [_SLIGHT_WORK + sum(sources) * _PASSES])
