"""The model of the `np.matrix` that a sum over a sparse matrix gives, or its `todense`.

It covers the way from there to an array, as in `np.asarray(1 / a.sum(axis=1)).ravel()`.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from numfuse.frontend.python.models import Model
from numfuse.frontend.trace import current
from numfuse.frontend.values.convert import is_number
from numfuse.frontend.values.lowerings import Unlowered
from numfuse.frontend.values.reconstruction import Applied
from numfuse.libraries.numpy.operands import example

_WITH_NUMBERS = "add sub truediv neg abs eq ne lt le gt ge"  # Its `*` is `np.dot`, which promotes.


def _rebuilt(array: Any) -> Any:
    return array.view(np.matrix)


class Dense(Model):
    python_type = np.matrix
    attributes = ("A", "A1", "T", "shape", "ndim", "size", "dtype")
    methods = ("flatten", "ravel", "sum", "max", "min")

    def __init__(self, array: Any) -> None:
        self.array = array

    def deconstruct(self, deconstructor: Any) -> Any:
        return Applied(_rebuilt, [deconstructor.of(self.array)])

    def read(self, name: str) -> Any:
        if name in ("A", "A1"):
            return self.array.view() if name == "A" else self.array.ravel()
        found = current().call(getattr, self.array, name)
        return Dense(found) if name == "T" else found

    def call(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if args or kwargs:
            raise Unlowered
        found = getattr(self.array, name)()
        return Dense(found[None]) if found.ndim else found

    def operate(self, function: Any, operands: Sequence[Any]) -> Any:
        key = operands[-1]
        if function is operator.getitem and type(key) is tuple and len(key) == 2:
            if all(is_number(one) and np.result_type(example(one)).kind in "iu" for one in key):
                return self.array[key]
        is_scalar = all(one is self or is_number(one) for one in operands)
        if function.__name__ not in _WITH_NUMBERS.split() or not is_scalar:
            raise Unlowered
        return Dense(
            current().call(function, *(self.array if one is self else one for one in operands))
        )
