"""`einsum` and `tensordot`: contractions in pairs, each a matrix product or a fused sum."""

from __future__ import annotations

import collections
import itertools
import operator
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import opt_einsum

from numfuse.frontend.control import regions
from numfuse.frontend.values.broadcasting import broadcast_into, broadcast_shape, stretch
from numfuse.frontend.values.convert import as_dtype, asarray, equal, require
from numfuse.frontend.values.lowerings import implements
from numfuse.frontend.values.storage import retype
from numfuse.frontend.values.tracers import TracedArray, TracedScalar, fresh
from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Value
from numfuse.ir.sizes import is_likely_at_most
from numfuse.ir.types import BOOL, DType, arithmetic_dtype
from numfuse.libraries.numpy.along import listed_axes
from numfuse.libraries.numpy.operands import deliver, strong
from numfuse.ops import build
from numfuse.ops.views import Window

_LETTERS = string.ascii_uppercase + string.ascii_lowercase  # As a sublist's numbers name them.
_TYPICAL_SIZE = 100  # Stands for a run-time size when the order is chosen.


class _Term(NamedTuple):
    value: Value
    labels: str  # One for each axis, all different.

    def size(self, labels: str) -> tuple[Dim, ...]:
        return tuple(self.value.shape[self.labels.index(label)] for label in labels)

    def arranged(self, labels: str) -> Value:
        return build.transpose(self.value, list(map(self.labels.index, labels)))

    def sliding(self) -> str | None:
        """If it is a view of overlapping windows, its labels in the order of the base's axes."""
        view = build.as_view(self.value)
        if not view or is_likely_at_most(self.value.type.size, view[0].type.size):
            return None
        moving = [
            [label for axis, label in enumerate(self.labels) if view[1].steps(axis)[at] != 0]
            for at in range(view[0].ndim)
        ]
        found = "".join(dict.fromkeys([*itertools.chain(*moving), *self.labels]))
        return found if any(len(labels) > 1 for labels in moving) else None

    def summed_to(self, kept: str) -> _Term:
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        name = "bitwise_or" if self.value.dtype == BOOL else "add"
        return _Term(build.reduce(name, self.value, axes), _among(self.labels, kept))


def _among(labels: str, others: str, is_in: bool = True) -> str:
    return "".join(label for label in labels if (label in others) == is_in)


def _product(left: _Term, right: _Term, batch: str, inner: str, output: str) -> _Term:
    """A matrix product. Windows have to be copied, so their axes may take the order that suits.

    That follows the image's memory. Where the output ends in positions, as with channels first, the
    windows are the right operand, so that both they and the result are copied along rows.
    """
    sliding = left.sliding() or right.sliding()
    if left.sliding() and output and output[-1] in left.labels:
        left, right = right, left
    rows, columns = (_among(term.labels, batch + inner, False) for term in (left, right))
    inner = _among(sliding or inner, inner)

    def matrices(term: _Term, first: str, second: str) -> TracedArray:
        merged = (dims.product(term.size(first)), dims.product(term.size(second)))
        arranged = term.arranged(batch + first + second)
        return fresh(build.reshape(arranged, term.size(batch) + merged))

    product = np.matmul(matrices(left, rows, inner), matrices(right, inner, columns)).value
    shape = left.size(batch + rows) + right.size(columns)
    return _Term(build.reshape(product, shape), batch + rows + columns)


def _pair(left: _Term, right: _Term, output: str, others: str) -> _Term:
    """The product of two terms, summed over every label that the output and `others` lack."""
    kept = output + others
    left, right = left.summed_to(kept + right.labels), right.summed_to(kept + left.labels)
    shared = _among(left.labels, right.labels)
    batch, inner = _among(shared, kept), _among(shared, kept, False)
    rows, columns = _among(left.labels, shared, False), _among(right.labels, shared, False)
    # A matrix and a vector are worth no copy: merging axes may need one, and a fused sum does not.
    is_plain = len(inner) == len(rows + columns) == 1
    if inner and (is_plain or (rows and columns)):
        return _product(left, right, batch, inner, output)
    if len(right.labels) > len(left.labels):  # The larger term decides the order of the loops.
        left, right = right, left
    extra = _among(right.labels, left.labels, False)
    labels, shape = left.labels + extra, left.value.shape + right.size(extra)
    a, b = (build.broadcast(x.value, shape, [*map(labels.index, x.labels)]) for x in (left, right))
    name = "bitwise_and" if a.dtype == BOOL else "multiply"
    return _Term(build.apply(name, a, b), labels).summed_to(kept)


def _contract(terms: Sequence[_Term], output: str, dtype: DType) -> Value:
    working = arithmetic_dtype(dtype)
    pending = [_Term(build.cast(build.cast(x.value, dtype), working), x.labels) for x in terms]
    sizes = {
        label: max(size, 1) if isinstance(size, int) else _TYPICAL_SIZE
        for term in terms
        for label, size in zip(term.labels, term.value.shape, strict=True)
    }
    inputs = [frozenset(term.labels) for term in terms]
    for step in opt_einsum.paths.auto(inputs, frozenset(output), sizes) if terms[1:] else ():
        total, *others = [pending.pop(at) for at in sorted(step, reverse=True)][::-1]
        while others:
            other = others.pop(0)
            total = _pair(total, other, output, "".join(x.labels for x in pending + others))
        pending.append(total)
    return build.cast(pending[0].summed_to(output).arranged(output), dtype)


def _spelled(sublist: Sequence[Any]) -> str:
    numbers = [item if item is ... else operator.index(item) for item in sublist]
    if not all(item is ... or 0 <= item < len(_LETTERS) for item in numbers):
        raise ValueError("subscript is not within the valid range [0, 52)")
    return "".join("..." if item is ... else _LETTERS[item] for item in numbers)


def _subscripts(arguments: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """Either form of the call, as a string and the operands."""
    if isinstance(arguments[0], str):
        return arguments[0].replace(" ", ""), arguments[1:]
    text = ",".join(map(_spelled, arguments[1::2]))
    if len(arguments) % 2:
        return f"{text}->{_spelled(arguments[-1])}", arguments[:-1:2]
    return text, arguments[::2]


def _labels(subscripts: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """A label for each axis of each operand and of the result. NumPy has checked the string."""
    left, arrow, output = subscripts.partition("->")
    inputs = left.split(",")
    widths = [rank - len(text.replace("...", "")) for text, rank in zip(inputs, ranks, strict=True)]
    stacked = "".join(opt_einsum.get_symbol(len(_LETTERS) + at) for at in range(max(widths)))
    if not arrow:
        counts = collections.Counter(_among(left, _LETTERS))
        output = "..." + "".join(sorted(label for label in counts if counts[label] == 1))
    return [
        text.replace("...", stacked[len(stacked) - width :])
        for text, width in zip(inputs, widths, strict=True)
    ], output.replace("...", stacked)


def _collapsed(array: TracedArray, labels: str, order: str) -> TracedArray:
    """The view with one axis for each label in `order`: a diagonal, where a label repeats."""
    shape = [array.dims[labels.index(label)] for label in order]
    for label, size in zip(labels, array.dims, strict=True):
        message = f"dimensions for collapsing index {label!r} don't match"
        require(equal(size, shape[order.index(label)]), ValueError, message)
    return array.windowed(Window.of(shape, [dims.axis(order.index(label)) for label in labels]))


def _optimised_total(
    total: Value, subscripts: str, arrays: Sequence[TracedArray], optimize: Any
) -> Any:
    """With `optimize`, NumPy's last step may leave an array with no axes in place of a scalar.

    That depends on its order of contraction, and on which sizes are 1.
    """
    sizes = dict.fromkeys(size for array in arrays for size in array.dims)
    unknown = [size for size in sizes if not isinstance(size, int)]

    def is_array(chosen: Sequence[int]) -> Value:
        if len(chosen) < len(unknown):
            if_one, if_not = is_array([*chosen, 1]), is_array([*chosen, _TYPICAL_SIZE])
            if (truth := build.known(if_one)) is not None and truth == build.known(if_not):
                return if_one
            return build.select(equal(unknown[len(chosen)], 1), if_one, if_not)
        given: dict[Dim, Any] = dict(zip(unknown, chosen, strict=True))
        shapes = [[given.get(size, size) for size in array.dims] for array in arrays]
        hollow = (np.broadcast_to(1.0, shape) for shape in shapes)
        path, _ = np.einsum_path(subscripts, *hollow, optimize=optimize)
        samples = (np.ones([min(size, 2) for size in shape]) for shape in shapes)
        found = np.einsum(subscripts, *samples, optimize=path)
        return build.constant(isinstance(found, np.ndarray))

    return regions.branch(is_array([]), lambda: fresh(total), lambda: TracedScalar(total))


@implements(np.einsum)
def _einsum(
    *arguments: Any,
    out: Any = None,
    optimize: Any = False,  # Any order gives the same sums, so we always choose our own.
    dtype: Any = None,
    order: Any = "K",
    casting: Any = "safe",
) -> Any:
    subscripts, operands = _subscripts(arguments)
    arrays = list(map(asarray, operands))
    target, *samples = (x if x is None else np.ones((1,) * x.ndim, x.dtype) for x in (out, *arrays))
    model = np.einsum(subscripts, *samples, out=target, dtype=dtype, order=order, casting=casting)
    inputs, output = _labels(subscripts, [array.ndim for array in arrays])
    if len(arrays) == 1 and out is None and output and set(inputs[0]) == set(output):
        return _collapsed(arrays[0], inputs[0], output)
    distinct = ["".join(dict.fromkeys(labels)) for labels in inputs]
    terms = [
        _Term(_collapsed(array, labels, kept).value, kept)
        for array, labels, kept in zip(arrays, inputs, distinct, strict=True)
    ]
    sizes = {
        label: broadcast_shape([term.size(label) for term in terms if label in term.labels])[0]
        for label in dict.fromkeys("".join(distinct))
    }
    terms = [
        _Term(stretch(x.value, tuple(map(sizes.__getitem__, x.labels))), x.labels) for x in terms
    ]
    result = _contract(terms, output, as_dtype(model.dtype if dtype is None else dtype))
    if out is not None:
        return deliver(fresh(broadcast_into(result, out.dims)), out)
    if not output and optimize is False:
        return TracedScalar(result)
    if not output:
        return _optimised_total(result, subscripts, arrays, optimize)
    axes = range(result.ndim)
    return fresh(result, axes[::-1] if order == "F" else axes, layout_known=order in ("C", "F"))


@implements(np.tensordot)
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    left, right = strong(a), strong(b)
    if not np.iterable(axes):
        count = operator.index(axes)
        axes = (range(-count, 0), range(count))
    mine, theirs = (
        listed_axes(named, x.ndim) for named, x in zip(axes, (left, right), strict=True)
    )
    if len(mine) != len(theirs):
        raise ValueError("shape-mismatch for sum")
    symbols = [opt_einsum.get_symbol(at) for at in range(left.ndim + right.ndim)]
    first, second, shape = symbols[: left.ndim], symbols[left.ndim :], list(right.dims)
    for own, other in zip(mine, theirs, strict=True):
        require(equal(left.dims[own], right.dims[other]), ValueError, "shape-mismatch for sum")
        second[other], shape[other] = first[own], left.dims[own]
    terms = [
        _Term(left.value, "".join(first)),
        _Term(retype(right.value, tuple(shape)), "".join(second)),
    ]
    output = "".join(label for label in first + second if (first + second).count(label) == 1)
    return fresh(_contract(terms, output, as_dtype(np.result_type(left.dtype, right.dtype))))
