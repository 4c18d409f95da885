"""Remembers what a function was compiled for, to say why it had to compile again."""

from __future__ import annotations

import collections
import numbers
import reprlib
import types
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from numfuse.errors import RecompileWarning, warn_at
from numfuse.frontend.boundary.extents import Label, extents_of
from numfuse.frontend.boundary.guards import Binding
from numfuse.frontend.boundary.signature import ArrayKey, FlatInputs, Packed, Resident, Spelled
from numfuse.frontend.boundary.sources import Contents
from numfuse.frontend.origins import user_location
from numfuse.frontend.program import Program
from numfuse.frontend.values import structures
from numfuse.frontend.values.tracers import UNBOUND

COMPILES_FOR_WARNING = 8
_MOST_KEPT = 16
_MOST_NAMED = 3
_FUNCTION = "the function"


class Change(NamedTuple):
    what: str
    hint: str = ""


@dataclass(frozen=True)
class _Signature:
    """All that decides whether code can be used again. It keeps no array alive."""

    guard_keys: tuple[Hashable, ...]
    extents: Mapping[int, tuple[int | Label, ...]]  # Of each array, as they are guarded.
    actual: Mapping[int, tuple[int, ...]]
    names: Mapping[int, str]
    places: Mapping[Hashable, int]  # The position of each input, by the way to it.
    parents: Mapping[int, int | None]
    bindings: Sequence[Binding]
    numbers: Mapping[int, str]
    specialised: frozenset[int]  # Those that were compiled as constants.
    keywords: tuple[str, ...]
    overlaps: object
    revision: int

    @staticmethod
    def of(program: Program, flat: FlatInputs, keywords: Iterable[str]) -> _Signature:
        reads = program.guards.reads
        start = len(flat.items) - len(reads)
        ways: list[Hashable] = list(range(start))
        parents = {at: source.parent for at, (source, _) in enumerate(reads, start)}
        for at, (source, _) in enumerate(reads, start):
            parent = source.parent
            if parent is not None and parent >= start:
                if isinstance(reads[parent - start].source, Contents):
                    parent = parents[parent]
            above = None if parent is None else ways[parent]
            step = (
                getattr(source, "index", None)
                if program.names[at] == program.names.get(parent or 0)
                else None
            )
            ways.append(hash((above, program.names[at], step, type(source) is Contents)))
        return _Signature(
            places={way: at for at, way in enumerate(ways)},
            parents=parents,
            bindings=program.guards.bindings,
            guard_keys=tuple(flat.guard_keys),
            extents=program.guards.extents.arrays,
            actual={at: extents_of(flat.items[at]) for at in flat.arrays()},
            names={**program.names, 0: _FUNCTION},
            numbers={
                at: _shown(x)
                for at, x in enumerate(flat.items)
                if _is_number(flat.guard_keys[at], x)
            },
            specialised=frozenset(at for at, _, _ in program.guards.specialised),
            keywords=tuple(keywords),
            overlaps=program.groups,
            revision=flat.revision,
        )

    def name(self, position: int) -> str:
        name = self.names.get(position, "an input")
        return name if name in (_FUNCTION, "an input") else f"`{name}`"

    def spelling(self, position: int) -> str:
        key: Any = self.guard_keys[position]
        if isinstance(key, Spelled):
            key = key.key
        if array := _array(key):
            place = f" on {key.place}" if isinstance(key, Resident) else ""
            pairs = zip(self.extents[position], self.actual[position][: array.rank], strict=False)
            return f"{array.dtype}[{', '.join(_spelled(one, size) for one, size in pairs)}]{place}"
        match key:
            case int():
                return f"the same object as {self.name(key)}"
            case type() if key in (str, bytes):
                return self.numbers[position]
            case type(__name__=name):
                return name
            case structures.Layout(cls, ()) if cls is dict:
                return "an empty dict"
            case structures.Layout(cls, items, attributes):
                size = f" of length {items}" if isinstance(items, int) and not attributes else ""
                keys = attributes or (items if isinstance(items, tuple) else ())
                return f"a {cls.__name__}{f' with {reprlib.repr(list(keys))}' if keys else size}"
            case (types.CodeType() as code, _):
                return f"`{code.co_name}` of line {code.co_firstlineno}"
            case (cls, int(length)) if cls is tuple:
                return f"a tuple of length {length}"
            case (Packed(cls, length),):
                return f"a list of {length} {cls.__name__}s"
            case (_, item) if item is UNBOUND:
                return "nothing"
        return reprlib.repr(key and key[-1])


def _is_number(key: Hashable, item: object) -> bool:
    return isinstance(key, type) and isinstance(item, numbers.Number | str | bytes)


def _shown(item: object) -> str:
    return reprlib.repr(item) if isinstance(item, str | bytes) else str(item)


def _spelled(extent: int | Label, size: int) -> str:
    """By the user's name for it, if it has one."""
    return extent.symbol if isinstance(extent, Label) and not extent.is_automatic else str(size)


def _array(key: Any) -> ArrayKey | None:
    key = key.array if isinstance(key, Resident) else key
    return key if isinstance(key, ArrayKey) else None


def _resized(old: _Signature, was: int, new: _Signature, at: int) -> list[int]:
    """The extents that were fixed, and are now others. The keys are equal."""
    pairs = enumerate(zip(old.extents.get(was, ()), new.actual.get(at, ()), strict=True))
    return [index for index, (one, size) in pairs if not isinstance(one, Label) and one != size]


def _change(old: _Signature, was: int, new: _Signature, at: int) -> Change:
    name, before, after = new.name(at), old.spelling(was), new.spelling(at)
    first, second = _array(old.guard_keys[was]), _array(new.guard_keys[at])
    text = f"{name} changed from {before} to {after}"
    if not first or not second:
        return Change(text if before != after else f"{name} is another {after}")
    resized = _resized(old, was, new, at) if first == second else []
    if resized and all(isinstance(new.extents[at][index], Label) for index in resized):
        text = text if before != after else f"{name} has other strides"
        return Change(f"{text}, and what changed is a run-time value from now on")
    if before == after:
        what = f"{name} has other strides, alignment or write access"
        return Change(what, "pass it through `np.ascontiguousarray`")
    if not (axes := {axis: f"n{axis}" for axis in resized if axis < second.rank}):
        return Change(text)
    root = name.strip("`").replace("[", ".").partition(".")[0]
    hint = f"`dynamic_axes={ {root: axes} }` compiles it for every size, or says what is in the way"
    return Change(text, hint)


def _changes(old: _Signature, new: _Signature) -> Iterator[Change]:
    if old.keywords != new.keywords:
        yield Change(f"the keywords changed from {list(old.keywords)} to {list(new.keywords)}")
        return
    changes = [
        Change(f"`{was.spelling}` has been {'added' if was.item is UNBOUND else 'replaced'}")
        for was in old.bindings
        if was.names.get(was.name, UNBOUND) is not was.item
    ]
    changes += _changed_inputs(old, new)
    yield from changes
    added = [at for way, at in new.places.items() if way not in old.places]
    dropped = [at for way, at in old.places.items() if way not in new.places]
    if added and dropped and not changes:
        yield Change(f"{new.name(added[0])} is read where {old.name(dropped[0])} was")
    elif added and not changes:
        yield Change(f"{new.name(added[0])} is a new input")
    elif dropped and not changes:
        yield Change(f"{old.name(dropped[0])} is no longer an input")
    if not changes and not (added or dropped) and old.extents != new.extents:
        yield Change("some run-time sizes have become small, large or unequal")
    if old.overlaps != new.overlaps and not (added or dropped):
        yield Change("the arrays that are written overlap others in another way")
    if old.revision != new.revision:
        yield Change("`implements` has registered a function")


def _changed_inputs(old: _Signature, new: _Signature) -> Iterator[Change]:
    """Among those that both read. What lies inside a changed one goes without saying."""
    changed: set[int | None] = set()
    for way, at in new.places.items():
        if (was := old.places.get(way)) is None:
            continue
        first, second = old.guard_keys[was], new.guard_keys[at]
        if type(first) is int and type(second) is int:
            first, second = old.name(first), new.name(second)
        if new.parents.get(at) in changed:
            changed.add(at)
        elif first != second or _resized(old, was, new, at):
            changed.add(at)
            yield _change(old, was, new, at)
        elif was in old.specialised and old.numbers.get(was) != new.numbers.get(at):
            what = f"{new.name(at)} changed from {old.numbers[was]} to {new.numbers[at]}"
            if at in new.specialised and second in (str, bytes):
                yield Change(what)
            elif at in new.specialised:
                hint = "keep it out of `static_argnames`, axes and the indexes of lists"
                yield Change(f"{what}, and is compiled as a constant", hint)
            else:
                yield Change(f"{what}, and is a run-time value from now on")


class History:
    """The latest compiles of one function. Its owner's lock guards it."""

    def __init__(self) -> None:
        self.count = self._promotions = 0
        self.causes: collections.deque[tuple[int, Change]] = collections.deque(maxlen=_MOST_KEPT)
        self._signatures: collections.deque[_Signature] = collections.deque(maxlen=_MOST_KEPT)

    def cause(self, program: Program, flat: FlatInputs, keywords: Iterable[str]) -> Change | None:
        """How a call differs from the earlier one that is most like it, if there is one."""
        new = _Signature.of(program, flat, keywords)
        found = [list(_changes(old, new)) for old in reversed(self._signatures)]
        if not (changes := min(filter(None, found), key=len, default=None)):
            return None
        text = "; ".join(change.what for change in changes[:_MOST_NAMED])
        more = f"; and {len(changes) - _MOST_NAMED} more" if len(changes) > _MOST_NAMED else ""
        return Change(text + more, changes[0].hint)

    def note(self, program: Program, flat: FlatInputs, keywords: Iterable[str]) -> None:
        """Record a call that is about to compile, and warn if that keeps happening."""
        cause = self.cause(program, flat, keywords)
        self.count += 1
        self._signatures.append(_Signature.of(program, flat, keywords))
        if self.count == 1:
            return
        cause = cause or Change(
            "the last compile failed, or a container changed its representation"
        )
        self.causes.append((self.count, cause))
        if self.count - self._promotions == COMPILES_FOR_WARNING:
            message = f"`{program.graph.name}` keeps recompiling: this is compile {self.count}, "
            message += f"because {cause.what}" + (f"\nhint: {cause.hint}" if cause.hint else "")
            warn_at(user_location(), message, RecompileWarning)

    def note_promotion(self) -> None:
        self.count, self._promotions = self.count + 1, self._promotions + 1
        self.causes.append(
            (self.count, Change("some sizes or numbers kept coming, and got static code"))
        )
