"""Arithmetic on strides, which may be symbolic. They count `unit` to an element."""

from __future__ import annotations

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape


def regrouped(shape: Shape, strides: Shape, new: Shape, unit: int) -> Shape | None:
    """The strides that give the same elements, in C order, a new shape, if any are known to."""
    # Runs of axes that are evenly spaced can be cut anywhere, but no new axis may span two.
    runs: list[tuple[Dim, Dim]] = []
    for size, stride in zip(shape, strides, strict=True):
        if size != 1 and runs and runs[-1][1] == size * stride:
            runs[-1] = (runs[-1][0] * size, stride)
        elif size != 1:
            runs.append((size, stride))
    if len(runs) == 1:
        inner = (dims.product(size or 1 for size in new[at + 1 :]) for at in range(len(new)))
        return tuple(runs[0][1] * count for count in inner)
    found: list[Dim] = []
    left: Dim | None = 1
    step: Dim = unit
    for size in reversed(new):
        if left == 1 and size != 1:
            if not runs:
                return None
            left, step = runs.pop()
        if left is None or (left := dims.exact_quotient(left, size)) is None:
            return None
        found.append(step)
        step = step * size
    return tuple(reversed(found))


def may_repeat(shape: tuple[int, ...], strides: tuple[int, ...], unit: int) -> bool:
    """False if no two elements share memory, since each axis steps over all the finer ones."""
    reach = unit
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += max(size - 1, 0) * stride
    return False
