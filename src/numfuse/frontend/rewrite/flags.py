"""Finds the tests that may be stop flags: see `frontend.control.flags`.

Such a test only reads something that other code can reach, and ends a loop by itself, as `job.stop`
does in `while not job.stop and n < limit` and in `if job.stop: break`. In
`if self.early_stopping and loss < tolerance: break`, neither part does.
"""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator, Sequence

_FIXED = ("shape", "size", "ndim", "dtype")


def flags_of(loop: ast.For | ast.While, own: Collection[str]) -> Iterator[tuple[ast.expr, str]]:
    """Each with the variable that it is read through. No other code reaches `own` variables."""
    tests = list(_exit_tests(loop.body))
    if isinstance(loop, ast.While):
        tests += _deciding(loop.test, False)
    for test in tests:
        sides = [test.left, *test.comparators] if isinstance(test, ast.Compare) else [test]
        places = [side for side in sides if not isinstance(side, ast.Constant)]
        roots = [_root(place) for place in places]
        is_shared = not any(isinstance(place, ast.Name) and place.id in own for place in places)
        if roots and roots[0] and all(roots) and is_shared:
            yield test, roots[0]


def _exit_tests(body: Sequence[ast.stmt]) -> Iterator[ast.expr]:
    """An inner loop has tests of its own."""
    for statement in body:
        if isinstance(statement, ast.If):
            for side, outcome in ((statement.body, True), (statement.orelse, False)):
                if side and isinstance(side[-1], ast.Break | ast.Return):
                    yield from _deciding(statement.test, outcome)
                elif side and isinstance(side[-1], ast.Raise):  # A comparison validates an input.
                    tests = _deciding(statement.test, outcome)
                    yield from (test for test in tests if not isinstance(test, ast.Compare))
        if isinstance(statement, ast.If | ast.With | ast.Try):
            yield from _exit_tests([*statement.body, *getattr(statement, "orelse", ())])


def _deciding(test: ast.expr, outcome: bool) -> Iterator[ast.expr]:
    """The parts of a test that can give it this outcome, whatever the others are."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        yield from _deciding(test.operand, not outcome)
    elif not isinstance(test, ast.BoolOp):
        yield test
    elif isinstance(test.op, ast.Or) == outcome:
        for value in test.values:
            yield from _deciding(value, outcome)


def _root(place: ast.expr) -> str | None:
    match place:
        case ast.Name(name):
            return name
        case ast.Attribute(owner, name) if name not in _FIXED:
            return _root(owner)
        case ast.Subscript(owner, ast.Constant() | ast.Name()) | ast.Call(owner, [], []):
            return _root(owner)
        case ast.Call(ast.Attribute(owner, "get"), [ast.Constant(), *_]):
            return _root(owner)
    return None
