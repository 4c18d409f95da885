"""Embedded Runge-Kutta methods with adaptive steps, dense output and events.

One loop tries a step, and either shrinks it or takes it. A derivative goes through the steps that
were taken, and holds their sizes constant. The time of an event is differentiated as a root.

A system at rest has no error, so its steps grow tenfold, though its derivative may be moving. So a
derivative takes such a step again in short parts, which the result does not list or count.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from numfuse.libraries.scipy.solving.intrinsics import (
    constant,
    held_at_zero,
    is_differentiated,
    leave_to_scipy_if,
    root_of,
    warn,
)
from numfuse.libraries.scipy.solving.polyfills.zeros import EPSILON, as_number, brent

FAILED, FINISHED, STOPPED, RUNNING = -1, 0, 1, 2
_PARTS_AT_REST = 256  # Of the whole span.


class Tableau(NamedTuple):
    """Row `s` of `weights` makes the state for stage `s`, at the fraction `nodes[s]` of the step.

    Row `stages` makes the new state. Any later ones are for dense output alone.
    """

    stages: int
    weights: Any
    nodes: Any
    errors: Any  # One row, or for DOP853 one of fifth order and one of third.
    dense: Any  # The rows of a piece's coefficients. DOP853 has three more ahead of them.
    order: int  # Of the error's estimate, plus one.
    control: tuple[float, float, float]  # The safety factor, and the limits on a step's growth.


class Event(NamedTuple):
    function: Any
    limit: Any  # How often it may occur before it ends the integration.
    direction: Any


def event_of(function: Any, args: Any) -> Event:
    limit = getattr(function, "terminal", None)
    if limit is None or limit == 0:
        limit = math.inf
    elif limit < 0 or int(limit) != limit:
        raise ValueError(
            "The `terminal` attribute of each event must be a boolean or positive integer."
        )
    direction = float(getattr(function, "direction", 0))
    return Event(lambda t, y: as_number(function(t, y, *args)), float(limit), direction)


def field_of(function: Any, args: Any, dtype: Any, is_vectorised: bool) -> Any:
    if is_vectorised:
        return lambda t, y: np.asarray(function(t, y[:, None], *args), dtype).ravel()
    return lambda t, y: np.asarray(function(t, y, *args), dtype)


def check_times(times: Any, t0: Any, end: Any) -> None:
    if np.any(times < min(t0, end)) or np.any(times > max(t0, end)):
        raise ValueError("Values in `t_eval` are not within `t_span`.")
    gaps = np.diff(times)
    if (end > t0 and np.any(gaps <= 0)) or (end < t0 and np.any(gaps >= 0)):
        raise ValueError("Values in `t_eval` are not properly sorted.")


def _checked_tolerances(y: Any, rtol: Any, atol: Any, max_step: Any) -> Any:
    leave_to_scipy_if(len(y) == 0, "a state with no elements")
    if not np.isfinite(y).all():
        raise ValueError("All components of the initial state `y0` must be finite.")
    if max_step <= 0:
        raise ValueError("`max_step` must be positive.")
    if np.any(rtol < 100 * EPSILON):
        remedy = f"Setting `rtol = np.maximum(rtol, {100 * EPSILON})`."
        warn(f"At least one element of `rtol` is too small. {remedy}", UserWarning, "a tiny `rtol`")
    atol = np.asarray(atol)
    if atol.ndim > 0 and atol.shape != y.shape:
        raise ValueError("`atol` has wrong shape.")
    if np.any(atol < 0):
        raise ValueError("`atol` must be positive.")
    return np.maximum(rtol, 100 * EPSILON), atol


def _squares(x: Any) -> Any:
    return np.sum(x.real**2 + x.imag**2 if np.iscomplexobj(x) else x * x)


def _rms(x: Any) -> Any:
    return np.sqrt(_squares(x)) / np.sqrt(x.size)


def _first_size(field: Any, t: Any, y: Any, f: Any, span: Any, scale: Any, order: int) -> Any:
    """From one Euler step, as in Hairer, Norsett and Wanner, section II.4."""
    if span == 0:
        return np.float64(0)
    size, speed = _rms(y / scale), _rms(f / scale)
    trial = np.float64(1e-6) if size < 1e-5 or speed < 1e-5 else 0.01 * size / speed
    trial = min(trial, abs(span))
    h = trial * np.sign(span)
    bend = _rms((field(t + h, y + h * f) - f) / scale) / trial
    if speed <= 1e-15 and bend <= 1e-15:
        allowed = max(np.float64(1e-6), trial * 1e-3)
    else:
        allowed = (0.01 / max(speed, bend)) ** (1 / order)
    return min(100 * trial, allowed, abs(span))


def _combined(weights: Any, rows: Any) -> Any:
    return np.sum(weights[:, None] * rows, axis=0)


def _run_stages(
    field: Any, tableau: Tableau, slopes: Any, stages: Any, t: Any, y: Any, h: Any
) -> Any:
    """Fills those rows of `slopes`. Returns the last stage's state, and its slope."""
    state, slope = y, y
    for stage in stages:
        state = y + _combined(tableau.weights[stage, :stage], slopes[:stage]) * h
        slopes[stage] = slope = field(t + tableau.nodes[stage] * h, state)
    return state, slope


def _error(tableau: Tableau, slopes: Any, h: Any, scale: Any) -> Any:
    estimates = [_combined(row, slopes[: tableau.stages + 1]) for row in tableau.errors]
    if len(estimates) == 1:
        return _rms(estimates[0] * h / scale)
    fifth, third = _squares(estimates[0] / scale), _squares(estimates[1] / scale)
    if fifth == 0 and third == 0:
        return np.float64(0)
    return abs(h) * fifth / np.sqrt((fifth + 0.01 * third) * len(scale))


def _piece(field: Any, tableau: Tableau, slopes: Any, t: Any, y: Any, h: Any, new: Any) -> Any:
    """The coefficients that `interpolate` takes, for the step from `y` to `new`."""
    if len(tableau.errors) == 1:
        return np.sum(tableau.dense[:, :, None] * slopes, axis=1)
    if h != 0 or is_differentiated():
        _run_stages(field, tableau, slopes, range(tableau.stages + 1, len(slopes)), t, y, h)
    rise, first, last = new - y, slopes[0], slopes[tableau.stages]
    low = np.stack([rise, h * first - rise, 2 * rise - h * (last + first)])
    return np.concatenate([low, h * np.sum(tableau.dense[:, :, None] * slopes, axis=1)])


def interpolate(piece: Any, alternates: bool, start: Any, h: Any, y: Any, t: Any) -> Any:
    """Horner's rule in the fraction `x` of the step. DOP853 `alternates` it with `1 - x`."""
    x, total = (t - start) / np.where(h == 0, 1.0, h), 0.0
    for at, row in enumerate(piece[::-1]):
        total = (total + row) * (1 - x if alternates and at % 2 else x)
    return y + (total if alternates else h * total)


def _pushed(stack: Any, row: Any) -> Any:
    return np.concatenate([stack, np.asarray(row)[None]])


class _Watch:
    """The events, their latest levels, and a log of which has occurred when and where."""

    def __init__(self, events: Any, t0: Any, y0: Any, y: Any) -> None:
        self.functions = tuple(event.function for event in events)
        self.limits = np.array([event.limit for event in events])
        self.directions = np.array([event.direction for event in events])
        self.levels = np.array([function(t0, y0) for function in self.functions])
        self.counts, self.crossed = np.zeros(len(events)), np.zeros(len(events), bool)
        self.which, self.times, self.states = np.zeros(0, int), np.zeros(0), y[None][:0].copy()

    def look(self, t: Any, y: Any) -> Any:
        """Whether any has crossed zero since the last look."""
        old, new = self.levels, np.array([function(t, y) for function in self.functions])
        rises = (old <= 0) & (new >= 0) & (self.directions >= 0)
        self.crossed = rises | ((old >= 0) & (new <= 0) & (self.directions <= 0))
        self.levels = new
        return self.crossed.any()

    def note(self, path: Any, start: Any, end: Any, sign: Any) -> Any:
        """Returns whether one ends the integration, and the time that the step has reached."""
        count = len(self.functions)
        times, stop, last = np.zeros(count), end, count
        for at in range(count):
            if self.crossed[at]:
                times[at] = time = self._time_of(at, path, start, end)
                self.counts[at] += 1
                is_earlier = (last == count) | (sign * time < sign * stop)
                if is_earlier & (self.counts[at] >= self.limits[at]):
                    stop, last = time, at
        for at in range(count):
            time = times[at]
            if self.crossed[at] & ((sign * time < sign * stop) | ((time == stop) & (at <= last))):
                self.which, self.times = _pushed(self.which, at), _pushed(self.times, time)
                self.states = _pushed(self.states, path(time))
        return last < count, stop

    def _time_of(self, at: Any, path: Any, start: Any, end: Any) -> Any:
        def level(t: Any) -> Any:
            return _chosen(self.functions, at, t, path(t))

        found = brent(level, start, end, 4 * EPSILON, 4 * EPSILON, 100, True)
        return np.float64(root_of(level, found[0]))


def _chosen(functions: Any, at: Any, t: Any, y: Any) -> Any:
    if len(functions) == 1:
        return functions[0](t, y)
    half = len(functions) // 2
    return (
        _chosen(functions[:half], at, t, y)
        if at < half
        else _chosen(functions[half:], at - half, t, y)
    )


def integrate(
    field: Any, tableau: Tableau, t0: Any, end: Any, y0: Any, y: Any, times: Any, events: Any,
    is_dense: bool, rtol: Any, atol: Any, max_step: Any, first_step: Any,
) -> Any:  # fmt: skip
    """`y` is `y0` as an array. With `times`, the states are those at the ones that it reaches."""
    rtol, atol = _checked_tolerances(y, rtol, atol, max_step)
    t, end, longest = np.float64(t0), np.float64(end), np.float64(max_step)
    f, calls, sign = field(t0, y), 1, np.float64(-1 if end < t else 1)
    if first_step is None:
        size = _first_size(field, t, y, f, end - t, atol + abs(y) * rtol, tableau.order)
        calls += int(end != t)
    elif first_step <= 0:
        raise ValueError("`first_step` must be positive.")
    elif first_step > abs(end - t):
        raise ValueError("`first_step` exceeds bounds.")
    else:
        size = np.float64(first_step)
    watch: Any = _Watch(events, t0, y0, y) if events else None
    (safety, least_growth, most_growth), alternates = tableau.control, len(tableau.errors) > 1
    knots, states = np.array([t]), y[None].copy()
    pieces = np.zeros((0, len(tableau.dense) + 3 * alternates, len(y)), y.dtype)
    samples, count = np.zeros((0 if times is None else len(times), len(y)), y.dtype), 0
    status, is_retry, new_t, extra = RUNNING, False, t, len(tableau.weights) - tableau.stages - 1
    may_divide = is_differentiated() and not events and not is_dense
    is_resting, rest_end, part = False, t, constant(abs(end - t)) / _PARTS_AT_REST

    def slope(t: Any, y: Any) -> Any:
        return held_at_zero(field(t, y), is_resting) if may_divide else field(t, y)

    while status == RUNNING:
        shortest = 10 * abs(np.nextafter(constant(t), sign * math.inf) - constant(t))
        if not is_retry:
            size = longest if size > longest else shortest if size < shortest else size
        if size < shortest and t != end:
            status = FAILED
            break
        new_t = t + constant(size) * sign
        new_t = end if sign * (new_t - end) >= 0 else new_t
        if is_resting:
            new_t = t + max(part, shortest) * sign
            new_t = rest_end if sign * (new_t - rest_end) >= 0 else new_t
        h, new_y, new_f, error = new_t - t, y, f, np.float64(0)
        slopes = np.zeros((len(tableau.weights), len(y)), y.dtype)
        if h != 0 or is_differentiated():  # Even an empty span has a derivative for its ends.
            slopes[0] = f
            new_y, new_f = _run_stages(
                slope, tableau, slopes, range(1, tableau.stages + 1), t, y, h
            )
        if h != 0 and not is_resting:
            error = _error(tableau, slopes, h, atol + np.maximum(abs(y), abs(new_y)) * rtol)
            calls += tableau.stages
        growth, was_retry, is_retry = (
            safety * error ** (-1 / tableau.order),
            is_retry,
            not error < 1,
        )
        if is_retry:
            size = abs(h) * max(np.float64(least_growth), growth)
            continue
        if not is_resting:
            size = abs(h) * min(np.float64(1 if was_retry else most_growth), growth)
            calls += extra * int(h != 0 and _is_due(times, count, sign, new_t))
            if may_divide and error == 0 and abs(h) > part and not slopes.any():
                is_resting, rest_end = True, new_t
                continue
        status, reached, state = FINISHED if new_t == end else RUNNING, new_t, new_y
        has_event = watch is not None and watch.look(new_t, new_y)
        if (is_due := _is_due(times, count, sign, new_t)) or is_dense or has_event:
            piece = _piece(slope, tableau, slopes, t, y, h, new_y)
            calls += extra * int(h != 0 and not is_due)  # Else they are counted already.

            def path(at: Any) -> Any:
                return interpolate(tuple(piece), alternates, t, h, y, at)  # noqa: B023

            if watch is not None and has_event:
                is_over, reached = watch.note(path, t, new_t, sign)
                status, state = (STOPPED, path(reached)) if is_over else (status, state)
            while _is_due(times, count, sign, reached):
                samples[count], count = path(times[count]), count + 1
            pieces = _pushed(pieces, piece) if is_dense else pieces
        is_resting = bool(is_resting and new_t != rest_end)
        if (is_dense or times is None) and not is_resting:
            leave_to_scipy_if(is_dense and reached == t and len(knots) > 1, "a step of no length")
            knots, states = _pushed(knots, reached), _pushed(states, state)
        t, y, f = new_t, new_y, new_f
    if times is not None:
        leave_to_scipy_if(count == 0, "an integration that reaches no time in `t_eval`")
    return {
        "t": knots.copy() if times is None else times[:count].copy(),
        "y": states.copy().T if times is None else np.ascontiguousarray(samples[:count].T),
        "sol": (knots, states, pieces, t) if is_dense else None,
        "t_events": [watch.times[watch.which == at] for at, _ in enumerate(events)],
        "y_events": [as_listed(watch.states[watch.which == at]) for at, _ in enumerate(events)],
        "nfev": calls,
        "njev": 0,
        "nlu": 0,
        "status": status,
    }


def _is_due(times: Any, count: Any, sign: Any, t: Any) -> Any:
    return times is not None and count < len(times) and sign * times[count] <= sign * t


def as_listed(states: Any) -> Any:
    """An event that never occurs has no axis for the state."""
    return states.copy() if len(states) else np.zeros(0)


def message_of(status: Any, messages: tuple[str, str, str]) -> Any:
    return messages[0] if status == FAILED else messages[1] if status == FINISHED else messages[2]


def dense_fields(knots: Any, pieces: Any, sides: tuple[str, str]) -> Any:
    """The attributes of an `OdeSolution`."""
    is_forward = bool(knots[-1] >= knots[0])
    return {
        "n_segments": len(knots) - 1,
        "ts": knots,
        "interpolants": pieces,
        "t_min": min(knots[0], knots[-1]),
        "t_max": max(knots[0], knots[-1]),
        "ascending": is_forward,
        "side": sides[0] if is_forward else sides[1],
        "ts_sorted": np.where(is_forward, knots, knots[::-1]),
    }


def evaluate(knots: Any, states: Any, pieces: Any, end: Any, alternates: bool, t: Any) -> Any:
    """The last piece was made for a step to `end`, which an event may have cut short."""
    sign, last = -1.0 if knots[-1] < knots[0] else 1.0, len(pieces) - 1
    leave_to_scipy_if(last < 0 or t.size == 0, "dense output with no step, or at no time")
    at = np.clip(np.searchsorted(sign * knots, sign * t) - 1, 0, last)
    h = np.where(at == last, end, knots[at + 1]) - knots[at]
    rows = tuple(pieces[at, row].T for row in range(pieces.shape[1]))
    return np.ascontiguousarray(interpolate(rows, alternates, knots[at], h, states[at].T, t))
