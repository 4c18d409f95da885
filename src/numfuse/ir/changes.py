"""Writes a copy of an array back to it, without touching the elements that did not change."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from numfuse.ir.types import Array


def store_changes(target: Array, before: Array, after: Array) -> None:
    """Store to `target` the elements of `after` whose bits are not those of `before`.

    `before` is a copy of `target` from when the work began. Comparing with `target` itself would
    undo what another thread has stored since. The parts of a complex number count separately.
    """
    if after.dtype.kind == "c":
        store_changes(target.real, before.real, after.real)
        store_changes(target.imag, before.imag, after.imag)
        return
    bits = np.dtype(f"u{after.itemsize}")
    changed = before.view(bits) != after.view(bits)
    np.copyto(target, after, where=bool(changed.all()) or changed)


def with_snapshots(arguments: Sequence[Any], positions: Collection[int]) -> list[Any]:
    """The arguments, with a copy for each NumPy array at these positions."""
    return [
        item.copy() if at in positions and isinstance(item, np.ndarray) else item
        for at, item in enumerate(arguments)
    ]


def write_back(target: Array, given: Array, result: Array) -> None:
    """Store a result that was computed from `given`, which is `target` or else its snapshot."""
    if given is target:
        target[...] = result
    else:
        store_changes(target, given, np.asarray(result))
