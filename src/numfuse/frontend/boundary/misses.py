"""Ends a capture that has found that the call, as a whole, is one for Python."""

from __future__ import annotations

from typing import NoReturn

from numfuse.errors import CaptureError
from numfuse.frontend.boundary.inputs import Inputs
from numfuse.frontend.boundary.session import session
from numfuse.frontend.boundary.signature import Walk, bits
from numfuse.frontend.trace import Restart


class Miss(Exception):
    """A refusal, and the guards under which capturing again would only repeat it.

    In `if DEBUG: np.seterr(all="raise")`, they say that `DEBUG` is true. Python can run any call,
    so guards that are too loose cost only speed.
    """

    def __init__(self, refusal: CaptureError, inputs: Inputs) -> None:
        self.refusal = refusal
        self._roots = list(inputs.roots)
        self._tokens = list(inputs.walk.tokens)
        self._pins = {at: bits(inputs.walk.items[at]) for at in inputs.pins}

    def matches(self, walk: Walk) -> bool:
        start = len(walk.items)
        for getter in self._roots:
            walk.visit(getter())
        is_alike = walk.tokens == self._tokens and all(
            bits(walk.items[at]) == key for at, key in self._pins.items()
        )
        walk.truncate(start)
        return is_alike


def leave_to_python(refusal: CaptureError) -> NoReturn:
    """Give up. It unwinds as a restart does, which neither the user's code nor ours can catch."""
    trace = session()
    trace.plan.miss = Miss(refusal, trace.inputs)
    raise Restart
