"""Operations on each element alone. Operands have equal shapes: broadcasts are explicit.

`functions` has a record for each function. `maths` has the formulas by which back ends compute
them, `derivatives` their longer derivatives, and `spans` what they do to ranges of integers.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Node, Value, primitive
from numfuse.ir.types import (
    BOOL,
    INDEX,
    INDEX_SCALAR,
    Array,
    ArrayType,
    DType,
    arithmetic_dtype,
    kind_of,
    require,
)
from numfuse.ops.elementwise.maths.number import Complex, Formula, Number
from numfuse.ops.elementwise.spans import Span
from numfuse.ops.fusible import Pointwise


@dataclass(frozen=True)
class Ufunc:
    """All that the compiler knows of one elementwise function. `functions` has the records."""

    name: str
    reference: Callable[..., Any]  # On NumPy's arrays. It also decides the result's dtype.
    # Its decomposition for each kind of dtype that it takes, keyed by strings of NumPy's codes for
    # kinds, such as "iu". See `maths`.
    formulas: Mapping[str, Formula]
    # The result's tangent, from `(*operands, result, *tangents)`. See `derivatives`.
    derivative: Callable[..., Value | None] | None = None
    cost: int = 20  # Roughly how many additions it is worth.
    ulps: float = 4  # Its largest error for real floats: 0 if exact, 0.5 if correctly rounded.
    span: Callable[[Span, Span], Span | None] | None = None  # See `spans`.
    on_dims: Callable[..., Dim | None] | None = None  # The same function of symbolic sizes.
    is_in_scipy: bool = False  # Whether calls of `scipy.special`'s namesake compile to it.

    def decompose(self, dtype: DType, operands: Sequence[Any]) -> Number | Complex:
        """Emit it for a back end's numbers. As in NumPy, 16-bit floats are computed in float32."""
        kind, wide = kind_of(dtype), arithmetic_dtype(dtype)
        formula = next((found for kinds, found in self.formulas.items() if kind in kinds), None)
        if formula is None:
            raise NotImplementedError(f"{self.name} is not defined for {dtype}")
        if wide == dtype or self.name == "nextafter":
            return cast(Number | Complex, formula(*operands))
        if self.name in ("maximum", "minimum") and dtype == np.float16:
            operands = operands[::-1]  # Only for float16 does NumPy break a tie towards the first.
        result: Number | Complex = formula(*(x.astype(arithmetic_dtype(x.dtype)) for x in operands))
        return result.astype(dtype) if isinstance(result, Number) and result.is_float else result


FUNCTIONS: dict[str, Ufunc] = {}


def stepwise(*_: Value | None) -> None:
    """The derivative of a function that is constant between its jumps."""


@functools.cache
def _result_dtype(name: str, dtypes: tuple[DType, ...]) -> DType:
    ones = [np.ones(1, dtype) for dtype in dtypes]
    with np.errstate(all="ignore"):
        return np.asarray(FUNCTIONS[name].reference(*ones)).dtype


def _is_modest(dim: Dim) -> bool:
    """Whether this looks like index arithmetic. Hashes wrap around, and must stay opaque."""
    terms = dims.terms(dim)
    small = all(len(monomial) <= 3 and abs(factor) < 2**24 for monomial, factor in terms)
    return small and len(terms) <= 8 and sum(1 for _ in dims.symbols(dim)) <= 16


@primitive
class Elementwise(Pointwise):
    """The function of this name in FUNCTIONS, on operands of one dtype.

    Only `ldexp` mixes dtypes: its exponent is int64. The `_overflows` functions take int64.
    """

    name: str

    @property
    def cost(self) -> int:
        return FUNCTIONS[self.name].cost

    def infer(self, *operands: ArrayType) -> ArrayType:
        first = operands[0]
        others = first.with_dtype(INDEX) if self.name == "ldexp" else first
        if any(operand != others for operand in operands[1:]):
            require(False, f"{self.name} of {operands}")
        return first.with_dtype(_result_dtype(self.name, tuple(item.dtype for item in operands)))

    def reference(self, *operands: Array) -> Any:
        return FUNCTIONS[self.name].reference(*operands)

    def as_dim(self, *operands: Value) -> Dim | None:
        rule = FUNCTIONS[self.name].on_dims
        if rule is None or operands[0].type != INDEX_SCALAR:
            return None
        dim = rule(*(operand.dim for operand in operands))
        return dim if dim is not None and _is_modest(dim) else None

    @property
    def is_cheap(self) -> bool:
        return self.cost <= 1 or self.name.endswith("_overflows")

    @property
    def is_locally_constant(self) -> bool:
        return FUNCTIONS[self.name].derivative is stepwise


@primitive
class Select(Pointwise):
    title = "where"

    def infer(self, condition: ArrayType, if_true: ArrayType, if_false: ArrayType) -> ArrayType:
        fits = if_true == if_false and condition == if_true.with_dtype(BOOL)
        require(fits, "select needs a bool condition and equal types")
        return if_true

    def reference(self, *operands: Array) -> Any:
        return np.where(*operands)

    def choices(self, node: Node) -> Sequence[Value]:
        return node.operands[1:]


@primitive
class Cast(Pointwise):
    """As `ndarray.astype`."""

    title = "astype"
    copies_operand = True

    dtype: DType

    def infer(self, operand: ArrayType) -> ArrayType:
        return operand.with_dtype(self.dtype)

    def reference(self, operand: Array) -> Array:
        if operand.dtype.kind == "c" and self.dtype.kind not in "cb":
            operand = operand.real
        return operand.astype(self.dtype)


@primitive
class Bitcast(Pointwise):
    """The same bits, read as another integer or real dtype of the same size."""

    is_locally_constant = True

    dtype: DType

    def infer(self, operand: ArrayType) -> ArrayType:
        require(operand.dtype.itemsize == self.dtype.itemsize, "bitcast changes the item size")
        return operand.with_dtype(self.dtype)

    def reference(self, operand: Array) -> Array:
        return operand.view(self.dtype)
