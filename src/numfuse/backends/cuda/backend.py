"""The NVIDIA back end: from an optimised graph to kernels on a GPU."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from numfuse.backends.cuda.array import CudaArray, adopt
from numfuse.backends.cuda.driver import driver_for
from numfuse.backends.cuda.executable import CudaExecutable
from numfuse.backends.cuda.module import Module
from numfuse.backends.cuda.planning import HostProgram, plan
from numfuse.backends.cuda.schedules.choice import ROUTINES
from numfuse.backends.cuda.schedules.scans import as_scan
from numfuse.backends.cuda.unrolling import unroll
from numfuse.errors import Unsupported
from numfuse.ir.devices import DeviceArray
from numfuse.ir.graph import Graph, Node, Value
from numfuse.ir.rewrite import rewrite
from numfuse.ir.types import Array
from numfuse.loops.ir.printer import to_text
from numfuse.loops.pipeline import lower
from numfuse.ops.effects import HostCall
from numfuse.ops.reductions import Accumulate
from numfuse.ops.sparse import SparseProduct
from numfuse.ops.sparse.rules import as_scatter
from numfuse.ops.special import SpecialFunction


def _run_special(op: SpecialFunction, *operands: Array) -> list[Array]:
    with np.errstate(all="ignore"):
        return [np.asarray(op.reference(*operands), order="C")]


def _special_on_host(node: Node) -> Value | None:
    """SciPy's loops are code for the CPU."""
    if not isinstance(op := node.op, SpecialFunction):
        return None
    call = HostCall(op.title, partial(_run_special, op), (node.result.type,), may_remember=False)
    return call(*node.operands)


class CUDA:
    """Compiles for the NVIDIA GPU with this number. Its text needs neither a GPU nor the extra."""

    __module__ = "numfuse.backends"

    stages = ("loops", "llvm", "ptx")

    def __init__(self, device: int = 0, fast_math: bool = False) -> None:
        self.device = device
        self.fast_math = fast_math

    def __repr__(self) -> str:
        return f"CUDA(device={self.device}, fast_math={self.fast_math})"

    def compile(self, graph: Graph) -> CudaExecutable:
        graph, planned = self._plan(graph)
        driver, module = driver_for(self.device), Module(planned, self.fast_math)
        return CudaExecutable(driver, graph, planned, module, self._ptx(module), self.fast_math)

    def as_text(self, graph: Graph, stage: str) -> str:
        if stage not in self.stages:
            known = ", ".join(("graph", "optimized", *self.stages))
            raise ValueError(f"the CUDA back end has no stage {stage!r}: use one of {known}")
        _, planned = self._plan(graph)
        if stage == "loops":
            return to_text(planned.program)
        module = Module(planned, self.fast_math)
        return module.llvm() if stage == "llvm" else module.ptx()

    def put(self, array: Any) -> CudaArray:
        driver = driver_for(self.device)
        if isinstance(array, np.ndarray):
            return CudaArray.copy_of(driver, array)
        return adopt(driver, array)

    def holds(self, array: DeviceArray) -> bool:
        return isinstance(array, CudaArray) and array.memory.driver.ordinal == self.device

    def _plan(self, graph: Graph) -> tuple[Graph, HostProgram]:
        if any(isinstance(node.op, SparseProduct) for node in graph.walk()):
            graph = rewrite(graph, as_scatter)
        for node in graph.walk():
            if node.op.calls_library and not isinstance(node.op, ROUTINES):
                raise Unsupported(
                    f'backend="cuda" has no kernel for {type(node.op).__name__}',
                    node.location,
                    hint='move this call into a function with `@nf.host`, or use backend="cpu"',
                )
        if any(isinstance(node.op, Accumulate) for node in graph.walk()):
            graph = rewrite(graph, as_scan)
        if any(isinstance(node.op, SpecialFunction) for node in graph.walk()):
            graph = rewrite(graph, _special_on_host)
        return graph, plan(graph, lower(graph, [("unroll", unroll)]), self.fast_math)

    def _ptx(self, module: Module) -> str:
        return module.ptx()
