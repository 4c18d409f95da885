"""Optimises LLVM modules and loads them into this process."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from numfuse.backends.llvm.target import Target

VERSION = (llvmlite.__version__, llvm.llvm_version_info)
_library_numbers = itertools.count()


@functools.cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


@functools.cache
def _machine(target: Target, level: int = 2) -> Any:
    _initialise()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=level, reloc="pic", codemodel="small"
    )


@functools.cache
def _jit() -> Any:
    _initialise()
    return llvm.create_lljit_compiler()


def _parsed(text: str, target: Target, machine: Any) -> Any:
    module = llvm.parse_assembly(text)
    module.triple = target.triple
    module.data_layout = str(machine.target_data)
    module.verify()
    return module


def optimise(text: str, target: Target) -> Any:
    """Parse, verify and optimise a module. Vectors are explicit, so LLVM adds none."""
    machine = _machine(target)
    module = _parsed(text, target, machine)
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = False
    options.loop_unrolling = options.loop_interleaving = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


def tidy(text: str, target: Target) -> Any:
    """As `optimise`, for code that is scheduled by hand, where that would only add compile time."""
    machine = _machine(target)
    module = _parsed(text, target, machine)
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


def unoptimised_code(text: str, target: Target) -> bytes:
    """Object code for the least compile time."""
    machine = _machine(target, 0)
    return bytes(machine.emit_object(_parsed(text, target, machine)))


def assembly(module: Any, target: Target) -> str:
    return str(_machine(target).emit_assembly(module))


def object_code(module: Any, target: Target) -> bytes:
    return bytes(_machine(target).emit_object(module))


class Library:
    """Object code mapped into this process, for as long as this object lives."""

    def __init__(self, code: bytes, exports: Iterable[str], imports: Mapping[str, int]) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name in exports:
            builder.export_symbol(name)
        for name, address in imports.items():
            builder.import_symbol(name, address)
        self._tracker = builder.link(_jit(), f"numfuse{next(_library_numbers)}")

    def address(self, name: str) -> int:
        return int(self._tracker[name])
