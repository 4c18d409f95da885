"""Operations on a mesh. Partitioning replaces them all, by local work and `Exchange`s.

A value is *global*, one array however it is stored, unless it comes from `Enter` or `AxisIndex`.
Then it is *local*: each rank has its own, until `Leave`. The cotangent of a local value is a share,
and the shares of all ranks add up to the derivative.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import field
from typing import Any, ClassVar, NamedTuple

from numfuse.ir import meshes
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Primitive, Value, primitive
from numfuse.ir.meshes import Axes, Grid
from numfuse.ir.types import INDEX_SCALAR, ArrayType, GraphError, require
from numfuse.ops import build
from numfuse.ops.effects import HostCall


@primitive
class OnMesh(Primitive):
    mesh: Grid = field()  # Required, unlike the trait.

    def infer(self, *operands: ArrayType) -> ArrayType:
        return operands[0]

    def reference(self, *operands: Any) -> Any:
        raise GraphError(f"{type(self).__name__} has to be partitioned before it can run")


@primitive
class Constrain(OnMesh):
    """Its operand, stored with each axis split over these mesh axes. None leaves the choice."""

    spec: tuple[Axes | None, ...]


@primitive
class Enter(OnMesh):
    """This rank's block of a global array, whose split axes divide evenly."""

    spec: tuple[Axes, ...]

    def infer(self, *operands: ArrayType) -> ArrayType:
        pairs = zip(operands[0].shape, self.spec, strict=True)
        shape = tuple(size // meshes.count(self.mesh, axes) for size, axes in pairs)
        return operands[0].with_shape(shape)


@primitive
class Leave(OnMesh):
    """The global array of the ranks' blocks. Along the other mesh axes, the first rank's count.

    With a `name`, it is an error if the blocks may differ along those.
    """

    spec: tuple[Axes, ...]
    name: str = field(default="", repr=False)

    def infer(self, *operands: ArrayType) -> ArrayType:
        pairs = zip(operands[0].shape, self.spec, strict=True)
        shape = tuple(size * meshes.count(self.mesh, axes) for size, axes in pairs)
        return operands[0].with_shape(shape)


@primitive
class Collective(OnMesh):
    """Works within each group of the ranks that differ only along `axes`."""

    is_collective = True

    axes: Axes

    @property
    def count(self) -> int:
        return meshes.count(self.mesh, self.axes)

    def on_rows(self, *rows: Value) -> tuple[Value, bool]:
        """Its result from a row for each rank, and whether that has such rows too, or is shared."""
        raise NotImplementedError


@primitive
class AxisIndex(Collective):
    """This rank's position in its group."""

    def infer(self, *operands: ArrayType) -> ArrayType:
        return INDEX_SCALAR

    def on_rows(self, *rows: Value) -> tuple[Value, bool]:
        return build.iota((self.count,), 0), True


@primitive
class AllReduce(Collective):
    combine: str

    def on_rows(self, *rows: Value) -> tuple[Value, bool]:
        return build.reduce(self.combine, rows[0], [0]), False


@primitive
class AllGather(Collective):
    """The group's operands, stacked."""

    def infer(self, *operands: ArrayType) -> ArrayType:
        return operands[0].with_shape((self.count, *operands[0].shape))

    def on_rows(self, *rows: Value) -> tuple[Value, bool]:
        return rows[0], False


@primitive
class ReduceScatter(Collective):
    """Rank `k` gets the sum of each rank's row `k`."""

    def infer(self, *operands: ArrayType) -> ArrayType:
        require(operands[0].shape[:1] == (self.count,), "a row for each rank")
        return operands[0].with_shape(operands[0].shape[1:])

    def on_rows(self, *rows: Value) -> tuple[Value, bool]:
        return build.reduce("add", rows[0], [0]), True


@primitive
class AllToAll(Collective):
    """Row `j` on rank `k` is row `k` of rank `j`."""

    def on_rows(self, *rows: Value) -> tuple[Value, bool]:
        return build.move_axis(rows[0], 0, 1), True


@primitive
class Permute(Collective):
    """Each `(source, target)` sends the operand. A rank that is no target gets zeros."""

    pairs: tuple[tuple[int, int], ...]

    def on_rows(self, *rows: Value) -> tuple[Value, bool]:
        parts = [build.zeros(build.slice_axis(rows[0], 0, 0, 1).type)] * self.count
        for source, target in sorted(self.pairs, key=lambda pair: pair[1]):
            parts[target] = build.slice_axis(rows[0], 0, source, 1)
        return build.concatenate(parts, 0), True


@primitive
class Share(OnMesh):
    """Its first operand, divided among the ranks on which the second is the same."""


@primitive
class Collect(OnMesh):
    """Its first operand, summed over the ranks on which the second is the same."""


@primitive
class Exchange(HostCall):
    """Sends parts of an array to the other ranks, and joins what they send, in rank order.

    The operands are the address of this rank's context (see `backends/mesh/communicator.py`), the
    exchange's number, the array, and a row for each rank: the start and length of its part, and the
    length that it sends here, in bytes. Every rank makes the same exchanges in the same order.
    """

    is_collective: ClassVar[bool] = True

    sent: Dim = field(repr=False)  # The most bytes that one rank sends, in the whole collective.
    continues: bool = field(repr=False)  # Whether it is a collective's second exchange.

    def bytes_sent(self, *operands: ArrayType) -> Dim:
        return self.sent


class Mapping(NamedTuple):
    """The `shard_map` or `pmap` whose function is being captured."""

    mesh: Grid
    # Whether a value that is the same on several ranks counts as one value in derivatives.
    tracks_variation: bool


mapping: ContextVar[Mapping | None] = ContextVar("mapping", default=None)
# The names that collectives can use, the innermost last, each with its mesh and that mesh's axis.
# A `vmap` has a mesh of its own, or none if its size is not static.
named_axes: ContextVar[tuple[tuple[Hashable, Grid | None, str], ...]] = ContextVar(
    "named_axes", default=()
)


@contextlib.contextmanager
def naming(mesh: Grid | None, names: Sequence[Hashable]) -> Iterator[None]:
    """Let collectives call the mesh's axes by these names."""
    axes = mesh.axis_names if mesh else ("",)
    added = ((name, mesh, axis) for name, axis in zip(names, axes, strict=False))
    token = named_axes.set((*named_axes.get(), *added))
    try:
        yield
    finally:
        named_axes.reset(token)


def across_ranks(
    kind: type[Share | Collect], cotangents: Sequence[Value | None], primals: Sequence[Value]
) -> list[Value | None]:
    """Cotangents on their way into (`Share`) or out of (`Collect`) a backward pass."""
    inside = mapping.get()
    if not inside or not inside.tracks_variation:
        return list(cotangents)
    pairs = zip(cotangents, primals, strict=False)
    return [cotangent and kind(inside.mesh)(cotangent, primal) for cotangent, primal in pairs]
