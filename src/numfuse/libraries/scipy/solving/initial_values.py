"""`solve_ivp`, whose explicit methods are native, and `odeint`."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import integrate

from numfuse.frontend.control.callees import quiet
from numfuse.frontend.control.subgraphs import spliced
from numfuse.frontend.control.subprograms import Compiled
from numfuse.frontend.host.expectations import ExpectedArray
from numfuse.frontend.trace import active, current
from numfuse.frontend.values import lowerings, structures
from numfuse.frontend.values.convert import fit, is_number, traced, value_of
from numfuse.frontend.values.mixed import promoted
from numfuse.frontend.values.tracers import NOTHING, fresh
from numfuse.ir import dims
from numfuse.ir.graph import Region, Value
from numfuse.libraries.numpy.operands import FLOAT64, static
from numfuse.libraries.scipy.solving import calls, dense_output, hosting
from numfuse.libraries.scipy.solving.calls import call
from numfuse.libraries.scipy.solving.dense_output import Flow
from numfuse.libraries.scipy.solving.hosting import reals
from numfuse.libraries.scipy.solving.intrinsics import leave_to_scipy_if
from numfuse.libraries.scipy.solving.polyfills import runge_kutta
from numfuse.libraries.scipy.solving.trajectories import SHARED_OPTIONS
from numfuse.ops import build
from numfuse.ops.slopes import order
from numfuse.transforms import implicit

_EXPLICIT, _STIFF = ("RK23", "RK45", "DOP853"), ("Radau", "BDF", "LSODA")
_OPTIONS = ("rtol", "atol", "max_step", "first_step")  # Of the explicit methods.
_COUNTS = ("nfev", "njev", "nlu", "status")


def _private(name: str) -> Any:
    return lowerings.imported("scipy.integrate._ivp", name)


def _tableau(method: str) -> runge_kutta.Tableau:
    cls = getattr(integrate, method)
    count, is_extended = cls.n_stages, method == "DOP853"
    rows = [*cls.A, cls.B, *(cls.A_EXTRA if is_extended else ())]
    weights = np.array([np.pad(one, (0, len(rows) - len(one))) for one in rows])
    nodes = np.concatenate([cls.C, [1], cls.C_EXTRA if is_extended else ()])
    errors, dense = ((cls.E5, cls.E3), cls.D) if is_extended else ((cls.E,), cls.P.T)
    control = tuple(_private(f"rk.{name}") for name in ("SAFETY", "MIN_FACTOR", "MAX_FACTOR"))
    arrays = structures.map_nested(
        traced if active() else np.array, (weights, nodes, errors, dense)
    )
    return runge_kutta.Tableau(count, *arrays, cls.error_estimator_order + 1, control)  # type: ignore[call-arg]


def _compare(method: str) -> tuple[Any, Any]:
    def field(t: float, y: Any) -> Any:
        return [y[1], 3 * (1 - y[0] ** 2) * y[1] - y[0] + t]

    def event(t: float, y: Any) -> Any:
        return y[0]

    event.terminal = 2  # type: ignore[attr-defined]
    y0, times = np.array([0.5, -2.0]), np.array([0.0, 0.4, 2.0, 29.0])
    ours = _explicit(field, 0.0, 30.0, y0, y0, method, times, True, (event,), False, (), {})
    theirs = integrate.solve_ivp(field, (0, 30), y0, method, times, True, event)
    parts: Any = (*ours["sol"], method == "DOP853")
    pieces, solution = dense_output.interpolants(*parts), theirs["sol"]
    fields = runge_kutta.dense_fields(parts[0], list(map(vars, pieces)), ("left", "right"))
    ours["sol"] = fields, call(runge_kutta.evaluate, *parts, times[:3])
    held = vars(solution) | {"interpolants": list(map(vars, solution.interpolants))}
    return ours, {**theirs, "sol": (held, solution(times[:3]))}


def _explicit(
    fun: Any, t0: Any, end: Any, y0: Any, y: Any, method: str, times: Any, is_dense: bool,
    events: Any, is_vectorised: bool, args: Any, options: Mapping[str, Any],
) -> dict[str, Any]:  # fmt: skip
    defaults = inspect.signature(getattr(integrate, method)).parameters
    settings = [options.get(name, defaults[name].default) for name in _OPTIONS]
    if times is not None:
        call(runge_kutta.check_times, times, t0, end)
    field = call(runge_kutta.field_of, fun, args, y.dtype, is_vectorised)
    watched = tuple(call(runge_kutta.event_of, event, args) for event in events or ())
    problem = (field, _tableau(method), t0, end, y0, y, times, watched, is_dense)
    fields = dict(call(runge_kutta.integrate, *problem, *settings))
    if events is None:
        fields["t_events"] = fields["y_events"] = None
    messages = (integrate.OdeSolver.TOO_SMALL_STEP, *map(_private("ivp.MESSAGES").get, (0, 1)))
    message = call(runge_kutta.message_of, fields["status"], messages)
    return fields | {"message": message, "success": fields["status"] >= 0}


def solve_ivp(
    fun: Any, t_span: Any, y0: Any, method: Any, t_eval: Any, dense_output: Any, events: Any,
    vectorized: Any, args: Any, **options: Any,
) -> Any:  # fmt: skip
    is_own = isinstance(method, type) and getattr(integrate, method.__name__, None) is method
    method = method.__name__ if is_own else method
    calls.require(type(method) is str and method in _EXPLICIT + _STIFF, f"`method={method!r}`")
    span = calls.numbers(t_span, "t_span", [1])
    calls.require(static(call(len, span)) == 2, "a `t_span` that is no pair")
    t0, end = (call(float, t_span[at]) for at in range(2))
    start = calls.numbers(y0, "y0", [1], "biufc" if method in _EXPLICIT else "biuf")
    y = call(np.asarray, start, complex if start.dtype.kind == "c" else float)
    times = None if t_eval is None else calls.numbers(t_eval, "t_eval", [1])
    events = (events,) if callable(events) else events
    calls.require(events is None or isinstance(events, tuple | list), "`events` of this type")
    args = () if args is None else args
    calls.require(not is_number(promoted(args)), "`args` that is no sequence")
    settings = (
        calls.flag(dense_output),
        events,
        calls.flag(vectorized),
        call(tuple, args),
        options,
    )
    problem = (fun, t0, end, y0, y, method, times, *settings)
    fields = _native(*problem) if method in _EXPLICIT else _stiff(*problem)
    return calls.record(_private("ivp.OdeResult"), **fields)


def _native(*problem: Any) -> dict[str, Any]:
    method, options = problem[5], problem[-1]
    for name in options:
        calls.require(name in _OPTIONS, f"`{name}=` for {method}")
    calls.require(not isinstance(options.get("rtol"), list | tuple), "`rtol` that is a sequence")
    calls.agrees(_compare, method)
    fields = _explicit(*problem)
    if parts := fields["sol"]:
        pieces = dense_output.Pieces(*parts, method == "DOP853")
        fields["sol"] = dense_output.solution_of(call(np.copy, parts[0]), pieces, ("left", "right"))
    return fields


def _flow(
    function: Compiled, swaps: bool, options: Mapping[str, Any], t0: Value, y0: Value
) -> Flow:
    """With `swaps`, the function takes the state first. SciPy converts its result to a slope."""

    def slope(t: Value, y: Value) -> list[Value]:
        (found,) = implicit.applied(quiet(function.region), *((y, t) if swaps else (t, y)))
        flat = build.reshape(build.cast(found, y.dtype), (found.type.size,))
        if found.type.size == 1:
            return [build.broadcast(flat, y.shape)]
        return [fit(flat, y.shape, "the function's result must have the size of the state")]

    shared = {name: options[name] for name in SHARED_OPTIONS if options.get(name) is not None}
    return Flow(implicit.region_of(slope, [t0, y0]), shared, t0, y0)


def _run_stiff(*args: Any, events: Any, **options: Any) -> dict[str, Any]:
    """Its arrays always have the same axes. Each event comes with its attributes."""
    for function, limit, direction in events or ():
        function.terminal, function.direction = 0 if limit == np.inf else limit, direction
    found = integrate.solve_ivp(*args, events=events and [one[0] for one in events], **options)
    size, solution = len(args[2]), found.sol
    return {
        "t": np.asarray(found.t),
        "y": np.reshape(found.y, (size, -1)),
        "sol": solution and (solution, solution.ts),
        "t_events": list(found.t_events or ()),
        "y_events": [np.reshape(states, (-1, size)) for states in found.y_events or ()],
        **{name: int(found[name]) for name in _COUNTS},
        "message": found.message,
    }


def _stiff(
    fun: Any, t0: Any, end: Any, y0: Any, y: Any, method: str, times: Any, is_dense: bool,
    events: Any, is_vectorised: bool, args: Any, options: Mapping[str, Any],
) -> dict[str, Any]:  # fmt: skip
    calls.agrees(_compare, "RK23")  # For the layout of the result, and of its dense output.
    shapes, options = [None, y.dims], {**options, "method": method}
    function = hosting.callback(call(runge_kutta.field_of, fun, args, float, is_vectorised), shapes)
    if callable(options.get("jac")):
        options["jac"] = hosting.callback(options["jac"], shapes, args)
    watched = [call(runge_kutta.event_of, event, args) for event in events or ()]
    watched = [(hosting.callback(one.function, shapes), *one[1:]) for one in watched]
    expected = {
        "t": ExpectedArray((None,), FLOAT64 if times is None else times.dtype),
        "y": reals(*y.dims, None),
        "sol": (NOTHING, reals(None)) if is_dense else None,
        "t_events": [reals(None)] * len(watched),
        "y_events": [reals(None, *y.dims)] * len(watched),
        **dict.fromkeys(_COUNTS, 0),
        "message": "",
    }
    given = (function, (t0, end), y)
    options |= {"t_eval": times, "dense_output": is_dense, "events": watched or None}
    found = hosting.solve("scipy.integrate.solve_ivp", _run_stiff, expected, *given, **options)
    leave_to_scipy_if(call(len, found["t"]) == 0, "an integration that reaches no time in `t_eval`")
    flow = _flow(function, False, options, value_of(t0, FLOAT64), y.value)
    if order.get():
        _differentiate(found, flow, [one[0] for one in watched], t0, end, times)
    if is_dense:
        flow.solution, knots = found["sol"]
        sides = ("left", "right") if method == "Radau" else ("right", "left")
        found["sol"] = dense_output.solution_of(knots, flow, sides)
    found["y_events"] = current().born([call(runge_kutta.as_listed, y) for y in found["y_events"]])
    if events is None:
        found["t_events"] = found["y_events"] = None
    return {**found, "success": found["status"] >= 0}


def _differentiate(found: Any, flow: Flow, events: Any, t0: Any, end: Any, times: Any) -> None:
    """Give the times and the states their derivatives. The steps between the ends stay put."""

    def follow(at: int, event: Region) -> None:
        t, y = found["t_events"][at].value, found["y_events"][at].value
        with spliced():
            levels = implicit.region_of(
                lambda t: [implicit.mapped(event, t, flow.states(t, y))], [t]
            )
            t = implicit.root_of_each(levels, t)
            y = flow.states(t, y)
        found["t_events"][at], found["y_events"][at] = fresh(t), fresh(y)

    def with_ends(t: Any) -> Any:
        stops = np.concatenate([np.zeros(0), *found["t_events"], np.ravel(traced(end))])
        last = np.where(stops == t[-1], stops, 0).sum() / np.maximum((stops == t[-1]).sum(), 1)
        places = call(np.arange, call(len, t))
        model = np.where(places == 0, t0, np.where(places == places[-1], last, t))
        return fresh(implicit.moving_as(t.value, model.value))

    for at, event in enumerate(events):
        follow(at, quiet(event.region))
    if found["sol"]:
        found["sol"] = found["sol"][0], with_ends(found["sol"][1])
    if times is None:
        found["t"] = with_ends(found["t"])
    else:
        found["t"] = times[: call(len, found["t"])].copy()
    t, rows = value_of(found["t"], FLOAT64), found["y"].T.value
    with spliced():
        rows = flow.states(t, fit(rows, (*t.shape, rows.shape[1]), ""))
    found["y"] = fresh(build.transpose(rows, (1, 0)))


def odeint(
    func: Any, y0: Any, t: Any, args: Any, tfirst: Any, full_output: Any, **options: Any
) -> Any:
    calls.require(isinstance(args, tuple), "`args` that is no tuple")
    y: Any = np.atleast_1d(calls.floats(y0, "y0", [0, 1]))
    times = calls.floats(t, "t", [1])
    tfirst, full_output = calls.flag(tfirst), calls.flag(full_output)
    shapes = [None, y.dims] if tfirst else [y.dims, None]
    function = hosting.callback(func, shapes, args)
    if options.get("Dfun") is not None:
        options["Dfun"] = hosting.callback(options["Dfun"], shapes, args)
    expected: Any = reals(*times.dims, *y.dims)
    if full_output:
        example = (lambda y, t: -y, [1.0], [0, 1, 2])
        sizes = {2: dims.maximum(times.dims[0] - 1, 0)}
        expected = (
            expected,
            hosting.rehearsed(integrate.odeint, sizes, *example, full_output=True)[1],
        )
    options |= {"tfirst": tfirst, "full_output": full_output}
    name = "scipy.integrate.odeint"
    found = hosting.solve(name, integrate.odeint, expected, function, y, times, **options)
    if not order.get():
        return found
    flow = _flow(function, not tfirst, options, times[0].value, y.value)
    at, states = times.value, (found[0] if full_output else found).value
    with spliced():
        states = flow.states(at, states)
    return (fresh(states), found[1]) if full_output else fresh(states)
