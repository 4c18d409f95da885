"""A plan whose kernels are loaded, and where in a call's memory each of its slots lies."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

from numfuse.backends.cuda.array import CudaArray
from numfuse.backends.cuda.driver import Driver
from numfuse.backends.cuda.module import Module
from numfuse.backends.cuda.planning import HostProgram
from numfuse.backends.cuda.running import Execution, Loaded
from numfuse.backends.cuda.steps import Launch, Multiply, all_steps
from numfuse.backends.cuda.thread import WIDEST
from numfuse.errors import Unsupported
from numfuse.ir.graph import Graph
from numfuse.loops.ir.expressions import Slot
from numfuse.loops.passes.buffers import aligned
from numfuse.passes.versions import partly_written


class CudaExecutable:
    def __init__(
        self,
        driver: Driver,
        graph: Graph,
        plan: HostProgram,
        module: Module,
        ptx: str,
        fast_math: bool,
    ) -> None:
        with driver:
            handle, functions = driver.load(ptx, module.names)
        weakref.finalize(self, driver.unload, handle).atexit = False
        memory = plan.program.memory
        # A call's workspace holds the status and the cells, which are read back as one, then these.
        offsets = {plan.checks.status: 0}
        offsets |= zip(plan.cells.values(), itertools.count(plan.checks.size, WIDEST), strict=False)
        cell_bytes = plan.checks.size + WIDEST * len(plan.cells)
        offsets |= {slot: aligned(cell_bytes) + at for slot, at in memory.offsets.items()}
        end = aligned(aligned(cell_bytes) + memory.arena_bytes)
        constants: dict[Slot, CudaArray] = {}
        for slot in memory.slots:
            if slot.constant is not None:
                constants[slot] = CudaArray.copy_of(driver, slot.constant)
            elif slot.size == 1 and slot.home is None and slot not in offsets:
                offsets[slot], end = end, end + WIDEST
        keys: dict[Slot, Hashable] = dict(memory.blocks.items())
        self.kernels = sum(isinstance(step, Launch | Multiply) for step in all_steps(plan.steps))
        self.temp_bytes = end = end if len(offsets) > 1 or plan.checks.steps else 0
        self._loaded = Loaded(
            *(driver, graph, plan, module.entries, functions, constants),
            *(offsets, keys, cell_bytes, end, fast_math, partly_written(graph)),
        )

    def __call__(self, arguments: Sequence[Any], /) -> Sequence[Any]:
        graph = self._loaded.graph
        for written in graph.writes.values():
            if isinstance(arguments[written], CudaArray):
                _require_own_memory(arguments, written)
        with self._loaded.driver:
            return Execution(self._loaded).call(arguments)


def _require_own_memory(arguments: Sequence[Any], position: int) -> None:
    array = arguments[position]
    if array.is_read_only:
        raise ValueError("assignment destination is read-only")
    if not array.memory.is_shared:
        return
    start, stop = array.memory.address, array.memory.address + array.nbytes
    for at, other in enumerate(arguments):
        if at != position and isinstance(other, CudaArray):
            if max(start, other.memory.address) < min(stop, other.memory.address + other.nbytes):
                raise Unsupported(
                    "an array on the GPU is written, and shares its memory with another argument",
                    hint="pass one array, and slice it inside the function",
                )
