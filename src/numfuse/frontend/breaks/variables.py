"""Which of a function's variables a run of its statements takes in, and which it hands back.

    total = 0.0
    for row in rows:          # As a region, this loop takes `rows`, `total` and `w`.
        error = row @ w       # `error` and `row` are dead afterwards, and stay inside.
        total += error**2     # `total` is live afterwards, and is its result.
    plot(total)

A variable that something else may look at while the region runs, or after it has raised, cannot
wait to be returned. The region shares its cell instead, as a nested function would.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from dataclasses import replace
from types import FunctionType
from typing import Any, NamedTuple

from numfuse.frontend.rewrite.scopes import (
    Liveness,
    Names,
    Targets,
    bound_names,
    captured_names,
    declared,
    own_nodes,
    parameter_names,
    read_names,
)

ITEMS = "_nf_items"  # Begins the name of a variable that holds what a loop is about to run over.
# These read the variables of the frame that calls them, as `frame.query(text)` does.
_READ_FRAMES = frozenset(
    """
    eval exec breakpoint set_trace interact embed query evaluate _getframe currentframe f_locals
    """.split()  # noqa: SIM905
)


class Interface(NamedTuple):
    parameters: tuple[str, ...]
    results: tuple[str, ...]
    shared: tuple[str, ...]
    released: tuple[str, ...]  # Overwritten or used up, and dead. What they held must be let go.


class _ExactLiveness(Liveness):
    """An exception leads only to a handler, or past a `with` block that suppresses it."""

    def __init__(self, body: Sequence[ast.stmt], always: Names) -> None:
        self.before: dict[ast.stmt, Names] = {}
        self.on_error: dict[ast.stmt, Names] = {}
        super().__init__(body, always)

    def _before(self, node: ast.stmt, live: Names, targets: Targets) -> Names:
        match node:
            case ast.With(items, body) | ast.AsyncWith(items, body):
                inner = replace(targets, always=live)
                found = read_names(*items) | self._block(body, live, inner)
            case ast.Try() | ast.TryStar():
                found = self._try(node, live, targets)
            case ast.Match(subject, cases):
                found = live | read_names(subject)
                for case in cases:
                    found |= read_names(case.pattern, case.guard)
                    found |= self._block(case.body, live, targets)
            case ast.AsyncFor():
                found = live | targets.on_break | targets.on_continue | read_names(node)
            case _:
                found = super()._before(node, live, targets)
        self.before[node], self.on_error[node] = found | targets.always, targets.always
        return found

    def _try(self, node: ast.Try | ast.TryStar, live: Names, targets: Targets) -> Names:
        if node.finalbody:
            live = self._block(
                node.finalbody, live | targets.on_break | targets.on_continue, targets
            )
            targets = replace(targets, always=live)
        handled = targets.always
        for handler in node.handlers[::-1]:
            # After an `except*`, however it ends, the later ones may run too.
            inner = replace(targets, always=handled) if isinstance(node, ast.TryStar) else targets
            handled |= read_names(handler.type) | self._block(handler.body, live, inner)
        live = self._block(node.orelse, live, targets)
        return self._block(node.body, live, replace(targets, always=handled))


def called_name(call: ast.Call) -> str:
    return getattr(call.func, "id", None) or getattr(call.func, "attr", "")


def _read_from_frame(
    body: Sequence[ast.stmt], variables: Names, namespace: dict[str, Any]
) -> Names:
    """Those that a callee may look up in the frame, as one does for a formula like `"y ~ x"`."""
    found: set[str] = set()
    for call in (node for node in own_nodes(body) if isinstance(node, ast.Call)):
        names = [called_name(call)]
        if type(callee := namespace.get(names[0])) is FunctionType:
            names += [callee.__name__, *({"f_locals"} & set(callee.__code__.co_names))]
        if _READ_FRAMES.intersection(names):
            return variables
        for argument in (*call.args, *(keyword.value for keyword in call.keywords)):
            if isinstance(text := getattr(argument, "value", None), str) and "~" in text:
                found.update(re.findall(r"\w+", text))
    return variables & found


class Variables:
    def __init__(self, function: ast.FunctionDef, free: Names, namespace: dict[str, Any]) -> None:
        body = function.body
        own = (parameter_names(function.args) | bound_names(body)) - declared(body, ast.Global)
        nodes = (node for statement in body for node in ast.walk(statement))
        rebound = (name for node in nodes if isinstance(node, ast.Nonlocal) for name in node.names)
        self.free, self.all = free, own | free
        self._outside = self.free.union(rebound)
        always = captured_names(body) | _read_from_frame(body, own, namespace) | self._outside
        self._liveness = _ExactLiveness(body, always & self.all)
        self._mentioned: dict[ast.stmt, Names] = {}

    def mentioned(self, statements: Sequence[ast.stmt]) -> Names:
        for one in statements:
            if one not in self._mentioned:
                self._mentioned[one] = (bound_names([one]) | read_names(one)) & self.all
        return frozenset().union(*map(self._mentioned.__getitem__, statements))

    def interface(
        self, statements: Sequence[ast.stmt], unbound: Names, kept: Names = frozenset()
    ) -> Interface:
        """`unbound` have been seen to have no value before the statements. `kept` count as live."""
        first, last = statements[0], statements[-1]
        live_in, live_out = self._liveness.before[first] | kept, self._liveness.after[last] | kept
        bound, read = bound_names(statements) & self.all, read_names(*statements) & self.all
        nodes = list(own_nodes(statements))
        deleted = bound_names(node for node in nodes if isinstance(node, ast.Delete))
        # The name of a caught exception is deleted when its handler ends.
        deleted |= {
            node.name or "" for node in nodes if isinstance(node, ast.ExceptHandler)
        } & live_out
        shared = (bound | read) & (self._outside | unbound | deleted | captured_names(statements))
        shared |= bound & self._liveness.on_error[first]
        results = (bound & live_out) - shared
        parameters = ((read | results) & live_in) - shared
        assigned = bound_names(one for one in statements if isinstance(one, ast.Assign))
        released = (assigned & bound) - results - shared
        released |= {name for name in read if name.startswith(ITEMS)}
        return Interface(
            *(tuple(sorted(names)) for names in (parameters, results, shared, released))
        )
