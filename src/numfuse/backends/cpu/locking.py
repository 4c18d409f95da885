"""Holds the locks of the random streams that a running program draws from.

NumPy takes a bit generator's lock for each call. That would cost more than a native draw does, so a
program holds the lock whenever its own code runs. It lets go during each host call, which may wait
for another thread that draws, and at each poll, so that a long loop keeps no thread waiting.

Python draws from a `random.Random` under the GIL alone, so a program that does too keeps that.
"""

from __future__ import annotations

import operator
import sys
import time
from collections.abc import Sequence
from typing import Any

from numfuse.backends.cpu.callbacks import POLLED, CallState, PreparedSite
from numfuse.ir.types import Array
from numfuse.ops.effects import HostCall, draws

_TURN_SECONDS = 2e-4  # Locks are not fair: a waiting thread needs time to wake up and take one.
WAIT, _TRY = operator.methodcaller("acquire"), operator.methodcaller("acquire", False)
RELEASE = operator.methodcaller("release")


def opens_generator(site: PreparedSite) -> bool:
    return isinstance(site.action, HostCall) and site.action.name == draws.OPENING


class LockingCallState(CallState):
    """`filter` and `map` move a lock and its record together, where Ctrl-C cannot come between."""

    __slots__ = ("_wanted", "held")

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # A site in a loop opens many generators, and the program draws only from its latest.
        self._wanted: dict[PreparedSite, Any] = {}
        self.held: list[Any] = []

    def __call__(self, number: int, address: int) -> None:
        self.close()
        if number == POLLED:
            _give_way()
        super().__call__(number, address)
        self._acquire()

    def _results(
        self, site: PreparedSite, op: HostCall, returned: Sequence[Array], sizes: dict[int, int]
    ) -> list[Array]:
        if op.name == draws.OPENING and (state := int(returned[0])):  # It is 0 after a failure.
            self._wanted[site] = draws.locks[state]
        return super()._results(site, op, returned, sizes)

    def _acquire(self) -> None:
        """Never wait for one lock while holding another, since threads differ in their order."""
        held, wanted = self.held, self._wanted.values()
        held.extend(filter(_TRY, wanted))
        while len(held) < len(wanted) and (busy := [one for one in wanted if one not in held]):
            self.close()
            held.extend(filter(WAIT, busy[:1]))
            held.extend(filter(_TRY, [one for one in wanted if one is not busy[0]]))

    def close(self) -> None:
        _release(self.held)


class OneLockCallState(CallState):
    """Serves all runs that draw from one stream and make no host call.

    The native dispatcher takes the lock, and binds this as a method to a list that holds it.
    """

    __slots__ = ()

    def __call__(self, held: list[Any], number: int, address: int) -> None:  # type: ignore[override]
        if number == POLLED:
            locks = held.copy()
            _release(held)
            _give_way()
            held.extend(filter(WAIT, locks))
        super().__call__(number, address)


def _give_way() -> None:
    if len(sys._current_frames()) > 1:
        time.sleep(_TURN_SECONDS)


def _release(held: list[Any]) -> None:
    any(map(RELEASE, map(list.pop, [held] * len(held))))
