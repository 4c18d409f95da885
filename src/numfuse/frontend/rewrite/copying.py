"""Copies syntax trees, several times as fast as `copy.deepcopy` does."""

from __future__ import annotations

import ast
from typing import Any, TypeVar

from numfuse.frontend.rewrite.walking import BRANCHES

_Tree = TypeVar("_Tree")


def copied(tree: _Tree, copies: dict[int, Any] | None = None) -> _Tree:
    """Of a node or a list. `copies` has those made so far by their originals' ids, and grows."""
    known = {} if copies is None else copies

    def copy(old: Any) -> Any:
        if id(old) in known:
            return known[id(old)]
        new: Any
        if type(old) is list:
            new = [copy(one) if isinstance(one, ast.AST) else one for one in old]
        else:
            new = ast.AST.__new__(type(old))
            new.__dict__ = parts = vars(old).copy()
            for name in BRANCHES[type(old)]:
                if isinstance(part := parts.get(name), (ast.AST, list)):
                    parts[name] = copy(part)
        known[id(old)] = new
        return new

    made: _Tree = copy(tree)
    return made
