"""Compiles elementwise formulas into loops over arrays, and measures their errors."""

import ctypes
import itertools

import numpy as np
from llvmlite import ir

from numfuse.backends.codegen.llvm import engine, maths, types
from numfuse.backends.codegen.llvm.lines import LineBuilder
from numfuse.backends.codegen.llvm.target import LEVELS, host

INDEX = ir.IntType(64)
BLOCK = 64  # Arrays are padded to a multiple of every lane count.


def runnable(target):
    same_family = target.triple.split("-")[0] == host().triple.split("-")[0]
    return same_family and all(host().has(feature[1:]) for feature in target.features.split(","))


def _configurations():
    """The host first, as scalars and vectors; then each lesser level that computes differently."""
    found = {"host-scalar": (host(), 1), "host-vector": (host(), 8)}
    for name, target in LEVELS.items():
        if runnable(target) and target.vector_bytes < host().vector_bytes:
            found[name] = (target, 4)
    return found


CONFIGURATIONS = _configurations()


def _slots(builder, pointer, index, dtype, lanes):
    """Addresses of the parts of an element. Complex arrays are passed as blocks of each part."""
    parts = 2 if dtype.kind == "c" else 1
    start = builder.mul(index, INDEX(parts))
    offsets = [builder.add(start, INDEX(part * lanes)) for part in range(parts)]
    return [builder.gep(pointer, [i], source_etype=types.memory_type(dtype)) for i in offsets]


def _load(builder, pointer, index, dtype, lanes):
    stored = types.with_lanes(types.memory_type(dtype), lanes)
    slots = _slots(builder, pointer, index, dtype, lanes)
    parts = [builder.load(slot, typ=stored, align=1) for slot in slots]
    if dtype.kind == "b":
        return maths.bitcast(builder, parts[0], np.dtype("u1"), dtype)
    return types.pair(builder, *parts) if dtype.kind == "c" else parts[0]


def _store(builder, value, pointer, index, dtype, lanes):
    assert value.type == types.register_type(dtype, lanes)
    if dtype.kind == "b":
        value = maths.bitcast(builder, value, dtype, np.dtype("u1"))
    parts = [builder.extract_value(value, i) for i in (0, 1)] if dtype.kind == "c" else [value]
    for part, slot in zip(parts, _slots(builder, pointer, index, dtype, lanes), strict=True):
        builder.store(part, slot, align=1)


def define_loop(module, symbol, emit, dtypes, result_dtype, lanes):
    """Define symbol(count, out, *operands), which stores emit(builder, operands)."""
    signature = ir.FunctionType(ir.VoidType(), [INDEX] + [ir.PointerType()] * (len(dtypes) + 1))
    function = ir.Function(module, signature, symbol)
    count, out, *pointers = function.args
    entry, body, done = (function.append_basic_block() for _ in range(3))
    ir.IRBuilder(entry).branch(body)
    builder = LineBuilder(body)
    index = builder.phi(INDEX)
    values = [_load(builder, p, index, d, lanes) for p, d in zip(pointers, dtypes, strict=True)]
    _store(builder, emit(builder, values), out, index, result_dtype, lanes)
    following = builder.add(index, INDEX(lanes))
    index.add_incoming(INDEX(0), entry)
    index.add_incoming(following, body)
    builder.cbranch(builder.icmp_signed("<", following, count), body, done)
    ir.IRBuilder(done).ret_void()


def _to_blocks(array, lanes):
    padded = np.resize(array, -(-len(array) // BLOCK) * BLOCK)
    if array.dtype.kind != "c":
        return padded
    return np.stack([padded.real.reshape(-1, lanes), padded.imag.reshape(-1, lanes)], axis=1)


def _from_blocks(blocks, dtype):
    return blocks.transpose(0, 2, 1).ravel().view(dtype) if dtype.kind == "c" else blocks


def run(cases, target, lanes):
    """Compile every (emit, operands, result dtype) into one module and return their results."""
    module = ir.Module()
    symbols = [f"case{number}" for number in range(len(cases))]
    for symbol, (emit, operands, dtype) in zip(symbols, cases, strict=True):
        define_loop(module, symbol, emit, [x.dtype for x in operands], dtype, lanes)
    code = engine.object_code(str(module), target)
    library = engine.Library(code, symbols, {})
    results = []
    for symbol, (_, operands, dtype) in zip(symbols, cases, strict=True):
        count = len(operands[0])
        arrays = [_to_blocks(x, lanes) for x in (np.zeros(count, dtype), *operands)]
        signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * len(arrays))
        signature(library.address(symbol))(count, *(x.ctypes.data for x in arrays))
        results.append(_from_blocks(arrays[0], dtype)[:count])
    return results


def ufunc(target, name, dtype):
    return lambda builder, operands: maths.apply(builder, target, name, np.dtype(dtype), operands)


def special_values(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        small = np.array([0, 1, 2, 3, 7, 12, info.bits - 1, info.bits, 100])
        edges = np.array([info.min, info.min + 1, info.max - 1, info.max], dtype)
        return np.concatenate([small.astype(dtype), (-small).astype(dtype), edges])
    if dtype.kind == "c":
        parts = np.array([0, 0.5, 1, 2, np.inf, np.nan], types.component_dtype(dtype))
        return np.stack(combinations(np.concatenate([parts, -parts]), 2), 1).view(dtype).ravel()
    info = np.finfo(dtype)
    edges = [info.smallest_subnormal, info.tiny, info.eps, 1 - info.epsneg, 1 + info.eps, info.max]
    values = np.array([0, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 10, 1001, np.inf, np.nan, *edges], dtype)
    return np.concatenate([values, -values])


def combinations(values, count):
    indexes = np.array(list(itertools.product(range(len(values)), repeat=count)))
    return [values[column] for column in indexes.T]


def random_values(dtype, count, seed=0):
    """Half are of modest size, and half have arbitrary bits."""
    dtype = np.dtype(dtype)
    rng = np.random.default_rng(seed)
    if dtype.kind == "b":
        return rng.random(count) < 0.5
    if dtype.kind == "c":
        return random_values(types.component_dtype(dtype), 2 * count, seed).view(dtype)
    modest = rng.standard_normal(count // 2) * 2.0 ** rng.uniform(-4, 8, count // 2)
    modest = (modest if dtype.kind == "f" else modest.astype(int)).astype(dtype)
    arbitrary = np.frombuffer(rng.bytes(dtype.itemsize * (count - count // 2)), dtype)
    if dtype.kind == "f":
        arbitrary = np.where(np.isnan(arbitrary), np.nan, arbitrary)  # None may be signalling.
    return np.concatenate([modest, arbitrary])


def operands_for(dtype, arity, count):
    specials = combinations(special_values(dtype), arity)
    return [np.concatenate([x, random_values(dtype, count, i)]) for i, x in enumerate(specials)]


def identical(a, b):
    """Where the bits agree, counting all NaNs as one."""
    if a.dtype.kind == "c":
        return identical(a.real, b.real) & identical(a.imag, b.imag)
    if a.dtype.kind != "f":
        return a == b
    return (np.isnan(a) & np.isnan(b)) | ((a == b) & (np.signbit(a) == np.signbit(b)))


def ulp_error(actual, exact):
    """Distance from a more precise reference. Wrong signs and NaNs are infinitely far."""
    info = np.finfo(actual.dtype)
    with np.errstate(all="ignore"):
        rounded = exact.astype(actual.dtype)
        size = np.minimum(np.abs(rounded), np.nextafter(info.max, actual.dtype.type(0)))
        error = np.abs(actual.astype(exact.dtype) - exact) / np.spacing(size)
    error[np.isnan(error) | (np.signbit(actual) != np.signbit(rounded))] = np.inf
    return np.where(identical(actual, rounded), 0, error)


def require(good, label, operands, actual, expected):
    bad = np.flatnonzero(~good)
    lines = [f"{[x[i] for x in operands]}: {actual[i]!r}, not {expected[i]!r}" for i in bad[:6]]
    assert not len(bad), "\n".join([f"{label}: {len(bad)} wrong", *lines])
