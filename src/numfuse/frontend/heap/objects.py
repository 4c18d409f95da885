"""Pooled objects. A pool has a dynamic list, a *field*, for each attribute that any of them has.

An attribute that `__init__` always sets, before anything reads it, is taken to be there. Any other
field holds UNBOUND until it is set.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NoReturn

from numfuse.frontend.containers.dynamic_lists import ListStorage, may_be_unbound
from numfuse.frontend.heap.pools import Pool, PoolReference
from numfuse.frontend.heap.things import Filler
from numfuse.frontend.trace import current, refuse
from numfuse.frontend.values.abstract_values import Same
from numfuse.frontend.values.convert import as_index
from numfuse.frontend.values.deconstruction import Deconstructor
from numfuse.frontend.values.reconstruction import Run
from numfuse.frontend.values.representations import Form, Pooled, Representation
from numfuse.frontend.values.slots import before_change
from numfuse.frontend.values.tracers import NOTHING, UNBOUND
from numfuse.ir.types import Array


class ObjectPool(Pool):
    def __init__(self, representation: Pooled) -> None:
        super().__init__(representation)
        self._rows = self.part(Representation(Form.DYNAMIC, representation.need, Same(None)))
        # The objects whose `__init__` is running, each with True under the names that it has set.
        self._unfinished: list[tuple[PooledObject, SimpleNamespace]] = []

    def _fields(self) -> dict[str, ListStorage]:
        parts = self.representation.parts.items()
        return {name: self.part(part) for name, part in parts if name and part.item}

    @contextlib.contextmanager
    def making(self) -> Iterator[PooledObject]:
        """Around `__init__`. One attempt learns of all the attributes that it sets."""
        trace, made = current(), PooledObject(self.representation, self._rows.length)
        trace.decisions.restart_if_changed()
        self._rows.push([None])
        for field in self._fields().values():
            field.push([UNBOUND if may_be_unbound(field.representation.item) else NOTHING])
        assigned = trace.born(SimpleNamespace())
        self._unfinished.append((made, assigned))
        try:
            yield made
        finally:
            self._unfinished.pop()
        for name, part in self.representation.parts.items():
            if name and part.item and vars(assigned).get(name) is not True:
                part.widen([UNBOUND])
        trace.decisions.restart_if_changed()
        early = [name for name in self._fields() if name in vars(assigned)]
        if early != list(vars(assigned)):
            made.give_up()  # Its attributes would come back in another order.

    def load(self, owner: PooledObject, name: str) -> Any:
        """One of the object's own attributes, or UNBOUND."""
        part = self.representation.parts.get(name)
        if not (part and part.item):
            return UNBOUND
        if any(vars(assigned).get(name) is not True for _, assigned in self._unfinished):
            part.widen([UNBOUND])
        current().decisions.restart_if_changed()
        return self.part(part).read(as_index(owner.handle))

    def store(self, owner: PooledObject, name: str, value: Any = UNBOUND) -> None:
        part, decisions = self.representation.part(name), current().decisions
        part.widen([value])
        assigned = next((names for made, names in self._unfinished if made is owner), None)
        if assigned is not None:
            before_change(assigned, name)
            setattr(assigned, name, True)
        if assigned is None or not decisions.has_changed:
            decisions.restart_if_changed()
            self.part(part).write(as_index(owner.handle), value)

    def count(self) -> Any:
        return self._rows.length

    def filler(self, deconstructor: Deconstructor) -> Filler:
        fields = self._fields()
        optional = [name for name, one in fields.items() if may_be_unbound(one.representation.item)]
        if len(optional) > 1:
            need = refuse("the order of these objects' attributes is not known", "set them all")
            raise self.representation.give_up(need)
        columns = {name: field.deconstruct_rows(deconstructor) for name, field in fields.items()}

        def fill(run: Run, blanks: list[Any], handles: Array) -> None:
            for name, column in columns.items():
                owners, values = blanks, column(run, handles)
                if name in optional:
                    are_set = [value is not UNBOUND for value in values]
                    owners, values = (
                        list(itertools.compress(x, are_set)) for x in (owners, values)
                    )
                collections.deque(map(setattr, owners, itertools.repeat(name), values), maxlen=0)

        return fill


class PooledObject(PoolReference):
    """The hooks give it the methods of its class. Code without hooks can do nothing with it."""

    @classmethod
    def pool_of(cls, representation: Pooled) -> ObjectPool:
        return ObjectPool.of(representation)

    @property
    def representation(self) -> Pooled:
        return self.pool

    def load(self, name: str) -> Any:
        return self.pool_of(self.pool).load(self, name)

    def store(self, name: str, value: Any) -> None:
        self.pool_of(self.pool).store(self, name, value)

    def give_up(self, *args: Any, **kwargs: Any) -> NoReturn:
        message = f"this is not supported on a `{self.pool.cls.__name__}` that is linked or listed"
        raise self.pool.give_up(refuse(message, "use its attributes and methods"))

    def __getattr__(self, name: str) -> Any:
        if name in ("pool", "handle") or (name[:2] == "__" and not hasattr(self.pool.cls, name)):
            raise AttributeError(name)
        self.give_up()

    def __eq__(self, other: object) -> Any:
        return self.is_same(other)

    def __ne__(self, other: object) -> Any:
        same = self.is_same(other)
        return not same if type(same) is bool else same ^ True

    def __hash__(self) -> int:
        """A dict or a set that is asked to take it may become a hash table instead."""
        if objection := current().objection:
            raise objection(refuse("this key is known only at run time", "use an index as the key"))
        self.give_up()

    __repr__ = __format__ = __copy__ = __deepcopy__ = __call__ = give_up
    __iter__ = __getitem__ = __lt__ = __le__ = __gt__ = __ge__ = as_array = give_up
