"""What the table's small inputs do not reach: large arrays, writes through views, and loops."""

import numpy as np
import pytest
from harness import agree, check
from numeric_samples import SPECIAL, sample, with_nan
from numpy.lib.stride_tricks import as_strided, sliding_window_view

import numfuse as nf

IMAGE, SIGNAL, LABELS = sample(150, 130), sample(3000), sample(3000, dtype=int)
COMPLEX_SPECIALS = np.array([complex(x, y) for x in SPECIAL for y in SPECIAL])


def padded(a):
    modes = ("constant", "edge", "wrap", "reflect", "symmetric", "mean")
    return [np.pad(a * 2, ((1, 2), (3, 0)), mode) for mode in modes]


def searched(table, wanted):
    ordered = np.sort(table)
    return [np.searchsorted(ordered, wanted, side) for side in ("left", "right")]


def partitioned(a, kth):
    split, order = np.partition(a, kth), np.argpartition(a, [kth, -5])
    sides = np.sort(split[:kth]), split[kth], np.sort(split[kth + 1 :]), a[order[[kth, -5]]]
    untouched = np.sort(np.partition(a, np.arange(0)))
    return sides, untouched, np.median(a), np.nanquantile(a, [0.1, 0.12]), np.quantile(a, [])


def memberships(a, b):
    far = b * 2**59  # Too spread out for a table, and their span overflows.
    return (
        np.isin(a, b[:12]),
        np.isin(a * 2**59, far[:12]),
        np.isin(a, b[b > 99]),
        np.isin(a, b[b > 3]),
    )


def selected_then_rearranged(a):
    kept = a[a > 0]
    edited = np.insert(kept, 1, 7), np.delete(kept, -1), np.resize(kept, 9), np.tile(kept, 2)
    return edited, np.roll(kept, 3), np.pad(kept, 4, "reflect"), np.diag(kept[:5]), np.sort(kept)


def written_through_views(a, s):
    np.einsum("ii->i", s)[...] += 1
    np.rot90(a)[0] = 5
    np.fliplr(a)[1, :2] = -1
    a.view(np.int64)[2] ^= 1 << 62
    a.view(np.complex128)[3] *= 1j
    np.trim_zeros(a[0])[:1] = 9
    return np.diagonal(a), sliding_window_view(a[0], 2)


def stays_a_copy(a):
    for copy in (np.roll(a, 0), np.tile(a, 1), np.pad(a, 0), np.sort(a), a.flat[:], a.repeat(1)):
        copy[...] = 0


def flat_in_loops(a):
    total = 0.0
    for position, element in enumerate(a.flat):
        total += position * element
        a.T.flat[position] = total
    for (row, column), element in np.ndenumerate(a):
        total += element * (row - column)
    return total


def growing_in_a_loop(a):
    total = np.zeros(3)
    for n in range(1, len(a)):
        total += np.trace(np.eye(n) * a[:n]), np.roll(a, n)[0], np.pad(a[:n], n, "wrap").sum()
    return total


def chained(a, b, v):
    return np.einsum("ij,kj,kl,l->i", a, a, b, v), np.tensordot(a, a, (0, 0))


def attention(q, k):
    return np.einsum("bhqd,bhkd->bhqk", q, k), np.einsum("bqhd,bkhd->bhqk", q, k)


CASES = {
    "large pads": (padded, IMAGE),
    "large pads in Fortran order": (padded, IMAGE.T),
    "long searches": (searched, SIGNAL, IMAGE),
    "searches among special values": (searched, SPECIAL, SPECIAL),
    "searches among complex special values": (searched, COMPLEX_SPECIALS, COMPLEX_SPECIALS),
    "searches in a run-time size": (lambda a: searched(a[a > 0], a), SIGNAL),
    "long partitions": (partitioned, SIGNAL, 1200),
    "long partitions with NaN": (partitioned, with_nan(SIGNAL), 40),
    "memberships": (memberships, LABELS, LABELS[::-1].copy()),
    "unique of many": (lambda a: np.unique(a, True, True, True), LABELS),
    "unique rows": (lambda a: np.unique(a.reshape(-1, 2), axis=0, return_counts=True), LABELS),
    "runs": (lambda a, n: np.repeat(a, abs(n)), SIGNAL, LABELS),
    "run-time sizes": (selected_then_rearranged, SIGNAL[:40]),
    "writes through views": (written_through_views, sample(4, 6), sample(3, 3)),
    "copies": (stays_a_copy, sample(4, 6)),
    "flat in loops": (flat_in_loops, sample(4, 6)),
    "sizes that grow in a loop": (growing_in_a_loop, sample(7)),
    "a chain of contractions": (chained, IMAGE, sample(150, 20), sample(20)),
    "batched contractions": (attention, sample(2, 9, 9, 16), sample(2, 9, 9, 16, seed=1)),
    "a write to a diagonal": (lambda a: np.diagonal(a).fill(0), sample(3, 3)),
    "a write to windows": (lambda a: sliding_window_view(a, 2).fill(0), sample(3)),
    "a step that underflows": (lambda x: np.linspace(0, x, 9) * 1e300, 2e-323),
}


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_numpy(name):
    check(*CASES[name])


def test_linspace_is_exact():
    check(lambda x, y: (np.linspace(x, y, 1001), np.linspace(x, y, 7, False)), 0.1, 9.7, exact=True)


def test_one_compile_serves_every_shift():
    def function(a, shift):
        return np.roll(a, shift, 1), np.roll(a, (shift, 1), (0, 1)), np.tril(a, shift)

    fast = nf.jit(function, strict=True)
    for shift in range(-7, 8):
        agree(fast, function, IMAGE[:4, :6].copy(), shift)
    assert fast.cache_info().compiles == 1


def test_a_chain_of_contractions_makes_no_large_intermediate():
    text = (
        nf.jit(lambda a, v: np.einsum("ij,jk,k", a, a.T, v))
        .lower(IMAGE, SIGNAL[:150])
        .as_text("graph")
    )
    assert "150, 150" not in text


def freeze(a):
    a.flags.writeable = False


REFUSED = {
    "like=": lambda a: np.eye(2, like=a),
    "writeable=True": lambda a: sliding_window_view(a, 2, writeable=True),
    "outside": lambda a: as_strided(a, (3, 3), (16, 16)),
    "share memory": lambda a: np.broadcast_arrays(a, a[:, None])[0].fill(0),
    "flags": freeze,
    "in place": lambda a: a.resize(9),
    "np.matrix": lambda a: np.r_["r", a],
    "viewed as a bool": lambda a: a.view(bool).sum(),
}


@pytest.mark.parametrize("word", REFUSED)
def test_refuses_by_name(word):
    with pytest.raises(nf.CaptureError, match=word):
        nf.jit(REFUSED[word], backend="reference", strict=True)(sample(4))


def place_from_itself(v):
    np.place(v, v > 0, v)


def test_place_reads_what_it_has_already_written():
    check(place_from_itself, np.array([-1.0, 2.0, 3.0]), strict=False)


@pytest.mark.parametrize("size", [0, 2])
@pytest.mark.parametrize("count", [1, 2])
def test_tile_leaves_an_empty_array_read_only(size, count):
    def written(v):
        tiled = np.tile(np.broadcast_to(v, (2, size)), count)
        tiled[...] = 1
        return tiled

    agree(nf.jit(written, backend="reference"), written, np.zeros(size))
