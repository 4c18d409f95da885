"""Writes a copy of an array back to it, without touching the elements that did not change."""

from __future__ import annotations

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
