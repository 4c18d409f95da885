"""SciPy's private helpers for a function in pieces, as choices among whole arrays.

SciPy gives each piece only its own elements, which takes arrays of run-time size. The pieces work
element by element, so here each sees them all, and what it makes of the others is dropped.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from numfuse.frontend.trace import current
from numfuse.frontend.values.convert import asarray
from numfuse.frontend.values.lowerings import Unlowered, implements_once_imported
from numfuse.ops import build


def _piece(function: Any, condition: Any, operands: Sequence[Any]) -> Any:
    condition, *spread = np.broadcast_arrays(asarray(condition), *operands)
    return current().call(function, *(_blanked(item, condition) for item in spread))


def _blanked(operand: Any, condition: Any) -> Any:
    """SciPy's loops return at once from a NaN. What is broadcast stays so, to be worked on once."""
    base, _ = build.as_view(operand.value) or (operand.value, None)
    if operand.dtype.kind != "f" or base.ndim < operand.ndim or 1 in base.shape:
        return operand.copy(order="K")
    return np.where(condition, operand, np.nan)


@implements_once_imported("scipy._lib.array_api_extra", "apply_where")
@implements_once_imported("scipy._external.array_api_extra", "apply_where")
def _apply_where(
    cond: Any, args: Any, f1: Any, f2: Any = None, /, *, fill_value: Any = None, xp: Any = None
) -> Any:
    if (f2 is None) == (fill_value is None):
        raise Unlowered
    operands = args if isinstance(args, tuple) else (args,)
    chosen = _piece(f1, cond, operands)
    other = fill_value if f2 is None else _piece(f2, np.logical_not(asarray(cond)), operands)
    return np.where(asarray(cond), chosen, other)


@implements_once_imported("scipy._lib._util", "_lazywhere")
def _lazywhere(cond: Any, arrays: Any, f: Any, fillvalue: Any = None, f2: Any = None) -> Any:
    return _apply_where(cond, tuple(arrays), f, f2, fill_value=fillvalue)


@implements_once_imported("scipy._lib._util", "_lazyselect")
def _lazyselect(condlist: Any, choicelist: Any, arrays: Any, default: Any = 0) -> Any:
    """The last condition that holds counts."""
    arrays = np.broadcast_arrays(*map(asarray, arrays))
    dtype = np.dtype(np.mintypecode([array.dtype.char for array in arrays]))
    result = np.full_like(arrays[0], default, dtype)
    for function, condition in zip(choicelist, condlist, strict=False):
        result = np.where(condition, _piece(function, condition, arrays), result).astype(dtype)
    return result
