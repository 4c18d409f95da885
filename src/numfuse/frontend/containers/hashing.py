"""Hash tables, for a dict or set with run-time keys. `polyfills.tables` adds most methods.

As in CPython, the entries are in the order of insertion, and a sparse array of slots leads to them.
After `d[5] = 1.0; d[9] = 2.0; del d[5]`:

    entries    [(5, 1.0), (9, 2.0)]       a dynamic list
    words      [[5], [9]]                 each key as int64s, to hash and compare
    is_live    [False, True]              a removed entry stays until the slots fill up
    slots      0 and 1 where those keys hash to, and -1 elsewhere: see `probing.py`

A table only saves host calls: whatever it cannot do leaves the container to Python, in the next
attempt.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

from numfuse.frontend.containers import probing
from numfuse.frontend.containers.dynamic_lists import fields
from numfuse.frontend.containers.lists import DynamicList
from numfuse.frontend.control.generators import Producer
from numfuse.frontend.control.regions import for_each_option
from numfuse.frontend.trace import current, refuse
from numfuse.frontend.values import structures
from numfuse.frontend.values.convert import as_index, is_number, python_scalar, truth, value_of
from numfuse.frontend.values.deconstruction import Deconstructor
from numfuse.frontend.values.reconstruction import Rebuild, Run
from numfuse.frontend.values.representations import Representation
from numfuse.frontend.values.slots import before_change
from numfuse.frontend.values.storage import refuse_if
from numfuse.frontend.values.structures import Standin
from numfuse.frontend.values.tracers import BINARY_OPERATORS, COMPARISONS, Choice, fresh, python_int
from numfuse.ir.graph import Value
from numfuse.ir.types import BOOL, INDEX
from numfuse.ops import build
from numfuse.ops.indexing import Gather
from numfuse.ops.tools import row

_FEWEST_SLOTS = 16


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


class Hashed(Partial):
    """For each entry, `words` has its key and `is_live` whether it has not been removed."""

    def __init__(self, python_type: type, entries: DynamicList, factory: Any = None) -> None:
        self.python_type, self.entries, self.factory = python_type, entries, factory
        self.words = fresh(build.full((0, self._width), 0, INDEX))
        self.is_live = fresh(build.full((0,), False, BOOL))
        self.slots = fresh(probing.empty(_FEWEST_SLOTS))
        self.live: Any = 0
        self.removals: Any = 0

    @property
    def representation(self) -> Representation:
        return self.entries.representation

    @property
    def _width(self) -> int:
        return len(list(structures.nested(self.representation.key)))

    def _change(self, **attributes: Any) -> None:
        for name, item in attributes.items():
            before_change(self, name)
            setattr(self, name, fresh(item) if isinstance(item, Value) else item)

    def _as_words(self, key: Any) -> Any:
        """The key with an int64 for each integer. Equal keys, and no others, give equal words."""
        if isinstance(key, Choice):
            return for_each_option(key, self._as_words)
        if type(key) is tuple:
            return tuple(map(self._as_words, key))
        if not is_number(key) or (type(key) is int and not -(2**63) <= key < 2**63):
            self.leave_to_python()
        if (value := value_of(key)).dtype.kind not in "biu":
            self.leave_to_python()
        word = build.cast(value, INDEX)
        if np.can_cast(value.dtype, INDEX):
            return python_scalar(word)
        return [python_scalar(word)]  # A uint64. As a list, it has a form of its own.

    def words_of(self, key: Any) -> tuple[Any, ...]:
        """All keys must have one form, such as a pair of integers."""
        words = self._as_words(key)
        form = structures.map_nested(
            lambda word: Choice if isinstance(word, Choice) else int, words
        )
        if self.representation.key is None:
            self.representation.key = form
            current().decisions.note("the keys of this hash table have a form")
            current().decisions.restart_if_changed()
        if form != self.representation.key or set(structures.nested(form)) != {int}:
            self.leave_to_python()
        return tuple(structures.nested(words))

    def find(self, words: tuple[Any, ...]) -> tuple[Any, Any]:
        """The key's slot, and the position of its entry, or -1 if that is missing or removed."""
        slots, is_live, missing = self.slots.value, self.is_live.value, build.constant(-1, INDEX)
        slot = probing.slot_of(slots, self.words.value, list(map(value_of, words)))
        held = row(slots, slot.dim)
        (position,) = build.branch(
            build.at_most(0, held.dim),
            lambda: [build.select(row(is_live, held.dim), held, missing)],
            lambda: [missing],
        )
        return python_scalar(slot), python_scalar(position)

    def position_of(self, key: Any) -> Any:
        """A variable that is None on some path is often looked up, as in following parents."""
        if isinstance(key, Choice):
            return for_each_option(key, self.position_of)
        return -1 if key is None else self.find(self.words_of(key))[1]

    def insert(self, slot: Any, words: tuple[Any, ...], key: Any, value: Any) -> None:
        keys, added = self.words.value, [build.reshape(value_of(word), (1, 1)) for word in words]
        self.entries.push([(key, value)])
        self._change(
            slots=probing.replaced(
                self.slots.value, value_of(slot), build.dim_value(keys.shape[0])
            ),
            words=build.concatenate([keys, build.concatenate(added, 1)], 0),
            is_live=build.concatenate([self.is_live.value, build.full((1,), True, BOOL)], 0),
            live=python_int(as_index(self.live) + 1),
        )

    def is_crowded(self) -> Any:
        return python_scalar(build.at_most(self.slots.dims[0], 2 * self.words.dims[0]))

    def keep(self, order: Any) -> None:
        """Keep only the entries at these positions, which are live. It needs a `rehash`."""
        self.entries.become(self.entries.taken(order))
        words = Gather()(self.words.value, order.value)
        self._change(words=words, is_live=build.full(order.dims, True, BOOL))

    def rehash(self) -> None:
        self._change(slots=probing.filled(self.words.value, self._width))

    def entry(self, position: Any) -> Any:
        return self.entries.read(as_index(position))

    def has_entry(self, position: Any) -> Any:
        return python_scalar(row(self.is_live.value, as_index(position)))

    def replace(self, position: Any, value: Any) -> None:
        self.entries.write(as_index(position), (self.entry(position)[0], value))

    def drop(self, position: Any) -> None:
        self._change(
            is_live=probing.replaced(self.is_live.value, value_of(position), build.constant(False)),
            live=python_int(as_index(self.live) - 1),
            removals=python_int(as_index(self.removals) + 1),
        )

    def require_no_removal_since(self, removals: Any) -> None:
        message = "this loop replaces keys of the dict that it runs over"
        refuse_if(truth(self.removals != removals), message, "loop over `list(...)` of its keys")

    def deconstruct(self, deconstructor: Deconstructor) -> Rebuild:
        cls: Any = self.python_type
        if cls is set and (type(self.removals) is not int or self.removals):
            self.leave_to_python()  # Removals change the order of a set.
        entries = self.entries.deconstruct_with(deconstructor, fields)
        live, factory = deconstructor.operand(self.is_live.value), deconstructor.of(self.factory)

        def rebuild(run: Run) -> Any:
            keys, values = entries(run) or ((), ())
            if cls is set:
                return set(keys)
            items: Iterator[tuple[Any, Any]] = zip(keys, values, strict=True)
            if not (is_live := live(run)).all():
                items = itertools.compress(items, is_live.tolist())
            made = cls(factory(run)) if cls is collections.defaultdict else cls()
            dict.update(made, items)
            return made

        return rebuild
