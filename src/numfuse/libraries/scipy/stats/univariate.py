"""The densities, distribution functions and quantiles of `rv_continuous` and `rv_discrete`.

`gamma.logpdf(x, a, scale=s)` has two parts. Its *formula*, `gamma._logpdf(x / s, a)`, is captured
from the installed source, whichever distribution it is. Around that SciPy picks out the elements
with valid parameters inside the support, and fills in the others. That takes arrays of run-time
size, so here the formula sees every element and `np.where` does the filling. It then fuses, has
its scalar work done once, and gives the filled elements a slope of zero.

Two tests keep this exact. The formula must work on each element alone, so that the extra elements
cannot matter. And the filling must agree with the installed SciPy's on a sample of edge cases.
Otherwise the call is left to Python.
"""

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numfuse.frontend.host.effects import class_of
from numfuse.frontend.python import library_source
from numfuse.frontend.trace import current
from numfuse.frontend.values.convert import asarray
from numfuse.frontend.values.lowerings import (
    DECLINED,
    Unlowered,
    implements_once_imported,
    imported,
)
from numfuse.ir.graph import Node, current_region
from numfuse.ops.effects import Snapshot

STATS = "scipy.stats"
_CUMULATIVE = ("cdf", "logcdf", "sf", "logsf")
_QUANTILES = ("ppf", "isf")
CONTINUOUS = ("pdf", "logpdf", *_CUMULATIVE, *_QUANTILES)
DISCRETE = ("pmf", "logpmf", *_CUMULATIVE, *_QUANTILES)


def parameters(distribution: Any, args: Sequence[Any], keywords: dict[str, Any]) -> list[Any]:
    """The shapes, the location and the scale, which is 1 for a discrete distribution."""
    shapes = (current().call(getattr, distribution, "shapes") or "").replace(",", " ").split()
    is_discrete = issubclass(class_of(distribution), imported(STATS, "rv_discrete"))
    defaults = dict.fromkeys(shapes, inspect.Parameter.empty) | {"loc": 0}
    defaults |= {} if is_discrete else {"scale": 1}
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    listed = [inspect.Parameter(name, kind, default=item) for name, item in defaults.items()]
    try:
        bound = inspect.Signature(listed).bind(*args, **keywords)
    except TypeError:
        raise Unlowered from None
    bound.apply_defaults()
    return [*bound.args, *[1] * is_discrete]


def point_of(name: str, is_discrete: bool) -> str:
    """What a method calls its first parameter."""
    return "q" if name in _QUANTILES else "k" if is_discrete else "x"


class _Call:
    """A call of a public method. With a plain `call`, it runs on NumPy's arrays too."""

    def __init__(
        self, call: Callable[..., Any], distribution: Any, name: str, given: Sequence[Any]
    ) -> None:
        self.call, self.distribution, self.name = call, distribution, name
        self.is_discrete = issubclass(class_of(distribution), imported(STATS, "rv_discrete"))
        self.x, *self.shapes, self.loc, self.scale = given
        self.zero, self.one = (-math.inf, 0.0) if name.startswith("log") else (0.0, 1.0)

    def result(self) -> Any:
        self.bad = self.call(getattr, self.distribution, "badvalue")
        self.has_shapes = self._ask("_argcheck", *self.shapes)
        self.is_valid = np.logical_and(self.has_shapes, self.scale > 0)
        self.low, self.high = self._ask("_get_support", *self.shapes)
        if self.name in _QUANTILES:
            return self._quantile(self.x)
        x = self.x - self.loc
        x = x if self.is_discrete else (x / self.scale).astype(float)
        found = self._cumulative(x) if self.name in _CUMULATIVE else self._density(x)
        found = np.where(self.is_valid & (x == x), found, self.bad)
        is_lenient = self.is_discrete and self.name == "logcdf"
        return np.where(x >= self.high, self.one, found) if is_lenient else found

    def _ask(self, name: str, *args: Any) -> Any:
        return self.call(self.call(getattr, self.distribution, name), *args)

    def _harmless_shapes(self) -> list[Any]:
        """SciPy's loops for distributions may raise for a bad shape, or never end.

        A log density of its own needs none of them, and is faster if a scalar shape stays one.
        """
        formula = getattr(class_of(self.distribution), f"_{self.name}")
        if self.name in ("logpdf", "logpmf") and not formula.__qualname__.startswith("rv_"):
            return self.shapes
        return [np.where(self.has_shapes, shape, shape.dtype.type(1)) for shape in self.shapes]

    def _formula(self, x: Any) -> Any:
        """As in SciPy, its operands are new arrays of one shape, with at least one axis."""
        spread = np.broadcast_arrays(x, *self._harmless_shapes())
        operands = [self.call(np.array, item, order="C", ndmin=1) for item in spread]
        nodes = current_region().nodes
        start = len(nodes)
        found = self._ask(f"_{self.name}", *operands)
        if not all(map(_is_elementwise, nodes[start:])) or np.iscomplexobj(found):
            raise Unlowered
        found = np.broadcast_to(found, operands[0].shape)
        if self.is_discrete and self.name in ("pmf", "cdf", "sf"):
            found = np.where(found > 1, 1, np.where(found < 0, 0, found))
        return found if spread[0].ndim else found[0]

    def _density(self, x: Any) -> Any:
        if self.is_discrete:
            is_inside = (x >= self.low) & (x <= self.high) & self._ask("_nonzero", x, *self.shapes)
            found = self._formula(np.where(is_inside, x, 0))
        else:
            is_inside, found = self._ask("_support_mask", x, *self.shapes), self._formula(x)
            found = found - np.log(self.scale) if self.name == "logpdf" else found / self.scale
        return np.where(is_inside, found.astype(float), self.zero)

    def _cumulative(self, x: Any) -> Any:
        if self.is_discrete:
            is_below, is_inside = x < self.low, (x >= self.low) & (x < self.high)
            if not self.name.startswith("log"):
                is_below, is_inside = is_below | (x == -math.inf), is_inside & np.isfinite(x)
        else:
            is_below, is_inside = x <= self.low, self._ask("_open_support_mask", x, *self.shapes)
        is_past = is_below if self.name.endswith("sf") else x >= self.high
        # SciPy's loops return at once from a NaN, unless they take it for a count.
        found = self._formula(np.where(is_inside, x, 0 if self.is_discrete else math.nan))
        return np.where(is_inside, found.astype(float), np.where(is_past, self.one, self.zero))

    def _quantile(self, q: Any) -> Any:
        is_inside = (q > 0) & (q < 1)
        found, low, high = self._formula(np.where(is_inside, q, 0.5)), self.low, self.high
        if self.is_discrete:
            low, high, found = (item + self.loc for item in (low - 1, high, found))
        else:
            low, high, found = (item * self.scale + self.loc for item in (low, high, found))
        at_low, at_high = (q == 0, q == 1) if self.name == "ppf" else (q == 1, q == 0)
        ends = np.where(at_low, low, np.where(at_high, high, self.bad)).astype(float)
        found = np.where(is_inside, found.astype(float), ends)
        found = np.where(self.is_valid & (self.loc == self.loc), found, self.bad)
        if self.is_discrete and _has_early_quantiles():
            if np.ndim(low) or np.ndim(high):
                raise Unlowered
            return np.where(at_low, low, found) if self.name == "ppf" else found
        return found


def _is_elementwise(node: Node) -> bool:
    op = node.op
    is_fill = op.reindexes and not any(operand.ndim for operand in node.operands)
    is_source = not node.operands and not any(result.ndim for result in node.results)
    return op.is_pointwise or op.is_marker or is_fill or is_source or isinstance(op, Snapshot)


@functools.cache
def _has_early_quantiles() -> bool:
    """Early releases give a discrete `ppf(0)` for any parameters, and misplace arrays of ends."""
    return not np.isnan(imported(STATS, "poisson").ppf(0, -1))


@functools.cache
@np.errstate(all="ignore")
def _agrees_with_scipy(name: str, is_discrete: bool) -> bool:
    distribution = imported(STATS, "binom" if is_discrete else "beta")
    x = np.array([-math.inf, -1, 0, 0.25, 1, 2, 2.5, 3, 4, 5, math.inf, math.nan])
    for shape in (-0.5, 0.5):
        given, scale = (x, 3, shape, 1), [] if is_discrete else [3]
        arrays = list(map(np.asarray, (*given, *(scale or [1]))))
        ours = _Call(operator.call, distribution, name, arrays).result()
        if not np.array_equal(ours, getattr(distribution, name)(*given, *scale), equal_nan=True):
            return False
    return True


def _method(name: str, is_discrete: bool, distribution: Any, /, *args: Any, **keywords: Any) -> Any:
    if not args and (point := point_of(name, is_discrete)) in keywords:
        args = (keywords.pop(point),)
    if not args or not _agrees_with_scipy(name, is_discrete):
        raise Unlowered
    given = list(map(asarray, (args[0], *parameters(distribution, args[1:], keywords))))
    if any(item.dtype.kind == "c" for item in given):
        raise Unlowered
    shape = np.broadcast_arrays(*given)[0].shape
    formula = getattr(class_of(distribution), f"_{name}")
    call = _Call(current().call, distribution, name, given)
    if (found := library_source.attempted(formula, call.result)) is DECLINED:
        raise Unlowered
    found = np.broadcast_to(found, shape)
    return found.copy(order="C") if shape else found[()]


for _class, _names in (("rv_continuous", CONTINUOUS), ("rv_discrete", DISCRETE)):
    for _name in _names:
        _lowering = functools.partial(_method, _name, _names is DISCRETE)
        implements_once_imported(STATS, f"{_class}.{_name}", reads_receiver=True)(_lowering)
