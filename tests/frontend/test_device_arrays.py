"""Calls with arrays that a back end keeps, on a device that is only a box round NumPy's arrays."""

import numpy as np
import pytest
from harness import assert_same

import numfuse as nf
from numfuse.backends.reference import Reference

X = np.arange(6.0).reshape(2, 3)


class Boxed(nf.DeviceArray):
    place, reads = "box", 0

    def __init__(self, array):
        self.shape, self.dtype = array.shape, array.dtype
        self.assign(array)

    def to_numpy(self):
        Boxed.reads += 1
        return self.contents.copy()

    def assign(self, array):
        self.contents = array.copy()


class Box(Reference):
    put = Boxed

    def holds(self, array):
        return isinstance(array, Boxed)

    def compile(self, graph):
        def run(arguments):
            results = plain([a.contents if self.holds(a) else a for a in arguments])
            return [Boxed(result) if result.ndim else result for result in results]

        plain = super().compile(graph)
        return run


def step(state, x):
    x += 1
    return {"w": (state["w"].T * 2).T[::-1], "t": state["t"] + 1}, x, x.sum()


def test_results_stay_on_the_device_and_are_arguments_again():
    fast, want = nf.jit(step, backend=Box()), ({"w": X, "t": np.int32(0)}, X.copy())
    state, x = nf.device_put(want, Box())
    Boxed.reads = 0
    for _ in range(5):
        state, same, total = fast(state, x)
        *want, wanted = step(*want)
    assert (Boxed.reads, fast.cache_info().compiles, same is x) == (0, 1, True)
    assert_same([np.asarray(state["w"]), state["t"], total], [*want[0].values(), wanted])
    assert_same(np.asarray(x), want[1])


def test_another_back_end_copies_them_and_writes_them_back():
    fast, (state, x) = nf.jit(step), nf.device_put(({"w": X, "t": 0}, X.copy()), Box())
    for _ in range(5):
        new, _, _ = fast(state, x)
    assert_same([new["w"], np.asarray(x)], [X[::-1] * 2, X + 5])


def test_a_write_that_would_be_lost_is_an_error():
    x = nf.device_put(X, Box())
    with pytest.raises(ValueError, match="read-only"):
        np.asarray(x)[0] = 1
    np.array(x)[0] = 1
    assert_same(np.asarray(x), X)
