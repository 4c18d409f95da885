"""`is` between Python numbers or tuples, which compiled code holds by value.

Programs use it for sentinels, as in `fill is np.nan`, and `in` uses it to find a NaN.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from numfuse.frontend.boundary.session import session
from numfuse.frontend.trace import current, refuse
from numfuse.frontend.values.convert import value_of
from numfuse.frontend.values.storage import refuse_if
from numfuse.frontend.values.tracers import TracedScalar
from numfuse.ir.graph import Value
from numfuse.ir.types import BOOL_SCALAR, INDEX, Array
from numfuse.ops import build
from numfuse.ops.elementwise import Bitcast, Elementwise

_SHARED_INTS = range(-5, 257)  # CPython has one object for each.


def _is_traced(item: Any, kind: type) -> bool:
    return isinstance(item, TracedScalar) and item.python_type is kind


def are_floats(left: Any, right: Any) -> bool:
    """Whether both are Python floats, and at least one is known only at run time."""
    pair = (left, right)
    is_float = (type(item) is float or _is_traced(item, float) for item in pair)
    return all(is_float) and any(isinstance(item, TracedScalar) for item in pair)


def of_numbers(left: Any, right: Any) -> Value | None:
    """`left is right`, or None unless they are numbers of which that is decided at run time."""
    for one, other in ((left, right), (right, left)):
        if _is_traced(one, int) and type(other) is int and other in _SHARED_INTS:
            return build.apply("equal", one.value, other)
    return _of_floats(left, right, only_nan=False) if are_floats(left, right) else None


def of_inputs(left: Any, right: Any) -> Value | None:
    """`left is right` for tuples and numbers that are passed in, whose identity has no guard."""
    inputs = session().inputs
    is_tuple = type(left) is type(right) is tuple
    is_number = isinstance(left, TracedScalar) and _is_traced(right, left.python_type)
    positions = [inputs.positions.get(id(item)) for item in (left, right)]
    if left is right or None in positions or not (is_tuple or is_number):
        return None
    return inputs.parameter(BOOL_SCALAR, functools.partial(_compare, positions, []))


def require_unequal_texts(left: Any, right: Any) -> None:
    """Before `left is right`. Strings are guarded by value, and equal ones may be two objects."""
    if type(left) is type(right) and type(left) in (str, bytes) and left == right:
        if current().decisions.may_break:
            raise refuse("`is` compares two equal strings", "compare them with `==`")


def is_one_nan(left: Any, right: Any) -> Value:
    """Whether two things that `==` tells apart are one object, which a container takes as equal."""
    numbers = [item for item in (left, right) if type(item) is float]
    if not are_floats(left, right) or not np.isnan(numbers).all():
        return build.constant(left is right)
    return _of_floats(left, right, only_nan=True)


def _of_floats(left: Any, right: Any, only_nan: bool) -> Value:
    """The call compares its inputs. A float that has passed a join has lost its identity."""
    traced = [item for item in (left, right) if isinstance(item, TracedScalar)]
    if len(traced) == 2 and left.value is right.value:
        return build.constant(True)
    if any(x.value.producer and isinstance(x.value.producer.op, Elementwise) for x in traced):
        return build.constant(False)  # Arithmetic makes a new object.
    inputs = session().inputs
    positions = [inputs.positions.get(id(item)) for item in traced]
    if None not in positions:
        others = [item for item in (left, right) if type(item) is float]
        return inputs.parameter(BOOL_SCALAR, functools.partial(_compare, positions, others))
    a, b = (value_of(item, np.dtype(float)) for item in (left, right))
    doubt = build.apply("equal", Bitcast(INDEX)(a), Bitcast(INDEX)(b))
    doubt = build.all_of(doubt, build.apply("isnan", a)) if only_nan else doubt
    hint = "compare values instead, with `math.isnan` or `==`"
    refuse_if(doubt, "compiled code cannot tell whether these two floats are one object", hint)
    return build.constant(False)


def _compare(positions: Sequence[Any], others: Sequence[float], items: Sequence[Any]) -> Array:
    left, right = [items[at] for at in positions] + list(others)
    return np.array(left is right)
