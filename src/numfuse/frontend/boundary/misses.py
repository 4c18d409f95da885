"""Ends a capture that has found that the call, as a whole, is one for Python."""

from __future__ import annotations

from typing import NoReturn

from numfuse.errors import CaptureError
from numfuse.frontend.boundary.inputs import Inputs
from numfuse.frontend.boundary.session import session
from numfuse.frontend.boundary.signature import FlatInputs, bits
from numfuse.frontend.decisions import Topic


class Miss(Exception):
    """A refusal, and the guards under which capturing again would only repeat it.

    In `if DEBUG: np.seterr(all="raise")`, they say that `DEBUG` is true. Python can run any call,
    so guards that are too loose cost only speed.
    """

    def __init__(self, refusal: CaptureError, inputs: Inputs) -> None:
        self.refusal = refusal
        self._roots = list(inputs.roots)
        self._guard_keys = list(inputs.flat.guard_keys)
        self._specialised = {at: bits(inputs.flat.items[at]) for at in inputs.specialised}

    def matches(self, flat: FlatInputs) -> bool:
        start = len(flat.items)
        for getter in self._roots:
            flat.visit(getter())
        is_alike = flat.guard_keys == self._guard_keys and all(
            bits(flat.items[at]) == key for at, key in self._specialised.items()
        )
        flat.truncate(start)
        return is_alike


def leave_to_python(refusal: CaptureError) -> NoReturn:
    """Give up. It unwinds as a restart does, which neither the user's code nor ours can catch."""
    trace = session()
    trace.decisions.require(Topic.MISS, Miss(refusal, trace.inputs), need=refusal)
    raise refusal
