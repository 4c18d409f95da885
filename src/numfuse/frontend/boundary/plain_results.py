"""Takes a result apart into arrays of one type each, which is all that an export can return."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from numfuse.errors import CaptureError
from numfuse.frontend.control.regions import for_each_option
from numfuse.frontend.trace import refuse
from numfuse.frontend.values import structures
from numfuse.frontend.values.abstract_values import identical, is_choice
from numfuse.frontend.values.convert import as_dtype, value_of
from numfuse.frontend.values.mixed import Mixed, converted, promoted_dtype, types_of
from numfuse.frontend.values.tracers import UNBOUND, TracedArray, Tracer, fresh
from numfuse.ir.graph import Value
from numfuse.ir.types import DType


def plain_results(result: Any) -> dict[str, Value]:
    """By name, such as `result[0]`. Constants that are not numbers are left out."""
    found = {name: _dtype(name, items) for name, items in _candidates(result, "result").items()}
    dtypes = {name: dtype for name, dtype in found.items() if dtype is not None}
    arrays = _arrays(result, "result", dtypes)
    return {name: array.value for name, array in zip(dtypes, arrays, strict=True)}


def _parts(item: Any, name: str) -> list[tuple[Any, str]] | None:
    if not structures.is_container(item) or isinstance(item, structures.Standin):
        return None
    layout, values = structures.split(item)
    steps = structures.steps(layout)
    return [(value, name + step) for value, step in zip(values, steps, strict=True)]


def _candidates(item: Any, name: str) -> dict[str, list[Any]]:
    """What each leaf may be, on the different paths through the function."""
    if is_choice(item):
        paths = [_candidates(option, name) for option in item.options if option is not UNBOUND]
        if any(list(path) != list(paths[0]) for path in paths):
            raise _varies(name)
        return {leaf: [each for path in paths for each in path[leaf]] for leaf in paths[0]}
    if (parts := _parts(item, name)) is None:
        return {name: [item]}
    return {leaf: items for part in parts for leaf, items in _candidates(*part).items()}


def _dtype(name: str, items: list[Any]) -> DType | None:
    """Numbers, and arrays, of several dtypes take the promoted one."""
    first = items[0]
    if any(type(item) is int and not -(2**63) <= item < 2**63 for item in items):
        raise refuse(f"`{name}` does not fit in 64 bits", "return a float")
    if all(map(types_of, items)):
        return as_dtype(promoted_dtype([one for item in items for one in types_of(item)]))
    if all(isinstance(item, TracedArray) for item in items):
        if len({item.ndim for item in items}) == 1:
            return as_dtype(np.result_type(*(item.dtype for item in items)))
    elif not isinstance(first, Tracer | structures.Standin):
        if all(identical(first, item) for item in items):
            return None
    raise _varies(name)


def _arrays(item: Any, name: str, dtypes: Mapping[str, DType]) -> tuple[TracedArray, ...]:
    if is_choice(item):
        return tuple(for_each_option(item, lambda option: _arrays(option, name, dtypes)))
    if (parts := _parts(item, name)) is None:
        convert = converted if isinstance(item, Mixed) else value_of
        return (fresh(convert(item, dtypes[name])),) if name in dtypes else ()
    return tuple(array for part in parts for array in _arrays(*part, dtypes))


def _varies(name: str) -> CaptureError:
    return refuse(
        f"`{name}` is a Python value that is known only at run time, so it cannot be exported",
        "return arrays and numbers in the same structure on every path, "
        "with `np.array` round a list that grows",
    )
