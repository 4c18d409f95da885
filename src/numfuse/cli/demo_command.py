"""`numfuse demo`."""

from __future__ import annotations

import argparse
from typing import Any

from numfuse import demo


def add_parser(commands: Any) -> None:
    commands.add_parser(
        "demo",
        help="compile a few programs, check them against NumPy and show the speed-ups",
        description="Compile a few built-in NumPy programs, check their answers against "
        "NumPy's, and print the time of each with and without numfuse. Downloads nothing.",
        epilog="Exit status: 1 if an answer differs from NumPy's.",
    ).set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    return 0 if demo.run(demo.programs()) else 1
