"""The `numfuse` command. Each `*_command` module here adds its own parser."""

from __future__ import annotations

import argparse
import importlib
import pkgutil
import sys
from collections.abc import Sequence

from numfuse import __version__
from numfuse.cli.targets import UsageError
from numfuse.errors import CaptureError

__all__ = ["main"]
_INTERRUPTED = 130  # What shells report for a command stopped by Ctrl-C.


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="numfuse",
        description="numfuse compiles ordinary NumPy functions to fused, threaded native code.",
        epilog="Exit status: 0 on success, 1 if a function is refused or a check fails, "
        "2 for a wrong command line.",
    )
    parser.add_argument("--version", action="version", version=f"numfuse {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in pkgutil.iter_modules(__path__):
        if module.name.endswith("_command"):
            importlib.import_module(f"{__name__}.{module.name}").add_parser(commands)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    options = _parser().parse_args(arguments)
    try:
        status: int = options.run(options)
    except (UsageError, CaptureError, ImportError) as error:
        print(f"numfuse: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    return status
