"""Runs functions that have no source, such as those typed at the plain Python prompt.

They cannot be rewritten. Instead, the modules and functions that they name are replaced by
proxies that call the hooks, which is enough for code with no run-time branches.
"""

from __future__ import annotations

import builtins
import copy
import dis
import inspect
import itertools
from collections.abc import Sequence
from types import CellType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np

from numfuse.frontend.boundary.inputs import Inputs, Namespace
from numfuse.frontend.boundary.signature import is_static
from numfuse.frontend.host import effects
from numfuse.frontend.origins import is_written_in_c
from numfuse.frontend.trace import current, refuse

_STORES = ("STORE_ATTR", "DELETE_ATTR", "STORE_DEREF", "STORE_SUBSCR", "DELETE_SUBSCR")
_HINT = "put it in a file or a notebook cell"
_GLOBAL_STORES = ("STORE_GLOBAL", "DELETE_GLOBAL")
# What a special method may name besides classes and the pure functions in the table of effects.
_INSPECTING = (
    *(NotImplemented, getattr, id, issubclass, iter, next, vars),
    *(object.__new__, object.__getattribute__, object.__setattr__, copy.copy, copy.deepcopy),
)
MUTATING_METHODS = frozenset(
    """
    append appendleft extend extendleft insert pop popleft popitem remove clear sort reverse rotate
    add discard update setdefault move_to_end subtract difference_update intersection_update
    symmetric_difference_update __setitem__ __delitem__ __iadd__ __init__
    """.split()  # noqa: SIM905
)


class Proxy:
    __slots__ = ("target",)

    def __init__(self, target: Any) -> None:
        self.target = target

    def __getattr__(self, name: str) -> Any:
        return _proxied(current().call(getattr, self.target, name))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return current().call(self.target, *args, **kwargs)


def unwrap(item: Any) -> Any:
    return item.target if type(item) is Proxy else item


def _proxied(item: Any) -> Any:
    is_function = callable(item) and is_static(item) and not isinstance(item, type)
    is_hooked = is_function or item is type or item is np.errstate
    return Proxy(item) if is_hooked or isinstance(item, ModuleType) else item


def _import(*args: Any) -> Proxy:
    return Proxy(builtins.__import__(*args))


_BUILTINS = vars(builtins) | {"__import__": _import}


class Globals(dict[str, Any]):
    def __init__(self, namespace: Namespace) -> None:
        super().__init__(__name__=namespace.real.get("__name__"), __builtins__=_BUILTINS)
        self.namespace = namespace

    def __missing__(self, name: str) -> Any:
        try:
            return _proxied(self.namespace[name])
        except KeyError:
            return _proxied(vars(builtins)[name])


def adapt(
    namespace: Namespace, cells: dict[str, CellType]
) -> tuple[dict[str, Any], dict[str, CellType]]:
    def adapted(cell: CellType) -> CellType:
        proxy = _proxied(cell.cell_contents) if cell != CellType() else None
        return CellType(proxy) if type(proxy) is Proxy else cell

    return Globals(namespace), {name: adapted(cell) for name, cell in cells.items()}


def instructions(code: CodeType) -> list[dis.Instruction]:
    inner = (item for item in code.co_consts if isinstance(item, CodeType))
    return [*dis.get_instructions(code), *(step for item in inner for step in instructions(item))]


def may_change_objects(code: CodeType) -> bool:
    """Whether it may make a change that a region would have had to log."""
    steps = instructions(code)
    names = {step.argval for step in steps if step.opcode in dis.hasname}
    return any(step.opname in _STORES for step in steps) or bool(names & MUTATING_METHODS)


def require_traceable(function: FunctionType) -> None:
    """Proxies see no store to a global, no handler, and nothing that a coroutine does later."""
    code, name = function.__code__, function.__qualname__
    if code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        raise refuse(f"`{name}` is asynchronous", "compile the plain functions that it calls")
    if any(step.opname in _GLOBAL_STORES for step in instructions(code)):
        message = f"`{name}` has no source, and assigns to a global"
        raise refuse(message, _HINT)
    if has_handlers(code) and current().decisions.may_break:
        raise refuse(f"`{name}` has no source, and handles exceptions", _HINT)


def has_handlers(code: CodeType) -> bool:
    """Whether it has an `except` or a `finally` block, which no run-time error could reach."""
    pairs = itertools.pairwise(step.opname for step in instructions(code))
    return any(one == "PUSH_EXC_INFO" and other != "WITH_EXCEPT_START" for one, other in pairs)


def is_harmless(frame: FrameType, inputs: Inputs) -> bool:
    """Whether this frame, running on the real globals, does just what its stand-in would."""
    code, in_region = frame.f_code, inputs.trace.scope.parent
    if code.co_filename == "<string>" and code.co_name.startswith("__"):
        return True  # Written by `dataclasses`.
    if in_region and code.co_name != "__init__" and may_change_objects(code):
        return False
    outside = {"LOAD_GLOBAL": frame.f_builtins | frame.f_globals}
    outside["LOAD_DEREF"] = {name: frame.f_locals.get(name) for name in code.co_freevars}
    steps = [step for step in instructions(code) if step.opname != "EXTENDED_ARG"]
    for at, step in enumerate(steps):
        if step.opname in (*_GLOBAL_STORES, "IMPORT_NAME"):
            return False
        if (names := outside.get(step.opname)) and step.argval in names:
            if not _is_fixed(names[step.argval], steps[at + 1 :], inputs):
                return False
    return True


def _is_fixed(item: Any, following: Sequence[dis.Instruction], inputs: Inputs) -> bool:
    """Whether what these steps take from `item`, such as `math.sqrt`, is pure or a constant."""
    step, is_class = following[0], isinstance(item, type)
    if (is_class or isinstance(item, ModuleType)) and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        for owner in item.__mro__ if is_class else [item]:
            held = inputs.namespaces.get(id(owner if is_class else vars(owner)))
            if held and step.argval in held:  # Capture may have assigned to it.
                if held[step.argval] is not held.fetched.get(step.argval):
                    return False
            if not (is_class and is_written_in_c(owner)):
                inputs.watch(owner, step.argval)
        if is_class and isinstance(inspect.getattr_static(item, step.argval, None), FunctionType):
            return True  # A method, which is examined in its turn.
        found = getattr(item, step.argval, None)
        is_constant = is_static(found) and not (callable(found) or isinstance(found, ModuleType))
        return is_constant or _is_fixed(found, following[1:], inputs)
    if is_class:
        return step.opname not in (*_STORES, "COPY", "STORE_FAST")
    return any(item is one for one in _INSPECTING) or effects.is_pure(item)
