"""The generated sorts, against NumPy's stable sort, bit for bit."""

import ctypes

import numpy as np
import pytest
from llvmlite import ir

from numfuse.backends.cpu import sort
from numfuse.backends.llvm import engine
from numfuse.backends.llvm.target import LEVELS, host

SIGNATURE = ctypes.CFUNCTYPE(
    None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p
)
DTYPES = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"]
GUARD = 64


def run(row, indexes):
    routine = sort.Sort(row.dtype, indexes)
    result = np.dtype(np.int64) if indexes else row.dtype
    out, scratch = (
        np.full(row.size * size + 2 * GUARD, 77, np.uint8)
        for size in (result.itemsize, routine.scratch_per_element)
    )
    function = SIGNATURE(sort.address(host(), routine))
    function(row.ctypes.data, out.ctypes.data + GUARD, row.size, scratch.ctypes.data + GUARD)
    for buffer in (out, scratch):
        assert (buffer[:GUARD] == 77).all() and (buffer[-GUARD:] == 77).all()
    return out[GUARD:-GUARD].view(result)


def rows(dtype, length):
    random = np.random.default_rng(length)
    if dtype.kind == "b":
        yield from (random.random(length) < chance for chance in (0, 0.01, 0.5))
        return
    part = np.dtype(dtype.char.lower()) if dtype.kind == "c" else dtype
    count = length * dtype.itemsize // part.itemsize
    bits = np.frombuffer(random.bytes(length * dtype.itemsize), f"u{part.itemsize}")
    yield bits.view(dtype)
    yield np.sort(bits)[::-1].copy().view(dtype)
    # Every scale at once makes the recursion as deep as it goes.
    yield (bits >> random.integers(8 * part.itemsize, size=count).astype(bits.dtype)).view(dtype)
    if part.kind == "f":
        tiny, largest = np.finfo(part).smallest_subnormal, np.finfo(part).max
        extremes = [0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1, -1, tiny, -tiny, largest]
        yield random.normal(size=count).astype(part).view(dtype)
    else:
        extremes = [0, 1, np.iinfo(part).min, np.iinfo(part).max]
    yield random.choice(np.array(extremes, part), count).view(dtype)


@pytest.mark.parametrize("dtype", [np.dtype(name) for name in DTYPES], ids=str)
def test_matches_a_stable_sort(dtype):
    for length in [0, 1, 2, 3, 16, 17, 33, 100, 1000, 30_011]:
        for row in rows(dtype, length):
            order = np.argsort(row, kind="stable")
            assert np.array_equal(run(row, indexes=True), order)
            assert run(row, indexes=False).tobytes() == row[order].tobytes()


def test_refuses_other_types():
    with pytest.raises(ValueError, match="cannot sort"):
        sort.emit_sort(ir.Module(), sort.Sort(np.dtype("U3"), indexes=False))


@pytest.mark.parametrize("level", LEVELS)
def test_compiles_for_other_processors(level):
    module, target = ir.Module(), LEVELS[level]
    sort.emit_sort(module, sort.Sort(np.dtype("c16"), indexes=False))
    assert "sort_complex128" in engine.assembly(engine.optimise(str(module), target), target)
