"""Each primitive, on the CPU back end, against the interpreter."""

import ctypes
import dataclasses
import mmap
import os
import subprocess
import sys

import numpy as np
import pytest
from backends.cpu import programs
from backends.cpu.graphs import check, compare, trace
from backends.cpu.random_graphs import random_graph

from numfuse.backends.codegen.llvm.target import LEVELS, host
from numfuse.backends.cpu.backend import CPU
from numfuse.ir import dims
from numfuse.ir.types import DTYPES, INDEX
from numfuse.ops import build
from numfuse.ops.elementwise import Bitcast
from numfuse.ops.indexing import Gather, Scatter
from numfuse.ops.reductions import Accumulate, ArgReduce, ArgSort, MatMul, Sort
from numfuse.ops.views import Window


def runs_here(target):
    return target.is_arm == host().is_arm and all(
        host().has(feature[1:]) for feature in target.features.split(",")
    )


TARGETS = {
    "host": host(),
    "scalar": dataclasses.replace(host(), vector_bytes=0),
    "wide": dataclasses.replace(host(), vector_bytes=64),
    **{name: target for name, target in LEVELS.items() if runs_here(target)},
}
each_target = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)


def small(*shape, dtype="f4", seed=0):
    numbers = np.random.default_rng(seed)
    array = numbers.integers(0, 4, shape).astype(dtype)
    return array + 1j * array[::-1] if array.dtype.kind == "c" else array


def fenced(array, at_end=True):
    """A copy that touches a page which may be neither read nor written."""
    page = mmap.PAGESIZE
    size = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for fence in (memory, memory[-page:]):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.ctypes.data), page, 0) == 0
    start = page + (size - array.nbytes) * at_end
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@pytest.mark.parametrize("seed", range(100, 112))
def test_nothing_beyond_an_argument_is_touched(seed):
    graph, arguments = random_graph(seed, steps=4)
    executable = CPU().compile(graph)
    expected = executable([item.copy() for item in arguments])
    for at_end in (False, True):
        results = executable([fenced(item, at_end) for item in arguments])
        for result, wanted in zip(results, expected, strict=True):
            np.testing.assert_array_equal(result, wanted)


@pytest.mark.parametrize("seed", range(50))
def test_random_graphs(seed):
    compare(*random_graph(seed), list(TARGETS.values())[seed % len(TARGETS)])


@pytest.mark.parametrize("seed", range(1000, 1010))
def test_random_graphs_large_enough_for_threads(seed):
    compare(*random_graph(seed, (3, 70, 257, 400), steps=5))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_moves_and_reduces(dtype):
    def function(x, positions):
        flipped = build.slice_axis(x, 1, x.shape[1] - 1, x.shape[1], -1)
        return [
            build.add(x, flipped),
            build.transpose(x, (1, 0)),
            build.reduce("maximum", x, [1]),
            build.reduce("add", x, [0]),
            ArgReduce("minimum", 1)(x),
            Gather()(build.reshape(x, (x.type.size,)), positions),
        ]

    arguments = small(8, 43, dtype=dtype), np.arange(11) * 7
    check(function, *arguments, dynamic=[43] if dtype.itemsize % 8 else [])


@each_target
def test_every_tail_length(target):
    def function(x, y):
        odd = build.slice_window(y.shape, 0, 1, x.shape[0], 2)
        total = build.reduce("add", build.multiply(x, x))
        return [build.update(y, odd, x), build.add(x, build.view(y, odd)), total]

    graph, _ = trace(function, [small(5), small(200)], {0: 1}, dynamic=[5])
    executable = CPU(target).compile(graph)
    for length in range(100):
        x, y = small(length), small(200, seed=1)
        expected, summed = y.copy(), x + y[1::2][:length]
        expected[1::2][:length] = x
        results = executable([np.array(length), fenced(x), y])
        np.testing.assert_array_equal(y, expected)
        np.testing.assert_array_equal(results[1], summed)
        assert results[2] == x @ x


@pytest.mark.parametrize("step", [1, 3, -2])
def test_run_time_stride(step):
    def function(x, step):
        window = Window.of((21,), [50 + step.dim * dims.axis(0)])
        return build.update(x, window, build.add(build.view(x, window), 1))

    check(function, small(120), np.array(step))


@each_target
@pytest.mark.parametrize("length", [37, 300_001])
def test_extremes_find_the_first_nan_or_tie(target, length):
    def function(x):
        names = ("maximum", "minimum")
        reductions = [build.reduce(name, x, [1]) for name in (*names, "fmax")]
        return [*reductions, *(ArgReduce(name, 1)(x) for name in names)]

    x = small(4, length)
    x[1, [length // 2, length - 1]] = np.nan
    x[2], x[3, -1] = -np.inf, 9
    check(function, x, target=target)


@each_target
@pytest.mark.parametrize("shape", [(400_000, 1), (400_000, 5), (16, 400_000)])
def test_long_sums_stay_accurate(target, shape):
    x = np.full(shape, 0.3, np.float32)
    graph, arguments = trace(lambda x: build.reduce("add", x, [shape.index(400_000)]), [x])
    (total,) = CPU(target).compile(graph)(arguments)
    np.testing.assert_allclose(total, 400_000 * float(x[0, 0]), rtol=1e-6)


@pytest.mark.parametrize("length", [1, 3, 100])
def test_sum_of_negative_zeros_has_numpys_sign(length):
    x = np.full(length, -0.0)
    graph, arguments = trace(lambda x: build.reduce("add", x), [x])
    assert np.signbit(CPU().compile(graph)(arguments)[0]) == np.signbit(x.sum())


@pytest.mark.parametrize("fast_math", [False, True])
def test_only_fast_math_contracts(fast_math):
    graph, _ = trace(lambda x, y: build.add(build.multiply(x, y), x), [small(64), small(64)])
    assert ("vfmadd" in CPU(LEVELS["avx2"], fast_math).as_text(graph, "asm")) == fast_math


def test_overflow_tests_and_bitcast():
    def function(x, y):
        names = ("add_overflows", "subtract_overflows", "multiply_overflows")
        first = [programs.get(x, 1), programs.get(y, 1)]
        flags = [build.apply(name, *pair) for name in names for pair in ([x, y], first)]
        return [*flags, Bitcast(np.dtype("u8"))(x)]

    x = np.array([0, 2**63 - 1, -(2**63), 2**32, -1, 5, 2**62])
    check(function, x, x[::-1].copy())


@pytest.mark.parametrize("combine", ["set", "add"])
def test_scatter_keeps_its_order(combine):
    positions = small(500, dtype=INDEX)
    check(Scatter(combine), small(4, 19), small(500, 19, seed=1), positions)


def test_overlapping_windows_accumulate():
    window = Window.of((30, 9), [dims.axis(0) + dims.axis(1)])
    check(lambda x, y: build.update(x, window, y, "add"), small(38), small(30, 9))


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (1, 1), (70, 900)])
def test_ordered_operations(shape):
    def function(x):
        totals = [Accumulate("add", axis)(x) for axis in (0, 1)]
        return [*totals, Sort()(x), ArgSort()(x)]

    check(function, small(*shape), dynamic=shape[1:])


@pytest.mark.parametrize(
    ("batch", "sizes", "dtype"),
    [
        ((), (33, 20, 47), "f4"),
        ((), (1, 300, 400), "f4"),
        ((), (400, 300, 1), "f8"),
        ((), (30, 0, 40), "f8"),
        ((2, 2, 1, 3, 2), (9, 10, 11), "f4"),
        ((100,), (3, 3, 3), "f8"),
        ((2,), (9, 17, 12), "i4"),
        ((), (5, 7, 6), "c16"),
        ((), (5, 7, 6), "?"),
    ],
)
def test_products_with_epilogues(batch, sizes, dtype):
    rows, depth, columns = sizes

    def function(a, b, residual):
        order = (*range(len(batch)), len(batch) + 1, len(batch))
        return build.add(MatMul()(a, build.transpose(b, order)), residual)

    shapes = [(rows, depth), (columns, depth), (rows, columns)]
    arrays = [small(*batch, *shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]
    check(function, *arrays, dynamic=[0, 33])


@pytest.mark.parametrize("rows", [1, 12])
def test_batch_with_shared_weights_is_one_product(rows):
    def function(x, weights, bias):
        return programs.dense(x, build.broadcast(weights, (2, 3, 300, 250)), bias)

    arguments = small(2, 3, rows, 300), small(300, 250), small(250)
    assert check(function, *arguments).kernels == 1
    assert f"matmul[{6 * rows}, 250]" in CPU().as_text(trace(function, arguments)[0], "loops")


def test_epilogue_sees_through_a_reshape():
    def function(a, b, bias):
        y = build.reshape(MatMul()(a, b), (4, 10, 50))
        return build.add(y, build.broadcast(bias, y.shape, [1, 2]))

    assert check(function, small(40, 30), small(30, 50), small(10, 50)).kernels == 1


@pytest.mark.parametrize("shape", [(16, 24), (256, 512), (301, 517)])
@pytest.mark.parametrize("dtype", ["f8", "u1"])
def test_transposes(shape, dtype):
    x, y = small(*shape, dtype=dtype), small(*shape[::-1], dtype=dtype)
    check(lambda x, y: build.add(build.transpose(x, (1, 0)), y), x, y)


@pytest.mark.parametrize("name", LEVELS)
def test_text_for_any_target(name):
    graph, _ = trace(programs.attention, [small(2, 40, 40)] * 3)
    backend = CPU(LEVELS[name])
    assert "kernel by rows" in backend.as_text(graph, "loops")
    assert "x float>" in backend.as_text(graph, "llvm")
    register = {"avx512": "zmm", "avx2": "ymm", "sse4": "xmm", "neon": ".4s"}[name]
    assert register in backend.as_text(graph, "asm")
    with pytest.raises(ValueError, match="loops, llvm, asm"):
        backend.as_text(graph, "ptx")


def test_results_do_not_depend_on_the_thread_count():
    script = """if True:
        import numpy as np
        from backends.cpu.graphs import CPU, build, trace
        x = np.random.default_rng(0).standard_normal((3000, 301)).astype("f4")
        graph, arguments = trace(lambda x: [build.reduce("add", x, a) for a in ([0], [0, 1])], [x])
        print([result.tobytes() for result in CPU().compile(graph)(arguments)])
    """
    outputs = set()
    for threads in ("1", "5"):
        settings = {"NUMFUSE_NUM_THREADS": threads, "PYTHONPATH": os.pathsep.join(sys.path)}
        outputs.add(
            subprocess.check_output([sys.executable, "-c", script], env=os.environ | settings)
        )
    assert len(outputs) == 1
