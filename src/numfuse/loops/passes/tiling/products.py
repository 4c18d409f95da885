"""A matrix product over one set of axes, (batch..., row, column, depth), so it is easy to cut."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape
from numfuse.ir.graph import Node
from numfuse.ir.shapes import offset_of
from numfuse.loops.ir.expressions import Expression, Load, Place, Rewriter, combined, stride
from numfuse.loops.ir.program import Kernel, Nest, Origin, Product, Step, Store
from numfuse.loops.ir.reasons import StoreReason

_PACKED, _GATHERED = 1, 3  # The price of an element: packed along its rows, and across them.


def axes_of(sizes: Sequence[Dim]) -> list[Dim]:
    return [dims.axis(axis) for axis in range(len(sizes))]


def dense(sizes: Shape) -> Dim:
    """The position of each point of a box, in C order."""
    return offset_of(sizes, [0 if n == 1 else dims.axis(at) for at, n in enumerate(sizes)])


def moved(place: Place, axes: Sequence[Dim]) -> Place:
    return Place.flat(place.slot, dims.fill(place.offset, "i", tuple(axes)))


@dataclass(frozen=True)
class Contraction:
    sizes: Shape
    operands: tuple[Place, Place]
    output: Place
    epilogue: Nest | None
    origin: Node | None

    @staticmethod
    def of(product: Product) -> Contraction:
        sizes = (*product.shape, product.depth)
        *batch, row, column, inner = axes_of(sizes)
        left = moved(product.left, [*batch, row, inner])
        right = moved(product.right, [*batch, inner, column])
        return Contraction(sizes, (left, right), product.output, product.epilogue, product.origin)

    @property
    def is_symmetric(self) -> bool:
        """Whether the operands are each other's transposes."""
        (left, right), (*batch, row, column, inner) = self.operands, axes_of(self.sizes)
        mirrored = moved(left, [*batch, column, row, inner])
        is_square = self.sizes[-3] == self.sizes[-2] != 1
        return is_square and left.slot is right.slot and mirrored.offset == right.offset

    def part(self, starts: Shape, sizes: Shape) -> Contraction:
        axes = [axis + start for axis, start in zip(axes_of(sizes), starts, strict=True)]
        left, right = (moved(place, axes) for place in self.operands)
        epilogue = self.epilogue and self.epilogue.rewritten(Rewriter(axes), sizes[:-1])
        return Contraction(sizes, (left, right), moved(self.output, axes), epilogue, self.origin)

    def transposed(self) -> Contraction:
        """The same computation, as `c.T = b.T @ a.T`."""
        *batch, row, column, inner = axes_of(self.sizes)
        axes = [*batch, column, row, inner]
        right, left, output = (moved(place, axes) for place in (*self.operands, self.output))
        *stack, rows, columns, depth = self.sizes
        assert not self.epilogue
        return Contraction((*stack, columns, rows, depth), (left, right), output, None, self.origin)

    def packing(self) -> Dim:
        """The price of preparing the operands. The left one's contiguous rows need none."""
        (left, right), depth = self.operands, len(self.sizes) - 1
        row = 0 if stride(left.offset, depth) == 1 else _GATHERED
        column = _PACKED if stride(right.offset, depth - 1) == 1 else _GATHERED
        return (row * self.sizes[-3] + column * self.sizes[-2]) * self.sizes[-1]

    def product(self, is_triangle: bool = False) -> Product:
        *batch, first, second, _ = axes_of(self.sizes)
        left = moved(self.operands[0], [*batch, first, 0, second])
        right = moved(self.operands[1], [*batch, 0, second, first])
        result = self.output.slot, self.epilogue, self.output.offset
        whole = Product(self.sizes[:-1], self.sizes[-1], left, right, *result, self.origin)
        return replace(whole, is_triangle=is_triangle)

    def store(self, left: Expression, right: Expression, place: Place) -> Store:
        term = combined("multiply", left, right).made_by(self.origin)
        return Store(place, term, "add", origin=Origin(self.origin, StoreReason.REDUCTION))

    def nest(self) -> Nest:
        """Without the epilogue."""
        store = self.store(Load(self.operands[0]), Load(self.operands[1]), self.output)
        return Nest(self.sizes, (store,), frozenset([len(self.sizes) - 1]))

    def finish(self) -> list[Step]:
        """The epilogue, as a step of its own."""
        return [Kernel((self.epilogue,))] if self.epilogue else []
