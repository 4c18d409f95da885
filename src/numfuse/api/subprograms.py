"""Compiles the callbacks that host calls hand to Python: see `frontend.control.subprograms`."""

from __future__ import annotations

from typing import Any

from numfuse.api.jit import Jitted
from numfuse.dispatch.options import Options
from numfuse.frontend.control.subprograms import Subprogram


def _jit(function: Any) -> Any:
    """It runs on the CPU whatever the caller's back end, as the solver that calls it does."""
    compiled = Jitted(function, Options.checked(function, "cpu", False, False, (), None))
    compiled._has_plain_form = False
    return compiled


Subprogram.jit = _jit
