"""Strings and bytes as run-time values: one compile serves every word."""

import itertools

import numpy as np
import pytest
from harness import IS_CONFORMANCE, assert_same

import numfuse as nf

WORDS = ["GATTACA TTAGGC at", "", "aé😀\0 abba\ud800 \0", "AAAAAAAAAAAAA", "x", "\u2003Ǆǅ ٣1 "]
PARTS = ["TTA", "", "AA", "b", " ", "x"]
COMPLEMENTS = {"A": "T", "C": "G", "G": "C", "T": "A"}
CODONS = {"".join(codon): at for at, codon in enumerate(itertools.product("ACGT", repeat=3))}


def outcome(function, *args):
    try:
        return function(*args)
    except (ValueError, IndexError, KeyError, TypeError) as error:
        return type(error).__name__, error.args


def agrees(function, calls, backend="cpu", most_compiles=1):
    if IS_CONFORMANCE:
        pytest.skip("on other back ends a string is a constant")
    fast = nf.jit(function, strict=True, backend=backend)
    for args in calls:
        assert_same(outcome(fast, *args), outcome(function, *args), repr(args))
    assert fast.cache_info().compiles <= most_compiles


def edit_distance(a, b):
    row = np.arange(len(b) + 1)
    for i, x in enumerate(a, 1):
        corner, row[0] = row[0], i
        for j in range(1, len(b) + 1):
            corner, row[j] = row[j], min(row[j] + 1, row[j - 1] + 1, corner + (x != b[j - 1]))
    return row[-1]


def shifted_and_longest_palindrome(a, b):
    shifted, best = "", b
    for i, letter in enumerate(a):
        shifted += chr((ord(letter) - 62) % 26 + 65) if "A" <= letter <= "Z" else letter
        for size in range(1, 5):
            word = a[i : i + size]
            if word == word[::-1] and len(word) > len(best):
                best = word
    return shifted, best


def run_lengths(a, b):
    parts, start = [], 0
    for stop in range(1, len(a) + 1):
        if stop == len(a) or a[stop] != a[start]:
            parts.append(f"{a[start]}{start - stop}")
            start = stop
    return parts, b.join(parts)


def translated(a, b):
    codons = [CODONS[a[i : i + 3]] for i in range(len(a)) if a[i : i + 3] in CODONS]
    return codons, "".join(COMPLEMENTS.get(x, "N") for x in reversed(a)), sum(x in b for x in a)


def bits_of_counts(a, b):
    bits = ""
    for letter in a:
        bits += "1" if ord(letter) % 2 else "0"
    return bits, "".join(sorted(a))


@pytest.mark.parametrize(
    "function",
    [
        edit_distance,
        shifted_and_longest_palindrome,
        *(
            pytest.param(function, marks=pytest.mark.thorough)
            for function in (run_lengths, translated, bits_of_counts)
        ),
    ],
)
def test_one_compile_serves_every_word(function):
    agrees(function, zip(WORDS, PARTS, strict=True), most_compiles=2)


def at_run_time(*texts):
    for text in texts:
        for _ in text:
            break


def searches(a, b, i, j):
    at_run_time(a, b)
    return (
        (a[i:j], a[j:i:-2], a + b, b * i, b in a, a < b, a >= b, a == b, a != 3, bool(a)),
        (a.find(b), a.rfind(b, i), a.find(b, i, j), a.count(b), a.count(b, i, j)),
        (a.startswith(b), a.endswith((b, a), i, j), a.removeprefix(b), a.removesuffix(b)),
    )


def pieces(a, b, i, j):
    at_run_time(a, b)
    return (
        (a.strip(), a.lstrip(b), a.split(), a.split(None, i), a.replace(b, a[:2], j)),
        (a.isalpha(), a[-2:].isspace(), a[:3].isupper(), a.islower(), a.upper(), a.split(b)),
    )


BOUNDS = [(0, 99), (2, 5), (-4, -1), (30, 40), (1, 1), (5, 2)]
CALLS = [(a, b, *BOUNDS[at % 6]) for at, (a, b) in enumerate(itertools.product(WORDS, PARTS * 2))]
CALLS += [("AAAAAA", b, *bounds) for b in ("", "A", "AA") for bounds in BOUNDS]
AS_BYTES = [(a.encode(errors="ignore"), b.encode(), i, j) for a, b, i, j in CALLS]


def test_operators_and_searches():
    agrees(searches, CALLS, "reference")


@pytest.mark.thorough
@pytest.mark.parametrize("function", [searches, pieces])
@pytest.mark.parametrize("calls", [CALLS, AS_BYTES], ids=["str", "bytes"])
def test_methods(function, calls):
    agrees(function, calls)


def test_errors_are_pythons():
    def look(a, i):
        at_run_time(a)
        return COMPLEMENTS[a[i]], a.index("T"), ord(a[1:])

    calls = [("AT", 0), ("AT", 2), ("AT", -3), ("xT", 0), ("AC", 0), ("ATT", 1)]
    agrees(look, calls, "reference")


@pytest.mark.thorough
def test_integers_are_parsed():
    def parse(a):
        at_run_time(a)
        return int(a), int(a[-1])

    texts = ["12", " -1_0", "+7", "٣1", "", "1 2", "1_", "_1", "--1", "- 1", "1.5", "\x1c1", "3 "]
    agrees(parse, [(text,) for text in [*texts, str(-(2**63))]])


def test_a_string_that_changes_becomes_a_run_time_value():
    agrees(lambda a: (a == a[::-1], a.count("A")), [(word,) for word in WORDS], most_compiles=2)


def test_a_string_that_selects_code_stays_a_constant():
    def select(x, mode, spec):
        return np.einsum(spec, x) if mode == "fast" and len(spec) else (x, mode)

    fast, x = nf.jit(select, strict=True, backend="reference"), np.arange(4.0).reshape(2, 2)
    for mode, spec in [("fast", "ij->ji"), ("fast", "ii"), ("slow", "ii"), ("fast", "ij->i")] * 2:
        assert_same(fast(x, mode, spec), select(x, mode, spec))


def test_what_only_a_constant_can_do_still_compiles():
    def named(x, axes):
        return [getattr(x, "sum" if letter.title() == "S" else "max")() for letter in axes]

    agrees(named, [(np.arange(3.0), axes) for axes in ("sm", "mms")], "reference", 2)


@pytest.mark.thorough
def test_formatted_integers_are_text():
    def digits(n):
        text = str(n)
        return sum(map(int, text.lstrip("-"))), text == text[::-1], f"{n}:".zfill(6), "ab" * (n % 3)

    agrees(digits, [(n,) for n in (0, 121, -45, 2**63 - 1, -(2**63))])


@pytest.mark.thorough
def test_lines_and_parts():
    def cut(a):
        at_run_time(a)
        table = str.maketrans("ab", "ba")
        return a.splitlines(), a.splitlines(True), a.rpartition("\r"), a.translate(table)

    agrees(cut, [(a,) for a in ("a\r\nb\n\nc\r", "", "é\u2028\r\r\n", "ab\n" * 300, "\0\n" * 300)])


@pytest.mark.thorough
def test_a_long_list_of_words_is_data():
    def ranked(words):
        mirrored = [at for at, word in enumerate(words) if word == word[::-1]]
        by_size = sorted(words, key=lambda word: (-len(word), word[:1]), reverse=True)
        return mirrored, sorted(words), by_size, words[len(mirrored)]

    pairs = [a[: at % 4] + b for at, (a, b) in enumerate(itertools.product(WORDS * 4, PARTS))]
    agrees(ranked, [(pairs,), (pairs[::-2],)])


@pytest.mark.thorough
def test_letters_whose_other_case_is_special():
    def recased(a):
        at_run_time(a)
        return a.upper(), a.lower()

    agrees(recased, [(a,) for a in ("ab", "Straße", "café", "ΟΔΟΣ", "Ab")], most_compiles=3)
