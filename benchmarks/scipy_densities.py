"""Times a hierarchical log density with its gradient, against JAX, and a low-level callable.

    python benchmarks/scipy_densities.py [--cpu-time]

The model is a robust regression with an intercept and a Poisson rate for each group. It is written
once: numfuse gets `scipy.stats`, and JAX gets `jax.scipy.stats`. Both take and give NumPy arrays,
as a sampler written in Python would need. `scipy_calls.py --only stats` times the single calls.
"""

import argparse
import math

import jax
import numpy as np
from scipy import integrate, ndimage, stats
from scipy_calls import processor_seconds
from timing import seconds_per_call

import numfuse as nf

BAR = 2  # How many times as fast as JAX.
SECONDS_EACH = 0.3
SIZES = ((8, 100), (50, 2_000), (500, 100_000))  # Groups and observations.


def model(xp, stats):
    def log_density(theta, group, x, y, counts):
        mean, slope, effects = theta[0], theta[1], theta[5:]
        spread, noise, freedom = xp.exp(theta[2]), xp.exp(theta[3]), 2 + xp.exp(theta[4])
        prior = stats.norm.logpdf(mean, 0, 5) + stats.cauchy.logpdf(slope, 0, 2.5)
        prior += stats.expon.logpdf(spread) + stats.gamma.logpdf(noise, 2.0, scale=0.5)
        prior += stats.gamma.logpdf(freedom, 2.0, scale=10) + theta[2:5].sum()
        prior += stats.norm.logpdf(effects, mean, spread).sum()
        fit = stats.t.logpdf(y, freedom, effects[group] + slope * x, noise).sum()
        return prior + fit + stats.poisson.logpmf(counts, xp.exp(effects)).sum()

    return log_density


def densities(clock, groups, size):
    generator = np.random.default_rng(0)
    theta, (x, y) = 0.3 * generator.standard_normal(5 + groups), generator.normal(size=(2, size))
    data = generator.integers(groups, size=size), x, y, generator.poisson(2, groups)
    ours = nf.jit(nf.value_and_grad(model(np, stats)), strict=True)
    theirs = jax.jit(jax.value_and_grad(model(jax.numpy, jax.scipy.stats)))
    resident = jax.device_put(data)
    calls = (
        lambda: [np.asarray(part) for part in theirs(theta, *resident)],
        lambda: ours(theta, *data),
    )
    for _ in range(5):
        for want, got in zip(*(call() for call in calls), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-8, atol=1e-9)
    return [clock(call, SECONDS_EACH) for call in calls]


def damped(t):
    return math.exp(-0.1 * t) * math.cos(5 * t)


def contrast(window):
    return window.max() - window.min()


def callbacks(clock):
    image = np.random.default_rng(0).standard_normal((128, 128))
    for name, function, example, use in (
        ("quad", damped, 0.0, lambda f: integrate.quad(f, 0, 30, limit=200)),
        ("generic_filter", contrast, np.zeros(9), lambda f: ndimage.generic_filter(image, f, 3)),
    ):
        native = nf.jit(function).lower(example).as_low_level_callable()
        python, ours = (
            clock(lambda f=f, use=use: use(f), SECONDS_EACH) for f in (function, native)
        )
        print(f"{name}: a low-level callable is {python / ours:.1f} times as fast as Python's")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    clock = processor_seconds if parser.parse_args().cpu_time else seconds_per_call
    jax.config.update("jax_enable_x64", True)
    print(f"{'groups':>6} {'points':>8} {'JAX ms':>9} {'ours ms':>9}  times as fast (bar: {BAR})")
    for groups, size in SIZES:
        theirs, ours = densities(clock, groups, size)
        print(f"{groups:6} {size:8} {theirs * 1e3:9.4f} {ours * 1e3:9.4f}  {theirs / ours:.1f}")
    callbacks(clock)


if __name__ == "__main__":
    main()
