"""Which calls into Python compiled code may make, because all that they can touch is known.

`print(x)` only writes output, and `scipy.special.jv(0, x)` only computes from its arguments, so
each may be a host call. `solver.step(x)` might read or write anything that the compiled code is
holding a copy of. It is a graph break: CPython runs it, on the real objects.
"""

from __future__ import annotations

import io
import logging
import random
import sys
import time
import types
from collections.abc import Sequence
from typing import Any

import numpy as np

from numfuse.errors import CaptureError
from numfuse.frontend.origins import is_users, user_location
from numfuse.frontend.values import structures
from numfuse.frontend.values.tracers import Choice, Opaque

OUTPUT_PACKAGES = ("logging", "tqdm", "rich", "loguru", "pprint", "warnings")
_LEVELS = ("debug", "info", "warning", "error", "critical", "log")
OUTPUTS = (print, *(getattr(logging, level) for level in _LEVELS))
_OUTPUT_METHODS = {logging.Logger: _LEVELS, io.TextIOWrapper: ("write", "flush")}
CLOCKS = (
    *(time.time, time.perf_counter, time.monotonic, time.process_time),
    *(time.time_ns, time.perf_counter_ns, time.monotonic_ns),
)
# Objects of exactly these classes hold nothing that compiled code could hold too.
_SELF_CONTAINED = (
    *(str, np.random.Generator, np.random.RandomState, random.Random),
    *(logging.Logger, logging.RootLogger, io.TextIOWrapper, io.StringIO),
)


class OutputOnly(CaptureError):
    """Python runs this line only to print, to log or to show progress, which needs no warning."""


def is_output_method(receiver: Any, name: str) -> bool:
    example = getattr(receiver, "example", None)
    return any(isinstance(example, cls) and name in own for cls, own in _OUTPUT_METHODS.items())


def reaches_nothing(items: Any) -> bool:
    """Whether these are only values, through which Python can run none of the user's code."""

    def is_value(item: Any) -> bool:
        if isinstance(item, Choice):
            return reaches_nothing(tuple(item.options))
        if isinstance(item, Opaque):
            is_stream = item.example is sys.stdout or item.example is sys.stderr
            return is_stream or type(item.example) in _SELF_CONTAINED
        if isinstance(item, types.MethodType):
            return is_value(item.__func__)
        return not is_users(item)

    return all(map(is_value, structures.nested(items)))


def graph_break(name: str, function: Any, args: Sequence[Any]) -> CaptureError:
    def is_for_output(item: Any) -> bool:
        item = getattr(item, "example", item) if isinstance(item, Opaque) else item
        owner = item if isinstance(item, type | types.FunctionType) else type(item)
        return item is print or str(owner.__module__).partition(".")[0] in OUTPUT_PACKAGES

    kind = OutputOnly if any(map(is_for_output, (function, *args[:1]))) else CaptureError
    hint = "move that out of the function, or declare it with `nf.host_call`"
    return kind(f"only Python can run `{name}`", user_location(), hint)
