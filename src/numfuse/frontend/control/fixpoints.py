"""Lets a deeply nested loop resume its fixpoint iteration, rather than begin it again.

A loop's body is captured until the abstract values of its variables stop growing, which takes at
least two passes. Each pass captures the loops inside, so ten levels would take 2**10 passes. But
what an inner loop carries only grows from one outer pass to the next. In

    total = 0
    for i in rows:
        for j in columns:
            total += x[i, j]

the inner loop finds that it changes `total`, which is an int or a float. When the outer body is
captured again, the inner loop can start from there, and one pass confirms it. This is the
recursive iteration strategy of abstract interpretation, with inner results kept.

The starting point is only a guess, which that pass checks as usual. It may be wider than needed,
so shallow loops, which are cheap anyway, do without.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

from numfuse.frontend.control.joins import Join, Path
from numfuse.frontend.trace import Site, current
from numfuse.frontend.values.abstract_values import Widener
from numfuse.frontend.values.tracers import TracedArray

_SHALLOW = 3  # A loop with fewer loops around it starts afresh each time.


class Fixpoint:
    """One visit to a loop. `variables` are those of the function that holds it."""

    def __init__(self, site: Site | None, variables: Iterable[Any]) -> None:
        around = [scope for scope in current().scope.chain() if scope.index]
        self._outermost = around[-1] if site and len(around) >= _SHALLOW else None
        self.visit: Hashable = None  # The same in each pass over the loops around it.
        if around:
            around[0].containers[site] += 1
            self.visit = (around[0].visit, site, around[0].containers[site])
        # Slots that each outer pass makes anew are found again by the name of a variable.
        self._named: dict[Hashable, Any] = {}
        for slot in variables if self._outermost else ():
            self._named[slot.name] = slot
            if isinstance(held := slot.get(), TracedArray):
                self._named[slot.name, "cell"] = held.cell

    def resume(self, join: Join) -> None:
        if self._outermost and (found := self._outermost.fixpoints.get(self.visit)):
            for name, slot, abstract in found:
                if slot := slot or self._named.get(name):
                    join.carry(slot, abstract)
            join.cover([Path()])

    def keep(self, join: Join) -> None:
        """Keep as much as will mean the same in the next outer pass."""
        if not (outermost := self._outermost):
            return
        names = {slot.key: name for name, slot in self._named.items()}
        found = outermost.fixpoints[self.visit] = []
        for key, slot in join.slots.items():
            abstract = join.abstracts.get(key)
            lasting = abstract if Widener(outermost.start).is_lasting(abstract) else None
            found.append((names.get(key), slot if slot.birth < outermost.start else None, lasting))
