"""Memory, and expressions for single elements.

Indexes are polynomials in a nest's axes (`dims.axis`), the graph's int64 scalars, and `Indirect`
indexes that are themselves computed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Placeholder, Shape, Symbol
from numfuse.ir.graph import Node, Value
from numfuse.ir.shapes import at_most, offset_of
from numfuse.ir.types import BOOL, INDEX, OBJECT, Array, DType
from numfuse.loops.ir.layouts import Layout
from numfuse.ops.elementwise import Elementwise
from numfuse.ops.fusible import Pointwise


def machine_dtype(dtype: DType) -> DType:
    """Compiled code knows a Python object only by its position in a table."""
    return INDEX if dtype == OBJECT else dtype


def dtype_of(symbol: Symbol) -> DType:
    return machine_dtype(symbol.dtype) if isinstance(symbol, Value) else INDEX


@dataclass(eq=False)
class Slot:
    """A pointer variable. It holds one array at a time, and no two writable ones overlap."""

    dtype: DType
    size: int | None  # In elements. With None, `Reserve` gives it room at run time.
    writable: bool = True
    home: int | None = None  # The array, of the call's arguments then results, it starts out at.
    constant: Array | None = None
    is_shared: bool = False  # Whether other threads may own the elements that are not written.
    layout: Layout | None = None  # That of an argument whose memory is not C-ordered.

    @property
    def nbytes(self) -> int:
        """0 for a slot of run-time size."""
        return (self.size or 0) * self.dtype.itemsize


@dataclass(frozen=True)
class Place:
    """An element of a slot, which is seen as a C-ordered array of this shape."""

    slot: Slot
    shape: Shape
    index: Shape

    @staticmethod
    def flat(slot: Slot, offset: Dim) -> Place:
        """The element at this offset, whatever the slot's layout."""
        return Place(slot, (0,), (offset,))  # No offset depends on the leading size.

    @functools.cached_property
    def offset(self) -> Dim:
        """In the slot's memory, in elements."""
        if self.slot.layout and self.shape != (0,):
            return self.slot.layout.offset(self.shape, self.index)
        return offset_of(self.shape, self.index)

    @functools.cached_property
    def indirections(self) -> tuple[Indirect, ...]:
        return _indirections(self.index)


class Indirect(Symbol):
    """An int64 expression that is used as an index."""

    def __init__(self, expression: Expression) -> None:
        super().__init__()
        self.expression = expression

    @functools.cached_property
    def axes(self) -> frozenset[int]:
        """Kept, since each step of a search reads at an index that all the earlier ones chose."""
        return frozenset().union(*map(axes_in, dims_in(ordered([self.expression]))))


def _indirections(index: Iterable[Dim]) -> tuple[Indirect, ...]:
    found = (symbol for entry in index for symbol in dims.symbols(entry))
    return tuple(dict.fromkeys(symbol for symbol in found if isinstance(symbol, Indirect)))


class Expression:
    """A node of an acyclic graph. Nodes are shared by identity and never change."""

    dtype: DType
    operands: tuple[Expression, ...] = ()
    origin: Node | None = None  # The operation that it is an element of. Only reports read this.

    def made_by(self, origin: Node | None) -> Expression:
        """Set the origin, unless there is one."""
        self.origin = self.origin or origin
        return self


class Literal(Expression):
    def __init__(self, value: Any, dtype: DType) -> None:
        self.value = value
        self.dtype = dtype


class Scalar(Expression):
    """A value with no axes, which lives in a register."""

    def __init__(self, value: Value) -> None:
        self.value = value
        self.dtype = machine_dtype(value.dtype)


class Position(Expression):
    """An index as a number."""

    def __init__(self, dim: Dim) -> None:
        self.dim = dim
        self.dtype = INDEX
        self.operands = tuple(symbol.expression for symbol in _indirections([dim]))


class Load(Expression):
    def __init__(self, place: Place) -> None:
        self.place = place
        self.dtype = place.slot.dtype
        self.operands = tuple(symbol.expression for symbol in place.indirections)


class Kept(Load):
    """The old contents of the place that is being stored to, which need no store: see `kept.py`."""


class Apply(Expression):
    """An `Elementwise`, `Select`, `Cast` or `Bitcast`."""

    def __init__(self, op: Pointwise, operands: Sequence[Expression], dtype: DType) -> None:
        self.op = op
        self.operands = tuple(operands)
        self.dtype = dtype


def combined(name: str, left: Expression, right: Expression) -> Expression:
    """A binary function whose result has the dtype of its operands."""
    return Apply(Elementwise(name), (left, right), left.dtype)


def negated(condition: Expression) -> Expression:
    return Apply(Elementwise("invert"), [condition], BOOL)


def as_index(expression: Expression) -> Dim:
    return expression.dim if isinstance(expression, Position) else dims.of(Indirect(expression))


def ordered(roots: Iterable[Expression]) -> list[Expression]:
    """Every node once, each after its operands."""
    done: dict[Expression, None] = {}
    pending = list(roots)[::-1]
    while pending:
        missing = [operand for operand in pending[-1].operands if operand not in done]
        if missing:
            pending += reversed(missing)
        else:
            done[pending.pop()] = None
    return list(done)


def loads_in(expressions: Iterable[Expression]) -> list[Place]:
    return [node.place for node in ordered(expressions) if isinstance(node, Load)]


def cost(expression: Expression) -> int:
    """Roughly how many additions this one node is worth."""
    if isinstance(expression, Apply):
        return expression.op.cost
    return 1 if isinstance(expression, Load | Position) else 0


def dims_in(expressions: Iterable[Expression]) -> Iterator[Dim]:
    for expression in expressions:
        if isinstance(expression, Load):
            yield expression.place.offset
        elif isinstance(expression, Position):
            yield expression.dim


def symbols_in(nodes: Sequence[Expression]) -> list[Symbol]:
    """The scalars, axes and indirect indexes that these very nodes mention."""
    found = [symbol for dim in dims_in(nodes) for symbol in dims.symbols(dim)]
    return found + [node.value for node in nodes if isinstance(node, Scalar)]


def axis_symbol(axis: int) -> Symbol:
    (symbol,) = dims.symbols(dims.axis(axis))
    return symbol


def axes_in(dim: Dim) -> set[int]:
    """The axes of the nest along which an index can change."""
    found = set()
    for symbol in dims.symbols(dim):
        if isinstance(symbol, Placeholder):
            found.add(symbol.position)
        elif isinstance(symbol, Indirect):
            found |= symbol.axes
    return found


def stride(dim: Dim, axis: int) -> Dim | None:
    """How much an index grows with each step along an axis, or None if that is not uniform."""
    if any(axis in symbol.axes for symbol in _indirections([dim])):
        return None
    return dims.coefficient(dim, axis_symbol(axis))


def index_range(entry: Dim, sizes: Shape) -> tuple[Dim, Dim] | None:
    """The least and greatest values of an index over a box, if its strides are static."""
    low = high = dims.fill(entry, "i", (0,) * len(sizes))
    for axis, size in enumerate(sizes):
        step = stride(entry, axis)
        if not isinstance(step, int):
            return None
        low, high = low + min(step, 0) * (size - 1), high + max(step, 0) * (size - 1)
    return low, high


def are_apart(first: Place, first_box: Shape, second: Place, second_box: Shape) -> bool:
    """Whether two places of one shape cover ranges that do not overlap, each over its own box."""
    for mine, theirs in zip(first.index, second.index, strict=True):
        a, b = index_range(mine, first_box), index_range(theirs, second_box)
        if a and b and (at_most(a[1] + 1, b[0]) or at_most(b[1] + 1, a[0])):
            return True
    return False


def is_stretch(step: Dim | None) -> bool:
    """Whether a stride is that of an axis which might be broadcast, so that it is usually 1."""
    match () if step is None else dims.terms(step):
        case [(factors, 1)] if factors:  # One for each time that it might be.
            return all(
                isinstance(atom, dims.Application) and atom.name == "min" and atom.left == 1
                for atom in factors
            )
    return False


class Rewriter:
    """Copies expressions with other axes, places, loads or scalars. The rest stays shared."""

    def __init__(
        self,
        axes: Sequence[Dim] | None = None,
        move: Callable[[Place], Place] = lambda place: place,
        forward: Callable[[Place], Expression | None] = lambda place: None,
        scalars: Mapping[Symbol, Expression] | None = None,
    ) -> None:
        self._scalars = scalars or {}
        self._axes = axes
        self._move = move
        self._forward = forward
        self._copies: dict[Expression, Expression] = {}
        self._indirections: dict[Symbol, Dim | None] = {}

    def expression(self, root: Expression) -> Expression:
        for node in ordered([root]):
            if node not in self._copies:
                self._copies[node] = self._copy(node).made_by(node.origin)
        return self._copies[root]

    def place(self, place: Place) -> Place:
        moved = self._move(place)
        index = tuple(map(self.dim, moved.index))
        return moved if index == moved.index else Place(moved.slot, moved.shape, index)

    def dim(self, dim: Dim) -> Dim:
        if self._axes is None and not self._scalars and not _indirections([dim]):
            return dim
        return dims.substitute(dim, self._replacement)

    def _replacement(self, symbol: Symbol) -> Dim | None:
        if isinstance(symbol, Placeholder) and self._axes is not None:
            return self._axes[symbol.position]
        if symbol in self._scalars and symbol not in self._indirections:
            self._indirections[symbol] = as_index(self._scalars[symbol])
        if isinstance(symbol, Indirect) and symbol not in self._indirections:
            copy = self._copies.get(symbol.expression) or self.expression(symbol.expression)
            is_same = copy is symbol.expression
            self._indirections[symbol] = None if is_same else dims.of(Indirect(copy))
        return self._indirections.get(symbol)

    def _copy(self, node: Expression) -> Expression:
        if isinstance(node, Load):
            place = self.place(node.place)
            return self._forward(place) or (node if place is node.place else type(node)(place))
        if isinstance(node, Position):
            dim = self.dim(node.dim)
            return node if dim == node.dim else Position(dim)
        if isinstance(node, Apply):
            operands = tuple(self._copies[operand] for operand in node.operands)
            return node if operands == node.operands else Apply(node.op, operands, node.dtype)
        return self._scalars.get(node.value, node) if isinstance(node, Scalar) else node
