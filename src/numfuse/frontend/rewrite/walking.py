"""Walks syntax trees, several times as fast as `ast` does, by passing over operators and contexts.

A warm start spends much of its time here, since each process makes its drivers anew.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

_LEAVES = ("ctx", "op", "id", "attr", "kind", "type_comment")
_PLACE = ("lineno", "col_offset", "end_lineno", "end_col_offset")
# For each class of node, the fields that may hold other nodes.
BRANCHES: dict[type, tuple[str, ...]] = {
    cls: () if cls is ast.Constant else tuple(name for name in cls._fields if name not in _LEAVES)
    for cls in vars(ast).values()
    if isinstance(cls, type) and issubclass(cls, ast.AST)
}


def walk(
    roots: Iterable[ast.AST], branches: Mapping[type, tuple[str, ...]] = BRANCHES
) -> Iterator[Any]:
    """Each node comes before those inside it."""
    pending = list(roots)
    while pending:
        yield (node := pending.pop())
        for name in branches[type(node)]:
            if type(child := getattr(node, name, None)) is list:
                for one in child:
                    if isinstance(one, ast.AST):
                        pending.append(one)
            elif isinstance(child, ast.AST):
                pending.append(child)


def located(module: ast.Module) -> ast.Module:
    """As `ast.fix_missing_locations`, for a module whose own statements have their places."""
    pending: list[tuple[Any, dict[str, Any]]] = [(one, {}) for one in module.body]
    for node, around in pending:
        parts = vars(node)
        if node._attributes:
            for name in _PLACE:
                if parts.get(name) is None:
                    parts[name] = around[name]
            around = parts
        for name in BRANCHES[type(node)]:
            if type(child := parts.get(name)) is list:
                pending += [(one, around) for one in child if isinstance(one, ast.AST)]
            elif isinstance(child, ast.AST):
                pending.append((child, around))
    return module
