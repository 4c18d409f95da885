"""What an operation says about itself in order to become a loop, fused with its neighbours.

Above all it says how *one element* of its result is computed from elements of its operands. For a
transpose of `x`, that is

    def element(self, elements, node, index):
        row, column = index
        return elements.at(node.operands[0], (column, row))

`elements.at` loads from `x` if `x` is stored, and otherwise asks the operation that makes `x` for
that element, which is all there is to producer-consumer fusion. The CPU, C and CUDA back ends
compile the resulting expression, and the cost reports count it.

`cone` and `reads` tell `loops.lowering.fusion` what that costs, so that it can choose what to
store.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

from numfuse.ir.dims import Dim, Shape
from numfuse.ir.graph import Node, Primitive, Value
from numfuse.ir.types import DType

E = TypeVar("E")  # An expression for one element. Only the loop IR looks inside it.


class Elements(Protocol[E]):
    """The expressions that an `element` rule can build. An index is a `Dim` for each axis."""

    def at(self, value: Value, index: Sequence[Dim]) -> E:
        """An element of an operand."""

    def reshaped(self, value: Value, shape: Shape, index: Shape) -> E:
        """An element of an operand that is seen, in C order, with another shape."""

    def indexes(self, values: Sequence[Value], index: Shape) -> Shape:
        """An element of each int64 operand, for use in an index."""

    def position(self, dim: Dim) -> E:
        """An entry of an index, as an int64."""

    def literal(self, value: Any, dtype: DType) -> E:
        """A constant."""

    def apply(self, op: Pointwise, operands: Sequence[E], dtype: DType, origin: Node) -> E:
        """An `Elementwise`, `Select`, `Cast` or `Bitcast`, which reports charge to `origin`."""

    def either(self, gap: Dim, before: Callable[[], E], after: Callable[[], E]) -> E:
        """`before()` where `gap` is negative, else `after()`: see `loops.lowering.pieces`."""


class Cone(NamedTuple):
    """An upper bound on the expression that an unstored value stands for."""

    cost: int = 0  # In additions.
    loads: int = 1  # Of arrays that are not broadcast.
    depth: int = 0
    copies: int = 1  # How often unrolled reductions repeat its leaves.
    flat: bool = True  # Needs only an element's C-order position, not its coordinates.
    joins: int = 0

    def times(self, count: int) -> Cone:
        """The cone of so many such terms, written out, each at coordinates of its own."""
        cost, loads, copies = (each * count for each in (self.cost, self.loads, self.copies))
        return self._replace(cost=cost, loads=loads, copies=copies, flat=False)


class Read(NamedTuple):
    """How a node reads one of its operands."""

    value: Value
    # Reads with equal paths take the same elements. None is the result's own position.
    path: Hashable = None
    repeated: bool = False  # An element goes into several of the result's.
    in_memory: bool = False  # By something that can follow strides but cannot compute.
    straight: bool = False  # Each coordinate follows one axis of the result, statically.


class Fusible(Primitive):
    """An operation that becomes a loop nest, into which the making of its operands can fuse."""

    is_free: ClassVar[bool] = False  # An element takes no work, so storing the result never pays.

    def element(self, elements: Elements[E], node: Node, index: Shape) -> E:
        """The element of the result at this index."""
        raise NotImplementedError(f"{type(node.op).__name__} has no lowering to loops")

    def cone(self, node: Node, below: Cone) -> Cone | None:
        """The result's cone, given that of all the operands. With None it is always stored."""
        return below if self.is_free else None

    def reads(self, node: Node) -> Iterator[Read]:
        """By default each element of an operand is read about once, in no known order."""
        return (Read(operand, (node, at)) for at, operand in enumerate(node.inputs))

    def is_prefix(self, node: Node) -> bool:
        """Whether the result is the leading elements of the first operand, in C order."""
        return False


class Pointwise(Fusible):
    """An operation on each element alone, whose operands all have the shape of its result."""

    is_pointwise = True

    @property
    def cost(self) -> int:
        """Roughly how many additions one element is worth."""
        return 1

    def element(self, elements: Elements[E], node: Node, index: Shape) -> E:
        operands = [elements.at(operand, index) for operand in node.operands]
        return elements.apply(self, operands, node.result.dtype, node)

    def cone(self, node: Node, below: Cone) -> Cone:
        return below._replace(cost=below.cost + self.cost)

    def reads(self, node: Node) -> Iterator[Read]:
        return (Read(operand, straight=True) for operand in node.operands)

    @property
    def is_cheap(self) -> bool:
        return self.cost <= 1


class Modification(Fusible):
    """Writes its second operand into its first: each element is "set", or else combined."""

    updates_base = True

    combine: str

    @property
    def may_collide(self) -> bool:
        """Whether two elements may have one target, so that they must be written in order."""
        return True

    def target(self, elements: Elements[E], node: Node, index: Shape) -> Shape:
        """Where in the first operand this element of the second goes."""
        raise NotImplementedError
