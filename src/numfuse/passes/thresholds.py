"""Index-set splitting: cuts a loop where a test of its counter changes its answer.

A row of the knapsack table tests `weight <= c` in every iteration, and checks an index under that
branch. As two loops, neither has the branch, the check moves out, and both can use vectors:

    for c in range(weight): new[c] = old[c]
    for c in range(weight, n): new[c] = max(old[c], old[c - weight] + value)

The same rids an inner loop with bounds read from data of the test that wraps a negative index.
Only small innermost loops are cut, once.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Effect, Graph, Node, Region, Value, building, emit, values_in
from numfuse.ir.rewrite import Cloner
from numfuse.ir.types import INDEX_SCALAR
from numfuse.ops import build
from numfuse.ops.control import Loop, index_parameter
from numfuse.ops.elementwise import Elementwise
from numfuse.passes.emitter import uniform
from numfuse.passes.hoisting import may_wrap

_LARGEST_COPIED = 60  # Nodes.


class _Threshold(NamedTuple):
    test: Value
    start: Dim  # The moving side at the first iteration. It goes up or down by one in each.
    step: int
    limit: Value  # The other side.
    reach: int  # How far the moving side must pass the limit to change the answer: 0 or 1.
    holds_first: bool

    def cut(self, count: Dim, convert: Cloner) -> Dim:
        """The number of iterations before the change. Clamping first keeps it from overflowing."""
        first = convert.dim(self.start) - self.step * self.reach
        ends = (first, first + count) if self.step == 1 else (first - count, first)
        limit = dims.minimum(dims.maximum(convert.value(self.limit).dim, ends[0]), ends[1])
        return (limit - first) * self.step


def split_at_thresholds(graph: Graph) -> Graph:
    """The same graph if no loop is cut. Otherwise the new one is left to be simplified."""
    plans = {node: plan for node in graph.walk() if node.op.trips(node) and (plan := _plan(node))}
    return _Splitter(plans).graph(graph) if plans else graph


def _plan(loop: Node) -> _Threshold | None:
    (body,), (count, *conditions) = loop.regions, loop.op.controls(loop)
    nodes = list(body.walk())
    if not all(map(uniform, conditions)) or len(nodes) > _LARGEST_COPIED or loop.calls_host:
        return None
    if any(node.op.trips(node) for node in nodes) or any(map(_changes_size, body.parameters)):
        return None
    is_ragged = any(map(_is_read_in_a_loop, values_in([count.dim])))
    tests = {
        node.operands[0]
        for node in body.nodes
        if (node.regions and node.effect is Effect.CHECK)
        or (is_ragged and node.op.choices(node) and node.result.type == INDEX_SCALAR)
    }
    found = [plan for test in tests if (plan := _threshold(test, body))]
    return found[0] if len(found) == 1 else None


def _changes_size(carried: Value) -> bool:
    return any(size.region is carried.region for size in values_in(carried.shape))


def _is_read_in_a_loop(value: Value) -> bool:
    is_element = value.producer is not None and value.producer.op.reindexes
    return is_element and not isinstance(value.region, Graph)


def _is_exact(value: Value) -> bool:
    return value.type == INDEX_SCALAR and not may_wrap(value)


def _threshold(test: Value, body: Region) -> _Threshold | None:
    match test.producer:
        case Node(Elementwise("less" | "less_equal" as name), [left, right]):
            is_left = left.region is body
            moving, limit = (left, right) if is_left else (right, left)
        case _:
            return None
    if limit.region is body or not (_is_exact(moving) and _is_exact(limit)):
        return None
    step, start = dims.split(moving.dim, body.parameters[0])
    if step not in (1, -1) or any(value.region is body for value in values_in([start])):
        return None
    holds_first = is_left == (step == 1)
    reach = int(holds_first == (name == "less_equal"))
    return _Threshold(test, start, 1 if step == 1 else -1, limit, reach, holds_first)


class _Splitter(Cloner):
    def __init__(self, plans: dict[Node, _Threshold]) -> None:
        super().__init__()
        self._plans = plans
        self._answers: dict[Node | None, bool] = {}

    def visit(self, node: Node) -> Sequence[Value]:
        if node in self._answers:
            return [build.constant(self._answers[node])]
        if not (plan := self._plans.get(node)):
            return self.copy(node).results
        (old,), (total, proceed, *state) = node.regions, self.values(node.operands)
        count = dims.maximum(total.dim, 0)
        cut = plan.cut(count, self)
        for start, length, is_first in ((0, cut, True), (cut, count - cut, False)):
            self._answers[plan.test.producer] = plan.holds_first == is_first
            with building(Region()) as body:
                index = index_parameter(body, length)
                carried = [self.parameter(value, body) for value in old.parameters[1:]]
                body.results = self.inline(old, [build.dim_value(start + index.dim), *carried])
            state = list(emit(Loop(), [build.dim_value(length), proceed, *state], [body]).results)
        return self.adopt(node.results, state)
