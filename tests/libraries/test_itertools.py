"""Iterators and splits whose length, or whose choice of items, is known only at run time."""

import itertools

import numpy as np
import pytest
from harness import agree, check, whole_graph

import numfuse as nf

RANDOM = np.random.default_rng(0)
SAMPLES = [RANDOM.normal(size=40), RANDOM.normal(size=40) + 9, RANDOM.normal(size=40) - 9]


def weighed(rows):
    return [sum([v * (at + 1) for at, v in enumerate(row)]) for row in rows]


def split_by_a_list(x):
    cuts = [at for at in range(len(x)) if x[at] > 1]
    return np.array_split(x.reshape(2, 20), cuts, axis=-1)


PROGRAMS = [
    lambda x: list(itertools.compress(x, x[5:] > 0)),
    lambda x: list(itertools.compress(range(40), (v > 0 for v in x))),
    lambda x: list(itertools.dropwhile(lambda v: v < 1, x)),
    lambda x: list(itertools.filterfalse(lambda v: v < 1, x)),
    lambda x: list(itertools.filterfalse(None, np.round(x))),
    lambda x: weighed(itertools.permutations(x[x > 1][:7], 3)),
    lambda x: weighed(itertools.permutations(x[:3])),
    lambda x: weighed(itertools.combinations_with_replacement(x[x > 1][:7], 3)),
    lambda x: [a * b for a, b in zip(x[x > 0], itertools.repeat(x[0]))],
    lambda x: list(map(pow, x[x > 0], itertools.repeat(2))),
    lambda x: [x[at] for at in itertools.repeat(1, times=3)],
    lambda x: [part.sum() for part in np.split(x, np.flatnonzero(x > 1))],
    lambda x: np.split(x, 30 - 3 * np.flatnonzero(x > 1)),
    split_by_a_list,
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_it_is_a_native_loop(program):
    fast = nf.jit(program, backend="reference", strict=True)
    for sample in SAMPLES:
        agree(fast, program, sample)


def through_a_piece(x):
    for part in np.split(x, np.flatnonzero(x > 1)):
        part *= 2


def behind_the_pieces(x):
    parts = np.split(x, np.flatnonzero(x > 1))
    x *= 2
    return parts[0].sum()


@pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
@pytest.mark.parametrize("program", [through_a_piece, behind_the_pieces])
def test_a_write_that_pieces_would_share_is_refused(program):
    with pytest.raises(nf.CaptureError):
        whole_graph(program, backend="reference")(SAMPLES[0].copy())
    check(program, SAMPLES[0], strict=False)
