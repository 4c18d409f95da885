"""Rules for sparse products."""

from __future__ import annotations

from collections.abc import Sequence

from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Node, Value
from numfuse.ir.types import INDEX
from numfuse.ops import build
from numfuse.ops.cotangents import Cotangent
from numfuse.ops.indexing import Gather, Scatter
from numfuse.ops.reductions import Accumulate
from numfuse.ops.sparse import SparseProduct
from numfuse.ops.tables import BATCH, JVP, TRANSPOSE, NotLinearError, Tangents
from numfuse.ops.tools import counted_loop, drop_axes, repeats, row, row_window, total


def _clamped(indexes: Value, size: Dim) -> Value:
    """Indexes that are in range, even those of a malformed matrix."""
    return build.apply("maximum", build.apply("minimum", build.cast(indexes, INDEX), size - 1), 0)


def _rows_of(indptr: Value, count: Dim) -> Value:
    """The row of each of `count` entries: how many rows end before it."""
    ends = _clamped(build.slice_axis(indptr, 0, 1, indptr.shape[0] - 1), count + 1)
    ones = build.full(ends.shape, 1, INDEX)
    ended = Scatter("add")(build.full((count + 1,), 0, INDEX), ones, ends)
    return Accumulate("add", 0)(build.slice_axis(ended, 0, 0, count))


def _places(op: SparseProduct, indptr: Value, indices: Value) -> tuple[Value, Value]:
    """For each entry, the row of the result that it adds to, and the row of `x` that it reads."""
    rows = _rows_of(indptr, indices.shape[0])
    return (indices, rows) if op.transposed else (rows, indices)


def as_scatter(node: Node) -> Value | None:
    """A rewrite rule, for a back end that has no routine."""
    if not isinstance(op := node.op, SparseProduct):
        return None
    indptr, indices, data, x = node.operands
    written, read = _places(op, indptr, indices)
    picked = Gather()(x, _clamped(read, x.shape[0]))
    terms = build.multiply(build.broadcast(data, picked.shape, [0]), picked)
    return Scatter("add")(build.zeros(node.result.type), terms, _clamped(written, op.size))


@JVP.register(SparseProduct)
def _jvp(
    op: SparseProduct, operands: Sequence[Value], tangents: Tangents, _: Value
) -> Value | None:
    (*structure, data, x), (of_data, of_x) = operands, tangents[2:]
    return total(of_data and op(*structure, of_data, x), of_x and op(*structure, data, of_x))


@TRANSPOSE.register(SparseProduct)
def _transpose(op: SparseProduct, operands: Sequence[Value | Cotangent], cotangent: Value) -> None:
    match operands:
        case (Value() as indptr, Value() as indices, Value() as data, Cotangent() as x):
            back = SparseProduct(x.type.shape[0], not op.transposed)
            x.add(back(indptr, indices, data, cotangent))
        case (Value() as indptr, Value() as indices, Cotangent() as data, Value() as x):
            pairs = zip((cotangent, x), _places(op, indptr, indices), strict=True)
            factors = [Gather()(rows, _clamped(at, rows.shape[0])) for rows, at in pairs]
            data.add(build.reduce("add", build.multiply(*factors), [1]))
        case _:
            raise NotLinearError


@BATCH.register(SparseProduct)
def _batch(op: SparseProduct, *operands: Value) -> Value:
    *matrix, x = operands
    count, length, columns = x.shape
    if all(0 in repeats(part) for part in matrix):  # The batch is more columns.
        wide = build.reshape(build.move_axis(x, 0, 1), (length, count * columns))
        result = op(*(drop_axes(part, [0]) for part in matrix), wide)
        return build.move_axis(build.reshape(result, (op.size, count, columns)), 1, 0)

    def step(at: dims.Dim, results: Value) -> list[Value]:
        one = op(*(row(part, at) for part in operands))
        return [build.update(results, row_window(results.shape, [at]), one)]

    return counted_loop(count, [build.full((count, op.size, columns), 0, x.dtype)], step)[0]
