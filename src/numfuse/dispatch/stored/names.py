"""Finds a library's objects by name, among the modules that are loaded. Nothing is imported."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from numfuse.backends.records import member
from numfuse.frontend.boundary.sources import names_of
from numfuse.frontend.origins import Origin, module_origin

_HOMES = ("builtins", "types", "numpy", "math", "scipy.special")  # Of things that name no module.


def named(module: Any, path: str) -> Any:
    return member(sys.modules.get(module), path)


def holds(owner: Any, names: dict[str, Any]) -> bool:
    """Whether this is the dict of that class or module."""
    return isinstance(owner, type | ModuleType) and names_of(owner) is names


def name_of(item: Any) -> tuple[str, str] | None:
    """A module and a path in it, for which `named` gives this very object."""
    return next((name for name in _guesses(item) if named(*name) is item), None)


def _guesses(item: Any) -> Iterator[tuple[str, str]]:
    owner = getattr(item, "__objclass__", None) or getattr(item, "__self__", None)
    own = getattr(owner if isinstance(owner, type) else item, "__module__", None)
    if type(item) is FunctionType:
        own = item.__globals__.get("__name__")
    homes = [own, getattr(item, "__module__", None), type(item).__module__, *_HOMES]
    modules = [module for module in dict.fromkeys(homes) if type(module) is str]
    paths = [getattr(item, field, None) for field in ("__qualname__", "__name__")]
    yield from ((module, path) for module in modules for path in paths if type(path) is str)
    for module in modules:
        names = getattr(sys.modules.get(module), "__dict__", {})
        yield from ((module, name) for name, held in names.copy().items() if held is item)
    if type(item) is np.ufunc:
        yield from ((module, item.__name__) for module in sorted(sys.modules.copy()))


def release_of(module: object) -> object:
    """Tells versions and builds of a library's module apart. Python's own are in every key."""
    if type(module) is not str:
        return None
    package = module.partition(".")[0]
    origin = module_origin(module)
    if package == "numfuse" or (origin is Origin.LIBRARY and package in sys.stdlib_module_names):
        return None
    version = named(package, "__version__")
    return version if type(version) is str else None, _stamp(named(module, "__file__"))


@functools.cache
def _stamp(file: object) -> object:
    if type(file) is str:
        with contextlib.suppress(OSError):
            status = os.stat(file)
            return status.st_size, status.st_mtime_ns
    return None
