"""Gives each symbol among a call's extents a parameter, and records the guard on them all.

A symbol that numfuse chose is a leaf, as a number among the arguments is. So where Python needs
its value, as in `a, b, c = x`, capture starts again with that symbol fixed and the others kept.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from numfuse.frontend.boundary.extents import Extents, Label, extent_at, extents_of
from numfuse.frontend.boundary.fetchers import Fetch
from numfuse.frontend.boundary.signature import FlatInputs
from numfuse.frontend.decisions import Topic
from numfuse.frontend.trace import Trace
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Value
from numfuse.ir.types import INDEX_SCALAR, ArrayType


@dataclass
class Symbols:
    trace: Trace
    flat: FlatInputs
    parameter: Callable[[ArrayType, Fetch], Value]
    numbers: dict[int, Label | None] = field(default_factory=dict)  # As in `Extents`.
    chosen: list[Value] = field(default_factory=list)  # The parameters of all that is widened.
    _dims: dict[str, Dim] = field(default_factory=dict)

    def is_fixed(self, label: Label) -> bool:
        return label.is_automatic and label.symbol in self.trace.decisions[Topic.SPECIALISED]

    def fix(self, position: int) -> None:
        """Capture needs this array's very extents."""
        labels = self.flat.labels(position).values()
        if chosen := [label.symbol for label in labels if label.is_automatic]:
            self.trace.decisions.require(Topic.SPECIALISED, *chosen)

    def dim(self, position: int, index: int, fetch: Fetch) -> Dim:
        """One of an array's extents, which `fetch` finds at each call."""
        label = self.flat.labels(position).get(index)
        value = extent_at(self.flat.items, (position, index))
        return int(value) if not label or self.is_fixed(label) else self.of(label, value, fetch)

    def of(self, label: Label, example: int, fetch: Fetch) -> Dim:
        if label.symbol not in self._dims:
            trace, value = self.trace, self.parameter(INDEX_SCALAR, fetch)
            value.low, value.high = label.low, label.high
            trace.example_values[value] = example
            if label.is_automatic:
                self.chosen.append(value)
                trace.scalar_inputs[value] = label.symbol
                trace.decisions[Topic.VARYING][label.symbol] = None
            self._dims[label.symbol] = value.dim - label.offset
        return self._dims[label.symbol] + label.offset

    def guard(self, traced: Collection[int]) -> Extents:
        """Of an array that is not `traced`, capture may have seen the very sizes."""
        flat, arrays = self.flat, {}
        for position in flat.arrays():
            labels = {
                index: label
                for index, label in flat.labels(position).items()
                if not label.is_automatic or (position in traced and not self.is_fixed(label))
            }
            extents = enumerate(extents_of(flat.items[position]))
            arrays[position] = tuple(labels.get(index, int(one)) for index, one in extents)
        return Extents.of(flat.items, arrays, self.numbers)
