"""The function that a command works on, and its arguments."""

from __future__ import annotations

import argparse
import ast
import functools
import importlib.util
import inspect
import re
import sys
from pathlib import Path
from typing import Any

import numpy as np

import numfuse as nf
from numfuse.frontend.control.raising import raised_at
from numfuse.frontend.origins import user_location
from numfuse.ir.types import DTYPES, Array
from numfuse.reports.wording import short

_ARRAY = re.compile(r"(\w+)\[(.*)\]")
_EXAMPLE_SIZE = 8  # Of a named axis that is given none.


class UsageError(Exception):
    """A wrong command line, in one line."""


def one_line(error: Exception) -> str:
    """With the user's line that raised it, if one did."""
    where = raised_at(error)
    place = "" if where == user_location() else f" ({short(where)})"
    return f"{type(error).__name__}: {' '.join(str(error).split())}{place}"


def thread_count() -> int:
    from numfuse.backends.codegen.runtime import pool  # It loads LLVM.

    try:
        return pool.thread_count()
    except ValueError as error:
        raise UsageError(str(error)) from None


def add_target(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="FILE.py:NAME", help="the function, compiled or not")
    parser.add_argument(
        "--arg",
        action="append",
        default=[],
        metavar="ARG",
        help="the next argument: a type such as 'float32[128,784]' or 'float32[batch=128,784]', "
        "a .npy file, or a Python literal such as 0.5",
    )


def load(options: argparse.Namespace, **settings: Any) -> tuple[Any, list[Any]]:
    """The function under `jit`, and its arguments. A type gives an `ArraySpec`."""
    from numfuse.api.jit import Jitted
    from numfuse.dispatch.options import positional_names

    parsed = list(map(_argument, options.arg))
    arguments = [argument for argument, _ in parsed]
    function = _function(options.target)
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError as error:
        raise UsageError(f"{options.target} does not take these --arg options: {error}") from None
    except ValueError:  # A built-in function may have no signature.
        pass
    names, rest = positional_names(function)
    pairs = zip([*names, *[rest] * len(parsed)], parsed, strict=False)
    dynamic = {name: axes for name, (_, axes) in pairs if axes}
    try:
        if isinstance(function, Jitted):
            fast = function._with(dynamic_axes={**function._options.dynamic, **dynamic}, **settings)
        else:
            fast = nf.jit(function, dynamic_axes=dynamic, **settings)
        fast._options.dynamic_arrays(fast._named(arguments, {}))
    except ValueError as error:
        raise UsageError(str(error)) from None
    return fast, arguments


def _function(target: str) -> Any:
    file, _, name = target.rpartition(":")
    if not file or not name:
        raise UsageError(f"{target!r} is not FILE.py:NAME")
    path = Path(file)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    if not path.is_file() or not spec or not spec.loader:
        raise UsageError(f"there is no Python file {file!r}")
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(spec.name, module)
    sys.path.insert(0, str(path.resolve().parent))  # As when Python runs the file.
    try:
        spec.loader.exec_module(module)
    except SystemExit:
        hint = 'put what it does as a script under `if __name__ == "__main__":`'
        raise UsageError(f"{file} exits when it is imported: {hint}") from None
    except Exception as error:
        raise UsageError(f"{file} failed to load: {one_line(error)}") from None
    try:
        function = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise UsageError(f"{file} defines no {name!r}") from None
    if not callable(function):
        raise UsageError(f"{name!r} in {file} is not a function")
    return function


def _argument(text: str) -> tuple[Any, dict[int, str]]:
    """Its value, and the names of its dynamic axes."""
    if text.endswith(".npy"):
        return _stored(text), {}
    try:
        if not (match := _ARRAY.fullmatch(text.strip())):
            return ast.literal_eval(text), {}
        sizes = match[2].strip().removesuffix(",")
        axes = [_axis(part.strip()) for part in sizes.split(",") if sizes]
        if np.dtype(match[1]) not in DTYPES:
            raise TypeError(match[1])
    except (TypeError, ValueError, SyntaxError):
        raise UsageError(
            f"--arg {text!r} is not a type such as 'float32[128,784]', a .npy file or a literal"
        ) from None
    labels = {at: label for at, (label, _) in enumerate(axes) if label}
    return nf.ArraySpec([size for _, size in axes], match[1]), labels


def _stored(file: str) -> Array:
    try:
        with open(file, "rb") as stream:
            array: Array = np.lib.format.read_array(stream)
    except OSError as error:
        raise UsageError(f"--arg {file!r}: {error.strerror}") from None
    except ValueError:
        raise UsageError(f"--arg {file!r} is not an array of numbers saved by `np.save`") from None
    if array.dtype.newbyteorder("=") not in DTYPES:
        raise UsageError(f"--arg {file!r} has dtype {array.dtype}, which cannot be compiled")
    return array


def _axis(text: str) -> tuple[str, int]:
    label, size = (text, str(_EXAMPLE_SIZE)) if text.isidentifier() else text.rpartition("=")[::2]
    if not size.isdecimal() or (label and not label.isidentifier()):
        raise ValueError(text)
    return label, int(size)
