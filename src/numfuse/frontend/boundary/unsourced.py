"""Runs functions that have no source, such as those typed at the plain Python prompt.

They cannot be rewritten. Instead, the modules and functions that they name are replaced by
proxies that call the hooks, which is enough for code with no run-time branches.
"""

from __future__ import annotations

import builtins
import dis
from types import CellType, CodeType, FrameType, ModuleType
from typing import Any

import numpy as np

from numfuse.frontend.boundary.inputs import Namespace
from numfuse.frontend.boundary.signature import is_static
from numfuse.frontend.trace import current

_STORES = ("STORE_ATTR", "DELETE_ATTR", "STORE_DEREF", "STORE_SUBSCR", "DELETE_SUBSCR")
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


class Globals(dict[str, Any]):
    def __init__(self, namespace: Namespace) -> None:
        super().__init__({name: namespace.real.get(name) for name in ("__name__", "__builtins__")})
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


def is_harmless(frame: FrameType, in_region: bool) -> bool:
    """Whether this frame, running on the real globals, does just what its stand-in would."""
    code = frame.f_code
    if code.co_filename == "<string>" and code.co_name.startswith("__"):
        return True  # Written by `dataclasses`.
    if in_region and code.co_name != "__init__" and may_change_objects(code):
        return False
    for step in instructions(code):
        if step.opname in ("STORE_GLOBAL", "IMPORT_NAME") or step.argval in ("random", "print"):
            return False
        if step.opname == "LOAD_GLOBAL" and step.argval in frame.f_globals:
            if not _is_fixed(frame.f_globals[step.argval]):
                return False
    return all(_is_fixed(frame.f_locals.get(name)) for name in code.co_freevars)


def _is_fixed(item: object) -> bool:
    is_pure_module = isinstance(item, ModuleType) and item.__name__ in ("numpy", "math", "operator")
    return is_pure_module or isinstance(item, type)
