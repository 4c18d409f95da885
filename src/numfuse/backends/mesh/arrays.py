"""Arrays whose blocks stay with the ranks of a mesh."""

from __future__ import annotations

import abc
from collections.abc import Mapping

import numpy as np

from numfuse.ir import meshes
from numfuse.ir.devices import DeviceArray
from numfuse.ir.meshes import Grid, P
from numfuse.ir.types import Array, DType
from numfuse.transforms.partitioning import layouts
from numfuse.transforms.partitioning.layouts import Layout

Index = tuple[slice, ...]


def local_ranks(mesh: Grid) -> list[int]:
    """The ranks that this process runs."""
    return list(range(mesh.size)) if mesh.comm is None else [mesh.comm.Get_rank()]


def index_of(mesh: Grid, layout: Layout, shape: tuple[int, ...], rank: int) -> Index:
    box = layouts.box_of(mesh, layout, shape, rank)
    return tuple(slice(start, start + size) for start, size in box)


def indexes(mesh: Grid, spec: P, shape: tuple[int, ...]) -> dict[int, Index]:
    layout = layouts.of_spec(mesh, meshes.spread(spec, len(shape)), shape)
    return {rank: index_of(mesh, layout, shape, rank) for rank in local_ranks(mesh)}


def block_of(mesh: Grid, layout: Layout, whole: Array, rank: int) -> Array:
    return whole[index_of(mesh, layout, whole.shape, rank)] if any(layout) else whole


def collect(mesh: Grid, layout: Layout, blocks: Mapping[int, Array], whole: Array) -> None:
    """Fill `whole` from the blocks of this process and, under MPI, those of the others."""
    copies = meshes.others(mesh, layouts.axes_of(layout))
    owners = [rank for rank in range(mesh.size) if not meshes.position(mesh, rank, copies)]
    parts = {rank: block_of(mesh, layout, whole, rank) for rank in owners}
    if mesh.comm is not None and any(layout):
        from numfuse.backends.mesh.processes import world_of

        world_of(mesh.comm).gather(blocks[mesh.comm.Get_rank()], parts)
    elif mesh.comm is not None:
        (whole[...],) = blocks.values()
    else:
        for rank, part in parts.items():
            if not np.may_share_memory(part, blocks[rank]):  # Else it was written in place.
                part[...] = blocks[rank]


class ShardedArray(DeviceArray):
    """An array in blocks, as `spec` spreads it over `mesh`. `np.asarray` gives the whole of it.

    Under MPI that takes every rank, so all must do it together.
    """

    __module__ = "numfuse"

    def __init__(self, mesh: Grid, spec: P, shape: tuple[int, ...], dtype: DType) -> None:
        self.mesh, self.spec, self.shape, self.dtype = mesh, spec, shape, dtype
        self.place = (mesh, spec)
        self._layout = layouts.of_spec(mesh, meshes.spread(spec, len(shape)), shape)

    @property
    def indexes(self) -> dict[int, Index]:
        """For each rank of this process, the slices of the whole array that it holds."""
        return indexes(self.mesh, self.spec, self.shape)

    @property
    @abc.abstractmethod
    def shards(self) -> dict[int, Array]:
        """For each rank of this process, its block, which is read-only."""

    def __repr__(self) -> str:
        return f"ShardedArray({self.dtype}{list(self.shape)}, {self.spec} on {self.mesh})"


class HostShards(ShardedArray):
    """Each rank's block is a C-ordered NumPy array that nothing else shares."""

    def __init__(
        self, mesh: Grid, spec: P, shape: tuple[int, ...], blocks: Mapping[int, Array]
    ) -> None:
        super().__init__(mesh, spec, shape, next(iter(blocks.values())).dtype)
        self.blocks = blocks

    def __copy__(self) -> HostShards:
        blocks = {rank: block.copy() for rank, block in self.blocks.items()}
        return HostShards(self.mesh, self.spec, self.shape, blocks)

    @property
    def shards(self) -> dict[int, Array]:
        return {rank: np.broadcast_to(block, block.shape) for rank, block in self.blocks.items()}

    def to_numpy(self) -> Array:
        whole = np.empty(self.shape, self.dtype)
        collect(self.mesh, self._layout, self.blocks, whole)
        return whole

    def assign(self, array: Array, /) -> None:
        for rank, index in self.indexes.items():
            self.blocks[rank][...] = array[index]
