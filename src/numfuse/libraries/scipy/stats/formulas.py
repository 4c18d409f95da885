"""Formulas of particular distributions, where SciPy's own do not suit `univariate`.

Some are written with masks, and are given here element by element. Others have a branch for a
shape of exactly 0, which has no slope in that shape. They keep SciPy's values, and are
differentiated as one smooth expression.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from numfuse.frontend.python import library_source
from numfuse.frontend.trace import current
from numfuse.frontend.values.convert import result_like, value_of
from numfuse.frontend.values.lowerings import (
    implements_once_imported,
    imported,
)
from numfuse.ops.slopes import differentiated_as

_CONTINUOUS = "scipy.stats._continuous_distns"


def _special(name: str, *args: Any) -> Any:
    return current().call(imported("scipy.special", name), *args)


def _from_smaller_tail(own: Any, other: Any) -> Any:
    """The logarithm of a probability, given that and the logarithm of its complement."""
    return np.where(own > -0.1, np.log1p(-np.exp(other)), own)


@implements_once_imported(_CONTINUOUS, "_log_gauss_mass")
def _log_mass(a: Any, b: Any) -> Any:
    """Of a standard normal between two points. Two in the right tail are mirrored."""
    low, high = np.where(a > 0, -b, a), np.where(a > 0, -a, b)
    is_tail = high <= 0
    outer, inner = _special("log_ndtr", low), _special("log_ndtr", np.where(is_tail, high, -high))
    tail = inner + np.log(-np.expm1(outer - inner))
    return np.where(is_tail, tail, np.log1p(-np.exp(outer) - np.exp(inner)))


def _truncated_tail(is_upper: bool, _: Any, x: Any, a: Any, b: Any) -> Any:
    tails = [_log_mass(*ends) - _log_mass(a, b) for ends in ((a, x), (x, b))]
    return _from_smaller_tail(tails[is_upper], tails[not is_upper])


@implements_once_imported(_CONTINUOUS, "truncnorm_gen._ppf", reads_receiver=True)
def _truncated_quantile(_: Any, q: Any, a: Any, b: Any) -> Any:
    is_left = a < 0
    within = np.where(is_left, np.log(q), np.log1p(-q)) + _log_mass(a, b)
    beyond = _special("log_ndtr", np.where(is_left, a, -b))
    return np.where(is_left, 1, -1) * _special("ndtri_exp", np.logaddexp(beyond, within))


for _name in ("_logcdf", "_logsf"):
    implements_once_imported(_CONTINUOUS, f"truncnorm_gen.{_name}", reads_receiver=True)(
        functools.partial(_truncated_tail, _name == "_logsf")
    )


@implements_once_imported("scipy.stats._discrete_distns", "nbinom_gen._logcdf", reads_receiver=True)
def _negative_binomial_logcdf(_: Any, x: Any, n: Any, p: Any) -> Any:
    below = _special("_ufuncs._nbinom_cdf", np.floor(x), n, p)
    above = _special("betainc", np.where(below > 0.5, np.floor(x) + 1, np.nan), n, 1 - p)
    return np.where(below > 0.5, np.log1p(-above), np.log(below))


def _log_power(x: Any, c: Any) -> Any:
    """`log1p(c * x) / c`."""
    return x / _special("exprel", np.log1p(c * x))


def _extreme_quantile(tail: Any, c: Any) -> Any:
    return -np.log(tail) * _special("exprel", c * np.log(tail))


def _skew_logpdf(x: Any, a: Any) -> Any:
    return math.log(2 / math.pi) / 2 - x * x / 2 + _special("log_ndtr", a * x)


_SMOOTH: dict[str, Callable[..., Any]] = {
    "genextreme_gen._loglogcdf": lambda x, c: _log_power(-x, c),
    "genextreme_gen._logpdf": lambda x, c: (1 - c) * _log_power(-x, c) - np.exp(_log_power(-x, c)),
    "genextreme_gen._ppf": lambda q, c: _extreme_quantile(-np.log(q), c),
    "genextreme_gen._isf": lambda q, c: _extreme_quantile(-np.log1p(-q), c),
    "genpareto_gen._logpdf": lambda x, c: -(1 + c) * _log_power(x, c),
    "genpareto_gen._logsf": lambda x, c: -_log_power(x, c),
    "skewnorm_gen._logpdf": _skew_logpdf,
    "skewnorm_gen._pdf": lambda x, a: np.exp(_skew_logpdf(x, a)),
}


def _with_smooth_slopes(path: str, distribution: Any, *args: Any) -> Any:
    found = library_source.from_source(imported(_CONTINUOUS, path), distribution, *args)
    value = differentiated_as(found.value, lambda: value_of(_SMOOTH[path](*args), found.dtype))
    return result_like(value, [found])


for _path in _SMOOTH:
    implements_once_imported(_CONTINUOUS, _path, reads_receiver=True)(
        functools.partial(_with_smooth_slopes, _path)
    )
