"""The geometry of windows: what they cover, and when two steps amount to one."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from numfuse.ir import dims
from numfuse.ir.dims import Application, Dim, Placeholder, Shape
from numfuse.ir.shapes import offset_of
from numfuse.ops.build import splitting_window
from numfuse.ops.views import Window


def used_axes(index: Shape) -> list[int]:
    """The axes of a view that move through its base, outermost in memory first."""
    symbols = (symbol for entry in index for symbol in dims.symbols(entry))
    return list(dict.fromkeys(item.position for item in symbols if isinstance(item, Placeholder)))


def canonical(shape: Shape, index: Shape) -> Window:
    """As `Window.of`, and without the stretching of a size that has turned out to fit already."""
    window = Window.of(shape, index)
    if not any(isinstance(atom, Application) for entry in index for atom in dims.atoms(entry)):
        return window
    entries = list(window.index)
    for axis, size in enumerate(shape):
        for at, step in enumerate(window.steps(axis)):
            if not isinstance(step, int) and _is_one_if_used(step, size):
                entries[at] += (1 - step) * dims.axis(axis)
    return Window(shape, tuple(entries))


def _is_one_if_used(step: Dim, size: Dim) -> bool:
    """Whether a step is 1 wherever an axis of this size has a second element."""
    if step == dims.minimum(size - 1, 1):
        return True
    match dims.as_atom(step), dims.as_atom(size):
        case Application("min", 1, last), Application("max", 0, length):
            return dims.nonnegative(last + 1 - length)
        case Application("min", 1, last), _:
            return dims.nonnegative(last + 1 - size)
    return False


def spreading(shape: Shape, axes: Sequence[int]) -> Window:
    """The way back from `Window.transposing`, which repeats along the axes that were left out."""
    return Window.of(shape, [dims.axis(at) for at in axes])


def lies_inside(window: Window, base: Shape) -> bool:
    """Whether the window is valid, whatever the checks before it find."""
    return all(map(dims.nonnegative, window.shape)) and window.stays_inside(base)


def has_elements(shape: Shape) -> bool:
    return all(dims.nonnegative(size - 1) for size in shape)


def are_disjoint(first: Window, second: Window) -> bool:
    pairs = zip(first.at(first.any_position()), second.at(second.any_position()), strict=True)
    return any(dims.nonnegative(a - b - 1) or dims.nonnegative(b - a - 1) for a, b in pairs)


def is_reshape(window: Window, base: Shape) -> bool:
    """Whether the window lists all the elements of its base, in order."""
    return window == splitting_window(base, window.shape)


def reshaped(window: Window, shape: Shape) -> Window | None:
    """The window followed by a reshape, if that is affine."""
    if not window.index:
        return Window(shape, ())
    sizes: list[Dim] = []
    innermost: list[int] = []  # For each run of axes that merge, its last.
    for axis, size in enumerate(window.shape):
        if size == 1:
            continue
        across = tuple(size * step for step in window.steps(axis))
        if innermost and window.steps(innermost[-1]) == across:
            sizes[-1], innermost[-1] = sizes[-1] * size, axis
        else:
            sizes.append(size)
            innermost.append(axis)
    split = splitting_window(tuple(sizes), shape)
    if split is None:
        return None
    runs = dict(zip(innermost, split.index, strict=True))
    return Window(shape, window.at([runs.get(axis, 0) for axis in range(len(window.shape))]))


def through_reshape(window: Window, shape: Shape, source: Shape) -> Window | None:
    """A window on `source` reshaped to `shape`, as one on `source`, if that needs no division."""
    position = window.any_position()
    offset = offset_of(shape, window.at(position))
    index: list[Dim] = []
    for size in reversed(source[1:]):
        outer = _quotient(offset, size)
        if any(isinstance(atom, Application) for atom in dims.atoms(outer)):
            return None
        index.insert(0, offset - outer * size)
        offset = outer
    axes = dict(zip(map(dims.as_atom, position), map(dims.axis, itertools.count()), strict=False))
    index = [dims.substitute(entry, axes.get) for entry in (offset, *index)]
    return Window.of(window.shape, index) if source else None


def _quotient(offset: Dim, size: Dim) -> Dim:
    constant = dict(dims.terms(offset)).get((), 0)
    whole = dims.floordiv(constant, size) if isinstance(size, int) else 0
    return whole + dims.floordiv(offset - whole * size, size)
