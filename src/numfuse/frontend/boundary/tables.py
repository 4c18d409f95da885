"""Dicts and sets among the inputs that are hash tables in compiled code.

A plain input has a guard on its keys and a parameter for each value. That suits `{"lr": 0.1}`, but
not a dict of prices that is looked up by data. Such a one is converted to arrays at each call, and
its only guard is that the conversion succeeds: see `containers/schemas.py`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from numfuse.frontend import placement
from numfuse.frontend.boundary.signature import reachable
from numfuse.frontend.containers.given import Given
from numfuse.frontend.containers.schemas import Many, described
from numfuse.frontend.decisions import Decisions
from numfuse.frontend.polyfills.tables import KINDS, Inner, InnerDict, Table
from numfuse.frontend.trace import SHORT_LOOP, current, refuse
from numfuse.frontend.values import representations, structures
from numfuse.frontend.values.deconstruction import Deconstructor
from numfuse.frontend.values.reconstruction import Input, Rebuild
from numfuse.frontend.values.representations import Form, InputSite, Representation
from numfuse.ir.graph import Value, located

_FEW_KEYS = 8  # A run-time key is compared with each of so many, unless they change.
_MANY_NAMES = 1024  # Fewer strings are likely to be the names of settings.


class Tables:
    """Those of one attempt at capture. `first_keys` outlives the capture."""

    def __init__(self, decisions: Decisions, first_keys: dict[InputSite, int]) -> None:
        self._decisions, self._first_keys = decisions, first_keys
        self.by_position: dict[int, Table] = {}

    def consider(self, real: Any, site: InputSite, is_searched: bool) -> None:
        """Before all of `real` is read, or searched for a run-time key. It may restart capture."""
        if type(real) not in KINDS or not representations.is_open(site):
            return
        has_names = any(type(key) is str for key in real)
        if len(real) <= (_MANY_NAMES if has_names else SHORT_LOOP):
            keys = hash(tuple(key if structures.is_key(key) else None for key in real))
            has_changed = self._first_keys.setdefault(site, keys) != keys
            if is_searched:
                is_better = has_changed or len(real) > (SHORT_LOOP if has_names else _FEW_KEYS)
            else:
                is_better = has_changed and not has_names
            if not is_better:
                return
        need = refuse(f"this {type(real).__name__} has run-time keys", "use an array")
        self._decisions.decide(Representation(Form.TABLE, need).given_to([site]))
        self._decisions.restart_if_changed()

    def make(
        self,
        position: int,
        real: Any,
        site: InputSite,
        read: Callable[[Many], tuple[Sequence[Value], Any]],
    ) -> Table | None:
        """`read` gives the arrays and the factory. None if the contents cannot be converted."""
        trace = current()
        if type(real) not in KINDS or not trace.takes_tables:
            return None
        with trace.at_root(), located(lambda: None):  # No line of the user's does this work.
            if (table := placement.new_table(type(real), site)) is None:
                return None
            if (schema := described(real)) is None:
                table.leave_to_python()
            (entries, rest), table.factory = read(schema)
            table.start_from(Given(schema, entries, rest, table.representation, _inner))
        for part in (table, table.entries, table.replaced, table.removed):
            trace.born(part, is_input=True)
        self.by_position[position] = table
        return table

    def changes(self, deconstructor: Deconstructor) -> Iterator[tuple[int, Rebuild]]:
        for position, table in self.by_position.items():
            if not table.is_as_given():
                yield position, table.write_back(deconstructor, Input(position))

    def require_apart(self, classes: Collection[Any]) -> None:
        """What a table holds is copied, so no object of its classes may be changed or returned."""
        for table in self.by_position.values():
            assert table.given
            if not table.given.read_classes.isdisjoint(classes):
                table.leave_to_python()

    def held(self, items: Sequence[Any]) -> Iterator[Any]:
        """The real objects of which the graph has copies."""
        for position, table in self.by_position.items():
            is_nested = table.given and table.given.read_classes
            yield from reachable(items[position]) if is_nested else [items[position]]


def holds_any(table: Any, *arrays: Any) -> bool:
    """Whether some array in it may share memory with one of these."""
    values = list(table.values())
    if set(map(type, values)) != {np.ndarray}:
        values = [item for item in reachable(*values) if type(item) is np.ndarray]
    return any(itertools.starmap(np.may_share_memory, itertools.product(values, arrays)))


def has_tried_tables(decisions: Decisions) -> bool:
    """Whether some input is a table, and might yet be plain."""
    known = decisions.representations
    return any(
        isinstance(site, InputSite) and entries and entries.form is Form.DYNAMIC
        for site in known
        for entries in [known.get(placement.entries_site(site))]
    )


def _inner(given: Given, schema: Many, start: Any, length: Any) -> Inner:
    return (InnerDict if schema.name == "dict" else Inner)(given, schema, start, length)
