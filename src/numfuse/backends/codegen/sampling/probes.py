"""Learns from the installed NumPy what code that is emitted in line must know of it.

Each finder gives the address of a table. What it cannot confirm is left as zero there, and those
draws then call NumPy.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from numfuse.ir.types import Array
from numfuse.ops.effects.draws import address_of

PCG_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645
TWISTER_WORDS = 624
LAYERS = 256
_tables: list[Array] = []  # They last as long as any program may.


def _kept(words: Any) -> int:
    _tables.append(table := np.array(words, np.uint64))
    return int(table.ctypes.data)


def _address(function: Any) -> int:
    return int(ctypes.cast(function, ctypes.c_void_p).value or 0)


def _is_pcg_as_expected(bits: np.random.PCG64) -> bool:
    """Its state is a pointer to two 128-bit integers, a flag, and the spare half of a word."""
    interface, before = bits.ctypes, bits.state["state"]
    interface.next_uint32(interface.state)
    held = ctypes.string_at(ctypes.c_void_p.from_address(interface.state_address).value or 0, 32)
    state = (before["state"] * PCG_MULTIPLIER + before["inc"]) % 2**128
    spare = list((ctypes.c_uint32 * 2).from_address(interface.state_address + 8))
    is_same = held == (before["inc"] << 128 | state).to_bytes(32, "little")
    return is_same and spare == [1, bits.state["uinteger"]]


@functools.cache
def pcg_step() -> int:
    """One word: the `next_uint64` by which a PCG64 is recognised."""
    bits = np.random.PCG64(0)
    return _kept([_address(bits.ctypes.next_uint64) * _is_pcg_as_expected(bits)])


@functools.cache
def twister_step() -> int:
    """The same for an MT19937, whose state is its words and then a position among them."""
    bits = np.random.MT19937(0)
    state = bits.state["state"]
    held = (ctypes.c_uint32 * (TWISTER_WORDS + 1)).from_address(bits.ctypes.state_address)
    is_expected = held[:] == [*state["key"].tolist(), state["pos"]]
    return _kept([_address(bits.ctypes.next_uint64) * is_expected])


def _ziggurat(symbol: str, word_for: Callable[[int, int], int], bits: int) -> int:
    """For each layer, the steps below which a point is accepted at once, and a step's width.

    The sampler is given chosen words. Those that follow make it accept whatever it has.
    """
    words: list[int] = []
    fractions = 0

    def next_word(state: int) -> int:
        return words.pop() if words else 0

    def next_fraction(state: int) -> float:
        nonlocal fractions
        fractions += 1
        return 0.5 * (fractions > 1)

    def sample(layer: int, steps: int) -> tuple[float, bool]:
        nonlocal fractions
        words[:], fractions = [word_for(layer, steps)], 0
        return sampler(source), not fractions

    on_word = ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_void_p)(next_word)
    on_fraction = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_void_p)(next_fraction)
    word, fraction = _address(on_word), _address(on_fraction)
    source = (ctypes.c_void_p * 5)(0, word, word, fraction, word)
    sampler = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_void_p)(address_of(symbol))
    widths = [sample(layer, 1)[0] for layer in range(LAYERS)]
    table = np.zeros((LAYERS, 2), np.uint64)
    for layer, width in enumerate(widths):
        # The layer above is narrower, and all that lies below it is under the curve.
        limit = int(2**bits * widths[layer - 1] / width * (1 - 1e-9)) if width > 0 else 0
        if 0 < limit < 2**bits and sample(layer, limit) == (limit * width, True):
            table[layer] = limit, np.float64(width).view(np.uint64)
    return _kept(table)


@functools.cache
def normal_layers() -> int:
    return _ziggurat("random_standard_normal", lambda layer, steps: steps << 9 | layer, 52)


@functools.cache
def exponential_layers() -> int:
    return _ziggurat("random_standard_exponential", lambda at, steps: steps << 11 | at << 3, 53)
