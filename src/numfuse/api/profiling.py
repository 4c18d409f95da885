"""`profile`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from numfuse.api.decorator import jit
from numfuse.api.jit import Jitted, _Method
from numfuse.api.tracebacks import hide_internals
from numfuse.frontend.boundary.signature import ArraySpec
from numfuse.reports.subject import Subject

if TYPE_CHECKING:
    from numfuse.reports.profiles import Profile


def unbound(function: Any, args: tuple[Any, ...]) -> tuple[Jitted[..., Any], tuple[Any, ...]]:
    """The function under `jit`, with a compiled method's object as its first argument."""
    if isinstance(function, _Method):
        return function._compiled, (function._instance, *args)
    return function if isinstance(function, Jitted) else jit(function), args


def runnable(fast: Jitted[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Subject:
    subject = fast.lower(*args, **kwargs)._subject()
    if any(isinstance(subject.items[at], ArraySpec) for at in subject.program.arrays):
        raise TypeError("this runs the function, so it needs arrays rather than ArraySpecs")
    return subject


def profile(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Profile:
    """Time each kernel and source line of a call. The function may be compiled or plain.

    The arguments are left as they are. A function with host calls runs just once, so their
    effects, such as printing, happen once. Any other runs until a median can be trusted.
    """
    # These load LLVM.
    from numfuse.reports.copies import duplicate
    from numfuse.reports.measuring import measure

    try:
        fast, args = unbound(function, args)
        subject = runnable(fast, args, kwargs)
        if subject.program.host_calls:  # They get the real objects, and may change them.
            subject = runnable(fast, *duplicate((args, kwargs)))
        return measure(subject)
    except BaseException as error:
        hide_internals(error)
        raise
