"""Eigenvalues and eigenvectors of real symmetric matrices.

The sign of an eigenvector comes from every choice on the way to it, so this is LAPACK's method for
small matrices, with the same choices: reflections to a tridiagonal matrix, then implicit QL sweeps
towards the end with the smaller diagonal entry, and a formula for a last block of two rows. Lanes
that need no more sweeps sit them out. Where rounding could turn a choice, the item is not sure.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from numfuse.backends.codegen.routines.function import Size
from numfuse.backends.codegen.routines.small.items import Array, Element, Items, Variable, where
from numfuse.ir.types import BOOL
from numfuse.ops.factorisations import REAL, Eigh

_ROUNDOFF = 2.0**-53
_BLUR = 2.0**-30  # A smaller share of the largest entry has no reliable sign.
_NOISE = 2.0**-45  # What rounding has done to the diagonal, as such a share.
_LEAST_COSINE = 2.0**-18  # A cosine's relative error is the roundoff over its square.
_CLOSE = 2.0**-6  # How near to its limit a test of convergence may come.
_MOST_SWEEPS = 30


@functools.cache
def numpy_has_these_signs() -> bool:
    """LAPACK's rotations had other signs before release 3.10, and still have in some builds."""
    _, vectors = np.linalg.eigh(np.cos(np.arange(128.0) ** 2).reshape(8, 4, 4))
    return np.packbits(vectors[:, 0] > 0).tobytes().hex() == "dc47b750"


class _Tridiagonal:
    """The matrix as `basis @ T @ basis.T`, where T has a `diagonal` and entries `beside` it."""

    def __init__(self, items: Items, side: int, basis: Array | None) -> None:
        self.items, self.side, self.basis = items, side, basis
        self.diagonal, self.beside = items.local(side), items.local(side)
        self.is_sure = Variable(items.number(True, BOOL))
        self.blur = items.number(0)

    def needs_sign(self, number: Element, matters: Element | None = None) -> None:
        if self.basis:
            is_clear = abs(number) > self.blur
            self.is_sure.value &= is_clear if matters is None else is_clear | ~matters

    def reduce(self, a: Array, is_lower: bool) -> None:
        """The upper triangle is done as the lower one of the matrix turned by half a circle."""
        items, side = self.items, self.side
        work, scales = items.local(side, side), items.local(side)
        size = Variable(items.number(0))
        for i in items.range(0, side):
            for j in items.range(0, i + 1):
                entry = a[i, j] if is_lower else a[side - 1 - i, side - 1 - j]
                work[i, j] = work[j, i] = entry
                size.value += abs(entry)
        # Squares are then in range, and nothing is NaN.
        self.is_sure.value = (size.value < 2.0**200) & (size.value > 2.0**-200)
        self.blur = size.value * (_BLUR / side)
        is_exact = Variable(items.number(True, BOOL))
        for k in items.range(0, side - 2):
            self._reflect(work, scales, k, is_exact)
        for k in items.range(0, side):
            self.diagonal[k] = work[k, k]
        self.beside[side - 2] = work[side - 1, side - 2]
        if self.basis:
            self._accumulate(self.basis, work, scales, is_lower)

    def _reflect(self, work: Array, scales: Array, k: Size, is_exact: Variable) -> None:
        """Clear column `k` below its first entry off the diagonal. The mirror is left there."""
        items, side, first = self.items, self.side, work[k + 1, k]
        squares, sizes = Variable(items.number(0)), Variable(items.number(0))
        for i in items.range(k + 2, side):
            squares.value = work[i, k].multiply_add(work[i, k], squares.value)
            sizes.value += abs(work[i, k])
        is_done = squares.value < 2.0**-900
        self.needs_sign(first)
        is_exact.value &= sizes.value.equals(0)
        self.needs_sign(sizes.value, ~is_exact.value)
        image = -first.multiply_add(first, squares.value).sqrt().copysign(first)
        self.beside[k] = where(is_done, first, image)
        scale = scales[k] = where(is_done, 0, (image - first) / image)
        shrink = where(is_done, 0, (first - image).reciprocal())
        work[k + 1, k] = items.number(1)
        for i in items.range(k + 2, side):
            work[i, k] *= shrink
        # Row `k` has no further use, and takes what the reflection subtracts.
        for i in items.range(k + 1, side):
            work[k, i] = scale * self._along(work, k, lambda j, i=i: work[i, j])
        excess = self._along(work, k, lambda j: work[k, j]) * scale * -0.5
        for i in items.range(k + 1, side):
            work[k, i] = excess.multiply_add(work[i, k], work[k, i])
        for i in items.range(k + 1, side):
            mirror, pushed = work[i, k], work[k, i]
            for j in items.range(k + 1, i + 1):
                change = mirror.multiply_add(work[k, j], pushed * work[j, k])
                work[i, j] = work[j, i] = work[i, j] - change

    def _along(self, work: Array, k: Size, entry: Callable[..., Element]) -> Element:
        """The dot product with the mirror in column `k`."""
        return self.items.dot(k + 1, self.side, lambda j: (entry(j), work[j, k]), REAL)

    def _accumulate(self, basis: Array, work: Array, scales: Array, is_lower: bool) -> None:
        items, side = self.items, self.side

        def row(i: Size) -> Size:
            return i if is_lower else side - 1 - i

        for at in items.range(0, side * side):
            basis[at] = items.number(0)
        for i in items.range(0, side):
            basis[row(i), i] = items.number(1)
        for k in items.range(0, side - 2, backwards=True):
            for j in items.range(k + 1, side):
                loss = -scales[k] * self._along(work, k, lambda i, j=j: basis[row(i), j])
                for i in items.range(k + 1, side):
                    basis[row(i), j] = loss.multiply_add(work[i, k], basis[row(i), j])

    def orient(self, is_lower: bool) -> Element:
        """Put the smaller end first. Returns where the order is then the reverse of LAPACK's."""
        items, side, d, e = self.items, self.side, self.diagonal, self.beside
        excess = abs(d[0]) - abs(d[side - 1])
        turns = excess > 0
        self.needs_sign(excess)
        for i in items.range(0, side - 1) if self.basis else ():
            self.needs_sign(e[i])  # LAPACK would orient each part of a split matrix by itself.
        for i in items.range(0, side // 2):
            _swap(turns, d, i, side - 1 - i)
            self._swap_vectors(turns, i, side - 1 - i)
        for i in items.range(0, (side - 1) // 2):
            _swap(turns, e, i, side - 2 - i)
        return turns if is_lower else ~turns

    def _swap_vectors(self, swaps: Element, first: Size, second: Size) -> None:
        if self.basis:
            for k in self.items.range(0, self.side):
                _swap(swaps, self.basis, (k, first), (k, second))

    def _rotate(self, is_active: Element, i: Size, cosine: Element, sine: Element) -> None:
        if basis := self.basis:
            cosine, sine = where(is_active, cosine, 1), where(is_active, sine, 0)
            for k in self.items.range(0, self.side):
                left, right = basis[k, i], basis[k, i + 1]
                basis[k, i] = cosine.multiply_add(left, -(sine * right))
                basis[k, i + 1] = cosine.multiply_add(right, sine * left)

    def diagonalise(self, is_reversed: Element) -> None:
        builder, rolled = self.items.builder, replace(self.items, is_unrolled=False)
        for top in rolled.range(0, self.side - 1):
            with builder.while_loop([0]) as sweeps:
                bottom, corner = self._deflate(rolled, top)
                start = self.items.number(top)
                is_long = (bottom > start + 1) & self.is_sure.value
                sweeps.require(builder.and_(rolled.any(is_long), sweeps.values[0] < _MOST_SWEEPS))
                self._sweep(rolled, top, where(is_long, bottom, start), corner)
                sweeps.carry(sweeps.values[0] + 1)
            self.is_sure.value &= ~is_long
            with rolled.if_any(is_pair := bottom.equals(start + 1)):
                self._split_pair(top, is_pair, is_reversed)

    def _deflate(self, items: Items, top: Size) -> tuple[Element, Element]:
        """Drop negligible entries. Gives the last row of the block at `top`, and its diagonal."""
        d, e, last = self.diagonal, self.beside, self.side - 1
        bottom, corner = Variable(items.number(last)), Variable(d[last])
        for i in items.range(top, last, backwards=True):
            square, limit = e[i] * e[i], abs(d[i] * d[i + 1]) * _ROUNDOFF**2 + 2.0**-900
            is_negligible = square <= limit
            if self.basis:
                self.is_sure.value &= abs(square - limit) > limit * _CLOSE
            e[i] = where(is_negligible, 0, e[i])
            bottom.value = where(is_negligible, items.number(i), bottom.value)
            corner.value = where(is_negligible, d[i], corner.value)
        return bottom.value, corner.value

    def _sweep(self, items: Items, top: Size, bottom: Element, corner: Element) -> None:
        """Chase a bulge from the bottom of each lane's block to its top, with Wilkinson's shift."""
        d, e, is_swept = self.diagonal, self.beside, bottom > items.number(top)
        half_gap, square = (d[top + 1] - d[top]) * 0.5, e[top] * e[top]
        self.needs_sign(half_gap, is_swept)
        reach = half_gap + half_gap.multiply_add(half_gap, square).sqrt().copysign(half_gap)
        lead, moved = Variable(corner - d[top] + square / reach), Variable(items.number(0))
        cosine, sine = Variable(items.number(1)), Variable(items.number(1))
        for i in items.range(top, self.side - 1, backwards=True):
            row = items.number(i)
            is_active, bulge, rest = row < bottom, sine.value * e[i], cosine.value * e[i]
            length = bulge.multiply_add(bulge, lead.value * lead.value).sqrt().copysign(lead.value)
            self.is_sure.value &= (abs(length) > 2.0**-450) | ~is_active
            inverse = length.reciprocal()
            c, s = lead.value * inverse, bulge * inverse
            self.needs_sign(lead.value, is_active)
            self.needs_sign(c * self.blur * (1 / _LEAST_COSINE), is_active)
            e[i + 1] = where(row + 1 < bottom, length, e[i + 1])
            lower = d[i + 1] - moved.value
            mixed = (d[i] - lower).multiply_add(s, (rest + rest) * c)
            d[i + 1] = where(is_active, s.multiply_add(mixed, lower), d[i + 1])
            self._rotate(is_active, i, c, s)
            following = c.multiply_add(mixed, -rest), s * mixed, c, s
            for variable, value in zip((lead, moved, cosine, sine), following, strict=True):
                variable.value = where(is_active, value, variable.value)
        d[top] -= moved.value
        e[top] = where(is_swept, lead.value, e[top])
        if self.basis:  # The last entry came of a cancellation, and decides whether to go on.
            margin = abs(abs(lead.value) - abs(d[top] * d[top + 1]).sqrt() * _ROUNDOFF)
            noise = abs(sine.value) * self.blur * (_NOISE / _BLUR)
            self.is_sure.value &= (margin > noise) | ~is_swept

    def _split_pair(self, top: Size, is_pair: Element, is_reversed: Element) -> None:
        """In LAPACK's order of the rows, the value of larger magnitude comes first."""
        d, between = self.diagonal, self.beside[top]
        first, second = (
            where(is_reversed, d[top + 1], d[top]),
            where(is_reversed, d[top], d[top + 1]),
        )
        total, gap, twice = first + second, first - second, between + between
        self.needs_sign(total, is_pair)
        self.needs_sign(gap, is_pair)
        root = gap.multiply_add(gap, twice * twice).sqrt()
        larger = (total + root.copysign(total)) * 0.5
        smaller = first.multiply_add(second, -(between * between)) / larger
        d[top] = where(is_pair, where(is_reversed, smaller, larger), d[top])
        d[top + 1] = where(is_pair, where(is_reversed, larger, smaller), d[top + 1])
        self.beside[top] = where(is_pair, 0, between)
        if self.basis:
            ratio = -twice / (gap + root.copysign(gap))
            sine = ratio.multiply_add(ratio, 1).sqrt().reciprocal()
            cosine, is_turned = ratio * sine, (total < 0).equals(gap < 0)
            cosine, sine = where(is_turned, -sine, cosine), where(is_turned, cosine, sine)
            self._rotate(is_pair, top, cosine, where(is_reversed, sine, -sine))

    def sort(self, values: Array) -> None:
        items, d = self.items, self.diagonal
        for i in items.range(0, self.side):
            for j in items.range(i + 1, self.side):
                self.needs_sign(d[j] - d[i])
                _swap(swaps := d[j] < d[i], d, i, j)
                self._swap_vectors(swaps, i, j)
            self.needs_sign(d[i])  # The tests of convergence were relative to it.
            values[i] = d[i]


def _swap(swaps: Element, array: Array, first: object, second: object) -> None:
    one, other = array[first], array[second]
    array[first], array[second] = where(swaps, other, one), where(swaps, one, other)


def eigh(items: Items, op: Eigh, a: Array, values: Array, *others: Array) -> Element:
    *vectors, failed = others
    matrix = _Tridiagonal(items, a.side, vectors[0] if vectors else None)
    matrix.reduce(a, op.lower)
    matrix.diagonalise(matrix.orient(op.lower))
    matrix.sort(values)
    failed[0] = items.number(False, BOOL)
    return matrix.is_sure.value
