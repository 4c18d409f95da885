"""A failure on one thread's shard ends the whole call, and the next call works."""

import concurrent.futures
import math
import signal
import threading

import numpy as np
import pytest
from backends.mesh.kit import FOUR, TWO

import numfuse as nf
from numfuse import P


def roots(x, trips):
    total = 0.0
    for _ in range(trips):
        total += nf.psum(math.sqrt(x[0]), "x")
    return total


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_check_on_any_rank_ends_the_call(backend):
    mapped = nf.shard_map(roots, mesh=FOUR, in_specs=(P("x"), P()), out_specs=P())
    fast = nf.jit(mapped, backend=backend)
    for rank in range(4):
        with pytest.raises(ValueError, match=r"domain|nonnegative"):
            fast(np.where(np.arange(4) == rank, -1.0, 4.0), 3)
        assert fast(np.full(4, 4.0), 3) == 24


def spin(x):
    """Rank `k` raises if `x[k]` is negative, and never ends if it is 1."""
    value = math.sqrt(x[0])
    while value == 1:
        value = math.sqrt(value)
    return nf.psum(value, "x")


SPIN = nf.shard_map(spin, mesh=TWO, in_specs=P("x"), out_specs=P())


@pytest.mark.parametrize("x", [[1.0, -1.0], [-1.0, 1.0]])
def test_a_failure_stops_a_rank_that_is_in_a_loop(x):
    with pytest.raises(ValueError, match=r"domain|nonnegative"):
        SPIN(np.array(x))


@pytest.mark.parametrize("x", [[1.0, 4.0], [4.0, 1.0]])
def test_ctrl_c_stops_ranks_that_work_and_ranks_that_wait(x):
    assert SPIN(np.array([4.0, 4.0])) == 4
    main = threading.main_thread().ident
    threading.Timer(0.1, signal.pthread_kill, [main, signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        SPIN(np.array(x))
    assert SPIN(np.array([4.0, 9.0])) == 5


def test_calls_from_many_threads_keep_apart():
    with concurrent.futures.ThreadPoolExecutor(4) as callers:
        found = callers.map(lambda k: SPIN(np.array([k * k, 4.0])), range(2, 60))
        assert list(found) == list(range(4, 62))
