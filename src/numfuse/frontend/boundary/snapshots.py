"""Records, ahead of each place where a call may end, what it has changed so far: see `ir.exits`.

A snapshot must cost nothing in a call that goes on. So it only names values that exist anyway, and
leaves to Python, after the exception, the work of choosing among them and of making views.

Between two exits, most of a large state stays as it is. So an object that holds only numbers,
arrays and other inputs gets a `_Piece` of its own, which later snapshots use until it changes.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from types import CellType
from typing import Any, NamedTuple

import numpy as np

from numfuse.errors import CaptureError
from numfuse.frontend import budget
from numfuse.frontend.boundary.arrays import ArrayInput
from numfuse.frontend.boundary.fetchers import Fetch
from numfuse.frontend.boundary.inputs import Inputs, Mutable
from numfuse.frontend.boundary.outputs import Outputs
from numfuse.frontend.control.indivisible import is_indivisible_here
from numfuse.frontend.decisions import Topic
from numfuse.frontend.values.reconstruction import Rebuild, Run, Shared
from numfuse.frontend.values.storage import Cell
from numfuse.frontend.values.tracers import TracedArray, TracedScalar
from numfuse.ir.changes import store_changes
from numfuse.ir.devices import DeviceArray
from numfuse.ir.exits import Contents, Restore, Stores
from numfuse.ir.graph import Node, Value, emit
from numfuse.ir.types import Array
from numfuse.ops.effects import Snapshot

_VALUE_STEPS = 2  # What a value that is in no piece costs, in the budget's steps.
_LEAVES = (TracedScalar, int, float, complex, str, np.generic, type(None))


@dataclass(frozen=True, eq=False)
class _Piece:
    """The change to one object, and how many operands it reads."""

    change: Rebuild
    count: int


def _store_pieces(pieces: Sequence[_Piece], start: int, run: Run) -> None:
    """Their operands follow one another, from `start` on."""
    for piece in pieces:
        piece.change(Run(run.arrays[start : start + piece.count], run.inputs, run.built))
        start += piece.count


class _Known(NamedTuple):
    """An object as a snapshot found it, with the piece for that, unless it was unchanged."""

    layout: Hashable
    contents: list[Any]
    piece: _Piece | None
    values: Sequence[Value]


@dataclass(frozen=True, eq=False)
class WriteBack:
    """Gives the caller's arrays their contents, and its objects their changes."""

    arrays: Sequence[tuple[Fetch, Contents]]
    changes: Sequence[Rebuild]
    refusal: CaptureError | None  # Why the objects' changes cannot be made, if so.

    def __call__(
        self,
        values: Sequence[Array],
        items: Sequence[Any],
        originals: Mapping[Fetch, Array] | None = None,
    ) -> None:
        """`originals` has what some of the arrays held when the call began."""
        run = Run(values, items)
        # A value may lie in the memory of another of the caller's arrays, so those come last.
        found = [
            (stored, stored(items), contents.among(values)) for stored, contents in self.arrays
        ]
        moves = [(one, old, np.array(new)) for one, old, new in found if not _lies_in(old, new)]
        for change in self.changes:
            change(run)
        for stored, old, new in moves:
            if isinstance(old, DeviceArray):
                old.assign(new)
            else:
                store_changes(old, np.array((originals or {}).get(stored, old), new.dtype), new)
        if refusal := self.refusal:
            message = f"the changes made before this exception are lost, because {refusal.message}"
            raise CaptureError(message, refusal.where, refusal.hint)


def _lies_in(home: Array | DeviceArray, contents: Array) -> bool:
    return isinstance(home, np.ndarray) and home.ctypes.data == contents.ctypes.data


class _Changes(Outputs):
    """As `Outputs`, but it emits no work on arrays."""

    def contents(self, cell: Cell) -> Contents:
        """As `Cell.read`."""
        if not cell.links:
            return Contents(self._place(cell.value))
        twins = [(flag, twin.value) for twin, flag in cell.newer_twins() if twin.dirty]
        newer = tuple((self._place(flag), self._place(value)) for flag, value in reversed(twins))
        return Contents(self._place(cell.value), newer)

    def _place(self, value: Value) -> int:
        return self.operand(value).position

    def number(self, key: int) -> int:
        return key  # The same in every piece, so that what two objects share is made once.

    def new_memory(self, cell: Cell) -> Rebuild:
        contents, memory = self.contents(cell), Shared(id(cell))
        memory.rebuild = lambda run: contents.among(run.arrays).copy()
        return memory

    def may_pack(self, planes: Sequence[Any]) -> bool:
        return False

    def is_alone(self, item: TracedArray, shown: Any) -> bool:
        return False


class Snapshots:
    """The snapshots of one attempt at capture."""

    def __init__(self, inputs: Inputs, is_draft: bool) -> None:
        self._inputs, self._is_draft = inputs, is_draft
        self._taken: list[tuple[Node, Collection[Cell]]] = []  # Each with the arrays that it holds.
        self._known: dict[int, _Known] = {}  # By the object's position.

    def delays_errors(self) -> bool:
        """Whether an exception of capture is left to the run, since something comes before it."""
        has_changes = self._changed_arrays() or any(self._changes(_Changes(self._inputs)))
        return bool(has_changes) or any(node.effect for node in self._inputs.trace.root.nodes)

    def are_dear(self) -> bool:
        """Whether taking them has been most of the attempt's work."""
        return sum(len(node.operands) for node, _ in self._taken) > 2 * self._inputs.trace.nodes

    def _changed_arrays(self) -> dict[Cell, ArrayInput]:
        return {
            cell: item
            for cell, item in self._inputs.arrays.items()
            if cell.value is not item.parameter
            or (cell.links and any(twin.dirty for twin, _ in cell.newer_twins()))
        }

    def _changes(self, deconstructor: _Changes) -> tuple[Sequence[Rebuild], Sequence[_Known]]:
        inputs, pieces, others = self._inputs, [], []
        for mutable in inputs.mutable:
            stand_in = inputs.stand_ins[mutable[0]]  # Assigning to a cell goes through no hook.
            if id(stand_in) in inputs.trace.touched or type(stand_in) is CellType:
                if (known := self._find(mutable)) is None:
                    others.append(mutable)
                elif known.piece:
                    pieces.append(known)
        changes = deconstructor.changes(others)
        if changes:
            deconstructor.finish_arrays()
        return changes, pieces

    def _find(self, mutable: Mutable) -> _Known | None:
        position = mutable[0]
        layout, items = self._inputs.state(position)
        if (contents := self._contents(items)) is None:
            return None
        old = self._known.get(position)
        if old and old.layout == layout and len(old.contents) == len(contents):
            if all(map(operator.is_, old.contents, contents)):
                return old
        deconstructor = _Changes(self._inputs)
        change = deconstructor.edits(mutable)
        deconstructor.finish_arrays()
        piece = _Piece(change, len(deconstructor.values)) if change else None
        known = _Known(layout, contents, piece, deconstructor.values)
        # A value that was emitted for the piece belongs to the region that is open now.
        if set(map(id, known.values)) <= set(map(id, contents)):
            self._known[position] = known
        return known

    def _contents(self, items: Sequence[Any]) -> list[Any] | None:
        """All that a piece for these items depends on. None if other objects have a say in it."""
        inputs, contents = self._inputs, []
        for item in items:
            if id(item) in inputs.positions:
                contents.append(item)
            elif isinstance(item, TracedArray):
                cell = item.cell
                is_copied = (
                    cell.links or cell.objection or inputs.trace.decisions[Topic.TRACKS_ADDRESSES]
                )
                if is_copied or cell.is_swapped:
                    return None
                contents += item.identity, cell, cell.value  # The array would hold its cell.
            elif isinstance(item, _LEAVES):
                contents += item, getattr(item, "value", None)
            else:
                return None
        return contents

    def take(self, starts_iteration: bool = False) -> None:
        if self._is_draft:
            return
        cells = self._changed_arrays()
        record = functools.partial(self._record, cells, starts_iteration)
        try:
            deconstructor = _Changes(self._inputs)
            changes, pieces = self._changes(deconstructor)
            if cells or changes or pieces or self._taken:
                record(deconstructor, changes, pieces, None)
        except CaptureError as refusal:  # It matters only to a call that ends here.
            record(_Changes(self._inputs), (), (), refusal.with_traceback(None))

    def _record(
        self,
        cells: dict[Cell, ArrayInput],
        starts_iteration: bool,
        deconstructor: _Changes,
        changes: Sequence[Rebuild],
        objects: Sequence[_Known],
        refusal: CaptureError | None,
    ) -> None:
        arrays = [(item, deconstructor.contents(cell)) for cell, item in cells.items()]
        if pieces := [known.piece for known in objects if known.piece]:
            changes = [
                functools.partial(_store_pieces, pieces, len(deconstructor.values)),
                *changes,
            ]
        values = deconstructor.values + [value for known in objects for value in known.values]
        budget.spend(self._inputs.trace, len(values) + _VALUE_STEPS * len(deconstructor.values))
        restore = self._restore(arrays, changes, refusal) if arrays or changes or refusal else None
        snapshot = Snapshot(restore, starts_iteration, is_indivisible_here())
        self._taken.append((emit(snapshot, values), cells))

    def _restore(
        self,
        arrays: Sequence[tuple[ArrayInput, Contents]],
        changes: Sequence[Rebuild],
        refusal: CaptureError | None,
    ) -> Restore:
        return WriteBack([(item.stored, contents) for item, contents in arrays], changes, refusal)

    def _in_graph(self) -> list[tuple[Node, Collection[Cell]]]:
        """A recursion has copies of those that were taken, which have the same operation."""
        held = {id(node.op): cells for node, cells in self._taken}
        nodes = self._inputs.trace.root.walk()
        return [(node, held[id(node.op)]) for node in nodes if id(node.op) in held]

    def protect(self, written: Sequence[ArrayInput]) -> None:
        """Keep each array that the call writes intact wherever it has not been written yet."""
        root = self._inputs.trace.root
        if written:
            root.nodes.insert(0, Node(Snapshot(None), ()))
            self._taken.append((root.nodes[0], ()))
        for node, cells in self._in_graph() if written else ():
            intact: list[Value] = [item.parameter for item in written if item.cell not in cells]
            node.operands = (*node.operands, *intact)


class ExportSnapshots(Snapshots):
    """The caller of an exported function has only arrays, and native code stores to them."""

    def delays_errors(self) -> bool:
        return False  # A function that could only fail is better not exported.

    def _changes(self, deconstructor: _Changes) -> tuple[Sequence[Rebuild], Sequence[_Known]]:
        return (), ()

    def _restore(
        self,
        arrays: Sequence[tuple[ArrayInput, Contents]],
        changes: Sequence[Rebuild],
        refusal: CaptureError | None,
    ) -> Restore:
        position = self._inputs.trace.root.parameters.index  # An export keeps them all.
        return Stores(tuple((position(item.parameter), contents) for item, contents in arrays))

    def stored_cells(self) -> set[Cell]:
        """The arrays that have changed at some exit, even if not by the time of any return."""
        return {cell for _, cells in self._in_graph() for cell in cells}
