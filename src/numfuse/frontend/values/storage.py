"""Storage and views: how NumPy's mutable memory becomes the graph's immutable values.

This is functionalisation. A *cell* holds the current contents of one allocation, as a value. An
array is a view on a cell: a list of steps that a read applies and a write inverts.

    a = np.zeros(4)    a new cell holds v0
    b = a[1:3]         the same cell, through the window [1:3]
    b[...] = x         the cell now holds v1 = update(v0, [1:3], x)
    a.sum()            reads v1, and so sees the write

After `c = a if test else b`, `c` is one of two allocations, and only the run knows which. It gets a
cell of its own, *linked* to each by a run-time flag. Of cells that are really one, the newest has
the contents, so after `c[0] = 1` a read of `a` is a branch on its flag.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from numfuse.errors import CaptureError
from numfuse.frontend.decisions import Topic
from numfuse.frontend.trace import current, refuse, tick
from numfuse.ir.dims import Shape
from numfuse.ir.graph import Value, emit
from numfuse.ops import build
from numfuse.ops.effects import Check
from numfuse.ops.views import Window


class Step(Protocol):
    """One stage on the way from a cell to a view of it."""

    def read(self, base: Value) -> Value: ...

    def write(self, base: Value, new: Value) -> Value:
        """`base`, changed so that `read` gives `new`."""


@dataclass(frozen=True)
class Windowed:
    window: Window

    def read(self, base: Value) -> Value:
        return build.view(base, self.window)

    def write(self, base: Value, new: Value) -> Value:
        return build.update(base, self.window, new)


@dataclass(frozen=True)
class Reshaped:
    shape: Shape

    def read(self, base: Value) -> Value:
        return build.reshape(base, self.shape)

    def write(self, base: Value, new: Value) -> Value:
        return build.reshape(new, base.shape)


@dataclass(frozen=True)
class Link:
    other: Allocation
    flag: Value  # Whether the two share memory, at run time.
    exact: bool  # If they do, they are the same array, element for element.
    is_join: bool = False  # Whether a branch or loop made it, by copying one of the two.


def retype(value: Value, shape: Shape) -> Value:
    """`value`, under a shape that is equal at run time though spelled differently."""
    return build.view(value, Window.whole(shape))


def refuse_if(flag: Value, message: str, hint: str) -> None:
    """Refuse at run time, in the runs where `flag` is true."""
    refusal = refuse(message, hint)
    if (truth := build.known(flag)) is None:
        check = Check(CaptureError, message, lambda: CaptureError(message, refusal.where, hint))
        emit(check, [build.apply("invert", flag)])
    elif truth:
        if current().scope.parent is None:
            raise refusal
        emit(Check(CaptureError, message, lambda: refusal), [build.constant(False)])


class Allocation:
    """The identity of an array's memory or of a container, as a slot that holds its links."""

    def __init__(self, birth: int) -> None:
        self.birth = birth
        self.links: tuple[Link, ...] = ()
        self.is_copy = False  # Whether it was read from a dynamic list, which has no identities.
        # To any write: see `copies.hold`.
        self.objection: Callable[[], BaseException] | None = None

    @property
    def key(self) -> Hashable:
        return self

    def get(self) -> Any:
        return self.links

    def set(self, state: Any) -> None:
        self.links = state

    def is_reachable(self) -> bool:
        return True

    def link(self, other: Allocation, flag: Value, exact: bool, is_join: bool = False) -> None:
        for one, two in ((self, other), (other, self)):
            current().touch(one)
            one.links = (*one.links, Link(two, flag, exact, is_join))

    def require_unshared(self, what: str) -> None:
        """Refuse a write in the runs where something that it cannot reach would have to see it."""
        if self.objection:
            raise self.objection()
        for link in self.links:
            if not link.exact and link.other.is_reachable():
                if link.is_join and isinstance(self, Cell):
                    current().decisions.require(Topic.KEEPS_VIEWS)
                refuse_if(
                    link.flag,
                    f"this changes {what} that is shared with another variable, in a way that "
                    "depends on an earlier branch, loop or memory layout",
                    "call `.copy()` where one variable is given the other, or a view of it",
                )


def allocation_of(container: object) -> Allocation:
    trace = current()
    if id(container) not in trace.allocations:
        trace.allocations[id(container)] = (container, Allocation(trace.birth(container)))
    found: Allocation = trace.allocations[id(container)][1]
    return found


class _Holder:
    """Kept alive by the views on one cell."""


class Cell(Allocation):
    """The memory of an array. Its axes are in memory order."""

    is_swapped = False  # Whether NumPy would hold it in the other order: see `byte_order`.

    def __init__(self, value: Value, *, layout_known: bool = True, read_only: bool = False) -> None:
        super().__init__(tick())
        self.value = value
        self.layout_known = layout_known  # Whether NumPy's strides are those that we track.
        self.read_only = read_only
        self.dirty = False  # Whether it may hold writes that older linked cells lack.
        self._holder: Callable[[], _Holder | None] = lambda: None

    def get(self) -> tuple[Value, bool, tuple[Link, ...]]:
        return self.value, self.dirty, self.links

    def set(self, state: tuple[Value, bool, tuple[Link, ...]]) -> None:
        self.value, self.dirty, self.links = state

    def store(self, value: Value) -> None:
        current().assign(self, (value, True, self.links))

    def hold(self) -> object:
        """A handle for a view to keep. Once all are dropped, no new link to this cell is needed."""
        holder = self._holder() or _Holder()
        self._holder = weakref.ref(holder)
        return holder

    def is_reachable(self) -> bool:
        return self._holder() is not None

    def twins(self) -> list[tuple[Cell, Value]]:
        """The cells that may be this very array, oldest first, each with its flag."""
        exact = [(link.other, link.flag) for link in self.links if link.exact]
        cells = [(other, flag) for other, flag in exact if isinstance(other, Cell)]
        return sorted(cells, key=lambda pair: pair[0].birth)

    def newer_twins(self) -> list[tuple[Cell, Value]]:
        return [pair for pair in self.twins() if pair[0].birth > self.birth and not self.read_only]

    def read(self, steps: Sequence[Step] = ()) -> Value:
        def newest(twins: Sequence[tuple[Cell, Value]]) -> Value:
            if not twins:
                return _read(self.value, steps)
            *older, (twin, flag) = twins
            shape = self.value.shape
            return _choose(
                flag, lambda: _read(retype(twin.value, shape), steps), lambda: newest(older)
            )

        return newest([pair for pair in self.newer_twins() if pair[0].dirty] if self.links else ())

    def write(self, steps: Sequence[Step], new: Value) -> None:
        self.require_unshared("an array")
        for twin, flag in self.twins():
            if twin.read_only:
                writable = build.apply("invert", flag)
                build.check(writable, ValueError, "assignment destination is read-only")
        self.store(_write(self.read(), steps, new))
        for twin, flag in self.newer_twins():
            if twin.dirty or twin.is_reachable():
                self._pass_on(twin, flag)

    def _pass_on(self, twin: Cell, flag: Value) -> None:
        old = twin.value
        twin.store(_choose(flag, lambda: retype(self.value, old.shape), lambda: old))


def _choose(flag: Value, if_true: Callable[[], Value], if_false: Callable[[], Value]) -> Value:
    return build.branch(flag, lambda: [if_true()], lambda: [if_false()])[0]


def _read(value: Value, steps: Sequence[Step]) -> Value:
    for step in steps:
        value = step.read(value)
    return value


def _write(base: Value, steps: Sequence[Step], new: Value) -> Value:
    if not steps:
        return new
    if len(steps) > 1:
        new = _write(steps[0].read(base), steps[1:], new)
    return steps[0].write(base, new)
