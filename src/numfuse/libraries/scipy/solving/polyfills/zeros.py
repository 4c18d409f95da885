"""Roots of functions of one variable: Brent's method, and Newton's with its relatives.

Each returns the root, the counts of iterations and of calls, and whether it has converged.
"""

from __future__ import annotations

import collections
from typing import Any

import numpy as np

from numfuse.libraries.scipy.solving.intrinsics import leave_to_scipy_if, warn

EPSILON = 2.0**-52
Roots = collections.namedtuple("result", "root converged zero_der")  # type: ignore[name-match]


def as_number(item: Any) -> Any:
    """A NumPy float, whose arithmetic raises nothing."""
    leave_to_scipy_if(np.ndim(item) > 0 or np.iscomplexobj(item), "a result that is no real number")
    return np.float64(np.real(item))


def brent(function: Any, a: Any, b: Any, xtol: Any, rtol: Any, most: Any, raises: Any) -> Any:
    if xtol <= 0:
        raise ValueError(f"xtol too small ({xtol:g} <= 0)")
    if rtol < 4 * EPSILON:
        raise ValueError(f"rtol too small ({rtol:g} < {4 * EPSILON:g})")
    if most < 0:
        raise ValueError("maxiter must be >= 0")
    # The best point so far is `x`. The one before was `old`, and `far` is across the root.
    x = old = far = np.float64(a)
    at_old = at_far = step = older_step = np.float64(0)
    calls, is_found = 0, False
    for calls in range(1, most + 3):  # The function is called in one place, to compile it once.
        at_x = as_number(function(float(x)))
        if at_x != at_x:
            raise ValueError(f"The function value at x={float(x)} is NaN; solver cannot continue.")
        if calls == 1:
            at_old, x = at_x, np.float64(b)
            continue
        has_crossed = (at_x != 0) & ((at_old < 0) != (at_x < 0))
        if (calls == 2) & ((at_old == 0) | (at_x == 0)):
            x, is_found = old if at_old == 0 else x, True
            break
        if (calls == 2) & ~has_crossed:
            raise ValueError("f(a) and f(b) must have different signs")
        if calls == most + 2:
            break
        if has_crossed:
            far, at_far, step, older_step = old, at_old, x - old, x - old
        if abs(at_far) < abs(at_x):
            old, x, far, at_old, at_x, at_far = x, far, x, at_x, at_far, at_x
        least, half = (xtol + rtol * abs(x)) / 2, (far - x) / 2
        if is_found := bool((at_x == 0) | (abs(half) < least)):
            break
        guess = _interpolated_step(x, at_x, old, at_old, far, at_far)
        is_falling = (abs(older_step) > least) & (abs(at_x) < abs(at_old))
        is_short = 2 * abs(guess) < np.minimum(abs(older_step), 3 * abs(half) - least)
        older_step, step = (step, guess) if is_falling & is_short else (half, half)
        old, at_old, x = x, at_x, x + (step if abs(step) > least else np.copysign(least, half))
    if raises and not is_found:
        raise RuntimeError(f"Failed to converge after {most} iterations.")
    return float(x), calls - 1 if is_found else most, calls, is_found


def _interpolated_step(x: Any, at_x: Any, old: Any, at_old: Any, far: Any, at_far: Any) -> Any:
    """To the zero of the secant, or of the inverse parabola if there are three points."""
    if old == far:
        return -at_x * (x - old) / (at_x - at_old)
    to_old, to_far = (at_old - at_x) / (old - x), (at_far - at_x) / (far - x)
    return -at_x * (at_far * to_far - at_old * to_old) / (to_far * to_old * (at_far - at_old))


def check_newton(tol: Any, most: Any) -> None:
    if tol <= 0:
        raise ValueError(f"tol too small ({tol:g} <= 0)")
    if most < 1:
        raise ValueError("maxiter must be greater than 0")


def _failure(count: Any, x: Any) -> Any:
    return f"Failed to converge after {count} iterations, value is {x}."


def newton(f: Any, x0: Any, slope: Any, curvature: Any, tols: Any, most: Any, raises: Any) -> Any:
    """With a `curvature`, it is Halley's method. `tols` are the relative and the absolute one."""
    x, count, calls, is_found = np.asarray(x0)[()] * 1.0, 0, 0, False
    while count < most and not is_found:
        value, calls = f(x), calls + 1
        if value == 0:
            return x, count, calls, True
        rate, count, calls = slope(x), count + 1, calls + 1
        if rate == 0:
            if raises:
                raise RuntimeError(f"Derivative was zero. {_failure(count, x)}")
            warn("Derivative was zero.", RuntimeWarning, "a zero derivative")
            return x, count, calls, False
        step = value / rate
        if curvature:
            bend, calls = step * curvature(x) / rate / 2, calls + 1
            step = step / (1.0 - bend) if abs(bend) < 1 else step
        is_found, x = bool(np.isclose(x - step, x, *tols)), x - step
    if raises and not is_found:
        raise RuntimeError(_failure(count, x))
    return x, count, calls, is_found


def secant(f: Any, x0: Any, x1: Any, tols: Any, most: Any, raises: Any) -> Any:
    old = np.asarray(x0)[()] * 1.0
    if x1 is None:
        x1 = old * (1 + 1e-4)
        x1 = x1 + (1e-4 if x1 >= 0 else -1e-4)
    elif x1 == old:
        raise ValueError("x1 and x0 must be different")
    x, at_old, at_x = x1, f(old), f(x1)
    if abs(at_x) < abs(at_old):
        old, x, at_old, at_x = x, old, at_x, at_old
    for count in range(1, most + 1):
        if at_x == at_old:
            if x != old and raises:
                raise RuntimeError(f"Tolerance of {x - old} reached. {_failure(count, x)}")
            if x != old and not raises:
                warn(f"Tolerance of {x - old} reached.", RuntimeWarning, "a flat secant")
            return (x + old) / 2.0, count, count + 1, False
        if abs(at_x) > abs(at_old):  # The ratio stays below 1, so that nothing overflows.
            new = (old - at_old / at_x * x) / (1 - at_old / at_x)
        else:
            new = (x - at_x / at_old * old) / (1 - at_x / at_old)
        if np.isclose(new, x, *tols):
            return new, count, count + 1, True
        old, at_old, x, at_x = x, at_x, new, f(new)
    if raises:
        raise RuntimeError(_failure(most, x))
    return x, most, most + 2, False


def _sampled_each(function: Any, x: Any) -> Any:
    values = np.asarray(function(x))
    is_odd = values.shape != x.shape or (np.iscomplexobj(values) and not np.iscomplexobj(x))
    leave_to_scipy_if(is_odd, "results of another shape or kind than the starting points")
    return values


def newton_each(f: Any, x0: Any, slope: Any, curvature: Any, tol: Any, most: Any) -> Roots:
    """All points go on until the last has converged."""
    x, has_moved = np.array(x0, np.result_type(x0, np.float64)), False
    is_open, is_sloped = np.ones(x.shape, bool), np.ones(x.shape, bool)
    for _ in range(most):
        values = _sampled_each(f, x)
        if not values.any():
            is_open = np.zeros(x.shape, bool)
            break
        rates = _sampled_each(slope, x)
        is_sloped = rates != 0
        if not is_sloped.any():
            break
        steps = values / rates
        if curvature is not None:
            steps = steps / (1.0 - 0.5 * steps * _sampled_each(curvature, x) / rates)
        x, has_moved = np.where(is_sloped, x - steps, x), True
        is_open = np.where(is_sloped, abs(steps) >= tol, is_open)
        if not (is_open & is_sloped).any():
            break
    leave_to_scipy_if(
        x.dtype != x0.dtype and not has_moved, "starting points that stay as they are"
    )
    is_stuck = is_open & ~is_sloped
    if is_stuck.any():
        which = "all" if is_stuck.all() else "some"
        warn(f"{which} derivatives were zero", RuntimeWarning, "a zero derivative")
    else:
        _report_open(is_open, most)
    return Roots(x, ~is_open, is_stuck)


def secant_each(f: Any, x0: Any, tol: Any, most: Any) -> Roots:
    """The two points swap their roles after each step that is not the last."""
    x, nudge = np.array(x0, np.result_type(x0, np.float64)), EPSILON**0.33
    other = x0 * (1 + nudge) + np.where(x0 >= 0, nudge, -nudge)
    at_x, at_other = _sampled_each(f, x), _sampled_each(f, other)
    is_open, is_sloped, is_alive = (np.ones(x.shape, bool) for _ in range(3))
    for _ in range(most):
        is_sloped = at_other != at_x
        if not is_sloped.any():
            x = (other + x) / 2.0
            break
        steps = at_other * (other - x) / (at_other - at_x)
        x = np.where(is_sloped, other - steps, np.where(is_alive, (other + x) / 2.0, x))
        is_alive, is_open = is_alive & is_sloped, np.where(is_sloped, abs(steps) >= tol, is_open)
        if not (is_open & is_sloped).any():
            break
        x, other, at_x, at_other = other, x, at_other, _sampled_each(f, x)
    is_stuck = is_open & ~is_sloped
    if not is_stuck.any():
        _report_open(is_open, most)
    elif (is_stuck & (other != x)).any():
        gap = np.sqrt(np.sum(np.where(is_stuck, other - x, 0) ** 2))
        warn(f"RMS of {gap:g} reached", RuntimeWarning, "a flat secant")
    return Roots(x, ~is_open, is_stuck)


def _report_open(is_open: Any, most: Any) -> None:
    if is_open.all():
        raise RuntimeError(f"all failed to converge after {most:d} iterations")
    if is_open.any():
        warn(f"some failed to converge after {most:d} iterations", RuntimeWarning, "a failure")


def summary(root: Any, count: Any, calls: Any, is_found: Any, method: str) -> Any:
    """The fields of `RootResults`. Halley's method is Newton's until it asks for a curvature."""
    return {
        "root": root,
        "iterations": count,
        "function_calls": calls,
        "converged": is_found,
        "flag": "converged" if is_found else "convergence error",
        "method": "newton" if method == "halley" and calls < 3 else method,
    }
