"""What code written to the array API standard asks of an array: its namespace and its device."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from numfuse.frontend.trace import tracing
from numfuse.frontend.values.lowerings import attribute, implements_once_imported, method
from numfuse.frontend.values.tracers import Traced
from numfuse.libraries.numpy.operands import example

attribute("device")(lambda array: "cpu")


@method("__array_namespace__")
def _namespace(array: Traced, /, *, api_version: Any = None) -> Any:
    return np.ones(1).__array_namespace__(api_version=api_version)


@method("to_device")
def _to_device(array: Traced, device: Any, /, *, stream: None = None) -> Traced:
    np.ones(1).to_device(device, stream=stream)
    return array


def _answer_from_examples(name: str) -> None:
    """These tell one library's arrays from another's by their classes, with caches of their own."""

    @implements_once_imported("array_api_compat", name)
    def ask(*args: Any, **keywords: Any) -> Any:
        samples = example(args)
        with tracing(None):
            return getattr(sys.modules["array_api_compat"], name)(*samples, **keywords)


for _name in ("array_namespace", "device", "is_array_api_obj", "is_lazy_array"):
    _answer_from_examples(_name)
for _library in ("numpy", "cupy", "torch", "dask", "jax", "ndonnx", "pydata_sparse"):
    _answer_from_examples(f"is_{_library}_array")
