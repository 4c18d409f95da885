"""Makes the stand-in that runs in place of a user's function while capturing."""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType
from typing import Any

from numfuse.frontend import visits
from numfuse.frontend.rewrite import source
from numfuse.frontend.rewrite.copying import copied
from numfuse.frontend.rewrite.desugaring import BLOCK
from numfuse.frontend.rewrite.source import Definition
from numfuse.frontend.rewrite.statements import rewrite

_keys = itertools.count()


@dataclass(frozen=True)
class Rewritten:
    code: CodeType
    nested: dict[int, Definition]  # The untouched tree of each function inside, by its key.
    is_verified: bool  # Whether the source is known to say what the code does.


def _named_alike(code: CodeType, name: str) -> CodeType:
    """Show blocks in tracebacks under their function's name. The qualified name marks them."""
    is_block = code.co_name.startswith(BLOCK)
    own_name = name if is_block else code.co_name
    constants = tuple(
        _named_alike(item, own_name) if isinstance(item, CodeType) else item
        for item in code.co_consts
    )
    qualified = BLOCK if is_block else code.co_qualname
    return code.replace(co_name=own_name, co_qualname=qualified, co_consts=constants)


class _Identity:
    """Lets a cache hold a function's globals without comparing them."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace = namespace

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        return True


@functools.lru_cache(maxsize=2048)
def _rewritten(code: CodeType, file: str, module: _Identity) -> Rewritten | None:
    is_async = code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR)
    node = None if is_async else source.definition(code, module.namespace)
    module.namespace = {}
    if node is None:
        return None
    nested: dict[int, Definition] = {}

    def define(inner: Definition) -> int:
        nested[key := next(_keys)] = copied(inner)
        return key

    compiled = source.compile_definition(rewrite(node, file, define), code, code.co_freevars)
    return Rewritten(_named_alike(compiled, code.co_name), nested, not source.is_instrumented(code))


def rewritten(function: FunctionType) -> Rewritten | None:
    """The function's code with hooks, or None if it has no source."""
    code = function.__code__
    found = _rewritten(code, code.co_filename, _Identity(function.__globals__))
    visits.note_function(function, found is None and not is_generated(function))
    if found and not found.is_verified:
        visits.object_to("a test runner has rewritten its code")
    return found


def is_generated(function: Any) -> bool:
    """Whether `dataclasses` wrote this function."""
    code = getattr(function, "__code__", None)
    return code is not None and code.co_qualname.startswith("__create_fn__")


def make_function(
    code: CodeType,
    namespace: dict[str, Any],
    cells: dict[str, CellType],
    defaults: tuple[Any, ...] | None,
    keyword_defaults: dict[str, Any] | None,
) -> FunctionType:
    closure = tuple(cells[name] for name in code.co_freevars)
    function = FunctionType(code, namespace, None, defaults, closure)
    function.__kwdefaults__ = keyword_defaults
    return function


def cells_of(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def plain_maker(
    function: FunctionType, node: Definition, namespace: dict[str, Any]
) -> Callable[[dict[str, CellType]], FunctionType]:
    """What makes `function`, defined while capturing, as Python would have, given its cells."""
    code = source.compile_definition(node, function.__code__, function.__code__.co_freevars)
    return functools.partial(make_function, code, namespace, defaults=None, keyword_defaults=None)


def is_annotated(node: Definition) -> bool:
    """Capture evaluates no annotations."""
    parts = (getattr(part, "annotation", None) for part in ast.iter_child_nodes(node.args))
    return any([getattr(node, "returns", None), *parts])
