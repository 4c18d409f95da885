"""`warnings.catch_warnings` inside a function that is being captured.

Compiled code issues no warning, so only the block's host calls can tell. Each of them runs under
the filters that the block has added so far. A filter that turns a warning into an error is refused.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

from numfuse.frontend.host.effects import intended
from numfuse.frontend.trace import current, refuse
from numfuse.frontend.values.convert import has_tracers


@contextlib.contextmanager
def within(manager: warnings.catch_warnings[Any]) -> Iterator[None]:
    trace, outer = current(), current().warning_filters
    trace.warning_filters = (list(outer[0]) if outer else [], trace.scope)
    try:
        if given := vars(manager).get("_filter"):
            add(warnings.simplefilter, given, {})
        yield
    finally:
        trace.warning_filters = outer


def add(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """As `warnings.simplefilter` or `warnings.filterwarnings`."""
    trace = current()
    scope = next(scope for scope in trace.scope.chain() if not scope.is_split)
    if not trace.warning_filters or scope.start > trace.warning_filters[1].start:
        message = "this filter on warnings outlasts the block that adds it"
        raise intended(message, "add it directly under `catch_warnings`")
    if has_tracers((args, kwargs)) or (args[0] if args else kwargs.get("action")) == "error":
        message = "this filter may turn a warning into an error, and compiled code issues none"
        raise refuse(message, "test for the condition with `if`")
    trace.warning_filters[0].append(functools.partial(function, *args, **kwargs))
