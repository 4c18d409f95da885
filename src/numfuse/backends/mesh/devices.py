"""The engine whose ranks are XLA's devices. XLA's own partitioner places the collectives.

It gets one graph for the whole mesh, with a constraint wherever the program has one. XLA takes and
returns only even blocks, so between calls an axis that does not divide is whole on each device.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import backend as clients
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jaxlib import _jax, xla_client

from numfuse.backends import registry
from numfuse.backends.mesh.arrays import HostShards, ShardedArray
from numfuse.backends.mesh.ranks import OnRanks
from numfuse.backends.portable.runner import Runner, RuntimeArray
from numfuse.backends.protocol import Executable
from numfuse.backends.reference import Reference
from numfuse.backends.xla.backend import XLA
from numfuse.backends.xla.runtime import XLARuntime
from numfuse.ir import meshes
from numfuse.ir.devices import DeviceArray
from numfuse.ir.dims import Shape
from numfuse.ir.graph import Graph, Node, Value
from numfuse.ir.meshes import Axes, Grid, P
from numfuse.ir.rewrite import Cloner
from numfuse.ir.types import Array
from numfuse.ops.collectives import Constrain
from numfuse.passes.pipeline import optimise
from numfuse.stablehlo.exporting import sharding
from numfuse.stablehlo.exporting.capacities import dynamic_axes
from numfuse.stablehlo.exporting.module import Module, lower
from numfuse.transforms.partitioning import layouts
from numfuse.transforms.partitioning.planning import ShardingPlan
from numfuse.transforms.partitioning.unmapping import without_mesh

Spec = tuple[Axes, ...]


def _dividing(mesh: Grid, spec: Spec, shape: Shape) -> Spec:
    sizes = zip(spec, shape, strict=True)
    return tuple(() if size % meshes.count(mesh, axes) else axes for axes, size in sizes)


@functools.cache
def _host_client(count: int) -> Any:
    """JAX's own client keeps the number of devices that it started with."""
    return xla_client.make_cpu_client(num_devices=count)


class Devices:
    """As many of a platform's devices as a mesh has ranks."""

    def __init__(self, asked: XLA, mesh: Grid) -> None:
        self.mesh, self.single = mesh, XLARuntime(asked.platform, asked.device, asked.fast_math)
        self.all = self.single.client.local_devices()[asked.device :][: mesh.size]
        if len(self.all) < mesh.size:
            if self.single.client.platform != "cpu":
                raise ValueError(f"{mesh} needs {mesh.size} devices, but XLA has {self.all}")
            self.all = _host_client(mesh.size).local_devices()
        self._grid = jax.sharding.Mesh(
            np.reshape(self.all, [*mesh.shape.values()]), mesh.axis_names
        )

    def sharding(self, spec: Spec, shape: Shape) -> Any:
        entries = meshes.spec_of(_dividing(self.mesh, spec, shape))
        return jax.sharding.NamedSharding(self._grid, jax.sharding.PartitionSpec(*entries))

    def put(self, array: Any, spec: Spec) -> Any:
        """XLA crashes on a buffer that is split in another way than its program expects."""
        own = np.array(array, order="C") if isinstance(array, np.ndarray) else array
        with jax.enable_x64(True):
            return jax.device_put(own, self.sharding(spec, array.shape))


class DeviceShards(ShardedArray, RuntimeArray):
    def __init__(self, devices: Devices, spec: Spec, buffer: Any) -> None:
        super().__init__(devices.mesh, meshes.spec_of(spec), buffer.shape, buffer.dtype)
        self.devices, self.buffer, self._spec = devices, buffer, spec

    def __copy__(self) -> DeviceShards:
        return DeviceShards(self.devices, self._spec, self.buffer)

    def __reduce__(self) -> tuple[Any, ...]:
        """Devices cannot be pickled, so it comes back in the host's memory."""
        blocks = {rank: block.copy() for rank, block in self.shards.items()}
        return HostShards, (self.mesh, self.spec, self.shape, blocks)

    @property
    def shards(self) -> dict[int, Array]:
        whole = np.asarray(self)
        return {rank: whole[index] for rank, index in self.indexes.items()}

    def to_numpy(self) -> Array:
        return np.asarray(self.buffer)

    def assign(self, array: Array, /) -> None:
        self.buffer = self.devices.put(array, self._spec)


class _Runtime:
    """For one graph. What its module takes or returns beyond these specs is on every device."""

    def __init__(self, devices: Devices, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> None:
        self.devices, self.inputs, self.outputs = devices, inputs, outputs
        self.lowering_target = sharding.partitioned(devices.single.lowering_target, devices.mesh)

    def annotated(self, module: Module) -> tuple[Any, list[list[tuple[Spec, Shape]]]]:
        """The parsed module, and the spec and shape of each input and each output."""
        parsed, mesh = ir.Module.parse(module.text), self.devices.mesh
        main, edges = parsed.body.operations[0], []
        sides = {
            "arg_attrs": (main.type.inputs, self.inputs),
            "res_attrs": (main.type.results, self.outputs),
        }
        for name, (types, specs) in sides.items():
            shapes = [tuple(ir.RankedTensorType(type).shape) for type in types]
            whole = [((),) * len(shape) for shape in shapes[len(specs) :]]
            edges.append(list(zip([*specs, *whole], shapes, strict=True)))
            marks = (sharding.attribute(mesh, _dividing(mesh, *edge)) for edge in edges[-1])
            text = ", ".join(f"{{sdy.sharding = {mark}}}" for mark in marks)
            main.attributes[name] = ir.Attribute.parse(f"[{text}]")
        return parsed, edges

    def load(self, module: Module, /) -> _Loaded:
        devices, count = self.devices.all, self.devices.mesh.size
        assignment = np.array(devices).reshape(1, count)
        options = clients.get_compile_options(1, count, device_assignment=assignment)
        options.env_option_overrides = self.devices.single.options(devices).env_option_overrides
        with mlir.make_ir_context():
            parsed, edges = self.annotated(module)
            client = devices[0].client
            executable = client.compile_and_load(parsed, _jax.DeviceList(tuple(devices)), options)
        return _Loaded(self.devices, executable, *edges)

    def fetch(self, buffer: Any, /) -> Array:
        return np.asarray(buffer)

    def adopt(self, buffer: Any, /) -> RuntimeArray:
        return DeviceShards(self.devices, ((),) * buffer.ndim, buffer)

    def put(self, array: Any, /) -> RuntimeArray:
        return self.adopt(self.devices.put(array, ((),) * array.ndim))


@dataclasses.dataclass
class _Loaded:
    devices: Devices
    executable: Any
    inputs: Sequence[tuple[Spec, Shape]]
    outputs: Sequence[tuple[Spec, Shape]]

    def __call__(self, given: Sequence[Any]) -> Sequence[Any]:
        pairs = zip(given, self.inputs, strict=True)
        buffers = [self.devices.put(item, spec) for item, (spec, _) in pairs]
        with jax.enable_x64(True):
            blocks = self.executable.execute_sharded(
                buffers
            ).disassemble_into_single_device_arrays()
            join = jax.make_array_from_single_device_arrays
            return [
                join(shape, self.devices.sharding(spec, shape), own).block_until_ready()
                for own, (spec, shape) in zip(blocks, self.outputs, strict=True)
            ]


class _Pinner(Cloner):
    """Constrains the results of branches and loops as planned, or XLA may gather them."""

    def __init__(self, plan: ShardingPlan) -> None:
        super().__init__()
        self._plan = plan

    def visit(self, node: Node) -> Sequence[Value]:
        results, plan = super().visit(node), self._plan
        if not node.op.controls(node):
            return results
        return [
            Constrain(plan.mesh, layouts.axes_of(plan[old]))(new) if any(plan[old]) else new
            for old, new in zip(node.results, results, strict=True)
        ]


class OnDevices:
    """`held` has the specs of the arguments that come in shards, by position."""

    stages = tuple(registry.STAGES)

    def __init__(self, asked: XLA, mesh: Grid, held: Mapping[int, P]) -> None:
        self.mesh, self._fast_math = mesh, asked.fast_math
        self._ranks = OnRanks(Reference(), asked.fast_math, mesh, held)
        self._devices = Devices(asked, mesh)

    def put(self, array: Any, /) -> DeviceArray:
        return _Runtime(self._devices, [], []).put(array)

    def holds(self, array: DeviceArray, /) -> bool:
        is_here = isinstance(array, DeviceShards) and array.devices.all == self._devices.all
        return is_here and isinstance(array, ShardedArray) and array.mesh == self.mesh

    def _prepared(self, graph: Graph) -> tuple[Graph, _Runtime]:
        plan, sizes = self._ranks.plan(graph), dynamic_axes(graph)
        inputs = [layouts.axes_of(plan[value]) for value in graph.parameters if value not in sizes]
        runtime = _Runtime(self._devices, inputs, list(map(layouts.axes_of, plan.results)))
        whole = without_mesh(_Pinner(plan).graph(graph), keep_constraints=True)
        return optimise(whole, self._fast_math, "without_mesh"), runtime

    def per_device(self, graph: Graph) -> Graph:
        """For reports: the share that numfuse's partitioner would give the first device."""
        return self._ranks.per_device(graph)

    def as_text(self, graph: Graph, stage: str, /) -> str:
        if registry.STAGES[stage] != "xla":
            return self._ranks.as_text(graph, stage)
        whole, runtime = self._prepared(graph)
        if dynamic_axes(graph):
            raise ValueError("XLA compiles once for each size: leave out `dynamic_axes`")
        module = lower(whole, runtime.lowering_target, {})
        if stage == "optimized_hlo":
            return str(runtime.load(module).executable.get_hlo_text())
        convert = _jax.mlir.mlir_module_to_xla_computation
        return str(convert(module.text, use_tuple_args=False, return_tuple=False).as_hlo_text())

    def compile(self, graph: Graph, /) -> Executable:
        whole, runtime = self._prepared(graph)
        runner, devices = Runner(whole, runtime), self._devices
        sizes = dynamic_axes(graph)
        positions = [at for at, value in enumerate(graph.parameters) if value not in sizes]

        def run(arguments: Sequence[Any]) -> Sequence[Any]:
            given = list(arguments)
            for at, spec in zip(positions, runtime.inputs, strict=True):
                if spec and isinstance(given[at], np.ndarray) and at not in graph.writes.values():
                    given[at] = DeviceShards(devices, spec, devices.put(given[at], spec))
            results = list(runner(given))
            for at, (result, spec) in enumerate(zip(results, runtime.outputs, strict=True)):
                if at in graph.writes or (not any(spec) and isinstance(result, np.ndarray)):
                    continue
                buffer = result.buffer if isinstance(result, RuntimeArray) else result
                is_split = any(spec)
                results[at] = (
                    DeviceShards(devices, spec, devices.put(buffer, spec))
                    if is_split
                    else np.array(buffer)
                )
            return results

        return run
