"""Runs a list of named passes, over a graph or over a loop program.

Two settings show what each pass did. `NUMFUSE_DUMP=DIR` writes its result to a file, and
`NUMFUSE_VERIFY=1` checks that result. So

    run_passes("f", graph, [("capture", unchanged), ("hoist", hoist)], verify, to_text)

writes `f-PID-001-00-capture.txt` and `f-PID-001-01-hoist.txt`. If the second graph is malformed,
the error carries the note "after the pass `hoist` on `f`", and the file is there to read.
"""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeAlias, TypeVar

from numfuse.ir.types import GraphError

_IR = TypeVar("_IR")
Pass: TypeAlias = tuple[str, Callable[[_IR], _IR]]  # With nothing to do, it may return its input.
_runs = itertools.count(1)


def is_verifying() -> bool:
    return os.environ.get("NUMFUSE_VERIFY", "0") not in ("", "0")


def dump_directory() -> str:
    """Empty if nothing is to be written."""
    return os.path.expanduser(os.environ.get("NUMFUSE_DUMP", ""))


def unchanged(code: _IR) -> _IR:
    """As a pipeline's first pass, this has the input dumped and verified under its maker's name."""
    return code


def run_passes(
    function: str,
    code: _IR,
    passes: Iterable[Pass[_IR]],
    verify: Callable[[_IR], None],
    to_text: Callable[[_IR], str],
) -> _IR:
    """The dumps of one run sort together, in the order of the passes."""
    verified = None
    if directory := dump_directory():
        os.makedirs(directory, exist_ok=True)
        plain = re.sub(r"\W", "", function)[:100]
        stem = f"{plain}-{os.getpid()}-{next(_runs):03}"
    for number, (name, apply) in enumerate(passes):
        code = apply(code)
        if directory:
            Path(directory, f"{stem}-{number:02}-{name}.txt").write_text(to_text(code), "utf-8")
        if is_verifying() and code is not verified:
            try:
                verify(verified := code)
            except GraphError as error:
                error.add_note(f"after the pass `{name}` on `{function}`")
                raise
    return code
