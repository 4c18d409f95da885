"""Makes each new container in the form that earlier attempts have chosen: see
`frontend.values.representations`.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable
from typing import Any, cast

from numfuse.frontend.heap.lists import new_list
from numfuse.frontend.polyfills.lists import GrowingList
from numfuse.frontend.polyfills.tables import KINDS, Dict, Set, Table
from numfuse.frontend.trace import Site, current, refuse, tick
from numfuse.frontend.values import representations, structures
from numfuse.frontend.values.representations import Form, Representation
from numfuse.frontend.values.tracers import Choice


def call_placing(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A call in the user's code."""
    since = tick()
    return placed(current().call(function, *args, **kwargs), None, since)


def placed(item: Any, label: Hashable, since: int) -> Any:
    """What takes the place of `item`, if that is a container made after the time `since`."""
    trace = current()
    options = item.options if isinstance(item, Choice) and item.birth > since else [item]
    new = [
        option
        for option in options
        if trace.birth(option) > since and not trace.origins.get(id(option))
        if structures.is_container(option) and structures.is_mutable(type(option))
        if not isinstance(option, structures.Standin)
    ]
    if not new:
        return item
    site = representations.birth_site((label, type(new[0]).__name__))
    made = {id(option): placed_at(option, site) for option in new}
    if isinstance(item, Choice):
        return Choice(item.tag, [made.get(id(option), option) for option in options])
    return made[id(item)]


def placed_at(item: Any, site: Site) -> Any:
    trace = current()
    representation, sites = representations.planned(site), frozenset([site])
    trace.origins[id(item)] = sites
    if representation is None or representation.form is Form.PLAIN:
        return item
    if representation.form is Form.TABLE:
        factory = item.default_factory if type(item) is collections.defaultdict else None
        if (table := new_table(type(item), site, factory)) is None:
            raise representation.need
        trace.call(Dict.update if isinstance(item, dict) else Set.update, table, _listed(item))
        if isinstance(item, set) and not structures.is_alike(set(_listed(item)), item):
            table.forget_order()
        return table
    return new_list(representation, item, site)


def _listed(item: Any) -> list[Any]:
    return list(item.items() if isinstance(item, dict) else item)


def entries_site(site: Site) -> Site:
    return ("entries", *cast(tuple[Any, ...], site))


def new_table(cls: type, site: Site, factory: Any = None) -> Table | None:
    """An empty table, unless an earlier attempt has found that this container cannot be one."""
    trace, site = current(), entries_site(site)
    if cls not in KINDS or not trace.decisions.tries_table():
        return None
    need = refuse(f"this {cls.__name__} has run-time keys", "use an array")
    known, new = trace.decisions.representations, Representation(Form.DYNAMIC, need)
    representation = representations.planned(site) or known.setdefault(site, new)
    if representation.form is not Form.DYNAMIC:
        return None
    entries = GrowingList(representation, list)
    trace.origins[id(entries)] = frozenset([site])
    table: Table = trace.born(KINDS[cls](cls, entries, factory))
    return table


def table_of(cls: type, items: Any) -> Table | None:
    """As `cls(items)`, where the keys are known only at run time."""
    if (table := new_table(cls, representations.birth_site(cls.__name__))) is not None:
        current().call(type(table).update, table, items)  # type: ignore[attr-defined]
    return table
