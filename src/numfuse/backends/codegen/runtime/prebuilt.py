"""Compiles the native routines that generated code calls, each once, and keeps them on disk."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping

from llvmlite import ir

from numfuse.backends import disk
from numfuse.backends.codegen.llvm import engine
from numfuse.backends.codegen.llvm.target import Target
from numfuse.backends.codegen.runtime import cpython
from numfuse.backends.codegen.runtime.parallel_jobs import linkable_code

_libraries: dict[Hashable, engine.Library] = {}


def load_once(
    key: Hashable,
    emit: Callable[[ir.Module], object],
    target: Target,
    exports: Iterable[str],
    imports: Mapping[str, int] | None = None,
    is_hot: bool = True,
) -> engine.Library:
    """The library that `emit` describes, which is the same for every key with this `repr`.

    Code that is not hot runs only a few instructions at a time, and is not worth optimising.
    """
    if key not in _libraries:
        if not (code := disk.load(name := repr((key, target, engine.VERSION)))):
            module = ir.Module()
            emit(module)
            effort = engine.Effort.TIDY if is_hot else engine.Effort.LEAST
            code = linkable_code(str(module), target, effort)
            disk.store(name, code)
        # Racing threads agree on one winner, with no lock for `fork` to leave held.
        winner = _libraries.setdefault(key, engine.Library(code, exports, imports or {}))
        cpython.keep_forever(winner)
    return _libraries[key]
