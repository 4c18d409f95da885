"""Ufuncs, operators on arrays, and the other elementwise functions."""

import numpy as np
import pytest
from harness import check
from numeric_samples import SPECIAL, sample, with_nan

import numfuse as nf
from numfuse.libraries.numpy.ufuncs import UFUNCS

X, Y, SMALL = sample(3, 5), sample(5, seed=1), sample(5, dtype="i1")
COMPLEX, MASK = sample(3, 5, dtype=complex), sample(3, 5, dtype=bool)


def accepts(ufunc, *arrays):
    try:
        ufunc.resolve_dtypes((*(a.dtype for a in arrays[: ufunc.nin]), *[None] * ufunc.nout))
    except TypeError:
        return False
    return True


def every_ufunc(a, b):
    ufuncs = tuple(ufunc for ufunc in UFUNCS if accepts(ufunc, a, b))
    return (lambda a, b: {f.__name__: f(*(a, b)[: f.nin]) for f in ufuncs}), (a, b)


def operators(a, b):
    return (
        a + b,
        a - b,
        a * b,
        a / b,
        a // b,
        a % b,
        divmod(a, b),
        a < b,
        a == b,
        a >= b,
        -a,
        abs(a),
    )


def bit_operators(a, b):
    return a & b, a | b, a ^ b, ~a, a << b, a >> b


def in_place(a, b):
    alias, total = a, a.sum()
    before = total
    a += b
    a *= 2
    a **= 2
    a /= 3
    total -= 1
    return alias is a, total, before


def keywords(a, b, mask, out):
    same = np.add(a, b, out=out) is out
    np.multiply(a, 2, out, where=mask)
    whole = np.add(a, 1.5, dtype=np.int16, casting="unsafe")
    return same, whole, np.sqrt(mask, dtype="f4"), np.add(a, b, signature="ff->f")


def overlapping(a):
    np.add(a[1:], a[:-1], out=a[1:])
    np.modf(a[0], a[0], a[1])


def constant_powers(x):
    return [x**p for p in (0, 1, 2, 3, 4, 5, -1, -2, 0.5, 1.5, -0.5, -1.5, 2.0, 0.3)]


def parts(z):
    z.real[0] = 7
    z.imag *= 2
    view = z[1:].imag
    z += 1j
    z[2].real = 3
    return view, np.real(z), z.conj(), z.real.imag, z[0, 0].imag


def mutated(function):
    return lambda *args: function(*args) is args[0]


def type_queries(a, x):
    kinds = np.result_type(a, x), np.can_cast(a, "f4"), np.finfo(a.dtype).eps, np.finfo(x).max
    return kinds, np.isscalar(x), np.isscalar(a), np.iscomplexobj(a), np.isrealobj(x)


CASES = [
    ("special values", *every_ufunc(SPECIAL[:, None], SPECIAL)),
    *(
        (
            f"every ufunc of {a} and {b}",
            *every_ufunc(sample(19, dtype=a), sample(19, dtype=b, seed=1)),
        )
        for a, b in [
            ("f4", "f4"),
            ("f2", "f2"),
            ("c16", "f8"),
            ("i4", "u1"),
            ("?", "?"),
            ("i8", "u8"),
        ]
    ),
    ("operators", operators, (X, Y)),
    ("weak float", operators, (X.astype("f4"), 2.5)),
    ("weak int", operators, (7, SMALL)),
    ("strong scalar", operators, (SMALL, np.float32(2))),
    ("scalars", operators, (np.int16(-7), np.uint8(2))),
    ("no axes", operators, (np.array(3.0), 2)),
    ("empty", operators, (sample(0, 5), Y)),
    ("fortran order", lambda a: (a.T * 2).ravel("K"), (X,)),
    ("forced order", lambda a: np.exp(a, order="F").ravel("K"), (X,)),
    ("list operand", lambda a: ([1, 2, 3, 4, 5] - a, a * [[a[0]], [2]]), (Y,)),
    ("bit operators", bit_operators, (SMALL, sample(5, dtype="u1"))),
    ("in place", in_place, (X, Y)),
    ("in place needs casting", in_place, (SMALL, 1.5)),
    ("in place cannot grow", in_place, (Y, X)),
    ("keywords", keywords, (X, Y, MASK, sample(3, 5, dtype="f4"))),
    ("overlap", overlapping, (X,)),
    ("shape mismatch", lambda a, b: a + b, (X, X.T)),
    ("int does not fit", lambda a, n: a + n, (SMALL, 300)),
    ("constant does not fit", lambda a: a + 300, (SMALL,)),
    ("wide comparison", lambda a, n: (a < n, a > -1000, a == 2**70, a < 2**63), (SMALL, 300)),
    ("unsigned comparison", lambda a, n: (a > n, n == a), (np.array([2**64 - 1, 0], "u8"), -1)),
    ("negative power", lambda a, b: a**b, (SMALL, SMALL)),
    ("constant powers", constant_powers, (SPECIAL,)),
    (
        "constant powers of scalars",
        lambda x: [constant_powers(x[i]) for i in (1, 5, 6, 8)],
        (SPECIAL,),
    ),
    ("run-time root", lambda x, p: (x**p, np.signbit((x**p)[1])), (SPECIAL, 0.5)),
    ("other powers", lambda m, z: (m**2, m**2.0, z**2, z**-1, z**0.5, 2**z), (MASK, COMPLEX)),
    ("none", lambda a: (a == None, a != None, a[0] == None), (Y,)),  # noqa: E711
    ("contains", lambda a, x: (x in a, 0.25 in a, a[1] in a), (X, X[0, 2])),
    ("complex with float64", lambda x: (1j * x, x * 1j), (np.float64(2),)),
    ("parts", parts, (COMPLEX,)),
    ("real has no imag", parts, (X,)),
    (
        "where",
        lambda m, a, n: (np.where(m, a, n), np.where(a, 1, 0.5), np.where(n, 1, 2)),
        (MASK, SMALL, 3),
    ),
    (
        "clip",
        lambda a, b: (np.clip(a, -1, 1), a.clip(b), np.clip(a, max=b), np.clip(0.5, b, 2)),
        (with_nan(X), Y),
    ),
    ("clip ints", lambda a, n: (np.clip(a, -n, n), a.clip(-1000, 3), a.clip(0, 2.5)), (SMALL, 999)),
    ("clip out", mutated(lambda a: np.clip(a, 0, 1, out=a)), (X,)),
    (
        "round",
        lambda a, z, n: (a.round(), np.round(a, 2), np.round(z, 1), np.round(n * 5, -1)),
        (X, COMPLEX, SMALL),
    ),
    (
        "isclose",
        lambda a: (np.isclose(a[:, None], a * (1 + 1e-6)), np.isclose(a, a, equal_nan=True)),
        (SPECIAL,),
    ),
    (
        "allclose",
        lambda a, x: (np.allclose(a, a + 1e-9), np.allclose(a, 1), np.isclose(x, 2)),
        (X, 2.0),
    ),
    (
        "equal",
        lambda a: (np.array_equal(a, a), np.array_equal(a, a, True), np.array_equal(a, a[a > 0])),
        (SPECIAL,),
    ),
    ("equivalent", lambda a, b: (np.array_equiv(a * 0, b * 0), np.array_equiv(a.T, b)), (X, Y)),
    (
        "scalar types",
        lambda a, x: (np.float32(x), np.int8(x), np.bool_(x), np.int32(a), np.complex64(x)),
        (X, 2.5),
    ),
    ("scalar type overflow", lambda n: np.uint8(n), (256,)),
    ("item", lambda a, n: (a.item(7), a.item(1, 2), a[:1, :1].item(), n[0].item()), (X, SMALL)),
    ("item of many", lambda a: a.item(), (X,)),
    ("truth of many", lambda a: bool(a), (X,)),
    ("type queries", type_queries, (X.astype("f4"), 1.0)),
    (
        "infinities",
        lambda a: (np.isposinf(a), np.isneginf(a), np.fix(a), np.isreal(a), np.iscomplex(a)),
        (SPECIAL,),
    ),
    ("angle", lambda z, a: (np.angle(z), np.angle(a, deg=True), np.iscomplex(z)), (COMPLEX, Y)),
    (
        "nan_to_num",
        lambda a: (np.nan_to_num(a), np.nan_to_num(a * 1j, nan=2, posinf=5), np.nan_to_num(a[9])),
        (SPECIAL,),
    ),
    ("nan_to_num in place", mutated(lambda a: np.nan_to_num(a, copy=False)), (SPECIAL,)),
]


@pytest.mark.parametrize(("name", "function", "args"), CASES, ids=[case[0] for case in CASES])
def test_agrees_with_numpy(name, function, args):
    check(function, *args)


def test_a_scalar_exponent_does_not_recompile():
    fast = nf.jit(lambda x, p: x**p)
    for p in (2.0, 0.5, 3.5):
        np.testing.assert_allclose(fast(np.abs(Y), p), np.abs(Y) ** p, rtol=1e-15)
    assert fast.cache_info().compiles == 1


def test_the_curvature_of_sinc_at_zero():
    curvature = nf.jit(nf.grad(nf.grad(np.sinc)), backend="reference")(0.0)
    assert curvature == pytest.approx(-(np.pi**2) / 3, rel=1e-14)
