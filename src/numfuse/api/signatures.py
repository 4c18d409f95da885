"""Reads signatures as Numba writes them, such as `"float64(float64[:], int32)"`."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import numpy as np

from numfuse.ir.types import DTYPES, DType

_TYPE = r"\s*([\w.]+)\s*(?:\[([:1,\s]+)\])?\s*"
_CALL = re.compile(rf"(?:{_TYPE})?\s*\((.*)\)\s*", re.DOTALL)
_RENAMED = {"boolean": "bool", "byte": "uint8"}


class Declared(NamedTuple):
    dtype: DType
    rank: int = 0


class Signature(NamedTuple):
    parameters: tuple[Declared, ...]
    result: Declared | None = None


def _named(name: str, axes: str | None) -> Declared | None:
    name = name.rpartition(".")[2]
    if name in ("void", "none"):
        return None
    if (dtype := np.dtype(_RENAMED.get(name, name))) not in DTYPES:
        raise TypeError(f"{name!r} is not a type of number")
    return Declared(dtype, axes.count(",") + 1 if axes else 0)


def _declared(item: Any) -> Declared | None:
    """Of a type of Numba's or NumPy's."""
    if item is None:
        return None
    if isinstance(item, type | np.dtype):
        return _named(np.dtype(item).name, None)
    rank = getattr(item, "ndim", 0)
    return _named(str(item.dtype if rank else item), ",".join(":" * rank))


def parse(given: Any) -> Signature:
    """From text, a tuple of types, or Numba's own signature."""
    if isinstance(given, tuple):
        parameters, result = list(map(_declared, given)), None
    elif hasattr(given, "return_type"):
        parameters, result = list(map(_declared, given.args)), _declared(given.return_type)
    elif isinstance(given, str):
        call = _CALL.fullmatch(given)
        listed = call[3] if call else given
        if not re.fullmatch(
            rf"({_TYPE},)*({_TYPE})?\s*" if call else rf"({_TYPE},)+({_TYPE})?", listed
        ):
            raise TypeError(f"{given!r} is not a signature")
        parameters = [_named(*found) for found in re.findall(_TYPE, listed)]
        result = _named(call[1], call[2]) if call and call[1] else None
    else:
        raise TypeError(f"a {type(given).__name__} is not a signature")
    if None in parameters:
        raise TypeError(f"a parameter in {given!r} has no type")
    return Signature(tuple(filter(None, parameters)), result)


def parse_all(given: Any) -> list[Signature]:
    """A list of signatures, or one."""
    is_one = not isinstance(given, list) and given != ()
    return list(map(parse, [given] if is_one else given))


def are_given(given: Any) -> bool:
    try:
        return bool(parse_all(given))
    except TypeError:
        return False
