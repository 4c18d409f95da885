"""What calls and operators mean in a function that Numba compiles.

The source is Python's, but the meaning is not always. For `x` of int32 and `y` of float32:

    x * x           is an int64, and int64 wraps round
    y * 2.0         is a float64
    y / 0           raises ZeroDivisionError, while `math.sqrt(-1.0)` is NaN

So Numba's own typing gives the signature of each operation on numbers, and the operands are cast
to it. Functions of arrays are captured only where they are known to agree with NumPy's. For
anything else the whole helper is left to Numba.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import numpy as np

from numfuse.errors import CaptureError
from numfuse.frontend import placement
from numfuse.frontend.boundary.inputs import resolved
from numfuse.frontend.boundary.session import session
from numfuse.frontend.python import dialects
from numfuse.frontend.python.objects import BoundMethod
from numfuse.frontend.python.operators import type_of as python_type_of
from numfuse.frontend.trace import refuse
from numfuse.frontend.values import lowerings, structures
from numfuse.frontend.values.convert import require, truth, value_of
from numfuse.frontend.values.lowerings import DECLINED, Unlowered
from numfuse.frontend.values.storage import refuse_if
from numfuse.frontend.values.tracers import TracedArray, Tracer
from numfuse.frontend.values.wide_ints import LARGEST, SMALLEST
from numfuse.ir.types import BOOL, INDEX, DType
from numfuse.libraries.numba import types
from numfuse.libraries.numba.frozen import codes, frozen
from numfuse.libraries.numba.types import cast, converted, dtype_for, is_numeric, numba, type_of
from numfuse.libraries.numpy.formulas import COMPARISONS
from numfuse.libraries.numpy.operands import COMPLEX128, FLOAT64, UINT64, dtype_of, folded
from numfuse.libraries.numpy.operators import UFUNC_OF
from numfuse.ops import build


def _among(module: Any, names: str) -> dict[Any, str]:
    return {getattr(module, name): name for name in names.split() if hasattr(module, name)}


_IN_PLACE = _among(
    operator, "iadd isub imul itruediv ifloordiv imod ipow ilshift irshift iand ior ixor"
)
_DIVISIONS = (np.divide, np.floor_divide, np.remainder, np.divmod)
_AS_UFUNCS = _among(
    math,
    """sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh asin acos atan atan2
    asinh acosh atanh hypot fabs copysign floor ceil trunc isnan isinf isfinite degrees radians
    pow gcd""",
) | {round: "rint"}
_ON_STRUCTURE = (
    *(len, range, enumerate, zip, operator.getitem, operator.not_, operator.is_, operator.is_not),
    *(math.erf, math.erfc, math.gamma, math.lgamma),
)
# By name, as NumPy's functions and as methods. These keep or are told their dtype.
_OF_ANY_DTYPE = frozenset(
    """zeros ones empty zeros_like ones_like empty_like eye identity copy reshape ravel flatten
    transpose astype min max argmin argmax any all sort nonzero conjugate""".split()  # noqa: SIM905
)
_OF_DEFAULT_DTYPES = frozenset(
    """full full_like array asarray arange linspace sum prod mean var std cumsum cumprod dot outer
    where clip diff concatenate searchsorted count_nonzero norm cross trace fill""".split()  # noqa: SIM905
)
_DEFAULT_DTYPES = frozenset({BOOL, INDEX, FLOAT64, COMPLEX128})


def left_to_numba(what: str) -> CaptureError:
    return refuse(
        f"Numba may give {what} a meaning of its own", "decorate that helper with `nf.jit`"
    )


def _plainly(function: Any, /, *args: Any, **keywords: Any) -> Any:
    with dialects.using(None):
        return placement.call_placing(function, *args, **keywords)


def _signature(function: Any, args: Sequence[Any]) -> Any:
    try:
        found = types.context().resolve_function_type(function, tuple(map(type_of, args)), {})
    except numba("core.errors.NumbaError"):
        raise Unlowered from None
    if found is None:
        raise Unlowered
    return found


def _is_jitable(function: FunctionType) -> bool:
    """Under `overload`, unlike `register_jitable`, Numba runs other code than the function's."""
    try:
        templates = types.context().resolve_value_type(function).templates
    except (ValueError, AttributeError, numba("core.errors.NumbaError")):
        return False
    overloads = (getattr(template, "_overload_func", None) for template in templates)
    return all(getattr(one, "__qualname__", "").startswith("register_jitable") for one in overloads)


def _as_dtype(item: Any) -> Any:
    return dtype_for(item) if types.is_scalar_type(item) else item


@dataclass
class Dialect:
    function: FunctionType
    checks_division: bool | None  # None where Numba checks only some, as with `parallel=True`.
    item_dtype: DType | None = None  # Of its lists, if Numba has given them all the same.
    _folded: set[int] = field(default_factory=set)

    def run(self, *args: Any, **keywords: Any) -> Any:
        with dialects.using(self):
            result = placement.call_placing(self.function, *args, **keywords)
        self._require_certain([result])
        return result

    def __call__(self, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        try:
            return self._call(resolved(function), tuple(map(types.unified, args)), keywords)
        except (Unlowered, TypeError, OverflowError):
            name = function.name if type(function) is BoundMethod else lowerings.name_of(function)
            raise left_to_numba(f"this `{name}`") from None

    def _call(self, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if isinstance(function, Tracer):
            raise Unlowered
        if function in UFUNC_OF and all(type(item) is int for item in args):
            if (constant := self._fold(function, args)) is not None:
                return constant
        self._require_certain((args, keywords))
        if type(function) is FunctionType and (found := self._source(function)):
            return found(
                *(converted(x, type_of(x)) if is_numeric(x) else x for x in args), **keywords
            )
        if function is numba("prange"):
            function = range
        if args and not keywords and all(map(is_numeric, args)):
            if (result := self._on_numbers(function, args)) is not None:
                return result
        if function is operator.setitem and isinstance(args[0], TracedArray):
            value = args[2] if isinstance(args[2], TracedArray) else cast(args[2], args[0].dtype)
            return _plainly(function, args[0], args[1], value)
        if (result := self._on_list(function, args, keywords)) is not DECLINED:
            return result
        if function is range and any(dtype_of(item) == UINT64 for item in args):
            raise Unlowered
        is_error = isinstance(function, type) and issubclass(function, Exception)
        is_helper = (type(function).__module__, type(function).__name__) in lowerings.CALLABLES
        if is_helper:
            return placement.call_placing(function, *args, **keywords)
        if is_error or function in _ON_STRUCTURE:
            return _plainly(function, *args, **keywords)
        return self._on_arrays(function, args, keywords)

    def _source(self, function: FunctionType) -> Any:
        """What runs a function that this one defines, or that is under `register_jitable`."""
        trace = session()
        if id(function) in trace.defined:
            return lambda *args, **keywords: placement.call_placing(function, *args, **keywords)
        if (position := trace.inputs.positions.get(id(function))) is None:
            return None
        if not _is_jitable(real := trace.inputs.flat.items[position]):
            raise Unlowered
        return Dialect(frozen(real), self.checks_division or None).run

    def _fold(self, function: Any, args: tuple[int, ...]) -> int | None:
        """CPython folds `2**64 - 1` exactly before Numba sees it, but not `2**BITS - 1`."""
        if UFUNC_OF[function] in (np.power, np.left_shift) and not 0 <= args[1] <= 128:
            return None
        if (UFUNC_OF[function] in _DIVISIONS and not args[1]) or function is divmod:
            return None
        if type(result := function(*args)) is not int:
            return None
        if any(n in self._folded or not SMALLEST <= n <= LARGEST for n in (*args, result)):
            self._folded.add(result)
        return result

    def _require_certain(self, items: Any) -> None:
        for item in structures.nested(items) if self._folded else ():
            if type(item) is int and item in self._folded:
                if not any(item in code.co_consts for code in codes(self.function.__code__)):
                    raise left_to_numba("a constant that has passed 64 bits")

    def _on_numbers(self, function: Any, args: Sequence[Any]) -> Any:
        """None unless this is a function of numbers."""
        if function in UFUNC_OF:
            return self._operate(function, UFUNC_OF[function], args)
        if isinstance(function, np.ufunc) and function.nout == 1:
            loop = numba("np.numpy_support.ufunc_find_matching_loop")(
                function, list(map(type_of, args))
            )
            if loop is None:
                raise Unlowered
            return _plainly(function, *map(cast, args, map(dtype_for, loop.inputs)))
        if function in (min, max) and len(args) > 1:
            dtype = dtype_for(types.context().unify_types(*map(type_of, args)))
            return _plainly(function, *(cast(item, dtype) for item in args))
        if function in _AS_UFUNCS and (function is not round or len(args) == 1):
            signature, ufunc = _signature(function, args), getattr(np, _AS_UFUNCS[function])
            result, given = dtype_for(signature.return_type), dtype_of(args[0])
            if result.kind in "iu" and given.kind in "biu" and len(args) == 1:
                return cast(args[0], result)  # It is whole already.
            within = result if result.kind == "f" or ufunc is np.gcd else FLOAT64
            return cast(_plainly(ufunc, *(cast(item, within) for item in args)), result)
        if function is complex and len(args) == 2:
            return cast(_plainly(complex, *args), dtype_for(_signature(complex, args).return_type))
        if function in (int, float, complex) and len(args) == 1:
            return cast(args[0], dtype_for(_signature(function, args).return_type))
        if function is bool:
            return _plainly(bool, *args)
        if isinstance(function, type) and issubclass(function, np.generic):
            return cast(args[0], np.dtype(function))
        return cast(args[0], dtype_for(function)) if types.is_scalar_type(function) else None

    def _operate(self, function: Any, ufunc: np.ufunc, args: Sequence[Any]) -> Any:
        signature = _signature(function, args)
        dtypes = list(map(dtype_for, signature.args))
        result = signature.return_type
        result = dtype_for(result[0] if ufunc is np.divmod else result)
        if ufunc.__name__ in COMPARISONS:
            common = dtype_for(types.context().unify_types(*signature.args))
            return _plainly(function, *(cast(item, common) for item in args))
        within = dtypes[0] if len(args) == 1 and dtypes[0] != BOOL else result  # It widens after.
        operands = [
            cast(cast(item, dtype), within) for item, dtype in zip(args, dtypes, strict=True)
        ]
        if ufunc in _DIVISIONS and self.checks_division:
            require(truth(operands[1]), ZeroDivisionError, "division by zero")
        elif ufunc in _DIVISIONS and self.checks_division is None:
            message = "Numba may or may not raise for this division by zero"
            refuse_if(truth(_plainly(operator.not_, operands[1])), message, "test for zero first")
        if ufunc in (np.floor_divide, np.divmod) and result == INDEX:
            pairs = zip(map(value_of, operands), (SMALLEST, -1), strict=True)
            overflows = build.all_of(*(folded("equal", *pair) for pair in pairs))
            refuse_if(overflows, "this quotient does not fit in 64 bits", "use floats")
        if ufunc is np.power and result.kind in "iu":
            message = "Numba gives an int to a negative power a meaning of its own"
            refuse_if(truth(_plainly(operator.lt, args[1], 0)), message, "make the base a float")
        return _plainly(function, *operands)

    def _on_list(self, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """What is put in a list is converted to its type."""
        owner, name = args[0] if args else None, None
        if python_type_of(getattr(function, "__self__", None)) is list:
            owner, name = function.__self__, function.__name__
        if python_type_of(owner) is not list or self.item_dtype is None or keywords:
            return DECLINED
        if name == "append" or function is operator.setitem:
            return _plainly(function, *args[:-1], cast(args[-1], self.item_dtype))
        if function is np.array and len(args) == 1:  # An empty one keeps its type too.
            return _plainly(function, owner, self.item_dtype)
        return _plainly(function, *args) if name == "pop" or function is bool else DECLINED

    def _on_arrays(self, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        is_method = type(function) is BoundMethod
        args = tuple(map(_as_dtype, args))
        keywords = {key: _as_dtype(types.unified(item)) for key, item in keywords.items()}
        leaves = list(structures.nested((function.receiver if is_method else None, args, keywords)))
        dtypes: set[DType] = {
            dtype_of(types.unified(x))
            for x in leaves
            if isinstance(x, TracedArray) or is_numeric(x)
        }
        if is_method or str(getattr(function, "__module__", "")).startswith("numpy"):
            name = function.name if is_method else function.__name__
        else:
            name = None
        if function in UFUNC_OF or function is operator.matmul or isinstance(function, np.ufunc):
            cells = [id(item.cell) for item in args if isinstance(item, TracedArray)]
            overlaps = len(set(cells)) < len(cells) and args[0] is not args[1]
            writes = function in _IN_PLACE or len(args) > getattr(function, "nin", 2)
            is_logic = function in (operator.and_, operator.or_, operator.invert, operator.xor)
            is_known = bool(cells) and not (writes and overlaps) and (dtypes != {BOOL} or is_logic)
            is_known &= dtypes <= _DEFAULT_DTYPES or [one.kind for one in dtypes] == ["f"]
        else:
            is_known = name in _OF_ANY_DTYPE or (
                name in _OF_DEFAULT_DTYPES and dtypes <= _DEFAULT_DTYPES
            )
            is_known &= not is_method or isinstance(function.receiver, Tracer)
        if not is_known:
            raise Unlowered
        return _plainly(function, *args, **keywords)
