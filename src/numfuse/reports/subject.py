"""What every report is about: a function, captured for one call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from numfuse.backends.protocol import Backend, Executable
from numfuse.frontend.boundary.fetchers import Scalar, Size
from numfuse.frontend.program import Program
from numfuse.ir.graph import Graph, Value
from numfuse.ir.types import Array


@dataclass(frozen=True)
class Subject:
    program: Program
    optimised: Graph
    backend: Backend
    fast_math: bool
    items: Sequence[Any]  # What the call's walk has visited. Empty if it is for any call.
    compile: Callable[[], Executable]
    as_text: Callable[[str], str]

    @functools.cached_property
    def graph(self) -> Graph:
        """What runs. A back end that shares a graph among devices gives one device's part."""
        split: Callable[[Graph], Graph] | None = getattr(self.backend, "per_device", None)
        return split(self.optimised) if split else self.optimised

    @property
    def is_shared(self) -> bool:
        return hasattr(self.backend, "per_device")

    @property
    def has_effects(self) -> bool:
        """Whether it calls back into Python, so that a second run could be noticed."""
        return any(node.calls_host for node in self.optimised.nodes)

    def scalars(self, graph: Graph) -> dict[Value, Array]:
        """The parameters that are numbers or the sizes of dynamic axes, as in this call."""
        pairs = zip(graph.parameters, self.program.fetchers if self.items else (), strict=False)
        return {
            value: fetch(self.items) for value, fetch in pairs if isinstance(fetch, Scalar | Size)
        }


def parameter_names(program: Program) -> dict[int, str]:
    """By position, as the user would write the array or the number that a parameter holds."""
    found = {}
    for at, (value, fetch) in enumerate(
        zip(program.graph.parameters, program.fetchers, strict=True)
    ):
        position = fetch.position if isinstance(fetch, Scalar) else program.positions.get(value)
        if position is not None:
            found[at] = program.names[position]
    return found
