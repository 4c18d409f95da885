"""Compiles the native routines that generated code calls, each once, and keeps them on disk."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import llvmlite.binding as llvm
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
) -> engine.Library:
    """The library that `emit` describes, which is the same for every key with this `repr`."""
    if key not in _libraries:
        if not (code := disk.load(name := repr((key, target, engine.VERSION)))):
            module = ir.Module()
            emit(module)
            code = engine.object_code(_tidy(module, target), target)
            disk.store(name, code)
        # Racing threads agree on one winner, with no lock for `fork` to leave held.
        winner = _libraries.setdefault(key, engine.Library(code, exports, imports or {}))
        cpython.keep_forever(winner)
    return _libraries[key]


def _tidy(module: ir.Module, target: Target) -> Any:
    """Routines are scheduled by hand, so full optimisation would only add compile time."""
    module.triple = target.triple
    module.data_layout = engine.optimise("", target).data_layout
    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    machine = llvm.Target.from_triple(target.triple).create_target_machine()
    passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return parsed
