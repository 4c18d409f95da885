"""Merges the states in which several paths leave the program's variables and memory.

While a `Path` is traced, it logs the old state of each slot that it changes: a variable, an
attribute, a container or an array's cell. Leaving it rolls these back, so that the next path starts
from the same state. A `Join` then gives phis to whatever any path has changed.

    if test:           the first path leaves     y = a, and a's cell as it was
        y = a          the second leaves         y = a new array, and a's cell updated
    else:
        y = a + 1      so the `If` has three results: the contents of `y`, those of `a`, and a
        a[0] = 0       flag that says whether `y` is `a`

The flag links the two cells, so that a later write through `y` reaches `a` only in those runs.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from numfuse.errors import CaptureError
from numfuse.frontend.control.phis import Flattener, Source, Unflattener, declare
from numfuse.frontend.origins import user_frames
from numfuse.frontend.trace import Scope, Site, Slot, current, refuse, tick
from numfuse.frontend.values import representations
from numfuse.frontend.values.abstract_values import AbstractValue, Tree, Union, Widener, depth
from numfuse.frontend.values.slots import Contents
from numfuse.frontend.values.specialisation import is_short
from numfuse.frontend.values.storage import Allocation, Cell
from numfuse.frontend.values.tracers import NOTHING
from numfuse.ir.graph import Value, building, emit
from numfuse.ir.types import BOOL_SCALAR, ArrayType
from numfuse.ops import build
from numfuse.ops.control import If

_RESULT = "result"  # The key under which the value of a conditional expression is joined.


class Path:
    """One way through a region. Its changes are in force only while it is `entered`."""

    def __init__(self, site: Site | None = None, result: Any = NOTHING) -> None:
        self.scope = Scope(parent=current().scope, site=site)
        self.result = result
        self.raises = False
        self.states: dict[Hashable, Any] = {}

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        trace, scope = current(), self.scope
        for key, state in self.states.items():
            scope.journal[key][0].set(state)
        trace.scope, scope.is_open = scope, True
        try:
            with building(scope):
                yield
        finally:
            assert scope.parent
            trace.scope, scope.is_open = scope.parent, False
            self.states = {key: slot.get() for key, (slot, _) in scope.journal.items()}
            for slot, before in reversed(scope.journal.values()):
                slot.set(before)

    def forget(self) -> None:
        """Its region lives on in the graph, and must not keep old arrays in reach."""
        self.scope.journal.clear()
        self.states.clear()

    def changed_slots(self) -> Iterator[Slot]:
        for key, (slot, before) in self.scope.journal.items():
            after = self.states[key]
            if isinstance(slot, Cell):
                changed = after[0] is not before[0]
            else:
                changed = not isinstance(slot, Allocation) and after is not before
            if changed and not self.raises:
                yield slot


@dataclass
class _Sharing:
    """Which rebuilt arrays and containers, by position, may share memory, and with what."""

    exact: dict[tuple[int, int | Allocation], bool] = field(default_factory=dict)
    dirty: frozenset[int] = frozenset()
    views: frozenset[int] = frozenset()  # Those that may be a whole view of what they share with.
    ties: tuple[int, ...] = ()  # For each, the first that is the same array on every path.


class Join:
    """Its phis are those of the abstract values, the changed cells, then the sharing flags."""

    def __init__(self, always_copies: bool = False) -> None:
        self.start = tick()
        self._widener = Widener(self.start, always_copies)
        self.slots: dict[Hashable, Slot] = {}
        self.cells: list[Cell] = []
        self.abstracts: dict[Hashable, AbstractValue] = {_RESULT: None}
        self.sharing = _Sharing()
        self.objections: dict[int, Callable[[], BaseException]] = {}  # By position, as in sharing.
        self._paths: Sequence[Path] = ()
        self.made: list[Allocation] = []  # By the latest `assign`, by position.

    def cover(self, paths: Sequence[Path]) -> bool:
        """Grow to cover what these paths leave behind. Returns whether anything grew."""
        abstracts, cells, sharing = dict(self.abstracts), len(self.cells), self.sharing
        self._widen(paths)
        # Positions mean something else once the abstract values have changed.
        kept = sharing if abstracts == self.abstracts else _Sharing()
        self.sharing = _Sharing(dict(kept.exact), kept.dirty, kept.views, kept.ties)
        held = set(self.objections)
        self.objections, self._paths = self.objections if kept is sharing else {}, paths
        for path in paths:
            with path.entered():
                sources = self._flatten(path).sources
                self._settle(path, sources)
                self._note_sharing(sources)
            self._note_slots(path)
        now = (self.abstracts, len(self.cells), self.sharing, set(self.objections))
        return (abstracts, cells, sharing, held) != now

    def _note_slots(self, path: Path) -> None:
        for slot in path.changed_slots():
            self.carry(slot)

    def carry(self, slot: Slot, abstract: AbstractValue = None) -> None:
        if slot.key not in self.slots:
            self.slots[slot.key] = slot
            if isinstance(slot, Cell):
                self.cells.append(slot)
            else:
                self.abstracts[slot.key] = abstract

    def _widen(self, paths: Sequence[Path]) -> None:
        for path in paths:
            self._note_slots(path)
        before = None
        while before != self.abstracts:
            before = dict(self.abstracts)
            for path in paths:
                with path.entered():
                    for key, abstract in self.abstracts.items():
                        self.abstracts[key] = self._widened(abstract, self._item(key, path))

    def _widened(self, abstract: AbstractValue, item: Any) -> AbstractValue:
        try:
            return self._widener.widen(abstract, item)
        except RecursionError:  # It may contain itself.
            representations.pool_linked([item], unsettled("a variable"))
            raise

    def reshaped_containers(self) -> list[Contents]:
        """The lists, dicts and sets whose length or keys differ between the paths."""
        return [
            slot
            for key, abstract in self.abstracts.items()
            if isinstance(slot := self.slots.get(key), Contents)
            if not isinstance(abstract, Tree) or isinstance(abstract.children[0], Union)
        ]

    def choose_dynamic_lists(self, is_loop: bool = False) -> None:
        """Start again if a list should be dynamic, or have the representation of another."""
        for slot in self.reshaped_containers():
            for path in self._paths:
                if slot.key in path.states and not path.raises:
                    with path.entered():
                        representations.plan_dynamic(slot.owner, _reshaping(slot), slot.get()[1:])
        for key, abstract in self.abstracts.items():
            name = getattr(self.slots.get(key), "name", "the result")
            representations.unify(abstract, functools.partial(unsettled, name), is_loop)
            if is_loop and depth(abstract) > 1:
                representations.pool_within(abstract, unsettled(name))
        current().decisions.restart_if_changed()

    def require_same_layouts(self, site: Site | None, is_loop: bool = False) -> None:
        self.choose_dynamic_lists(is_loop)
        trace = current()
        for slot in self.reshaped_containers():
            need = representations.reason(slot.owner, _reshaping(slot))
            around = [scope.site for scope in trace.scope.chain() if scope.start > slot.birth]
            sites = [found for found in (site, *around) if found]
            if representations.may_be_table(slot.owner):
                if not (site and is_short(sites)):
                    raise representations.to_last_form(slot.owner, need)
                trace.decisions.fallbacks[need] = representations.as_table(slot.owner, need)
            raise trace.decisions.make_static(next(iter(sites), None), need)

    def most_varied(self) -> Hashable:
        """The key of the slot that holds the most kinds of value."""
        return max(self.abstracts, key=lambda key: _variety(self.abstracts[key]))

    def _item(self, key: Hashable, path: Path) -> Any:
        if path.raises:
            return NOTHING
        return path.result if key == _RESULT else self.slots[key].get()

    def _flatten(self, path: Path) -> Flattener:
        flattener = Flattener(merge)
        for key, abstract in self.abstracts.items():
            flattener.add(abstract, self._item(key, path), self._widener)
        return flattener

    def _settle(self, path: Path, sources: Sequence[Source | None]) -> None:
        """Hand back to older cells the writes that cells about to vanish hold for them."""
        surviving = {source.allocation for source in sources if source and source.is_whole}
        for slot, _ in list(path.scope.journal.values()):
            if isinstance(slot, Cell) and slot.is_reachable() and not path.raises:
                inner = (twin for twin, _ in slot.newer_twins() if twin.birth > self.start)
                if any(twin.dirty and twin not in surviving for twin in inner):
                    slot.store(slot.read())

    def _shared(
        self, sources: Sequence[Source | None]
    ) -> Iterator[tuple[tuple[int, int | Allocation], Value, bool]]:
        """Each pair that may share on this path, whether it does, and whether exactly."""
        earlier: dict[Allocation, list[tuple[int, bool]]] = {}
        for position, source in enumerate(sources):
            if source is None:
                continue
            own, is_whole = source.allocation, source.is_whole
            related = [(link.other, link.flag, link.exact) for link in own.links]
            for other, flag, exact in [(own, build.constant(True), True), *related]:
                if other.birth < self.start and other.is_reachable():
                    yield (position, other), flag, exact and is_whole
                for sibling, sibling_is_whole in earlier.get(other, ()):
                    yield (position, sibling), flag, exact and is_whole and sibling_is_whole
            earlier.setdefault(own, []).append((position, is_whole))

    def _note_sharing(self, sources: Sequence[Source | None]) -> None:
        sharing = self.sharing
        first: dict[tuple[int, object], int] = {}
        sharing.ties = tuple(
            first.setdefault((tie, source and (source.identity or source.allocation)), position)
            for position, (tie, source) in enumerate(
                zip(sharing.ties or [0] * len(sources), sources, strict=True)
            )
        )
        for position, source in enumerate(sources):
            if source and source.allocation.objection:
                self.objections[position] = source.allocation.objection
        for pair, _, exact in self._shared(sources):
            sharing.exact[pair] = exact and sharing.exact.get(pair, True)
            source = sources[pair[0]]
            cell = source and source.allocation
            if isinstance(cell, Cell) and cell.dirty and cell.birth > self.start:
                sharing.dirty |= {pair[0]}
            for at in pair if exact else ():
                if isinstance(at, int) and (one := sources[at]) and one.is_view:
                    sharing.views |= {at}

    def types(self) -> tuple[ArrayType, ...]:
        types: list[ArrayType] = []
        for abstract in self.abstracts.values():
            declare(abstract, types)
        types += [cell.value.type for cell in self.cells]
        return (*types, *[BOOL_SCALAR] * len(self.sharing.exact))

    def values(self, path: Path) -> list[Value]:
        """The phi operands, given the state in force now."""
        flattener = self._flatten(path)
        flags = {pair: flag for pair, flag, _ in self._shared(flattener.sources)}
        sharing = [flags.get(pair) or build.constant(False) for pair in self.sharing.exact]
        return [*flattener.values, *(cell.value for cell in self.cells), *sharing]

    def assign(self, values: Sequence[Value]) -> Any:
        """Put the merged state in force, and return the merged result."""
        identities = {tie: object() for tie in self.sharing.ties}
        tied = [identities[tie] for tie in self.sharing.ties]
        unflattener = Unflattener(iter(values), self.sharing.views, tied)
        items = {key: unflattener.build(abstract) for key, abstract in self.abstracts.items()}
        result = items.pop(_RESULT)
        for key, item in items.items():
            current().assign(self.slots[key], item)
        for cell in self.cells:
            cell.store(next(unflattener.values))
        made = self.made = unflattener.allocations
        for (position, other), exact in self.sharing.exact.items():
            flag = next(unflattener.values)
            if (known := build.known(flag)) is None or known:
                twin = made[other] if isinstance(other, int) else other
                made[position].link(twin, flag, exact, is_join=True)
        for position, objection in self.objections.items():
            made[position].objection = objection
        for position in self.sharing.dirty:
            if isinstance(new := made[position], Cell):
                new.dirty = True
        return result

    def emit_branch(self, condition: Value, paths: Sequence[Path]) -> Any:
        for path in paths:
            with path.entered():
                path.scope.results = self.values(path)
            path.forget()
        node = emit(If(self.types()), [condition], [path.scope for path in paths])
        return self.assign(node.results)


def _reshaping(slot: Contents) -> CaptureError:
    frame = next(user_frames(), None)
    names = [name for name, held in frame.f_locals.items() if held is slot.owner] if frame else []
    what = f"the {slot.name} `{names[0]}`" if names else f"a {slot.name}"
    return refuse(
        f"the length or the keys of {what} change in this branch or loop",
        "fill an array that is made beforehand, or give every key a value beforehand",
    )


def unsettled(name: str) -> CaptureError:
    return refuse(
        f"`{name}` holds a different kind of value after each iteration of this loop",
        f"give `{name}` the same type, number of dimensions and length at the end of the body",
    )


def _variety(abstract: AbstractValue) -> int:
    if isinstance(abstract, Tree):
        return max(map(_variety, abstract.children), default=0)
    return len(abstract.options) if isinstance(abstract, Union) else 0


def merge(condition: Value, if_true: Any, if_false: Any, abstract: AbstractValue) -> Any:
    join = Join(always_copies=True)
    join.abstracts[_RESULT] = abstract
    paths = [Path(result=if_true), Path(result=if_false)]
    join.cover(paths)
    return join.emit_branch(condition, paths)
