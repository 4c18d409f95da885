"""`numfuse info`."""

from __future__ import annotations

import argparse
import os
import platform
from typing import Any

from numfuse import __version__
from numfuse.backends import registry
from numfuse.cli import cache_command
from numfuse.cli.targets import thread_count
from numfuse.reports.wording import table

_EXTRAS = {
    "xla": ("jax",),
    "iree": ("iree-base-compiler", "iree-base-runtime"),
    "cuda": ("cuda-bindings",),
    "mpi": ("mpi4py",),
    "report": ("jinja2", "matplotlib", "pygments", "pygraphviz"),
}


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "info",
        help="describe this installation and this machine",
        description="Print the versions, the processor, the threads, the cache, the back ends, "
        "the extras and the settings. Put this in a bug report.",
        epilog="Exit status: 2 if a setting is wrong.",
    )
    parser.add_argument(
        "--measure", action="store_true", help="also measure the machine's GB/s and GFLOP/s"
    )
    parser.set_defaults(run=_run)


def _versions(*packages: str) -> str:
    from importlib import metadata  # It is slow to import.

    try:
        return ", ".join(f"{name} {metadata.version(name)}" for name in packages)
    except metadata.PackageNotFoundError as error:
        return f"not installed ({error.name} is missing)"


def _run(options: argparse.Namespace) -> int:
    # These load LLVM.
    from numfuse.backends.codegen.llvm import engine, target
    from numfuse.reports import ceilings

    threads = thread_count()
    host, llvm = target.host(), ".".join(map(str, engine.VERSION[1]))
    settings = (f"{key}={text}" for key, text in os.environ.items() if key.startswith("NUMFUSE_"))
    rows = [
        ["numfuse", __version__],
        ["Python", f"{platform.python_version()} on {platform.platform()}"],
        ["libraries", f"{_versions('numpy', 'scipy', 'llvmlite')}, LLVM {llvm}"],
        ["processor", f"{host.cpu} ({host.triple}), with {8 * host.vector_bytes}-bit vectors"],
        ["threads", str(threads)],
        *([["ceilings", str(ceilings.measured())]] if options.measure else []),
        ["cache", cache_command.summary()],
        ["back ends", ", ".join(registry.names())],
        *([f"extra {name}", _versions(*packages)] for name, packages in _EXTRAS.items()),
        ["settings", " ".join(sorted(settings)) or "none"],
    ]
    print(*table(rows, "<<"), sep="\n")
    return 0
