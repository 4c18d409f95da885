"""Compiles the native routines that generated code calls, each once per process."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Hashable, Iterable, Mapping

from llvmlite import ir

from numfuse.backends.llvm import engine
from numfuse.backends.llvm.target import Target

_libraries: dict[Hashable, engine.Library] = {}


def load_once(
    key: Hashable,
    emit: Callable[[ir.Module], object],
    target: Target,
    exports: Iterable[str],
    imports: Mapping[str, int] | None = None,
) -> engine.Library:
    """The library that `emit` describes, which is the same for every call with this key."""
    if key not in _libraries:
        module = ir.Module()
        emit(module)
        code = engine.object_code(engine.optimise(str(module), target), target)
        # Racing threads agree on one winner, with no lock for `fork` to leave held.
        winner = _libraries.setdefault(key, engine.Library(code, exports, imports or {}))
        # Native threads may still run this code while the interpreter shuts down.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(winner))
    return _libraries[key]
