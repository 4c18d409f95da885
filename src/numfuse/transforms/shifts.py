"""Finds the maximums that only keep an exponential in range, as in a softmax or a log-sum-exp.

No result depends on such a value, so what would flow back into it sums to zero.

In `m = max(x); return log(sum(exp(x - m))) + m`, adding `d` to `m` takes `d` from the logarithm and
adds `d` after it. So `m` gets no tangent, and the backward pass need not find where it lies.
"""

from __future__ import annotations

import collections
import heapq
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from numfuse.ir.graph import Node, Region, Value
from numfuse.ir.types import kind_of
from numfuse.ops.elementwise import Cast, Elementwise
from numfuse.ops.reductions import Reduce
from numfuse.ops.tools import without_axes
from numfuse.ops.views import View, Window


class _Shifted(NamedTuple):
    """Adding `d` to the shift adds `rate * d[window]` to a value, or else to its logarithm."""

    rate: int
    is_logarithmic: bool
    window: Window


def cancelled_shifts(region: Region) -> Iterator[Value]:
    """The maximums and minimums, nested ones included, that cancel before they reach a result."""
    users: dict[Value, list[int]] = collections.defaultdict(list)
    for position, node in enumerate(region.nodes):
        if any(kind_of(value.dtype) in "fcO" for value in node.results):
            for value in node.uses:
                users[value].append(position)
        for inner in node.regions:
            yield from cancelled_shifts(inner)
    for value in region.results:
        users[value].append(len(region.nodes))
    for node in region.nodes:
        if node.op.is_reduction and node.op.combiner in ("maximum", "minimum"):
            if _cancels(node.result, region.nodes, users):
                yield node.result


def _cancels(shift: Value, nodes: Sequence[Node], users: Mapping[Value, list[int]]) -> bool:
    responses = {shift: _Shifted(1, False, Window.whole(shift.shape))}
    pending = sorted(users[shift])
    while pending:
        if (position := heapq.heappop(pending)) == len(nodes):
            return False
        if pending and pending[0] == position:
            continue
        node = nodes[position]
        response = _passed_on(node, list(map(responses.get, node.operands)))
        if response is None:
            return False
        if response.rate:
            responses[node.result] = response
            for user in users[node.result]:
                heapq.heappush(pending, user)
    return True


def _passed_on(node: Node, operands: Sequence[_Shifted | None]) -> _Shifted | None:
    """The response of a node's result, if it has that form. An operand's None is no response."""
    found = next(filter(None, operands), None)
    if not found or any(other and other[1:] != found[1:] for other in operands):
        return None
    rates = [operand.rate if operand else 0 for operand in operands]
    match node.op, found.is_logarithmic:
        case View() as view, _:
            return found._replace(window=found.window.then(view.window))
        case Cast(), _:
            return found
        case Reduce("add", axes), True if set(axes) <= set(found.window.repeated_axes):
            return found._replace(window=without_axes(found.window, axes))
        case (Elementwise("exp"), False) | (Elementwise("log"), True):
            return found._replace(is_logarithmic=not found.is_logarithmic)
        case (Elementwise("add"), False) | (Elementwise("multiply"), True):
            return found._replace(rate=rates[0] + rates[1])
        case (Elementwise("subtract"), False) | (Elementwise("divide"), True):
            return found._replace(rate=rates[0] - rates[1])
        case Elementwise("negative"), False:
            return found._replace(rate=-found.rate)
    return None
