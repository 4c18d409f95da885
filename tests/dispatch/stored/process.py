"""Runs the modules in a folder, compiled and plain, and prints what happened as JSON."""

import contextlib
import importlib
import io
import json
import logging
import os
import sys
import traceback
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
from harness import assert_same

import numfuse as nf

FOLDER = Path(sys.argv[1])
X = np.array([0.5, 1.5, -2.0, 3.0])


def install(name, version, source):
    """A module that has the name of a well-known library."""
    (FOLDER / f"{name}.py").write_text(f"__version__ = {version!r}\n{source}\n")
    os.utime(FOLDER / f"{name}.py", (1, 1))
    importlib.invalidate_caches()
    return importlib.import_module(name)


def outcome(function, module):
    """All that a caller could see of one call, and numfuse's own warnings."""
    arguments = getattr(module, "args", lambda: (X,))()
    with (
        warnings.catch_warnings(record=True, action="always") as issued,
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        try:
            result = function(*arguments)
        except Exception as error:
            last = traceback.extract_tb(error.__traceback__)[-1]
            result = type(error).__name__, str(error), last.name, last.lineno
    said = [(one.category.__name__, str(one.message), one.lineno) for one in issued]
    ours = [one for one in said if one[0] == "HostCallWarning"]
    changed = [one for one in arguments if isinstance(one, np.ndarray | dict)]
    observed = getattr(module, "observe", lambda: None)()
    return (result, changed, observed, output.getvalue(), [w for w in said if w not in ours]), ours


def run(name):
    module = importlib.import_module(name)
    options = {
        "backend": module.BACKEND,
        "strict": module.STRICT,
        **vars(module).get("options", {}),
    }
    fast = vars(module).get("fast") or nf.jit(module.f, **options)
    with contextlib.ExitStack() as stack:
        for (owner, attribute), value in vars(module).get("patches", {}).items():
            stack.enter_context(mock.patch.object(owner, attribute, value))
        log.truncate(log.seek(0))
        got, ours = outcome(fast, module)
        said = log.getvalue()
        try:
            assert_same(got, outcome(module.f, module)[0])
            fault = None
        except AssertionError as error:
            fault = repr(error)
    np.set_printoptions(legacy=False)
    counts = {word: said.count(f" is {word}\n") for word in ("captured", "loaded")}
    return {**counts, "fault": fault, "warnings": ours, "log": said}


if __name__ == "__main__":
    log = io.StringIO()
    logger = logging.getLogger("numfuse.dispatch.stored")
    logger.addHandler(logging.StreamHandler(log))
    logger.setLevel(logging.DEBUG)
    sys.path.insert(0, str(FOLDER))
    print(json.dumps([run(path.stem) for path in sorted(FOLDER.glob("case_*.py"))]))
