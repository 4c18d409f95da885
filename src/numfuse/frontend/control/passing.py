"""What crosses a recursive call: its arguments, its result, and whatever it changes around it.

Each of the three is a join over all the calls, like the values that a loop carries. An array or a
list from outside the recursion stays itself, and a view on such an array crosses as its start and
sizes. Any other crosses by value, so these joins also keep track of what is a copy of what:

    def grow(a):               the caller's `a` gets the callee's final contents
        a[0] += 1
        return a if ... else grow(a.copy())          a flag says whether the result is `a`

For that flag, each argument is linked to a `Placeholder`. Joins take it for an older allocation,
and note when the result shares with it. The caller then puts what it passed in its place.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeGuard

from numfuse.errors import CaptureError
from numfuse.frontend.control.joins import Join, Path, merge
from numfuse.frontend.control.phis import Flattener, Source
from numfuse.frontend.trace import Scope, Slot, current, refuse
from numfuse.frontend.values.abstract_values import (
    MOST_KINDS,
    AbstractValue,
    Buffer,
    Same,
    Tree,
    Union,
    Widener,
    depth,
)
from numfuse.frontend.values.chosen_views import Part, form_of
from numfuse.frontend.values.storage import Allocation, Cell, Link
from numfuse.frontend.values.structures import Standin, is_mutable
from numfuse.frontend.values.tracers import TracedArray
from numfuse.ir.graph import Value, bind_results, values_in
from numfuse.ops import build
from numfuse.ops.tools import fit

_MOST_NESTING = 10  # Of containers. One that each call nests deeper never settles.


class Placeholder(Allocation):
    """Whatever a caller has passed at one position among the arrays and containers."""

    def __init__(self, start: int, position: int) -> None:
        super().__init__(start - 1)
        self.start, self.position = start, position


def _is_placeholder(item: object, start: int) -> TypeGuard[Placeholder]:
    """Whether it is one of the recursion that began then, and not of one around that."""
    return isinstance(item, Placeholder) and item.start == start


def changes_a_copy() -> CaptureError:
    return refuse(
        "this changes an object that a recursion has made, and has passed on or stored",
        "make it before the recursion starts, or make a new one rather than change it",
    )


@dataclass
class Passed(Flattener):
    """It also keeps the arrays themselves, by their positions among the sources."""

    arrays: dict[int, tuple[TracedArray, Buffer]] = field(default_factory=dict)

    def _add_array(self, abstract: Buffer, item: Any) -> None:
        if isinstance(item, TracedArray):
            self.arrays[len(self.sources)] = item, abstract
        super()._add_array(abstract, item)

    def write_back(self, position: int, final: Value) -> None:
        array, abstract = self.arrays[position]
        if not array.writeable or array.cell.read_only:
            raise refuse("this recursion may write to a read-only array", "pass it a copy")
        contents = build.transpose(final, list(map(abstract.order.index, range(array.ndim))))
        array.cell.write(array.steps, fit(contents, array.dims))


class Crossing(Join):
    """A join that grows a path at a time."""

    def __init__(self, start: int, widener: Widener | None = None) -> None:
        super().__init__()
        self.start, self._widener = start, widener or Widener(start)

    def admit(self, path: Path) -> bool:
        """Cover a path, and say whether anything grew."""
        grew = self.cover([path])
        self.require_same_layouts(None, is_loop=True)
        for abstract in self.abstracts.values():
            is_varied = any(len(options) > MOST_KINDS for options in _unions(abstract))
            if is_varied or depth(abstract) > _MOST_NESTING:
                raise unsettled()
        return grew

    def parameters(self, scope: Scope) -> list[Value]:
        made: list[Value] = []
        for declared in self.types():
            made.append(scope.parameter(bind_results(declared, made)))
        return made


class Item(Crossing):
    """Of a path's result alone."""

    def _note_slots(self, path: Path) -> None:
        pass

    def passed(self, item: Any) -> Passed:
        passed = Passed(merge)
        (abstract,) = self.abstracts.values()
        passed.add(abstract, item, self._widener)
        return passed


def unsettled() -> CaptureError:
    return refuse(
        "each call of this recursion passes or returns a different kind of value",
        "keep the data in arrays, and pass indexes into them",
    )


def _unions(abstract: AbstractValue) -> Iterator[Sequence[AbstractValue]]:
    match abstract:
        case Tree(_, parts) | Union(parts):
            if isinstance(abstract, Union):
                yield parts
            for part in parts:
                yield from _unions(part)


@dataclass(frozen=True)
class _ByReference(Widener):
    """Copies no array from outside the recursion, nor a view on one, where it can help it."""

    def _is_part(self, item: Any) -> bool:
        if form_of(item) is None or item.cell.birth > self.start:
            return False
        return all(map(self._is_outer, values_in([*item.byte_strides, *item.cell.value.shape])))

    def _suits(self, option: AbstractValue, item: Any) -> bool:
        match option:
            case Same(TracedArray() as other) if self._is_part(other) and self._is_part(item):
                return form_of(other) == form_of(item)
        return super()._suits(option, item)


class Arguments(Item):
    def __init__(self, start: int, by_reference: bool = True) -> None:
        super().__init__(start, _ByReference(start) if by_reference else None)
        self.placeholder = functools.cache(functools.partial(Placeholder, start))

    def _shared(
        self, sources: Sequence[Source | None]
    ) -> Iterator[tuple[tuple[int, int | Allocation], Value, bool]]:
        """What the caller was passed means nothing to the callee."""
        found = super()._shared(sources)
        return (one for one in found if not _is_placeholder(one[0][1], self.start))

    def has_unlike_views(self) -> bool:
        """Whether one argument may be several kinds of view, as when each call passes `x[::2]`."""
        for options in _unions(next(iter(self.abstracts.values()))):
            views = [one.example for one in options if isinstance(one, Part)]
            same = (one.item for one in options if isinstance(one, Same))
            views += [item for item in same if isinstance(item, TracedArray)]
            is_mixed = bool(views) and any(isinstance(one, Buffer) for one in options)
            if is_mixed or len({view.cell for view in views}) < len(views):
                return isinstance(self._widener, _ByReference)
        return False

    def fills_a_default(self) -> bool:
        """Whether a call makes what it passes on in place of None, as with `memo=None`."""
        for options in _unions(next(iter(self.abstracts.values()))):
            trees = (one.layout.cls for one in options if isinstance(one, Tree))
            is_made = any(map(is_mutable, trees)) or Buffer in map(type, options)
            if is_made and Same(None) in options:
                return True
        return False

    def receive(self, parameters: Sequence[Value]) -> Any:
        """The callee's arguments. Their allocations are left in `made`."""
        items = self.assign(parameters)
        for position, made in enumerate(self.made):
            made.link(self.placeholder(position), build.constant(True), exact=True)
            if not isinstance(made, Cell):
                made.objection = changes_a_copy
        return items


def relink(results: Item, passed: Sequence[Source | None]) -> None:
    """Link the parts of a call's result to the arguments that they may be."""
    for own in results.made:
        links, found = own.links, dict[Allocation, Link]()
        if not any(_is_placeholder(link.other, results.start) for link in links):
            continue
        for link in (new for old in links for new in _resolved(old, passed, results.start)):
            if known := found.get(link.other):
                flag, exact = build.any_of(known.flag, link.flag), known.exact and link.exact
                link = Link(link.other, flag, exact, known.is_join or link.is_join)
            found[link.other] = link
        for other in {link.other for link in links}:
            other.links = tuple(link for link in other.links if link.other is not own)
        own.links = ()
        for link in found.values():
            own.link(link.other, link.flag, link.exact, link.is_join)


def _resolved(link: Link, passed: Sequence[Source | None], start: int) -> Iterator[Link]:
    if not _is_placeholder(link.other, start):
        yield link
    elif source := next(iter(passed[link.other.position :]), None):
        exact = link.exact and source.is_whole and not source.is_view
        yield Link(source.allocation, link.flag, exact)
        for far in source.allocation.links:
            if far.other.is_reachable():
                yield Link(far.other, build.all_of(link.flag, far.flag), exact and far.exact)


class State(Crossing):
    """The older variables, objects and arrays that the recursion changes."""

    def __init__(self, start: int) -> None:
        super().__init__(start)
        self._mark = Placeholder(start, -1)

    def admit_here(self) -> bool:
        """At a call, which sees changes that may be undone before its caller returns."""
        trace, known = current(), len(self.slots)
        for scope in reversed([one for one in trace.scope.chain() if one.start > self.start]):
            for slot, before in list(scope.journal.values()):
                if slot.birth < self.start:
                    self._note(slot, before)
        path = Path()
        with path.entered():
            for slot in self.slots.values():
                trace.touch(slot)
        return self.admit(path) or len(self.slots) > known

    def _note(self, slot: Slot, before: Any) -> None:
        if isinstance(slot, Cell):
            if any(twin.dirty and twin.birth > self.start for twin, _ in slot.newer_twins()):
                slot.store(slot.read())
            if slot.value is not before[0]:
                self.carry(slot)
        elif not isinstance(slot, Allocation) and slot.get() is not before:
            self.carry(slot, self._widener.widen(None, before))

    def admit(self, path: Path) -> bool:
        grew = super().admit(path)
        if any(_is_placeholder(other, self.start) for _, other in self.sharing.exact):
            raise refuse(
                "this recursion stores an array or a container that another call may have too",
                "store a copy of it",
            )
        return grew

    def held(self) -> Iterator[Allocation]:
        """What the variables hold by value. A caller's own names for those get no news of them."""
        for key, slot in self.slots.items():
            if key in self.abstracts and not isinstance(getattr(slot, "owner", None), Standin):
                flattener = Flattener(merge)
                flattener.add(self.abstracts[key], slot.get(), self._widener)
                sources = filter(None, flattener.sources)
                yield from (one.allocation for one in sources if one.allocation.birth > self.start)

    def mark(self, allocations: Iterable[Allocation]) -> None:
        """The variables are about to hold copies of these, so nothing else may keep them."""
        twins = (one for own in allocations for one in (own, *(link.other for link in own.links)))
        for allocation in dict.fromkeys(twins):
            if allocation.birth > self.start:
                allocation.link(self._mark, build.constant(True), exact=True)

    def require_unmarked(self, results: Item) -> None:
        if any(other is self._mark for _, other in results.sharing.exact):
            raise refuse(
                "this recursion returns an array or a container that it has also stored",
                "return a copy of it",
            )

    def freeze(self) -> None:
        for allocation in self.held():
            allocation.objection = allocation.objection or changes_a_copy

    def thaw(self) -> None:
        for allocation in self.held():
            if allocation.objection is changes_a_copy:
                allocation.objection = None

    def pass_on(self) -> None:
        """After a call: the caller's own arrays may be those that it has written."""
        for cell in self.cells:
            if any(link.other.birth > self.start for link in cell.links):
                cell.write((), cell.value)
