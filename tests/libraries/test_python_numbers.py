"""Python's own numbers, `math` and `cmath`, at the values where they raise or change type."""

import cmath
import itertools
import math
import operator

import numpy as np
import pytest
from harness import BACKENDS, agree

import numfuse as nf

INTS = (0, 1, -1, 2, -7, 63, 64, 2**31, 2**53 + 1, 2**63 - 1, -(2**63))
SMALL = (0, 1, -1, 2, -7, 20, 21, 62, 63, 70)
FLOATS = (0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 2.675, 171.5, 800.0, 2.0**53, 2.0**63, 1e200)
FLOATS += (math.inf, -math.inf, math.nan)
COMPLEX = (0j, 1 + 0j, 1j, -2.5 + 0.5j)
BOOLS = (np.False_, np.True_)


def named(module, names):
    return [getattr(module, name) for name in names.split()]


def comparisons(a, b):
    return a < b, a <= b, a == b, a != b, a > b, b >= a


def of_bools(a, b):
    a, b = bool(a), bool(b)
    return a & b, a | b, a ^ b, a + b, -a, abs(a), a < b, a * 2.5, a.real, a << b


def of_floats(x):
    return bool(x), float(x), complex(x, 2), x.is_integer(), x.real, x.imag, x.conjugate(), x < 3


def of_ints(n):
    bits = n.bit_length(), n.bit_count(), ~n, n >> 3, n & 255, n % 7, n // 2, operator.index(n)
    return bits, float(n), bool(n), round(n), n < 2**70, n == 2.0**53, n / 2**64, n % 2**63


def never_raising(x):
    return [
        f(x)
        for f in (
            math.atan,
            math.tanh,
            math.asinh,
            math.erf,
            math.erfc,
            math.cbrt,
            math.fabs,
            math.isnan,
            math.isinf,
            math.isfinite,
            math.degrees,
            math.radians,
            math.modf,
            math.frexp,
            math.ulp,
        )
    ]


def never_raising_of_two(x, y):
    return (
        math.atan2(x, y),
        math.copysign(1, y),
        math.hypot(x, y),
        math.isclose(x, y),
        math.nextafter(x, y),
        x + y,
        x - y,
        x * y,
    )


RAISING = (
    "sqrt exp expm1 log log1p log10 sin tan asin acosh atanh cosh floor ceil trunc gamma lgamma"
)
TABLE = [
    *((f, INTS, INTS) for f in named(operator, "add sub mul truediv floordiv mod")),
    *((f, INTS, SMALL) for f in named(operator, "lshift rshift")),
    (operator.pow, INTS, (0, 1, 2, 5, 22, 23, 63)),
    *((f, FLOATS, FLOATS) for f in (operator.truediv, divmod, never_raising_of_two)),
    *((f, FLOATS, FLOATS) for f in named(math, "pow fmod remainder log")),
    (operator.pow, FLOATS, (0, 2, -1, 3)),
    *((f, COMPLEX, COMPLEX) for f in named(operator, "mul truediv pow lt")),
    *((comparisons, a, b) for a, b in ((INTS, INTS), (INTS, FLOATS), (FLOATS, INTS))),
    (of_bools, BOOLS, BOOLS),
    *(
        (f, INTS)
        for f in (operator.neg, abs, of_ints, math.isqrt, lambda n: n**3, lambda n: round(n, -1))
    ),
    *(
        (f, FLOATS)
        for f in (int, round, of_floats, never_raising, operator.invert, *named(math, RAISING))
    ),
    (lambda x: (x**2, x**-1), FLOATS),
    (lambda x: (round(x, 2), round(x, 0), round(x / 100, 3)), (*FLOATS, 0.125, 1.005, 0.285)),
    (math.gamma, (1e-9, 0.1, 3.7, 11.99, 12.3, 23.0, 100.2, -0.3, -20.7)),
    (lambda n: (1 << n, 2 ** abs(n)), SMALL),
    (math.factorial, SMALL),
    *((f, SMALL, SMALL) for f in (math.comb, math.perm)),
    *((f, INTS, INTS) for f in (math.gcd, math.lcm)),
    (math.ldexp, FLOATS, (0, -3, 2000)),
    (pow, (3, -7, 2**62 + 1), (0, 5, 2**40 + 3), (0, 1, -5, 1000003, 2**61 - 1)),
    *((f, COMPLEX) for f in (abs, float, *named(cmath, "sqrt exp log sin atanh phase polar"))),
    (cmath.rect, (0.0, -2.0), (0.0, 1.0, math.inf)),
    (lambda x, y: (math.dist((x, y), (1, 2)), math.prod([x, y, 2])), (1.5,), (3,)),
    (
        lambda x: (int(x), float(x), round(x), round(x, 1), math.floor(x), math.sqrt(x)),
        (np.float32(2.56), np.int8(3)),
    ),
]


def limited(function):
    """`function`, with the one difference that compiled code has: ints hold 64 bits."""

    def call(*args):
        result = function(*args)
        for item in result if isinstance(result, tuple) else [result]:
            if type(item) is int and not -(2**63) <= item < 2**63:
                raise OverflowError
        return result

    return call


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("row", TABLE, ids=[row[0].__name__ for row in TABLE])
def test_agrees_with_python(row, backend):
    function, *choices = row
    fast = nf.jit(lambda *args: function(*args), backend=backend, strict=True)
    for args in itertools.product(*choices):
        try:
            agree(fast, limited(function), *args)
        except BaseException as error:
            error.add_note(f"arguments: {args}")
            raise


@pytest.mark.parametrize(("usual", "odd"), [((2, 3), (2, -3)), ((2.0, 0.5), (-2.0, 0.5))])
def test_a_power_of_another_type_is_refused_only_when_it_occurs(usual, odd):
    fast = nf.jit(lambda a, b: a**b, strict=True)
    assert fast(*usual) == pow(*usual)
    with pytest.raises(nf.CaptureError, match="depends on run-time values"):
        fast(*odd)


def test_arithmetic_on_a_loop_index_needs_no_check():
    def total(n):
        result = 0
        for i in range(n):
            result ^= (i + 1) // 2 + (i & 7) * 0 if i >= 0 else 1 // 0
        return result

    assert "overflows" not in nf.jit(total).lower(10).as_text("graph")
