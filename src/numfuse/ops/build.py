"""Shorthand for emitting operations. Each function skips a node that would change nothing."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias

import numpy as np

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Expr, Shape
from numfuse.ir.graph import Node, Region, Value, building, current_region, emit
from numfuse.ir.types import BOOL, INDEX, Array, ArrayType, DType, arithmetic_dtype, is_bfloat16
from numfuse.ops.control import If, Loop, index_parameter
from numfuse.ops.effects import Check
from numfuse.ops.elementwise import Cast, Elementwise, Select
from numfuse.ops.indexing import Gather
from numfuse.ops.reductions import Reduce
from numfuse.ops.sources import Constant, DimValue, Iota
from numfuse.ops.views import Concatenate, Reshape, Update, View, Window

Operand: TypeAlias = Value | Expr | complex


def constant(value: Any, dtype: DType | None = None) -> Value:
    return Constant(np.array(value, dtype, order="C"))()


def as_view(value: Value) -> tuple[Value, Window] | None:
    """The base and the window, if the value is a view."""
    node = value.producer
    return (node.operands[0], node.op.window) if node and isinstance(node.op, View) else None


def unreshaped(value: Value) -> Value:
    """What the value is a reshape of, or else itself."""
    node = value.producer
    return node.operands[0] if node and isinstance(node.op, Reshape) else value


def known(value: Value) -> Array | None:
    """The contents of a constant, or the one element that a broadcast constant repeats."""
    node = value.producer
    if node and node.operands and node.op.is_generated:
        node = node.operands[0].producer
    return node.op.contents if node else None


def dim_value(dim: Dim) -> Value:
    if isinstance(dim, int):
        return constant(dim, INDEX)
    atom = dims.as_atom(dim)
    return atom if isinstance(atom, Value) else DimValue(dim)()


def full(shape: Shape, element: Any, dtype: DType) -> Value:
    return broadcast(constant(element, dtype), shape)


def zeros(type: ArrayType) -> Value:
    return full(type.shape, 0, type.dtype)


def iota(shape: Shape, axis: int) -> Value:
    """Each element's coordinate along `axis`."""
    return view(Iota(shape[axis])(), Window.of(shape, [dims.axis(axis)]))


def can_read_again(view: Node) -> bool:
    """Whether the base of an earlier view can be read here at no cost.

    If it has been updated since, a second read would keep that update from being made in place.
    """
    (base,), region = view.operands, current_region()
    if not base.ndim or dims.nonnegative(view.result.type.size - base.type.size):
        return True
    if view.result.region is not region:  # The loop that is being built may carry the base.
        return False
    for node in itertools.islice(reversed(region.nodes), 200):  # Keeps passes linear.
        if node is view:
            return True
        writes = node.regions or node.op.updates_base
        if writes and base in (node.uses if node.regions else node.operands[:1]):
            return False
    return False


def view(base: Value, window: Window) -> Value:
    if base.producer and (inner := as_view(base)) and can_read_again(base.producer):
        base, window = inner[0], inner[1].then(window)
    return base if window.is_whole(base.shape) else View(window.shape, window.index)(base)


def update(base: Value, window: Window, new: Value, combine: str = "set") -> Value:
    if window.is_whole(base.shape):
        return new if combine == "set" else apply(combine, base, new)
    return Update(window.shape, window.index, combine)(base, new)


def broadcast(operand: Value, shape: Shape, axes: Sequence[int] | None = None) -> Value:
    """Repeat `operand`, whose axes become `axes` (by default the last) and may have size 1."""
    if axes is None:
        axes = range(len(shape) - operand.ndim, len(shape))
    pairs = zip(axes, operand.shape, strict=True)
    return view(operand, Window.of(shape, [0 if n == 1 else dims.axis(at) for at, n in pairs]))


def transpose(operand: Value, order: Sequence[int]) -> Value:
    return view(operand, Window.transposing(operand.shape, order))


def move_axis(operand: Value, source: int, destination: int) -> Value:
    order = [axis for axis in range(operand.ndim) if axis != source]
    order.insert(destination, source)
    return transpose(operand, order)


def slice_window(shape: Shape, axis: int, start: Dim, size: Dim, step: Dim = 1) -> Window:
    index: list[Dim] = [dims.axis(at) for at in range(len(shape))]
    index[axis] = start + step * index[axis]
    return Window.of((*shape[:axis], size, *shape[axis + 1 :]), index)


def slice_axis(operand: Value, axis: int, start: Dim, size: Dim, step: Dim = 1) -> Value:
    return view(operand, slice_window(operand.shape, axis, start, size, step))


def flip(operand: Value, axis: int) -> Value:
    size = operand.shape[axis]
    return slice_axis(operand, axis, size - 1, size, -1)


def reordered(rows: Value, order: Value) -> Value:
    """`rows`, in the order that `order` gives along its own last axis."""
    return Gather()(rows, *(iota(order.shape, axis) for axis in range(order.ndim - 1)), order)


def splitting_window(old: Shape, new: Shape) -> Window | None:
    """A reshape as a window, if it only splits axes and adds or drops those of size 1."""
    index: list[Dim] = []
    pending = [axis for axis, size in enumerate(new) if size != 1]
    for size in old:
        entry: Dim = 0
        covered: Dim = 1
        while covered != size:
            if not pending:
                return None
            axis = pending.pop(0)
            entry, covered = entry * new[axis] + dims.axis(axis), covered * new[axis]
        index.append(entry)
    return None if pending else Window.of(new, index)


def reshape(operand: Value, shape: Shape) -> Value:
    if window := splitting_window(operand.shape, shape):
        return view(operand, window)
    source = unreshaped(operand)
    return Reshape(shape)(operand) if source is operand else reshape(source, shape)


def concatenate(operands: Sequence[Value], axis: int) -> Value:
    return operands[0] if len(operands) == 1 else Concatenate(axis)(*operands)


def cast(operand: Value, dtype: DType) -> Value:
    return operand if operand.dtype == dtype else Cast(dtype)(operand)


def _aligned(operands: Sequence[Operand]) -> list[Value]:
    """Give numbers and dimensions the dtype of the values, and repeat scalars to their shape."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    dtype = values[0].dtype if values else INDEX
    shape = max((value.shape for value in values), key=len, default=())

    def lift(operand: Operand) -> Value:
        if isinstance(operand, Expr):
            operand = cast(dim_value(operand), dtype)
        elif not isinstance(operand, Value):
            operand = constant(operand, dtype)
        return operand if operand.ndim == len(shape) else broadcast(operand, shape)

    return list(map(lift, operands))


def _widening(operation: Callable[..., Value], *operands: Value) -> Value:
    """bfloat16 is computed in float32 and rounded, so that passes need no algebra for it."""
    dtype = operands[0].dtype
    if not is_bfloat16(dtype):
        return operation(*operands)
    result = operation(*(cast(operand, arithmetic_dtype(operand.dtype)) for operand in operands))
    return cast(result, dtype) if result.dtype.kind == "f" else result


_override: ContextVar[Callable[..., Value | None] | None] = ContextVar("override", default=None)


@contextlib.contextmanager
def overriding(function: Callable[..., Value | None] | None) -> Iterator[None]:
    """In this block, `function(name, *operands)` may give an elementwise function another way."""
    token = _override.set(function)
    try:
        yield
    finally:
        _override.reset(token)


def overridden(name: str, *operands: Value) -> Value | None:
    override = _override.get()
    return override(name, *operands) if override else None


def apply(name: str, *operands: Operand) -> Value:
    """An `Elementwise` function. Operands may also be scalars, numbers or dimensions."""
    values = _aligned(operands)
    return overridden(name, *values) or _widening(Elementwise(name), *values)


add = functools.partial(apply, "add")
subtract = functools.partial(apply, "subtract")
multiply = functools.partial(apply, "multiply")
divide = functools.partial(apply, "divide")


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    operands = [condition, *_aligned([if_true, if_false])]
    shape = max((operand.shape for operand in operands), key=len)
    return Select()(*(item if item.ndim else broadcast(item, shape) for item in operands))


def reduce(combine: str, operand: Value, axes: Sequence[int] | None = None) -> Value:
    axes = range(operand.ndim) if axes is None else sorted(axes)
    return _widening(Reduce(combine, tuple(axes)), operand) if axes else operand


def bit_length(magnitude: Value) -> Value:
    smeared = cast(magnitude, np.dtype(np.uint64))
    for distance in (1, 2, 4, 8, 16, 32):
        smeared = apply("bitwise_or", smeared, apply("right_shift", smeared, distance))
    length = cast(apply("bitwise_count", smeared), INDEX)
    length.low, length.high = 0, 64
    return length


def at_most(a: Dim, b: Dim) -> Value:
    """`a <= b` as a bool scalar, which is a constant if range analysis decides it."""
    if dims.nonnegative(b - a):
        return constant(True)
    return constant(False) if dims.nonnegative(a - b - 1) else apply("less_equal", a, b)


def all_of(*conditions: Value) -> Value:
    return _connect("bitwise_and", True, conditions)


def any_of(*conditions: Value) -> Value:
    return _connect("bitwise_or", False, conditions)


def _connect(name: str, neutral: bool, conditions: Sequence[Value]) -> Value:
    undecided = []
    for condition in conditions:
        if (truth := known(condition)) is None:
            undecided.append(condition)
        elif bool(truth) != neutral:
            return condition
    return functools.reduce(Elementwise(name), undecided) if undecided else constant(neutral, BOOL)


def check(holds: Value, kind: type[BaseException], message: str, *details: Value) -> None:
    if not known(holds):
        emit(Check(kind, message), [holds, *details])


def branch(
    condition: Value,
    if_true: Callable[[], Sequence[Value]],
    if_false: Callable[[], Sequence[Value]],
) -> Sequence[Value]:
    """An `If` whose two sides give the same types."""
    if (truth := known(condition)) is not None:
        return if_true() if truth else if_false()
    regions = []
    for side in (if_true, if_false):
        with building(Region()) as region:
            region.results = list(side())
        regions.append(region)
    types = tuple(value.type for value in regions[0].results)
    return emit(If(types), [condition], regions).results


def repeat(
    count: Dim, initial: Sequence[Value], step: Callable[..., Sequence[Value]]
) -> Sequence[Value]:
    """Replace the values by `step(index, *values)`, `count` times. `step` emits no check."""
    return repeat_while(count, initial, lambda *given: [constant(True), *step(*given)])


def repeat_while(
    count: Dim, initial: Sequence[Value], step: Callable[..., Sequence[Value]]
) -> Sequence[Value]:
    """As `repeat`, where the first result of `step` says whether to go on."""
    with building(Region()) as body:
        index = index_parameter(body, count)
        carried = [body.parameter(value.type) for value in initial]
        body.results = list(step(index, *carried))
    return emit(Loop(), [dim_value(count), constant(True), *initial], [body]).results
