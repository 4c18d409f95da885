"""The functions of `scipy.fft` that `np.fft` has too, and the lengths that suit them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from numfuse.frontend.values.convert import as_index, asarray, require
from numfuse.frontend.values.lowerings import (
    FUNCTIONS,
    Unlowered,
    implements_once_imported,
    imported,
)
from numfuse.frontend.values.tracers import fresh, python_int
from numfuse.ir import dims
from numfuse.libraries.numpy.along import as_size
from numfuse.libraries.numpy.operands import FLOAT16, FLOAT32, converted, static
from numfuse.ops import build

_LONGEST = 2**40  # No transform of this length fits in memory.


def _for_scipy(lowering: Callable[..., Any]) -> Callable[..., Any]:
    def adapted(
        x: Any, *args: Any, overwrite_x: Any = False, workers: Any = None, **kwargs: Any
    ) -> Any:
        x = asarray(x)
        if not kwargs.keys() <= {"n", "axis", "s", "axes", "norm"}:
            raise Unlowered
        axes = args[1] if len(args) > 1 else kwargs.get("axes")
        if isinstance(axes, tuple | list):  # NumPy allows an axis twice, and SciPy does not.
            normalize_axis_tuple(tuple(map(operator.index, axes)), x.ndim)
        elif "axes" in kwargs and axes is not None:
            raise Unlowered
        found = lowering(converted(x, FLOAT32) if x.dtype == FLOAT16 else x, *args[:3], **kwargs)
        return fresh(found.value, layout_known=False)

    return adapted


@functools.cache
def _fast_lengths(is_real: bool) -> Any:
    lengths = [1]
    for prime in (2, 3, 5) if is_real else (2, 3, 5, 7, 11):
        for length in lengths:  # It grows meanwhile, so that it gets each power.
            lengths += [length * prime] * (length * prime <= _LONGEST)
    return np.sort([0, *lengths])


@implements_once_imported("scipy.fft", "next_fast_len", creates=True)
def next_fast_len(target: Any, real: Any = False) -> Any:
    size = as_size(target)
    if isinstance(size, int):
        return imported("scipy.fft", "next_fast_len")(size, static(real))
    require(build.at_most(0, size), ValueError, "Target length must be positive")
    require(build.at_most(size, _LONGEST), ValueError, "Target length is too large")
    lengths = asarray(_fast_lengths(bool(static(real))))
    return python_int(dims.maximum(as_index(lengths[lengths.searchsorted(python_int(size))]), 0))


for _name in np.fft.__all__:
    _lowering = FUNCTIONS[getattr(np.fft, _name)].function
    _is_helper = _name.endswith(("freq", "shift"))
    implements_once_imported("scipy.fft", _name)(_lowering if _is_helper else _for_scipy(_lowering))
