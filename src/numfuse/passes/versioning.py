"""Splits a loop in two, so that its steady state carries no tag.

In `best = inf` and then `for stamp in stamps: best = min(best, stamp)`, the tag says whether `best`
is still the float. Once it is 0, for an int64, it stays 0. So one copy of the loop runs until then,
which is mostly one iteration, and a second runs the rest with the tag as a constant. Only innermost
loops are copied, so the code at most doubles.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from numfuse.ir import dims
from numfuse.ir.graph import Graph, Node, Region, Value, building, emit
from numfuse.ir.rewrite import Cloner
from numfuse.ir.types import BOOL_SCALAR, INDEX, INDEX_SCALAR, TAG, Array, ArrayType
from numfuse.ops import build
from numfuse.ops.control import FOREVER, Loop, index_parameter
from numfuse.ops.elementwise import Elementwise
from numfuse.passes.dead_code import may_never_end
from numfuse.passes.emitter import uniform

_TAG_SCALAR = ArrayType((), TAG)
_LARGEST_COPIED = 400  # Nodes. In a longer body, a tag costs too little to matter.


def version_loops(graph: Graph) -> Graph:
    """The same graph if no loop is split. Otherwise the new one is left to be simplified."""
    plans: dict[Node, set[Value]] = {}
    _plan(graph, plans, in_parallel_loop=False)
    return _Versioner(plans).graph(graph) if plans else graph


def runs_through(loop: Node) -> bool:
    _, *conditions = loop.op.controls(loop)
    return all(map(uniform, conditions)) and not may_never_end(loop)


def _plan(region: Region, plans: dict[Node, set[Value]], in_parallel_loop: bool) -> None:
    for node in region.nodes:
        is_vectorised = in_parallel_loop
        if node.op.trips(node):
            is_vectorised &= runs_through(node) and not _has_own_count(node)
            # Vectors across an outer loop need the inner one to have one count in every lane.
            is_worth_it = not is_vectorised and _tests_a_tag(node)
            if (tags := _settling(node)) and (is_worth_it or _settles_at_once(node, tags)):
                plans[node] = tags
            is_vectorised |= runs_through(node) and all(value.ndim for value in node.results)
        for inner in node.regions:
            _plan(inner, plans, is_vectorised)


def _tests_a_tag(loop: Node) -> bool:
    """A tag that is only passed on costs next to nothing, and lanes can accumulate it."""
    users = (node for node in loop.regions[0].walk() if not node.op.choices(node))
    return any(value.type == _TAG_SCALAR for node in users for value in node.operands)


def _has_own_count(loop: Node) -> bool:
    """Whether the count is made in the region around the loop, and so varies with it."""
    count, region = loop.operands[0], loop.results[0].region if loop.results else None
    return any(getattr(symbol, "region", None) is region for symbol in dims.symbols(count.dim))


def _settles_at_once(loop: Node, tags: set[Value]) -> bool:
    following = (carry.following for carry in loop.op.carries(loop) if carry.parameter in tags)
    is_constant = all(uniform(value) is not None for value in following)
    return is_constant and dims.nonnegative(loop.operands[0].dim - 1)


def _settling(loop: Node) -> set[Value]:
    """The carried tags that stay 0 once they all are, if the loop is worth a second copy."""
    (body,) = loop.regions
    following = {carry.parameter: carry.following for carry in loop.op.carries(loop)}
    tags = {value for value in following if value.type == _TAG_SCALAR}
    nodes = list(body.walk()) if tags else []
    if len(nodes) > _LARGEST_COPIED or loop.calls_host:
        return set()
    if any(node.op.trips(node) for node in nodes):
        return set()
    while tags:
        known: dict[Value, Array | None] = dict.fromkeys(tags, np.zeros((), TAG))
        _propagate(body, known)
        kept = {tag for tag in tags if known.get(following[tag], uniform(following[tag])) == 0}
        if kept == tags:
            break
        tags = kept
    return tags


def _propagate(region: Region, known: dict[Value, Array | None]) -> None:
    """Note the scalars that follow from constants and from those that are known."""

    def contents(value: Value) -> Array | None:
        return known.get(value, uniform(value))

    def chosen(condition: Value, if_true: Value, if_false: Value) -> Array | None:
        truth, a, b = map(contents, (condition, if_true, if_false))
        if truth is not None:
            return a if truth else b
        return a if a is not None and b is not None and a.tobytes() == b.tobytes() else None

    for node in region.nodes:
        if node.regions:  # A branch, since the loop is innermost.
            for side in node.regions:
                _propagate(side, known)
            for result, sources in node.sources().items():
                known[result] = chosen(*node.op.controls(node), *sources)
        elif node.op.choices(node) and not node.result.ndim:
            known[node.result] = chosen(*node.operands)
        elif isinstance(node.op, Elementwise) and node.result.type == BOOL_SCALAR:
            found = [one for one in map(contents, node.operands) if one is not None]
            decisive = {"bitwise_and": False, "bitwise_or": True}.get(node.op.name)
            if len(found) == len(node.operands):
                known[node.result] = np.asarray(node.op.reference(*found))
            elif found and bool(found[0]) is decisive:
                known[node.result] = found[0]


class _Versioner(Cloner):
    def __init__(self, plans: dict[Node, set[Value]]) -> None:
        super().__init__()
        self._plans = plans

    def visit(self, node: Node) -> Sequence[Value]:
        if node not in self._plans:
            return self.copy(node).results
        carried = node.regions[0].parameters[1:]
        tags = [at for at, value in enumerate(carried) if value in self._plans[node]]
        *state, done, proceed = self._unsettled(node, tags)
        return self.adopt(node.results, self._settled(node, tags, state, done, proceed))

    def _unsettled(self, loop: Node, tags: Sequence[int]) -> Sequence[Value]:
        """The state when the tags are all 0, the iterations so far, and whether to go on."""

        def is_open(state: Sequence[Value]) -> Value:
            return build.any_of(*(build.apply("not_equal", state[at], 0) for at in tags))

        (old,), (count, proceed, *initial) = loop.regions, self.values(loop.operands)
        with building(Region()) as body:
            index, *carried = (self.parameter(value, body) for value in old.parameters)
            body.parameter(INDEX_SCALAR)
            body.parameter(BOOL_SCALAR)
            again, *state = self.inline(old, [index, *carried])
            done = build.dim_value(index.dim + 1)
            body.results = [build.all_of(again, is_open(state)), *state, done, again]
        starts = build.all_of(proceed, is_open(initial))
        operands = [count, starts, *initial, build.constant(0, INDEX), proceed]
        *state, done, again = emit(Loop(), operands, [body]).results
        done.low, done.high = 0, dims.maximum(count.dim, 0)
        return [*state, done, proceed if runs_through(loop) else again]

    def _settled(
        self, loop: Node, tags: Sequence[int], state: Sequence[Value], done: Value, proceed: Value
    ) -> Sequence[Value]:
        """The rest of the loop. If a tag is not 0, then no iteration is left."""
        (old,) = loop.regions
        count = FOREVER if may_never_end(loop) else self.value(loop.operands[0]).dim - done.dim
        with building(Region()) as body:
            index = index_parameter(body, count)
            carried = [self.parameter(value, body) for value in old.parameters[1:]]
            given = [
                build.constant(0, TAG) if at in tags else one for at, one in enumerate(carried)
            ]
            again, *following = self.inline(old, [build.dim_value(done.dim + index.dim), *given])
            for at in tags:
                following[at] = carried[at]
            body.results = [again, *following]
        return emit(Loop(), [build.dim_value(count), proceed, *state], [body]).results
