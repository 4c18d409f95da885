"""Spells comprehensions and generators as plain functions, whose loops can then be captured."""

from __future__ import annotations

import ast
import copy
from collections.abc import Sequence
from typing import Any, TypeAlias

from numfuse.frontend.rewrite import scopes
from numfuse.frontend.rewrite.parsing import parse
from numfuse.frontend.trace import HOOKS

BLOCK = "_nf_block"  # How the name of a function begins that tracebacks show as its parent.
Comprehension: TypeAlias = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_GUARDS = (ast.Try, ast.TryStar, ast.With)


class _Filler(ast.NodeTransformer):
    def __init__(self, parts: dict[str, ast.expr]) -> None:
        self.parts = parts

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return self.parts.get(node.id, node)


def statements(text: str, at: ast.AST, **parts: ast.expr) -> Any:
    """Parse `text` as if it stood `at` a node, with these expressions in place of their names."""
    tree = parse(text)
    for node in ast.walk(tree):
        ast.copy_location(node, at)
    return _Filler(parts).visit(tree).body


def _function(
    name: str, names: Sequence[str], body: list[ast.stmt], at: ast.AST
) -> ast.FunctionDef:
    made: ast.FunctionDef = statements(f"def {name}({', '.join(names)}): pass", at)[0]
    made.body = body
    return made


def walrus_names(node: ast.expr) -> set[str]:
    """The variables of the function around it that an expression assigns."""
    parts = scopes.own_nodes([node])
    return {part.target.id for part in parts if isinstance(part, ast.NamedExpr)}


def comprehension_function(node: Comprehension, name: str) -> ast.FunctionDef:
    """A function that takes the first iterable, and returns what the comprehension does."""
    if isinstance(node, ast.DictComp):
        step = "_nf_key = KEY; _nf_made[_nf_key] = ITEM"
        start, body = "{}", statements(step, node, KEY=node.key, ITEM=node.value)
    else:
        start, step = {
            ast.ListComp: ("[]", "_nf_made.append(ITEM)"),
            ast.SetComp: ("{*()}", "_nf_made.add(ITEM)"),
            ast.GeneratorExp: ("", "yield ITEM"),
        }[type(node)]
        body = statements(step, node, ITEM=node.elt)
    for clause in reversed(node.generators):
        for test in reversed(clause.ifs):
            body = [ast.copy_location(ast.If(test, body, []), test)]
        source = ast.Name("_nf_items", ast.Load()) if clause is node.generators[0] else clause.iter
        loop = ast.For(clause.target, ast.copy_location(source, clause.iter), body, [])
        loop.type_comment = "comprehension"
        body = [ast.copy_location(loop, clause.target)]
    if start:
        body = [
            *statements(f"_nf_made = {start}", node),
            *body,
            *statements("return _nf_made", node),
        ]
    return _function(name, ["_nf_items"], [*_nonlocals(node), *body], node)


def _nonlocals(node: ast.expr) -> Any:
    names = sorted(walrus_names(node))
    return statements(f"nonlocal {', '.join(names)}", node) if names else []


def choice_function(node: ast.BoolOp | ast.IfExp, name: str, is_test: bool) -> ast.FunctionDef:
    """A function that chooses by `if` statements, so that each path may assign variables."""
    value = "not not VALUE" if is_test else "VALUE"
    if isinstance(node, ast.IfExp):
        text = "if TEST: return BODY\nelse: return ORELSE"
        body = statements(text, node, TEST=node.test, BODY=node.body, ORELSE=node.orelse)
    else:
        stops = "not _nf_value" if isinstance(node.op, ast.And) else "_nf_value"
        step = f"_nf_value = {value}\nif {stops}: return _nf_value"
        *firsts, last = node.values
        body = [line for part in firsts for line in statements(step, part, VALUE=part)]
        body += statements(f"return {value}", last, VALUE=last)
    return _function(name, [], [*_nonlocals(node), *body], node)


def needs_statements(node: ast.Lambda) -> bool:
    return any(isinstance(part, Comprehension | ast.NamedExpr) for part in ast.walk(node.body))


def lambda_function(node: ast.Lambda) -> ast.FunctionDef:
    """The same as a `def`, which has room for the functions that its expressions become."""
    made = _function("_", [], statements("return RESULT", node.body, RESULT=node.body), node)
    made.name, made.args = "<lambda>", node.args
    return made


def lambda_maker(node: ast.Lambda, name: str) -> tuple[ast.FunctionDef, list[ast.expr]]:
    """A function that makes the lambda as a `def`, and the defaults to call it with."""
    defaults: dict[str, ast.expr] = {}

    def passed(default: ast.expr) -> ast.expr:
        defaults[key := f"_nf_default{len(defaults)}"] = default
        return ast.copy_location(ast.Name(key, ast.Load()), default)

    made = lambda_function(node)
    made.args.defaults = list(map(passed, made.args.defaults))
    made.args.kw_defaults = [default and passed(default) for default in made.args.kw_defaults]
    result = ast.copy_location(ast.Name(made.name, ast.Load()), node)
    body = [made, *statements("return MADE", node, MADE=result)]
    return _function(name, list(defaults), body, node), list(defaults.values())


def is_comprehension(loop: ast.stmt) -> bool:
    return getattr(loop, "type_comment", None) == "comprehension"


def yields(body: Sequence[ast.AST]) -> list[ast.AST]:
    return [part for part in scopes.own_nodes(body) if isinstance(part, ast.Yield | ast.YieldFrom)]


def can_push(node: ast.FunctionDef) -> bool:
    """Whether nothing is sent into the generator, and nothing in it would catch the consumer."""
    own = list(scopes.own_nodes(node.body))
    bare = [part.value for part in own if isinstance(part, ast.Expr)]
    is_guarded = any(isinstance(part, _GUARDS) and yields([part]) for part in own)
    found = yields(node.body)
    is_plain = all(part in bare for part in found) and not is_guarded
    return bool(found) and is_plain and node.name != f"{BLOCK}_pulling"


class _Pusher(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> Any:
        if isinstance(node.value, ast.Yield):
            item = node.value.value or ast.Constant(None)
            return statements("if _nf_sink(ITEM): return", node, ITEM=item)
        if isinstance(node.value, ast.YieldFrom):
            text = "for _nf_each in ITEMS:\n if _nf_sink(_nf_each): return"
            return statements(text, node, ITEMS=node.value.value)
        return node

    def visit_FunctionDef(self, node: ast.AST) -> ast.AST:
        return node

    visit_ClassDef = visit_AsyncFunctionDef = visit_FunctionDef


def two_way_body(node: ast.FunctionDef) -> list[ast.stmt]:
    """The body of a function that returns the generator as a `generators.Pushable`."""
    names = [part.arg for part in ast.iter_child_nodes(node.args) if isinstance(part, ast.arg)]
    pushing = _Pusher().visit(ast.Module(copy.deepcopy(node.body), [])).body
    made = f"return {HOOKS}.Pushable({BLOCK}_pushing, {BLOCK}_pulling, {', '.join(names)})"
    return [
        _function(f"{BLOCK}_pushing", [*names, "_nf_sink"], pushing, node),
        _function(f"{BLOCK}_pulling", names, node.body, node),
        *statements(made, node),
    ]
