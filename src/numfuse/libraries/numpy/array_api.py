"""What code written to the array API standard asks of an array: its namespace and its device."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from numfuse.frontend.trace import tracing
from numfuse.frontend.values.lowerings import Unlowered, attribute, implements_once_imported, method
from numfuse.frontend.values.tracers import Traced, TracedArray
from numfuse.libraries.numpy.operands import example

attribute("device")(lambda array: "cpu")


@method("__array_namespace__")
def _namespace(array: Traced, /, *, api_version: Any = None) -> Any:
    return np.ones(1).__array_namespace__(api_version=api_version)


@method("to_device")
def _to_device(array: Traced, device: Any, /, *, stream: None = None) -> Traced:
    np.ones(1).to_device(device, stream=stream)
    return array


def _answer_from_examples(module: str, name: str) -> None:
    """These tell one library's arrays from another's by their classes, with caches of their own."""

    @implements_once_imported(module, name)
    def ask(*args: Any, **keywords: Any) -> Any:
        samples = example(args)
        with tracing(None):
            return getattr(sys.modules[module], name)(*samples, **keywords)


def _is_writeable(x: Any) -> bool:
    if not isinstance(x, TracedArray):
        raise Unlowered
    return x.writeable


_LIBRARIES = ("numpy", "cupy", "torch", "dask", "jax", "ndonnx", "pydata_sparse")
_QUESTIONS = (
    *("array_namespace", "device", "is_array_api_obj", "is_lazy_array"),
    *(f"is_{library}_{kind}" for library in _LIBRARIES for kind in ("array", "namespace")),
    "is_array_api_strict_namespace",
)
# SciPy has its own copy, which 1.18 has moved.
for _module in (f"{home}array_api_compat" for home in ("", "scipy._lib.", "scipy._external.")):
    for _name in _QUESTIONS:
        _answer_from_examples(_module, _name)
    implements_once_imported(_module, "is_writeable_array")(_is_writeable)
    # It restates NumPy's function in terms of private ones, for the sake of NumPy 1.
    implements_once_imported(f"{_module}.numpy.linalg", "solve")(lambda a, b: np.linalg.solve(a, b))
