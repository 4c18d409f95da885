"""A pool holds all the lists, or all the objects, that one kind of reference may lead to.

A dynamic list holds its items by value, which will not do for a thing that changes once it is
stored, or that holds others of its kind. Such a thing is *pooled*: its state is a row of a pool,
and variables and containers hold only the number of that row, its *handle*. After

    a, b = Node(5), Node(7)
    b.next = a

`a` is the handle 0 and `b` is 1, and the pool of `Node` has a dynamic list for each attribute:

    key     [5, 7]
    next    [None, handle 0]

A change through one reference is seen through all, and `is` compares handles. Branches and loops
carry the parts of a pool that they change, as they do any dynamic list. A pool ends with the call,
or the region that keeps it to itself: see `control/escapes.py`. Loops collect it: `collection.py`.
`values/representations.py` decides what is pooled.
"""

from __future__ import annotations

from typing import Any, Self

import numpy as np

from numfuse.frontend.containers.dynamic_lists import ListStorage
from numfuse.frontend.heap.things import Filler, Things
from numfuse.frontend.trace import current, refuse
from numfuse.frontend.values.deconstruction import Deconstructor
from numfuse.frontend.values.reconstruction import Constant, Rebuild
from numfuse.frontend.values.representations import Pooled, Representation
from numfuse.frontend.values.structures import Reference, Standin


class Pool(Standin):
    """The state of a pool in one attempt at capture. Python gets it as `Things`."""

    representation: Pooled

    def __init__(self, representation: Pooled) -> None:
        self.representation = representation
        self.parts: dict[Representation, ListStorage] = {}
        self.real: Rebuild = Constant(())  # The caller's own things, which are its first rows.

    @classmethod
    def of(cls, representation: Pooled) -> Self:
        pools = current().pools
        if representation not in pools:
            pools[representation] = cls(representation)
        found: Self = pools[representation]
        return found

    def part(self, representation: Representation) -> ListStorage:
        """It is as old as the call, wherever it is first used."""
        if representation not in self.parts:
            with (trace := current()).at_root():
                made = ListStorage(representation, list)
                self.parts[representation] = trace.born(made, is_input=True)
        return self.parts[representation]

    def is_empty(self) -> bool:
        return all(type(part.length) is int and not part.length for part in self.parts.values())

    def count(self) -> Any:
        """How many rows it has."""
        raise NotImplementedError

    def filler(self, deconstructor: Deconstructor) -> Filler:
        raise NotImplementedError

    def deconstruct(self, deconstructor: Deconstructor) -> Rebuild:
        if not deconstructor.ends_call:
            need = refuse("Python is given something that is held by reference", "pass a copy")
            raise self.representation.give_up(need)
        cls, count = self.representation.cls, deconstructor.of(self.count())
        filler, real = self.filler(deconstructor), self.real
        return lambda run: Things(cls, count(run), real(run), filler)


class PoolReference(Reference):
    pool: Pooled

    def __init__(self, pool: Pooled, handle: Any) -> None:
        self.pool, self.handle = pool, handle
        current().born(self)

    @property
    def python_type(self) -> Any:
        return self.pool.cls

    def is_same(self, other: object) -> Any:
        if not isinstance(other, Reference):
            self.pool.is_compared |= type(other) is self.pool.cls
            return False
        self.pool.is_compared = True
        return other.pool is self.pool and self.handle == other.handle

    def deconstruct(self, deconstructor: Deconstructor) -> Rebuild:
        things = deconstructor.of(self.pool_of(self.pool))
        handle = deconstructor.of(self.handle)
        return lambda run: things(run).take(run, np.array([handle(run)]))[0]
