"""The ufuncs of `scipy.special`, computed by SciPy's own inner loops.

`special.jv(v, x)` on float64 is `SpecialFunction("jv", "dd->d")`. It fuses like any pointwise
operation: a kernel hands the loop one vector of elements at a time, on whichever thread it is.
`slopes` has the derivatives, which are written in the `terms` of these same functions.
"""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np

from numfuse.ir.graph import Node, primitive
from numfuse.ir.types import Array, ArrayType, DType, require
from numfuse.ops.fusible import Pointwise

MODULE = "scipy.special._ufuncs"


def ufunc_named(name: str) -> Any:
    """None if this release of SciPy has no such ufunc."""
    return getattr(importlib.import_module(MODULE), name, None)


@primitive
class SpecialFunction(Pointwise):
    """One output of the ufunc `name`, by the loop that is listed as `loop` in its `types`."""

    name: str
    loop: str
    output: int = 0

    @property
    def dtypes(self) -> tuple[list[DType], list[DType]]:
        """Of the loop's operands, and of all its outputs."""
        operands, outputs = (list(map(np.dtype, side)) for side in self.loop.split("->"))
        return operands, outputs

    @property
    def title(self) -> str:
        return f"scipy.special.{self.name}"

    @property
    def cost(self) -> int:
        return 100

    def infer(self, *operands: ArrayType) -> ArrayType:
        first, (dtypes, outputs) = operands[0], self.dtypes
        fits = list(operands) == list(map(first.with_dtype, dtypes))
        require(fits, f"{self.name} needs equal shapes, and the dtypes of its loop")
        return first.with_dtype(outputs[self.output])

    def reference(self, *operands: Array) -> Any:
        found = ufunc_named(self.name)(*operands, signature=self.loop)
        return found[self.output] if isinstance(found, tuple) else found

    def may_fail(self, node: Node) -> bool:
        """A loop may warn of its operands, or take a time that grows with them."""
        return True
