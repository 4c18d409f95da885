"""Indexes that cost little to check."""

from __future__ import annotations

from typing import Any

from numfuse.frontend.values.tracers import TracedScalar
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
