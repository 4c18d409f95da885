"""What the host calls of one run have done, so that the call can start again in Python.

A draw is undone by giving its stream the state that it had before the run's first draw from it.
Output is *lasting*: after a `print`, the call cannot start again. See `dispatch.replay`.
"""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from numfuse.frontend.host.calling import call_method
from numfuse.frontend.host.effects import STREAMS, Effect


def is_lasting(effect: Effect | None, function: Any, args: Sequence[Any]) -> bool:
    """Whether making this call twice could be seen, even with its stream put back."""
    name = args[1] if function is call_method else getattr(function, "__name__", None)
    is_undone = effect in (Effect.PURE, Effect.DRAWS, Effect.CLOCK)
    return not is_undone or name in ("spawn", "seterr", "set_printoptions")


def _restorer(stream: Any) -> Callable[[], object] | None:
    if isinstance(stream, np.random.RandomState):
        return functools.partial(stream.set_state, stream.get_state(legacy=False))
    if isinstance(stream, random.Random) and not isinstance(stream, random.SystemRandom):
        return functools.partial(stream.setstate, stream.getstate())
    bits = getattr(stream, "bit_generator", stream)
    if isinstance(bits, np.random.BitGenerator):
        return functools.partial(setattr, bits, "state", bits.state)
    return None


class Journal:
    def __init__(self) -> None:
        self.is_reversible = True
        self._seen: set[int] = set()
        self._undo: list[Callable[[], object]] = []

    def draw(self, call: Callable[..., Any], function: Any, args: Any, kwargs: Any) -> Any:
        """Make a call that may advance or seed a stream."""
        owner = getattr(np.random.random if function is np.random.seed else function, "__self__", 0)
        for stream in (owner, *args[:1]):
            if isinstance(stream, STREAMS) and id(stream) not in self._seen:
                self._seen.add(id(stream))
                self._undo += filter(None, [_restorer(stream)])
        result = call(function, args, kwargs)
        if isinstance(result, STREAMS):  # It is new, or draws from one that has been saved.
            self._seen.add(id(result))
        return result

    def undo(self) -> None:
        """Latest first, since two generators may share their bits."""
        while self._undo:
            self._undo.pop()()


journal: ContextVar[Journal | None] = ContextVar("journal", default=None)
