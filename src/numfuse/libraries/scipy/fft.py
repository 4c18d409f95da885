"""The functions of `scipy.fft` that `np.fft` has too."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from numfuse.frontend.values.convert import asarray
from numfuse.frontend.values.lowerings import FUNCTIONS, Unlowered, implements_once_imported
from numfuse.frontend.values.tracers import fresh
from numfuse.libraries.numpy.operands import FLOAT16, FLOAT32, converted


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


for _name in np.fft.__all__:
    _lowering = FUNCTIONS[getattr(np.fft, _name)].function
    _is_helper = _name.endswith(("freq", "shift"))
    implements_once_imported("scipy.fft", _name)(_lowering if _is_helper else _for_scipy(_lowering))
