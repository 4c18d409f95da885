"""Reductions, norms and the methods of ufuncs."""

import numpy as np
import pytest
from harness import check
from numeric_samples import sample, with_nan

import numfuse as nf

X, CUBE, MASK = sample(4, 5), sample(2, 3, 4), sample(4, 5, dtype=bool)
INTS, INDEX = sample(4, 5, dtype="i2"), np.array([0, 3, -1, 0, 2])
TOTALS = (np.sum, np.prod, np.mean, np.var, np.std, np.any, np.all, np.count_nonzero)
EXTREMES = (np.max, np.min, np.argmax, np.argmin)


def along(functions, *axes, **keywords):
    return lambda a: [[f(a, axis=axis, **keywords) for f in functions] for axis in axes]


def methods(a):
    extremes = a.max(), a.min(0), a.argmax(1), a.argmin(), np.ptp(a, 0)
    return (
        extremes,
        a.sum(1),
        a.prod(),
        a.mean(0),
        a.var(),
        a.std(ddof=1),
        a.any(),
        a.cumsum(),
        a.cumprod(0),
    )


def masked(a, mask):
    moments = (
        a.mean(1, where=mask),
        np.var(a, where=mask),
        np.std(a, 0, where=mask[0], correction=1),
    )
    return (
        moments,
        a.sum(0, where=mask, initial=2),
        a.max(1, where=mask, initial=-1),
        np.all(a > 0, where=mask),
    )


def into(a, out, positions):
    first = np.sum(a, 0, out=out[0])
    np.mean(a, 0, out=out[1])
    a.std(0, out=out[2])
    a.argmax(0, out=positions)
    np.cumsum(a, 1, out=a)
    return first


def selected(a, limit):
    chosen = a[a > limit]
    return chosen.sum(), chosen.mean(), chosen.var(), chosen.cumsum(), np.linalg.norm(chosen)


def ufunc_methods(*ufuncs):
    return lambda a: [
        (
            f.reduce(a),
            f.reduce(a, 1, keepdims=True),
            f.accumulate(a, 1),
            f.reduceat(a, [0, 3, 1, 1], 1),
            f.outer(a[0], a),
        )
        for f in ufuncs
    ]


def scattered(a, b, index):
    np.add.at(a, index, b)
    np.subtract.at(a, (index, index), 1)
    np.maximum.at(a[1], index, b)
    np.multiply.at(a, (slice(1, 3), index), 2)
    np.negative.at(a, index)
    np.add.at(a, a > 0, 1)


def norms(*orders, **keywords):
    return lambda a: [np.linalg.norm(a, order, **keywords) for order in orders]


CASES = [
    *(
        (f"all of {dtype}", along(TOTALS + EXTREMES, None, 1), (sample(4, 5, dtype=dtype),))
        for dtype in ("?", "i1", "u4", "f2", "f4", "c16")
    ),
    ("several axes", along((*TOTALS, np.max), (0, 2), (), keepdims=True), (CUBE,)),
    ("nan", along(TOTALS + EXTREMES, None, 0, keepdims=True), (with_nan(X),)),
    ("empty", along(TOTALS, None, 0, 1), (sample(0, 3),)),
    ("scalar", along(TOTALS + EXTREMES, None), (2.5,)),
    ("layout", lambda a: a.T.sum(1).ravel("K"), (CUBE,)),
    ("empty max", lambda a: a.max(0), (sample(0, 3),)),
    ("empty max at run time", lambda a: a[a > 9].max(), (X,)),
    ("empty argmin at run time", lambda a: a[a > 9].argmin(), (X,)),
    ("bad axis", lambda a: a.sum(2), (X,)),
    ("repeated axis", lambda a: a.sum((0, 0)), (X,)),
    ("methods", methods, (X,)),
    ("methods of ints", methods, (INTS.T,)),
    ("dtype", along((np.sum, np.mean, np.cumsum, np.var), 0, dtype="f4"), (INTS,)),
    ("long float16 sum", lambda a: (a.sum(), a.mean()), (np.ones(5000, "f2"),)),
    ("where", masked, (X, MASK)),
    ("where needs initial", lambda a, mask: a.max(where=mask), (X, MASK)),
    ("out", into, (X, sample(3, 5, dtype="f4"), np.zeros(5, int))),
    ("run-time size", selected, (X, 0.0)),
    ("nothing selected", selected, (X, 9.0)),
    ("float ufuncs", ufunc_methods(np.add, np.subtract, np.logaddexp, np.fmin, np.heaviside), (X,)),
    (
        "int ufuncs",
        ufunc_methods(np.multiply, np.gcd, np.lcm, np.bitwise_xor, np.logical_or),
        (INTS,),
    ),
    ("bool ufuncs", ufunc_methods(np.logical_and, np.not_equal, np.add), (MASK,)),
    (
        "ordered with initial",
        lambda a, m: (np.divide.reduce(a, initial=2, where=m), np.hypot.reduce(a, None)),
        (X, MASK),
    ),
    ("not reorderable", lambda a: np.subtract.reduce(a, None), (X,)),
    ("reduceat out of range", lambda a, index: np.add.reduceat(a, index), (X, INDEX)),
    ("at", scattered, (X, sample(5), INDEX)),
    ("at with casts", scattered, (INTS, sample(5) * 3, INDEX)),
    ("at out of range", scattered, (X, sample(5), INDEX + 1)),
    ("vector norms", norms(None, 0, 1, 2, 3, np.inf, -np.inf, -1, axis=1), (X.astype("f4"),)),
    ("matrix norms", norms(None, "fro", 1, -1, np.inf, axis=(2, 0), keepdims=True), (CUBE,)),
    ("singular norms", norms(2, -2, "nuc"), (X,)),
    ("named norms", lambda a: (np.linalg.vector_norm(a), np.linalg.matrix_norm(a)), (CUBE * 1j,)),
]


@pytest.mark.parametrize(("name", "function", "args"), CASES, ids=[case[0] for case in CASES])
def test_agrees_with_numpy(name, function, args):
    check(function, *args)


def test_an_unknown_keyword_is_refused_by_name():
    with pytest.raises(nf.CaptureError, match="axes="):
        nf.jit(lambda a: np.add(a, a, axes=[0]), strict=True)(X)
