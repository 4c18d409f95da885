"""The Python side of a compiled program: its arrays, its workspace and its callbacks."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from numfuse.backends.cpu import shim
from numfuse.backends.cpu.emission import MAIN, Emitted
from numfuse.backends.cpu.results import SMALLEST_RECYCLED, recycled_arrays
from numfuse.backends.cpu.storage import TOO_LARGE
from numfuse.backends.llvm.engine import Library
from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape, Symbol
from numfuse.ir.graph import Graph, Node, Value
from numfuse.ir.location import blame
from numfuse.ir.types import INDEX, OBJECT, Array, DType, box
from numfuse.loops.expressions import machine_dtype
from numfuse.loops.program import Allocate
from numfuse.ops.effects import Check, HostCall
from numfuse.passes.buffers import ALIGNMENT

# Idle workspaces, for any program. A call takes one out, so no two calls ever share.
_workspaces: list[Array] = []
_NOTHING: Array = np.empty(0, np.uint8)
_WORD = ctypes.sizeof(ctypes.c_int64)


class NativeExecutable:
    """A graph as machine code, which stays loaded for as long as this object lives."""

    def __init__(
        self,
        graph: Graph,
        emitted: Emitted,
        code: bytes,
        objects: Sequence[object],
        kernels: int,
        temp_bytes: int,
    ) -> None:
        self.kernels = kernels
        self.temp_bytes = temp_bytes
        self.sites = emitted.sites
        self.objects = objects
        self._constants = emitted.constants
        imports = {name: find() for name, find in emitted.imports.items()} | shim.imports()
        imports |= {name: array.ctypes.data for name, array in self._constants.items()}
        self._library = Library(code, [MAIN], imports)
        self._main = self._library.address(MAIN)
        self._enter = shim.entry()
        self._workspace_bytes = emitted.workspace_bytes and emitted.workspace_bytes + ALIGNMENT
        self._writes = list(graph.writes.items())
        self._count = len(graph.parameters) + len(graph.results) + 1
        self._layouts: list[tuple[Any, DType]] = [
            (value.shape, machine_dtype(value.dtype))
            if all(isinstance(size, int) for size in value.shape) and position not in graph.writes
            else ((0,), INDEX)
            for position, value in enumerate(graph.results)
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
        words = (ctypes.c_int64 * len(site.symbols)).from_address(address)
        sizes: dict[Symbol, Dim] = dict(zip(site.symbols, words, strict=True))
        if isinstance(site.step, Allocate):
            arrays = [_empty(_concrete(site.step.shape, sizes), site.step.slot.dtype)]
            self.results[site.step.result] = arrays[0]
        else:
            arrays = self.lent = self._run(site.step.node, address + _WORD * len(sizes), sizes)
        addresses = (ctypes.c_void_p * len(arrays)).from_address(address)
        addresses[:] = [array.ctypes.data for array in arrays]

    def _run(self, node: Node, address: int, sizes: dict[Symbol, Dim]) -> list[Array]:
        op = node.op
        values = node.operands[1:] if isinstance(op, Check) else node.operands
        operands = [
            self._operand(value, address + 2 * _WORD * position, sizes)
            for position, value in enumerate(values)
        ]
        if isinstance(op, Check):
            raise blame(op.error(*operands), node.location)
        assert isinstance(op, HostCall)
        try:
            returned = op.function(*operands)
        except BaseException as error:
            raise blame(error, node.location)  # noqa: B904
        arrays = []
        for value, item in zip(node.results, returned, strict=True):
            array = np.require(np.asarray(item), requirements=["C", "A"])
            # The program trusts the declared type when it reads this memory.
            if (array.shape, array.dtype) != (shape := _concrete(value.shape, sizes), value.dtype):
                found, wanted = f"{array.dtype}{list(array.shape)}", f"{value.dtype}{list(shape)}"
                raise blame(TypeError(f"{op.name} returned {found}, not {wanted}"), node.location)
            if (array.shape, array.dtype) == ((), INDEX):
                sizes[value] = int(array)
            arrays.append(self.handle(array) if value.dtype == OBJECT else array)
        return arrays

    def _operand(self, value: Value, word: int, sizes: Mapping[Symbol, Dim]) -> Array:
        array = _empty(_concrete(value.shape, sizes), machine_dtype(value.dtype))
        source = ctypes.c_int64.from_address(word).value if value.ndim else word
        if array.size:
            ctypes.memmove(array.ctypes.data, source, array.nbytes)
        return box(self.objects[array]) if value.dtype == OBJECT else array


def _concrete(shape: Shape, sizes: Mapping[Symbol, Dim]) -> Any:
    return tuple(dims.substitute(size, sizes.get) for size in shape)


def _is_large(shape: tuple[int, ...], dtype: DType) -> bool:
    return SMALLEST_RECYCLED <= math.prod(shape) * dtype.itemsize < TOO_LARGE


def _empty(shape: tuple[int, ...], dtype: DType) -> Array:
    try:
        if _is_large(shape, dtype):
            return recycled_arrays([(shape, dtype)])[0]
        return np.empty(shape, dtype)
    except ValueError as error:
        raise MemoryError(f"cannot allocate an array of shape {shape}: {error}") from None
