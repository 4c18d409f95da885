"""A variable that is never read again still keeps its object alive, which a program can see.

    folder = folders.pop()           # Never read again, but its finaliser deletes the folder.
    for value in x: total += value
    save(path, total)

A region leaves its dead variables as they were, so that their values need not be computed. When it
is made, it looks for objects whose release can be seen. The variables that hold those, or that it
may move them to, count as live.
"""

from __future__ import annotations

import ast
import itertools
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from numfuse.frontend.rewrite.scopes import Names, bound_names, own_nodes, read_names

_MOST_PARTS = 64  # Of each container, which is enough to tell what it holds.
_TAKERS = ("pop", "popleft", "popitem", "get")


def holders(statements: Sequence[ast.stmt], values: Mapping[str, Any]) -> Names:
    """`values` are those of the variables that the statements mention."""
    found = {name for name, item in values.items() if _has_finaliser(item)}
    moves = (node for node in own_nodes(statements) if isinstance(node, ast.Assign))
    moved = bound_names(
        one for one in moves if found & read_names(one.value) and _is_move(one.value)
    )
    watched = {name for name, item in values.items() if weakref.getweakrefcount(item)}
    return moved | (bound_names(statements) & (found | watched))


def _has_finaliser(item: Any) -> bool:
    return any(hasattr(type(one), "__del__") for one in (item, *_parts(item)))


def _parts(item: Any) -> Iterable[Any]:
    try:
        held = (
            item if type(item) in (list, tuple, dict) else object.__getattribute__(item, "__dict__")
        )
    except AttributeError:
        return ()
    return itertools.islice(held.values() if type(held) is dict else held, _MOST_PARTS)


def _is_move(node: ast.expr) -> bool:
    if isinstance(node, ast.Tuple):
        return any(map(_is_move, node.elts))
    if isinstance(node, ast.Call):
        return getattr(node.func, "attr", "") in _TAKERS
    return isinstance(node, ast.Name | ast.Attribute | ast.Subscript)
