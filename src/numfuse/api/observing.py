"""Runs a private copy of a function with graph breaks, for `profile` and `check`.

The copy has its own sites and its own code, so the user's function never holds a probe, and learns
nothing from a report. Its statements are captured at their first run, and compiling is timed apart.
So one call of it shows what a warm call does.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

from numfuse.api.jit import Jitted, _Method
from numfuse.api.stages import Specialisation
from numfuse.backends import registry
from numfuse.dispatch.breaks.functions import Drivers
from numfuse.dispatch.breaks.observers import Observer
from numfuse.dispatch.breaks.surveying import survey
from numfuse.dispatch.fallback import Fallback
from numfuse.dispatch.misses import Policy
from numfuse.dispatch.options import Options
from numfuse.errors import CaptureError
from numfuse.frontend.boundary.signature import FlatInputs
from numfuse.frontend.origins import defined_at
from numfuse.reports.line_clock import COMPILING
from numfuse.reports.profiles import Profile
from numfuse.reports.recording import Recording, RegionAccount

_COLD_CALLS = 4


class Observation(Observer):
    """Unless it `is_detailed`, the code is the ordinary code, and only compiling is timed apart."""

    is_eager = True

    def __init__(self, fast: Jitted[..., Any], is_detailed: bool) -> None:
        self.recording, self.is_detailed = Recording(), is_detailed
        self.probe = self.recording.clock.lap if is_detailed else None
        self._families: dict[_Observed, Drivers] = {}
        self._copies: dict[Jitted[..., Any], _Observed] = {}
        self.function: _Observed = self.substitute(fast)

    def compiling(self) -> contextlib.AbstractContextManager[None]:
        return self.recording.clock.charging(COMPILING)

    def untimed(self, site: Callable[[Any], Any]) -> Callable[[Any], Any]:
        lap = self.recording.clock.lap

        def untimed(given: Any) -> Any:
            before = lap(COMPILING)
            try:
                return site(given)
            finally:
                lap(before)

        return untimed if self.is_detailed else site

    def substitute(self, callee: Any) -> Any:
        """The compiled functions that it calls get private copies too."""
        if type(callee) is _Method:
            return _Method(self.substitute(callee._compiled()), callee._instance)
        if not issubclass(type(callee), Jitted):
            return callee
        if callee not in self._copies:
            policy = Fallback(callee._function, callee._options, self._compiled, self)
            copy = self._compiled(callee._function, callee._options, policy)
            copy._has_plain_form = callee._has_plain_form
            self._families[copy] = policy.drivers
            self._copies.setdefault(callee, copy)
        return self._copies[callee]

    def _compiled(self, function: Any, options: Options, policy: Policy) -> _Observed:
        return _Observed(self, function, options, policy)

    @property
    def compile_seconds(self) -> float:
        return self.recording.clock.seconds().get(COMPILING, 0)

    def profile(self, refusal: CaptureError) -> Profile:
        families = dict(self._families)
        for copy, drivers in families.items():
            has_lines = copy._account.is_compiled or any(drivers.functions.values())
            copy._account.is_python = not has_lines
        latest = self.function._fallback.refusal or refusal
        found, _ = survey(families.values(), latest, defined_at(self.function._function))
        return self.recording.profile(getattr(self.function, "__name__", "main"), found)


class _Observed(Jitted[..., Any]):
    def __init__(
        self, observation: Observation, function: Any, options: Options, policy: Policy
    ) -> None:
        super().__init__(function, options, policy)
        self._observation, self._account = observation, RegionAccount(defined_at(function))
        self._lap, self._finds = observation.recording.clock.lap, 0

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self._observation.is_detailed:
            return super().__call__(*args, **kwargs)
        call, lap = super().__call__, self._lap
        before = lap(self._account)
        try:
            return call(*args, **kwargs)
        finally:
            lap(before)

    def _find(self, *args: Any) -> Any:
        """Python serves the first calls, as it does not when it is warm."""
        self._finds += 1
        with (
            self._observation.compiling()
            if self._finds <= _COLD_CALLS
            else contextlib.nullcontext()
        ):
            return super()._find(*args)

    def _compile(self, *args: Any) -> Any:
        with self._observation.compiling():
            return super()._compile(*args)

    def _offer_guard_program(self, *args: Any) -> None:
        before = self._lap(COMPILING)  # This is at every hit that Python serves, so it is brief.
        super()._offer_guard_program(*args)
        self._lap(before)

    def _specialise(self, *args: Any, **kwargs: Any) -> tuple[Specialisation, Hashable, FlatInputs]:
        stages, key, flat = super()._specialise(*args, **kwargs)
        self._account.is_compiled = True
        is_new = stages.executable is None and self._observation.is_detailed
        if is_new and registry.is_host(stages.options.backend):
            # The subject keeps the ordinary back end, for the text of the stages.
            plain = Specialisation(stages.program, stages.options)
            backend = self._observation.recording.timed(self._account, plain.subject(flat.items))
            stages.options = dataclasses.replace(stages.options, backend=backend)
        return stages, key, flat
