"""What configures an object, is not stored, and so comes from the model that is loaded into."""

from __future__ import annotations

import enum
import gc
import io
import logging
import pathlib
import random
import re
import threading
import types
from typing import Any

import numpy as np

from numfuse.frontend.boundary.signature import Wrapper, unwrapped
from numfuse.ir.meshes import Grid, P

_INERT = (
    *(str, type, type(None), type(...), enum.Enum, types.ModuleType, np.dtype, np.ufunc, Grid, P),
    *(pathlib.PurePath, re.Pattern, logging.Logger, types.GenericAlias, types.UnionType),
    *(type(threading.Lock()), type(threading.RLock()), np.finfo, np.iinfo, random.SystemRandom),
    *(io.TextIOWrapper, io.BufferedReader, io.BufferedWriter),
)
_GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)


def _referents(item: Any) -> list[Any]:
    """What a thing holds, short of a function's globals and a compiled function's cache."""
    if isinstance(item, Wrapper):
        return [unwrapped(item)]
    if isinstance(item, types.FunctionType):
        return [item.__closure__, item.__defaults__, item.__kwdefaults__, vars(item)]
    if type(item).__module__.startswith("jax") and callable(item):
        return [getattr(item, "__wrapped__", None)]
    return gc.get_referents(item)


def _holds_arrays(root: Any) -> bool:
    seen: dict[int, Any] = {}
    pending = [root]
    while pending:
        item = pending.pop()
        if id(item) in seen or isinstance(item, (*_INERT, np.generic, types.CodeType)):
            continue
        seen[id(item)] = item
        if hasattr(type(item), "__array__") or isinstance(item, _GENERATORS):
            return True
        if not (type(item) is dict and "__builtins__" in item):  # The globals of a C function.
            pending += _referents(item)
    return False


def is_setting(item: Any) -> bool:
    """Text, a function that holds no array or generator, or a thing known to hold no numbers."""
    if isinstance(item, _INERT) or type(item) is object:
        return True
    if type(item) is np.ndarray and item.dtype.kind == "O":
        return all(map(is_setting, item.flat))
    if type(item) is np.ndarray:
        return item.dtype.kind in "UST"
    if type(item) in (set, frozenset):
        return all(map(is_setting, item))
    return callable(item) and not _holds_arrays(item)
