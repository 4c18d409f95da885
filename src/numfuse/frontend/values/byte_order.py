"""Which arrays NumPy would hold in the other byte order, such as `>u2` on a little-endian machine.

The graph holds numbers, and so knows only native dtypes. An array that is *swapped* has its order
restored wherever that can be seen: in `.dtype`, in a view as another dtype, and when Python gets
it. For `x` of `>u2`, `x[1:]` and `np.sort(x)` are swapped too, and `x + 0` is not.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from numfuse.frontend.trace import tick
from numfuse.frontend.values.structures import nested
from numfuse.frontend.values.tracers import TracedArray

# These make an array of exactly the `dtype` that they are given, or else of their operand's.
_CONVERSIONS = """
    array asarray asanyarray asarray_chkfinite ascontiguousarray asfortranarray astype require
    empty zeros ones full empty_like zeros_like ones_like full_like eye identity tri ndarray
    arange linspace fromiter
"""
# The new arrays of these have the byte order of their first operand, if they have its dtype.
_REARRANGEMENTS = """
    getitem copy flatten ravel reshape byteswap take take_along_axis compress extract repeat tile
    roll delete insert pad sort partition diag diagflat trim_zeros nan_to_num piecewise imag
    unique unique_values unique_all unique_counts unique_inverse setdiff1d fftshift ifftshift
"""
_CONVERTS = frozenset(_CONVERSIONS.split())
_KEEPS_ORDER = _CONVERTS.union(_REARRANGEMENTS.split())
_SPECIAL = ("meshgrid", "gradient", "round", "around", "matrix_power")  # See `_models`.


def _is_swapped_dtype(item: Any) -> bool:
    if isinstance(item, str) and item[:1] in ("<", ">"):
        with contextlib.suppress(TypeError):
            item = np.dtype(item)
    return isinstance(item, np.dtype) and item.kind in "iufc" and not item.isnative


def matters(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    given = (*args, *kwargs.values())
    return any(x.is_swapped if type(x) is TracedArray else _is_swapped_dtype(x) for x in given)


def lacks_lowering(name: str, kwargs: Mapping[str, Any]) -> bool:
    """Most functions that compute reject a swapped `dtype`, so NumPy is left to answer."""
    takes_any = name.rpartition(".")[2] in (*_CONVERTS, "view", "finfo")
    return _is_swapped_dtype(kwargs.get("dtype")) and not takes_any


def call(
    name: str, lowering: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Run a lowering with a native `dtype`, and give its new arrays the order that NumPy would."""
    name, start = name.rpartition(".")[2], tick()
    if name not in _KEEPS_ORDER and name not in _SPECIAL:
        return _following(lowering(*args, **kwargs), [], start)
    bound = inspect.signature(lowering).bind(*args, **kwargs)
    if name in _CONVERTS and (dtype := bound.arguments.get("dtype")) is not None:
        if is_swapped := _is_swapped_dtype(dtype):
            bound.arguments["dtype"] = np.dtype(dtype).newbyteorder()
        forbids_copy = name != "astype" and kwargs.get("copy") is False
        return _converted(lowering(*bound.args, **bound.kwargs), is_swapped, start, forbids_copy)
    return _following(lowering(*args, **kwargs), _models(name, bound), start)


def _following(result: Any, models: Sequence[Any], start: int) -> Any:
    """Set the order of the arrays that were made since `start`. Views already have theirs."""
    for item, model in itertools.zip_longest(nested(result), models):
        if isinstance(item, TracedArray) and item.cell.birth > start:
            like(item, model)
    return result


def _models(name: str, bound: inspect.BoundArguments) -> Sequence[Any]:
    """For each result of a call with no `dtype`, the argument whose byte order it has."""
    given: list[Any] = [*bound.args, None, None]
    first, second = given[:2]
    match name:
        case "meshgrid":
            return bound.args
        case "full":
            return [second]
        case "compress" | "extract":  # The method has its array first.
            return [first if next(iter(bound.arguments)) == "a" else second]
        case "gradient":
            return [first] * getattr(first, "ndim", 0)
        case "round" | "around" if isinstance(first, TracedArray):
            is_whole = second is None or (type(second) is int and second == 0)
            is_ufunc = first.dtype.kind == "f" and is_whole
            return [] if is_ufunc else [first]
        case "matrix_power":
            return [first] if type(second) is int and second == 0 else []
        case "arange" | "linspace":
            return []
    return [first]


def like(new: TracedArray, model: Any) -> TracedArray:
    """Give a new array the byte order of a model of the same dtype, and otherwise the native."""
    is_alike = isinstance(model, TracedArray) and model.dtype == new.dtype
    new.cell.is_swapped = is_alike and model.is_swapped
    return new


def _converted(result: Any, is_swapped: bool, start: int, forbids_copy: bool) -> Any:
    """A change of order is a cast, so it copies where the lowering saw no need to."""
    if not isinstance(result, TracedArray):
        return result
    if result.is_swapped != is_swapped and result.cell.birth < start:
        if forbids_copy:
            raise ValueError("Unable to avoid copy while creating an array as requested.")
        result = result.copy(order="K")
    if result.cell.birth > start:
        result.cell.is_swapped = is_swapped
    return result
