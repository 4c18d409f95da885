"""The functions of `scipy.special`.

The commonest ufuncs have formulas, which run in vectors and on every back end. Each of the others
is a call of SciPy's own loop: see `ops.special`.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from numfuse.frontend.boundary.session import session
from numfuse.frontend.values.broadcasting import broadcast_together
from numfuse.frontend.values.convert import result_like
from numfuse.frontend.values.lowerings import UFUNCS, Unlowered, implements_once_imported
from numfuse.ir.graph import Value
from numfuse.libraries.numpy.choices import common_dtype
from numfuse.libraries.numpy.operands import FLOAT64, converted, operand, some_axes, static, strong
from numfuse.libraries.numpy.ufuncs import call_ufunc
from numfuse.ops import build, special
from numfuse.ops.build import add, apply, divide, multiply, select, subtract
from numfuse.ops.elementwise import FUNCTIONS
from numfuse.ops.elementwise.markers import StopGradient
from numfuse.ops.elementwise.special import decay, logistic
from numfuse.ops.slopes import differentiated_as
from numfuse.ops.tools import scale

_SCIPY = "scipy.special"
_MOST_UNGUARDED = 64  # Elements. For more, asking SciPy for its error modes is a small share.


def _ndtr(x: Value) -> Value:
    # The tail magnifies the rounding of its argument, so float32 is too narrow.
    tail = apply("erfc", multiply(build.cast(x, FLOAT64), -math.sqrt(0.5)))
    return multiply(tail, 0.5)


def _log_expit(x: Value) -> Value:
    return subtract(select(apply("less", x, 0), x, -0.0), apply("log1p", decay(x)))


def _logit(p: Value) -> Value:
    rest = subtract(1, p)
    central = apply("log1p", divide(subtract(add(p, p), 1), rest))
    return select(apply("less", p, 0.25), apply("log", divide(p, rest)), central)


def _times_logarithm(name: str, x: Value, y: Value) -> Value:
    vanishes = build.all_of(apply("equal", x, 0), apply("equal", y, y))
    logarithm = apply(name, y)
    product = multiply(x, logarithm)

    def model() -> Value:
        # Where a probability has underflowed, an infinite slope would make its logit's NaN.
        is_flat = build.all_of(vanishes, apply("invert", apply("isfinite", logarithm)))
        return select(is_flat, 0, product)

    return differentiated_as(select(vanishes, 0, product), model)


def _entr(x: Value) -> Value:
    return select(apply("less", x, 0), -math.inf, _times_logarithm("log", apply("negative", x), x))


_FORMULAS: dict[str, Callable[..., Value]] = {
    **{name: functools.partial(apply, name) for name in FUNCTIONS if FUNCTIONS[name].is_in_scipy},
    **{name: functools.partial(apply, name) for name in ("cbrt", "exp2", "expm1", "log1p")},
    "gammaln": lambda x: select(apply("isinf", x), x, apply("gammaln", x)),
    "ndtr": _ndtr,
    "expit": logistic,
    "log_expit": _log_expit,
    "logit": _logit,
    "xlogy": functools.partial(_times_logarithm, "log"),
    "xlog1py": functools.partial(_times_logarithm, "log1p"),
    "entr": _entr,
}


def _ignores_errors(_: object) -> bool:
    """Whether `special.errstate` is as it starts out. Only a lack of memory raises then."""
    modes = sys.modules[_SCIPY].geterr()
    modes.pop("memory", None)
    return {*modes.values()} == {"ignore"}


def _require_ignored_errors(value: Value) -> None:
    """Other threads have error modes of their own, so under any other mode SciPy makes the call.

    A short call outside loops runs on the caller's thread, where the loop itself obeys the mode.
    """
    trace, size, is_ignoring = session(), value.type.size, _ignores_errors(None)
    is_short = isinstance(size, int) and size <= _MOST_UNGUARDED and not trace.scope.parent
    if not (is_short and is_ignoring):
        trace.inputs.note_fact(sys.modules[_SCIPY].errstate, _ignores_errors, "modes")
    if not is_ignoring:
        raise Unlowered


def _scipy_ufunc(ufunc: np.ufunc, /, *args: Any, **keywords: Any) -> Any:
    name = ufunc.__name__

    def formula(*values: Value) -> Any:
        if name in _FORMULAS and values[0].dtype.kind != "c":
            return _FORMULAS[name](*values)
        _require_ignored_errors(values[0])
        ops = (special.SpecialFunction(name, loop) for loop in ufunc.types)
        op = next(op for op in ops if op.dtypes[0] == [value.dtype for value in values])
        outputs = [replace(op, output=at)(*values) for at in range(ufunc.nout)]
        return outputs if outputs[1:] else outputs[0]

    return call_ufunc(ufunc, formula, *args, **keywords)


UFUNCS[special.MODULE] = _scipy_ufunc


def _shift(peak: Any) -> Any:
    """What to subtract to keep `exp` in range. It cancels, so it needs no derivative."""
    finite: Any = np.where(np.isfinite(peak), peak, 0)
    return result_like(StopGradient()(finite.value), [finite])


@implements_once_imported(_SCIPY, "logsumexp")
def _logsumexp(
    a: Any, axis: Any = None, b: Any = None, keepdims: Any = False, return_sign: Any = False
) -> Any:
    dtype = common_dtype(*(operand(item) for item in (a, b, 1.0) if item is not None))
    if dtype.kind == "c":
        raise Unlowered
    exponents = np.atleast_1d(converted(a, dtype))
    b = None if b is None else converted(b, dtype)
    counted = exponents if b is None else np.where(b == 0, -math.inf, exponents)
    peak = _shift(np.max(counted, axis, keepdims=True, initial=-math.inf))
    terms = np.exp(exponents - peak)
    if b is not None:  # A zero weight silences an infinite term, and still has a slope.
        weights, powers = broadcast_together([b.value, terms.value])
        terms = result_like(scale(weights, powers), [terms, b])
    total = np.sum(terms, axis, keepdims=True)
    results = (
        [np.log(abs(total)) + peak, np.sign(total)]
        if static(return_sign)
        else [np.log(total) + peak]
    )
    if not static(keepdims):
        axes = some_axes(axis, total.ndim)
        results = [np.squeeze(result, axes)[()] for result in results]
    return tuple(results) if results[1:] else results[0]


@implements_once_imported(_SCIPY, "softmax")
def _softmax(x: Any, axis: Any = None) -> Any:
    source = strong(x)
    terms = np.exp(source - np.max(source, axis, keepdims=True))
    return terms / np.sum(terms, axis, keepdims=True)


@implements_once_imported(_SCIPY, "log_softmax")
def _log_softmax(x: Any, axis: Any = None) -> Any:
    source = strong(x)
    shifted = source - _shift(np.max(source, axis, keepdims=True))
    return shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=True))
