"""Runs a graph through a compiler of StableHLO, and keeps the promises that StableHLO cannot."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self

import numpy as np

from numfuse.backends.portable.calls import HostState, trimmed
from numfuse.ir.changes import with_snapshots, write_back
from numfuse.ir.devices import DeviceArray
from numfuse.ir.graph import Graph, building
from numfuse.ir.location import blame
from numfuse.ir.rewrite import Cloner
from numfuse.ir.types import OBJECT, Array
from numfuse.ops import build
from numfuse.ops.effects import Check
from numfuse.passes.versions import partly_written
from numfuse.stablehlo.exporting.capacities import Guess, dynamic_axes
from numfuse.stablehlo.exporting.faults import FaultSite
from numfuse.stablehlo.exporting.lowering import Consumer
from numfuse.stablehlo.exporting.module import Module, lower

# It takes NumPy's arrays and buffers, and gives buffers. It has finished when it returns.
Loaded = Callable[[Sequence[Any]], Sequence[Any]]
_MOST_SIZES = 64  # Compiled programs kept for the sizes of dynamic axes.


class RuntimeArray(DeviceArray):
    """A device array that is a runtime's buffer. A write gives it a new one."""

    buffer: Any

    def __deepcopy__(self, memo: object = None) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __copy__(self) -> Self:
        return self.__deepcopy__()

    def __reduce__(self) -> tuple[Any, ...]:
        """A device cannot be pickled, so this comes back as a NumPy array."""
        return np.array, (self.to_numpy(),)


class Runtime(Protocol):
    @property
    def lowering_target(self) -> Consumer: ...

    def load(self, module: Module, /) -> Loaded: ...

    def fetch(self, buffer: Any, /) -> Array:
        """A buffer's contents. They may be read-only, and share its memory."""

    def adopt(self, buffer: Any, /) -> RuntimeArray: ...

    def put(self, array: Any, /) -> RuntimeArray: ...


def specialised(graph: Graph, sizes: Sequence[int]) -> Graph:
    """The graph for these sizes of its dynamic axes, which are parameters no longer."""
    if not sizes:
        return graph
    cloner, known = Cloner(), dict(zip(dynamic_axes(graph), sizes, strict=True))
    kept = [value for value in graph.parameters if value not in known]
    writes = {result: kept.index(graph.parameters[at]) for result, at in graph.writes.items()}
    with building(Graph(name=graph.name, writes=writes)) as fixed:
        cloner.bind(list(known), list(map(build.dim_value, sizes)))
        for value in kept:
            cloner.parameter(value, fixed)
        fixed.results = cloner.inline(graph, cloner.values(graph.parameters))
    return fixed


class PaddedExecutable:
    """A graph with no dynamic axes, compiled with as much room as its calls have needed."""

    def __init__(self, graph: Graph, runtime: Runtime) -> None:
        self.graph, self._runtime = graph, runtime
        self._partial = partly_written(graph)
        self._guesses: dict[Guess, int] = {}
        self._lock = threading.Lock()
        self._compile(self._guesses)

    def _compile(self, guesses: dict[Guess, int]) -> None:
        module = lower(self.graph, self._runtime.lowering_target, guesses)
        self.compiled, self._guesses = (module, self._runtime.load(module)), guesses

    def _grow(self, outgrown: Module, site: FaultSite, sizes: Sequence[Array]) -> None:
        # A size that a loop carries has only just passed its guess, and will go on growing.
        margin = 4 if site.node.regions else 1
        with self._lock:
            if self.compiled[0] is outgrown:
                guesses = dict(self._guesses)
                for (dim, guess), size in zip(site.guessed.items(), sizes, strict=True):
                    room = margin << max(int(size) - 1, 0).bit_length()
                    guesses[site.node, dim] = max(guess, room)
                self._compile(guesses)

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        graph, fetch = self.graph, self._runtime.fetch
        call = HostState(self.compiled[0].objects)
        given = with_snapshots(arguments, self._partial)
        inputs = [
            item.buffer if isinstance(item, RuntimeArray) else call.to_device(item)
            for item in given
        ]
        while True:
            module, loaded = self.compiled
            outputs = call.run(module, loaded, inputs)
            first_slot = len(graph.results) + len(module.padded)
            if not module.slots or not (status := int(fetch(outputs[first_slot]))):
                return self._results(module, call, arguments, given, outputs)
            site, slots = module.sites[status - 1], outputs[first_slot:]
            details = [fetch(slots[module.slots.index(slot)]) for slot in site.slots]
            if not site.guessed:
                raise blame(_error(site, call, details), site.node.location)
            self._grow(module, site, details)

    def _results(
        self,
        module: Module,
        call: HostState,
        arguments: Sequence[Any],
        given: Sequence[Any],
        outputs: Sequence[Any],
    ) -> list[Any]:
        graph, runtime = self.graph, self._runtime
        stays = any(isinstance(item, RuntimeArray) for item in arguments)
        sizes = (runtime.fetch(size) for size in outputs[len(graph.results) :])
        padded, results = {position for position, _ in module.padded}, []
        for position, (value, buffer) in enumerate(zip(graph.results, outputs, strict=False)):
            result: Any = arguments[graph.writes[position]] if position in graph.writes else None
            if isinstance(result, RuntimeArray):
                result.buffer = buffer
            elif result is not None:
                contents = call.from_device(value, runtime.fetch(buffer))
                write_back(result, given[graph.writes[position]], contents)
            elif stays and value.ndim and position not in padded:
                result = runtime.adopt(buffer)
            else:
                contents = trimmed(value, runtime.fetch(buffer), sizes)
                result = np.array(call.from_device(value, contents), order="C")
                if stays and value.ndim and value.dtype != OBJECT:
                    result = runtime.put(result)
            results.append(result)
        return results


def _error(site: FaultSite, call: HostState, details: Sequence[Array]) -> BaseException:
    if not isinstance(check := site.node.op, Check):
        assert call.error
        return call.error
    values = site.node.operands[1:]
    sizes = iter(details[len(values) :])
    pairs = zip(values, details, strict=False)
    return check.error(*(np.array(call.from_device(v, trimmed(v, x, sizes))) for v, x in pairs))


class Runner:
    """An `Executable`. It compiles once for each size of the graph's dynamic axes."""

    def __init__(self, graph: Graph, runtime: Runtime) -> None:
        self._graph, self._runtime = graph, runtime
        self._axes = list(map(graph.parameters.index, dynamic_axes(graph)))
        self._programs: dict[tuple[int, ...], PaddedExecutable] = {}
        self._lock = threading.Lock()
        self.latest: PaddedExecutable | None = None if self._axes else self._program(())

    def _program(self, sizes: tuple[int, ...]) -> PaddedExecutable:
        with self._lock:
            program = self._programs.pop(sizes, None)
            self._programs[sizes] = program or PaddedExecutable(
                specialised(self._graph, sizes), self._runtime
            )
            if len(self._programs) > _MOST_SIZES:
                del self._programs[next(iter(self._programs))]
            return self._programs[sizes]

    def __call__(self, arguments: Sequence[Any], /) -> Sequence[Any]:
        program = self.latest = self._program(tuple(int(arguments[at]) for at in self._axes))
        return program([item for at, item in enumerate(arguments) if at not in self._axes])
