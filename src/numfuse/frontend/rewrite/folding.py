"""Folds the set displays that CPython folds, since that decides their order.

`for s in {"a", "b", "c"}` makes no set: the loop runs over a constant frozenset. The same display
as an argument or in an assignment makes a new set, whose order may be another. Rewriting moves a
loop's iterable to such places, so the display becomes the constant first.
"""

from __future__ import annotations

import ast

from numfuse.frontend.silence import silenced

_FOLDABLE = (
    *(ast.Constant, ast.Tuple, ast.Subscript, ast.UnaryOp, ast.BinOp),
    *(ast.Load, ast.unaryop, ast.operator),
)


def is_literal(display: ast.Set) -> bool:
    return all(isinstance(part, _FOLDABLE) for item in display.elts for part in ast.walk(item))


def folded_iterable(node: ast.expr) -> ast.expr:
    """What a loop over `node` runs over. The compiler is asked, as it folds only small values."""
    if not (isinstance(node, ast.Set) and is_literal(node)):
        return node
    loop = ast.For(ast.Name("_", ast.Store()), node, [ast.Pass()], [])
    with silenced():
        code = compile(ast.fix_missing_locations(ast.Module([loop], [])), "<display>", "exec")
    for constant in code.co_consts:
        if type(constant) is frozenset:
            return ast.copy_location(ast.Constant(constant), node)  # type: ignore[arg-type]
    return node
