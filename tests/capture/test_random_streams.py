"""A `Generator` gives NumPy's own stream, and is left in NumPy's state."""

import numpy as np
import pytest
from harness import BACKENDS, agree

import numfuse as nf

pytestmark = pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")


def every_kind(rng, x, count):
    found = []
    for scale in x:
        scalars = rng.random(), rng.normal(1, scale), rng.uniform(high=scale), rng.poisson(scale)
        others = rng.integers(count), rng.integers(-5, 2**40), rng.gamma(scale), rng.beta(1, scale)
        if rng.standard_normal() > 0:
            rng.choice(count, p=x[:count] / x[:count].sum())
        found.append((*scalars, *others, rng.exponential(), rng.lognormal(sigma=scale)))
    arrays = rng.random((2, 3)), rng.normal(x, x[:, None]), rng.integers(1, 7, size=5)
    rest = rng.poisson(x, (2, len(x))), rng.standard_exponential(()), rng.uniform(-x, x.sum())
    return found, arrays, rest, rng.random(3, np.float32), rng.standard_normal((x > 1).sum())


@pytest.mark.parametrize("backend", BACKENDS)
def test_streams(backend):
    fast = nf.jit(every_kind, backend=backend)
    for bits in (np.random.PCG64(1), np.random.MT19937(2), np.random.Philox(3)):
        agree(fast, every_kind, np.random.Generator(bits), np.array([0.5, 2, 30]), 3, exact=True)
    for x, count in (([1, -1, 1.0], 2), ([1, np.inf, 1], 2), ([1, 0, 1.0], 2), ([1, 1, 1.0], 0)):
        agree(fast, every_kind, np.random.default_rng(4), np.array(x), count)


def test_a_generator_made_inside_draws_without_python():
    def walk(seed, steps):
        rng, position = np.random.default_rng(seed), 0.0
        for _ in range(steps):
            position += rng.normal() if rng.random() < 0.5 else -rng.exponential(2)
        return position, rng

    fast = nf.jit(walk)
    for seed in (1, 2):
        agree(fast, walk, seed, 1000, exact=True)
    assert fast.lower(1, 1000).as_text("llvm").count("call i64 @numfuse_callback") == 2
