"""Strings that a run-time index reads."""

import collections
import types

import numpy as np
import pytest
from harness import BACKENDS, agree, check

import numfuse as nf

RANDOM = np.random.default_rng(0)
DNA, PROSE = ("".join(RANDOM.choice(list(letters), 90)) for letters in ("ACGT", "Abcdefgh é.,"))
PAIRS = {(a, b): 2 if a == b else -1 for a in "ACGT" for b in "ACGT"}
WEIGHTS = {"A": 0.5, "C": 1.5, "G": 2.5, "T": 3.5}


def edit_distance(a, b):
    row = np.arange(len(b) + 1)
    for i in range(len(a)):
        diagonal, row[0] = row[0], i + 1
        for j, letter in enumerate(b, 1):
            best = min(diagonal + (a[i] != letter), row[j] + 1, row[j - 1] + 1)
            diagonal, row[j] = row[j], best
    return row[-1]


def scored(a, b, weights=WEIGHTS):
    total = 0.0
    for i in range(1, len(a)):
        total += PAIRS[a[i - 1], a[-i]] * weights[a[i]] + weights.get(b[i].upper(), 0.25)
    return total


def classified(a, b):
    counts = np.zeros(256, int)
    for x, y in zip(a, reversed(b), strict=True):
        counts[ord(y)] += y.isalpha() + (x + y < "Cd") + (y.lower() in "aeiou")
    return counts, sum(letter in {"G", "C"} for letter in a), a.count("G"), "GA" in a


def past_the_end(a, b):
    return sum(ord(a[2 * i]) for i in range(len(b)))


def translated(a, b):
    return "".join({"A": "T", "T": "A"}.get(letter, letter) for letter in a), sorted(b), set(b)


def counted(a, b):
    counts, last = {}, None
    for letter in b:
        if letter != last:
            counts[letter] = counts.get(letter, 0) + 1
        last = letter
    return counts, last, collections.Counter(a), list(a), max(b), np.array(list(a)) == "A"


def with_a_missing_key(a, b):
    return [WEIGHTS[letter] for letter in b]


def read_from_a_defaultdict(a, b):
    counts = collections.defaultdict(int)
    return sum(counts[letter] for letter in a), counts


def as_attributes(a, b):
    weights = types.SimpleNamespace(**WEIGHTS)
    return sum(getattr(weights, letter) for letter in a)


def among_others(a, b):
    counts = collections.Counter("AAC")
    return sum(counts[a[i]] * (a[i] in [a[i - 1], a[i - 2]]) for i in range(len(a)))


NATIVE = [edit_distance, scored, classified, past_the_end, among_others]
OTHERS = [translated, counted, with_a_missing_key, read_from_a_defaultdict, as_attributes]


@pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
@pytest.mark.parametrize("program", [*NATIVE, *OTHERS])
def test_it_runs_as_in_python(program):
    agree(nf.jit(program, backend=BACKENDS[-1], strict=program in NATIVE), program, DNA, PROSE)


def test_a_run_time_bool_is_an_index():
    def signs(x):
        return "-+"[x > 0], [-1, 1][x > 0]

    fast = nf.jit(lambda x: signs(float(x[0])), backend="reference")
    assert [fast(np.ones(1)), fast(-np.ones(1))] == [("+", 1), ("-", -1)]


def test_a_format_that_rejects_a_value_raises_where_it_stands():
    def labels(x, codes):
        faults = 0
        for value, code in zip(x, codes, strict=True):
            try:
                "%s is %5d" % (f"{value:.1f}", value), f"{code:c}"  # noqa: B018, UP031
            except ValueError:
                faults += 1
            except OverflowError:
                faults += 10
        return faults

    x, codes = np.array([1, np.nan, -np.inf, 2, 3]), np.array([65, 65, 65, -1, 2**21])
    assert check(labels, x, codes)(x, codes) == 31
    check(lambda value: ("%d" % value, 0)[1], np.nan)  # noqa: UP031
    assert "check" not in nf.jit(lambda v: f"{v:.2f} {v}").lower(1.0).as_text("graph")
