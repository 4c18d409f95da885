"""Rounded functions of complex numbers: accuracy in norm, branch cuts and special values."""

import functools

import numpy as np
import pytest
from backends.codegen.maths.harness import (
    CONFIGURATIONS,
    combinations,
    identical,
    operands_for,
    random_values,
    require,
    run,
    special_values,
    ufunc,
)

NAMES = """
    absolute sign sqrt exp log log2 log10 sin cos tan sinh cosh tanh
    arcsin arccos arctan arcsinh arccosh arctanh
""".split()  # noqa: SIM905

pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
    pytest.mark.parametrize("dtype", ["c8", "c16"]),
    pytest.mark.parametrize(("target", "lanes"), CONFIGURATIONS.values(), ids=CONFIGURATIONS),
]


@functools.cache
def sample(dtype):
    parts = special_values(np.finfo(dtype).dtype)
    grid = np.stack(combinations(parts, 2), axis=1).view(dtype).ravel()
    return np.concatenate([grid, *operands_for(dtype, 1, 4000)])


def close(actual, expected, operands, allowed):
    """Parts agree to within `allowed`. So do signs of zeros, where C99 fixes them."""
    is_finite = np.logical_and.reduce([np.isfinite(x) for x in operands])
    has_nan = np.logical_or.reduce([np.isnan(x) for x in operands])
    good = np.ones(len(actual), bool)
    for a, b in ((actual.real, expected.real), (actual.imag, expected.imag)):
        same_sign = (np.signbit(a) == np.signbit(b)) | (b != 0) | (a != 0) | ~is_finite
        sign_is_free = (has_nan | np.isnan(expected)) & (abs(a) == abs(b))
        good &= identical(a, b) | sign_is_free | ((abs(a - b) <= allowed) & same_sign)
    return good


def spacing(z):
    parts = [np.where(np.isfinite(part), abs(part), 0) for part in (z.real, z.imag)]
    return 2 * np.spacing(np.maximum(*parts) / 2)


def check(rows, target, lanes):
    """Each row is (name, operands, expected, allowed error)."""
    cases = [(ufunc(target, name, xs[0].dtype), xs, wanted.dtype) for name, xs, wanted, _ in rows]
    for row, actual in zip(rows, run(cases, target, lanes), strict=True):
        name, operands, expected, allowed = row
        require(close(actual, expected, operands, allowed), name, operands, actual, expected)


def test_functions_of_one_operand(dtype, target, lanes):
    z = sample(dtype)
    rows = []
    for name in NAMES:
        function = getattr(np, name)
        expected = function(z.astype(np.clongdouble)).astype(function(z[:1]).dtype)
        if name == "sign":
            expected = function(z)  # Where the modulus overflows, NumPy answers 1j or -1j.
        floor = 1 if name.startswith("log") else 0  # On the unit circle the real part cancels.
        allowed = 8 * spacing(expected) + floor * np.finfo(dtype).eps * (abs(z.imag) > 0.01)
        rows.append((name, [z], expected, allowed))
    check(rows, target, lanes)


def test_functions_that_numpy_composes(dtype, target, lanes):
    """Their intermediate roundings are NumPy's too, so the allowance follows the formula."""
    z, w = (random_values(dtype, 4000, seed)[:2000] / 16 for seed in (0, 1))
    eps = np.finfo(dtype).eps
    whole = np.rint(w.real * 4).clip(-6, 6).astype(dtype)
    condition = 1 + abs(w) * (1 + abs(np.log(z)))
    bases, exponents = (
        grid.ravel().astype(dtype)
        for grid in np.meshgrid(
            [0, 1, -1, 2j, 1 + 1j, np.nan], [0, 1, 2, 3, 5, -1, 0.5, 1j, 1 + 1j]
        )
    )
    rows = [
        ("multiply", [z, w], z * w, 2 * spacing(z * w)),
        ("exp2", [z], np.exp2(z), 8 * spacing(np.exp2(z))),
        ("expm1", [z], np.expm1(z), 8 * spacing(np.expm1(z))),
        ("log1p", [z], np.log1p(z), 8 * spacing(np.log1p(z)) + eps),
        ("power", [z, whole], z**whole, 16 * spacing(z**whole)),
        ("power", [z, w], z**w, 8 * spacing(z**w) * condition),
        ("power", [bases, exponents], bases**exponents, 8 * spacing(bases**exponents)),
    ]
    check(rows, target, lanes)


def test_an_infinite_exponent_can_give_zero(dtype, target, lanes):
    exponents = np.array([complex(real, np.inf) for real in (np.inf, -np.inf, np.nan)], dtype)
    bases = np.full_like(exponents, 1j)
    check([("power", [bases, exponents], np.zeros_like(bases), 0)], target, lanes)
