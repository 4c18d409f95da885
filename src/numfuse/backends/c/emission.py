"""Emits the program of an exported function, with all that it calls, into one module."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from numfuse.backends.c.fourier import fourier
from numfuse.backends.c.interface import Interface
from numfuse.backends.c.sorting import MergeSorter
from numfuse.backends.c.unwinding import Unwinder
from numfuse.backends.c.workspace import Workspace
from numfuse.backends.codegen.bounds import Bounds
from numfuse.backends.codegen.emission import Main, lower_for
from numfuse.backends.codegen.flow import CallbackSite
from numfuse.backends.codegen.llvm.builder import I64, Builder, Value
from numfuse.backends.codegen.llvm.evaluator import CodeOptions, Environment
from numfuse.backends.codegen.routines import EMITTERS, extremes, partition, sorting
from numfuse.backends.codegen.routines.calls import RoutineCalls
from numfuse.backends.codegen.routines.function import Function
from numfuse.backends.codegen.storage import OUT_OF_MEMORY, TOO_LARGE
from numfuse.ir.graph import Graph, Node
from numfuse.loops.ir.program import Allocate, Callback, Memory, Step, Tiles, Unwind
from numfuse.loops.passes.demand import Demand
from numfuse.ops import build
from numfuse.ops.effects import UNREACHABLE, Check
from numfuse.ops.fourier import Fourier
from numfuse.ops.reductions import ArgSort, Extremes, Partition, Sort
from numfuse.ops.routines import Routine

BAD_ARGUMENT, RESULT_TOO_LARGE = 1, 3
_UNKNOWN = -1  # The status of a guard, which cannot fail: see `passes.hoisting`.
# By status. Each message of the program's checks has a later one.
_MESSAGES = {
    0: "success",
    BAD_ARGUMENT: "ValueError: a size is out of range, or the workspace is null",
    OUT_OF_MEMORY: "MemoryError: an array could not be allocated",
    RESULT_TOO_LARGE: "BufferError: a result has more elements than its capacity",
}


class _Function(Function):
    avoids_heap = True
    lapack_integer = np.dtype(np.int32)


class _Routines(RoutineCalls):
    """Generates what would be borrowed from NumPy."""

    function = _Function
    emitters: Mapping[type[Routine], Callable[..., None]] = {
        **EMITTERS,
        Sort: functools.partial(sorting.sort, method=MergeSorter),
        ArgSort: functools.partial(sorting.argsort, method=MergeSorter),
        Partition: functools.partial(partition.partition, method=MergeSorter),
        Extremes: functools.partial(extremes.extremes, method=MergeSorter),
        Fourier: fourier,
    }


class Exported(Main):
    """The main function, with no host: its status says which check failed."""

    routine_calls = _Routines
    storage: Workspace

    def __init__(
        self, graph: Graph, interface: Interface, options: CodeOptions, threads: int
    ) -> None:
        self.interface, self.threads = interface, threads
        self.bounds = Bounds(graph, interface.size_names)
        program = lower_for(graph, options.target, threads, options.fast_math, threads > 1)
        super().__init__(graph, program, options)
        self.storage.plan(self.program)
        self._statuses = {message: status for status, message in sorted(_MESSAGES.items())}
        self._unwinder = Unwinder(self.frame, self.storage, graph)
        self._first_shared = 0  # The first site of the latest tile step.
        self._emit_body()
        with self.builder.goto_block(self.storage.prologue):
            sizes = [
                self.builder.read(I64, self.storage.home(at.position)) for at in interface.sizes
            ]
            self.storage.open_rooms(self.sized_frame(self.builder, sizes))

    def sized_frame(self, builder: Builder, sizes: list[Value]) -> Environment:
        """A frame that knows the size parameters, and nothing else."""
        symbols = dict(zip(self.interface.size_names, sizes, strict=True))
        return Environment(builder, self.frame.options, symbols, self.storage.pointer, {})

    def _plan_demand(self) -> Demand:
        """The caller sets the workspace and the results aside beforehand."""
        return Demand(self.program.memory, deliveries=self.program.deliveries)

    def _storage(
        self, builder: Builder, memory: Memory, arrays: Value, workspace: int
    ) -> Workspace:
        return Workspace(builder, memory, arrays, self.interface, self.bounds, self.threads)

    def _step(self, step: Step) -> None:
        if isinstance(step, Allocate):
            self._find_result(step)
        else:
            super()._step(step)

    def _find_result(self, step: Allocate) -> None:
        builder, storage = self.builder, self.storage
        result = self.source.results[step.result]
        if not self.interface.is_known(result.shape):
            position = self.interface.capacity_position(step.result)
            for axis, size in enumerate(step.shape):
                builder.write(self.frame.dim(size), storage.home(position + 1), axis)
            count = builder.index(storage.byte_count(self.frame, step.shape, 1))
            storage.fail_unless(count < TOO_LARGE // result.dtype.itemsize, OUT_OF_MEMORY)
            storage.fail_unless(
                count <= builder.read(I64, storage.home(position)), RESULT_TOO_LARGE
            )
        storage.point(step.slot, storage.home(len(self.source.parameters) + step.result))

    def _tiles(self, step: Tiles) -> None:
        self._first_shared = len(self.sites)
        super()._tiles(step)

    def _cases(self, site: Value | int, kind: type[Callback | Unwind]) -> Iterator[CallbackSite]:
        """Each site that this may be. What is emitted meanwhile runs only if it is that one."""
        if isinstance(site, int):
            yield self.sites[site]
            return
        for number, case in enumerate(self.sites[self._first_shared :], self._first_shared):
            if isinstance(case.step, kind):
                with self.builder.if_then(site.equals(number)):
                    yield case

    def _report(self, site: Value | int) -> None:
        for case in self._cases(site, Callback):
            assert isinstance(case.step, Callback)
            self.storage.status.set(self._status(case.step.node))

    def _status(self, check: Node) -> int:
        """The copies of a check, such as the one in a fallback, share a status."""
        if check.op == UNREACHABLE:
            return _UNKNOWN
        return self._statuses.setdefault(_message(check), len(self._statuses))

    def _unwind(self, site: Value | int) -> None:
        for case in self._cases(site, Unwind):
            self._unwinder.store(case, self.saved_words)

    def _may_stop(self, exit: Unwind | None) -> None:
        """Signals are the caller's business."""

    def messages(self) -> list[str]:
        """By status."""
        return list(self._statuses)


def _message(node: Node) -> str:
    """A message is constant, so it has a question mark for each detail that is not."""
    check = node.op
    assert isinstance(check, Check)
    text = check.message
    if len(node.operands) > 1 and not check.build:
        details = map(build.known, node.operands[1:])
        text = text.format(*("?" if detail is None else detail for detail in details))
    text = f": {text}" if text else ""
    where = node.location and f" ({os.path.basename(node.location.file)}:{node.location.line})"
    return f"{check.kind.__name__}{text}{where or ''}"
