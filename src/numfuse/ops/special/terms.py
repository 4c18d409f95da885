"""Graph values with Python's operators, so that a formula reads as it does in a handbook.

With `v` and `x` terms of one shape, `(F.jv(v - 1, x) - F.jv(v + 1, x)) / 2` emits two special
functions and their arithmetic. A term is an int64, a float64 or a complex128, or else a condition.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from numfuse.ir.graph import Value
from numfuse.ir.types import DType
from numfuse.ops import build
from numfuse.ops.elementwise import FUNCTIONS
from numfuse.ops.special import SpecialFunction, ufunc_named

Operand: TypeAlias = "Term | complex"


class NoLoop(Exception):
    """SciPy has no such function, or none for these dtypes."""


def _binary(name: str, is_reflected: bool = False) -> Callable[[Term, Operand], Term]:
    return lambda own, other: _apply(name, *((other, own) if is_reflected else (own, other)))


class Term:
    def __init__(self, value: Value) -> None:
        wide = {"f": np.float64, "c": np.complex128}.get(value.dtype.kind)
        self.value = build.cast(value, np.dtype(wide)) if wide else value

    __add__ = __radd__ = _binary("add")
    __mul__ = __rmul__ = _binary("multiply")
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", True)
    __lt__, __gt__ = _binary("less"), _binary("greater")
    __and__, __pow__ = _binary("bitwise_and"), _binary("power")

    def __neg__(self) -> Term:
        return _apply("negative", self)

    def __abs__(self) -> Term:
        return _apply("absolute", self)


def _dtype(operand: Operand) -> DType:
    return operand.value.dtype if isinstance(operand, Term) else np.dtype(type(operand))


def _values(operands: Sequence[Operand], dtypes: Sequence[DType]) -> list[Value]:
    shape = next(item.value.shape for item in operands if isinstance(item, Term))
    return [
        build.cast(item.value, dtype) if isinstance(item, Term) else build.full(shape, item, dtype)
        for item, dtype in zip(operands, dtypes, strict=True)
    ]


def _apply(name: str, *operands: Operand) -> Term:
    dtype = np.result_type(*map(_dtype, operands))
    if not any(dtype.kind in kinds for kinds in FUNCTIONS[name].formulas):
        dtype = np.result_type(dtype, np.float64)
    return Term(build.apply(name, *_values(operands, [dtype] * len(operands))))


def where(condition: Term, if_true: Operand, if_false: Operand) -> Term:
    dtypes = [condition.value.dtype, *[np.result_type(_dtype(if_true), _dtype(if_false))] * 2]
    return Term(build.select(*_values([condition, if_true, if_false], dtypes)))


def _call(name: str, *operands: Operand) -> Any:
    """An elementwise function of the compiler's own if there is one, else SciPy's widest loop."""
    dtypes = list(map(_dtype, operands))
    if name in FUNCTIONS and ("c" in FUNCTIONS[name].formulas or np.complex128 not in dtypes):
        return _apply(name, *operands)
    for loop in getattr(ufunc_named(name), "types", ()):
        wanted, outputs = SpecialFunction(name, loop).dtypes
        if set(loop) <= set("ldD->") and all(map(np.can_cast, dtypes, wanted)):
            values = _values(operands, wanted)
            found = [Term(SpecialFunction(name, loop, at)(*values)) for at in range(len(outputs))]
            return found if found[1:] else found[0]
    raise NoLoop(name)


class _Functions:
    def __getattr__(self, name: str) -> Any:
        return functools.partial(_call, name)


F = _Functions()
