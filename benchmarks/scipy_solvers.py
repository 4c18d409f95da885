"""Times SciPy's solvers, compiled as they stand, against SciPy itself and against diffrax.

    python benchmarks/scipy_solvers.py [--cpu-time]

Each row has the least gain that is wanted. diffrax uses the same method and tolerances as
`solve_ivp`, in float64, and is left out if it is not installed. `scipy_calls.py --only solvers`
times all the covered calls.
"""

import argparse
import functools
import importlib.util
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy import integrate, optimize
from scipy_calls import WARMING_CALLS, processor_seconds
from timing import seconds_per_call

import numfuse as nf

SECONDS_EACH = 0.3
TIMES, TOLERANCES = np.linspace(0, 10, 40), {"rtol": 1e-8, "atol": 1e-10}


def predators(t, y, p):
    return [p[0] * y[0] - p[1] * y[0] * y[1], p[2] * y[0] * y[1] - p[3] * y[1]]


def lorenz(t, y, p):
    return [p[0] * (y[1] - y[0]), y[0] * (p[1] - y[2]) - y[1], y[0] * y[1] - p[2] * y[2]]


SYSTEMS = [
    (predators, np.array([10.0, 5.0]), np.array([1.5, 1.0, 1.0, 3.0])),
    (lorenz, np.ones(3), np.array([10.0, 28.0, 8 / 3])),
]


def misfit(field, start, p):
    path = integrate.solve_ivp(field, (0, 10), start, t_eval=TIMES, args=(p,), **TOLERANCES)
    return np.sum((path.y - 1) ** 2)


def misfit_by_diffrax(field, start) -> Callable[[Any], Any]:
    import diffrax
    import jax

    jax.config.update("jax_enable_x64", True)
    term = diffrax.ODETerm(lambda t, y, p: jax.numpy.stack(field(t, y, p)))
    settings = {
        "saveat": diffrax.SaveAt(ts=TIMES),
        "stepsize_controller": diffrax.PIDController(**TOLERANCES),
    }

    def loss(p):
        path = diffrax.diffeqsolve(term, diffrax.Dopri5(), 0.0, 10.0, None, start, p, **settings)
        return jax.numpy.sum((path.ys - 1) ** 2)

    both = jax.jit(jax.value_and_grad(loss))
    return lambda p: jax.block_until_ready(both(p))


def damped(rate):
    return integrate.quad(lambda t: np.exp(-rate * t) * np.cos(5 * t), 0, 3)[0]


def bell(width):
    return integrate.quad(lambda x: math.exp(-((x / width) ** 2)), 0, 1)[0]


def singular(power):
    return integrate.quad(lambda x: x**power * math.exp(-x), 0, math.inf)[0]


def kepler(mean):
    return optimize.brentq(lambda angle: angle - 0.6 * math.sin(angle) - mean, 0, 7)


def yield_of(flows):
    return optimize.brentq(lambda r: np.sum(flows / (1 + r) ** np.arange(len(flows))), 0, 1)


def rows() -> Iterator[tuple[str, float, Any, Any, Any]]:
    """A name, the gain that is wanted, their function and ours, and its argument."""
    for field, start, p in SYSTEMS:
        loss = functools.partial(misfit, field, start)
        yield f"solve_ivp, {field.__name__}", 20, loss, nf.jit(loss, strict=True), p
        if importlib.util.find_spec("diffrax"):
            name = f"its value and gradient, against diffrax, {field.__name__}"
            yield name, 1, misfit_by_diffrax(field, start), nf.value_and_grad(loss), p
    for function, argument in ((damped, 0.7), (bell, 0.8), (singular, -0.5)):
        yield f"quad, {function.__name__}", 5, function, nf.jit(function), argument
    for function, argument in ((kepler, 2.0), (yield_of, np.array([-100.0, 30, 40, 50, 20]))):
        yield f"brentq, {function.__name__}", 5, function, nf.jit(function, strict=True), argument


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    clock = processor_seconds if parser.parse_args().cpu_time else seconds_per_call
    print(f"{'gain':>7} {'wanted':>6} {'theirs ms':>10} {'ours ms':>9}  call")
    for name, wanted, *functions, argument in rows():
        calls = [functools.partial(function, argument) for function in functions]
        for _ in range(WARMING_CALLS):
            found = [np.hstack(call()) if "gradient" in name else call() for call in calls]
        np.testing.assert_allclose(*found, rtol=1e-3, err_msg=name)
        theirs, ours = (clock(call, SECONDS_EACH) for call in calls)
        print(f"{theirs / ours:7.1f} {wanted:6} {theirs * 1e3:10.4f} {ours * 1e3:9.4f}  {name}")


if __name__ == "__main__":
    main()
