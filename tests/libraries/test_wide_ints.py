"""Python ints that pass 64 bits on their way to a mask or a modulus."""

import itertools
import math
import operator
import random

import numpy as np
import pytest
from harness import check

import numfuse as nf

MASK = 2**64 - 1
MERSENNE = 2**61 - 1
BYTES = np.arange(40, dtype=np.uint8) * 37
EDGES = [0, 1, -1, 63, 2**31, -(2**40) - 5, MERSENNE, 2**63 - 1, -(2**63)]


def lcg(state, n):
    out = np.empty(n)
    for i in range(n):
        state = (state * 25214903917 + 11) % 2**48
        out[i] = state / 2**48
    return out


def fnv(data):
    h = 0xCBF29CE484222325
    for byte in data:
        h ^= int(byte)
        h *= 0x100000001B3
        h &= MASK
    return h, h % 1009, h.bit_length(), h.bit_count(), h > 2**63, h >> 60


def splitmix(state, n):
    out = np.empty(n, np.uint64)
    for i in range(n):
        state = z = (state + 0x9E3779B97F4A7C15) & MASK
        z = ((z ^ (z >> 30)) * 0xBF58476D1CE4E5B9) & MASK
        z = ((z ^ (z >> 27)) * 0x94D049BB133111EB) % 2**64
        out[i] = z ^ (z >> 31)
    return out, state


def xorshift(state, n):
    x, total = int(state[0]), 0.0
    for _ in range(n):
        x ^= (x << 13) & MASK
        x ^= x >> 7
        x ^= (x << 17) & MASK
        total += x / 2**64 if x & 1 else (x >> 11) * 2.0**-53
    state[0] = x
    return total


class Pcg:
    def __init__(self, seed):
        self.state = seed

    def next(self):
        old = self.state
        self.state = (old * 6364136223846793005 + 1442695040888963407) & MASK
        word, turn = (((old >> 18) ^ old) >> 27) & 0xFFFFFFFF, old >> 59
        return (word >> turn | word << (-turn & 31)) & 0xFFFFFFFF


def pcg(seed, n):
    stream = Pcg(seed)
    return [stream.next() for _ in range(n)], stream.state


def lehmer(state, n):
    total = 0
    for _ in range(n):
        state = state * 0xDA942042E4DD58B5 % 2**128
        total += state >> 64
    return total, state


def rolling(data, base, modulus):
    h = 0
    for byte in data:
        product = h * base
        h = (product + int(byte)) % modulus
    return h


def slots(keys, size):
    return np.array([int(key) * 0x61C8864680B583EB & (size - 1) for key in keys])


def collected(data):
    hashes = [int(byte) * 0x9E3779B97F4A7C15 & MASK for byte in data]
    least = MASK
    for h in hashes[1:]:
        least = min(least, h)
    words = np.array(hashes, np.uint64)
    return sorted(hashes), least, sum(hashes), words == hashes[1]


def series(x, terms):
    total = np.zeros_like(x)
    for k in range(terms):
        total += x**k / math.factorial(k) + (-1) ** k / math.factorial(2 * k + 1)
    return total


PROGRAMS = [
    (lcg, 987654321, 9),
    (fnv, BYTES),
    (splitmix, 7, 9),
    (xorshift, np.array([2**63 + 12345], np.uint64), 9),
    (pcg, 42, 9),
    (lehmer, 12345, 9),
    (rolling, BYTES, 10**17 + 3, MERSENNE),
    (slots, BYTES, 1024),
    (collected, BYTES),
    (series, np.array([0.5, -1.0, 2.0]), 25),
]


@pytest.mark.parametrize("case", PROGRAMS, ids=lambda case: case[0].__name__)
def test_programs(case):
    check(*case, backends=["reference"])


@pytest.mark.thorough
@pytest.mark.parametrize("case", PROGRAMS, ids=lambda case: case[0].__name__)
def test_programs_on_each_back_end(case):
    check(*case)


def reductions(a, b, m):
    u = a & MASK
    return (
        *((a * b + a) % m, (a * b - 1) % MERSENNE, a**3 % 1000003, (a * b) >> 64, (a + b) & MASK),
        *(
            u * b // m,
            u * u % (2**64 - 59),
            u % m,
            -u >> 3,
            u < b,
            u == a,
            (u << 5 | u >> 59) & MASK,
        ),
        *(u * b >> (m & 255), (u << (b & 127)) % 2**100, pow(a, b & MASK, m), abs(u * b)),
    )


@pytest.mark.parametrize("backend", ["reference", pytest.param("cpu", marks=pytest.mark.thorough)])
def test_operators_at_the_edges(backend):
    fast, draw = nf.jit(reductions, strict=True, backend=backend), random.Random(0).getrandbits
    triples = [*itertools.product(EDGES, EDGES, EDGES[1:])]
    triples += [(draw(64) - 2**63, draw(64) - 2**63, draw(k % 63) + 1) for k in range(3000)]
    for args in triples[:: 307 if backend == "reference" else 1]:
        assert fast(*args) == reductions(*args), args


def test_a_product_that_is_also_used_whole_keeps_its_check():
    def both(a, b):
        product = a * b
        return product % 1000, product

    assert nf.jit(both, strict=True, backend="reference")(3, 4) == (12, 12)
    with pytest.raises(OverflowError, match="64 bits"):
        nf.jit(both, strict=True, backend="reference")(2**40, 2**40)
    assert nf.jit(both)(2**40, 2**40) == both(2**40, 2**40)


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda a, zero: a * a % zero, ZeroDivisionError),
        (lambda a, zero: (a & MASK) // zero, ZeroDivisionError),
        (lambda a, zero: (a & MASK) >> zero - 1, ValueError),
        (lambda a, zero: np.uint64((a & MASK) + a * a), OverflowError),
        (lambda a, zero: a * a & zero - 1, OverflowError),
        (lambda a, zero: operator.index(a & MASK) + np.int64(zero), OverflowError),
    ],
)
def test_errors(function, error):
    with pytest.raises(error):
        nf.jit(function, strict=True, backend="reference")(-(2**40), 0)
