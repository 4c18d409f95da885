"""Code that was written for Numba gives what it gives when Numba runs its helpers."""

import math

import numpy as np
import pytest
from harness import check

import numfuse as nf

numba = pytest.importorskip("numba")
pytestmark = pytest.mark.thorough  # Numba takes seconds to load.
njit = numba.njit
X = np.linspace(-2.0, 3.0, 7)
SCALE = 2.0
BITS = 64
TABLE = np.array([3, 1, 4, 1, 5])


def test_prange_and_scalar_types():
    def pairs(x):
        out = np.zeros(len(x))
        for i in numba.prange(len(x)):
            for j in numba.prange(1, len(x), 2):
                out[i] += numba.float32(x[i]) * x[j]
        return out, numba.int32(x[-1]), numba.boolean(x[0])

    check(pairs, X)


@njit
def bump(a, k=0.5):
    for i in range(a.size):
        a[i] += k * i


@njit
def fnv(data):
    h = numba.uint64(0xCBF29CE484222325)
    for byte in data:
        h = (h ^ byte) * numba.uint64(0x100000001B3)
    return h


@njit
def wraps(n):
    h = 1
    for i in range(n):
        h = h * 6364136223846793005 + TABLE[i % 5]
    return h, h >> 3, h // 7, h % 10, numba.uint64(h) & (2**64 - 1)


@njit("int32(int32, float32)")
def narrows(a, b):
    return a * b


@njit
def promotes(a, y):
    total = 0
    for item in y:
        total += item * 0.1
    return a[0] * a[1], -a[0], abs(a[1]), a[0] / a[1], total, y[0] * y[1], max(a[0], y[0])


@numba.extending.register_jitable
def square(x):
    return x * x


@njit
def mathematics(x):
    def twice(y):
        return y + y

    return math.sqrt(x), math.floor(x), int(x), round(x), np.exp(x), twice(x) ** 2, square(2**40)


@njit(cache=False, nogil=True)
def arrays(x, flag):
    if flag:
        return 1
    y = np.zeros(len(x), numba.float64)
    bump(y, k=2)
    y[1:] += np.sqrt(np.abs(x[:-1])) * 2
    return y.sum() + np.dot(x, y)


@njit
def picks(a, least):
    kept = []
    for item in a:
        if item > least:
            kept.append(item)
    if kept:
        kept[0] = 2.5
    return np.array(kept)


@njit(parallel=True)
def scaled_rows(x):
    out = np.empty(len(x))
    for i in numba.prange(len(x)):
        out[i] = x[i] / SCALE
    return out


@numba.vectorize(["float32(float32, float32)", "float64(float64, float64)"])
def ratio(a, b):
    return a / b if a > 0 else 0


@numba.vectorize
def cube(a):
    return a * a * a


@numba.guvectorize(["void(float64[:], int64, float64[:])"], "(n),()->()")
def moment(x, k, out):
    out[0] = 0
    for item in x:
        out[0] += item**k


CALLERS = {
    "writes": lambda: (lambda x: (bump(x), bump(x[::2], 3), x.sum()), X.copy()),
    "unsigned": lambda: (lambda data: fnv(data) % 1000 + fnv(data), np.arange(9, dtype="u1")),
    "wrapping": lambda: (lambda n: wraps(n), 9),
    "signature": lambda: (lambda a, b: narrows(a, b), 2**32 + 7, 1.7),
    "promotion": lambda: (lambda a, y: promotes(a, y), np.int8([-128, 99]), np.float32(X)),
    "math": lambda: (lambda x: (mathematics(x[0] - 0.5), mathematics(x[-1])), X),
    "arrays": lambda: (lambda x: (arrays(x, True), arrays(x, x[0] > 0)), X),
    "vectorize": lambda: (lambda x: (ratio(x[:, None], x.round()), ratio(np.float32(x), 3)), X),
    "dynamic": lambda: (lambda a, x: (cube(a), cube(x), cube(x[0])), np.int8([100, 3]), X),
    "guvectorize": lambda: (lambda x: (moment(x, 2), moment(x, np.arange(3))), X),
    "lists": lambda: (lambda a: (picks(a, 3), picks(a, 99)), np.arange(200, dtype="i4") % 9),
    "parallel": lambda: (lambda x: scaled_rows(x), X),
    "itself": lambda: (wraps, 5),
}


@pytest.mark.parametrize("name", CALLERS)
def test_helpers(name):
    with np.errstate(all="ignore"):
        check(*CALLERS[name]())


def test_a_helper_is_differentiated():
    energy = njit(lambda x: math.sin(x[0]) * x[1] ** 2)
    slope = nf.grad(lambda x: energy(x))(X[:2])
    assert np.allclose(slope, [np.cos(X[0]) * X[1] ** 2, 2 * np.sin(X[0]) * X[1]])


def test_division_by_zero_follows_the_error_model():
    strict, loose = njit(lambda a, b: a / b), njit(error_model="numpy")(lambda a, b: a / b)
    assert nf.jit(lambda x: loose(x[0], 0.0), strict=True)(X) == -np.inf
    with pytest.raises(ZeroDivisionError):
        nf.jit(lambda x: strict(x[0], x[1] * 0), strict=True)(X)


def test_globals_stay_as_numba_read_them(monkeypatch):
    scaled = njit(lambda x: x * SCALE)
    scaled(1.0)
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    check(lambda x: scaled(x[0]), X)


def replaced(x):
    return x


numba.extending.overload(replaced)(lambda x: lambda x: -x)


def shifts_in_place(x):
    x[1:] += x[:-1]
    return x[-1]


@pytest.mark.parametrize(
    "source",
    [
        lambda x: replaced(x[0]),
        lambda x: (x.astype(np.float32) * 0.1)[1],
        lambda x: x[0] + (2**BITS - 1),
        shifts_in_place,
    ],
)
def test_what_may_differ_is_left_to_numba(source):
    helper = njit(source)
    with pytest.raises(nf.CaptureError, match="Numba"):
        nf.jit(lambda x: helper(x), strict=True)(X.copy())
    check(lambda x: helper(x), X.copy(), strict=False, backends=["cpu"])


def test_typed_containers():
    from numba.typed import Dict, List

    def tally(x):
        counts = Dict.empty(key_type=numba.types.int64, value_type=numba.float64)
        large, cells = List(), Dict()
        for item in x:
            counts[int(item)] = counts.get(int(item), 0) + 1
            cells[int(item), 1] = item
            if item > 0:
                large.append(item)
        total = 0.0
        for key, count in counts.items():
            total += key * count
        for item in large:
            total += item
        return total, len(large), large[-1], counts[0], 7 in counts, isinstance(cells, Dict)

    def returns(x):
        made = List.empty_list(numba.float64)
        made.append(x[0])
        return made

    check(tally, X)
    with pytest.raises(nf.CaptureError, match="typed container"):
        nf.jit(returns, strict=True)(X)
    with pytest.warns(nf.HostCallWarning):
        assert type(nf.jit(returns)(X)) is List
