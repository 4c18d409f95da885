"""Arrays of fixed-width text."""

import numpy as np
import pytest
from harness import assert_same

import numfuse as nf

LABELS = np.array(["a", "b", "bb", "", "é😀", "a\0b"])
BACKENDS = ["reference", pytest.param("cpu", marks=pytest.mark.thorough)]


def agrees(function, backend, *calls):
    fast = nf.jit(function, strict=True, backend=backend)
    for args in calls:
        assert_same(fast(*args), function(*args))


def compared(labels):
    mirrored = labels[::-1]
    return (
        (labels == "b", labels != "bb", labels < "b", labels >= "a\0", labels == "longer than all"),
        (labels == mirrored, labels > mirrored, np.isin(labels, ["a", "bb"]), "b" in labels),
    )


def indexed(labels):
    is_late = np.arange(len(labels)) > 1
    kept = [label + "!" for label in labels if label != "a"]
    chosen = np.where(is_late, "late", "early"), np.where(labels == "b", "replaced", labels)
    return labels[is_late], labels[1:], labels[-1], labels[2].item(), kept, chosen


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("function", [compared, indexed])
def test_comparing_and_indexing(function, backend):
    agrees(function, backend, [LABELS], [np.array(["b", "a-label-that-is-long", "a"] * 2)[::2]])


@pytest.mark.parametrize("backend", BACKENDS)
def test_comparing_with_a_run_time_string(backend):
    words = ["b", "bb", "", "a\0b\0\0", "a\0bc"]
    agrees(lambda a, word: (a == word, a < word), backend, *((LABELS, word) for word in words))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_grid_of_bytes_is_written(backend):
    def cleared(grid):
        grid = grid.copy()
        for i, j in np.ndindex(grid.shape):
            if grid[i, j] == b"#":
                grid[i, j] = grid[0, 1] + b"cut"
        return grid.T

    agrees(cleared, backend, [np.array([[b"#", b"."], [b"##", b"#"]])])
