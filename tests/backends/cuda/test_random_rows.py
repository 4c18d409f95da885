"""Random work by rows, and on shifted slices, at lengths that the property tests do not reach."""

import os
import random

import numpy as np
import pytest
from properties.cases import Case, fault

SEEDS = range(*map(int, os.environ.get("NUMFUSE_TEST_SEEDS", "0:24").split(":")))
LENGTHS = [10, 12, 33, 64, 130, 264, 300, 520, 1001, 1032]
DTYPES = ["f4", "f8", "i8", "i4", "i2", "u1"]
# Whole numbers stay small, so every order of a sum gives the same result.
STATEMENTS = [
    "{a} = {b} - {c}",
    "{a} = np.maximum({b}, g)",
    "{a} = np.where({b} > s, {c}, g)",
    "{a} = {b}[:, ::-1] + {c}",
    "{a} += {b} - s",
    "{a} -= {a}.min(1, keepdims=True)",
    "{a}[:, 1:-2] = {b}[:, 3:] - {c}[:, :-3]",
    "{a}[:, 3:] += g[:-3]",
    "{a} = np.cumsum({b} > 0, 1).astype(g.dtype) % 7",
    "s = {b}.max(1, keepdims=True)",
    "s = ({b} + {c}).sum(1, keepdims=True).astype(g.dtype) % 5",
    "s += {b}.argmin(1, keepdims=True).astype(g.dtype) % 3",
    "s = s * 2 - 1",
    "s = np.take_along_axis({b}, {c}.argmax(1, keepdims=True), 1)",
]


def row_program(seed):
    choose, numbers = random.Random(seed), np.random.default_rng(seed)
    rows, length, dtype = choose.choice([3, 9, 21]), choose.choice(LENGTHS), choose.choice(DTYPES)
    lines = [
        statement.format(**{name: choose.choice("xy") for name in "abc"})
        for statement in choose.choices(STATEMENTS, k=choose.randint(2, 5))
    ]
    lines.append(f"return {choose.choice(['x - s', 's', 'y.min(1), x', '(y < s).sum(1)'])}")
    shapes = (rows, length), (rows, length), (length,), (rows, 1)
    arguments = tuple(numbers.integers(-9, 10, shape).astype(dtype) for shape in shapes)
    return Case("\n    ".join(["def program(x, y, g, s):", *lines]) + "\n", [arguments])


@pytest.mark.thorough
@pytest.mark.parametrize("seed", SEEDS)
def test_rows_agree_with_numpy(gpu, seed):
    case = row_program(seed)
    if error := fault(case, gpu):
        raise AssertionError(str(case)) from error
