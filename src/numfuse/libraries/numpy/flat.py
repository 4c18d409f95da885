"""`array.flat` and `np.ndenumerate`: iterators that read each element as they reach it."""

from __future__ import annotations

from typing import Any

import numpy as np

from numfuse.frontend.containers.iteration import ArrayCursor, Cursor, Indexed
from numfuse.frontend.values.byte_order import like
from numfuse.frontend.values.convert import asarray, scalar_or_array, value_of
from numfuse.frontend.values.lowerings import SETTERS, attribute, implements
from numfuse.frontend.values.tracers import TracedArray, fresh, python_int
from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.libraries.numpy import selection
from numfuse.libraries.numpy.along import counting
from numfuse.libraries.numpy.mapping import coordinates, part_at
from numfuse.libraries.numpy.operands import flat
from numfuse.libraries.numpy.repetition import cycled
from numfuse.libraries.numpy.shapes import ravel


class Flat(ArrayCursor):
    """Stands for `np.flatiter`."""

    def __init__(self, array: TracedArray) -> None:
        self.base = array
        self._size = dims.product(array.dims)
        super().__init__(
            Indexed(self._size, lambda at: part_at(array, coordinates(at, array.dims)))
        )

    def __len__(self) -> int:
        return int(python_int(self._size))

    def as_array(self) -> TracedArray:
        return ravel(self.base)

    def copy(self) -> TracedArray:
        return like(fresh(flat(self.base.value)), self.base)

    def _locate(self, key: Any) -> tuple[Any, Any]:
        """An array and a key into it, that together reach the same elements."""
        array: Any = self.base
        if array.ndim < 2 or (array.cell.layout_known and array.is_dense(range(array.ndim))):
            return array.reshape(-1), key
        positions = fresh(counting(self._size))[key].value
        return array, tuple(map(scalar_or_array, selection.coordinates(positions, array.dims)))

    def __getitem__(self, key: Any) -> Any:
        array, key = self._locate(key)
        found = array[key]
        return like(fresh(found.value), found) if isinstance(found, TracedArray) else found

    def __setitem__(self, key: Any, item: Any) -> None:
        array, key = self._locate(key)
        if isinstance(old := array[key], TracedArray):  # The values repeat, rather than broadcast.
            values = item.as_array() if isinstance(item, Flat) else item
            item = fresh(cycled(flat(value_of(values, array.dtype)), old.value))
        array[key] = item


attribute("flat")(lambda array: Flat(asarray(array)))
SETTERS["flat"] = lambda array, item: Flat(array).__setitem__(..., item)


@implements(np.ndenumerate)
def _ndenumerate(arr: Any) -> Cursor:
    array = asarray(arr)

    def item(index: Dim) -> tuple[Any, Any]:
        position = coordinates(index, array.dims)
        return tuple(map(python_int, position)), part_at(array, position)

    return Cursor(Indexed(dims.product(array.dims), item))
