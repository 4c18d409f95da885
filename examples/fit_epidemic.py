"""Fit an ODE model to data with SciPy's calls as they stand, compiled and differentiated.

    python examples/fit_epidemic.py --output epidemic.png

`solve_ivp` compiles with the model inside it. `least_squares` gets its exact Jacobian, and the day
of the peak, which is an event, gets an error bar from its gradient.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.integrate import solve_ivp
from scipy.optimize import least_squares

import numfuse as nf

NAMES = ("contact", "recovery", "first cases")
TRUE, GUESS = np.array([0.45, 0.15, 0.002]), np.array([0.3, 0.1, 0.01])
DAYS, NOISE = np.arange(0.0, 61, 2), 0.005


def change(t: float, y: np.ndarray, contact: float, recovery: float) -> list[float]:
    susceptible, infected = y
    new_cases = contact * susceptible * infected
    return [-new_cases, new_cases - recovery * infected]


def growth(t: float, y: np.ndarray, contact: float, recovery: float) -> float:
    return contact * y[0] - recovery


def outbreak(parameters: np.ndarray, **options):
    contact, recovery, first = parameters
    start, rates = [1 - first, first], (contact, recovery)
    return solve_ivp(change, (0, DAYS[-1]), start, args=rates, rtol=1e-8, atol=1e-10, **options)


@nf.jit(strict=True)
def residuals(parameters: np.ndarray, observed: np.ndarray) -> np.ndarray:
    return (outbreak(parameters, t_eval=DAYS).y[1] - observed) / NOISE


def peak_day(parameters: np.ndarray) -> np.float64:
    return outbreak(parameters, events=growth).t_events[0][0]


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", type=Path, default="epidemic.png", help="default: %(default)s")
    options = parser.parse_args(arguments)
    if not options.output.parent.is_dir():
        parser.error(f"there is no folder {options.output.parent}")

    noise = NOISE * np.random.default_rng(0).standard_normal(len(DAYS))
    observed = outbreak(TRUE, t_eval=DAYS).y[1] + noise
    fit = least_squares(residuals, GUESS, nf.jacfwd(residuals), bounds=(0, 1), args=(observed,))
    covariance = np.linalg.inv(fit.jac.T @ fit.jac)
    print(f"{'':12}{'fitted':>9}{'error':>9}{'true':>9}")
    for name, *values in zip(NAMES, fit.x, np.sqrt(np.diag(covariance)), TRUE, strict=True):
        print(f"{name:12}" + "".join(f"{value:9.4f}" for value in values))
    day, slopes = nf.value_and_grad(peak_day)(fit.x)
    error = np.sqrt(slopes @ covariance @ slopes)
    print(f"{'peak day':12}{day:9.4f}{error:9.4f}{peak_day(TRUE):9.4f}")

    figure, times = Figure(figsize=(8, 4), layout="constrained"), np.linspace(0, DAYS[-1], 200)
    axes = figure.subplots()
    axes.plot(DAYS, observed, "o", color="0.6", label="observed")
    axes.plot(times, outbreak(GUESS, t_eval=times).y[1], "--", color="C1", label="first guess")
    axes.plot(times, outbreak(fit.x, t_eval=times).y[1], color="C0", label="fitted")
    axes.set(xlabel="day", ylabel="share infected")
    axes.legend()
    figure.savefig(options.output)
    print(f"Wrote {options.output}")
    return 0 if fit.success else 1


if __name__ == "__main__":
    raise SystemExit(main())
