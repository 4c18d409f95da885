"""Learns what a listed call returns and writes, by trying it on examples. No effect is run."""

from __future__ import annotations

import copy
import numbers
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from numfuse.frontend.boundary.signature import is_static
from numfuse.frontend.host import effects
from numfuse.frontend.host.effects import Effect, Entry, Result
from numfuse.frontend.host.expectations import ExpectedArray
from numfuse.frontend.python.objects import BoundMethod
from numfuse.frontend.silence import silenced
from numfuse.frontend.trace import current, tracing
from numfuse.frontend.values import structures
from numfuse.frontend.values.broadcasting import broadcast_shape
from numfuse.frontend.values.convert import as_sizes, is_number
from numfuse.frontend.values.specialisation import constant
from numfuse.frontend.values.tracers import (
    NOTHING,
    Opaque,
    Traced,
    TracedArray,
    TracedScalar,
    Tracer,
)
from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.types import DTYPES, Array
from numfuse.ops import build

_EXAMPLE_SIZE = 3  # For a size that is known only at run time.


def entry_of(function: Any) -> Entry | None:
    if isinstance(function, BoundMethod):
        return effects.of_method(effects.class_of(function.receiver), function.name)
    return effects.of(function)


def is_pure(function: Any) -> bool:
    return (entry := entry_of(function)) is not None and entry.effect is Effect.PURE


@dataclass(frozen=True)
class Lesson:
    expected: Any = NOTHING
    written: Sequence[TracedArray] = ()
    returned: TracedArray | None = None  # An argument that is itself the result.
    viewed: Sequence[TracedArray] = ()  # Arguments with which the result shares memory.
    is_certain: bool = True  # Whether every run will give a result of the expected types.

    def adjust(self, result: Any) -> Any:
        for leaf in structures.nested(result) if self.viewed else ():
            for argument in self.viewed if isinstance(leaf, TracedArray) else ():
                leaf.cell.link(argument.cell, build.constant(True), exact=False)
        return result if self.returned is None else self.returned


class _NoExample(Exception):
    pass


class _Sampler:
    """Makes real arguments that look like the traced ones."""

    def __init__(self) -> None:
        self.arrays: list[tuple[TracedArray, Array, Array]] = []  # Each with a copy, to compare.
        self.is_static = True  # Whether the result's shape cannot depend on a run-time integer.

    def __call__(self, item: Any) -> Any:
        if isinstance(item, TracedScalar):
            return self._scalar(item)
        if isinstance(item, TracedArray):
            array = self._array(item).astype(item.visible_dtype, copy=False)
            self.arrays.append((item, array, array.copy()))
            return array
        if isinstance(item, Opaque) and isinstance(item.example, effects.STREAMS):
            return copy.deepcopy(item.example)
        if isinstance(item, Opaque) and type(item.example) is str:
            return item.example
        if isinstance(item, Tracer) or not is_static(item):
            raise _NoExample
        return item

    def _scalar(self, item: TracedScalar) -> Any:
        self.is_static &= item.dtype.kind not in "iu"
        known = constant(item.value)
        sample = _EXAMPLE_SIZE if item.dtype.kind in "iu" else 0.5
        given = current().example_values.get(item.value, sample) if known is None else known
        return item.python_type(given)

    def _size(self, size: Dim) -> int:
        self.is_static &= isinstance(size, int)
        found = dims.substitute(size, lambda symbol: _EXAMPLE_SIZE)
        return size if isinstance(size, int) else max(found, _EXAMPLE_SIZE)  # type: ignore[type-var, return-value]

    def _array(self, item: TracedArray) -> Array:
        """Probabilities, or a positive definite matrix: most functions accept these."""
        shape = tuple(map(self._size, item.dims))
        ramp = np.arange(np.prod(shape, dtype=np.int64)).reshape(shape)
        if item.dtype.kind not in "fc":
            return np.array(ramp % 2, item.dtype)
        if len(shape) > 1 and shape[-1] == shape[-2]:
            return np.array(np.broadcast_to(np.eye(shape[-1]) + 0.5, shape), item.dtype)
        return np.array((ramp + 1) / (ramp + 1.0).sum(), item.dtype)


def _rehearsal(function: Any, sampler: _Sampler) -> Any:
    """A function that acts like this pure one or this draw, and advances no real stream."""
    if isinstance(function, BoundMethod):
        return getattr(sampler(function.receiver), function.name)
    if isinstance(stream := getattr(function, "__self__", None), effects.STREAMS):
        return getattr(copy.deepcopy(stream), function.__name__)
    return function


def _is_uniform(item: Any) -> bool:
    """Whether any item that a call picks from this is a number or a text, of one type."""
    if not isinstance(item, list | tuple | dict):
        return not isinstance(item, structures.Standin)
    kinds = set(map(effects.class_of, structures.split(item)[1]))
    return len(kinds) < 2 and all(issubclass(kind, numbers.Number | str) for kind in kinds)


def learn(function: Any, entry: Entry | None, args: Sequence[Any], kwargs: Any) -> Lesson:
    candidates = [*structures.nested(kwargs.get("out"))]
    if entry and entry.writes_first:
        candidates += args[:1]
    written = [item for item in candidates if isinstance(item, TracedArray)]
    if entry and not isinstance(entry.result, Result):
        return Lesson(entry.result, written)
    if entry and entry.writes_first and entry.effect is Effect.PURE and written:
        return Lesson(NOTHING, written, written[0])
    unknown = Lesson(NOTHING, written, is_certain=False)
    if not entry or entry.effect not in (Effect.PURE, Effect.DRAWS):
        return unknown
    if not effects.are_inert((args, kwargs)):
        return unknown
    sampler = _Sampler()
    try:
        rehearsal = _rehearsal(function, sampler)
        if entry.effect is Effect.DRAWS and kwargs.get("size") is not None:
            as_sizes(kwargs["size"])  # Which specialises the Python arguments that it depends on.
        sample_args, sample_kwargs = structures.map_nested(sampler, (args, kwargs))
    except _NoExample:
        return unknown
    try:
        with tracing(None), silenced(), np.errstate(all="ignore"):
            result = rehearsal(*sample_args, **sample_kwargs)
    except Exception:  # The real values may suit it better. If not, it raises at run time.
        return unknown
    returned, viewed = None, []
    found = [leaf for leaf in structures.nested(result) if isinstance(leaf, np.ndarray)]
    for argument, sample, before in sampler.arrays:
        if sample.tobytes() != before.tobytes() and not any(argument is held for held in written):
            written.append(argument)
        if sample is result and any(argument is held for held in written):
            returned = argument
        elif any(np.may_share_memory(sample, leaf) for leaf in found):
            viewed.append(argument)
    shape = None
    if isinstance(function, np.ufunc) and function.signature is None:
        shape = broadcast_shape(
            [
                item.dims if isinstance(item, Traced) else np.shape(item)
                for item in args
                if not isinstance(item, list | tuple)
            ]
            + [np.shape(sample) for sample in sample_args if isinstance(sample, list | tuple)]
        )
    expected = _expected(result, shape, entry.result is Result.SHAPED and sampler.is_static)
    may_pick = entry.effect is Effect.DRAWS or function is operator.getitem
    is_certain = entry.result is not Result.OPEN and (
        not may_pick or all(map(_is_uniform, args[:1]))
    )
    is_certain &= _is_understood(expected) and not any(map(_may_steer, (*args, *kwargs.values())))
    return Lesson(expected, written, returned, viewed, is_certain)


def _may_steer(item: Any) -> bool:
    """A flag may choose the kind of result, and a huge int may give one beyond 64 bits."""
    is_flag = isinstance(item, TracedScalar) and item.dtype.kind == "b"
    return is_flag or (type(item) is int and abs(item) > 2**63)


def _is_understood(expected: Any) -> bool:
    return all(
        leaf is None or is_number(leaf) or isinstance(leaf, (ExpectedArray, str, *effects.STREAMS))
        for leaf in structures.nested(expected)
    )


def _expected(result: Any, shape: dims.Shape | None, is_fixed: bool) -> Any:
    if type(result) is np.ndarray and result.dtype in DTYPES:
        sizes = result.shape if is_fixed else (None,) * result.ndim
        return ExpectedArray(shape or sizes, DTYPES[DTYPES.index(result.dtype)])
    if isinstance(result, tuple) and structures.is_container(result):
        layout, parts = structures.split(result)
        return structures.join(layout, [_expected(part, shape, is_fixed) for part in parts])
    # The length of a list, and the keys of a dict, may depend on the data.
    is_huge = type(result) is int and not -(2**63) <= result < 2**63
    return NOTHING if is_huge or isinstance(result, list | dict | np.ndarray) else result
