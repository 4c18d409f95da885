"""The rules for a module that XLA partitions over a mesh, in the terms of its dialect, Shardy."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numfuse.ir import dims
from numfuse.ir.graph import Node
from numfuse.ir.meshes import Axes, Grid
from numfuse.ir.types import BOOL
from numfuse.ops.collectives import Constrain
from numfuse.ops.views import Update, boxes
from numfuse.stablehlo.exporting import lowering as table
from numfuse.stablehlo.exporting.arrays import reshape
from numfuse.stablehlo.exporting.builder import Tensor, broadcast, clip, constant, operation, where
from numfuse.stablehlo.exporting.elementwise import function
from numfuse.stablehlo.exporting.lowering import Consumer, Exporter
from numfuse.stablehlo.exporting.syntax import quoted


def attribute(mesh: Grid, spec: Sequence[Axes | None]) -> str:
    sizes = ", ".join(f"{quoted(name)}={size}" for name, size in mesh.shape.items())
    entries = ("{?}" if axes is None else f"{{{', '.join(map(quoted, axes))}}}" for axes in spec)
    return f"#sdy.sharding<mesh<[{sizes}]>, [{', '.join(entries)}]>"


def _constrained(x: Tensor, mesh: Grid, spec: Sequence[Axes | None]) -> Tensor:
    text = f"sharding = {attribute(mesh, spec)}"
    return operation("sdy.sharding_constraint", [x], [x.type], text)[0]


def _constrain(lowering: Exporter, op: Constrain, node: Node) -> Tensor:
    return _constrained(lowering.operands()[0], op.mesh, op.spec)


def _scatter(
    mesh: Grid, plain: Callable[..., Tensor], x: Tensor, indexes: Sequence[Tensor], *rest: Any
) -> Tensor:
    """XLA pads indexes that are split unevenly with an int32, and aborts if they are wider."""
    narrow = np.iinfo(np.int32)
    if all(dims.nonnegative(narrow.max - size) for size in x.shape):
        indexes = [clip(index, -1, narrow.max).convert(narrow.dtype) for index in indexes]
    else:
        indexes = [_constrained(index, mesh, [()] * index.ndim) for index in indexes]
    return plain(x, indexes, *rest)


def _update(lowering: Exporter, op: Update, node: Node) -> Tensor | Sequence[Tensor]:
    """XLA gathers an array to update a slice that spans devices, but pads one with halos."""
    whole, part = node.operands
    box: Any = boxes.box_of(op.window) or ()
    numbers = [*whole.shape, *op.shape, *(span.start for span in box)]
    axes = [axis for span in box for axis in span.axes]
    if (
        not (box and all(isinstance(number, int) for number in numbers))
        or any(span.step != 1 or span.backwards for span in box)
        or axes != [axis for axis, size in enumerate(op.shape) if size != 1]
        or 4 * part.type.size < whole.type.size  # type: ignore[operator]
    ):
        return table.RULES[Update](lowering, op, node)
    (base, new), sizes = lowering.operands(), [span.size for span in box]
    edges = {
        "edge_padding_low": [span.start for span in box],
        "edge_padding_high": [
            n - span.start - span.size for n, span in zip(base.shape, box, strict=True)
        ],
        "interior_padding": [0] * base.ndim,
    }
    text = ", ".join(f"{name} = array<i64: {str(each)[1:-1]}>" for name, each in edges.items())

    def padded(x: Tensor) -> Tensor:
        return operation("pad", [x, constant(0, x.dtype)], [base.type.with_dtype(x.dtype)], text)[0]

    new = padded(reshape(new, sizes))
    new = new if op.combine == "set" else function(lowering.target, op.combine, base, new)
    return where(padded(broadcast(constant(True, BOOL), sizes)), new, base)


def partitioned(target: Consumer, mesh: Grid) -> Consumer:
    return dataclasses.replace(
        target,
        name=f"{target.name} on a mesh",
        rules={**target.rules, Constrain: _constrain, Update: _update},
        overrides={**target.overrides, "scatter": functools.partial(_scatter, mesh)},
        call_host=None,
    )
