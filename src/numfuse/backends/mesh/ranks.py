"""The back end that partitions a graph, and runs each rank's share on threads or under MPI."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from numfuse.backends import registry
from numfuse.backends.fingerprint import Fingerprint, Indescribable
from numfuse.backends.mesh import communicator
from numfuse.backends.mesh.arrays import HostShards, block_of, collect, local_ranks
from numfuse.backends.mesh.threads import Threads
from numfuse.backends.protocol import Backend, Executable
from numfuse.errors import CaptureError
from numfuse.ir import meshes
from numfuse.ir.changes import store_changes, with_snapshots
from numfuse.ir.devices import DeviceArray
from numfuse.ir.graph import Graph
from numfuse.ir.meshes import Grid, P
from numfuse.ir.printer import to_text
from numfuse.ir.types import OBJECT, Array
from numfuse.passes.pipeline import optimise
from numfuse.passes.versions import partly_written
from numfuse.transforms.partitioning import layouts
from numfuse.transforms.partitioning.layouts import Layout
from numfuse.transforms.partitioning.planning import ShardingPlan
from numfuse.transforms.partitioning.ranks import partition
from numfuse.transforms.partitioning.unmapping import without_mesh


class Engine(Protocol):
    def run(self, work: communicator.Work, /) -> dict[int, Sequence[Array]]:
        """The results of this process's ranks."""


class OnRanks:
    """`held` has the specs of the arguments that come in shards, by position."""

    stages = ("partitioned", *registry.STAGES)

    def __init__(self, inner: Backend, fast_math: bool, mesh: Grid, held: Mapping[int, P]) -> None:
        self.inner, self.fast_math, self.mesh, self._held = inner, fast_math, mesh, held

    def put(self, array: Any, /) -> DeviceArray:
        blocks = {rank: np.array(array, order="C") for rank in local_ranks(self.mesh)}
        return HostShards(self.mesh, P(), array.shape, blocks)

    def holds(self, array: DeviceArray, /) -> bool:
        return isinstance(array, HostShards) and array.mesh == self.mesh

    def plan(self, graph: Graph) -> ShardingPlan:
        shapes = {at: graph.parameters[at].shape for at in self._held}
        held = {
            at: layouts.of_spec(self.mesh, meshes.spread(spec, len(shapes[at])), shapes[at])
            for at, spec in self._held.items()
        }
        return ShardingPlan(graph, self.mesh, held)

    def _share(self, plan: ShardingPlan, rank: int) -> Graph:
        return optimise(partition(plan, rank, communicator.exchange), self.fast_math, "partition")

    def per_device(self, graph: Graph) -> Graph:
        """What this process's first rank runs."""
        return self._share(self.plan(graph), local_ranks(self.mesh)[0])

    def as_text(self, graph: Graph, stage: str, /) -> str:
        if stage == "partitioned":
            return to_text(self.per_device(graph))
        if stage in getattr(self.inner, "stages", ()):
            return self.inner.as_text(self.per_device(graph), stage)
        other = registry.chosen(registry.STAGES[stage], self.fast_math)
        return other.as_text(optimise(without_mesh(graph), self.fast_math, "without_mesh"), stage)

    def compile(self, graph: Graph, /) -> Executable:
        plan = self.plan(graph)
        engine: Engine = Threads(self.mesh.size)
        if self.mesh.comm is not None:
            from numfuse.backends.mesh.processes import world_of

            _require_no_objects(graph)
            engine = world_of(self.mesh.comm)
        compiled: dict[object, Executable] = {}
        executables, shares = {}, []  # The graphs keep alive what the keys know by id.
        for rank in local_ranks(self.mesh):
            shares.append(self._share(plan, rank))
            if (key := _likeness(shares[-1])) not in compiled:
                compiled[key] = self.inner.compile(shares[-1])
            executables[rank] = compiled[key]
        return _Sharded(plan, engine, executables)


def _likeness(graph: Graph) -> object:
    try:
        found = Fingerprint(graph)
    except Indescribable:
        return graph
    return found.digest, *(
        id(item) for item in found.references if not isinstance(item, np.ndarray)
    )


def _require_no_objects(graph: Graph) -> None:
    for value in graph.results:
        if value.dtype == OBJECT and value.producer and value.producer.effect:
            raise CaptureError(
                "only the first rank makes this Python object, so the others cannot return it",
                value.producer.location,
                hint="make it outside the compiled function",
            )


class _Sharded:
    def __init__(
        self, plan: ShardingPlan, engine: Engine, executables: Mapping[int, Executable]
    ) -> None:
        self._mesh, self._engine, self._executables = plan.mesh, engine, executables
        self._first, self._writes = min(executables), plan.graph.writes
        self._parameters = [plan[value] for value in plan.graph.parameters]
        self._results = [
            (layout, meshes.spec_of(layouts.axes_of(layout))) for layout in plan.results
        ]
        self._partial = partly_written(plan.graph)

    def __call__(self, arguments: Sequence[Any], /) -> Sequence[Any]:
        copied = [at for at in self._partial if self._is_collected(at, arguments[at])]
        before = with_snapshots(arguments, copied)
        after = with_snapshots(before, copied)
        try:
            results = self._run(after)
        finally:
            for at in copied:
                store_changes(arguments[at], before[at], after[at])
        for result, at in self._writes.items():
            results[result] = arguments[at]
        return results

    def _is_collected(self, at: int, argument: Any) -> bool:
        """Whether the ranks cannot write this NumPy array in place, and so hand back blocks."""
        if not isinstance(argument, np.ndarray):
            return False
        block = block_of(self._mesh, self._parameters[at], argument, self._first)
        return self._mesh.comm is not None or not block.flags.c_contiguous

    def _run(self, arguments: Sequence[Any]) -> list[Any]:
        # Copies are taken before any rank can write to the originals.
        blocks = {
            rank: [self._block(at, item, rank) for at, item in enumerate(arguments)]
            for rank in self._executables
        }
        found = self._engine.run(
            lambda rank, context: self._executables[rank]([*blocks[rank], context])
        )
        results = []
        for at, (layout, spec) in enumerate(self._results):
            own = {rank: each[at] for rank, each in found.items()}
            if at in self._writes:
                results.append(whole := arguments[self._writes[at]])
                if not isinstance(whole, HostShards):
                    collect(self._mesh, layout, own, whole)
                elif not any(layout) and any(whole.spec):
                    whole.assign(own[self._first])
            elif any(layout):
                results.append(HostShards(self._mesh, spec, _shape(layout, own[self._first]), own))
            else:
                results.append(own[self._first])
        return results

    def _block(self, at: int, argument: Any, rank: int) -> Array:
        layout, is_written = self._parameters[at], at in self._writes.values()
        if isinstance(argument, HostShards):
            if sum(map(bool, layout)) == sum(map(bool, argument.spec)):
                return argument.blocks[rank]
            argument = argument.to_numpy()  # An axis of run-time size is never split.
        block = block_of(self._mesh, layout, argument, rank)
        copies = meshes.others(self._mesh, layouts.axes_of(layout)) if is_written else ()
        if not block.flags.c_contiguous or meshes.position(self._mesh, rank, copies):
            return block.copy()
        return block


def _shape(layout: Layout, block: Array) -> tuple[int, ...]:
    pairs = zip(layout, block.shape, strict=True)
    return tuple(split.cuts[-1] if split else size for split, size in pairs)
