"""Code that was written for Numba. Nothing here imports Numba, or loads before the user has."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import numpy as np

from numfuse.frontend.trace import current
from numfuse.frontend.values.lowerings import (
    CALLABLES,
    OPTIONAL,
    Lowering,
    Unlowered,
    implements_once_imported,
)

IS_LAZY = True
_HELPERS = {
    ("numba.core.registry", "CPUDispatcher"): "call_dispatcher",
    ("numba.np.ufunc.dufunc", "DUFunc"): "call_ufunc",
    ("numba.np.ufunc.gufunc", "GUFunc"): "call_generalised",
}

_CONTAINERS = {
    ("List", "List"): "new_list",
    ("Dict", "Dict"): "new_dict",
    ("empty_list", "List.empty_list.__func__"): "empty_list",
    ("empty", "Dict.empty.__func__"): "empty",
}


def _lazily(module: str, name: str, /, *args: Any, **keywords: Any) -> Any:
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)(*args, **keywords)


def _scalar(kind: Any, /, *args: Any, **keywords: Any) -> Any:
    """Outside Numba, `numba.float32(x)` is `np.float32(x)`, and `numba.boolean(x)` is `bool(x)`."""
    if len(args) != 1 or keywords or type(args[0]).__module__.startswith("numba."):
        raise Unlowered
    return current().call(bool if kind.name == "bool" else getattr(np, kind.name), *args)


@implements_once_imported("numba", "prange", creates=True)
def _prange(*args: Any) -> Any:
    return current().call(range, *args)


for _key, _name in _HELPERS.items():
    CALLABLES[_key] = functools.partial(_lazily, "helpers", _name)
for _name in ("Boolean", "Integer", "Float", "Complex"):
    CALLABLES["numba.core.types.scalars", _name] = _scalar
for (_own, _path), _name in _CONTAINERS.items():
    _lower = functools.partial(_lazily, "containers", _name)
    OPTIONAL.setdefault(_own, {})["numba.typed", _path] = Lowering(_own, _lower, True, True)
