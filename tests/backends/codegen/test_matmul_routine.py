"""The generated matrix product, called as the CPU back end calls it."""

import ctypes
import dataclasses
import functools
import itertools
import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from llvmlite import ir

from numfuse.backends.codegen import matmul
from numfuse.backends.codegen.llvm import engine
from numfuse.backends.codegen.llvm.builder import I64, POINTER, VOID, define
from numfuse.backends.codegen.llvm.target import LEVELS, Target, host
from numfuse.backends.codegen.runtime import pool

EPILOGUE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, *[ctypes.c_int64] * 5)
GUARD = 77


class Wide(Target):
    """The tiles of AVX-512, in instructions that this machine has."""

    vector_registers = 32


TARGETS = {"host": host(), "scalar": dataclasses.replace(host(), vector_bytes=0)}
TARGETS["wide"] = Wide(host().triple, host().cpu, host().features, 64)
for name, feature in [("sse4", "sse4.2"), ("avx2", "avx2")]:
    if host().has(feature) and LEVELS[name].vector_bytes < host().vector_bytes:
        TARGETS[name] = dataclasses.replace(LEVELS[name], triple=host().triple)


def emit_entry(module, dtype, **known):
    """`entry(words)` multiplies, taking from memory whatever is not `known`."""
    builder = define(module, "entry", VOID, [POINTER])
    positions = itertools.count()

    def take(type=I64, count=None):
        if count is not None:
            return [take(type) for _ in range(count)]
        return builder.read(type, builder.arguments[0], next(positions))

    a, b, c = (matmul.Matrix(take(POINTER), take(), take(), take(count=3)) for _ in range(3))
    sizes = take(count=3)
    product = matmul.Gemm(dtype, *sizes, a, b, c, take(POINTER), take(count=3), *take(POINTER, 2))
    routines = matmul.call_matmul(builder, dataclasses.replace(product, **known))
    builder.ret_void()
    return routines


@functools.cache
def compiled(target, dtype, threads=None, **known):
    """With `threads`, the routines and a pool are built in, as in an exported object."""
    module = ir.Module()
    routines = emit_entry(module, dtype, **known)
    imports = {}
    if threads:
        pool.emit_pool(module, target, threads)
        for routine in routines:
            matmul.emit_matmul(module, target, routine, threads)
    else:
        imports = {routine.symbol: matmul.address(target, routine) for routine in routines}

    code = engine.object_code(str(module), target)
    library = engine.Library(code, ["entry"], imports)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))  # A built-in pool's workers never exit.
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library.address("entry"))


def fenced(size):
    """Bytes that end at a page which may not be touched."""
    pages = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, pages + mmap.PAGESIZE), np.uint8)
    fence = ctypes.c_void_p(memory.ctypes.data + pages)
    assert ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return memory[pages - size : pages]


def multiply(a, b, target=TARGETS["host"], threads=None, epilogue=None, **known):
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2], (1, 1, 1))
    (rows, depth), columns = a.shape[-2:], b.shape[-1]
    padded = np.full((*batch, rows + 2, columns + 3), GUARD, a.dtype)
    c = padded[..., 1:-1, 1:-2]
    c[...] = np.nan
    scratch = fenced(matmul.scratch_bytes(target, threads))
    words = []
    for matrix in (a, b, c):
        matrix = np.broadcast_to(matrix, batch + matrix.shape[-2:])
        strides = [stride // a.itemsize for stride in matrix.strides]
        words += [matrix.ctypes.data, *strides[3:], *strides[:3]]
    callback = EPILOGUE(lambda context, *block: epilogue(c, context, *block))
    address = ctypes.cast(callback, ctypes.c_void_p).value if epilogue else 0
    words += [rows, columns, depth, scratch.ctypes.data, *batch, address, 1234]
    compiled(target, a.dtype, threads, **known)((ctypes.c_int64 * len(words))(*words))
    result = c.copy()
    c[...] = GUARD
    assert (padded == GUARD).all()
    return result.reshape(*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), rows, columns)


def integers(shape, dtype=np.float32):
    """Small whole numbers, whose products are exact in any order."""
    array = fenced(int(np.prod(shape)) * np.dtype(dtype).itemsize).view(dtype).reshape(shape)
    array[...] = np.random.default_rng(shape).integers(-4, 5, shape, np.int8)
    return array


LAYOUTS = {
    "rows": lambda rows, columns, dtype: integers((rows, columns), dtype),
    "columns": lambda rows, columns, dtype: integers((columns, rows), dtype).T,
    "reversed": lambda rows, columns, dtype: integers((rows, columns), dtype)[::-1],
    "strided": lambda rows, columns, dtype: integers((rows, 2 * columns), dtype)[:, ::-2],
    "repeated": lambda rows, columns, dtype: np.broadcast_to(
        integers((rows, 1), dtype), (rows, columns)
    ),
}

SHAPES = [
    *itertools.product([0, 1, 3, 8, 13], [0, 1, 19], [0, 1, 5, 37]),
    *[(rows, 33, 70) for rows in (2, 4, 5, 6, 7, 9, 10, 11)],
    (101, 531, 215),
    (1100, 9, 20),
    (9, 3, 2100),
    (1, 4200, 35),
    (1, 263, 301),
    (4, 40, 4500),
    (4500, 40, 1),
]


@pytest.mark.parametrize(
    ("target", "dtype"), [*((name, "f4") for name in TARGETS), ("host", "f8"), ("wide", "f8")]
)
def test_shapes_and_layouts(target, dtype):
    for rows, depth, columns in SHAPES:
        lefts = {name: make(rows, depth, dtype) for name, make in LAYOUTS.items()}
        rights = {name: make(depth, columns, dtype) for name, make in LAYOUTS.items()}
        for left, right in itertools.product(LAYOUTS, repeat=2):
            a, b = lefts[left], rights[right]
            result = multiply(a, b, TARGETS[target])
            assert np.array_equal(result, a @ b), (rows, depth, columns, left, right)


@pytest.mark.parametrize("side", ["rows", "columns"])
@pytest.mark.parametrize("size", [1, 2, 3, 4, 5])
def test_sizes_known_at_compile_time(side, size):
    for other, left, right in itertools.product([1, 3, 1500], LAYOUTS, LAYOUTS):
        rows, columns = (size, other) if side == "rows" else (other, size)
        a, b = LAYOUTS[left](rows, 43, np.float32), LAYOUTS[right](43, columns, np.float32)
        assert np.array_equal(multiply(a, b, **{side: size}), a @ b), (other, left, right)


@pytest.mark.parametrize(
    ("rows", "columns", "b_strides", "expected"),
    [
        (64, 64, (64, 1), "blocked"),
        (1, 64, (64, 1), "rows1"),
        (3, 64, (1, 64), "dots3"),
        (3, 1, (1, 1), "dots1"),
    ],
)
def test_known_sizes_need_one_routine(rows, columns, b_strides, expected):
    builder = define(ir.Module(), "entry", VOID, [POINTER])
    (data,) = builder.arguments
    a, b, c = (matmul.Matrix(data, *strides) for strides in [(64, 1), b_strides, (columns, 1)])
    product = matmul.Gemm(np.dtype("f4"), rows, columns, 64, a, b, c, data)
    symbols = [routine.symbol for routine in matmul.call_matmul(builder, product)]
    assert symbols == [f"numfuse_matmul_float32_{expected}"]


@pytest.mark.parametrize(("rows", "columns"), [(1, 50), (50, 1), (3, 20), (30, 41)])
@pytest.mark.parametrize(
    ("left", "right"), [((2, 3, 4), (2, 3, 4)), ((2, 1, 4), (3, 1)), ((), (5,)), ((0, 2), (2,))]
)
def test_batches(rows, columns, left, right):
    a, b = integers((*left, rows, 70)), integers((*right, 70, columns))
    assert np.array_equal(multiply(a, b), a @ b)


@pytest.mark.parametrize(("batch", "threads"), [(1, None), (1, 5), (2, 5)])
@pytest.mark.parametrize(
    "shape", [(70, 300, 500), (1, 300, 3000), (5000, 90, 1), (3, 5, 40), (9, 0, 40), (1, 0, 9)]
)
def test_epilogue_sees_each_finished_element_once(shape, batch, threads):
    rows, depth, columns = shape
    a, b = integers((batch, 1, rows, depth)), integers((batch, depth, columns))
    blocks = []

    def epilogue(c, context, entry, row_start, row_stop, column_start, column_stop):
        block = c[np.unravel_index(entry, c.shape[:3])][
            row_start:row_stop, column_start:column_stop
        ]
        block[...] = 2 * block + 1
        blocks.append((context, column_start % 16, block.size > 0))

    assert np.array_equal(multiply(a, b, threads=threads, epilogue=epilogue), 2 * (a @ b) + 1)
    assert set(blocks) == {(1234, 0, True)}


@pytest.mark.parametrize("layout", ["rows", "columns"])
@pytest.mark.parametrize(("rows", "columns"), [(1, 21), (3, 21), (21, 1), (11, 21)])
def test_nan_and_infinity(rows, columns, layout):
    a, b = LAYOUTS[layout](rows, 13, np.float32), LAYOUTS[layout](13, columns, np.float32)
    a[-1, -1], b[-1, -1], b[3, columns // 2] = np.inf, -np.inf, np.nan
    with np.errstate(invalid="ignore"):
        expected = (a[:, :, None] * b).sum(axis=1)
    np.testing.assert_array_equal(multiply(a, b), expected)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("shape", [(150, 700, 333), (1, 900, 1001), (4, 900, 777), (999, 800, 1)])
def test_rounding_is_small_and_ignores_the_thread_count(shape, order):
    rows, depth, columns = shape
    random = np.random.default_rng(0)
    a = np.asarray(random.random((rows, depth)), np.float32, order)
    b = np.asarray(random.random((depth, columns)), np.float32, order)
    result = multiply(a, b)
    np.testing.assert_allclose(result, a.astype(float) @ b.astype(float), rtol=1e-6)
    for threads in (1, 5):
        assert np.array_equal(multiply(a, b, threads=threads), result)


def test_concurrent_callers():
    def check(rows):
        a, b = integers((rows, 200)), integers((200, 150))
        return np.array_equal(multiply(a, b), a @ b)

    assert check(1)
    with ThreadPoolExecutor(4) as executor:
        assert all(executor.map(check, range(60, 120)))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(("level", "instruction"), [("avx512", "%zmm"), ("neon", "fmla")])
def test_compiles_for_other_processors(level, instruction, dtype):
    target = LEVELS[level]
    for method, rows in [("blocked", 0), ("rows", 1), ("dots", 4)]:
        module = ir.Module()
        matmul.emit_matmul(module, target, matmul.Variant(np.dtype(dtype), method, rows), 4)
        assert instruction in engine.assembly(engine.optimise(str(module), target), target)
