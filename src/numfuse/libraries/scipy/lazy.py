"""Registers lowerings whose module is imported only once one of them is needed."""

from __future__ import annotations

import functools
import importlib
from typing import Any

from numfuse.frontend.python.models import TAKE_OBJECTS
from numfuse.frontend.values.lowerings import Lowering, implements_once_imported


def _call(title: str, home: str, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return Lowering(title, getattr(importlib.import_module(home), name))(*args, **kwargs)


def implements_lazily(module: str, names: str, home: str, takes_objects: bool = False) -> None:
    """Each of these functions of SciPy's `module` has its namesake in `home` as its lowering."""
    for name in names.split():
        lowering = functools.partial(_call, f"{module}.{name}", home, name)
        implements_once_imported(module, name, creates=takes_objects)(lowering)
        if takes_objects:
            TAKE_OBJECTS.add(lowering)
