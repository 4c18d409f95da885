"""What a compiled function does about the calls that it cannot compile."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol

from numfuse.errors import CaptureError
from numfuse.frontend.boundary.misses import Miss
from numfuse.frontend.boundary.signature import FlatInputs
from numfuse.frontend.decisions import SharedBudget
from numfuse.frontend.program import Program

SETTINGS = {bool, str, type(None)}  # Arguments that often decide whether a function compiles.


class Policy(Protocol):
    budget: SharedBudget

    def may_miss(self, flat: FlatInputs) -> bool:
        """Whether Python may run this call. If not, a refusal is raised."""

    def expected(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> CaptureError | None:
        """The refusal that calls like this one keep meeting, which saves checking any guard."""

    def bypass(self) -> Callable[[], tuple[Any, ...]] | None:
        """If the next calls need no guards, a function whose first result is what they call."""

    def known(self, key: Hashable, flat: FlatInputs, args: Sequence[Any]) -> CaptureError | None:
        """A reason not to capture this call."""

    def recall(self, key: Hashable, flat: FlatInputs) -> CaptureError | None:
        """The refusal that a capture of this call has met. Asking changes nothing."""

    def admit(self, program: Program, flat: FlatInputs) -> None:
        """Raises CaptureError if this program would be slower than Python."""

    def note(self, program: Program) -> None:
        """Told of each program that is captured."""

    def remember(self, key: Hashable, miss: Miss) -> None: ...

    def run(self, refusal: CaptureError, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The result of a call that is not compiled."""


class Misses:
    """The captures that have failed, with their guards, so that none is repeated."""

    def __init__(self, budget: SharedBudget) -> None:
        self.budget = budget
        self._known: dict[Hashable, list[Miss]] = {}

    def remember(self, key: Hashable, miss: Miss) -> None:
        miss.__traceback__ = miss.__context__ = None  # Their frames hold the arguments.
        self._known[key] = [miss, *self._known.get(key, ())]

    def forget(self) -> None:
        self._known = {}

    def expected(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> CaptureError | None:
        return None

    def bypass(self) -> Callable[[], tuple[Any, ...]] | None:
        return None

    def known(self, key: Hashable, flat: FlatInputs, args: Sequence[Any]) -> CaptureError | None:
        return self.recall(key, flat)

    def recall(self, key: Hashable, flat: FlatInputs) -> CaptureError | None:
        misses = self._known.get(key, ()) if self._known else ()
        return next((miss.refusal for miss in misses if miss.matches(flat)), None)
