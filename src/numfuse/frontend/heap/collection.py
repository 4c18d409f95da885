"""Garbage collection. A loop that makes its pools grow collects them, between two iterations.

    population = first_generation()
    for _ in range(generations):
        population = [offspring(population) for _ in range(n)]

The collector is generational. The rows that were there before the loop are *old*: they stay where
they are, and count as reachable, since anything may hold their handles. A handle of a younger row
can only be in what the loop carries. So its phis are all the roots, and all that has to be updated
when rows move. The loop also carries a limit, and once the pools are larger a host call marks and
compacts them, and sets the limit to a multiple of what is left: see `mark_compact.py`.

The call is left to Python, by replay, where pools keep growing and that is no help:

- Most of what is left hangs on older things that no variable leads to, as in a linked queue whose
  first node was made before the loop.
- The rows cannot move, as when their handles are the keys of a hash table.
- It is a recursion that makes them grow.

A whole graph can neither count on Python nor be replayed, so it has no collector.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from numfuse.frontend.containers.dynamic_lists import ListStorage
from numfuse.frontend.control import pool_limits
from numfuse.frontend.control.joins import Join
from numfuse.frontend.control.phis import declare
from numfuse.frontend.heap.lists import ListPool
from numfuse.frontend.heap.mark_compact import Collector, Flat, Link, Rows, Space
from numfuse.frontend.heap.pools import Pool
from numfuse.frontend.trace import Slot, current
from numfuse.frontend.values import structures
from numfuse.frontend.values.abstract_values import AbstractValue, Buffer, Same, Tree, Union
from numfuse.frontend.values.convert import as_index, value_of
from numfuse.frontend.values.mixed import Number
from numfuse.frontend.values.representations import Pooled, pools_in
from numfuse.frontend.values.structures import Reference
from numfuse.frontend.values.tracers import Choice
from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Region, Value, building, emit
from numfuse.ir.types import BOOL_SCALAR, INDEX, INDEX_SCALAR, ArrayType
from numfuse.ops import build
from numfuse.ops.control import If
from numfuse.ops.effects import COLLECTING, HostCall

_FEW_ITERATIONS = 4  # So few leave a constant factor of garbage.
_MOST_SEARCHED = 200  # Things that variables lead to.
_ATTRIBUTES = ("first", "length", "columns", "flats")

_Tags = tuple[tuple[int, int], ...]


class _Immovable(Exception):
    """A handle lies where the collector cannot update it."""


class _Placed(NamedTuple):
    """An abstract value, and the position of its first phi."""

    abstract: AbstractValue
    start: int

    def stop(self) -> int:
        types: list[ArrayType] = []
        declare(self.abstract, types)
        return self.start + len(types)

    def parts(self) -> list[_Placed]:
        match self.abstract:
            case Same(items):
                return [_Placed(Same(item), self.start) for item in items]
            case Tree(_, children):
                return _in_a_row(children, self.start)
            case Union(options):
                return _in_a_row(options, self.start + 1)
        raise _Immovable

    def holders(self, tags: _Tags = ()) -> Iterator[tuple[Tree, _Placed, _Tags]]:
        """Its references and dynamic lists, each with the tags under which it is there."""
        abstract = self.abstract
        if isinstance(abstract, Tree) and issubclass(abstract.layout.cls, Reference | ListStorage):
            yield abstract, self, tags
        elif isinstance(abstract, Tree | Union):
            for at, part in enumerate(self.parts()):
                own = ((self.start, at),) if isinstance(abstract, Union) else ()
                yield from part.holders(tags + own)


def _in_a_row(abstracts: Iterable[AbstractValue], start: int) -> list[_Placed]:
    placed: list[_Placed] = []
    for abstract in abstracts:
        placed.append(_Placed(abstract, placed[-1].stop() if placed else start))
    return placed


def collection(variables: Iterable[Slot], join: Join, count: Dim) -> Collection | None:
    """That of a loop, if it needs one. Call this outside it, once the `join` has settled."""
    trace = current()
    if not (trace.pools and trace.may_break_here()):
        return None
    parts = (part for pool in trace.pools.values() for part in pool.parts.values())
    grows = any((id(part), name) in join.slots for part in parts for name in ("length", "flats"))
    is_short = isinstance(count, int) and count <= _FEW_ITERATIONS
    return Collection(join, variables) if grows and not is_short else None


class Collection:
    def __init__(self, join: Join, variables: Iterable[Slot]) -> None:
        self._variables, self._slots = variables, join.slots
        self._pools: dict[Pooled, Pool] = dict(current().pools)
        self._old = [as_index(pool.count()) for pool in self._pools.values()]
        self._before = pool_limits.sizes()
        self._placed = dict(zip(join.abstracts, _in_a_row(join.abstracts.values(), 0), strict=True))
        self._following: list[Value] = []
        self._operands: list[Value] = []
        self._phis: dict[int, int] = {}  # By operand, the position of the phi that it goes to.
        self._changed: dict[int, bool] = {}  # By operand, whether it may be resized.

    def emit(self, following: list[Value]) -> Value | None:
        """At the end of the body, replace phi operands. Gives the new limit, if there is one."""
        self._following = following
        try:
            collector = self._plan()
        except _Immovable:
            pool_limits.limit_growth(self._before)
            return None
        types, targets = [BOOL_SCALAR, INDEX_SCALAR], list[int]()
        for at in collector.changed:
            type, phi = self._operands[at].type, self._phis[at]
            if at in collector.resized:
                type = type.with_shape((dims.result(len(types)), *type.shape[1:]))
                types, targets = [*types, INDEX_SCALAR], [*targets, phi - 1]
            types, targets = [*types, type], [*targets, phi]
        limit = current().scope.parameter(INDEX_SCALAR)
        with building(Region()) as idle:
            idle.results = [build.constant(False), limit, *(following[at] for at in targets)]
        with building(Region()) as busy:
            call = HostCall(COLLECTING, collector, tuple(types), may_remember=False, borrows=True)
            busy.results = list(emit(call, self._operands).results)
        with current().exceptions.suspended():
            has_room = build.at_most(self._size(following), limit.dim)
            if collector.may_be_stuck:
                with building(busy):
                    pool_limits.give_up_if(busy.results[0])
            _, limit, *results = emit(If(tuple(types)), [has_room], [idle, busy]).results
        for at, result in zip(targets, results, strict=True):
            following[at] = result
        return limit

    def first_limit(self, initial: Sequence[Value]) -> Value:
        return build.dim_value(pool_limits.SLACK + pool_limits.GROWTH * self._size(initial))

    def _size(self, phis: Sequence[Value]) -> Dim:
        arrays = [phis[self._phis[at]] for at, is_resized in self._changed.items() if is_resized]
        rows = (self._attribute(_parts(pool)[0], "length") for pool in self._pools.values())
        counts = [phis[one.start].dim for one in rows if isinstance(one.abstract, Number)]
        return sum(array.type.size for array in arrays) + sum(counts)

    def _plan(self) -> Collector:
        spaces = tuple(map(self._space, self._pools.values(), self._old))
        pooled = {id(part) for pool in self._pools.values() for part in pool.parts.values()}
        handles, lists, owners = list[Link](), list[Rows](), dict[int, ListStorage]()
        for key, placed in self._placed.items():
            if isinstance(owner := getattr(self._slots.get(key), "owner", None), ListStorage):
                owners[id(owner)] = owner
                continue
            for tree, holder, tags in placed.holders():
                if issubclass(tree.layout.cls, Reference):
                    is_link = any(type(owner) is pool.cls for pool in self._pools)
                    handles += self._carried_handle(tree, holder, tags, is_link)
                elif any(pools_in(tree)):
                    lists.append(self._carried_list(tree, holder))
        for key, owner in owners.items():
            if key not in pooled and any(pools_in(owner.representation.item)):
                is_queue = (key, "first") in self._placed and current().birth(owner) >= 0
                lists.append(self._older_list(owner, is_queue))
        olds = zip(self._pools, self._old, spaces, strict=True)
        may_be_stuck = any(space.parts[0].may_shrink and _is_recursive(p) for p, _, space in olds)
        may_be_stuck &= any(old != 0 for old in self._old) or any(x.is_doubtful for x in handles)
        for item, is_there in _held_by(self._variables) if may_be_stuck else ():
            if isinstance(item, Reference):
                handle = build.select(is_there, value_of(item.handle, INDEX), -1)
                handles.append(Link(self._operand(handle), self._number(item.pool)))
            elif any(pools_in(item.representation.item)):
                lists.append(self._rows(item.representation.item, _as_it_is(item), False))
        resized = tuple(at for at, is_resized in self._changed.items() if is_resized)
        roots = tuple(handles), tuple(lists)
        return Collector(spaces, *roots, tuple(self._changed), resized, may_be_stuck)

    def _number(self, pool: Pooled) -> int:
        if pool not in self._pools:
            raise _Immovable
        return list(self._pools).index(pool)

    def _operand(self, value: Value) -> int:
        self._operands.append(value)
        return len(self._operands) - 1

    def _phi(self, position: int) -> int:
        self._phis[at := self._operand(self._following[position])] = position
        return at

    def _read(self, placed: _Placed) -> int:
        match placed.abstract:
            case Same(item):
                return self._operand(value_of(item))
            case Number():
                return self._phi(placed.start)
            case Buffer(order=order) if list(order) == sorted(order):
                return self._phi(placed.stop() - 1)
        raise _Immovable

    def _carried_handle(
        self, tree: Tree, placed: _Placed, tags: _Tags, is_link: bool
    ) -> list[Link]:
        handle = placed.parts()[tree.layout.attributes.index("handle")]
        if isinstance(handle.abstract, Same):
            return []
        at = self._read(handle)
        if build.known(self._operands[at]) is not None:  # It is old, or stands for nothing.
            return []
        self._changed[at] = False
        guards = tuple((self._phi(tag), wanted) for tag, wanted in tags)
        return [Link(at, self._number(tree.layout.setting), guards, is_link)]

    def _carried_list(self, tree: Tree, placed: _Placed) -> Rows:
        parts = dict(zip(tree.layout.attributes, placed.parts(), strict=True))
        if not isinstance(representation := parts["representation"].abstract, Same):
            raise _Immovable
        return self._rows(representation.item.item, parts, False)

    def _attribute(self, owner: ListStorage, name: str) -> _Placed:
        return self._placed.get((id(owner), name)) or _as_it_is(owner)[name]

    def _older_list(self, owner: ListStorage, may_shrink: bool) -> Rows:
        parts = {name: self._attribute(owner, name) for name in _ATTRIBUTES}
        return self._rows(owner.representation.item, parts, may_shrink)

    def _rows(self, item: AbstractValue, parts: dict[str, _Placed], may_shrink: bool) -> Rows:
        first, length = self._read(parts["first"]), self._read(parts["length"])
        columns, flats = parts["columns"].parts(), parts["flats"].parts()
        places = tuple(map(self._read, columns))
        may_shrink &= length in self._phis and all(map(_is_resizable, columns))
        may_shrink &= first in self._phis or self._operands[first].dim == 0
        if may_shrink:
            self._changed |= {at: False for at in (first, length) if at in self._phis}
            self._changed |= dict.fromkeys(places, True)
        links = []
        for tree, holder, tags in _Placed(item, 0).holders():
            if not issubclass(tree.layout.cls, Reference):
                if any(pools_in(tree)):
                    raise _Immovable
            elif holder.stop() > holder.start:
                if holder.stop() > holder.start + 1:
                    raise _Immovable
                guards = tuple((places[tag], wanted) for tag, wanted in tags)
                links.append(Link(places[holder.start], self._number(tree.layout.setting), guards))
                if places[holder.start] in self._phis:
                    self._changed.setdefault(places[holder.start], False)
        packed = tuple(self._flats(item, places, flats))
        return Rows(first, length, places, tuple(links), packed, may_shrink)

    def _flats(
        self, item: AbstractValue, columns: Sequence[int], flats: Sequence[_Placed]
    ) -> Iterator[Flat]:
        types: list[ArrayType] = []
        declare(item, types)
        by_size: dict[Dim, int] = {dims.result(at): column for at, column in enumerate(columns)}
        pairs = zip(columns, types, strict=True)
        ragged = [(at, type.shape) for at, type in pairs if not isinstance(type.size, int)]
        for (starts, shape), flat in zip(ragged, flats, strict=False):
            unknown = [size for size in shape if not isinstance(size, int)]
            if len(ragged) != len(flats) or not by_size.keys() >= set(unknown):
                raise _Immovable
            if starts in self._phis and _is_resizable(flat):
                self._changed[elements := self._read(flat)] = True
                self._changed.setdefault(starts, False)
                scale = math.prod(size for size in shape if isinstance(size, int))
                yield Flat(elements, starts, tuple(by_size[size] for size in unknown), scale)

    def _space(self, pool: Pool, old: Dim) -> Space:
        grows = (id(_parts(pool)[0]), "length") in self._placed
        parts = tuple(self._older_list(part, grows) for part in _parts(pool))
        if grows and (_is_hashed(pool.representation) or not all(one.may_shrink for one in parts)):
            raise _Immovable
        cells = None
        if isinstance(pool, ListPool):
            spans = [part.columns[0] for part in (parts[0], parts[2])]
            cells = self._older_list(pool.cells, all(at in self._phis for at in spans))
            for at in spans if cells.may_shrink else ():
                self._changed.setdefault(at, False)
        return Space(self._operand(build.dim_value(old)), parts, cells)


def _parts(pool: Pool) -> list[ListStorage]:
    """Those that have an item for each row."""
    if isinstance(pool, ListPool):
        return [pool.starts, pool.lengths, pool.rooms]
    return list(pool.parts.values())


def _as_it_is(items: ListStorage) -> dict[str, _Placed]:
    return {name: _Placed(Same(getattr(items, name)), 0) for name in _ATTRIBUTES}


def _is_resizable(placed: _Placed) -> bool:
    """Whether it is an array of which only the length has a phi."""
    shape = placed.abstract.shape if isinstance(placed.abstract, Buffer) else ()
    return bool(shape) and shape[0] is None and None not in shape[1:]


def _is_hashed(pool: Pooled) -> bool:
    """Whether its handles are in the keys of a table, whose entries start with those."""
    tables = (one for one in current().decisions.representations.values() if one.key is not None)
    keys = (one.item.children[0] if isinstance(one.item, Tree) else one.item for one in tables)
    return any(pool in pools_in(key) for key in keys)


def _is_recursive(pool: Pooled) -> bool:
    """Whether its things may lead to others of their kind."""
    found = [pool]
    for one in found:
        held = {other for part in one.parts.values() for other in pools_in(part.item)}
        if pool in held:
            return True
        found += held.difference(found)
    return False


def _held_by(variables: Iterable[Slot]) -> Iterator[tuple[Any, Value]]:
    """Some of the references and dynamic lists that these lead to, each with whether it does."""
    pending, seen = [(slot.get(), build.constant(True)) for slot in variables], set[int]()
    for item, is_there in pending:
        if id(item) in seen or len(seen) > _MOST_SEARCHED:
            continue
        if isinstance(item, Reference | ListStorage):
            yield item, is_there
        elif partial := current().partial.get(id(item)):
            pending += [(part, is_there) for part in partial.changes().values()]
        elif isinstance(item, Choice):
            for at, option in enumerate(item.options):
                pending.append((option, build.all_of(is_there, build.apply("equal", item.tag, at))))
        elif structures.is_container(item):
            pending += [(part, is_there) for part in structures.split(item)[1]]
        else:
            continue
        seen.add(id(item))
