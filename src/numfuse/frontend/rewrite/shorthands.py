"""Spells `assert`, `match` and `with suppress(...)` as the `if` and `try` that they stand for."""

from __future__ import annotations

import ast
import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from numfuse.frontend.rewrite.desugaring import statements
from numfuse.frontend.trace import HOOKS

_PYTHON = f"{HOOKS}.builtins"  # The user may have reused the names of the built-in functions.


def _expression(text: str, at: ast.AST, **parts: ast.expr) -> ast.expr:
    found: ast.expr = statements(text, at, **copy.deepcopy(parts))[0].value
    return found


@dataclass
class _Case:
    """What must hold for a pattern to match, and what it then binds."""

    tests: list[ast.expr] = field(default_factory=list)
    bindings: dict[str, ast.expr] = field(default_factory=dict)
    # Those that the tests assign, so that nothing is read twice, each with its first value.
    variables: dict[str, str] = field(default_factory=dict)

    @property
    def test(self) -> ast.expr:
        tests = self.tests or [ast.Constant(True)]
        return ast.BoolOp(ast.And(), tests) if len(tests) > 1 else tests[0]

    def add(self, pattern: ast.pattern, item: ast.expr) -> _Case:
        def spelled(text: str, **parts: ast.expr) -> ast.expr:
            return _expression(text, pattern, ITEM=item, **parts)

        match pattern:
            case ast.MatchValue(value):
                self.tests.append(spelled("ITEM == VALUE", VALUE=value))
            case ast.MatchSingleton(singleton):
                self.tests.append(spelled(f"ITEM is {singleton}"))
            case ast.MatchAs(inner, name):
                if inner:
                    self.add(inner, item)
                self.bindings |= {name: item} if name else {}
            case ast.MatchOr(options):
                self._add_any(options, item)
            case ast.MatchSequence(parts):
                stars = [at for at, part in enumerate(parts) if isinstance(part, ast.MatchStar)]
                self.tests.append(spelled(f"{_PYTHON}.isinstance(ITEM, {HOOKS}.Sequence)"))
                self.tests.append(spelled(f"not {_PYTHON}.isinstance(ITEM, {HOOKS}.TEXTS)"))
                count = f">= {len(parts) - 1}" if stars else f"== {len(parts)}"
                self.tests.append(spelled(f"{_PYTHON}.len(ITEM) {count}"))
                for at, part in enumerate(parts):
                    if isinstance(part, ast.MatchStar):
                        rest = spelled(f"[*ITEM][{at}:{at + 1 - len(parts) or ''}]")
                        self.bindings |= {part.name: rest} if part.name else {}
                    else:
                        self.add(
                            part, spelled(f"ITEM[{at - len(parts) * any(s < at for s in stars)}]")
                        )
            case ast.MatchMapping(keys, parts, others):
                self.tests.append(spelled(f"{_PYTHON}.isinstance(ITEM, {HOOKS}.Mapping)"))
                for key, part in zip(keys, parts, strict=True):
                    self.tests.append(spelled("KEY in ITEM", KEY=key))
                    self.add(part, spelled("ITEM[KEY]", KEY=key))
                unnamed = "{_nf_k: ITEM[_nf_k] for _nf_k in ITEM if _nf_k not in KEYS}"
                left = spelled(unnamed, KEYS=ast.Tuple(keys, ast.Load()))
                self.bindings |= {others: left} if others else {}
            case ast.MatchClass(cls, positional, names, named):
                self.tests.append(spelled(f"{_PYTHON}.isinstance(ITEM, CLASS)", CLASS=cls))
                keyed = [*enumerate(positional), *zip(names, named, strict=True)]
                for which, part in keyed:  # Python reads them all before it looks at any.
                    given = f"ITEM, CLASS, {which!r}"
                    read = f"({self._variable('part', part)} := {HOOKS}.read_part({given}))"
                    self.tests.append(spelled(f"{HOOKS}.has_part({given}, {read})", CLASS=cls))
                for which, part in keyed:
                    given = f"ITEM, CLASS, {which!r}, {self._variable('part', part)}"
                    self.add(part, spelled(f"{HOOKS}.matched_part({given})", CLASS=cls))
        return self

    def _variable(self, kind: str, pattern: ast.pattern) -> str:
        name = f"_nf_{kind}_{pattern.lineno}_{pattern.col_offset}"
        self.variables[name] = "()" if kind == "part" else "False"
        return name

    def _add_any(self, patterns: Sequence[ast.pattern], item: ast.expr) -> None:
        options = [_Case(variables=self.variables).add(pattern, item) for pattern in patterns]
        tests = [option.test for option in options]
        self.bindings |= options[-1].bindings
        for at in reversed(range(len(options) - 1)) if options[-1].bindings else ():
            fits = self._variable("fits", patterns[at])
            tests[at] = _expression(f"({fits} := not not TEST)", patterns[at], TEST=tests[at])
            for name, bound in options[at].bindings.items():
                chosen = ast.Name(fits, ast.Load())
                self.bindings[name] = ast.IfExp(chosen, bound, self.bindings[name])
        self.tests.append(ast.BoolOp(ast.Or(), tests))


class Shorthands(ast.NodeTransformer):
    def visit(self, node: ast.AST) -> Any:
        made = super().visit(node)
        if made is not node:
            for part in made if isinstance(made, list) else [made]:
                ast.fix_missing_locations(ast.copy_location(part, node))
        return made

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        error = _expression(f"{_PYTHON}.AssertionError", node)
        raising = ast.Raise(ast.Call(error, [node.msg] if node.msg else [], []))
        return ast.If(ast.UnaryOp(ast.Not(), node.test), [raising], []) if __debug__ else ast.Pass()

    def visit_With(self, node: ast.With) -> ast.AST:
        self.generic_visit(node)
        first, *others = node.items
        body = (
            [self.visit(ast.copy_location(ast.With(others, node.body), node))]
            if others
            else node.body
        )
        match first:
            case ast.withitem(
                ast.Call(ast.Name("suppress") | ast.Attribute(_, "suppress")) as made, None
            ):
                kinds = ast.Call(
                    _expression(f"{HOOKS}.suppressed", node), [made.func, *made.args], []
                )
                return ast.Try(body, [ast.ExceptHandler(kinds, None, [ast.Pass()])], [], [])
        return ast.With([first], body)

    def visit_Match(self, node: ast.Match) -> list[ast.stmt]:
        self.generic_visit(node)
        subject, hit = (f"_nf_{name}_{node.lineno}" for name in ("subject", "hit"))
        rest: list[ast.stmt] = []
        variables: dict[str, str] = {}
        for clause in reversed(node.cases):
            at = clause.pattern
            case = _Case(variables=variables).add(at, ast.Name(subject, ast.Load()))
            bound = [
                statements(f"{name} = ITEM", at, ITEM=copy.deepcopy(item))[0]
                for name, item in case.bindings.items()
            ]
            if clause.guard is None:
                rest = [ast.copy_location(ast.If(case.test, [*bound, *clause.body], rest), at)]
                continue
            guard = statements(f"{hit} = not not GUARD", at, GUARD=clause.guard)
            rest = [
                ast.copy_location(
                    ast.If(case.test, [*bound, *guard], statements(f"{hit} = False", at)), at
                ),
                ast.copy_location(ast.If(_expression(hit, at), clause.body, rest), at),
            ]
        lines = [f"{subject} = ITEM", *(f"{name} = {first}" for name, first in variables.items())]
        return [*statements("\n".join(lines), node, ITEM=node.subject), *rest]
