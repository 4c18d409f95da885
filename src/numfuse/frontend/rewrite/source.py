"""Finds the syntax tree of a function, and compiles one back into a code object."""

from __future__ import annotations
import __future__

import ast
import bisect
import copy
import dis
import functools
import inspect
import linecache
import re
import sys
import weakref
from collections.abc import Iterator, Sequence
from types import CodeType, ModuleType
from typing import Any, TypeAlias

from numfuse.frontend.rewrite.balancing import balance, map_children
from numfuse.frontend.rewrite.copying import copied
from numfuse.frontend.rewrite.folding import folded_iterable
from numfuse.frontend.rewrite.parsing import parse
from numfuse.frontend.rewrite.walking import located
from numfuse.frontend.silence import silenced

Definition: TypeAlias = ast.FunctionDef | ast.Lambda
_FLAGS = __future__.annotations.compiler_flag
_UNINDENTED = re.compile(r"[\w@]")
_NAME_FIELDS = {ast.Name: "id", ast.Attribute: "attr", ast.arg: "arg", ast.MatchMapping: "rest"}
_NAME_FIELDS |= dict.fromkeys(
    (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.ExceptHandler), "name"
) | {ast.MatchAs: "name", ast.MatchStar: "name", ast.alias: "asname"}
_OPENINGS = ("def ", "class ", "@")
_IGNORED = ("PUSH_NULL", "EXTENDED_ARG", "NOP")
_SCAFFOLDING = re.compile(r"_nf_\w+\.<locals>\.")
_GENERATED: dict[int, Definition] = {}  # By id, since equal code objects may die apart.


def _text(file: str, namespace: dict[str, Any]) -> str:
    if file == "<string>" and sys.argv[:1] == ["-c"] and len(sys.orig_argv) > len(sys.argv):
        return sys.orig_argv[-len(sys.argv)]
    return "".join(linecache.getlines(file, namespace))


def _excerpt(text: str, code: CodeType) -> str:
    """A guess at the top-level statement that holds this code, on its own line numbers."""
    lines = text.split("\n")
    start = min(code.co_firstlineno, len(lines)) - 1
    while start > 0 and not _UNINDENTED.match(lines[start]):
        start -= 1
    stop = max([code.co_firstlineno, *(line or 0 for *_, line in code.co_lines())])
    while stop < len(lines) and not lines[stop].startswith(_OPENINGS):
        stop += 1
    return "\n" * start + "\n".join(lines[start:stop]) + "\n"


def _candidates(code: CodeType, namespace: dict[str, Any]) -> Iterator[str]:
    """Parsing a long file can take longer than loading its compiled code, so it comes second."""
    text = _text(code.co_filename, namespace)
    # CPython calls a method of an imported name with other instructions.
    modules = [name for name, one in namespace.copy().items() if type(one) is ModuleType]
    imports = (f"import {name}\n" for name in modules if type(name) is str and name.isidentifier())
    yield _excerpt(text, code) + "".join(imports)
    yield text
    linecache.checkcache(code.co_filename)  # The module may have been edited and reloaded.
    yield _text(code.co_filename, namespace)


def _compile(tree: ast.Module | str, file: str, flags: int) -> CodeType:
    with silenced():
        code: CodeType = compile(tree, file, "exec", flags, dont_inherit=True)
    return code


@functools.lru_cache(maxsize=32)
def _parse(text: str, file: str, flags: int) -> tuple[ast.Module, list[CodeType]]:
    try:
        with silenced():
            tree = parse(text, file)
        # CPython compiles deeper code from text than from a tree.
        code = _compile(text, file, flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    except SyntaxError:
        return ast.Module([], []), []
    return tree, list(within(code))


def _definitions_at(tree: ast.Module, line: int) -> Iterator[tuple[Definition, str]]:
    """Those that span this line, outermost first, each with the name of the class around it."""
    pending: list[tuple[Any, str]] = [(tree, "")]
    for node, owner in pending:
        if isinstance(node, Definition):
            yield node, owner
        inside = node.name.lstrip("_") if isinstance(node, ast.ClassDef) else owner
        for child in ast.iter_child_nodes(node):
            first = (getattr(child, "decorator_list", None) or [child])[0]
            if getattr(first, "lineno", line) <= line <= getattr(child, "end_lineno", line):
                pending.append((child, inside))


def within(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from within(constant)


def _fingerprint(code: CodeType) -> list[tuple[str, str]]:
    """What a function does, less the details that depend on the code around it."""
    found = [("def", repr((inspect.getargs(code), code.co_argcount, code.co_posonlyargcount)))]
    steps = [step for step in dis.get_instructions(code) if step.opname not in _IGNORED]
    offsets = [step.offset for step in steps]
    for step in steps:
        argument = step.argval
        if isinstance(argument, CodeType):
            found += _fingerprint(argument)
            continue
        if step.opcode in dis.hasjrel:  # Moving a line into a block changes only where jumps land.
            argument = bisect.bisect_left(offsets, argument)
        elif type(argument) is frozenset:
            argument = sorted(map(repr, argument))
        found.append((step.opname.replace("METHOD", "ATTR"), repr(argument)))
    # Likewise for a `try` block, which only the table of handlers delimits.
    for entry in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
        places = [bisect.bisect_left(offsets, at) for at in (entry.start, entry.end, entry.target)]
        found.append(("handler", repr(places)))
    return found


def is_instrumented(code: CodeType) -> bool:
    """Test runners rewrite `assert` on import, with names that no source can hold."""
    return any(not name.isidentifier() for one in (code, *within(code)) for name in one.co_names)


def _is_unchanged(code: CodeType, compiled: Sequence[CodeType]) -> bool:
    """Whether the file still says what was imported."""
    if is_instrumented(code):
        return True
    place = (code.co_name, code.co_firstlineno)
    twins = [other for other in compiled if (other.co_name, other.co_firstlineno) == place]
    if code.co_name == "<lambda>" and len(twins) > 1:  # Only their columns tell them apart.
        twins = [other for other in twins if _end(other) == _end(code)]
    return code in twins or _fingerprint(code) in map(_fingerprint, twins)


def _end(code: CodeType) -> tuple[int, int]:
    return max((line or 0, column or 0) for _, line, _, column in code.co_positions())


def _covers(node: ast.Lambda, code: CodeType) -> bool:
    body = node.body
    spans = [span for span in code.co_positions() if span[3] and span[2] is not None]
    start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
    inside = [start <= (a, c) and (b, d) <= end for a, b, c, d in spans]
    return any(inside)


def definition(code: CodeType, namespace: dict[str, Any]) -> Definition | None:
    """A private copy of the function's tree, or None if its source is missing or has changed."""
    if generated := _GENERATED.get(id(code)):
        return copied(generated)
    file = code.co_filename
    for text in _candidates(code, namespace):
        tree, compiled = _parse(text, file, code.co_flags & _FLAGS)
        nodes = _definitions_at(tree, code.co_firstlineno)
        for node, owner in nodes if _is_unchanged(code, compiled) else ():
            if isinstance(node, ast.Lambda):
                depth = sum(isinstance(inner, ast.Lambda) for inner in ast.walk(node.body))
                inner_lambdas = sum(inner.co_name == "<lambda>" for inner in within(code))
                same_place = code.co_name == "<lambda>" and node.lineno == code.co_firstlineno
                found = same_place and depth <= inner_lambdas and _covers(node, code)
            else:
                first_line = (node.decorator_list[0] if node.decorator_list else node).lineno
                found = (node.name, first_line) == (code.co_name, code.co_firstlineno)
            if found:
                return _private_copy(node, owner)
    return None


def compile_definition(node: Definition, like: CodeType, free: Sequence[str]) -> CodeType:
    """The code of `node`, with the name and file of `like`, in a scope that binds `free`."""
    node = copy.copy(node)
    node.args = copy.copy(node.args)
    node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
    inner: ast.stmt
    if isinstance(node, ast.Lambda):
        inner = ast.Expr(node)
    else:
        # Under its own name, a recursive call would find it here rather than among the globals.
        inner = node
        node.name, node.decorator_list, node.returns = "_nf_function", [], None
    module = parse(f"def _nf_scope({', '.join(free)}): pass")
    scope: Any = module.body[0]
    scope.body = [ast.copy_location(inner, node)]
    compiled = _compile(located(module), like.co_filename, like.co_flags & _FLAGS)
    name = "<lambda>" if isinstance(node, ast.Lambda) else node.name
    code = next(code for code in within(compiled) if code.co_name == name)
    renamed: CodeType = _requalified(code, code.co_qualname, like.co_qualname)
    private = [one.co_name for one in within(like) if _mangled(one.co_name, "_") != one.co_name]
    for inner_code in within(code) if private else ():
        for own in filter(inner_code.co_name.endswith, private):
            renamed = _unmangled(renamed, inner_code.co_name, own)
    sets = (one for inner_code in (like, *within(like)) for one in inner_code.co_consts)
    if originals := {_spelling(one): one for one in sets if type(one) is frozenset}:
        renamed = _with_sets(renamed, originals)
    return renamed.replace(co_name=like.co_name)


def _spelling(members: frozenset[Any]) -> frozenset[str]:
    return frozenset(map(repr, members))


def _with_sets(item: Any, originals: dict[frozenset[str], frozenset[Any]]) -> Any:
    """A display of constants has the original's order, which loading a `.pyc` may have changed."""
    if isinstance(item, CodeType):
        return item.replace(co_consts=tuple(_with_sets(one, originals) for one in item.co_consts))
    return originals.get(_spelling(item), item) if type(item) is frozenset else item


def _unmangled(item: Any, mangled: str, own: str) -> Any:
    """Of a private class or function, Python mangles only the variable, and not the name."""
    if isinstance(item, CodeType):
        name, qualname, *constants = (
            _unmangled(one, mangled, own)
            for one in (item.co_name, item.co_qualname, *item.co_consts)
        )
        return item.replace(co_name=name, co_qualname=qualname, co_consts=tuple(constants))
    if isinstance(item, str):
        return ".".join(own if part == mangled else part for part in item.split("."))
    return item


def _requalified(item: Any, old: str, new: str) -> Any:
    """Name what is defined inside as the original would. A class's name is one of its constants."""
    if isinstance(item, CodeType):
        constants = tuple(_requalified(one, old, new) for one in item.co_consts)
        return item.replace(
            co_qualname=_requalified(item.co_qualname, old, new), co_consts=constants
        )
    if isinstance(item, str) and item.startswith(old):
        return new + _SCAFFOLDING.sub("", item.removeprefix(old))
    return item


def with_source(code: CodeType, node: Definition) -> CodeType:
    """For code that no file holds, but whose `definition` must be found."""
    _GENERATED[id(code)] = node
    weakref.finalize(code, _GENERATED.pop, id(code), None).atexit = False
    return code


def compile_with_source(node: Definition, like: CodeType, free: Sequence[str]) -> CodeType:
    return with_source(compile_definition(node, like, free), node)


def _mangled(name: str | None, owner: str) -> str | None:
    is_private = owner and name and name.startswith("__") and not name.endswith("__")
    return f"_{owner}{name}" if is_private else name


def _private_copy(root: Definition, owner: str) -> Definition:
    """A shallow tree with the same meaning, and none of the same nodes.

    It spells out private names, which a method keeps when it is compiled outside its class.
    """
    pending: list[tuple[Any, str, int]] = [(root := copy.copy(root), owner, 0)]
    for node, owner, depth in pending:
        inside = node.name.lstrip("_") if isinstance(node, ast.ClassDef) else owner
        if field := _NAME_FIELDS.get(type(node)):
            setattr(node, field, _mangled(getattr(node, field), owner))
        elif isinstance(node, ast.Global | ast.Nonlocal):
            node.names = [_mangled(name, owner) or name for name in node.names]
        elif isinstance(node, ast.For | ast.comprehension):
            node.iter = folded_iterable(node.iter)
        map_children(node, copy.copy)
        pending += [(child, inside, depth + 1) for child in ast.iter_child_nodes(node)]
    balance(root, depth)
    return root
