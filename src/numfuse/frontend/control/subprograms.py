"""Hands a compiled callback to a host call.

`odeint(lambda y, t: -rate * y, start, times)` stays in SciPy, but its callback need not be Python.
The callback is captured as a region, which takes what it closes over, here `rate`, before its own
arguments. That *subprogram* is compiled apart when it is first called. The host call has `rate` as
an operand, and gives SciPy the subprogram with that bound.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any, ClassVar

from numfuse.frontend import visits
from numfuse.frontend.control.subgraphs import spliced
from numfuse.frontend.trace import active
from numfuse.frontend.values.convert import fit, value_of
from numfuse.frontend.values.deconstruction import Deconstructor
from numfuse.frontend.values.reconstruction import Applied, Rebuild
from numfuse.frontend.values.structures import Standin
from numfuse.frontend.values.tracers import TracedScalar, fresh
from numfuse.ir.graph import Region, Value
from numfuse.ir.rewrite import Cloner
from numfuse.ir.types import Array
from numfuse.ops.control import calls
from numfuse.transforms.implicit import frozen

_MISFIT = "a solver called its function with an array of another shape than it started from"


@dataclass(eq=False)
class Subprogram:
    """A region with no free values. Several results are returned as a tuple."""

    jit: ClassVar[Callable[[Any], Any]]  # `api.subprograms` sets it.

    region: Region
    gives_python_numbers: bool = False

    @staticmethod
    def of(region: Region, gives_python_numbers: bool = False) -> tuple[Subprogram, list[Value]]:
        """With the values that it must be given first."""
        captured = calls.inputs_for(region.free_values())
        return Subprogram(calls.close(region, captured), gives_python_numbers), captured

    @functools.cached_property
    def _compiled(self) -> Any:
        def callback(*arguments: Any) -> Any:
            return self._inlined(arguments)

        return Subprogram.jit(callback)

    def _inlined(self, arguments: Sequence[Any]) -> Any:
        assert active()
        visits.object_to("it is a part of another program")
        cloner = Cloner()
        for parameter, argument in zip(self.region.parameters, arguments, strict=True):
            value = fit(
                value_of(argument, parameter.dtype), cloner.type(parameter.type).shape, _MISFIT
            )
            cloner.adopt([parameter], [value])
        with spliced():
            cloner.run(self.region.nodes)
        results = [
            fresh(value) if value.ndim else TracedScalar(value, self.gives_python_numbers)
            for value in cloner.values(self.region.results)
        ]
        return tuple(results) if len(results) > 1 else results[0]

    def __call__(self, *captured: Array) -> Any:
        """The callback, for one run of the host call."""
        return functools.partial(self._compiled, *map(_number_or_array, captured))


def _number_or_array(array: Array) -> Any:
    return array if array.ndim else array[()]


class Compiled(Standin):
    """Among the arguments of `call_host`, it stands for a region as a Python callable."""

    python_type = FunctionType

    def __init__(self, region: Region, gives_python_numbers: bool = False) -> None:
        self.region = region
        self.subprogram, captured = Subprogram.of(region, gives_python_numbers)
        self.captured = list(map(frozen, captured))  # A derivative goes around the host call.

    def deconstruct(self, deconstructor: Deconstructor) -> Rebuild:
        return Applied(self.subprogram, list(map(deconstructor.operand, self.captured)))
