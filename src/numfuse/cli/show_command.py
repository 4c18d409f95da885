"""`numfuse show`."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Iterator
from typing import Any

from numfuse.backends import registry
from numfuse.cli.targets import UsageError, add_target, load
from numfuse.errors import CaptureError
from numfuse.ir.types import GraphError

STATUSES = (
    "Exit status: 1 if numfuse refuses the function, and 2 if the file, the name or an argument "
    "is wrong."
)


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "show",
        help="explain what the compiler does with a function, or print one of its stages",
        description="Print which lines are fused into which kernels and why others are not, "
        "with the loops, copies and host calls. The function is not run.",
        epilog=f"Example: numfuse show model.py:f --arg 'float32[128,784]' --stage hlo. {STATUSES}",
    )
    add_target(parser)
    stages = ", ".join(["graph", "optimized", "stablehlo", *registry.STAGES])
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--stage", help=f"print the program at this stage instead: {stages}")
    instead.add_argument(
        "--costs", action="store_true", help="print each kernel's flops and bytes instead"
    )
    parser.set_defaults(run=_run)


@contextlib.contextmanager
def blaming_arguments(target: str) -> Iterator[None]:
    """What the function itself raises, as for shapes that do not fit, becomes one line."""
    try:
        yield
    except (CaptureError, GraphError, ImportError):
        raise
    except Exception as error:
        reason = " ".join(str(error).split())
        raise UsageError(
            f"{target} fails on these arguments: {type(error).__name__}: {reason}"
        ) from None


def _run(options: argparse.Namespace) -> int:
    fast, arguments = load(options)
    with blaming_arguments(options.target):
        lowered = fast.lower(*arguments)
    if options.stage is None:
        print(lowered.cost_analysis() if options.costs else fast.explain(*arguments))
        return 0
    try:
        print(lowered.as_text(options.stage).rstrip())
    except ValueError as error:
        raise UsageError(str(error)) from None
    return 0
