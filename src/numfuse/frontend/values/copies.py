"""Keeps an array or container the same as its copies in dynamic lists and Python objects.

A change to either gives the container another representation, or is refused.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from numfuse.frontend.decisions import Topic
from numfuse.frontend.trace import current, refuse
from numfuse.frontend.values import structures
from numfuse.frontend.values.convert import truth
from numfuse.frontend.values.representations import Representation, hosting, may_host, to_host
from numfuse.frontend.values.storage import Allocation, Cell, allocation_of, refuse_if
from numfuse.frontend.values.tracers import Choice, Opaque, TracedArray


def _mutable_parts(item: Any, seen: set[int]) -> Iterator[Any]:
    if id(item) in seen:
        return
    seen.add(id(item))
    if isinstance(item, TracedArray):
        yield item
    elif isinstance(item, Choice) or structures.is_container(item):
        if not isinstance(item, Choice) and structures.is_mutable(type(item)):
            yield item
        for part in item.options if isinstance(item, Choice) else structures.split(item)[1]:
            yield from _mutable_parts(part, seen)


def _allocations(part: Any) -> list[Allocation]:
    allocation = part.cell if isinstance(part, TracedArray) else allocation_of(part)
    return [allocation, *(link.other for link in allocation.links)]


def arrays_in(item: Any) -> list[TracedArray]:
    return [part for part in _mutable_parts(item, set()) if isinstance(part, TracedArray)]


def require_identities(*pair: Any) -> None:
    """Refuse `is` between a copy and something that it may be a copy of."""
    known = [
        _allocations(item)
        for item in pair
        if isinstance(item, TracedArray) or id(item) in current().allocations
    ]
    is_hosted = any(isinstance(item, Opaque) and not item.is_certain for item in pair)
    is_copied = len(known) == 2 and any(one.is_copy for side in known for one in side)
    are_held = known and all(any(one.objection for one in side) for side in known)
    if are_held and (is_hosted or (is_copied and type(pair[0]) is type(pair[1]))):
        raise refuse(
            "`is` cannot recognise an item of a list or dict that changes at run time",
            "compare indexes or values instead",
        )


def hold(item: Any, representation: Representation | None, is_copy: bool = False) -> None:
    """A copy of `item` has been stored, in a list or by Python, so the original may not change."""

    def objection(part: Any) -> Callable[[], BaseException]:
        is_array = isinstance(part, TracedArray)
        what, owner = ("an array", None) if is_array else (f"a {type(part).__name__}", part)

        def on_change() -> BaseException:
            need = refuse(
                f"this changes {what} that is also held by a list or dict that changes at run "
                "time, or by an exception",
                "store a copy of it there, or make a new one rather than change it",
            )
            return representation.give_up(need) if representation else to_host(owner, need)

        return on_change

    for part in _mutable_parts(item, set()):
        for held in _allocations(part):
            held.objection = objection(part)
            held.is_copy |= is_copy
        if not isinstance(part, TracedArray) and current().original(part) is not None:
            raise objection(part)()  # The caller would get back a copy of its own object.
        if representation is None:
            _note_copy(part.cell if isinstance(part, TracedArray) else part)


def _note_copy(original: Any) -> None:
    """In a loop, a change that has been captured already may come after this."""
    trace = current()
    trace.copied.append(original)
    if not (trace.changes_copies and trace.scope.parent):
        return
    if not isinstance(original, Cell):
        _leave_to_python([original])
    elif original.birth < [*trace.scope.chain()][-2].start:
        trace.decisions.require(Topic.LENDS_ARRAYS)


def _leave_to_python(originals: Iterable[Any]) -> None:
    need = refuse("Python may change a copy of this container", "use an array")
    for item in filter(may_host, originals):
        current().decisions.decide(hosting(item, need))
    current().decisions.restart_if_changed()


def before_hosted_change(target: Any, may_be_array: bool) -> None:
    """Python is about to change `target`, which may be a copy that it holds."""
    if not isinstance(target, Opaque) or target.is_certain:
        return
    trace = current()
    trace.changes_copies = True
    _leave_to_python(item for item in trace.copied if not isinstance(item, Cell))
    is_shared = any(isinstance(item, Cell) and item.is_reachable() for item in trace.copied)
    if may_be_array and (is_shared or trace.decisions[Topic.LENDS_ARRAYS]):
        refuse_if(
            truth(trace.call(isinstance, target, np.ndarray)),
            "this changes an array in a Python container, which may also be another variable",
            "store a `.copy()` in the container, or make a new array rather than change it",
        )
