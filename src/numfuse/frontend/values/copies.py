"""Keeps an array or container the same as its copies, which dynamic lists and host calls hold.

A change to either gives the container another representation, or is refused.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from numfuse.frontend.trace import current, refuse
from numfuse.frontend.values import representations, structures
from numfuse.frontend.values.representations import Representation
from numfuse.frontend.values.storage import Allocation, allocation_of
from numfuse.frontend.values.tracers import Choice, TracedArray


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


def may_be_stored_again(item: Any, is_repeated: bool) -> bool:
    """Whether this has a container that has been stored before, or that a loop around it stores."""
    trace = current()
    start = next((scope.start for scope in trace.scope.chain() if scope.index), 0)
    parts = (part for part in _mutable_parts(item, set()) if not isinstance(part, TracedArray))
    return any(
        is_repeated or allocation_of(part).objection or trace.birth(part) < start for part in parts
    )


def require_identities(*pair: Any) -> None:
    """Refuse `is` between a copy and something that it may be a copy of."""
    known = [
        _allocations(item)
        for item in pair
        if isinstance(item, TracedArray) or id(item) in current().allocations
    ]
    is_copied = len(known) == 2 and any(one.is_copy for side in known for one in side)
    are_held = known and all(any(one.objection for one in side) for side in known)
    if are_held and is_copied and type(pair[0]) is type(pair[1]):
        need = refuse(
            "`is` cannot recognise an item of a list or dict that changes at run time",
            "compare indexes or values instead",
        )
        for item in pair:
            representations.to_pooled(item, need)
        raise need


def hold(item: Any, representation: Representation | None, is_copy: bool = False) -> None:
    """A copy of `item` has been stored, so the original may not change."""

    def objection(part: Any) -> Callable[[], BaseException]:
        what = "an array" if isinstance(part, TracedArray) else f"a {type(part).__name__}"
        # An array must not be kept in reach.
        container = None if isinstance(part, TracedArray) else part

        def on_change() -> BaseException:
            need = refuse(
                f"this changes {what} that is also held by a list or dict that changes at run "
                "time, or that a run-time key has picked from",
                "store a copy of it there, or make a new one rather than change it",
            )
            if representation:
                representations.to_pooled(container, need)
            return representation.give_up(need) if representation else need

        return on_change

    for part in _mutable_parts(item, set()):
        for held in _allocations(part):
            held.objection = objection(part)
            held.is_copy |= is_copy
        if not isinstance(part, TracedArray) and current().original(part) is not None:
            raise objection(part)()  # The caller would get back a copy of its own object.
