"""The description of one product, and its form in memory.

struct matrix { T *data; int64 row_stride, column_stride, batch_strides[3]; };
struct descriptor {
    struct matrix a, b, c;
    int64 rows, columns, depth, batch[3];
    void *scratch, *epilogue, *context;
    int64 transposed;  // The epilogue's rows are this product's columns.
    int64 alone;  // The calling thread does it all, with one thread's scratch.
    int64 triangle;  // What lies above C's diagonal need not be computed.
};
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from numfuse.backends.codegen.llvm.builder import I64, NULL, POINTER, Builder, Value

BATCH_AXES = 3


@dataclass(frozen=True)
class Matrix:
    """Where a matrix's elements are. Strides count elements."""

    data: Value
    row_stride: Value | int
    column_stride: Value | int
    batch_strides: Sequence[Value | int] = ()

    def transpose(self) -> Matrix:
        return replace(self, row_stride=self.column_stride, column_stride=self.row_stride)


@dataclass(frozen=True)
class Gemm:
    """`c = a @ b`, where `a` is `rows` by `depth` and `b` is `depth` by `columns`."""

    dtype: np.dtype[Any]
    rows: Value | int
    columns: Value | int
    depth: Value | int
    a: Matrix
    b: Matrix
    c: Matrix
    scratch: Value
    batch: Sequence[Value | int] = ()
    epilogue: Value = NULL
    context: Value = NULL
    transposed: Value | int = 0  # Set by `transpose` alone.
    alone: Value | int = 0
    triangle: Value | int = 0

    def transpose(self) -> Gemm:
        """The same computation, as `c.T = b.T @ a.T`."""
        a, b, c = self.b.transpose(), self.a.transpose(), self.c.transpose()
        return replace(self, rows=self.columns, columns=self.rows, a=a, b=b, c=c, transposed=1)


def write_descriptor(builder: Builder, product: Gemm) -> Value:
    """Put the product on the stack, and return its address."""
    missing = BATCH_AXES - len(product.batch)
    words = []
    for matrix in (product.a, product.b, product.c):
        if missing < 0 or len(matrix.batch_strides) != len(product.batch):
            raise ValueError(f"a product has up to {BATCH_AXES} batch axes, each with a stride")
        words += [matrix.data, matrix.row_stride, matrix.column_stride]
        words += [*matrix.batch_strides, *[0] * missing]
    words += [product.rows, product.columns, product.depth, *product.batch, *[1] * missing]
    words += [product.scratch, product.epilogue, product.context, product.transposed]
    words += [product.alone, product.triangle]
    return builder.words(words)


def read_descriptor(builder: Builder, descriptor: Value, dtype: np.dtype[Any]) -> Gemm:
    position = 0

    def take(*types: Any) -> list[Value]:
        nonlocal position
        start, position = position, position + len(types)
        return [builder.read(type, descriptor, at) for at, type in enumerate(types, start)]

    def matrix() -> Matrix:
        data, row_stride, column_stride = take(POINTER, I64, I64)
        return Matrix(data, row_stride, column_stride, take(*[I64] * BATCH_AXES))

    a, b, c = matrix(), matrix(), matrix()
    rows, columns, depth, *batch = take(*[I64] * (3 + BATCH_AXES))
    scratch, *rest = take(POINTER, POINTER, POINTER, I64, I64, I64)
    return Gemm(dtype, rows, columns, depth, a, b, c, scratch, batch, *rest)
