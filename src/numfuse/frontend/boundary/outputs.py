"""Builds a call's result, and writes what it changed back into the caller's objects."""

from __future__ import annotations

import collections
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from numfuse.frontend.boundary import memory
from numfuse.frontend.boundary.edits import NOTHING_HELD, Editor, Edits, Held
from numfuse.frontend.boundary.fetchers import Stored
from numfuse.frontend.boundary.inputs import Inputs, Mutable
from numfuse.frontend.boundary.locating import Locator, needs_addresses
from numfuse.frontend.boundary.plain_results import plain_results
from numfuse.frontend.boundary.sharing import Name
from numfuse.frontend.boundary.unread import Partial
from numfuse.frontend.decisions import Topic
from numfuse.frontend.host.effects import intended
from numfuse.frontend.trace import refuse
from numfuse.frontend.values import chosen_views, structures
from numfuse.frontend.values.abstract_values import identical
from numfuse.frontend.values.addresses import address_of, memory_number, serial_of
from numfuse.frontend.values.deconstruction import Deconstructor, Locate, require_constant_keys
from numfuse.frontend.values.reaching import Reach
from numfuse.frontend.values.reconstruction import (
    Applied,
    Constant,
    Input,
    Later,
    Operand,
    Rebuild,
    Run,
    Selected,
    bound,
)
from numfuse.frontend.values.specialisation import prefer_constant
from numfuse.frontend.values.storage import Cell
from numfuse.frontend.values.tracers import UNBOUND, Choice, TracedArray
from numfuse.ir.devices import DeviceArray
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Value
from numfuse.ir.shapes import at_most
from numfuse.ir.types import Array, DType
from numfuse.ops import build
from numfuse.ops.views import Window

_SMALL_BYTES = 1 << 20


@dataclass
class Ending:
    """Ends a run."""

    changes: Sequence[Rebuild]
    result: Rebuild
    rebound: Sequence[tuple[Any, str]] = ()  # The namespaces and names that the changes bind.

    def __call__(self, run: Run) -> Any:
        for change in self.changes:
            change(run)
        return bound(self.result(run))


@dataclass(eq=False)
class Integers:
    items: Sequence[int | Operand]

    def __call__(self, run: Run) -> list[int]:
        return [item if isinstance(item, int) else int(item(run)) for item in self.items]


@dataclass(eq=False)
class View:
    """As `memory.view_at`."""

    base: Rebuild
    offset: Integers
    shape: Integers
    strides: Integers
    dtype: DType
    writeable: bool

    def __call__(self, run: Run) -> Array:
        layout = (self.offset(run)[0], self.shape(run), self.strides(run))
        return memory.view_at(self.base(run), *layout, self.dtype, self.writeable)


class Outputs(Deconstructor):
    """Results that are inputs are those very objects, and views stay views."""

    ends_call = True

    def __init__(self, inputs: Inputs) -> None:
        super().__init__()
        self.inputs = inputs
        self._views: list[tuple[TracedArray, Later]] = []
        self.resized: list[tuple[Any, int]] = []  # Inputs' stand-ins, each with its first length.
        self.changed: list[Any] = []  # The real containers, and the names, that are written back.
        self._rebound: list[tuple[Any, str]] = []
        self._memories: dict[Cell, Rebuild] = {}
        self._locator, self._shows_listed = Locator(), False
        self.resident: list[int] = []  # The results that may stay on a device.
        self.optional: dict[int, int] = {}  # As `Graph.optional`.
        self._reach = Reach()
        self._copied: list[Cell] = []  # Those of `plane`.
        self._packed: list[Cell] = []  # Those of `may_pack`.
        self._contents: dict[Cell, list[int]] = {}  # The results that only its own arrays show.

    def of(self, item: Any) -> Rebuild:
        position = self.inputs.positions.get(id(item))
        if position is not None:
            return Input(position)
        self._reach.enter(id(item.identity if isinstance(item, TracedArray) else item))
        try:
            return super().of(item)
        finally:
            self._reach.leave()

    def option(self, choice: Choice, number: int) -> Rebuild:
        with self._reach.option(choice.tag, number):
            return super().option(choice, number)

    @staticmethod
    def own(array: Rebuild) -> Rebuild:
        return array

    def container(self, item: Any, key: int) -> Rebuild:
        """A set's order depends on its history. Adding its members, or a copy, may repeat it."""
        rebuild = super().container(item, key)
        if isinstance(item, set) and not structures.is_alike(set(structures.members(item)), item):
            if type(item) is set and structures.is_alike((model := item.copy()).copy(), item):
                return Applied(set.copy, [Constant(model)])
            self._leave_set_to_python()
        return rebuild

    def _leave_set_to_python(self) -> None:
        if self.inputs.trace.decisions.may_break:
            raise intended("only Python can give this set its order", "use a list or a dict")

    def array(self, item: TracedArray) -> Rebuild:
        later = Later()
        self._views.append((item, later))
        self._reach.note(item.cell)
        return later

    def plane(self, item: Any, is_copied: bool = False) -> list[Rebuild]:
        if self.is_resident():
            raise refuse("a device cannot hold an array of this dtype", "return plain arrays")
        if not is_copied:
            return [self.of(item)]
        arrays, cells = self.inputs.arrays, [item.cell, *(link.other for link in item.cell.links)]
        self._copied += [] if item.cell in arrays else [item.cell]
        homes = [Input(at) for cell in cells if cell in arrays for at in arrays[cell].positions]
        return [self.of(item.windowed(Window.whole(item.dims))), *homes]

    def may_pack(self, planes: Sequence[Any]) -> bool:
        cells = [plane.cell for plane in planes]
        if self.is_resident() or any(cell.links or cell in self.inputs.arrays for cell in cells):
            return False
        self._packed += cells
        return True

    def _require_apart(self, shown: collections.Counter[Cell]) -> None:
        """Records that are made of copies can share memory with no other result."""
        shown = shown + collections.Counter(self._packed)
        for cell in (*self._copied, *self._packed):
            others = [link.other for link in cell.links if link.other not in self.inputs.arrays]
            if shown[cell] > 1 or any(other in shown for other in others):
                message = "new records leave the function together with a view of them"
                raise refuse(message, "call `.copy()` on the view")

    def finish(self, result: Any) -> Ending:
        rebuild, changes = self.of(result), self.changes()
        self.inputs.require_rows_apart(self.changed)
        self.finish_arrays()
        for doubt in self.lost_views():
            prefer_constant(doubt)
        self._find_optional()
        self.inputs.guard_text_lengths()
        is_copy_shown = self._shows_listed or any(item.cell.objection for item, _ in self._views)
        self.inputs.tables.require_apart({*map(type, self.changed), is_copy_shown and np.ndarray})
        return Ending(changes, rebuild, self._rebound)

    def _find_optional(self) -> None:
        """A large array that some runs do not return needs no memory in those."""
        for cell, positions in self._contents.items():
            sizes = {
                at: self.values[at].type.size * self.values[at].dtype.itemsize for at in positions
            }
            if large := [at for at in positions if not at_most(sizes[at], _SMALL_BYTES)]:
                if build.known(is_read := self._reach.condition(cell)) is None:
                    self.optional.update(dict.fromkeys(large, self.operand(is_read).position))

    def finish_arrays(self) -> None:
        """Settle how each array is rebuilt, now that it is known which of them share memory."""
        shown = collections.Counter(item.cell for item, _ in self._views)
        shown.update(dict.fromkeys(self.inputs.arrays, 2))
        self._require_apart(shown)
        is_located = self._locate_copies(shown)
        is_resident = self.is_resident()
        for item, later in self._views:
            start = len(self.values)
            if is_resident:  # Such arrays have no views.
                self.resident.append(len(self.values))
                later.rebuild = self.operand(item.value)
            elif self.is_alone(item, shown):
                later.rebuild = super().array(item)
            else:
                later.rebuild = self._view(item, shown)
            twins = (twin for twin, _ in item.cell.twins() if twin not in self.inputs.arrays)
            if not (is_resident or is_located or any(twin in shown for twin in twins)):
                self._contents.setdefault(item.cell, []).extend(range(start, len(self.values)))
        if not is_resident and any(item.is_chosen for item, _ in self._views):
            self._unite_chosen()

    def lost_views(self) -> list[Value]:
        """Each is true if the caller gets a copy where NumPy may give a view of another array."""
        shown = dict.fromkeys([*(item.cell for item, _ in self._views), *self.inputs.arrays])
        links = (link for cell in shown for link in cell.links if link.other in shown)
        return list(dict.fromkeys(link.flag for link in links if not (link.exact or link.is_join)))

    def _unite_chosen(self) -> None:
        """Where two views turn out to be one object, the later gives way to the earlier."""
        for at, (item, later) in enumerate(self._views):
            for other, _ in self._views[:at]:
                if is_one := chosen_views.is_same(item, other):
                    later.rebuild = Selected(self.operand(is_one), [later.rebuild, self.of(other)])

    def is_alone(self, item: TracedArray, shown: collections.Counter[Cell]) -> bool:
        """Whether nothing else that the caller gets can share this array's memory."""
        is_only = shown[item.cell] == 1 and item.writeable
        return is_only and not any(twin in shown for twin, _ in item.cell.twins())

    def new_memory(self, cell: Cell) -> Rebuild:
        return self.operand(cell.read())

    def is_resident(self) -> bool:
        """Whether arrays may come from, or stay on, a device or a mesh."""
        has_mesh = self.inputs.trace.mesh is not None
        return has_mesh or any(isinstance(item, DeviceArray) for item in self.inputs.flat.items)

    def _memory(self, cell: Cell, shown: collections.Counter[Cell]) -> Rebuild:
        """The array that holds a cell in this run: the caller's, another result's, or its own."""
        if cell in self.inputs.arrays:
            stored = self.inputs.arrays[cell].stored
            if isinstance(stored, Stored):
                return _transposed(Input(stored.position), stored.order)
            return lambda run: stored(run.inputs)
        if cell not in self._memories:
            own = self.new_memory(cell)
            if cell.is_swapped:
                swap = operator.methodcaller("astype", cell.value.dtype.newbyteorder())
                own = self.once(Applied(swap, [own]))
            older = [
                (self.operand(flag), self._memory(twin, shown))
                for twin, flag in cell.twins()
                if twin.birth < cell.birth and twin in shown
            ]
            for flag, other in reversed(older):
                own = Selected(flag, [own, other])
            self._memories[cell] = own
        return self._memories[cell]

    def _view(self, item: TracedArray, shown: collections.Counter[Cell]) -> Rebuild:
        base = self._memory(item.cell, shown)
        if item.writeable and item.is_whole(item.order):
            axes = tuple(map(int, np.argsort(item.order)))
            is_new_view = item.cell in self.inputs.arrays
            if axes == tuple(range(item.ndim)) and not is_new_view:
                return base
            return _transposed(base, axes)
        if not item.cell.layout_known:  # Its strides are those of its own memory alone.
            base = self.new_memory(item.cell) if item.cell.twins() else self._memories[item.cell]
        offset, shape, strides = map(self._integers, ([item.offset], item.dims, item.byte_strides))
        return View(base, offset, shape, strides, item.visible_dtype, item.writeable)

    def listed_arrays(self) -> Locate:
        self._shows_listed = True
        return self._locator.locate

    def _locate_copies(self, shown: collections.Counter[Cell]) -> bool:
        """Have each array that a join or a dynamic list has copied look for its original first.

        Says whether any does.
        """
        trace, locator, arrays = self.inputs.trace, self._locator, [item for item, _ in self._views]
        if not needs_addresses(arrays, shown, self._shows_listed) or self.is_resident():
            return False
        trace.decisions.require(Topic.TRACKS_ADDRESSES)
        # Now no array is alone in its memory, and parts of one may overlap.
        shown.update([*shown, *(cell for cell, maker in trace.bases.items() if maker.is_open)])
        for cell in [cell for cell in shown if cell in trace.memories]:
            base = self._memory(cell, shown)
            if (given := self.inputs.arrays.get(cell)) and given.order is not None:
                base = Input(given.positions[0])  # With its own axes, and not in memory order.
            locator.memories.append((self._integers([memory_number(cell)]), base))
        for at, (item, later) in enumerate(self._views):
            if item.cell in trace.addresses:
                self._views[at] = item, (copy := Later())
                address, shape = map(self._integers, (address_of(item).fields(), item.dims))
                later.rebuild = locator.finder(address, shape, item.visible_dtype, copy)
                if item.is_whole(item.order):
                    locator.wholes.append(later)
            elif item.is_view and item.identity in trace.serials:
                self._views[at] = item, (view := Later())
                place = self._integers([memory_number(item.cell), serial_of(item), item.offset])
                later.rebuild = locator.numbered(place, view)
        for cell in [cell for cell in shown if cell in trace.addresses]:
            whole, stored = trace.addresses[cell][0], cell.value
            address, shape = map(self._integers, (whole.fields(), stored.shape))
            dtype = stored.dtype.newbyteorder() if cell.is_swapped else stored.dtype
            locator.wholes.append(locator.finder(address, shape, dtype, self._memory(cell, shown)))
        return True

    def _integers(self, sizes: Sequence[Dim]) -> Integers:
        return Integers(
            [n if isinstance(n, int) else self.operand(build.dim_value(n)) for n in sizes]
        )

    def edits(self, mutable: Mutable) -> Edits | None:
        """What has to be stored in one of the caller's objects, if anything."""
        inputs, (position, before, places) = self.inputs, mutable
        if partial := inputs.partial.get(position):
            return self._stores(partial)
        after = structures.split(inputs.stand_ins[position])
        if after[0].items != before[0].items:
            self.resized.append((inputs.stand_ins[position], len(before[1])))
        if after[0] == before[0] and all(map(identical, before[1], after[1])):
            return None
        require_constant_keys(after[0])
        if issubclass(after[0].cls, set) and len({*before[0].items} ^ {*after[0].items}) > 1:
            self._leave_set_to_python()
        editor = Editor(self.of)
        edits = list(editor.container(Input(position), before, places, after))
        self._generalise(editor.replaced)
        self.changed.append(inputs.flat.items[position])
        return Edits(edits)

    def _stores(self, partial: Partial) -> Edits | None:
        if not (stored := partial.changes()):
            return None
        editor, cls = Editor(self.of), type(partial.stand_in)
        edits = [
            editor.part(
                Input(partial.position),
                cls,
                key,
                Held(*partial.known.get(key, NOTHING_HELD)),
                value,
            )
            for key, value in stored.items()
        ]
        self._generalise(editor.replaced)
        self.changed.append(self.inputs.flat.items[partial.position])
        return Edits(edits)

    def changes(self, among: Sequence[Mutable] | None = None) -> list[Rebuild]:
        """What has to be stored in the caller's namespaces, and in all its objects or in these."""
        inputs = self.inputs
        found = map(self.edits, inputs.mutable if among is None else among)
        changes: list[Rebuild] = list(filter(None, found))
        for position, state in inputs.packed.items():
            if not all(map(identical, state, structures.split(inputs.stand_ins[position])[1])):
                raise inputs.unpack(position)
        for position, passed in inputs.passed.items():
            if own := list(passed.changes(self)):
                self.changed.append(inputs.flat.items[position])
                changes += own
        for position, change in inputs.tables.changes(self):
            self.changed.append(inputs.flat.items[position])
            changes.append(change)
        for position, tail in inputs.tails.items():
            self.changed.append(inputs.flat.items[position])
            changes.append(Applied(list.extend, [Input(position), self.of(tail.added)]))
        for namespace in list(inputs.namespaces.values()):
            for name in dict.fromkeys([*namespace.fetched, *namespace]):
                old, new = namespace.fetched.get(name, UNBOUND), namespace.get(name, UNBOUND)
                if not identical(old, new):
                    held = Held(old, inputs.root_positions.get((id(namespace.owner), name)))
                    editor = Editor(self.of)
                    changes.append(Edits([editor.name(namespace.owner, name, held, new)]))
                    self._generalise(editor.replaced)
                    self.changed.append(Name(id(namespace.owner), name))
                    self._rebound.append((namespace.owner, name))
        return changes

    def _generalise(self, positions: Sequence[int]) -> None:
        """A scalar that the function writes is state, which must not be part of the key."""
        if leaves := [
            self.inputs.specialised[at] for at in positions if at in self.inputs.specialised
        ]:
            self.inputs.trace.decisions.require(Topic.VARYING, *leaves)


class Leaves(Outputs):
    """For export: each array and number in the result is a result of the graph."""

    def __init__(self, inputs: Inputs) -> None:
        super().__init__(inputs)
        self.names: list[str] = []

    def finish(self, result: Any) -> Ending:
        if self.changes():
            raise refuse(
                f"this function changes `{self._spelling(self.changed[0])}` in a way that only "
                "Python could see, so it cannot be exported",
                "return the new values, or write into an array, as in `state[...] = new`",
            )
        results = plain_results(result)
        self.names += results
        self.values += results.values()
        return Ending([], Constant(None))

    def _spelling(self, changed: Any) -> str:
        if isinstance(changed, Name):
            return changed.name
        items = self.inputs.flat.items
        return self.inputs.names[next(at for at, item in enumerate(items) if item is changed)]


def _transposed(array: Rebuild, axes: tuple[int, ...] | None) -> Rebuild:
    return array if axes is None else Applied(operator.methodcaller("transpose", axes), [array])


def rebind(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, dict):
        owner.pop(name, None) if value is UNBOUND else owner.update({name: value})
    elif value is not UNBOUND:
        setattr(owner, name, value)
    elif name in vars(owner):
        delattr(owner, name)
