"""NumPy's floating-point error modes, as they stand around a compiled call."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from numfuse.backends.protocol import Executable
from numfuse.errors import CaptureError
from numfuse.frontend.boundary.signature import FlatInputs, Kind, kind_of, parts_of
from numfuse.frontend.boundary.sources import Global
from numfuse.frontend.program import Program
from numfuse.frontend.python.error_modes import QUIET
from numfuse.frontend.trace import refuse
from numfuse.ir.devices import DeviceArray
from numfuse.ir.types import Array, is_bfloat16

# For each kind of error: what it leaves in a result, and a division that commits it.
_SYMPTOMS: dict[str, tuple[Any, str, tuple[float, float]]] = {
    "divide": (np.isinf, "an infinity", (1.0, 0.0)),
    "over": (np.isinf, "an infinity", (1e300, 1e-300)),
    "invalid": (np.isnan, "a NaN", (0.0, 0.0)),
}


def are_quiet() -> bool:
    """Whether every mode is "ignore" or "warn", so that compiled code need not detect errors."""
    return QUIET.issuperset(np.geterr().values())


def refusal() -> CaptureError:
    loud = (f"{error}={mode!r}" for error, mode in np.geterr().items() if mode not in QUIET)
    return refuse(
        f"NumPy's error modes are {', '.join(loud)}, and compiled code detects no floating-point "
        "errors",
        'call it inside `np.errstate(all="ignore")`, and test its result with `np.isfinite`',
    )


def run_checked(program: Program, executable: Executable, flat: FlatInputs) -> Any:
    """Run a whole graph, and treat a NaN or an infinity that it leaves as the modes say."""
    modes: dict[str, Any] = dict(np.geterr())
    before = _held(program, flat)
    result = program.run(executable, flat.items)
    arrays = list(_left_by(program, flat, before, result))
    with np.errstate(all="ignore"):  # Testing a signalling NaN may count as an error.
        arrays = [array for array in arrays if not np.isfinite(array).all()]
        found = {test: any(test(array).any() for array in arrays) for test in (np.isinf, np.isnan)}
    errors = [e for e, (test, _, _) in _SYMPTOMS.items() if found[test] and modes[e] not in QUIET]
    for error in errors:
        if modes[error] == "raise":
            raise FloatingPointError(
                f"a result of `{program.graph.name}` holds {_SYMPTOMS[error][1]}, which NumPy's "
                f"error mode {error}='raise' forbids"
            )
    # NumPy knows how to call, print and log. An infinity is reported once, whatever its cause.
    for operands in {_SYMPTOMS[e][0]: _SYMPTOMS[e][2] for e in errors[::-1]}.values():
        np.divide(*operands)
    return result


def _held(program: Program, flat: FlatInputs) -> list[Any]:
    """What the globals and the containers that a program reads hold now."""
    sources = (source for source, _ in program.guards.reads)
    held = [source.read(()) for source in sources if isinstance(source, Global)]
    return held + [part for at in flat.first.values() for part in parts_of(flat.items[at])]


def _left_by(program: Program, flat: FlatInputs, before: list[Any], result: Any) -> Iterator[Array]:
    """The floats that a call has returned, written, or stored in what it was given."""
    given, stored = set(map(id, (*flat.items, *before))), _held(program, flat)
    pending = [result, *(flat.items[at] for at in program.written)]
    pending += [item for item in stored if id(item) not in given]
    seen: dict[int, Any] = {}
    while pending:
        if id(item := pending.pop()) in seen:
            continue
        seen[id(item)] = item
        kind = kind_of(item)
        if kind in (Kind.ARRAY, Kind.SCALAR):
            array = np.asarray(item.to_numpy() if isinstance(item, DeviceArray) else item)
            if array.dtype.kind in "fc" or is_bfloat16(array.dtype):
                yield array
        elif kind is Kind.CONTAINER and not getattr(type(item), "holds_residuals", False):
            pending += parts_of(item)
