"""Open addressing with linear probing, on values.

A key is a few 64-bit words. `slots` has a power of two of positions among the rows of keys, or -1
where it is empty, and is never full.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from numfuse.ir import dims
from numfuse.ir.graph import Value
from numfuse.ir.types import INDEX
from numfuse.ops import build
from numfuse.ops.control import FOREVER
from numfuse.ops.tools import row, row_window

_WORD = np.dtype(np.uint64)
_GOLDEN = 0x9E3779B97F4A7C15


def empty(count: dims.Dim) -> Value:
    return build.full((count,), -1, INDEX)


def replaced(array: Value, position: Value, element: Value) -> Value:
    return build.update(array, row_window(array.shape, [position.dim]), element)


def _hashed(words: Sequence[Value]) -> Value:
    """The shifts bring high bits down to those that choose a slot."""
    state = golden = build.constant(_GOLDEN, _WORD)
    for word in words:
        state = build.apply("bitwise_xor", state, build.cast(word, _WORD))
        for _ in range(2):
            state = build.apply("multiply", state, golden)
            state = build.apply("bitwise_xor", state, build.apply("right_shift", state, 32))
    return build.cast(state, INDEX)


def _probe(slots: Value, words: Sequence[Value], stops: Callable[[Value], Value]) -> Value:
    """The first slot for this key that is empty, or whose position `stops` the search."""
    last = build.dim_value(slots.shape[0] - 1)

    def step(index: Value, before: Value) -> list[Value]:
        slot = build.apply("bitwise_and", build.add(before, 1), last)
        held = row(slots, slot.dim)
        (goes_on,) = build.branch(
            build.at_most(0, held.dim),
            lambda: [build.apply("invert", stops(held))],
            lambda: [build.constant(False)],
        )
        return [goes_on, slot]

    return build.repeat_while(FOREVER, [_hashed(words)], step)[0]


def slot_of(slots: Value, keys: Value, words: Sequence[Value]) -> Value:
    """Where this key is, or would go."""

    def is_match(position: Value) -> Value:
        stored = (row(keys, position.dim, at) for at in range(len(words)))
        return build.all_of(*map(build.apply, ["equal"] * len(words), stored, words))

    return _probe(slots, words, is_match)


def filled(keys: Value, width: int) -> Value:
    """Slots for these different keys, at least three quarters of them empty."""
    count, fewest = keys.shape[0], build.constant(16, INDEX)
    (size,) = build.repeat_while(
        FOREVER,
        [fewest],
        lambda _, size: [build.at_most(size.dim, 2 * count - 1), build.add(size, size)],
    )

    def place(position: Value, slots: Value) -> list[Value]:
        words = [row(keys, position.dim, at) for at in range(width)]
        return [replaced(slots, _probe(slots, words, lambda _: build.constant(False)), position)]

    return build.repeat(count, [empty(dims.maximum(size.dim, 0))], place)[0]
