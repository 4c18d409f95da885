"""Rules for `Correlate`, which is linear in the signal and in the weights."""

from __future__ import annotations

from collections.abc import Sequence

from numfuse.ir import dims
from numfuse.ir.graph import Value
from numfuse.ir.types import replaced
from numfuse.ops import build
from numfuse.ops.cotangents import Cotangent
from numfuse.ops.factors import FACTORS, stacked
from numfuse.ops.stencils import Correlate
from numfuse.ops.tables import BATCH, JVP, TRANSPOSE, NotLinearError, Tangents
from numfuse.ops.tools import total
from numfuse.ops.views import Window

BATCH.register(Correlate)(lambda op, *operands: Correlate(op.axis + 1, op.taps)(*operands))
FACTORS.register(Correlate)(lambda op, node: stacked(node, node.result.ndim, whole=[op.axis]))


def _to_signal(op: Correlate, cotangent: Value, weights: Value) -> Value:
    """Sample `i` went into results `i - k`. Those beyond either end count as zeros."""
    margin = build.full(replaced(cotangent.shape, op.axis, op.taps - 1), 0, cotangent.dtype)
    padded = build.concatenate([margin, cotangent, margin], op.axis)
    return op(padded, build.flip(weights, op.axis))


def _to_weights(op: Correlate, cotangent: Value, signal: Value) -> Value:
    """Weight `k` met sample `i + k` in each result `i`. The new last axis counts `k`."""
    shape, last = (*cotangent.shape, op.taps), cotangent.ndim
    index = [dims.axis(at) + (dims.axis(last) if at == op.axis else 0) for at in range(last)]
    samples = build.view(signal, Window.of(shape, index))
    terms = build.multiply(samples, build.broadcast(cotangent, shape, range(last)))
    return build.move_axis(build.reduce("add", terms, [op.axis]), last - 1, op.axis)


@JVP.register(Correlate)
def _jvp(op: Correlate, operands: Sequence[Value], tangents: Tangents, _: Value) -> Value | None:
    (signal, weights), (first, second) = operands, tangents
    return total(first and op(first, weights), second and op(signal, second))


@TRANSPOSE.register(Correlate)
def _transpose(op: Correlate, operands: Sequence[Value | Cotangent], cotangent: Value) -> None:
    match operands:
        case (Cotangent() as signal, Value() as weights):
            signal.add(_to_signal(op, cotangent, weights))
        case (Value() as signal, Cotangent() as weights):
            weights.add(_to_weights(op, cotangent, signal))
        case _:
            raise NotLinearError
