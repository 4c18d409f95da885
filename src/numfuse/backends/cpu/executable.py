"""The Python side of a compiled program: its arrays and its workspace."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from numfuse.backends.codegen.emission import MAIN
from numfuse.backends.codegen.llvm.engine import Library
from numfuse.backends.codegen.runtime.pages import SETTLE
from numfuse.backends.codegen.runtime.recycling import trimmer
from numfuse.backends.codegen.storage import FAILED, TOO_LARGE
from numfuse.backends.cpu import shim
from numfuse.backends.cpu.callbacks import CallState, PreparedSite, is_large
from numfuse.backends.cpu.image import Image
from numfuse.backends.cpu.locking import LockingCallState, opens_generator
from numfuse.backends.cpu.results import Answers, recycled_arrays
from numfuse.ir.exits import Progress, note_progress
from numfuse.ir.graph import Graph, Value
from numfuse.ir.types import INDEX, OBJECT, Array, DType, box
from numfuse.loops.ir.expressions import machine_dtype
from numfuse.loops.passes.buffers import ALIGNMENT

OUT_OF_MEMORY = (
    "a compiled function could not allocate an array, or a matrix needs more workspace than the "
    "integers of SciPy's LAPACK can count"
)
# Idle workspaces, for any program. A call takes one out, so no two calls ever share. None is large,
# since a program takes a block for an arena or scratch that is.
workspaces: list[Array] = []
_NOTHING: Array = np.empty(0, np.uint8)
_HUGE_PAGE = 2 << 20


class NativeExecutable:
    """A graph as machine code, which stays loaded for as long as this object lives."""

    def __init__(self, graph: Graph, image: Image) -> None:
        """The graph gives the writes, and the dtypes of its edges, which no pass changes."""
        self.kernels = image.kernels
        self.temp_bytes = image.temp_bytes
        self.sites = [PreparedSite(site) for site in image.sites]
        self.objects = image.objects
        self.is_brief = image.is_brief
        self.needs_gil = image.needs_gil
        self._constants = image.constants
        imports = {name: find() for name, find in image.imports.items()} | shim.imports()
        imports |= {name: array.ctypes.data for name, array in self._constants.items()}
        self._library = Library(image.code, [MAIN], imports)
        self.main = self._library.address(MAIN)
        self._enter = shim.entry()
        if SETTLE in imports:  # No later call of this program will want its idle pages.
            weakref.finalize(self, trimmer()).atexit = False
        self.workspace_bytes = image.workspace_bytes and image.workspace_bytes + ALIGNMENT
        self.writes = list(graph.writes.items())
        self.argument_count = len(graph.parameters)
        self._count = len(graph.parameters) + len(graph.results) + 1
        late = {
            number: (site.action, site.results[0].dtype, site.sizes)
            for number, site in enumerate(self.sites)
            if isinstance(site.action, int)
        }
        self._answers = Answers(len(self.sites), late)
        unmade = {*graph.writes, *(position for position, _, _ in late.values())}
        self.layouts: list[tuple[Any, DType]] = [
            (type.shape, machine_dtype(type.dtype))
            if type and position not in unmade
            else ((0,), INDEX)
            for position, type in enumerate(image.results)
        ]
        self._has_large_results = any(is_large(*layout) for layout in self.layouts)
        self.object_arguments = _objects_among(graph.parameters)
        self.object_results = _objects_among(graph.results)
        self._call = LockingCallState if any(map(opens_generator, self.sites)) else CallState
        self._needs_call = bool(self.sites or self.object_arguments or self.object_results)

    def new_call(self, *arguments: object) -> CallState:
        """The objects that are passed to the program are numbered after its own."""
        return self._call(self.sites, [*self.objects, *arguments], self.argument_count)

    def __call__(self, arguments: Sequence[Array], /) -> Sequence[Array]:
        if self._has_large_results:
            results = recycled_arrays(self.layouts)
        else:
            results = [np.empty(shape, dtype) for shape, dtype in self.layouts]
        call = self.new_call() if self._needs_call else None
        natives = arguments
        if call and self.object_arguments:
            natives = list(arguments)
            for position in self.object_arguments:
                natives[position] = call.handle(arguments[position])
        workspace = take_workspace(self.workspace_bytes) if self.workspace_bytes else _NOTHING
        arrays = (*natives, *results, workspace)
        # Python runs signal handlers as soon as a call returns, and so may lose what it returns.
        status, interruption = ctypes.c_int64(FAILED), None
        try:
            if len(arrays) != self._count:
                raise TypeError(
                    f"a compiled program got {len(arguments)} arrays, not its own count"
                )
            rest = self._answers.address, results, self.needs_gil
            self._enter(self.main, arrays, self._count, call, status, *rest)
            if status:
                raise MemoryError(OUT_OF_MEMORY)
        except BaseException as error:
            if status:
                raise
            interruption = error
        finally:
            if call:
                call.close()
            if workspace is not _NOTHING:
                workspaces.append(workspace)
        for result, parameter in self.writes:
            results[result] = natives[parameter]
        if call and self.object_results:
            for position in self.object_results:
                results[position] = box(call.objects[results[position]])
            for result, parameter in self.writes:
                if result in self.object_results:
                    arguments[parameter][...] = results[result]
                    results[result] = arguments[parameter]
        if interruption:
            note_progress(interruption, Progress(None, results))
            raise interruption
        return results


def _objects_among(values: Sequence[Value]) -> list[int]:
    return [position for position, value in enumerate(values) if value.dtype == OBJECT]


def take_workspace(size: int) -> Array:
    try:
        workspace = workspaces.pop()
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
