"""The derivatives of an ODE that SciPy solves, from its sensitivity equations.

Along one direction of the start and of the parameters, the state's derivative `v` obeys
`v' = jvp(f)(y, p)(v, dp)`. That is solved beside `y`, by the same method and tolerances.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import integrate

from numfuse.ir.graph import Region, Value
from numfuse.ir.types import ArrayType
from numfuse.libraries.scipy.solving import hosting
from numfuse.ops import build
from numfuse.ops.control.calls import close, inputs_for
from numfuse.ops.tables import Tangents
from numfuse.ops.tools import fit, scale, total
from numfuse.transforms import implicit
from numfuse.transforms.sensitivities import by_columns, with_rule

# The options that hold for the larger system too.
SHARED_OPTIONS = ("method", "rtol", "atol", "max_step", "hmax", "tcrit", "mxstep")
_STEPS_FACTOR, _USUAL_STEPS = 20, 500  # The larger system may need more steps between two times.


def _states(
    options: Mapping[str, Any], field: Any, t0: Any, y0: Any, times: Any, **more: Any
) -> Any:
    """At any times, in any order. Those that the solver does not reach have NaN."""
    options = {**options, **more}
    for name in ("rtol", "atol"):
        if np.ndim(options.get(name, 0)):
            options[name] = np.resize(options[name], len(y0))
    if "method" not in options:
        options["mxstep"] = _STEPS_FACTOR * int(options.get("mxstep") or _USUAL_STEPS)
    states = np.where((times == t0)[:, None], y0, np.nan)
    for sign in (1, -1):
        is_ahead = sign * times > sign * t0
        if not is_ahead.any():
            continue
        wanted, places = np.unique(sign * times[is_ahead], return_inverse=True)
        wanted, found = sign * wanted, np.full((len(wanted), len(y0)), np.nan)
        if "method" in options:
            path = integrate.solve_ivp(field, (t0, wanted[-1]), y0, t_eval=wanted, **options)
            found[: len(path.t)] = np.transpose(path.y).reshape(-1, len(y0))
        else:
            found = integrate.odeint(field, y0, np.append(t0, wanted), tfirst=True, **options)[1:]
        states[is_ahead] = found[places]
    return states


def trajectory(
    field: Region,
    options: Mapping[str, Any],
    arguments: Mapping[str, Value],
    states: Value | None = None,
) -> Value:
    """A row for each time. It is computed here unless its `states` are given.

    `field` maps `(t, y)` to the slope. The `arguments` begin with `t0`, `y0` and `times`.
    """
    captured, names = inputs_for(field.free_values()), list(arguments)
    closed = close(field, captured)

    def rule(states: Value, operands: Sequence[Value], tangents: Tangents) -> Value | None:
        given, held = dict(zip(names, operands, strict=False)), operands[len(names) :]
        (t0, y0, times), size = operands[:3], operands[1].shape[0]

        def slope(t: Value, y: Value) -> list[Value]:
            return implicit.applied(closed, *held, t, y)

        def column(direction: Tangents) -> Value:
            delay, shift, *moves = direction
            lag = delay and build.multiply(build.multiply(slope(t0, y0)[0], delay), -1)
            start = build.concatenate([y0, total(shift, lag) or build.zeros(y0.type)], 0)

            def both(t: Value, pair: Value) -> list[Value]:
                y, v = (build.slice_axis(pair, 0, at, size) for at in (0, size))
                moved = implicit.pushed(closed, [*held, t, y], [*moves, None, v])
                return [build.concatenate([*slope(t, y), *moved], 0)]

            pairs = trajectory(
                implicit.region_of(both, [t0, start]), options, given | {"y0": start}
            )
            return build.slice_axis(pairs, 1, size, size)

        moves = [*tangents[:2], *tangents[len(names) :]]
        found = by_columns(states, [t0, y0, *held], moves, column)
        if not (delays := tangents[2]):
            return found
        slopes = implicit.mapped(implicit.region_of(slope, [t0, y0]), times, states)
        return total(found, scale(build.broadcast(delays, states.shape, [0]), slopes))

    shape = (*arguments["times"].shape, *arguments["y0"].shape)
    if states is None:
        solver, type = functools.partial(_states, options), ArrayType(shape, arguments["y0"].dtype)
        states = hosting.solve_again("a sensitivity equation", solver, type, field, arguments)
    return with_rule(fit(states, shape), [*arguments.values(), *captured], rule)
