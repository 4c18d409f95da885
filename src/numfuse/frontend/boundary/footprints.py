"""What a function reads and changes outside itself.

Compiled code works on its own copies until it returns. So it may share nothing that changes with
a function that it calls in Python.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CellType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from numfuse.errors import CaptureError
from numfuse.frontend.trace import tracing
from numfuse.frontend.values import representations
from numfuse.ir.graph import Value

if TYPE_CHECKING:
    from numfuse.frontend.boundary.inputs import ArrayInput
    from numfuse.frontend.boundary.outputs import Outputs
    from numfuse.frontend.boundary.session import Session


class Name(NamedTuple):
    """A global, or an attribute of a class."""

    owner: int
    name: str


@dataclass
class Footprint:
    """Real arrays and containers, and `Name`s."""

    read: list[Any] = field(default_factory=list)
    changed: list[Any] = field(default_factory=list)

    def clashes(self, other: Footprint) -> Iterator[Any]:
        """The things of this one that both use, and one changes."""
        pairs = itertools.chain(
            itertools.product(self.read, other.changed), itertools.product(self.changed, other.read)
        )
        return (mine for mine, theirs in pairs if _are_shared(mine, theirs))


def _are_shared(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return np.may_share_memory(a, b)
    return a is b or (type(a) is type(b) is Name and a == b)


def check_footprint(
    session: Session, outputs: Outputs, used: set[Value], written: list[ArrayInput], own: Footprint
) -> None:
    inputs, items = session.inputs, session.inputs.walk.items
    cells = {
        id(cell) for function in session.called.values() for cell in function.__closure__ or ()
    }
    stand_ins = {id(items[at]): inputs.stand_ins[at] for at, _, _ in inputs.mutable}
    own.changed = [*outputs.changed, *(items[at] for item in written for at in item.positions)]
    own.read = [
        *own.changed,
        *(items[at] for at in inputs.packed),
        *(
            items[at]
            for one in inputs.arrays.values()
            if one.parameter in used
            for at in one.positions
        ),
        *(
            Name(id(space.owner), name)
            for space in inputs.namespaces.values()
            for name in space.fetched
        ),
        *(
            items[at]
            for at, _, _ in inputs.mutable
            if type(items[at]) is not CellType or id(inputs.stand_ins[at]) in cells
        ),
    ]
    for (name, where, _), theirs in session.footprints:
        for shared in own.clashes(theirs):
            need = CaptureError(
                f"`{name}` runs in Python, and shares a variable with the compiled code, which "
                "one of them changes",
                where,
                "pass the value as an argument, and return the new one",
            )
            is_container = id(shared) in stand_ins and type(shared) is not CellType
            with tracing(session):
                raise representations.to_host(stand_ins[id(shared)], need) if is_container else need
