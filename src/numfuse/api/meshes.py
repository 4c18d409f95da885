"""`Mesh`, and arrays that are built on one."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from numfuse.api.leaves import value_error
from numfuse.backends.mesh.arrays import HostShards, Index, ShardedArray, indexes
from numfuse.frontend.containers import ties, trees
from numfuse.frontend.trace import current, refuse
from numfuse.ir import meshes
from numfuse.ir.meshes import Grid, P
from numfuse.ir.types import DTYPES

__all__ = ["Mesh", "P", "ShardedArray"]


class Mesh(Grid):
    """A grid of ranks with named axes, such as `Mesh({"data": 2, "model": 4})`.

    The ranks are threads of this process, XLA's devices under `backend="xla"`, or the processes of
    the MPI communicator `comm`. All of those must make the mesh, and every call on it, together.
    """

    __module__ = "numfuse"
    __slots__ = ()

    def __init__(self, axes: Mapping[str, int], comm: Any = None) -> None:
        super().__init__(axes, comm)
        if comm is not None:
            from numfuse.backends.mesh.processes import world_of

            if (size := world_of(comm).size) != self.size:
                raise ValueError(
                    f"the mesh {dict(axes)} needs {self.size} ranks, but `comm` has {size}"
                )

    def shard(self, x: Any, spec: Any) -> Any:
        """A copy of a tree of whole arrays, in shards. `spec` is a `P`, or a tree of them.

        A tied array stays one, and so has one spec. Only the items of a tuple `x`, which are often
        separate arguments, may split one array in different ways.
        """
        leaves, structure = trees.flatten(x)
        specs = for_each_leaf(spec, x, "spec", "x")
        owners = [structure.path(at)[:1] if type(x) is tuple else () for at in range(len(leaves))]
        for at, first in enumerate(ties.among(leaves, owners)):
            if specs[at] != specs[first] and leaves[at].ndim:
                raise value_error(
                    f"`{structure.name(first, 'x')}` and `{structure.name(at, 'x')}` are one tied "
                    f"array, but have the specs {specs[first]} and {specs[at]}",
                    "give both one spec, or untie them with `.copy()`",
                )

        def split(at: int) -> Any:
            leaf, own = leaves[at], specs[at]
            if not (isinstance(leaf, np.ndarray | ShardedArray) and leaf.ndim) or own is None:
                return leaf
            require_fit(own, self, leaf.ndim, structure.name(at, "x"))
            return self.array(leaf.shape, own, np.asarray(leaf).__getitem__)

        return structure.build(ties.once(ties.among(leaves, specs), split))

    def array(self, shape: Iterable[int], spec: P, block: Callable[[Index], Any]) -> ShardedArray:
        """An array of which each rank makes its own part, so that none need hold the whole.

        `block` gets a slice for each axis, and returns that part of the array.
        """
        sizes = tuple(map(operator.index, shape))
        if not sizes or min(sizes) < 0:
            raise ValueError(f"a sharded array cannot have the shape {sizes}")
        require_fit(spec, self, len(sizes), "the array")
        blocks = {}
        for rank, index in indexes(self, spec, sizes).items():
            made = np.asarray(block(index))
            blocks[rank] = made = np.array(made, made.dtype.newbyteorder("="), order="C")
            if made.shape != (wanted := tuple(part.stop - part.start for part in index)):
                raise ValueError(f"the block of rank {rank} has shape {made.shape}, not {wanted}")
        dtypes = {made.dtype for made in blocks.values()}
        if len(dtypes) > 1 or dtypes.pop() not in DTYPES:
            found = ", ".join(str(made.dtype) for made in blocks.values())
            raise TypeError(f"the blocks need one numeric dtype, but have {found}")
        return HostShards(self, spec, sizes, blocks)


def checked(mesh: Any, what: str) -> Grid:
    if not isinstance(mesh, Grid):
        raise TypeError(f"{what} needs a `Mesh` as `mesh`, not {type(mesh).__name__}")
    return mesh


def use(mesh: Grid) -> None:
    """Note that the function being captured runs on this mesh."""
    trace = current()
    if trace.mesh not in (None, mesh):
        raise refuse(
            f"one compiled function cannot use both {trace.mesh} and {mesh}",
            "use one mesh with all the axes, or compile the parts separately",
        )
    trace.mesh = mesh


class Specs(NamedTuple):
    """A tree of specs, flattened so that it can be hashed."""

    leaves: tuple[P | None, ...]
    structure: trees.Structure
    lengths: tuple[int, ...]  # `P(None)` equals `P()`, but does not fit the same arrays.

    def tree(self) -> Any:
        return self.structure.build(self.leaves)


def frozen(specs: Any, name: str) -> Specs:
    leaves, structure = trees.flatten(specs, lambda item: item is None)
    for leaf in leaves:
        if leaf is not None and not isinstance(leaf, P):
            raise TypeError(f"`{name}` must hold only `P`s and None, not {leaf!r}")
    return Specs(tuple(leaves), structure, tuple(len(leaf or ()) for leaf in leaves))


def for_each_leaf(specs: Any, tree: Any, name: str, what: str) -> list[P | None]:
    frozen(specs, name)
    try:
        return trees.broadcast_prefix(specs, tree)
    except ValueError as error:
        raise value_error(f"`{name}` does not fit {what}: {error}") from None


def require_fit(spec: P, mesh: Grid, ndim: int, name: str) -> None:
    if not isinstance(spec, P):
        raise TypeError(f"the spec of {name} must be a `P`, not {spec!r}")
    if problem := meshes.misfit(spec, mesh, ndim, name if " " in name else f"`{name}`"):
        raise value_error(problem)
