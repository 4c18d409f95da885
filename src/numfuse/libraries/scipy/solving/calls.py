"""What the lowerings of all the solvers share: their arguments, results and refusals."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from numfuse.frontend.host import effects
from numfuse.frontend.python.library_calls import is_constant
from numfuse.frontend.silence import silenced
from numfuse.frontend.trace import active, current, tracing
from numfuse.frontend.values import lowerings, structures
from numfuse.frontend.values.convert import traced, value_of
from numfuse.frontend.values.lowerings import Unlowered
from numfuse.frontend.values.mixed import promoted
from numfuse.frontend.values.tracers import fresh
from numfuse.libraries.numpy.operands import FLOAT64, static
from numfuse.ops.slopes import order


class Uncovered(Exception):
    """The lowering has none for a call "with ...". It has called nothing of the user's yet."""


def lower(
    module: str, name: str, lowering: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]
) -> Any:
    """The lowering gets keywords: all that were given, and SciPy's defaults for those it names."""
    function = lowerings.imported(module, name)
    leaves = list(structures.nested((args, kwargs)))
    if all(effects.is_pure(one) if callable(one) else is_constant(one) for one in leaves):
        raise Unlowered  # Capture makes such a call itself.
    theirs, ours = _parameters(function), _parameters(lowering)
    try:
        given = inspect.Signature(list(theirs.values())).bind(*args, **kwargs).arguments
    except TypeError:
        raise Unlowered from None
    for key, parameter in theirs.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            given |= given.pop(key, {})
        elif key in ours:
            given.setdefault(key, parameter.default)
    # Only the callbacks could tell a mixed number from its promoted value.
    given |= {key: promoted(one) for key, one in given.items() if key != "args"}
    try:
        try:
            inspect.Signature(list(ours.values())).bind(**given)
        except TypeError:
            odd = [key for key in given if key not in ours]
            raise Uncovered(f"`{odd[0]}=`" if odd else "this release of SciPy") from None
        return lowering(**given)
    except Uncovered as uncovered:
        if order.get() is None:
            raise Unlowered from None
        raise lowerings.unsupported(f"`{module}.{name}` with {uncovered}") from None


@functools.cache
def _parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Capture a call, or make it if a polyfill is being compared with SciPy."""
    return current().call(function, *args, **kwargs) if active() else function(*args, **kwargs)


def require(holds: object, what: str) -> None:
    if not holds:
        raise Uncovered(what)


def without(options: Mapping[str, Any], *names: str) -> None:
    for name in names:
        require(options.get(name) is None, f"`{name}=`")


def numbers(item: Any, name: str, ndim: Sequence[int] | None = None, kinds: str = "biuf") -> Any:
    """An argument as an array or a scalar, which must have one of these `ndim`."""
    try:
        found = traced(structures.map_nested(promoted, item))
    except (Unlowered, ValueError):
        raise Uncovered(f"`{name}` of this type") from None
    require(found.dtype.kind in kinds, f"`{name}` of dtype {found.dtype}")
    require(ndim is None or found.ndim in ndim, f"`{name}` of {found.ndim} dimensions")
    return found


def floats(item: Any, name: str, ndim: Sequence[int] | None = None) -> Any:
    """A real argument as a new array of float64."""
    return fresh(value_of(numbers(item, name, ndim), FLOAT64))


def flag(item: Any) -> bool:
    return bool(static(item))


def as_arguments(args: Any) -> tuple[Any, ...]:
    return args if isinstance(args, tuple) else (args,)


def record(cls: type, /, **fields: Any) -> Any:
    """One of SciPy's results, which are dicts."""
    layout = structures.Layout(cls, tuple(fields), ())
    return current().born(structures.join(layout, list(fields.values())))


def agrees(comparison: Callable[..., tuple[Any, Any]], *settings: Any) -> None:
    """A release of SciPy that takes other steps than a polyfill, or lacks a name, is not covered.

    `comparison` solves small problems, and returns what the polyfill and SciPy have found.
    """
    require(_agrees(comparison, settings), "this release of SciPy")


@functools.cache
def _agrees(comparison: Callable[..., tuple[Any, Any]], settings: tuple[Any, ...]) -> bool:
    try:
        with tracing(None), silenced(), np.errstate(all="ignore"):
            return _are_alike(*comparison(*settings))
    except Exception:
        return False


def _are_alike(ours: Any, theirs: Any) -> bool:
    if isinstance(theirs, dict):
        return _are_alike(list(ours.items()), list(theirs.items()))
    if isinstance(theirs, list | tuple):
        return len(ours) == len(theirs) and all(map(_are_alike, ours, theirs))
    if isinstance(theirs, np.ndarray | float):
        return np.shape(ours) == np.shape(theirs) and np.allclose(ours, theirs, 1e-6, 1e-8)
    return bool(ours == theirs)
