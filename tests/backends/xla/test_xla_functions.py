"""Every elementwise function and conversion, for every dtype, on XLA against NumPy."""

import itertools

import numpy as np
import pytest
from backends.codegen.maths.harness import ulp_error
from backends.codegen.maths.test_elementary import scaled_erfc
from backends.cpu.graphs import trace

from numfuse.backends import XLA
from numfuse.backends.reference import Reference
from numfuse.ops import build
from numfuse.ops.elementwise import FUNCTIONS, Cast, Elementwise

DTYPES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"]
QUICK = ("?", "i8", "u1", "f8")
EVERY_DTYPE = [pytest.param(d, marks=() if d in QUICK else pytest.mark.thorough) for d in DTYPES]
ROUNDED = [name for name, record in FUNCTIONS.items() if record.ulps > 0.5]
ULPS = 8
SPECIAL = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan]


def samples(dtype):
    """Ordinary numbers and those at the edges. None is subnormal, as XLA takes those for zero."""
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        small = np.array([0, 1, -1, 2, -2, 3, 7, -7, 8, 12, 31, 32, 63, 64, 100]).astype(dtype)
        return np.concatenate([small, np.array([low, low + 1, high, high // 2 + 1], dtype)])
    if dtype.kind == "c":
        parts = [*SPECIAL, 0.3, -2.0, 3.0]
        edges = [complex(x, y) for x in parts for y in parts]
        return np.array([*edges, 1e-5 + 2e-6j, 30 - 4j, -0.999 + 0.01j], dtype)
    spread = np.random.default_rng(0).normal(size=30) * np.logspace(-3, 2, 30)
    return np.array([*SPECIAL, 0.5, 1.5, -2.5, 2.0, -3.0, 0.1, 8.0, 1000.0, 6e4, *spread], dtype)


def calls(dtype):
    """The functions that have a loop for this dtype, with their numbers of operands."""
    for name, record in FUNCTIONS.items():
        function = record.reference
        if isinstance(function, np.ufunc):
            if any(loop.startswith(dtype.char * function.nin) for loop in function.types):
                yield name, function.nin
        elif name.endswith("overflows"):
            yield from [(name, 2)] * (dtype == np.int64)
        elif name in ("multiply_high", "divide_wide"):
            yield from [(name, 2 + (name == "divide_wide"))] * (dtype == np.uint64)
        elif name == "power":
            yield from [(name, 2)] * (dtype.kind != "b")
        elif name == "complex":
            yield from [(name, 2)] * (dtype.char in "fd")
        elif dtype.kind == ("c" if name in ("real", "imag") else "f"):
            yield name, 1


def both(function, *arguments):
    graph, arguments = trace(function, arguments)
    return XLA().compile(graph)(arguments), Reference().compile(graph)(arguments)


def agreeing(name, got, want, operands):
    same = (got == want) | ((got != got) & (want != want))
    if want.dtype.kind not in "fc":
        return same
    info = np.finfo(want.dtype)
    if want.dtype.kind == "f" and name not in ("maximum", "minimum", "fmax", "fmin"):
        same &= np.isnan(want) | (np.signbit(got) == np.signbit(want))
    if want.dtype.itemsize > 2:
        same |= (got == 0) & (want != 0) & (abs(want) < info.tiny)
    if name in ROUNDED or operands[0].dtype.kind == "c":
        # These cancel near their zeros, or multiply an error by an exponent.
        floor = name in ("logaddexp", "logaddexp2", "gammaln") or want.dtype.kind == "c"
        factor = 1 + abs(operands[1]) if name == "power" and want.dtype.kind == "c" else 1
        same |= abs(got - want) <= ULPS * factor * info.eps * np.maximum(abs(want), floor)
    if name == "gammaln":  # SciPy keeps the sign of an infinity, and the interpreter does not.
        same |= np.isinf(got) & (got == operands[0])
    if operands[0].dtype.kind == "c" and name in [*ROUNDED, "sqrt", "reciprocal"]:
        # Which part is infinite and which is NaN is the C library's choice.
        same |= ~np.isfinite(want) & ~np.isfinite(got)
    return same


def assert_agree(names, results, operands):
    faults = []
    with np.errstate(all="ignore"):
        for name, got, want in zip(names, *results, strict=True):
            assert got.dtype == want.dtype, name
            for at in np.flatnonzero(~agreeing(name, got, want, operands))[:3]:
                faults.append(
                    f"{name}{[x[at].item() for x in operands]}: {got[at]}, not {want[at]}"
                )
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("dtype", EVERY_DTYPE)
def test_functions(dtype):
    numbers, found = samples(np.dtype(dtype)), list(calls(np.dtype(dtype)))
    operands = [np.array(side) for side in zip(*itertools.product(numbers, repeat=2), strict=True)]
    results = both(lambda *xs: [Elementwise(f)(*(*xs, xs[1])[:n]) for f, n in found], *operands)
    assert_agree([name for name, _ in found], results, operands)


@pytest.mark.parametrize("dtype", EVERY_DTYPE)
def test_conversions(dtype):
    numbers = samples(np.dtype(dtype))
    if dtype == "f8":  # Just over half way between two float16, and beyond some integers.
        numbers = np.append(numbers, [1 + 2.0**-11 + 2.0**-40, 2.0**31, 2.0**63, -1e30])
    targets = list(map(np.dtype, DTYPES))
    got, want = both(lambda x: [Cast(target)(x) for target in targets], numbers)
    for target, mine, theirs in zip(targets, got, want, strict=True):
        # NumPy's own loops disagree about floats beyond an unsigned range.
        is_open = numbers.dtype.kind in "fc" and target.kind == "u"
        kept = (numbers.real > -1) & (numbers.real < 2.0**31) if is_open else ...
        np.testing.assert_array_equal(mine[kept], theirs[kept], str(target), strict=True)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_scaling_by_powers_of_two(dtype):
    exponents = [0, 1, -3, 14, 130, -130, 1023, 1030, -1030, 2500, -2500, 2**40, -(2**63)]
    operands = [grid.ravel() for grid in np.meshgrid(samples(np.dtype(dtype)), exponents)]
    assert_agree(["ldexp"], both(Elementwise("ldexp"), *operands), operands)


def test_whole_logarithms_and_lengths_are_exact():
    def exact(x, tens):
        powers = build.apply("exp2", x)
        return build.apply("log2", powers), build.apply("log10", tens), build.apply("hypot", x, 12)

    x = np.arange(20.0)
    (twos, tens, lengths), _ = both(exact, x, 10.0**x)
    assert (twos.tolist(), tens.tolist()) == (x.tolist(), x.tolist())
    assert lengths[[5, 9, 16]].tolist() == [13, 15, 20]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_erfcx_is_within_four_ulp(dtype):
    x, exact = scaled_erfc(dtype)
    is_normal = ~(exact < np.finfo(dtype).tiny)
    (got,), _ = both(lambda x: [build.apply("erfcx", x)], x[is_normal])
    assert ulp_error(got, exact[is_normal]).max() <= 4


def test_formulas_are_not_rearranged():
    def formulas(x):
        round_trip = build.apply("log", build.apply("exp", build.multiply(x, 100)))
        return build.divide(x, 10), build.subtract(build.add(x, 1e16), 1e16), round_trip

    got, want = both(formulas, np.arange(8.0, 40.0))
    np.testing.assert_array_equal(got, want)
