"""After a failed check, an export's arguments hold what NumPy would have left in them."""

import math
import traceback

import numpy as np
import pytest
from export.callers import ARM, CHECKED, NATIVE, compare, exported, with_sizes
from harness import assert_same, duplicate

import numfuse as nf

pytestmark = pytest.mark.system
X = np.arange(40.0)


def fails_as_numpy(caller, function, *args):
    """The status names NumPy's exception and line."""
    ours, theirs = [np.array(item) for item in args], duplicate(args)
    with pytest.raises(Exception) as expected, np.errstate(all="ignore"):
        function(*theirs)
    line = traceback.extract_tb(expected.tb)[-1].lineno
    with pytest.raises(expected.type, match=rf"\.py:{line}\)"):
        caller(with_sizes(caller, ours))
    assert_same(ours, list(map(np.asarray, theirs)), "arguments")
    assert "it allocates nothing" in caller.header
    assert b"expected to fail" not in caller.code.read_bytes()


def guarded_update(w, step):
    new = w - step
    if not np.isfinite(new).all():
        raise FloatingPointError("skip this batch")
    w[:] = new


def test_a_rejected_update_is_not_written():
    caller = exported(guarded_update, X, X)
    compare(caller, guarded_update, X, X / 2)
    fails_as_numpy(caller, guarded_update, X, np.where(X == 7, np.nan, 1))


def edited_copy(x, at):
    edited = x.copy()
    for i in range(len(x)):
        edited[i] += 1
    edited[at] = 0
    x[:] = edited


def between_two_writes(x, at):
    x += 1
    first = x[at]
    x *= first


def restored_later(x, at):
    kept = x.copy()
    x[1:] = 0
    first = x[at]
    x[:] = kept
    return first


def written_only_to_fail(x, at):
    if at > 50:
        x[0] = -1
        raise ValueError("marked")
    return x.sum()


def past_the_end(x, n):
    for i in range(n):
        x[i] += i


@pytest.mark.parametrize(
    "axes", [None, pytest.param({"x": {0: "n"}}, marks=pytest.mark.thorough)], ids=["fixed", "any"]
)
@pytest.mark.parametrize(
    "function",
    [edited_copy, between_two_writes, restored_later, written_only_to_fail, past_the_end],
)
def test_an_array_has_the_writes_before_a_fault_and_no_others(function, axes):
    caller = exported(function, X, 0, dynamic_axes=axes)
    compare(caller, function, X, 5)
    fails_as_numpy(caller, function, X, 99)


@pytest.mark.parametrize(
    "machine", [CHECKED, pytest.param(ARM, marks=pytest.mark.thorough)], ids=["valgrind", "arm"]
)
def test_contents_that_lie_in_each_other_s_memory_come_home(machine):
    def f(u, v, count, at):
        for step in range(30):
            count += 1
            u[:], v[:] = v + u[at + step], u.copy()

    args, axes = (X, X**2, np.array(0, np.int16)), {"u": {0: "n"}, "v": {0: "n"}}
    caller = exported(f, *args, 0, machine=machine, dynamic_axes=axes)
    for at in (35, 36):
        fails_as_numpy(caller, f, *args, at)


def test_a_write_through_either_of_two_arrays_reaches_that_one():
    def f(u, v, at):
        for step in range(20):
            v[1:-1] = (u[2:] + u[:-2]) / 2 + u[at + step]
            u, v = v, u

    caller = exported(f, X, X + 0, 0)
    for at in (35, 36, 40):
        fails_as_numpy(caller, f, X**2, -X, at)


def test_captured_state_in_another_order_is_left_in_c_order():
    state = np.arange(24.0).reshape(2, 3, 4).transpose(1, 2, 0)

    def f(x, before, after):
        step = x[before]
        state[1:] += step
        state[...] *= x[after]

    caller = exported(f, X, 0, 0)
    for before, after, step in [(99, 1, 0), (3, 99, 3)]:
        ours, want = np.array(state, order="C"), state.copy()
        want[1:] += step
        with pytest.raises(IndexError):
            caller([X, np.array(before), np.array(after), ours])
        assert_same(ours, want, exact=True)


def test_the_first_fault_of_a_kernel_is_named_and_its_backup_needs_no_heap():
    def f(x, rows, columns):
        for i in range(rows):
            for j in range(columns):
                x[i, j] = 1 / float(x[i, j] - 3)
                x[i, j] += math.sqrt(x[i, j])

    x = np.full((30, 50), 4.0)
    caller = exported(f, x, 1, 1, dynamic_axes={"x": {0: "n", 1: "m"}})
    compare(caller, f, x, 20, 50)
    fails_as_numpy(caller, f, x, 20, 51)
    for x[7, 20], x[7, 22] in [(3, 2), (2, 3)]:
        fails_as_numpy(caller, f, x, 31, 50)


@pytest.mark.parametrize(
    "machine", [NATIVE, pytest.param(ARM, marks=pytest.mark.thorough)], ids=["native", "arm"]
)
def test_a_loop_that_threads_share_stops_where_python_would(machine):
    def f(y, calls, starts, columns, x):
        calls += 1
        for row in range(len(y)):
            for at in range(starts[row], starts[row + 1]):
                y[row] += x[columns[at]]
            if y[row] < 0:
                raise ValueError("negative")

    y, columns = np.ones(20_000), np.zeros(200_000, int)
    args = y, np.array(0), np.arange(20_001) * 10, columns, np.ones(5)
    caller = exported(f, *args, machine=machine, threads=3)
    assert "pthreads" in caller.header
    columns[150_007] = 50
    for y[[14_990, 15_010]] in [(1, -99), (-99, 1)]:
        fails_as_numpy(caller, f, *args)


def test_a_function_that_can_only_fail_is_not_exported(tmp_path):
    def f(x, at):
        x[at] = 1
        return x.missing

    with pytest.raises(AttributeError, match="missing"):
        nf.jit(f).lower(X, 0).export_c(tmp_path, "f")


def test_many_exits_share_a_large_state():
    def function(a, b, c, d, e, f, g, h, at):
        for n, array in enumerate([a, b, c, d, e, f, g, h] * 3):
            array[n] = -array[at[n]]

    arrays = [X + n for n in range(8)]
    caller = exported(function, *arrays, np.arange(24))
    fails_as_numpy(caller, function, *arrays, np.where(np.arange(24) == 19, 99, 1))
