"""Rewrites a function so that its branches and loops go through hooks.

Each block becomes a nested function, which a hook can run once, twice or not at all:

    if x > 0:           def _nf_block():
        y = x      ->       nonlocal y
                            y = x
                        _nf_frame.branch(site, x > 0, _nf_block, ...)

`return`, `break` and `continue` set a status in the frame, and the statements after a block that
may do so form a block of their own, which runs only while the status is clear.
"""

from __future__ import annotations

import ast
import copy
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from numfuse.frontend.rewrite import desugaring, scopes
from numfuse.frontend.rewrite.desugaring import BLOCK
from numfuse.frontend.rewrite.expressions import (
    OPERATORS,
    Expressions,
    hook,
    invoke,
    load,
    parameters,
    thunk,
)
from numfuse.frontend.rewrite.flags import flags_of
from numfuse.frontend.rewrite.parsing import parse
from numfuse.frontend.rewrite.scopes import Liveness, bound_names, exits
from numfuse.frontend.rewrite.shorthands import Shorthands
from numfuse.frontend.rewrite.source import Definition
from numfuse.frontend.trace import HOOKS

RUNNING, CONTINUE, BREAK, RETURN = range(4)
_FRAME, _ITEM = "_nf_frame", "_nf_item"
_STATUS = {ast.Continue: CONTINUE, ast.Break: BREAK, ast.Return: RETURN}


def rewrite(node: Definition, file: str, define: Callable[[Definition], int]) -> Definition:
    """Rewrite `node` in place. `define` is told of each function inside, before it changes."""
    _drop_annotations(node.args)
    first = next(iter([*node.args.posonlyargs, *node.args.args]), None)
    expressions = Expressions(file, define, first.arg if first else None)
    if isinstance(node, ast.Lambda) and desugaring.needs_statements(node):
        node = desugaring.lambda_function(node)
    if isinstance(node, ast.Lambda):
        node.body = expressions.visit(node.body)
    else:
        if desugaring.can_push(node):
            node.body = desugaring.two_way_body(node)
        node.body = _Function(node, expressions).body()
    return node


def _drop_annotations(arguments: ast.arguments) -> ast.arguments:
    for part in ast.iter_child_nodes(arguments):
        if isinstance(part, ast.arg):
            part.annotation = None
    return arguments


def _store(name: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def _sorted(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(names))


def _unpacking(target: ast.expr, value: ast.expr) -> ast.expr:
    def shape(part: ast.expr) -> tuple[Any, ...] | None:
        if not isinstance(part, ast.Tuple | ast.List):
            return None
        found = tuple("*" if isinstance(item, ast.Starred) else shape(item) for item in part.elts)
        # The hook gives a starred target its list as one item.
        part.elts = [item.value if isinstance(item, ast.Starred) else item for item in part.elts]
        return found

    return hook("unpacked", value, found) if (found := shape(target)) is not None else value


def _uses_error(handler: ast.ExceptHandler) -> bool:
    own = scopes.own_nodes(handler.body)
    is_raised_again = any(isinstance(part, ast.Raise) and not part.exc for part in own)
    return is_raised_again or handler.name in scopes.read_names(*handler.body)


class _Function:
    def __init__(self, node: ast.FunctionDef, expressions: Expressions) -> None:
        ending = ast.copy_location(ast.Return(None), node.body[-1])
        node.body = Shorthands().visit(ast.Module(node.body, [])).body
        self.statements = [*node.body, ending] if scopes.may_reach_end(node.body) else node.body
        self.expressions = expressions
        self.globals = expressions.globals = scopes.declared(node.body, ast.Global)
        self.nonlocals = scopes.declared(node.body, ast.Nonlocal)
        self.parameters = scopes.parameter_names(node.args)
        self.locals = bound_names(node.body) - self.globals - self.nonlocals
        self.captured = scopes.captured_names(node.body)
        always = self.captured | self.globals | self.nonlocals
        self.liveness = Liveness(self.statements, always)
        # A generator cannot yield from a nested function, so Python runs its control flow.
        self.is_generator = bool(desugaring.yields(node.body))
        self.numbers = itertools.count()

    def body(self) -> list[ast.stmt]:
        def cells(names: Iterable[str]) -> ast.expr:
            return thunk(ast.Tuple([load(name) for name in sorted(names)], ast.Load()))

        unassigned = (ast.Name(name, ast.Store()) for name in sorted(self.locals - self.parameters))
        own = cells(self.locals | self.parameters)
        private = _sorted((self.locals | self.parameters) - self.captured)
        frame = hook("Frame", own, cells(self.nonlocals), _sorted(self.globals))
        *body, last = self._block(self.statements)
        if isinstance(last, ast.Return) and last.value and not self.is_generator:
            last = ast.copy_location(ast.Expr(last.value), last)
        return [
            *self._declarations(self.globals | self.nonlocals),
            *(ast.AnnAssign(name, ast.Constant(None), None, 1) for name in unassigned),
            _store(_FRAME, frame),
            *body,
            last,
            *([] if self.is_generator else [ast.Return(invoke(_FRAME, "returned", private))]),
        ]

    def _declarations(self, names: frozenset[str]) -> list[ast.stmt]:
        shared: list[ast.stmt] = [ast.Global(sorted(self.globals))] if self.globals else []
        outer = sorted(names - self.globals)
        return [*shared, ast.Nonlocal(outer)] if outer else shared

    def _dead(self, live: frozenset[str], among: frozenset[str]) -> tuple[str, ...]:
        return _sorted((among & self.locals) - live)

    def _closure(
        self, made: list[ast.stmt], names: frozenset[str], body: list[ast.stmt], *arguments: str
    ) -> ast.expr:
        """Append a nested function that may assign `names` to `made`, and return its name."""
        name = f"{BLOCK}{next(self.numbers)}"
        function: Any = parse(f"def {name}(): pass").body[0]
        function.args = parameters(*arguments)
        function.body = [*self._declarations(names), *body] or [ast.Pass()]
        made.append(function)
        return load(name)

    def _block(self, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        made: list[ast.stmt] = []
        for position, statement in enumerate(statements):
            may_leave = exits([statement]) and not self.is_generator
            rewritten = self._with_hoisted(statement)
            rest = statements[position + 1 :]
            if may_leave and rest and type(statement) not in _STATUS:
                rewritten += self._unless_left(statement, rest)
            made += [ast.copy_location(part, statement) for part in rewritten]
            if may_leave:
                break
        return made

    def _with_hoisted(self, statement: ast.stmt) -> list[ast.stmt]:
        """Its functions are defined only now, so that what they read does not count as captured."""
        expressions, outer = self.expressions, self.expressions.hoisted
        hoisted: list[ast.FunctionDef] = []
        expressions.hoisted = hoisted
        rewritten = self._statement(statement)
        expressions.hoisted = outer
        for function in hoisted:
            rewrite(function, expressions.file, expressions.define)
        return [*hoisted, *rewritten]

    def _unless_left(self, before: ast.stmt, rest: Sequence[ast.stmt]) -> list[ast.stmt]:
        made: list[ast.stmt] = []
        names, leaving = bound_names(rest), self.liveness.after_exit[before]
        dead = self._dead(self.liveness.after[rest[-1]] | leaving, names)
        block = self._closure(made, names, self._block(rest))
        site = self.expressions.site(before, "rest")
        skipped = self._dead(leaving, names)
        call = invoke(_FRAME, "unless_left", site, block, _sorted(names), dead, skipped)
        return [*made, ast.Expr(call)]

    def _statement(self, node: ast.stmt) -> list[ast.stmt]:
        visit = self.expressions.visit
        match node:
            case ast.Global() | ast.Nonlocal() | ast.AnnAssign(value=None):
                return [ast.Pass()]
            case ast.AnnAssign(target, value=ast.expr() as value):
                return [ast.Assign([visit(target)], visit(value))]
            case ast.Assign([target], value):
                unpacked = _unpacking(target, visit(value))
                return [ast.Assign([visit(target)], unpacked)]
            case ast.Raise(ast.expr() as error, cause):
                return [
                    ast.Raise(hook("raisable", visit(error)), cause and hook("cause", visit(cause)))
                ]
            case ast.Raise():
                return [ast.Expr(hook("require_own_exception")), node]
            case ast.Delete([ast.Name(name)]):
                return [ast.Expr(hook("require_bound", load(name))), node]
            case ast.Delete([_, _, *_] as targets):
                return [new for one in targets for new in self._statement(ast.Delete([one]))]
            case ast.AugAssign(ast.Name(name), op, value):
                updated = hook("operate", f"i{OPERATORS[type(op)]}", load(name), visit(value))
                return [_store(name, updated)]
            case ast.FunctionDef() | ast.ClassDef():
                return self._definition(node)
            case ast.Import(names):
                return [*(ast.Expr(hook("imported", alias.name, 0)) for alias in names), node]
            case ast.ImportFrom(module, names, level):
                source = hook("imported", module or "", level)
                found = ((alias, hook("attribute", source, alias.name)) for alias in names)
                ahead = ast.Expr(hook("imported", module or "", level, *(a.name for a in names)))
                return [ahead, node, *(_store(a.asname or a.name, value) for a, value in found)]
            case ast.Try() | ast.TryStar():
                return self._try(node)
            case ast.With([item], body):
                return self._with(node, item, body)
            case ast.If() | ast.For() | ast.While() if self.is_generator:
                return [self._native(node)]
            case ast.If(test, body, orelse):
                return self._branch(node, self.expressions.test(test), body, orelse)
            case ast.For() | ast.While():
                return self._loop(node)
            case ast.Return() | ast.Break() | ast.Continue() if not self.is_generator:
                result = [visit(node.value)] if isinstance(node, ast.Return) and node.value else []
                dead = self._dead(self.liveness.after[node], self.locals)
                return [ast.Return(invoke(_FRAME, "leave", _STATUS[type(node)], dead, *result))]
            case ast.AsyncFunctionDef():
                return [node]
        return [visit(node)]

    def _native(self, node: ast.If | ast.For | ast.While) -> ast.stmt:
        if isinstance(node, ast.For):
            node.target = self.expressions.visit(node.target)
            node.iter = hook("unrolled", self.expressions.visit(node.iter))
        else:
            node.test = self.expressions.test(node.test)
        node.body, node.orelse = self._block(node.body), self._block(node.orelse)
        return node

    def _branch(
        self, node: ast.stmt, test: ast.expr, body: list[ast.stmt], orelse: list[ast.stmt]
    ) -> list[ast.stmt]:
        made: list[ast.stmt] = []
        names, live = bound_names([*body, *orelse]), self.liveness.after[node]
        if exits([*body, *orelse]):
            live |= self.liveness.after_exit[node]
        sides = [self._closure(made, names, self._block(side)) for side in (body, orelse)]
        site, dead = self.expressions.site(node, "if"), self._dead(live, names)
        return [*made, ast.Expr(invoke(_FRAME, "branch", site, test, *sides, _sorted(names), dead))]

    def _loop(self, node: ast.For | ast.While) -> list[ast.stmt]:
        made: list[ast.stmt] = []
        names = bound_names([node.target if isinstance(node, ast.For) else node.test, *node.body])
        dead = self._dead(self.liveness.around[node], names)
        statuses = tuple(sorted(_STATUS[kind] for kind in exits(node.body)))
        site, is_comprehension = self.expressions.site(node), desugaring.is_comprehension(node)
        own = self.locals | self.parameters
        for flag, root in flags_of(node, own - self.captured):
            is_owner = root in own and not isinstance(flag, ast.Name)
            self.expressions.flags[flag] = site, [root] if is_owner else []
        shape = hook("LoopShape", site, _sorted(names), dead, statuses, is_comprehension)
        if isinstance(node, ast.For):
            item = _unpacking(node.target, load(_ITEM))
            bind = ast.Assign([self.expressions.visit(node.target)], item)
            body = [ast.copy_location(bind, node.target), *self._block(node.body)]
            block = self._closure(made, names, body, _ITEM)
            finished = invoke(_FRAME, "for_loop", shape, self.expressions.visit(node.iter), block)
        else:
            asking = ast.copy_location(ast.Return(self.expressions.test(node.test)), node.test)
            test = self._closure(made, names, [asking])
            block = self._closure(made, names, self._block(node.body))
            finished = invoke(_FRAME, "while_loop", shape, test, block)
        # Python gives a method call the last line of its span, which would be the body's.
        ast.copy_location(finished, node.target if isinstance(node, ast.For) else node.test)
        if not node.orelse:
            return [*made, ast.Expr(finished)]
        return [*made, *self._branch(node, finished, node.orelse, [])]

    def _try(self, node: ast.Try | ast.TryStar) -> list[ast.stmt]:
        def guarded(body: list[ast.stmt], kinds: ast.expr) -> list[ast.stmt]:
            return [ast.copy_location(ast.With([ast.withitem(hook("barrier", kinds))], body), node)]

        everything = load("BaseException")
        names = bound_names([node])
        wants_error = any(map(_uses_error, node.handlers))
        if exits(node.body) and node.orelse and not self.is_generator:
            orelse = self._unless_left(node, node.orelse)
        else:
            orelse = self._block(node.orelse)
        body = self._block(node.body)
        for handler in node.handlers:
            handler.type = handler.type and self.expressions.visit(handler.type)
            handler.body = self._block(handler.body)
            if handler.name:
                caught = _store(handler.name, hook("caught", load(handler.name)))
                handler.body.insert(0, ast.copy_location(caught, handler))
        if node.handlers:
            kinds = thunk(
                ast.Tuple(
                    [copy.deepcopy(one.type) or everything for one in node.handlers], ast.Load()
                )
            )
            if self.is_generator or isinstance(node, ast.TryStar):
                ours = ast.Attribute(load(HOOKS), "NOT_THE_USERS", ast.Load())
                handlers = [ast.ExceptHandler(ours, None, [ast.Raise()]), *node.handlers]
                body = [type(node)(guarded(body, kinds), handlers, orelse, [])]
            else:
                made: list[ast.stmt] = []
                catch = ast.copy_location(
                    ast.Try([ast.Raise(load(_ITEM))], node.handlers, [], []), node
                )
                blocks = [
                    self._closure(made, names, body),
                    self._closure(made, names, [catch], _ITEM),
                    self._closure(made, names, orelse),
                ]
                try_ = invoke(_FRAME, "try_", kinds, wants_error, *blocks, _sorted(names))
                body = [*made, ast.Expr(try_)]
            body = [ast.copy_location(part, node) for part in body]
        if not node.finalbody:
            return body
        cleanup = self._block(node.finalbody)
        if self.is_generator:
            return [ast.Try(guarded(body, thunk(everything)), [], [], cleanup)]
        made = []
        blocks = [self._closure(made, names, block) for block in (body, cleanup)]
        return [*made, ast.Expr(invoke(_FRAME, "finally_", *blocks, _sorted(names)))]

    def _with(self, node: ast.stmt, item: ast.withitem, body: list[ast.stmt]) -> list[ast.stmt]:
        names, visit = bound_names([node]), self.expressions.visit
        manager, target = hook("Managed", visit(item.context_expr)), item.optional_vars
        if self.is_generator:
            return [ast.With([ast.withitem(manager, target and visit(target))], self._block(body))]
        made: list[ast.stmt] = []
        bind = (
            [ast.copy_location(ast.Assign([visit(target)], load(_ITEM)), target)] if target else []
        )
        block = self._closure(made, names, [*bind, *self._block(body)], _ITEM)
        return [*made, ast.Expr(invoke(_FRAME, "with_", manager, block, _sorted(names)))]

    def _definition(self, node: ast.FunctionDef | ast.ClassDef) -> list[ast.stmt]:
        expressions = self.expressions
        decorators = [hook("decorator", expressions.visit(item)) for item in node.decorator_list]
        if isinstance(node, ast.FunctionDef):
            registration = hook("definer", expressions.define(node))
            node.decorator_list, node.returns = [*decorators, registration], None
            node.args = expressions.visit(_drop_annotations(node.args))
            rewrite(node, expressions.file, expressions.define)
            return [node]
        # A class body finds only the globals that have already been fetched.
        methods = [part for part in node.body if isinstance(part, ast.FunctionDef)]
        others = [part for part in node.body if part not in methods]
        names = scopes.read_names(*others, *(item for m in methods for item in m.decorator_list))
        own = scopes.bound_names(node.body)
        node.body = [part if part in methods else self._in_class(part, own) for part in node.body]
        for method in methods:
            rewrite(method, expressions.file, expressions.define)
        node.bases = list(map(expressions.visit, node.bases))
        node.decorator_list = [*decorators, ast.Attribute(load(HOOKS), "made_class", ast.Load())]
        return [ast.Expr(hook("fetch_globals", _sorted(names))), node]

    def _in_class(self, node: ast.stmt, own: scopes.Names) -> ast.stmt:
        """A class body runs while capturing, so its calls must go through the hooks."""
        parts = list(scopes.own_nodes([node]))
        if not any(isinstance(part, ast.Call) for part in parts):
            return node
        # These become lambdas, which cannot see the class's own names.
        choices = (part for part in parts if isinstance(part, ast.IfExp | ast.BoolOp | ast.Compare))
        if not isinstance(node, ast.Assign | ast.AnnAssign | ast.Expr) or (
            own & scopes.read_names(*choices)
        ):
            refusal = hook("unsupported", "this call in a class body", "define the class outside")
            return ast.copy_location(ast.Raise(refusal), node)
        hoisted, self.expressions.hoisted = self.expressions.hoisted, None
        node.value = node.value and self.expressions.visit(node.value)
        self.expressions.hoisted = hoisted
        return node
