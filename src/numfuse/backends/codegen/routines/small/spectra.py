"""Eigenvalues and eigenvectors of real symmetric matrices.

The sign of an eigenvector comes from every choice on the way to it, so this is LAPACK's method for
small matrices, with the same choices: reflections to a tridiagonal matrix, then implicit QL sweeps
towards the end with the smaller diagonal entry, and a formula for a last block of two rows. Lanes
that need no more sweeps sit them out. Where rounding could turn a choice, the item is not sure.
"""

from __future__ import annotations

from dataclasses import replace

from numfuse.backends.codegen.routines.function import Size
from numfuse.backends.codegen.routines.small import rotations
from numfuse.backends.codegen.routines.small.items import Array, Element, Items, Variable, where
from numfuse.backends.codegen.routines.small.reflections import (
    Doubts,
    Reflections,
    plainly,
    set_identity,
)
from numfuse.backends.codegen.routines.small.rotations import ROUNDOFF, Rotation, clearing
from numfuse.ir.types import BOOL
from numfuse.ops.factorisations import Eigh


class _Tridiagonal:
    """The matrix as `basis @ T @ basis.T`, where T has a `diagonal` and entries `beside` it."""

    def __init__(self, items: Items, diagonal: Array, basis: Array | None, doubts: Doubts) -> None:
        self.items, self.side, self.basis, self.doubts = items, diagonal.side, basis, doubts
        self.diagonal, self.beside = diagonal, items.local(self.side)

    def reduce(self, work: Array, is_lower: bool) -> None:
        items, side, mirrors = self.items, self.side, Reflections(work, self.doubts, shift=1)
        for k in items.range(0, mirrors.count):
            self.beside[k] = mirrors.make(k)
            _reflect_both_sides(mirrors, k)
        for k in items.range(0, side):
            self.diagonal[k] = work[k, k]
        self.beside[side - 2] = work[side - 1, side - 2]
        if self.basis:
            set_identity(self.basis)
            for k in items.range(0, mirrors.count, backwards=True):
                mirrors.apply(k, self.basis, plainly, k + 1, side)
            for i in () if is_lower else items.range(0, side // 2):
                for j in items.range(0, side):
                    rotations.swap(items.number(True, BOOL), self.basis, (i, j), (side - 1 - i, j))

    def orient(self, is_lower: bool) -> Element:
        """Put the smaller end first. Returns where the order is then the reverse of LAPACK's."""
        items, side, d, e = self.items, self.side, self.diagonal, self.beside
        excess = abs(d[0]) - abs(d[side - 1])
        self.doubts.need_sign(excess)
        rotations.reverse(turns := excess > 0, d, side)
        rotations.reverse(turns, e, side - 1)
        if self.basis:
            for i in items.range(0, side - 1):
                self.doubts.need_sign(e[i])  # LAPACK orients each part of a split matrix anew.
            for i in items.range(0, side // 2):
                rotations.swap_columns(turns, self.basis, i, side - 1 - i)
        return turns if is_lower else ~turns

    def diagonalise(self, is_reversed: Element) -> None:
        builder, rolled = self.items.builder, replace(self.items, is_unrolled=False)
        for top in rolled.range(0, self.side - 1):
            with builder.while_loop([0]) as sweeps:
                bottom, corner = self._deflate(rolled, top)
                start = self.items.number(top)
                is_long = (bottom > start + 1) & self.doubts.is_sure.value
                sweeps.require(
                    builder.and_(rolled.any(is_long), sweeps.values[0] < rotations.MOST_SWEEPS)
                )
                self._sweep(rolled, top, where(is_long, bottom, start), corner)
                sweeps.carry(sweeps.values[0] + 1)
            self.doubts.need(~is_long)
            with rolled.if_any(is_pair := bottom.equals(start + 1)):
                self._split_pair(top, is_pair, is_reversed)

    def _deflate(self, items: Items, top: Size) -> tuple[Element, Element]:
        """Drop negligible entries. Gives the last row of the block at `top`, and its diagonal."""
        d, e, last = self.diagonal, self.beside, self.side - 1
        bottom, corner = Variable(items.number(last)), Variable(d[last])
        for i in items.range(top, last, backwards=True):
            square, limit = e[i] * e[i], abs(d[i] * d[i + 1]) * ROUNDOFF**2 + 2.0**-900
            is_negligible = square <= limit
            if self.basis:
                self.doubts.need(abs(square - limit) > limit * rotations.CLOSE)
            e[i] = where(is_negligible, 0, e[i])
            bottom.value = where(is_negligible, items.number(i), bottom.value)
            corner.value = where(is_negligible, d[i], corner.value)
        return bottom.value, corner.value

    def _sweep(self, items: Items, top: Size, bottom: Element, corner: Element) -> None:
        """Chase a bulge from the bottom of each lane's block to its top, with Wilkinson's shift."""
        d, e, is_swept = self.diagonal, self.beside, bottom > items.number(top)
        half_gap, square = (d[top + 1] - d[top]) * 0.5, e[top] * e[top]
        self.doubts.need_sign(half_gap, is_swept)
        reach = half_gap + half_gap.multiply_add(half_gap, square).sqrt().copysign(half_gap)
        lead, moved = Variable(corner - d[top] + square / reach), Variable(items.number(0))
        cosine, sine = Variable(items.number(1)), Variable(items.number(1))
        for i in items.range(top, self.side - 1, backwards=True):
            row = items.number(i)
            is_active, bulge, rest = row < bottom, sine.value * e[i], cosine.value * e[i]
            (c, s), length = clearing(lead.value, bulge, self.doubts, is_active)
            self.doubts.need_sign(lead.value, is_active)
            e[i + 1] = where(row + 1 < bottom, length, e[i + 1])
            lower = d[i + 1] - moved.value
            mixed = (d[i] - lower).multiply_add(s, (rest + rest) * c)
            d[i + 1] = where(is_active, s.multiply_add(mixed, lower), d[i + 1])
            Rotation(c, -s).turn_columns(self.basis, i, is_active)
            following = c.multiply_add(mixed, -rest), s * mixed, c, s
            for variable, value in zip((lead, moved, cosine, sine), following, strict=True):
                variable.value = where(is_active, value, variable.value)
        d[top] -= moved.value
        e[top] = where(is_swept, lead.value, e[top])
        if self.basis:  # The last entry came of a cancellation, and decides whether to go on.
            margin = abs(abs(lead.value) - abs(d[top] * d[top + 1]).sqrt() * ROUNDOFF)
            noise = abs(sine.value) * self.doubts.scale * rotations.NOISE
            self.doubts.need(margin > noise, is_swept)

    def _split_pair(self, top: Size, is_pair: Element, is_reversed: Element) -> None:
        """In LAPACK's order of the rows, the value of larger magnitude comes first."""
        d, between = self.diagonal, self.beside[top]
        first, second = (
            where(is_reversed, d[top + 1], d[top]),
            where(is_reversed, d[top], d[top + 1]),
        )
        total, gap, twice = first + second, first - second, between + between
        self.doubts.need_sign(total, is_pair)
        self.doubts.need_sign(gap, is_pair)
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
            rotation = Rotation(cosine, where(is_reversed, -sine, sine))
            rotation.turn_columns(self.basis, top, is_pair)


def _reflect_both_sides(mirrors: Reflections, k: Size) -> None:
    """Row `k` has no further use, and takes what the reflection subtracts."""
    items, work, side, scale = mirrors.items, mirrors.work, mirrors.rows, mirrors.scales[k]
    for i in items.range(k + 1, side):
        work[k, i] = scale * mirrors.along(k, lambda j, i=i: work[i, j])
    excess = mirrors.along(k, lambda j: work[k, j]) * scale * -0.5
    for i in items.range(k + 1, side):
        work[k, i] = excess.multiply_add(work[i, k], work[k, i])
    for i in items.range(k + 1, side):
        mirror, pushed = work[i, k], work[k, i]
        for j in items.range(k + 1, i + 1):
            change = mirror.multiply_add(work[k, j], pushed * work[j, k])
            work[i, j] = work[j, i] = work[i, j] - change


def eigh(items: Items, op: Eigh, a: Array, values: Array, *others: Array) -> Element:
    """The upper triangle is done as the lower one of the matrix turned by half a circle."""
    (*vectors, failed), side = others, a.side
    work, size = items.local(side, side), Variable(items.number(0))
    for i in items.range(0, side):
        for j in items.range(0, i + 1):
            entry = a[i, j] if op.lower else a[side - 1 - i, side - 1 - j]
            work[i, j] = work[j, i] = entry
            size.value += abs(entry)
    doubts = Doubts(size.value, side, op.vectors)
    matrix = _Tridiagonal(items, values, vectors[0] if vectors else None, doubts)
    matrix.reduce(work, op.lower)
    matrix.diagonalise(matrix.orient(op.lower))
    rotations.sort(values, vectors, doubts, descending=False)
    failed[0] = items.number(False, BOOL)
    return doubts.is_sure.value
