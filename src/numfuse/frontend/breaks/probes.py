"""Makes a driver say which line CPython is running, for a profile. Other drivers have no probes.

    def smooth(x):                     back = probe(None)
        for _ in range(3):             try:
            x = blur(x)                    probe(line 2)
                                           for _ in range(3):
                                               probe(line 3); x = blur(x); probe(line 2)
                                       finally: probe(back)

A probe returns what the one before it was given, so the caller's line goes on after a call. It
stands where its statement does, and so is skipped when a region runs that statement. The time of
the sites themselves is no line's.
"""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterator
from types import CodeType

from numfuse.frontend.breaks.outlining import parsed
from numfuse.frontend.rewrite.scopes import own_nodes

PROBE = (
    "_nf_probe"  # A free variable. It is given a file, a line and a function's name, as a tuple.
)
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def does_nothing(statement: ast.stmt) -> bool:
    is_docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_docstring or isinstance(statement, ast.Global | ast.Nonlocal | ast.Pass)


def _continues(block: list[ast.stmt]) -> Iterator[ast.Continue]:
    """Those of the loop whose body this is."""
    loops = [node for node in own_nodes(block) if isinstance(node, ast.For | ast.While)]
    inner = {node for loop in loops for node in own_nodes(loop.body)}
    return (one for one in own_nodes(block) if isinstance(one, ast.Continue) and one not in inner)


def _is_users(statement: ast.stmt) -> bool:
    """What a driver adds takes up no room in the source, though it may hold a value that does."""
    return any(
        (node.lineno, node.col_offset) != (node.end_lineno, node.end_col_offset)
        for node in (statement, getattr(statement, "value", None) or statement)
    )


def add_probes(tree: ast.FunctionDef, code: CodeType) -> None:
    """To a driver's own tree. A generator has none: its time is that of the line that asks."""
    if code.co_flags & _SUSPENDS:
        return

    def probe(statement: ast.stmt) -> list[ast.stmt]:
        line = (code.co_filename, statement.lineno, code.co_name) if _is_users(statement) else None
        return parsed(f"{PROBE}({line!r})", statement)

    nodes = [tree, *own_nodes(tree.body)]
    statements = [node for node in nodes[1:] if isinstance(node, ast.stmt)]
    lines = {
        one: one
        for one in statements
        if isinstance(one, ast.If) or (_is_users(one) and not does_nothing(one))
    }
    for statement in statements:
        if isinstance(statement, ast.For | ast.While):
            lines |= dict.fromkeys(_continues(statement.body), statement)
        if isinstance(statement, ast.For | ast.While | ast.With):  # Its header has more to do.
            statement.body += probe(statement)
    for node in nodes:
        for name in ("body", "orelse", "finalbody"):
            if isinstance(block := getattr(node, name, None), list):
                for at, statement in reversed(list(enumerate(block))):
                    block[at:at] = probe(lines[statement]) if statement in lines else []
    first, whole = parsed(f"_nf_back = {PROBE}(None)\ntry: pass\nfinally: {PROBE}(_nf_back)", tree)
    whole.body, tree.body = tree.body, [first, whole]
