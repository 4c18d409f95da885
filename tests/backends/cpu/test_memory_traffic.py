"""Passes over memory and temporaries that ordinary programs are spared."""

import numpy as np
import pytest
from backends.cpu.inspection import Recording, loops, normal


def blur(image, weights):
    out = np.zeros((len(image) - 4, 50))
    for i in range(5):
        for j in range(6):
            out += weights[i, j] * image[i : i + len(out), j : j + 50]
    return out


def test_short_loops_over_one_array_take_one_pass():
    text = loops(blur, normal(70, 55), normal(5, 6))
    assert "repeat" not in text and "serial i2 < 5, serial i3 < 6" in text


def test_passes_that_see_other_elements_stay_apart():
    def by_first(x, y):
        for i in range(6):
            x += y[i] * x[0]

    def shifted(x, y):
        for i in range(6):
            x[i : i + 2000] *= y[i]

    def picked(x, y):
        rows = np.argsort(y)
        for i in range(6):
            x[:300] += x[rows[i] + 300]
            x -= y[rows[i]]

    def indirect(x, y):
        rows, out = np.argsort(y), np.ones(2000)
        for i in range(6):
            out = out * 0.5 + np.stack([x[at : at + 2000] for at in (0, 1, 2)])[rows[i] % 3]
        return out

    for function in (by_first, shifted, picked, indirect):
        loops(function, normal(2010), normal(6))


def test_column_reductions_share_a_pass_across_small_kernels():
    def moments(x):
        return np.sqrt((x * x).sum(axis=0) / len(x)), (x > 1).sum(axis=0) * 2

    assert loops(moments, normal(2000, 20), exact=False).count("reduced") == 1


def test_a_product_that_is_kept_still_gets_an_epilogue():
    def layer(x, weights):
        product = x @ weights
        return product, np.tanh(product)

    def overwriting(x, weights):
        product = x @ weights
        x += product
        return product

    assert "kernel" not in loops(layer, normal(70, 90), normal(90, 90), exact=False)
    assert "then" not in loops(overwriting, normal(70, 90), normal(90, 90), exact=False)


def test_cheap_functions_of_a_stored_array_are_not_stored():
    def function(x, weights):
        squashed = np.tanh(x)
        shifted = 1 + squashed
        return (shifted * x) @ weights * shifted * squashed

    backend, x = Recording(), normal(64, 64)
    loops(function, x, normal(64, 64), exact=False, backend=backend)
    assert backend.executable.temp_bytes == 2 * x.nbytes


@pytest.mark.parametrize("shape", [(5, 37), (37, 5), (2, 100_000)])
def test_an_extreme_and_its_position_are_found_together(shape):
    def extremes(x):
        return [(x.min(axis), x.argmin(axis), x.max(axis), x.argmax(axis)) for axis in (0, 1)]

    x = normal(*shape, dtype="f")
    x[1, 3] = np.nan
    loops(extremes, x)


def test_temporaries_borrow_results_that_are_written_later():
    def function(x, weights):
        total = (np.tanh(x @ weights) @ weights.T).sum()
        return weights * total, weights + total

    backend, weights = Recording(), normal(128, 128) / 16
    loops(function, normal(60, 128), weights, exact=False, backend=backend)
    assert backend.executable.temp_bytes == 0

    def into_argument(x, weights, out):
        out[::2] = (np.tanh(x @ weights) @ weights.T).sum()

    loops(into_argument, normal(60, 128), weights, normal(128, 128), exact=False)
