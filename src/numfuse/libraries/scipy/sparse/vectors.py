"""The model of one row or column of a sparse array, which has one axis."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from numfuse.frontend.python.models import Model
from numfuse.frontend.values.lowerings import Unlowered
from numfuse.frontend.values.tracers import TracedArray


class Vector(Model):
    """It holds its entries as a matrix of one row. Its fields are not covered."""

    attributes, methods = ("shape", "ndim"), ("dot", "toarray")
    ndim = 1

    def __init__(self, row: Any, python_type: type) -> None:
        self.row, self.shape, self.python_type = row, row.shape[1:], python_type

    def deconstruct(self, deconstructor: Any) -> Any:
        raise self.refusal("the layout")

    def toarray(self) -> Any:
        return self.row.toarray()[0]

    def dot(self, other: Any) -> Any:
        if not isinstance(other, TracedArray) or other.ndim not in (1, 2):
            raise Unlowered
        return self.row.entries.times(other)[0]

    def operate(self, function: Any, operands: Sequence[Any]) -> Any:
        if function is not operator.matmul or operands[0] is not self:
            raise Unlowered
        return self.dot(operands[1])
