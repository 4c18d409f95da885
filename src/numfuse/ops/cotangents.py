"""The running sum of a value's cotangent, to which a read of a few elements adds only those."""

from __future__ import annotations

from dataclasses import dataclass

from numfuse.ir.graph import Value
from numfuse.ir.types import ArrayType
from numfuse.ops import build
from numfuse.ops.indexing import Scatter
from numfuse.ops.tools import drop_axes, fit, without_axes
from numfuse.ops.views import View, Window, boxes

_MOST_COMPARED = 16  # Proving that pieces are disjoint is quadratic in their number.


@dataclass(frozen=True)
class _Piece:
    value: Value
    window: Window
    box: boxes.Box | None

    def avoids(self, other: _Piece) -> bool:
        return bool(self.box and other.box and any(map(boxes.Span.avoids, self.box, other.box)))


class Cotangent:
    """Starts as a symbolic zero. Sparse terms wait for a dense one to be added to in place."""

    def __init__(self, type: ArrayType) -> None:
        self.type = type
        self._dense: Value | None = None
        self._cleared: Window | None = None  # Counts as zero, whatever `_dense` holds there.
        self._pieces: list[_Piece] = []
        self._scatters: list[tuple[Value, ...]] = []

    @property
    def is_zero(self) -> bool:
        return not (self._dense or self._pieces or self._scatters)

    @property
    def is_dense(self) -> bool:
        return self._dense is not None

    def add(self, term: Value) -> None:
        term = fit(term, self.type.shape)
        self._clear()
        self._dense = build.add(self._dense, term) if self._dense else term
        self._settle()

    def add_except(self, term: Value, window: Window) -> None:
        """Add all of `term` but a window, which `a[i] += x` is about to fill again."""
        if self.is_zero:
            self._dense, self._cleared = term, window
        else:
            zeros = build.zeros(self.type.with_shape(window.shape))
            self.add(build.update(term, window, zeros))

    def add_window(self, term: Value, window: Window) -> None:
        repeated = window.repeated_axes
        summed = [axis for axis in repeated if window.shape[axis] != 1]
        term = build.reduce("add", term, summed)
        term = drop_axes(term, [axis for axis, size in enumerate(term.shape) if size == 1])
        window = without_axes(window, repeated)
        box = boxes.box_of(window)
        if box is not None and boxes.covers(window, self.type.shape):
            self.add(boxes.arrange(term, box))
        elif self._cleared and window == _squeezed(self._cleared):
            self._cleared = None
            if self._dense and not _is_read(term, self._dense, window):
                self._write(window, term, "set")
        else:
            self._pieces.append(_Piece(term, window, box))
            self._settle()

    def add_scattered(self, term: Value, *indexes: Value) -> None:
        self._scatters.append((term, *indexes))
        self._settle()

    def take(self) -> Value:
        """The sum so far, which then starts again from zero."""
        if not self._dense:
            self._assemble()
        self._clear()
        self._settle()
        assert self._dense
        total, self._dense = self._dense, None
        return total

    def _assemble(self) -> None:
        pieces, self._pieces = self._pieces, []
        found = [piece.box for piece in pieces if piece.box is not None]
        if len(found) == len(pieces) and (tiling := boxes.tiling(found, self.type.shape)):
            axis, order = tiling
            parts = [boxes.arrange(pieces[at].value, found[at]) for at in order]
            self._dense = build.concatenate(parts, axis)
            return
        self._dense = build.zeros(self.type)
        for at, piece in enumerate(pieces):
            alone = piece.box and at < _MOST_COMPARED and all(map(piece.avoids, pieces[:at]))
            self._write(piece.window, piece.value, "set" if alone else "add")

    def _settle(self) -> None:
        if not self._dense or not (self._pieces or self._scatters):
            return
        self._clear()
        for piece in self._pieces:
            self._write(piece.window, piece.value, "add")
        for operands in self._scatters:
            self._dense = Scatter("add")(self._dense, *operands)
        self._pieces, self._scatters = [], []

    def _clear(self) -> None:
        if window := self._cleared:
            self._cleared = None
            self._write(window, build.zeros(self.type.with_shape(window.shape)), "set")

    def _write(self, window: Window, term: Value, combine: str) -> None:
        assert self._dense
        written = build.update(_unpopped(self._dense), window, term, combine)
        self._dense = fit(written, self.type.shape)


def _squeezed(window: Window) -> Window:
    return without_axes(window, window.repeated_axes)


def _is_read(term: Value, base: Value, window: Window) -> bool:
    node = term.producer
    return bool(node and node.op == View(window.shape, window.index) and node.operands == (base,))


def _unpopped(value: Value) -> Value:
    """The stack that `value` is the bottom of. Writing to that and popping after copies nothing."""
    if (view := build.as_view(value)) and value.ndim and not isinstance(value.shape[0], int):
        stack, window = view
        if window.is_whole(value.shape) and stack.shape[1:] == value.shape[1:]:
            return stack
    return value
