"""Chooses the strided inputs that compiled code uses where they lie, and says how they lie.

Capture treats `table[:, 0]` as any other vector. If the back end can follow strides, the parameter
is then the column itself, and `Graph.strides` says that its elements are a row apart. Otherwise it
is a dense copy, as it is for an array that is unaligned or byte-swapped.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from numfuse.frontend.boundary.arrays import ArrayInput, repeats
from numfuse.frontend.boundary.inputs import Inputs
from numfuse.frontend.boundary.sources import Fact
from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape, Symbol
from numfuse.ir.graph import Value


def passed_as_they_are(inputs: Inputs, written: Collection[Value]) -> Iterator[ArrayInput]:
    """`written` are parameters. This may add to the guards."""
    for item in inputs.arrays.values():
        if (strides := item.strides) is None:
            continue
        if item.parameter in written and len(strides) > 1:
            position = item.positions[0]
            if not all(isinstance(extent, int) for extent in (*item.parameter.shape, *strides)):
                inputs.note_once(Fact(position, repeats), inputs.names[position])
        yield item


def strides_by_position(
    views: Sequence[ArrayInput], parameters: Sequence[Value]
) -> dict[int, Shape]:
    """As `Graph.strides`, for a graph with these parameters."""
    places = {value: at for at, value in enumerate(parameters)}
    names: dict[Symbol, Dim] = {value: dims.result(at) for value, at in places.items() if views}
    return {
        places[item.parameter]: tuple(dims.substitute(n, names.get) for n in item.strides or ())
        for item in views
        if item.parameter in places
    }
