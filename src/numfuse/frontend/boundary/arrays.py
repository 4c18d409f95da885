"""Builds the stand-ins for the arrays among a call's inputs, and the parameters behind them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from numfuse.frontend.boundary import memory
from numfuse.frontend.boundary.fetchers import Copied, Fetch, Size, Stored, Stride
from numfuse.frontend.boundary.memory import Group, Stretch
from numfuse.frontend.boundary.signature import ArraySpec, FlatInputs
from numfuse.frontend.boundary.symbols import Symbols
from numfuse.frontend.trace import Trace, refuse
from numfuse.frontend.values import layout
from numfuse.frontend.values.convert import as_dtype
from numfuse.frontend.values.storage import Cell, Windowed
from numfuse.frontend.values.tracers import TracedArray
from numfuse.ir import dims
from numfuse.ir.devices import DeviceArray
from numfuse.ir.graph import Value
from numfuse.ir.strides import may_repeat
from numfuse.ir.types import DTYPES, Array, ArrayType, DType
from numfuse.ops.views import Window


@dataclass
class ArrayInput:
    """A parameter that holds an array's memory. `stored` gives that memory in its own order."""

    cell: Cell
    parameter: Value
    positions: tuple[int, ...]
    stored: Fetch
    is_direct: bool  # Whether compiled code can use the memory as it is, or needs a copy.
    order: tuple[int, ...] | None = None  # The array's axes, as they lie in that memory.
    # The parameter's, in bytes, if only they keep compiled code from using the memory as it is.
    strides: dims.Shape | None = None


def _native(dtype: DType) -> DType:
    return dtype.newbyteorder("=") if dtype.byteorder in "<>" else dtype


def repeats(array: Array) -> bool:
    return may_repeat(array.shape, array.strides, array.itemsize)


def is_compilable(array: Any) -> bool:
    is_plain = isinstance(array, ArraySpec | DeviceArray) or type(array) in (np.ndarray, np.memmap)
    return is_plain and _native(array.dtype) in DTYPES


@dataclass
class ArrayInputs:
    """Adds to the `fetchers` and the `arrays` of one attempt at capture."""

    trace: Trace
    flat: FlatInputs
    stretches: Sequence[Stretch]
    fetchers: list[Fetch]
    arrays: dict[Cell, ArrayInput]
    _spans: dict[Stretch, Cell] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.symbols = Symbols(self.trace, self.flat, self.parameter)

    def parameter(self, type: ArrayType, fetch: Fetch) -> Value:
        self.fetchers.append(fetch)
        return self.trace.root.parameter(type)

    def stand_in(self, position: int, name: str) -> TracedArray:
        array = self.flat.items[position]
        dtype, is_spec = _native(array.dtype), isinstance(array, ArraySpec | DeviceArray)
        stretch = next((one for one in self.stretches if id(array) in one.offsets), None)
        if stretch:
            self.symbols.fix(position)
        order = axes = tuple(range(len(array.shape)))
        shape = tuple(self.symbols.dim(position, axis, Size(position, axis)) for axis in axes)
        if not is_spec and not array.flags.c_contiguous:
            order = layout.memory_order(array.ndim, [(array.shape, array.strides)])
            order = order if not array.flags.f_contiguous else tuple(reversed(range(array.ndim)))
        is_dense = is_spec or array.flags.c_contiguous or array.flags.f_contiguous
        if is_dense:
            strides = layout.dense_strides(shape, dtype.itemsize, order)
        else:
            dim = functools.partial(self.symbols.dim, position)
            strides = tuple(dim(len(axes) + axis, Stride(position, axis)) for axis in axes)
            self.trace.typical_strides.update(layout.typical_strides(strides, array.strides))
        writeable = is_spec or array.flags.writeable
        if stretch:
            return self._member(stretch, position, shape, strides, name)
        stored = ArrayType(tuple(shape[axis] for axis in order), as_dtype(dtype))
        is_plain = is_spec or (array.flags.aligned and array.dtype.isnative)
        is_direct = is_dense and is_plain
        fetch = Stored(position, None if order == tuple(range(len(shape))) else order)
        traced = TracedArray.over(self._cell(stored, (position,), fetch, is_direct), order)
        self.arrays[traced.cell].order = order
        if is_plain and not is_dense:
            steps = tuple(0 if shape[axis] == 1 else strides[axis] for axis in order)
            if not any(isinstance(step, int) and step % dtype.itemsize for step in steps):
                self.arrays[traced.cell].strides = steps
        if not is_dense and writeable and repeats(array):  # A write would show in other elements.
            message = f"this writes to `{name}`, whose elements share memory"
            traced.cell.objection = functools.partial(refuse, message, "pass a copy")
        traced.cell.is_swapped = not array.dtype.isnative
        traced.byte_strides = strides
        traced.writeable, traced.cell.read_only = writeable, not writeable
        return traced

    def _cell(
        self, type: ArrayType, positions: tuple[int, ...], stored: Fetch, direct: bool
    ) -> Cell:
        parameter = self.parameter(type, stored if direct else Copied(stored, type.dtype))
        cell = Cell(parameter)
        cell.birth = -1
        self.arrays[cell] = ArrayInput(cell, parameter, positions, stored, direct)
        return cell

    def _member(
        self,
        stretch: Stretch,
        position: int,
        shape: dims.Shape,
        strides: dims.Shape,
        name: str,
    ) -> TracedArray:
        """One of several overlapping arrays, as a view on the memory that they all lie in."""
        items, known = self.flat.items, self._spans.get(stretch)
        array, offset = items[position], stretch.offsets[id(items[position])]
        first = items[self.arrays[known].positions[0]] if known is not None else array
        spacing = stretch.spacing or array.itemsize
        is_plain = array.dtype == first.dtype and array.dtype.isnative and array.flags.aligned
        if not is_plain or spacing % array.itemsize or shape != array.shape:
            raise refuse(
                f"`{name}` overlaps an array that is written, and has another dtype or "
                "alignment, or a dynamic axis",
                "pass a copy of one of them",
            )
        if stretch not in self._spans:
            group = Group(((position, offset),), stretch.nbytes)
            stored = functools.partial(memory.span, group=group, spacing=spacing)
            whole = ArrayType(stored(items).shape, as_dtype(array.dtype))
            cell = self._spans[stretch] = self._cell(whole, (), stored, spacing == array.itemsize)
            self.arrays[cell].strides = None if spacing == array.itemsize else (spacing,)
        self.arrays[self._spans[stretch]].positions += (position,)
        start, *moves = (step // spacing for step in (offset, *array.strides))
        window = Window.of(shape, [start + sum(n * dims.axis(at) for at, n in enumerate(moves))])
        cell, writeable = self._spans[stretch], array.flags.writeable
        return TracedArray(
            cell, [Windowed(window)], shape, strides, offset=offset, writeable=writeable
        )
