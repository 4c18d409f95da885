"""Compiles a module to an object file that shows only the symbols of its header."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from llvmlite import ir

from numfuse.backends.c.entry import SUFFIXES
from numfuse.backends.c.platforms import ExportError
from numfuse.backends.codegen.llvm import engine
from numfuse.backends.codegen.llvm.target import Target
from numfuse.ir.types import Array
from numfuse.loops.passes.buffers import ALIGNMENT

_MOST_CONSTANT_BYTES = 1 << 30  # Code reaches its data by offsets of 32 bits.


@dataclass(frozen=True)
class Needs:
    """What an object calls, beyond the likes of `memcpy`."""

    heap: bool
    pthreads: bool
    lapack: tuple[str, ...]

    @staticmethod
    def of(module: ir.Module) -> Needs:
        imports = sorted(each.name for each in module.functions if each.is_declaration)
        return Needs(
            heap=bool({"malloc", "posix_memalign"}.intersection(imports)),
            pthreads="pthread_create" in imports,
            lapack=tuple(name for name in imports if name.endswith("_")),
        )


def _definition(symbol: str, array: Array) -> str:
    data = "\\" + array.tobytes().hex("\\") if array.size else ""
    align = ALIGNMENT if array.nbytes >= ALIGNMENT else 16
    return f'@"{symbol}" = internal constant [{array.nbytes} x i8] c"{data}", align {align}'


def object_file(
    module: ir.Module, constants: Mapping[str, Array], name: str, target: Target
) -> bytes:
    """Internal symbols start with `name.`, which keeps them apart and tells a profiler whose."""
    if (size := sum(array.nbytes for array in constants.values())) > _MOST_CONSTANT_BYTES:
        raise ExportError(
            f"{size} bytes of constants are too many for one object file",
            hint="pass the weights in, with embed_weights=False",
        )
    symbols = {own: name + suffix for own, suffix in SUFFIXES.items()}
    for own, item in module.globals.items():
        is_import = isinstance(item, ir.Function) and item.is_declaration
        if is_import and own in symbols.values():
            raise ExportError(f"the name {own!r} belongs to a function that this one calls")
        if not is_import and own not in SUFFIXES:
            item.linkage, symbols[own] = "internal", f"{name}.{own.removeprefix('numfuse_')}"
    # llvmlite's own text for a large array would take a Python call for each byte.
    text = re.sub(r'^@"numfuse_constant\d+" = .*$', "", str(module), flags=re.MULTILINE)
    text = re.sub(r'@"([\w.]+)"', lambda found: f'@"{symbols.get(found[1], found[1])}"', text)
    data = (_definition(symbols[own], array) for own, array in constants.items())
    return engine.object_code("\n".join([text, *data]), target)
