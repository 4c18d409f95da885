"""The guard program: all that capture read, as data that says which later calls are alike.

For `lambda model: np.tanh(model.w)`, after the steps that check the function itself, it is

    reads      Global(globals, "np")    is the module `numpy`
               Attribute(1, "w")        is a C-ordered vector of float64
    bindings   `tanh` in `numpy`        is still the ufunc that capture found
               `w` in `class Model`     is still absent, so that no property hides the attribute
    extents    that vector              has 3 elements

Nothing else that `model` holds is looked at. `Guards.accept` interprets the program, and
`dispatch.guards` translates it, step by step, for native code.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numfuse.frontend.boundary.extents import Extents
from numfuse.frontend.boundary.signature import FlatInputs, bits
from numfuse.frontend.boundary.sources import Source
from numfuse.frontend.trace import Leaf
from numfuse.frontend.values.tracers import UNBOUND


class Read(NamedTuple):
    """The input at the next position comes from this source, and has this guard key."""

    source: Source
    key: Hashable


class Binding(NamedTuple):
    """A name in a module or a class means this very object, or with UNBOUND nothing."""

    names: dict[str, Any]
    name: str
    item: Any
    spelling: str


class Specialised(NamedTuple):
    """A number or a string that is compiled as a constant."""

    position: int
    bits: Hashable
    leaf: Leaf


@dataclass(frozen=True)
class Guards:
    """It starts where the function and its arguments have been found to have the right keys."""

    reads: Sequence[Read] = ()
    bindings: Sequence[Binding] = ()
    specialised: Sequence[Specialised] = ()
    extents: Extents = field(default_factory=Extents)

    def accept(self, flat: FlatInputs) -> bool:
        """If so, `flat` has been extended with what the program reads."""
        items, start = flat.items, len(flat.items)
        if (not self.reads or self.extents.fixed_ones_fit(items)) and self.follow(flat):
            are_same = all(bits(items[at]) == known for at, known, _ in self.specialised)
            if are_same and self.extents.fit(items):
                return True
        flat.truncate(start)
        return False

    def follow(self, flat: FlatInputs) -> bool:
        """Extend `flat`. Whether this call is alike in all but its numbers and extents."""
        for names, name, item, _ in self.bindings:
            if names.get(name, UNBOUND) is not item:
                return False
        read = flat.read
        for source, key in self.reads:  # noqa: SIM110  (A generator would be slower.)
            if read(source) != key:
                return False
        return True
