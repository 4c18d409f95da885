"""Ends a capture that has found that the call, as a whole, is one for Python."""

from __future__ import annotations

import contextlib
import dataclasses
import linecache
import traceback
from collections.abc import Iterator
from typing import NoReturn

from numfuse.errors import CaptureError
from numfuse.frontend import visits
from numfuse.frontend.boundary import columns
from numfuse.frontend.boundary.guards import Guards, Read
from numfuse.frontend.boundary.inputs import Inputs
from numfuse.frontend.boundary.session import session
from numfuse.frontend.boundary.signature import FlatInputs
from numfuse.frontend.boundary.sources import Converted, Derived, Fact, Unconverted
from numfuse.frontend.decisions import Topic
from numfuse.frontend.origins import is_internal_frame, is_user_frame
from numfuse.ir.location import Location
from numfuse.ir.types import GraphError
from numfuse.passes.runner import is_verifying

_OF_CONVERSIONS = (columns.converted, columns.schema_of, columns.are_apart)


class Failure(CaptureError):
    """Capture has met an exception, which may be the call's own or may come of the stand-ins."""


def refusal_for(error: Exception) -> CaptureError:
    """With the lines that capture had reached, and without its frames, which hold the inputs."""
    entries = traceback.walk_tb(error.__traceback__)
    callers = [
        Location(frame.f_code.co_filename, line, frame.f_code.co_name)
        for frame, line in entries
        if is_user_frame(frame)
    ]
    if isinstance(error, CaptureError):
        refusal = type(error)(error.message, error.where, error.hint)
    else:
        message = f"compiling it raised {type(error).__name__}: {error}"
        refusal = Failure(message, callers[-1] if callers else None, "see why with `strict=True`")
    refusal.callers = callers
    return refusal


class Miss(Exception):
    """A refusal, and the guards under which capturing again would only repeat it.

    In `if DEBUG: np.seterr(all="raise")`, they say that `DEBUG` is true. Python can run any call,
    so guards that are too loose cost only speed.
    """

    def __init__(self, refusal: CaptureError, guards: Guards) -> None:
        super().__init__()
        self.refusal, self.guards = refusal, guards
        if any(isinstance(source, Converted | Derived) for source, _ in guards.reads):
            self.guards = dataclasses.replace(guards, reads=tuple(map(_unconverted, guards.reads)))

    def matches(self, flat: FlatInputs) -> bool:
        start = len(flat.items)
        is_alike = self.guards.accept(flat)
        flat.truncate(start)
        return is_alike


def _nothing(item: object) -> None:
    pass


def _unconverted(read: Read) -> Read:
    """Python's own call needs no table or list converted."""
    if getattr(read.source, "function", None) in _OF_CONVERSIONS:
        return Read(Fact(0, _nothing), (None,))
    if type(source := read.source) is not Converted:
        return read
    return Read(Unconverted(source.parent, source.shapes), read.key)


def leave_to_python(refusal: CaptureError) -> NoReturn:
    """Give up. It unwinds as a restart does, which neither the user's code nor ours can catch."""
    trace = session()
    if trace.library_calls is None:  # Otherwise only the library's function is left to Python.
        trace.decisions.require(Topic.MISS, Miss(refusal, trace.inputs.guards()), need=refusal)
    raise refusal


def _is_own_fault(error: Exception) -> bool:
    """Whether it is plainly the compiler's. Most kinds may also be the answer that NumPy gives."""
    if isinstance(error, GraphError):
        return True
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    text = linecache.getline(frame.f_code.co_filename, line).lstrip()
    is_failed_assert = isinstance(error, AssertionError) and text.startswith("assert ")
    is_unbound = isinstance(error, NameError) and not text.startswith("raise ")
    return is_internal_frame(frame) and (is_failed_assert or is_unbound)


@contextlib.contextmanager
def missing(inputs: Inputs) -> Iterator[None]:
    """Around an attempt: where Python may run the call, whatever goes wrong is a miss."""
    try:
        yield
    except Exception as error:
        if not inputs.trace.decisions.may_break or (is_verifying() and _is_own_fault(error)):
            raise
        raise Miss(refusal_for(error), inputs.guards()) from None
    finally:
        if inputs.trace.decisions.may_break:
            visits.note_attempt(inputs.guards)
