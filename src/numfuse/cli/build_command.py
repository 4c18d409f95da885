"""`numfuse build`."""

from __future__ import annotations

import argparse
import warnings
from typing import Any

from numfuse.cli.targets import UsageError, add_target, load
from numfuse.errors import HostCallWarning


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "build",
        help="export a function as an object file and a C header",
        description="Compile a function ahead of time to NAME.o and NAME.h, which a C or C++ "
        "program can use with no Python. Prints the files that it wrote.",
        epilog="Example: numfuse build model.py:predict --arg 'float32[batch,784]' "
        "--target aarch64-linux-gnu -o out/",
    )
    add_target(parser)
    add = parser.add_argument
    add("-o", "--output", default=".", metavar="FOLDER", help="default: the current one")
    add("--name", help="of the C function and its files (default: the Python function's)")
    add(
        "--target",
        dest="triple",
        help="x86_64 or aarch64, followed by -linux-gnu, -linux-musl, -linux-android or "
        "-apple-darwin (default: this machine's)",
    )
    add("--cpu", help="x86-64-v2 (the default), x86-64-v3, x86-64-v4, armv8-a or native")
    add("--threads", type=int, default=1, help="how many it may use (default: 1)")
    add("--library", choices=("static", "shared"), help="also make a library, with $AR or $CC")
    add(
        "--pass-weights",
        action="store_true",
        help="make captured arrays parameters, rather than embed them",
    )
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    from numfuse.backends.c.platforms import ExportError

    fast, arguments = load(options)
    own = options.target.rpartition(":")[2].rpartition(".")[2]
    with warnings.catch_warnings(action="ignore", category=HostCallWarning):  # It is refused below.
        lowered = fast.lower(*arguments)
    try:
        files = lowered.export_c(
            options.output,
            own if options.name is None else options.name,
            options.triple,
            cpu=options.cpu,
            threads=options.threads,
            library=options.library,
            embed_weights=not options.pass_weights,
        )
    except ExportError as error:
        raise UsageError("; ".join(filter(None, (error.message, error.hint)))) from None
    except OSError as error:
        raise UsageError(f"cannot write to {options.output}: {error.strerror}") from None
    print(*files, sep="\n")
    return 0
