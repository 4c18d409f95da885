"""Plans how a program stores only to those elements of an argument that NumPy would write.

Each version of an argument (see `passes.versions`) is made in place, in the argument's own
memory. An element that a version passes on is then never stored: `in_place.py` sees to that.

Where that fails or would be slow, as for a stencil in a loop, a version is *moved* to other memory.
The graph is then lowered again with that argument *isolated*: the program works from a snapshot of
it, and at the end stores the elements that differ from the snapshot.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import TypeAlias

from numfuse.ir import dims
from numfuse.ir.exits import FrameState, Stores
from numfuse.ir.graph import Graph, Node, Region, Value, reachable
from numfuse.ir.shapes import offset_of
from numfuse.loops.ir.expressions import Slot
from numfuse.loops.ir.reasons import StoreReason
from numfuse.loops.lowering.fusion import Fusion, prefix_source
from numfuse.ops.build import as_view
from numfuse.ops.control import Loop
from numfuse.ops.effects import HostCall
from numfuse.ops.views import Reshape, Update, View, Window
from numfuse.passes import windows
from numfuse.passes.versions import ElementFlow, is_partial

# A strided parameter that is only read, and a region that works from a copy: see `packing.py`.
Packed: TypeAlias = tuple[Value, Region]


class Arguments:
    """Arguments are known by their positions, or *homes*."""

    def __init__(
        self, graph: Graph, fusion: Fusion, isolated: Collection[int], packed: Collection[Packed]
    ) -> None:
        self.isolated, self.packed = isolated, packed
        self.snapshots = {graph.parameters[home]: home for home in sorted(isolated)}
        # What this lowering finds that the next has to add to those.
        self.moved: set[int] = set()
        self.reread: set[Packed] = set()
        self.views: dict[Slot, Value] = {}  # The strided parameters.
        self.vacated: set[Value] = set()  # Versions that were copied out, to make way for the next.
        # An update whose operand is an edited copy of its window stores what differs from this.
        self.originals: dict[Node, Value] = {}
        self.pinned: set[Value] = set()  # The same views. Their slots are never passed on.
        self.repeated: set[Node] = set()  # The nodes inside loops.
        self._homes: dict[Value, set[int]] = {}
        self._fusion = fusion
        if graph.writes:
            self._elements, self._bits = ElementFlow(graph, False), ElementFlow(graph, True)
            for result, home in graph.writes.items():
                if home not in isolated:
                    self._plan(home, graph.parameters[home], graph.results[result])
            for node in graph.walk():
                if isinstance(node.op, Loop) and node not in self.repeated:
                    self.repeated.update(node.regions[0].walk())

    def homes(self, value: Value, heir: Value | None = None) -> set[int]:
        """The arguments that the value is a version of, and passes on to `heir`."""
        own = self._homes.get(value, set())
        return own & self._homes.get(heir, set()) if heir else own

    def with_originals(self, exit: Node) -> Node:
        """An exit whose frame state has the snapshots too, if Python is to store from it."""
        state, homes = exit.op.state, tuple(self.snapshots.values())
        if not (state and homes) or isinstance(state.restore, Stores):
            return exit
        longer = FrameState(state.restore, state.count + len(homes), homes)
        op = dataclasses.replace(exit.op, state=longer)  # type: ignore[type-var]
        return dataclasses.replace(exit, op=op, operands=(*exit.operands, *self.snapshots))

    def _plan(self, home: int, parameter: Value, result: Value) -> None:
        versions = self._elements.versions(parameter, result)
        for value in set(self._bits.versions(parameter, result)).difference(versions):
            if is_partial(value) and value.dtype != parameter.dtype:
                self.moved.add(home)  # It is written through a view with another item size.
        for value in versions:
            self._homes.setdefault(value, set()).add(home)
        pieces = self._bits.descendants(parameter).difference(versions)
        for node in dict.fromkeys(value.producer for value in versions):
            match node:
                case Node(HostCall()):
                    self.moved.add(home)
                case Node(Loop(), [_, _, *initial]):
                    self._store(home, *initial)
                case Node(Update(combine="set") as op, [base, _]):
                    self._store(home, base)
                    self._find_original(home, node, op, pieces)
                case Node(op, [base, *_]) if op.updates_base:
                    self._store(home, base)

    def _store(self, home: int, *operands: Value) -> None:
        """A version that is to be taken over has to be in memory first."""
        for value in map(prefix_source, operands):
            if home in self.homes(value):
                self._fusion.store(value, StoreReason.ASSIGNMENT)

    def _find_original(self, home: int, node: Node, op: Update, pieces: set[Value]) -> None:
        """In `row = a[i].copy(); edit(row); a[i] = row`, find the view that `row` started as."""
        base, update = node.operands
        sources = self._bits.ancestors(update, pieces)
        for view in sources:
            if not (read := as_view(view)) or not _starts_alike(*read, base, op):
                continue
            path = reachable([view], lambda old: set(self._bits.heirs[old]).intersection(sources))
            plain = self._elements.descendants(view)
            edits = list(filter(is_partial, path))
            if not edits or (all(map(self._fusion.is_inlined, path)) and plain.issuperset(edits)):
                continue  # The update's own expression shows what it keeps.
            if _is_same_window(*read, base, op) and view.region in (update.region, base.region):
                self._fusion.store(view, StoreReason.SNAPSHOT)
                self.originals[node] = view
                self.pinned.add(view)
            else:
                self.moved.add(home)


def _starts_alike(source: Value, window: Window, base: Value, update: Update) -> bool:
    """Whether a view is of the base, with the size and the first element of the update's window."""
    if dims.product(window.shape) != dims.product(update.shape):
        return False
    if offset_of(source.shape, window.start) != offset_of(base.shape, update.window.start):
        return False
    while _unshaped(base) is not _unshaped(source):
        match base.producer:
            case Node(Update() as earlier, [base, _]):
                if not windows.are_disjoint(earlier.window, update.window):
                    return False
            case _:
                return False
    return True


def _unshaped(value: Value) -> Value:
    match value.producer:
        case Node(Reshape(), [source]):
            return source
        case Node(View() as view, [source]) if windows.is_reshape(view.window, source.shape):
            return _unshaped(source)
    return value


def _is_same_window(source: Value, window: Window, base: Value, update: Update) -> bool:
    """Whether a view has the elements of the update's window, in the same order."""
    alike = window if window.shape == update.shape else windows.reshaped(window, update.shape)
    return (alike and offset_of(source.shape, alike.index)) == offset_of(base.shape, update.index)
