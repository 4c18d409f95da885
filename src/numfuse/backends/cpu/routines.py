"""Compiles the native routines that generated code calls, each once, and keeps them on disk."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping

from llvmlite import ir

from numfuse.backends import disk
from numfuse.backends.cpu import cpython
from numfuse.backends.llvm import engine
from numfuse.backends.llvm.target import Target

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
            code = _compile(str(module), target, is_hot)
            disk.store(name, code)
        # Racing threads agree on one winner, with no lock for `fork` to leave held.
        winner = _libraries.setdefault(key, engine.Library(code, exports, imports or {}))
        cpython.keep_forever(winner)
    return _libraries[key]


def _compile(text: str, target: Target, is_hot: bool) -> bytes:
    if is_hot:
        return engine.object_code(engine.tidy(text, target), target)
    return engine.unoptimised_code(text, target)
