"""`OdeSolution`, whose list of interpolants is a stand-in until it leaves compiled code."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

from scipy import integrate

from numfuse.frontend.control.subgraphs import spliced
from numfuse.frontend.host.callbacks import call_host
from numfuse.frontend.host.effects import Effect
from numfuse.frontend.trace import current
from numfuse.frontend.values import structures
from numfuse.frontend.values.convert import asarray, value_of
from numfuse.frontend.values.deconstruction import Deconstructor
from numfuse.frontend.values.lowerings import Unlowered
from numfuse.frontend.values.reconstruction import Applied, Rebuild
from numfuse.frontend.values.structures import Standin
from numfuse.frontend.values.tracers import fresh
from numfuse.ir.graph import Region, Value
from numfuse.libraries.numpy.operands import FLOAT64
from numfuse.libraries.scipy.solving import hosting
from numfuse.libraries.scipy.solving.intrinsics import constant
from numfuse.libraries.scipy.solving.polyfills import runge_kutta
from numfuse.libraries.scipy.solving.trajectories import trajectory
from numfuse.ops import build
from numfuse.ops.control.calls import close, inputs_for
from numfuse.ops.slopes import order
from numfuse.transforms import implicit


def interpolants(knots: Any, states: Any, pieces: Any, end: Any, alternates: bool) -> list[Any]:
    """SciPy's own objects."""
    from scipy.integrate._ivp import base, rk

    def made(start: Any, stop: Any, y: Any, piece: Any) -> Any:
        if start == stop:
            return base.ConstantDenseOutput(start, float(stop), y)
        if alternates:
            return rk.Dop853DenseOutput(start, stop, y, piece)
        return rk.RkDenseOutput(start, stop, y, piece.T)

    return list(map(made, [float(knots[0]), *knots[1:]], [*knots[1:-1], end], states, pieces))


class Pieces(Standin):
    """Those of a native method: the arguments of `interpolants`."""

    python_type = list

    def __init__(self, *parts: Any) -> None:
        self.parts = parts

    def deconstruct(self, deconstructor: Deconstructor) -> Rebuild:
        return Applied(interpolants, list(map(deconstructor.of, self.parts)))

    def as_array(self) -> Any:
        raise Unlowered

    def at(self, t: Any) -> Any:
        return current().call(runge_kutta.evaluate, *self.parts, t)


class Flow(Standin):
    """An ODE that SciPy has solved. As the interpolants, it has those of SciPy's `solution`."""

    python_type = list

    def __init__(self, field: Region, options: Mapping[str, Any], t0: Value, y0: Value) -> None:
        fixed, varying = hosting.split_options(options)
        captured = inputs_for(field.free_values())
        self.field, self.options, self.solution = close(field, captured), fixed, None
        # As tracers, these can cross a join.
        self.held = tuple(map(fresh, captured))
        self.arguments = {name: fresh(one) for name, one in {"t0": t0, "y0": y0, **varying}.items()}

    def deconstruct(self, deconstructor: Deconstructor) -> Rebuild:
        return Applied(getattr, [deconstructor.of(one) for one in (self.solution, "interpolants")])

    def as_array(self) -> Any:
        raise Unlowered

    def states(self, times: Value, states: Value) -> Value:
        """The given rows, with their derivatives."""
        (t0, y0, *more), held = (one.value for one in self.arguments.values()), self.held
        names, values = list(self.arguments)[2:], [one.value for one in held]
        field = implicit.region_of(lambda *x: implicit.applied(self.field, *values, *x), [t0, y0])
        given = {"t0": t0, "y0": y0, "times": times, **dict(zip(names, more, strict=True))}
        return trajectory(field, self.options, given, states)

    def at(self, t: Any) -> Any:
        times, size = build.reshape(value_of(t, FLOAT64), t.dims or (1,)), self.arguments["y0"].dims
        given, expected = (
            (self.solution, constant(fresh(times))),
            hosting.reals(*size, *times.shape),
        )
        rows = call_host(
            "OdeSolution", operator.call, given, {}, expected, (), Effect.PURE, True
        ).T.value
        with spliced():
            rows = self.states(times, rows) if order.get() else rows
        return fresh(build.reshape(build.transpose(rows, (1, 0)), (*size, *t.dims)))


def solution_of(knots: Any, pieces: Pieces | Flow, sides: tuple[str, str]) -> Any:
    fields = current().call(runge_kutta.dense_fields, knots, current().born(pieces), sides)
    layout = structures.Layout(integrate.OdeSolution, 0, tuple(fields))
    return current().born(structures.join(layout, list(fields.values())))


def evaluate(solution: Any, t: Any) -> Any:
    pieces = current().call(getattr, solution, "interpolants")
    if not isinstance(pieces, Pieces | Flow) or (t := asarray(t)).ndim > 1 or t.dtype.kind == "c":
        raise Unlowered
    return pieces.at(t)
