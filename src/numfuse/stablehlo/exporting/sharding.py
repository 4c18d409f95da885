"""The rules for a module that XLA partitions over a mesh, in the terms of its dialect, Shardy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numfuse.ir.graph import Node, Primitive
from numfuse.ir.meshes import Axes, Grid
from numfuse.ir.types import BOOL
from numfuse.ops.collectives import Constrain
from numfuse.ops.rules import boxes
from numfuse.ops.views import Update
from numfuse.stablehlo.exporting import lowering as table
from numfuse.stablehlo.exporting.arrays import reshape
from numfuse.stablehlo.exporting.builder import Tensor, broadcast, constant, operation, where
from numfuse.stablehlo.exporting.elementwise import function
from numfuse.stablehlo.exporting.lowering import Lowering, Rule
from numfuse.stablehlo.exporting.syntax import quoted


def attribute(mesh: Grid, spec: Sequence[Axes | None]) -> str:
    sizes = ", ".join(f"{quoted(name)}={size}" for name, size in mesh.shape.items())
    entries = ("{?}" if axes is None else f"{{{', '.join(map(quoted, axes))}}}" for axes in spec)
    return f"#sdy.sharding<mesh<[{sizes}]>, [{', '.join(entries)}]>"


def _constrain(lowering: Lowering, node: Node) -> list[Tensor]:
    assert isinstance(node.op, Constrain)
    operands, text = lowering.operands(), f"sharding = {attribute(node.op.mesh, node.op.spec)}"
    return operation("sdy.sharding_constraint", operands, [operands[0].type], text)


def _update(lowering: Lowering, node: Node) -> Tensor | Sequence[Tensor]:
    """XLA gathers an array to update a slice that spans devices, but pads one with halos."""
    op, (whole, part) = node.op, node.operands
    assert isinstance(op, Update)
    box: Any = boxes.box_of(op.window) or ()
    numbers = [*whole.shape, *op.shape, *(span.start for span in box)]
    axes = [axis for span in box for axis in span.axes]
    if (
        not (box and all(isinstance(number, int) for number in numbers))
        or any(span.step != 1 or span.backwards for span in box)
        or axes != [axis for axis, size in enumerate(op.shape) if size != 1]
        or 4 * part.type.size < whole.type.size  # type: ignore[operator]
    ):
        return table.RULES[Update](lowering, node)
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


RULES: dict[type[Primitive], Rule] = {Constrain: _constrain, Update: _update}
