"""Escape analysis: a pool that a region fills, and lets no reference out of, ends with the region.

    for query in queries:
        table = [[0] * n for _ in range(n)]
        ...
        total += table[-1][-1]

The pool of the rows is empty before the body, and nothing that outlives the body can lead to it.
So the body's changes to it are dropped, and each iteration starts with an empty pool of its own.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, MappingView
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

from numfuse.frontend.control.joins import Path
from numfuse.frontend.trace import current
from numfuse.frontend.values import structures
from numfuse.frontend.values.representations import pools_in
from numfuse.frontend.values.tracers import Choice

# What may hold a reference where it cannot be seen.
_HIDING = (FunctionType, MethodType, BuiltinMethodType, functools.partial, Iterator, MappingView)


def drop_local_pools(path: Path) -> None:
    """Call this once the path has been left."""
    trace, journal = current(), path.scope.journal
    if not trace.pools or trace.exceptions.handlers:
        return
    pools = (pool for pool in trace.pools.values() if pool.is_empty())
    empty = {id(part): pool.representation for pool in pools for part in pool.parts.values()}
    owners = {key: getattr(slot, "owner", None) for key, (slot, _) in journal.items()}
    own = {key: empty[id(owner)] for key, owner in owners.items() if id(owner) in empty}
    if not own:
        return
    others = [key for key in journal if key not in own and owners[key] is not None]
    holders = [owners[key] for key in others if isinstance(owners[key], structures.Standin)]
    escaping = _reached([path.result, *holders, *(path.states[key] for key in others)])
    for key, pool in own.items():
        if pool not in escaping:
            del journal[key], path.states[key]


def _reached(roots: Iterable[Any]) -> set[Any]:
    """The pools that these things can lead to."""
    pending, seen, found = list(roots), dict[int, Any](), list[Any]()
    for item in pending:
        if id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, structures.Reference):
            found.append(item.pool)
        elif isinstance(item, Choice):
            pending += item.options
        elif partial := current().partial.get(id(item)):
            pending += partial.changes().values()
        elif structures.is_container(item):
            pending += structures.split(item)[1]
            if isinstance(item, structures.Standin) and item.representation:
                found += pools_in(item.representation.item)
        elif isinstance(item, _HIDING):
            return set(current().pools)
    for pool in found:
        held = {one for part in pool.parts.values() for one in pools_in(part.item)}
        found += held.difference(found)
    return set(found)
