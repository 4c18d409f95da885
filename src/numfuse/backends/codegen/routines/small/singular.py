"""Singular values and vectors of real matrices, with the choices that give LAPACK's signs.

Reflections make the matrix bidiagonal, after a QR factorisation if it is tall. Implicit sweeps then
run towards the end with the smaller diagonal entry, and split off one value after another there. A
formula does the last two. An item that splits anywhere else is left to LAPACK.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from numfuse.backends.codegen.routines.function import Size
from numfuse.backends.codegen.routines.small import rotations
from numfuse.backends.codegen.routines.small.items import Array, Element, Items, Variable, where
from numfuse.backends.codegen.routines.small.reflections import (
    Doubts,
    Reflections,
    copy_in,
    plainly,
    set_identity,
    triangulate,
)
from numfuse.backends.codegen.routines.small.rotations import ROUNDOFF, Rotation, clearing
from numfuse.ir.types import BOOL
from numfuse.ops.factorisations import SVD

_TOLERANCE = ROUNDOFF**0.875
_WORST_SPREAD = 2.0**-24  # LAPACK's sweeps without a shift are more accurate for smaller values.


class _Bidiagonal:
    """`left @ B @ right.T`, where B has a `diagonal` and entries `above` it."""

    def __init__(self, items: Items, diagonal: Array, doubts: Doubts) -> None:
        self.items, self.doubts, self.side = items, doubts, diagonal.side
        self.diagonal, self.above = diagonal, items.local(self.side)
        self.bases = [items.local(self.side, self.side) for _ in range(2 * doubts.has_signs)]
        self.left: Array | None = self.bases[0] if self.bases else None
        self.right: Array | None = self.bases[1] if self.bases else None

    def reduce(self, work: Array) -> tuple[Reflections, Reflections]:
        items, side = self.items, self.side
        down, across = Reflections(work, self.doubts), Reflections(work, self.doubts, 1, True)
        across.is_exact = down.is_exact
        for k in items.range(0, down.count):
            self.diagonal[k] = down.clear(k)
            down.is_exact.value = items.number(False, BOOL)  # Only a first column's zeros are sure.
            if not isinstance(k, int):
                with items.builder.if_then(k < across.count):
                    self.above[k] = across.clear(k)
            elif k < across.count:
                self.above[k] = across.clear(k)
        if down.count < side:
            self.diagonal[side - 1] = work[side - 1, side - 1]
        self.above[side - 2] = work[side - 2, side - 1]
        return down, across

    def diagonalise(self) -> None:
        """Where the sweeps are to run upwards, they work on the transpose in reverse."""
        items, side, d, e = self.items, self.side, self.diagonal, self.above
        builder, rolled = items.builder, replace(items, is_unrolled=False)
        excess = abs(d[side - 1]) - abs(d[0])
        self.doubts.need_sign(excess)
        floor = self._least(side - 1, None) * (_TOLERANCE / side**0.5)
        rotations.reverse(turns := excess > 0, d, side)
        rotations.reverse(turns, e, side - 1)
        for basis in self.bases:
            set_identity(basis)
        for last in rolled.range(2, side, backwards=True) if side > 2 else ():
            with builder.while_loop([0, items.number(0).value]) as sweeps:
                done, noise = sweeps.values[0], replace(floor, value=sweeps.values[1])
                is_active, shift = self._next_sweep(last, floor, noise)
                sweeps.require(builder.and_(items.any(is_active), done < rotations.MOST_SWEEPS))
                sweeps.carry(done + 1, self._sweep(last, is_active, shift).value)
            self.doubts.need(~is_active)
        self._split_pair(turns)
        if self.left and self.right:
            for at in items.range(0, side * side):
                mirrored, own = side * side - 1 - at, self.left[at]
                self.left[at] = where(turns, self.right[mirrored], own)
                self.right[mirrored] = where(turns, own, self.right[mirrored])
            rotations.reverse(turns, d, side)

    def _least(self, last: Size, check: Callable[[Size, Element], None] | None) -> Element:
        """A lower bound on the values of the leading rows, by a recurrence that `check` watches."""
        d, e = self.diagonal, self.above
        running, least = Variable(abs(d[0])), Variable(abs(d[0]))
        for i in self.items.range(0, last):
            if check:
                check(i, running.value)
            running.value = abs(d[i + 1]) * (running.value / (running.value + abs(e[i])))
            least.value = where(running.value < least.value, running.value, least.value)
        return least.value

    def _next_sweep(self, last: Size, floor: Element, noise: Element) -> tuple[Element, Element]:
        """Whether the last value needs another sweep, and the shift for that."""
        items, d, e, doubts = self.items, self.diagonal, self.above, self.doubts
        limit, is_split = Variable(floor), Variable(items.number(False, BOOL))
        largest = Variable(abs(d[last]))

        def check(i: Size, bound: Element) -> None:
            own = floor.at_least(bound * _TOLERANCE)
            is_inside = items.number(i + 1) < items.number(last)
            is_split.value |= is_inside & (abs(e[i]) <= own * 2)
            limit.value = own
            largest.value = largest.value.at_least(abs(d[i])).at_least(abs(e[i]))

        spread = self._least(last, check) / largest.value
        size, bound = abs(e[last - 1]), limit.value.at_least(abs(d[last]) * _TOLERANCE)
        is_active = (size > bound) & doubts.is_sure.value
        doubts.need(~is_split.value & (spread > _WORST_SPREAD), is_active)
        is_shifted = spread * self.side > ROUNDOFF / _TOLERANCE
        if doubts.has_signs:
            doubts.need(~is_split.value)
            doubts.need(abs(size - bound) > bound.multiply_add(rotations.CLOSE, noise))
            doubts.need(abs(spread * (self.side * _TOLERANCE / ROUNDOFF) - 1) > 2.0**-20, is_active)
        first, between, second = abs(d[last - 1]), e[last - 1], abs(d[last])
        total, gap = first + second, first - second
        square = between * between
        twice = total.multiply_add(total, square).sqrt() + gap.multiply_add(gap, square).sqrt()
        shift = where(is_shifted, (first + first) * second / twice, 0)
        return is_active & doubts.is_sure.value, shift

    def _sweep(self, last: Size, is_active: Element, shift: Element) -> Element:
        """Chase a bulge down to this row. Gives how far rounding may have moved the last entry."""
        d, e, doubts = self.diagonal, self.above, self.doubts
        lead, bulge = Variable((abs(d[0]) - shift) * (abs(d[0]) + shift) / d[0]), Variable(e[0])
        beside, sine = Variable(e[0]), Variable(self.items.number(0))
        doubts.need_sign(lead.value, is_active)
        for i in self.items.range(0, last):
            right, length = clearing(lead.value, bulge.value, doubts, is_active)
            with self.items.builder.if_then(i > 0):
                e[i - 1] = where(is_active, length, e[i - 1])
            top, corner = right.turn(d[i], beside.value)
            left, length = clearing(top, right.sine * d[i + 1], doubts, is_active)
            lead.value, bottom = left.turn(corner, right.cosine * d[i + 1])
            d[i], d[i + 1] = where(is_active, length, d[i]), where(is_active, bottom, d[i + 1])
            bulge.value, beside.value = left.sine * e[i + 1], left.cosine * e[i + 1]
            sine.value = abs(left.sine).at_least(abs(right.sine))
            right.turn_columns(self.right, i, is_active)
            left.turn_columns(self.left, i, is_active)
        e[last - 1] = where(is_active, lead.value, e[last - 1])
        return where(is_active, sine.value * doubts.scale * rotations.NOISE, 0)

    def _split_pair(self, turns: Element) -> None:
        """The first two rows, seen from the corner that has the larger entry."""
        items, d, between = self.items, self.diagonal, self.above[0]
        is_turned = abs(d[1]) > abs(d[0])
        big, small = where(is_turned, d[1], d[0]), where(is_turned, d[0], d[1])
        self.doubts.need(abs(big) > self.doubts.scale * 2.0**-100)
        self.doubts.need_sign(abs(big) - abs(small))
        if self.doubts.has_signs:
            self.doubts.need(abs(between) > self.doubts.scale * (_TOLERANCE * 2 * self.side))
        slope, ratio = between / big, small / big
        below, beyond = (abs(big) - abs(small)) / abs(big), abs(ratio) + 1
        near, far = (x.multiply_add(x, slope * slope).sqrt() for x in (below, beyond))
        growth = (near + far) * 0.5
        d[0], d[1] = big * growth, small / growth
        if not (self.left and self.right):
            return
        tangent = (slope / (far + beyond) + slope / (near + below)) * (growth + 1) * 0.5
        cosine = tangent.multiply_add(tangent, 1).sqrt().reciprocal()
        right = Rotation(cosine, tangent * cosine)
        left = Rotation(
            right.sine.multiply_add(slope, cosine) / growth, ratio * right.sine / growth
        )
        for basis, own, other in ((self.left, left, right), (self.right, right, left)):
            chosen = (where(is_turned, a, b) for a, b in zip(other[::-1], own, strict=True))
            Rotation(*chosen).turn_columns(basis, 0, items.number(True, BOOL))
            for k in items.range(0, self.side):
                basis[k, 1] = where(turns, -basis[k, 1], basis[k, 1])

    def finish(self) -> None:
        items, d = self.items, self.diagonal
        for j in items.range(0, self.side):
            if self.right:
                for k in items.range(0, self.side):
                    self.right[k, j] = where(d[j] < 0, -self.right[k, j], self.right[k, j])
            d[j] = abs(d[j])
        rotations.sort(d, self.bases, self.doubts, descending=True)


def svd(items: Items, op: SVD, a: Array, values: Array, *others: Array) -> Element:
    """A wide matrix may ask only for its values."""
    *bases, failed = others
    (rows, columns), side = a.buffer.shape, values.side
    work, doubts = copy_in(items, a, bool(bases), transposed=rows < columns)
    first = None
    if bases and rows >= columns * 11 // 6:
        tall, work = work, items.local(side, side)
        first = triangulate(tall, doubts, work)
    matrix = _Bidiagonal(items, values, doubts)
    down, across = matrix.reduce(work)
    matrix.diagonalise()
    matrix.finish()
    if matrix.left and matrix.right:
        left, right = bases
        set_identity(left)
        for i in items.range(0, side):
            for j in items.range(0, side):
                left[i, j], right[j, i] = matrix.left[i, j], matrix.right[i, j]
        down.undo(left, plainly, side if first else left.buffer.shape[1])
        across.undo(right, across.at, side)
        if first:
            first.undo(left, plainly, left.buffer.shape[1])
    failed[0] = items.number(False, BOOL)
    return doubts.is_sure.value
