"""Run by test_engines.py on each of several MPI ranks: `on_ranks.py SCENARIO`."""

import math
import os
import signal
import sys

import numpy as np
import pytest
from backends.mesh import test_propagation as programs
from backends.mesh.kit import check, gathered, normal
from harness import assert_same
from mpi4py import MPI

import numfuse as nf
from numfuse import P

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
MESH = nf.Mesh({"x": SIZE}, comm=MPI.COMM_WORLD)
ROOTS = nf.shard_map(
    lambda x: nf.psum(math.sqrt(x[0]), "x"), mesh=MESH, in_specs=P("x"), out_specs=P()
)


def results():
    whole = normal(41, 30)
    u = MESH.array(whole.shape, P("x"), whole.__getitem__)
    assert list(u.shards) == [RANK]
    assert u.shards[RANK].size < 0.55 * whole.size
    fast = nf.jit(programs.in_place)
    fast(u, 4)
    np.testing.assert_array_equal(u, programs.in_place(whole, 4))
    check(programs.in_place, whole, 2, mesh=MESH, in_shardings=(P(None, "x"), None))

    args = normal(80, 64), normal(64, 7), normal(7), normal(7, 64)
    specs = P(), P(None, "x"), P("x"), P("x")
    check(programs.mlp, *args, mesh=MESH, in_shardings=specs, backend="cpu")

    for failing in range(SIZE):
        with pytest.raises(ValueError, match=r"domain|nonnegative"):
            ROOTS(np.where(np.arange(SIZE) == failing, -1.0, 1.0))
        assert ROOTS(np.full(SIZE, 4.0)) == 2 * SIZE
    with pytest.raises(RuntimeError, match="did not reach the same collective"):
        fast(u, 1 + RANK)
    total = nf.jit(lambda x: x.sum(0), mesh=MESH, in_shardings=P("x"), backend="reference")
    with pytest.raises(RuntimeError, match="did not reach the same collective"):
        total(np.ones((SIZE, 1 + RANK)))

    def noisy(x, generator):
        return x + generator.normal(size=x.shape)

    got = nf.jit(noisy, backend="reference")(u, np.random.default_rng(RANK))
    assert_same(gathered(got), noisy(np.array(u), np.random.default_rng(0)))


def random_programs():
    from backends.mesh import test_random_shardings as properties

    grid = nf.Mesh({"x": 2, "y": SIZE // 2}, comm=MPI.COMM_WORLD)
    for seed, generate in enumerate(properties.GENERATORS * 2):
        properties.run(generate, seed, "cpu" if seed < 3 else "reference", grid)


def _while_others_wait(ending):
    ROOTS(np.ones(SIZE))
    if RANK == 1:
        ending()
    ROOTS(np.ones(SIZE))


SCENARIOS = {
    "results": results,
    "random": random_programs,
    "raises": lambda: _while_others_wait(lambda: {}["a missing key"]),
    "exits": lambda: _while_others_wait(sys.exit),
    "quits": lambda: _while_others_wait(lambda: os._exit(3)),
    "dies": lambda: _while_others_wait(lambda: os.kill(os.getpid(), signal.SIGKILL)),
}

if __name__ == "__main__":
    SCENARIOS[sys.argv[1]]()
    print("finished")
