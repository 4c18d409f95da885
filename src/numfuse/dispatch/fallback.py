"""Runs a call that is not one graph: CPython runs the function, and calls its compiled regions."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from numfuse.backends import registry
from numfuse.dispatch import error_modes
from numfuse.dispatch.breaks import payoff
from numfuse.dispatch.breaks.functions import Compiler, Drivers
from numfuse.dispatch.misses import Misses
from numfuse.dispatch.options import Options
from numfuse.dispatch.settings import disable_jit
from numfuse.errors import CaptureError, HostCallWarning, warn_at
from numfuse.frontend.boundary.misses import Failure
from numfuse.frontend.boundary.signature import FlatInputs, reachable
from numfuse.frontend.budget import TooLong
from numfuse.frontend.host.effects import Intended
from numfuse.frontend.program import Program
from numfuse.ir.devices import DeviceArray
from numfuse.ir.location import Location

_MOST_SEARCHED = 500  # Things that a call reaches, in looking for an array on a device.
_SETTINGS = (bool, str, type(None))  # Arguments that often decide whether a function compiles.


class Fallback(Misses):
    """The policy of a function that the user has decorated."""

    def __init__(self, function: Callable[..., Any], options: Options, compiler: Compiler) -> None:
        super().__init__()
        self._function, self._options = function, options
        self.drivers = Drivers(options, compiler, self.warn)
        self.refusal: CaptureError | None = None  # The latest.
        self._warned = self._has_compiled = False
        self._streak: tuple[Hashable, int] = (None, 0)  # Misses in a row, for alike arguments.

    def may_miss(self, flat: FlatInputs) -> bool:
        """A device or a mesh needs one whole graph."""
        nearest = itertools.islice(reachable(*flat.items), _MOST_SEARCHED)
        is_resident = any(isinstance(item, DeviceArray) for item in nearest)
        return not is_resident and registry.is_host(self._options.backend)

    def expected(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> CaptureError | None:
        """The guards are looked at after 1, 2, 4, 8... misses in a row. Python can run any call."""
        if self.refusal is None or self._has_compiled:
            return None
        given = (*args, *kwargs.values()) if kwargs else args
        key = [item if type(item) in _SETTINGS else type(item) for item in given]
        before, count = self._streak
        self._streak = key, count + 1 if key == before else 1
        return self.refusal if key == before and count > 2 and count & (count - 1) else None

    def admit(self, program: Program, flat: FlatInputs) -> None:
        if not self._options.debug_nans:
            payoff.check_host_calls(program, flat)
        self._has_compiled = True

    def run(self, refusal: CaptureError, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self._options.strict:
            hint = f"{refusal.hint}, or drop `strict=True`"
            raise CaptureError(refusal.message, refusal.where, hint)
        if not error_modes.are_quiet():
            self.warn(refusal)
            with disable_jit():  # The compiled functions that it calls are part of it.
                return self._function(*args, **kwargs)
        driver, _ = self.drivers.driver(self._function)
        if refusal is self.refusal:
            return driver(*args, **kwargs)
        if not isinstance(refusal, Failure):
            self.refusal = refusal
            self.warn(refusal)
            return driver(*args, **kwargs)
        try:
            result = driver(*args, **kwargs)
        except Exception:  # The fault was the call's own, and the next call may compile.
            self.forget()
            raise
        self.refusal = refusal
        self.warn(CaptureError(refusal.message, refusal.where, refusal.hint))
        return result

    def note(self, program: Program) -> None:
        calls = [call for call in program.host_calls if not (call.is_explicit or call.is_output)]
        if calls:
            name = calls[0].name
            others = [f"`{n}` (line {at.line if at else '?'})" for n, at, *_ in calls[1:6]]
            message = f"`{name}` is not compiled, and is called in Python each time it is reached"
            message += f", like {', '.join(others)}" if others else ""
            self._warn_once(message, calls[0].where)

    def warn(self, refusal: CaptureError) -> None:
        """Of a refusal that the user could do something about."""
        if not isinstance(refusal, Intended | payoff.TooSmall | TooLong | Failure):
            name = getattr(self._function, "__name__", "the function")
            message = (
                f"`{name}` runs in Python, around its compiled parts, because {refusal.message}. "
                f"To compile it whole, {refusal.hint}"
            )
            self._warn_once(message, refusal.where)

    def _warn_once(self, message: str, where: Location | None) -> None:
        if not self._warned:
            self._warned = True
            warn_at(where, message, HostCallWarning)
