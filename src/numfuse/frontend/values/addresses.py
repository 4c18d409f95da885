"""Where in NumPy's memory an array lies, as run-time values that follow it through copies.

Joins and lists hold arrays by value, so `x[2:] if c else np.zeros(3)` is a copy on both paths.
Its address is "the memory of `x`, 16 bytes in" on one and "a new memory" on the other. From that,
`frontend.boundary.locating` gives the caller a real view of `x`. Capture carries addresses only
once it has met a result that needs them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from numfuse.frontend.trace import current
from numfuse.frontend.values import layout
from numfuse.frontend.values.convert import equal
from numfuse.frontend.values.storage import Cell, Windowed
from numfuse.frontend.values.tracers import TracedArray
from numfuse.ir.dims import Dim, Shape
from numfuse.ir.graph import Value
from numfuse.ir.types import INDEX
from numfuse.ops import build

NOWHERE = 0  # The number of a memory that nothing is known to share.
ITSELF = 0  # In place of a serial: the object that a memory was made for, which is no view.
_SCATTER = 0x9E3779B97F4A7C15  # Odd, so that multiplying by it modulo 2**64 loses nothing.


@dataclass(frozen=True)
class Address:
    memory: Dim  # A number for each allocation that the run makes or is given.
    serial: Dim
    is_writeable: Dim
    offset: Dim  # In bytes, as are the strides.
    strides: Shape

    def fields(self) -> Shape:
        return self.memory, self.serial, self.is_writeable, self.offset, *self.strides


def field_count(ndim: int) -> int:
    return 4 + ndim


def memory_number(cell: Cell) -> Dim:
    memories = current().memories
    return _in_iteration(memories.setdefault(cell, len(memories) + 1), cell.birth)


def serial_of(view: TracedArray) -> Dim:
    """A number for the object that NumPy would have for this view."""
    if view.serial is not None:
        return view.serial
    serials = current().serials
    return _in_iteration(serials.setdefault(view.identity, len(serials) + 1), view.birth)


def _in_iteration(number: int, birth: int) -> Dim:
    """What a loop makes is another thing in each iteration, so its number takes in the indexes."""
    scopes = (scope for scope in current().scope.chain() if scope.start < birth)
    if not (indexes := [scope.index for scope in scopes if scope.index]):
        return number
    unsigned = np.dtype(np.uint64)
    mixed = build.constant(number * _SCATTER % 2**64, unsigned)
    for index in indexes:
        mixed = build.multiply(build.add(mixed, build.cast(index, unsigned)), _SCATTER)
    return build.cast(mixed, INDEX).dim


def address_of(array: TracedArray) -> Address:
    cell, trace = array.cell, current()
    if not array.is_whole(array.order):
        around = (scope for scope in trace.scope.chain() if scope.start < cell.birth)
        trace.bases[cell] = next(around, trace.root)
    if cell not in trace.addresses:
        flags = serial_of(array) if array.is_view else ITSELF, int(array.writeable)
        return Address(memory_number(cell), *flags, array.offset, array.byte_strides)
    whole, identity = trace.addresses[cell]
    serial = whole.serial if array.identity is identity else serial_of(array)
    is_writeable = whole.is_writeable if array.writeable else 0

    def distance(index: Sequence[Dim]) -> Dim:
        return sum(a * b for a, b in zip(index, whole.strides, strict=True))

    match array.steps:
        case [Windowed(window)]:
            strides = tuple(distance(window.steps(axis)) for axis in range(array.ndim))
            offset = whole.offset + distance(window.start)
            return Address(whole.memory, serial, is_writeable, offset, strides)
    # Any other view's place was worked out for the cell's own strides.
    stored = cell.value.type
    dense = layout.dense_strides(stored.shape, stored.dtype.itemsize, range(stored.ndim))
    is_dense = build.all_of(*map(equal, whole.strides, dense))
    memory = build.select(is_dense, whole.memory, NOWHERE).dim
    return Address(
        memory, serial_of(array), is_writeable, whole.offset + array.offset, array.byte_strides
    )


def read_address(values: Iterator[Value], ndim: int) -> Address:
    memory, serial, is_writeable, offset, *strides = (
        next(values).dim for _ in range(field_count(ndim))
    )
    return Address(memory, serial, is_writeable, offset, tuple(strides))


def note_copy(array: TracedArray, order: Sequence[int], address: Address) -> None:
    """`array`, the whole of a cell with its axes in `order`, stands for the one at `address`."""
    strides = tuple(address.strides[axis] for axis in order)
    whole = Address(address.memory, address.serial, address.is_writeable, address.offset, strides)
    current().addresses[array.cell] = whole, array.identity
