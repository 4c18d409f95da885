"""Which variables a piece of a function binds and reads, and where each is still needed."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from numfuse.frontend.rewrite.walking import BRANCHES, walk

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_SCOPES = (*_DEFINITIONS, ast.Lambda)
_CONSUMERS = ("sum", "min", "max", "any", "all", "list", "tuple", "set", "dict", "sorted")
_OWN_BRANCHES = BRANCHES | dict.fromkeys(_SCOPES, ()) | {ast.comprehension: ("iter", "ifs")}
Names = frozenset[str]


def own_nodes(roots: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The nodes under `roots`, without the insides of nested functions and classes."""
    return walk(roots, _OWN_BRANCHES)


def cannot_defer(*nodes: ast.AST) -> bool:
    """Whether wrapping these in lambdas would change what they mean."""
    bound_to_frame = ast.NamedExpr | ast.Yield | ast.YieldFrom | ast.Await
    return any(isinstance(part, bound_to_frame) for part in own_nodes(nodes))


def bound_names(roots: Iterable[ast.AST]) -> Names:
    found = set()
    for node in own_nodes(roots):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            found.add(node.id)
        elif isinstance(node, ast.alias):
            found.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, (*_DEFINITIONS, ast.ExceptHandler, ast.MatchAs, ast.MatchStar)):
            found.update([node.name] if node.name else [])
        elif isinstance(node, ast.MatchMapping) and node.rest:
            found.add(node.rest)
    return frozenset(found)


def parameter_names(arguments: ast.arguments) -> Names:
    return frozenset(
        node.arg for node in ast.iter_child_nodes(arguments) if isinstance(node, ast.arg)
    )


def declared(body: Sequence[ast.stmt], kind: type[ast.Global | ast.Nonlocal]) -> Names:
    return frozenset(
        name for node in own_nodes(body) if isinstance(node, kind) for name in node.names
    )


def read_names(*roots: ast.AST | None) -> Names:
    """The variables of this scope that may be read under `roots`, nested scopes included."""
    found: set[str] = set()
    for node in roots:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            found.add(node.id)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            found |= {node.target.id, *read_names(node.value)}
        elif isinstance(node, ast.Nonlocal):
            found.update(node.names)
        elif isinstance(node, ast.Lambda):
            found |= read_names(node.args) | (read_names(node.body) - parameter_names(node.args))
        elif isinstance(node, ast.FunctionDef):
            own = parameter_names(node.args) | bound_names(node.body)
            own -= declared(node.body, ast.Nonlocal)
            found |= read_names(node.args, node.returns, *node.decorator_list)
            found |= read_names(*node.body) - own
        elif node is not None:
            found |= read_names(*ast.iter_child_nodes(node))
    return frozenset(found)


def captured_names(body: Sequence[ast.stmt]) -> Names:
    """The variables that closures may read at any later time."""
    nodes = list(own_nodes(body))
    calls = (node for node in nodes if isinstance(node, ast.Call))
    consumed = [call.args[:1] for call in calls if getattr(call.func, "id", "") in _CONSUMERS]
    closures = (*_DEFINITIONS, ast.Lambda, ast.GeneratorExp)
    return read_names(*(n for n in nodes if isinstance(n, closures) and [n] not in consumed))


def may_reach_end(body: Sequence[ast.stmt]) -> bool:
    """False only if every way through these statements returns or raises."""
    match body[-1] if body else None:
        case ast.Return() | ast.Raise():
            return False
        case ast.If(_, then, orelse):
            return may_reach_end(then) or may_reach_end(orelse)
        case ast.Try(body, handlers, orelse):
            return any(map(may_reach_end, [body + orelse, *(each.body for each in handlers)]))
    return True


def exits(statements: Iterable[ast.AST]) -> frozenset[type[ast.stmt]]:
    """Which of `return`, `break` and `continue` may leave these statements."""
    found: set[type[ast.stmt]] = set()
    for node in statements:
        if isinstance(node, ast.Return | ast.Break | ast.Continue):
            found.add(type(node))
        elif isinstance(node, ast.For | ast.While):
            found |= (exits(node.body) & {ast.Return}) | exits(node.orelse)
        elif not isinstance(node, (*_DEFINITIONS, ast.expr)):
            found |= exits(ast.iter_child_nodes(node))
    return frozenset(found)


@dataclass(frozen=True)
class Targets:
    """What is live where `break`, `continue` and an exception would go."""

    on_break: Names = frozenset()
    on_continue: Names = frozenset()
    always: Names = frozenset()


class Liveness:
    """Only live variables are merged after a branch, or carried around a loop."""

    def __init__(self, body: Sequence[ast.stmt], always: Names) -> None:
        self.after: dict[ast.stmt, Names] = {}  # Where the statement ends, or jumps to.
        self.after_exit: dict[ast.stmt, Names] = {}  # Wherever an exit inside it may jump to.
        self.around: dict[ast.stmt, Names] = {}  # For a loop: between iterations, or after it.
        self._heads: dict[ast.stmt, Names] = {}
        self._block(body, frozenset(), Targets(always=always))

    def _block(self, body: Sequence[ast.stmt], live: Names, targets: Targets) -> Names:
        for statement in reversed(body):
            jumps = {ast.Break: targets.on_break, ast.Continue: targets.on_continue}
            if isinstance(statement, ast.Return | ast.Raise | ast.Break | ast.Continue):
                live = jumps.get(type(statement), frozenset())
            self.after[statement] = live = live | targets.always
            self.after_exit[statement] = targets.on_break | targets.on_continue | targets.always
            live = self._before(statement, live, targets)
        return live | targets.always

    def _before(self, node: ast.stmt, live: Names, targets: Targets) -> Names:
        match node:
            case ast.If(test, body, orelse):
                sides = self._block(body, live, targets) | self._block(orelse, live, targets)
                return read_names(test) | sides
            case ast.For() | ast.While():
                return self._loop(node, live, targets)
            case ast.Try() | ast.TryStar() | ast.With():
                # Any statement inside may be the last to run, so nothing counts as overwritten.
                inner = replace(targets, always=live | read_names(node))
                for part in (node, *getattr(node, "handlers", ())):
                    for block in ("body", "orelse", "finalbody"):
                        self._block(getattr(part, block, ()), live, inner)
                return inner.always | targets.on_break | targets.on_continue
        conditional = any(isinstance(part, ast.NamedExpr) for part in own_nodes([node]))
        bare = isinstance(node, ast.AnnAssign) and not node.value
        return (live if conditional or bare else live - bound_names([node])) | read_names(node)

    def _loop(self, node: ast.For | ast.While, live: Names, targets: Targets) -> Names:
        is_for = isinstance(node, ast.For)
        header = node.target if isinstance(node, ast.For) else node.test
        head = read_names(header) | self._block(node.orelse, live, targets)
        # Resuming from the last visit keeps the rounds from doubling with each loop around it.
        head, before = head | self._heads.get(node, head), None
        while head != before:
            before = head
            inside = self._block(node.body, head, Targets(live, head, targets.always))
            head |= inside - bound_names([header]) if is_for else inside
        self._heads[node] = head
        self.around[node] = head | live
        return head | read_names(node.iter) if isinstance(node, ast.For) else head
