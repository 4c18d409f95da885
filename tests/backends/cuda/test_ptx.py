"""What the PTX says, and what NVIDIA's assembler makes of it."""

import re
import subprocess
import sys

import numpy as np
import pytest
from simulated_gpu import ARCHITECTURES, assemble

import numfuse as nf
from numfuse.ops.elementwise import FUNCTIONS

ROWS = nf.ArraySpec((8192, 1024), np.float32)


def ptx(function, *args, **options):
    return nf.jit(function, **options).lower(*args).as_text("ptx")


def instructions(text):
    return set(re.findall(r"^\s+(?:@!?%p\d+ )?([a-z][\w.]+)\s", text, re.M))


def starting(prefix, text):
    return {name for name in instructions(text) if name.startswith(prefix)}


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_nothing_is_fused_or_flushed_without_fast_math(dtype):
    def f(a, b):
        return a * b + a / b - np.sqrt(a)

    x, bits = nf.ArraySpec((4096,), dtype), 8 * np.dtype(dtype).itemsize
    exact = instructions(ptx(f, x, x))
    # Without a rounding mode, ptxas would fuse these itself.
    wanted = {f"{name}.rn.f{bits}" for name in ("mul", "add", "sub", "div", "sqrt")}
    assert {name for name in exact if re.search(r"\.f\d\d$", name)} == wanted
    assert f"fma.rn.f{bits}" in instructions(ptx(f, x, x, fast_math=True))


@pytest.mark.parametrize("function", [lambda x: x * 2 + x[0], softmax, lambda x: x.sum(1)])
def test_memory_is_read_sixteen_bytes_at_a_time(function):
    text = ptx(function, ROWS)
    assert text.count(".entry") == 1
    assert starting("ld.global", text) <= {"ld.global.nc.v4.b32", "ld.global.nc.v2.b64"}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_softmax_stays_on_the_chip(architecture):
    text = ptx(softmax, ROWS)
    assert starting("shfl.sync", text)
    assert starting("st.global", text) == {"st.global.v4.b32"}
    report = assemble(text, architecture)
    assert "0 bytes stack frame, 0 bytes spill stores" in report
    assert int(re.search(r"Used (\d+) registers", report)[1]) <= 64


def test_a_row_is_read_and_written_once():
    def f(x, residual):
        x = x + residual
        x -= x.mean(1, keepdims=True)
        return x / np.sqrt((x * x).mean(1, keepdims=True))

    text = ptx(f, ROWS, ROWS)
    assert text.count("ld.global") == 2 * text.count("st.global")


def test_equal_kernels_are_emitted_once():
    assert ptx(lambda xs: [softmax(x) for x in xs], [ROWS] * 5).count(".entry") == 1


@pytest.mark.thorough
@pytest.mark.parametrize("code", "?bhiqBQefdFD")
def test_every_function_and_cast_assembles(code):
    dtype = np.dtype(code)
    ufuncs = [getattr(np, name) for name in FUNCTIONS if hasattr(getattr(np, name, 0), "types")]
    ufuncs = [ufunc for ufunc in ufuncs if f"{dtype.char * ufunc.nin}->" in " ".join(ufunc.types)]

    def f(x, y):
        real = x.real if dtype.kind == "c" else x
        casts = [real.astype(other) for other in "?bIqefdD"]
        return [ufunc(*(x, y)[: ufunc.nin]) for ufunc in ufuncs], casts

    text = ptx(f, *[nf.ArraySpec((1001,), dtype)] * 2)
    assert not [name for name in instructions(text) if ".ftz" in name or ".approx" in name]
    assert ".extern" not in text
    for architecture in ARCHITECTURES:
        assemble(text, architecture)


def test_what_a_gpu_lacks_is_refused_at_its_line():
    def f(a):
        return np.linalg.eigvalsh(a)

    with pytest.raises(nf.backends.Unsupported, match="no kernel for Eigh") as caught:
        nf.jit(f, backend="cuda")(np.eye(9))
    assert caught.value.where.line == f.__code__.co_firstlineno + 1


@pytest.mark.parametrize(
    ("preparation", "message"),
    [
        ("sys.modules['cuda'] = None", "pip install '.[cuda]'"),
        ("os.environ['CUDA_VISIBLE_DEVICES'] = ''", "found no NVIDIA driver with a GPU"),
    ],
)
def test_text_needs_no_gpu_and_a_call_says_what_is_missing(preparation, message):
    script = f"""
import os, sys
{preparation}
import numpy as np, numfuse as nf
fast = nf.jit(np.negative, backend="cuda")
print(fast.lower(np.ones(8)).as_text("ptx"))
fast(np.ones(8))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ".entry elementwise" in done.stdout
    assert message in done.stderr
