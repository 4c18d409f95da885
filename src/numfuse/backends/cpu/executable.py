"""The Python side of a compiled program: its arrays, its workspace and its callbacks."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from numfuse.backends.cpu import shim
from numfuse.backends.cpu.emission import MAIN
from numfuse.backends.cpu.image import Image, Site
from numfuse.backends.cpu.results import SMALLEST_RECYCLED, memory_handler, recycled_arrays
from numfuse.backends.cpu.shortcuts import steps
from numfuse.backends.cpu.shortcuts.table import Register, Table
from numfuse.backends.cpu.storage import TOO_LARGE
from numfuse.backends.llvm.engine import Library
from numfuse.ir import dims
from numfuse.ir.dims import Shape
from numfuse.ir.graph import Graph, Value
from numfuse.ir.location import blame
from numfuse.ir.types import INDEX, OBJECT, Array, ArrayType, DType, box
from numfuse.loops.expressions import machine_dtype
from numfuse.ops.effects import Check, HostCall
from numfuse.passes.buffers import ALIGNMENT

# Idle workspaces, for any program. A call takes one out, so no two calls ever share.
_workspaces: list[Array] = []
_NOTHING: Array = np.empty(0, np.uint8)
_MOST_FRAME_BYTES = 2048  # A smaller workspace lies in the frame of the table that runs it.
_WORD = ctypes.sizeof(ctypes.c_int64)


class NativeExecutable:
    """A graph as machine code, which stays loaded for as long as this object lives."""

    def __init__(self, graph: Graph, image: Image) -> None:
        """The graph gives the writes, and the dtypes of its edges, which no pass changes."""
        self.kernels = image.kernels
        self.temp_bytes = image.temp_bytes
        self.sites = image.sites
        self.objects = image.objects
        self.is_brief = image.is_brief
        self._constants = image.constants
        imports = {name: find() for name, find in image.imports.items()} | shim.imports()
        imports |= {name: array.ctypes.data for name, array in self._constants.items()}
        self._library = Library(image.code, [MAIN], imports)
        self._main = self._library.address(MAIN)
        self._enter = shim.entry()
        self._workspace_bytes = image.workspace_bytes and image.workspace_bytes + ALIGNMENT
        self._writes = list(graph.writes.items())
        self._count = len(graph.parameters) + len(graph.results) + 1
        self._layouts: list[tuple[Any, DType]] = [
            (type.shape, machine_dtype(type.dtype))
            if type and position not in graph.writes
            else ((0,), INDEX)
            for position, type in enumerate(image.results)
        ]
        self._has_large_results = any(_is_large(*layout) for layout in self._layouts)
        self._object_arguments = _objects_among(graph.parameters)
        self._object_results = _objects_among(graph.results)
        self._needs_call = bool(self.sites or self._object_arguments or self._object_results)

    def __call__(self, arguments: Sequence[Array], /) -> Sequence[Array]:
        if self._has_large_results:
            results = recycled_arrays(self._layouts)
        else:
            results = [np.empty(shape, dtype) for shape, dtype in self._layouts]
        call = _Call(self, results) if self._needs_call else None
        natives = arguments
        if call and self._object_arguments:
            natives = list(arguments)
            for position in self._object_arguments:
                natives[position] = call.handle(arguments[position])
        workspace = _take_workspace(self._workspace_bytes) if self._workspace_bytes else _NOTHING
        arrays = (*natives, *results, workspace)
        try:
            if len(arrays) != self._count:
                raise TypeError(
                    f"a compiled program got {len(arguments)} arrays, not its own count"
                )
            if self._enter(self._main, arrays, self._count, call):
                raise MemoryError("a compiled function could not allocate an array")
        finally:
            if workspace is not _NOTHING:
                _workspaces.append(workspace)
        for result, parameter in self._writes:
            results[result] = natives[parameter]
        if call and self._object_results:
            for position in self._object_results:
                results[position] = box(call.objects[results[position]])
            for result, parameter in self._writes:
                if result in self._object_results:
                    arguments[parameter][...] = results[result]
                    results[result] = arguments[parameter]
        return results

    @property
    def runs_in_tables(self) -> bool:
        """Whether a call needs no state in Python: its only callbacks are those that raise."""
        only_checks = all(isinstance(site.action, Check) for site in self.sites)
        return only_checks and not self._object_arguments and not self._object_results

    def add_run(self, table: Table, arguments: Sequence[int]) -> list[Register]:
        """Do as `__call__` does, in steps. The results that are written arguments are left out."""
        table.keep(self)
        written, results = dict(self._writes), []
        for position, (shape, dtype) in enumerate(self._layouts):
            handler = table.keep(memory_handler()) if _is_large(shape, dtype) else 0
            layout = (id(np.ndarray), table.keep(dtype), handler, len(shape), *shape)
            results.append(
                table.words(0) if position in written else table.make(steps.empty, *layout)
            )
        is_borrowed = self._workspace_bytes > _MOST_FRAME_BYTES
        if is_borrowed:
            workspace = table.call(_take_workspace, table.constant(self._workspace_bytes))
        else:
            workspace = table.words(-(-self._workspace_bytes // _WORD))
        arrays = [*arguments, *results, workspace]
        program = (self._main, table.keep(_Call(self, [])), self.is_brief)
        table.add(steps.run, *program, table.words(len(arrays)), len(arrays), *arrays)
        if is_borrowed:
            table.call(_workspaces.append, workspace)
        return [result for position, result in enumerate(results) if position not in written]


def _objects_among(values: Sequence[Value]) -> list[int]:
    return [position for position, value in enumerate(values) if value.dtype == OBJECT]


def _take_workspace(size: int) -> Array:
    try:
        workspace = _workspaces.pop()
    except IndexError:
        workspace = _NOTHING
    if workspace.size >= size:
        return workspace
    del workspace
    return np.empty(min(size, TOO_LARGE), np.uint8)


class _Call:
    """The state of one call, and the handler of its callbacks."""

    __slots__ = ("lent", "objects", "results", "sites")

    def __init__(self, executable: NativeExecutable, results: list[Array]) -> None:
        self.sites = executable.sites
        self.objects = list(executable.objects)
        self.results = results
        self.lent: list[Array] = []  # The last host call's results, which the program reads.

    def handle(self, boxed: Array) -> Array:
        self.objects.append(boxed[()])
        return np.array(len(self.objects) - 1, INDEX)

    def __call__(self, number: int, address: int) -> None:
        site = self.sites[number]
        sizes = dict(enumerate((ctypes.c_int64 * site.sizes).from_address(address)))
        if isinstance(site.action, int):
            arrays = [_empty(_concrete(made.shape, sizes), made.dtype) for made in site.results]
            self.results[site.action] = arrays[0]
        else:
            arrays = self.lent = self._run(site, address + _WORD * site.sizes, sizes)
        addresses = (ctypes.c_void_p * len(arrays)).from_address(address)
        addresses[:] = [array.ctypes.data for array in arrays]

    def _run(self, site: Site, address: int, sizes: dict[int, int]) -> list[Array]:
        op = site.action
        operands = [
            self._operand(type, address + 2 * _WORD * position, sizes)
            for position, type in enumerate(site.operands)
        ]
        if isinstance(op, Check):
            raise blame(op.error(*operands), site.location)
        assert isinstance(op, HostCall)
        try:
            returned = op.function(*operands)
        except BaseException as error:
            raise blame(error, site.location)  # noqa: B904
        arrays = []
        for place, (type, item) in enumerate(zip(site.results, returned, strict=True), site.sizes):
            array = np.require(np.asarray(item), requirements=["C", "A"])
            # The program trusts the declared type when it reads this memory.
            if (array.shape, array.dtype) != (shape := _concrete(type.shape, sizes), type.dtype):
                found, wanted = f"{array.dtype}{list(array.shape)}", f"{type.dtype}{list(shape)}"
                raise blame(TypeError(f"{op.name} returned {found}, not {wanted}"), site.location)
            if (array.shape, array.dtype) == ((), INDEX):
                sizes[place] = int(array)
            arrays.append(self.handle(array) if type.dtype == OBJECT else array)
        return arrays

    def _operand(self, type: ArrayType, word: int, sizes: Mapping[int, int]) -> Array:
        array = _empty(_concrete(type.shape, sizes), machine_dtype(type.dtype))
        source = ctypes.c_int64.from_address(word).value if type.ndim else word
        if array.size:
            ctypes.memmove(array.ctypes.data, source, array.nbytes)
        return box(self.objects[array]) if type.dtype == OBJECT else array


def _concrete(shape: Shape, sizes: Mapping[int, int]) -> Any:
    return tuple(dims.fill(size, "r", sizes) for size in shape)


def _is_large(shape: tuple[int, ...], dtype: DType) -> bool:
    return SMALLEST_RECYCLED <= math.prod(shape) * dtype.itemsize < TOO_LARGE


def _empty(shape: tuple[int, ...], dtype: DType) -> Array:
    try:
        if _is_large(shape, dtype):
            return recycled_arrays([(shape, dtype)])[0]
        return np.empty(shape, dtype)
    except ValueError as error:
        raise MemoryError(f"cannot allocate an array of shape {shape}: {error}") from None
