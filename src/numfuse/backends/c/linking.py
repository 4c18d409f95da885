"""Makes a library of an object file, with the system's tools."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
from pathlib import Path

from numfuse.backends.c.objects import Needs
from numfuse.backends.c.platforms import ExportError, is_apple, is_native, link_flags
from numfuse.backends.codegen.llvm.target import Target


def _tool(variable: str, names: list[str], purpose: str) -> list[str]:
    """The command in an environment variable, or else the first of these that is installed."""
    chosen = shlex.split(os.environ.get(variable, ""))
    for command in [chosen] if chosen else [[name] for name in names]:
        if shutil.which(command[0]):
            return command
    raise ExportError(
        f"{purpose} needs {' or '.join(chosen[:1] or names)}, which is not installed",
        hint=f"set {variable} to a tool for this target, or link the object file yourself",
    )


def _run(command: list[str]) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise ExportError(f"`{command[0]}` could not make the library:\n{done.stderr.strip()}")


def make_library(kind: str, code: Path, target: Target, needs: Needs) -> Path:
    """Write a "static" or "shared" library beside the object file."""
    cross, is_own = target.triple.replace("-unknown", ""), is_native(target)
    if kind == "static":
        library = code.with_name(f"lib{code.stem}.a")
        names = ["ar", "llvm-ar"] if is_own else [f"{cross}-ar", "llvm-ar"]
        _run([*_tool("AR", names, "a static library"), "rcs", str(library), str(code)])
        return library
    if is_apple(target):
        library = code.with_name(f"lib{code.stem}.dylib")
        flags = ["-dynamiclib", f"-Wl,-install_name,@rpath/{library.name}"]
    else:
        library = code.with_name(f"lib{code.stem}.so")
        flags = ["-shared", f"-Wl,-soname,{library.name}"]
    names = ["cc", "gcc", "clang"] if is_own else [f"{cross}-gcc", f"{cross}-clang"]
    libraries = link_flags(target, needs.pthreads, bool(needs.lapack))
    _run(
        [*_tool("CC", names, "a shared library"), *flags, "-o", str(library), str(code), *libraries]
    )
    return library
