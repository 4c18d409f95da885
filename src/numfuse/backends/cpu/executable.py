"""The Python side of a compiled program: its arrays and its workspace."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numfuse.backends.codegen.emission import MAIN
from numfuse.backends.codegen.llvm.engine import Library
from numfuse.backends.codegen.storage import FAILED, TOO_LARGE
from numfuse.backends.cpu import shim
from numfuse.backends.cpu.callbacks import WORD, CallState, PreparedSite, is_large
from numfuse.backends.cpu.image import Image
from numfuse.backends.cpu.locking import LockingCallState, opens_generator
from numfuse.backends.cpu.results import memory_handler, recycled_arrays
from numfuse.dispatch.native import steps
from numfuse.dispatch.native.table import Register, Table
from numfuse.ir.exits import FrameState, Progress, note_progress
from numfuse.ir.graph import Graph, Value
from numfuse.ir.types import INDEX, OBJECT, Array, DType, box
from numfuse.loops.ir.expressions import machine_dtype
from numfuse.loops.passes.buffers import ALIGNMENT
from numfuse.ops.effects import Check

# Idle workspaces, for any program. A call takes one out, so no two calls ever share.
_workspaces: list[Array] = []
_NOTHING: Array = np.empty(0, np.uint8)
_HUGE_PAGE = 2 << 20
_MOST_FRAME_BYTES = 2048  # A smaller workspace lies in the frame of the table that runs it.


class NativeExecutable:
    """A graph as machine code, which stays loaded for as long as this object lives."""

    def __init__(self, graph: Graph, image: Image) -> None:
        """The graph gives the writes, and the dtypes of its edges, which no pass changes."""
        self.kernels = image.kernels
        self.temp_bytes = image.temp_bytes
        self.sites = [PreparedSite(site) for site in image.sites]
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
        self._argument_count = len(graph.parameters)
        self._count = len(graph.parameters) + len(graph.results) + 1
        self._layouts: list[tuple[Any, DType]] = [
            (type.shape, machine_dtype(type.dtype))
            if type and position not in graph.writes
            else ((0,), INDEX)
            for position, type in enumerate(image.results)
        ]
        self._has_large_results = any(is_large(*layout) for layout in self._layouts)
        self._object_arguments = _objects_among(graph.parameters)
        self._object_results = _objects_among(graph.results)
        self._call = LockingCallState if any(map(opens_generator, self.sites)) else CallState
        self._needs_call = bool(self.sites or self._object_arguments or self._object_results)

    def _new_call(self, results: list[Array]) -> CallState:
        return self._call(self.sites, self.objects, self._argument_count, results)

    def __call__(self, arguments: Sequence[Array], /) -> Sequence[Array]:
        if self._has_large_results:
            results = recycled_arrays(self._layouts)
        else:
            results = [np.empty(shape, dtype) for shape, dtype in self._layouts]
        call = self._new_call(results) if self._needs_call else None
        natives = arguments
        if call and self._object_arguments:
            natives = list(arguments)
            for position in self._object_arguments:
                natives[position] = call.handle(arguments[position])
        workspace = _take_workspace(self._workspace_bytes) if self._workspace_bytes else _NOTHING
        arrays = (*natives, *results, workspace)
        # Python runs signal handlers as soon as a call returns, and so may lose what it returns.
        status, interruption = ctypes.c_int64(FAILED), None
        try:
            if len(arrays) != self._count:
                raise TypeError(
                    f"a compiled program got {len(arguments)} arrays, not its own count"
                )
            self._enter(self._main, arrays, self._count, call, status)
            if status:
                raise MemoryError(
                    "a compiled function could not allocate an array, or a matrix needs more "
                    "workspace than the integers of SciPy's LAPACK can count"
                )
        except BaseException as error:
            if status:
                raise
            interruption = error
        finally:
            if call:
                call.close()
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
        if interruption:
            note_progress(interruption, Progress(None, results))
            raise interruption
        return results

    @property
    def runs_in_tables(self) -> bool:
        """Whether a call needs no state in Python: its only callbacks are those that raise."""
        only_checks = all(isinstance(site.action, Check | FrameState) for site in self.sites)
        return only_checks and not self._object_arguments and not self._object_results

    def add_run(
        self,
        table: Table,
        arguments: Sequence[int],
        inputs: Sequence[Register],
        unwind: Callable[[BaseException, Sequence[Any]], None],
        has_changes: bool,
    ) -> list[Register]:
        """Do as `__call__` does, in steps. The results that are written arguments are left out.

        An exception is shown to `unwind`, with the `inputs`. If the run `has_changes` that are yet
        to be stored, so is that of a signal which came during it.
        """
        table.keep(self)
        written, results = dict(self._writes), []
        for position, (shape, dtype) in enumerate(self._layouts):
            handler = table.keep(memory_handler()) if is_large(shape, dtype) else 0
            layout = (id(np.ndarray), table.keep(dtype), handler, len(shape), *shape)
            results.append(
                table.words(0) if position in written else table.make(steps.empty, *layout)
            )
        is_borrowed = self._workspace_bytes > _MOST_FRAME_BYTES
        if is_borrowed:
            workspace = table.call(_take_workspace, table.constant(self._workspace_bytes))
        else:
            workspace = table.words(-(-self._workspace_bytes // WORD))
        arrays = [*arguments, *results, workspace]
        program = (self._main, table.keep(self._new_call([])), self.is_brief)
        status = table.words(1)
        table.add(steps.run, status, *program, table.words(len(arrays)), len(arrays), *arrays)
        made = [result for position, result in enumerate(results) if position not in written]
        observer = table.keep(functools.partial(_unwound, unwind, len(inputs)))
        shown = [*inputs, *made]
        table.add(steps.settle, status, has_changes, observer, table.words(2), len(shown), *shown)
        if is_borrowed:
            table.call(_workspaces.append, workspace)
        return made


def _unwound(
    unwind: Callable[[BaseException, Sequence[Any]], None],
    count: int,
    error: BaseException,
    shown: Sequence[Any],
) -> None:
    """`shown` is whether the run has finished, its `count` inputs, and its results."""
    has_finished, *items = shown
    if has_finished:
        note_progress(error, Progress(None, items[count:]))
    unwind(error, items[:count])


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
    if size < _HUGE_PAGE // 8:
        return np.empty(size, np.uint8)
    # NumPy asks for huge pages from twice their size on. In those, packed panels cannot collide in
    # the level 2 cache. Pages that are never touched cost nothing.
    pages = -(-size // _HUGE_PAGE)
    block = np.empty(min((pages + 1) * _HUGE_PAGE, TOO_LARGE), np.uint8)
    return block[-block.ctypes.data % _HUGE_PAGE :][: pages * _HUGE_PAGE]
