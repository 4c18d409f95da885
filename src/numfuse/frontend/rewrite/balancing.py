"""Turns deep syntax into shallow Python that means the same, without recursing itself.

The rewriter recurses on the tree, and capture and every later stage on nested regions. Code that
people write is shallow, but generated code is not: a sum of 900 terms is a tree 900 deep, and so
is a ladder of `elif`s. A statement that may `return` puts all that follows in a branch, so early
returns nest too. Past a limit, each is regrouped. With a limit of two,

    if a: A                 more = False
    elif b: B               if a: A
    elif c: C       ->      elif b: B
    else: D                 else: more = True
                            if more:
                                if c: C
                                else: D

A long run of early exits, or of `or`s, is split in halves. A deep expression is cut into lambdas
that call each other where their text was, which keeps the order of evaluation.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable
from typing import Any

from numfuse.frontend.rewrite.desugaring import statements
from numfuse.frontend.rewrite.scopes import cannot_defer, exits, may_reach_end, own_nodes

DEEPEST = 32
_SCOPES = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_NESTING = (ast.BinOp, ast.UnaryOp, ast.Call, ast.IfExp, ast.Attribute, ast.Subscript)


def map_children(node: ast.AST, convert: Callable[[Any], ast.AST]) -> None:
    for name, held in ast.iter_fields(node):
        if isinstance(held, list):
            setattr(node, name, [convert(x) if isinstance(x, ast.AST) else x for x in held])
        elif isinstance(held, ast.AST):
            setattr(node, name, convert(held))


def balance(root: ast.AST, depth: int) -> None:
    """Change `root`, which is this deep, in place."""
    nodes: list[Any] = list(ast.walk(root))
    continuing = {node.orelse for node in nodes if isinstance(node, ast.IfExp)}
    for node in reversed(nodes):  # Inner blocks first, since `exits` recurses into them.
        for name in ("body", "orelse", "finalbody"):
            block = getattr(node, name, None)
            if isinstance(block, list) and not (name == "orelse" and _next_rung(node)):
                setattr(node, name, _split_exits([new for old in block for new in _ladder(old)]))
        if isinstance(node, ast.BoolOp):
            node.values = _halved(node.op, node.values)
        elif isinstance(node, ast.IfExp) and node not in continuing:
            _conditionals(node)
    pending, done = [root] if depth > DEEPEST else [], set[ast.AST]()
    for node in pending:
        map_children(node, functools.partial(_outlined, done))
        # A lambda would not see the variables of a class body.
        kinds = ast.FunctionDef if isinstance(node, ast.ClassDef) else ast.AST
        pending += [child for child in ast.iter_child_nodes(node) if isinstance(child, kinds)]


def _next_rung(node: ast.AST) -> ast.If | None:
    match node:
        case ast.If(orelse=[ast.If() as rung]):
            return rung
    return None


def _ladder(first: Any) -> list[ast.stmt]:
    rungs = [first]
    while rung := _next_rung(rungs[-1]):
        rungs.append(rung)
    made, flag = [first], f"_nf_more_{first.lineno}"
    needs_flag = len(rungs) > DEEPEST and any(may_reach_end(rung.body) for rung in rungs)
    for at in range(DEEPEST, len(rungs), DEEPEST):
        rungs[at - 1].orelse = statements(f"{flag} = True", rungs[at]) if needs_flag else []
        made.append(rungs[at])
        if needs_flag:
            made[-1] = statements(f"if {flag}: {flag} = False", rungs[at].test)[0]
            made[-1].body.append(rungs[at])
    return [*statements(f"{flag} = False", first), *made] if needs_flag else made


def _split_exits(block: list[ast.stmt]) -> list[ast.stmt]:
    places = [at for at, one in enumerate(block) if len(block) > DEEPEST and exits([one])]
    if len(places) <= DEEPEST:
        return block
    half = places[len(places) // 2]
    (group,) = statements("if True: pass", block[half - 1])
    group.body = _split_exits(block[:half])
    return [group, *_split_exits(block[half:])]


def _halved(op: ast.boolop, values: list[ast.expr]) -> list[ast.expr]:
    if len(values) <= DEEPEST:
        return values
    halves = values[: len(values) // 2], values[len(values) // 2 :]
    return [ast.copy_location(ast.BoolOp(op, _halved(op, half)), half[0]) for half in halves]


def _conditionals(first: ast.IfExp) -> None:
    """`b if q else c` means `(((b,) if q else ()) or (c,))[0]`, and `or` can be regrouped."""
    rungs = [first]
    while isinstance(rungs[-1].orelse, ast.IfExp):
        rungs.append(rungs[-1].orelse)
    if len(rungs) > DEEPEST:
        values = [
            statements("(BODY,) if TEST else ()", rung, TEST=rung.test, BODY=rung.body)[0].value
            for rung in rungs[1:]
        ]
        values.append(ast.copy_location(ast.Tuple([rungs[-1].orelse], ast.Load()), first))
        chosen = ast.copy_location(ast.BoolOp(ast.Or(), _halved(ast.Or(), values)), first)
        first.orelse = statements("CHOSEN[0]", first, CHOSEN=chosen)[0].value


def _is_value(node: ast.AST) -> bool:
    return isinstance(node, _NESTING) and isinstance(getattr(node, "ctx", ast.Load()), ast.Load)


def _outlined(done: set[ast.AST], root: Any) -> Any:
    if root in done or not _is_value(root):
        return root
    if cannot_defer(root) or any(getattr(node, "id", "") == "super" for node in own_nodes([root])):
        return root
    parts, pending = [root], [(root, 0)]

    def cut(depth: int, node: Any) -> Any:
        if depth >= DEEPEST and _is_value(node):
            parts.append(node)
            pending.append((node, 0))
            return statements(f"_nf_parts[{len(parts) - 1}](_nf_parts)", node)[0].value
        if not isinstance(node, _SCOPES):
            pending.append((node, depth))
        return node

    for node, depth in pending:
        done.add(node)
        map_children(node, functools.partial(cut, depth + 1))
    if len(parts) == 1:
        return root
    lambdas = [statements("lambda _nf_parts: PART", part, PART=part)[0].value for part in parts]
    text = "(lambda _nf_parts: _nf_parts[0](_nf_parts))(PARTS)"
    table = ast.copy_location(ast.Tuple(lambdas, ast.Load()), root)
    return statements(text, root, PARTS=table)[0].value
