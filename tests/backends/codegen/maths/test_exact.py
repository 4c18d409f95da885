"""Functions and casts whose every bit is fixed by NumPy."""

import warnings

import numpy as np
import pytest
from backends.codegen.maths.harness import (
    CONFIGURATIONS,
    identical,
    operands_for,
    random_values,
    require,
    run,
    special_values,
    ufunc,
)

from numfuse.backends.codegen.llvm import maths, types
from numfuse.backends.codegen.llvm.target import host

DTYPES = [np.dtype(code) for code in "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16".split()]  # noqa: SIM905

NAMES = """
    add subtract multiply divide floor_divide remainder fmod power negative absolute sign
    reciprocal conjugate sqrt maximum minimum fmax fmin copysign nextafter floor ceil trunc rint
    equal not_equal less less_equal greater greater_equal isnan isinf isfinite signbit
    bitwise_and bitwise_or bitwise_xor invert left_shift right_shift gcd bitwise_count
""".split()  # noqa: SIM905

ROUNDED = {"f": {"power"}, "c": {"multiply", "power", "absolute", "sign", "sqrt"}}

everywhere = pytest.mark.parametrize(
    ("target", "lanes"), CONFIGURATIONS.values(), ids=CONFIGURATIONS
)


@pytest.fixture(autouse=True)
def quiet():
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", np.exceptions.ComplexWarning)
        yield


def check(table, target, lanes):
    """Each row is (label, emit, operands, expected)."""
    results = run([(emit, xs, wanted.dtype) for _, emit, xs, wanted in table], target, lanes)
    for (label, _, operands, expected), actual in zip(table, results, strict=True):
        good = identical(actual, expected)
        if label in ("fmax", "fmin"):
            good |= actual == expected  # NumPy's sign for a tie of zeros varies with position.
        require(good, label, operands, actual, expected)


def has_loop(function, dtype):
    return any(loop.startswith(dtype.char * function.nin + "->") for loop in function.types)


@everywhere
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_ufuncs(dtype, target, lanes):
    table = []
    samples = {arity: operands_for(dtype, arity, 2000) for arity in (1, 2)}
    for name in NAMES:
        function = getattr(np, name)
        if has_loop(function, dtype) and name not in ROUNDED.get(dtype.kind, ()):
            operands = samples[function.nin]
            if name == "power":
                operands = [operands[0], np.maximum(operands[1], 0)]
            table.append((name, ufunc(target, name, dtype), operands, function(*operands)))
    check(table, target, lanes)


@everywhere
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_exponent_and_mantissa(dtype, target, lanes):
    [x] = operands_for(dtype, 1, 4000)
    reach = 3 * np.finfo(dtype).maxexp
    exponent = np.random.default_rng(0).integers(-reach, reach, len(x))
    exponent[::7] = random_values("i8", len(x))[::7]
    rows = [
        ("ldexp", [x, exponent], np.ldexp(x, exponent)),
        ("frexp_mantissa", [x], np.frexp(x)[0]),
        ("frexp_exponent", [x], np.where(np.isfinite(x), np.frexp(x)[1], 0)),
    ]
    check([(name, ufunc(target, name, dtype), *rest) for name, *rest in rows], target, lanes)


@everywhere
def test_parts_select_and_multiply_add(target, lanes):
    z, w = operands_for("c16", 2, 100)
    condition = random_values("?", len(z))
    table = [
        ("real", ufunc(target, "real", "c16"), [z], z.real),
        ("imag", ufunc(target, "imag", "c16"), [z], z.imag),
        ("complex", ufunc(target, "complex", "f8"), [z.real, z.imag], z),
        (
            "select",
            lambda b, xs: maths.select(b, *xs),
            [condition, z, w],
            np.where(condition, z, w),
        ),
    ]
    for dtype in DTYPES:
        parts = np.random.default_rng(0).integers(0, 30, (2, 3, 50))
        a, b, c = (parts[0] % 4 + 1j * parts[1] * (dtype.kind == "c")).astype(dtype)
        table.append((str(dtype), ufunc(target, "multiply_add", dtype), [a, b, c], a * b + c))
    check(table, target, lanes)


@everywhere
@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_casts(source, target, lanes):
    [values] = operands_for(source, 1, 4000)
    if source == np.float16:
        values = np.arange(1 << 16, dtype=np.uint16).view(source)
    elif source.kind == "f":
        halves = np.arange(0x7C01, dtype=np.uint16).view(np.float16).astype(source)
        ties = (halves[:-1] + np.minimum(halves[1:], 65536)) / 2
        values = np.concatenate([values, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    table = []
    for destination in DTYPES:
        x = values
        if source.kind in "fc" and destination.kind in "iu" and destination != np.int64:
            # Elsewhere NumPy's answer depends on which of its loops an element falls in.
            x = x[(x.real > np.iinfo(destination).min - 1.0) & (x.real < np.iinfo(destination).max)]

        def emit(builder, operands, destination=destination):
            return maths.cast(builder, target, operands[0], source, destination)

        table.append((str(destination), emit, [x], x.astype(destination)))
    check(table, target, lanes)


@pytest.mark.parametrize("lanes", [1, 4])
def test_constants_and_splat(lanes):
    table = []
    for dtype in DTYPES:
        for value in special_values(dtype)[::11]:
            expected = np.full(8, value)

            def whole(builder, operands, value=value):
                return types.constant(value, value.dtype, lanes)

            def splatted(builder, operands, value=value):
                return types.splat(builder, types.constant(value, value.dtype, 1), lanes)

            table += [(repr(value), emit, [expected], expected) for emit in (whole, splatted)]
    check(table, host(), lanes)
