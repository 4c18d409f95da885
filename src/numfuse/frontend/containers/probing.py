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

FEWEST_SLOTS, MOST_KEYS = 64, 2**30
_SMALL = 4096  # Up to so many keys, slots are cheap, and rehashing is what costs.
_WORD, _POSITION = np.dtype(np.uint64), np.dtype(np.int32)
_GOLDEN = 0x9E3779B97F4A7C15


def empty(count: dims.Dim) -> Value:
    return build.full((count,), -1, _POSITION)


def replaced(array: Value, position: Value, element: Value) -> Value:
    return build.update(
        array, row_window(array.shape, [position.dim]), build.cast(element, array.dtype)
    )


def _hashed(words: Sequence[Value]) -> Value:
    """The shifts bring high bits down to those that choose a slot."""
    state = golden = build.constant(_GOLDEN, _WORD)
    for word in words:
        state = build.apply("bitwise_xor", state, build.cast(word, _WORD))
        for _ in range(2):
            state = build.apply("multiply", state, golden)
            state = build.apply("bitwise_xor", state, build.apply("right_shift", state, 32))
    return build.cast(state, INDEX)


def _probe(
    slots: Value, words: Sequence[Value], stops: Callable[[Value], Value]
) -> Sequence[Value]:
    """The first slot for this key that is empty or `stops` the search, and what that holds."""
    last = build.dim_value(slots.shape[0] - 1)

    def step(index: Value, before: Value, _: Value) -> list[Value]:
        slot = build.apply("bitwise_and", build.add(before, 1), last)
        held = build.cast(row(slots, slot.dim), INDEX)
        (goes_on,) = build.branch(
            build.at_most(0, held.dim),
            lambda: [build.apply("invert", stops(held))],
            lambda: [build.constant(False)],
        )
        return [goes_on, slot, held]

    return build.repeat_while(FOREVER, [_hashed(words), build.constant(-1, INDEX)], step)


def search(slots: Value, keys: Value, words: Sequence[Value]) -> Sequence[Value]:
    """The slot where this key is, or would go, and its position or -1."""

    def is_match(position: Value) -> Value:
        stored = (row(keys, position.dim, at) for at in range(len(words)))
        return build.all_of(*map(build.apply, ["equal"] * len(words), stored, words))

    return _probe(slots, words, is_match)


def roomy(count: dims.Dim) -> Value:
    """Empty slots, at least four for each of so many keys."""
    half = dims.maximum(2 * count, 4 * dims.minimum(count, _SMALL))
    (size,) = build.repeat_while(
        FOREVER,
        [build.constant(FEWEST_SLOTS // 2, INDEX)],
        lambda _, size: [build.at_most(size.dim, half - 1), build.add(size, size)],
    )
    return empty(dims.maximum(size.dim, 0))


def placed(slots: Value, words: Sequence[Value], position: Value) -> Value:
    """With a key that none of the others equals. The position -1 leaves it out."""
    return replaced(slots, _probe(slots, words, lambda _: build.constant(False))[0], position)


def filled(keys: Value, width: int, is_live: Value | None = None) -> Value:
    """Slots for the live keys, which all differ."""

    def place(position: Value, slots: Value) -> list[Value]:
        words = [row(keys, position.dim, at) for at in range(width)]
        if is_live is not None:
            position = build.select(row(is_live, position.dim), position, build.constant(-1, INDEX))
        return [placed(slots, words, position)]

    return build.repeat(keys.shape[0], [roomy(keys.shape[0])], place)[0]
