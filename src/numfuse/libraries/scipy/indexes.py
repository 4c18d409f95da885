"""Indexes that cost little to check."""

from __future__ import annotations

from typing import Any

from numfuse.frontend.values.convert import require
from numfuse.frontend.values.tracers import TracedScalar
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Value
from numfuse.ir.types import INDEX
from numfuse.ops import build

_LARGEST = 2**48 - 1


def natural(index: Any) -> Any:
    """An index that is known not to be negative, nor to overflow. One that is becomes too large."""
    if not isinstance(index, TracedScalar):
        return int(index)
    value = build.apply("bitwise_and", build.cast(index.value, INDEX), _LARGEST)
    value.low, value.high = 0, _LARGEST
    return TracedScalar(value, is_python=True)


def clamped(indexes: Value, size: Dim) -> Value:
    """Indexes that are known to be below `size`. One that is not touches no other memory."""
    has_room = build.any_of(build.at_most(1, size), build.at_most(indexes.shape[0], 0))
    require(has_room, IndexError, "an index is out of bounds for an axis of size 0")
    masked = build.apply("bitwise_and", build.cast(indexes, INDEX), _LARGEST)
    return build.apply("minimum", masked, build.broadcast(build.dim_value(size - 1), masked.shape))
