"""A view that a branch or a loop chooses still shares its memory."""

import numpy as np
import pytest
from harness import BACKENDS, agree, check

import numfuse as nf

SAMPLES = np.random.default_rng(0).normal(size=(4, 5, 6))


def either_row(a):
    row = a[0] if a[0, 0] > 0 else a[3]
    row *= 2
    return a.sum()


def either_end(a):
    part = a[1:] if a[0, 0] > 0 else a[:-1]
    part[0] = 5
    a[1] += 1
    return part + 0


def view_or_new_array(a):
    part = a[1:] if a[0, 0] > 0 else a[1:] * 2
    part[0] = 5
    return part + 0


def best_row(a):
    best = a[0]
    for row in a:
        if row.sum() > best.sum():
            best = row
    best -= best.mean()
    a *= 3
    return best.copy()


def first_match(a):
    found = None
    for column in a.T:
        if column[0] > 0.5:
            found = column
            break
    if found is not None:
        found[:] = 0
    return found is None


def previous_row(a):
    previous = a[0]
    for i in range(1, len(a)):
        a[i] += previous
        previous *= 0.5
        previous = a[i]


def shrinking(a):
    rest = a[0]
    while len(rest) > 1 and rest[0] < 1:
        rest[1:] += rest[0]
        rest = rest[1:]
    rest[0] = -1
    return len(rest)


def halves(a):
    part = a
    while len(part) > 1:
        middle = len(part) // 2
        part = part[:middle] if part[0, 0] > part[-1, 0] else part[middle:]
        part += 1
    return part.copy()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "program",
    [
        *(either_row, either_end, view_or_new_array, best_row, first_match, previous_row),
        *(shrinking, halves),
    ],
)
def test_a_write_is_seen_through_it(program, backend):
    fast = nf.jit(program, backend=backend, strict=True)
    for sample in [*SAMPLES, -SAMPLES[0]]:
        agree(fast, program, sample.copy())


def test_a_gradient_passes_through_it():
    def loss(a):
        a = a.copy()
        return best_row(a) @ a[2]

    steps = 1e-6 * np.eye(30).reshape(30, 5, 6)
    want = [(loss(SAMPLES[0] + step) - loss(SAMPLES[0] - step)) / 2e-6 for step in steps]
    found = nf.jit(nf.grad(loss), backend="reference")(SAMPLES[0])
    np.testing.assert_allclose(found.ravel(), want, atol=1e-6)


def test_a_write_through_one_that_runs_backward_is_refused_when_it_happens():
    def f(x, n):
        y = x[::-1] if n else x * 2
        y[0] = 5
        return y + 0

    fast = nf.jit(f, strict=True)
    agree(fast, f, np.arange(4.0), 0)
    check(f, np.arange(4.0), 1, strict=False)
    with pytest.raises(nf.CaptureError, match=r"y\[0\] = 5"):
        fast(np.arange(4.0), 1)


def test_is_knows_which_view_was_chosen():
    def keeps_the_first(a):
        first = best = a[0]
        for row in a[1:]:
            if row[0] > best[0]:
                best = row
        best += 1
        return best is first

    fast, rising = (
        nf.jit(keeps_the_first, backend="reference", strict=True),
        np.arange(6.0).reshape(3, 2),
    )
    agree(fast, keeps_the_first, rising)
    agree(fast, keeps_the_first, -rising)


def test_a_chosen_array_is_none_of_its_views():
    def compared(a):
        chosen = a if a[0, 0] > 0 else a * 1
        return chosen is a, chosen is a[1:], chosen[1] is a, chosen is a.T

    fast = nf.jit(compared, backend="reference")
    for sample in (SAMPLES[0], -SAMPLES[0]):
        agree(fast, compared, sample)


def _chosen_whole_view(a):
    chosen = a[:] if a[0, 0] > 0 else a * 1
    return chosen is a


def _whole_view_of_the_chosen(a):
    chosen = a if a[0, 0] > 0 else a * 1
    return chosen[:] is a


def _whole_view_from_a_loop(a):
    chosen = a * 1
    for _ in range(int(a[0, 0])):
        chosen = a.view()
    return chosen is a


@pytest.mark.parametrize(
    "function", [_chosen_whole_view, _whole_view_of_the_chosen, _whole_view_from_a_loop]
)
def test_a_whole_view_is_not_taken_for_its_array(function):
    fast = nf.jit(function, backend="reference", strict=True)
    agree(fast, function, -np.ones((2, 3)))
    check(function, np.ones((2, 3)), backends=["reference"], strict=False)
    with pytest.raises(nf.CaptureError, match="cannot tell these two apart"):
        fast(np.ones((2, 3)))
