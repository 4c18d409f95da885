"""Rules for views, reshapes and updates, and for moving views out of the way of other work.

Two views compose into one, a view of what was just written is the written value, and pointwise work
goes before a broadcast, where there is less of it:

    exp(broadcast(row, (m, n)))                     broadcast(exp(row), (m, n))
"""

from __future__ import annotations

from collections.abc import Sequence

from numfuse.ir.graph import Node, Primitive, Value
from numfuse.ops.build import as_view, can_read_again, splitting_window
from numfuse.ops.elementwise import Bitcast, Elementwise, Select
from numfuse.ops.indexing import Scatter
from numfuse.ops.sources import Iota, Undefined
from numfuse.ops.views import Concatenate, Reshape, Update, View, Window
from numfuse.passes import windows
from numfuse.passes.emitter import Emitter

_LONGEST_SEARCH = 8  # Updates that a view looks through for the one that wrote it.


def is_fill(value: Value) -> bool:
    """Whether the value needs no memory, being one scalar repeated or undefined."""
    match value.producer:
        case Node(View(index=()) | Undefined()):
            return True
    return False


def simplify_view(out: Emitter, op: View, base: Value) -> Value | None:
    window = windows.canonical(op.shape, op.index)
    if window != op.window:
        return out.view(base, window)
    if op.shape == base.shape and window.is_whole(base.shape):
        return base
    if not base.ndim:
        # Not composed with the view that read the scalar: that would put the read off until
        # after later updates, which could then not be made in place.
        return None
    match base.producer:
        case Node(View() as inner, [source]) if can_read_again(base.producer):
            return out.view(source, inner.window.then(window))
        case Node(Undefined()):
            return out.make(Undefined(base.type.with_shape(op.shape)))
        case Node(Iota()) if not op.shape:
            return out.dim_value(op.index[0])
        case Node(Reshape(), [source]):
            if direct := windows.through_reshape(window, base.shape, source.shape):
                return out.view(source, direct)
        case Node(Update()):
            if written := _forward(out, base, window):
                return written
    if not op.shape or windows.used_axes(op.index):
        return None
    element = _element(out, base, window)
    return element and out.repeat(element, op.shape)


def _element(out: Emitter, base: Value, window: Window) -> Value | None:
    """The one element that a window repeats, unless reading it could fault."""
    single = Window((), window.index)
    if windows.has_elements(window.shape) or windows.lies_inside(single, base.shape):
        return out.view(base, single)
    return out.existing(View((), window.index), base)


def _forward(out: Emitter, base: Value, window: Window) -> Value | None:
    """What a window on updates holds, if no older version of an array must be read for it."""
    passed: list[Window] = []
    while base.producer and isinstance(op := base.producer.op, Update):
        older, update = base.producer.operands
        if op.window == window and op.combine == "set":
            if update.ndim and as_view(update) and not is_fill(update):
                return None
            if _shows_through(update, window):
                return None
            return update if _misses(window, passed) else None
        if len(passed) == _LONGEST_SEARCH:
            return None
        passed.append(op.window)
        base = older
    return out.view(base, window) if is_fill(base) and _misses(window, passed) else None


def _shows_through(update: Value, window: Window, depth: int = _LONGEST_SEARCH) -> bool:
    """Whether an update may keep old elements of its window, as a write through a mask does.

    A later write of that kind must find them in the array, or it would store them again.
    """
    match update.producer:
        case Node(View() as view):
            return view.window == window
        case Node(Select(), [_, *sources]) | Node(
            Elementwise("complex" | "real" | "imag"), sources
        ):
            return depth == 0 or any(_shows_through(item, window, depth - 1) for item in sources)
        case Node(Reshape() | Bitcast() | Update() | Scatter(), [source, *_]):
            return depth == 0 or _shows_through(source, window, depth - 1)
    return False


def _misses(window: Window, others: Sequence[Window]) -> bool:
    return all(windows.are_disjoint(window, other) for other in others)


def simplify_update(out: Emitter, op: Update, base: Value, update: Value) -> Value | None:
    window = windows.canonical(op.shape, op.index)
    if window != op.window:
        return out.make(Update(window.shape, window.index, op.combine), base, update)
    if 0 in op.shape:
        return base
    if op.combine == "set" and _holds_already(out, base, window, update):
        return base
    if op.combine == "add" and window.repeats:
        return None
    order = windows.used_axes(op.index)
    if update.type.size == base.type.size:
        picked = Window.transposing(op.shape, order)
        if windows.is_reshape(window.then(picked), base.shape):
            whole = out.reshape(out.view(update, picked), base.shape)
            return whole if op.combine == "set" else out.apply(op.combine, base, whole)
    view = as_view(update)
    if order == sorted(order) or not view or windows.used_axes(view[1].index) != order:
        return None
    picked = Window.transposing(op.shape, order)  # The window and the update are transposed alike.
    window = window.then(picked)
    return out.make(Update(window.shape, window.index, op.combine), base, out.view(update, picked))


def _holds_already(out: Emitter, base: Value, window: Window, update: Value) -> bool:
    match base.producer:
        case Node(Update(combine="set") as earlier, [_, written]) if earlier.window == window:
            if written is update:
                return True
    return out.existing(View(window.shape, window.index), base) is update


def update_one_part(out: Emitter, op: Elementwise, *parts: Value) -> Value | None:
    """Turn a write to `z.real` or `z.imag` into one to `z`, which leaves the rest untouched."""
    if op.name != "complex":
        return None
    for position, (name, other) in enumerate((("real", "imag"), ("imag", "real"))):
        match parts[position].producer:
            case Node(Update(combine="set") as write, [base, update]):
                whole = _whole_of(base, name)
                if whole and whole is _whole_of(parts[1 - position], other):
                    kept = out.apply(other, out.view(whole, write.window))
                    pair = (update, kept) if name == "real" else (kept, update)
                    return out.make(write, whole, out.make(op, *pair))
    return None


def _whole_of(part: Value, name: str) -> Value | None:
    node = part.producer
    is_part = node and node.op == Elementwise(name) and node.operands[0].dtype.kind == "c"
    return node.operands[0] if node and is_part else None


def simplify_reshape(out: Emitter, op: Reshape, operand: Value) -> Value | None:
    if op.shape == operand.shape:
        return operand
    if 0 in op.shape:
        return None
    match operand.producer:
        case Node(Reshape(), [source]):
            return out.make(op, source)
        case Node(Undefined()):
            return out.make(Undefined(operand.type.with_shape(op.shape)))
        case Node(View() as view, [source]):
            if window := windows.reshaped(view.window, op.shape):
                return out.view(source, window)
            if windows.is_reshape(view.window, source.shape):
                return out.make(op, source)
    window = splitting_window(operand.shape, op.shape)
    return out.view(operand, window) if window else None


def simplify_concatenate(out: Emitter, op: Concatenate, *operands: Value) -> Value | None:
    parts = [operand for operand in operands if operand.shape[op.axis] != 0] or operands[:1]
    if len(parts) == 1:
        return parts[0]
    return out.make(op, *parts) if len(parts) < len(operands) else None


def work_before_views(out: Emitter, op: Primitive, *operands: Value) -> Value | None:
    """Do elementwise work before the broadcast, transpose or split that its operands share."""
    shape = operands[0].shape
    if not shape:
        return None
    views = [view for operand in operands if (view := as_view(operand))]
    if len(views) < len(operands):
        return None
    orders = [windows.used_axes(window.index) for _, window in views]
    axes = sorted({axis for order in orders for axis in order})
    leader = max(orders, key=len)
    if len(leader) == len(axes) and all(_follows(order, leader) for order in orders):
        axes = leader
    if axes == list(range(len(shape))):
        return _work_before_split(out, op, views)
    picked = Window.transposing(shape, axes)
    smaller = [(base, window.then(picked)) for base, window in views]
    # An empty view may lie anywhere, and dropping an axis may leave it no longer empty.
    dropped = tuple(size for axis, size in enumerate(shape) if axis not in axes)
    inside = (windows.lies_inside(window, base.shape) for base, window in smaller)
    if not (windows.has_elements(dropped) or all(inside)):
        return None
    result = out.make(op, *(out.view(base, window) for base, window in smaller))
    return out.view(result, windows.spreading(shape, axes))


def _follows(order: list[int], leader: list[int]) -> bool:
    return order == [axis for axis in leader if axis in order]


def _work_before_split(
    out: Emitter, op: Primitive, views: Sequence[tuple[Value, Window]]
) -> Value | None:
    """Keep the work next to the computation whose result was split, so that the two can fuse."""
    for computed, split in views:
        node = computed.producer
        if not node or not (
            node.op.is_pointwise or (node.op.sums_products and node.op.is_reduction)
        ):
            continue
        if computed.ndim < len(split.shape) and windows.is_reshape(split, computed.shape):
            merged = [
                out.view(base, found)
                for base, window in views
                if (found := windows.reshaped(window, computed.shape))
            ]
            if len(merged) == len(views):
                return out.view(out.make(op, *merged), split)
    return None
