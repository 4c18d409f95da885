"""Compiles the native routines that generated code calls, each once, and keeps them on disk."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping

from llvmlite import ir

from numfuse.backends import disk
from numfuse.backends.codegen.llvm import engine
from numfuse.backends.codegen.llvm.target import Target
from numfuse.backends.codegen.runtime import cpython
from numfuse.backends.codegen.runtime.parallel_jobs import alongside

_LENGTH_BYTES = 8
_FEWEST_TO_SPLIT = 1000  # Instructions.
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
            code = _compile(module, target, engine.Effort.TIDY if is_hot else engine.Effort.LEAST)
            disk.store(name, code)
        # Racing threads agree on one winner, with no lock for `fork` to leave held.
        winner = _libraries.setdefault(key, engine.Library(_objects(code), exports, imports or {}))
        cpython.keep_forever(winner)
    return _libraries[key]


def _compile(module: ir.Module, target: Target, effort: engine.Effort) -> bytes:
    """The length of one object file, the file, and maybe a second that was compiled meanwhile."""
    sizes = {
        function: sum(len(block.instructions) for block in function.blocks)
        for function in module.functions
    }
    later: list[bytes] = []
    if sum(sizes.values()) < _FEWEST_TO_SPLIT or len(sizes) < len(module.globals):
        first = engine.object_code(str(module), target, effort)
    else:
        ours, theirs = (functools.partial(_part, module, half) for half in _halves(sizes))
        first = alongside(
            lambda: engine.object_code(ours(), target, effort),
            [lambda: later.append(engine.object_code(theirs(), target, effort))],
        )
    return b"".join([len(first).to_bytes(_LENGTH_BYTES), first, *later])


def _halves(sizes: dict[ir.Function, int]) -> list[list[ir.Function]]:
    """No pass looks across a routine's functions, so they compile alike in either half."""
    halves: list[list[ir.Function]] = [[], []]
    for function in sorted(sizes, key=sizes.__getitem__, reverse=True):
        function.linkage = ""
        min(halves, key=lambda half: sum(map(sizes.__getitem__, half))).append(function)
    return halves


def _part(module: ir.Module, defined: list[ir.Function]) -> str:
    declarations = ir.Module()
    return "\n".join(
        str(each if each in defined else ir.Function(declarations, each.ftype, each.name))
        for each in module.functions
    )


def _objects(code: bytes) -> list[bytes]:
    end = _LENGTH_BYTES + int.from_bytes(code[:_LENGTH_BYTES])
    return [part for part in (code[_LENGTH_BYTES:end], code[end:]) if part]
