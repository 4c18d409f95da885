"""A function cut loose from Python, as it is exported."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from numfuse.ir.graph import Graph


class Role(enum.Enum):
    SIZE = enum.auto()  # An int64 scalar: the length of a dynamic axis, named by its label.
    ARRAY = enum.auto()  # It may have no axes.
    NUMBER = enum.auto()  # A Python or NumPy scalar.
    CAPTURED = enum.auto()  # An array from a global, a closure or `self`.


@dataclass(frozen=True)
class Port:
    name: str  # As the user would write it, such as `params['w']`.
    role: Role


@dataclass(frozen=True)
class Standalone:
    """The parameters are the sizes, the arguments' leaves in order, then the captured arrays.

    The results are the leaves of the function's result, then the parameters that it writes.
    """

    graph: Graph
    parameters: Sequence[Port]
    results: Sequence[str]  # The names of the leaves alone, such as `result[0]`.
    fixed: Mapping[str, object]  # The arguments whose values are compiled in.
    doc: str
    fast_math: bool
