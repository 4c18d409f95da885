"""Plane rotations with LAPACK's signs, for the sweeps that find eigenvalues or singular values."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from numfuse.backends.codegen.routines.function import Size
from numfuse.backends.codegen.routines.small.items import Array, Element, where
from numfuse.backends.codegen.routines.small.reflections import Doubts

ROUNDOFF = 2.0**-53
NOISE = 2.0**-45  # What rounding has done to the diagonal, as a share of the entries' size.
CLOSE = 2.0**-6  # How near to its limit a test of convergence may come.
MOST_SWEEPS = 30  # For one value.
_LEAST_COSINE = 2.0**-18  # A cosine's relative error is the roundoff over its square.


@functools.cache
def numpy_has_these_signs() -> bool:
    """LAPACK's rotations had other signs before release 3.10, and still have in some builds."""
    _, vectors = np.linalg.eigh(np.cos(np.arange(128.0) ** 2).reshape(8, 4, 4))
    return np.packbits(vectors[:, 0] > 0).tobytes().hex() == "dc47b750"


class Rotation(NamedTuple):
    cosine: Element
    sine: Element

    def turn(self, first: Element, second: Element) -> tuple[Element, Element]:
        cosine, sine = self
        return cosine.multiply_add(first, sine * second), cosine.multiply_add(
            second, -(sine * first)
        )

    def turn_columns(self, basis: Array | None, i: Size, is_active: Element) -> None:
        """Column `i` and the next."""
        if basis:
            own = Rotation(where(is_active, self.cosine, 1), where(is_active, self.sine, 0))
            for k in basis.items.range(0, basis.side):
                basis[k, i], basis[k, i + 1] = own.turn(basis[k, i], basis[k, i + 1])


def clearing(
    kept: Element, cleared: Element, doubts: Doubts, is_active: Element
) -> tuple[Rotation, Element]:
    """The rotation that clears the second number, with a positive cosine, and the new first."""
    length = cleared.multiply_add(cleared, kept * kept).sqrt().copysign(kept)
    inverse = length.reciprocal()
    rotation = Rotation(kept * inverse, cleared * inverse)
    doubts.need(abs(length) > 2.0**-450, is_active)
    if doubts.has_signs:
        doubts.need(rotation.cosine > _LEAST_COSINE, is_active)
    return rotation, length


def swap(swaps: Element, array: Array, first: object, second: object) -> None:
    one, other = array[first], array[second]
    array[first], array[second] = where(swaps, other, one), where(swaps, one, other)


def swap_columns(swaps: Element, basis: Array | None, first: Size, second: Size) -> None:
    if basis:
        for k in basis.items.range(0, basis.side):
            swap(swaps, basis, (k, first), (k, second))


def reverse(turns: Element, array: Array, length: int) -> None:
    for i in array.items.range(0, length // 2):
        swap(turns, array, i, length - 1 - i)


def sort(values: Array, bases: list[Array], doubts: Doubts, descending: bool) -> None:
    """With the columns of the bases."""
    items, count = values.items, values.side
    for i in items.range(0, count):
        for j in items.range(i + 1, count):
            doubts.need_sign(values[j] - values[i])
            swaps = values[j] > values[i] if descending else values[j] < values[i]
            swap(swaps, values, i, j)
            for basis in bases:
                swap_columns(swaps, basis, i, j)
        doubts.need_sign(values[i])  # The tests of convergence were relative to it.
