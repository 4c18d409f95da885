"""Random keys of every kind, read and written, against NumPy."""

import operator

import numpy as np
import pytest
from harness import agree, check

import numfuse as nf


def random_array(rng):
    shape = tuple(rng.choice([0, 1, 2, 3, 4, 5], rng.integers(0, 5), p=[0.04, 0.1, *[0.215] * 4]))
    array = np.arange(float(np.prod(shape))).reshape(shape)
    return array.transpose(rng.permutation(array.ndim)) if rng.random() < 0.4 else array


def random_part(rng, sizes):
    """One part of a key, and how many axes it uses."""
    size = sizes[0] if sizes else 2

    def integers(*shape):
        return rng.integers(-size - (rng.random() < 0.05), max(size, 1), shape)

    def bound():
        return None if rng.random() < 0.4 else int(rng.integers(-6, 7))

    match rng.integers(11):
        case 0 | 1:
            return int(integers()), 1
        case 2 | 3 | 4:
            return slice(bound(), bound(), [None, None, 1, 2, -1, -2][rng.integers(6)]), 1
        case 5:
            return [None, ..., True, np.array(0)][rng.integers(4)], 0
        case 6:
            return integers(2).tolist(), 1
        case 7 | 8:
            return integers(*[(2,), (3, 1), (1,)][rng.integers(3)]).astype(np.int8), 1
    used = min(int(rng.integers(1, 3)), max(len(sizes), 1))
    return rng.random(sizes[:used]) < 0.5, used


def random_key(rng, shape):
    parts = []
    while rng.random() < 0.8 and (shape or rng.random() < 0.2):
        part, used = random_part(rng, shape)
        parts, shape = [*parts, part], shape[used:]
    return parts[0] if len(parts) == 1 else tuple(parts)


def read_then_write(array, key):
    found = array[key]
    found += 100  # Which reaches the array only through a view.
    array[key] = found * 2
    array[key] *= 3
    before = array.copy()
    array[key] = -1
    return found, before


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("static", [(), ("key",)])
def test_random_keys(seed, static):
    rng = np.random.default_rng(seed)
    for trial in range(30):
        array = random_array(rng)
        key = random_key(rng, array.shape)
        dynamic = {"array": {0: "n"}} if array.ndim and trial % 3 == 0 else None
        backend = "cpu" if trial % 10 == seed else "reference"
        options = {"backend": backend, "static_argnames": static, "dynamic_axes": dynamic}
        agree(nf.jit(read_then_write, strict=True, **options), read_then_write, array, key)


def test_one_compile_serves_every_slice():
    def part(x, start, stop, step):
        return x[start:stop:step].copy(), x[start::step].sum(), x[:stop].sum()

    fast, ends = nf.jit(part), [-(2**63), -9, -5, -2, 0, 1, 4, 5, 9, 2**63 - 1]
    for start in ends:
        for stop in ends:
            for step in (-(2**63), -3, -1, 0, 1, 2, 2**63 - 1):
                agree(fast, part, np.arange(5.0), start, stop, step)
    assert fast.cache_info().compiles == 1


@pytest.mark.parametrize("key", [1.0, "a", np.ones(2), (0, 0), (..., ...), 2**70, slice(1.0), []])
def test_odd_keys(key):
    check(operator.getitem, np.arange(3), key, strict=False, backends=["reference"])


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.float32, bool])
def test_what_an_element_accepts(dtype):
    def store(x, item):
        x[0] = item

    items = [300, -1, 2.7, np.nan, 1j, np.int64(300), np.float64(-2.5), [1], np.ones(2), np.ones(1)]
    for item in items:
        check(store, np.zeros(2, dtype), item, strict=False, backends=["reference"])


@pytest.mark.parametrize("rows", [0, 1, 3])
@pytest.mark.parametrize("chosen", [0, 1, 2])
def test_a_value_that_turns_out_empty_may_have_extra_axes(rows, chosen):
    def store(x, table, keep):
        places = np.flatnonzero(keep)
        x[places] = table[:, places]

    arguments = np.zeros(3), np.ones((rows, 3)), np.arange(3) < chosen
    check(store, *arguments)
    check(store, *arguments, dynamic_axes={"table": {0: "rows"}})
