"""Chooses the routine for a product: at compile time if it can, and otherwise at run time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from numfuse.backends.codegen.llvm.builder import VOID, Builder, Value
from numfuse.backends.codegen.matmul.descriptor import Gemm, Matrix, write_descriptor

_SKINNY_ROWS = 4
_SHORTEST_DOT = 32  # Below this, adding up the lanes of several rows costs more than packing.


@dataclass(frozen=True)
class Variant:
    """One separately compiled way to multiply.

    "blocked" takes any product. The others stream B once, past at most `rows` rows of A: "rows"
    needs B's rows to be contiguous, and "dots" its columns.
    """

    dtype: np.dtype[Any]
    method: Literal["blocked", "rows", "dots"]
    rows: int = 0

    @property
    def symbol(self) -> str:
        return f"numfuse_matmul_{self.dtype.name}_{self.method}{self.rows or ''}"


def call_matmul(builder: Builder, product: Gemm) -> list[Variant]:
    """Emit the product, and return the routines that the module now needs."""
    if product.dtype not in (np.float32, np.float64):
        raise ValueError(f"the matrix product takes float32 or float64, not {product.dtype}")
    done = builder.append_basic_block("multiplied")
    routines = []

    def call(routine: Variant, form: Gemm) -> None:
        routines.append(routine)
        builder.call_named(routine.symbol, VOID, write_descriptor(builder, form))
        builder.branch(done)

    for routine, form, conditions in _candidates(builder, product):
        if not conditions:
            call(routine, form)
            break
        with builder.if_then(builder.and_(conditions[0], conditions[-1])):
            call(routine, form)
    builder.position_at_end(done)
    return list(dict.fromkeys(routines))


def _candidates(builder: Builder, product: Gemm) -> Iterator[tuple[Variant, Gemm, list[Value]]]:
    """The routines that may apply, best first, each with up to two run-time conditions."""
    dtype = np.dtype(product.dtype)
    forms = [product, product.transpose()]
    is_shallow = isinstance(product.depth, int) and product.depth < _SHORTEST_DOT
    for rows in range(1, _SKINNY_ROWS + 1):
        for form in forms:
            if isinstance(form.rows, int):
                if form.rows != rows:
                    continue
                fits = []
            elif rows == 1 or (rows == _SKINNY_ROWS and form is product):
                # Sizes known only at run time share routines, to save compile time.
                fits = [builder.index(form.rows) <= rows]
            else:
                continue
            for method, contiguous in _layouts(builder, form.b):
                if not (method == "dots" and rows > 1 and is_shallow):
                    yield Variant(dtype, method, rows), form, fits + contiguous
    yield Variant(dtype, "blocked"), product, []


def _layouts(builder: Builder, b: Matrix) -> list[tuple[Literal["rows", "dots"], list[Value]]]:
    strides: dict[Literal["rows", "dots"], Value] = {"dots": b.row_stride, "rows": b.column_stride}
    for method, stride in strides.items():
        if isinstance(stride, int) and stride == 1:
            return [(method, [])]
    return [
        (method, [builder.index(stride).equals(1)])
        for method, stride in strides.items()
        if not isinstance(stride, int)
    ]
