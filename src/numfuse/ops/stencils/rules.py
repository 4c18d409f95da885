"""Rules for `Correlate`, which is linear in the signal and in the weights."""

from __future__ import annotations

from numfuse.ir import dims
from numfuse.ir.graph import Value
from numfuse.ir.types import replaced
from numfuse.ops import build
from numfuse.ops.factors import FACTORS, stacked
from numfuse.ops.stencils import Correlate
from numfuse.ops.tables import BATCH, bilinear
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


bilinear(Correlate, Correlate.__call__, _to_signal, _to_weights)
