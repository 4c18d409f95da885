"""A broad range of generated code runs on ARM64, under an emulator.

NUMFUSE_TEST_BACKEND=export.callers:Arm puts more of the suite through it.
"""

import dataclasses
import warnings

import numpy as np
import pytest
from backends.c.callers import ARM, CHECKED, NATIVE, Backend, check, compare, exported
from backends.codegen.maths import test_elementary, test_exact
from backends.codegen.maths.harness import identical, operands_for, require, ulp_error
from properties.cases import fault
from properties.test_random_programs import GENERATORS, SEEDS, treat_small_as_large

import numfuse as nf

pytestmark = [
    pytest.mark.thorough,
    pytest.mark.system,
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]
# Guard pages watch the widest vectors, which valgrind cannot run.
MACHINES = [ARM, ARM, dataclasses.replace(NATIVE, cpu="native"), CHECKED]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("generate", GENERATORS)
def test_a_random_program_agrees_with_numpy(generate, seed, monkeypatch):
    if seed % 2:
        treat_small_as_large(monkeypatch)
    case = generate(seed)
    error = fault(case, Backend(MACHINES[seed // 2 % len(MACHINES)], threads=1 + seed % 3))
    if isinstance(error, nf.CaptureError):
        pytest.skip(f"refused: {error}")
    if error:
        raise AssertionError(f"differs:\n{case}") from error


def on_arm(names, operands):
    """Each function's result, on its own operands."""
    operands = list(map(tuple, operands))

    def f(operands):
        return [getattr(np, name)(*own) for name, own in zip(names, operands, strict=True)]

    return exported(f, operands, machine=ARM)([array for own in operands for array in own])


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_elementary_functions_are_within_four_ulp(dtype):
    names = test_elementary.NAMES
    operands, exact = zip(*(test_elementary.reference(name, dtype) for name in names), strict=True)
    for name, own, got, want in zip(names, operands, on_arm(names, operands), exact, strict=True):
        require(ulp_error(got, want) <= 4, name, own, got, want)


@pytest.mark.parametrize("dtype", test_exact.DTYPES, ids=str)
def test_exact_functions(dtype):
    skipped = test_exact.ROUNDED.get(dtype.kind, set()) | {"power", "reciprocal"}
    names = [
        name
        for name in test_exact.NAMES
        if name not in skipped and test_exact.has_loop(getattr(np, name), dtype)
    ]
    operands = [operands_for(dtype, getattr(np, name).nin, 501) for name in names]
    for name, own, got in zip(names, operands, on_arm(names, operands), strict=True):
        want = getattr(np, name)(*own)
        good = identical(got, want)
        if name in ("maximum", "minimum", "fmax", "fmin"):
            good |= got == want  # NumPy's sign for a tie of zeros depends on the processor.
        require(good, name, own, got, want)


def test_casts():
    def f(arrays):
        return [[array.astype(dtype) for dtype in test_exact.DTYPES] for array in arrays]

    arrays = [np.linspace(0, 127, 37).astype(dtype) for dtype in test_exact.DTYPES]
    with warnings.catch_warnings(action="ignore"):
        check(lambda *arrays: f(arrays), *arrays, machine=ARM, exact=True)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_products(dtype):
    def f(a, b, c):
        stack = np.stack([a, -a])
        return a @ b, np.tanh(a @ c.T / 30), a.T @ a, a[:, ::-1] @ b[::-1], stack @ b, b.T @ a[0]

    def operands(rows, depth, columns):
        shapes = (rows, depth), (depth, columns), (columns, depth)
        return [np.random.default_rng(1).random(shape).astype(dtype) for shape in shapes]

    axes = {"a": {0: "m", 1: "k"}, "b": {0: "k", 1: "n"}, "c": {0: "n", 1: "k"}}
    caller = exported(f, *operands(5, 6, 7), machine=ARM, dynamic_axes=axes)
    for sizes in [(1, 1, 1), (1, 700, 131), (3, 33, 17), (4, 0, 5), (7, 300, 1), (53, 270, 69)]:
        compare(caller, f, *operands(*sizes))
    for sizes in [(2, 65, 35), (37, 40, 3), (30, 64, 64)]:
        check(f, *operands(*sizes), machine=ARM)
