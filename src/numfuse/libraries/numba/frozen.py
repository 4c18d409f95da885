"""Numba compiles in the values of a function's globals, and does not see later changes."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from types import CellType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from numfuse.frontend.origins import is_users
from numfuse.libraries.numba.types import numba

_DEEPEST_MODULE = 3
_copies: weakref.WeakKeyDictionary[FunctionType, dict[Any, FunctionType]] = (
    weakref.WeakKeyDictionary()
)


def codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes(constant)


def _value(item: Any, names: Iterable[str], depth: int = 0) -> Any:
    if isinstance(item, np.ndarray):
        (copy := item.copy("K")).flags.writeable = False
        return copy
    if type(item) is tuple:
        return tuple(_value(part, names, depth) for part in item)
    if isinstance(item, ModuleType) and is_users(item) and depth < _DEEPEST_MODULE:
        held = vars(item)
        return SimpleNamespace(**{n: _value(held[n], names, depth + 1) for n in names if n in held})
    return item


def _as_compiled(function: FunctionType, compiled: Any) -> dict[str, Any]:
    """The globals and free variables in Numba's own IR, which it lacks for code from its cache."""
    blocks = getattr(getattr(compiled, "type_annotation", None), "blocks", {})
    steps = (step for block in blocks.values() for step in block.body)
    assigned = (step.value for step in steps if isinstance(step, numba("core.ir.Assign")))
    return {
        value.name: value.value
        for value in assigned
        if isinstance(value, numba("core.ir.Global") | numba("core.ir.FreeVar"))
        if value.loc.filename == function.__code__.co_filename
    }


def frozen(function: FunctionType, compiled: Any = None) -> FunctionType:
    """A copy that reads what Numba read when it made `compiled`, or else what is there now."""
    known, key = _copies.setdefault(function, {}), compiled and compiled.signature
    if key not in known:
        code, seen = function.__code__, _as_compiled(function, compiled)
        names = {name for one in codes(code) for name in one.co_names}
        namespace = dict(function.__globals__)
        for name in names & namespace.keys():
            namespace[name] = _value(seen.get(name, namespace[name]), names)
        cells = tuple(
            CellType(_value(seen.get(name, cell.cell_contents), names))
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
        )
        known[key] = FunctionType(code, namespace, None, function.__defaults__, cells)
        known[key].__kwdefaults__ = function.__kwdefaults__
    return known[key]
