"""Every collective as `Exchange`s and local work.

Sums are made from the ranks' terms in the order of the ranks, so all get the same bits.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from numfuse.ir import dims, meshes
from numfuse.ir.dims import Dim, Shape
from numfuse.ir.graph import Value
from numfuse.ir.meshes import Axes, Grid
from numfuse.ir.types import INDEX, Array, ArrayType, DType
from numfuse.ops import build
from numfuse.ops.collectives import (
    AllGather,
    AllReduce,
    AllToAll,
    Collective,
    Exchange,
    Permute,
    ReduceScatter,
)
from numfuse.ops.tools import row

_FEWEST_BYTES_TO_SCATTER = 1 << 15  # Below this, a second exchange costs more than it saves.


class Channel:
    """One rank's connection to the others. `function` makes an exchange from Python."""

    def __init__(
        self, mesh: Grid, rank: int, context: Value, function: Callable[..., Sequence[Array]]
    ) -> None:
        self.mesh, self.rank = mesh, rank
        self._context, self._function = context, function
        self._numbers = itertools.count(1)

    def exchange(
        self,
        kind: str,
        axes: Axes,
        outgoing: Mapping[int, Value],
        incoming: Mapping[int, Shape],
        dtype: DType,
        sent: Dim,
    ) -> dict[int, Value]:
        """What each rank sends here. `sent` counts elements, and no `kind` continues the last."""
        parts = list(dict.fromkeys(outgoing.values()))
        ends = itertools.accumulate((part.type.size for part in parts), initial=0)
        starts = dict(zip(parts, ends, strict=False))
        message = _packed([part for part in parts if 0 not in part.shape], dtype)
        lengths = [dims.product(incoming.get(rank, (0,))) for rank in range(self.mesh.size)]
        table: list[Dim] = []
        for rank, length in enumerate(lengths):
            part = outgoing.get(rank)
            table += (starts[part], part.type.size, length) if part else (0, 0, length)
        name = f"{kind} over {', '.join(map(repr, axes))}"
        types = (ArrayType((sum(lengths),), dtype),)
        op = Exchange(name, self._function, types, sent * dtype.itemsize, not kind)
        number = build.dim_value(next(self._numbers))
        received = op(self._context, number, message, _vector([n * dtype.itemsize for n in table]))
        return {
            rank: reshaped(build.slice_axis(received, 0, sum(lengths[:rank]), lengths[rank]), shape)
            for rank, shape in incoming.items()
        }

    def _among(
        self, kind: str, axes: Axes, parts: Sequence[Value], shapes: Sequence[Shape], sent: Dim
    ) -> list[Value]:
        """An exchange with each rank of this one's group, itself included."""
        group = meshes.group(self.mesh, self.rank, axes)
        outgoing, incoming = dict(zip(group, parts, strict=True)), zip(group, shapes, strict=True)
        return [*self.exchange(kind, axes, outgoing, dict(incoming), parts[0].dtype, sent).values()]

    def _swapped(self, kind: str, axes: Axes, parts: Sequence[Value]) -> list[Value]:
        shapes = [parts[0].shape] * len(parts)
        return self._among(kind, axes, parts, shapes, parts[0].type.size * (len(parts) - 1))

    def all_reduce(self, value: Value, axes: Axes, combine: str, typical: Dim) -> Value:
        """Groups may differ in the size of their arrays, but all give the same `typical` one."""
        count, size = meshes.count(self.mesh, axes), value.type.size
        if count == 1:
            return value
        is_large = (
            isinstance(typical, int) and typical * value.dtype.itemsize >= _FEWEST_BYTES_TO_SCATTER
        )
        if count == 2 or not is_large:
            return _combined(combine, self._swapped("all-reduce", axes, [value] * count))
        flat, cuts = reshaped(value, (size,)), [size * at // count for at in range(count + 1)]
        parts = [build.slice_axis(flat, 0, a, b - a) for a, b in itertools.pairwise(cuts)]
        own = parts[meshes.position(self.mesh, self.rank, axes)].shape
        sent = size + (count - 2) * parts[-1].type.size
        total = _combined(combine, self._among("all-reduce", axes, parts, [own] * count, sent))
        totals = self._among("", axes, [total] * count, [part.shape for part in parts], 0)
        return reshaped(build.concatenate(totals, 0), value.shape)

    def reduce_scatter(self, parts: Sequence[Value], axes: Axes, combine: str) -> Value:
        """Each rank of the group combines its own part of every rank's array."""
        own = parts[meshes.position(self.mesh, self.rank, axes)]
        sent = sum(part.type.size for part in parts) - own.type.size
        shapes = [own.shape] * len(parts)
        return _combined(combine, self._among("reduce-scatter", axes, parts, shapes, sent))

    def broadcast(self, value: Value | ArrayType) -> Value:
        """The first rank's value. The others may give just its type."""
        type, others = value.type if isinstance(value, Value) else value, range(1, self.mesh.size)
        exchange = functools.partial(self.exchange, "broadcast", self.mesh.axis_names)
        if self.rank:
            return exchange({}, {0: type.shape}, type.dtype, type.size * len(others))[0]
        assert isinstance(value, Value)
        exchange(dict.fromkeys(others, value), {}, type.dtype, type.size * len(others))
        return value

    def collective(self, op: Collective, operands: Sequence[Value]) -> Value:
        position = meshes.position(self.mesh, self.rank, op.axes)
        if not operands:
            return build.dim_value(position)
        (value,), axes = operands, op.axes
        match op:
            case AllReduce():
                return self.all_reduce(value, axes, op.combine, value.type.size)
            case AllGather():
                return _stacked(self._swapped("all-gather", axes, [value] * op.count))
            case ReduceScatter():
                return self.reduce_scatter([row(value, at) for at in range(op.count)], axes, "add")
            case AllToAll():
                rows = [row(value, at) for at in range(op.count)]
                return _stacked(self._swapped("all-to-all", axes, rows))
        assert isinstance(op, Permute)
        group = meshes.group(self.mesh, self.rank, axes)
        outgoing = {group[target]: value for source, target in op.pairs if source == position}
        incoming = {group[source]: value.shape for source, target in op.pairs if target == position}
        got = self.exchange("permute", axes, outgoing, incoming, value.dtype, value.type.size)
        return next(iter(got.values()), None) or build.zeros(value.type)


def reshaped(value: Value, shape: Shape) -> Value:
    return build.zeros(value.type.with_shape(shape)) if 0 in shape else build.reshape(value, shape)


def _packed(parts: Sequence[Value], dtype: DType) -> Value:
    if len(parts) == 1 and parts[0].ndim:
        return parts[0]  # It is sent from where it lies.
    flat = [build.reshape(part, (part.type.size,)) for part in parts]
    return build.concatenate(flat, 0) if flat else build.constant(np.zeros(1, dtype))


def _vector(entries: Sequence[Dim]) -> Value:
    if all(isinstance(entry, int) for entry in entries):
        return build.constant(np.array(entries, INDEX))
    return _stacked(list(map(build.dim_value, entries)))


def _stacked(rows: Sequence[Value]) -> Value:
    return build.concatenate([build.broadcast(each, (1, *each.shape)) for each in rows], 0)


def _combined(combine: str, terms: Sequence[Value]) -> Value:
    return functools.reduce(functools.partial(build.apply, combine), terms)
