"""Learns about a function that stays in Python by capturing it apart, which runs no effect."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from numfuse.frontend.boundary.misses import Miss, leave_to_python
from numfuse.frontend.boundary.session import Invocation, session
from numfuse.frontend.boundary.signature import FlatInputs
from numfuse.frontend.containers.growth import Growth
from numfuse.frontend.host.expectations import ExpectedArray
from numfuse.frontend.trace import current, tracing
from numfuse.frontend.values import structures
from numfuse.frontend.values.convert import is_number
from numfuse.frontend.values.deconstruction import Deconstructor
from numfuse.frontend.values.reconstruction import Run
from numfuse.frontend.values.tracers import NOTHING, TracedArray, TracedScalar

_EXAMPLE_SIZE = 3


@dataclass
class Findings:
    expected: Any = NOTHING
    changed: list[Any] = field(default_factory=list)  # Among the stand-ins in the arguments.
    is_shared: bool = False  # Whether the result may hold an array that exists already.
    is_complete: bool = False


class _Examples(Deconstructor):
    """Builds real arguments like the traced ones, and remembers which stands for which."""

    def __init__(self) -> None:
        super().__init__()
        self.parts: list[tuple[Any, Callable[[Run], Any]]] = []

    def of(self, item: Any) -> Callable[[Run], Any]:
        rebuild = super().of(item)
        self.parts.append((item, rebuild))
        return rebuild

    def run(self) -> Run:
        arrays = []
        for value in self.values:
            shape = [n if isinstance(n, int) else _EXAMPLE_SIZE for n in value.shape]
            arrays.append(np.full(shape, _EXAMPLE_SIZE, value.dtype))
            if value.dtype == object:
                arrays[-1][()] = session().inputs.unboxed(value, _Unknown())
        return Run(arrays)


class _Unknown:
    """Belongs to numfuse, so a capture takes it for an opaque object."""


def _expected(result: Any, has_sizes: bool) -> Any:
    if isinstance(result, TracedArray):
        sizes = (n if isinstance(n, int) and has_sizes else None for n in result.dims)
        return ExpectedArray(tuple(sizes), result.dtype)
    if isinstance(result, TracedScalar) or is_number(result):
        cls = result.python_type if isinstance(result, TracedScalar) else type(result)
        # Python's number may have been promoted to NumPy's at a branch.
        return ExpectedArray((), np.dtype(cls), True) if issubclass(cls, np.generic) else cls()
    if type(result) in (tuple, dict) or (
        isinstance(result, tuple) and structures.is_container(result)
    ):
        layout, parts = structures.split(result)
        return structures.join(layout, [_expected(part, has_sizes) for part in parts])
    return None if result is None else NOTHING


def rehearse(name: str, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Findings:
    examples, findings, growth = _Examples(), Findings(), Growth()
    flat = FlatInputs()
    rebuild = examples.of((function, tuple(args), dict(kwargs)))
    run, is_static = examples.run(), _is_static(examples)
    touched: list[Any] = []

    def probe(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        result = current().call(function, *args, **kwargs)
        findings.expected = _expected(result, is_static and not session().inputs.specialised)
        cells = [leaf.cell for leaf in structures.nested(result) if isinstance(leaf, TracedArray)]
        cells += [link.other for cell in cells for link in cell.links]  # type: ignore[misc]
        findings.is_shared = any(cell in session().inputs.arrays for cell in cells)

    call = Invocation(flat, [(name, False)] * 4, (), touched, may_miss=True, has_snapshots=False)
    capture, refusal = session().capture, None
    with tracing(None), contextlib.suppress(Exception):
        for item in (probe, *rebuild(run)):
            flat.visit(item)
        try:
            capture(call, False, growth)
            findings.is_complete = True
        except Miss as miss:  # What it does, such as `np.seterr`, bears on its caller too.
            refusal = miss.refusal
    if refusal:
        leave_to_python(refusal)
    if not findings.is_complete:
        findings.expected = NOTHING
    stand_ins = {id(part(run)): item for item, part in examples.parts if _is_mutable(item)}
    changed = set(map(id, touched))
    for key, item in stand_ins.items():
        is_in_doubt = not findings.is_complete and isinstance(item, TracedArray) and item.writeable
        if is_in_doubt or key in changed:
            findings.changed.append(item)
    return findings


def _is_static(examples: Deconstructor) -> bool:
    return all(isinstance(size, int) for value in examples.values for size in value.shape)


def _is_mutable(item: Any) -> bool:
    is_container = structures.is_container(item) and structures.is_mutable(type(item))
    return is_container or isinstance(item, np.ndarray | TracedArray)
