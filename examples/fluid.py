"""Plumes of hot fluid rising from a heated floor, simulated with and without numfuse.

    python examples/fluid.py --output fluid.png

Heat makes the fluid spin, the spin (vorticity) gives the flow through Poisson's equation, and
the flow carries both along. Lengths are in grid cells, and times in steps.
"""

import argparse
import math
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import numfuse as nf

BUOYANCY = 2e-4  # How the hottest fluid accelerates, in tank heights per step squared.


@dataclass
class Fluid:
    heat: np.ndarray
    spin: np.ndarray
    stream: np.ndarray  # The flow follows this function's contours.


def still_fluid(height: int) -> Fluid:
    """A tank twice as wide as it is high, with warm patches near the floor."""
    y, x = np.mgrid[: height + 1, : 2 * height + 1] / height
    heat = np.zeros_like(x)
    for centre, radius in ((0.36, 0.07), (0.98, 0.11), (1.62, 0.085)):
        heat += np.exp(-((((x - centre) ** 2 + (y - 0.12) ** 2) / radius**2) ** 2))
    heat += np.exp(-((y / 0.05) ** 2))
    return Fluid(np.minimum(heat, 1), np.zeros_like(heat), np.zeros_like(heat))


def solve_stream(stream: np.ndarray, spin: np.ndarray, tolerance: float) -> int:
    """Over-relax the cells in chequerboard order until none changes. Returns the sweeps taken."""
    factor = 2 / (1 + math.sin(0.8 * math.pi / len(stream)))
    sweeps, change = 0, math.inf
    while change > tolerance:
        change = 0.0
        for row, column in ((0, 0), (1, 1), (0, 1), (1, 0)):
            part, source = stream[row:, column:], spin[row:, column:]
            around = part[:-2:2, 1:-1:2] + part[2::2, 1:-1:2]
            around += part[1:-1:2, :-2:2] + part[1:-1:2, 2::2]
            error = 0.25 * (around + source[1:-1:2, 1:-1:2]) - part[1:-1:2, 1:-1:2]
            part[1:-1:2, 1:-1:2] += factor * error
            change = max(change, np.abs(error).max())
        sweeps += 1
    return sweeps


def upstream(field: np.ndarray, up: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The field's value where each cell's fluid was a step ago."""
    rows, columns = field.shape
    y = np.clip(np.arange(rows)[:, None] - up, 0, rows - 1.001)
    x = np.clip(np.arange(columns) - right, 0, columns - 1.001)
    i, j = y.astype(np.int64), x.astype(np.int64)
    y, x = y - i, x - j
    below = (1 - x) * field[i, j] + x * field[i, j + 1]
    above = (1 - x) * field[i + 1, j] + x * field[i + 1, j + 1]
    return (1 - y) * below + y * above


def carry(field: np.ndarray, up: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Move a field with the flow. Going back again measures the blur, so that it can be undone."""
    moved = upstream(field, up, right)
    return moved + 0.5 * (field - upstream(moved, -up, -right))


@nf.jit
def simulate(fluid: Fluid, steps: int) -> int:
    """Advance the fluid in place, and return how many sweeps the solver took."""
    buoyancy = len(fluid.heat) * BUOYANCY
    up, right = np.zeros_like(fluid.heat), np.zeros_like(fluid.heat)
    sweeps = 0
    for _ in range(steps):
        fluid.spin[1:-1, 1:-1] += buoyancy * (fluid.heat[1:-1, 2:] - fluid.heat[1:-1, :-2]) / 2
        sweeps += solve_stream(fluid.stream, fluid.spin, tolerance=1e-3)
        up[:, 1:-1] = (fluid.stream[:, :-2] - fluid.stream[:, 2:]) / 2
        right[1:-1, :] = (fluid.stream[2:, :] - fluid.stream[:-2, :]) / 2
        fluid.spin[:] = carry(fluid.spin, up, right)
        fluid.heat[:] = np.clip(carry(fluid.heat, up, right), 0, 1)
    return sweeps


def save_picture(fluid: Fluid, path: Path) -> None:
    figure = Figure(figsize=(12, 6))
    axes = figure.add_axes((0, 0, 1, 1))
    axes.imshow(fluid.heat, cmap="inferno", origin="lower", interpolation="bicubic", aspect="auto")
    # An even count leaves out the level of zero, which would outline the walls.
    levels = np.linspace(-1, 1, 24) * (np.abs(fluid.stream).max() or 1)
    axes.contour(fluid.stream, levels, colors="white", alpha=0.2, linewidths=0.6, linestyles="-")
    axes.set_axis_off()
    figure.savefig(path)


def timed_simulation(height: int, steps: int) -> tuple[Fluid, int, float]:
    fluid = still_fluid(height)
    start = time.perf_counter()
    sweeps = simulate(fluid, steps)
    return fluid, sweeps, time.perf_counter() - start


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--height", type=int, default=160, help="in cells (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=150, help="default: %(default)s")
    parser.add_argument("--output", type=Path, default="fluid.png", help="default: %(default)s")
    options = parser.parse_args(arguments)
    if options.height < 8 or options.steps < 1:
        parser.error("--height must be at least 8, and --steps at least 1")
    if not options.output.parent.is_dir():
        parser.error(f"there is no folder {options.output.parent}")

    _, _, compile_seconds = timed_simulation(options.height, 1)
    fluid, sweeps, seconds = timed_simulation(options.height, options.steps)
    save_picture(fluid, options.output)
    print(f"{options.steps} steps, {sweeps} sweeps of the solver: see {options.output}", flush=True)
    with nf.disable_jit():
        plain, _, plain_seconds = timed_simulation(options.height, options.steps)

    is_same = np.array_equal(fluid.heat, plain.heat)
    print(f"NumPy      {plain_seconds:6.2f} s")
    print(f"numfuse    {seconds:6.2f} s, {plain_seconds / seconds:.1f}x as fast")
    print(f"compiling  {compile_seconds:6.2f} s")
    print("The two results are the same, bit for bit." if is_same else "The two results DIFFER.")
    return 0 if is_same else 1


if __name__ == "__main__":
    raise SystemExit(main())
