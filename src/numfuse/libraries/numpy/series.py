"""The series of `np.polynomial`, as classes and as functions, captured from NumPy's source."""

from __future__ import annotations

import inspect
import warnings
from typing import Any

import numpy as np
from numpy import polynomial
from numpy.polynomial import polyutils

from numfuse.frontend.origins import cover, is_covered
from numfuse.frontend.python.library_source import from_source
from numfuse.frontend.trace import current
from numfuse.frontend.values.convert import asarray
from numfuse.frontend.values.lowerings import DECLINED, HANDLERS, Unlowered, implements
from numfuse.frontend.values.storage import refuse_if
from numfuse.libraries.numpy.operands import FLOAT64
from numfuse.ops import build

_PREFIXES = {
    "Polynomial": "poly",
    "Chebyshev": "cheb",
    "Legendre": "leg",
    "Laguerre": "lag",
    "Hermite": "herm",
    "HermiteE": "herme",
}
_OPERATIONS = "val val2d val3d grid2d grid3d vander vander2d vander3d fit der int"

for _name, _prefix in _PREFIXES.items():
    cover("numpy.polynomial", _name, *(_prefix + each for each in _OPERATIONS.split()))


def _warn(message: Any, category: Any = None, *args: Any, **keywords: Any) -> Any:
    """As for `np.polyfit`, a poor fit is done again in Python where it can be, to warn of it."""
    if category is not np.exceptions.RankWarning or current().library_calls is None:
        return DECLINED
    if current().may_break_here():
        message = "this fit is poorly conditioned, and only NumPy can warn of that"
        refuse_if(build.constant(True), message, "lower the degree, or pass `full=True`")
    return None


HANDLERS[warnings.warn] = _warn


@implements(polyutils.getdomain)
def _domain(x: Any) -> Any:
    """From NumPy 2.6 on the source calls `np.minmax`, which has no lowering."""
    (points,) = current().call(polyutils.as_series, [x], trim=False)
    if points.dtype.kind == "c":
        return from_source(polyutils.getdomain, x)
    return np.stack([points.min(), points.max()])


@implements(inspect.getattr_static(polynomial.Polynomial, "convert"), creates=True)
def _convert(self: Any, domain: Any = None, kind: Any = None, window: Any = None) -> Any:
    """The source does arithmetic on series, each step of which may trim them to another length.

    Here each polynomial of the old basis follows from the two before it, in the new basis.
    """
    call, kind = current().call, kind or type(self)
    if not (is_covered(self) and is_covered(kind)):
        raise Unlowered
    coef, old_domain, old_window, symbol = (
        call(getattr, self, name) for name in ("coef", "domain", "window", "symbol")
    )
    like = call(kind, coef, domain, window, symbol)
    domain, window = (call(getattr, like, name) for name in ("domain", "window"))
    if any(asarray(item).dtype != FLOAT64 for item in (coef, old_domain, domain)):
        raise Unlowered
    (start, scale), (offset, stretch) = (
        call(polyutils.mapparms, *ends) for ends in ((old_domain, old_window), (window, domain))
    )
    count = len(coef)
    old, new = (_times_x(cls, count) for cls in (type(self), kind))
    identity = asarray(np.eye(count))
    step = (start + scale * offset) * identity + (scale * stretch) * asarray(new)
    basis = [identity[0]]
    for at in range(count - 1):
        rest = step @ basis[at] - old[at, at] * basis[at]
        basis.append((rest - old[at - 1, at] * basis[at - 1] if at else rest) / old[at + 1, at])
    found = coef @ np.stack(basis)
    degree = np.max((found != 0) * asarray(np.arange(count)))
    return call(kind, found[: degree + 1], domain, window, symbol)


def _times_x(cls: type, count: int) -> Any:
    """The matrix that multiplies a series by `x`, less the term that this adds."""
    times_x = getattr(inspect.getmodule(cls), f"{_PREFIXES[cls.__name__]}mulx")
    columns = (times_x(unit) for unit in np.eye(count))
    return np.transpose([np.pad(column, (0, count))[:count] for column in columns])
