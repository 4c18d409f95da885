"""Distributions that are frozen while capturing.

SciPy takes most of a millisecond to make `gamma(2, scale=3)`, whose methods then only pass those
arguments on. So capture keeps just the arguments, and makes the real object only if it escapes.
One that is an input needs nothing from here: its methods are captured from their source.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from numfuse.frontend.host.effects import class_of
from numfuse.frontend.trace import current
from numfuse.frontend.values.deconstruction import Deconstructor
from numfuse.frontend.values.lowerings import (
    Unlowered,
    implements_once_imported,
    imported,
    unsupported,
)
from numfuse.frontend.values.reconstruction import Applied, Rebuild
from numfuse.frontend.values.structures import Standin
from numfuse.libraries.scipy.stats.univariate import (
    CONTINUOUS,
    DISCRETE,
    STATS,
    parameters,
    point_of,
)

_FORWARDED = {*CONTINUOUS, *DISCRETE, "interval", "median", "support"}
_INFRASTRUCTURE = "scipy.stats._distn_infrastructure"


class Frozen(Standin):
    """`distribution(*given, **named)`, an instance of `python_type`."""

    def __init__(
        self, python_type: type, distribution: Any, given: tuple[Any, ...], named: dict[str, Any]
    ) -> None:
        self.python_type, self.distribution = python_type, distribution
        self.given, self.named = given, tuple(named.items())
        current().born(self)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_") or not hasattr(self.python_type, name):
            raise AttributeError(name)
        if name not in _FORWARDED:
            raise unsupported(
                f"`.{name}` of a distribution that is frozen here", "freeze it outside"
            )
        return functools.partial(_forward, self, name)

    def as_array(self) -> Any:
        raise Unlowered

    def deconstruct(self, deconstructor: Deconstructor) -> Rebuild:
        parts = self.distribution, self.given, self.named
        return Applied(_freeze_now, list(map(deconstructor.of, parts)))


def _forward(frozen: Frozen, name: str, /, *args: Any, **keywords: Any) -> Any:
    if not args and [*keywords] == [point_of(name, hasattr(frozen.python_type, "pmf"))]:
        args = (keywords.popitem()[1],)
    if keywords or len(args) != (name not in ("median", "support")):
        raise unsupported(f"`.{name}` with these arguments", "pass the points by position")
    call = current().call
    return call(
        call(getattr, frozen.distribution, name), *args, *frozen.given, **dict(frozen.named)
    )


def _freeze_now(distribution: Any, given: tuple[Any, ...], named: tuple[Any, ...]) -> Any:
    return distribution(*given, **dict(named))


@implements_once_imported(STATS, "rv_continuous.freeze", reads_receiver=True)
def _freeze(distribution: Any, /, *args: Any, **keywords: Any) -> Frozen:
    cls = class_of(distribution)
    if not cls.__module__.startswith(STATS):  # Freezing calls its constructor.
        raise Unlowered
    parameters(distribution, args, keywords)
    kind = "discrete" if issubclass(cls, imported(STATS, "rv_discrete")) else "continuous"
    return Frozen(imported(_INFRASTRUCTURE, f"rv_{kind}_frozen"), distribution, args, keywords)
