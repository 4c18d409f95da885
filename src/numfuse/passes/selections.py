"""Turns a sort of which only a slice is read into a selection.

Finding the five smallest of a row takes one or two passes, where sorting it takes a dozen:

    sort(x)[:, 1:5]                 extremes<5 smallest>(x)[:, 1:5]
    y[argsort(x)][::-1][:3]         y[extremes<3 largest, order>(x)][::-1]

A sorted row is one of the arrangements that a partition may give, so a partition is treated alike.
A narrow slice from the middle of a long row needs only a partition around it, and one rank of
many short rows comes from a sorting network.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Sequence
from dataclasses import dataclass

from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Graph, Node, Primitive, Value
from numfuse.ir.shapes import at_most, static_size
from numfuse.ir.sizes import follow_inputs
from numfuse.ir.types import INDEX, replaced
from numfuse.ops.build import slice_window, unreshaped
from numfuse.ops.indexing import Gather
from numfuse.ops.reductions import ArgSort, Extremes, Partition, Sort
from numfuse.ops.reductions.ranks import OrderStatistic
from numfuse.ops.views import Concatenate, View, Window
from numfuse.passes.simplify import Rewrite, Simplifier
from numfuse.passes.users import Users, find_users

_MOST_OF_UNKNOWN = 4096  # So many still count as few, in a row of run-time length.
_SHARE = 4  # Selecting more than this share of a long row takes as long as sorting it.
_SHORT_ROW = 64
_FEWEST_ROWS, _WIDEST_SLICE, _MOST_WIRES = 512, 3, 256  # For networks, which take long to compile.


def plan_selections(graph: Graph, has_networks: bool) -> dict[Node, Rewrite]:
    sorts = [node for node in graph.walk() if isinstance(node.op, Sort | ArgSort | Partition)]
    users = find_users(graph) if sorts else {}
    rewrites: dict[Node, Rewrite] = {}
    for sort in sorts:
        dtype = sort.operands[0].dtype
        if (dtype.kind in "iu" or dtype.char in "fd") and (slices := _slices(sort, users)):
            ways = [*[_by_networks] * has_networks, _at_ends, _to_run_time_rank, _in_middle]
            plan = next(filter(None, (way(sort, slices) for way in ways)), {})
            if rewrites.keys().isdisjoint(plan):
                rewrites |= plan
    return rewrites


@dataclass(frozen=True)
class _Slice:
    """A view of a sort's result, or of what a `gather` picks in that order."""

    view: Node
    window: Window
    axis: int  # Of the viewed array, along which the ranks lie.
    gather: Node | None

    @property
    def any_rank(self) -> Dim:
        return self.window.at(self.window.any_position())[self.axis]

    def corner(self, is_highest: bool) -> Dim | None:
        """The lowest or highest rank that it reads, if it reads any."""
        rank = self.window.start[self.axis]
        for at, size in enumerate(self.window.shape):
            if not isinstance(step := self.window.steps(at)[self.axis], int):
                return None
            rank += step * (size - 1) * ((step > 0) == is_highest)
        return rank

    def ranks(self, length: int) -> range:
        """From the lowest that it reads to the highest. It is empty unless those are static."""
        low, high = self.corner(False), self.corner(True)
        if isinstance(low, int) and isinstance(high, int) and low >= 0 and high < length:
            return range(low, high + 1)
        return range(0)

    def of_part(self, part: Value, start: Dim, simplifier: Simplifier) -> Value:
        """The same elements, from an array that has only the ranks from `start` on."""
        sizes = tuple(map(simplifier.dim, self.window.shape))
        index = tuple(map(simplifier.dim, self.window.index))
        return simplifier.out.view(
            part, Window(sizes, replaced(index, self.axis, index[self.axis] - start))
        )


def _slices(sort: Node, users: Users) -> list[_Slice]:
    """All that reads a sort, or nothing if some reader is no view."""
    order, found = sort.result, []
    for user in users[order]:
        is_gather = isinstance(user, Node) and user.op == Gather() and user.operands[0] is not order
        gather = user if isinstance(user, Node) and is_gather else None
        for view in users[gather.result] if gather else [user]:
            if not (isinstance(view, Node) and isinstance(view.op, View)):
                return []
            found.append(_Slice(view, view.op.window, order.ndim - 1, gather))
    return sorted(found, key=lambda item: item.view.result.serial)


def _fewest(distance: Dim, most: int) -> int | None:
    """The least number, up to `most`, that a distance from the end of a row provably is below."""
    if not at_most(distance + 1, most):
        return None
    return bisect.bisect_left(range(most), True, 1, key=lambda n: at_most(distance + 1, n))


def _is_stable(sort: Node) -> bool:
    return isinstance(sort.op, Sort | ArgSort) and sort.op.stable


def _gives_order(sort: Node) -> bool:
    assert isinstance(sort.op, Sort | ArgSort | Partition)
    return sort.op.gives_order


def _by_networks(sort: Node, slices: Sequence[_Slice]) -> dict[Node, Rewrite]:
    """For a few ranks of many short rows, as in the median of each window."""
    (rows, *_), (*stack, length) = sort.operands, sort.result.shape
    if _is_stable(sort) and rows.dtype.kind == "f":
        return {}  # Zeros of either sign are the only ties that can be told apart.
    if _gives_order(sort) or at_most(dims.product(stack), _FEWEST_ROWS - 1):
        return {}
    if not isinstance(length, int) or length > _SHORT_ROW:
        return {}
    spans = [item.ranks(length) for item in slices if not item.gather]
    if len(spans) < len(slices) or not all(0 < len(span) <= _WIDEST_SLICE for span in spans):
        return {}
    source = unreshaped(rows)  # The axes of a window need not be stored as one.
    if source.shape[: len(stack)] != tuple(stack) or not static_size(source.shape[len(stack) :]):
        source = rows
    ops = {at: OrderStatistic(at, source.ndim - len(stack)) for span in spans for at in span}

    def read(item: _Slice, span: range, simplifier: Simplifier) -> Value:
        out, shape = simplifier.out, (*map(simplifier.dim, stack), 1)
        found = [out.reshape(out.make(ops[at], simplifier.value(source)), shape) for at in span]
        joined = found[0] if len(span) == 1 else out.make(Concatenate(item.axis), *found)
        return item.of_part(joined, span.start, simplifier)

    pairs = zip(slices, spans, strict=True)
    reads = {item.view: functools.partial(read, item, span) for item, span in pairs}
    ahead = functools.partial(_ahead, sort, list(ops.values()), source)
    return {sort: ahead, **reads} if len(ops) * length <= _MOST_WIRES else {}


def _ahead(sort: Node, ops: Sequence[Primitive], rows: Value, simplifier: Simplifier) -> Value:
    """What replaces a sort is made in its place. Each slice finds it again, even inside a loop."""
    for op in ops:
        simplifier.out.make(op.map_dims(simplifier.dim), simplifier.value(rows))
    return simplifier.out.make(sort.op, *simplifier.values(sort.operands))  # Nothing reads it.


def _at_ends(sort: Node, slices: Sequence[_Slice]) -> dict[Node, Rewrite]:
    """For slices that each stay within a static distance of one end."""
    length, most = sort.result.shape[-1], _MOST_OF_UNKNOWN
    if isinstance(length, int):
        most = length - 1 if length <= _SHORT_ROW else length // _SHARE
    counts: dict[bool, int] = {}
    ends: list[bool] = []
    for item in slices:
        rank = item.any_rank
        options = {False: _fewest(rank, most), True: _fewest(length - 1 - rank, most)}
        if not (found := [(count, end) for end, count in options.items() if count]):
            return {}
        count, is_largest = min(found)
        if not isinstance(length, int) and at_most(length, _SHARE * count):
            return {}  # Only the row's own bound keeps the slice so near the end.
        counts[is_largest] = max(count, counts.get(is_largest, 0))
        ends.append(is_largest)
    # With ties in no fixed order, one element might turn up at both ends.
    stable = _is_stable(sort) or (len(counts) > 1 and _gives_order(sort))
    ops = {
        end: Extremes(dims.minimum(count, length), end, _gives_order(sort), stable)
        for end, count in counts.items()
    }
    pairs = zip(slices, ends, strict=True)
    reads = {item.view: functools.partial(_read, sort, ops[end], item) for item, end in pairs}
    return {sort: functools.partial(_ahead, sort, list(ops.values()), sort.operands[0]), **reads}


def _to_run_time_rank(sort: Node, slices: Sequence[_Slice]) -> dict[Node, Rewrite]:
    """For one slice from an end to a rank that the program computes, as in `[:k]`."""
    item, length = slices[0], sort.result.shape[-1]
    low, high = item.corner(False), item.corner(True)
    if len(slices) > 1 or item.view.result.region is not sort.result.region:
        return {}
    if low is None or high is None:
        return {}
    for is_largest, near, count in (
        (False, low, high + 1),
        (True, length - 1 - high, length - low),
    ):
        if at_most(near, _SHORT_ROW) and not follow_inputs([count]):
            count = dims.minimum(dims.maximum(count, 0), length)
            op = Extremes(count, is_largest, _gives_order(sort), _is_stable(sort))
            return {item.view: functools.partial(_read, sort, op, item)}
    return {}


def _in_middle(sort: Node, slices: Sequence[_Slice]) -> dict[Node, Rewrite]:
    length = sort.result.shape[-1]
    if isinstance(sort.op, Partition) or _is_stable(sort) or not isinstance(length, int):
        return {}
    if not all(spans := [item.ranks(length) for item in slices]):
        return {}
    first, last = min(span[0] for span in spans), max(span[-1] for span in spans)

    def partition(simplifier: Simplifier) -> Value:
        out, rows = simplifier.out, simplifier.value(sort.operands[0])
        ends = (out.fill(rows.shape[:-1], rank, INDEX) for rank in (first, last))
        return out.make(Partition(_gives_order(sort)), rows, *ends)

    return {sort: partition} if _SHARE * (last - first + 1) <= length else {}


def _read(sort: Node, op: Extremes, item: _Slice, simplifier: Simplifier) -> Value:
    out = simplifier.out
    found = out.make(op.map_dims(simplifier.dim), simplifier.value(sort.operands[0]))
    shape, count = simplifier.type(sort.result.type).shape, found.shape[-1]
    start = shape[-1] - count if op.is_largest else 0
    if item.gather:
        part, (base, *indexes) = slice_window(shape, item.axis, start, count), item.gather.operands
        parts = [
            found if at is sort.result else out.view(simplifier.value(at), part) for at in indexes
        ]
        found = out.make(Gather(), simplifier.value(base), *parts)
    return item.of_part(found, start, simplifier)
