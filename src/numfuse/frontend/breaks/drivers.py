"""Rewrites a function into its *driver*: the same statements, with *sites* that may run some.

A site stands before a statement. It may run that statement and the next few as a compiled region,
and then says which comes next. If it says 0, CPython runs the statement itself:

    around = np.roll(u, 1)         at = 0
    u += 0.1 * around              if not (at := site_0(cells)): around = np.roll(u, 1)
    plot(u)                        if at <= 1 and not (at := site_1(cells)): u += 0.1 * around
                                   if at <= 2: call_site(plot)(u)

How far a region reaches is learned while the driver runs. So the variables live in cells, which a
site can read and write whatever it comes to need. A call site gives the callee's own driver. Each
site is a free variable, which becomes None once it is known to be useless, and the next driver that
is made of the function leaves it out. A driver that is already running cannot do that. So a block
in an innermost loop is there twice, and once its *switch* is None the copy without sites runs.
"""

from __future__ import annotations

import ast
import copy
import functools
import itertools
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

from numfuse.frontend.breaks.outlining import parsed
from numfuse.frontend.breaks.probes import PROBE, add_probes
from numfuse.frontend.breaks.variables import ITEMS, Variables, called_name
from numfuse.frontend.rewrite import source
from numfuse.frontend.rewrite.copying import copied
from numfuse.frontend.rewrite.scopes import declared, exits, own_nodes, parameter_names, read_names

RESULT = "_nf_result"  # The variable that holds what a region has returned.
RETURNED = 1 << 20  # What a site says in that case.
REGION, REFUSED = "_nf_region", "_nf_refused"  # What a direct driver calls.
LOOPS = (ast.For, ast.While, ast.comprehension)
_OPERATIONS = (ast.BinOp, ast.UnaryOp, ast.Compare, ast.Subscript, ast.AugAssign, ast.Call)
# Capture cannot suspend, and what these statements make must be made by CPython.
_NEVER_IN_REGIONS = (
    *(ast.Yield, ast.YieldFrom, ast.Await, ast.AsyncFor, ast.AsyncWith, ast.TryStar),
    *(ast.ClassDef, ast.AsyncFunctionDef, ast.Global, ast.Nonlocal, ast.Import, ast.ImportFrom),
)
_SWITCHED_DEPTH = 3  # Of the blocks in a loop. Each level makes another copy of those below.
_LAZY_WRAPPERS = ("range", "enumerate", "zip", "reversed")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")


class Position(NamedTuple):
    """Where a site stands: in a run of statements that regions may cover."""

    run: tuple[ast.stmt, ...]
    start: int


@dataclass
class Anatomy:
    """A function's syntax tree, and the places in it where sites may stand, by their names."""

    tree: ast.FunctionDef
    code: CodeType
    variables: Variables
    positions: dict[str, Position] = field(default_factory=dict)
    calls: dict[str, ast.Call] = field(default_factory=dict)
    # The sites that each switch stands for, and its name by the first statement of its block.
    switches: dict[str, frozenset[str]] = field(default_factory=dict)
    switched: dict[ast.stmt, str] = field(default_factory=dict)

    @functools.cached_property
    def global_names(self) -> frozenset[str]:
        return declared(self.tree.body, ast.Global)

    @functools.cached_property
    def is_recursive(self) -> bool:
        return any(_recurses(statement, self.code) for statement in self.tree.body)


class _Guard(NamedTuple):
    statements: list[ast.stmt]  # They take a statement's place.
    branch: ast.If  # The one of them that runs it.


def operations(statements: Sequence[ast.stmt]) -> int:
    return sum(isinstance(node, _OPERATIONS) for node in own_nodes(statements))


def has_loop(statements: Sequence[ast.stmt]) -> bool:
    return any(isinstance(node, LOOPS) for node in own_nodes(statements))


def inner_blocks(statement: ast.stmt) -> Iterator[tuple[Any, str]]:
    """The blocks of a compound statement, each as an object and the name of its field."""
    if not isinstance(statement, (*_SCOPES, ast.AsyncFor)):
        clauses = getattr(statement, "handlers", None) or getattr(statement, "cases", ())
        for part in (statement, *clauses):
            yield from (
                (part, name)
                for name in ("body", "orelse", "finalbody")
                if getattr(part, name, None)
            )


def _all_blocks(tree: ast.FunctionDef) -> Iterator[list[ast.stmt]]:
    pending = [tree.body]
    for block in pending:
        yield block
        pending += [getattr(*place) for statement in block for place in inner_blocks(statement)]


def _may_be_in_region(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.FunctionDef) or exits([statement]) - {ast.Return}:
        return False
    return not any(
        isinstance(node, _NEVER_IN_REGIONS) or getattr(node, "id", "") == "super"
        for node in own_nodes([statement])
    )


def _recurses(statement: ast.stmt, code: CodeType) -> bool:
    """As a region, it would be compiled again at each depth, with all that lies below."""
    *outer, name = code.co_qualname.split(".")
    is_method = outer and outer[-1] != "<locals>" and code.co_argcount
    own = f"{code.co_varnames[0]}.{name}" if is_method else name
    callees = (node.func for node in own_nodes([statement]) if isinstance(node, ast.Call))
    return any(_is_simple(callee) and ast.unparse(callee) == own for callee in callees)


def _hoist_iterables(block: list[ast.stmt], names: list[str]) -> None:
    """In `for x in frame["x"].to_numpy()`, only the header needs Python, so it gets a statement."""

    def is_lazy(node: ast.Call) -> bool:
        is_plain = all(isinstance(keyword.value, ast.Constant) for keyword in node.keywords)
        is_plain &= not any(isinstance(one, ast.Starred) for one in node.args)
        return is_plain and getattr(node.func, "id", "") in _LAZY_WRAPPERS

    def calls(nodes: Sequence[ast.expr]) -> bool:
        return any(isinstance(one, ast.Call) and not is_lazy(one) for one in own_nodes(nodes))

    def hoisted(node: ast.expr, ahead: list[ast.stmt], may_change: bool = False) -> ast.expr:
        """`may_change` if a later part of the header makes a call, which may rebind a name."""
        if isinstance(node, ast.Call) and is_lazy(node):
            node.args = [
                hoisted(argument, ahead, may_change or calls(node.args[at:]))
                for at, argument in enumerate(node.args, 1)
            ]
            return node
        if isinstance(node, ast.Constant) or (isinstance(node, ast.Name) and not may_change):
            return node
        names.append(name := f"{ITEMS}{len(names)}")
        assignment, use = parsed(f"{name} = None\n{name}", node)
        assignment.value = node
        ahead.append(assignment)
        variable: ast.expr = use.value
        return variable

    for at, statement in reversed(list(enumerate(block))):
        if isinstance(statement, ast.For) and _may_be_in_region(statement):
            if not any(isinstance(node, ast.NamedExpr) for node in ast.walk(statement.iter)):
                ahead: list[ast.stmt] = []
                statement.iter = hoisted(statement.iter, ahead)
                block[at:at] = ahead


def _let_go_of_items(loop: ast.For) -> None:
    """Only its iterator may hold what a loop runs over, so a file closes when the loop ends."""
    if names := [name for name in sorted(read_names(loop.iter)) if name.startswith(ITEMS)]:
        cleared = ", ".join(f"{name} := None" for name in names)
        (taken,) = parsed(f"(None, {cleared})[0]", loop.iter)
        taken.value.value.elts[0], loop.iter = loop.iter, taken.value


def dissect(code: CodeType, namespace: dict[str, Any]) -> Anatomy | None:
    """None if the function has no source, or would see the driver's own variables."""
    tree = source.definition(code, namespace)
    if tree is None:
        return None
    if isinstance(tree, ast.Lambda):
        (function,) = parsed("def function(): return", tree)
        function.args, function.body[0].value = tree.args, tree.body
        ast.copy_location(function.body[0], tree.body)
        tree = function
    calls = [node for node in own_nodes(tree.body) if isinstance(node, ast.Call)]
    if any(called_name(call) in ("locals", "vars", "dir") and not call.args for call in calls):
        return None
    hoisted: list[str] = []
    for block in _all_blocks(tree):
        _hoist_iterables(block, hoisted)

    def is_in_run(statement: ast.stmt) -> bool:
        return _may_be_in_region(statement) and not _recurses(statement, code)

    anatomy = Anatomy(tree, code, Variables(tree, frozenset(code.co_freevars), namespace))
    for block in _all_blocks(tree):
        for is_run, statements in itertools.groupby(block, is_in_run):
            run = tuple(statements) if is_run else ()
            for start in range(len(run)):
                if operations(run[start : start + 1]) or has_loop(run[start : start + 1]):
                    anatomy.positions[f"_nf_site{len(anatomy.positions)}"] = Position(run, start)
    anatomy.calls = {f"_nf_call{at}": call for at, call in enumerate(calls)}
    _place_switches(anatomy)
    return anatomy


def _headers(block: Sequence[ast.stmt]) -> set[ast.AST]:
    """The nodes of these statements, without those of the blocks inside them."""
    inner = [one for old in block for place in inner_blocks(old) for one in getattr(*place)]
    return set(own_nodes(block)).difference(own_nodes(inner))


def _place_switches(anatomy: Anatomy) -> None:
    places: dict[ast.AST, str] = {run[at]: name for name, (run, at) in anatomy.positions.items()}
    places |= {call: name for name, call in anatomy.calls.items()}
    unfit = (ast.For, ast.While, ast.Global, ast.Nonlocal)
    loops = (node for node in own_nodes(anatomy.tree.body) if isinstance(node, ast.For | ast.While))
    blocks = [
        loop.body
        for loop in loops
        if not any(isinstance(node, unfit) for node in own_nodes(loop.body))
    ]
    for _ in range(_SWITCHED_DEPTH):
        for block in blocks:
            anatomy.switched[block[0]] = name = f"_nf_switch{len(anatomy.switched)}"
            anatomy.switches[name] = frozenset(filter(None, map(places.get, _headers(block))))
        blocks = [getattr(*at) for block in blocks for one in block for at in inner_blocks(one)]


def _is_simple(node: ast.expr) -> bool:
    return isinstance(node, ast.Name) or (
        isinstance(node, ast.Attribute) and _is_simple(node.value)
    )


def driver(anatomy: Anatomy, live: Container[str], cells: frozenset[str]) -> CodeType:
    """With the sites that are named in `live`, which use the variables in `cells`."""
    tree = copy.copy(anatomy.tree)
    tree.body = written(anatomy, live)
    if any(name in live for name in anatomy.positions):
        ordered = sorted(cells)
        # An annotation makes a name local without giving it a value.
        own = sorted(cells - anatomy.variables.free - parameter_names(tree.args))
        # In a tuple, a private name is not taken for that of a class, and so stays mangled.
        entries = (f"_nf_names[{at}]: _nf_cells[{at}]" for at in range(len(ordered)))
        lines = [
            *(f"{name}: 0" for name in own),
            f"_nf_names = {tuple(ordered)!r}",
            f"_nf_cells = (lambda: [{', '.join(ordered)}]).__closure__",
            f"_nf_cells = {{{', '.join(entries)}}}",
        ]
        tree.body[:0] = parsed("\n".join(lines), tree)
    if PROBE in live:
        add_probes(tree, anatomy.code)
    # A library's object may hold a driver, and be given to a region. Capture then sees no sites.
    return source.with_source(compile_driver(anatomy, tree.body), anatomy.tree)


def written(anatomy: Anatomy, live: Container[str]) -> list[ast.stmt]:
    return _Writer(anatomy, live).block(anatomy.tree.body)


def compile_driver(anatomy: Anatomy, body: list[ast.stmt]) -> CodeType:
    """All drivers of a function have the same closure, so one can take another's code."""
    sites = [*anatomy.positions, *anatomy.calls, *anatomy.switches]
    free = [*anatomy.code.co_freevars, *sites, PROBE, REGION, REFUSED]
    tree = copy.copy(anatomy.tree)
    tree.body = [*body, *parsed(f"if 0: {', '.join(free)}", tree)]
    return _with_nested_code(source.compile_definition(tree, anatomy.code, free), anatomy.code)


class _Writer:
    """Copies a function's blocks, with the live sites put in."""

    def __init__(self, anatomy: Anatomy, live: Container[str]) -> None:
        self._anatomy, self._live = anatomy, live
        self._calls = {call: name for name, call in anatomy.calls.items() if name in live}
        self._runs: dict[tuple[ast.stmt, ...], dict[int, str]] = {}
        for name, (run, start) in anatomy.positions.items():
            if name in live:
                self._runs.setdefault(run, {})[start] = name

    def block(self, block: list[ast.stmt], may_switch: bool = True) -> list[ast.stmt]:
        switch = self._anatomy.switched.get(block[0]) if may_switch else None
        if not switch or not any(name in self._live for name in self._anatomy.switches[switch]):
            return self._with_sites(block, may_switch)
        (choice,) = parsed(f"if {switch} is None: pass", block[0])
        choice.body = [self._copy(old, True, {}) for old in block]
        choice.orelse = self._with_sites(block, False)
        return [choice]

    def _with_sites(self, block: list[ast.stmt], may_switch: bool) -> list[ast.stmt]:
        guards: dict[ast.stmt, _Guard] = {}
        for number, (run, names) in enumerate(self._runs.items()):
            if run[0] in block:
                guards |= _guards(run, names, f"_nf_at{number}")
        made = []
        for old in block:
            new = self._copy(old, may_switch, self._calls)
            if guard := guards.get(old):
                guard.branch.body = [new]
            made += guard.statements if guard else [new]
        return made

    def _copy(self, old: ast.stmt, may_switch: bool, calls: dict[ast.Call, str]) -> ast.stmt:
        inner = [getattr(*place) for place in inner_blocks(old)]
        copies: dict[int, Any] = {id(block): self.block(block, may_switch) for block in inner}
        new = copied(old, copies)
        for call, name in calls.items():
            if id(call) in copies:
                _route(copies[id(call)], name)
        if isinstance(new, ast.For):
            _let_go_of_items(new)
        return new


def _route(call: ast.Call, site: str) -> None:
    """Let the site choose what is called. Where that costs no code, test first if it still does."""
    # Another thread may turn the site off between the test and the call.
    (text,) = parsed(f"f if {site} is None else ({site} or (lambda f: f))(f)", call)
    choice, routed = text.value, text.value.orelse
    choice.body = routed.args[0] = call.func
    call.func = choice if _is_simple(call.func) else routed


def _guards(run: Sequence[ast.stmt], sites: dict[int, str], at: str) -> dict[ast.stmt, _Guard]:
    """For each statement from the first site on. `at` names the variable for what sites say."""
    first, made = min(sites), {}
    for index, statement in enumerate(run[first:], first):
        test = f"{at} <= {index}"
        if site := sites.get(index):
            test += f" and ((_nf_site := {site}) is None or not ({at} := _nf_site(_nf_cells)))"
        (branch,) = parsed(f"if {test}: pass", statement)
        made[statement] = _Guard([branch], branch)
    made[run[first]].statements[:0] = parsed(f"{at} = 0", run[first])
    if exits(run[first:]):
        ending = parsed(f"if {at} == {RETURNED}: return {RESULT}", run[-1])
        made[run[-1]].statements.extend(ending)
    return made


def _with_nested_code(code: CodeType, original: CodeType) -> CodeType:
    """The functions and classes that a driver defines are those that the original would."""

    def place(inner: CodeType) -> tuple[object, ...]:
        spans = {span for span in inner.co_positions() if span[3]}
        return inner.co_firstlineno, inner.co_freevars, frozenset(spans)

    def restored(outer: CodeType) -> CodeType:
        constants = [
            (restored(one) if one.co_name in _COMPREHENSIONS else known.get(place(one), one))
            if isinstance(one, CodeType)
            else one
            for one in outer.co_consts
        ]
        return outer.replace(co_consts=tuple(constants))

    known = {place(inner): inner for inner in source.within(original)}
    return restored(code)
