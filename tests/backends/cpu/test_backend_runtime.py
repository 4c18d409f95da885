"""Calls of compiled programs: errors, host calls, objects, threads and signals."""

import gc
import signal
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from backends.cpu import programs
from backends.cpu.graphs import check, loop, trace

from numfuse.backends.cpu.backend import CPU
from numfuse.ir import dims
from numfuse.ir.graph import emit, located
from numfuse.ir.location import Location
from numfuse.ir.types import INDEX, INDEX_SCALAR, OPAQUE, ArrayType, box
from numfuse.ops import build
from numfuse.ops.control import FOREVER
from numfuse.ops.effects import HostCall
from numfuse.ops.reductions import Sort
from numfuse.ops.sources import Constant, Iota, Undefined

HERE = Location("user.py", 12, "simulate")


def compiled(function, *arguments, **options):
    return CPU().compile(trace(function, arguments, **options)[0])


def host_call(function, types, *operands):
    return emit(HostCall("probe", function, tuple(types)), operands).results


def test_failed_check_raises_at_the_users_line():
    def function(x, limit):
        with located(lambda: HERE):
            build.check(build.apply("less", limit, 5), IndexError, "{} in {}", limit, x)
        return x

    x = np.arange(3)
    executable = compiled(function, x, np.array(0))
    with pytest.raises(IndexError, match=r"7 in \[0 1 2\]") as caught:
        executable([x, np.array(7)])
    last = traceback.extract_tb(caught.tb)[-1]
    assert (last.filename, last.lineno) == ("user.py", 12)
    np.testing.assert_array_equal(executable([x, np.array(1)])[0], x)


@pytest.mark.parametrize("error", [ValueError("no"), SystemExit(3), KeyboardInterrupt()])
def test_host_call_errors_reach_the_caller(error):
    def fail():
        raise error

    with pytest.raises(type(error)) as caught:
        compiled(lambda: host_call(fail, []))([])
    assert caught.value is error


def test_host_calls_run_in_order_on_copies():
    seen = []

    def function(x):
        def step(_, x):
            host_call(lambda array: seen.append(array) or [], [], x)
            return [build.add(x, 1)]

        return loop(3, step, x)

    compiled(function, np.zeros(2))([np.zeros(2)])
    assert [array.tolist() for array in seen] == [[0, 0], [1, 1], [2, 2]]


def test_host_call_results_of_run_time_size():
    def unique(x):
        found = np.unique(x)
        return [np.array(len(found)), found[::-1]]

    types = [INDEX_SCALAR, ArrayType((dims.result(0),), INDEX)]
    check(lambda x: build.add(host_call(unique, types, x)[1], 1), np.array([3, 1, 3, 8]))


def test_host_call_of_the_wrong_type_is_refused():
    function = compiled(lambda: host_call(lambda: [np.zeros(2)], [ArrayType((900,), INDEX)]))
    with pytest.raises(TypeError, match=r"probe returned float64\[2\]"):
        function([])


def test_objects_pass_through_regions():
    def function(given, flag):
        def step(_, text):
            return host_call(lambda text: [box(text[()] + "!")], [OPAQUE], text)

        chosen = build.select(flag, given, Constant(box("constant"))())
        return [*loop(2, step, chosen), given, Undefined(OPAQUE)()]

    executable = compiled(function, box(""), np.array(True))
    for flag, expected in ((True, "given!!"), (False, "constant!!")):
        results = executable([box("given"), np.array(flag)])
        assert [result[()] for result in results[:2]] == [expected, "given"]


@pytest.mark.parametrize("length", [2**50, 2**62, -1])
@pytest.mark.parametrize("is_result", [False, True])
def test_impossible_sizes_raise_memory_error(length, is_result):
    def function(length):
        array = Sort()(build.broadcast(Iota(length.dim)(), (8, length.dim)))
        return array if is_result else build.reduce("add", array)

    executable = compiled(function, np.array(0))
    with pytest.raises(MemoryError):
        executable([np.array(length)])
    assert executable([np.array(3)])[0].sum() == 24


def test_concurrent_and_nested_calls_have_their_own_workspace():
    x = np.arange(20_000.0).reshape(100, 200)
    inner = compiled(lambda x: build.reduce("add", Sort()(build.apply("negative", x))), x)

    def function(x):
        ordered = Sort()(build.add(x, 1))
        (total,) = host_call(lambda x: inner([x]), [x.type.with_shape(())], x)
        return build.add(build.reduce("add", ordered), total)

    outer = compiled(function, x)
    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(lambda k: float(outer([x + k])[0]), range(40))) == {x.size}


@pytest.mark.parametrize("shape", [(), (64, 3)])
def test_a_signal_stops_an_endless_loop(shape):
    def function(x, steps):
        def step(_, x):
            return [programs.softmax(x) if shape else build.apply("cos", x)]

        return loop(steps.dim, step, x)

    x = np.ones(shape)
    executable = compiled(function, x, np.array(0))
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            executable([x, np.array(FOREVER)])
    finally:
        signal.signal(signal.SIGALRM, previous)
    np.testing.assert_allclose(executable([x, np.array(1)])[0], 1 / 3 if shape else np.cos(1))


def test_code_and_constants_live_as_long_as_the_executable():
    table = np.arange(100.0)
    executable = compiled(lambda x, table=table: build.add(x, Constant(table)()), table)
    constant, library = weakref.ref(table), weakref.ref(executable._library)
    del table
    gc.collect()
    assert executable([np.ones(100)])[0][-1] == 100
    del executable
    gc.collect()
    assert (constant(), library()) == (None, None)
