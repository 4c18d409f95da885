"""What loops and repeat calls are spared."""

import resource

import numpy as np
import pytest
from backends.cpu.inspection import loops, normal, rng

import numfuse as nf


def test_temporaries_of_run_time_size_are_not_faulted_in_again():
    def spread(x, n):
        running = np.cumsum(np.arange(n) * x[0])
        return running[::-1] @ running

    fast, x, n = nf.jit(spread, strict=True), normal(3), np.int64(5_000_000)
    for _ in range(5):
        np.testing.assert_allclose(fast(x, n), spread(x, n))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(10):
        fast(x, n)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 100


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int64])
def test_a_choice_after_an_extreme_is_right_at_the_limits(dtype):
    def table(low, high, other, keeps):
        for i in range(1, len(low)):
            low[i] = other[i] if keeps[i] else min(low[i - 1], low[i]) + other[i - 1]
        for i in range(1, len(high)):
            high[i] = other[i - 1] - max(high[i - 1], high[i]) if keeps[i] else other[i]

    limits = np.iinfo(dtype)
    values = np.array([limits.min, limits.min + 1, 0, 1, limits.max - 1, limits.max], dtype)
    with np.errstate(over="ignore"):
        text = loops(table, *(rng.choice(values, 500) for _ in range(3)), rng.random(500) < 0.5)
    assert f"{np.dtype(dtype)}({limits.min})" in text
    assert f"{np.dtype(dtype)}({limits.max})" in text


def test_a_write_to_a_real_or_imaginary_part_touches_only_its_elements():
    def parts(z):
        for i in range(1, len(z)):
            z.real[i, 0] = z.imag[i, 1] + z.real[i - 1, 0]
            z.imag[i] += 2

    z = normal(1000, 9) + 1j * normal(1000, 9)
    z[5, 0] = complex(np.inf, np.nan)
    assert "< 1000" not in loops(parts, z)
