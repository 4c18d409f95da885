"""Runs a call that is not one graph: CPython runs the function, and calls its compiled regions."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from numfuse.backends import registry
from numfuse.dispatch import error_modes
from numfuse.dispatch.breaks import payoff
from numfuse.dispatch.breaks.functions import Compiler, Drivers
from numfuse.dispatch.breaks.observers import Observer
from numfuse.dispatch.misses import SETTINGS, Misses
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
from numfuse.reports.recompiles import COMPILES_FOR_WARNING

_MOST_SEARCHED = 500  # Things that a call reaches, in looking for an array on a device.
_NO_STREAK = (None, 0)
_SHORT_STREAK = 16  # Where there is compiled code, this many misses may be chance.
_LONGEST_SKIP = 256
_CALLS_FOR_COMPILE, _MOST_COUNTED = 16, 1024


class Unsteady(CaptureError):
    """The function keeps recompiling, and has warned of that."""


class Fallback(Misses):
    """The policy of a function that the user has decorated."""

    def __init__(
        self,
        function: Callable[..., Any],
        options: Options,
        compiler: Compiler,
        observer: Observer | None = None,
    ) -> None:
        self._function, self._options = function, options
        self.drivers = Drivers(function, options, compiler, self.warn, observer or Observer())
        super().__init__(self.drivers.budget)
        self.refusal: CaptureError | None = None  # The latest.
        self._warned = observer is not None  # A report says it all.
        self._has_missed = False
        self._compiles = 0
        self._declined: collections.Counter[int] = collections.Counter()  # By a hash of the call.
        self._streak: tuple[object, int] = _NO_STREAK  # Misses in a row, for alike arguments.

    def may_miss(self, flat: FlatInputs) -> bool:
        """A device or a mesh needs one whole graph."""
        nearest = itertools.islice(reachable(*flat.items), _MOST_SEARCHED)
        is_resident = any(issubclass(type(item), DeviceArray) for item in nearest)
        return not is_resident and registry.is_host(self._options.backend)

    def expected(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> CaptureError | None:
        """The guards are looked at after 1, 2, 4, 8... misses in a row. Python can run any call."""
        has_missed, self._has_missed = self._has_missed, False
        if not has_missed or self.refusal is None:
            self._streak = _NO_STREAK
            return None
        key = []
        for item in (*args, *kwargs.values()) if kwargs else args:
            key.append(item if type(kind := type(item)) is type and kind in SETTINGS else id(kind))
        before, count = self._streak
        count = count if key == before else 0
        self._streak = key, count + 1
        is_due = not (count & (count - 1) and count % _LONGEST_SKIP)
        return None if is_due or (self._compiles and count < _SHORT_STREAK) else self.refusal

    def bypass(self) -> Callable[[], tuple[Any, ...]] | None:
        """After a long streak of misses, native code may take the next calls straight to Python."""
        key, count = self._streak
        if self._compiles or count < _LONGEST_SKIP:
            return None
        self._streak = key, _LONGEST_SKIP  # The next call that comes this way looks at the guards.
        return functools.partial(self.drivers.driver, self._function)

    def known(self, key: Hashable, flat: FlatInputs, args: Sequence[Any]) -> CaptureError | None:
        """Once there have been many captures, each further one needs twice as many calls for it."""
        if refusal := super().known(key, flat, args):
            return refusal
        self.budget.dear_calls.clear()  # With other arguments, they may repay their cost.
        extra = self._compiles + sum(map(len, self._known.values())) - COMPILES_FOR_WARNING
        if extra < 0 or self._options.strict or not self.may_miss(flat):
            return None
        if len(self._declined) > _MOST_COUNTED:
            self._declined.clear()
        signature = hash((key, *(flat.items[at].shape for at in flat.arrays())))
        self._declined[signature] += 1
        if self._declined[signature] < _CALLS_FOR_COMPILE << extra:
            hint = "keep them the same from call to call"
            return Unsteady("the shapes, types or constants that it uses keep changing", None, hint)
        del self._declined[signature]
        return None

    def admit(self, program: Program, flat: FlatInputs) -> None:
        if not self._options.debug_nans:
            payoff.check(program, flat, is_whole=True)
        self._compiles += 1

    def run(self, refusal: CaptureError, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if refusal is self.refusal:  # The usual way, which has to be brief.
            self._has_missed = True
            return self.drivers.driver(self._function)[0](*args, **kwargs)
        if self._options.strict:
            hint = f"{refusal.hint}, or drop `strict=True`"
            raise CaptureError(refusal.message, refusal.where, hint)
        if not error_modes.are_quiet():
            self.warn(refusal)
            with disable_jit():  # The compiled functions that it calls are part of it.
                return self._function(*args, **kwargs)
        if self.refusal is None and not isinstance(refusal, Failure):
            if split := self.drivers.split(getattr(self._function, "__func__", self._function)):
                split.avoid(refusal)
        driver, _ = self.drivers.driver(self._function)
        self._has_missed = True
        if not isinstance(refusal, Failure):
            self.refusal = refusal
            self.warn(refusal)
            return driver(*args, **kwargs)
        try:
            result = driver(*args, **kwargs)
        except Exception:  # The fault was the call's own, and the next call may compile.
            self.forget()
            self._has_missed = False
            raise
        self.refusal = refusal
        self.warn(CaptureError(refusal.message, refusal.where, refusal.hint))
        return result

    def note(self, program: Program) -> None:
        calls = [
            call
            for call in program.host_calls
            if not (call.is_explicit or call.is_output or call.is_unavoidable)
        ]
        if calls:
            name = calls[0].name
            rest = {call.name: call.where for call in calls[::-1] if call.name != name}
            others = [
                f"`{n}` (line {at.line if at else '?'})" for n, at in [*rest.items()][::-1][:5]
            ]
            message = f"`{name}` is not compiled, and is called in Python each time it is reached"
            message += f", like {', '.join(others)}" if others else ""
            hint = "Move it out of the function, or mark it as meant with `nf.host`"
            self._warn_once(f"{message}. {hint}", calls[0].where)

    def warn(self, refusal: CaptureError) -> None:
        """Of a refusal that the user could do something about."""
        if not isinstance(refusal, Intended | payoff.TooSmall | TooLong | Unsteady | Failure):
            name = getattr(self._function, "__name__", "the function")
            message = (
                f"`{name}` runs in Python, around its compiled parts, because {refusal.message}. "
                f"To compile it whole, {refusal.hint}"
            )
            self._warn_once(message, refusal.where)

    def _warn_once(self, message: str, where: Location | None) -> None:
        if not self._warned:
            self._warned = True
            warn_at(where, f"{message}. `nf.profile` shows what it costs.", HostCallWarning)
