"""The operations of linear regions, which exist only from partial evaluation to transposition.

A linear region maps tangents to tangents. Its other nodes compute, from the residuals, the factors
and sizes that it needs. Sizes are such residuals, so nothing here carries or returns one.
"""

from __future__ import annotations

from collections.abc import Sequence

from numfuse.errors import CaptureError
from numfuse.ir.graph import Node, Primitive, Region, Value, primitive
from numfuse.ir.types import ArrayType


@primitive
class LinearOperation(Primitive):
    types: tuple[ArrayType, ...]

    def result_types(self, operands: Sequence[Value], regions: Sequence[Region]) -> list[ArrayType]:
        return list(self.types)


@primitive
class Inputs(LinearOperation):
    """The tangents that a region takes. Unlike parameters', their sizes can be computed first."""


@primitive
class LinearIf(LinearOperation):
    """Takes the condition, and has two regions."""


@primitive
class LinearLoop(LinearOperation):
    """Takes `(trips, *initial)`. The body has the index as a parameter, and carries its inputs."""


@primitive
class CustomTranspose(LinearOperation):
    """The linear map whose transpose is its region."""


def input_node(region: Region) -> Node | None:
    return next((node for node in region.nodes if isinstance(node.op, Inputs)), None)


def not_linear(node: Node) -> CaptureError:
    return CaptureError(
        "a custom derivative is not linear here, so it serves only the mode it was written for",
        node.location,
        hint="use `custom_vjp` for reverse mode and `custom_jvp` for forward mode",
    )
