"""Heat spreading over a plate, of which each rank makes and keeps only its own rows.

    python examples/sharded_heat.py --ranks 2
    mpiexec -n 2 python examples/sharded_heat.py --engine mpi

`diffuse` is plain NumPy. The ranks exchange one row with each neighbour on each step.
"""

import argparse

import numpy as np
import ranks

import numfuse as nf

RATE = 0.2


def diffuse(u: np.ndarray, steps: int) -> None:
    for _ in range(steps):
        around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
        u[1:-1, 1:-1] += RATE * (around - 4 * u[1:-1, 1:-1])


def plate(mesh: nf.Mesh, size: int) -> nf.ShardedArray:
    """The lowest mode of a plate with cold edges, which keeps its shape as it cools."""
    wave = np.sin(np.linspace(0, np.pi, size))
    spec = nf.P(mesh.axis_names)
    return mesh.array((size, size), spec, lambda index: np.outer(wave[index[0]], wave[index[1]]))


def cooling(size: int, steps: int) -> float:
    """The exact factor by which that mode shrinks."""
    return (1 - 8 * RATE * np.sin(np.pi / (2 * size - 2)) ** 2) ** steps


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=1000, help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=2000, help="default: %(default)s")
    ranks.add_options(parser)
    options = parser.parse_args(arguments)
    if options.size < 3 or options.steps < 0:
        parser.error("--size must be at least 3, and --steps at least 0")
    mesh, backend, say = ranks.chosen(parser, options, "rows")

    u = plate(mesh, options.size)
    step, heat = nf.jit(diffuse, backend=backend), nf.jit(np.sum, backend=backend)
    say(f"{u}, of which a rank holds {next(iter(u.shards.values())).nbytes:,} bytes")
    say(f"Each step sends\n{ranks.traffic(step, u, 1)}")
    before = heat(u)
    step(u, options.steps)
    left, exact = heat(u) / before, cooling(options.size, options.steps)
    say(f"{left:.10f} of the heat is left. The exact answer is {exact:.10f}.")
    return 0 if np.isclose(left, exact, 1e-9) else 1


if __name__ == "__main__":
    raise SystemExit(main())
