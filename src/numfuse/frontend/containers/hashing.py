"""Hash tables, for a dict or set with run-time keys. `polyfills.tables` adds most methods.

As in CPython, the entries are in the order of insertion, and a sparse array of slots leads to them.
After `d[5] = 1.0; d[9] = 2.0; del d[5]`:

    entries    [(5, 1.0), (9, 2.0)]       a dynamic list
    words      [[5], [9]]                 each key as int64s: see `keys.py`
    is_live    [False, True]              a removed entry stays until the slots fill up
    slots      0 and 1 where those keys hash to, and -1 elsewhere: see `probing.py`

A table that is passed in starts with its `given` entries, which are only read. `replaced` has those
that get new values, and `removed` those that go, so only what has changed is written back.

A table only saves host calls: whatever it cannot do leaves the container to Python, in the next
attempt.
"""

from __future__ import annotations

import collections
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn, Self

from numfuse.frontend.containers import keys, probing
from numfuse.frontend.containers.dynamic_lists import fields
from numfuse.frontend.containers.given import Given
from numfuse.frontend.containers.lists import DynamicList
from numfuse.frontend.control.generators import Producer
from numfuse.frontend.control.regions import branch, for_each_option
from numfuse.frontend.trace import Scope, current, refuse
from numfuse.frontend.values import representations
from numfuse.frontend.values.convert import as_index, python_scalar, require, truth, value_of
from numfuse.frontend.values.deconstruction import Deconstructor
from numfuse.frontend.values.reconstruction import Applied, Rebuild, Run
from numfuse.frontend.values.representations import Representation
from numfuse.frontend.values.slots import before_change
from numfuse.frontend.values.storage import refuse_if
from numfuse.frontend.values.structures import Standin
from numfuse.frontend.values.tracers import BINARY_OPERATORS, COMPARISONS, Choice, fresh, python_int
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Value
from numfuse.ir.types import BOOL, INDEX, Array, ArrayType
from numfuse.ops import build
from numfuse.ops.indexing import Gather
from numfuse.ops.sources import Undefined
from numfuse.ops.tools import row, row_window

_KEY, _VALUE = 0, 1


class Partial(Standin, Producer):
    """What a subclass does not define, of all that its Python type can do, is left to Python."""

    __hash__ = None  # type: ignore[assignment]

    def leave_to_python(self, *args: Any, **kwargs: Any) -> NoReturn:
        need = refuse("this is not supported with run-time keys", "use an array")
        raise self.representation.give_up(need)

    def __getattr__(self, name: str) -> Any:
        if name == "python_type" or not hasattr(self.python_type, name):
            raise AttributeError(f"this object has no attribute '{name}'")
        self.leave_to_python()

    as_array = __iter__ = __reversed__ = __copy__ = __deepcopy__ = __format__ = leave_to_python
    default_factory = property(leave_to_python, leave_to_python)


for _name in (*COMPARISONS, "neg", "pos", "getitem", "setitem", "delitem", "contains"):
    setattr(Partial, f"__{_name}__", Partial.leave_to_python)
for _name in BINARY_OPERATORS:
    for _side in ("", "r", "i"):
        setattr(Partial, f"__{_side}{_name}__", Partial.leave_to_python)


class _Search(NamedTuple):
    scope: Scope
    state: tuple[Any, ...]
    key: Any
    found: tuple[Any, Any]


def _is_zero(count: Any) -> bool:
    """Whether it is so in every run. A loop that changes it is captured again."""
    return type(count) is int and not count


def is_hashed(item: object) -> bool:
    return isinstance(item, Hashed)


def unordered(members: Any) -> Any:
    """A set that has been filled in another way than CPython would fill it."""
    if isinstance(members, Hashed):
        members.forget_order()
    return members


class Hashed(Partial):
    """For each entry, `words` has its key and `is_live` whether it has not been removed."""

    given: Given | None = None

    def __init__(self, python_type: type, entries: DynamicList, factory: Any = None) -> None:
        self.python_type, self.entries, self.factory = python_type, entries, factory
        self.words = fresh(build.full((0, self._width), 0, INDEX))
        self.is_live = fresh(build.full((0,), False, BOOL))
        self.slots = fresh(probing.empty(probing.FEWEST_SLOTS))
        self.live: Any = 0
        self.removals: Any = 0
        self.is_ordered: Any = True  # Whether adding the entries to a set gives it Python's order.

    def new_list(self) -> DynamicList:
        """An empty one, for entries like these."""
        made = type(self.entries)(self.representation, list)
        current().origins[id(made)] = representations.sites_of(self.entries)
        return made

    def emptied(self, python_type: type | None = None) -> Self:
        """A new table of this kind."""
        cls = python_type or self.python_type
        made: Self = current().born(type(self)(cls, self.new_list(), self.factory))
        return made

    def start_from(self, given: Given) -> None:
        """For each given entry, `places` has its index in `replaced`, or -1."""
        self.given, self.replaced, self.removed = given, self.new_list(), self.new_list()
        count = given.count
        self.places = fresh(build.full((count,), -1, INDEX))
        if given.schema.item is None:
            return
        form = self.representation.key = self._covering(given.part(0, _KEY))

        def place(position: Value, words: Value, slots: Value) -> list[Value]:
            own = keys.words_of(given.part(position.dim, _KEY), form)
            for at, word in enumerate(own):
                words = build.update(words, row_window(words.shape, [position.dim, at]), word)
            return [words, probing.placed(slots, own, position)]

        blank = Undefined(ArrayType((count, self._width), INDEX))()
        words, slots = build.repeat(count, [blank, probing.roomy(count)], place)
        self.words, self.slots, self.live = fresh(words), fresh(slots), python_int(count)
        self.is_live = fresh(build.full((count,), True, BOOL))

    @property
    def representation(self) -> Representation:
        return self.entries.representation

    @property
    def _width(self) -> int:
        return keys.width(self.representation.key)

    @property
    def _first(self) -> Dim:
        """The position of the first of `entries`."""
        return self.given.count if self.given else 0

    def given_count(self) -> Any:
        return python_int(self._first)

    def end(self) -> Any:
        """One more than the last position."""
        return python_int(self._first + self.entries.size)

    def is_as_given(self) -> bool:
        lists = (self.entries, self.replaced, self.removed) if self.given else ()
        return bool(lists) and all(_is_zero(one.length) for one in lists)

    def has_only_shrunk(self) -> bool:
        """Whether it is sure to hold only what it was given, in the same slots."""
        return bool(self.given) and self.is_ordered is True and _is_zero(self.entries.length)

    def _change(self, **attributes: Any) -> None:
        for name, item in attributes.items():
            before_change(self, name)
            setattr(self, name, fresh(item) if isinstance(item, Value) else item)

    def _covering(self, key: Any) -> keys.Form:
        """The form of the keys, if this is to be one. They must be alike, such as all pairs."""
        try:
            form, known = keys.form_of(key), self.representation.key
            return form if known is None else keys.joined(form, known)
        except keys.Unlike:
            self.leave_to_python()

    def _words_of(self, key: Any) -> list[Value]:
        if (form := self._covering(key)) != self.representation.key:
            self.representation.key = form
            current().decisions.note("the keys of this hash table have a form")
            current().decisions.restart_if_changed()
        return keys.words_of(key, form)

    def find(self, key: Any) -> tuple[Any, Any]:
        """Where to `insert` the key, and the position of its entry, or -1 if there is none.

        `if key in d: d[key] += 1` searches once, since the table stays the same meanwhile.
        """
        trace = current()
        state = (self, self.slots.value, self.words.value, self.is_live.value)
        scopes = list(itertools.takewhile(lambda one: not one.is_subgraph, trace.scope.chain()))
        for earlier in trace.searches:
            is_open = any(earlier.scope is scope for scope in scopes)
            if is_open and all(map(operator.is_, earlier.state, state)):
                if keys.are_same(earlier.key, key):
                    return earlier.found  # type: ignore[no-any-return]
        found = self._search(key)
        trace.searches.append(_Search(trace.scope, state, key, found))
        return found

    def _search(self, key: Any) -> tuple[Any, Any]:
        key = keys.with_run_time_texts(key)
        words, missing = self._words_of(key), build.constant(-1, INDEX)
        slot, position = probing.search(self.slots.value, self.words.value, words)
        if not _is_zero(self.removals):
            held, is_live = position, self.is_live.value
            (position,) = build.branch(
                build.at_most(0, held.dim),
                lambda: [build.select(row(is_live, held.dim), held, missing)],
                lambda: [missing],
            )
        if not keys.are_exact(key) and (self._first != 0 or not _is_zero(self.entries.length)):
            branch(
                build.at_most(0, position.dim), lambda: self._confirm(position, key), lambda: None
            )
        return tuple(map(python_scalar, (slot, *words))), python_scalar(position)

    def _confirm(self, position: Value, key: Any) -> None:
        def compare(stored: Any) -> None:
            differs = build.apply("invert", truth(current().call(operator.eq, stored, key)))
            refuse_if(differs, "two different keys have one 64-bit hash", "drop `strict=True`")

        self._use(position.dim, _KEY, compare)

    def position_of(self, key: Any) -> Any:
        """A variable that is None on some path is often looked up, as in following parents."""
        if type(key) is Choice:
            return for_each_option(key, self.position_of)
        if key is None and self.representation.key is not keys.Part.TAGGED:
            return -1
        return self.find(key)[1]

    def insert(self, place: tuple[Any, ...], key: Any, value: Any) -> None:
        message = "this key is a NaN, which Python finds again only by its identity"
        refuse_if(keys.has_nan(key), message, "leave out the NaNs")
        slot, *words = map(value_of, place)
        known, added = self.words.value, [build.reshape(word, (1, 1)) for word in words]
        self.entries.push([(keys.with_run_time_texts(key), value)])
        self._change(
            slots=probing.replaced(self.slots.value, slot, build.dim_value(known.shape[0])),
            words=build.concatenate([known, build.concatenate(added, 1)], 0),
            is_live=build.concatenate([self.is_live.value, build.full((1,), True, BOOL)], 0),
            live=python_int(as_index(self.live) + 1),
        )

    def is_crowded(self) -> Any:
        return python_scalar(build.at_most(self.slots.dims[0], 2 * self.words.dims[0]))

    def keep(self, order: Any) -> None:
        """Keep only the given entries, and the `entries` at these indexes. It needs a `rehash`."""
        self.entries.become(self.entries.taken(order))
        positions = order.value
        if self.given:
            shift = build.broadcast(build.dim_value(self._first), order.dims, [])
            firsts = build.iota((self._first,), 0)
            positions = build.concatenate([firsts, build.add(positions, shift)], 0)
        words, is_live = (Gather()(one.value, positions) for one in (self.words, self.is_live))
        self._change(words=words, is_live=is_live)

    def rehash(self) -> None:
        message = f"a compiled dict or set holds fewer than {probing.MOST_KEYS:,} entries"
        require(build.at_most(self.words.dims[0], probing.MOST_KEYS - 1), MemoryError, message)
        is_live = self.is_live.value if self.given and not _is_zero(self.removals) else None
        self._change(slots=probing.filled(self.words.value, self._width, is_live))

    def key_at(self, position: Any) -> Any:
        return self._use(as_index(position), _KEY, lambda key: key)

    def value_at(self, position: Any) -> Any:
        return self._use(as_index(position), _VALUE, lambda value: value)

    def _use(self, position: Dim, index: int, use: Callable[[Any], Any]) -> Any:
        """`use` the key or the value at a position, wherever that lies."""

        def added() -> Any:
            return use(self.entries.read(position - self._first)[index])

        if not (given := self.given) or given.schema.item is None:
            return added()

        def earlier() -> Any:
            if index == _KEY or _is_zero(self.replaced.length):
                return use(given.part(position, index))
            place = row(self.places.value, position).dim
            return branch(
                build.at_most(0, place),
                lambda: use(self.replaced.read(place)[index]),
                lambda: use(given.part(position, index)),
            )

        if _is_zero(self.entries.length):
            return earlier()
        return branch(build.at_most(self._first, position), added, earlier)

    def has_entry(self, position: Any) -> Any:
        return python_scalar(row(self.is_live.value, as_index(position)))

    def replace(self, position: Any, value: Any) -> None:
        at, given = as_index(position), self.given

        def overwrite(entries: DynamicList, index: Dim) -> None:
            entries.write(index, (entries.read(index)[_KEY], value))

        def first_time() -> None:
            assert given
            index = build.dim_value(self.replaced.size)
            self.replaced.push([(given.part(at, _KEY), value)])
            self._change(places=probing.replaced(self.places.value, build.dim_value(at), index))

        def earlier() -> None:
            if _is_zero(self.replaced.length):
                return first_time()
            place = row(self.places.value, at).dim
            branch(build.at_most(0, place), lambda: overwrite(self.replaced, place), first_time)
            return None

        if not given or given.schema.item is None:
            overwrite(self.entries, at)
        elif _is_zero(self.entries.length):
            earlier()
        else:
            is_added = build.at_most(self._first, at)
            branch(is_added, lambda: overwrite(self.entries, at - self._first), earlier)

    def drop(self, position: Any) -> None:
        if (given := self.given) and given.schema.item:
            at = as_index(position)
            branch(
                build.at_most(self._first, at),
                lambda: None,
                lambda: self.removed.push([(given.part(at, _KEY), given.part(at, _VALUE))]),
            )
        self._change(
            is_live=probing.replaced(self.is_live.value, value_of(position), build.constant(False)),
            live=python_int(as_index(self.live) - 1),
            removals=python_int(as_index(self.removals) + 1),
        )

    def require_no_removal_since(self, removals: Any) -> None:
        message = "this loop replaces keys of the dict that it runs over"
        refuse_if(truth(self.removals != removals), message, "loop over `list(...)` of its keys")

    def forget_order(self) -> None:
        self._change(is_ordered=False)

    def has_order(self) -> bool:
        """Removals change where a set puts what is added later."""
        is_set = not issubclass(self.python_type, dict)
        return not is_set or (self.is_ordered is True and _is_zero(self.removals))

    def python_hashes(self) -> Any:
        """Of each entry's key."""
        if (found := keys.python_hashes(self.words.value, self.representation.key)) is None:
            self.leave_to_python()
        return fresh(found)

    def _added(self, deconstructor: Deconstructor) -> Rebuild:
        entries = self.entries.deconstruct_with(deconstructor, fields)
        if _is_zero(self.removals):
            return entries
        return Applied(_only_live, [entries, deconstructor.operand(self.is_live.value)])

    def deconstruct(self, deconstructor: Deconstructor) -> Rebuild:
        cls: Any = self.python_type
        if self.given or not self.has_order():
            self.leave_to_python()
        added, factory = self._added(deconstructor), deconstructor.of(self.factory)

        def rebuild(run: Run) -> Any:
            if cls is frozenset:
                return frozenset(next(iter(added(run)), ()))
            made = cls(factory(run)) if cls is collections.defaultdict else cls()
            _store(made, added(run))
            return made

        return rebuild

    def write_back(self, deconstructor: Deconstructor, real: Rebuild) -> Rebuild:
        """Makes in the caller's table the changes that this one has had."""
        if not (self.has_order() or self.has_only_shrunk()) and current().decisions.may_break:
            self.leave_to_python()
        lists = (self.replaced, self.removed)
        parts = (one.deconstruct_with(deconstructor, fields) for one in lists)
        return Applied(_edit, [real, *parts, self._added(deconstructor)])


_Columns = Sequence[Iterable[Any]]  # The keys and the values, or nothing if there never are any.


def _only_live(columns: Sequence[list[Any]], is_live: Array) -> _Columns:
    flags = is_live[len(is_live) - len(columns[_KEY]) :].tolist() if columns else ()
    return [itertools.compress(column, flags) for column in columns]


def _store(table: Any, columns: _Columns) -> None:
    if columns and isinstance(table, set):
        table.update(columns[_KEY])
    elif columns:
        dict.update(table, zip(*columns, strict=True))


def _edit(table: Any, replaced: _Columns, removed: _Columns, added: _Columns) -> None:
    _store(table, replaced)
    gone = removed[_KEY] if removed else ()
    if isinstance(table, set):
        collections.deque(map(table.discard, gone), maxlen=0)
    else:
        collections.deque(map(table.pop, gone, itertools.repeat(None)), maxlen=0)
    _store(table, added)
