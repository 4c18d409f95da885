"""The steps of Python's `sum`, which from 3.12 makes up for the rounding of Python's floats.

It uses Neumaier's compensated summation: what each addition rounds away is summed apart, and added
at the end. For `[1e100, 1.0, -1e100]` the total goes 1e100, 1e100, 0, the error 0, 1, 1, and the
sum is 1. CPython has a loop for ints, then one for floats, then from 3.14 one for complex numbers.
An item that does not suit a loop, such as a NumPy scalar, is added plainly, and only a later loop
can follow. Types decide all of this, so compiled code has only the arithmetic.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from numfuse.frontend.control.regions import for_each_option
from numfuse.frontend.trace import current, refuse
from numfuse.frontend.values.convert import python_scalar, value_of
from numfuse.frontend.values.tracers import NOTHING, Choice, Opaque, Traced
from numfuse.ir.graph import Value
from numfuse.ir.python_release import PYTHON
from numfuse.libraries.numpy.operands import COMPLEX128, FLOAT64
from numfuse.ops.build import add, all_of, apply, select, subtract

# Of the real and the imaginary part. None once CPython has left its loops for good.
Errors: TypeAlias = tuple[Any, Any] | None
EXACT = (0.0, 0.0)
_LOOPS = [int, float, complex]
# By the type of the total, the items that its loop takes. Before 3.14, it adds ints plainly.
_TAKES: dict[type, tuple[type, ...]] = {}
if PYTHON >= (3, 12):
    _TAKES[float] = (float, int, bool)
if PYTHON >= (3, 14):
    _TAKES[complex] = (complex, float, np.float64, int, bool)


def step(total: Any, errors: Errors, item: Any) -> Any:
    """The total and its errors, after one more item."""
    if not _TAKES or errors is None:
        return current().call(operator.add, total, item), errors
    if all(map(_adds_plainly, _options(total))) and not any(map(_is_unknown, _options(item))):
        return current().call(operator.add, total, item), errors
    if any(isinstance(part, Choice) for part in (total, errors, item)):
        return _for_each(step, total, errors, item)
    if _is_unknown(total) or _is_unknown(item):
        raise refuse("`sum` is given a Python object of unknown type", "convert it with `float`")
    kind, other = _type(total), _type(item)
    if other in _TAKES.get(kind, ()):
        if other is float or PYTHON >= (3, 14):
            return _compensated(total, errors, item)
        return current().call(operator.add, total, item), errors
    total = current().call(operator.add, settled(total, errors), item)
    after = float if _is_unknown(total) else _type(total)  # It may be one, for all that is known.
    return total, None if _has_left(kind, after) else EXACT


def settled(total: Any, errors: Errors) -> Any:
    """The total with its errors added."""
    if errors is None or (type(errors) is tuple and all(map(_is_zero, errors))):
        return total
    if not any(_type(option) in _TAKES for option in _options(total)):
        return total
    if isinstance(total, Choice) or isinstance(errors, Choice):
        return _for_each(settled, total, errors)
    parts = []
    for part, error in zip(_parts(total), errors, strict=False):
        lost = value_of(error, FLOAT64)
        # A zero would lose the sign of -0.0, and an infinite total has a NaN for its error.
        counts = all_of(apply("not_equal", lost, 0), apply("isfinite", lost))
        parts.append(select(counts, add(part, lost), part))
    return _number(parts)


def _type(item: Any) -> type:
    return item.python_type if isinstance(item, Traced) else type(item)


def _options(item: Any) -> tuple[Any, ...]:
    return item.options if isinstance(item, Choice) else (item,)


def _adds_plainly(total: Any) -> bool:
    return _type(total) is int or issubclass(_type(total), np.generic | np.ndarray)


def _is_unknown(item: Any) -> bool:
    return isinstance(item, Opaque) and item.example is NOTHING


def _has_left(before: Any, after: Any) -> bool:
    """Whether a plain addition of these types gives a Python number that no loop takes up."""
    if after not in _LOOPS or before is int:
        return False
    return before not in _LOOPS or _LOOPS.index(after) <= _LOOPS.index(before)


def _compensated(total: Any, errors: tuple[Any, Any], item: Any) -> tuple[Any, Errors]:
    parts, lost = _parts(total), list(errors)
    for at, term in enumerate(_parts(item)):
        old, parts[at] = parts[at], add(parts[at], term)
        is_larger = apply("greater_equal", apply("absolute", old), apply("absolute", term))
        large, small = select(is_larger, old, term), select(is_larger, term, old)
        rounding = add(subtract(large, parts[at]), small)
        lost[at] = python_scalar(add(value_of(lost[at], FLOAT64), rounding))
    return _number(parts), (lost[0], lost[1])


def _parts(number: Any) -> list[Value]:
    if _type(number) is complex:
        return [apply(name, value_of(number, COMPLEX128)) for name in ("real", "imag")]
    return [value_of(number, FLOAT64)]


def _number(parts: list[Value]) -> Any:
    return python_scalar(parts[0] if len(parts) == 1 else apply("complex", *parts))


def _is_zero(error: Any) -> bool:
    return type(error) is float and not error


def _for_each(function: Callable[..., Any], *items: Any) -> Any:
    """Call it for each option of the first choice among the items."""
    choice = next(item for item in items if isinstance(item, Choice))
    return for_each_option(
        choice, lambda option: function(*(option if item is choice else item for item in items))
    )
