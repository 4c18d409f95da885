"""Householder reflections with LAPACK's signs, and the QR factorisation that they make."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numfuse.backends.codegen.routines.function import Size
from numfuse.backends.codegen.routines.small.items import Array, Element, Items, Variable, where
from numfuse.ir.types import BOOL
from numfuse.ops.factorisations import QR, REAL

BLUR = 2.0**-30  # A smaller share of the entries' size has no reliable sign.


class Doubts:
    """Whether rounding could have turned any choice so far. Choices matter if signs are seen."""

    def __init__(self, size: Element, side: int, has_signs: bool) -> None:
        """`size` is the sum of the entries' magnitudes."""
        self.has_signs = has_signs
        self.scale = size * (1 / side)
        # Squares are then in range, and nothing is NaN.
        self.is_sure = Variable((size < 2.0**200) & (size > 2.0**-200))

    def need(self, holds: Element, matters: Element | None = None) -> None:
        self.is_sure.value &= holds if matters is None else holds | ~matters

    def need_sign(self, number: Element, matters: Element | None = None) -> None:
        if self.has_signs:
            self.need(abs(number) > self.scale * BLUR, matters)


def copy_in(
    items: Items, a: Array, has_signs: bool, transposed: bool = False
) -> tuple[Array, Doubts]:
    rows, columns = a.buffer.shape
    work = items.local(columns, rows) if transposed else items.local(rows, columns)
    size = Variable(items.number(0))
    for i in items.range(0, rows):
        for j in items.range(0, columns):
            work[(j, i) if transposed else (i, j)] = a[i, j]
            size.value += abs(a[i, j])
    return work, Doubts(size.value, max(rows, columns), has_signs)


class Reflections:
    """Each clears column `k` of a matrix below row `k + shift`, and leaves its mirror there.

    If `transposed`, they clear rows.
    """

    def __init__(
        self, work: Array, doubts: Doubts, shift: int = 0, transposed: bool = False
    ) -> None:
        self.items, self.work, self.doubts, self.shift = work.items, work, doubts, shift
        self.transposed = transposed
        self.rows, self.columns = work.buffer.shape[:: -1 if transposed else 1]
        self.count = max(min(self.columns, self.rows - shift - 1), 0)
        self.scales = self.items.local(self.count)
        self.is_exact = Variable(self.items.number(True, BOOL))  # None has changed anything yet.

    def at(self, i: Size, j: Size) -> tuple[Size, Size]:
        return (j, i) if self.transposed else (i, j)

    def make(self, k: Size) -> Element:
        """Gives what is left of the column: its new first entry."""
        items, work, top = self.items, self.work, k + self.shift
        first, squares, sizes = work[self.at(top, k)], *(Variable(items.number(0)) for _ in "ab")
        for i in items.range(top + 1, self.rows):
            entry = work[self.at(i, k)]
            squares.value = entry.multiply_add(entry, squares.value)
            sizes.value += abs(entry)
        is_done = squares.value < 2.0**-900
        self.is_exact.value &= sizes.value.equals(0)
        self.doubts.need_sign(first)
        self.doubts.need_sign(sizes.value, ~self.is_exact.value)
        image = -first.multiply_add(first, squares.value).sqrt().copysign(first)
        self.scales[k] = where(is_done, 0, (image - first) / image)
        shrink = where(is_done, 0, (first - image).reciprocal())
        work[self.at(top, k)] = items.number(1)
        for i in items.range(top + 1, self.rows):
            work[self.at(i, k)] *= shrink
        return where(is_done, first, image)

    def along(self, k: Size, entry: Callable[..., Element]) -> Element:
        """The dot product with a mirror."""
        pair = lambda i: (entry(i), self.work[self.at(i, k)])  # noqa: E731
        return self.items.dot(k + self.shift, self.rows, pair, REAL)

    def apply(
        self, k: Size, to: Array, place: Callable[[Size, Size], Any], first: Size, stop: Size
    ) -> None:
        """Reflect some columns of a matrix, whose entry `(i, j)` is at `place(i, j)`."""
        for j in self.items.range(first, stop):
            loss = -self.scales[k] * self.along(k, lambda i, j=j: to[place(i, j)])
            for i in self.items.range(k + self.shift, self.rows):
                to[place(i, j)] = loss.multiply_add(self.work[self.at(i, k)], to[place(i, j)])

    def clear(self, k: Size) -> Element:
        """As `make`, and reflect the later columns too."""
        left = self.make(k)
        self.apply(k, self.work, self.at, k + 1, self.columns)
        return left

    def undo(self, to: Array, place: Callable[[Size, Size], Any], columns: int) -> None:
        """Multiply a matrix by the product of them all."""
        for k in self.items.range(0, self.count, backwards=True):
            self.apply(k, to, place, 0, columns)


def plainly(i: Size, j: Size) -> tuple[Size, Size]:
    return i, j


def set_identity(matrix: Array) -> None:
    items, (rows, columns) = matrix.items, matrix.buffer.shape
    for at in items.range(0, rows * columns):
        matrix[at] = items.number(0)
    for i in items.range(0, min(rows, columns)):
        matrix[i, i] = items.number(1)


def triangulate(work: Array, doubts: Doubts, r: Array) -> Reflections:
    items, mirrors = work.items, Reflections(work, doubts)
    for at in items.range(0, r.buffer.size):
        r[at] = items.number(0)
    for k in items.range(0, mirrors.count):
        r[k, k] = mirrors.clear(k)
    if mirrors.count < mirrors.columns:
        r[mirrors.count, mirrors.count] = work[mirrors.count, mirrors.count]
    for i in items.range(0, min(work.buffer.shape)):
        for j in items.range(i + 1, mirrors.columns):
            r[i, j] = work[i, j]
    return mirrors


def qr(items: Items, op: QR, a: Array, r: Array, q: Array | None = None) -> Element:
    work, doubts = copy_in(items, a, has_signs=True)
    mirrors = triangulate(work, doubts, r)
    if q:
        set_identity(q)
        mirrors.undo(q, plainly, q.buffer.shape[1])
    return doubts.is_sure.value
