"""First and second derivatives in every mode, at special points, against mpmath."""

import cmath
import math

import mpmath as mp
import numpy as np
import pytest
from scipy import special

import numfuse as nf

NEAR = [0.0, -0.0, 1e-200, -1e-20, 1e-9, 0.3, -0.5]
WHOLE = [1.0, -1.0, 2.0, -3.0]
FAR = [20.0, -40.0, 300.0]
HUGE = [1e9, -1e20, 1e100, -1e200, 1e300]
POSITIVE = [1e-150, 1e-20, 0.3, 0.5, 1.0, 2.0, 12.0, 40.0, 1e20, 1e150]
EDGES = [1 - 2.0**-20, 2.0**-20 - 1]
PLANE = [1e-9 + 1e-9j, 0.3 - 0.4j, -2 + 1j, 1e-3 + 1.01j, 30 + 1j, 1 - 30j]
FAR_PLANE = [3e-100 + 4e-100j, -3e100 + 1e100j, 1e200 - 1e200j]


def each(function):
    return lambda x: np.array([function(item) for item in x])


def logistic(x):
    return 1 / (1 + mp.exp(-x))


def gelu(x):
    return x * logistic(2 * mp.sqrt(2 / mp.pi) * (x + mp.mpf(0.044715) * x**3))


# A function of arrays, the same of one mpmath number, and points at which it is smooth.
CASES = {
    "tanh": (np.tanh, mp.tanh, NEAR + FAR + HUGE[:1]),
    "sinc": (np.sinc, mp.sincpi, NEAR + WHOLE + [0.63, 0.64, 20.3]),
    "reciprocal": (np.reciprocal, lambda x: 1 / x, POSITIVE[1:]),
    "scaled_reciprocal": (lambda x: 1e-200 * np.reciprocal(x * 1e-200), lambda x: 1 / x, WHOLE),
    "gamma": (each(math.gamma), mp.gamma, [1.0, 2.0, 12.0, 23.0, 1e-20, -2.5]),
    "logaddexp": (
        lambda x: np.logaddexp(x, -1e9),
        lambda x: mp.log(mp.exp(x + 1e9) + 1) - 1e9,
        [-1e9 + step for step in (0, 1, -40, 40)],
    ),
    "arctan2": (lambda x: np.arctan2(x, 3e-200), lambda x: mp.atan2(x, 3e-200), [1e-100, 1.0]),
    "faint_angle": (
        lambda x: np.angle((x + 2j) * 1e-200),
        lambda x: mp.atan2(2, x),
        [0.0, 1.0, -3.0],
    ),
    "hypot": (lambda x: np.hypot(x, 2.0), lambda x: mp.hypot(x, 2), NEAR + HUGE[:3]),
    "hypot_on_an_axis": (
        each(lambda x: math.hypot(x, 0.0, 2.0)),
        lambda x: mp.hypot(x, 2),
        [0.0, 1.0],
    ),
    "xlogy": (lambda x: special.xlogy(x, x + 2), lambda x: x * mp.log(x + 2), NEAR),
    "interp": (
        lambda x: np.interp(x, [0.0, 1, 2, 4], [0.0, 2, 4, 8]) ** 2,
        lambda x: 4 * x**2,
        [0.0, 1.0, 1.5, 2.0, 4.0],
    ),
    "cos_abs": (lambda x: np.cos(3 * abs(x)), lambda x: mp.cos(3 * x), NEAR),
}
FEW = len(CASES)
CASES |= {
    **{
        name: (getattr(np, name), getattr(mp, name.replace("arc", "a")), points)
        for names, points in {
            "sin cos tan sinh cosh exp expm1": NEAR + WHOLE + FAR,
            "arctan arcsinh": NEAR + WHOLE + HUGE,
            "arcsin arccos arctanh log1p": NEAR + EDGES,
            "sqrt cbrt log log10": POSITIVE,
            "arccosh": [1 + 2.0**-20, 2.0, 1e20, 1e200],
        }.items()
        for name in names.split()
    },
    **{
        f"power_{p}": (lambda x, p=p: x**p, lambda x, p=p: x**p, POSITIVE[1:-1] + [0.0] * (p > 1.5))
        for p in (-2, -1.5, -1, -0.5, 0.5, 1.5, 2, 3, 4, 5)
    },
    "run_time_power": (lambda x: x ** (0 * x + 2), lambda x: x**2, [0.3, 2.0]),
    "exponent": (lambda x: 3.0**x + np.exp2(x), lambda x: 3**x + 2**x, NEAR + FAR),
    "log2": (np.log2, lambda x: mp.log(x, 2), POSITIVE),
    "scaled_arctan": (lambda x: 1e200 * np.arctan(x * 1e200), lambda x: -1 / x, [1.0, -2.0]),
    "logaddexp2": (lambda x: np.logaddexp2(x, -x), lambda x: mp.log(2**x + 2**-x, 2), [*WHOLE, 0]),
    "i0": (np.i0, lambda x: mp.besseli(0, x), NEAR + FAR),
    "erf": (special.erf, mp.erf, [*NEAR, 20.0]),
    "erfc": (special.erfc, mp.erfc, [*NEAR, 20.0]),
    "erfcx": (
        special.erfcx,
        lambda x: mp.exp(x * x) * mp.erfc(x),
        [*NEAR, *WHOLE, 3.0, 3.01, -20.0, 20.0, 300.0, 1e9],
    ),
    "ndtr": (special.ndtr, mp.ncdf, [*NEAR, 20.0, -30.0]),
    "gammaln": (
        special.gammaln,
        lambda x: mp.loggamma(x).real,
        [*POSITIVE[1:-2], -0.5, -1e-09, -7.25],
    ),
    "expit": (special.expit, logistic, NEAR + FAR),
    "log_expit": (special.log_expit, lambda x: mp.log(logistic(x)), NEAR + FAR),
    "logit": (special.logit, lambda p: mp.log(p / (1 - p)), [1e-100, 0.25, 0.5, EDGES[0]]),
    "entr": (special.entr, lambda x: -x * mp.log(x), POSITIVE),
    "xlog1py": (lambda x: special.xlog1py(x, x + 2), lambda x: x * mp.log(x + 3), NEAR),
    "remainder": (each(lambda x: math.remainder(x, 3.0) ** 2), lambda x: (x - 3) ** 2, [3.0, 2.0]),
    "modf": (lambda x: np.exp(np.modf(x)[0]), mp.exp, NEAR),
    "rect": (each(lambda x: cmath.rect(3 + x, x).imag), lambda x: (3 + x) * mp.sin(x), NEAR),
    "linspace": (lambda x: np.linspace(0, x, 5)[1] ** 2, lambda x: x**2 / 16, NEAR),
    "sigmoid": (nf.nn.sigmoid, logistic, [0.0, *WHOLE, *FAR]),
    "softplus": (nf.nn.softplus, lambda x: mp.log1p(mp.exp(x)), NEAR + FAR),
    "log_sigmoid": (nf.nn.log_sigmoid, lambda x: mp.log(logistic(x)), NEAR + FAR),
    "silu": (nf.nn.silu, lambda x: x * logistic(x), NEAR + FAR),
    "gelu": (nf.nn.gelu, gelu, [*NEAR, *WHOLE, -10.0, 10.0]),
    "exact_gelu": (lambda x: nf.nn.gelu(x, False), lambda x: x * mp.ncdf(x), [*NEAR, -10.0]),
    "huber": (lambda x: nf.nn.huber_loss(x, 0 * x), lambda x: x**2 / 2, NEAR),
    "binary_cross_entropy": (
        lambda x: nf.nn.binary_cross_entropy(x, 0 * x + 1),
        lambda x: mp.log1p(mp.exp(-x)),
        NEAR + FAR,
    ),
    "stable_softplus": (
        lambda x: np.maximum(x, 0) + np.log1p(np.exp(-abs(x))),
        lambda x: mp.log1p(mp.exp(x)),
        NEAR + FAR,
    ),
    "matern": (
        lambda x: (1 + abs(x)) * np.exp(-abs(x)),
        lambda x: (1 + abs(x)) * mp.exp(-abs(x)),
        [0.0, 2.0],
    ),
    **{
        f"complex_{name}": (getattr(np, name), getattr(mp, name.replace("arc", "a")), points)
        for names, points in {
            "sin cos tan sinh cosh tanh exp expm1": PLANE,
            "sqrt log log1p": PLANE + FAR_PLANE[1:2],
            "arcsin arccos arctan arcsinh arccosh arctanh": PLANE[1:] + FAR_PLANE[1:],
        }.items()
        for name in names.split()
    },
    "complex_sinc": (np.sinc, mp.sincpi, [0j, *PLANE]),
}


def forward(function):
    return lambda x: nf.jvp(function, (x,), (np.ones_like(x),))[1]


def reverse(function):
    return lambda x: nf.vjp(function, x)[1](np.ones_like(x))[0]


def exact(function, points, count):
    # Enough digits for the difference of two values that agree in nearly all of theirs.
    is_mild = all(1e-30 < abs(x) < 200 for x in points if x)
    with mp.workdps(150 if is_mild else 700):
        steps = [mp.mpf(abs(x) or 1) * mp.mpf(10) ** -30 for x in points]
        pairs = zip(map(mp.mpmathify, points), steps, strict=True)
        return np.array([complex(mp.diff(function, x, count, h=h)) for x, h in pairs])


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.thorough] if at >= FEW else [])
        for at, name in enumerate(CASES)
    ],
)
def test_slope_and_curvature(name):
    function, reference, points = CASES[name]
    modes = (forward, reverse)
    firsts = [mode(lambda x: function(x)) for mode in modes]
    seconds = [mode(first) for mode in modes for first in firsts]
    found = nf.jit(lambda x: [way(x) for way in firsts + seconds], strict=True)(
        np.array(points) * 1.0
    )
    for count, results in ((1, found[:2]), (2, found[2:])):
        wanted = exact(reference, points, count)
        # The differences leave 1e-60 where the derivative is zero.
        wanted[(np.abs(wanted) < 1e-25) & np.isin(points, [0, 0.5])] = 0
        for result in results:
            np.testing.assert_allclose(result, wanted, rtol=1e-11, atol=1e-307, err_msg=f"{count}")
