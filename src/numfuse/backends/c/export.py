"""From a function that is cut loose from Python to its files."""

from __future__ import annotations

import os
import shutil
import tempfile
from pathlib import Path

from numfuse.backends.c.emission import Exported
from numfuse.backends.c.entry import emit_entries
from numfuse.backends.c.header import header_text
from numfuse.backends.c.interface import Interface
from numfuse.backends.c.linking import make_library
from numfuse.backends.c.names import require_exportable
from numfuse.backends.c.objects import Needs, object_file
from numfuse.backends.c.platforms import ExportError, find_target
from numfuse.backends.c.runtime import add_runtime
from numfuse.backends.codegen.llvm.evaluator import CodeOptions
from numfuse.backends.codegen.runtime.pool import MOST_THREADS
from numfuse.ir.standalone import Standalone
from numfuse.ops.special import SpecialFunction


def export_c(
    standalone: Standalone,
    directory: str | os.PathLike[str],
    name: str,
    target: str | None = None,
    *,
    cpu: str | None = None,
    threads: int = 1,
    library: str | None = None,
) -> list[Path]:
    """Gives the header, the object file and any library. A refusal leaves no file."""
    require_exportable(name)
    machine = find_target(target, cpu)
    if type(threads) is not int or not 1 <= threads <= MOST_THREADS:
        raise ExportError(
            f"threads must be a whole number from 1 to {MOST_THREADS}, not {threads!r}"
        )
    if library not in (None, "static", "shared"):
        raise ExportError(f"library must be 'static', 'shared' or None, not {library!r}")
    for node in standalone.graph.walk():
        if isinstance(node.op, SpecialFunction):
            raise ExportError(
                f"`{node.op.title}` is a call into SciPy, so this function cannot be exported",
                node.location,
                "take it out of the function, or pass its result as an argument",
            )

    options = CodeOptions(machine, standalone.fast_math)
    program = Exported(standalone.graph, Interface(standalone, name), options, threads)
    workspace_bytes = emit_entries(program)
    add_runtime(program.module, machine, program.library.product_routines, threads)
    needs = Needs.of(program.module)
    with tempfile.TemporaryDirectory(prefix="numfuse-") as folder:
        header, code = Path(folder, f"{name}.h"), Path(folder, f"{name}.o")
        header.write_text(header_text(standalone, program, needs, workspace_bytes), "utf-8")
        code.write_bytes(object_file(program.module, program.storage.constants, name, machine))
        files = [header, code, *([make_library(library, code, machine, needs)] if library else [])]
        Path(directory).mkdir(parents=True, exist_ok=True)
        return [_install(file, Path(directory, file.name)) for file in files]


def _install(file: Path, destination: Path) -> Path:
    destination.unlink(missing_ok=True)  # A running program may have the old library mapped.
    shutil.move(file, destination)
    return destination
