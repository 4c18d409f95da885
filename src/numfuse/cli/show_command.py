"""`numfuse show`."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from numfuse.backends import registry
from numfuse.cli.targets import UsageError, add_target, load, one_line, thread_count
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
        "with the loops, copies and host calls. The function is not run, so of its graph breaks "
        "only the first is shown: `profile` shows them all. --stage and --costs need one whole "
        "graph.",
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
    thread_count()  # A wrong setting is no fault of the arguments.
    try:
        yield
    except (CaptureError, GraphError, ImportError):
        raise
    except Exception as error:
        raise UsageError(f"{target} fails on these arguments: {one_line(error)}") from None


def _text(options: argparse.Namespace) -> str:
    fast, arguments = load(options)
    with blaming_arguments(options.target):
        if options.stage is None and not options.costs:
            return str(fast.explain(*arguments))
        lowered = fast.lower(*arguments)
    if options.costs:
        return str(lowered.cost_analysis())
    try:
        return str(lowered.as_text(options.stage)).rstrip()
    except ValueError as error:
        raise UsageError(str(error)) from None


def _run(options: argparse.Namespace) -> int:
    text = _text(options)
    try:
        print(text, flush=True)
    except BrokenPipeError:  # A reader such as `head` has had enough. Python flushes again on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0
