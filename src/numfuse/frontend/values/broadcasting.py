"""NumPy's broadcasting, for sizes that may be known only at run time."""

from __future__ import annotations

from collections.abc import Sequence

from numfuse.frontend.values.convert import equal, require, shape_template
from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape
from numfuse.ir.graph import Value
from numfuse.ops import build
from numfuse.ops.views import Window


def _fits(size: Dim, target: Dim) -> Value:
    return build.any_of(equal(size, target), equal(size, 1))


def broadcast_shape(
    shapes: Sequence[Shape], kind: type[Exception] = ValueError, what: str = "operands"
) -> Shape:
    if len(set(shapes)) == 1:
        return shapes[0]
    joint: list[Dim] = []
    conditions = []
    for axis in range(-max(map(len, shapes), default=0), 0):
        sizes = [shape[axis] for shape in shapes if len(shape) >= -axis and shape[axis] != 1]
        size, *others = sorted(dict.fromkeys(sizes or [1]), key=lambda n: not isinstance(n, int))
        for other in others:
            if not isinstance(size, int) and not dims.nonnegative(size - 2):
                chosen = build.select(equal(size, 1), other, size)
                chosen.low = 0
                size = chosen.dim
            conditions.append(_fits(other, size))
        joint.append(size)
    if conditions:
        shown = " ".join(map(shape_template, shapes))
        message = f"{what} could not be broadcast together with shapes {shown}"
        require(build.all_of(*conditions), kind, message, *(n for shape in shapes for n in shape))
    return tuple(joint)


def stretching(shape: Shape, target: Shape) -> Window:
    """The window that broadcasts `shape` to `target`, which it is known to fit."""
    index: list[Dim] = []
    for axis, size in enumerate(shape, len(target) - len(shape)):
        # A size that is not the target's may still turn out to be. If not, it is 1.
        step = 1 if size == target[axis] else dims.minimum(size - 1, 1)
        index.append(step * dims.axis(axis) if axis >= 0 else 0)
    return Window.of(target, index)


def broadcast_together(values: Sequence[Value]) -> list[Value]:
    shape = broadcast_shape([value.shape for value in values])
    return [stretch(value, shape) for value in values]


def stretch(value: Value, shape: Shape) -> Value:
    return value if value.shape == shape else build.view(value, stretching(value.shape, shape))


def checked_stretching(shape: Shape, target: Shape) -> Window:
    """As `stretching`, but checked. Extra leading axes of size 1 are dropped, as in assignment."""
    extra = max(len(shape) - len(target), 0)
    conditions = [equal(size, 1) for size in shape[:extra]]
    conditions += [_fits(a, b) for a, b in zip(shape[::-1], target[::-1], strict=False)]
    message = "could not broadcast input array from shape {} into shape {}"
    message = message.format(shape_template(shape), shape_template(target))
    require(build.all_of(*conditions), ValueError, message, *shape, *target)
    kept = stretching(shape[extra:], target)
    return Window(target, (0,) * extra + kept.index)


def broadcast_into(value: Value, shape: Shape) -> Value:
    if value.shape == shape:
        return value
    return build.view(value, checked_stretching(value.shape, shape))
