"""Outlining: a run of statements becomes a function of its live variables, which can be captured.

    for rain in rains:                     def region(leak, level, peak, rains):
        level = level * leak + rain            for rain in rains:
        peak = max(peak, level)                    level = level * leak + rain
    peaks[site] = peak                             peak = max(peak, level)
                                               return (peak,)

If the statements may `return`, the tuple starts with whether they did, and with what.
"""

from __future__ import annotations

import ast
from collections.abc import Sequence
from types import CodeType
from typing import Any, NamedTuple

from numfuse.frontend.breaks.variables import Interface
from numfuse.frontend.rewrite import source
from numfuse.frontend.rewrite.copying import copied
from numfuse.frontend.rewrite.parsing import parse
from numfuse.frontend.rewrite.scopes import Names, bound_names, exits, may_reach_end
from numfuse.frontend.rewrite.walking import walk


class Outlined(NamedTuple):
    code: CodeType  # Its free variables are the interface's shared ones.
    interface: Interface
    returns: bool
    # Takes a function made of `code`, and then the parameters, and calls it.
    caller: CodeType


def parsed(text: str, at: ast.AST) -> list[Any]:
    """The statements of `text`, as if they stood where `at` does."""
    body = parse(text).body
    line, column = at.lineno, at.col_offset  # type: ignore[attr-defined]
    for node in walk(body):
        if node._attributes:
            node.lineno = node.end_lineno = line
            node.col_offset = node.end_col_offset = column
    return body


class _Returns(ast.NodeTransformer):
    def __init__(self, results: int) -> None:
        self.results = results

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        return node

    def visit_Return(self, node: ast.Return) -> ast.AST:
        (flagged,) = parsed(f"return True, None, {'None, ' * self.results}", node)
        flagged.value.elts[1] = node.value or flagged.value.elts[1]
        made: ast.AST = flagged
        return made


def outline(
    statements: Sequence[ast.stmt],
    interface: Interface,
    like: CodeType,
    global_names: Names,
) -> Outlined:
    """`like` is the code of the function that the statements are from."""
    body, first = copied(list(statements)), statements[0]
    bound, returns = bound_names(body), ast.Return in exits(body)
    if returns:
        body = [_Returns(len(interface.results)).visit(statement) for statement in body]
    if may_reach_end(body):
        results = ("False", "None", *interface.results) if returns else interface.results
        body += parsed(f"return ({''.join(f'{name}, ' for name in results)})", statements[-1])
    for kind, names in (("global", global_names), ("nonlocal", interface.shared)):
        if rebound := sorted(bound.intersection(names)):
            body = [*parsed(f"{kind} {', '.join(rebound)}", first), *body]
    parameters = ", ".join(interface.parameters)
    (region,) = parsed(f"def region({parameters}): pass", first)
    region.body = body
    (caller,) = parsed(f"def caller(_nf_f, {parameters}): return _nf_f({parameters})", first)
    code = source.compile_with_source(region, like, interface.shared)
    outer = source.compile_with_source(caller, like.replace(co_name="<region>"), ())
    return Outlined(code, interface, returns, outer)
