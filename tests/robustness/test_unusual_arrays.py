"""Arguments that are not plain, aligned, writable arrays."""

import random

import numpy as np
import pandas as pd
import pytest
from harness import agree, assert_same, check

import numfuse as nf

X = np.arange(12.0).reshape(3, 4) - 4


def unaligned(folder):
    array = np.zeros(X.nbytes + 1, np.uint8)[1:].view(X.dtype).reshape(X.shape)
    array[...] = X
    return array


def mapped(mode):
    def load(folder):
        np.save(folder / "x.npy", X)
        return np.load(folder / "x.npy", mmap_mode=mode)

    return load


def field(folder):
    records = np.zeros(X.shape, [("tag", "u1"), ("x", "f8")])
    records["x"] = X
    return records["x"]


KINDS = {
    "read-only": lambda folder: np.frombuffer(X.tobytes()).reshape(X.shape),
    "unaligned": unaligned,
    "byte-swapped": lambda folder: X.astype(X.dtype.newbyteorder()),
    "broadcast": lambda folder: np.broadcast_to(X[0].copy(), X.shape),
    "mapped": mapped("r+"),
    "mapped read-only": mapped("r"),
    "field of records": field,
}


def reads(x):
    return x * 2, x.sum(axis=0), x @ x.T, x[1, 2], x[1:, ::-1] + 0, np.exp(x) > 1, float(x.max())


def writes(x):
    x[1:] += x[:-1]
    x[0, 0] = 5


@pytest.mark.parametrize("kind", KINDS)
def test_an_array_is_read_and_written_as_numpy_does(kind, tmp_path):
    (other := tmp_path / "other").mkdir()
    got, want = KINDS[kind](tmp_path), KINDS[kind](other)
    fast_reads, fast_writes = nf.jit(reads), nf.jit(writes)
    for _ in range(5):  # Later calls are checked natively.
        assert_same(fast_reads(got), reads(want))
        if want.flags.writeable:
            fast_writes(got), writes(want)
        else:
            with pytest.raises(ValueError, match="read-only"):
                fast_writes(got)
        np.testing.assert_array_equal(got, want, strict=True)


def test_lists_where_numpy_takes_them():
    def f(x, values, rows):
        return np.sum(values), x[rows] * values, np.asarray(values)[::-1], np.dot(x, values)

    check(f, X, [1, 2.5, 3, 4], [2, 0])
    check(lambda values: np.array(values).mean(axis=0), X.tolist())


def test_a_long_list_compiles_once_for_its_values():
    fast = nf.jit(lambda values: np.cumsum(np.asarray(values)), strict=True)
    for start in range(3):
        values = [float(start + n) for n in range(50_000)]
        assert_same(fast(values), np.cumsum(values))
    assert fast.cache_info().compiles == 1


def looped(values):
    total = 0
    for at, value in enumerate(values):
        total += value * values[-at]
    return total, values, values[3:6], len(values), max(values), sum(values), np.sum(values)


def appended(values):
    values.append(1.5)


def overwritten(values):
    values[0] = values[1] + 0.5
    return np.array(values)


def shuffled(values):
    random.Random(0).shuffle(values)
    return sorted(values)[:3], values + ["end"]  # noqa: RUF005


def extended_copy(values):
    part = values[:5]
    part.append(np.float32(2))
    return part, [value * 2 for value in values if value > 4990]


@pytest.mark.parametrize("kind", [int, float])
@pytest.mark.parametrize("function", [looped, appended, overwritten, shuffled, extended_copy])
@pytest.mark.thorough
def test_a_long_list_is_still_a_list(function, kind):
    values = list(map(kind, range(5000)))
    fast = check(function, values, backends=["reference"], strict=function is looped)
    for _ in range(2):
        agree(fast, function, values := values[::-1])


def test_too_many_separate_numbers_are_refused():
    with pytest.raises(nf.CaptureError, match=r"`rows` holds more than(.|\n)*np.asarray"):
        nf.jit(lambda rows: np.array(rows), strict=True)(np.ones((10_000, 3)).tolist())


@pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
def test_a_series_where_numpy_takes_one():
    def converted(x, series):
        return (np.asarray(series) * x).sum(), np.dot(x, series), series.to_numpy() + series.values

    def kept(x, series):
        return np.sqrt(abs(series)) + x[0], x[0] * series, np.mean(series), series["b"] + x

    first, second = nf.jit(converted), nf.jit(kept)
    for values in ([1.0, np.nan, 3.0, -4.0], [5.0, 6.0, 7.0, 8.0], [1, 2, 3, 4]):
        series = pd.Series(values, index=list("abcd"))
        assert_same(first(X, series), converted(X, series))
        for got, want in zip(second(X, series), kept(X, series), strict=True):
            assert want.equals(got) if isinstance(want, pd.Series) else not assert_same(got, want)


def test_an_impossible_allocation_raises_memory_error():
    for function in (lambda n: np.ones((n, n)), lambda n: np.sort(np.arange(n * n) % 7)[3]):
        with pytest.raises(MemoryError):
            nf.jit(function)(2**27)


def as_bytes(x):
    x.view(np.uint8)[1] += 1
    return (
        x.view(np.uint8) + 0,
        x.view("<u2"),
        x.byteswap(),
        x.byteswap().view(x.dtype.newbyteorder()),
    )


def new_arrays(x):
    copy, native = x.copy(), np.asarray(x, np.uint16)
    native[0] = copy[1] = 7
    made = np.zeros(3, x.dtype), native.astype(">i4").view(np.uint8), np.sort(x), x + 0
    return x.dtype.isnative, copy, copy[1:], copy.view(np.uint8), native, made


def on_some_paths(x):
    y, history = x.copy(), []
    for _ in range(x[0]):
        history.append(y.copy())
        y = y + 1
    z = x[:2] if x[1] > 2 else x[1:].copy()
    return history, y, y.view(np.uint8), z.view(np.uint8) + 0, z.dtype.isnative


def in_python(x):
    np.random.default_rng(0).shuffle(x)
    return x.tobytes(), x[::-1].copy().tobytes(), repr(x), np.trim_zeros(x), np.emath.sqrt(x)


@pytest.mark.parametrize("function", [as_bytes, new_arrays, on_some_paths, in_python])
@pytest.mark.parametrize("numbers", [[0, 1, 258], [2, 300, 5]])
def test_byte_order_shows_where_it_does_in_numpy(function, numbers):
    check(function, np.array(numbers, ">u2"), strict=function is not in_python)
