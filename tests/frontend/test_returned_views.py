"""What the caller gets shares memory with its arguments, and with itself, as under NumPy."""

import itertools

import numpy as np
import pytest
from harness import BACKENDS, assert_same, duplicate

import numfuse as nf
from numfuse.frontend.values.structures import nested


def sharing(*items):
    """For each pair of arrays: whether they are one object, and which elements they share."""
    arrays = [leaf for leaf in nested(items) if isinstance(leaf, np.ndarray)]

    def places(array):
        indexes = np.indices(array.shape).reshape(array.ndim, -1).T
        return array.ctypes.data + indexes @ np.array(array.strides)

    def are_one(a, b):
        return a is b and a.base is None

    pairs = itertools.combinations(arrays, 2)
    return [(are_one(a, b), np.isin(places(a), places(b)).tolist()) for a, b in pairs]


def either(x, n, kept):
    return x[2:] if n[0] else np.zeros((3, 3))


def reversed_or_transposed(x, n, kept):
    return x[::-1, 1] if n[0] else x[0] * 2, x.T if n[0] > 1 else x


def part_of_a_chosen_array(x, n, kept):
    chosen = x if n[0] else x + 1
    inner = chosen[1:] if n[0] < 2 else x[:4, ::-1]
    return chosen[1:, 1], inner[::2]


def from_a_loop(x, n, kept):
    rest = x[1]
    for _ in range(n[0]):
        rest = rest[1:] if len(rest) > 2 else rest * 2
    kept["rest"] = rest


def of_another_result(x, n, kept):
    made = x * 2
    return made, made[n[0]] if n[0] else made[0] + 1


def rows_in_a_list(x, n, kept):
    rows = []
    for at in range(n[0]):
        rows.append((x[at, at:], x[at] + 1, x))
    return rows, rows[-1][0] if rows else None


def overlapping_windows(x, n, kept):
    made = x * 2
    return [made[at : at + 2] for at in range(n[0])]


def one_array_twice(x, n, kept):
    point, path = x[0] * 1, []
    for at in range(n[0] + 1):
        point = point + 1 if at % 2 else point
        path.append(point)
    return point, path


def values_of_a_dict(x, n, kept):
    found = {}
    for at in range(n[0]):
        found[int(x[at, 0])] = x[at]
    return found


def appended_to_an_argument(x, n, kept):
    for at in range(n[0]):
        kept["rows"].append(x[at])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "function",
    [
        *(either, reversed_or_transposed, part_of_a_chosen_array, from_a_loop, of_another_result),
        *(rows_in_a_list, one_array_twice, values_of_a_dict, appended_to_an_argument),
        overlapping_windows,
    ],
)
def test_a_result_shares_what_it_does_under_numpy(function, backend):
    fast, grid = nf.jit(function, backend=backend, strict=True), np.arange(30.0).reshape(5, 6)
    for x in (grid[:, :3].copy(), grid[:, ::2])[: 1 if backend == "cpu" else 2]:
        for count in range(4):
            got_args, want_args = (duplicate((x, np.array([count]), {"rows": []})) for _ in "ab")
            got, want = (fast(*got_args), got_args), (function(*want_args), want_args)
            assert_same(got, want)
            assert sharing(got) == sharing(want)


def test_a_read_only_view_stays_read_only():
    fast = nf.jit(lambda x: np.broadcast_to(x, (2, 3)) if x[0] else np.ones((2, 3)), strict=True)
    assert not fast(np.ones(3)).flags.writeable
    assert fast(np.zeros(3)).flags.writeable


def test_a_new_array_for_each_item_needs_no_address():
    def path(x, n):
        points = []
        for _ in range(n[0]):
            x = x * 2
            points.append(x.copy())
        return x, points

    lowered = nf.jit(path, strict=True).lower(np.ones(3), np.array([2]))
    assert "uint64" not in lowered.as_text("loops")
