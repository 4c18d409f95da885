"""What the transforms return: a function that is captured inline, or else compiles itself."""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any

from numfuse.api.jit import Jitted
from numfuse.api.stages import Specialisation
from numfuse.dispatch.options import Options
from numfuse.dispatch.settings import disable_jit, is_disabled
from numfuse.dispatch.widening import Widener
from numfuse.frontend.trace import active
from numfuse.reports.recompiles import History

# Captures `(function, args, kwargs, *settings)`, where the function and arguments are stand-ins.
Rule = Callable[..., Any]
_MOST_KEPT = 256  # Transformed functions whose code outlives them, for the next one like them.


class Transformed(Jitted[..., Any]):
    """Its function is part of every key, closures included, so alike ones can share a cache."""

    __module__ = "numfuse"

    def __init__(self, step: Callable[..., Any], function: Any, keeps_axes: bool) -> None:
        inline = functools.update_wrapper(functools.partial(step, function), function, updated=())
        options = function._options if isinstance(function, Jitted) else _default_options()
        super().__init__(
            inline, options if keeps_axes else dataclasses.replace(options, dynamic={})
        )
        self._has_plain_form = False
        self._family: Hashable = (step, _family(function))
        self._cache, self._widener, self._history, self._lock = _shared(self._family)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not is_disabled():
            return super().__call__(*args, **kwargs)
        with disable_jit(False):  # There is no other way to run it.
            return super().__call__(*args, **kwargs)

    def _maker(self) -> tuple[Callable[[Any], Any], Any]:
        inline: Any = self._function
        return functools.partial(_unpickled, *inline.func.parts), inline.args[0]

    def __repr__(self) -> str:
        return f"<transformed {getattr(self, '__name__', 'function')}>"


@functools.cache
def _default_options() -> Options:
    return Options.checked(_family, "cpu", False, False, (), None)


def _family(function: Any) -> Hashable:
    if isinstance(function, Jitted):  # One that the user made has options of its own.
        return function._family if isinstance(function, Transformed) else function
    code: Hashable = getattr(function, "__code__", function.__class__)
    return code


@functools.lru_cache(maxsize=_MOST_KEPT)
def _shared(
    family: Hashable,
) -> tuple[dict[Hashable, list[Specialisation]], Widener, History, threading.RLock]:
    return {}, Widener(), History(), threading.RLock()


@functools.cache
def _step(rule: Rule, settings: tuple[Hashable, ...], keeps_axes: bool) -> Callable[..., Any]:
    """To `jit`, a function of numfuse's is a constant, and so are the settings inside it."""

    def step(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if active():
            return rule(function, args, kwargs, *settings)
        return Transformed(step, function, keeps_axes)(*args, **kwargs)

    vars(step).update(is_transform=True, parts=(rule, settings, keeps_axes))
    return step


def _unpickled(rule: Rule, settings: tuple[Hashable, ...], keeps_axes: bool, function: Any) -> Any:
    return transformed(rule, function, *settings, keeps_axes=keeps_axes)


def transformed(
    rule: Rule, function: Any, *settings: Hashable, keeps_axes: bool = True
) -> Callable[..., Any]:
    """With `keeps_axes`, the result takes the function's arguments in their own shapes."""
    if not callable(function):
        raise TypeError(f"a transform needs a function, not {type(function).__name__}")
    step = _step(rule, settings, keeps_axes)
    return (
        functools.partial(step, function) if active() else Transformed(step, function, keeps_axes)
    )


def innermost(function: Any) -> Any:
    """The user's function, under any transforms of it."""
    while isinstance(function, functools.partial) and hasattr(function.func, "is_transform"):
        function = function.args[0]
    return function
