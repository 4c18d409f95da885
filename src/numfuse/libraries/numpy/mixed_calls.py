"""Makes one call for all the types of a mixed number, where they would compute the same.

`total + x[i]`, with `total` the Python 0 or a float64, is one addition of float64 either way.
Whatever is declined here is captured once for each type, in a branch on the tag.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from numfuse.frontend.containers.dynamic_lists import ListStorage
from numfuse.frontend.control import regions
from numfuse.frontend.python.objects import BoundMethod
from numfuse.frontend.trace import current
from numfuse.frontend.values import structures
from numfuse.frontend.values.convert import is_python_number
from numfuse.frontend.values.lowerings import DECLINED, RULES, Unlowered
from numfuse.frontend.values.mixed import (
    Mixed,
    Number,
    cast_constant,
    converted,
    options_of,
    retagged,
    type_of_number,
    types_of,
)
from numfuse.frontend.values.tracers import Traced, TracedArray, TracedScalar
from numfuse.ir.graph import Value
from numfuse.ir.types import BOOL, DTYPES, INDEX, TAG, DType, kind_of
from numfuse.libraries.numpy.choices import common_dtype
from numfuse.libraries.numpy.formulas import COMPARISONS
from numfuse.libraries.numpy.operands import COMPLEX128, FLOAT64, dtype_of, strong
from numfuse.libraries.numpy.operators import UFUNC_OF
from numfuse.libraries.numpy.ufuncs import loop_dtypes, promotes_as
from numfuse.ops import build

Case = tuple[Any, ...]  # The operands, for one value of each tag.
_MOST_CASES = 27
_SEQUENCES = (list, tuple, str)
_NEVER_FAIL = ("add", "subtract", "multiply", "negative", "positive")  # Of Python's floats.
_OF_INTS = "ceil comb dist factorial floor fsum gcd isqrt lcm ldexp perm prod sumprod trunc"
# The functions that begin by converting their arguments to a dtype.
_CONVERTING: dict[Any, DType] = {
    **{
        function: FLOAT64
        for name, function in vars(math).items()
        if callable(function) and not name.startswith("_") and name not in _OF_INTS.split()
    },
    **{dtype.type: dtype for dtype in DTYPES if dtype.kind in "fc"},
    float: FLOAT64,
    complex: COMPLEX128,
}
_OF_VALUE = (bool, int, math.floor, math.ceil)  # Equal numbers of any types give the same.


def call_once(function: Any, args: Case, kwargs: Mapping[str, Any]) -> Any:
    """The result of a call with mixed numbers in its arguments, or DECLINED."""
    if isinstance(function, BoundMethod) or not isinstance(function, Hashable):
        return DECLINED
    ufunc = function if isinstance(function, np.ufunc) else UFUNC_OF.get(function)
    if ufunc and ufunc.nout == 1 and not ufunc.signature and set(kwargs) <= {"out"}:
        if (result := _calculated(function, ufunc, args, kwargs)) is not DECLINED:
            return result
    simpler = _simplified(function, args, kwargs)
    if _count(simpler) < _count(args):
        return current().call(function, *simpler, **kwargs)
    is_numpys = str(getattr(function, "__module__", "")).startswith("numpy")
    if (ufunc or is_numpys) and "dtype" not in kwargs and not _is_given_dtype(function, args):
        for at, item in enumerate(args if ufunc else args[:1]):
            if _is_vector(item) and (not ufunc or any(isinstance(x, TracedArray) for x in args)):
                return _as_array(item, functools.partial(_call_with, function, args, kwargs, at))
    return DECLINED


def _call_with(function: Any, args: Case, kwargs: Mapping[str, Any], at: int, new: Any) -> Any:
    return current().call(function, *args[:at], new, *args[at + 1 :], **kwargs)


def _count(item: Any) -> int:
    return sum(isinstance(leaf, Mixed) for leaf in structures.nested(item))


def _is_given_dtype(function: Any, args: Case) -> bool:
    return function in (np.array, np.asarray) and len(args) > 1


def _simplified(function: Any, args: Case, kwargs: Mapping[str, Any]) -> Case:
    """The arguments, with a plain number for each mixed one whose type cannot matter."""
    if function in _CONVERTING:
        return tuple(_stored(_CONVERTING[function], item) for item in args)
    if function in _OF_VALUE:
        return tuple(map(_exact, args))
    if function in (range, operator.index):
        return tuple(map(_index, args))
    if function in (operator.getitem, operator.setitem):
        owner, key, *value = args
        if isinstance(owner, TracedArray):
            value = [_each(functools.partial(_stored, owner.dtype), item) for item in value]
        is_indexed = isinstance(owner, TracedArray | ListStorage) or type(owner) in _SEQUENCES
        return (owner, _each(_index, key) if is_indexed else key, *value)
    if function in (np.array, np.asarray) and args:
        dtype = args[1] if len(args) > 1 else kwargs.get("dtype")
        if isinstance(dtype, type | str | np.dtype) and np.dtype(dtype) in DTYPES:
            return (_each(functools.partial(_stored, np.dtype(dtype)), args[0]), *args[1:])
    if function in (np.where, np.clip) and len(args) == 3 and isinstance(args[0], Traced):
        return (args[0], *_weighed(args[1:], [strong(args[0])] if function is np.clip else []))
    return args


def _each(convert: Callable[[Any], Any], item: Any) -> Any:
    return structures.map_nested(convert, item) if _count(item) else item


def _stored(dtype: DType, item: Any) -> Any:
    """A mixed number as an element of this dtype, unless converting it may raise."""
    if not isinstance(item, Mixed):
        return item
    types = types_of(item)
    if kind_of(dtype) != "c" and any(one.dtype.kind == "c" for one in types):
        return item
    if dtype.kind in "iu" and not all(one.fits(dtype) for one in types):
        return item
    return TracedScalar(converted(item, dtype))


def _exact(item: Any) -> Any:
    if isinstance(item, Mixed) and item.shared.dtype.kind != "c":
        if all(one.fits(item.shared.dtype) for one in types_of(item)):
            return TracedScalar(item.shared)
    return item


def _index(item: Any) -> Any:
    is_whole = all(one.dtype.kind in "iu" for one in types_of(item))
    return _stored(INDEX, item) if is_whole else item


def _weighed(operands: Case, others: Sequence[Any]) -> Case:
    """For a function that converts its operands to their common dtype."""
    if not all(types_of(item) or isinstance(item, TracedArray) for item in operands):
        return operands
    cases = itertools.product(*map(options_of, operands))
    dtypes = {common_dtype(*others, *case) for case in cases}
    dtype = dtypes.pop()
    return operands if dtypes else tuple(_stored(dtype, item) for item in operands)


def _is_vector(item: Any) -> bool:
    """Whether this is nested lists of numbers, of which some are mixed."""
    is_nested = type(item) in (list, tuple)
    return is_nested and bool(_count(item)) and all(map(types_of, structures.nested(item)))


def _as_array(numbers: Any, use: Callable[[Any], Any]) -> Any:
    """`use` the numbers, all in the dtype that an array of them has."""
    present: dict[DType, list[Value]] = {}
    for item in structures.nested(numbers):
        for at, one in enumerate(types_of(item)):
            is_met = build.apply("equal", item.tag, at) if isinstance(item, Mixed) else None
            present.setdefault(one.dtype, []).append(is_met or build.constant(True))
        if len(dtypes := {one.dtype for one in types_of(item)}) == 1:
            present[dtypes.pop()].append(build.constant(True))

    def element(dtype: DType, item: Any) -> TracedScalar:
        types = types_of(item)
        among = [one for one in types if np.can_cast(one.dtype, dtype)]
        return TracedScalar(converted(item, dtype, None if among == types else among))

    return regions.for_each_dtype(
        {dtype: build.any_of(*flags) for dtype, flags in present.items()},
        lambda dtype: use(structures.map_nested(functools.partial(element, dtype), numbers)),
    )


def _calculated(function: Any, ufunc: np.ufunc, args: Case, kwargs: Mapping[str, Any]) -> Any:
    """An operator or a ufunc, if every case computes in the same dtypes."""
    operands, rest = args[: ufunc.nin], args[ufunc.nin :]
    if not all(types_of(item) or isinstance(item, TracedArray) for item in operands):
        return DECLINED
    # Numbers that follow from one another share a tag, so not all pairs of options can meet.
    sizes = {item.tag: len(item.options) for item in operands if isinstance(item, Mixed)}
    if not sizes or len(operands) < ufunc.nin or math.prod(sizes.values()) > _MOST_CASES:
        return DECLINED
    cases: dict[tuple[int, ...], Case] = {}
    for tags in itertools.product(*map(range, sizes.values())):
        chosen = dict(zip(sizes, tags, strict=True))
        cases[tags] = tuple(
            item.options[chosen[item.tag]] if isinstance(item, Mixed) else item for item in operands
        )
    is_scalar = not (rest or kwargs or any(isinstance(item, TracedArray) for item in operands))
    varying = [case for case in cases.values() if not (is_scalar and _is_constant(case))]
    found = {_dtypes(function, ufunc, operands, case) for case in varying}
    if len(found) != 1 or (dtypes := found.pop()) is None:
        return DECLINED
    outcomes = {tags: _outcome(function, case, dtypes) for tags, case in cases.items() if is_scalar}
    if DECLINED in outcomes.values():
        return DECLINED
    for tags, outcome in outcomes.items():
        if outcome is None or (
            outcome.bits is None and outcome.is_python and _may_fail(ufunc, dtypes)
        ):
            is_met = [build.apply("equal", tag, at) for tag, at in zip(sizes, tags, strict=True)]
            checks = functools.partial(_for_checks, function, cases[tags])
            regions.branch(build.all_of(*is_met), checks, lambda: None, is_guess=True)
    plain = [
        TracedScalar(converted(item, dtype)) if isinstance(item, Mixed) else item
        for item, dtype in zip(operands, dtypes, strict=False)
    ]
    result = current().call(function, *plain, *rest, **kwargs)
    return _typed(result.value, sizes, outcomes) if is_scalar else result


def _is_constant(case: Case) -> bool:
    return not any(isinstance(item, Traced) for item in case)


def _dtypes(function: Any, ufunc: np.ufunc, operands: Case, case: Case) -> tuple[DType, ...] | None:
    """Those of the operands and the result, if NumPy's loop for them gives this case's value."""
    try:
        if function is not ufunc and all(map(is_python_number, case)):
            given = _python_dtypes(ufunc, case)
        else:
            given = list(map(promotes_as, case))
        dtypes = tuple(loop_dtypes(ufunc, [*given, None]))
    except (TypeError, Unlowered):
        return None
    if given[0] is complex and len(case) == 2 and dtype_of(case[1]) == FLOAT64:
        return None  # Python's complex takes a float64 without asking NumPy.
    if ufunc is np.power:
        is_whole = dtypes[0].kind in "iub" and not (type(case[1]) is int and case[1] >= 0)
        if is_whole or (isinstance(case[0], TracedArray) and isinstance(operands[1], Mixed)):
            return None
    for item, operand, dtype in zip(case, operands, dtypes, strict=False):
        if isinstance(operand, Mixed) and is_python_number(item) and dtype.kind in "iu":
            if not types_of(item)[0].fits(dtype):
                return None
    return dtypes


def _python_dtypes(ufunc: np.ufunc, case: Case) -> list[Any]:
    """Raises TypeError unless Python, where it raises nothing, computes what NumPy does."""
    name, types = ufunc.__name__, [types_of(item)[0] for item in case]
    dtype = np.result_type(*(one.dtype for one in types))
    if dtype == BOOL and not name.startswith("bitwise_"):
        dtype = INDEX
    is_rounded = name in COMPARISONS and not all(one.fits(dtype) for one in types)
    is_plain = name in (*_NEVER_FAIL, "absolute") and all(one.dtype == dtype for one in types)
    if is_rounded or (dtype == COMPLEX128 and not is_plain):
        raise TypeError
    return [dtype] * len(case)


def _may_fail(ufunc: np.ufunc, dtypes: Sequence[DType]) -> bool:
    name = ufunc.__name__
    return name not in COMPARISONS and not (name in _NEVER_FAIL and dtypes[0].kind in "fc")


def _for_checks(function: Any, case: Case) -> None:
    current().call(function, *case)


def _outcome(function: Any, case: Case, dtypes: Sequence[DType]) -> Any:
    """The result's type. None if the case raises, and DECLINED if it needs code of its own."""
    if not _is_constant(case):
        is_python = not isinstance(function, np.ufunc) and all(map(is_python_number, case))
        return Number(dtypes[-1], is_python)
    with np.errstate(all="ignore"):
        try:
            own = type_of_number(function(*case))
        except (ArithmeticError, TypeError, ValueError):
            return None
        pairs = zip(case, dtypes, strict=False)
        shared = function(*(cast_constant(item, dtype)[()] for item, dtype in pairs))
    if own is None or cast_constant(own.constant, dtypes[-1]).tobytes() != shared.tobytes():
        return DECLINED
    return own if kind_of(dtypes[-1]) in "fc" or own.fits(dtypes[-1]) else DECLINED


def _typed(
    value: Value, sizes: Mapping[Value, int], outcomes: Mapping[tuple[int, ...], Number | None]
) -> Any:
    """`value`, with the type that it has in each case."""
    met = {one for one in outcomes.values() if one}
    types = sorted({one.opened if one.opened in met else one for one in met}, key=Number.rank)
    options = [one.holding(value) if one.bits is None else one.constant for one in types]
    if len(options) == 1:
        return options[0]

    def tag_of(chosen: tuple[int, ...]) -> Value:
        if len(chosen) < len(sizes):
            tag, size = list(sizes.items())[len(chosen)]
            return retagged(tag, [tag_of((*chosen, at)) for at in range(size)])
        one = outcomes[chosen] or types[0]
        return build.constant(types.index(one if one in types else one.opened), TAG)

    return Mixed(tag_of(()), options, value)


RULES.call_mixed = call_once
