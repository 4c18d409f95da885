"""Learns what a host call returns, from a table or by trying it on examples. No effect is run."""

from __future__ import annotations

import copy
import logging
import operator
import random
import time
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from numfuse.frontend.boundary.signature import is_static
from numfuse.frontend.host import effects
from numfuse.frontend.host.expectations import ExpectedArray
from numfuse.frontend.python.objects import BoundMethod
from numfuse.frontend.silence import silenced
from numfuse.frontend.trace import current, tracing
from numfuse.frontend.values import structures
from numfuse.frontend.values.broadcasting import broadcast_shape
from numfuse.frontend.values.convert import as_sizes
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

_PURE_PACKAGES = frozenset(
    """
    numpy scipy math cmath operator _operator re string textwrap fractions decimal statistics
    bisect _bisect unicodedata numbers
    """.split()  # noqa: SIM905
)
_PURE_BUILTINS = (
    *(abs, ascii, bin, bool, bytes, chr, complex, divmod, float, format, hash, hex, int, oct, ord),
    *(pow, repr, round, sorted, str, min, max, sum, any, all, len, isinstance, list, tuple),
)
# Parts of names, within the pure packages, that mean files, random numbers or global settings.
_IMPURE_WORDS = (
    *("random", "rvs", "qmc", "testing", "scipy.io", "datasets", "load", "save", "file", "dump"),
    *("genfromtxt", "fromregex", "memmap", "seterr", "geterr", "printoptions", "bufsize", "info"),
    *("show_", "context", "bootstrap", "permutation_test", "evolution", "annealing", "hopping"),
    *("kmeans", "insort", "set_"),
)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_SEEDERS = (
    *(np.random.default_rng, np.random.Generator, np.random.RandomState, np.random.SeedSequence),
    *(np.random.PCG64, np.random.MT19937, np.random.Philox, np.random.SFC64, random.Random),
)
_RESULTS: dict[Any, Any] = {
    **dict.fromkeys([print, time.sleep, warnings.warn, operator.setitem, operator.delitem], None),
    **dict.fromkeys([logging.debug, logging.info, logging.warning, logging.error], None),
    **dict.fromkeys([np.random.seed, np.save, np.savez, np.savetxt], None),
    **dict.fromkeys([time.time, time.perf_counter, time.monotonic, time.process_time, float], 0.0),
    **dict.fromkeys([time.time_ns, time.perf_counter_ns, time.monotonic_ns, int, len, hash], 0),
    **dict.fromkeys([bool, isinstance, hasattr, callable, operator.is_, operator.contains], True),
    operator.index: 0,
    complex: 0j,
}
_IN_PLACE = [getattr(operator, name) for name in vars(operator) if name.startswith("__i")]
_SHAPE_FOLLOWS_SHAPES = ("numpy.linalg", "numpy.fft", "scipy.fft", "scipy.special", "scipy.ndimage")
_EXAMPLE_SIZE = 3  # For a size that is known only at run time.


def _module(function: Any) -> str:
    owner = getattr(function, "__self__", None) or getattr(function, "__objclass__", None)
    found = getattr(function, "__module__", None) or getattr(owner, "__module__", None)
    return found if isinstance(found, str) else type(owner or function).__module__


def is_pure(function: Any) -> bool:
    """Whether the function does nothing but compute from its arguments, or write to them."""
    if isinstance(function, BoundMethod):
        return isinstance(function.receiver, Traced) and function.name not in ("tofile", "dump")
    if isinstance(function, Tracer) or not is_static(function):
        return False
    owner = getattr(function, "__self__", None)
    owner = getattr(function, "__objclass__", owner)
    values = (str, bytes, int, float, complex, range, frozenset)
    if function in _PURE_BUILTINS or isinstance(owner, values) or owner in values:
        return True
    module, name = _module(function), getattr(function, "__name__", "")
    is_type_query = name in ("finfo", "iinfo")
    is_impure = any(word in f"{module}.{name}" for word in _IMPURE_WORDS) and not is_type_query
    return module.partition(".")[0] in _PURE_PACKAGES and not is_impure


def has_known_effects(function: Any) -> bool:
    if isinstance(function, BoundMethod):
        example = getattr(function.receiver, "example", None)
        is_known = type(example) in (str, *_GENERATORS)
        return (
            is_known
            or is_pure(function)
            or effects.is_output_method(function.receiver, function.name)
        )
    if isinstance(function, Tracer):
        return False
    is_draw = _is_random(getattr(function, "__self__", None)) or function in _SEEDERS
    return (
        is_draw
        or is_pure(function)
        or function in (*effects.OUTPUTS, *effects.CLOCKS, np.random.seed)
    )


@dataclass(frozen=True)
class Lesson:
    expected: Any = NOTHING
    written: Sequence[TracedArray] = ()
    returned: TracedArray | None = None  # An argument that is itself the result.
    viewed: Sequence[TracedArray] = ()  # Arguments with which the result shares memory.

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
        if isinstance(item, Opaque) and _is_random(item.example):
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


def _is_random(item: object) -> bool:
    return isinstance(item, (*_GENERATORS, np.random.BitGenerator, np.random.SeedSequence))


def _rehearsal(function: Any, sampler: _Sampler) -> Any:
    """A function that acts like `function` and can be called with no effect."""
    if isinstance(function, BoundMethod):
        receiver = function.receiver
        example = getattr(receiver, "example", None)
        if is_pure(function) or _is_random(example) or type(example) is str:
            return getattr(sampler(receiver), function.name)
    elif _is_random(getattr(function, "__self__", None)):
        return getattr(copy.deepcopy(function.__self__), function.__name__)
    elif not isinstance(function, Tracer) and (is_pure(function) or function in _SEEDERS):
        return function
    raise _NoExample


def _known_to_write(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    name = function.name if isinstance(function, BoundMethod) else getattr(function, "__name__", "")
    is_store = not isinstance(function, Tracer) and function in (operator.setitem, *_IN_PLACE)
    first = args[:1] if name == "shuffle" or is_store else ()
    candidates = [*first, *structures.nested(kwargs.get("out"))]
    return [item for item in candidates if isinstance(item, TracedArray)]


def learn(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Lesson:
    written = _known_to_write(function, args, kwargs)
    if isinstance(function, Hashable) and not isinstance(function, Tracer) and function in _RESULTS:
        return Lesson(_RESULTS[function], written)
    if isinstance(function, BoundMethod) and function.name != "write":
        if effects.is_output_method(function.receiver, function.name):
            return Lesson(None)
    if written and not isinstance(function, Tracer) and function in _IN_PLACE:
        return Lesson(NOTHING, written, written[0])
    sampler = _Sampler()
    try:
        rehearsal = _rehearsal(function, sampler)
        if _is_random(getattr(rehearsal, "__self__", None)) and kwargs.get("size") is not None:
            as_sizes(kwargs["size"])  # Which specialises the Python arguments that it depends on.
        sample_args, sample_kwargs = structures.map_nested(sampler, (args, kwargs))
    except _NoExample:
        return Lesson(NOTHING, written)
    try:
        with tracing(None), silenced(), np.errstate(all="ignore"):
            result = rehearsal(*sample_args, **sample_kwargs)
    except Exception:  # The real values may suit it better. If not, it raises at run time.
        return Lesson(NOTHING, written)
    returned, viewed = None, []
    found = [leaf for leaf in structures.nested(result) if isinstance(leaf, np.ndarray)]
    for argument, sample, before in sampler.arrays:
        if sample.tobytes() != before.tobytes() and not any(argument is held for held in written):
            written.append(argument)
        if sample is result and any(argument is held for held in written):
            returned = argument
        elif any(np.may_share_memory(sample, leaf) for leaf in found):
            viewed.append(argument)
    is_fixed = _is_random(getattr(rehearsal, "__self__", None)) or _module(function).startswith(
        _SHAPE_FOLLOWS_SHAPES
    )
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
    expected = _expected(
        result, shape, is_fixed and sampler.is_static and function is not np.linalg.lstsq
    )
    return Lesson(expected, written, returned, viewed)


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
