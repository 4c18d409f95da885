"""`numfuse profile`."""

from __future__ import annotations

import argparse
from typing import Any

import numpy as np

import numfuse as nf
from numfuse.cli.show_command import STATUSES, blaming_arguments
from numfuse.cli.targets import UsageError, add_target, load


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "profile",
        help="time each kernel and source line of a function",
        description="Run a function, and print where its time goes: which lines are native, which "
        "run in Python, and why. An argument that is given as "
        "a type is filled at random: floats from 0 to 1, and integers and bools with 0 or 1. Use "
        "a .npy file where the time depends on the data.",
        epilog="Example: numfuse profile model.py:f --arg 'float32[128,784]' --html f.html. "
        + STATUSES,
    )
    add_target(parser)
    parser.add_argument("--html", metavar="FILE", help="also write a page (the `report` extra)")
    parser.add_argument("--trace", metavar="FILE", help="also write a Chrome trace, for Perfetto")
    parser.set_defaults(run=_run)


def _filled(argument: Any, random: np.random.Generator) -> Any:
    if not isinstance(argument, nf.ArraySpec):
        return argument
    if argument.dtype.kind in "biu":
        return random.integers(2, size=argument.shape, dtype=argument.dtype)
    return random.random(argument.shape, np.float32).astype(argument.dtype, copy=False)


def _run(options: argparse.Namespace) -> int:
    fast, arguments = load(options)
    random = np.random.default_rng(0)
    with blaming_arguments(options.target):
        profile = nf.profile(fast, *(_filled(argument, random) for argument in arguments))
    print(profile, flush=True)
    for path, write in ((options.trace, profile.to_chrome_trace), (options.html, profile.to_html)):
        if path:
            try:
                print(f"wrote {write(path)}")
            except OSError as error:
                raise UsageError(f"cannot write {path}: {error.strerror}") from None
    return 0
