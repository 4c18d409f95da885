"""Turns reductions of `x[mask]`, and `x[mask] = g(x[mask])`, into selects that compact nothing.

`x[mask]` is captured as a gather at `nonzero(mask)`, which has to be stored before it is read. If
all the work on it is pointwise, that work can be done on every row instead, in one fused loop:

    sum(x[mask] ** 2)               sum(select(mask, x ** 2, 0))
"""

from __future__ import annotations

import functools
from dataclasses import replace

from numfuse.ir import dims
from numfuse.ir.graph import Graph, Node, Region, Value
from numfuse.ops.build import as_view, unreshaped
from numfuse.ops.indexing import Gather, Nonzero, Scatter
from numfuse.ops.reductions import Reduce, identity
from numfuse.ops.views import View, Window
from numfuse.passes import windows
from numfuse.passes.simplify import Rewrite, Simplifier
from numfuse.passes.users import LARGEST_REDONE, redo


def plan_masks(graph: Graph) -> dict[Node, Rewrite]:
    nodes = list(graph.walk())
    counts = {node.op.count for node in nodes if isinstance(node.op, Nonzero)}
    rewrites: dict[Node, Rewrite] = {}
    loops: dict[Region, Node | None] = {graph: None}  # The innermost one around each region.
    for region in (regions := list[Region]([graph])) if counts else ():
        for node in region.nodes:
            regions += node.regions
            loops.update(
                dict.fromkeys(node.regions, node if node.op.trips(node) else loops[region])
            )
    for node in nodes if counts else ():
        match node:
            case Node(Reduce(combine, [0, *_]), [root]) if root.shape[0] in counts:
                if root.dtype.kind == "c" and combine != "add":
                    continue  # No complex number leaves every product unchanged.
                selection, finish = _Selection(root, None), _reduce
            case Node(Scatter(combine), [base, root, positions]) if _is_masking(positions, base):
                selection, finish = _Selection(root, positions), _scatter
            case _:
                continue
        # A mask from outside a loop is compacted once, after which each pass may be short.
        if selection.trace() and loops[selection.positions.region] is loops[node.result.region]:
            rewrites[node] = functools.partial(finish, node, combine, selection)
    return rewrites


def _is_masking(positions: Value, base: Value) -> bool:
    match positions.producer:
        case Node(Nonzero(), [mask]):
            return mask.shape[0] == base.shape[0]
    return False


class _Selection:
    """Elementwise work on the rows that one mask selects, which could be done on all rows."""

    def __init__(self, root: Value, positions: Value | None) -> None:
        self.root = root
        self._found = {positions} if positions else set()
        self._work: set[Node] = set()

    @property
    def positions(self) -> Value:
        (only,) = self._found
        return only

    def trace(self) -> bool:
        """Find the work, and say whether all of it fits."""
        pending = [self.root]
        while pending and len(self._work) <= LARGEST_REDONE:
            match node := pending.pop().producer:
                case Node(Gather(), [base, positions]) if _is_masking(positions, base):
                    self._found.add(positions)
                case Node(View() as view, [base]) if _repeats_a_row(view.window, base):
                    pass
                case Node(op, operands) if op.is_pointwise and not op.may_fail(node):
                    pending += () if node in self._work else operands
                    self._work.add(node)
                case _:
                    return False
        return not pending and len(self._found) == 1

    def expand(self, simplifier: Simplifier, unravels: bool = False) -> tuple[Value, Value]:
        """The mask and the work, each with a row for every row of the array.

        If it `unravels`, the rows lie along the axes that the mask had before it was flattened.
        """
        assert self.positions.producer
        out, mask = simplifier.out, simplifier.value(self.positions.producer.operands[0])
        mask = unreshaped(mask) if unravels and unreshaped(mask).ndim > 1 else mask
        shape = (*mask.shape, *map(simplifier.dim, self.root.shape[1:]))
        moved: list[dims.Dim] = [0, *map(dims.axis, range(mask.ndim, len(shape)))]

        def leaf(value: Value) -> Value:
            assert value.producer
            base, view = simplifier.value(value.producer.operands[0]), as_view(value)
            if view is None:
                return base if mask.ndim == 1 else out.reshape(unreshaped(base), shape)
            return out.view(base, Window.of(shape, list(map(simplifier.dim, view[1].at(moved)))))

        work = redo(simplifier, self.root, self._work, leaf)
        return out.view(mask, Window.of(shape, list(map(dims.axis, range(mask.ndim))))), work


def _repeats_a_row(window: Window, base: Value) -> bool:
    # With nothing selected the view is empty, and may lie anywhere.
    row = Window((1, *window.shape[1:]), window.index)
    return 0 not in windows.used_axes(window.index) and windows.lies_inside(row, base.shape)


def _reduce(node: Node, combine: str, selection: _Selection, simplifier: Simplifier) -> Value:
    out, (mask, work) = simplifier.out, selection.expand(simplifier, unravels=True)
    assert isinstance(node.op, Reduce)
    extra = work.ndim - selection.root.ndim
    op = replace(node.op, axes=(*range(extra), *(axis + extra for axis in node.op.axes)))
    neutral = out.fill(work.shape, identity(combine, work.dtype), work.dtype)
    return out.make(op, out.select(mask, work, neutral))


def _scatter(node: Node, combine: str, selection: _Selection, simplifier: Simplifier) -> Value:
    out, (mask, work) = simplifier.out, selection.expand(simplifier)
    base = simplifier.value(node.operands[0])
    if combine != "set":
        work = out.apply(combine, base, work)
    return out.select(mask, work, base)
