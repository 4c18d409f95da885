"""The `numfuse` command."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from numfuse import __version__, demo

_INTERRUPTED = 130  # What shells report for a command stopped by Ctrl-C.


def _demo(options: argparse.Namespace) -> int:
    return 0 if demo.run(demo.programs()) else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="numfuse",
        description="numfuse compiles ordinary NumPy functions to fused, threaded native code.",
        epilog="Exit status: 0 on success, 1 if a check fails, 2 for a wrong command line.",
    )
    parser.add_argument("--version", action="version", version=f"numfuse {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    commands.add_parser(
        "demo",
        help="compile a few programs, check them against NumPy and show the speed-ups",
        description="Compile a few built-in NumPy programs, check their answers against "
        "NumPy's, and print the time of each with and without numfuse. Downloads nothing.",
        epilog="Exit status: 1 if an answer differs from NumPy's.",
    ).set_defaults(run=_demo)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    options = _parser().parse_args(arguments)
    try:
        status: int = options.run(options)
    except KeyboardInterrupt:
        return _INTERRUPTED
    return status
