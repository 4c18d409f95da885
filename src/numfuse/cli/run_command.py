"""`numfuse run`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import numpy as np

import numfuse as nf
from numfuse.cli.targets import UsageError


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "run",
        help="run a StableHLO module on arrays from .npy files",
        description="Compile a StableHLO module, run it, and print or save its results.",
        epilog="Example: numfuse run model.mlir x.npy -o y.npy",
    )
    parser.add_argument("module", metavar="MODULE.mlir", help="StableHLO, as text or bytecode")
    parser.add_argument("arrays", nargs="*", metavar="ARG.npy", help="one for each parameter")
    parser.add_argument("--entry", default="main", help="the function to run (default: main)")
    parser.add_argument("--backend", default="cpu", help="where to run it (default: cpu)")
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help="save the result in a .npy file, or all results in a .npz file, and print nothing",
    )
    parser.set_defaults(run=_run)


def _array(file: str) -> Any:
    try:
        with open(file, "rb") as stream:
            array = np.lib.format.read_array(stream)
    except (ValueError, EOFError):
        raise UsageError(f"{file} is not a .npy file of numbers") from None
    # The format has no name for bfloat16, so `np.save` writes that as pairs of bytes.
    return array.view("bfloat16") if array.dtype == np.dtype("V2") else array


def _run(options: argparse.Namespace) -> int:
    from numfuse.api.importing import imported

    output = options.output
    if output and not output.endswith((".npy", ".npz")):
        raise UsageError(f"--output {output!r} must end in .npy or .npz")
    try:
        function = imported(Path(options.module).read_bytes(), options.entry, options.module)
        found = nf.jit(function, backend=options.backend)(*map(_array, options.arrays))
        _report(found if isinstance(found, tuple) else (found,), output)
    except OSError as error:
        raise UsageError(f"{error.filename}: {error.strerror}") from None
    except (TypeError, ValueError) as error:
        raise UsageError(getattr(error, "message", str(error))) from None
    return 0


def _report(results: tuple[Any, ...], output: str | None) -> None:
    if not output:
        for at, result in enumerate(results):
            print(f"result{at}: {result.dtype}{list(result.shape)}\n{result}")
    elif output.endswith(".npz"):
        np.savez(output, **{f"result{at}": result for at, result in enumerate(results)})
    elif len(results) == 1:
        np.save(output, results[0])
    else:
        raise UsageError(f"there are {len(results)} results, so --output needs a .npz file")
