"""Rounded functions of real numbers, against references with more precision."""

import functools

import numpy as np
import pytest
import scipy.special
from backends.codegen.maths.harness import (
    CONFIGURATIONS,
    identical,
    operands_for,
    require,
    run,
    ufunc,
    ulp_error,
)

from numfuse.backends.codegen.llvm.target import host

COUNT = 8000
NAMES = """
    exp exp2 expm1 log log2 log10 log1p sin cos tan arcsin arccos arctan sinh cosh tanh
    arcsinh arccosh arctanh cbrt arctan2 hypot power
""".split()  # noqa: SIM905

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
everywhere = pytest.mark.parametrize(
    ("target", "lanes"), CONFIGURATIONS.values(), ids=CONFIGURATIONS
)


def widen(x):
    if x.dtype == np.float64 and np.finfo(np.longdouble).nmant < 63:
        pytest.skip("long double is no wider than float64 here")
    return x.astype(np.longdouble if x.dtype == np.float64 else np.float64)


@functools.cache
def unary_operands(dtype):
    """Special and random values, and many near one, near overflow and near multiples of pi."""
    rng = np.random.default_rng(1)
    info = np.finfo(dtype)
    reach = info.maxexp + info.nmant + 4
    quarter_turns = np.rint(2 ** rng.uniform(0, 45, COUNT)) * np.arccos(np.longdouble(0))
    pieces = [
        operands_for(dtype, 1, COUNT)[0],
        rng.uniform(-1.1, 1.1, COUNT),
        rng.uniform(-10, 10, COUNT),
        rng.uniform(-reach, reach, COUNT),
        1 + rng.standard_normal(COUNT) * 2 ** rng.uniform(-info.nmant, 0, COUNT),
        (info.maxexp + rng.uniform(-2, 2, 500)) * np.log(2),
        quarter_turns,
        [np.ldexp(6381956970095103.0, 797)],  # The float64 nearest to a multiple of pi / 2.
    ]
    return [np.concatenate(pieces).astype(dtype)]


@functools.cache
def binary_operands(dtype):
    """Besides the usual, pairs whose power is spread over the whole finite range."""
    rng = np.random.default_rng(2)
    x, y = operands_for(dtype, 2, COUNT)
    [base] = unary_operands(dtype)
    exponent = rng.uniform(-1.2, 1.05, len(base)) * np.finfo(dtype).maxexp / np.log2(abs(base))
    exponent = np.where(base < 0, np.rint(exponent), exponent).astype(dtype)
    return [np.concatenate([x, base]), np.concatenate([y, exponent])]


@functools.cache
def reference(name, dtype):
    function = getattr(np, name)
    operands = unary_operands(dtype) if function.nin == 1 else binary_operands(dtype)
    return operands, function(*map(widen, operands))


def evaluate(names, operand_lists, target, lanes):
    pairs = zip(names, operand_lists, strict=True)
    cases = [(ufunc(target, name, xs[0].dtype), xs, xs[0].dtype) for name, xs in pairs]
    return run(cases, target, lanes)


@functools.cache
def results(dtype, target, lanes):
    operand_lists = [reference(name, dtype)[0] for name in NAMES]
    return dict(zip(NAMES, evaluate(NAMES, operand_lists, target, lanes), strict=True))


@everywhere
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("name", NAMES)
def test_within_four_ulp(name, dtype, target, lanes):
    operands, exact = reference(name, dtype)
    actual = results(dtype, target, lanes)[name]
    require(ulp_error(actual, exact) <= 4, name, operands, actual, exact)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_scalars_and_vectors_agree(dtype):
    scalar, vector = (
        results(dtype, *CONFIGURATIONS[key]) for key in ("host-scalar", "host-vector")
    )
    for name in NAMES:
        same = identical(scalar[name], vector[name])
        require(same, name, reference(name, dtype)[0], vector[name], scalar[name])


@pytest.mark.parametrize("lanes", [2, 32])
def test_any_lane_count_gives_the_same_bits(lanes):
    names = ["exp", "log", "sin"]
    scalar = results("f4", *CONFIGURATIONS["host-scalar"])
    operands = unary_operands("f4")
    for name, actual in zip(names, evaluate(names, [operands] * 3, host(), lanes), strict=True):
        require(identical(actual, scalar[name]), name, operands, actual, scalar[name])


def test_every_float16_within_one_ulp():
    x = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    x = x[~np.isnan(x)]
    operand_lists = [[x, np.roll(x, 12345)][: getattr(np, name).nin] for name in NAMES]
    actuals = evaluate(NAMES, operand_lists, host(), 8)
    for name, operands, actual in zip(NAMES, operand_lists, actuals, strict=True):
        exact = getattr(np, name)(*map(widen, operands))
        require(ulp_error(actual, exact) <= 1, name, operands, actual, exact)


@everywhere
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_results_that_users_expect_to_be_exact(dtype, target, lanes):
    info = np.finfo(dtype)
    whole = np.arange(1.0, 200)
    twos = np.arange(info.minexp - info.nmant, info.maxexp)
    tens = np.arange(11)
    powers = [(b, n) for b in range(-300, 300) for n in range(60) if abs(b**n) < 2**info.nmant]
    rows = [
        ("power", list(zip(*powers, strict=True)), [b**n for b, n in powers]),
        ("power", [whole**2, np.full_like(whole, 0.5)], whole),
        ("power", [np.full(len(twos), 2), twos], np.ldexp(1.0, twos)),
        ("exp2", [twos], np.ldexp(1.0, twos)),
        ("log2", [np.ldexp(1.0, twos)], twos),
        ("log10", [10**tens], tens),
        ("cbrt", [whole**3], whole),
        ("hypot", [3 * whole, 4 * whole], 5 * whole),
        ("exp", [[0]], [1]),
        ("log", [[1]], [0]),
        ("cos", [[0, 1e-9, np.pi]], [1, 1, -1]),
        ("sin", [[np.pi / 2]], [1]),
        ("cosh", [[0]], [1]),
        ("tanh", [[25, np.inf]], [1, 1]),
        ("arcsin", [[1]], [np.pi / 2]),
        ("arccos", [[1, 0, -1]], [0, np.pi / 2, np.pi]),
        ("arctan", [[1, np.inf]], [np.pi / 4, np.pi / 2]),
        ("erf", [[0, 7, -np.inf]], [0, 1, -1]),
        ("erfc", [[0, np.inf, -np.inf]], [1, 0, 2]),
        ("erfcx", [[0, np.inf, -np.inf, -30]], [1, 0, np.inf, np.inf]),
        ("gammaln", [[1, 2]], [0, 0]),
    ]
    operand_lists = [[np.array(x, dtype) for x in operands] for _, operands, _ in rows]
    actuals = evaluate([row[0] for row in rows], operand_lists, target, lanes)
    for (name, _, expected), operands, actual in zip(rows, operand_lists, actuals, strict=True):
        require(identical(actual, np.array(expected, dtype)), name, operands, actual, expected)


@everywhere
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_logaddexp(dtype, target, lanes):
    names, operands = ["logaddexp", "logaddexp2"], operands_for(dtype, 2, COUNT)
    for name, actual in zip(names, evaluate(names, [operands] * 2, target, lanes), strict=True):
        # The sum can cancel, in NumPy too, so the error is measured against its terms.
        expected = getattr(np, name)(*operands)
        size = np.maximum(abs(expected), abs(np.maximum(*operands)))
        good = identical(actual, expected) | (abs(actual - expected) <= 4 * np.spacing(size))
        require(good, name, operands, actual, expected)


def erf_and_erfc(x):
    """In long double: a series of positive terms near zero, and a continued fraction beyond."""
    a = np.minimum(abs(x), 40).astype(np.longdouble)
    head = a.astype(np.float32).astype(a.dtype)  # Its square is exact.
    gaussian = np.exp(-head * head) * np.exp((head - a) * (head + a)) / np.sqrt(np.arccos(-(a**0)))
    series, fraction = np.ones_like(a), a
    for k in range(300, 0, -1):
        series = 1 + series * 2 * a * a / (2 * k + 1)
        fraction = a + k / 2 / fraction
    near, far = 2 * a * series * gaussian, gaussian / fraction
    tail = np.where(a < 1, 1 - near, far)
    return np.copysign(np.where(a < 1, near, 1 - far), x), np.where(x < 0, 2 - tail, tail)


@everywhere
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_error_functions(dtype, target, lanes):
    [x] = operands_for(dtype, 1, 2000)
    x = np.concatenate([x, np.linspace(-6, 28, 4000), np.linspace(0, 2, 4000)]).astype(dtype)
    actuals = evaluate(["erf", "erfc"], [[x], [x]], target, lanes)
    for name, actual, exact in zip(["erf", "erfc"], actuals, erf_and_erfc(widen(x)), strict=True):
        require(ulp_error(actual, exact) <= 4, name, [x], actual, exact)


@functools.cache
def scaled_erfc(dtype):
    """Operands, and erfcx of them. Beyond 30, a few levels of the continued fraction are exact."""
    [x] = operands_for(dtype, 1, 2000)
    x = np.concatenate([x, np.linspace(-28, 32, 4000), np.linspace(-2, 2, 4000)]).astype(dtype)
    wide = widen(x)
    a = np.minimum(abs(wide), 40)
    head = a.astype(np.float32).astype(a.dtype)
    growth = np.exp(np.longdouble(head * head)) * np.exp((a - head) * (a + head))
    near = erf_and_erfc(wide)[1] * growth
    fraction = wide
    for k in range(20, 0, -1):
        fraction = wide + k / 2 / fraction
    return x, np.where(x > 30, 1 / np.sqrt(np.arccos(np.longdouble(-1))) / fraction, near)


@everywhere
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_erfcx(dtype, target, lanes):
    x, exact = scaled_erfc(dtype)
    [actual] = evaluate(["erfcx"], [[x]], target, lanes)
    require(ulp_error(actual, exact) <= 4, "erfcx", [x], actual, exact)


@everywhere
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_gammaln(dtype, target, lanes):
    [x] = unary_operands(dtype)
    x = x[~(abs(x) < np.finfo(dtype).tiny) | (x == 0)]  # SciPy overflows on subnormals.
    [actual] = evaluate(["gammaln"], [[x]], target, lanes)
    expected = scipy.special.gammaln(x.astype(np.float64)).astype(dtype)
    # SciPy's error, too, is absolute near the zeros, and grows with the terms that cancel.
    size = np.maximum(abs(expected), np.where(x < 0, 8, 1)).astype(dtype)
    good = identical(actual, expected) | (abs(actual - expected) <= 8 * np.spacing(size))
    require(good, "gammaln", [x], actual, expected)
