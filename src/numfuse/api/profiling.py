"""`profile`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from numfuse.api.decorator import jit
from numfuse.api.jit import Jitted, _Method
from numfuse.api.tracebacks import hide_internals
from numfuse.dispatch.replay import refusal_in
from numfuse.dispatch.settings import disable_jit
from numfuse.errors import CaptureError
from numfuse.frontend.boundary.signature import ArraySpec, FlatInputs, reachable
from numfuse.reports.subject import Subject

if TYPE_CHECKING:
    from numfuse.reports.profiles import Profile

_NEEDS_ARRAYS = "this runs the function, so it needs arrays rather than ArraySpecs"


def unbound(function: Any, args: tuple[Any, ...]) -> tuple[Jitted[..., Any], tuple[Any, ...]]:
    """The function under `jit`, with a compiled method's object as its first argument."""
    if isinstance(function, _Method):
        return function._compiled(), (function._instance, *args)
    return function if isinstance(function, Jitted) else jit(function), args


def runnable(fast: Jitted[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Subject:
    subject = fast.lower(*args, **kwargs)._subject()
    if any(isinstance(subject.items[at], ArraySpec) for at in subject.program.arrays):
        raise TypeError(_NEEDS_ARRAYS)
    return subject


def refusal_of(
    fast: Jitted[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> CaptureError | None:
    """Why a call that is about to be made has graph breaks, if it has."""
    refusal = fast._refusal(args, kwargs)
    if refusal and any(type(item) is ArraySpec for item in reachable(args, kwargs)):
        raise TypeError(_NEEDS_ARRAYS)
    return refusal


def _profile_breaks(
    fast: Jitted[..., Any], refusal: CaptureError, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Profile:
    from numfuse.api.observing import Observation  # It loads LLVM.
    from numfuse.reports.snapshots import ReachSnapshot

    observation, snapshot = Observation(fast, is_detailed=True), ReachSnapshot(fast, args, kwargs)
    try:
        with disable_jit(False):
            observation.function(*args, **kwargs)
    finally:
        snapshot.restore()
    return observation.profile(refusal)


def profile(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Profile:
    """Time each kernel and source line of a call. The function may be compiled or plain.

    The arguments are left as they are. A function with host calls or graph breaks runs just once,
    so effects such as printing happen once. Any other runs until a median can be trusted.
    """
    # These load LLVM.
    from numfuse.reports.copies import duplicate
    from numfuse.reports.measuring import measure

    try:
        fast, args = unbound(function, args)
        if refusal := refusal_of(fast, args, kwargs):
            return _profile_breaks(fast, refusal, *duplicate((args, kwargs)))
        subject = runnable(fast, args, kwargs)
        if subject.program.host_calls:  # They get the real objects, and may change them.
            subject = runnable(fast, *duplicate((args, kwargs)))
        try:
            return measure(subject)
        except (CaptureError, OverflowError) as error:  # The values may be ones for Python.
            if fast._options.strict or not (refusal := refusal_in(error)):
                raise
            if not fast._may_fall_back(FlatInputs()):
                raise
        return _profile_breaks(fast, refusal, *duplicate((args, kwargs)))
    except BaseException as error:
        hide_internals(error)
        raise
