"""Recover a simulation's parameters from noisy sensors, by giving its gradient to SciPy.

    python examples/fit_simulation.py --output fit.png

A dye is released into a ring-shaped channel, where it drifts, spreads and fades. The simulation
updates its arrays in place, in a loop, and is differentiated as it stands.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.optimize import OptimizeResult, minimize
from tqdm import tqdm

import numfuse as nf

CELLS, STEPS, NOISE = 200, 600, 0.01
SENSORS = np.array([50, 80, 120])
NAMES = ("drift", "spreading", "fading")
TRUE, GUESS = np.array([0.22, 0.3, 0.002]), np.array([0.15, 0.12, 0.005])
LIMITS = np.array([(0.01, 0.4), (0.1, 0.45), (1e-4, 0.02)])  # The scheme is stable within these.


@nf.jit
def simulate(parameters: np.ndarray) -> np.ndarray:
    """What each sensor reads at each step."""
    drift, spreading, fading = parameters
    dye = np.exp(-(((np.arange(CELLS + 2) - 30) / 8) ** 2))
    readings = np.empty((STEPS, len(SENSORS)))
    for step in range(STEPS):
        dye[0], dye[-1] = dye[-2], dye[1]
        left, middle, right = dye[:-2], dye[1:-1], dye[2:]
        middle += spreading * (left - 2 * middle + right) - drift * (right - left) / 2
        dye *= 1 - fading
        readings[step] = dye[SENSORS]
    return readings


@nf.jit
def misfit(logarithms: np.ndarray, observed: np.ndarray) -> np.float64:
    """The mean squared error in units of the noise. Logarithms put the parameters on one scale."""
    return np.mean(((simulate(np.exp(logarithms)) - observed) / NOISE) ** 2)


def observe() -> np.ndarray:
    exact = simulate(TRUE)
    return exact + NOISE * nf.random.normal(nf.random.key(0), exact.shape)


def fit(observed: np.ndarray) -> OptimizeResult:
    with tqdm(unit="iteration") as bar:

        def report(intermediate_result: OptimizeResult) -> None:
            bar.set_postfix(misfit=f"{intermediate_result.fun:.3f}", refresh=False)
            bar.update()

        return minimize(
            misfit,
            np.log(GUESS),
            args=(observed,),
            jac=nf.grad(misfit),
            method="L-BFGS-B",
            bounds=np.log(LIMITS),
            callback=report,
        )


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", type=Path, default="fit.png", help="default: %(default)s")
    options = parser.parse_args(arguments)
    if not options.output.parent.is_dir():
        parser.error(f"there is no folder {options.output.parent}")

    observed = observe()
    result = fit(observed)
    found = np.exp(result.x)
    print(f"{'':10}{'guess':>9}{'fitted':>9}{'true':>9}")
    for name, *values in zip(NAMES, GUESS, found, TRUE, strict=True):
        print(f"{name:10}" + "".join(f"{value:9.4f}" for value in values))

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(observed, ".", color="0.7", markersize=2)[0].set_label("sensors")
    axes.plot(simulate(GUESS), "--", color="C1")[0].set_label("first guess")
    axes.plot(simulate(found), color="C0")[0].set_label("fitted")
    axes.set(xlabel="step", ylabel="dye")
    axes.legend()
    figure.savefig(options.output)
    print(f"Wrote {options.output}")
    return 0 if result.success else 1


if __name__ == "__main__":
    raise SystemExit(main())
