"""The dimension algebra and its prover, against plain integers."""

import itertools
import operator
import random

import pytest

from numfuse.ir import dims
from numfuse.ir.dims import Symbol

OPERATIONS = [
    *[(function, function) for function in (operator.add, operator.sub, operator.mul)] * 2,
    (dims.floordiv, lambda a, b: a // b if b else 0),
    (dims.minimum, min),
    (dims.maximum, max),
]
N, FREE = Symbol(low=0), Symbol()
INDEX = Symbol(0, dims.of(N) - 1)
SMALL = Symbol(-2, 3)
POINTS = [
    {N: n, FREE: free, INDEX: index, SMALL: small}
    for n, free, small in itertools.product(range(1, 5), (-7, -1, 0, 2), (-2, 0, 1, 3))
    for index in range(n)
]


def random_dim(generator, depth):
    """A dimension, and its value at each point."""
    if not depth:
        leaf = generator.choice([N, FREE, INDEX, SMALL, N, INDEX, -1, 0, 1, 2, 3])
        dim = leaf if isinstance(leaf, int) else dims.of(leaf)
        return dim, [point.get(leaf, leaf) for point in POINTS]
    symbolic, plain = generator.choice(OPERATIONS)
    (a, left), (b, right) = (random_dim(generator, generator.randrange(depth)) for _ in "ab")
    return symbolic(a, b), list(map(plain, left, right))


@pytest.mark.parametrize("seed", range(4))
def test_dimensions_evaluate_as_integers_do(seed):
    generator = random.Random(seed)
    for _ in range(100):
        dim, values = random_dim(generator, 4)
        for point, value in generator.sample(list(zip(POINTS, values, strict=True)), 20):
            assert dims.substitute(dim, point.get) == value, dim


@pytest.mark.parametrize("seed", range(4))
def test_the_prover_claims_nothing_false(seed):
    generator = random.Random(seed)
    for _ in range(500):
        dim, values = random_dim(generator, 4)
        assert not dims.nonnegative(dim - min(values) - 1), dim
        assert not dims.nonnegative(max(values) - 1 - dim), dim


def test_the_prover_handles_index_arithmetic():
    n, index = dims.of(N), dims.of(INDEX)
    assert dims.nonnegative(n - 1 - index)
    assert dims.nonnegative(n * n - 1 - (n * index + index))
    assert dims.nonnegative(2 - dims.of(FREE) % 3)
    assert dims.minimum(index, n) == index


def test_equal_polynomials_are_equal():
    n, free = dims.of(N), dims.of(FREE)
    assert (n + free) * (n - free) + 1 == 1 + n * n - free * free
    assert hash(n + 2 - 2) == hash(n)
    assert n - n == 0 == n * 0
    assert (4 * n + 2) // 2 == 2 * n + 1
    assert dims.exact_quotient(n * n - 1, n + 1) == n - 1
    assert dims.coefficient(n * free + 3, FREE) == n
    assert dims.coefficient(free * free, FREE) is None
