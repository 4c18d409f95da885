"""How much faster two single-threaded ranks are than one, and how much each holds and sends.

python benchmarks/sharding.py

It needs two idle cores: ranks wait for each other, so one busy process takes all of the gain.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
from timing import measured_apart, timed

import numfuse as nf
from numfuse import P

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import mnist
import sharded_heat
import sharded_transformer

LAUNCHER = Path(sys.executable).with_name("mpiexec.gforker")
SAMPLES = 7  # A fixed count, as all ranks must make the same calls.
HEAT_STEPS = 50


def training(mesh, scale):
    """A step of the MNIST example's MLP, on a large batch."""
    optimiser, model = nf.optim.adamw(1e-3), mnist.mlp(nf.random.key(0))
    random, batch = np.random.default_rng(0), int(16384 * scale)

    def rows(index):
        return index[0].stop - index[0].start

    images = mesh.array(
        (batch, 28, 28, 1),
        P("x"),
        lambda index: random.random((rows(index), 28, 28, 1), np.float32),
    )
    labels = mesh.array((batch,), P("x"), lambda index: random.integers(10, size=rows(index)))
    return mnist.make_step(optimiser), (
        *mesh.shard((model, optimiser.init(model)), P()),
        images,
        labels,
    )


def heat(mesh, scale):
    """Steps of the heat equation."""
    plate = sharded_heat.plate(mesh, int(4000 * scale**0.5))
    return nf.jit(sharded_heat.diffuse), (plate, HEAT_STEPS)


def transformer(mesh, scale):
    """A tensor-parallel block."""
    random = np.random.default_rng(0)
    specs = {
        name: P(*(entry and "x" for entry in spec))
        for name, spec in sharded_transformer.SPECS.items()
    }
    weights = mesh.shard(sharded_transformer.random_weights(random, 1024), specs)
    x = random.standard_normal((4, int(256 * scale), 1024), np.float32)
    return nf.jit(sharded_transformer.block), (x, weights)


JOBS = {"training": training, "heat": heat, "transformer": transformer}


def measure(job, engine, count, scale):
    comm = None
    if engine == "mpi":
        from mpi4py import MPI

        comm = MPI.COMM_WORLD
    function, arguments = JOBS[job](nf.Mesh({"x": count}, comm), scale)
    split = [leaf for leaf in nf.tree.leaves(arguments) if any(getattr(leaf, "spec", ()))]
    held = sum(next(iter(leaf.shards.values())).nbytes for leaf in split)
    function(*arguments)
    time = statistics.median(timed(lambda: function(*arguments))[1] for _ in range(SAMPLES))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    if comm is None or comm.rank == 0:
        print(json.dumps({"time": time, "held": held, "peak": peak}))


def apart(job, engine, count, scale):
    arguments = "--child", job, engine, count, "--scale", scale
    if engine == "threads":
        return measured_apart(__file__, *arguments, NUMFUSE_NUM_THREADS="1")
    command = [LAUNCHER, "-n", count, sys.executable, __file__, *arguments]
    environment = os.environ | {"NUMFUSE_NUM_THREADS": "1", "NUMFUSE_CACHE": "0"}
    output = subprocess.check_output(list(map(str, command)), env=environment, text=True)
    return json.loads(output.splitlines()[-1])


def print_traffic(scale):
    counts = 2, 4, 8, 16
    print(f"\n{'bytes a rank sends in a step':30}" + "".join(f"{n:>12}" for n in counts))
    for name, job in JOBS.items():
        made = (job(nf.Mesh({"x": count}), scale) for count in counts)
        sent = [function.lower(*given).cost_analysis().collective_bytes for function, given in made]
        steps = HEAT_STEPS if job is heat else 1
        print(f"{name:30}" + "".join(f"{each // steps:12,}" for each in sent))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default=",".join(JOBS), help="default: %(default)s")
    parser.add_argument("--engines", default="threads,mpi", help="default: %(default)s")
    parser.add_argument("--scale", type=float, default=1, help="of the data (default: 1)")
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        job, engine, count = options.child
        return measure(job, engine, int(count), options.scale)
    print(f"{'':24}{'ranks':>6}{'ms':>10}{'speed-up':>10}{'MB of shards':>14}{'peak MB':>9}")
    for job in options.only.split(","):
        runs = [("threads", 1), *((engine, 2) for engine in options.engines.split(","))]
        results = [apart(job, engine, count, options.scale) for engine, count in runs]
        for (engine, count), result in zip(runs, results, strict=True):
            ratio = results[0]["time"] / result["time"]
            print(
                f"{job:14}{engine:10}{count:6}{result['time'] * 1e3:10.1f}{ratio:10.2f}"
                f"{result['held'] / 1e6:14.1f}{result['peak'] / 1e6:9.0f}"
            )
    print("Shards are one rank's. The peak is one process's, so under threads it is both ranks'.")
    print_traffic(options.scale)


if __name__ == "__main__":
    main()
