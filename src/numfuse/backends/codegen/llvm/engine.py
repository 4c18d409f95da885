"""Optimises LLVM modules and loads them into this process."""

from __future__ import annotations

import contextlib
import ctypes
import enum
import functools
import itertools
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import llvmlite
import llvmlite.binding as llvm
from llvmlite.binding import ffi

from numfuse.backends import records
from numfuse.backends.codegen.llvm.target import Target

VERSION = (llvmlite.__version__, llvm.llvm_version_info)
_library_numbers = itertools.count()
_LIBRARIES_PER_LINKER = 32
_PAIR = b"two objects"  # No object file starts so.


class Effort(enum.Enum):
    LEAST = enum.auto()  # For code that runs only a few instructions at a time.
    TIDY = enum.auto()  # For code that is scheduled by hand, where more would only add time.
    FULL = enum.auto()


_idle_machines: dict[tuple[Target, int], list[Any]] = {}


@functools.cache
def _initialise(triple: str) -> None:
    if triple == llvm.get_process_triple():
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()


@contextlib.contextmanager
def _machine(target: Target, level: int = 2) -> Iterator[Any]:
    """A target machine may be used by only one thread at a time, and is slow to set up."""
    idle = _idle_machines.setdefault((target, level), [])
    try:
        machine = idle.pop()
    except IndexError:
        _initialise(target.triple)
        machine = llvm.Target.from_triple(target.triple).create_target_machine(
            cpu=target.cpu, features=target.features, opt=level, reloc="pic", codemodel="small"
        )
    try:
        yield machine
    finally:
        idle.append(machine)


@functools.lru_cache(maxsize=1)
def _linker(generation: int) -> Any:
    """A linker keeps some kilobytes of every library until it is dropped, so each serves a few."""
    _initialise(llvm.get_process_triple())
    # The older linker maps each section apart. If a huge array lies between two, it aborts.
    return llvm.create_lljit_compiler(use_jit_link=True)


def _unload(tracker: Any, linker: Any) -> None:
    """Its linker must outlive a library."""
    tracker.close()


def _concurrent(function: Any) -> Any:
    """One of llvmlite's C functions, without the lock that lets one thread into LLVM at a time.

    LLVM needs that lock only for what threads share. Use this on a module in a context of its own,
    with a machine that no other thread has. If llvmlite hides the function elsewhere, compiles just
    take turns.
    """
    return getattr(function, "_cfn", function)


@contextlib.contextmanager
def _freed(item: Any) -> Iterator[Any]:
    """Close one of llvmlite's objects after the block. After an exception, leak it instead.

    Ctrl-C can come between llvmlite's freeing an object and its noting that, and a traceback can
    keep a module until its context has gone. Either would crash in a finaliser.
    """
    try:
        yield item
        item.close()
    except BaseException:
        item.detach()
        raise


def _parsed(text: str, target: Target, machine: Any, context: Any = None) -> Any:
    module = llvm.parse_assembly(text, context)
    module.triple = target.triple
    module.data_layout = str(machine.target_data)
    try:
        module.verify()
    except RuntimeError:
        module.close()  # The traceback would keep it.
        raise
    return module


def _passes(machine: Any, effort: Effort) -> tuple[Any, Any]:
    """A pass manager and its builder. Vectors are explicit, so LLVM adds none."""
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = False
    options.loop_unrolling = options.loop_interleaving = False
    builder = llvm.create_pass_builder(machine, options)
    if effort is Effort.FULL:
        return builder.getModulePassManager(), builder
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    return passes, builder


def optimise(text: str, target: Target) -> Any:
    """Parse, verify and optimise a module, for reading."""
    with _machine(target) as machine:
        module = _parsed(text, target, machine)
        passes, builder = _passes(machine, Effort.FULL)
        passes.run(module, builder)
    return module


def assembly(module: Any, target: Target) -> str:
    with _machine(target) as machine:
        return str(machine.emit_assembly(module))


def object_code(text: str, target: Target, effort: Effort = Effort.FULL) -> bytes:
    """Compile a module. Several threads can do so at once."""
    with (
        _machine(target, 0 if effort is Effort.LEAST else 2) as machine,
        _freed(llvm.create_context()) as context,
        _freed(_parsed(text, target, machine, context)) as module,
    ):
        if effort is not Effort.LEAST:
            passes, builder = _passes(machine, effort)
            with _freed(builder), _freed(passes):
                _concurrent(ffi.lib.LLVMPY_RunNewModulePassManager)(passes, module, builder)
                # llvmlite's own `close` frees nothing here.
                ffi.lib.LLVMPY_DisposeNewModulePassManger(passes)
                passes.detach()
        with ffi.OutputString() as error:
            emit = _concurrent(ffi.lib.LLVMPY_TargetMachineEmitToMemory)
            if not (buffer := emit(machine, module, 1, error)):
                raise RuntimeError(str(error))
    try:
        start = ffi.lib.LLVMPY_GetBufferStart(buffer)
        return ctypes.string_at(start, ffi.lib.LLVMPY_GetBufferSize(buffer))
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)


def paired(first: bytes, second: bytes) -> bytes:
    """Two object files that may call each other, as the code of one `Library`."""
    return _PAIR + records.joined([first, second])


def _objects(code: bytes) -> list[bytes]:
    return list(records.parted(code.removeprefix(_PAIR))) if code.startswith(_PAIR) else [code]


class Library:
    """Object code mapped into this process, for as long as this object lives."""

    def __init__(self, code: bytes, exports: Iterable[str], imports: Mapping[str, int]) -> None:
        builder = llvm.JITLibraryBuilder().add_current_process()
        for part in _objects(code):
            builder.add_object_img(part)
        for name in exports:
            builder.export_symbol(name)
        for name, address in imports.items():
            builder.import_symbol(name, address)
        number = next(_library_numbers)
        linker = _linker(number // _LIBRARIES_PER_LINKER)
        self._tracker = builder.link(linker, f"numfuse{number}")
        weakref.finalize(self, _unload, self._tracker, linker).atexit = False

    def address(self, name: str) -> int:
        return int(self._tracker[name])
