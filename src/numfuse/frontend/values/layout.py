"""NumPy's rules for strides, which decide whether a reshape is a view or a copy."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from numfuse.frontend.trace import active
from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape, Symbol
from numfuse.ir.strides import regrouped

_TYPICAL_SIZE = 2**31 - 1


def _magnitude(stride: Dim) -> int:
    """A number that orders strides, taking run-time sizes to be large."""
    if isinstance(stride, int):
        return abs(stride)
    known = trace.typical_strides if (trace := active()) else {}
    typical = dims.substitute(stride, lambda symbol: known.get(symbol, _TYPICAL_SIZE))
    assert isinstance(typical, int)
    return abs(typical)


def typical_strides(strides: Shape, actual: Sequence[int]) -> Iterator[tuple[Symbol, int]]:
    """Numbers for an input's run-time strides, in the order of the actual ones.

    Where no fixed stride bounds one, it is so long that no slice of a finer axis steps further.
    """
    fixed = max((abs(stride) for stride in strides if isinstance(stride, int)), default=0)
    ranks = sorted(set(map(abs, actual)))
    for stride, length in zip(strides, map(abs, actual), strict=True):
        scale = _TYPICAL_SIZE ** (2 * ranks.index(length)) if length > fixed else 1
        yield from ((symbol, length * scale) for symbol in dims.symbols(stride))


def dense_strides(shape: Shape, itemsize: int, order: Sequence[int] | None = None) -> Shape:
    """The strides in bytes of a new array whose axes lie in memory in `order`, outermost first."""
    strides: list[Dim] = [0] * len(shape)
    stride: Dim = itemsize
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = stride
        stride = stride * (shape[axis] or 1)
    return tuple(strides)


def is_dense(shape: Shape, strides: Shape, itemsize: int, order: Sequence[int]) -> bool:
    wanted = dense_strides(shape, itemsize, order)
    triples = zip(shape, strides, wanted, strict=True)
    return 0 in shape or all(size == 1 or actual == dense for size, actual, dense in triples)


def memory_order(ndim: int, operands: Sequence[tuple[Shape, Shape]]) -> tuple[int, ...]:
    """The order that NumPy gives the result of operands with these shapes and strides.

    An axis moves inside another only if every operand that runs along both agrees. Operands are
    aligned at their last axes.
    """
    tables = [
        [0] * (ndim - len(shape))
        + [0 if size == 1 else _magnitude(step) for size, step in zip(shape, strides, strict=True)]
        for shape, strides in operands
        if len(shape) > 1
    ]
    inner_first: list[int] = []
    for axis in reversed(range(ndim)):
        place = len(inner_first)
        for position in reversed(range(len(inner_first))):
            other = inner_first[position]
            votes = [table[axis] < table[other] for table in tables if table[axis] and table[other]]
            if votes and not all(votes):
                break
            if votes:
                place = position
        inner_first.insert(place, axis)
    return tuple(reversed(inner_first))


def reshaped_strides(shape: Shape, strides: Shape, new: Shape, itemsize: int) -> Shape | None:
    """The strides of the reshaped array in C order, or None if NumPy would have to copy."""
    if 0 in shape or is_dense(shape, strides, itemsize, range(len(shape))):
        return dense_strides(new, itemsize)
    return regrouped(shape, strides, new, itemsize)
