"""The CPU's sorts and partitions, and how routines are linked and shared among threads."""

import re

import numpy as np
import pytest
from backends.cpu.graphs import check, trace

from numfuse.backends.codegen.llvm.target import LEVELS
from numfuse.backends.cpu.backend import CPU
from numfuse.ir.graph import emit
from numfuse.ir.types import DTYPES
from numfuse.ops import build
from numfuse.ops.factorisations import LU, SVD
from numfuse.ops.fourier import Fourier
from numfuse.ops.reductions import ArgSort, Partition, Sort


def awkward_rows(dtype, length):
    """Random, full of ties, descending, in step with the sample, and with NaN and infinities."""
    random = np.random.default_rng(length)
    noise, ramp = 100 * random.random(length), np.linspace(100, 0, length)
    rows = [noise, noise // 40, ramp, np.where(np.arange(length) % 17, noise, 0)]
    if dtype.kind in "fc":
        extremes = random.choice([np.nan, np.inf, -np.inf, 0.0, -0.0], length)
        rows += [np.where(noise < share, extremes, noise) for share in (3, 90)]
        rows.append(np.where(noise < 70, np.nan, noise))
    rows = np.array(rows).astype(dtype)
    if dtype.kind == "c":
        rows.imag = rows.real[:, ::-1]
    return rows


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_sorts_and_partitions(dtype):
    def arrange(rows, first, last):
        sorts = [op(rows) for op in (Sort(), Sort(True), ArgSort(False), ArgSort())]
        ends = [build.broadcast(end, rows.shape[:1]) for end in (first, last)]
        return [*sorts, *(Partition(order)(rows, *ends) for order in (False, True))]

    graph, _ = trace(arrange, [awkward_rows(dtype, 99), np.array(0), np.array(0)], dynamic=[99])
    run = CPU().compile(graph)
    for length, first, last in [
        (1, 0, 0),
        (40, 3, 9),
        (600, 0, 0),
        (3000, 1499, 1500),
        (999, 990, 998),
    ]:
        rows = awkward_rows(dtype, length)
        found = run([np.array(length), rows.copy(), np.array(first), np.array(last)])
        quick, stable, quick_order, order, arranged, arrangement = found
        wanted = np.sort(rows, stable=True)
        np.testing.assert_array_equal(quick, wanted)
        assert stable.tobytes() == wanted.tobytes()
        np.testing.assert_array_equal(quick_order, np.argsort(rows))
        np.testing.assert_array_equal(order, np.argsort(rows, stable=True))
        parts = np.split(arranged, [first, last + 1], axis=1)
        tidied = np.hstack([np.sort(parts[0]), parts[1], np.sort(parts[2])])
        np.testing.assert_array_equal(tidied, wanted)
        np.testing.assert_array_equal(np.take_along_axis(rows, arrangement, 1), arranged)
        assert (np.sort(arrangement) == np.arange(length)).all()


@pytest.mark.parametrize("dynamic", [(), (203,)])
def test_long_stacks_are_cut_into_runs(dynamic):
    rows = np.random.default_rng(0).standard_normal((203, 128))
    check(lambda x: [Sort()(x), Fourier("rfft", 128, 0)(x)], rows, dynamic=dynamic, tolerance=4)


@pytest.mark.parametrize("level", LEVELS)
def test_code_for_any_processor_names_the_routines_and_holds_no_address(level):
    def everything(a):
        tiny = emit(LU(), [build.slice_axis(build.slice_axis(a, 0, 0, 3), 1, 0, 3)]).results
        return [*emit(SVD("values"), [a]).results, *tiny, Sort()(a), Fourier("fft", 9, 1)(a)]

    graph, _ = trace(everything, [np.ones((9, 9), complex)])
    text = CPU(LEVELS[level]).as_text(graph, "llvm")
    assert {"zgesdd_", "numpy_sort_complex128", "numpy_fft_float64"} <= set(
        re.findall(r"@(\w+)", text)
    )
    assert "inttoptr" not in text
