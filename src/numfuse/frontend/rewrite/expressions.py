"""Rewrites expressions so that calls, operators, attributes and stores go through hooks."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

from numfuse.frontend.rewrite import desugaring
from numfuse.frontend.rewrite.desugaring import BLOCK, Comprehension
from numfuse.frontend.rewrite.folding import is_literal
from numfuse.frontend.rewrite.scopes import cannot_defer, read_names
from numfuse.frontend.trace import HOOKS

OPERATORS: dict[type[ast.AST], str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.MatMult: "matmul", ast.Pow: "pow"},
    **{ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod", ast.BitXor: "xor"},
    **{ast.LShift: "lshift", ast.RShift: "rshift", ast.BitAnd: "and", ast.BitOr: "or"},
    **{ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert", ast.Not: "not"},
    **{ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne"},
    **{ast.Is: "is", ast.IsNot: "is not", ast.In: "in", ast.NotIn: "not in"},
}


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def invoke(owner: str, name: str, *arguments: Any) -> ast.Call:
    """`owner.name(*arguments)`, where an argument that is no expression becomes a constant."""
    values = [item if isinstance(item, ast.expr) else ast.Constant(item) for item in arguments]
    return ast.Call(ast.Attribute(load(owner), name, ast.Load()), values, [])


def hook(name: str, *arguments: Any) -> ast.Call:
    return invoke(HOOKS, name, *arguments)


def parameters(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def thunk(body: ast.expr) -> ast.Lambda:
    return ast.Lambda(parameters(), body)


def _block_name(node: ast.expr) -> str:
    return f"{BLOCK}_{node.lineno}_{node.col_offset}_{node.end_col_offset}"


class Expressions(ast.NodeTransformer):
    """`define` registers a nested function's tree, and `receiver` is what `super()` binds."""

    def __init__(self, file: str, define: Callable[[Any], int], receiver: str | None) -> None:
        self.file = file
        self.define = define
        self.receiver = receiver
        self.globals: frozenset[str] = frozenset()
        # The functions that expressions become, to define before the statement, where there is one.
        self.hoisted: list[ast.FunctionDef] | None = None
        # For each test that may be a stop flag: its loop, and the local variable that leads to it.
        self.flags: dict[ast.expr, tuple[tuple[object, ...], list[str]]] = {}

    def _inside(self, node: ast.expr) -> ast.AST:
        """Visit the parts of something that has a scope of its own."""
        hoisted, self.hoisted = self.hoisted, None
        self.generic_visit(node)
        self.hoisted = hoisted
        return node

    def site(self, node: ast.stmt | ast.expr, part: str = "") -> tuple[object, ...]:
        return (self.file, node.lineno, node.col_offset, node.end_col_offset, part)

    def visit(self, node: ast.AST) -> Any:
        return ast.copy_location(super().visit(node), node)

    def test(self, node: ast.expr) -> ast.expr:
        """An expression of which only the truth matters, so that `and` joins no unlike values."""
        if isinstance(node, ast.BoolOp) and not cannot_defer(*node.values[1:]):
            return self._connect(node, list(map(self.test, node.values)))
        if isinstance(node, ast.BoolOp):
            return ast.copy_location(hook("as_bool", self._assigning(node, is_test=True)), node)
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return ast.copy_location(hook("operate", "not", self.test(node.operand)), node)
        outcome = ast.copy_location(hook("as_bool", self.visit(node)), node)
        if node in self.flags:
            loop, owners = self.flags[node]
            return ast.copy_location(hook("flag", loop, outcome, *map(load, owners)), node)
        return outcome

    def _connect(self, node: ast.BoolOp, values: list[ast.expr]) -> ast.expr:
        name = "both" if isinstance(node.op, ast.And) else "either"
        joined = values.pop()
        while values:
            site = self.site(node, str(len(values)))
            joined = ast.copy_location(hook(name, site, values.pop(), thunk(joined)), node)
        return joined

    def _assigning(self, node: ast.BoolOp | ast.IfExp, is_test: bool = False) -> ast.AST:
        """A choice with `:=` on some path. One that needs its own frame is left to Python."""
        needs_frame = desugaring.yields([node]) or "super" in read_names(node)
        if self.hoisted is None or needs_frame or desugaring.walrus_names(node) & self.globals:
            return self.generic_visit(node)
        self.hoisted.append(desugaring.choice_function(node, _block_name(node), is_test))
        return ast.Call(load(_block_name(node)), [], [])

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        if cannot_defer(*node.values[1:]):
            return self._assigning(node)
        return self._connect(node, list(map(self.visit, node.values)))

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        if cannot_defer(node.body, node.orelse):
            return self._assigning(node)
        sides = (thunk(self.visit(side)) for side in (node.body, node.orelse))
        return hook("choose", self.site(node), self.test(node.test), *sides)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if len(node.ops) > 1 and cannot_defer(*node.comparators):
            return self.generic_visit(node)
        names = tuple(OPERATORS[type(op)] for op in node.ops)
        left, *others = map(self.visit, [node.left, *node.comparators])
        if len(names) == 1:
            return hook("operate", names[0], left, *others)
        return hook("compare", self.site(node), names, left, *map(thunk, others))

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        operands = map(self.visit, (node.left, node.right))
        return hook("operate", OPERATORS[type(node.op)], *operands)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return self.test(node)
        return hook("operate", OPERATORS[type(node.op)], self.visit(node.operand))

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if getattr(node.func, "id", None) == "super" and not node.args and self.receiver:
            node.args = [load("__class__"), load(self.receiver)]
        match node:
            case ast.Call(
                ast.Name("next") as function,
                [ast.GeneratorExp() | ast.Call(ast.Name("iter")), *_],
                [],
            ):
                node.func = hook("first_of", function)
                node.args = list(map(self.visit, node.args))
                return hook("call", node.func, *node.args)
        node.func, node.keywords = self.visit(node.func), list(map(self.visit, node.keywords))
        node.args = [
            ast.Starred(hook("spread", self.visit(item.value)), ast.Load())
            if isinstance(item, ast.Starred)
            else self.visit(item)
            for item in node.args
        ]
        routed = hook("call", node.func, *node.args)
        routed.keywords = node.keywords
        return routed

    def _whole(self, node: ast.expr) -> ast.expr:
        """For a container that Python itself takes apart."""
        return ast.copy_location(hook("read_whole", node), node)

    def visit_keyword(self, node: ast.keyword) -> ast.AST:
        node.value = self.visit(node.value) if node.arg else self._whole(self.visit(node.value))
        return node

    def visit_YieldFrom(self, node: ast.YieldFrom) -> ast.AST:
        return ast.YieldFrom(self._whole(self.visit(node.value)))

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if isinstance(node.ctx, ast.Load):
            return hook("attribute", self.visit(node.value), node.attr)
        return ast.Attribute(hook("Target", self.visit(node.value)), node.attr, node.ctx)

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        owner, key = self.visit(node.value), self.visit(node.slice)
        if isinstance(node.ctx, ast.Load):
            return hook("operate", "getitem", owner, key)
        return ast.Subscript(hook("Target", owner), key, node.ctx)

    def visit_Slice(self, node: ast.Slice) -> ast.AST:
        parts = (node.lower, node.upper, node.step)
        return hook("make_slice", *(part and self.visit(part) for part in parts))

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.AST:
        return hook("text", *map(self.visit, node.values))

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.AST:
        spec = self.visit(node.format_spec) if node.format_spec else ast.Constant("")
        return ast.Tuple([self.visit(node.value), ast.Constant(node.conversion), spec], ast.Load())

    def visit_Starred(self, node: ast.Starred) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Load):
            node.value = ast.copy_location(hook("unrolled", node.value), node)
        return node

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        node.target, node.ifs = self.visit(node.target), list(map(self.test, node.ifs))
        node.iter = ast.copy_location(hook("unrolled", self.visit(node.iter)), node.iter)
        return node

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        if self.hoisted is None or not desugaring.needs_statements(node):
            key = self.define(node)
            return hook("defined", key, self._inside(node))
        maker, defaults = desugaring.lambda_maker(node, _block_name(node))
        self.hoisted.append(maker)
        return ast.Call(load(maker.name), list(map(self.visit, defaults)), [])

    def _made(self, node: ast.expr, display: ast.AST) -> ast.AST:
        return hook("made", node.col_offset, display)

    def visit_List(self, node: ast.List) -> ast.AST:
        if not isinstance(node.ctx, ast.Load):
            return self.generic_visit(node)
        if not any(isinstance(item, ast.Starred) for item in node.elts):
            return self._made(node, self.generic_visit(node))
        parts: list[ast.expr] = [
            item.value if isinstance(item, ast.Starred) else ast.Tuple([item], ast.Load())
            for item in node.elts
        ]
        made = self._made(node, ast.List([], ast.Load()))
        for part in parts:
            made = hook("operate", "iadd", made, hook("as_items", self.visit(part)))
        return made

    def visit_Set(self, node: ast.Set) -> ast.AST:
        if is_literal(node):
            return hook("made", node.col_offset, node)  # CPython gives these an order of their own.
        return hook(
            "gathered", node.col_offset, "set", self.generic_visit(ast.Tuple(node.elts, ast.Load()))
        )

    def visit_Dict(self, node: ast.Dict) -> ast.AST:
        if all(isinstance(key, ast.Constant | None) for key in node.keys):
            self.generic_visit(node)
            entries = zip(node.keys, node.values, strict=True)
            node.values = [item if key else self._whole(item) for key, item in entries]
            return self._made(node, node)
        pairs: list[ast.expr] = [
            ast.Tuple([self.visit(key), self.visit(item)], ast.Load())
            if key
            else ast.Starred(
                ast.Call(
                    ast.Attribute(
                        ast.Dict([None], [self._whole(self.visit(item))]), "items", ast.Load()
                    ),
                    [],
                    [],
                ),
                ast.Load(),
            )
            for key, item in zip(node.keys, node.values, strict=True)
        ]
        return hook("gathered", node.col_offset, "dict", ast.Tuple(pairs, ast.Load()))

    def _comprehension(self, node: Comprehension) -> ast.AST:
        if self.hoisted is None or desugaring.walrus_names(node) & self.globals:
            return self._made(node, self._inside(node))
        name = _block_name(node)
        self.hoisted.append(desugaring.comprehension_function(node, name))
        return ast.Call(load(name), [self.visit(node.generators[0].iter)], [])

    visit_ListComp = visit_DictComp = visit_SetComp = visit_GeneratorExp = _comprehension
